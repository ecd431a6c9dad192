"""Reading a vector file, whatever its format, with its attributes exactly as stored."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from countgeo_pipeline import ground
from countgeo_pipeline.arrays import Shapes
from countgeo_pipeline.errors import InputError

MAX_FEATURES = 20_000_000


@dataclass(frozen=True)
class Vectors:
    shapes: Shapes
    """As stored: they may be missing, invalid or three-dimensional."""
    attributes: pa.Table
    crs: str | None


def read_vectors(path: Path, layer: str | None, layer_option: str, usual: str = "") -> Vectors:
    """Read the layer named, else the only one, else the `usual` one."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        if path.suffix.lower() in (".parquet", ".geoparquet"):
            return _read_parquet(path)
        source = _inside_zip(path) if path.suffix.lower() == ".zip" else str(path)
        names = [name for name, geometry_type in pyogrio.list_layers(source) if geometry_type]
        chosen = layer or (names[0] if len(names) == 1 else usual)
        if not names:
            raise InputError(f"{path} holds no geometry.")
        if chosen not in names:
            raise InputError(
                f"{path} has the layers {', '.join(names)}. Choose one with {layer_option}."
            )
        if pyogrio.read_info(source, layer=chosen)["features"] > MAX_FEATURES:
            raise InputError(f"{path} has more than {MAX_FEATURES:,} features. Split it.")
        meta, table = pyogrio.read_arrow(source, layer=chosen)
        geometry = meta["geometry_name"] or "wkb_geometry"
        wkb = np.array(table[geometry].to_pylist(), dtype=object)
        shapes = shapely.from_wkb(wkb, on_invalid="fix")
    except InputError:
        raise
    except (DataSourceError, DataLayerError, OSError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"{path} cannot be read as a vector file ({error}). Export it again as a GeoPackage."
        ) from error
    return Vectors(shapes, table.drop_columns(geometry), _crs(meta["crs"]))


def _inside_zip(path: Path) -> str:
    """GDAL looks only at the top of an archive, and people zip the folder."""
    import zipfile

    if not zipfile.is_zipfile(path):
        raise OSError("it is not a whole zip archive")
    with zipfile.ZipFile(path) as archive:
        names = [Path(name) for name in archive.namelist()]
    folders = {n.parent for n in names if n.suffix.lower() == ".shp" and n.name[0] != "."}
    return f"/vsizip/{path.absolute() / folders.pop()}" if len(folders) == 1 else str(path)


def _read_parquet(path: Path) -> Vectors:
    import geopandas
    from pyarrow import parquet

    frame = geopandas.read_parquet(path)
    attributes = parquet.read_table(path).drop_columns(frame.geometry.name)
    crs = _crs(frame.crs.to_wkt() if frame.crs else None)
    return Vectors(frame.geometry.to_numpy(), attributes.replace_schema_metadata(), crs)


def _crs(stated: str | None) -> str | None:
    crs = ground.crs_name(stated) if stated else None
    return crs if crs and ground.is_on_earth(crs) else None
