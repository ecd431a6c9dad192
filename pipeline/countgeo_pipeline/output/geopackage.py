"""Writing and reading the layers of a GeoPackage."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyogrio
from pyogrio._err import CPLE_BaseError
from pyogrio.errors import DataLayerError, DataSourceError

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.paths import for_pyogrio, sqlite_uri

FORMAT_VERSION = 1
GEOMETRY = "countgeo geometry"
"""The name of the WKB column in the tables of a `Layer`. No user's column is likely to have it."""
_REGISTRIES = ("gpkg_geometry_columns", "gpkg_extensions", "gpkg_ogr_contents", "gpkg_contents")
_GDAL_OPTIONS = {
    # A layer's spatial index is built in memory up to this size, which holds about ten million
    # rows, and on disk beyond it. GDAL's default is a tenth of the machine's memory.
    "OGR_GPKG_MAX_RAM_USAGE_RTREE": 2**29,
    # The file is synced once, when it is whole.
    "OGR_SQLITE_SYNCHRONOUS": "OFF",
    # A new file is faster to fill with pages of four times the usual size.
    "OGR_SQLITE_PRAGMA": "page_size=16384",
}


class UnreadableError(OSError):
    """SQLite cannot open a file, or finds it damaged."""


@dataclass(frozen=True)
class Layer:
    name: str
    batches: Iterable[pa.Table]
    """There must be at least one table, which may be empty."""
    geometry_type: str | None = None
    crs: str | None = None


