"""Writing a layer of very many points. GDAL makes the empty layer, and SQLite fills it."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer, connect, quoted, write_layer
from countgeo_pipeline.output.inserting import insert_columns
from countgeo_pipeline.output.rtree import index_filler

_WKB = np.dtype([("little_endian", "u1"), ("type", "<u4"), ("xy", "<f8", 2)])
_STORED = np.dtype([("start", "S4"), ("srs_id", "<i4"), ("wkb", f"V{_WKB.itemsize}")])
_START = b"GP\0\1"
"""How a GeoPackage's geometry starts if it is little-endian and has no envelope."""


def points_wkb(xy: Floats) -> pa.Array:
    wkb = np.ones(len(xy), _WKB)
    wkb["xy"] = xy
    buffers = [None, pa.py_buffer(wkb)]
    return pa.Array.from_buffers(pa.binary(wkb.itemsize), len(wkb), buffers).cast(pa.binary())


def write_points(path: Path, layer: Layer) -> None:
    """As `write_layer`, for geometry from `points_wkb` and columns of the `PLAIN_TYPES`."""
    tables = iter(layer.batches)
    first = next(tables)
    write_layer(path, replace(layer, batches=[first[:0]]))
    try:
        with connect(path) as database, database:
            database.execute("PRAGMA synchronous = OFF")  # The file is synced when it is whole.
            database.execute("BEGIN")
            with _without_triggers(database, layer.name):
                _fill(database, layer.name, chain([first], tables))
    except sqlite3.Error as error:
        raise OSError(f"the {layer.name} layer failed: {error}") from error


def _fill(database: sqlite3.Connection, layer: str, tables: Iterable[pa.Table]) -> None:
    """Insert the rows, and do what the triggers and GDAL would: index, count and bound them."""
    sql = "SELECT column_name, srs_id FROM gpkg_geometry_columns WHERE table_name = ?"
    [(geometry, srs_id)] = database.execute(sql, [layer])
    index = index_filler(database, f"rtree_{layer}_{geometry}")
    rows, low, high = 0, np.full(2, np.nan), np.full(2, np.nan)  # SQLite stores NaN as NULL.
    for table in filter(len, tables):
        arrays = {name: table[name].combine_chunks() for name in table.column_names}
        points = arrays.pop(GEOMETRY).cast(pa.binary(_WKB.itemsize))
        wkb = np.frombuffer(points.buffers()[1], _WKB, len(points), points.offset * _WKB.itemsize)
        columns = {name: _values(array) for name, array in arrays.items()}
        insert_columns(database, layer, len(table), columns | {geometry: _stored(wkb, srs_id)})
        index.add(wkb["xy"])
        rows += len(table)
        low = np.fmin(low, [values.min() for values in wkb["xy"].T])
        high = np.fmax(high, [values.max() for values in wkb["xy"].T])
    index.finish()
    sql = "UPDATE gpkg_contents SET (min_x, min_y, max_x, max_y) = (?, ?, ?, ?)"
    database.execute(f"{sql} WHERE table_name = ?", [*low.tolist(), *high.tolist(), layer])
    # A GeoPackage that GDAL did not start may lack this table.
    if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'gpkg_ogr_contents'").fetchall():
        sql = "UPDATE gpkg_ogr_contents SET feature_count = ? WHERE table_name = ?"
        database.execute(sql, [rows, layer])


@contextmanager
def _without_triggers(database: sqlite3.Connection, table: str) -> Iterator[None]:
    sql = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND tbl_name = ?"
    triggers = dict(database.execute(sql, [table]).fetchall())
    for name in triggers:
        database.execute(f"DROP TRIGGER {quoted(name)}")
    yield
    for creation in triggers.values():
        database.execute(creation)


def _stored(wkb: NDArray[Any], srs_id: int) -> NDArray[Any]:
    stored = np.empty(len(wkb), _STORED)
    stored["start"], stored["srs_id"], stored["wkb"] = _START, srs_id, wkb.view(_STORED["wkb"])
    return stored


def _values(array: pa.Array) -> NDArray[Any]:
    """A column as `insert_columns` takes it."""
    if array[1:].equals(array[:-1]):
        return np.array(array[0].as_py(), object)
    if pa.types.is_primitive(array.type) and not array.null_count:
        return np.asarray(array)
    encoded = array.dictionary_encode(null_encoding="encode")
    return np.array(encoded.dictionary.to_pylist(), object).take(np.asarray(encoded.indices))
