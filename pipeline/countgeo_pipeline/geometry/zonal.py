"""Exact sums of a raster over polygons, for any number of polygons at once.

By Green's theorem, the integral of a raster over a polygon is the integral, around the polygon's
outline, of the raster's running sum along each row. The work grows with the perimeters, not the
areas, and polygons that partition the raster add up to its total.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Ints, Mask, Pixels, Shapes
from countgeo_pipeline.geometry.box import Box

NUDGE_PX = np.array([1e-5, 0.618e-5])
"""Add this to a point so that, if it lies on an edge between two polygons, just one contains it."""


@dataclass(frozen=True)
class Outlines:
    """The edges of some shapes, with outer rings anticlockwise and holes clockwise."""

    start: Floats
    end: Floats
    shape: Ints
    """For each edge, the index of its shape."""
    shapes: int

    @classmethod
    def of(cls, shapes: Shapes) -> "Outlines":
        rings, owner, is_hole = _rings(shapes)
        xy, ring = shapely.get_coordinates(rings, return_index=True)
        joined = ring[:-1] == ring[1:]
        start, end, ring = xy[:-1][joined], xy[1:][joined], ring[:-1][joined]
        from_first_x = start[:, 0] + end[:, 0] - 2 * start[np.searchsorted(ring, ring), 0]
        areas = np.bincount(ring, from_first_x * (end - start)[:, 1], minlength=len(owner))
        turn = ((areas < 0) != is_hole)[ring, None]
        return cls(np.where(turn, end, start), np.where(turn, start, end), owner[ring], len(shapes))

    def sums(self, planes: Iterable[Pixels], box: Box) -> Floats:
        """Sum each plane over each shape, weighting cells by the part covered -> (planes, shapes).

        The planes have one shape, (rows, cols), and their square cells fill `box`.
        """
        planes, shape = list(planes), self.shape
        rows, cols = planes[0].shape
        # As (2, n), since NumPy is slow along a last axis of two.
        start, end = ((xy - box.corner).T * cols / box.shape[1] for xy in (self.start, self.end))
        for axis, size in ((1, rows), (0, cols)):
            start, end, edge = _cut(start, end, axis, size)
            shape = shape[edge]

        x, y = (start + end) / 2
        rise = np.where((y > 0) & (y < rows), end[1] - start[1], 0)
        x = x.clip(0, cols)
        row, col = y.clip(0, rows - 1).astype(np.intp), x.clip(0, cols - 1).astype(np.intp)
        cell, beyond = row * cols + col, col + 1 - x
        sums = []
        for plane in planes:
            running = plane.cumsum(axis=1, dtype=np.float64).take(cell) - beyond * plane.take(cell)
            sums.append(np.bincount(shape, running * rise, minlength=self.shapes))
        return np.array(sums, dtype=np.float64)


def points_in(shapes: Shapes, xy: Floats) -> Ints:
    """Return sorted (2, n) pairs of indexes: a point, and a shape that contains it."""
    hits = shapely.STRtree(shapely.points(xy)).query(shapes, predicate="contains")[::-1]
    return np.asarray(hits[:, np.lexsort(hits[::-1])])


def _rings(shapes: Shapes) -> tuple[Shapes, Ints, Mask]:
    """The rings of shapes, the index of each one's shape, and whether it is a hole."""
    # Splitting a shape into rings copies it, so simple polygons skip that step.
    is_polygon = shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON
    is_ring = is_polygon & (shapely.get_num_interior_rings(shapes) == 0)
    if is_ring.all():
        return shapes, np.arange(len(shapes)), ~is_ring
    members, shape = shapely.get_parts(shapes[~is_ring], return_index=True)
    polygons, member = shapely.get_parts(members, return_index=True)  # Collections nest.
    rings, polygon = shapely.get_rings(polygons, return_index=True)
    owner = np.r_[np.flatnonzero(is_ring), np.flatnonzero(~is_ring)[shape[member[polygon]]]]
    is_hole = np.r_[np.zeros(is_ring.sum(), bool), np.diff(polygon, prepend=-1) == 0]
    return np.r_[shapes[is_ring], rings], owner, is_hole


def _cut(start: Floats, end: Floats, axis: int, size: int) -> tuple[Floats, Floats, Ints]:
    """Cut edges at the cell borders of one axis. Return each piece's start, end and edge index."""
    a, b = start[axis], end[axis]
    first, last = (np.floor(v).clip(-1, size) for v in (a, b))  # The cells of the two ends.
    pieces = np.abs(last - first).astype(np.intp) + 1
    edge = np.repeat(np.arange(len(a)), pieces)
    nth = np.arange(len(edge)) - np.repeat(pieces.cumsum() - pieces, pieces)

    a, b, first, final = a[edge], b[edge], first[edge], nth == pieces[edge] - 1
    line = np.where(b > a, first + nth + 1, first - nth)  # Where each piece leaves its cell.
    until = np.divide(line - a, b - a, out=np.ones(len(edge)), where=~final)
    since = np.where(nth == 0, 0, np.roll(until, 1))
    origin, direction = start.take(edge, axis=1), (end - start).take(edge, axis=1)
    return origin + since * direction, origin + until * direction, edge
