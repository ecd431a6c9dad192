"""Writing and reading the layers of a GeoPackage."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyogrio
from pyogrio.errors import DataLayerError, DataSourceError

FORMAT_VERSION = 1
GEOMETRY = "countgeo geometry"
"""The name of the WKB column on its way in. No user's column has it."""


@dataclass(frozen=True)
class Layer:
    name: str
    batches: Iterable[pa.Table]
    """At least one, which may be empty."""
    geometry_type: str | None = None
    crs: str | None = None


def write_layer(path: Path, layer: Layer) -> None:
    """Add a layer, or replace the one of that name, taking one batch at a time."""
    failures: list[BaseException] = []

    def stream(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
        try:
            for table in tables:
                yield from table.to_batches()
        except BaseException as error:  # Raised through GDAL, it would lose its type.
            failures.append(error)

    tables = iter(layer.batches)
    first = next(tables)
    taken = {name.lower() for name in first.column_names}
    options = {"FID": _unused("fid", taken), "GEOMETRY_NAME": _unused("geom", taken)}
    try:
        pyogrio.write_arrow(
            pa.RecordBatchReader.from_batches(first.schema, stream(chain([first], tables))),
            path,
            layer=layer.name,
            driver="GPKG",
            geometry_name=GEOMETRY if layer.geometry_type else None,
            geometry_type=layer.geometry_type,
            crs=(layer.crs or _NO_CRS) if layer.geometry_type else None,
            # GDAL before 3.7, which is in many a QGIS, warns about version 1.4.
            dataset_options={"VERSION": "1.3"},
            layer_options=options,
        )
    except (DataSourceError, DataLayerError) as error:
        raise OSError(f"Cannot write the {layer.name} layer in {path.parent}: {error}") from error
    if failures:
        raise failures[0]


def read_settings(path: Path) -> dict[str, str] | None:
    """The `run` layer of a file that countgeo wrote, or None for any other file."""
    try:
        with closing(sqlite3.connect(path)) as database:
            settings = dict(database.execute("SELECT setting, value FROM run"))
    except sqlite3.DatabaseError:
        return None
    return settings if {"format_version", "countgeo_version"} <= set(settings) else None


def read_totals(path: Path) -> tuple[int, int, float, int]:
    """The rows of `counts`, those with no count, the sum of the rest, and the number of points."""
    query = """
        SELECT count(*), count(*) - count("count"), total("count"), (SELECT count(*) FROM points)
        FROM counts
    """
    with closing(sqlite3.connect(path)) as database:
        rows, not_covered, count, points = database.execute(query).fetchone()
    return rows, not_covered, count, points


def digest_layers(path: Path, names: Iterable[str]) -> str:
    """Changes when any row or column of these layers does."""
    digest = hashlib.sha256()
    for name in names:
        try:
            with pyogrio.open_arrow(path, layer=name, use_pyarrow=True) as (_, reader):
                digest.update(repr(reader.schema.names).encode())
                for batch in reader:
                    digest.update(batch.serialize())
        except DataLayerError:
            digest.update(b"missing")
    return digest.hexdigest()


_NO_CRS = 'LOCAL_CS["Undefined Cartesian SRS"]'
"""GDAL stores this as the GeoPackage standard's own entry for coordinates with no CRS."""


def _unused(name: str, taken: set[str]) -> str:
    return _unused(name + "_", taken) if name in taken else name
