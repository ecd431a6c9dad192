from typing import TYPE_CHECKING

import click

from countgeo.cli import options
from countgeo.cli.printing import prints_result

if TYPE_CHECKING:
    from countgeo.api.plots import PlotsResult


@click.command()
@click.argument("scenes", nargs=-1)
@click.option("--out", default="plots.gpkg", metavar="FILE", help="A GeoPackage.")
@click.option(
    "--corners",
    metavar='FILE|"X,Y X,Y X,Y X,Y"',
    help="The outer corner of the first plot, the other end of its row, then the two far corners.",
)
@click.option(
    "--corners-layer", metavar="NAME", help="Their layer or sheet, where the file has several."
)
@click.option("--rows", type=int, metavar="N", help="How many rows of plots there are.")
@click.option("--columns", type=int, metavar="N", help="How many plots there are in a row.")
@click.option("--row-alley", metavar="1m|50cm", help="The gap between two rows.")
@click.option("--column-alley", metavar="1m|50cm", help="The gap between two columns.")
@click.option(
    "--numbering",
    type=click.Choice(
        ["row-wise", "serpentine", "column-wise", "column-serpentine"], case_sensitive=False
    ),
    help="[default: row-wise]",
)
@click.option("--first", type=int, metavar="N", help="The first plot's number.  [default: 1]")
@click.option(
    "--step", type=int, metavar="N", help="With --first 101, 100 starts the next row at 201."
)
@click.option("--design", metavar="FILE", help="A CSV with a line for each plot.")
@click.option(
    "--join",
    metavar="PLOT|ROW,COLUMN",
    help="The design's key columns.  [default: row,column, else plot]",
)
@click.option("--grid", metavar="100m|512px", help="Make squares of this side over SCENES.")
@click.option("--crs", metavar="CRS", help="Of the corners or the grid.  [default: the scenes']")
@click.option("--scene-crs", metavar="CRS", help="The CRS of images that have only a world file.")
@options.subdataset
@options.overwrite
@prints_result
def plots(result: "PlotsResult") -> None:
    """Make the plots of a trial from its corners, or a grid over SCENES."""
    if click.get_current_context().params["grid"]:
        click.echo(f"{result.out}: {result.plots:,} squares of {result.width:g} {result.unit}.")
    else:
        click.echo(
            f"{result.out}: {result.plots:,} plots, each {result.width:,.2f} {result.unit} along "
            f"its row and {result.length:,.2f} {result.unit} across it."
        )
