"""The default cluster, which runs on this machine for one run and admits no other client."""

import logging
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from multiprocessing import resource_tracker

import dask
from dask.system import CPU_COUNT
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, Worker

from countgeo.counting.counter import CORES_PER_PROCESS
from countgeo.errors import ClusterError
from countgeo_models.inference.devices import gpu_count

SPARE_THREADS = 1
"""Threads beyond its cores for each worker that we start, so that reading overlaps compute."""
LOOPBACK = "127.0.0.1"
PRIVATE_CONFIG = {
    # Dask serves HTTP beside every scheduler and worker, with no authentication. Serve nothing.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # These only feed the dashboard, and take 3% of a core in every process.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1 hour",
}
PRIVATE_ENVIRONMENT = {
    f"DASK_{key.upper().replace('.', '__')}": str(value) for key, value in PRIVATE_CONFIG.items()
}
"""`PRIVATE_CONFIG` as environment variables, for workers that SLURM starts."""
_IGNORE_CTRL_C = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"
"""Code that makes a worker ignore Ctrl-C, and so print no traceback. The run stops it."""


@dataclass(frozen=True)
class WorkerPlan:
    cores: int
    gpu: str | None
    """The worker's value of CUDA_VISIBLE_DEVICES, if it counts on a GPU."""


def plan_workers(workers: int | None, cores: int, gpus: list[str]) -> list[WorkerPlan]:
    """A worker for each GPU, else as few as keep the cores busy. They share the cores evenly."""
    count = workers or len(gpus) or math.ceil(cores / CORES_PER_PROCESS)
    shares = [max(len(range(index, cores, count)), 1) for index in range(count)]
    if not gpus:
        return [WorkerPlan(share, None) for share in shares]
    return [
        WorkerPlan(min(share, CORES_PER_PROCESS), gpus[index % len(gpus)])
        for index, share in enumerate(shares)
    ]


@contextmanager
def start(workers: int | None, device: str) -> Iterator[Client]:
    plans = plan_workers(workers, CPU_COUNT, _visibility_for_each_gpu(device))
    # Whoever reaches a scheduler can run code on it, and other users can reach loopback. So every
    # connection must show a certificate that only this run has.
    security = Security.temporary()
    private = {
        "host": LOOPBACK,
        "protocol": "tls",
        "security": security,
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK}:0",
    }
    specs = {}
    for index, plan in enumerate(plans):
        # Memory is bounded by the tile. Dask's own limits could only pause or kill a worker.
        options = private | {"nthreads": plan.cores + SPARE_THREADS, "memory_limit": 0}
        if len(plans) == 1:  # In this process, which saves importing everything again.
            specs[index] = {"cls": Worker, "options": options}
        else:
            env = {} if plan.gpu is None else {"CUDA_VISIBLE_DEVICES": plan.gpu}
            quiet = {"env": env, "silence_logs": logging.CRITICAL, "preload": [_IGNORE_CTRL_C]}
            specs[index] = {"cls": Nanny, "options": options | quiet}
    scheduler = {"cls": Scheduler, "options": private | {"port": 0}}
    with dask.config.set(PRIVATE_CONFIG), _environment_kept():
        try:
            with _ctrl_c_blocked() if len(plans) > 1 else nullcontext():
                cluster = SpecCluster(
                    specs, scheduler, security=security, silence_logs=logging.CRITICAL
                )
        except RuntimeError as error:
            raise ClusterError(
                f"The workers cannot start ({error.__cause__ or error}). Check that TMPDIR has "
                'room, and that a script calls countgeo under `if __name__ == "__main__":`.'
            ) from error
        with cluster, Client(cluster, set_as_default=False, direct_to_workers=True) as client:
            yield client


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """Processes started in the block inherit this, and so are safe before `_IGNORE_CTRL_C` runs."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # Starting it later would unblock the signal.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _visibility_for_each_gpu(device: str) -> list[str]:
    """For each GPU that `device` means, a CUDA_VISIBLE_DEVICES under which it means that one."""
    count, visible = gpu_count(device), os.environ.get("CUDA_VISIBLE_DEVICES")  # SLURM sets it.
    names = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    return [",".join(names)] if ":" in device else names


@contextmanager
def _environment_kept() -> Iterator[None]:
    """Restore the environment, which a local cluster changes."""
    environment = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
