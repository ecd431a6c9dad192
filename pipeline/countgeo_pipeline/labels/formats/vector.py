"""Reading labels from the vector files of a GIS."""

import logging
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Mask, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.vectors import read_vectors
from countgeo_pipeline.labels.annotations import LINE_FAULT, Annotations

_DISSOLVED = (
    "has several separate parts, which could be one object or many. Split it with QGIS's "
    '"Multipart to singleparts", or keep one part for each object'
)
_NO_GEOMETRY = "has attributes but no geometry. Draw it again, or delete its row"

log = logging.getLogger("countgeo")


def read_vector(path: Path, layer: str | None) -> Annotations:
    vectors = read_vectors(path, layer, "Choose one with --labels-layer", usual="points")
    columns = {name.lower(): vectors.attributes[name] for name in vectors.attributes.column_names}
    _check_not_counts(columns.get("count"), path)
    missing = ~shapely.is_geometry(vectors.shapes) | shapely.is_empty(vectors.shapes)
    blank = missing.copy()
    for name in columns.keys() - {"id", "fid"} if missing.any() else ():
        blank &= [value in (None, "") for value in columns[name].to_pylist()]
    if blank.sum() > len(blank) / 2:
        raise InputError(f"{blank.sum()} rows of {path} have no geometry. Draw or delete them.")
    if blank.any():
        log.warning("%s has %d empty rows, which are not objects.", path, blank.sum())

    # Each part of a multi-point is an object. Any other feature is one object.
    is_points = (shapely.get_dimensions(vectors.shapes) == 0) & ~missing
    others = np.flatnonzero(~is_points & ~blank)
    points, of_point = shapely.get_parts(vectors.shapes[is_points], return_index=True)
    shapes = np.concatenate([points, vectors.shapes[others]])
    rows = np.concatenate([np.flatnonzero(is_points)[of_point], others])
    xy, faults = np.full((len(rows), 2), np.nan), np.full(len(rows), "", object)
    centres, at = shapely.get_coordinates(shapely.centroid(shapes), return_index=True)
    xy[at] = centres
    faults[shapely.get_dimensions(shapes) == 1] = LINE_FAULT
    faults[_are_dissolved(shapes)] = _DISSOLVED
    faults[np.isnan(xy[:, 0])] = _NO_GEOMETRY
    named = next((columns[n] for n in ("class", "label", "category") if n in columns), None)
    return Annotations(
        xy,
        "map",
        vectors.crs,
        sizes=np.sqrt(np.nan_to_num(shapely.area(shapes))),
        classes=None if named is None else np.array(named.to_pylist(), str)[rows],
        faults=faults,
    )


def _check_not_counts(column: pa.ChunkedArray | None, path: Path) -> None:
    values = [] if column is None else column.to_pylist()
    if any(isinstance(value, int | float) and value > 1 for value in values):
        raise InputError(
            f"{path} has a count column, so a feature could be one object or many. Pass counted "
            "polygons as --fields with --count-column count, or delete that column."
        )


def _are_dissolved(shapes: Shapes) -> Mask:
    """Which multi-part shapes may be several objects.

    One object may have specks beside it, or be cut in pieces and be no larger than most others.
    """
    dissolved = shapely.get_num_geometries(shapes) > 1
    whole = shapely.area(shapes[~dissolved & (shapely.area(shapes) > 0)])
    usual = np.percentile(whole, 95) if len(whole) > dissolved.sum() else 0
    for at in np.flatnonzero(dissolved):
        areas = shapely.area(shapely.get_parts(shapes[at]))
        has_main_part = areas.all() and areas.max() > 0.9 * areas.sum()
        dissolved[at] = not (has_main_part or shapes[at].convex_hull.area < 1.5 * usual)
    return np.asarray(dissolved)
