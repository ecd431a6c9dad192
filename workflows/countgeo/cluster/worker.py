"""What runs on a Dask worker."""

import os
import pickle
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from time import sleep

from dask.system import CPU_COUNT
from distributed import Worker, WorkerPlugin, get_worker

import countgeo
from countgeo.counting.allocator import keep_freed_memory
from countgeo.counting.counter import Counter
from countgeo.errors import ClusterError, ModelError
from countgeo_models.inference.devices import Device, choose_device, choose_precision
from countgeo_models.model_file import SavedModel
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.imagery import handles
from countgeo_pipeline.imagery.remote import is_remote
from countgeo_pipeline.output.journal import pack
from countgeo_pipeline.tiling.plan import Tile, Tiling

_RETRY_AFTER_S = (0.5, 3.0)
_GPU_BATCH_PX = 2**23
_GPU_CONCURRENCY = 2
"""Threads that use the GPU at once. While one awaits its results, another keeps it busy."""

Outcome = bytes | SceneError
"""A tile's packed result, or the error of a scene that cannot be read."""


class UnseenError(SceneError):
    """A scene's file is not there for a worker to read."""

    source: str
    worker: str


@dataclass(frozen=True, repr=False)
class PickledTiles:
    """Tiles that the scheduler need not deserialise, and whose URLs Dask's logs cannot show."""

    data: bytes


@dataclass(frozen=True)
class Hardware:
    device: Device
    precision: str


@dataclass
class Job(WorkerPlugin):
    """One run's model and options. Dask hands it to every worker, also to one that joins late."""

    model: bytes
    tiling: Tiling
    device: str
    precision: str
    points: bool
    batch_size: int | None
    spare_threads: int
    """How many of a worker's threads are there to read, and have no core of their own."""
    version: str = countgeo.__version__

    def setup(self, worker: Worker) -> None:
        # Dask only logs an error here, so whatever can fail waits for the first task.
        self.cores = max(min(worker.state.nthreads - self.spare_threads, CPU_COUNT), 1)
        self._loading = threading.Lock()

    def teardown(self, worker: Worker) -> None:
        handles.close_all()
        if "_counter" in vars(self):
            self._counter.close()

    def counter(self) -> Counter:
        with self._loading:
            return self._counter

    @cached_property
    def _counter(self) -> Counter:
        if self.version != countgeo.__version__:
            raise ClusterError(
                f"This run has countgeo {self.version}, and the worker at {get_worker().address} "
                f"has {countgeo.__version__}. Install the same version on both."
            )
        keep_freed_memory()
        handles.close_all()  # Rasters that are already open would decode on only one core.
        return Counter(
            SavedModel.from_bytes(self.model),
            self.tiling.scale,
            self.device,
            self.precision,
            points=self.points,
            tile_px=self.tiling.tile_px,
            concurrency=_GPU_CONCURRENCY if _device(self.device).is_gpu else self.cores,
            cores_each=1,  # This beats all cores on one tile, whose layers are too small to share.
        )


def probe(device: str, precision: str, has_graphs: bool) -> Hardware:
    chosen = _device(device)
    return Hardware(chosen, choose_precision(precision, chosen, has_graphs))


def count_tiles(job_name: str, pickled: PickledTiles) -> list[Outcome]:
    """The task that Dask runs."""
    job, tiles = get_worker().plugins[job_name], pickle.loads(pickled.data)
    assert isinstance(job, Job)
    counter = job.counter()
    on_gpu = counter.device.is_gpu
    size = job.batch_size or (max(_GPU_BATCH_PX // job.tiling.tile_px**2, 1) if on_gpu else 1)
    decoders = job.cores if on_gpu else max(job.cores // 2, 1)  # Half for the network.
    results: list[Outcome] = []
    for start in range(0, len(tiles), size):
        try:
            with handles.decoding_on(decoders):
                results += _count_with_retries(counter, tiles[start : start + size])
        except SceneError as error:
            return results + [_diagnosed(error, tiles)] * (len(tiles) - start)
        except MemoryError:
            raise ClusterError(
                f"The worker at {get_worker().address} ran out of memory. Pass a smaller "
                "--tile-size."
            ) from None
    return results


def _device(name: str) -> Device:
    try:
        return choose_device(name)
    except ModelError as error:
        raise ClusterError(f"On the worker at {get_worker().address}: {error}") from None


def _count_with_retries(counter: Counter, tiles: Sequence[Tile]) -> list[bytes]:
    """Count tiles, and retry a failed read, since a network disk can recover."""
    for pause_s in _RETRY_AFTER_S:
        try:
            return [pack(result) for result in counter.count(tiles)]
        except SceneError:
            sleep(pause_s)
    return [pack(result) for result in counter.count(tiles)]


def _diagnosed(error: SceneError, tiles: Sequence[Tile]) -> SceneError:
    source = next(s.source for tile in tiles for s in tile.scenes if s.name == error.scene)
    if is_remote(source) or os.access(source, os.R_OK):
        return error
    unseen = UnseenError(error.scene, error.cause)
    unseen.source, unseen.worker = source, get_worker().address
    return unseen
