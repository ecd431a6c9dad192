from typing import TYPE_CHECKING

import click

from countgeo.cli import options
from countgeo.cli.printing import prints_result

if TYPE_CHECKING:
    from countgeo.api.inspect import Inspection


@click.command()
@click.argument("scenes", nargs=-1)
@options.model
@options.fields
@options.labels
@options.mosaics
@options.scenes
@prints_result
def inspect(result: "Inspection") -> None:
    """Describe SCENES, labels, fields and a model, and list every problem. Nothing is counted."""
    for title, lines in vars(result).items():
        if lines:
            click.echo("\n  ".join([f"{title.title()}:", *lines]))
    if not result.problems:
        click.echo("No problems found.")
