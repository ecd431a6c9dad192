"""Joining a trial's design table to its plots."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pyarrow as pa

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.tables import Sheet, Table, find_table
from countgeo_pipeline.imagery.remote import display_name
from countgeo_pipeline.plots.trial import FIELD_ID

MAX_BYTES = 2**27
_SYNONYMS = {
    "plot": ("plots", "plotno", "plotnr", "plotnum", "plotnumber"),
    "row": ("rows", "rowno", "rownr", "rownum", "rownumber"),
    "column": ("columns", "col", "cols", "colno", "colnumber", "columnno", "columnnumber"),
    "range": ("ranges", "rangeno", "rangenumber"),
}
_NAMES = {synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms}
_MISSING = {"", "NA"}
_HOW_TO_JOIN = "--join COLUMN for the plots' numbers, or --join ROW,COLUMN for their places"

log = logging.getLogger("countgeo")


def join_design(plots: pa.Table, path: Path, join: Sequence[str], numbered: bool) -> pa.Table:
    """Add a design's columns to `plot`, `row` and `column`.

    `join` names its column of plot numbers, or those of rows and columns. `numbered` says that the
    user chose a numbering, and so expects the design to agree with it.
    """
    table = _read(path, [_name(title) for title in join])
    keys = [_name(title) for title in join] or _default_keys(table)
    plot_keys = ["plot"] if len(keys) == 1 else ["row", "column"]
    lines = _lines_of(plots, plot_keys, table, keys)
    if unlisted := lines.null_count:
        example = plots.filter(lines.is_null()).to_pylist()[0]
        log.warning(
            "%s says nothing of %d of the plots, such as that in row %d, column %d.",
            *(path, unlisted, example["row"], example["column"]),
        )
    if plot_keys == ["plot"]:
        _check_positions(plots, table, lines)

    columns = {name: plots[name].combine_chunks() for name in plots.column_names}
    for at, name in enumerate(table.header):
        values = _typed(table, at).take(lines)
        title = " ".join(table.titles[at].split())
        is_filled = values.null_count < len(values)
        if name == "plot" and len(keys) == 2 and table.header.count(name) == 1 and is_filled:
            if numbered and not _agree(values, columns["plot"]):
                log.warning("%s numbers its plots otherwise, and its numbers are kept.", path)
            columns["plot"] = values
        elif name in columns and _agree(values, columns[name]):
            continue
        elif title or is_filled:
            title = title or f"column_{at + 1}"
            while title.lower() in (FIELD_ID, *map(str.lower, columns)):  # SQLite ignores case.
                title = f"design_{title}"
            columns[title] = values
    return pa.table(columns)


def _check_positions(plots: pa.Table, table: Table, lines: pa.Array) -> None:
    """Warn if the design's rows, columns or ranges do not run as those of its plots do."""
    for at, name in enumerate(table.header):
        if name not in ("row", "column", "range"):
            continue
        # Ranges run either way, and a design's rows or columns then run across them.
        axes = ["row", "column"] if "range" in table.header else [name]
        stated = _typed(table, at).take(lines)
        if not any(_runs_along(stated, plots[axis]) for axis in axes):
            log.warning(
                "The %ss in %s are not those of its plots. Check --numbering and the order of the "
                "corners.",
                *(name, table.path),
            )


def _runs_along(stated: pa.Array, axis: pa.ChunkedArray) -> bool:
    """Whether values follow an axis's numbers, though they may start elsewhere or be letters."""
    pairs = zip(axis.to_pylist(), stated.to_pylist(), strict=True)
    distinct = sorted({(number, value) for number, value in pairs if value is not None})
    return all(
        a[0] < b[0] and (a[1] != b[1] if isinstance(a[1], str) else a[1] < b[1])
        for a, b in pairwise(distinct)
    )


