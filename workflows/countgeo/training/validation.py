"""Scoring networks on samples that they never trained on.

The calibration and the intervals are fitted to those same samples. So each group of samples is
scored with what was fitted to the other groups.
"""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from countgeo.counting.counter import Counter
from countgeo.counting.scoring import (
    Accuracy,
    SamplePrediction,
    only_covered,
    predict_samples,
    score,
)
from countgeo.inputs.compatibility import as_rgb
from countgeo.inputs.units import Length
from countgeo.training.calibration import (
    ENOUGH_OBJECTS,
    LOWEST_THRESHOLD,
    MAX_CORRECTION,
    Calibrator,
    matching,
    totals_to_carry,
)
from countgeo.training.intervals import Group, Sample, in_groups, read_samples
from countgeo_models.card import Calibration, Card
from countgeo_models.model_file import Model
from countgeo_models.network.network import Network
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.folds import Fold, area_px, samples_of
from countgeo_pipeline.output.measures import Blend
from countgeo_pipeline.statistics.intervals import LEAST_SAMPLES, ErrorMargin, Errors
from countgeo_pipeline.statistics.metrics import CountMetrics, IntervalMetrics

Scored = Sequence[tuple[Network, list[LabelledArea]]]
"""Networks, each with the samples that it has not trained on."""

CARRYING_PX = 3_000_000
"""The most imagery on which a calibration is carried from the folds to the final network."""
_TIMING_S = 1.0

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Validation:
    calibration: Calibration
    accuracy: Accuracy
    predictions: list[SamplePrediction]
    errors: Errors
    """Those of `count`, in the order of `predictions`."""
    groups: list[Group]
    aim: float
    """The multiple of the true total that calibration aimed for."""


