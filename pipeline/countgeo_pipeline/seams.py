"""Objects on the line between scenes that lie on different grids.

Each grid places such an object for itself, and the two may put it on different sides. So one of
them, always the same, has the last word, and the other asks where it would put the object.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from countgeo_pipeline import ground as earth
from countgeo_pipeline.arrays import Floats, Mask
from countgeo_pipeline.canvas import Canvas, paint
from countgeo_pipeline.grid import Box, Grid
from countgeo_pipeline.plan import Tile, Tiling
from countgeo_pipeline.tally import Ground, Sighting

_SAME_OBJECT_PX = 4
_AROUND = np.argwhere(np.ones((2 * _SAME_OBJECT_PX + 1,) * 2)) - _SAME_OBJECT_PX

Look = Callable[[Sequence[Canvas]], list[Sighting]]
"""Runs the network."""


def settle_seams(
    tile: Tile, ground: Ground, seen: Sighting, tiling: Tiling, look: Look
) -> Sighting:
    """Put each point near a seam on the side that the senior grid puts it."""
    if all(tile.counted):
        return seen
    grids = [Grid.of(scene, tiling.scale) for scene in tile.scenes]
    canvas = ground.canvas
    points = seen.points.astype(np.float64) + ground.box.corner
    around = (np.floor(points - canvas.box.corner)[:, None] + _AROUND).astype(np.intp)
    around = around.clip(0, np.array(canvas.box.shape[::-1]) - 1)
    owners = canvas.owner[around[..., 1], around[..., 0]]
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
                points[index] = _nearest(points[index], around[index, side] + canvas.box.corner)
    return replace(seen, points=points - ground.box.corner)


def _rank(grid: Grid) -> tuple[str, tuple[float, ...]]:
    return grid.crs or "", grid.transform[:6]


def _ask(
    senior: Grid, its_scenes: list[int], points: Floats, tile: Tile, tiling: Tiling, look: Look
) -> tuple[Floats, Mask]:
    """The senior grid's points around ours, on our grid, and whether it reports each itself."""
    there = _regrid(points, tile.grid, senior)
    box = Box.around(*there.min(axis=0), *there.max(axis=0))
    box = box.grown(tiling.margin_px + _SAME_OBJECT_PX).snapped(tiling.block_px)
    canvas = paint(tile.scenes, senior, box.grown(tiling.halo_px))
    found = look([canvas])[0].points.astype(np.float64) + box.corner
    inside = (found - canvas.box.corner).clip(0, np.array(canvas.box.shape[::-1]) - 1)
    col, row = inside.astype(np.intp).T
    return _regrid(found, senior, tile.grid), np.isin(canvas.owner[row, col], its_scenes)


def _regrid(points: Floats, source: Grid, target: Grid) -> Floats:
    on_map = earth.reproject(earth.apply(source.transform, points), source.crs, target.crs)
    return earth.apply(~target.transform, on_map)


def _nearest(point: Floats, corners: Floats) -> Floats:
    """The closest place to a point within any of the pixels that have these corners."""
    places = point.clip(corners + 1e-3, corners + 1 - 1e-3)
    return np.asarray(places[np.hypot(*(places - point).T).argmin()])
