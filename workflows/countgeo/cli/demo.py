from typing import TYPE_CHECKING

import click

from countgeo.cli.printing import print_table, prints_result

if TYPE_CHECKING:
    from countgeo.api.demo import DemoResult


@click.command()
@click.option("--out", default="countgeo-demo", metavar="FOLDER", help="Where its files go.")
@click.option("--max-time", default="90s", metavar="TIME", help="How long to train.")
@click.option("--seed", type=int, default=0)
@prints_result
def demo(result: "DemoResult") -> None:
    """Draw a synthetic field trial, train on it, count a second one, and write a report."""
    click.echo("Plants in each plot of a synthetic trial that the model was not trained on:")
    rows = [
        (plot.name, plot.true, plot.count, plot.gsp_count, plot.point_count)
        for plot in result.plots
    ]
    totals = ("all", *map(sum, list(zip(*rows, strict=True))[1:]))
    print_table(["plot", "true", "count", "gsp_count", "point_count"], [*rows, totals])
    click.echo(f"The error is {result.percent_error:.1f}% of the plants. Real imagery is harder.")
    click.echo(f"{result.scene} and {result.counts} open in QGIS.")
    click.echo(f"Open the report in a browser: {result.report.absolute().as_uri()}")
