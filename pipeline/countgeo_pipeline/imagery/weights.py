"""Resampling weights along one axis: how much each scene pixel adds to each working pixel."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from countgeo_pipeline.arrays import Floats


@dataclass(frozen=True)
class Weights:
    """Two sparse matrices of shape (working pixels, scene pixels), whose rows sum to 1."""

    flat: sparse.csr_array
    """These treat each scene pixel as constant. At equal sizes that is bilinear, and blurs."""
    sharp: sparse.csr_array
    """These let each scene pixel slope towards its neighbours. At equal sizes that is bicubic."""

    @classmethod
    def along(cls, step: float, origin: float, start: int, stop: int, size: int) -> "Weights":
        """Return the weights of working pixels `start` to `stop`, each `step` scene pixels long.

        The scene has `size` pixels, and starts at `origin` on the grid.
        """
        span = max(abs(step), 1)
        low = (np.arange(start, stop) + 0.5 - origin) * step - span / 2
        flat = _overlaps(low, span, size)
        return cls(flat, flat + (_slopes(low + span, size) - _slopes(low, size)) / span)

    def part(self, start: int, stop: int) -> tuple["Weights", int, int]:
        """Crop the weights to some working pixels. Also return the range of scene pixels used."""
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
    """Return the cubic correction to the running sum of pixel values, at each fractional edge.

    It is zero at a pixel border, so a whole number of pixels gives their plain mean.
    """
    pixel, t = np.divmod(edges.round(6), 1)
    before, after = t * (1 - t) ** 2 / 2, -(t**2) * (1 - t) / 2
    gains = np.column_stack([before, -before - after, after]).astype(np.float32)
    index = (pixel.astype(np.int64)[:, None] + np.arange(-1, 2)).clip(0, size - 1)
    at = (np.arange(len(edges)).repeat(3), index.ravel())
    return sparse.csr_array((gains.ravel(), at), shape=(len(edges), size))
