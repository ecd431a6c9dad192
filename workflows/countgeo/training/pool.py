"""The chunks of labelled ground that are in memory: all of them, or a share that keeps changing."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import TracebackType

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
    spots: Floats
    """(n, 2) places spread evenly over its labelled ground."""
    landmarks: Floats
    """(n, 2) its objects and their known look-alikes."""
    squares_with_dots: int

    @classmethod
    def read(cls, place: ChunkPlan) -> "LoadedChunk":
        chunk = place.read()
        spots = np.argwhere(chunk.known[::_SPOT_PX, ::_SPOT_PX])[:, ::-1] * _SPOT_PX
        if not len(spots):  # A region can be narrow enough to slip between them.
            spots = np.argwhere(chunk.known)[:1, ::-1]
        landmarks = np.vstack([chunk.dots, chunk.negatives])
        squares = len(np.unique(chunk.dots // _SQUARE_PX, axis=0))
        return cls(chunk, spots.astype(np.float64), landmarks, squares)


class ChunkPool:
    """Where the ground does not fit, a thread reads ahead, and chunks are swapped over time."""

    def __init__(self, places: list[ChunkPlan], seed: int, fill_s: float | None) -> None:
        """Reading for at most `fill_s`. With None, what is held never depends on the clock."""
        self.held: list[LoadedChunk] = []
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
            and (time.monotonic() < deadline or not self.held)
        ):
            self._take()
        if not self.held:
            raise InputError(
                "The labelled ground holds no valid pixels. Check the images' no-data."
            )

    def __enter__(self) -> "ChunkPool":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._reader.shutdown(cancel_futures=True)

    @property
    def emptiness(self) -> float:
        """Roughly, the share of patches that would hold no object if they fell evenly."""
        occupied_px = sum(held.squares_with_dots for held in self.held) * _SQUARE_PX**2
        return max(1 - occupied_px / (sum(len(held.spots) for held in self.held) * _SPOT_PX**2), 0)

    def refresh(self) -> bool:
        """Call at every step. Returns whether the chunks have changed."""
        self._steps += 1
        due = self._bytes < POOL_BYTES or not self._steps % _STEPS_PER_SWAP
        if not (self._next and due and (self._repeatable or self._next.done())):
            return False
        self._take()
        return True

    def _take(self) -> None:
        assert self._next
        held = self._next.result()
        self._read_next()
        if len(held.spots):
            while self.held and self._bytes >= POOL_BYTES:
                self._bytes -= _size(self.held.pop(self._rng.integers(len(self.held))))
            self.held.append(held)
            self._bytes += _size(held)

    def _read_next(self) -> None:
        place = next(self._upcoming, None)
        self._next = self._reader.submit(LoadedChunk.read, place) if place else None

    def _passes(self) -> Iterator[ChunkPlan]:
        """Endless random shares of the ground, each a poolful, in the order that files read best.

        Chunks with objects get at least half of each, however few they are.
        """
        occupied = np.array([len(place.dots) > 0 for place in self._places])
        size = np.array([place.bytes for place in self._places])
        chance = np.full(len(size), POOL_BYTES / size.sum())
        if occupied.any():
            chance[occupied] = max(chance[0], POOL_BYTES / 2 / size[occupied].sum())
        while True:
            for index in np.flatnonzero(self._rng.random(len(size)) < chance):
                yield self._places[index]


def _size(held: LoadedChunk) -> int:
    return held.chunk.pixels.nbytes + 2 * held.chunk.valid.size
