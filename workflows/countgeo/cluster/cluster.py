"""Where a run's work is done: on this machine, on an existing Dask cluster, or through SLURM."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from distributed import Client

from countgeo.cluster import embedded, existing
from countgeo.cluster.slurm import Slurm
from countgeo.errors import InputError
from countgeo.inputs.options import PathLike
from countgeo.inputs.units import parse_seconds
from countgeo_models.inference.devices import gpu_count
from countgeo_pipeline.imagery.remote import display_name

_MAX_WORKERS = 1024


@dataclass(frozen=True)
class Cluster:
    scheduler: str | None
    slurm: Slurm | None
    workers: int | None
    device: str
    wait_s: float
    """How long to go without any worker before giving up."""

    @classmethod
    def check(
        cls,
        scheduler: PathLike | None,
        slurm: PathLike | None,
        workers: int | None,
        device: str,
        wait: str | float | None,
    ) -> "Cluster":
        if workers is not None and not 1 <= workers <= _MAX_WORKERS:
            raise InputError(f"--workers must be from 1 to {_MAX_WORKERS}, not {workers}.")
        if scheduler and (name := display_name(str(scheduler))) != str(scheduler):
            raise InputError(f"--scheduler {name} takes no password or query. Dask uses TLS keys.")
        if scheduler and (workers or slurm):
            other = "--slurm" if slurm else "--workers"
            raise InputError(f"{other} is for a new cluster, and --scheduler joins one. Pass one.")
        if not (scheduler or slurm):
            gpu_count(device)
        if wait is None:
            wait = "1h" if slurm else "2m"
        return cls(
            str(scheduler) if scheduler else None,
            Slurm.read(Path(slurm)) if slurm else None,
            workers,
            device,
            parse_seconds(wait, "--wait"),
        )

    @property
    def spare_threads(self) -> int:
        return 0 if self.scheduler else embedded.SPARE_THREADS

    def connect(self, folder: Path) -> AbstractContextManager[Client]:
        """Start or join the cluster. SLURM's workers read their TLS keys from `folder`."""
        if self.scheduler:
            return existing.join(self.scheduler, self.wait_s)
        if self.slurm:
            return self.slurm.start(self.workers or 1, folder, self.wait_s)
        return embedded.start(self.workers, self.device)
