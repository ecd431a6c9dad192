"""Exact sums of a raster over polygons, for any number of polygons at once.

By Green's theorem, the integral of a raster over a polygon is the integral, around the polygon's
outline, of the raster's running sum along each row. The work grows with the perimeters, not the
areas, and polygons that partition the raster add up to its total.
"""

from collections.abc import Sequence

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Ints, Pixels, Shapes
from countgeo_pipeline.grid import Box


def zonal_sums(planes: Sequence[Pixels], box: Box, shapes: Shapes) -> Floats:
    """Sum each plane over each shape, weighting a cell by the part covered -> (planes, shapes).

    The planes have one shape, (rows, cols), and their square cells fill `box`.
    """
    rows, cols = planes[0].shape
    start, end, shape = _edges(shapes)
    start, end = ((xy - box.corner) * cols / box.shape[1] for xy in (start, end))
    for axis, size in ((1, rows), (0, cols)):
        start, end, edge = _cut(start, end, axis, size)
        shape = shape[edge]

    x, y = ((start + end) / 2).T
    rise = np.where((y > 0) & (y < rows), end[:, 1] - start[:, 1], 0)
    x = x.clip(0, cols)
    row, col = y.clip(0, rows - 1).astype(np.intp), x.clip(0, cols - 1).astype(np.intp)
    sums = []
    for plane in planes:
        running = plane.cumsum(axis=1, dtype=np.float64)[row, col] - (col + 1 - x) * plane[row, col]
        sums.append(np.bincount(shape, running * rise, minlength=len(shapes)))
    return np.array(sums, dtype=np.float64)


def _edges(shapes: Shapes) -> tuple[Floats, Floats, Ints]:
    """Every edge's two ends and its shape, with outlines anticlockwise and holes clockwise."""
    members, shape = shapely.get_parts(shapes, return_index=True)
    polygons, member = shapely.get_parts(members, return_index=True)  # Collections nest.
    rings, polygon = shapely.get_rings(shapely.orient_polygons(polygons), return_index=True)
    xy, ring = shapely.get_coordinates(rings, return_index=True)
    joined = ring[:-1] == ring[1:]
    return xy[:-1][joined], xy[1:][joined], shape[member[polygon[ring[:-1][joined]]]]


def _cut(start: Floats, end: Floats, axis: int, size: int) -> tuple[Floats, Floats, Ints]:
    """Cut edges at the lines 0 to `size` of one axis. Returns the pieces, and each one's edge."""
    a, b = start[:, axis], end[:, axis]
    first, last = (np.floor(v).clip(-1, size) for v in (a, b))  # The cells of the two ends.
    pieces = np.abs(last - first).astype(np.intp) + 1
    edge = np.repeat(np.arange(len(a)), pieces)
    nth = np.arange(len(edge)) - np.repeat(pieces.cumsum() - pieces, pieces)

    a, b, first, final = a[edge], b[edge], first[edge], nth == pieces[edge] - 1
    line = np.where(b > a, first + nth + 1, first - nth)  # Where each piece leaves its cell.
    until = np.divide(line - a, b - a, out=np.ones(len(edge)), where=~final)
    since = np.where(nth == 0, 0, np.roll(until, 1))
    origin, direction = start[edge], (end - start)[edge]
    return origin + since[:, None] * direction, origin + until[:, None] * direction, edge
