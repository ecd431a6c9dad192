from typing import TYPE_CHECKING

import click

from countgeo.cli import options
from countgeo.cli.printing import print_accuracy, prints_result

if TYPE_CHECKING:
    from countgeo.counting.scoring import Accuracy


@click.command()
@click.argument("images", nargs=-1, required=True)
@options.model
@options.labels
@options.radius
@options.fields
@options.scenes
@options.precision
@options.device
@options.report
@options.overwrite
@prints_result
def evaluate(accuracy: "Accuracy") -> None:
    """Score a model against the labels of IMAGES."""
    unit = "fields" if click.get_current_context().params["fields"] else "images"
    click.echo(f"On {accuracy.samples:,} {unit}, with {accuracy.objects:,.0f} objects:")
    print_accuracy(accuracy)
