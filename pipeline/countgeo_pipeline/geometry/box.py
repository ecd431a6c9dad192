"""Rectangles of whole pixels."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats


class Box(NamedTuple):
    """A rectangle of whole pixels. `right` and `bottom` lie just outside it."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def around(cls, left: float, top: float, right: float, bottom: float) -> "Box":
        """Return the box of the pixels that these bounds overlap by more than a rounding error."""
        low, high = (math.floor(v + 2e-3) for v in (left, top)), (right - 2e-3, bottom - 2e-3)
        return cls(*low, *map(math.ceil, high))

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def area(self) -> int:
        return math.prod(self.shape)

    @property
    def corner(self) -> Floats:
        return np.array([self.left, self.top], dtype=np.float64)

    @property
    def outline(self) -> shapely.Polygon:
        return shapely.box(*self)

    def grown(self, by: int) -> "Box":
        return Box(self.left - by, self.top - by, self.right + by, self.bottom + by)

    def snapped(self, step: int) -> "Box":
        """Return the smallest box around this one whose edges are multiples of `step`."""
        left, top, right, bottom = self
        return Box(
            left - left % step, top - top % step, right + -right % step, bottom + -bottom % step
        )

    def __and__(self, other: "Box") -> "Box":
        return Box(*map(max, self[:2], other[:2]), *map(min, self[2:], other[2:]))

    def __or__(self, other: "Box") -> "Box":
        return Box(*map(min, self[:2], other[:2]), *map(max, self[2:], other[2:]))

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """Return the rows and columns of this box in an array that covers `outer`."""
        return (
            slice(self.top - outer.top, self.bottom - outer.top),
            slice(self.left - outer.left, self.right - outer.left),
        )

    def split(self, side: float) -> list["Box"]:
        """Split the box into equal parts with sides of about `side`, listed row by row."""
        rows, cols = (
            np.linspace(low, high, max(round((high - low) / side), 1) + 1)
            .round()
            .astype(int)
            .tolist()
            for low, high in (self[1::2], self[::2])
        )
        return [Box(a, top, b, bottom) for top, bottom in pairwise(rows) for a, b in pairwise(cols)]

    def tiles(self, side: int) -> list["Box"]:
        """Return the squares with edges at multiples of `side` that overlap the box, row by row."""
        left, top, right, bottom = self.snapped(side)
        return [
            Box(col, row, col + side, row + side)
            for row in range(top, bottom, side)
            for col in range(left, right, side)
        ]
