"""A cluster whose workers are SLURM jobs, through dask-jobqueue."""

import logging
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Security
from tornado.ioloop import PeriodicCallback

from countgeo.cluster.embedded import LOOPBACK, PRIVATE_CONFIG, PRIVATE_ENVIRONMENT, SPARE_THREADS
from countgeo.cluster.existing import await_workers
from countgeo.errors import ClusterError, InputError
from countgeo_pipeline.output.files import as_url

_RESERVED = ("processes", "n_workers", "security", "protocol")
"""Settings that countgeo fixes: one process for each job, so that none shares a GPU, and TLS."""
_TOP_UP_MS = 5000

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Slurm:
    path: Path
    settings: dict[str, Any]
    """The keywords of `dask_jobqueue.SLURMCluster`."""

    @classmethod
    def read(cls, path: Path) -> "Slurm":
        if url := as_url(path):
            raise InputError(f"{url} is a URL. Give --slurm a local file.")
        if not find_spec("dask_jobqueue"):
            raise InputError("--slurm needs dask-jobqueue. Install countgeo with its slurm extra.")
        try:
            document = tomllib.loads(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(
                f"{path} cannot be read ({error}). --slurm takes a TOML file of job settings."
            ) from None
        settings = {name.replace("-", "_"): value for name, value in document.items()}
        if missing := [name for name in ("cores", "memory", "walltime") if name not in settings]:
            raise InputError(f"{path} must set {', '.join(missing)} for each worker's job.")
        if clashes := [name for name in _RESERVED if name in settings]:
            raise InputError(f"{path} sets {clashes[0]}, which countgeo sets itself. Remove it.")
        if not shutil.which("sbatch"):
            raise InputError("--slurm needs sbatch, and it is not on PATH. Run on a SLURM node.")
        return cls(path, settings)

    @contextmanager
    def start(self, jobs: int, folder: Path, wait_s: float) -> Iterator[Client]:
        with (
            dask.config.set(PRIVATE_CONFIG),
            _keys(folder / "keys") as security,
            self._cluster(security) as cluster,
            Client(cluster, set_as_default=False, direct_to_workers=True) as client,
        ):
            self._check_accepted(cluster.job_script())
            cluster.scale(jobs=jobs)
            # Asking again replaces the jobs that have ended, as at their walltime.
            top_up = PeriodicCallback(lambda: cluster.scale(jobs=jobs), _TOP_UP_MS)
            cluster.periodic_callbacks["top-up"] = top_up
            cluster.loop.add_callback(top_up.start)
            log.info("Waiting for SLURM to start the first of %d workers.", jobs)
            await_workers(client, wait_s, "Look at the queue and at the jobs' logs")
            yield client

    def _cluster(self, security: Security) -> Any:
        from dask_jobqueue.slurm import SLURMCluster, SLURMJob

        class Job(SLURMJob):
            def __init__(self, *args: Any, security: Security, **keywords: Any) -> None:
                """Drop `security`: dask-jobqueue would pass the keys' paths without quotes."""
                super().__init__(*args, **keywords)  # type: ignore[no-untyped-call]

        settings = {"job_name": "countgeo", "python": shlex.quote(sys.executable), **self.settings}
        try:
            settings["worker_extra_args"] = [
                *settings.get("worker_extra_args", []),
                *map(shlex.quote, _worker_arguments(settings["cores"], security)),
            ]
            settings["job_script_prologue"] = [
                *settings.get("job_script_prologue", []),
                *(f"export {name}={shlex.quote(v)}" for name, v in PRIVATE_ENVIRONMENT.items()),
            ]
            settings["scheduler_options"] = {
                **settings.get("scheduler_options", {}),
                "dashboard": False,
                "dashboard_address": f"{LOOPBACK}:0",
            }
            ours: dict[str, Any] = {"job_cls": Job, "processes": 1, "security": security}
            return SLURMCluster(**settings | ours, silence_logs="critical")
        except (TypeError, ValueError, RuntimeError) as error:
            cause = str(error.__cause__ or error).splitlines()[0]
            raise InputError(
                f"{self.path} has a setting that dask-jobqueue cannot use ({cause}). Correct it."
            ) from None

    def _check_accepted(self, script: str) -> None:
        """Raise if SLURM would refuse the job. dask-jobqueue only logs that, and keeps waiting."""
        trial = subprocess.run(
            ["sbatch", "--test-only"], input=script, capture_output=True, text=True
        )
        if trial.returncode:
            cause = " ".join(trial.stderr.split())
            raise ClusterError(f"SLURM refuses the workers' job ({cause}). Check {self.path}.")


def _worker_arguments(cores: int, security: Security) -> list[str]:
    """Arguments for `dask worker`. They come after dask-jobqueue's, and so override them."""
    files = security.get_tls_config_for_role("worker")
    return [
        *(f"--tls-{name.replace('_', '-')}={files[name]}" for name in ("ca_file", "cert", "key")),
        f"--nthreads={cores + SPARE_THREADS}",
        "--memory-limit=0",
        "--no-dashboard",
        f"--dashboard-address={LOOPBACK}:0",
    ]


@contextmanager
def _keys(folder: Path) -> Iterator[Security]:
    """A certificate for this run alone, in files that only its owner can read."""
    shutil.rmtree(folder, ignore_errors=True)  # A killed run leaves its keys behind.
    folder.mkdir(mode=0o700)
    try:
        made = Security.temporary().get_tls_config_for_role("worker")
        files: dict[str, str] = {}
        for part in ("cert", "key"):
            path = folder / f"{part}.pem"
            path.touch(mode=0o600)
            path.write_text(made[part])
            files |= {f"tls_{role}_{part}": str(path) for role in ("client", "scheduler", "worker")}
        yield Security(require_encryption=True, tls_ca_file=files["tls_worker_cert"], **files)
    finally:
        shutil.rmtree(folder)
