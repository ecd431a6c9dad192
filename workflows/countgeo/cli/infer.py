from typing import TYPE_CHECKING

import click

from countgeo.cli import options
from countgeo.cli.printing import print_totals, prints_result

if TYPE_CHECKING:
    from countgeo.api.infer import InferResult


@click.command()
@click.argument("scenes", nargs=-1, required=True)
@click.option("--out", default="counts.gpkg", metavar="FILE", help="The GeoPackage.")
@options.model
@options.fields
@click.option("--points/--no-points", default=True, help="Counts alone are faster.")
@options.exports
@options.mosaics
@options.scenes
@click.option(
    "--tile-size",
    type=int,
    metavar="PX",
    help="Changes speed and memory, not results.  [default: 1024]",
)
@click.option("--batch-size", type=int, metavar="N", help="Tiles for each pass of the network.")
@options.precision
@options.device
@click.option(
    "--workers",
    type=int,
    metavar="N",
    help="Processes, or SLURM jobs, to start.  [default: one for each GPU, or for 8 cores]",
)
@click.option("--scheduler", metavar="ADDRESS|FILE", help="Run on an existing Dask cluster.")
@click.option(
    "--slurm", metavar="FILE", help="Start the workers as SLURM jobs with these settings."
)
@click.option(
    "--wait", metavar="TIME", help="How long to wait for a worker.  [default: 2m; 1h with --slurm]"
)
@options.overwrite
@prints_result
def infer(result: "InferResult") -> None:
    """Count the objects in SCENES (files, folders, globs or URLs) into a GeoPackage."""
    print_totals(result)
    if failed := len(result.failed):
        click.echo(f"{failed:,} of {result.scenes:,} scenes failed: see the scenes layer.")
