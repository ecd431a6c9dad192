"""Cutting a mosaic into tiles. No pixel is read here."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Ints, Mask, Shapes
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.crs import reproject_shapes
from countgeo_pipeline.geometry.shapes import transform_shapes
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.tiling.mosaics import Mosaic

_SWATH_PX = 24_576
"""Tiles go row by row within swaths this wide, so that the row above is still in GDAL's cache."""
_DETAILED = 256
"""A field with more vertices than this is clipped before it is sent with a tile."""


class Areas(Protocol):
    """Polygons to count in, such as fields."""

    def near(self, area: shapely.Geometry, crs: str | None) -> tuple[Ints, Shapes]: ...


@dataclass(frozen=True)
class Tiling:
    """What the network asks of its tiles, in working pixels."""

    scale: Scale
    tile_px: int
    block_px: int
    """Tiles start and end on multiples of this, and ground is kept or skipped in such squares."""
    halo_px: int
    margin_px: int
    """Ground this near a field is kept with it. No point lands further from its query."""


@dataclass(frozen=True)
class TileFields:
    """Fields in the pixels of a grid."""

    rows: Ints
    """Their places in the fields file, ascending."""
    shapes: Shapes
    areas_px: Floats
    """Their whole areas. `shapes` may be clipped."""

    def __getstate__(self) -> dict[str, object]:
        """One call for all the shapes. Pickle would make one for each."""
        return vars(self) | {"shapes": shapely.to_wkb(self.shapes)}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, shapes=shapely.from_wkb(state["shapes"]))


@dataclass(frozen=True)
class Tile:
    """All that a worker needs to count one piece of ground."""

    mosaic: str
    grid: Grid
    box: Box
    scenes: tuple[Scene, ...]
    """Those under the box and its halo, in painting order."""
    counted: tuple[bool, ...]
    """For each scene, whether this is its grid. The others only lend context."""
    zones: TileFields | None

    def wanted_blocks(self, tiling: Tiling) -> Mask:
        """Which of the box's blocks lie within the margin of a field -> (down, across)."""
        down, across = (side // tiling.block_px for side in self.box.shape)
        if self.zones is None:
            return np.ones((down, across), dtype=bool)
        blocks = np.array(self.box.tiles(tiling.block_px)) + tiling.margin_px * np.array(
            [-1, -1, 1, 1]
        )
        tree = shapely.STRtree(shapely.box(*blocks.T))
        touched = tree.query(self.zones.shapes, predicate="intersects")[1]
        return np.isin(np.arange(down * across), touched).reshape(down, across)


def plan_tiles(mosaic: Mosaic, tiling: Tiling, fields: Areas | None) -> Iterator[Tile]:
    """The tiles that cover a mosaic, or only those near a field, in a good order for reading."""
    on_grid: dict[Grid, set[int]] = defaultdict(set)
    for index, scene in enumerate(mosaic.scenes):
        on_grid[Grid.of(scene, tiling.scale)].add(index)
    for grid, members in on_grid.items():
        tiles = _cover(mosaic, grid, members, tiling)
        yield from tiles if fields is None else _near_fields(tiles, grid, tiling, fields)


def _cover(mosaic: Mosaic, grid: Grid, members: set[int], tiling: Tiling) -> list[Tile]:
    boxes: dict[Box, Box] = {}  # Each square of the lattice, and the part of it that has scenes.
    for index in sorted(members):
        scene = mosaic.scenes[index]
        extent = grid.extent(scene).snapped(tiling.block_px)
        squares = extent.tiles(tiling.tile_px)
        if not scene.striped:
            squares.sort(key=lambda square: max(square.left - extent.left, 0) // _SWATH_PX)
        for square in squares:
            part = square & extent
            boxes[square] = boxes.get(square, part) | part

    haloed = _outlines([box.grown(tiling.halo_px) for box in boxes.values()], grid)
    haloed = reproject_shapes(haloed, grid.crs, mosaic.crs)
    tiles = []
    for box, outline in zip(boxes.values(), haloed, strict=True):
        under = sorted(mosaic.footprints.query(outline, predicate="intersects"))
        scenes = tuple(mosaic.scenes[index] for index in under)
        tiles.append(Tile(mosaic.name, grid, box, scenes, tuple(i in members for i in under), None))
    return tiles


def _near_fields(tiles: list[Tile], grid: Grid, tiling: Tiling, fields: Areas) -> Iterator[Tile]:
    reaches = [tile.box.grown(tiling.margin_px) for tile in tiles]
    for tile, reach, outline in zip(tiles, reaches, _outlines(reaches, grid), strict=True):
        rows, shapes = fields.near(outline, grid.crs)
        if len(rows):
            shapes = transform_shapes(~grid.transform, shapes)
            areas_px = shapely.area(shapes)
            detailed = shapely.get_num_coordinates(shapes) > _DETAILED
            shapes[detailed] = shapely.intersection(shapes[detailed], reach.grown(1).outline)
            yield replace(tile, zones=TileFields(rows, shapes, areas_px))


def _outlines(boxes: list[Box], grid: Grid) -> Shapes:
    return transform_shapes(grid.transform, shapely.box(*np.array(boxes).T))
