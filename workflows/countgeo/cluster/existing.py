"""Joining a Dask cluster that someone else started."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distributed import Client
from distributed.utils import silence_logging_cmgr
from distributed.versions import VersionMismatchWarning

from countgeo.errors import ClusterError

_MUST_MATCH = ("countgeo", "distributed", "python")


@contextmanager
def join(scheduler: str, wait_s: float) -> Iterator[Client]:
    """Connect to a scheduler, by address or scheduler file, with the TLS of Dask's settings."""
    is_file = scheduler.endswith(".json") or Path(scheduler).is_file()
    address = _read_address(Path(scheduler)) if is_file else scheduler
    try:
        with warnings.catch_warnings(action="ignore", category=VersionMismatchWarning):
            client = Client(address, set_as_default=False)
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise ClusterError(
            f"Cannot reach the scheduler {address} ({error}). Check the address, and for tls:// "
            "the certificates in Dask's configuration."
        ) from error
    # Dask logs a traceback for what the run goes on to explain, such as a lost scheduler.
    with silence_logging_cmgr(logging.CRITICAL), client:
        await_workers(client, wait_s, "Start some")
        yield client


def await_workers(client: Client, wait_s: float, fix: str) -> None:
    """Return once there is a worker, and it runs the same software as we do."""
    try:
        client.wait_for_workers(1, timeout=wait_s)
    except TimeoutError:
        raise no_workers(wait_s, fix) from None
    found: Any = client.get_versions(packages=["countgeo"])
    workers = {f"the worker at {address}": info for address, info in found["workers"].items()}
    for machine, info in {"the scheduler": found["scheduler"], **workers}.items():
        for name in _MUST_MATCH:
            ours, theirs = _version(found["client"], name), _version(info, name)
            if ours != theirs:
                raise ClusterError(
                    f"This run has {name} {ours}, and {machine} has {theirs}. Install the same "
                    "version on the scheduler and every worker, and restart them."
                )


def no_workers(wait_s: float, fix: str = "Start some") -> ClusterError:
    return ClusterError(
        f"The cluster had no workers for {wait_s:g} s. {fix}, or pass a longer --wait."
    )


def _read_address(path: Path) -> str:
    """Read a scheduler file's address. Dask itself would wait for ever for a missing file."""
    try:
        return str(json.loads(path.read_bytes())["address"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ClusterError(
            f"{path} is not a scheduler file ({error}). Start the scheduler first: "
            f"dask scheduler --scheduler-file {path}"
        ) from None


def _version(versions: dict[str, Any], name: str) -> str:
    version = str(versions["packages"].get(name) or "none")
    # Functions travel as bytecode, which is the same throughout a minor version of Python.
    return ".".join(version.split(".")[:2]) if name == "python" else version
