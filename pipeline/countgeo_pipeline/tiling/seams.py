"""Counting once each object on a seam: the line between two scenes that are on different grids.

Each grid locates such an object for itself, and the two may put it on different sides of the seam.
So the grids have a fixed order of priority, and a tile moves its point to the side on which the
grid of higher priority finds the object.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from countgeo_pipeline.arrays import Floats, Mask
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.window import MosaicWindow, read_mosaic
from countgeo_pipeline.tiling.plan import Tile, Tiling
from countgeo_pipeline.tiling.result import TileInput, TilePrediction

_SAME_OBJECT_PX = 4
_AROUND = np.argwhere(np.ones((2 * _SAME_OBJECT_PX + 1,) * 2)) - _SAME_OBJECT_PX

Predict = Callable[[Sequence[MosaicWindow]], list[TilePrediction]]
"""Runs the network."""


def resolve_seams(
    tile: Tile, tile_input: TileInput, prediction: TilePrediction, tiling: Tiling, predict: Predict
) -> TilePrediction:
    """Move each point near a seam to the side where a grid of higher priority puts it."""
    if all(tile.counted):
        return prediction
    grids = [Grid.of(scene, tiling.scale) for scene in tile.scenes]
    window = tile_input.window
    points = prediction.points.xy.astype(np.float64) + tile_input.box.corner
    around = (np.floor(points - window.box.corner)[:, None] + _AROUND).astype(np.intp)
    around = around.clip(0, np.array(window.box.shape[::-1]) - 1)
    owners = window.owner[around[..., 1], around[..., 0]]
    ours = np.isin(owners, np.flatnonzero(tile.counted))

    for other in sorted(
        {grid for grid in grids if _priority(grid) > _priority(tile.grid)}, key=_priority
    ):
        its_scenes = [index for index, grid in enumerate(grids) if grid == other]
        theirs = np.isin(owners, its_scenes)
        on_seam = np.flatnonzero(ours.any(axis=1) & theirs.any(axis=1))
        if not len(on_seam):
            continue
        answers, reported = _points_of_other_grid(
            other, its_scenes, points[on_seam], tile, tiling, predict
        )
        for index in on_seam if len(answers) else ():
            distances = np.hypot(*(answers - points[index]).T)
            if distances.min() <= _SAME_OBJECT_PX:
                side = (theirs if reported[distances.argmin()] else ours)[index]
                points[index] = _nearest(points[index], around[index, side] + window.box.corner)
    return replace(prediction, points=prediction.points.moved_to(points - tile_input.box.corner))


def _priority(grid: Grid) -> tuple[str, tuple[float, ...]]:
    return grid.crs or "", grid.transform[:6]


def _points_of_other_grid(
    other: Grid, its_scenes: list[int], points: Floats, tile: Tile, tiling: Tiling, predict: Predict
) -> tuple[Floats, Mask]:
    """Predict near `points` on `other` -> positions on the tile's grid, and if on `its_scenes`."""
    there = tile.grid.to_grid(points, other)
    box = Box.around(*there.min(axis=0), *there.max(axis=0))
    box = box.grown(tiling.margin_px + _SAME_OBJECT_PX).snapped(tiling.block_px)
    window = read_mosaic(tile.scenes, other, box.grown(tiling.halo_px))
    found = predict([window])[0].points.xy.astype(np.float64) + box.corner
    inside = (found - window.box.corner).clip(0, np.array(window.box.shape[::-1]) - 1)
    col, row = inside.astype(np.intp).T
    return other.to_grid(found, tile.grid), np.isin(window.owner[row, col], its_scenes)


def _nearest(point: Floats, corners: Floats) -> Floats:
    """The closest place to a point within any of the pixels that have these corners."""
    places = point.clip(corners + 1e-3, corners + 1 - 1e-3)
    return np.asarray(places[np.hypot(*(places - point).T).argmin()])
