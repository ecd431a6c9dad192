"""Labelled areas, cut into chunks that fit in memory, at the working resolution."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import shapely
from affine import Affine
from rasterio.features import geometry_mask

from countgeo_pipeline.arrays import Floats, Mask, Pixels
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.shapes import transform_shapes
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.window import read_mosaic
from countgeo_pipeline.labels.area import LabelledArea

MAX_COUNTED_SIDE_PX = 1024
_SIDE_PX = 768
_CONTEXT_PX = 24
"""The network also sees this border around a labelled region, as it would in inference."""


@dataclass(frozen=True)
class Chunk:
    pixels: Pixels
    valid: Mask
    known: Mask
    """True for the valid pixels in which every object is labelled."""
    dots: Floats
    negatives: Floats
    """Like `dots`, these are (n, 2) col and row, measured from the chunk's corner."""
    total: float | None


@dataclass(frozen=True)
class ChunkPlan:
    """The position and labels of a chunk whose pixels have not been read yet."""

    labelled: LabelledArea
    grid: Grid
    box: Box
    region: shapely.Geometry
    """In the grid's pixels."""
    dots: Floats
    negatives: Floats

    @property
    def bytes(self) -> int:
        bands = self.labelled.scene.bands
        return self.box.area * (bands.count * (1 if bands.dtype == "uint8" else 4) + 2)

    def read(self) -> Chunk:
        window = read_mosaic([self.labelled.scene], self.grid, self.box)
        valid, inside = window.valid, np.ones(self.box.shape, dtype=bool)
        if not self.region.covers(self.box.grown(-1).outline):
            corner = Affine.translation(*self.box.corner)
            inside = geometry_mask([self.region], self.box.shape, corner, invert=True)
        known = valid & inside
        if self.labelled.total is not None and known.sum() < 0.99 * inside.sum():
            known[:] = False  # A count is of no use if part of its region is no-data.
        return Chunk(window.pixels, valid, known, self.dots, self.negatives, self.labelled.total)


def plan_chunks(
    labelled: LabelledArea, scale: Scale, context_px: int = _CONTEXT_PX
) -> Iterator[ChunkPlan]:
    """Cut an area into chunks, from the top down. An area that has only a count stays whole."""
    scene, grid = labelled.scene, Grid.of(labelled.scene, scale)
    region = transform_shapes(~grid.transform @ scene.transform, np.array([labelled.region]))[0]
    dots, negatives = (grid.from_scene(xy, scene) for xy in (labelled.dots, labelled.negatives))
    whole, extent = Box.around(*region.bounds), grid.extent(scene)
    if labelled.total is not None and max(whole.shape) > MAX_COUNTED_SIDE_PX:
        raise InputError(
            f"A counted region of {scene.name} is {max(whole.shape):,} working pixels across, and "
            f"at most {MAX_COUNTED_SIDE_PX:,} can be learned from. Count smaller fields, or pass "
            "a coarser --working-resolution."
        )
    for square in [whole] if labelled.total is not None else whole.split(_SIDE_PX):
        if (part := region & square.outline).area < 1:
            continue
        box = Box.around(*part.bounds).grown(context_px) & extent
        own_dots, own_negatives = (
            xy[((xy >= box[:2]) & (xy < box[2:])).all(axis=1)] - box.corner
            for xy in (dots, negatives)
        )
        yield ChunkPlan(labelled, grid, box, region & box.outline, own_dots, own_negatives)
