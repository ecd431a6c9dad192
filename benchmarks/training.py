"""The peak memory of `countgeo train` on a large scene, and how long it waits for data."""

from pathlib import Path

import click

from benchmarks.accuracy import WORK
from benchmarks.measure import COUNTGEO, measure
from benchmarks.tree_scene import build_labels, build_scene
from countgeo.model_store import open_model


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--side", default=18_000, show_default=True, help="The scene's side in pixels.")
@click.option("--max-time", default="2m", show_default=True)
def main(data: Path, side: int, max_time: str) -> None:
    scene = build_scene(data, WORK / f"trees-{side}.tif", side)
    labels = build_labels(data, WORK / f"labels-{side}.gpkg", side)
    out = WORK / "large-scene.safetensors"
    options = ["--labels", labels, "--max-time", max_time, "--out", out, "--overwrite"]
    result = measure([*COUNTGEO, "train", scene, *options])
    how = open_model(out).model.card.training
    click.echo(f"{result}, with {how['steps']:,} steps in {how['seconds']:.0f} s")
    click.echo(f"Making batches took {how['waiting_s'] / how['seconds']:.0%} of the steps' time")


if __name__ == "__main__":
    main()
