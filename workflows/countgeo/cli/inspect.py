from typing import Any

import click

import countgeo
from countgeo.cli import options
from countgeo.cli.printing import print_json

PROBLEMS_FOUND = 2


@click.command()
@click.argument("scenes", nargs=-1)
@options.model
@options.fields
@options.labels
@options.mosaics
@options.scenes
@options.common
def inspect(as_json: bool, **arguments: Any) -> None:
    """Describe SCENES, labels, fields and a model, and list every problem. Nothing is counted."""
    result = countgeo.inspect(**arguments)
    if as_json:
        print_json(result)
    else:
        for title, lines in vars(result).items():
            if lines:
                click.echo("\n  ".join([f"{title.title()}:", *lines]))
        if not result.problems:
            click.echo("No problems found.")
    if result.problems:
        raise SystemExit(PROBLEMS_FOUND)
