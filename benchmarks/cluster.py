"""How `infer` scales: more workers, a kill, thousands of scenes, and the cost of each task."""

import json
import os
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
import psutil
import rasterio
import torch
from affine import Affine
from distributed import Client

from benchmarks import metered
from benchmarks.accuracy import WORK
from benchmarks.measure import COUNTGEO, measure, median_of
from benchmarks.tree_scene import CRS, TRANSFORM, build_fields, build_scene
from countgeo.cluster.cluster import Cluster
from countgeo.cluster.dispatch import TASKS_PER_THREAD
from countgeo.cluster.embedded import PRIVATE_ENVIRONMENT
from countgeo.inference.request import Request
from countgeo.inference.run import InferenceRun
from countgeo.inputs.model_store import open_model
from countgeo.inputs.options import Inputs
from countgeo_models.card import Calibration, Card, Imagery
from countgeo_models.model_file import Model
from countgeo_models.network.architecture import Architecture, PetSize, TrunkSize
from countgeo_models.network.network import Network
from countgeo_pipeline.output.journal import open_journal
from countgeo_pipeline.output.reader import Output

TARGET_MPX_PER_S = 600
"""For the client, the scheduler and the writer together, in CPU time."""
_FEED_COPIES = 8
_SMALL_SIDE_PX = 288
"""2,000 such scenes give just over ten million points."""


@dataclass(frozen=True)
class Bench:
    folder: Path
    model: Path
    scene: Path
    fields: Path
    scenes: int
    repeats: int

    def command(self, *options: object) -> list[object]:
        inputs = [self.scene, "--fields", self.fields, "--model", self.model]
        return [*COUNTGEO, "infer", *inputs, "--out", self.folder / "out.gpkg", "--json", *options]


