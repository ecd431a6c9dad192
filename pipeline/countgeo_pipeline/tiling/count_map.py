"""One tile of the count map, and its sums over shapes."""

from dataclasses import dataclass

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Mask, Shapes
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.zonal import Outlines
from countgeo_pipeline.statistics.appearance import FEATURES, PATCH_PX, weighted

CELL_PX = 8
"""The side of a cell of the count map. The GeoPackage format fixes it."""
GSP, COVERAGE, AREA_PX = range(3)
APPEARANCE = slice(3, 4 + FEATURES)
SUMS = APPEARANCE.stop
"""An array of sums has `SUMS` rows, indexed by the names above. Each adds up across tiles."""


@dataclass(frozen=True)
class CountMap:
    box: Box
    cells: Floats
    kept: Mask
    """Which pixels were counted."""
    appearance: Floats
    """The colour and contrast of each patch, from `patch_appearance`."""
    imaged: shapely.Geometry | None
    """The scenes' outline, which resampled pixels can overhang. None if it contains the box."""

    def sums(self, shapes: Shapes, whole_areas_px: Floats) -> Floats:
        """Sum the counted pixels in each shape, given in the grid's pixels -> (SUMS, shapes)."""
        if self.imaged is not None:
            shapely.prepare(self.imaged)
            shapes, beyond = shapes.copy(), ~shapely.contains(self.imaged, shapes)
            shapes[beyond] = shapely.intersection(shapes[beyond], self.imaged)
        outlines, shares = Outlines.of(shapes), valid_fractions(self.kept, CELL_PX)
        if ((shares == 0) | (shares == 1)).all():
            counts, areas_px = outlines.sums([self.cells * shares, shares * CELL_PX**2], self.box)
        else:  # The edge of the data cuts through cells, so follow it pixel by pixel.
            per_px = (self.cells / CELL_PX**2).repeat(CELL_PX, axis=1).repeat(CELL_PX, axis=0)
            counts, areas_px = outlines.sums([per_px * self.kept, self.kept], self.box)
        appearance = outlines.sums(
            weighted(self.appearance, valid_fractions(self.kept, PATCH_PX)), self.box
        )
        return np.vstack([counts, areas_px / whole_areas_px, areas_px, appearance])


def valid_fractions(kept: Mask, side: int) -> Floats:
    """The fraction of true pixels in each square of `side` pixels."""
    rows, cols = (length // side for length in kept.shape)
    if kept.all():
        return np.ones((rows, cols), np.float32)
    strips = kept.reshape(rows, side, -1).sum(axis=1, dtype=np.uint8)
    return np.asarray(strips.reshape(rows, cols, side).sum(axis=2, dtype=np.float32) / side**2)
