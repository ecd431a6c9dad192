"""Reading one window from several scenes, so that a tile's halo can cross into other files."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from countgeo_pipeline.arrays import Ints, Mask, Pixels
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.bands import FULL_SCALE, Bands
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.imagery.resample import read_on_grid
from countgeo_pipeline.imagery.scene import Scene

NO_SCENE = -1


@dataclass(frozen=True)
class MosaicWindow:
    box: Box
    pixels: Pixels
    owner: Ints
    """(rows, cols): the index of the scene that each pixel came from, or NO_SCENE."""

    @property
    def valid(self) -> Mask:
        return np.asarray(self.owner != NO_SCENE)


def read_mosaic(scenes: Sequence[Scene], grid: Grid, box: Box) -> MosaicWindow:
    """Read a box of the grid. Where scenes overlap, the last one with data wins."""
    pixels = np.zeros((scenes[0].bands.count, *box.shape), dtype=np.uint8)
    owner = np.full(box.shape, NO_SCENE, dtype=np.min_scalar_type(-len(scenes)))
    for index, scene in enumerate(scenes):
        part = box & grid.extent(scene)
        if not part.area:
            continue
        values, valid = read_on_grid(scene, grid, part)
        rows, cols = part.within(box)
        if index and not (bare := owner[rows, cols] == NO_SCENE).all():
            valid = valid & (_may_cover(scene, grid, part, values) | bare)
        pixels = pixels.astype(np.promote_types(pixels.dtype, values.dtype), copy=False)
        where = True if valid.all() else valid
        np.copyto(pixels[:, rows, cols], values, where=where)
        np.copyto(owner[rows, cols], index, where=where)
    return MosaicWindow(box, pixels, owner)


def _may_cover(scene: Scene, grid: Grid, box: Box, values: Pixels) -> Mask:
    """Return which of a scene's pixels may replace those of an earlier scene.

    Pure black or white ones may not: they show nothing, and could be an unmarked hole. Nor may
    working pixels that lie mostly outside the scene, since the earlier one may show them whole.
    """
    mostly_inside = Box(*map(round, grid.footprint(scene).bounds)) & box
    may_cover = np.zeros(box.shape, dtype=bool)
    if mostly_inside.area:
        rows, cols = mostly_inside.within(box)
        inside = values[:, rows, cols]
        may_cover[rows, cols] = inside.any(axis=0) & ~_is_white(inside, scene.bands)
    return may_cover


def _is_white(values: Pixels, bands: Bands) -> Mask:
    as_stored = not bands.value_range and "int" in bands.dtype
    white = np.iinfo(bands.dtype).max if as_stored else FULL_SCALE
    # Scaling and resampling leave rounding errors.
    low, high = white * (1 - 1e-4), white * (1 + 1e-4)
    return np.asarray((values.min(axis=0) > low) & (values.max(axis=0) < high))
