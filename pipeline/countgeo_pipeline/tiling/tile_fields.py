"""The fields on one tile, and what each holds. `infer` and `recount` both count through this."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Ints, Mask, Shapes
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.index import ShapeIndex
from countgeo_pipeline.geometry.shapes import transform_shapes
from countgeo_pipeline.geometry.zonal import NUDGE_PX, points_in
from countgeo_pipeline.imagery.grid import Grid
from countgeo_pipeline.tiling.count_map import CountMap

NO_FIELD = -1
_MAX_VERTICES = 256
"""A field with more is clipped to the tile, so that it is cheap to send to a worker."""


@dataclass(frozen=True)
class TileFields:
    rows: Ints
    """The fields' rows in their file, ascending."""
    shapes: Shapes
    """In the grid's pixels, and perhaps clipped."""
    areas_px: Floats
    """Their areas before clipping."""

    @classmethod
    def touching(cls, fields: ShapeIndex, grid: Grid, box: Box) -> "TileFields":
        return cls.touching_each(fields, grid, [box])[0]

    @classmethod
    def touching_each(cls, fields: ShapeIndex, grid: Grid, boxes: list[Box]) -> list["TileFields"]:
        """The fields that touch each box. Many boxes take little longer than one."""
        tree = fields.tree(grid.crs)
        pairs = tree.query(outlines_on_map(boxes, grid), predicate="intersects")
        box_of, rows = pairs[:, np.lexsort(pairs[::-1])]
        distinct, index = np.unique(rows, return_inverse=True)
        shapes = transform_shapes(~grid.transform, tree.geometries[distinct])[index]
        areas_px = shapely.area(shapes)
        detailed = shapely.get_num_coordinates(shapes) > _MAX_VERTICES
        frames = np.array([boxes[at].grown(1).outline for at in box_of[detailed]], object)
        shapes[detailed] = shapely.intersection(shapes[detailed], frames)
        starts = np.searchsorted(box_of, np.arange(len(boxes) + 1)).tolist()
        return [cls(rows[a:b], shapes[a:b], areas_px[a:b]) for a, b in pairwise(starts)]

    def sums(self, count_map: CountMap) -> Floats:
        return count_map.sums(self.shapes, self.areas_px)

    def holding(self, pixels: Floats) -> Ints:
        """(2, n) sorted pairs of indexes: a position on the grid, and a shape that contains it."""
        return points_in(self.shapes, pixels + NUDGE_PX)

    def __getstate__(self) -> dict[str, object]:
        """Serialise all the shapes in one call, which is faster than pickling each."""
        return vars(self) | {"shapes": shapely.to_wkb(self.shapes)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, shapes=shapely.from_wkb(state["shapes"]))


def outlines_on_map(boxes: list[Box], grid: Grid) -> Shapes:
    return transform_shapes(grid.transform, shapely.box(*np.array(boxes).T))


def first_field_rows(point_count: int, hits: Ints, rows: Ints) -> Ints:
    """Each point's first field row, or NO_FIELD. `hits` are (2, n): point, index into `rows`."""
    first = np.full(point_count, NO_FIELD, np.int32)
    is_first = first_hits(hits)
    first[hits[0][is_first]] = rows[hits[1][is_first]]
    return first


def first_hits(hits: Ints) -> Mask:
    """Which of the sorted (2, n) `hits` are the first of their point."""
    is_first = np.ones(hits.shape[1], bool)
    is_first[1:] = hits[0, 1:] != hits[0, :-1]
    return is_first
