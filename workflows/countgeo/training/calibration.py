"""Correcting a model's bias, as far as samples that it never trained on show one."""

from dataclasses import dataclass

import msgspec
import numpy as np
from scipy.special import stdtrit

from countgeo.counting.scoring import SamplePrediction, score
from countgeo.inputs.units import Length
from countgeo_models.card import Calibration
from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.output.measures import Blend

LOWEST_THRESHOLD = 0.05
MAX_CORRECTION = 2
"""The most that calibration scales the count map, up or down."""
ENOUGH_OBJECTS = 50
_MAX_CARRIED = 1.2
"""The most that a network is made to miscount the samples it has learned, up or down."""
_LOW_THRESHOLDS = (0.1, 0.2, 0.3)
_PRIOR_SAMPLES = 3
"""The calibration that training left counts for as much as this many samples."""


@dataclass(frozen=True)
class Calibrator:
    prior: Calibration
    gsp: bool
    pet: bool
    aim: float | None = None
    """The multiple of the true total to calibrate to. By default it is between `prior`'s and 1."""
    is_fixed: bool = False
    """Whether `prior` is kept as it is."""
    floor: float = 0
    """The lowest threshold."""
    threshold: float | None = None
    """From --threshold. It is used as it is."""

    def fit(self, predictions: list[SamplePrediction]) -> Calibration:
        """`predictions` are uncalibrated: a scale of 1, and points down to `LOWEST_THRESHOLD`."""
        if self.is_fixed:
            threshold = self.threshold or self.prior.threshold
            return msgspec.structs.replace(self.prior, threshold=threshold)
        gsp_scale = self._gsp_scale(predictions) if self.gsp else 1.0
        threshold = self.threshold or max(self._threshold(predictions), self.floor)
        weight = float(self.gsp)
        if self.gsp and self.pet:
            weight = gsp_weight([each.calibrated(gsp_scale, threshold) for each in predictions])
        return msgspec.structs.replace(
            self.prior, threshold=threshold, gsp_scale=gsp_scale, gsp_weight=weight
        )

    def best_floor(self, predictions: list[SamplePrediction], radius: Length) -> float:
        """The low threshold with the best F, if that is above the one that `fit` gives, or 0.

        Without it, the threshold would fall until false points made up for the missed objects.
        """

        def f_at(threshold: float) -> float:
            kept = [prediction.calibrated(1, threshold) for prediction in predictions]
            points = score(kept, Blend(False, True, 0), radius).points
            return points.f if points else 0

        even = self._threshold(predictions)
        higher = [threshold for threshold in _LOW_THRESHOLDS if threshold > even]
        best = max(even, *higher, key=f_at) if higher else even
        return 0 if best == even else best

    def _gsp_scale(self, predictions: list[SamplePrediction]) -> float:
        total = max(sum(prediction.gsp_count for prediction in predictions), 1e-6)
        scale = self._target(predictions, self.prior.gsp_scale * total) / total
        return float(np.clip(scale, 1 / MAX_CORRECTION, MAX_CORRECTION))

    def _threshold(self, predictions: list[SamplePrediction]) -> float:
        """The score at which there are as many points as objects, and so precision equals recall.

        F is nearly flat around there, and its own peak wanders with the noise of a small sample.
        """
        prior = self.prior.threshold
        uncorrected = sum(len(each.calibrated(1, prior).points) for each in predictions)
        return _threshold_for(predictions, self._target(predictions, uncorrected), prior)

    def _target(self, predictions: list[SamplePrediction], uncorrected: float) -> float:
        """The total to calibrate to: the truth or, on little evidence, nearer `uncorrected`."""
        true, samples = sum(each.truth.count for each in predictions), len(predictions)
        evidence = min(true / ENOUGH_OBJECTS, 1)
        if self.aim is None:
            evidence *= samples / (samples + _PRIOR_SAMPLES)
        return uncorrected + (true * (self.aim or 1) - uncorrected) * evidence


def totals_to_carry(
    learned: list[SamplePrediction], held_out: list[SamplePrediction], aim: float
) -> Floats:
    """What a network should count, by GSP and by points, on samples that it has `learned`.

    That is what the calibrated folds count there, unless they are off in the same direction on
    their `held_out` samples too. They were then too weak to calibrate, and that error is taken out.
    Weak folds also differ far more between the two than the finished network will, hence the limit.
    """

    def shares(predictions: list[SamplePrediction]) -> Floats:
        sums = np.sum([(r.gsp_count, len(r.points), r.truth.count) for r in predictions], axis=0)
        return np.asarray((sums[:2] + 1) / (sums[2] + 1))

    inside, outside = shares(learned), shares(held_out)
    common = np.clip(aim, np.minimum(inside, outside), np.maximum(inside, outside))
    excess = np.clip(inside / common, 1 / _MAX_CARRIED, _MAX_CARRIED)
    return np.asarray(sum(each.truth.count for each in learned) * aim * excess)


def matching(
    calibration: Calibration, predictions: list[SamplePrediction], gsp: float, points: float
) -> Calibration:
    """The nearest calibration at which `predictions` add up to these totals."""
    found = sum(each.gsp_count for each in predictions)
    scale = float(np.clip(gsp / found, 1 / MAX_CORRECTION, MAX_CORRECTION)) if found > 0 else 1.0
    # Where nearly every score is high or low, the last few points would move the threshold far.
    kept = sum(len(each.calibrated(1, calibration.threshold).points) for each in predictions)
    points = np.clip(kept, np.floor(0.99 * points), np.ceil(1.01 * points))
    threshold = _threshold_for(predictions, points, calibration.threshold)
    return msgspec.structs.replace(calibration, gsp_scale=scale, threshold=threshold)


def _threshold_for(predictions: list[SamplePrediction], points: float, prior: float) -> float:
    """The threshold nearest to `prior` that keeps this many points."""
    scores = np.concatenate([[1, LOWEST_THRESHOLD], *(r.points.scores for r in predictions)])
    highest, lowest = np.sort(scores)[::-1][min(round(points), len(scores) - 2) :][:2]
    margin = (highest - lowest) / 10
    return float(np.clip(prior, lowest + margin, highest - margin))


def gsp_weight(predictions: list[SamplePrediction]) -> float:
    """GSP's share of `count`: a half, unless one head is better by over two standard errors.

    Averaging cancels some of each head's noise, and a narrow win on a few images is mostly luck.
    """
    gsp, points, true = np.array(
        [(r.gsp_count, len(r.points), r.truth.count) for r in predictions]
    ).T
    mean_errors = np.abs((gsp + points) / 2 - true)
    gains = {0.5: 0.0}
    for weight, counts in ((1.0, gsp), (0.0, points)):
        gains[weight] = sure_gain(mean_errors - np.abs(counts - true))
    return max(gains, key=gains.__getitem__)


def sure_gain(gains: Floats) -> float:
    """The value that the mean of these gains, one for each sample, is 95% sure to reach."""
    if len(gains) < 2:
        return -np.inf
    error = gains.std(ddof=1) / np.sqrt(len(gains))
    return float(gains.mean() - stdtrit(len(gains) - 1, 0.95) * error)
