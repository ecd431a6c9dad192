"""Calling a command's function, and printing its result as text or as JSON."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, astuple
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

import countgeo
from countgeo.cli.config import config

if TYPE_CHECKING:
    from countgeo.api.infer import InferResult
    from countgeo.api.recount import RecountResult
    from countgeo.counting.scoring import Accuracy
    from countgeo_pipeline.output.totals import GroupTotals, Totals


_EXIT_STATUSES = {"failed": 3, "problems": 2}
"""A command exits with this status if its result has a field of this name that is not empty."""


def prints_result(print_text: Callable[[Any], None]) -> Callable[..., None]:
    """Make a command's body, with --json and --config, from the function that prints its result.

    The body passes the command's options to the `countgeo` function of the same name.
    """

    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @config
    @wraps(print_text)
    def run(as_json: bool, **arguments: Any) -> None:
        if extra := click.get_current_context().args:  # Click's own message would quote a URL.
            raise click.UsageError(
                f"Got {len(extra)} more arguments than expected. Quote a path that has spaces, and "
                "repeat an option for each of its values."
            )
        result = getattr(countgeo, print_text.__name__)(**arguments)
        if as_json:
            click.echo(json.dumps(asdict(result), indent=2, default=str))
        else:
            print_text(result)
        for field, status in _EXIT_STATUSES.items():
            if getattr(result, field, None):
                raise SystemExit(status)

    return run


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print the first column aligned left and the others right. None shows as a dash."""
    lines = [header, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        click.echo("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))


def print_totals(result: "InferResult | RecountResult") -> None:
    if len(result.groups) > 1:
        click.echo(f"{result.out}: rows {result.rows:,}, in {result.seconds:.1f} s.")
        for group in result.groups:
            click.echo(f"  {group.name}: {_figures(group)}.")
    else:
        click.echo(f"{result.out}: {_figures(result)}, in {result.seconds:.1f} s.")
    if result.rows_not_covered:
        click.echo(f"Rows not covered, and so with no count: {result.rows_not_covered:,}.")
    if result.rows_flagged:
        click.echo(f"Rows whose count deserves a look: {result.rows_flagged:,}. See their flag.")


def print_accuracy(accuracy: "Accuracy") -> None:
    kinds = {name: getattr(accuracy, name) for name in ("count", "gsp_count", "point_count")}
    print_table(
        ["", "MAE", "RMSE", "%MAE", "%RMSE", "%RMAE", "%bias"],
        ([name, *astuple(metrics)] for name, metrics in kinds.items() if metrics),
    )
    if intervals := accuracy.intervals:
        click.echo(
            f"90% intervals hold {intervals.percent_inside:.0f}% of the true counts, and are "
            f"{intervals.width:,.1f} objects wide on average"
        )
    if points := accuracy.points:
        click.echo(
            f"Points within {points.radius:.3g} {points.unit}: precision {points.precision:.3f}, "
            f"recall {points.recall:.3f}, F {points.f:.3f}, "
            f"position error {_cell(points.position_error)} {points.unit}"
        )


def _figures(totals: "Totals | GroupTotals") -> str:
    count = (
        "no count (nothing is covered)" if totals.count is None else f"count {totals.count:z,.0f}"
    )
    text = f"{count}, rows {totals.rows:,}"
    if totals.points or totals.points_outside:
        text += f", points {totals.points:,}"
    if totals.points_outside:
        text += f" (and {totals.points_outside:,} outside the fields)"
    return text


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:z.2f}" if isinstance(value, float) else str(value)
