"""A scene: all that is known about one image without reading its pixels."""

import hashlib
import math
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from rasterio import DatasetReader

from countgeo_pipeline.arrays import Floats, Mask, Shapes
from countgeo_pipeline.errors import InputError, SceneError
from countgeo_pipeline.geometry.crs import (
    crs_name,
    earth_crs,
    metres_per_unit,
    reproject,
    reproject_shapes,
)
from countgeo_pipeline.geometry.shapes import transform_shapes, transform_xy
from countgeo_pipeline.imagery.bands import Bands, describe_bands
from countgeo_pipeline.imagery.handles import open_raster
from countgeo_pipeline.imagery.integrity import check_size, check_whole, pixel_bytes
from countgeo_pipeline.imagery.remote import display_name, entity_tag, is_remote
from countgeo_pipeline.imagery.subdatasets import open_image

_AS_IN_QGIS = Affine.scale(1, -1)
"""QGIS draws an image with no georeferencing below the x axis."""


@dataclass(kw_only=True)
class SceneOptions:
    """Settings that a file's metadata may lack. Each is the command-line option of its name."""

    bands: Sequence[int] | None = None
    value_range: tuple[float, float] | None = None
    resolution: float | None = None
    """The size of a pixel in metres."""
    scene_crs: str | None = None
    subdataset: int | None = None

    def __post_init__(self) -> None:
        if self.bands:
            self.bands = tuple(map(int, self.bands))
        if self.value_range:
            if not 0 < np.diff(self.value_range).sum() < math.inf:
                raise InputError(
                    "--value-range takes the value of black, then that of white: 0 4095."
                )
            self.value_range = float(self.value_range[0]), float(self.value_range[1])
        if self.resolution is not None:
            if not 0 < self.resolution < math.inf:
                raise InputError("--resolution is the size of a pixel in metres, such as 0.15.")
            self.resolution = float(self.resolution)
        if self.scene_crs:
            self.scene_crs = str(self.scene_crs)  # Python callers may pass a pyproj CRS.
            crs_name(self.scene_crs)


@dataclass(frozen=True)
class Scene:
    name: str
    """The path as it was given, without a URL's secrets."""
    source: str = field(repr=False)
    """The absolute path, full URL or GDAL's name of a subdataset, which any process can open."""
    version: str
    """A token that changes whenever the file, its mask or a VRT's sources do."""
    width: int
    height: int
    transform: Affine
    crs: str | None
    pixel_m: tuple[float, float] | None
    """A pixel's width and height on the ground, where they are known."""
    bands: Bands
    row_bytes: int
    """The size of a decoded row, where reading any window decodes whole rows. Otherwise 0."""
    date: str | None
    from_top: bool = field(default=False, repr=False)
    """Whether reading any row decodes all the rows above it."""
    tiff_block: tuple[int, int] | None = field(default=None, repr=False)
    """The rows and columns in a block, if the scene is a TIFF."""
    is_lone_tiff: bool = field(default=False, repr=False, compare=False)
    """Whether it is a TIFF with no side files, such as a mask or an .aux.xml."""

    @property
    def striped(self) -> bool:
        return self.row_bytes > 0

    @property
    def is_map(self) -> bool:
        """Whether it has map coordinates, even in an unknown CRS. A photograph has none."""
        return bool(self.transform != _AS_IN_QGIS)

    @property
    def resolution_m(self) -> float | None:
        return math.sqrt(math.prod(self.pixel_m)) if self.pixel_m else None

    @property
    def frame(self) -> shapely.Polygon:
        """The scene's outline in its own pixels."""
        return shapely.box(0, 0, self.width, self.height)

    @property
    def corners(self) -> Floats:
        """The (col, row) of each corner, in the order of `frame`."""
        return np.array([[self.width, 0], [self.width, self.height], [0, self.height], [0, 0.0]])

    def footprint(self, crs: str | None) -> shapely.Polygon:
        """Return the scene's outline in map coordinates."""
        outline = shapely.polygons(transform_xy(self.transform, self.corners))
        return reproject_shapes(np.array([outline]), self.crs, crs)[0]

    def contains(self, pixels: Floats, slack_px: float = 0) -> Mask:
        size = np.array([self.width, self.height])
        return np.asarray(((pixels >= -slack_px) & (pixels < size + slack_px)).all(axis=1))

    def clamp(self, pixels: Floats) -> Floats:
        """Move (col, row) positions just inside the scene."""
        return np.clip(pixels, 1e-3, np.array([self.width, self.height]) - 1e-3)

    def to_map(self, pixels: Floats, crs: str | None) -> Floats:
        return reproject(transform_xy(self.transform, pixels), self.crs, crs)

    def to_pixels(self, xy: Floats, crs: str | None) -> Floats:
        with np.errstate(invalid="ignore"):  # Points outside the CRS's domain become infinite.
            return transform_xy(~self.transform, reproject(xy, crs, self.crs))

    def shapes_to_map(self, shapes: Shapes, crs: str | None) -> Shapes:
        on_map = transform_shapes(self.transform, shapes)
        return reproject_shapes(on_map, self.crs, crs)

    def shapes_to_pixels(self, shapes: Shapes, crs: str | None) -> Shapes:
        on_map = reproject_shapes(shapes, crs, self.crs)
        return transform_shapes(~self.transform, on_map)


