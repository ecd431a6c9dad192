"""Reading a scene's own pixels: band order, no-data and value scaling in one place."""

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np
from rasterio import DatasetReader
from rasterio.windows import Window

from countgeo_pipeline.arrays import Floats, Mask, Pixels
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.bands import FULL_SCALE, Bands
from countgeo_pipeline.imagery.collar import Collar, Read, fill_values, with_margin
from countgeo_pipeline.imagery.handles import CACHE_BYTES, open_raster
from countgeo_pipeline.imagery.row_cache import row_caches
from countgeo_pipeline.imagery.sampling import BandStatistics, find_data
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.sharing import parts_by_handle

PLAUSIBLE = (-FULL_SCALE, 4 * FULL_SCALE)
"""Scaled values outside this range are taken as an unmarked fill value, such as -9999."""
_MAX_SAMPLE_PX = 2**14


def read_window(scene: Scene, box: Box, tile_rows: int = 0) -> tuple[Pixels, Mask]:
    """Return the pixels in a box inside the scene, as uint8 or float32, and which are valid.

    `tile_rows` is the height of the tile that the box is part of, where it is only a part.
    """
    pixels, valid = _without_collar(scene, box, partial(_read_unscaled, scene, tile_rows))
    pixels = _scaled(pixels, valid, scene.bands)
    if pixels.dtype != np.uint8 and scene.bands.value_range:
        valid &= (pixels.min(axis=0) >= PLAUSIBLE[0]) & (pixels.max(axis=0) <= PLAUSIBLE[1])
        pixels[:, ~valid] = 0
    return pixels, valid


def sample_values(scene: Scene, windows: int = 12) -> Floats:
    """Sample scaled values, even implausible ones, from a few windows with data -> (bands, n)."""

    def look(window: Window) -> Pixels:
        pixels, valid = read_sample(scene, window)
        values = pixels[:, valid]
        return values[:, :: values.shape[1] // _MAX_SAMPLE_PX + 1]

    found = find_data(scene.width, scene.height, scene.striped, look, windows)
    return np.hstack([np.empty((scene.bands.count, 0)), *found])


def sample_statistics(scene: Scene, windows: int = 21) -> Iterator[BandStatistics]:
    """Summarise the scaled bands in each of a few windows that hold enough data."""

    def look(window: Window) -> Pixels:
        return np.array(BandStatistics.of(*read_sample(scene, window)) or ())

    found = find_data(scene.width, scene.height, scene.striped, look, windows)
    return (BandStatistics(*values) for values in found)


def read_sample(scene: Scene, w: Window) -> tuple[Pixels, Mask]:
    """Return a window's scaled pixels, even implausible ones, and which are valid."""
    box = Box(w.col_off, w.row_off, w.col_off + w.width, w.row_off + w.height)
    pixels, valid = _without_collar(scene, box, partial(_stored, scene))
    return _scaled(pixels, valid, scene.bands), valid


def _without_collar(scene: Scene, box: Box, read: Read) -> tuple[Pixels, Mask]:
    if not (collars := _collars(scene)):
        return read(box)
    around = with_margin(scene, box)
    pixels, valid = read(around)
    for in_collar in [collar.find(around, pixels, valid) for collar in collars]:
        if in_collar is not None:
            valid &= ~in_collar
    rows, cols = box.within(around)
    return pixels[:, rows, cols], valid[rows, cols]


@lru_cache(maxsize=16)
def _collars(scene: Scene) -> list[Collar]:
    read = partial(_read_unscaled, scene, 0)
    return [Collar(scene, fill, read) for fill in fill_values(scene)]


def _read_unscaled(scene: Scene, tile_rows: int, box: Box) -> tuple[Pixels, Mask]:
    # Threads work in two rows of tiles at once, and not always in order.
    rows_needed = scene.height if scene.from_top else max(box.shape[0], tile_rows)
    fits_cache = 2 * rows_needed * scene.row_bytes <= CACHE_BYTES
    return _stored(scene, box) if fits_cache else _from_row_cache(scene, box)


def _stored(scene: Scene, box: Box) -> tuple[Pixels, Mask]:
    """Read unscaled values, or a palette's colours, and the mask that the file itself gives."""
    bands = scene.bands
    # Given a band twice, GDAL's threads race to fill one block.
    distinct = list(dict.fromkeys(bands.indexes))
    pixels = np.empty((len(distinct), *box.shape), dtype=bands.dtype)
    valid, colours = np.ones(box.shape, dtype=bool), None
    for part, number in parts_by_handle(scene, box):
        window, (rows, cols) = Window(part.left, part.top, *part.shape[::-1]), part.within(box)
        with open_raster(
            scene.source, scene.name, scene.version, number=number, is_lone_tiff=scene.is_lone_tiff
        ) as dataset:
            dataset.read(distinct, window=window, out=pixels[:, rows, cols])
            for mask in bands.masks:
                valid[rows, cols] &= dataset.read(mask, window=window) > 0
            if bands.has_mask:
                valid[rows, cols] &= dataset.read_masks(bands.indexes[0], window=window) > 0
            if bands.palette and colours is None:
                colours = _palette(dataset, bands)
    if len(distinct) < len(bands.indexes):
        pixels = pixels[list(map(distinct.index, bands.indexes))]
    if bands.nodata is not None:
        # One band at 0 or 255 is only a dark or bright pixel. One at -9999 was not measured.
        is_fill = bands.nodata < 0 or bands.nodata > np.iinfo(np.uint16).max
        valid &= (np.all if is_fill else np.any)(pixels != bands.nodata, axis=0)
    if pixels.dtype.kind == "f":
        valid &= np.isfinite(pixels).all(axis=0)
    if colours is not None:
        pixels, opacity = np.split(colours[:, pixels[0]], [3])
        valid &= opacity[0] > 0
    return pixels, valid


def _from_row_cache(scene: Scene, box: Box) -> tuple[Pixels, Mask]:
    def decode(top: int, bottom: int) -> tuple[Pixels, Mask]:
        return _stored(scene, Box(0, top, scene.width, min(bottom, scene.height)))

    rows, cols = slice(box.top, box.bottom), slice(box.left, box.right)
    return row_caches.of(scene, scene.width, scene.from_top).read(rows, cols, decode)


def _scaled(pixels: Pixels, valid: Mask, bands: Bands) -> Pixels:
    if pixels.dtype == np.uint8 and bands.value_range == (0, FULL_SCALE):
        return pixels
    with np.errstate(over="ignore"):  # Fill may be the largest float there is.
        scaled = np.where(valid, pixels, 0).astype(np.float32)
        if bands.value_range:
            black, white = bands.value_range
            scaled -= black
            scaled /= (white - black) / FULL_SCALE
    return scaled


def _palette(dataset: DatasetReader, bands: Bands) -> Pixels:
    """Return red, green, blue and alpha for every index -> (4, indexes)."""
    entries = dataset.colormap(bands.indexes[0])
    colours = np.zeros((np.iinfo(bands.dtype).max + 1, 4), dtype=np.uint8)
    colours[list(entries)] = list(entries.values())
    return colours.T
