"""Filling a GeoPackage's spatial index node by node, in the tables of SQLite's R*Tree module.

Points that follow each other share a node, so nothing is sorted and little is held. The index is
valid for any order, and fast to search if neighbours come together, as a tile's points do.
"""

import sqlite3
from typing import Any

import numpy as np
from numpy.typing import NDArray

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.output.geopackage import quoted
from countgeo_pipeline.output.inserting import insert_columns

_ROOT = 1
_ENTRY = np.dtype([("id", ">i8"), ("bounds", ">f4", (2, 2))])
"""A point or a node, with the least and the greatest of its x, and then of its y."""
_LOW, _HIGH = 0, 1
_Entries = NDArray[Any]


def index_filler(database: sqlite3.Connection, name: str) -> "RTree | SlowRTree":
    """Apple's SQLite is in defensive mode, in which only the module may write to its tables."""
    try:
        database.execute(f"DELETE FROM {quoted(f'{name}_node')} WHERE 0")
    except sqlite3.OperationalError:
        return SlowRTree(database, name)
    return RTree(database, name)


class SlowRTree:
    """As `RTree`, by having the module insert each point."""

    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self._database, self._name, self._points = database, name, 0

    def add(self, xy: Floats) -> None:
        ids, (x, y) = np.arange(len(xy)) + self._points + 1, xy.T
        columns = {"id": ids, "minx": x, "maxx": x, "miny": y, "maxy": y}
        insert_columns(self._database, self._name, len(xy), columns)
        self._points += len(xy)

    def finish(self) -> None:
        """Nothing is waiting."""


class RTree:
    """Fills an empty index with the points whose ids are 1, 2, 3 and so on."""

    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self._database, self._name = database, name
        [(size,)] = database.execute(f"SELECT length(data) FROM {quoted(f'{name}_node')}")
        self._capacity = (size - 4) // _ENTRY.itemsize
        header = [("depth", ">u2"), ("count", ">u2")]
        self._node = np.dtype([*header, ("entries", _ENTRY, self._capacity)])
        self._points, self._last_node = 0, _ROOT
        self._waiting: list[_Entries] = [np.empty(0, _ENTRY)]
        """For each level from the points up, the entries that are in no node yet."""

    def add(self, xy: Floats) -> None:
        entries = np.empty(len(xy), _ENTRY)
        entries["id"] = np.arange(len(xy)) + self._points + 1
        entries["bounds"][..., _LOW], entries["bounds"][..., _HIGH] = _single_bounds(xy)
        self._points += len(xy)
        self._add(0, entries)

    def finish(self) -> None:
        level = 0
        while level < len(self._waiting) - 1:
            if len(self._waiting[level]):
                self._store(level, self._waiting[level][None])
            level += 1
        root = self._nodes(self._waiting[level][None])
        root["depth"] = level
        sql = f"UPDATE {quoted(f'{self._name}_node')} SET data = ? WHERE nodeno = {_ROOT}"
        self._database.execute(sql, [root.tobytes()])
        self._link(level, self._waiting[level][None], np.array([_ROOT]))

    def _add(self, level: int, entries: _Entries) -> None:
        if level == len(self._waiting):
            self._waiting.append(entries[:0])
        entries = np.concatenate([self._waiting[level], entries], dtype=_ENTRY)
        # One full node waits too, since it is the root if no more entries come.
        full = max(len(entries) - 1, 0) // self._capacity * self._capacity
        self._waiting[level] = entries[full:]
        if full:
            self._store(level, entries[:full].reshape(-1, self._capacity))

    def _store(self, level: int, entries: _Entries) -> None:
        """Write a node for each row of `entries`, and add those nodes to the level above."""
        numbers = np.arange(len(entries)) + self._last_node + 1
        self._last_node += len(entries)
        columns = {"nodeno": numbers, "data": self._nodes(entries)}
        insert_columns(self._database, f"{self._name}_node", len(numbers), columns)
        self._link(level, entries, numbers)
        above = np.empty(len(entries), _ENTRY)
        above["id"] = numbers
        for axis in range(2):
            above["bounds"][:, axis, _LOW] = entries["bounds"][..., axis, _LOW].min(axis=1)
            above["bounds"][:, axis, _HIGH] = entries["bounds"][..., axis, _HIGH].max(axis=1)
        self._add(level + 1, above)

    def _nodes(self, entries: _Entries) -> NDArray[Any]:
        nodes = np.zeros(len(entries), self._node)
        nodes["count"] = entries.shape[1]
        nodes["entries"][:, : entries.shape[1]] = entries
        return nodes

    def _link(self, level: int, entries: _Entries, numbers: NDArray[Any]) -> None:
        """Record which node holds each entry."""
        holders = numbers.repeat(entries.shape[1])
        if level:
            table, columns = "parent", {"nodeno": entries["id"].ravel(), "parentnode": holders}
        else:  # Points come in the order of their ids, so SQLite's own numbering gives those.
            table, columns = "rowid", {"nodeno": holders}
        insert_columns(self._database, f"{self._name}_{table}", len(holders), columns)


def _single_bounds(xy: Floats) -> tuple[Floats, Floats]:
    """Numbers of single precision that are just below each coordinate, and just above it."""
    near = xy.astype(np.float32)
    step = np.nan_to_num(np.abs(near)) * np.finfo(np.float32).eps + np.finfo(np.float32).tiny
    return near - step, near + step
