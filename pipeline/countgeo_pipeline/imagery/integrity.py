"""Checks that refuse a damaged or oversized raster as soon as it is opened."""

import math
import os
from pathlib import Path

import numpy as np
from rasterio import DatasetReader
from rasterio.windows import Window

from countgeo_pipeline.errors import InputError

MAX_SIDE_PX = 1_000_000
MAX_PIXELS = 100 * 10**9
MAX_BLOCK_BYTES = 2**30
MAX_BANDS = 512
_ENDINGS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9"}
_MAX_PX_PER_BYTE = 8 * 1032
"""Deflate shrinks data at most 1032 times, and a PNG's pixel takes at least one bit."""


def check_size(dataset: DatasetReader) -> None:
    width, height = dataset.width, dataset.height
    if max(width, height) > MAX_SIDE_PX or width * height > MAX_PIXELS or dataset.count > MAX_BANDS:
        raise InputError(
            f"claims {width:,} x {height:,} pixels in {dataset.count} bands. The limits are "
            f"{MAX_SIDE_PX:,} a side, {MAX_PIXELS:,} in all and {MAX_BANDS} bands: "
            "cut it up, or check that its header is not damaged."
        )
    if any(
        math.prod(shape) * pixel_bytes(dataset) > MAX_BLOCK_BYTES for shape in dataset.block_shapes
    ):
        raise InputError("is stored in blocks of over 1 GiB. Save it again as a tiled GeoTIFF.")


def pixel_bytes(dataset: DatasetReader) -> int:
    """Return the size of one decoded pixel, over all bands."""
    return sum(
        np.dtype(name.replace("complex_int16", "complex64")).itemsize for name in dataset.dtypes
    )


def check_whole(dataset: DatasetReader, path: Path) -> None:
    """Refuse a local file that is too short for what its header says."""
    size, ending = path.stat().st_size, _ENDINGS.get(dataset.driver)
    if dataset.driver == "GTiff":
        end = _end_of_last_block(dataset)
        needed = end or _size_of_tile_list(dataset)
        in_doubt = not end  # Either the file is sparse, or its list of blocks is damaged.
    elif ending:
        needed = dataset.width * dataset.height // _MAX_PX_PER_BYTE
        in_doubt = _tail(path, len(ending)) != ending  # Cameras may append data after the ending.
    else:
        return
    if size < needed:
        raise InputError(
            f"is cut short, or its header is damaged: it claims {dataset.width:,} x "
            f"{dataset.height:,} pixels and has only {size:,} bytes. Copy it again."
        )
    if in_doubt:
        dataset.read(dataset.count, window=Window(dataset.width - 1, dataset.height - 1, 1, 1))


def _end_of_last_block(dataset: DatasetReader) -> int:
    rows, cols = dataset.block_shapes[-1]
    last = f"{(dataset.width - 1) // cols}_{(dataset.height - 1) // rows}"
    items = (f"BLOCK_OFFSET_{last}", f"BLOCK_SIZE_{last}")
    return sum(int(dataset.get_tag_item(item, "TIFF", dataset.count) or 0) for item in items)


def _size_of_tile_list(dataset: DatasetReader) -> int:
    """Return the least size of a TIFF's tile index. Each tile, even if absent, takes six bytes."""
    rows, cols = dataset.block_shapes[-1]
    across, down = math.ceil(dataset.width / cols), math.ceil(dataset.height / rows)
    return 6 * across * down if across > 1 else 0


def _tail(path: Path, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(-length, os.SEEK_END)
        return file.read()
