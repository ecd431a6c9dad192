from typing import TYPE_CHECKING

import click

from countgeo.cli import options
from countgeo.cli.printing import print_accuracy, prints_result

if TYPE_CHECKING:
    from countgeo.api.train import TrainResult


@click.command()
@click.argument("images", nargs=-1, required=True)
@click.option("--out", default="model.safetensors", metavar="FILE", help="The model file.")
@options.labels
@click.option(
    "--val",
    multiple=True,
    metavar="IMAGES",
    help="A file, folder or quoted glob to validate on. Repeatable.  [default: cross-validate]",
)
@click.option("--val-labels", metavar="PATH", help="Their labels.  [default: --labels]")
@click.option(
    "--adapt-to",
    multiple=True,
    metavar="SCENES",
    help="Unlabelled imagery to learn from too: a file, folder or quoted glob. Repeatable.",
)
@click.option("--max-time", default="10m", metavar="TIME", help="For the whole command.")
@click.option(
    "--steps",
    type=int,
    metavar="N",
    help="Train for so many steps, not a time: exactly repeatable.",
)
@click.option("--seed", type=int, default=0)
@click.option(
    "--recipe",
    metavar="NAME|FILE",
    help="fast, accurate, compact (never downloads weights), gsp-paper, pet-paper, or a TOML "
    "file.  [default: fast]",
)
@click.option("--init", metavar="MODEL", help="Start from this model.")
@click.option(
    "--working-resolution", metavar="0.3m|2px", help="[default: from the objects' size and spacing]"
)
@click.option("--patch-size", type=int, metavar="PX", help="[default: the recipe's]")
@click.option(
    "--turns",
    type=click.Choice(["auto", "any", "upright"], case_sensitive=False),
    help="Turn patches to any angle, or keep them upright.",
)
@click.option(
    "--second-step", is_flag=True, help="Infer labels around --regions, and train on both."
)
@click.option(
    "--threshold", type=float, metavar="SCORE", help="Of points.  [default: from validation]"
)
@options.radius
@options.fields
@options.scenes
@options.device
@options.report
@options.overwrite
@prints_result
def train(result: "TrainResult") -> None:
    """Learn to count from labelled IMAGES (files, folders, globs or URLs)."""
    accuracy = result.validation
    click.echo(f"{result.out}: {result.steps:,} steps in {result.seconds:.0f} s.")
    if accuracy.points:
        click.echo(f"A point needs a score of {result.threshold:.2f}.")
    if result.init_validation:
        click.echo("The model of --init, on the same samples as below:")
        print_accuracy(result.init_validation)
    click.echo(
        f"On {accuracy.samples:,} images, plots or blocks that were held out, with "
        f"{accuracy.objects:,.0f} objects (%bias is from before calibration):"
    )
    print_accuracy(accuracy)
