"""The rows and shapes of the counts, packed small for the page's script."""

import base64
import gzip
import math
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import shapely

from countgeo.reporting.results import Results
from countgeo_pipeline.arrays import Floats, Ints, Shapes
from countgeo_pipeline.geometry.crs import metres_per_unit

_MEASURES = {
    "count": 1,
    "count_low": 1,
    "count_high": 1,
    "gsp_count": 1,
    "point_count": 0,
    "coverage": 3,
    "area_m2": None,
    "count_per_m2": None,
}
"""The decimals to keep. None keeps three digits of a typical value."""
_USERS_BYTES = 2**20
"""The most compressed bytes for the user's own columns. A column that does not fit is left out."""
_MAX_TEXT = 200
_DETAIL = 60
"""Vertices are rounded to a small field's side divided by this number."""
_SPARE_VERTICES = 300_000
"""Shapes are simplified until they have at most six vertices each, plus this many in all."""


def pack(results: Results) -> tuple[str, list[str]]:
    """Gzipped JSON in base 64, and the names of the columns that had to be left out."""
    columns, left_out = _columns(results)
    data = {
        "columns": columns,
        "name": results.name_column,
        "group": results.group_column,
        "map": _map(results),
    }
    return base64.b64encode(_compressed(data)).decode(), left_out


def _compressed(data: object) -> bytes:
    return gzip.compress(msgspec.json.encode(data), 5, mtime=0)


def _columns(results: Results) -> tuple[list[dict[str, Any]], list[str]]:
    table = results.counts.attributes
    keys = [name for name in (results.name_column, results.group_column) if name]
    columns = [_column(name, table[name]) for name in keys]
    columns += [_measure(name, results) for name in _MEASURES if results.has(name)]
    if any(results.flags):
        columns.insert(len(keys) + 1, _column("flag", pa.chunked_array([results.flags])))
    left_out, room = [], _USERS_BYTES
    for name in table.column_names:
        if name in (*keys, *_MEASURES, "flag") or not results.has(name):
            continue
        column = None if pa.types.is_binary(table[name].type) else _column(name, table[name])
        if column and (size := len(_compressed(column))) <= room:
            columns.append(column)
            room -= size
        else:
            left_out.append(name)
    return columns, left_out


def _measure(name: str, results: Results) -> dict[str, Any]:
    values, decimals = results.numbers(name), _MEASURES[name]
    if decimals is None:
        typical = np.median(values[values > 0]) if (values > 0).any() else 1
        decimals = max(2 - math.floor(math.log10(typical)), 0)
    return {"name": name, "decimals": decimals, "values": values.round(decimals).tolist()}


def _column(name: str, column: pa.ChunkedArray) -> dict[str, Any]:
    values = column.to_pylist()
    # JavaScript would round a longer integer, and so show another parcel's number.
    is_exact = pa.types.is_integer(column.type) and all(abs(v or 0) < 2**53 for v in values)
    if is_exact or pa.types.is_floating(column.type):
        return {"name": name, "values": values}
    return {"name": name, "text": True, "values": [_text(value) for value in values]}


def _text(value: object) -> str | None:
    if value is None:
        return None
    text = str(value)
    return text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "\N{HORIZONTAL ELLIPSIS}"


def _map(results: Results) -> dict[str, Any]:
    """The map's data. Each field's shape is stored once, however many groups there are."""
    shapes, shape_of = results.counts.shapes, np.arange(len(results))
    if results.group_column and results.has_fields:
        ids = results.counts.attributes["field_id"].combine_chunks()
        shape_of = ids.dictionary_encode(null_encoding="encode").indices.to_numpy()
        shapes = shapes[np.unique(shape_of, return_index=True)[1]]
    footprints = results.output.footprints
    if not results.has_fields:
        footprints = footprints[:0]
        if not results.crs:
            shapes = _side_by_side(shapes)
    if not (shapely.area(shapes) > 0).any():
        shapes = np.array([shapely.Polygon()] * len(shapes))
        return {"shapeOf": [], "fields": _rings(shapes), "scenes": _rings(shapes[:0]), "step": 1}

    # In metres, with y downwards as on a screen.
    origin = np.reshape(shapes[(shapely.area(shapes) > 0).argmax()].bounds, (2, 2))[0]
    units = metres_per_unit(results.crs, *origin) if results.crs else (1, 1)
    shapes, footprints = (
        shapely.transform(some, lambda xy: (xy - origin) * units * (1, -1))
        for some in (shapes, footprints)
    )
    areas = shapely.area(shapes)
    step = math.sqrt(np.percentile(areas[areas > 0], 10)) / _DETAIL
    shapes, step = _simplified(shapes, step)
    return {
        "shapeOf": np.diff(shape_of, prepend=0).tolist(),
        "fields": _rings(shapes, step),
        "scenes": _rings(shapely.simplify(footprints, step), step),
        "step": step,
        "unit": "m" if results.crs else None,
    }


def _side_by_side(frames: Shapes) -> Shapes:
    """Lay images with no CRS out in a grid. They all start at the origin, and would overlap."""
    bounds = np.nan_to_num(shapely.bounds(frames))
    sizes = bounds[:, 2:] - bounds[:, :2]
    down, across = np.divmod(np.arange(len(frames)), math.ceil(math.sqrt(2 * len(frames))))
    x, y = (np.column_stack([across, -down]) * sizes.max(axis=0) * 1.08).T
    return np.asarray(shapely.box(x, y - sizes[:, 1], x + sizes[:, 0], y))


def _simplified(shapes: Shapes, step: float) -> tuple[Shapes, float]:
    """Simplify shapes to fit the vertex budget. Returns them with the step to round them to."""
    vertices = shapely.get_num_coordinates(shapes)
    if len(shapes) < 10_000 and vertices.sum() < _SPARE_VERTICES:
        return shapes, step / 10
    shapes, sides = shapes.copy(), np.sqrt(shapely.area(shapes))
    for detail in (_DETAIL, _DETAIL / 3, _DETAIL / 10):
        detailed = (vertices > 5) & (sides > 0)
        simple = shapely.simplify(
            shapes[detailed], sides[detailed] / detail, preserve_topology=False
        )
        shapes[detailed] = np.where(shapely.is_empty(simple), shapes[detailed], simple)
        vertices = shapely.get_num_coordinates(shapes)
        if vertices.sum() <= _SPARE_VERTICES + 6 * len(shapes):
            break
    return shapes, step


def _rings(shapes: Shapes, step: float = 1) -> dict[str, list[int]]:
    """Each shape's rings, each ring's vertices, and each vertex as whole steps from the last."""
    parts, owners = shapely.get_parts(shapes, return_index=True)
    rings, in_parts = shapely.get_rings(parts, return_index=True)
    sizes: Ints = shapely.get_num_coordinates(rings)
    xy: Floats = np.delete(shapely.get_coordinates(rings), sizes.cumsum()[sizes > 0] - 1, axis=0)
    return {
        "rings": np.bincount(owners[in_parts], minlength=len(shapes)).tolist(),
        "sizes": np.maximum(sizes - 1, 0).tolist(),
        "moves": np.diff((xy / step).round().astype(np.int64), axis=0, prepend=0).ravel().tolist(),
    }
