"""The `points`, `scenes` and `run` layers."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Floats, Ints
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer
from countgeo_pipeline.output.scene_paths import scene_paths
from countgeo_pipeline.tiling.plan import Tile
from countgeo_pipeline.tiling.result import TileResult
from countgeo_pipeline.tiling.survey import Survey
from countgeo_pipeline.tiling.tile_fields import NO_FIELD, first_field_rows

Results = Iterable[tuple[Tile, TileResult]]

_POINT_WKB = np.dtype([("little_endian", "u1"), ("type", "<u4"), ("xy", "<f8", 2)])


def points_layer(survey: Survey, results: Results) -> Layer:
    ids = survey.fields.ids if survey.fields else pa.array([], pa.int64())
    grouped = survey.grouping.column == "group"
    schema = pa.schema(
        [("scene", pa.string())]
        + [("group", pa.string())] * grouped
        + [(name, pa.float64()) for name in ("col", "row", "score")]
        + [("field_id", ids.type), (GEOMETRY, pa.binary())]
    )

    def batch(tile: Tile, result: TileResult) -> pa.Table:
        xy = np.empty_like(result.pixels)
        for index in np.unique(result.scenes):
            in_scene = result.scenes == index
            xy[in_scene] = tile.scenes[index].to_map(result.pixels[in_scene], survey.crs)
        hits = result.hits if survey.fields else result.hits[:, :0]
        columns = [
            pa.array([scene.name for scene in tile.scenes]).take(result.scenes),
            *[pa.repeat(tile.mosaic, len(xy))] * grouped,
            *result.pixels.T,
            result.scores.astype(np.float64).round(4),
            field_ids(ids, first_field_rows(len(xy), hits, result.rows)),
            points_wkb(xy),
        ]
        return pa.table(columns, schema=schema)

    def batches() -> Iterator[pa.Table]:
        yield schema.empty_table()
        yield from (batch(tile, result) for tile, result in results if len(result.scores))

    return Layer("points", batches(), "Point", survey.crs)


def points_wkb(xy: Floats) -> pa.Array:
    wkb = np.ones(len(xy), _POINT_WKB)
    wkb["xy"] = xy
    buffers = [None, pa.py_buffer(wkb.tobytes())]
    return pa.Array.from_buffers(pa.binary(wkb.itemsize), len(wkb), buffers).cast(pa.binary())


def field_ids(ids: pa.Array, rows: Ints) -> pa.Array:
    return ids.take(pa.array(rows, mask=rows == NO_FIELD))


def scenes_layer(survey: Survey, seconds: Mapping[str, float], out: Path) -> Layer:
    names, paths = survey.names, scene_paths(survey.names, out)
    table = pa.table(
        {
            "scene": names,
            "status": ["failed" if name in survey.errors else "done" for name in names],
            "error": pa.array(map(survey.errors.get, names), pa.string()),
            "resolution_m": pa.array(
                [s and s.resolution_m for s in survey.by_name()], pa.float64()
            ),
            "seconds": [round(seconds.get(name, 0.0), 3) for name in names],
            "relative_path": [path.relative_path for path in paths],
            "absolute_path": [path.absolute_path for path in paths],
            GEOMETRY: pa.array(shapely.to_wkb(survey.footprints()), pa.binary()),
        }
    )
    return Layer("scenes", [table], "Polygon", survey.crs)


def run_layer(settings: Mapping[str, str]) -> Layer:
    return Layer("run", [pa.table({"setting": list(settings), "value": list(settings.values())})])
