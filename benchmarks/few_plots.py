"""Do the intervals of a model that has seen five plots hold on the other plots?"""

import tempfile
from pathlib import Path

import click
import numpy as np

import countgeo
from benchmarks.data_sets import RADII, splits_of

PLOTS = 5


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("name", type=click.Choice(["maize", "wheat", "trees"]))
@click.option("--draws", default=10, show_default=True)
@click.option("--first", default=0, show_default=True, help="The seed of the first draw.")
@click.option("--steps", default=600, show_default=True)
@click.option("--alone", is_flag=True, help="Give no unlabelled images, so there is no teacher.")
def main(data: Path, name: str, draws: int, first: int, steps: int, alone: bool) -> None:
    """Train on five images of the training split, drawn at random, and score all its others."""
    folder, labels = splits_of(data, name)["train"]
    images, options = sorted(folder.iterdir()), {"radius": RADII[name], "unlabelled": "empty"}
    click.echo("| Draw | Printed F | F | Printed MAE | MAE | Bias | Inside | Width / MAE |")
    click.echo("|---" * 8 + "|")
    for seed in range(first, first + draws):
        shuffled = [images[at] for at in np.random.default_rng(seed).permutation(len(images))]
        dotted, others = shuffled[:PLOTS], shuffled[PLOTS:]
        with tempfile.TemporaryDirectory() as work:
            out, unlabelled = Path(work, "model"), [] if alone else others
            printed = countgeo.train(
                dotted, labels, out, adapt_to=unlabelled, steps=steps, **options
            ).validation
            found = countgeo.evaluate(others, labels, model=out, **options)
        intervals = found.intervals
        click.echo(
            f"| {seed} | {printed.points.f:.3f} | {found.points.f:.3f} | {printed.count.mae:.1f} | "
            f"{found.count.mae:.1f} | {found.count.percent_bias:+.0f}% | "
            f"{intervals.percent_inside:.0f}% | {intervals.width / found.count.mae:.1f} |"
        )


if __name__ == "__main__":
    main()