@contextmanager
def standing_cluster(folder: Path, workers: int) -> Iterator[Client]:
    """A scheduler on loopback, and workers that are each held to one core."""
    file = folder / "scheduler.json"
    shared = ["--scheduler-file", file, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    quiet = os.environ | PRIVATE_ENVIRONMENT
    quiet |= {"DASK_LOGGING__DISTRIBUTED": "critical", "CUDA_VISIBLE_DEVICES": ""}
    with ExitStack() as stack:

        def start(*arguments: object) -> psutil.Popen:
            command = [sys.executable, "-m", "dask", *arguments, *shared, "--no-dashboard"]
            process = stack.enter_context(psutil.Popen(list(map(str, command)), env=quiet))
            stack.callback(process.kill)
            return process

        stack.callback(file.unlink, missing_ok=True)
        # Each imports countgeo now, and not while it is being timed.
        start("scheduler", "--port", 0, "--preload", "countgeo.cluster.dispatch")
        for core in psutil.Process().cpu_affinity()[:workers]:
            options = ["--no-nanny", "--nthreads", 1, "--preload", metered.__name__]
            start("worker", *options).cpu_affinity([core])
        client = stack.enter_context(Client(scheduler_file=str(file), timeout=120))
        client.wait_for_workers(workers, timeout=120)
        yield client


def speedup(bench: Bench) -> None:
    """The whole command also starts up and writes the file, which no worker can share."""
    request = Request.check(bench.scene, open_model(bench.model), Inputs(fields=bench.fields))
    counting, whole = [], []
    for workers in (1, 2):
        with standing_cluster(bench.folder, workers) as client:
            command = bench.command("--scheduler", client.scheduler.address, "--overwrite")
            whole.append(median_of(bench.repeats, partial(measure, command)).seconds)
            count = partial(_count_afresh, request, client, bench.folder / "counted.gpkg")
            counting.append(statistics.median(timeit.repeat(count, number=1, repeat=bench.repeats)))
    for name, (one, two) in {"Counting": counting, "The whole command": whole}.items():
        click.echo(
            f"{name}: {one:.1f} s on one one-core worker and {two:.1f} s on two, which is "
            f"{one / two:.2f} times as fast"
        )


def kill(bench: Bench) -> None:
    with standing_cluster(bench.folder, 2) as client:
        client.run(metered.record)
        command = bench.command("--scheduler", client.scheduler.address, "--overwrite")
        whole = json.loads(measure(command).stdout)["tiles_counted"]
        with psutil.Popen(list(map(str, command))) as run:
            while sum(_task_sizes(client)) < 1.6 * whole and run.poll() is None:
                time.sleep(0.1)
            run.kill()
        rest = json.loads(measure(command).stdout)["tiles_counted"]
        sizes = _task_sizes(client)
    click.echo(
        f"Killed with {whole - rest} of {whole} tiles saved: {sum(sizes) - 2 * whole} were counted "
        f"twice. In flight were {2 * TASKS_PER_THREAD} tasks of up to {max(sizes)} tiles each"
    )


def scale(bench: Bench) -> None:
    scenes, model = _many_scenes(bench.folder / "many", bench.scenes), bench.folder / "tiny"
    model.write_bytes(_tiny_model().to_bytes())
    command = [*COUNTGEO, "infer", scenes, "--model", model, "--json"]
    command += ["--out", bench.folder / "many.gpkg", "--workers", 1]  # Inside the client.
    first, again = measure(command), measure(command)
    click.echo(
        f"{bench.scenes:,} scenes and {json.loads(first.stdout)['points']:,} points, with the "
        f"scheduler and a worker in the client's process: {first}. With nothing new: {again}"
    )


def feed(bench: Bench) -> None:
    """CPU time in the two processes that every tile passes through, with no network to wait for."""
    copies = [bench.folder / f"copy-{index}.tif" for index in range(_FEED_COPIES)]
    for copy in copies:
        copy.hardlink_to(bench.scene)
    out, inputs = bench.folder / "feed.gpkg", Inputs(fields=bench.fields)
    seconds: dict[str, float] = {}

    @contextmanager
    def timing(name: str, clock: Callable[[], float] = time.process_time) -> Iterator[None]:
        started = clock()
        yield
        seconds[name] = clock() - started

    with timing("client, checking the input"):
        request = Request.check(copies, open_model(bench.model), inputs, overlap="separate")
    with open_journal(out) as journal:
        run = InferenceRun(request, journal, "auto")
        with standing_cluster(bench.folder, 1) as client:
            client.run(metered.record)
            client.run(metered.replay)
            scheduler_clock = partial(client.run_on_scheduler, time.process_time)
            with timing("scheduler", scheduler_clock), timing("client, counting"):
                run.complete(_cluster_of(client), None)
            sizes = _task_sizes(client)
        with timing("writer"):
            run.write(out)

    mpx = sum(scene.width * scene.height for scene in request.survey.scenes) / 1e6
    points = Output.open(out).row_count("points")
    click.echo(f"{mpx:,.0f} Mpx, {sum(sizes):,} tiles in {len(sizes)} tasks, and {points:,} points")
    for name, spent in seconds.items():
        click.echo(f"  {name}: {spent:.2f} s, or {1000 * spent / mpx:.2f} ms for each Mpx")
    rate = mpx / sum(seconds.values())
    verdict = "met" if rate >= TARGET_MPX_PER_S else "missed"
    click.echo(f"Together: {rate:.0f} Mpx/s. The target of {TARGET_MPX_PER_S} is {verdict}")


def _cluster_of(client: Client) -> Cluster:
    return Cluster.check(client.scheduler.address, None, None, "auto", None)


def _count_afresh(request: Request, client: Client, out: Path) -> None:
    """The part of `infer` from joining the cluster to the last saved tile."""
    with open_journal(out) as journal:
        journal.mark_published([])  # An output with no tiles, so the saved ones are dropped.
        InferenceRun(request, journal, "auto").complete(_cluster_of(client), None)


def _task_sizes(client: Client) -> list[int]:
    return [size for sizes in client.run(metered.task_sizes).values() for size in sizes]


def _many_scenes(folder: Path, count: int) -> Path:
    """Neighbours that form one mosaic."""
    folder.mkdir()
    side, rng = _SMALL_SIDE_PX, np.random.default_rng(0)
    for index in range(count):
        corner = TRANSFORM @ Affine.translation(index % 50 * side, index // 50 * side)
        with rasterio.open(
            folder / f"{index:04}.tif", "w", "GTiff", side, side, 1, CRS, corner, "uint8"
        ) as scene:
            scene.write(rng.integers(1, 255, (1, side, side), dtype=np.uint8))
    return folder


def _tiny_model() -> Model:
    """Untrained. With a threshold of 0, every query gives a point: one for each 16 pixels."""
    torch.manual_seed(0)
    trunk = TrunkSize(width=8, depth=0, fine_width=8, fine_depth=0)
    pet = PetSize(width=8, feed_forward=8, encoder_windows=((4, 4),), queries="dense")
    architecture = Architecture(trunk=trunk, pet=pet)
    imagery = Imagery((128.0,), (64.0,), 250, True, False, TRANSFORM.a, True)
    network = Network(architecture, imagery.mean, imagery.spread).eval()
    return Model(Card(architecture, imagery, Calibration(threshold=0)), network)


PARTS = {part.__name__: part for part in (speedup, kill, scale, feed)}


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default="trees", show_default=True, help="A model of the tree data.")
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, help="Repeatable.")
@click.option("--side", default=18_000, show_default=True, help="The scene's side in pixels.")
@click.option("--scenes", default=2000, show_default=True, help="For the part `scale`.")
@click.option("--repeats", default=1, show_default=True, help="For the part `speedup`.")
def main(data: Path, model: Path, parts: list[str], side: int, scenes: int, repeats: int) -> None:
    """Run the parts named, or all of them."""
    scene = build_scene(data, WORK / f"trees-{side}.tif", side)
    fields = build_fields(WORK / f"fields-2000-{side}.gpkg", 2000, side)
    for name in parts or PARTS:
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            PARTS[name](Bench(Path(folder), Path(model), scene, fields, scenes, repeats))


if __name__ == "__main__":
    main()
