"""Counting labelled ground, and scoring the result against its labels."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely

from countgeo.counting.counter import Counter
from countgeo.errors import InputError
from countgeo.inputs.units import Length
from countgeo_models.card import Card
from countgeo_models.network.architecture import CELL_PX
from countgeo_pipeline.arrays import Floats, Ints, Mask, Shapes
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.output.measures import Blend
from countgeo_pipeline.statistics.intervals import ErrorMargin
from countgeo_pipeline.statistics.metrics import (
    CountMetrics,
    IntervalMetrics,
    PointMetrics,
    matched_distances,
)
from countgeo_pipeline.tiling.count_map import AREA_PX, COVERAGE, GSP, SUMS
from countgeo_pipeline.tiling.mosaics import Mosaic
from countgeo_pipeline.tiling.plan import plan_tiles

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class SamplePrediction:
    """What a model found on one piece of labelled ground."""

    truth: LabelledArea
    gsp_count: float
    points: Floats
    """(n, 2) in the scene's pixels"""
    scores: Floats
    coverage: float
    area_px: float = 0.0
    """The covered ground, in working pixels."""

    @property
    def is_seen(self) -> bool:
        """Unseen ground has no count, and a count alone is true only of all its ground."""
        return bool(self.coverage > (1e-6 if self.truth.total is None else 0.99))

    def calibrated(self, gsp_scale: float, threshold: float) -> "SamplePrediction":
        sure = self.scores >= threshold
        return replace(
            self,
            gsp_count=self.gsp_count * gsp_scale,
            points=self.points[sure],
            scores=self.scores[sure],
        )


@dataclass(frozen=True)
class Accuracy:
    """Each kind of count is None where the model has no head for it."""

    samples: int
    """The images, fields or blocks that were each counted."""
    objects: float
    count: CountMetrics
    gsp_count: CountMetrics | None
    point_count: CountMetrics | None
    points: PointMetrics | None
    """None too where the labels are counts alone."""
    intervals: IntervalMetrics | None = None


def blend_for(card: Card, points: bool = True) -> Blend:
    """How a model's `count` is made, with its points or without them."""
    heads, calibration = card.architecture, card.calibration
    factors = calibration.margin if points else calibration.gsp_margin
    margin = ErrorMargin(*factors) if factors else None
    return Blend(bool(heads.gsp), bool(heads.pet and points), calibration.gsp_weight, margin)


def predict_samples(
    counter: Counter, samples: Sequence[LabelledArea]
) -> Iterator[SamplePrediction]:
    """Count each sample as `infer` would count a field of that shape, on its scene alone.

    Dots on no-data cannot be seen, and are left out of the truth.
    """
    by_scene = defaultdict(list)
    for sample in samples:
        by_scene[sample.scene.name].append(sample)
    for together in by_scene.values():
        scene = together[0].scene
        sums = np.zeros((SUMS, len(together)))
        grid = Grid.of(scene, counter.tiling.scale)
        dots = [grid.from_scene(sample.dots, scene) for sample in together]
        shown = [np.zeros(len(xy), dtype=bool) for xy in dots]
        found: list[list[Floats]] = [[np.empty((0, 3))] for _ in together]
        for tile in plan_tiles(Mosaic("", (scene,)), counter.tiling, _Regions(scene, together)):
            if result := counter.count([tile])[0]:
                sums[:, result.rows] += result.sums
                imaged = result.imaged_cells()
                points = np.column_stack([result.pixels, result.scores])
                for at, row in enumerate(result.rows):
                    found[row].append(points[result.hits[0, result.hits[1] == at]])
                    shown[row] |= _on(imaged, Box(*result.box), dots[row])
        for row, sample in enumerate(together):
            points, truth = (
                np.concatenate(found[row]),
                replace(sample, dots=sample.dots[shown[row]]),
            )
            gsp_count, coverage, area_px = sums[[GSP, COVERAGE, AREA_PX], row]
            yield SamplePrediction(truth, gsp_count, points[:, :2], points[:, 2], coverage, area_px)


def only_covered(predictions: list[SamplePrediction]) -> list[SamplePrediction]:
    seen = [prediction for prediction in predictions if prediction.is_seen]
    if not seen:
        raise InputError(
            "All the labelled ground lies on no-data. Check that the files belong together."
        )
    if unseen := len(predictions) - len(seen):
        log.warning("Left out %d labelled images, fields or blocks that lie on no-data.", unseen)
    return seen


def score(predictions: Sequence[SamplePrediction], blend: Blend, radius: Length) -> Accuracy:
    true = np.array([prediction.truth.count for prediction in predictions], dtype=np.float64)
    gsp = np.array([prediction.gsp_count for prediction in predictions])
    found = np.array([len(prediction.points) for prediction in predictions], dtype=np.float64)
    has_dots = all(prediction.truth.total is None for prediction in predictions)
    counts, areas_px = blend.count(gsp, found), np.array([r.area_px for r in predictions])
    bounds = blend.margin.interval(counts, areas_px) if blend.margin else None
    return Accuracy(
        samples=len(predictions),
        objects=float(true.sum()),
        count=CountMetrics.of(counts, true),
        gsp_count=CountMetrics.of(gsp, true) if blend.gsp else None,
        point_count=CountMetrics.of(found, true) if blend.pet else None,
        points=_score_points(predictions, radius) if blend.pet and has_dots else None,
        intervals=IntervalMetrics.of(*bounds, true) if bounds else None,
    )


def check_radius(radius: Length, samples: Sequence[LabelledArea]) -> None:
    if radius.in_metres and (lacking := [s.scene for s in samples if not s.scene.pixel_m]):
        raise InputError(
            f"--radius is in metres, and the resolution of {lacking[0].name} is unknown. Give it "
            "in pixels, such as 10px, or pass --resolution."
        )


def _score_points(predictions: Sequence[SamplePrediction], radius: Length) -> PointMetrics:
    """Match a scene at a time, so that a pair on two sides of a block's edge still matches."""
    found, true = defaultdict(list), defaultdict(list)
    for prediction in predictions:
        scene = prediction.truth.scene
        unit = np.array(scene.pixel_m if radius.in_metres else 1.0)
        found[scene.name].append(prediction.points * unit)
        true[scene.name].append(prediction.truth.dots * unit)
    distances = [
        matched_distances(np.vstack(found[s]), np.vstack(true[s]), radius.size) for s in found
    ]
    return PointMetrics.of(
        np.concatenate(distances),
        found=sum(len(prediction.points) for prediction in predictions),
        true=sum(len(prediction.truth.dots) for prediction in predictions),
        radius=radius.size,
        unit=radius.unit,
    )


def _on(cells: Mask, box: Box, xy: Floats) -> Mask:
    """Which positions lie on a true cell of a mask that fills the box."""
    at = np.floor((xy - box.corner) / CELL_PX).astype(np.intp)
    inside = np.asarray(((at >= 0) & (at < cells.shape[::-1])).all(axis=1))
    inside[inside] = cells[at[inside, 1], at[inside, 0]]
    return inside


class _Regions:
    """Labelled regions, standing in for fields."""

    def __init__(self, scene: Scene, samples: list[LabelledArea]) -> None:
        regions = np.array([sample.region for sample in samples])
        self._tree = shapely.STRtree(scene.shapes_to_map(regions, scene.crs))

    def near(self, area: shapely.Geometry, crs: str | None) -> tuple[Ints, Shapes]:
        rows = np.sort(self._tree.query(area, predicate="intersects"))
        return rows, self._tree.geometries[rows]
