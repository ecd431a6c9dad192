"""Along one axis, how much each pixel of a scene adds to each working pixel."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from countgeo_pipeline.arrays import Floats


@dataclass(frozen=True)
class Weights:
    """Both are (working pixels, scene pixels), with rows that sum to 1."""

    flat: sparse.csr_array
    """Takes each scene pixel as flat, which is bilinear at equal sizes, and blurs."""
    sharp: sparse.csr_array
    """Lets each slope towards its neighbours, which is bicubic at equal sizes."""

    @classmethod
    def along(cls, step: float, origin: float, start: int, stop: int, size: int) -> "Weights":
        """For working pixels `start` to `stop`, each `step` of the scene's `size` pixels long.

        The scene starts at `origin` on the grid. A working pixel spans at least one scene pixel.
        """
        span = max(abs(step), 1)
        low = (np.arange(start, stop) + 0.5 - origin) * step - span / 2
        flat = _overlaps(low, span, size)
        return cls(flat, flat + (_slopes(low + span, size) - _slopes(low, size)) / span)

    def part(self, start: int, stop: int) -> tuple["Weights", int, int]:
        """Some working pixels, over only the scene pixels that they draw on, and those bounds."""
        flat, sharp = self.flat[start:stop], self.sharp[start:stop]
        used = np.concatenate([flat.indices, sharp.indices])
        first, last = int(used.min()), int(used.max()) + 1
        return Weights(flat[:, first:last], sharp[:, first:last]), first, last


def weigh(plane: Floats, rows: sparse.csr_array, cols: sparse.csr_array) -> Floats:
    return np.asarray(cols @ (rows @ plane).T).T


def _overlaps(low: Floats, span: float, size: int) -> sparse.csr_array:
    low = low[:, None]
    index = np.floor(low).astype(np.int64) + np.arange(math.ceil(span) + 1)
    overlap = np.minimum(index + 1, low + span) - np.maximum(index, low)
    kept = (overlap > 1e-6) & (index >= 0) & (index < size)
    shares = (overlap / (overlap * kept).sum(axis=1, keepdims=True).clip(1e-6))[kept]
    at = (np.nonzero(kept)[0], index[kept])
    return sparse.csr_array((shares.astype(np.float32), at), shape=(len(low), size))


def _slopes(edges: Floats, size: int) -> sparse.csr_array:
    """What the sum up to each edge gains, when a cubic spline joins the sums of whole pixels.

    It is nothing on the line between two pixels, so a whole number of them gives their plain mean.
    """
    pixel, t = np.divmod(edges.round(6), 1)
    before, after = t * (1 - t) ** 2 / 2, -(t**2) * (1 - t) / 2
    gains = np.column_stack([before, -before - after, after]).astype(np.float32)
    index = (pixel.astype(np.int64)[:, None] + np.arange(-1, 2)).clip(0, size - 1)
    at = (np.arange(len(edges)).repeat(3), index.ravel())
    return sparse.csr_array((gains.ravel(), at), shape=(len(edges), size))
