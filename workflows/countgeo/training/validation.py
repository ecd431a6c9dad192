"""Validation: set the threshold, remove the count's bias, and say how good the model is."""

import logging
import time
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
import torch

from countgeo.counting.counter import Counter, blend_for
from countgeo.counting.scoring import Accuracy, SamplePrediction, only_covered, score
from countgeo.inputs.units import Length
from countgeo.training.intervals import fit_margins, read_samples
from countgeo_models.card import Calibration
from countgeo_models.model_file import Model
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.output.measures import Blend
from countgeo_pipeline.statistics.intervals import LEAST_SAMPLES

_LOWEST_THRESHOLD = 0.05
LOW_THRESHOLDS = (0.1, 0.2, 0.3)
_MAX_CORRECTION = 2
"""The most that calibration scales the count map, up or down. A larger error gets a warning."""
_ENOUGH_SAMPLES = 6
"""With fewer validation samples, `count` uses GSP alone, and its bias is corrected less."""
_ENOUGH_OBJECTS = 50
_TIMING_S = 1.0

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Validator:
    samples: list[LabelledArea]
    scale: Scale
    radius: Length
    device: torch.device
    duplicates: Calibration
    """Its `apart_px` and `merge_duplicates` are used as they are."""
    prior: Calibration
    """The calibration to start from."""
    threshold: float | None = None
    """From --threshold. It is used as it is."""
    quiet: bool = False
    enough_objects: int = _ENOUGH_OBJECTS
    """With fewer validation objects, the calibration moves only part of the way from `prior`."""

    def estimate_seconds(self, model: Model) -> float:
        """Time a part of the validation, so that training can leave room for the whole."""
        counter, started, area = self._uncalibrated(model), time.monotonic(), 0.0
        for sample in self.samples:
            next(read_samples(counter, [sample]))
            area += sample.region.area
            if time.monotonic() - started > _TIMING_S:
                break
        return (time.monotonic() - started) * sum(s.region.area for s in self.samples) / area

    def calibrate(self, model: Model) -> tuple[Calibration, Accuracy]:
        samples = list(read_samples(self._uncalibrated(model), self.samples))
        predictions = only_covered([sample.whole for sample in samples])
        heads = bool(model.network.gsp), bool(model.network.pet)
        fit = partial(self._fit, *heads, self._floor(predictions))
        calibration = fit(predictions)
        if not self.quiet:
            _warn(predictions, heads[0])
        if len(predictions) >= LEAST_SAMPLES:
            seen = [sample for sample in samples if sample.whole.is_covered]
            margin, gsp_margin = fit_margins(seen, fit, *heads)
            calibration = msgspec.structs.replace(calibration, margin=margin, gsp_margin=gsp_margin)
        predictions = [
            r.calibrated(calibration.gsp_scale, calibration.threshold) for r in predictions
        ]
        card = msgspec.structs.replace(model.card, calibration=calibration)
        return calibration, score(predictions, blend_for(card), self.radius)

    def _floor(self, predictions: list[SamplePrediction]) -> float:
        """A lower limit for the threshold: the one of `LOW_THRESHOLDS` with the best F, or 0.

        Without it, the threshold would fall until false points made up for the missed objects.
        """
        even = _threshold(
            predictions,
            sum(r.truth.count for r in predictions),
            self.prior.threshold,
            self.enough_objects,
        )

        def f_at(threshold: float) -> float:
            kept = [prediction.calibrated(1, threshold) for prediction in predictions]
            points = score(kept, Blend(False, True, 0), self.radius).points
            return points.f if points else 0

        higher = [threshold for threshold in LOW_THRESHOLDS if threshold > even]
        best = max(even, *higher, key=f_at) if higher else even
        return 0 if best == even else best

    def _fit(
        self, gsp: bool, pet: bool, floor: float, predictions: list[SamplePrediction]
    ) -> Calibration:
        true = sum(prediction.truth.count for prediction in predictions)
        gsp_scale = (
            _gsp_scale(predictions, true, self.prior.gsp_scale, self.enough_objects) if gsp else 1.0
        )
        threshold = self.threshold or max(
            _threshold(predictions, true, self.prior.threshold, self.enough_objects), floor
        )
        predictions = [prediction.calibrated(gsp_scale, threshold) for prediction in predictions]
        blend = Blend(
            gsp, pet, _gsp_weight(predictions) if len(predictions) >= _ENOUGH_SAMPLES else 1.0
        )
        return msgspec.structs.replace(
            self.duplicates,
            threshold=threshold,
            gsp_scale=gsp_scale,
            gsp_weight=blend.weight,
            radius_px=self.radius_px(),
        )

    def _uncalibrated(self, model: Model) -> Counter:
        lowest = min(self.threshold or 1, _LOWEST_THRESHOLD)
        calibration = msgspec.structs.replace(self.duplicates, threshold=lowest)
        return Counter(model, self.scale, self.device, calibration=calibration)

    def radius_px(self) -> float:
        """The radius in working pixels."""
        scene = self.samples[0].scene
        pixel_m = scene.resolution_m if self.radius.in_metres else None
        return self.radius.size / (pixel_m or 1) / self.scale.pixels_of(scene)[0]


