"""Train on each data set for its time, and score the model on the test split."""

import json
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.measure import COUNTGEO, measure

WORK = Path(__file__).with_name("work")


@dataclass(frozen=True)
class Case:
    data: str
    recipe: str
    max_time: str
    radius: str
    labels: str = "labels"


CASES = {
    "trees": Case("trees", "fast", "10m", "6m"),
    "trees-accurate": Case("trees", "accurate", "30m", "6m"),
    "wheat": Case("wheat", "fast", "10m", "32px", labels="labels.csv"),
    "cars": Case("cars", "fast", "10m", "20px"),
    "crowds": Case("crowds", "accurate", "60m", "8px"),
}


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
def main(data: Path, names: tuple[str, ...]) -> None:
    """Run the cases NAMES, or all of them. The models are left in benchmarks/work."""
    for name in names or CASES:
        case, model = CASES[name], WORK / f"{name}.safetensors"
        train, val, test = (data / case.data / split for split in ("train", "val", "test"))
        command = [*COUNTGEO, "train", train / "images", "--labels", train / case.labels]
        if val.exists():
            command += ["--val", val / "images", "--val-labels", val / case.labels]
        command += ["--recipe", case.recipe, "--max-time", case.max_time, "--radius", case.radius]
        trained = measure([*command, "--out", model, "--overwrite", "--json"])
        click.echo(f"{name}: {json.loads(trained.stdout)['steps']:,} steps in {trained}")

        command = [*COUNTGEO, "evaluate", test / "images", "--labels", test / case.labels]
        click.echo(measure([*command, "--model", model, "--radius", case.radius]).stdout)


if __name__ == "__main__":
    main()
