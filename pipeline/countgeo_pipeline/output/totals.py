"""The summary of an output that commands print and return, and that the report shows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from countgeo_pipeline.output.geopackage import column_names, query, quoted


@dataclass(frozen=True, kw_only=True)
class _Figures:
    count: float | None
    """The sum of the `count` column. It is None if no row is covered."""
    rows: int
    rows_not_covered: int
    rows_flagged: int
    """Rows that have both a count and a flag."""
    points: int | None
    """Points in the fields or, with no fields, in the scenes. It is None where `count` is."""
    points_outside: int | None = None
    """Points in the margin that is counted around the fields."""


@dataclass(frozen=True, kw_only=True)
class GroupTotals(_Figures):
    name: str


@dataclass(frozen=True, kw_only=True)
class Totals(_Figures):
    """With several groups, the counts and points are None: groups may show the same objects."""

    has_intervals: bool
    groups: list[GroupTotals] = field(default_factory=list)
    """Each group of --group-by, or each scene that is counted separately."""


PointTotals = Mapping[str, tuple[int, int]]
"""For each group, how many of its points are inside the fields, and how many are outside."""


def sum_layers(
    path: Path,
    by: str | None,
    has_fields: bool,
    has_intervals: bool,
    points: PointTotals | None = None,
) -> Totals:
    """Sum a GeoPackage's `counts` and `points`, for each value of the column `by`.

    If the `points` are known already, that layer is not read.
    """

    def columns(layer: str, *names: str | None) -> list[str]:
        present = column_names(path, layer)  # A user may have deleted any of them.
        return [quoted(name) if name and name in present else "NULL" for name in names]

    if points is None:
        group, field_id = columns("points", by, "field_id")
        inside = f"count({field_id})" if has_fields else "count(*)"
        sql = f"SELECT ifnull({group}, ''), {inside}, count(*) - {inside} FROM points GROUP BY 1"
        points = {name: (within, outside) for name, within, outside in query(path, sql)}
    elif not by:
        points = {"": (sum(n for n, _ in points.values()), sum(n for _, n in points.values()))}

    group, count, flag = columns("counts", by, "count", "flag")
    sql = f"""SELECT ifnull({group}, ''), sum({count}), count(*), count(*) - count({count}),
        count({count} || nullif({flag}, '')) FROM counts GROUP BY 1 ORDER BY 1"""
    groups = []
    for name, total, rows, not_covered, flagged in query(path, sql):
        within, outside = (None, None) if total is None else points.get(name, (0, 0))
        groups.append(
            GroupTotals(
                name=name,
                count=total,
                rows=rows,
                rows_not_covered=not_covered,
                rows_flagged=flagged,
                points=within,
                points_outside=outside,
            )
        )
    only = groups[0] if len(groups) == 1 else None
    return Totals(
        count=only.count if only else None,
        rows=sum(group.rows for group in groups),
        rows_not_covered=sum(group.rows_not_covered for group in groups),
        rows_flagged=sum(group.rows_flagged for group in groups),
        points=only.points if only else None,
        points_outside=only.points_outside if only else None,
        has_intervals=has_intervals,
        groups=groups if by else [],
    )
