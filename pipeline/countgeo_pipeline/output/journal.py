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

import numpy as np
from filelock import FileLock, Timeout
from safetensors.numpy import load, save

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.output.files import explaining, remove_drafts, replacing
from countgeo_pipeline.tiling.plan import Tile
from countgeo_pipeline.tiling.result import TileResult

_HEADER = struct.Struct("<16sQI")
"""A record's key, and the length and checksum of what follows."""
_SYNC_EVERY_S = 5
EXPORTS = "exports"
"""The note of which files were made from the output. It is worth keeping without any tiles."""


def tile_key(tile: Tile, settings: str) -> bytes:
    """All that a tile's result depends on. `settings` covers the model, options and fields."""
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
    """A tally as bytes. A tile with nothing to count takes none."""
    if result is None:
        return b""
    return save({f.name: np.ascontiguousarray(getattr(result, f.name)) for f in fields(result)})


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "tiles"
        self._synced = time.monotonic()
        self._file = self._path.open("a+b")

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def __len__(self) -> int:
        return len(self._places)

    def add(self, key: bytes, packed: bytes) -> None:
        with explaining(self._path):
            places = self._places  # Finding them drops a record that was cut short.
            start = self._file.seek(0, os.SEEK_END) + _HEADER.size
            self._file.write(_HEADER.pack(key, len(packed), zlib.crc32(key + packed)) + packed)
            self._file.flush()
            places[key] = start, len(packed)
            if time.monotonic() - self._synced > _SYNC_EVERY_S:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def read(self, key: bytes) -> TileResult | None:
        start, length = self._places[key]
        self._file.seek(start)
        return TileResult(**load(self._file.read(length))) if length else None

    def mark_published(self, keys: Collection[bytes]) -> None:
        """The output now holds these tiles. The others are dropped once they are the most."""
        with suppress(OSError):  # The run has succeeded, even if its output filled the disk.
            (self.folder / "overwriting").unlink(missing_ok=True)
            if len(keys) < len(self) / 2:
                self._keep_only(keys)

    def start_overwriting(self) -> None:
        """Start afresh, unless a run that did so was cut short."""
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
        """For a note that only saves time, after the output may have filled the disk."""
        with suppress(OSError):
            self.note(name, text)

    def close(self) -> None:
        # On a full disk this fails as the last `add` did, which has said so.
        with suppress(OSError), self._file:
            os.fsync(self._file.fileno())

    def _keep_only(self, keys: Collection[bytes]) -> None:
        with replacing(self._path) as draft, draft.open("wb") as file:
            for key in sorted(keys, key=lambda key: self._places[key]):
                start, length = self._places[key]
                self._file.seek(start - _HEADER.size)
                file.write(self._file.read(_HEADER.size + length))
            self._file.close()
        self._file = self._path.open("a+b")
        self.__dict__.pop("_places", None)

    @cached_property
    def _places(self) -> dict[bytes, tuple[int, int]]:
        """Where each record starts, and its length. A run with nothing to do never asks."""
        places = {}
        with self._path.open("rb+") as file:
            size, end = self._path.stat().st_size, 0
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                key, length, checksum = _HEADER.unpack(header)
                if end + length > size or zlib.crc32(key + file.read(length)) != checksum:
                    break
                places[key] = end + _HEADER.size, length
                end += _HEADER.size + length
            file.truncate(end)
        return places


@contextmanager
def open_journal(out: Path) -> Iterator[Journal]:
    """Take charge of an output. The system frees the lock if this process dies."""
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
