"""Repairing shapes, and applying affine transforms to shapes and coordinates."""

import numpy as np
import shapely
from affine import Affine

from countgeo_pipeline.arrays import Floats, Shapes


def repaired(shapes: Shapes) -> Shapes:
    """Shapes that GEOS can work with: a ring that crosses itself keeps the ground it encloses."""
    broken = ~shapely.is_valid(shapes)
    shapes = shapes.copy()
    shapes[broken] = shapely.make_valid(shapes[broken], method="structure", keep_collapsed=False)
    return shapes


def transform_xy(transform: Affine, xy: Floats) -> Floats:
    """Apply an affine transform to (n, 2) coordinates."""
    a, b, c, d, e, f = transform[:6]
    x, y = xy.astype(np.float64, copy=False).T
    return np.column_stack([a * x + b * y + c, d * x + e * y + f])


def transform_shapes(transform: Affine, shapes: Shapes) -> Shapes:
    return repaired(shapely.transform(shapes, lambda xy: transform_xy(transform, xy)))
