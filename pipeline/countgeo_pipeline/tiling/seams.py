"""Objects on the line between scenes that lie on different grids.

Each grid places such an object for itself, and the two may put it on different sides. So one of
them, always the same, has the last word, and the other asks where it would put the object.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from countgeo_pipeline.arrays import Floats, Mask
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.crs import reproject
from countgeo_pipeline.geometry.shapes import transform_xy
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.window import MosaicWindow, read_mosaic
from countgeo_pipeline.tiling.plan import Tile, Tiling
from countgeo_pipeline.tiling.result import TileInput, TilePrediction

_SAME_OBJECT_PX = 4
_AROUND = np.argwhere(np.ones((2 * _SAME_OBJECT_PX + 1,) * 2)) - _SAME_OBJECT_PX

Look = Callable[[Sequence[MosaicWindow]], list[TilePrediction]]
"""Runs the network."""


def resolve_seams(
    tile: Tile, tile_input: TileInput, seen: TilePrediction, tiling: Tiling, look: Look
) -> TilePrediction:
    """Put each point near a seam on the side that the senior grid puts it."""
    if all(tile.counted):
        return seen
    grids = [Grid.of(scene, tiling.scale) for scene in tile.scenes]
    window = tile_input.window
    points = seen.points.astype(np.float64) + tile_input.box.corner
    around = (np.floor(points - window.box.corner)[:, None] + _AROUND).astype(np.intp)
    around = around.clip(0, np.array(window.box.shape[::-1]) - 1)
    owners = window.owner[around[..., 1], around[..., 0]]
    ours = np.isin(owners, np.flatnonzero(tile.counted))

    for senior in sorted({grid for grid in grids if _rank(grid) > _rank(tile.grid)}, key=_rank):
        its_scenes = [index for index, grid in enumerate(grids) if grid == senior]
        theirs = np.isin(owners, its_scenes)
        on_seam = np.flatnonzero(ours.any(axis=1) & theirs.any(axis=1))
        if not len(on_seam):
            continue
        answers, reported = _ask(senior, its_scenes, points[on_seam], tile, tiling, look)
        for index in on_seam if len(answers) else ():
            distances = np.hypot(*(answers - points[index]).T)
            if distances.min() <= _SAME_OBJECT_PX:
                side = (theirs if reported[distances.argmin()] else ours)[index]
                points[index] = _nearest(points[index], around[index, side] + window.box.corner)
    return replace(seen, points=points - tile_input.box.corner)


def _rank(grid: Grid) -> tuple[str, tuple[float, ...]]:
    return grid.crs or "", grid.transform[:6]


def _ask(
    senior: Grid, its_scenes: list[int], points: Floats, tile: Tile, tiling: Tiling, look: Look
) -> tuple[Floats, Mask]:
    """The senior grid's points around ours, on our grid, and whether it reports each itself."""
    there = _regrid(points, tile.grid, senior)
    box = Box.around(*there.min(axis=0), *there.max(axis=0))
    box = box.grown(tiling.margin_px + _SAME_OBJECT_PX).snapped(tiling.block_px)
    window = read_mosaic(tile.scenes, senior, box.grown(tiling.halo_px))
    found = look([window])[0].points.astype(np.float64) + box.corner
    inside = (found - window.box.corner).clip(0, np.array(window.box.shape[::-1]) - 1)
    col, row = inside.astype(np.intp).T
    return _regrid(found, senior, tile.grid), np.isin(window.owner[row, col], its_scenes)


def _regrid(points: Floats, source: Grid, target: Grid) -> Floats:
    on_map = reproject(transform_xy(source.transform, points), source.crs, target.crs)
    return transform_xy(~target.transform, on_map)


def _nearest(point: Floats, corners: Floats) -> Floats:
    """The closest place to a point within any of the pixels that have these corners."""
    places = point.clip(corners + 1e-3, corners + 1 - 1e-3)
    return np.asarray(places[np.hypot(*(places - point).T).argmin()])
