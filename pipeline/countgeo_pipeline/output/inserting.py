"""Inserting whole columns into an SQLite table, several times as fast as `executemany` does."""

import sqlite3
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from countgeo_pipeline.output.geopackage import quoted

_STATEMENT_ROWS = 256


def insert_columns(
    database: sqlite3.Connection, table: str, rows: int, columns: Mapping[str, NDArray[Any]]
) -> None:
    """Append rows. An array with no axis is every row's value, and a structured one holds blobs.

    Most of the cost is in running a statement and in binding a value. So a statement inserts many
    rows, a shared value is bound once, and blobs are bound as one, which SQLite cuts up.
    """
    shared = {name: values.item() for name, values in columns.items() if not values.ndim}
    blobs = {name: values for name, values in columns.items() if values.dtype.names}
    plain = {name: columns[name] for name in columns if name not in shared and name not in blobs}
    sizes = tuple(values.itemsize for values in blobs.values())
    start, limit = 0, database.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // len(columns)
    while start < rows:
        # With powers of two, there are few statements to compile.
        count = 2 ** int(np.log2(min(rows - start, _STATEMENT_ROWS, limit)))
        part = slice(start, start + count)
        by_row: list[object] = [None] * (count * len(plain))
        for index, values in enumerate(plain.values()):
            by_row[index :: len(plain)] = values[part].tolist()
        database.execute(
            _statement(table, tuple(shared), tuple(blobs), sizes, tuple(plain), count),
            [*shared.values(), *(values[part].data for values in blobs.values()), *by_row],
        )
        start += count


@lru_cache(maxsize=128)
def _statement(
    table: str,
    shared: tuple[str, ...],
    blobs: tuple[str, ...],
    sizes: tuple[int, ...],
    plain: tuple[str, ...],
    rows: int,
) -> str:
    """In its VALUES, `column1` is the row's index and the next columns are the plain ones."""
    names = ", ".join(map(quoted, [*shared, *blobs, *plain]))
    selected = ["?"] * len(shared)
    selected += [f"substr(?, column1 * {size} + 1, {size})" for size in sizes]
    selected += [f"column{index + 2}" for index in range(len(plain))]
    values = ", ".join(f"({row}{', ?' * len(plain)})" for row in range(rows))
    source = f"SELECT {', '.join(selected)} FROM (VALUES {values})"
    return f"INSERT INTO {quoted(table)} ({names}) {source}"