def open_scene(source: str, options: SceneOptions | None = None) -> Scene:
    """Read an image's header, or raise a `SceneError`."""
    options = options or SceneOptions()
    name = display_name(source)
    if not is_remote(source):
        if not (path := Path(source)).is_file():
            raise SceneError(name, "does not exist. Check the path.")
        source = str(path.absolute())
    with open_image(source, name, options.subdataset) as (dataset, image_source):
        try:
            check_size(dataset)
            if dataset.count and not is_remote(source):
                check_whole(dataset, Path(source))
            bands = describe_bands(dataset, options.bands, options.value_range)
            transform, crs = _georeferencing(dataset, options.scene_crs)
            given_m = (options.resolution,) * 2 if options.resolution else None
            striped = dataset.block_shapes[0][1] == dataset.width
            files, is_tiff = dataset.files, dataset.driver == "GTiff"
            return Scene(
                name=name,
                source=image_source,
                version=" ".join([*_versions(files, set()), *_colour_version(dataset, bands)]),
                width=dataset.width,
                height=dataset.height,
                transform=transform,
                crs=crs,
                pixel_m=_pixel_m(dataset, crs) if crs else given_m,
                bands=bands,
                row_bytes=dataset.width * pixel_bytes(dataset) if striped else 0,
                date=_date(dataset, name),
                from_top=dataset.driver in ("PNG", "JPEG"),
                tiff_block=dataset.block_shapes[0] if is_tiff else None,
                is_lone_tiff=is_tiff and len(files) == 1,
            )
        except InputError as error:
            raise SceneError(name, str(error)) from None


def _versions(files: list[str], seen: set[str]) -> Iterator[str]:
    """Yield the version of each file that a raster reads. GDAL lists only one level of a VRT."""
    if len(files) == 1:
        yield _version(files[0])
        return
    for index, file in enumerate(files):
        # A GIS writes these just to display a scene. `Scene` holds any setting they can change.
        if index and file.lower().endswith((".ovr", ".aux.xml")):
            continue
        if (key := file if is_remote(file) else os.path.realpath(file)) in seen and index:
            continue
        seen.add(key)
        if not (index and file.lower().endswith(".vrt")):
            yield _version(file)
            continue
        try:
            with open_raster(file, display_name(file), None) as nested:
                yield from _versions(nested.files, seen)
        except SceneError:  # The scene fails when that part of it is read.
            yield uuid.uuid4().hex


def _colour_version(dataset: DatasetReader, bands: Bands) -> list[str]:
    """Hash the palette and no-data colour, which an .aux.xml can set and `Scene` does not hold."""
    palette = dataset.colormap(bands.indexes[0]) if bands.palette else None
    colours = palette, dataset.tags().get("NODATA_VALUES")
    return [hashlib.sha256(repr(colours).encode()).hexdigest()[:16]] if any(colours) else []


def _version(file: str) -> str:
    """Return a token for a file's contents. It is random if they are unknown, so never matches."""
    if is_remote(file):
        return entity_tag(file) or uuid.uuid4().hex
    try:
        state = Path(file).stat()
    except OSError:
        return uuid.uuid4().hex
    return f"{state.st_size}@{state.st_mtime_ns}"


def _georeferencing(dataset: DatasetReader, given_crs: str | None) -> tuple[Affine, str | None]:
    transform = dataset.transform
    if transform.is_identity:
        return _AS_IN_QGIS, None
    if transform.is_degenerate or not np.isfinite(transform[:6]).all():
        raise InputError("has a broken geotransform. Georeference it again.")
    own = dataset.crs.to_wkt() if dataset.crs else None
    return transform, earth_crs(own) or earth_crs(given_crs or _prj_beside(dataset))


def _prj_beside(dataset: DatasetReader) -> str | None:
    """Read the .prj that survey programs write beside a world file, which GDAL's drivers ignore."""
    prj = Path(dataset.name).with_suffix(".prj")
    is_there = not is_remote(dataset.name) and prj.is_file()
    return prj.read_text(errors="replace") if is_there else None


def _pixel_m(dataset: DatasetReader, crs: str) -> tuple[float, float]:
    t = dataset.transform
    x_m, y_m = metres_per_unit(crs, *t @ (dataset.width / 2, dataset.height / 2))
    size = math.hypot(t.a * x_m, t.d * y_m), math.hypot(t.b * x_m, t.e * y_m)
    if not all(0 < side < math.inf for side in size):
        raise InputError(f"has coordinates that its CRS ({crs[:40]}) cannot hold. Correct its CRS.")
    return size


def _date(dataset: DatasetReader, name: str) -> str | None:
    """Return the acquisition date, from metadata or the path. TIFFTAG_DATETIME is not that date."""
    tagged = dataset.tags(ns="IMAGERY").get("ACQUISITIONDATETIME")
    tagged = tagged or dataset.tags().get("ACQUISITION_DATE", "")
    pattern = r"(?<!\d)((?:19|20)\d\d)([-_:]?)(0[1-9]|1[0-2])\2(0[1-9]|[12]\d|3[01])(?!\d)"
    dates = re.findall(pattern, tagged) or re.findall(pattern, name)
    return "{0}-{2}-{3}".format(*dates[-1]) if dates else None
