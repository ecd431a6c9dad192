from typing import Any

import click

import countgeo
from countgeo.cli import options
from countgeo.cli.printing import print_json


@click.command()
@click.argument("images", nargs=-1, required=True)
@click.option(
    "--out",
    default="refined.gpkg",
    show_default=True,
    metavar="FILE",
    help="A GeoPackage or a CSV.",
)
@options.model
@options.labels
@options.scenes
@options.precision
@options.device
@options.overwrite
@options.common
def refine(as_json: bool, **arguments: Any) -> None:
    """Move the labels of IMAGES onto their objects, and mark the doubtful ones."""
    result = countgeo.refine(**arguments)
    if as_json:
        print_json(result)
    else:
        click.echo(
            f"{result.out}: {result.labels:,} labels, moved by {result.mean_shift_px:.1f} px on "
            f"average. {result.doubtful:,} are doubtful, and stay where they were."
        )
