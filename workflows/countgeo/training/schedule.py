"""The stages of a training run, and how they share its time."""

from dataclasses import dataclass
from enum import Enum, auto


class Labels(Enum):
    TEACHERS_POINTS = auto()
    FOLD = auto()
    """A fold's training areas, and the points of a teacher that has seen only those."""
    EVERYTHING = auto()


@dataclass(frozen=True)
class Stage:
    labels: Labels
    share: float
    """Of the run's time, or of its steps."""
    rates: tuple[float, float] = (1, 0)
    """The learning rate falls in a straight line between these shares of the recipe's."""

    @property
    def finishes_a_network(self) -> bool:
        return self.rates[1] == 0


_FINE_TUNING_RATE = 0.3


def plan_stages(folds: int, is_taught: bool, is_fine_tuning: bool) -> list[Stage]:
    """A stage for each fold, and a last one on all the labels that carries on from the folds.

    Several folds would each start from nothing, so where there is a teacher they share a first
    stage, which sees none of the labelled areas. A stage that carries on from a finished network
    starts at about the rate that one long schedule would have reached by then.
    """
    top = _FINE_TUNING_RATE if is_fine_tuning else 1
    if not folds:
        return [Stage(Labels.EVERYTHING, 1, (top, 0))]
    if folds == 1:
        return [Stage(Labels.FOLD, 0.85, (top, 0)), Stage(Labels.EVERYTHING, 0.15, (top / 6, 0))]
    if is_taught:
        return [
            Stage(Labels.TEACHERS_POINTS, 0.45, (1, 0.55)),
            *[Stage(Labels.FOLD, 0.25 / folds, (0.55, 0))] * folds,
            Stage(Labels.EVERYTHING, 0.3, (0.45, 0)),
        ]
    if is_fine_tuning:  # The result must be like the folds, which say how far to trust it.
        return [
            *[Stage(Labels.FOLD, 0.85 / folds, (top, 0))] * folds,
            Stage(Labels.EVERYTHING, 0.15, (top / 3, 0)),
        ]
    return [
        *[Stage(Labels.FOLD, 0.15)] * folds,
        Stage(Labels.EVERYTHING, 1 - 0.15 * folds, (0.8, 0)),
    ]


def split_last(stages: list[Stage], share: float) -> list[Stage]:
    """Cut the last stage in two, after `share` of it."""
    last = stages[-1]
    rate = last.rates[0] * (1 - share)
    return [
        *stages[:-1],
        Stage(last.labels, last.share * share, (last.rates[0], rate)),
        Stage(last.labels, last.share * (1 - share), (rate, 0)),
    ]


def steps_of(stages: list[Stage], steps: int) -> list[int]:
    """Share out the steps. The last stage gets what rounding leaves, and so at least one."""
    earlier = [int(stage.share * steps) for stage in stages[:-1]]
    return [*earlier, steps - sum(earlier)]
