"""Open rasters, shared between the threads of a process."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.sources import is_remote, without_secrets

_GDAL_OPTIONS = {
    # GDAL's default is 5% of RAM. This holds three rows of tiles of a striped 18k scene.
    "GDAL_CACHEMAX": 256 * 2**20,
    # Otherwise libjpeg fills the missing part of a truncated file with grey, and only warns.
    "GDAL_ERROR_ON_LIBJPEG_WARNING": True,
    # The whole-image shortcut does not notice that a PNG is truncated.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": False,
    "GDAL_HTTP_MAX_RETRY": 4,
    "GDAL_HTTP_RETRY_DELAY": 0.5,
    "GDAL_HTTP_CONNECTTIMEOUT": 20,
    "GDAL_HTTP_TIMEOUT": 300,
}

# An image with no georeferencing is ordinary input here.
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


@dataclass
class _Handle:
    lock: threading.Lock = field(default_factory=threading.Lock)
    dataset: rasterio.DatasetReader | None = None


@contextmanager
def borrow(source: str, name: str, version: str) -> Iterator[rasterio.DatasetReader]:
    """Use a raster, one thread at a time. Any failure to read it becomes a `SceneError`.

    GDAL caches decoded blocks per open dataset, so one shared handle decodes each block once, where
    a handle per thread would decode every block under a halo, and every strip, again.
    """
    handle = _handle(source, version)
    # Listing a remote folder for side files costs more than asking for the few that matter.
    listing = {"GDAL_DISABLE_READDIR_ON_OPEN": True} if is_remote(source) else {}
    with handle.lock, rasterio.Env(**_GDAL_OPTIONS, **listing):
        try:
            if handle.dataset is None:
                handle.dataset = rasterio.open(source)
            yield handle.dataset
        except (RasterioError, CPLE_BaseError) as error:
            handle.dataset = None
            raise SceneError(name, _explain(error, source)) from None


def close_all() -> None:
    """Let go of every open raster. Each closes when its last reader has finished."""
    _handle.cache_clear()


@lru_cache(maxsize=32)
def _handle(source: str, version: str) -> _Handle:
    return _Handle()


def _explain(error: BaseException, source: str) -> str:
    detail = without_secrets(str(error.__cause__ or error))
    if is_remote(source) and "?" in source:  # GDAL also quotes a URL's last part alone.
        detail = detail.replace(source[source.index("?") :], "")
    return f"cannot be read as an image ({detail}). Check that the file is whole, or copy it again."
