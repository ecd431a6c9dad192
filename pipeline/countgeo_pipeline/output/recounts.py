"""An output's count map and points, summed again over other fields."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Floats, Ints
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.crs import areas_m2, reproject, reproject_shapes
from countgeo_pipeline.output.count_maps import BATCH_TILES
from countgeo_pipeline.output.counts import FieldCounts
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer
from countgeo_pipeline.output.layers import field_ids
from countgeo_pipeline.output.point_layer import points_wkb
from countgeo_pipeline.output.reader import Output, PointRows
from countgeo_pipeline.output.scene_paths import moved
from countgeo_pipeline.tiling.tile_fields import NO_FIELD, TileFields, first_field_rows


def placed_on(source: Output, fields: Fields) -> Fields:
    """Return the fields ready to use with an output. Refuse them if they miss its scenes."""
    if not source.crs:  # Fields drawn over an image with no CRS are in its pixels.
        fields = replace(fields, crs=None)
    fields.check_meets(source.footprints, source.crs, source.path)
    return fields


def recounted_layers(source: Output, fields: Fields, out: Path) -> list[Layer]:
    column, rules = source.grouping.column, source.settings.rules
    counts = FieldCounts(fields, column, source.groups, _areas_m2(source, fields), rules)
    for (mosaic, grid, box), count_map in source.count_maps():
        if len((on_tile := TileFields.touching(fields, grid, box)).rows):
            counts.add_sums(mosaic, on_tile.rows, on_tile.sums(count_map))
    first_rows = [_add_points(source, points, counts) for points in source.points()]
    return [
        counts.layer(),
        Layer("points", _points(source, fields, first_rows), "Point", fields.crs),
        Layer("scenes", [_scenes(source, fields.crs, out)], "Polygon", fields.crs),
        Layer("count_map", source.batches("count_map", batch_size=BATCH_TILES)),
    ]


def _areas_m2(source: Output, fields: Fields) -> Floats:
    if fields.crs:
        return areas_m2(fields.shapes, fields.crs)
    return np.asarray(shapely.area(fields.shapes) * (source.settings.unit_area_m2 or np.nan))


def _add_points(source: Output, points: PointRows, counts: FieldCounts) -> Ints:
    """Add a batch of points to the counts, and return the first field that holds each."""
    first_rows = np.full(len(points.xy), NO_FIELD, np.int32)
    for index in np.unique(points.mosaics):
        mosaic, in_mosaic = source.groups[index], points.mosaics == index
        if grid := source.grids.get(mosaic):
            pixels = grid.from_map(points.xy[in_mosaic], source.crs)
            around = Box.around(*pixels.min(axis=0), *pixels.max(axis=0)).grown(1)
            near = TileFields.touching(counts.fields, grid, around)
            hits = near.holding(pixels)
            counts.add_points(mosaic, near.rows, hits)
            first_rows[in_mosaic] = first_field_rows(len(pixels), hits, near.rows)
    return first_rows


def _points(source: Output, fields: Fields, first_rows: list[Ints]) -> Iterator[pa.Table]:
    for points, rows in zip(source.points(), first_rows, strict=True):
        yield _with_columns(
            points.table,
            {
                "field_id": field_ids(fields.ids, rows),
                GEOMETRY: points_wkb(reproject(points.xy, source.crs, fields.crs)),
            },
        )


def _scenes(source: Output, crs: str | None, out: Path) -> pa.Table:
    footprints, opened = source.footprints.copy(), shapely.is_geometry(source.footprints)
    footprints[opened] = reproject_shapes(footprints[opened], source.crs, crs)
    paths = [moved(scene.path, source.path, out) for scene in source.scenes]
    return _with_columns(
        pa.concat_tables(source.batches("scenes")),
        {
            "relative_path": pa.array(path.relative_path for path in paths),
            GEOMETRY: pa.array(shapely.to_wkb(footprints), pa.binary()),
        },
    )


def _with_columns(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)
