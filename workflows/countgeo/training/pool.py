"""The chunks of the training set that are in memory: all of them, or a changing sample."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass

import numpy as np

from countgeo.errors import InputError
from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.labels.chunks import Chunk, ChunkPlan

POOL_BYTES = 768 * 2**20
_SPOT_PX = 16
_SQUARE_PX = 128
_STEPS_PER_SWAP = 8


@dataclass(frozen=True)
class LoadedChunk:
    chunk: Chunk
    positions: Floats
    """(n, 2) positions spread evenly over its labelled area."""
    targets: Floats
    """(n, 2) its dots, and any labelled look-alikes. Patches are oversampled around these."""
    squares_with_dots: int

    @classmethod
    def read(cls, place: ChunkPlan) -> "LoadedChunk":
        chunk = place.read()
        positions = np.argwhere(chunk.known[::_SPOT_PX, ::_SPOT_PX])[:, ::-1] * _SPOT_PX
        if not len(positions):  # A narrow region can lie between the sampled pixels.
            positions = np.argwhere(chunk.known)[:1, ::-1]
        targets = np.vstack([chunk.dots, chunk.negatives])
        squares = len(np.unique(chunk.dots // _SQUARE_PX, axis=0))
        return cls(chunk, positions.astype(np.float64), targets, squares)


class ChunkPool:
    """The training chunks in memory. If not all fit, a thread reads more, to be swapped in."""

    def __init__(self, places: list[ChunkPlan], seed: int, fill_s: float | None) -> None:
        """Fill the pool, for at most `fill_s` seconds. With None, the clock affects nothing."""
        self.loaded: list[LoadedChunk] = []
        self._places, self._rng = places, np.random.default_rng(seed)
        self._repeatable = fill_s is None
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="countgeo-reader")
        self._fits = sum(place.bytes for place in places) <= POOL_BYTES
        self._upcoming = iter(places) if self._fits else self._passes()
        self._bytes = 0
        self._steps = 0
        self._read_next()
        deadline = time.monotonic() + (np.inf if fill_s is None else fill_s)
        while (
            self._next
            and self._bytes < POOL_BYTES
            and (time.monotonic() < deadline or not self.loaded)
        ):
            self._take()
        if not self.loaded:
            raise InputError("The labelled areas hold no valid pixels. Check the images' no-data.")

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self.loaded = []

    @property
    def labelled_px(self) -> int:
        """Roughly, the labelled area of the chunks that are in memory."""
        return sum(len(loaded.positions) for loaded in self.loaded) * _SPOT_PX**2

    @property
    def emptiness(self) -> float:
        """Roughly, the share of patches that would hold no object if placed at random."""
        occupied_px = sum(loaded.squares_with_dots for loaded in self.loaded) * _SQUARE_PX**2
        return max(1 - occupied_px / self.labelled_px, 0)

    def split(self, parts: int) -> list["ChunkPool"]:
        """Unchanging pools that each hold a run of the chunks now in memory."""
        pools = []
        for run in np.array_split(np.arange(len(self.loaded)), min(parts, len(self.loaded))):
            pools.append(pool := copy(self))
            pool.loaded, pool._next = [self.loaded[index] for index in run], None
        return pools

    def refresh(self) -> bool:
        """Take in the next chunk if one is due, and say if so. Call this at every step."""
        self._steps += 1
        due = self._bytes < POOL_BYTES or not self._steps % _STEPS_PER_SWAP
        if not (self._next and due and (self._repeatable or self._next.done())):
            return False
        self._take()
        return True

    def _take(self) -> None:
        assert self._next
        loaded = self._next.result()
        self._read_next()
        if len(loaded.positions):
            while self.loaded and self._bytes >= POOL_BYTES:
                self._bytes -= _size(self.loaded.pop(self._rng.integers(len(self.loaded))))
            self.loaded.append(loaded)
            self._bytes += _size(loaded)

    def _read_next(self) -> None:
        place = next(self._upcoming, None)
        self._next = self._reader.submit(LoadedChunk.read, place) if place else None

    def _passes(self) -> Iterator[ChunkPlan]:
        """Endless random samples of the chunks, each of the pool's size, in file order.

        Chunks with objects make up at least half of each sample, however few they are.
        """
        occupied = np.array([len(place.dots) > 0 for place in self._places])
        size = np.array([place.bytes for place in self._places])
        chance = np.full(len(size), POOL_BYTES / size.sum())
        if occupied.any():
            chance[occupied] = max(chance[0], POOL_BYTES / 2 / size[occupied].sum())
        while True:
            for index in np.flatnonzero(self._rng.random(len(size)) < chance):
                yield self._places[index]


def _size(loaded: LoadedChunk) -> int:
    return loaded.chunk.pixels.nbytes + 2 * loaded.chunk.valid.size
