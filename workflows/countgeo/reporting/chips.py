"""Chips: small pictures of a field on its imagery, with its points."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely
from affine import Affine

from countgeo.reporting.doubts import Doubt
from countgeo.reporting.pictures import SIDE, View
from countgeo.reporting.results import Results
from countgeo.reporting.scene_finder import SceneFinder
from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.geometry.crs import metres_per_unit
from countgeo_pipeline.geometry.shapes import inset_shapes, repaired
from countgeo_pipeline.output.reader import Output, SceneRow

_MARGIN = 1.12
_NARROWEST_PX, _WIDEST_PX = 64, 800
"""A chip's width in working pixels. A narrower one lacks context, and a wider one hides objects."""
_MAX_POINTS = 20_000


@dataclass(frozen=True)
class Chip:
    doubt: Doubt
    values: dict[str, Any]
    picture: str | None
    outline: str
    inside: str
    outside: str
    is_whole: bool


def cut_chip(results: Results, finder: SceneFinder, doubt: Doubt) -> Chip:
    values = results.row(doubt.row)
    [field] = repaired(shapely.force_2d(results.counts.shapes[[doubt.row]]))
    inputs = _scenes_of(results, values)
    if not field or not inputs:  # Someone has edited the file.
        return Chip(doubt, values, None, "", "", "", True)
    nearest = min(inputs, key=lambda item: field.distance(item.footprint))

    aspect, working_px = _units(results.output, nearest, field)
    low, high = np.reshape(field.bounds, (2, 2))
    whole = _MARGIN * ((high - low) * aspect).max()
    half = np.clip(whole / working_px, _NARROWEST_PX, _WIDEST_PX) * working_px / aspect / 2
    centre = (low + high) / 2
    if not (is_whole := whole <= _WIDEST_PX * working_px):
        found = results.points_in(field, doubt.row, 200)
        seen = shapely.intersection(field, nearest.footprint) or field
        target = found[len(found) // 2] if len(found) else seen.point_on_surface().coords[0]
        slack = np.maximum((high - low) / 2 - half / _MARGIN, 0)
        centre = np.clip(target, centre - slack, centre + slack)
    step_x, step_y = 2 * half / SIDE
    view = View(
        results.crs, Affine(step_x, 0, centre[0] - half[0], 0, -step_y, centre[1] + half[1])
    )

    under = [item for item in inputs if view.outline.intersects(item.footprint)]
    scenes = [scene for scene in map(finder.open, under) if scene]
    picture = None
    try:
        if scenes and len(scenes) == len(under):  # Else a lower scene could show by mistake.
            picture = view.photograph(scenes)
    except SceneError as error:
        finder.lost[error.scene] = error.cause
    xy = results.points_in(view.outline, doubt.row, _MAX_POINTS)
    if inset_m := results.output.settings.inset:  # The file keeps each field as it was drawn.
        field = inset_shapes(np.array([field]), aspect, inset_m)[0]
    inside = shapely.intersects_xy(field, xy)
    marks = view.rings(field), view.dots(xy[inside]), view.dots(xy[~inside])
    return Chip(doubt, values, picture, *marks, is_whole)


def _scenes_of(results: Results, values: dict[str, Any]) -> list[SceneRow]:
    """The scenes that a row was counted on, from the bottom one to the top one."""
    done = [item for item in results.output.scenes if item.footprint and not item.error]
    if "scene" in (results.name_column, results.group_column):
        return [item for item in done if item.name == values["scene"]]
    if results.group_column:
        return [item for item in done if item.group == values["group"]]
    return done


def _units(output: Output, scene: SceneRow, field: shapely.Geometry) -> tuple[Floats, float]:
    """The lengths of a unit of x and y, and of a working pixel. With a CRS they are in metres."""
    centre = shapely.get_coordinates(field.centroid)
    lengths = np.array(metres_per_unit(output.crs, *centre[0]) if output.crs else (1.0, 1.0))
    grid = output.grids.get(scene.group or "")
    pixels = grid.from_map(centre + np.diag(1 / lengths), output.crs) if grid else np.eye(2)
    return lengths, float(np.sqrt(2) / np.hypot(*(pixels[0] - pixels[1])))
