"""The speed and memory of whole commands, beside the fastest peers and against their targets."""

import math
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import click
import rasterio

import countgeo
from benchmarks.accuracy import WORK
from benchmarks.agreement import agreement
from benchmarks.data_sets import RADII, splits_of
from benchmarks.measure import COUNTGEO, Measured, measure, median_of
from benchmarks.peers import environment
from benchmarks.speed_inputs import FIELDS, FULL_SIDE_PX, Files
from benchmarks.table import Row, print_table
from benchmarks.tree_scene import build_repeated

_PEERS = WORK / "peers"
_MANY_FIELDS = 100_000
_PIECES_SHARE = 8192 / FULL_SIDE_PX
"""That much of the scene's side makes 1,024 files of 256 px."""
_SMALL_PX = 2048
_MEMORY_GIB = 1.5


@dataclass(frozen=True)
class Bench:
    files: Files
    model: Path
    sparse_model: Path
    repeats: int
    peer_repeats: int

    def infer(self, *arguments: object, model: Path | None = None) -> Measured:
        def afresh() -> Measured:
            """In a new folder, so that no saved work is reused."""
            with tempfile.TemporaryDirectory(dir=WORK) as folder:
                options = ["--model", model or self.model, "--out", Path(folder, "counts.gpkg")]
                return measure([*COUNTGEO, "infer", *arguments, *options])

        return median_of(self.repeats, afresh)

    def sahi(self, scene: Path) -> Measured:
        return median_of(self.peer_repeats, partial(environment.run_sahi, _PEERS, scene))

    @cached_property
    def dense(self) -> Measured:
        """Several rows are compared with this."""
        return self.infer(self.files.scene(), "--fields", self.files.fields())

    @property
    def cut_up(self) -> Files:
        return replace(self.files, side_px=round(self.files.side_px * _PIECES_SHARE))

    @property
    def tenfold(self) -> Files:
        return replace(self.files, side_px=math.ceil(self.files.side_px * math.sqrt(10)))


def inputs(bench: Bench) -> Iterator[Row]:
    """The other parts make what they lack too, and never time that."""
    files, cut_up = bench.files, bench.cut_up
    made = [environment.install(_PEERS), files.scene(), files.labels(), files.sparse_scene()]
    made += [files.fields(), files.fields(_MANY_FIELDS), files.sparse_fields()]
    made += [cut_up.pieces(), cut_up.fields(), bench.tenfold.fields()]
    yield Row("Inputs", f"{len(made)} are ready")


def dense(bench: Bench) -> Iterator[Row]:
    scene, fields = bench.files.scene(), bench.files.fields()
    yield Row("SAHI with YOLO11n, dense scene", str(sahi := bench.sahi(scene)))
    looped = median_of(bench.peer_repeats, partial(environment.run_openvino, _PEERS, scene))
    yield Row("YOLO11n in OpenVINO, dense scene", str(looped))
    yield _faster("Dense scene, counts and points", bench.dense, "SAHI", sahi, 6)
    yield _faster("The same", bench.dense, "YOLO11n in OpenVINO", looped, 1.8)
    alone = bench.infer(scene, "--fields", fields, "--no-points")
    yield _faster("Dense scene, `--no-points`", alone, "SAHI", sahi, 9)


def accuracy(bench: Bench) -> Iterator[Row]:
    """The dense scene's speeds count only with a model that is this good."""
    test = splits_of(bench.files.data, "trees")["test"]
    scores = countgeo.evaluate(*test, radius=RADII["trees"], model=bench.model)
    f = scores.points.f
    yield Row("That model's F on the test tiles", f"{f:.3f}", "0.75 or more", f >= 0.75)


def sparse(bench: Bench) -> Iterator[Row]:
    """With the default network for large objects, at the least reduction that it is given."""
    scene, fields = bench.files.sparse_scene(), bench.files.sparse_fields()
    ours = bench.infer(scene, "--fields", fields, model=bench.sparse_model)
    yield Row("SAHI with YOLO11n, sparse scene", str(sahi := bench.sahi(scene)))
    yield _faster("Sparse scene, reduced by 3 for ResNet-18", ours, "SAHI", sahi, 6)


def precision(bench: Bench) -> Iterator[Row]:
    """This says nothing on a CPU that lacks bf16."""
    yield from agreement(bench.files, bench.model, [("cpu", "bf16")])


def memory(bench: Bench) -> Iterator[Row]:
    """The larger scene is counted once."""
    yield _within_memory("Peak memory", bench.dense)
    tenfold = bench.tenfold
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        scene = build_repeated(bench.files.scene(), Path(folder, "tenfold.vrt"), tenfold.side_px)
        result = replace(bench, repeats=1).infer(scene, "--fields", tenfold.fields())
    yield _within_memory("Peak memory, a scene ten times as large", result)


def tiles(bench: Bench) -> Iterator[Row]:
    files = bench.cut_up
    whole, cut = (
        bench.infer(s, "--fields", files.fields()) for s in (files.scene(), files.pieces())
    )
    yield _slower(f"{len(list(files.pieces().iterdir())):,} small tiles", cut, whole, 1.5)


