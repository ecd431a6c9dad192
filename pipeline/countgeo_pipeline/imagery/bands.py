"""Which bands of a raster hold data, in what order, and on what scale."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
from rasterio import DatasetReader
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.windows import Window

from countgeo_pipeline.arrays import Pixels
from countgeo_pipeline.errors import InputError

FULL_SCALE = 255
"""Values of a known range are brought to 0..255, so that 8-bit pixels need no conversion."""
_RGB = ("red", "green", "blue")
_SCAN_SIDE = 1024


@dataclass(frozen=True)
class Bands:
    indexes: tuple[int, ...]
    """The data bands, from 1: red, green and blue first where the file says which they are."""
    alpha: int | None
    alpha_is_assumed: bool
    """True in a PNG, whose fourth band is taken as alpha whatever it holds."""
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
    alpha = _find_alpha(dataset, chosen or ())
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
    assumed = (0, 65535) if dataset.dtypes[first] == "uint16" else None
    return Bands(
        indexes=indexes,
        alpha=alpha,
        alpha_is_assumed=dataset.driver == "PNG",
        has_mask=has_mask,
        nodata=None if has_mask and MaskFlags.nodata in flags else dataset.nodatavals[first],
        palette=palette,
        dtype=dataset.dtypes[first],
        value_range=(stated[0], stated[1]) if stated else assumed,  # A list would not hash.
        range_is_stated=stated is not None,
    )


def sample_windows(width: int, height: int, side: int = 64) -> Iterator[Window]:
    """Yield small windows on ever finer grids, so that even the first few are well spread."""
    for parts in (1, 2, 4, 8):
        for down, across in product(range(parts), repeat=2):
            col = max(int((across + 0.5) * width / parts) - side // 2, 0)
            row = max(int((down + 0.5) * height / parts) - side // 2, 0)
            yield Window(col, row, min(side, width - col), min(side, height - row))


def find_data(
    width: int, height: int, striped: bool, look: Callable[[Window], Pixels], wanted: int
) -> list[Pixels]:
    """Return the first few results of `look`, over sample windows, that are not all zero.

    The data of a tile at a survey's edge can miss every sample. Then the whole raster is scanned.
    """
    across = width if striped else _SCAN_SIDE
    down = max(_SCAN_SIDE**2 // across, 1)
    scan = (
        Window(col, row, min(across, width - col), min(down, height - row))
        for row in range(0, height, down)
        for col in range(0, width, across)
    )
    found = list(islice(filter(np.any, map(look, sample_windows(width, height))), wanted))
    return found or list(islice(filter(np.any, map(look, scan)), 2))


def _find_alpha(dataset: DatasetReader, chosen: Sequence[int]) -> int | None:
    tagged = [i for i in dataset.indexes if dataset.colorinterp[i - 1] == ColorInterp.alpha]
    if not tagged and dataset.count > 3 and dataset.count not in chosen:
        return dataset.count if _is_untagged_alpha(dataset, dataset.count) else None
    return next((i for i in tagged if i not in chosen and _is_alpha(dataset, i)), None)


def _is_alpha(dataset: DatasetReader, index: int) -> bool:
    """Tell transparency from near-infrared, which GDAL tags as alpha in any 4-band byte TIFF.

    Where true alpha is not clear it is nearly all opaque. A measured band takes many values.
    """
    if dataset.driver == "PNG":
        return True
    values = _above_zero(dataset, index, windows=5)
    if not values.size:
        return True
    opaque = values.max()
    return bool(np.log2(float(opaque) + 1).is_integer() and np.mean(values == opaque) > 0.5)


def _is_untagged_alpha(dataset: DatasetReader, index: int) -> bool:
    """Many programs drop the tag. With nothing else to go by, the band must be opaque or clear."""
    if "complex" in dataset.dtypes[index - 1]:
        return False
    for windows in (1, 12):  # One is enough to tell most measured bands.
        values = np.unique(_above_zero(dataset, index, windows))
        if len(values) != 1 or values[0] not in {2**bits - 1 for bits in range(8, 17)}:
            return False
    return True


def _above_zero(dataset: DatasetReader, index: int, windows: int) -> Pixels:
    """A sample of a band's values."""

    def look(window: Window) -> Pixels:
        values: Pixels = dataset.read(index, window=window)
        # In a white collar, near-infrared looks opaque too.
        is_collar = not values.any() or (
            index > 1
            and values.min() == values.max()
            and (dataset.read(1, window=window) == values).all()
        )
        return values[:0, 0] if is_collar else values[values > 0]

    striped = dataset.block_shapes[0][1] == dataset.width
    found = find_data(dataset.width, dataset.height, striped, look, windows)
    return np.concatenate(found) if found else np.empty(0, np.uint8)


def _colours_first(dataset: DatasetReader, indexes: list[int]) -> list[int]:
    # A description was written by someone. A colour tag can be only GDAL's default.
    described = [(dataset.descriptions[i - 1] or "").strip() for i in indexes]
    exact, loose = [text.lower() for text in described], list(map(_colour_named, described))
    if set(_RGB) <= set(exact):
        names = exact
    elif all(loose.count(colour) == 1 for colour in _RGB) or tuple(loose[:3]) == _RGB:
        names = loose
    elif len(indexes) > 1 and any(c in loose and loose.index(c) != at for at, c in enumerate(_RGB)):
        raise InputError(
            f"has bands described as {', '.join(text or '?' for text in described)}, which are "
            "not one each of red, green and blue. Give the order to read them in with --bands."
        )
    else:
        names = [dataset.colorinterp[i - 1].name for i in indexes]
    rgb = [indexes[names.index(colour)] for colour in _RGB] if set(_RGB) <= set(names) else []
    return rgb + [i for i in indexes if i not in rgb]


def _colour_named(description: str) -> str:
    """Return the colour in a description such as `Red-668`, `B4 (red)` or `R`, if any."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", description).lower()
    if re.search(r"edge|infra|coastal|(deep|ultra|far)[\W_]*(red|blue)", text):
        return ""
    # A number after an initial must be a wavelength: B2 is only the second band.
    initial = re.fullmatch(r"(?:band[\W_]*)?([rgb])(?:[\W_]*[4-6]\d\d(?:\W*nm)?\W*)?", text)
    words = re.findall("[a-z]+", text)
    named = [c for c in _RGB if c in words or (initial and initial[1] == c[0])]
    return named[0] if len(named) == 1 else ""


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
