"""One tile of the count map, and its sums over shapes. A run and a recount share this."""

from dataclasses import dataclass

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Mask, Shapes
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.zonal import Outlines
from countgeo_pipeline.statistics.appearance import FEATURES, PATCH_PX, weighted

GSP, COVERAGE, AREA_PX = range(3)
APPEARANCE = slice(3, 4 + FEATURES)
SUMS = APPEARANCE.stop
"""The rows of an array of sums. Each adds up across tiles."""


@dataclass(frozen=True)
class CountMap:
    box: Box
    cells: Floats
    kept: Mask
    """Which pixels were counted."""
    looks: Floats
    imaged: shapely.Geometry | None
    """The scenes' footprints, where they end in the box. A resampled pixel can hang over them."""

    def sums(self, shapes: Shapes, whole_areas_px: Floats) -> Floats:
        """-> (SUMS, shapes), of the counted ground in each. Shapes are in the grid's pixels."""
        if self.imaged is not None:
            shapely.prepare(self.imaged)
            shapes, beyond = shapes.copy(), ~shapely.contains(self.imaged, shapes)
            shapes[beyond] = shapely.intersection(shapes[beyond], self.imaged)
        outlines, side = Outlines.of(shapes), self.kept.shape[0] // self.cells.shape[0]
        shares = valid_fractions(self.kept, side)
        if np.isin(shares, (0, 1)).all():
            counts, areas_px = outlines.sums([self.cells * shares, shares * side**2], self.box)
        else:  # The edge of the data cuts through cells, so follow it pixel by pixel.
            per_px = (self.cells / side**2).repeat(side, axis=1).repeat(side, axis=0)
            counts, areas_px = outlines.sums([per_px * self.kept, self.kept], self.box)
        looks = outlines.sums(weighted(self.looks, valid_fractions(self.kept, PATCH_PX)), self.box)
        return np.vstack([counts, areas_px / whole_areas_px, areas_px, looks])


def valid_fractions(kept: Mask, side: int) -> Floats:
    """The part of each square of pixels that is true."""
    rows, cols = (length // side for length in kept.shape)
    if kept.all():
        return np.ones((rows, cols), np.float32)
    strips = kept.reshape(rows, side, -1).sum(axis=1, dtype=np.uint8)
    return np.asarray(strips.reshape(rows, cols, side).sum(axis=2, dtype=np.float32) / side**2)
