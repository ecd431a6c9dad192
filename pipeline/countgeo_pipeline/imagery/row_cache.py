"""A disk cache of decoded rows, for scenes whose rows do not fit in GDAL's block cache.

Any window of a striped TIFF decodes whole rows, and a PNG or JPEG decodes from its top. If the rows
under one tile are not in the cache, every tile beside it decodes them all again.
"""

import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np

from countgeo_pipeline.arrays import Mask, Pixels

_CHUNK_PX = 2**21
_SCENES_AT_A_CORNER = 4

Decode = Callable[[int, int], tuple[Pixels, Mask]]
"""It decodes the full-width rows from a top to a bottom, and returns pixels and mask."""


class _Stored(NamedTuple):
    """The place and layout of an array in the temporary file."""

    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]


class RowCache:
    """The decoded rows of one scene. While one thread decodes, others can read the cached rows."""

    def __init__(self, width: int, from_top: bool) -> None:
        """With `from_top`, for formats that decode only in order, a read caches all rows above."""
        self._chunk_rows = max(_CHUNK_PX // width, 1)
        self._from_top = from_top
        self._chunks: dict[int, tuple[_Stored, _Stored | None]] = {}
        """The pixels and, unless all are valid, the mask of each chunk, by its top row."""
        self._decoding = False
        self._changed = threading.Condition()

    def read(self, rows: slice, cols: slice, decode: Decode) -> tuple[Pixels, Mask]:
        """Return a window's pixels and mask, decoding only the rows that are not yet cached."""
        step = self._chunk_rows
        tops = range(rows.start - rows.start % step, rows.stop, step)
        for top in range(0, rows.stop, step) if self._from_top else tops:
            self._fill(top, decode)
        parts, masks = [], []
        for top in tops:
            within = np.s_[..., max(rows.start - top, 0) : rows.stop - top, cols]
            pixels, mask = self._chunks[top]
            parts.append(self._mapped(pixels)[within])
            masks.append(self._mapped(mask)[within] if mask else np.ones_like(parts[-1][0], bool))
        return np.concatenate(parts, axis=1), np.concatenate(masks)

    def _fill(self, top: int, decode: Decode) -> None:
        with self._changed:
            self._changed.wait_for(lambda: top in self._chunks or not self._decoding)
            if top in self._chunks:
                return
            self._decoding = True
        try:
            pixels, valid = decode(top, top + self._chunk_rows)
            self._chunks[top] = self._store(pixels), None if valid.all() else self._store(valid)
        finally:
            with self._changed:
                self._decoding = False
                self._changed.notify_all()

    @cached_property
    def _file(self) -> IO[bytes]:
        # Append mode, because NumPy moves the file's position when another thread maps it.
        file = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives as long as the cache)
        weakref.finalize(self, file.close)
        return file

    def _store(self, array: Pixels) -> _Stored:
        try:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                f"A decoded scene cannot be kept in {tempfile.gettempdir()} ({error.strerror}). "
                "Set TMPDIR to a disk with room for it, or save it as a tiled GeoTIFF."
            ) from error
        return _Stored(array.dtype, offset, array.shape)

    def _mapped(self, stored: _Stored) -> Pixels:
        return np.asarray(np.memmap(self._file, stored.dtype, "r", stored.offset, stored.shape))


class RowCaches:
    """The live row caches: the few most recently used, and the one that each thread used last.

    Otherwise threads on different scenes would evict each other's, and start over for every tile.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def of(self, scene: Hashable, width: int, from_top: bool) -> RowCache:
        with self._lock:
            row_cache = self._own.row_cache = self._kept.setdefault(
                scene, RowCache(width, from_top)
            )
            if row_cache in self._recent:
                self._recent.remove(row_cache)
            self._recent.append(row_cache)
        return row_cache

    def clear(self) -> None:
        with self._lock:
            self._kept = weakref.WeakValueDictionary[Hashable, RowCache]()
            self._recent = deque[RowCache](maxlen=_SCENES_AT_A_CORNER)
            self._own = threading.local()


row_caches = RowCaches()