def _read(path: Path, keys: list[str]) -> Table:
    if len(keys) > 2 or len(set(keys)) < len(keys):
        raise InputError(f"--join takes one column or two: {_HOW_TO_JOIN}.")
    if not path.is_file():
        raise InputError(
            f"{display_name(str(path))} does not exist. Give the path of a local CSV or .xlsx file."
        )
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than 128 MiB. Keep only the design of one trial.")

    def is_header(names: list[str]) -> bool:
        wanted = [keys] if keys else [["plot"], ["row", "column"], ["range"]]
        return sum(map(bool, names)) > 1 and any(set(some) <= set(names) for some in wanted)

    sheet = Sheet(
        "Name the one for --design `design`, and no other with that word", default="design"
    )
    table = find_table(path, sheet, _name, is_header)
    if table is None or not table.header:
        lacking = " and ".join(keys) or "plot, or row and column"
        raise InputError(
            f"{path} has no header that names {lacking}, besides the design's own columns. Give "
            f"it one line for each plot, and name its key: {_HOW_TO_JOIN}."
        )
    if not table.rows:
        raise InputError(f"{path} has a header and no plots. Check the file.")
    if "\N{REPLACEMENT CHARACTER}" in "".join(table.titles):
        raise InputError(f"{path} has a header that is not UTF-8 text. Save it as CSV UTF-8.")
    return table


def _name(title: str) -> str:
    """Normalise a title. Text in brackets is kept, so that `Plot (m2)` is not taken as `plot`."""
    letters = re.sub(r"[\W_]", "", title.lower())
    return _NAMES.get(letters, letters)


def _default_keys(table: Table) -> list[str]:
    if {"row", "column"} <= set(table.header):
        return ["row", "column"]
    if "range" in table.header:
        raise InputError(
            f"{table.path} has ranges, which are rows in some trials and columns in others. Name "
            f"its key: {_HOW_TO_JOIN}, such as --join range,row."
        )
    return ["plot"]


def _lines_of(plots: pa.Table, plot_keys: list[str], table: Table, keys: list[str]) -> pa.Array:
    """For each plot, the index of its row in the table, or null if it has none."""
    places = zip(*(plots[name].to_pylist() for name in plot_keys), strict=True)
    lines: dict[tuple[float, ...], int | None] = dict.fromkeys(places)
    try:
        numbers = table.numbers(tuple(keys))
    except InputError as error:
        raise InputError(f"{error} Or choose another key: {_HOW_TO_JOIN}.") from None
    for at, key in enumerate(map(tuple, numbers.tolist())):
        named = ", ".join(f"{name} {value:.15g}" for name, value in zip(keys, key, strict=True))
        if any(value != value for value in key):
            raise table.fault(at, f"it has no {' or no '.join(keys)}. Fill it in, or delete it")
        if key not in lines:
            raise table.fault(at, f"{named} is not in the trial, {_extent(plots, plot_keys)}")
        if (earlier := lines[key]) is not None:
            cause = f"{named} is also on line {table.rows[earlier][0]}"
            raise table.fault(at, f"{cause}. Keep one line for each plot of one trial")
        lines[key] = at
    return pa.array(lines.values(), pa.int64())


def _extent(plots: pa.Table, plot_keys: list[str]) -> str:
    values = {name: plots[name].to_numpy() for name in plot_keys}
    spans = " and ".join(f"{name}s {v.min()} to {v.max()}" for name, v in values.items())
    options = ", --columns, --first and --step" if plot_keys == ["plot"] else " and --columns"
    return f"which has {spans}. Check --rows{options}"


def _typed(table: Table, at: int) -> pa.Array:
    """A column as numbers, or as text if a value such as 007, 1.10 or 1E5 would be changed."""
    title = table.titles[at].strip() or f"column {at + 1}"
    # Two titles may share a name, so the column is fetched by its index.
    alone = replace(table, header=[""] * at + [title])
    found = alone.texts(title)
    texts: list[str] = [] if found is None else found.tolist()
    given = set(texts) - _MISSING
    whole = r"(0|-?[1-9]\d{0,14})"
    # Three decimals after a comma could as well be thousands.
    mark = r"\." if table.delimiter == "," else r"(\.|,(?!\d{3}$))"
    decimal = rf"(-0|{whole})({mark}(0|\d*[1-9]))?"
    for pattern, kind in ((whole, int), (decimal, float)):
        if given and all(len(text) <= 16 and re.fullmatch(pattern, text) for text in given):
            return pa.array([kind(t.replace(",", ".")) if t in given else None for t in texts])
    return pa.array([text or None for text in texts], pa.string())


def _agree(design: pa.Array, layout: pa.Array) -> bool:
    pairs = zip(design.to_pylist(), layout.to_pylist(), strict=True)
    return all(stated in (None, expected) for stated, expected in pairs)
