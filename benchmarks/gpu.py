"""Check a machine with a GPU, in under ten minutes: is it right, and is it fast?"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import pyogrio
import rasterio

import countgeo
from benchmarks.accuracy import WORK
from benchmarks.agreement import agreement
from benchmarks.data_sets import RADII, splits_of
from benchmarks.measure import COUNTGEO, measure
from benchmarks.speed_inputs import FULL_SIDE_PX, Files
from benchmarks.table import Row, print_table
from countgeo.inputs.model_store import open_model
from countgeo_models.inference.predictor import Predictor

_THREADS, _TILE_PX, _BATCH = 2, 1024, 8
"""As in a worker: while one thread waits for its results, the other sends a batch."""
_TIMED_BATCHES = 200


@dataclass(frozen=True)
class Check:
    files: Files
    model: str
    device: str
    scenes: int


def tests(check: Check) -> Iterator[Row]:
    command = [sys.executable, "-m", "pytest", "--quiet", "-m", "gpu"]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        click.echo(run.stdout, err=True)
    summary = run.stdout.splitlines()[-1]
    yield Row("The GPU's tests", summary, "All pass", not (run.returncode or "skipped" in summary))


def precision(check: Check) -> Iterator[Row]:
    yield from agreement(check.files, check.model, [(check.device, "fp32"), (check.device, "auto")])


def training(check: Check) -> Iterator[Row]:
    splits, radius = splits_of(check.files.data, "trees"), RADII["trees"]
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        out, options = Path(folder, "model"), {"radius": radius, "device": check.device}
        steps = countgeo.train(*splits["train"], out, max_time="60s", **options).steps
        f = countgeo.evaluate(*splits["val"], model=out, **options).points.f
    result = f"{steps:,} steps, and F {f:.3f} on the validation split"
    yield Row("`train --max-time 60s` on trees", result, "0.65 or more", f >= 0.65)


def network(check: Check) -> Iterator[Row]:
    """From bytes in the host's memory to points there. No two batches are alike."""
    model = open_model(check.model).model
    side, rng = _TILE_PX + 2 * model.margins.halo_px, np.random.default_rng(0)
    with rasterio.open(check.files.scene()) as scene:
        corners = rng.integers(scene.width - side, size=(4 * _BATCH, 2))
        tiles = [scene.read(window=((r, r + side), (c, c + side))) for r, c in corners]
    drawn = rng.integers(len(tiles), size=(_TIMED_BATCHES, _BATCH))
    batches, valid = [[tiles[at] for at in batch] for batch in drawn], np.ones((side, side), bool)
    for points, work in ((True, "counts and points"), (False, "counts alone")):
        predictor = Predictor(model, check.device, points=points, threads=1)
        with ThreadPoolExecutor(_THREADS) as pool:
            for timed in (batches[: 2 * _THREADS], batches):  # The first round warms up.
                started = time.perf_counter()
                done = sum(map(len, pool.map(predictor, timed, [[valid] * _BATCH] * len(timed))))
        rate = done * _TILE_PX**2 / (time.perf_counter() - started) / 1e6
        predictor.close()
        result = f"{rate:,.0f} Mpx/s in {predictor.precision} on {predictor.device.description}"
        yield Row(f"The network, {work}", result, "1,000", rate >= 1000)


def files(check: Check) -> Iterator[Row]:
    """The whole process, on dense scenes that each have a row for every field."""
    scene, fields = check.files.scene(), check.files.fields()
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        for index in range(check.scenes):
            (folder / f"{index}.tif").hardlink_to(scene)
        command = [*COUNTGEO, "infer", folder, "--fields", fields, "--overlap", "separate"]
        command += ["--device", check.device, "--model", check.model]
        run = measure([*command, "--out", folder / "counts.gpkg"])
        points = pyogrio.read_info(folder / "counts.gpkg", layer="points")["features"]
    rate = check.scenes * check.files.side_px**2 / run.seconds / 1e6
    result = f"{rate:,.0f} Mpx/s: {points:,} points in {run}"
    yield Row(f"{check.scenes} dense scenes, from file to GeoPackage", result, "300", rate >= 300)


PARTS = {part.__name__: part for part in (tests, precision, training, network, files)}


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, help="Repeatable.")
@click.option("--model", default="trees", show_default=True, help="A model of the tree data.")
@click.option("--device", default="cuda", show_default=True)
@click.option("--scenes", default=32, show_default=True, help="For the part `files`.")
@click.option("--side", default=FULL_SIDE_PX, show_default=True, help="The scenes' side in pixels.")
def main(data: Path, parts: list[str], side: int, **options: str | int) -> None:
    """Run the parts named, or all of them, and print a table. The speed targets are an H100's."""
    WORK.mkdir(exist_ok=True)
    check = Check(Files(data, side), **options)
    print_table(row for name in parts or PARTS for row in PARTS[name](check))


if __name__ == "__main__":
    main()
