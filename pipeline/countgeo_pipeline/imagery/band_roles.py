"""Telling a raster's image bands from its masks, and from bands that hold no imagery."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from rasterio import DatasetReader
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from countgeo_pipeline.arrays import Mask, Pixels
from countgeo_pipeline.imagery.sampling import BandStatistics, find_data

_MASK = re.compile(
    r"(valid ?)?(data ?)?mask( band)?|alpha( \w+)?|opacity|valid(ity| \w+)?|footprint"
)
_NOT_IMAGERY = re.compile(
    r"\b(height|elev(ation)?|altitude|depth|n?d[est]m|chm|z|slope|lidar|\w*mask|cloud|qa|quality"
    r"|udm|scl|class(es|ification)?|labels?|g?nd[vw]i|ndre|evi|\w*savi|vari|exg)\b"
)
_LIGHT = re.compile(
    r"\b(nir|ir|infrared|red|green|blue|edge|rededge|[sl]wir|thermal|pan\w*|coastal|yellow)\b"
)
_LENGTH_UNITS = re.compile(r"[cm]?m|(centi|milli)?met(er|re)s?|ft|f(oo|ee)t|us survey foot")
_OPAQUE = {1, *(2**bits - 1 for bits in range(7, 33))}
_WINDOWS = 5


@dataclass
class BandRoles:
    """The bands that are not image data. Every other band is."""

    masks: list[int] = field(default_factory=list)
    """Bands in which 0 marks no-data."""
    unused: dict[int, str] = field(default_factory=dict)
    """What each band is, such as "is blank", unless the file itself marks it as a mask."""
    empty: list[int] = field(default_factory=list)
    """The unused bands that are blank, constant or copies, and so could be a missing colour."""
    hides_all: int | None = None
    """A band that is tagged as alpha and is 0 everywhere, although the others hold imagery."""
    statistics: BandStatistics | None = None
    """The statistics of the image bands in the one window that was read, if one was enough."""


def find_roles(dataset: DatasetReader, chosen: Sequence[int]) -> BandRoles:
    """Judge each band by its metadata, then by a sample. The `chosen` bands are always data."""
    roles = BandRoles()
    if dataset.count < 2 or any("complex" in dtype for dtype in dataset.dtypes):
        return roles
    tagged = [i for i, colour in enumerate(dataset.colorinterp, 1) if colour == ColorInterp.alpha]
    for index in (i for i in dataset.indexes if i not in chosen):
        words, unit = _words(dataset, index), (dataset.units[index - 1] or "").strip().lower()
        if (index in tagged and dataset.driver == "PNG") or (
            # GDAL describes some bands by their colour tag, which is wrong for near-infrared.
            _MASK.fullmatch(words) and not (index in tagged and words == "alpha")
        ):
            roles.masks.append(index)
        elif dataset.count - len(roles.unused) <= 3 or _LIGHT.search(words):
            continue
        elif _NOT_IMAGERY.search(words):
            roles.unused[index] = f"is described as {dataset.descriptions[index - 1]}"
        elif _LENGTH_UNITS.fullmatch(unit):
            roles.unused[index] = f"has the unit {unit}"
    rest = [i for i in dataset.indexes if i not in (*roles.masks, *roles.unused)]
    in_doubt = [i for i in rest if i not in chosen and (len(rest) > 3 or i in tagged)]
    if in_doubt:
        _judge_by_pixels(dataset, rest, in_doubt, tagged, roles)
    # GDAL gives a blank fourth band the same tag, so only the user can say that it is no mask.
    if roles.hides_all and chosen:
        roles.masks.remove(roles.hides_all)
    elif roles.hides_all:
        roles.unused[roles.hides_all] = (
            "is tagged as alpha and hides the whole scene. If it is only blank, pass --bands "
            "without it"
        )
    return roles


def describes_light(dataset: DatasetReader, index: int) -> bool:
    """Return whether a band's description names a part of the spectrum."""
    return bool(_LIGHT.search(_words(dataset, index)))


