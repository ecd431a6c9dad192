"""The `counts` layer as CSV and as GeoParquet."""

import codecs
import json
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv
from pyproj import CRS

from countgeo_pipeline.output.geopackage import GEOMETRY, unused_name
from countgeo_pipeline.output.reader import Output

# A spreadsheet that expects semicolons starts a cell after each, and a row after each line break,
# whatever the quotes.
_SIGN = r"[\s\x{22}]*[=+\-@]"
_FORMULA = rf"(^|;)({_SIGN}|[\t\r])|(\r?\n|\r)({_SIGN})"
_COUNTS = ("count", "gsp_count", "count_low", "count_high")
_NUMBER = r"^[+-]?\d+(\.\d+)?$"


def write_csv(source: Output, path: Path) -> None:
    with path.open("wb") as file:
        file.write(codecs.BOM_UTF8)  # Excel needs this mark to read the file as UTF-8.
        for index, table in enumerate(source.batches("counts")):
            table = _rounded(table.drop_columns(GEOMETRY))
            names = _escape_formulas(pa.array(table.column_names)).to_pylist()
            cells = pa.table([_escape_formulas(column) for column in table.columns], names=names)
            csv.write_csv(cells, file, csv.WriteOptions(include_header=not index))


def _rounded(table: pa.Table) -> pa.Table:
    """Give the counts two decimals. A user's column never has one of these names."""
    for index, column in enumerate(table.schema):
        if column.name in _COUNTS and pa.types.is_floating(column.type):
            table = table.set_column(index, column.name, table[index].cast(pa.decimal128(38, 2)))
    return table


def _escape_formulas(column: pa.Array) -> pa.Array:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    if isinstance(column.type, pa.BaseExtensionType):  # JSON, as GeoJSON's lists and objects are.
        column = column.cast(column.type.storage_type)
    if pa.types.is_binary(column.type):
        return pa.array([None if v is None else v.hex() for v in column.to_pylist()], pa.string())
    if not pa.types.is_string(column.type):
        return column
    escaped = pc.replace_substring_regex(column, _FORMULA, r"\1\3'\2\4")
    return pc.if_else(pc.match_substring_regex(column, _NUMBER), column, escaped)


def write_parquet(source: Output, path: Path) -> None:
    from pyarrow import parquet  # It is slow to import, and few runs need it.

    tables = source.batches("counts")
    first = next(tables)
    geometry = unused_name("geometry", {name.lower() for name in first.column_names})
    # A missing `crs` would mean longitude and latitude. No types listed means any.
    crs = CRS(source.crs).to_json_dict() if source.crs else None
    about: dict[str, object] = {"encoding": "WKB", "geometry_types": [], "crs": crs}
    geo = {"version": "1.1.0", "primary_column": geometry, "columns": {geometry: about}}
    schema = pa.schema(
        [
            (geometry if field.name == GEOMETRY else field.name, field.type)
            for field in first.schema
        ],
        metadata={"geo": json.dumps(geo)},
    )
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        for table in chain([first], tables):
            writer.write_table(pa.table(table.columns, schema=schema))
