"""A table of results against their targets."""

from collections.abc import Iterable
from typing import NamedTuple

import click


class Row(NamedTuple):
    work: str
    result: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {True: ": met", False: ": MISSED", None: ""}[self.met]
        return f"| {self.work} | {self.result} | {self.target}{verdict} |"


def print_table(rows: Iterable[Row]) -> None:
    """Print each row as it comes. Exits with 1 if a target is missed."""
    click.echo("| Work | Result | Target |\n|---|---|---|")
    missed = 0
    for row in rows:
        click.echo(row)
        missed += row.met is False
    if missed:
        raise click.ClickException(f"Targets missed: {missed}.")
