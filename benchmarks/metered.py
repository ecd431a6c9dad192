"""Loaded into the workers of `benchmarks.cluster`, to count their tiles or to stand in for GPUs."""

import pickle
from collections.abc import Sequence
from dataclasses import replace

from countgeo.cluster import worker
from countgeo.counting.counter import Counter
from countgeo_models.inference.devices import Device
from countgeo_pipeline.tiling.plan import Tile
from countgeo_pipeline.tiling.result import TileResult

_count, _count_tiles = Counter.count, worker.count_tiles
_task_sizes: list[int] = []


def record() -> None:
    def count_tiles(job_name: str, pickled: worker.PickledTiles) -> list[worker.Outcome]:
        _task_sizes.append(len(pickle.loads(pickled.data)))
        return _count_tiles(job_name, pickled)

    worker.count_tiles = count_tiles


def task_sizes() -> list[int]:
    """The tiles of each task that this worker has begun since `record`."""
    return _task_sizes


def replay() -> None:
    """Claim a GPU, and give every tile the result of the first whole one, at no cost."""
    first: list[TileResult] = []

    def count(counter: Counter, tiles: Sequence[Tile]) -> list[TileResult | None]:
        if first:  # The points move with the tile, so that they spread as real ones do.
            [real] = first
            return [replace(real, pixels=real.pixels + t.box.corner - real.box[:2]) for t in tiles]
        results = _count(counter, tiles)
        if tiles[0].box.area == counter.tiling.tile_px**2 and results[0]:
            first.append(results[0])
        return results

    Counter.count = count
    worker.probe = lambda *_: worker.Hardware(Device("cuda", "no GPU"), "fp32")
