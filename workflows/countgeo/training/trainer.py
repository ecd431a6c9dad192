"""The training loop, on a schedule that ends when its time or its steps do."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from countgeo.training.gradients import ThreadedGradients
from countgeo.training.recipe import Training
from countgeo.training.sampler import BatchSource
from countgeo.training.schedule import Stage
from countgeo_models.network.network import Network
from countgeo_models.training.objective import build_optimisers

_WARM_UP = 0.03
_CURVE_POINTS = 50


@contextmanager
def reporting_divergence() -> Iterator[None]:
    """In training, a result that is not a number has one cause, wherever it shows."""
    try:
        yield
    except FloatingPointError as error:
        raise FloatingPointError("Training diverged. Lower the recipe's learning_rate.") from error


@dataclass
class History:
    done: float = 0
    """The share of the schedule that has run."""
    steps: int = 0
    seconds: float = 0
    waiting_s: float = 0
    """How much of `seconds` the network spent waiting for patches."""
    losses: list[float] = field(default_factory=list)
    """The mean loss in each fiftieth of the whole run."""


class Trainer:
    def __init__(self, network: Network, training: Training, stage: Stage) -> None:
        self.network, self.training, self.history = network, training, History()
        self._stage = stage
        self._optimisers = build_optimisers(
            network,
            muon=training.optimiser == "muon",
            rate=training.learning_rate,
            trunk_rate=training.trunk_rate,
            weight_decay=training.weight_decay,
        )
        self._groups = [group for o in self._optimisers for group in o.param_groups]
        self._peak_rates = [group["lr"] for group in self._groups]

    def run(self, sampler: BatchSource, seconds: float, steps: int | None) -> Generator[None]:
        """Step through the rest of the schedule: in `seconds`, or until there have been `steps`."""
        with closing(ThreadedGradients(self.network.train(), self.training, sampler)) as gradients:
            yield from self._steps(gradients, seconds, steps)

    def _steps(
        self, gradients: ThreadedGradients, seconds: float, steps: int | None
    ) -> Iterator[None]:
        history, start, first = self.history, time.monotonic(), self.history.done
        recent: list[torch.Tensor] = []
        while history.done < 1:
            began = time.monotonic()
            if self.network.training and self._rate <= self.training.frozen_share:
                gradients.freeze_norms()
            loss, waiting_s = gradients.set_gradients()
            self._descend()

            recent.append(loss)
            history.waiting_s += waiting_s
            history.steps += 1
            history.seconds += time.monotonic() - began
            if steps:
                history.done = history.steps / steps
            else:  # Stop where one more step would overrun.
                elapsed = 2 * time.monotonic() - began - start
                history.done = 1 - (1 - first) * max(1 - elapsed / max(seconds, 1e-3), 0)
            if history.done * self._stage.share * _CURVE_POINTS >= len(history.losses) + 1:
                history.losses.append(round(torch.stack(recent).mean().item(), 4))
                recent.clear()
                if not math.isfinite(history.losses[-1]):
                    raise FloatingPointError("The loss is not a number.")
            yield

    def state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "history": vars(self.history),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        self._groups = [group for o in self._optimisers for group in o.param_groups]
        self.history = History(**state["history"])

    @property
    def _rate(self) -> float:
        first, last = self._stage.rates
        return first + (last - first) * self.history.done

    def _descend(self) -> None:
        """One step, at a rate that rises briefly and then falls in a straight line."""
        warmed = 0.01 + self.history.done / _WARM_UP
        for group, peak in zip(self._groups, self._peak_rates, strict=True):
            group["lr"] = peak * self._rate * min(warmed, 1)
        torch.nn.utils.clip_grad_norm_(
            self.network.parameters(), self.training.gradient_clip, foreach=True
        )
        for optimiser in self._optimisers:
            optimiser.step()
