"""An output's count map and points, summed again over other fields."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Floats, Ints
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.geometry.crs import areas_m2, reproject, reproject_shapes
from countgeo_pipeline.geometry.shapes import transform_shapes
from countgeo_pipeline.geometry.zonal import NUDGE_PX, points_in
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.output.count_maps import BATCH_TILES
from countgeo_pipeline.output.counts import FieldCounts
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer
from countgeo_pipeline.output.layers import field_ids, points_wkb
from countgeo_pipeline.output.reader import Output, Points
from countgeo_pipeline.output.scene_paths import moved
from countgeo_pipeline.tiling.result import first_rows


def placed_on(source: Output, fields: Fields) -> Fields:
    """The fields as they lie on an output's scenes, or a refusal if they do not."""
    if not source.crs:  # Drawn over a plain image, they are in its pixels.
        fields = replace(fields, crs=None)
    fields.check_meets(source.footprints, source.crs, source.path)
    return fields


def recounted_layers(source: Output, fields: Fields, out: Path) -> list[Layer]:
    counts = FieldCounts(
        fields, source.grouping.column, source.groups, _areas_m2(source, fields), source.rules
    )
    grids: dict[str, Grid] = {}
    for (mosaic, grid, box), count_map in source.count_maps():
        grids.setdefault(mosaic, grid)
        outline = transform_shapes(grid.transform, np.array([box.outline]))[0]
        rows, shapes = fields.near(outline, grid.crs)
        if len(rows):
            shapes = transform_shapes(~grid.transform, shapes)
            counts.add_sums(mosaic, rows, count_map.sums(shapes, shapely.area(shapes)))
    holders = [_place_points(source, points, grids, counts) for points in source.points()]
    return [
        counts.layer(),
        Layer("points", _points(source, fields, holders), "Point", fields.crs),
        Layer("scenes", [_scenes(source, fields.crs, out)], "Polygon", fields.crs),
        Layer("count_map", source.batches("count_map", batch_size=BATCH_TILES)),
    ]


def _areas_m2(source: Output, fields: Fields) -> Floats:
    if fields.crs:
        return areas_m2(fields.shapes, fields.crs)
    return np.asarray(shapely.area(fields.shapes) * float(source.settings["unit_area_m2"] or "nan"))


def _place_points(
    source: Output, points: Points, grids: dict[str, Grid], counts: FieldCounts
) -> Ints:
    """Add a batch of points to the counts, and return the first field that holds each."""
    holders = first_rows(len(points.xy), *np.empty((2, 0), np.intp))
    for index in np.unique(points.mosaics):
        mosaic, its = source.groups[index], np.flatnonzero(points.mosaics == index)
        if grid := grids.get(mosaic):
            nudge = np.reshape(grid.transform[:6], (2, 3))[:, :2] @ NUDGE_PX
            xy = reproject(points.xy[its], source.crs, grid.crs) + nudge
            around = shapely.box(*xy.min(axis=0) - 1e-9, *xy.max(axis=0) + 1e-9)
            rows, shapes = counts.fields.near(around, grid.crs)
            point, shape = points_in(shapes, xy)
            counts.add_points(mosaic, rows, np.bincount(shape, minlength=len(rows)))
            holders[its] = first_rows(len(its), point, rows[shape])
    return holders


def _points(source: Output, fields: Fields, holders: list[Ints]) -> Iterator[pa.Table]:
    for points, rows in zip(source.points(), holders, strict=True):
        yield _with(
            points.table,
            {
                "field_id": field_ids(fields.ids, rows),
                GEOMETRY: points_wkb(reproject(points.xy, source.crs, fields.crs)),
            },
        )


def _scenes(source: Output, crs: str | None, out: Path) -> pa.Table:
    footprints, opened = source.footprints.copy(), shapely.is_geometry(source.footprints)
    footprints[opened] = reproject_shapes(footprints[opened], source.crs, crs)
    places = [moved(place, source.path, out) for place in source.places]
    return _with(
        source.scenes,
        {
            "relative_path": pa.array(place.relative_path for place in places),
            GEOMETRY: pa.array(shapely.to_wkb(footprints), pa.binary()),
        },
    )


def _with(table: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)
