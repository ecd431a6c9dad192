"""The `points`, `scenes` and `run` layers."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Floats, Ints
from countgeo_pipeline.geometry.points import Points
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer
from countgeo_pipeline.output.point_layer import points_wkb
from countgeo_pipeline.output.scene_paths import scene_paths
from countgeo_pipeline.tiling.plan import Tile
from countgeo_pipeline.tiling.result import TileResult
from countgeo_pipeline.tiling.survey import Survey
from countgeo_pipeline.tiling.tile_fields import NO_FIELD, first_field_rows

Results = Iterable[tuple[Tile, TileResult]]

_BATCH_POINTS = 16_384
_BATCH_TILES = 32


def points_layer(survey: Survey, results: Results) -> Layer:
    ids = survey.fields.ids if survey.fields else pa.array([], pa.int64())
    grouped = survey.grouping.column == "group"
    schema = pa.schema(
        [("scene", pa.string())]
        + [("group", pa.string())] * grouped
        + [(name, pa.float64()) for name in ("col", "row", "score")]
        + [("field_id", ids.type), (GEOMETRY, pa.binary())]
    )

    def batch(tiles: list[tuple[Tile, TileResult]]) -> pa.Table:
        scenes: list[Scene] = []
        mosaics, indexes, field_rows = [], [], []
        for tile, result in tiles:
            indexes.append(result.scenes + len(scenes))
            scenes += tile.scenes
            mosaics += [tile.mosaic] * len(tile.scenes)
            hits = result.hits if survey.fields else result.hits[:, :0]
            field_rows.append(first_field_rows(len(result.scores), hits, result.rows))
        index = np.concatenate(indexes)
        points = Points.concatenate(result.points for _, result in tiles)
        columns = [
            pa.array([scene.name for scene in scenes]).take(index),
            *([pa.array(mosaics).take(index)] if grouped else []),
            *points.xy.T,
            points.scores.round(4),
            field_ids(ids, np.concatenate(field_rows)),
            points_wkb(_on_map(points.xy, scenes, index, survey.crs)),
        ]
        return pa.table(columns, schema=schema)

    batches = chain([schema.empty_table()], map(batch, _gathered(results)))
    return Layer("points", batches, "Point", survey.crs)


def _gathered(results: Results) -> Iterator[list[tuple[Tile, TileResult]]]:
    """The tiles that have points, several at a time, since each batch has a fixed cost."""
    tiles, points = [], 0
    for tile, result in results:
        if len(result.scores):
            tiles.append((tile, result))
            points += len(result.scores)
        if points >= _BATCH_POINTS or len(tiles) == _BATCH_TILES:
            yield tiles
            tiles, points = [], 0
    if tiles:
        yield tiles


def _on_map(pixels: Floats, scenes: list[Scene], index: Ints, crs: str | None) -> Floats:
    """Map coordinates of positions that are each in the pixels of `scenes[index]`."""
    if all(scene is scenes[0] for scene in scenes):
        return scenes[0].to_map(pixels, crs)
    xy = np.empty_like(pixels)
    for at in np.unique(index):
        its = np.flatnonzero(index == at)
        xy[its] = scenes[at].to_map(pixels[its], crs)
    return xy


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