@dataclass(frozen=True)
class Validator:
    scale: Scale
    radius: Length
    radius_px: float
    """The radius in working pixels."""
    device: str
    duplicates: Calibration
    """Says how duplicate points are found, and has a threshold of 0.5 and a scale of 1."""
    threshold: float | None = None
    """From --threshold. It is used as it is."""

    def counter(self, model: Model, calibration: Calibration | None = None) -> Counter:
        """It counts in the precision of training, so only a diverged network overflows."""
        return Counter(model, self.scale, self.device, "bf16", calibration=calibration)

    def seconds_per_px(self, model: Model, samples: list[LabelledArea]) -> float:
        """Time a part of the validation, so that training can leave room for the whole."""
        counter, pixels = self._uncalibrated(model, self.duplicates), 0.0
        next(read_samples(counter, samples[:1]))  # The first call can be many times as slow.
        started = time.monotonic()
        for sample in samples:
            next(read_samples(counter, [sample]))
            pixels += area_px([sample], self.scale)
            if time.monotonic() - started > _TIMING_S:
                break
        return (time.monotonic() - started) / pixels

    def validate(
        self,
        card: Card,
        scored: Scored,
        prior: Calibration,
        aim: float | None = None,
        is_fixed: bool = False,
    ) -> Validation:
        """Calibrate and score. `Calibrator` describes `prior`, `aim` and `is_fixed`."""
        samples = self._read(card, scored, prior)
        wholes = [sample.whole for sample in samples]
        gsp, pet = bool(card.architecture.gsp), bool(card.architecture.pet)
        calibrator = Calibrator(prior, gsp, pet, aim, is_fixed, threshold=self.threshold)
        calibrator = replace(calibrator, floor=calibrator.best_floor(wholes, self.radius))
        groups = []
        for group in in_groups(samples):
            others = [each.whole for each in samples if not any(each is own for own in group)]
            groups.append(Group(group, calibrator.fit(others) if others else prior))
        calibration = calibrator.fit(wholes)

        predictions = [prediction for group in groups for prediction in group.predictions]
        blend = Blend(gsp, pet, calibration.gsp_weight)
        accuracy = score(predictions, blend, self.radius)
        errors = Errors.joined([group.errors(gsp, pet)[0] for group in groups])
        accuracy = replace(accuracy, count=CountMetrics.of(errors.counts, errors.true))
        before = [
            each.calibrated(prior.gsp_scale, self.threshold or prior.threshold) for each in wholes
        ]
        accuracy = _with_biases(accuracy, score(before, blend, self.radius))
        return Validation(calibration, accuracy, predictions, errors, groups, aim or 1)

    def with_intervals(self, card: Card, scored: Scored, validation: Validation) -> Validation:
        """Add the margins to the calibration, and how well they hold to the accuracy."""
        gsp, pet = bool(card.architecture.gsp), bool(card.architecture.pet)
        groups, calibration = validation.groups, validation.calibration
        margin, gsp_margin = self._margins(groups, gsp, pet)
        rgb_margin = rgb_gsp_margin = None
        if card.imagery.takes_rgb:
            bands = card.imagery.bands
            in_rgb = [
                (network, [replace(area, scene=as_rgb(area.scene, bands)) for area in areas])
                for network, areas in scored
            ]
            samples = self._read(card, in_rgb, calibration)
            rgb = [Group(group, calibration) for group in in_groups(samples)]
            rgb_margin, rgb_gsp_margin = self._margins(rgb, gsp, pet)
        calibration = msgspec.structs.replace(
            calibration,
            radius_px=self.radius_px,
            margin=margin,
            gsp_margin=gsp_margin,
            rgb_margin=rgb_margin,
            rgb_gsp_margin=rgb_gsp_margin,
        )
        held = self._coverage(groups, gsp, pet, _f(validation.accuracy))
        accuracy = replace(validation.accuracy, intervals=held)
        _warn(accuracy, margin)
        return replace(validation, calibration=calibration, accuracy=accuracy)

    def carried_over(
        self, final: Model, scored: Scored, folds: list[Fold], validation: Validation
    ) -> Calibration:
        """The folds' calibration, for the network that then trained on all the labels.

        That network has biases of its own, and no labels are left to measure them on. So it is made
        to count what the calibrated folds do, on samples that both have trained on.
        """
        calibration = validation.calibration
        wanted: list[SamplePrediction] = []
        found: list[SamplePrediction] = []
        for (network, _), fold in zip(scored, folds, strict=True):
            samples = sorted(samples_of(fold.training, self.scale), key=lambda each: -each.count)
            room_px = min(area_px(fold.held_out, self.scale), CARRYING_PX / len(folds))
            samples = samples[:: math.ceil(area_px(samples, self.scale) / room_px)]
            for model, into in ((Model(final.card, network), wanted), (final, found)):
                into += predict_samples(self._uncalibrated(model, calibration), samples)
        wanted = [each.calibrated(calibration.gsp_scale, calibration.threshold) for each in wanted]
        totals = totals_to_carry(wanted, validation.predictions, validation.aim)
        carried = matching(calibration, found, *totals)
        return msgspec.structs.replace(carried, threshold=self.threshold or carried.threshold)

    def _read(self, card: Card, scored: Scored, rule: Calibration) -> list[Sample]:
        samples = [
            sample
            for network, areas in scored
            for sample in read_samples(self._uncalibrated(Model(card, network), rule), areas)
        ]
        only_covered([sample.whole for sample in samples])
        return [sample for sample in samples if sample.whole.is_covered]

    def _margins(
        self, groups: list[Group], gsp: bool, pet: bool
    ) -> tuple[ErrorMargin | None, ErrorMargin | None]:
        """The margins of `count`, and of `gsp_count` alone."""
        predictions = [prediction for group in groups for prediction in group.predictions]
        if len(predictions) < LEAST_SAMPLES:
            return None, None
        f = _f(score(predictions, Blend(gsp, pet, 0.5), self.radius))
        with_points, without = ([g.errors(gsp, points) for g in groups] for points in (pet, False))
        return ErrorMargin.fit(with_points, f), ErrorMargin.fit(without, f) if gsp else None

    def _coverage(
        self, groups: list[Group], gsp: bool, pet: bool, f: float | None
    ) -> IntervalMetrics | None:
        errors, rows = [group.errors(gsp, pet) for group in groups], []
        for at, (own, _) in enumerate(errors):
            others = errors[:at] + errors[at + 1 :]
            if sum(len(whole.counts) for whole, _ in others) < LEAST_SAMPLES:
                return None
            rows.append([*ErrorMargin.fit(others, f).interval(own.counts, own.areas_px), own.true])
        return IntervalMetrics.of(*np.hstack(rows))

    def _uncalibrated(self, model: Model, rule: Calibration) -> Counter:
        lowest = min(self.threshold or 1, rule.threshold, LOWEST_THRESHOLD)
        calibration = msgspec.structs.replace(rule, threshold=lowest, gsp_scale=1.0)
        return self.counter(model, calibration)


def _f(accuracy: Accuracy) -> float | None:
    return accuracy.points.f if accuracy.points else None


def _with_biases(accuracy: Accuracy, before: Accuracy) -> Accuracy:
    """Take the biases from before calibration. After it, they are near zero by construction."""
    changes = {
        name: replace(metrics, percent_bias=getattr(before, name).percent_bias)
        for name in ("count", "gsp_count", "point_count")
        if (metrics := getattr(accuracy, name))
    }
    return replace(accuracy, **changes)


def _warn(accuracy: Accuracy, margin: ErrorMargin | None) -> None:
    bias = accuracy.gsp_count.percent_bias if accuracy.gsp_count else None
    if bias and not 1 / MAX_CORRECTION <= 1 + bias / 100 <= MAX_CORRECTION:
        log.warning("The count map is off by %+.0f%%. Train for longer, or label more.", bias)
    if accuracy.objects < ENOUGH_OBJECTS or accuracy.samples < LEAST_SAMPLES:
        log.warning(
            "Validation has only %.0f objects in %d images, plots or blocks, and says little.",
            accuracy.objects,
            accuracy.samples,
        )
    if not margin:
        log.warning(
            "This model will give no count_low and count_high: they need %d images, plots or "
            "blocks to validate on.",
            LEAST_SAMPLES,
        )