def write_layer(path: Path, layer: Layer) -> int:
    """Add a layer, or replace the one of that name, one batch at a time. Returns its rows."""
    failures: list[BaseException] = []
    rows = 0

    def stream(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
        nonlocal rows
        try:
            for table in tables:
                rows += len(table)
                yield from table.to_batches()
        except GeneratorExit:
            raise
        except BaseException as error:  # Raised through GDAL, it would lose its type.
            failures.append(error)

    tables = iter(layer.batches)
    first = next(tables)
    taken = {name.lower() for name in first.column_names}
    geometry = unused_name("geom", taken)
    try:
        if is_geopackage(path):
            _forget_dropped(path, layer.name)
        with _configured():
            pyogrio.write_arrow(
                pa.RecordBatchReader.from_batches(first.schema, stream(chain([first], tables))),
                for_pyogrio(path),
                layer=layer.name,
                driver="GPKG",
                geometry_name=GEOMETRY if layer.geometry_type else None,
                geometry_type=layer.geometry_type,
                crs=(layer.crs or _NO_CRS) if layer.geometry_type else None,
                # GDAL before 3.7, which is in many a QGIS, warns about version 1.4.
                dataset_options={"VERSION": "1.3"},
                layer_options={
                    "FID": unused_name("fid", taken),
                    "GEOMETRY_NAME": geometry,
                    "OVERWRITE": "YES",  # Also where the name differs in letter case.
                },
            )
    except (DataSourceError, DataLayerError, CPLE_BaseError, sqlite3.Error) as error:
        raise OSError(f"the {layer.name} layer failed: {error}") from error
    if failures:
        raise failures[0]
    _check_whole(path, layer, rows, geometry)
    return rows


def read_batches(path: Path, layer: str, **options: object) -> Iterator[pa.Table]:
    """Yield a layer's rows in the form that `write_layer` takes, without locking the file."""
    name = for_pyogrio(path)
    # GDAL passes this to SQLite in a URI, in which it fails to escape % or to keep a UNC path's //.
    if "%" not in name and not path.as_posix().startswith("//"):
        options["IMMUTABLE"] = "YES"
    with pyogrio.open_arrow(name, layer=layer, use_pyarrow=True, **options) as (about, reader):
        names = [GEOMETRY if n == about["geometry_name"] else n for n in reader.schema.names]
        first = next(reader, None)
        for batch in chain([first], reader) if first else [reader.schema.empty_table()]:
            yield pa.table(batch.columns, names=names)


def connect(path: Path, **parameters: object) -> closing[sqlite3.Connection]:
    """Open a database for a `with` block. `parameters` are those of SQLite's URIs."""
    return closing(sqlite3.connect(sqlite_uri(path.absolute(), **parameters), uri=True))


def query(path: Path, sql: str, *values: object) -> list[Any]:
    """The rows of a query. It takes no lock, since those fail on some network file systems."""
    try:
        with connect(path, mode="ro", immutable=1) as database:
            return database.execute(sql, values).fetchall()
    except sqlite3.Error as error:
        raise UnreadableError(f"{path} cannot be read ({error}).") from error


def is_database(path: Path) -> bool:
    """Whether this is a file that starts as SQLite's do. It raises if it cannot be opened."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def is_geopackage(path: Path) -> bool:
    """Whether this is a GeoPackage that is whole enough to add layers to."""
    try:
        return is_database(path) and bool(column_names(path, "gpkg_contents"))
    except UnreadableError:
        return False


def column_names(path: Path, table: str) -> set[str]:
    """A table's columns in lower case, or none if there is no such table."""
    rows = query(path, "SELECT name FROM pragma_table_info(?)", table)
    return {name.lower() for (name,) in rows}


def layer_names(path: Path) -> set[str]:
    return {name for (name,) in query(path, "SELECT table_name FROM gpkg_contents")}


def is_being_edited(path: Path) -> bool:
    """Whether a program has the file open for editing, as SQLite's log beside it shows."""
    logs = [Path(f"{path.resolve()}-{kind}") for kind in ("wal", "journal")]
    if any(log.exists() for log in logs):
        # If the editing program has crashed, reading the file applies its log and removes it.
        with suppress(sqlite3.Error), connect(path, mode="rw") as database:
            database.execute("SELECT count(*) FROM sqlite_master").fetchall()
    wal, journal = logs
    return wal.exists() or (journal.exists() and journal.stat().st_size > 0)


def check_closed(path: Path) -> None:
    if is_being_edited(path):
        raise InputError(f"{path} is open in another program, such as QGIS. Close it there first.")


_NO_CRS = 'LOCAL_CS["Undefined Cartesian SRS"]'
"""GDAL stores this as the GeoPackage standard's own entry for coordinates with no CRS."""


@contextmanager
def _configured() -> Iterator[None]:
    before = {name: pyogrio.get_gdal_config_option(name) for name in _GDAL_OPTIONS}
    pyogrio.set_gdal_config_options(_GDAL_OPTIONS)
    try:
        yield
    finally:
        pyogrio.set_gdal_config_options(before)


def _forget_dropped(path: Path, layer: str) -> None:
    """A layer that was dropped with plain SQL is still registered, and GDAL cannot replace it."""
    if column_names(path, layer) or layer not in layer_names(path):
        return
    with connect(path) as database, database:
        for table in _REGISTRIES:
            if column_names(path, table):
                database.execute(f"DELETE FROM {table} WHERE table_name = ?", [layer])
        database.execute(f"DROP TABLE IF EXISTS {quoted(f'rtree_{layer}_geom')}")


def _check_whole(path: Path, layer: Layer, rows: int, geometry: str) -> None:
    """Raise if a layer is incomplete. GDAL does not report every failure on closing a file."""
    stored = query(path, f"SELECT count(*) FROM {quoted(layer.name)}")
    index = f"rtree_{layer.name}_{geometry}_insert"  # This trigger is made after the index is full.
    indexed = query(path, "SELECT 1 FROM sqlite_master WHERE name = ?", index)
    if stored != [(rows,)] or (layer.geometry_type and not indexed):
        raise OSError(f"the {layer.name} layer was cut short")


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def unused_name(name: str, taken: set[str]) -> str:
    return unused_name(name + "_", taken) if name in taken else name
