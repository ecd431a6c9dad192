"""Counting samples and their parts, and fitting the interval around a count to their errors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from countgeo.counting.counter import Counter
from countgeo.counting.scoring import SamplePrediction, predict_samples
from countgeo_models.card import Calibration
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.output.measures import Blend
from countgeo_pipeline.statistics.intervals import Errors

_CUTS = (2, 4)
"""Each sample is also counted in quarters and sixteenths."""
_MOST_CUT = 200
"""At most this many samples are cut, which is enough to show how errors grow with size."""
_MOST_GROUPS = 10


@dataclass(frozen=True)
class Sample:
    whole: SamplePrediction
    parts: list[SamplePrediction]


@dataclass(frozen=True)
class Group:
    """Some samples, and the calibration that was fitted to all the others."""

    samples: list[Sample]
    calibration: Calibration

    @property
    def predictions(self) -> list[SamplePrediction]:
        return self._calibrated([sample.whole for sample in self.samples])

    def errors(self, gsp: bool, pet: bool) -> tuple[Errors, Errors]:
        """The errors of the whole samples and of their parts, with these heads in `count`."""
        blend = Blend(gsp, pet, self.calibration.gsp_weight)
        parts = self._calibrated([part for sample in self.samples for part in sample.parts])
        return _errors(self.predictions, blend), _errors(parts, blend)

    def _calibrated(self, predictions: list[SamplePrediction]) -> list[SamplePrediction]:
        settings = self.calibration.gsp_scale, self.calibration.threshold
        return [prediction.calibrated(*settings) for prediction in predictions]


def read_samples(counter: Counter, labelled: Sequence[LabelledArea]) -> Iterator[Sample]:
    """Count each labelled area and its parts, in one pass of the network."""
    by_scene, every = defaultdict(list), math.ceil(len(labelled) / _MOST_CUT)
    for index, item in enumerate(labelled):
        parts = [] if index % every else _parts(item)
        by_scene[item.scene.name].append([item, *parts])
    for families in by_scene.values():
        predictions = predict_samples(counter, [item for family in families for item in family])
        for family in families:
            whole, *found = (next(predictions) for _ in family)
            yield Sample(whole, [part for part in found if part.is_covered])


def in_groups(samples: list[Sample]) -> list[list[Sample]]:
    """Group samples by scene, or in a few scenes by position, since neighbours err alike."""
    by_scene = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.whole.truth.region.bounds):
        by_scene[sample.whole.truth.scene.name].append(sample)
    units = [by_scene[name] for name in sorted(by_scene)]
    if len(units) < 3:
        units = [[sample] for unit in units for sample in unit]
    runs = np.array_split(np.arange(len(units)), min(len(units), _MOST_GROUPS))
    return [[sample for at in run for sample in units[at]] for run in runs]


def _parts(item: LabelledArea) -> list[LabelledArea]:
    if item.total is not None:  # A count alone says nothing of its parts.
        return []
    box = Box.around(*item.region.bounds)
    sides = (max(math.sqrt(box.area) / cuts, 1) for cuts in _CUTS)
    parts = (item.within(square.outline) for side in sides for square in box.split(side))
    return [part for part in parts if part.region.area >= 1]


def _errors(predictions: list[SamplePrediction], blend: Blend) -> Errors:
    rows = [(r.gsp_count, len(r.points), r.truth.count, r.area_px) for r in predictions]
    gsp, points, true, areas_px = np.array(rows, np.float64).reshape(-1, 4).T
    counts = blend.count(gsp, points)
    return Errors(counts, areas_px, true - counts)
