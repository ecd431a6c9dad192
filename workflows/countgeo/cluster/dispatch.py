"""Feeding tiles to Dask, a bounded number at a time, and taking their results back."""

from __future__ import annotations  # Older releases of Dask cannot subscript `Future`.

import os
import pickle
import queue
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, Future, KilledWorker, Scheduler, SchedulerPlugin

from countgeo.cluster.existing import no_workers
from countgeo.cluster.worker import (
    Hardware,
    Job,
    Outcome,
    PickledTiles,
    UnseenError,
    count_tiles,
    probe,
)
from countgeo.errors import ClusterError
from countgeo_pipeline.tiling.plan import Tile

CPU_TASK_PX = 2**23
GPU_TASK_PX = 2**26
"""The most pixels in a task: enough to hide Dask's overhead, and cheap to repeat if lost."""
TASK_TILES = 64
TASKS_PER_THREAD = 2


class Dispatcher:
    """Submits tasks and awaits them. It raises if the scheduler or all workers are lost."""

    def __init__(self, client: Client, wait_s: float) -> None:
        self._client = client
        self._wait_s = wait_s
        self._finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._threads = 0
        self._checked = -float("inf")
        self._had_workers = time.monotonic()

    def probe(self, device: str, precision: str, has_graphs: bool) -> Hardware:
        """Ask a worker which precision and kind of device these options give it."""
        future = self._submit(probe, device, precision, has_graphs)
        hardware: Hardware = self._next_result({future: []})[1]
        return hardware

    @contextmanager
    def working_on(self, job: Job) -> Iterator[None]:
        name = _job_name(self._client.id)
        self._client.register_plugin(_ModelRemover(), name="countgeo")
        self._client.register_plugin(job, name=name)
        try:
            yield
        finally:
            if self._client.status == "running":
                with suppress(OSError):
                    self._client.unregister_worker_plugin(name)

    def count(
        self, tiles: Iterator[Tile], pixels: int, on_gpus: bool
    ) -> Iterator[list[tuple[Tile, Outcome]]]:
        """Count tiles, of `pixels` in all, yielding those of each task as it finishes."""
        running: dict[Future[Any], list[Tile]] = {}
        largest_px = GPU_TASK_PX if on_gpus else CPU_TASK_PX

        def top_up() -> None:
            nonlocal pixels
            room = self._count_threads() * TASKS_PER_THREAD
            # Tasks shrink towards the end, so that no thread is left working alone.
            while len(running) < room and (batch := _take(tiles, min(largest_px, pixels // room))):
                pixels -= sum(tile.box.area for tile in batch)
                pickled = PickledTiles(pickle.dumps(batch))
                running[self._submit(count_tiles, _job_name(self._client.id), pickled)] = batch

        top_up()
        while running:
            batch, outcomes = self._next_result(running, meanwhile=top_up)
            _check_visible_to_workers(outcomes)
            yield list(zip(batch, outcomes, strict=True))
            top_up()

    def _submit(self, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        # Not pure: the same arguments give another result once a file has changed.
        future: Future[Any] = self._client.submit(function, *arguments, pure=False)
        future.add_done_callback(self._finished.put)
        return future

    def _next_result(
        self, running: dict[Future[Any], list[Tile]], meanwhile: Callable[[], None] = lambda: None
    ) -> tuple[list[Tile], Any]:
        """Wait for a task, remove it from `running`, and return its tiles and its result."""
        while True:
            self._count_threads()
            try:
                future = self._finished.get(timeout=1)
                result = future.result(timeout=self._wait_s)
            except queue.Empty:
                meanwhile()
            except TimeoutError:  # Its worker died holding the result, and Dask will run it again.
                future.add_done_callback(self._finished.put)
            except KilledWorker:
                where = "".join(f" on {tile.scenes[-1].name}" for tile in running[future][:1])
                raise ClusterError(
                    f"Workers died again and again{where}. If they ran out of memory, pass a "
                    "smaller --tile-size. Finished tiles are saved."
                ) from None
            except CancelledError:
                raise _lost_scheduler() from None
            else:
                batch = running.pop(future)
                future.release()
                return batch, result

    def _count_threads(self) -> int:
        """The workers' total number of threads, asked for at most once a second."""
        if self._client.status != "running":
            raise _lost_scheduler()
        now = time.monotonic()
        if now - self._checked >= 1:
            try:
                self._threads, self._checked = sum(self._client.nthreads().values()), now
            except OSError:
                raise _lost_scheduler() from None
        if self._threads:
            self._had_workers = now
        elif now - self._had_workers > self._wait_s:
            raise no_workers(self._wait_s)
        return max(self._threads, 1)


class _ModelRemover(SchedulerPlugin):
    """Removes a run's model from the workers when its client disconnects, as when it is killed."""

    idempotent = True

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if _job_name(client) in scheduler.worker_plugins:
            scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, _job_name(client))


def _job_name(client_id: str) -> str:
    return f"countgeo-{client_id}"


def _take(tiles: Iterator[Tile], pixels: int) -> list[Tile]:
    batch = []
    for tile in tiles:
        batch.append(tile)
        pixels -= tile.box.area
        if pixels <= 0 or len(batch) == TASK_TILES:
            break
    return batch


def _check_visible_to_workers(outcomes: list[Outcome]) -> None:
    """Stop the run if a worker cannot find a file that this process can read."""
    for outcome in outcomes:
        if isinstance(outcome, UnseenError) and os.access(outcome.source, os.R_OK):
            raise ClusterError(
                f"The worker at {outcome.worker} cannot see {outcome.source}. Workers need the "
                "scenes at the same path as this machine, on a shared disk, or at a URL."
            )


def _lost_scheduler() -> ClusterError:
    return ClusterError(
        "The scheduler has gone. Finished tiles are saved: run the same command again."
    )
