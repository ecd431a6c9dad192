"""Real processes for the tests: Dask clusters on loopback, and the `countgeo` command."""

import asyncio
import os
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
import shapely
from click.testing import CliRunner
from distributed import Client, Security
from distributed.comm import connect
from pandas.testing import assert_frame_equal

from countgeo.cli.main import cli
from countgeo_pipeline.output.journal import Journal
from tests.support import noise, read_layer, write_fields, write_raster
from tests.workflows import turnstile

JOBS = Path(__file__).parents[2] / "workflows" / "jobs"
PATIENCE_S = 180
"""Only a hang takes this long, even on a loaded machine."""
TILE_PX = 64
_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail("What the test waits for never happened.")
        time.sleep(0.05)
    return value


def run_cli(*arguments):
    """The command, in this process."""
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


class Processes:
    """Kills what it has started, and their children, when the block ends."""

    def __init__(self):
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self._started:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.communicate()

    def start(self, *command, **options):
        self._started.append(psutil.Popen(list(map(str, command)), text=True, **options))
        return self._started[-1]

    def countgeo(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self.start(sys.executable, "-m", "countgeo", *arguments, **pipes, **options)


class Standing:
    """A scheduler and its workers, each a process."""

    def __init__(self, folder, processes):
        self._folder, self._processes = folder, processes
        self.file, self.turnstile = folder / "scheduler.json", turnstile.Turnstile(folder)
        self.turnstile.reset()
        self.workers = []
        self.scheduler = self._dask("scheduler", "--port", 0)
        self.client = Client(
            scheduler_file=str(self.file), timeout=PATIENCE_S, set_as_default=False
        )
        self.address = self.client.scheduler.address

    def keep_workers(self, count):
        """Start or kill workers, and wait for the scheduler to know."""
        self.workers = [worker for worker in self.workers if worker.poll() is None]
        while len(self.workers) > count:
            self.kill(self.workers[-1])
        while len(self.workers) < count:
            options = ["--no-nanny", "--nthreads", 1, "--memory-limit", 0]
            self.workers.append(self._dask("worker", *options, "--preload", turnstile.__name__))
        until(lambda: len(self.client.nthreads()) == count)

    def kill(self, worker):
        worker.kill()
        worker.wait()
        self.workers.remove(worker)

    def _dask(self, role, *options):
        return self._processes.start(
            *(sys.executable, "-m", "dask", role, "--scheduler-file", self.file, *_LOOPBACK),
            *options,
            env=os.environ | {"TURNSTILE": str(self._folder), "CUDA_VISIBLE_DEVICES": ""},
            cwd=JOBS.parents[1],
        )


def lay_out_job(folder, model):
    """The working folder that the files in workflows/jobs expect."""
    (folder / "scenes").mkdir(parents=True)
    write_raster(folder / "scenes" / "a.tif", noise(400, 500))
    write_fields(folder / "fields.gpkg", [shapely.box(x, 0, x + 250, 400) for x in (0, 250)])
    (folder / "model.safetensors").symlink_to(model)
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / "job.toml").write_text(f"{(JOBS / 'job.toml').read_text()}tile-size = {TILE_PX}\n")
    return folder


def copy_job(name, folder, edits):
    """A file of workflows/jobs, edited as its user would."""
    text = (JOBS / name).read_text()
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    (folder / name).write_text(text)
    (folder / name).chmod((JOBS / name).stat().st_mode)
    return folder / name


def saved_tiles(out):
    """How many tiles a stopped run has saved."""
    journal = Journal(out.with_name(f".{out.name}.work"))
    journal.close()
    return len(journal)


def assert_same_result(first, second):
    for layer in ("counts", "points", "count_map"):
        assert len(read_layer(first, layer))
        assert_frame_equal(read_layer(first, layer), read_layer(second, layer))


def listening(process):
    """The addresses on which a process and its children listen."""
    connections = process.net_connections()
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # A script's children come and go.
            connections += child.net_connections()
    return [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]


def assert_admits_no_stranger(addresses):
    """Neither Dask's protocol nor its web pages answer someone without the run's certificate."""

    async def greet(url, context):
        async with asyncio.timeout(2):  # A web server never greets.
            comm = await connect(url, timeout=0.5, ssl_context=context)
        await comm.close()

    own_key = Security.temporary().get_connection_args("client")["ssl_context"]
    own_key.verify_mode = ssl.CERT_NONE  # So that any refusal is the server's.
    assert addresses
    for host, port in addresses:
        assert host == "127.0.0.1"
        for scheme, context in (("tcp", None), ("tls", own_key)):
            with pytest.raises(OSError):  # noqa: PT011 (a reset or a timeout)
                asyncio.run(greet(f"{scheme}://{host}:{port}", context))
        for page in ("health", "json/identity.json"):
            with pytest.raises(OSError) as refusal:  # noqa: PT011 (a reset, or no such page)
                build_opener(ProxyHandler({})).open(f"http://{host}:{port}/{page}", timeout=30)
            assert not isinstance(refusal.value, HTTPError) or refusal.value.code == 404
