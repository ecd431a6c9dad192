from typing import TYPE_CHECKING

import click

from countgeo.cli import options
from countgeo.cli.printing import print_accuracy, print_table, prints_result

if TYPE_CHECKING:
    from countgeo.counting.scoring import Evaluation

_MAX_ROWS = 20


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
def evaluate(accuracy: "Evaluation") -> None:
    """Score a model against the labels of IMAGES."""
    unit = "fields" if click.get_current_context().params["fields"] else "images"
    rows = accuracy.rows
    if len(rows) > _MAX_ROWS:
        rows = tuple(sorted(rows, key=lambda row: -abs(row.count - row.true))[: _MAX_ROWS // 2])
        click.echo(f"The {len(rows)} {unit} with the largest errors. --json lists them all.")
    print_table([unit[:-1], "true", "count"], ((r.name, f"{r.true:.10g}", r.count) for r in rows))
    click.echo(f"\nOn {accuracy.samples:,} {unit}, with {accuracy.objects:,.0f} objects:")
    print_accuracy(accuracy)
