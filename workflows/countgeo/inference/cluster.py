"""Starting a Dask cluster that suits this machine, or joining an existing one."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import dask
import torch
from dask.system import CPU_COUNT
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, Worker

import countgeo
from countgeo.errors import ClusterError, InputError
from countgeo_models.hardware import choose_device

_CORES_PER_PROCESS = 8
"""Beyond this many threads, the Python between torch's operations queues for the GIL."""
_MAX_THREADS_PER_GPU = 8
_MAX_WORKERS = 1024
_LOOPBACK = "127.0.0.1"
PRIVATE_CONFIG = {
    # Dask serves HTTP beside every scheduler and worker, with no authentication. Serve nothing.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.limit": "1 hour",
}


@dataclass(frozen=True)
class WorkerPlan:
    cores: int
    gpu: str | None
    """The value of CUDA_VISIBLE_DEVICES that shows it its own GPU alone."""


@dataclass(frozen=True)
class Cluster:
    """Where a run's work is done."""

    scheduler: str | None
    workers: int | None
    device: str
    wait_s: float

    def __post_init__(self) -> None:
        if self.workers is not None and not 1 <= self.workers <= _MAX_WORKERS:
            raise InputError(f"--workers must be from 1 to {_MAX_WORKERS}, not {self.workers}.")
        if self.scheduler and self.workers:
            raise InputError("--workers sizes a new cluster, and --scheduler joins one. Pass one.")
        if not self.scheduler:
            choose_device(self.device)

    @property
    def spare_threads(self) -> int:
        """Our own workers get a thread more than their cores, so that reading overlaps compute."""
        return 0 if self.scheduler else 1

    @contextmanager
    def connect(self) -> Iterator[Client]:
        with self._join(self.scheduler) if self.scheduler else self._start() as client:
            yield client

    @contextmanager
    def _start(self) -> Iterator[Client]:
        on_gpus = choose_device(self.device).type == "cuda" and ":" not in self.device
        plans = plan_workers(self.workers, CPU_COUNT, _visible_gpus() if on_gpus else [])
        # Whoever reaches a scheduler can run code on it, and other users can reach loopback. So
        # every connection must show a certificate that only this run has.
        security = Security.temporary()
        private = {
            "host": _LOOPBACK,
            "protocol": "tls",
            "security": security,
            "dashboard": False,
            "dashboard_address": f"{_LOOPBACK}:0",
        }
        workers = {}
        for index, plan in enumerate(plans):
            # Memory is bounded by the tile. Dask's own limits could only pause or kill a worker.
            options = private | {"nthreads": plan.cores + self.spare_threads, "memory_limit": 0}
            if len(plans) == 1:  # In this process, which saves importing torch again.
                workers[index] = {"cls": Worker, "options": options}
            else:
                env = {} if plan.gpu is None else {"CUDA_VISIBLE_DEVICES": plan.gpu}
                quiet = {"env": env, "silence_logs": logging.ERROR}
                workers[index] = {"cls": Nanny, "options": options | quiet}
        scheduler = {"cls": Scheduler, "options": private | {"port": 0}}
        with (
            dask.config.set(PRIVATE_CONFIG),
            _process_state_kept(),
            SpecCluster(
                workers, scheduler, security=security, silence_logs=logging.CRITICAL
            ) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            yield client

    @contextmanager
    def _join(self, scheduler: str) -> Iterator[Client]:
        is_file = scheduler.endswith(".json") or Path(scheduler).is_file()
        if is_file and not Path(scheduler).is_file():  # Dask would wait for it for ever.
            raise ClusterError(
                f"The scheduler file {scheduler} does not exist. Start the scheduler first."
            )
        try:
            client = Client(
                None if is_file else scheduler,
                scheduler_file=scheduler if is_file else None,
                timeout=min(self.wait_s, 20),
                set_as_default=False,
            )
        except (OSError, TypeError, ValueError, RuntimeError) as error:
            raise ClusterError(
                f"Cannot reach the scheduler {scheduler} ({error}). Check the address, and for "
                "tls:// the certificates in Dask's configuration."
            ) from error
        with client:
            try:
                client.wait_for_workers(1, timeout=self.wait_s)
            except TimeoutError:
                raise no_workers(self.wait_s) from None
            _check_versions(client)
            yield client


def plan_workers(workers: int | None, cores: int, gpus: list[str]) -> list[WorkerPlan]:
    """A worker for each GPU, else as few as keep the cores busy. They share the cores evenly."""
    count = workers or len(gpus) or math.ceil(cores / _CORES_PER_PROCESS)
    shares = [max(len(range(index, cores, count)), 1) for index in range(count)]
    if not gpus:
        return [WorkerPlan(share, None) for share in shares]
    return [
        WorkerPlan(min(share, _MAX_THREADS_PER_GPU), gpus[index % len(gpus)])
        for index, share in enumerate(shares)
    ]


def no_workers(wait_s: float) -> ClusterError:
    return ClusterError(
        f"The cluster had no workers for {wait_s:g} s. Start some, or pass a longer --wait."
    )


def _visible_gpus() -> list[str]:
    """Named as this process's own CUDA_VISIBLE_DEVICES names them, which SLURM may have set."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


@contextmanager
def _process_state_kept() -> Iterator[None]:
    """Workers set torch's threads, and Dask sets OMP_NUM_THREADS, in the caller's process too."""
    threads, environment = torch.get_num_threads(), dict(os.environ)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def _check_versions(client: Client) -> None:
    def version() -> str:  # Local, so that it travels whole to a machine that lacks countgeo.
        from importlib.metadata import distributions

        return next((found.version for found in distributions(name="countgeo")), "none")

    found = {"the scheduler": client.run_on_scheduler(version), **client.run(version)}
    for machine, theirs in found.items():
        if theirs != countgeo.__version__:
            raise ClusterError(
                f"This run has countgeo {countgeo.__version__}, and {machine} has {theirs}. "
                "Install the same version on the scheduler and every worker."
            )
