"""The chunks of the training set that are in memory: all of them, or a changing sample."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from countgeo.errors import InputError
from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.labels.chunks import Chunk, ChunkPlan

POOL_BYTES = 768 * 2**20
_SPOT_PX = 16
_SQUARE_PX = 128
_STEPS_PER_SWAP = 8

_Key = tuple[str, Box, bytes, float | None]


@dataclass(frozen=True)
class LoadedChunk:
    chunk: Chunk
    positions: Floats
    """(n, 2) positions spread evenly over its labelled area."""
    targets: Floats
    """(n, 2) its dots, and any labelled look-alikes. Patches are oversampled around these."""
    squares_with_dots: int

    @classmethod
    def of(cls, chunk: Chunk) -> "LoadedChunk":
        positions = np.argwhere(chunk.known[::_SPOT_PX, ::_SPOT_PX])[:, ::-1] * _SPOT_PX
        if not len(positions):  # A narrow region can lie between the sampled pixels.
            positions = np.argwhere(chunk.known)[:1, ::-1]
        targets = np.vstack([chunk.dots, chunk.negatives])
        squares = len(np.unique(chunk.dots // _SQUARE_PX, axis=0))
        return cls(chunk, positions.astype(np.float64), targets, squares)


class ChunkPool:
    """The training chunks in memory. If not all fit, a thread reads more, to be swapped in."""

    def __init__(
        self,
        places: list[ChunkPlan],
        seed: int,
        fill_s: float | None,
        earlier: "ChunkPool | None" = None,
        parts: int = 1,
    ) -> None:
        """Fill the pool, for at most `fill_s` seconds. With None, the clock affects nothing.

        An `earlier` pool is closed, and its chunks are not read again. With `parts`, this is one of
        so many pools that share the memory.
        """
        self._room = POOL_BYTES // parts
        self.loaded: list[LoadedChunk] = []
        self._places, self._rng = places, np.random.default_rng(seed)
        self._repeatable = fill_s is None
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="countgeo-reader")
        sizes = {_key(place): place.bytes for place in places}
        self._fits = sum(sizes.values()) <= self._room
        self._chunks: dict[_Key, Chunk] = {}
        if earlier:
            chunks = earlier._chunks
            earlier.close()
            self._chunks = {key: chunks[key] for key in sizes if self._fits and key in chunks}
            del chunks
        self._upcoming = iter(places) if self._fits else self._passes()
        self._bytes = 0
        self._steps = 0
        self._read_next()
        deadline = time.monotonic() + (np.inf if fill_s is None else fill_s)
        with ExitStack() as on_error:
            on_error.callback(self.close)
            while self._next and self._bytes < self._room:
                if self.loaded and time.monotonic() >= deadline:
                    break
                self._take()
            if not self.loaded:
                raise InputError(
                    "The labelled areas hold no valid pixels. Check the images' no-data."
                )
            on_error.pop_all()

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self.loaded, self._chunks = [], {}

    @property
    def labelled_px(self) -> int:
        """Roughly, the labelled area of the chunks that are in memory."""
        return sum(len(loaded.positions) for loaded in self.loaded) * _SPOT_PX**2

    @property
    def emptiness(self) -> float:
        """Roughly, the share of patches that would hold no object if placed at random."""
        occupied_px = sum(loaded.squares_with_dots for loaded in self.loaded) * _SQUARE_PX**2
        return max(1 - occupied_px / self.labelled_px, 0)

    def refresh(self) -> bool:
        """Take in the next chunk if one is due, and say if so. Call this at every step."""
        self._steps += 1
        due = self._bytes < self._room or not self._steps % _STEPS_PER_SWAP
        if not (self._next and due and (self._repeatable or self._next.done())):
            return False
        self._take()
        return True

    def _take(self) -> None:
        assert self._next
        loaded = self._next.result()
        self._read_next()
        if len(loaded.positions):
            while self.loaded and self._bytes >= self._room:
                self._bytes -= _size(self.loaded.pop(self._rng.integers(len(self.loaded))))
            self.loaded.append(loaded)
            self._bytes += 0 if self._fits else _size(loaded)

    def _read_next(self) -> None:
        place = next(self._upcoming, None)
        self._next = self._reader.submit(self._read, place) if place else None

    def _read(self, place: ChunkPlan) -> LoadedChunk:
        if not self._fits:
            return LoadedChunk.of(place.read())
        if (key := _key(place)) not in self._chunks:
            self._chunks[key] = place.read()
        return LoadedChunk.of(
            replace(self._chunks[key], dots=place.dots, negatives=place.negatives)
        )

    def _passes(self) -> Iterator[ChunkPlan]:
        """Endless random samples of the chunks, each of the pool's size, in file order.

        Chunks with objects make up at least half of each sample, however few they are.
        """
        occupied = np.array([len(place.dots) > 0 for place in self._places])
        size = np.array([place.bytes for place in self._places])
        chance = np.full(len(size), self._room / size.sum())
        if occupied.any():
            chance[occupied] = max(chance[0], self._room / 2 / size[occupied].sum())
        while True:
            for index in np.flatnonzero(self._rng.random(len(size)) < chance):
                yield self._places[index]


def _key(place: ChunkPlan) -> _Key:
    """What a chunk's pixels and masks depend on. Its dots are not a part of this."""
    return place.labelled.scene.name, place.box, place.region.wkb, place.labelled.total


def _size(loaded: LoadedChunk) -> int:
    return loaded.chunk.pixels.nbytes + 2 * loaded.chunk.valid.size
