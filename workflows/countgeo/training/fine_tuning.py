"""Keeping only as much of a fine-tuning as does better than the model that it began from.

A few new labels can pull a good model away from all that it had learned. A network that lies part
of the way between the two is often better than either, so several such are scored.
"""

import logging
from dataclasses import dataclass

import msgspec
import numpy as np

from countgeo.counting.scoring import score
from countgeo.training.calibration import sure_gain
from countgeo.training.learning import Learned
from countgeo.training.validation import Scored, Validation, Validator
from countgeo_models.network.network import Network
from countgeo_models.training.weights import weighted_mean
from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.output.measures import Blend

SHARES = (0, 0.25, 0.5, 1)
"""How far each candidate lies from the starting model, towards the tuned one."""

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Candidate:
    share: float
    network: Network
    scored: Scored
    validation: Validation
    count_errors: Floats
    point_errors: Floats
    """Each sample's missed objects and false points."""

    def is_no_worse_than(self, other: "Candidate") -> bool:
        return bool(all(gains.sum() >= 0 for gains in self._gains(other)))

    def is_surely_better_than(self, other: "Candidate") -> bool:
        return any(sure_gain(gains) > 0 for gains in self._gains(other))

    def _gains(self, other: "Candidate") -> tuple[Floats, Floats]:
        return other.count_errors - self.count_errors, other.point_errors - self.point_errors


def compare_with_start(learned: Learned, validator: Validator) -> tuple[Candidate, Candidate]:
    """The starting model and the one to keep, scored on the same samples.

    The one to keep is no worse in its counts or its points. More than a small step is taken only
    where the gain is more than chance.
    """
    start = _candidate(learned, validator, 0, None)
    others = [_candidate(learned, validator, share, _aim(start)) for share in SHARES[1:]]
    allowed = [
        each
        for each in others
        if each.is_no_worse_than(start) and (each is others[0] or each.is_surely_better_than(start))
    ]
    best = min(allowed, key=lambda c: c.count_errors.sum() + c.point_errors.sum(), default=start)
    if best is start:
        log.warning(
            "Fine-tuning did no better than the model of --init, so its weights are kept as they "
            "were. Label more, above all where it goes wrong."
        )
    elif best.share < 1:
        log.info("The model keeps %.0f%% of the change that fine-tuning made.", 100 * best.share)
    return start, best


def _aim(start: Candidate) -> float:
    """The multiple of the true total that a tuned model should count.

    A few plots are often all counted high or all low by chance, and to remove that would bias every
    other field. So the starting model's bias is kept, less the part of it that is beyond chance.
    """
    errors = start.validation.errors
    missed = errors.errors.mean()
    sure = np.sign(missed) * max(sure_gain(np.sign(missed) * errors.errors), 0)
    # The less of the bias chance can explain, the less of it is worth keeping.
    kept = missed * (1 - sure / missed) ** 2 if missed else 0
    return float(1 - kept / errors.true.mean())


def _candidate(
    learned: Learned, validator: Validator, share: float, aim: float | None
) -> Candidate:
    def mixed(network: Network) -> Network:
        return weighted_mean([learned.start.network, network], [1 - share, share])

    card = learned.start.card
    before, after = card.calibration, validator.duplicates
    prior = msgspec.structs.replace(
        after if share == 1 else before,
        threshold=before.threshold + share * (after.threshold - before.threshold),
        gsp_scale=before.gsp_scale + share * (after.gsp_scale - before.gsp_scale),
    )
    scored = [(mixed(network), samples) for network, samples in learned.scored]
    validation = validator.validate(card, scored, prior, aim, is_fixed=not share)
    blend, point_errors = Blend(False, bool(card.architecture.pet), 0), []
    for prediction in validation.predictions:
        points = score([prediction], blend, validator.radius).points
        found_and_true = len(prediction.points) + prediction.truth.count
        point_errors.append((1 - points.f) * found_and_true if points else 0)
    errors = np.abs(validation.errors.errors), np.array(point_errors)
    return Candidate(share, mixed(learned.network), scored, validation, *errors)
