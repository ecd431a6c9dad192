"""Reading a scene's own pixels: band order, no-data and value scaling in one place."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from rasterio import DatasetReader
from rasterio.windows import Window

from countgeo_pipeline.arrays import Floats, Mask, Pixels
from countgeo_pipeline.bands import FULL_SCALE, Bands, sample_windows
from countgeo_pipeline.datasets import borrow
from countgeo_pipeline.grid import Box
from countgeo_pipeline.scene import Scene


def read_window(scene: Scene, box: Box) -> tuple[Pixels, Mask]:
    """The pixels in a box inside the scene, as uint8 or float32, and which of them are valid."""
    bands = scene.bands
    window = Window(box.left, box.top, *box.shape[::-1])
    valid = np.ones(box.shape, dtype=bool)
    with borrow(scene.source, scene.name, scene.version) as dataset:
        pixels = dataset.read(bands.indexes, window=window)
        if bands.alpha:
            valid &= dataset.read(bands.alpha, window=window) > 0
        if bands.has_mask:
            valid &= dataset.read_masks(bands.indexes[0], window=window) > 0
        colours = _palette(dataset, bands) if bands.palette else None
    if bands.nodata is not None:  # One band at the no-data value is only a dark or bright pixel.
        valid &= (pixels != bands.nodata).any(axis=0)
    if colours is not None:
        pixels, opacity = np.split(colours[:, pixels[0]], [3])
        valid &= opacity[0] > 0
    if pixels.dtype == np.uint8 and bands.value_range == (0, FULL_SCALE):
        return pixels, valid
    if pixels.dtype.kind == "f":
        valid &= np.isfinite(pixels).all(axis=0)
    scaled = np.where(valid, pixels, 0).astype(np.float32)
    if bands.value_range:
        black, white = bands.value_range
        scaled -= black
        scaled /= (white - black) / FULL_SCALE
    return scaled, valid


def sample_values(scene: Scene, windows: int = 12) -> Floats:
    """Valid pixels from a few places in the scene -> (bands, n)."""
    samples = (pixels[:, valid] for pixels, valid in _samples(scene))
    found = list(islice(filter(np.any, samples), windows))
    return np.hstack([np.empty((scene.bands.count, 0)), *found])


def valid_share(scene: Scene) -> float:
    """An estimate of the part of a scene that holds data."""
    return float(np.mean([valid.mean() for _, valid in _samples(scene)]))


def _samples(scene: Scene) -> Iterator[tuple[Pixels, Mask]]:
    for w in sample_windows(scene.width, scene.height):
        yield read_window(
            scene, Box(w.col_off, w.row_off, w.col_off + w.width, w.row_off + w.height)
        )


def _palette(dataset: DatasetReader, bands: Bands) -> Pixels:
    """Red, green, blue and alpha for every index -> (4, indexes)."""
    entries = dataset.colormap(bands.indexes[0])
    colours = np.zeros((np.iinfo(bands.dtype).max + 1, 4), dtype=np.uint8)
    colours[list(entries)] = list(entries.values())
    return colours.T
