"""Repairing shapes, and applying affine transforms to shapes and coordinates."""

import numpy as np
import shapely
from affine import Affine

from countgeo_pipeline.arrays import Floats, Shapes


def repaired(shapes: Shapes) -> Shapes:
    """Return valid shapes. A ring that crosses itself keeps all the area that it encloses."""
    broken = ~shapely.is_valid(shapes)
    shapes = shapes.copy()
    shapes[broken] = shapely.make_valid(shapes[broken], method="structure", keep_collapsed=False)
    return shapes


def transform_xy(transform: Affine, xy: Floats) -> Floats:
    """Apply an affine transform to (n, 2) coordinates."""
    x, y = xy.astype(np.float64, copy=False).T
    moved = np.empty((len(xy), 2))
    moved[:, 0] = transform.a * x + transform.b * y + transform.c
    moved[:, 1] = transform.d * x + transform.e * y + transform.f
    return moved


def transform_shapes(transform: Affine, shapes: Shapes) -> Shapes:
    return repaired(shapely.transform(shapes, lambda xy: transform_xy(transform, xy)))


def inset_shapes(shapes: Shapes, metres_per_unit: Floats, inset_m: float) -> Shapes:
    """Trim a border off each shape, given the length of one unit along the x and y axes."""
    in_metres = shapely.transform(shapes, lambda xy: xy * metres_per_unit)
    inner = shapely.buffer(in_metres, -inset_m, join_style="mitre")
    return np.asarray(shapely.transform(inner, lambda xy: xy / metres_per_unit))
