from typing import TYPE_CHECKING

import click

from countgeo.cli import options
from countgeo.cli.printing import prints_result

if TYPE_CHECKING:
    from countgeo.api.report import ReportResult


@click.command()
@click.argument("counts", default="counts.gpkg")
@click.option("--out", metavar="FILE.html", help="[default: beside COUNTS, with its name]")
@click.option(
    "--chips",
    type=int,
    default=12,
    metavar="N",
    help="How many doubtful fields to show on their imagery.",
)
@click.option(
    "--scenes",
    multiple=True,
    metavar="IMAGES",
    help="Where the scenes are now: a file, folder, quoted glob or URL. Repeatable.",
)
@options.overwrite
@prints_result
def report(result: "ReportResult") -> None:
    """Write a page for checking COUNTS: a map, a table and the doubtful fields."""
    click.echo(
        f"{result.out}: {result.rows:,} rows, {result.flagged:,} flagged. Open it in a browser."
    )
