"""How many true counts the 90% intervals hold, and how wide they are."""

from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import click
import numpy as np

from benchmarks.data_sets import splits_of
from countgeo.cli.printing import print_table
from countgeo.counting.counter import Counter, blend_for
from countgeo.counting.scoring import SamplePrediction, predict_samples
from countgeo.inputs.model_store import open_model
from countgeo.inputs.options import Inputs
from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.crs import LON_LAT
from countgeo_pipeline.output.measures import Blend
from countgeo_pipeline.statistics.metrics import IntervalMetrics

WORK = Path(__file__).with_name("work")
NAMES = ("trees", "wheat", "crowds")
_TILES = 16
_DRAWS = 1000


def sums_of(predictions: list[SamplePrediction]) -> Floats:
    return np.array([(r.gsp_count, len(r.points), r.area_px, r.truth.count) for r in predictions])


def bounds(sums: Floats, blend: Blend) -> Floats:
    """-> (3, fields): low, high and true."""
    if not blend.margin:
        raise click.ClickException("A model has no intervals. Train it with more validation.")
    gsp, points, areas_px, true = sums.T
    return np.array([*blend.margin.interval(blend.count(gsp, points), areas_px), true])


def other_sizes(counter: Counter, whole: list[SamplePrediction]) -> Iterator[tuple[str, Floats]]:
    """A field of 16 tiles is simulated twice: from neighbours, which share errors, and by lot."""
    quarters = [
        prediction.truth.within(box.outline)
        for prediction in whole
        for box in Box.around(*prediction.truth.region.bounds).split(
            prediction.truth.scene.width / 2
        )
    ]
    yield "1/4 tile", sums_of(list(predict_samples(counter, quarters)))
    sums, rng = sums_of(whole), np.random.default_rng(0)
    centres = np.array([r.truth.scene.footprint(LON_LAT).centroid.coords[0] for r in whole])
    nearest = np.linalg.norm(centres[:, None] - centres, axis=2).argsort(axis=1)[:, :_TILES]
    yield f"{_TILES} nearest tiles", sums[nearest].sum(axis=1)
    drawn = [rng.choice(len(sums), _TILES, replace=False) for _ in range(_DRAWS)]
    yield f"{_TILES} random tiles", sums[drawn].sum(axis=1)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--split", type=click.Choice(["train", "val", "test"]), default="test")
@click.option(
    "--models", type=click.Path(path_type=Path), default=WORK, help="Holds NAME.safetensors"
)
def main(data: Path, names: tuple[str, ...], split: str, models: Path) -> None:
    """Score the intervals of the data sets NAMES, or of all that have the split."""
    rows: dict[bool, dict[str, Floats]] = {True: {}, False: {}}
    names = tuple(name for name in names or NAMES if split in splits_of(data, name))
    for name in names:
        model = open_model(models / f"{name}.safetensors").model
        images, labels = splits_of(data, name)[split]
        samples, scale = Inputs().open_labelled_for(model.card.imagery, images, labels)
        counter = Counter(model, scale)
        whole = list(predict_samples(counter, samples))
        cases = {name: sums_of(whole)}
        if name == "trees":
            cases |= {f"trees, {size}": sums for size, sums in other_sizes(counter, whole)}
        for points, table in rows.items():
            table |= {c: bounds(sums, blend_for(model.card, points)) for c, sums in cases.items()}
    for points, table in rows.items():
        table["together"] = np.hstack([table[name] for name in names])
        print_table(
            ["count" if points else "--no-points", "fields", "% inside", "width", "% width"],
            ([c, b.shape[1], *astuple(IntervalMetrics.of(*b))] for c, b in table.items()),
        )
        click.echo()


if __name__ == "__main__":
    main()
