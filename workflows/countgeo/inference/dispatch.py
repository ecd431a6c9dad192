"""Feeding tiles to Dask, a bounded number at a time, and taking their results back."""

import queue
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from distributed import Client, Future, KilledWorker

from countgeo.errors import ClusterError
from countgeo.inference.cluster import no_workers
from countgeo.inference.worker import Job, Outcome, Parcel, count_tiles
from countgeo_pipeline.plan import Tile

_TASK_PX = 2**23
"""Enough work that Dask's cost for a task does not show, and little enough to do again."""
_TASK_TILES = 64
_TASKS_PER_THREAD = 2


@dataclass
class Dispatcher:
    client: Client
    job_name: str
    wait_s: float
    _threads: int = 0
    _checked: float = 0
    _had_workers: float = 0

    def run(
        self, tiles: Iterable[Tile], pixels: int, skip: Callable[[Tile], bool]
    ) -> Iterator[tuple[Tile, Outcome]]:
        """Count tiles, of `pixels` in all, yielding each as it finishes."""
        waiting = (tile for tile in tiles if not skip(tile))
        running: dict[Future[list[Outcome]], list[Tile]] = {}
        finished: queue.SimpleQueue[Future[list[Outcome]]] = queue.SimpleQueue()
        self._had_workers = time.monotonic()
        while True:
            threads = self._count_threads()
            while len(running) < threads * _TASKS_PER_THREAD:
                # Tasks shrink towards the end, so that no thread is left working alone.
                batch = _take(waiting, min(_TASK_PX, pixels // (2 * _TASKS_PER_THREAD * threads)))
                if not batch:
                    break
                pixels -= sum(tile.box.area for tile in batch)
                # Not pure: the same arguments give another result once a file has changed.
                future = self.client.submit(count_tiles, Parcel(self.job_name, batch), pure=False)
                running[future] = batch
                future.add_done_callback(finished.put)
            if not running:
                return
            with suppress(queue.Empty):
                future = finished.get(timeout=1)
                batch = running.pop(future)
                yield from zip(batch, _result(future, batch), strict=True)

    def _count_threads(self) -> int:
        """Workers come and go, so ask again each second."""
        now = time.monotonic()
        if now - self._checked >= 1:
            if self.client.status != "running":
                raise _lost_scheduler()
            self._threads, self._checked = sum(self.client.nthreads().values()), now
        if self._threads:
            self._had_workers = now
        elif now - self._had_workers > self.wait_s:
            raise no_workers(self.wait_s)
        return max(self._threads, 1)


@contextmanager
def dispatching(client: Client, job: Job, wait_s: float) -> Iterator[Dispatcher]:
    name = f"countgeo-{uuid.uuid4().hex}"
    client.register_plugin(job, name=name)
    try:
        yield Dispatcher(client, name, wait_s)
    finally:
        if client.status == "running":
            with suppress(OSError):
                client.unregister_worker_plugin(name)


def _take(tiles: Iterator[Tile], pixels: int) -> list[Tile]:
    batch = []
    for tile in tiles:
        batch.append(tile)
        pixels -= tile.box.area
        if pixels <= 0 or len(batch) == _TASK_TILES:
            break
    return batch


def _result(future: Future[list[Outcome]], batch: list[Tile]) -> list[Outcome]:
    try:
        return future.result()
    except KilledWorker:
        raise ClusterError(
            f"Workers died again and again on {batch[0].scenes[-1].name}. If they ran out of "
            "memory, pass a smaller --tile-size. Finished tiles are saved."
        ) from None
    except CancelledError:
        raise _lost_scheduler() from None
    finally:
        future.release()


def _lost_scheduler() -> ClusterError:
    return ClusterError(
        "The scheduler has gone. Finished tiles are saved: run the same command again."
    )
