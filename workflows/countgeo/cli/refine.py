from typing import TYPE_CHECKING

import click

from countgeo.cli import options
from countgeo.cli.printing import prints_result

if TYPE_CHECKING:
    from countgeo.api.refine import RefineResult


@click.command()
@click.argument("images", nargs=-1, required=True)
@click.option("--out", default="refined.gpkg", metavar="FILE", help="A GeoPackage or a CSV.")
@options.model
@options.labels
@options.scenes
@options.precision
@options.device
@options.overwrite
@prints_result
def refine(result: "RefineResult") -> None:
    """Move the labels of IMAGES onto their objects, and mark the doubtful ones."""
    click.echo(
        f"{result.out}: {result.labels:,} labels, moved by {result.mean_shift_px:.1f} px on "
        f"average. {result.doubtful:,} are doubtful, and stay where they were."
    )
