"""Open rasters, shared between the threads of a process."""

import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.session import DummySession

from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.imagery.gdal_messages import known_cause, muted
from countgeo_pipeline.imagery.remote import gdal_options, gdal_path, is_remote, may_hold_urls
from countgeo_pipeline.imagery.row_cache import row_caches

CACHE_BYTES = 256 * 2**20
"""The size of GDAL's block cache: three rows of tiles of a striped 18k scene."""

_GDAL_OPTIONS: dict[str, object] = {
    # Otherwise libjpeg fills the missing part of a truncated file with grey, and only warns.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
    # The whole-image shortcut does not notice that a PNG is truncated.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,
}

_MAX_LISTED_FILES = 1000
"""GDAL's default for GDAL_READDIR_LIMIT_ON_OPEN."""

# An image with no georeferencing is ordinary input here.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


class _PixelsOnly(rasterio.DatasetReader):  # type: ignore[misc]
    """A TIFF that is opened without looking up its CRS, its world file or its .aux.xml."""

    def __init__(self, path: str, sharing: bool) -> None:
        super().__init__(path, sharing=sharing, GEOREF_SOURCES="NONE")

    def read_transform(self) -> list[float]:
        return [0, 1, 0, 0, 0, 1]  # rasterio's own default, which it gives with a warning.


@dataclass
class _Handle:
    has_urls: bool
    """Whether GDAL's messages about this raster could quote a URL."""
    options: dict[str, object]
    """GDAL's settings while the raster is in use."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    dataset: rasterio.DatasetReader | None = None
    lasting_failure: str | None = None
    """Why a VRT failed. GDAL reports a source that it cannot open once, and then gives zeros."""


@contextmanager
def open_raster(
    source: str, name: str, version: str | None, *, number: int = 0, is_lone_tiff: bool = False
) -> Iterator[rasterio.DatasetReader]:
    """Use a raster, one thread at a time. Any failure to read it becomes a `SceneError`.

    Each `number` has a handle of its own, and GDAL caches decoded blocks for each handle apart.
    With no `version`, the file is opened afresh and not kept.

    A TIFF that is known to have no side files opens much faster with `is_lone_tiff`, but
    then has no georeferencing.
    """
    handle = (
        _handle(source, version, number, is_lone_tiff)
        if version
        else _new_handle(source, is_lone_tiff)
    )
    # GDAL finds cloud credentials itself. A real session would copy them into rasterio's log.
    env = rasterio.Env(session=DummySession(), GDAL_CACHEMAX=CACHE_BYTES, **handle.options)
    with handle.lock, env, muted(handle.has_urls):
        try:
            if handle.lasting_failure:
                raise SceneError(name, handle.lasting_failure)
            if handle.dataset is None:
                reader = _PixelsOnly if is_lone_tiff else rasterio.DatasetReader
                handle.dataset = reader(gdal_path(source), sharing=False)
                weakref.finalize(handle, _close, handle.dataset, handle.has_urls)
            yield handle.dataset
        except (RasterioError, CPLE_BaseError) as error:
            failure = SceneError(name, _explain(error, handle.has_urls))
            if handle.dataset is not None:
                handle.lasting_failure = failure.cause if handle.dataset.driver == "VRT" else None
                handle.dataset.close()
            handle.dataset = None
            try:
                raise failure from None
            finally:
                # Dask would send GDAL's error along, which holds the URL and cannot be unpickled.
                failure.__context__ = None
        finally:
            # A traceback must not keep it for the garbage collector, which could then close it in
            # the middle of rasterio's entering an environment, and so corrupt that.
            del handle


def decoding_on(threads: int) -> AbstractContextManager[object]:
    """Have the local TIFFs that this thread opens decode the blocks of a window in parallel.

    A striped TIFF has one reader at a time, so without this it is read no faster than by one core.
    """
    env: AbstractContextManager[object] = rasterio.Env(
        session=DummySession(), GDAL_NUM_THREADS=threads
    )
    return env


def close_all() -> None:
    """Release every open raster. Each closes when its last reader has finished."""
    _handle.cache_clear()
    row_caches.clear()


@contextmanager
def closing_rasters() -> Iterator[None]:
    """Call `close_all` at the end of a block or, as a decorator, of a function."""
    try:
        yield
    finally:
        close_all()


@lru_cache(maxsize=96)  # A tile can lie on three dozen small files, and shares a third of them.
def _handle(source: str, version: str, number: int, is_lone_tiff: bool) -> _Handle:
    return _new_handle(source, is_lone_tiff)


def _new_handle(source: str, is_lone_tiff: bool) -> _Handle:
    if is_remote(source) or (not is_lone_tiff and may_hold_urls(source)):
        return _Handle(has_urls=True, options=_GDAL_OPTIONS | gdal_options(source))
    options = _GDAL_OPTIONS if is_lone_tiff else _GDAL_OPTIONS | _listing_options(Path(source))
    return _Handle(has_urls=False, options=options)


def _listing_options(path: Path) -> dict[str, object]:
    """Spare GDAL from listing a folder for each file, where the list would be too long to use.

    It then asks for each side file by name, as it does after discarding such a list.
    """
    try:
        is_long = _has_long_listing(path.parent, path.parent.stat().st_mtime_ns)
    except OSError:
        return {}
    # The setting would also apply to a VRT's sources, which may be in other folders.
    applies = is_long and path.suffix.lower() != ".vrt"
    return {"GDAL_DISABLE_READDIR_ON_OPEN": "TRUE"} if applies else {}


@lru_cache(maxsize=64)
def _has_long_listing(folder: Path, modified_ns: int) -> bool:
    with os.scandir(folder) as entries:
        return any(islice(entries, _MAX_LISTED_FILES, None))


def _close(dataset: rasterio.DatasetReader, has_urls: bool) -> None:
    # Outside an environment, GDAL prints its messages itself, and they cannot be muted.
    env = nullcontext() if rasterio.env.hasenv() else rasterio.Env(session=DummySession())
    with env, muted(has_urls):
        dataset.close()


def _explain(error: BaseException, has_urls: bool) -> str:
    detail = known_cause(error) if has_urls else error.__cause__ or error
    fix = (
        "Check the address, and that its credentials or its signature are still good"
        if has_urls
        else "Check that the file is whole, or copy it again"
    )
    return f"cannot be read as an image ({detail}). {fix}."
