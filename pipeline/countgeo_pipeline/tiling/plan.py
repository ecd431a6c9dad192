"""Cutting a mosaic into tiles. No pixel is read here."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice

import numpy as np
import shapely

from countgeo_pipeline.arrays import Mask
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.crs import reproject_shapes
from countgeo_pipeline.geometry.index import ShapeIndex
from countgeo_pipeline.imagery.grid import Grid, Scale
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.tiling.mosaics import Mosaic
from countgeo_pipeline.tiling.tile_fields import TileFields, outlines_on_map

_SWATH_PX = 24_576
"""Tiles go row by row within swaths this wide, so that the row above is still in GDAL's cache."""
_LOOKUP_TILES = 64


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
        return next(with_fields([self], fields, tiling))

    def wanted_blocks(self, tiling: Tiling) -> Mask:
        """Which of the box's blocks lie within the margin of a field -> (down, across)."""
        down, across = (side // tiling.block_px for side in self.box.shape)
        if self.fields is None:
            return np.ones((down, across), dtype=bool)
        rows, cols = np.divmod(np.arange(down * across), across)
        left, top = self.box.left + cols * tiling.block_px, self.box.top + rows * tiling.block_px
        near, far = tiling.margin_px, tiling.block_px + tiling.margin_px
        tree = shapely.STRtree(shapely.box(left - near, top - near, left + far, top + far))
        wanted = np.zeros(down * across, bool)
        wanted[tree.query(self.fields.shapes, predicate="intersects")[1]] = True
        return wanted.reshape(down, across)


def with_fields(tiles: Iterable[Tile], fields: ShapeIndex | None, tiling: Tiling) -> Iterator[Tile]:
    """Yield the tiles with their fields set, which are found for several tiles at once."""
    if not fields:
        yield from tiles
        return
    for grid, on_grid in groupby(tiles, lambda tile: tile.grid):
        while batch := list(islice(on_grid, _LOOKUP_TILES)):
            reaches = [tile.box.grown(tiling.margin_px) for tile in batch]
            for tile, near in zip(
                batch, TileFields.touching_each(fields, grid, reaches), strict=True
            ):
                yield replace(tile, fields=near)


def plan_tiles(mosaic: Mosaic, tiling: Tiling, fields: ShapeIndex | None) -> Iterator[Tile]:
    """The tiles that cover a mosaic, or only those near a field, in a good order for reading."""
    on_grid: dict[Grid, set[int]] = defaultdict(set)
    for index, scene in enumerate(mosaic.scenes):
        on_grid[Grid.of(scene, tiling.scale)].add(index)
    for grid, members in on_grid.items():
        tiles = _cover(mosaic, grid, members, tiling)
        if fields is not None:
            reaches = outlines_on_map([tile.box.grown(tiling.margin_px) for tile in tiles], grid)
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

    haloed = outlines_on_map([box.grown(tiling.halo_px) for box in boxes.values()], grid)
    haloed = reproject_shapes(haloed, grid.crs, mosaic.crs)
    scenes_under: list[list[int]] = [[] for _ in boxes]
    for at, index in sorted(mosaic.footprints.query(haloed, predicate="intersects").T.tolist()):
        scenes_under[at].append(index)
    tiles = []
    for box, under in zip(boxes.values(), scenes_under, strict=True):
        scenes = tuple(mosaic.scenes[index] for index in under)
        tiles.append(Tile(mosaic.name, grid, box, scenes, tuple(i in members for i in under)))
    return tiles
