"""Drawing squares at random from the imagery that has no labels."""

import os
from collections.abc import Iterator
from itertools import chain, zip_longest

import numpy as np
import shapely

from countgeo.inputs.compatibility import check_resolution
from countgeo.inputs.options import Inputs
from countgeo.training.adapt import check_consistent
from countgeo.training.dataset import Dataset
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.reader import read_window
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.sources import Sources
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.overlaps import divide

_SQUARE_PX = 512
_MAX_SQUARES = 4096


def open_unlabelled(data: Dataset, inputs: Inputs, sources: Sources) -> list[Scene]:
    """Open scenes, and refuse any that a model of this dataset could not count."""
    scenes, failures = inputs.open_scenes(sources) if sources else ([], [])
    if failures:
        raise failures[0]
    check_consistent(data.training + [LabelledArea(scene, scene.frame) for scene in scenes])
    for scene in scenes:
        check_resolution(scene, data.scale)
    return scenes


def unlabelled_areas(data: Dataset, *groups: list[Scene]) -> list[list[LabelledArea]]:
    """For each group of scenes, the parts that overlap no label on any date. No file repeats."""
    areas, seen = [], set[str]()
    for scenes in groups:
        new = {path: s for s in scenes if (path := os.path.realpath(s.source)) not in seen}
        seen |= new.keys()
        whole = [LabelledArea(scene, scene.frame) for scene in new.values()]
        areas.append(divide(whole, data.training + data.validation)[0] if whole else [])
    return areas


def draw_squares(
    groups: list[list[LabelledArea]], scale: Scale, seed: int
) -> Iterator[LabelledArea]:
    """Parts of the areas, of up to 512 pixels a side at `scale`, from each group in turn."""
    drawn = (_draw(areas, scale, np.random.default_rng(seed)) for areas in groups if areas)
    return (square for square in chain.from_iterable(zip_longest(*drawn)) if square)


def has_imagery(square: LabelledArea) -> bool:
    """Whether a pixel in the middle of the square is valid, and can be read."""
    col, row = square.scene.clamp(shapely.get_coordinates(square.region.point_on_surface()))[0]
    try:
        return bool(
            read_window(square.scene, Box(int(col), int(row), int(col) + 1, int(row) + 1))[1]
        )
    except SceneError:
        return False


def _draw(
    areas: list[LabelledArea], scale: Scale, rng: np.random.Generator
) -> Iterator[LabelledArea]:
    """Each area is cut from its own corner, so that few squares are slivers."""
    low, high = np.split(shapely.bounds([area.region for area in areas]), 2, axis=1)
    sides = np.array([scale.pixels_of(area.scene) for area in areas]) * _SQUARE_PX
    counts = np.ceil((high - low - 1) / sides).clip(1).astype(np.int64)  # Across and down.
    ends = counts.prod(axis=1).cumsum()
    for drawn in rng.choice(ends[-1], min(ends[-1], _MAX_SQUARES), replace=False):
        at = np.searchsorted(ends, drawn, side="right")
        down, across = divmod(ends[at] - 1 - drawn, counts[at, 0])
        corner, area = low[at] + sides[at] * (across, down), areas[at]
        region = area.region & shapely.box(*corner, *corner + sides[at])
        if region.area > min(sides[at].prod(), area.scene.frame.area) / 16:
            yield LabelledArea(area.scene, region)
