"""The `counts` layer: tile sums gathered into one row for each field."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import shapely

from countgeo_pipeline.arrays import Floats, Ints, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields import Fields
from countgeo_pipeline.output.geopackage import GEOMETRY, Layer
from countgeo_pipeline.plan import Tile
from countgeo_pipeline.survey import Survey
from countgeo_pipeline.tally import Tally

MAX_ROWS = 10_000_000
_BATCH_ROWS = 10_000
_RESERVED = ("count_low", "count_high", "flag")

log = logging.getLogger("countgeo")


@dataclass(frozen=True)
class Blend:
    """Which heads ran, and how `count` is made from them."""

    gsp: bool
    pet: bool
    gsp_weight: float

    @property
    def weight(self) -> float:
        return self.gsp_weight if self.gsp and self.pet else float(self.gsp)

    def __str__(self) -> str:
        blend = f"{self.weight:g} x gsp_count + {1 - self.weight:g} x point_count"
        return {1.0: "gsp_count", 0.0: "point_count"}.get(self.weight, blend)

    def count(self, gsp_counts: Floats, point_counts: Floats) -> Floats:
        return self.weight * gsp_counts + (1 - self.weight) * point_counts


def check_row_limit(survey: Survey) -> None:
    if survey.fields and len(survey.fields) * len(survey.group_names) > MAX_ROWS:
        raise InputError(
            f"{len(survey.fields):,} fields, each in {len(survey.group_names):,} scenes or groups, "
            f"make more than {MAX_ROWS:,} rows. Use --group-by to make fewer groups."
        )


class Counts:
    def __init__(self, survey: Survey, blend: Blend) -> None:
        self._survey = survey
        self._blend = blend
        self._scenes = {name: index for index, name in enumerate(survey.names)}
        self._groups = {name: index for index, name in enumerate(survey.group_names)}
        rows = len(survey.fields) * len(self._groups) if survey.fields else len(self._scenes)
        self._gsp, self._points, self._coverage = np.zeros((3, rows))

    def add(self, tile: Tile, tally: Tally) -> None:
        rows: Ints
        if self._survey.fields:
            rows = tally.rows * len(self._groups) + self._groups[tile.mosaic]
        else:
            rows = np.array([self._scenes[tile.scenes[index].name] for index in tally.rows])
        self._gsp[rows] += tally.gsp_counts
        self._points[rows] += tally.point_counts
        self._coverage[rows] += tally.coverages

    def layer(self) -> Layer:
        survey = self._survey
        shapes = survey.fields.stored.shapes if survey.fields else survey.footprints()
        shapes, geometry_type = _one_type(shapes)
        batches = self._by_field(survey.fields, shapes) if survey.fields else self._by_scene(shapes)
        return Layer("counts", batches, geometry_type, survey.crs)

    def _by_scene(self, shapes: Shapes) -> Iterator[pa.Table]:
        survey = self._survey
        labels = {"field_id": pa.nulls(len(shapes), pa.int64()), "scene": pa.array(survey.names)}
        if survey.grouping.column == "group":
            labels["group"] = pa.array(map(survey.grouping.find_name, survey.names), pa.string())
        measures = self._measures(np.arange(len(shapes)), survey.scene_areas_m2())
        yield pa.table(labels | measures | {GEOMETRY: _wkb(shapes)})

    def _by_field(self, fields: Fields, shapes: Shapes) -> Iterator[pa.Table]:
        """In batches, since every group repeats each field's shape and columns."""
        survey = self._survey
        groups, areas_m2 = pa.array(survey.group_names), survey.field_areas_m2()
        theirs = None
        for start in range(0, len(self._gsp), _BATCH_ROWS):
            rows = np.arange(start, min(start + _BATCH_ROWS, len(self._gsp)))
            row, group = np.divmod(rows, len(groups))
            ours = {"field_id": fields.ids.take(row)}
            if survey.grouping.column:
                ours[survey.grouping.column] = groups.take(group)
            ours |= self._measures(rows, areas_m2[row])
            if theirs is None:
                theirs = _users_columns(fields, [*ours, *_RESERVED])
            span = slice(row[0], row[-1] + 1)
            columns = {name: column[span].take(row - row[0]) for name, column in theirs.items()}
            yield pa.table(columns | ours | {GEOMETRY: _wkb(shapes[span]).take(row - row[0])})

    def _measures(self, rows: Ints, areas_m2: Floats) -> dict[str, pa.Array]:
        covered, points = self._coverage[rows], self._points[rows]
        # Rounding leaves a hair's breadth where a field only touches the imagery, or fills it.
        unseen = covered < 1e-6
        coverage = np.select([unseen, covered > 0.9999], [0, 1], covered)
        gsp = self._gsp[rows].round(9) + 0.0
        count = self._blend.count(gsp, points)
        with np.errstate(divide="ignore", invalid="ignore"):
            per_m2 = count / (areas_m2 * coverage)
        return {
            "count": pa.array(count, mask=unseen),
            "gsp_count": pa.array(gsp, mask=unseen | (not self._blend.gsp)),
            "point_count": pa.array(points.astype(np.int64), mask=unseen | (not self._blend.pet)),
            "area_m2": pa.array(areas_m2, mask=~np.isfinite(areas_m2)),
            "count_per_m2": pa.array(per_m2, mask=~np.isfinite(per_m2)),
            "coverage": pa.array(coverage),
        }


def _wkb(shapes: Shapes) -> pa.Array:
    return pa.array(shapely.to_wkb(shapes, flavor="iso"), pa.binary())


def _users_columns(fields: Fields, ours: list[str]) -> dict[str, pa.Array]:
    """The user's columns. SQLite ignores letter case, so one that clashes gets a prefix."""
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
    """A layer has one geometry type. Among multi-polygons, a polygon becomes one of one part."""
    kinds = shapely.get_type_id(shapes)
    polygon, multi = shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON
    present, flat = set(kinds[kinds >= 0].tolist()), not shapely.has_z(shapes).any()
    if not present <= {polygon, multi}:
        return shapes, "Unknown"
    shapes = shapes.copy() if flat else shapely.force_3d(shapes)
    if multi in present and polygon in present:
        shapes[kinds == polygon] = shapely.multipolygons(shapes[kinds == polygon][:, None])
    return shapes, ("MultiPolygon" if multi in present else "Polygon") + ("" if flat else " Z")
