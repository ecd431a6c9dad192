"""The time and peak memory of `countgeo infer` on a large scene with 2,000 fields."""

import tempfile
from functools import partial
from pathlib import Path

import click

from benchmarks.accuracy import WORK
from benchmarks.measure import COUNTGEO, Measured, measure, median_of
from benchmarks.tree_scene import build_fields, build_scene

MAX_GIB = 2.5


def infer_afresh(*arguments: object) -> Measured:
    """In a new folder, so that no saved work is reused."""
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        return measure([*COUNTGEO, "infer", *arguments, "--out", Path(folder, "counts.gpkg")])


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default=WORK / "trees.safetensors", help="A model of the tree data.")
@click.option("--side", default=18_000, show_default=True, help="The scene's side in pixels.")
@click.option("--repeats", default=3, show_default=True)
def main(data: Path, model: Path, side: int, repeats: int) -> None:
    """Exits with 1 if any run needs more than 2.5 GiB."""
    scene = build_scene(data, WORK / f"trees-{side}.tif", side)
    fields = build_fields(WORK / f"fields-2000-{side}.gpkg", 2000, side)
    small = min((data / "trees/train/images").glob("*.tif"))
    jobs = {
        "counts and points": [scene, "--fields", fields],
        "counts alone": [scene, "--fields", fields, "--no-points"],
        "one 256 px image": [small],
    }
    peaks = []
    for name, arguments in jobs.items():
        result = median_of(repeats, partial(infer_afresh, *arguments, "--model", model))
        click.echo(f"{name}: {result}")
        peaks.append(result.peak_gib)
    click.echo(
        f"--help: {median_of(repeats, partial(measure, [*COUNTGEO, '--help'])).seconds:.2f} s"
    )
    if max(peaks) > MAX_GIB:
        raise click.ClickException(f"The peak memory is over {MAX_GIB} GiB.")


if __name__ == "__main__":
    main()