def _judge_by_pixels(
    dataset: DatasetReader,
    bands: list[int],
    in_doubt: list[int],
    tagged: list[int],
    roles: BandRoles,
) -> None:
    """One window in which a band varies clears it, so an ordinary file costs one small read."""
    samples = []
    for pixels, textured in _textured_windows(dataset, bands):
        samples.append(sample := pixels.reshape(len(bands), -1).compress(textured.ravel(), axis=1))
        in_doubt = [i for i in in_doubt if _may_not_be_data(sample, bands.index(i), i in tagged)]
        if not in_doubt:
            roles.statistics = BandStatistics.of(pixels, textured)
            return

    values = dict(zip(bands, np.hstack([np.empty((len(bands), 0)), *samples]), strict=True))
    for index in in_doubt:
        band, is_light = values[index], describes_light(dataset, index)
        if not samples and (is_light or index not in (*tagged, bands[-1])):
            continue
        # A mask can be 0 in every sample, and only the whole band tells it from a blank one.
        nonzero = band[band != 0] if band.any() else _find_nonzero(dataset, index, bands)
        is_mask, is_blank = _is_mask(nonzero, index in tagged), not nonzero.size
        original = next((i for i in bands if i < index and np.array_equal(values[i], band)), 0)
        if index in tagged and not is_light and (is_mask or is_blank):
            roles.masks.append(index)
            if is_blank and samples:
                roles.hides_all = index
        elif is_mask and (nonzero.max() in _OPAQUE or not band.all()):
            roles.masks.append(index)
            roles.unused[index] = "has only one value besides 0, so it is used as a mask"
        elif samples and (is_mask or is_blank or original):
            copy = f"is a copy of band {original}"
            roles.unused[index] = "is constant" if is_mask else "is blank" if is_blank else copy
            roles.empty.append(index)


def _textured_windows(dataset: DatasetReader, bands: list[int]) -> Iterator[tuple[Pixels, Mask]]:
    """Yield a few windows, each with its pixels that differ from their neighbours in two bands.

    That leaves out any collar, which is flat in every band and so says nothing about them.
    """

    def look(window: Window) -> Pixels:
        pixels = _read(dataset, bands, window)
        changed = np.sum(pixels[:, :, 1:] != pixels[:, :, :-1], axis=0, dtype=np.uint16)
        differs = np.zeros((pixels.shape[1], pixels.shape[2] + 1), dtype=np.bool_)
        differs[:, 1:-1] = changed >= min(len(bands) - 1, 2)
        textured = differs[:, 1:] & differs[:, :-1]
        if not textured.any():  # Enlarged imagery repeats each pixel.
            textured = differs[:, 1:]
        return np.concatenate([pixels, textured[None]]) if textured.any() else np.empty(0)

    return ((found[:-1], found[-1] > 0) for found in _find(dataset, look))


def _find_nonzero(dataset: DatasetReader, index: int, bands: list[int]) -> Pixels:
    """Sample a band's values besides 0, except in a white collar, where the bands are all equal."""
    others = [i for i in bands if i != index][:1]

    def look(window: Window) -> Pixels:
        values, *other = _read(dataset, [index, *others], window)
        return np.asarray(values[np.all([values != plane for plane in (0, *other)], axis=0)])

    return np.hstack([np.empty(0), *_find(dataset, look)])


def _find(dataset: DatasetReader, look: Callable[[Window], Pixels]) -> Iterator[Pixels]:
    striped = dataset.block_shapes[0][1] == dataset.width
    return find_data(dataset.width, dataset.height, striped, look, _WINDOWS)


def _may_not_be_data(sample: Pixels, row: int, is_tagged: bool) -> bool:
    values = sample[row]
    is_copy = bool((sample[:row] == values).all(axis=1).any())
    return is_copy or not values.any() or _is_mask(values[values != 0], is_tagged)


def _is_mask(nonzero: Pixels, is_tagged: bool) -> bool:
    """Return whether a band has one value besides 0, allowing for the soft edge of an alpha band.

    The tag alone proves nothing: GDAL tags near-infrared as alpha in any 4-band byte TIFF.
    """
    if not nonzero.size:
        return False
    opaque = nonzero.max()
    share = np.count_nonzero(nonzero == opaque) / nonzero.size
    return bool(share == 1 or (opaque in _OPAQUE and share > (0.5 if is_tagged else 0.8)))


def _read(dataset: DatasetReader, indexes: list[int], window: Window) -> Pixels:
    """Read bands of any types, with 0 in place of NaN and the no-data value."""
    if len(set(dataset.dtypes)) == 1:
        stored = dataset.read(indexes, window=window)
    else:
        stored = np.stack([dataset.read(index, window=window) for index in indexes])
    pixels: Pixels = np.nan_to_num(stored, copy=False, posinf=0, neginf=0)
    for band, index in zip(pixels, indexes, strict=True):
        if (nodata := dataset.nodatavals[index - 1]) and nodata not in _OPAQUE:
            band[band == nodata] = 0
    return pixels


def _words(dataset: DatasetReader, index: int) -> str:
    """Return a band's description as lowercase words: `dataMask_2` becomes `data mask`."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", dataset.descriptions[index - 1] or "")
    return " ".join(re.findall("[a-z]+", text.lower()))
