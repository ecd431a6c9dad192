"""Decoded rows kept on disk, for a striped scene that is too wide for GDAL's cache.

Any window of a striped TIFF decodes whole rows, and a PNG or JPEG decodes from its top. If the rows
under one tile do not stay in the cache, every tile beside it decodes them all again.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import lru_cache

import numpy as np

from countgeo_pipeline.arrays import Pixels

_CHUNK_PX = 2**21


class Spool:
    def __init__(self, width: int) -> None:
        self._chunk_rows = max(_CHUNK_PX // width, 1)
        self._chunks: dict[int, tuple[np.dtype, int, tuple[int, ...]]] = {}
        """The type, file offset and shape of each chunk that is held, by its top row."""
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the spool)
        weakref.finalize(self, self._file.close)

    def read(self, rows: slice, cols: slice, decode: Callable[[int, int], Pixels]) -> Pixels:
        """A window. `decode` gives the whole rows from a top to a bottom, and is asked once."""
        parts, step = [], self._chunk_rows
        with self._lock:
            for top in range(rows.start - rows.start % step, rows.stop, step):
                if top not in self._chunks:
                    self._keep(top, decode(top, top + step))
                dtype, offset, shape = self._chunks[top]
                chunk = np.memmap(self._file, dtype, "r", offset, shape)
                parts.append(np.array(chunk[:, max(rows.start - top, 0) : rows.stop - top, cols]))
        return np.concatenate(parts, axis=1)

    def _keep(self, top: int, chunk: Pixels) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(np.ascontiguousarray(chunk).data)
        self._file.flush()
        self._chunks[top] = chunk.dtype, offset, chunk.shape


@lru_cache(maxsize=4)  # As many scenes as meet at a corner.
def spool_for(scene: Hashable, width: int) -> Spool:
    return Spool(width)
