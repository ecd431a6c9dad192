"""Finished tiles, saved beside the output, so that no run does the same work twice.

The journal is one file that only grows. Each record has a checksum, so one cut short by a kill or
a full disk is dropped, and its tile is counted again.
"""

import hashlib
import os
import shutil
import struct
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock, Timeout
from safetensors.numpy import save

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.output.files import explaining, remove_drafts, replacing
from countgeo_pipeline.tiling.plan import Tile
from countgeo_pipeline.tiling.result import TileResult

_HEADER = struct.Struct("<16sQI")
"""A record's key, and the length and checksum of what follows."""
_SYNC_EVERY_S = 5
EXPORTS = "exports"
"""The name of the note that lists the exported files. The work folder is kept while it exists."""


def tile_key(tile: Tile, settings: str) -> bytes:
    """A hash of all that a tile's result depends on. `settings` covers model, options, fields."""
    identity = (
        settings,
        tile.mosaic,
        tile.grid.crs,
        tile.grid.transform[:6],
        tile.box,
        tile.scenes,
    )
    return hashlib.sha256(repr(identity).encode()).digest()[:16]


def pack(result: TileResult | None) -> bytes:
    """Serialise a tile's result. A tile with nothing to count gives empty bytes."""
    if result is None:
        return b""
    return save({f.name: np.ascontiguousarray(getattr(result, f.name)) for f in fields(result)})


class _Array(msgspec.Struct):
    """An entry in the header of the safetensors format."""

    dtype: str
    """A letter and a number of bits, such as F32."""
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_ARRAYS = msgspec.json.Decoder(dict[str, _Array])


def unpack(packed: bytes) -> TileResult | None:
    """The arrays are views of `packed`. Copying them, as safetensors does, takes much longer."""
    if not packed:
        return None
    start = 8 + int.from_bytes(packed[:8], "little")
    arrays: dict[str, Any] = {}
    for name, array in _ARRAYS.decode(packed[8:start]).items():
        kind = f"<{array.dtype[0].lower()}{int(array.dtype[1:]) // 8}"
        arrays[name] = np.ndarray(array.shape, kind, packed, start + array.data_offsets[0])
    return TileResult(**arrays)


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "tiles"
        self._synced = time.monotonic()
        self._file = self._path.open("a+b")

    def __contains__(self, key: bytes) -> bool:
        return key in self._index

    def __len__(self) -> int:
        return len(self._index)

    def add(self, key: bytes, packed: bytes) -> None:
        with explaining(self._path):
            index = self._index  # Building the index drops a last record that was cut short.
            start = self._file.seek(0, os.SEEK_END) + _HEADER.size
            self._file.write(_HEADER.pack(key, len(packed), _checksum(key, packed)))
            self._file.write(packed)
            self._file.flush()
            index[key] = start, len(packed)
            if time.monotonic() - self._synced > _SYNC_EVERY_S:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def read(self, key: bytes) -> TileResult | None:
        start, length = self._index[key]
        self._file.seek(start)
        return unpack(self._file.read(length))

    def mark_published(self, keys: Collection[bytes]) -> None:
        """Record that the output holds these tiles. Drop the others if they are the majority."""
        with suppress(OSError):  # The run has succeeded, even if its output filled the disk.
            (self.folder / "overwriting").unlink(missing_ok=True)
            if len(keys) < len(self) / 2:
                self._keep_only(keys)

    def start_overwriting(self) -> None:
        """Drop all saved tiles, unless they are from an --overwrite run that was interrupted."""
        if not self.recall("overwriting"):
            with explaining(self._path):
                self._keep_only([])
            self.note("precision", "")
            self.note("overwriting", "unfinished")

    def recall(self, name: str) -> str:
        """A short note that an earlier run left, or ''."""
        note = self.folder / name
        return note.read_text() if note.exists() else ""

    def note(self, name: str, text: str) -> None:
        with explaining(self.folder), replacing(self.folder / name) as draft:
            draft.write_text(text)

    def note_if_room(self, name: str, text: str) -> None:
        """Write a note that only saves time, and ignore a full disk."""
        with suppress(OSError):
            self.note(name, text)

    def close(self) -> None:
        # If the disk is full, the last `add` has already raised an error for it.
        with suppress(OSError), self._file:
            os.fsync(self._file.fileno())

    def _keep_only(self, keys: Collection[bytes]) -> None:
        with replacing(self._path) as draft, draft.open("wb") as file:
            for key in sorted(keys, key=lambda key: self._index[key]):
                start, length = self._index[key]
                self._file.seek(start - _HEADER.size)
                file.write(self._file.read(_HEADER.size + length))
            self._file.close()
        self._file = self._path.open("a+b")
        self.__dict__.pop("_index", None)

    @cached_property
    def _index(self) -> dict[bytes, tuple[int, int]]:
        """The start and length of each record, by key. It is read on first use."""
        index = {}
        with self._path.open("rb+") as file:
            size, end = self._path.stat().st_size, 0
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                key, length, checksum = _HEADER.unpack(header)
                if end + length > size or _checksum(key, file.read(length)) != checksum:
                    break
                index[key] = end + _HEADER.size, length
                end += _HEADER.size + length
            file.truncate(end)
        return index


def _checksum(key: bytes, packed: bytes) -> int:
    return zlib.crc32(packed, zlib.crc32(key))


@contextmanager
def open_journal(out: Path) -> Iterator[Journal]:
    """Lock an output and open its journal. The system frees the lock if this process dies."""
    out = out.resolve()
    folder = out.with_name(f".{out.name}.work")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is writing {out}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise OSError(
            f"Cannot lock {folder / 'lock'} ({error.strerror or error}), which keeps two runs from "
            f"writing {out.name} at once. Check that you may write there and that its disk is "
            "mounted with file locks, or choose an --out on another disk."
        ) from error
    with lock:
        remove_drafts(out)
        remove_drafts(folder / "tiles")
        journal = Journal(folder)
        try:
            yield journal
        finally:
            journal.close()
            if not ((folder / "tiles").stat().st_size or journal.recall(EXPORTS)):
                shutil.rmtree(folder, ignore_errors=True)