def fields(bench: Bench) -> Iterator[Row]:
    many = bench.infer(bench.files.scene(), "--fields", bench.files.fields(_MANY_FIELDS))
    yield _slower(f"{_MANY_FIELDS:,} fields", many, bench.dense, 2)


def start(bench: Bench) -> Iterator[Row]:
    helped = median_of(bench.repeats, partial(measure, [*COUNTGEO, "--help"])).seconds
    yield Row("`countgeo --help`", f"{helped:.2f} s", "0.3 s", helped <= 0.3)
    small = bench.infer(min(splits_of(bench.files.data, "trees")["test"].images.glob("*.tif")))
    yield Row("One 256 px image", str(small), "2 s", small.seconds <= 2)


def commands(bench: Bench) -> Iterator[Row]:
    """The commands that have no target, once each, on a small dense scene and on a large one."""
    for files in (replace(bench.files, side_px=_SMALL_PX), bench.files):
        scene, model = files.scene(), ["--model", bench.model]
        fields = ["--fields", files.fields(round(FIELDS * (files.side_px / FULL_SIDE_PX) ** 2))]
        with tempfile.TemporaryDirectory(dir=WORK) as name:
            counts, other = Path(name, "counts.gpkg"), ["--out", Path(name, "other.gpkg")]
            labelled = [scene, "--labels", files.labels(), *model, "--unlabelled", "empty"]
            measure([*COUNTGEO, "infer", scene, *fields, *model, "--out", counts])
            runs = {
                "inspect": [scene, *fields, *model],
                "evaluate": labelled,
                "recount": [counts, *fields],
                "report": [counts],
            }
            if files.side_px == _SMALL_PX:  # It runs the network twice for each label.
                runs["refine"] = [*labelled, *other]
            for command, arguments in runs.items():
                result = measure([*COUNTGEO, command, *arguments])
                yield Row(f"`{command}`, {files.side_px:,} px", str(result))


def training(bench: Bench) -> Iterator[Row]:
    from countgeo.inputs.model_store import open_model

    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        out = Path(folder, "model.safetensors")
        options = ["--labels", bench.files.labels(), "--max-time", "1m", "--out", out]
        result = measure([*COUNTGEO, "train", bench.files.scene(), *options])
        how = open_model(out).model.card.training
    share = how["waiting_s"] / how["seconds"]
    waited = f"{result}: the network waits for data {share:.1%} of the time"
    yield Row("`train` on the dense scene", waited, "Under 10%", share < 0.1)


def references(bench: Bench) -> Iterator[Row]:
    from benchmarks.peers.networks import deepforest_px_per_s, vgg16_px_per_s

    for name, rate in {
        "DeepForest's network": deepforest_px_per_s,
        "VGG16": vgg16_px_per_s,
    }.items():
        px_per_s = rate(bench.repeats)
        whole_s = bench.files.side_px**2 / px_per_s
        yield Row(name, f"{px_per_s / 1e6:.2g} Mpx/s, which extrapolates to {whole_s:,.0f} s")
    for name, scene in {"dense": bench.files.scene(), "sparse": bench.files.sparse_scene()}.items():
        yield Row(f"Decoding the {name} scene alone", f"{_decoding_s(scene):.1f} s of one core")


def _decoding_s(path: Path) -> float:
    started = time.process_time()
    with rasterio.Env(GDAL_CACHEMAX=2**26), rasterio.open(path) as scene:
        for top in range(0, scene.height, 256):
            scene.read(window=((top, top + 256), (0, scene.width)))
    return time.process_time() - started


def _faster(work: str, ours: Measured, name: str, peer: Measured, target: float) -> Row:
    times = peer.seconds / ours.seconds
    return Row(work, f"{ours}: {times:.2f} times as fast as {name}", f"{target}", times >= target)


def _slower(work: str, result: Measured, usual: Measured, most: float) -> Row:
    times = result.seconds / usual.seconds
    against = f"{times:.2f} times the {usual.seconds:.1f} s of one scene with {FIELDS:,} fields"
    return Row(work, f"{result}: {against}", f"{most}", times <= most)


def _within_memory(work: str, result: Measured) -> Row:
    return Row(work, str(result), f"{_MEMORY_GIB} GiB", result.peak_gib <= _MEMORY_GIB)


PARTS = {
    part.__name__: part
    for part in (
        inputs,
        dense,
        accuracy,
        sparse,
        fields,
        tiles,
        start,
        commands,
        precision,
        training,
        references,
        memory,
    )
}


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, help="Repeatable.")
@click.option("--model", type=Path, default=WORK / "trees.safetensors", help="For the dense scene.")
@click.option("--sparse-model", type=Path, default=WORK / "cars.safetensors")
@click.option("--side", default=FULL_SIDE_PX, show_default=True, help="The scenes' side in pixels.")
@click.option("--repeats", default=3, show_default=True, help="Each time is the median of these.")
@click.option("--peer-repeats", default=3, show_default=True, help="The same, for the peer.")
def main(data: Path, parts: list[str], side: int, **options: Path | int) -> None:
    """Run the parts named, or all of them, and print a table. Exits with 1 if a target is missed.

    The models are those that `benchmarks.accuracy` leaves.
    """
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    bench = Bench(Files(data, side), **options)
    print_table(row for name in parts or PARTS for row in PARTS[name](bench))


if __name__ == "__main__":
    main()
