"""The `counts` layer: tile sums gathered into one row for each field."""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Floats, Ints, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer
from countgeo_pipeline.output.measures import CountRules
from countgeo_pipeline.tiling.count_map import SUMS
from countgeo_pipeline.tiling.plan import Tile
from countgeo_pipeline.tiling.result import TileResult
from countgeo_pipeline.tiling.survey import Survey

MAX_ROWS = 10_000_000
_BATCH_ROWS = 10_000

log = logging.getLogger("countgeo")


def check_row_limit(fields: int, groups: int) -> None:
    if fields * groups > MAX_ROWS:
        raise InputError(
            f"{fields:,} fields, each in {groups:,} scenes or groups, make more than "
            f"{MAX_ROWS:,} rows. Split the fields, or use --group-by to make fewer groups."
        )


def counts_for(survey: Survey, rules: CountRules) -> "FieldCounts | SceneCounts":
    if not survey.fields:
        return SceneCounts(survey, rules)
    return FieldCounts(
        survey.fields, survey.grouping.column, survey.group_names, survey.field_areas_m2(), rules
    )


class SceneCounts:
    def __init__(self, survey: Survey, rules: CountRules) -> None:
        self._survey, self._rules = survey, rules
        self._rows = {name: index for index, name in enumerate(survey.names)}
        self._sums, self._points = np.zeros((SUMS, len(self._rows))), np.zeros(len(self._rows))

    def add(self, tile: Tile, result: TileResult) -> None:
        rows = [self._rows[tile.scenes[index].name] for index in result.rows]
        self._sums[:, rows] += result.sums
        self._points[rows] += np.bincount(result.hits[1], minlength=len(rows))

    def layer(self) -> Layer:
        survey = self._survey
        shapes, geometry_type = _one_type(survey.footprints())
        labels = {"field_id": pa.nulls(len(shapes), pa.int64()), "scene": pa.array(survey.names)}
        if survey.grouping.column == "group":
            labels["group"] = pa.array(map(survey.grouping.find_name, survey.names), pa.string())
        measures = self._rules.measures(self._sums, self._points, survey.scene_areas_m2())
        table = pa.table(labels | measures | {GEOMETRY: _wkb(shapes)})
        return Layer("counts", [table], geometry_type, survey.crs)


class FieldCounts:
    """Makes a row for each field in each mosaic. `column`, if given, holds the mosaic's name."""

    def __init__(
        self,
        fields: Fields,
        column: str | None,
        groups: list[str],
        areas_m2: Floats,
        rules: CountRules,
    ) -> None:
        check_row_limit(len(fields), len(groups))
        self.fields, self._column, self._areas_m2, self._rules = fields, column, areas_m2, rules
        self._groups = {name: index for index, name in enumerate(groups)}
        self._sums = np.zeros((SUMS, len(fields), len(groups)))
        self._points = np.zeros((len(fields), len(groups)))

    def add(self, tile: Tile, result: TileResult) -> None:
        self.add_sums(tile.mosaic, result.rows, result.sums)
        self.add_points(tile.mosaic, result.rows, result.hits)

    def add_sums(self, mosaic: str, rows: Ints, sums: Floats) -> None:
        self._sums[:, rows, self._groups[mosaic]] += sums

    def add_points(self, mosaic: str, rows: Ints, hits: Ints) -> None:
        self._points[rows, self._groups[mosaic]] += np.bincount(hits[1], minlength=len(rows))

    def layer(self) -> Layer:
        shapes, geometry_type = _one_type(self.fields.stored.shapes)
        return Layer("counts", self._batches(shapes), geometry_type, self.fields.crs)

    def _batches(self, shapes: Shapes) -> Iterator[pa.Table]:
        """Yield the rows in batches: every group repeats each field's shape and columns."""
        groups, attributes = pa.array(list(self._groups)), None
        for start in range(0, self._points.size, _BATCH_ROWS):
            rows = np.arange(start, min(start + _BATCH_ROWS, self._points.size))
            row, group = np.divmod(rows, len(groups))
            ours = {"field_id": self.fields.ids.take(row)}
            if self._column:
                ours[self._column] = groups.take(group)
            ours |= self._rules.measures(
                self._sums[:, row, group], self._points[row, group], self._areas_m2[row]
            )
            if attributes is None:
                attributes = _users_columns(self.fields, list(ours))
            span = slice(row[0], row[-1] + 1)
            columns = {name: column[span].take(row - row[0]) for name, column in attributes.items()}
            yield pa.table(columns | ours | {GEOMETRY: _wkb(shapes[span]).take(row - row[0])})


def _wkb(shapes: Shapes) -> pa.Array:
    return pa.array(shapely.to_wkb(shapes, flavor="iso"), pa.binary())


def _users_columns(fields: Fields, ours: list[str]) -> dict[str, pa.Array]:
    """The fields' own columns. One named like ours, in any letter case, gets a prefix."""
    attributes = fields.stored.attributes
    taken, theirs = set(ours), {name.lower() for name in attributes.column_names}
    columns = {}
    for name, column in zip(attributes.column_names, attributes.columns, strict=True):
        if name.lower() == "field_id" and column.combine_chunks().equals(fields.ids):
            continue
        free = name
        while free.lower() in taken or (free != name and free.lower() in theirs):
            free = f"input_{free}"
        if free != name:
            log.warning("The column %s of %s is written as %s.", name, fields.path, free)
        taken.add(free.lower())
        columns[free] = column
    return columns


def _one_type(shapes: Shapes) -> tuple[Shapes, str]:
    """Convert shapes to one geometry type, as a layer needs, and return them with its name."""
    kinds = shapely.get_type_id(shapes)
    polygon, multi = shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON
    present, flat = set(kinds[kinds >= 0].tolist()), not shapely.has_z(shapes).any()
    if not present <= {polygon, multi}:
        return shapes, "Unknown"
    shapes = shapes.copy() if flat else shapely.force_3d(shapes)
    if multi in present and polygon in present:
        shapes[kinds == polygon] = shapely.multipolygons(shapes[kinds == polygon][:, None])
    return shapes, ("MultiPolygon" if multi in present else "Polygon") + ("" if flat else " Z")
