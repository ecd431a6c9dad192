"""Counting samples, which are labelled images, fields or blocks, and scoring the result."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import shapely

from countgeo.counting.counter import Counter
from countgeo.errors import InputError
from countgeo.inputs.units import Length
from countgeo_pipeline.geometry.index import ShapeIndex
from countgeo_pipeline.geometry.points import Points
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.output.measures import Blend
from countgeo_pipeline.statistics.metrics import (
    CountMetrics,
    IntervalMetrics,
    PointMetrics,
    matched_distances,
)
from countgeo_pipeline.tiling.count_map import AREA_PX, COVERAGE, GSP, SUMS
from countgeo_pipeline.tiling.mosaics import Mosaic
from countgeo_pipeline.tiling.plan import plan_tiles
from countgeo_pipeline.tiling.result import TileResult

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class SamplePrediction:
    """What a model found in one sample."""

    truth: LabelledArea
    gsp_count: float
    points: Points
    """The points found, in the scene's pixels."""
    coverage: float
    area_px: float = 0.0
    """The area that was counted, in working pixels."""

    @property
    def is_covered(self) -> bool:
        """Whether it can be scored. A sample with only a total must be covered all over."""
        return bool(self.coverage > (1e-6 if self.truth.total is None else 0.99))

    def calibrated(self, gsp_scale: float, threshold: float) -> "SamplePrediction":
        points = self.points[self.points.scores >= threshold]
        return replace(self, gsp_count=self.gsp_count * gsp_scale, points=points)


@dataclass(frozen=True)
class Accuracy:
    """A model's errors. `gsp_count` or `point_count` is None if the model lacks that head."""

    samples: int
    """The number of images, fields or blocks that were scored."""
    objects: float
    count: CountMetrics
    gsp_count: CountMetrics | None
    point_count: CountMetrics | None
    points: PointMetrics | None
    """None if the model finds no points, or if the labels are only counts."""
    intervals: IntervalMetrics | None = None


@dataclass(frozen=True)
class SampleScore:
    """One image's or field's true count, and what the model counted there."""

    name: str
    true: float
    count: float


@dataclass(frozen=True)
class Evaluation(Accuracy):
    rows: tuple[SampleScore, ...] = ()


def predict_samples(
    counter: Counter, samples: Sequence[LabelledArea]
) -> Iterator[SamplePrediction]:
    """Count each sample as `infer` would count a field of that shape, on its scene alone.

    Dots that lie on no-data are left out of the truth.
    """
    by_scene = defaultdict(list)
    for sample in samples:
        by_scene[sample.scene.name].append(sample)
    tiling, plans = counter.tiling, []
    for together in by_scene.values():
        scene = together[0].scene
        on_map = scene.shapes_to_map(np.array([sample.region for sample in together]), scene.crs)
        regions = ShapeIndex(on_map, scene.crs)
        plans.append((together, regions, list(plan_tiles(Mosaic("", (scene,)), tiling, regions))))
    results = counter.map(
        lambda tile: counter.count([tile])[0],
        (tile.with_fields(regions, tiling) for _, regions, tiles in plans for tile in tiles),
    )
    for together, _, tiles in plans:
        grid = Grid.of(together[0].scene, tiling.scale)
        yield from _summed(together, grid, filter(None, islice(results, len(tiles))))


def _summed(
    samples: list[LabelledArea], grid: Grid, results: Iterable[TileResult]
) -> Iterator[SamplePrediction]:
    """The predictions for the samples of one scene, from the results of its tiles."""
    sums = np.zeros((SUMS, len(samples)))
    dots = [grid.from_scene(sample.dots, sample.scene) for sample in samples]
    top_down = [np.argsort(xy[:, 1]) for xy in dots]
    heights = [xy[order, 1] for xy, order in zip(dots, top_down, strict=True)]
    visible = [np.zeros(len(xy), dtype=bool) for xy in dots]
    found: list[list[Points]] = [[] for _ in samples]
    for result in results:
        sums[:, result.rows] += result.sums
        point, holder = result.hits
        for at, row in enumerate(result.rows):
            found[row].append(result.points[point[holder == at]])
            level = top_down[row][slice(*np.searchsorted(heights[row], result.box[1::2]))]
            visible[row][level] |= result.covers(dots[row][level])
    for row, sample in enumerate(samples):
        truth = replace(sample, dots=sample.dots[visible[row]])
        gsp_count, coverage, area_px = sums[[GSP, COVERAGE, AREA_PX], row]
        yield SamplePrediction(truth, gsp_count, Points.concatenate(found[row]), coverage, area_px)


def count_window(counter: Counter, scene: Scene, window: shapely.Geometry) -> SamplePrediction:
    """Count any shape on a scene, given in the scene's pixels."""
    return next(predict_samples(counter, [LabelledArea(scene, window)]))


def join_pieces(predictions: list[SamplePrediction]) -> list[SamplePrediction]:
    """Make one prediction of each field that spans images, in the pixels of its largest piece."""
    by_name = defaultdict(list)
    for at, prediction in enumerate(predictions):
        by_name[prediction.truth.name or at].append(prediction)
    return [pieces[0] if len(pieces) == 1 else _joined(pieces) for pieces in by_name.values()]


def _joined(pieces: list[SamplePrediction]) -> SamplePrediction:
    first = max(pieces, key=lambda piece: piece.area_px).truth
    scene, regions, dots, points = first.scene, [], [], []
    for piece in pieces:
        own = piece.truth.scene
        on_map = own.shapes_to_map(np.array([piece.truth.region]), scene.crs)
        regions.append(scene.shapes_to_pixels(on_map, scene.crs)[0])
        dots.append(scene.to_pixels(own.to_map(piece.truth.dots, scene.crs), scene.crs))
        xy = scene.to_pixels(own.to_map(piece.points.xy, scene.crs), scene.crs)
        points.append(piece.points.moved_to(xy))
    total = None if first.total is None else round(sum(piece.truth.count for piece in pieces), 9)
    return SamplePrediction(
        replace(first, region=shapely.union_all(regions), dots=np.vstack(dots), total=total),
        sum(piece.gsp_count for piece in pieces),
        Points.concatenate(points),
        float(np.average([piece.coverage for piece in pieces], weights=shapely.area(regions))),
        sum(piece.area_px for piece in pieces),
    )


def only_covered(predictions: list[SamplePrediction]) -> list[SamplePrediction]:
    seen = [prediction for prediction in predictions if prediction.is_covered]
    if not seen:
        raise InputError(
            "All the labelled areas lie on no-data. Check that the files belong together."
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


def score_each(predictions: Sequence[SamplePrediction], blend: Blend) -> tuple[SampleScore, ...]:
    gsp, found = np.array([(p.gsp_count, len(p.points)) for p in predictions]).T
    return tuple(
        SampleScore(p.truth.name or p.truth.scene.name, float(p.truth.count), count)
        for p, count in zip(predictions, blend.count(gsp, found).tolist(), strict=True)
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
        found[scene.name].append(prediction.points.xy * unit)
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
