"""Which bands of a raster hold data, in what order, and on what scale."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
from rasterio import DatasetReader
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window

from countgeo_pipeline.errors import InputError

FULL_SCALE = 255
"""Values of a known range are brought to 0..255, so that 8-bit pixels need no conversion."""


@dataclass(frozen=True)
class Bands:
    indexes: tuple[int, ...]
    """The data bands, from 1: red, green and blue first where the file says which they are."""
    alpha: int | None
    has_mask: bool
    """Whether the file has a mask of its own, inside it or in a .msk beside it."""
    nodata: float | None
    palette: bool
    dtype: str
    value_range: tuple[float, float] | None
    """The values of black and of full brightness, where they are known."""
    range_is_stated: bool
    """False where the range is only that of the data type, which a sensor may not fill."""

    @property
    def count(self) -> int:
        return 3 if self.palette else len(self.indexes)


def describe_bands(
    dataset: DatasetReader, chosen: Sequence[int] | None, value_range: tuple[float, float] | None
) -> Bands:
    """Read a raster's band layout. `chosen` and `value_range` are the user's, and win."""
    if chosen and not set(chosen) <= set(dataset.indexes):
        listed = ",".join(map(str, chosen))
        raise InputError(f"has {dataset.count} bands, so --bands {listed} cannot be read.")
    tagged = [i for i in dataset.indexes if dataset.colorinterp[i - 1] == ColorInterp.alpha]
    alpha = next((i for i in tagged if i not in (chosen or ()) and _is_alpha(dataset, i)), None)
    indexes = tuple(chosen or _colours_first(dataset, [i for i in dataset.indexes if i != alpha]))
    if not indexes:
        raise InputError("has no image bands. If it is a container, export one layer as a GeoTIFF.")
    first = indexes[0] - 1
    if "complex" in dataset.dtypes[first]:
        raise InputError("holds complex numbers. Export their magnitude.")
    if len({dataset.dtypes[index - 1] for index in indexes}) > 1:
        raise InputError("has bands of different data types. Choose bands of one with --bands.")
    flags = set(dataset.mask_flag_enums[first])
    # With both flags, no-data is one colour, such as magenta, and GDAL's mask finds it.
    has_mask = flags != {MaskFlags.nodata} and not flags & {MaskFlags.all_valid, MaskFlags.alpha}
    if value_range and dataset.dtypes[first] == "uint8" and value_range[1] > FULL_SCALE:
        value_range = None  # It is meant for the deeper scenes of the same run.
    palette = dataset.colorinterp[first] == ColorInterp.palette
    stated = (0, FULL_SCALE) if palette else value_range or _stated_range(dataset, first)
    return Bands(
        indexes=indexes,
        alpha=alpha,
        has_mask=has_mask,
        nodata=None if has_mask and MaskFlags.nodata in flags else dataset.nodatavals[first],
        palette=palette,
        dtype=dataset.dtypes[first],
        value_range=stated or ((0, 65535) if dataset.dtypes[first] == "uint16" else None),
        range_is_stated=stated is not None,
    )


def sample_windows(width: int, height: int, side: int = 64) -> Iterator[Window]:
    """Small windows spread over a raster, coarse to fine, so that the first few cover it best."""
    for parts in (1, 2, 4, 8):
        for down, across in product(range(parts), repeat=2):
            col = max(int((across + 0.5) * width / parts) - side // 2, 0)
            row = max(int((down + 0.5) * height / parts) - side // 2, 0)
            yield Window(col, row, min(side, width - col), min(side, height - row))


def _is_alpha(dataset: DatasetReader, index: int) -> bool:
    """Tell transparency from near-infrared, which GDAL tags as alpha in any 4-band byte TIFF.

    Where true alpha is not clear it is nearly all opaque. A measured band takes many values.
    """
    if dataset.driver == "PNG":
        return True
    samples = (dataset.read(index, window=w) for w in sample_windows(dataset.width, dataset.height))
    shown = [sample[sample > 0] for sample in islice(filter(np.any, samples), 5)]
    values = np.concatenate(shown) if shown else np.empty(0)
    if not values.size:
        return True
    opaque = values.max()
    return bool(np.log2(float(opaque) + 1).is_integer() and np.mean(values == opaque) > 0.5)


def _colours_first(dataset: DatasetReader, indexes: list[int]) -> list[int]:
    # A description was written by someone. A colour tag can be only GDAL's default.
    described = [(text or "").strip().lower() for text in dataset.descriptions]
    for names in (described, [colour.name for colour in dataset.colorinterp]):
        if {"red", "green", "blue"} <= set(names):
            rgb = [names.index(colour) + 1 for colour in ("red", "green", "blue")]
            return rgb + [i for i in indexes if i not in rgb]
    return indexes


def _stated_range(dataset: DatasetReader, band: int) -> tuple[float, float] | None:
    bits = dataset.tags(band + 1, ns="IMAGE_STRUCTURE").get("NBITS")
    scale, offset = dataset.scales[band], dataset.offsets[band]
    if bits and dataset.dtypes[band].startswith("uint"):
        return 0, 2 ** int(bits) - 1
    if dataset.dtypes[band] == "uint8":
        return 0, FULL_SCALE
    if 0 < scale < 1:  # Scaled values are reflectances, from 0 to 1.
        return -offset / scale, (1 - offset) / scale
    return None
