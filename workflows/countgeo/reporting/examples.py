"""The accuracy report's examples: a labelled image beside the output of each head."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from countgeo.counting.counter import Counter
from countgeo.counting.scoring import SamplePrediction
from countgeo.inputs.units import Length
from countgeo.reporting.charts import heat_map
from countgeo.reporting.pictures import View
from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.window import read_mosaic
from countgeo_pipeline.statistics.metrics import match_points

_WIDEST_PX = 512
_WORST = 3


@dataclass(frozen=True)
class Example:
    kind: str
    prediction: SamplePrediction
    count: float
    picture: str
    outline: str
    marks: dict[str, tuple[int, str]]
    """For each kind of mark, how many the sample has, and the SVG path of those in view."""
    activation: str | None
    split: str | None
    is_whole: bool


def choose(true: Floats, counts: Floats) -> dict[int, str]:
    """Captions by sample index: the worst few, and the median and best that hold objects."""
    order = np.argsort(-np.abs(counts - true), kind="stable")
    chosen = dict.fromkeys(order[:_WORST].tolist(), "Among the largest errors")
    if len(order := order[true[order] > 0]):
        chosen.setdefault(int(order[len(order) // 2]), "The median error")
        chosen.setdefault(int(order[-1]), "The smallest error")
    return chosen


def illustrate(
    predictions: Sequence[SamplePrediction],
    at: int,
    kind: str,
    count: float,
    counter: Counter,
    radius: Length,
) -> Example:
    prediction, tiling = predictions[at], counter.tiling
    scene, blend = prediction.truth.scene, counter.blend
    grid = Grid.of(scene, tiling.scale)
    marks = _marks(predictions, at, radius) if blend.pet else {"label": prediction.truth.dots}

    region = prediction.truth.region
    corners = grid.from_scene(shapely.get_coordinates(region), scene)
    low, high = corners.min(axis=0), corners.max(axis=0)
    side = int(min(np.ceil((high - low).max().round(2)), _WIDEST_PX))
    centre = (low + high) / 2
    if not (is_whole := (high - low).max() < side + 1):
        faults = np.vstack([xy for name, xy in marks.items() if name != "hit"])
        target = faults[[len(faults) // 2]] if len(faults) else region.point_on_surface().coords
        slack = np.maximum(high - low - side, 0) / 2
        centre = grid.from_scene(np.array(target), scene)[0].clip(centre - slack, centre + slack)
    left, top = (centre - side / 2).round().astype(int).tolist()
    box = Box(left, top, left + side, top + side)

    blocks = box.snapped(tiling.block_px)
    window = read_mosaic([scene], grid, blocks.grown(tiling.halo_px))
    [seen] = counter.predict([window])
    valid = window.valid[box.within(window.box)]

    def in_view(values: Floats) -> Floats:
        down, across = np.array(blocks.shape) // values.shape
        pixels = values.repeat(down, axis=0).repeat(across, axis=1)[box.within(blocks)]
        return np.where(valid, pixels, np.nan)

    activation = split = None
    if blend.gsp:
        cells = in_view(seen.cells)
        # The floor keeps an empty area dark. Scaled to its own peak, noise would look like objects.
        activation = heat_map(cells / np.nanmax(cells, initial=0.05), "inferno")
    if seen.split is not None:
        split = heat_map(in_view(seen.split), "coolwarm")
    view = View.of(grid, box)
    return Example(
        kind,
        prediction,
        count,
        view.photograph([scene]),
        view.rings(scene.shapes_to_map(np.array([region]), scene.crs)[0]),
        {name: (len(xy), view.dots(scene.to_map(xy, scene.crs))) for name, xy in marks.items()},
        activation,
        split,
        is_whole,
    )


def _marks(predictions: Sequence[SamplePrediction], at: int, radius: Length) -> dict[str, Floats]:
    """A sample's hits, false points and missed labels. Matching spans the scene, as in scoring."""
    prediction = predictions[at]
    scene = prediction.truth.scene
    if prediction.truth.total is not None:
        return {"point": prediction.points.xy}
    together = [r for r in predictions if r.truth.scene.name == scene.name]
    found, true = [r.points.xy for r in together], [r.truth.dots for r in together]
    unit = np.array(scene.pixel_m if radius.in_metres else 1.0)
    pairs = match_points(np.vstack(found) * unit, np.vstack(true) * unit, radius.size)
    before = next(place for place, r in enumerate(together) if r is prediction)
    is_hit, is_found = (
        np.isin(sum(map(len, each[:before])) + np.arange(len(each[before])), matched)
        for each, matched in zip((found, true), pairs, strict=True)
    )
    return {
        "hit": prediction.points.xy[is_hit],
        "false": prediction.points.xy[~is_hit],
        "missed": prediction.truth.dots[~is_found],
    }
