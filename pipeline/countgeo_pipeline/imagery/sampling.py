"""Choosing small windows of a raster to sample, and summarising the bands in them."""

from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import NamedTuple

import numpy as np
from rasterio.windows import Window

from countgeo_pipeline.arrays import Floats, Mask, Pixels

_SCAN_SIDE = 1024
_MIN_PAIRS = 256


def sample_windows(width: int, height: int, side: int = 64) -> Iterator[Window]:
    """Yield small windows on ever finer grids, so that even the first few are well spread."""
    for parts in (1, 2, 4, 8):
        for down, across in product(range(parts), repeat=2):
            col = max(int((across + 0.5) * width / parts) - side // 2, 0)
            row = max(int((down + 0.5) * height / parts) - side // 2, 0)
            yield Window(col, row, min(side, width - col), min(side, height - row))


def find_data(
    width: int, height: int, striped: bool, look: Callable[[Window], Pixels], wanted: int
) -> Iterator[Pixels]:
    """Yield the first few results of `look`, over sample windows, that are not all zero.

    The data of a tile at a survey's edge can miss every sample. Then the whole raster is scanned.
    """
    found = None
    for found in islice(filter(np.any, map(look, sample_windows(width, height))), wanted):
        yield found
    if found is None:
        across = width if striped else _SCAN_SIDE
        down = max(_SCAN_SIDE**2 // across, 1)
        scan = (
            Window(col, row, min(across, width - col), min(down, height - row))
            for row in range(0, height, down)
            for col in range(0, width, across)
        )
        yield from islice(filter(np.any, map(look, scan)), 2)


class BandStatistics(NamedTuple):
    """A summary of one window. Each array has a value for each band."""

    mean: Floats
    spread: Floats
    """The standard deviation."""
    detail: Floats
    """The mean absolute difference between neighbouring pixels."""
    shared: Floats
    """The multiple correlation of those differences with the other bands', from 0 to 1.

    Bands of reflected light show the same edges and shadows, so this is high for all of them.
    """
    agreement: Floats
    """The correlation of those differences with the sum of the other bands', from -1 to 1."""

    @classmethod
    def of(cls, pixels: Pixels, valid: Mask) -> "BandStatistics | None":
        """Summarise the valid pixels, or return None if there are too few."""
        pairs = np.zeros(valid.shape, dtype=bool)
        pairs[:, :-1] = valid[:, 1:] & valid[:, :-1]
        if len(left := np.flatnonzero(pairs)) < _MIN_PAIRS:
            return None
        flat = pixels.reshape(len(pixels), -1)
        values = flat.take(left, axis=1).astype(np.float64)
        steps = flat.take(left + 1, axis=1) - values
        products = steps @ steps.T
        lengths = np.sqrt(products.diagonal()).clip(1e-30)
        correlation = products / np.outer(lengths, lengths)
        others = 1 - np.eye(len(pixels))  # Each row sums the bands but one.
        with_others = others @ correlation
        others_lengths = np.sqrt((with_others @ others).diagonal().clip(1e-30))
        agreement = with_others.diagonal() / others_lengths
        np.fill_diagonal(correlation, 1 + 1e-6)  # This keeps it invertible.
        shared = np.sqrt((1 - 1 / np.linalg.inv(correlation).diagonal()).clip(0))
        detail = np.abs(steps).mean(axis=1)
        return cls(values.mean(axis=1), values.std(axis=1), detail, shared, agreement)