def _warn(predictions: list[SamplePrediction], gsp: bool) -> None:
    true, total = np.sum([(r.truth.count, r.gsp_count) for r in predictions], axis=0)
    if gsp and not total / _MAX_CORRECTION <= _target_total(true, total) <= total * _MAX_CORRECTION:
        log.warning("The model counts %.0f objects of %.0f. Train for longer.", total, true)
    if len(predictions) < _ENOUGH_SAMPLES or true < _ENOUGH_OBJECTS:
        log.warning(
            "Validation has only %.0f objects in %d images or blocks, and says little.",
            true,
            len(predictions),
        )
    if len(predictions) < LEAST_SAMPLES:
        log.warning(
            "This model will give no count_low and count_high: they need %d validation images or "
            "blocks, and it has %d.",
            LEAST_SAMPLES,
            len(predictions),
        )


def _gsp_scale(
    predictions: list[SamplePrediction], true: float, prior: float, enough: int = _ENOUGH_OBJECTS
) -> float:
    """The factor that makes the total right, as far as the samples agree that it is wrong."""
    total = max(sum(prediction.gsp_count for prediction in predictions), 1e-6)
    change = _target_total(true, prior * total, enough) - prior * total
    if 1 < len(predictions) < _ENOUGH_SAMPLES:
        # With so few samples, shrink the correction by as much as chance could explain.
        errors = [r.truth.count - r.gsp_count * true / total for r in predictions]
        chance = len(errors) * float(np.var(errors, ddof=1))
        change *= max(1 - chance / max((true - prior * total) ** 2, 1e-6), 0)
    return float(np.clip(prior + change / total, 1 / _MAX_CORRECTION, _MAX_CORRECTION))


def _threshold(
    predictions: list[SamplePrediction], true: float, prior: float, enough: int = _ENOUGH_OBJECTS
) -> float:
    """The score at which there are as many points as objects, and so precision equals recall.

    F is nearly flat around there, and its own peak wanders with the noise of a small sample.
    """
    scores = np.sort(
        np.concatenate([[1, _LOWEST_THRESHOLD], *(r.points.scores for r in predictions)])
    )[::-1]
    kept = min(
        round(_target_total(true, int((scores[1:] >= prior).sum()), enough)), len(scores) - 2
    )
    highest, lowest = scores[kept : kept + 2]
    margin = (highest - lowest) / 10
    return float(np.clip(prior, lowest + margin, highest - margin))


def _gsp_weight(predictions: list[SamplePrediction]) -> float:
    """GSP's share of `count`: a half, unless one head is better by over two standard errors.

    Averaging cancels some of each head's noise, and a narrow win on a few images is mostly luck.
    """
    gsp, points, true = np.array(
        [(r.gsp_count, len(r.points), r.truth.count) for r in predictions]
    ).T
    mean_errors = np.abs((gsp + points) / 2 - true)
    sure_gains = {0.5: 0.0}
    for weight, counts in ((1.0, gsp), (0.0, points)):
        gains = mean_errors - np.abs(counts - true)
        sure_gains[weight] = gains.mean() - 2 * gains.std(ddof=1) / np.sqrt(len(gains))
    return max(sure_gains, key=sure_gains.__getitem__)


def _target_total(true: float, uncorrected: float, enough: int = _ENOUGH_OBJECTS) -> float:
    """The total to calibrate to: `true`, or with few objects, a value nearer `uncorrected`."""
    return uncorrected + (true - uncorrected) * min(true / enough, 1)
