"""Train on each data set for its time, and score the model on images that it has not seen."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import geopandas as gpd
import numpy as np
import shapely

from benchmarks.cowc_scene import build_cowc, build_cowc_fields, cars_path
from benchmarks.data_sets import RADII, splits_of
from benchmarks.measure import COUNTGEO, measure
from benchmarks.wheat_trial import build_trial

WORK = Path(__file__).with_name("work")

Length = list[object]
"""The options that say how long to train. With none, a case trains for its own time or steps."""


def train(name: str, *arguments: object) -> Path:
    model = WORK / f"{name}.safetensors"
    trained = measure([*COUNTGEO, "train", *arguments, "--out", model, "--overwrite", "--json"])
    click.echo(f"{name}: {json.loads(trained.stdout)['steps']:,} steps in {trained}")
    return model


def count(scene: Path, fields: Path, model: Path, *more: object) -> gpd.GeoDataFrame:
    out = model.with_suffix(".gpkg")
    options = ["--fields", fields, "--model", model, "--out", out, "--overwrite"]
    measure([*COUNTGEO, "infer", scene, *options, *more])
    return gpd.read_file(out, layer="counts")


def public_split(name: str, recipe: str, usual_time: str, data: Path, length: Length) -> None:
    data_set = name.partition("-")[0]
    splits, radius = splits_of(data, data_set), RADII[data_set]
    images, labels = splits["train"]
    options = ["--recipe", recipe, "--radius", radius, *(length or ["--max-time", usual_time])]
    if "val" in splits:
        options += ["--val", splits["val"].images, "--val-labels", splits["val"].labels]
    if name.endswith("adapted"):  # The test split's images are input. Its labels are not.
        options += ["--adapt-to", splits["test"].images]
    score_test(train(name, images, "--labels", labels, *options), data, data_set)


def score_test(model: Path, data: Path, data_set: str) -> None:
    images, labels = splits_of(data, data_set)["test"]
    options = ["--labels", labels, "--model", model, "--radius", RADII[data_set]]
    options += ["--unlabelled", "empty"]  # The labels are complete.
    click.echo(measure([*COUNTGEO, "evaluate", images, *options]).stdout)


def few_labels(name: str, data: Path, length: Length) -> None:
    """Label only the images of few.txt. The other training images are unlabelled input."""
    data_set = name.partition("-")[0]
    splits, few = splits_of(data, data_set), (data / data_set / "few.txt").read_text().split()
    images, labels = splits["train"]
    options = ["--labels", labels, "--radius", RADII[data_set], *(length or ["--max-time", "4m"])]
    options += (
        ["--recipe", _without_teacher()] if name.endswith("alone") else ["--adapt-to", images]
    )
    score_test(train(name, *(images / image for image in few), *options), data, data_set)


def _without_teacher() -> Path:
    WORK.mkdir(exist_ok=True)
    (WORK / "alone.toml").write_text('training.teacher = ""')
    return WORK / "alone.toml"


def cowc(data: Path, length: Length) -> None:
    first, second = (
        build_cowc(data, WORK / f"cowc-{n}", s) for s, n in enumerate(["train", "test"])
    )
    model = train("cowc", first.parents[1], *length or ["--steps", 6000])
    parcels = build_cowc_fields(WORK / "cowc-fields.gpkg")
    fields = count(second, parcels, model, "--resolution", 0.15)
    cars = shapely.multipoints(np.load(cars_path(second)) * (1, -1))
    empty, true = ~fields.intersects(cars), len(cars.geoms)
    click.echo(f"{true:,} cars. {empty.sum():,} of {len(fields):,} fields have none.")
    for column in ("count", "gsp_count", "point_count"):
        total, stray = fields[column].sum(), fields[column][empty].sum()
        click.echo(f"{column}: total {total / true - 1:+.2%}, on empty fields {stray / total:.2%}")


def breeder(dotted: bool, data: Path, length: Length) -> None:
    trial = build_trial(data, WORK / "trial")
    if dotted:
        name, labels = "breeder", ["--labels", trial / "dots.gpkg", "--regions", trial / "ten.gpkg"]
    else:
        name, labels = "breeder-counts", ["--fields", trial / "ten.gpkg", "--count-column", "heads"]
    length = length or ["--steps", 1000 if dotted else 800]
    model = train(name, trial / "mosaic.tif", *labels, *length)
    plots = count(trial / "mosaic.tif", trial / "plots.gpkg", model)
    guess, rest = plots.heads[plots.labelled].mean(), plots[~plots.labelled]
    for source, counts in (("count", rest["count"]), ("the mean of the ten", guess)):
        errors = counts - rest.heads
        mae, bias = errors.abs().mean(), errors.sum() / rest.heads.sum()
        click.echo(f"{source}: MAE {mae:.2f} of {rest.heads.mean():.1f}, bias {bias:+.1%}")


CASES: dict[str, Callable[[Path, Length], None]] = {
    "trees": partial(public_split, "trees", "fast", "10m"),
    "trees-accurate": partial(public_split, "trees-accurate", "accurate", "30m"),
    "wheat": partial(public_split, "wheat", "fast", "10m"),
    "cars": partial(public_split, "cars", "fast", "10m"),
    "cars-adapted": partial(public_split, "cars-adapted", "fast", "10m"),
    "maize": partial(public_split, "maize", "fast", "10m"),
    "crowds": partial(public_split, "crowds", "accurate", "60m"),
    **{
        name: partial(few_labels, name)
        for data_set in ("wheat", "trees", "maize")
        for name in (f"{data_set}-few", f"{data_set}-few-alone")
    },
    "cowc": cowc,
    "breeder": partial(breeder, True),
    "breeder-counts": partial(breeder, False),
}


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--max-time", help="Train for this long, and not for each case's own time.")
@click.option("--steps", type=int, help="Train for this many steps, which repeats on any machine.")
def main(data: Path, names: tuple[str, ...], max_time: str | None, steps: int | None) -> None:
    """Run the cases NAMES, or all of them. The models are left in benchmarks/work."""
    length = ["--steps", steps] if steps else ["--max-time", max_time] if max_time else []
    for name in names or CASES:
        CASES[name](data, length)


if __name__ == "__main__":
    main()
