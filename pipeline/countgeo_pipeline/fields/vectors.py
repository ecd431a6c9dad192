"""Reading a vector file, whatever its format, with its attributes exactly as stored."""

import json
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from countgeo_pipeline.arrays import Ints, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.datasets import Dataset, VectorLayer, choose_layer
from countgeo_pipeline.geometry.crs import earth_crs
from countgeo_pipeline.imagery.remote import display_name, may_hold_urls

MAX_FEATURES = 20_000_000
_KML_STYLING = ("altitudeMode", "tessellate", "extrude", "visibility", "drawOrder", "icon")


@dataclass(frozen=True)
class Vectors:
    shapes: Shapes
    """The geometries as stored, which may be missing, invalid or three-dimensional."""
    attributes: pa.Table
    crs: str | None


def read_vectors(path: Path, layer: str | None, how_to_choose: str, usual: str = "") -> Vectors:
    """Read the layer named, else the only one. From an output of countgeo, read the `usual` one."""
    if not os.path.exists(path):  # noqa: PTH110 (Path raises for a long URL, and quotes it)
        raise InputError(
            f"{display_name(str(path))} does not exist. Give the path of a local file."
        )
    if path.suffix.lower() == ".vrt" and may_hold_urls(str(path)):  # GDAL would print the URL.
        raise InputError(f"{path} refers to a URL or another VRT. Export it as a GeoPackage.")
    try:
        if path.suffix.lower() in (".parquet", ".geoparquet"):
            return _read_parquet(path)
        return _read_layer(choose_layer(path, layer, how_to_choose, usual))
    except InputError:
        raise
    except (DataSourceError, DataLayerError, OSError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"{path} cannot be read as a vector file ({error}). Export it again as a GeoPackage."
        ) from error


def _read_layer(chosen: VectorLayer) -> Vectors:
    dataset, layer = chosen.dataset, chosen.index
    path, source = dataset.path, dataset.source
    about = pyogrio.read_info(source, layer=layer)
    if about["features"] > MAX_FEATURES:
        raise InputError(f"{path} has more than {MAX_FEATURES:,} features. Split it.")
    if dataset.suffix == ".shp":
        _check_shapefile_length(dataset)
    if about["driver"] == "ESRI Shapefile" and not len(about["fields"]):
        raise InputError(
            f"{path} has no .dbf, which holds a shapefile's attributes. Copy all its files."
        )
    # `raw.read` turns curves into straight edges, and `read_arrow` keeps integers with blanks.
    _, keys, wkb, _ = pyogrio.raw.read(source, layer=layer, columns=[], return_fids=True)
    as_text = {"DATE_AS_STRING": "YES"} if about["driver"] == "GeoJSON" else {}
    _, keyed = pyogrio.read_arrow(
        source, layer=layer, read_geometry=False, return_fids=True, **as_text
    )
    attributes = _in_order(keyed, keys).remove_column(0)
    try:
        attributes.validate(full=True)
    except ValueError:
        raise InputError(
            f"{path} holds text that is not UTF-8. Save it as UTF-8 or, for a shapefile, name its "
            "encoding in a .cpg file beside it, such as CP1252."
        ) from None
    if "KML" in about["driver"]:
        attributes = attributes.drop_columns(
            [name for name in _KML_STYLING if name in attributes.column_names]
        )
    key = about["fid_column"]
    if not key and about["driver"] == "GeoJSON" and _has_feature_ids(dataset):
        key = "id"
    is_row_number = key == "fid" and np.array_equal(keys, np.arange(len(keys)) + 1)
    if key and key not in attributes.column_names and not is_row_number:
        attributes = attributes.add_column(0, key, pa.array(keys))  # A GIS shows it as a column.
    return Vectors(shapely.from_wkb(wkb, on_invalid="fix"), attributes, earth_crs(about["crs"]))


def _in_order(keyed: pa.Table, keys: Ints) -> pa.Table:
    """Reorder the rows so that their first column equals `keys`, the feature ids of the shapes."""
    found = keyed.column(0).to_numpy()
    if np.array_equal(found, keys):
        return keyed
    if not np.array_equal(np.sort(found), np.unique(keys)) or len(found) != len(keys):
        raise OSError("its shapes do not match its rows of attributes")
    return keyed.take(np.argsort(found)[np.argsort(np.argsort(keys))])


def _has_feature_ids(dataset: Dataset) -> bool:
    """Whether a GeoJSON file's features have integer ids. Without them, GDAL counts from 0."""
    return bool(re.search(rb'"id"\s*:\s*\d+\s*[,}]', dataset.head(2**24)[0]))


def _check_shapefile_length(dataset: Dataset) -> None:
    """Raise if a .shp is truncated. GDAL would read the lost rows as having no geometry."""
    header, size = dataset.head(28)
    if size < 2 * int.from_bytes(header[24:], "big"):  # The header gives it in 16-bit words.
        raise OSError("it is cut short")


def _read_parquet(path: Path) -> Vectors:
    import geopandas
    from pyarrow import parquet

    # Given a name, pyarrow would expand a ~, and add a column for a folder such as `year=2024`.
    source = str(path.absolute()) if path.is_dir() else pa.BufferReader(path.read_bytes())
    frame, table = geopandas.read_parquet(source), parquet.read_table(source)
    # GeoPandas leaves out the boxes that serve as a spatial index.
    names = set(frame.reset_index()) - set(frame.select_dtypes("geometry"))
    attributes = {name: _storable(table[name]) for name in table.column_names if name in names}
    no_columns = table.select([]).replace_schema_metadata()
    crs = earth_crs(frame.crs.to_wkt() if frame.crs else None)
    return Vectors(
        frame.geometry.to_numpy(), pa.table(attributes) if attributes else no_columns, crs
    )


def _storable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a column to text if a GeoPackage has no type for it."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _storable(column.cast(kind.value_type))
    if pa.types.is_nested(kind):
        as_text = partial(json.dumps, default=str, ensure_ascii=False)
    elif pa.types.is_null(kind) or pa.types.is_duration(kind) or pa.types.is_time(kind):
        as_text = partial(str)
    else:
        return column
    texts = [None if value is None else as_text(value) for value in column.to_pylist()]
    return pa.chunked_array([texts], pa.string())
