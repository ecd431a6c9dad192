"""Calibrating the interval around a count, on the validation set."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from countgeo.counting.counter import Counter
from countgeo.counting.scoring import SamplePrediction, predict_samples
from countgeo_models.card import Calibration
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.output.measures import Blend
from countgeo_pipeline.statistics.intervals import ErrorMargin, Errors

_CUTS = (2, 4)
"""Each sample is also counted in quarters and sixteenths."""
_MOST_CUT = 200
"""At most this many samples are cut, which is enough to show how errors grow with size."""
_MOST_FOLDS = 20
_FOLDS_OF_BLOCKS = 10


@dataclass(frozen=True)
class Sample:
    whole: SamplePrediction
    parts: list[SamplePrediction]


def read_samples(counter: Counter, labelled: Sequence[LabelledArea]) -> Iterator[Sample]:
    """Count each labelled area and its parts, in one pass of the network."""
    by_scene, every = defaultdict(list), math.ceil(len(labelled) / _MOST_CUT)
    for index, item in enumerate(labelled):
        by_scene[item.scene.name].append([item, *([] if index % every else _parts(item))])
    for families in by_scene.values():
        predictions = predict_samples(counter, [item for family in families for item in family])
        for family in families:
            whole, *parts = (next(predictions) for _ in family)
            yield Sample(whole, [part for part in parts if part.is_covered])


def fit_margins(
    samples: list[Sample],
    calibrate: Callable[[list[SamplePrediction]], Calibration],
    gsp: bool,
    pet: bool,
) -> tuple[ErrorMargin, ErrorMargin | None]:
    """The margins of `count`, and of `gsp_count` alone.

    The calibration is fitted to these same samples, which would make their errors look too small.
    So each fold is counted with the calibration that `calibrate` fits to the other folds.
    """
    folds = _folds(samples)
    calibrations = [
        calibrate([s.whole for other in folds if other is not fold for s in other])
        for fold in folds
    ]

    def margin(points: bool) -> ErrorMargin:
        wholes, parts = [], []
        for fold, calibration in zip(folds, calibrations, strict=True):
            blend = Blend(gsp, points, calibration.gsp_weight)
            wholes.append(_errors([s.whole for s in fold], calibration, blend))
            parts.append(_errors([part for s in fold for part in s.parts], calibration, blend))
        return ErrorMargin.fit(wholes, parts)

    return margin(pet), margin(False) if gsp else None


def _parts(item: LabelledArea) -> list[LabelledArea]:
    if item.total is not None:  # A count alone says nothing of its parts.
        return []
    box = Box.around(*item.region.bounds)
    sides = (max(math.sqrt(box.area) / cuts, 1) for cuts in _CUTS)
    parts = (item.within(square.outline) for side in sides for square in box.split(side))
    return [part for part in parts if part.region.area >= 1]


def _folds(samples: list[Sample]) -> list[list[Sample]]:
    """Group samples by scene, or in one scene by position, since neighbours err alike."""
    by_scene = defaultdict(list)
    for sample in samples:
        by_scene[sample.whole.truth.scene.name].append(sample)
    units, folds = list(by_scene.values()), min(len(by_scene), _MOST_FOLDS)
    if len(units) == 1:
        units, folds = [[sample] for sample in samples], _FOLDS_OF_BLOCKS
    runs = np.array_split(np.arange(len(units)), folds)
    return [[sample for at in run for sample in units[at]] for run in runs]


def _errors(predictions: list[SamplePrediction], calibration: Calibration, blend: Blend) -> Errors:
    predictions = [r.calibrated(calibration.gsp_scale, calibration.threshold) for r in predictions]
    rows = [(r.gsp_count, len(r.points), r.truth.count, r.area_px) for r in predictions]
    gsp, points, true, areas_px = np.array(rows, np.float64).reshape(-1, 4).T
    counts = blend.count(gsp, points)
    return Errors(counts, areas_px, true - counts)
