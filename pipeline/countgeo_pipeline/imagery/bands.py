"""Which bands of a raster hold data, in what order, and on what scale."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from rasterio import DatasetReader
from rasterio.enums import ColorInterp, MaskFlags

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.band_roles import BandRoles, describes_light, find_roles
from countgeo_pipeline.imagery.sampling import BandStatistics

FULL_SCALE = 255
"""Values of a known range are brought to 0..255, so that 8-bit pixels need no conversion."""
_RGB = ("red", "green", "blue")


@dataclass(frozen=True)
class Bands:
    indexes: tuple[int, ...]
    """The data bands, from 1: red, green and blue first where the file says which they are."""
    alpha: int | None
    """The band in which 0 marks no-data, if there is one."""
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

    # The repr is the key of saved tiles. The fields below follow from the file and the options.
    more_masks: tuple[int, ...] = field(default=(), repr=False)
    """Any further bands that mark no-data, as `alpha` does."""
    are_chosen: bool = field(default=False, repr=False)
    range_is_chosen: bool = field(default=False, repr=False)
    """Whether the user gave the bands, and the range. What the user gives is not questioned."""
    described_as_light: tuple[int, ...] = field(default=(), repr=False)
    """The bands whose descriptions name a part of the spectrum, such as NIR."""
    notes: tuple[str, ...] = field(default=(), repr=False)
    """Why bands were left out, for a warning. An example is "band 4 is blank"."""
    statistics: BandStatistics | None = field(default=None, repr=False, compare=False)
    """The statistics of the data bands' stored values in one window, if they were sampled."""

    @property
    def masks(self) -> tuple[int, ...]:
        return (self.alpha, *self.more_masks) if self.alpha else ()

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
    roles = find_roles(dataset, chosen or ())
    indexes = tuple(chosen or _image_bands(dataset, roles))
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
        value_range = None  # This range is for the run's scenes of more than 8 bits.
    palette = dataset.colorinterp[first] == ColorInterp.palette
    stated = (0, FULL_SCALE) if palette else value_range or _stated_range(dataset, first)
    assumed = (0, 65535) if dataset.dtypes[first] == "uint16" else None
    order = [sorted(indexes).index(index) for index in indexes]
    sampled = None if chosen else roles.statistics
    unused = [i for i in roles.unused if i not in indexes and (i in roles.masks or not chosen)]
    return Bands(
        indexes=indexes,
        alpha=roles.masks[0] if roles.masks else None,
        alpha_is_assumed=dataset.driver == "PNG",
        has_mask=has_mask,
        nodata=None if has_mask and MaskFlags.nodata in flags else dataset.nodatavals[first],
        palette=palette,
        dtype=dataset.dtypes[first],
        value_range=(stated[0], stated[1]) if stated else assumed,  # A list would not hash.
        range_is_stated=stated is not None,
        more_masks=tuple(roles.masks[1:]),
        are_chosen=bool(chosen),
        range_is_chosen=bool(value_range),
        described_as_light=tuple(i for i in indexes if describes_light(dataset, i)),
        notes=tuple(f"band {i} {roles.unused[i]}" for i in unused),
        statistics=sampled and BandStatistics(*(values[order] for values in sampled)),
    )


def _image_bands(dataset: DatasetReader, roles: BandRoles) -> list[int]:
    """Return the bands that hold imagery, with red, green and blue first."""
    kept = [
        i for i in dataset.indexes if i in roles.empty or i not in (*roles.masks, *roles.unused)
    ]
    kept = _colours_first(dataset, kept)
    missing = [i for i in kept[:3] if i in roles.empty]
    is_grey = len(missing) == 2 and all("copy" in roles.unused[i] for i in missing)
    if missing and not is_grey:
        raise InputError(
            f"has {dataset.count} bands, and band {missing[0]} {roles.unused[missing[0]]}, so it "
            "is not clear which are red, green and blue. Give the bands to read with --bands."
        )
    return kept[:3] + [i for i in kept[3:] if i not in roles.empty]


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
        tags = dataset.colorinterp
        names = [tags[i - 1].name for i in indexes]
    rgb = [indexes[names.index(colour)] for colour in _RGB] if set(_RGB) <= set(names) else []
    return rgb + [i for i in indexes if i not in rgb]


@lru_cache(maxsize=256)  # The files of a survey repeat a few descriptions.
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
