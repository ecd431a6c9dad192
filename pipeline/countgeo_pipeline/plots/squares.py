"""A plain grid of squares over scenes."""

import math

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.crs import LON_LAT, crs_name, is_on_earth, metres_per_unit
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.plots.trial import FIELD_ID, MAX_PLOTS


def metric_crs(scene: Scene, chosen: str | None) -> str:
    """The CRS chosen, else the scene's own if its unit is a metre there, else its UTM zone."""
    centre = np.array([[scene.width / 2, scene.height / 2]])
    crs = crs_name(chosen) if chosen else scene.crs
    if crs and is_on_earth(crs):
        xy = scene.to_map(centre, crs)[0]
        if np.isfinite(xy).all() and metres_per_unit(crs, *xy) == (1, 1):
            return crs
    lon, lat = scene.to_map(centre, LON_LAT)[0]
    zone = f"EPSG:{(32601 if lat >= 0 else 32701) + math.floor((lon + 180) / 6) % 60}"
    if chosen:
        raise InputError(
            f"A unit of --crs {chosen[:40]} is not a metre at {scene.name}. Leave it out, or give "
            f"one such as {zone}."
        )
    return zone


def squares_over(scenes: list[Scene], side: float, crs: str | None) -> tuple[pa.Table, Shapes]:
    """The squares that overlap a scene, from the top left. They start at multiples of `side`,
    so a square has the same position and name whichever scenes are given.
    """
    footprints = np.array([scene.footprint(crs) for scene in scenes])
    found = np.empty((0, 2), np.int64)
    for footprint in set(shapely.transform(footprints, lambda xy: xy / side)):
        box = Box.around(*footprint.bounds)
        _check_count(box.area)
        y, x = np.mgrid[box.top : box.bottom, box.left : box.right].reshape(2, -1)
        shapely.prepare(footprint)
        # Rounding must not add a line of squares that only touch the scene.
        cores = shapely.box(x + 2e-3, y + 2e-3, x + 1 - 2e-3, y + 1 - 2e-3)
        held = np.column_stack([-y, x])[shapely.intersects(footprint, cores)]
        found = np.unique(np.vstack([found, held]), axis=0)
        _check_count(len(found))
    if not len(found):
        raise InputError("--grid is far larger than the scenes. Give a smaller one.")
    x, y = found[:, 1], -found[:, 0]
    names = [f"x{a:.12g}_y{b:.12g}" for a, b in zip(x * side, y * side, strict=True)]
    table = pa.table({FIELD_ID: names, "row": y.max() - y + 1, "column": x - x.min() + 1})
    return table, shapely.box(x * side, y * side, (x + 1) * side, (y + 1) * side)


def _check_count(squares: int) -> None:
    if squares > MAX_PLOTS:
        raise InputError(f"--grid makes more than {MAX_PLOTS:,} squares. Give a larger one.")
