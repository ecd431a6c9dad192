"""Cutting a mosaic into tiles. No pixel is read here."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import shapely

from countgeo_pipeline.arrays import Mask, Shapes
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.crs import reproject_shapes
from countgeo_pipeline.geometry.index import ShapeIndex
from countgeo_pipeline.geometry.shapes import transform_shapes
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.tiling.mosaics import Mosaic
from countgeo_pipeline.tiling.tile_fields import TileFields

_SWATH_PX = 24_576
"""Tiles go row by row within swaths this wide, so that the row above is still in GDAL's cache."""


@dataclass(frozen=True)
class Tiling:
    """What the network asks of its tiles, in working pixels."""

    scale: Scale
    tile_px: int
    block_px: int
    """Tiles start and end on multiples of this. A block that is far from every field is skipped."""
    halo_px: int
    """The border that is read around a tile, so that the network sees across its edges."""
    margin_px: int
    """Pixels this near a field are counted too, since a query there can put a point inside it."""


@dataclass(frozen=True)
class Tile:
    """All that a worker needs to count one rectangle of a mosaic."""

    mosaic: str
    grid: Grid
    box: Box
    scenes: tuple[Scene, ...]
    """Those under the box and its halo. Where they overlap, the last is on top."""
    counted: tuple[bool, ...]
    """For each scene, whether it is counted on this grid, or only read as context."""
    fields: TileFields | None = None
    """The fields near the tile. To save memory, they are set only while it is counted."""

    def with_fields(self, fields: ShapeIndex | None, tiling: Tiling) -> "Tile":
        reach = self.box.grown(tiling.margin_px)
        return (
            replace(self, fields=TileFields.touching(fields, self.grid, reach)) if fields else self
        )

    def wanted_blocks(self, tiling: Tiling) -> Mask:
        """Which of the box's blocks lie within the margin of a field -> (down, across)."""
        down, across = (side // tiling.block_px for side in self.box.shape)
        if self.fields is None:
            return np.ones((down, across), dtype=bool)
        blocks = np.array(self.box.tiles(tiling.block_px)) + tiling.margin_px * np.array(
            [-1, -1, 1, 1]
        )
        tree = shapely.STRtree(shapely.box(*blocks.T))
        touched = tree.query(self.fields.shapes, predicate="intersects")[1]
        return np.isin(np.arange(down * across), touched).reshape(down, across)


def plan_tiles(mosaic: Mosaic, tiling: Tiling, fields: ShapeIndex | None) -> Iterator[Tile]:
    """The tiles that cover a mosaic, or only those near a field, in a good order for reading."""
    on_grid: dict[Grid, set[int]] = defaultdict(set)
    for index, scene in enumerate(mosaic.scenes):
        on_grid[Grid.of(scene, tiling.scale)].add(index)
    for grid, members in on_grid.items():
        tiles = _cover(mosaic, grid, members, tiling)
        if fields is not None:
            reaches = _outlines([tile.box.grown(tiling.margin_px) for tile in tiles], grid)
            near = fields.tree(grid.crs).query(reaches, predicate="intersects")[0]
            tiles = [tiles[index] for index in np.unique(near)]
        yield from tiles


def _cover(mosaic: Mosaic, grid: Grid, members: set[int], tiling: Tiling) -> list[Tile]:
    boxes: dict[Box, Box] = {}  # Each whole tile, and the part of it that the scenes cover.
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
        tiles.append(Tile(mosaic.name, grid, box, scenes, tuple(i in members for i in under)))
    return tiles


def _outlines(boxes: list[Box], grid: Grid) -> Shapes:
    return transform_shapes(grid.transform, shapely.box(*np.array(boxes).T))
