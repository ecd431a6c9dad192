from typing import TYPE_CHECKING

import click

from countgeo.cli import options
from countgeo.cli.printing import print_totals, prints_result

if TYPE_CHECKING:
    from countgeo.api.recount import RecountResult


@click.command()
@click.argument("counts")
@click.option("--out", metavar="FILE", help="The new GeoPackage.  [default: COUNTS-recount.gpkg]")
@options.fields
@options.exports
@options.overwrite
@prints_result
def recount(result: "RecountResult") -> None:
    """Count new --fields from the GeoPackage COUNTS, without running the network."""
    print_totals(result)
