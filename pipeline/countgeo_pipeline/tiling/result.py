"""Reading a tile, and turning the network's prediction into the tile's share of each count."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Ints, Mask
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.points import Points
from countgeo_pipeline.imagery.window import NO_SCENE, MosaicWindow, read_mosaic
from countgeo_pipeline.statistics.appearance import patch_appearance
from countgeo_pipeline.tiling.count_map import CELL_PX, CountMap
from countgeo_pipeline.tiling.plan import Tile, Tiling


@dataclass(frozen=True)
class TileInput:
    box: Box
    """The tile, trimmed to the blocks that are near a field."""
    window: MosaicWindow
    """The pixels of `box` and its halo."""
    kept: Mask
    """Which pixels of `box` count: valid, near a field, and of a scene that is on this grid."""
    near_field: Mask


@dataclass(frozen=True)
class TilePrediction:
    """The network's output. Positions are (col, row) from the corner of the input's box."""

    cells: Floats
    points: Points
    anchors: Floats
    """The position of the query that found each point."""
    split: Floats | None
    """PET's split map: from 0 for a sparse region to 1 for a dense one."""


@dataclass(frozen=True)
class TileResult:
    """One tile's share of the output. The journal saves each array under its name here."""

    box: Ints
    cells: Floats
    """The count map over `box`."""
    covered: Ints
    """Which pixels of `box` were counted, as packed bits, compressed."""
    looks: Floats
    """The colour and contrast of each patch, as in `CountMap.appearance`."""
    imaged: Ints
    """`CountMap.imaged` as WKB, or empty."""

    rows: Ints
    """What `sums` has a column for: rows of the fields file or, with none, the tile's scenes."""
    sums: Floats

    pixels: Floats
    """Each point's (col, row) in its scene."""
    scenes: Ints
    """Each point's scene, as an index into the tile's scenes."""
    scores: Floats
    hits: Ints
    """(2, n) sorted pairs of indexes: a point, and an entry of `rows` that holds it."""

    seconds: Floats

    @property
    def points(self) -> Points:
        return Points(self.pixels, self.scores)

    def covers(self, pixels: Floats) -> Mask:
        """Which positions on the grid lie in a cell of the count map that has a counted pixel."""
        rows, cols = self.cells.shape
        at = np.floor((pixels - self.box[:2]) / CELL_PX).astype(np.intp)
        inside = np.asarray(((at >= 0) & (at < (cols, rows))).all(axis=1))
        inside[inside] = self._counted_cells[at[inside, 1], at[inside, 0]]
        return inside

    @cached_property
    def _counted_cells(self) -> Mask:
        bits = np.frombuffer(zlib.decompress(self.covered.data), np.uint8)
        return np.asarray(bits.reshape(len(self.cells), CELL_PX, -1).any(axis=1))


def read_tile(tile: Tile, tiling: Tiling) -> TileInput | None:
    """None if the tile has nothing to count."""
    step = tiling.block_px
    wanted = tile.wanted_blocks(tiling)
    if not wanted.any():
        return None
    rows, cols = (_span(np.flatnonzero(wanted.any(axis=axis))) for axis in (1, 0))
    left, top = tile.box.left + cols.start * step, tile.box.top + rows.start * step
    wanted = wanted[rows, cols]
    near_field = wanted.repeat(step, axis=1).repeat(step, axis=0)
    box = Box(left, top, left + near_field.shape[1], top + near_field.shape[0])
    window = read_mosaic(tile.scenes, tile.grid, box.grown(tiling.halo_px))
    kept = near_field & _is_counted(window.owner[box.within(window.box)], tile)
    return TileInput(box, window, kept, near_field) if kept.any() else None


def tile_result(
    tile: Tile, tile_input: TileInput, prediction: TilePrediction, seconds: float
) -> TileResult:
    points, scenes, on_grid = _own_points(tile, tile_input, prediction)
    count_map = _count_map(tile, tile_input, prediction.cells)
    rows: Ints
    if tile.fields is None:
        rows, sums = np.flatnonzero(tile.counted), _scene_sums(tile, tile_input, count_map)
        hits: Ints = np.stack([np.arange(len(scenes)), np.searchsorted(rows, scenes)])
    else:
        rows, sums = tile.fields.rows, tile.fields.sums(count_map)
        hits = tile.fields.holding(on_grid)
    return TileResult(
        box=np.array(tile_input.box),
        cells=prediction.cells.astype(np.float16),
        covered=np.frombuffer(_compressed(tile_input.kept), np.uint8),
        looks=count_map.appearance,
        imaged=np.frombuffer(b"" if count_map.imaged is None else count_map.imaged.wkb, np.uint8),
        rows=rows,
        sums=sums,
        pixels=points.xy,
        scenes=scenes,
        scores=points.scores,
        hits=hits.astype(np.int32),
        seconds=np.array([seconds]),
    )


def _span(indexes: Ints) -> slice:
    return slice(int(indexes[0]), int(indexes[-1]) + 1)


def _compressed(kept: Mask) -> bytes:
    if kept.all():
        return _all_kept(kept.size)
    return zlib.compress(np.packbits(kept).data, 1)


@lru_cache(maxsize=16)
def _all_kept(pixels: int) -> bytes:
    return zlib.compress(b"\xff" * (pixels // 8), 1)


def _is_counted(scene_indexes: Ints, tile: Tile) -> Mask:
    if all(tile.counted):
        return np.asarray(scene_indexes != NO_SCENE)
    return np.array([*tile.counted, False])[scene_indexes]  # NO_SCENE is -1, so it picks False.


def _count_map(tile: Tile, tile_input: TileInput, cells: Floats) -> CountMap:
    box, window = tile_input.box, tile_input.window
    rows, cols = box.within(window.box)
    appearance = patch_appearance(
        window.pixels[:, rows, cols], window.owner[rows, cols] != NO_SCENE
    )
    imaged = shapely.union_all([tile.grid.footprint(scene) for scene in tile.scenes])
    is_filled = imaged.contains(box.outline)
    return CountMap(box, cells, tile_input.kept, appearance, None if is_filled else imaged)


def _scene_sums(tile: Tile, tile_input: TileInput, count_map: CountMap) -> Floats:
    owner = tile_input.window.owner[tile_input.box.within(tile_input.window.box)]
    everywhere = np.array([tile_input.box.outline])
    return np.hstack(
        [
            replace(count_map, kept=owner == index).sums(
                everywhere, np.array([tile.grid.footprint(tile.scenes[index]).area])
            )
            for index in np.flatnonzero(tile.counted).tolist()
        ]
    )


def _own_points(
    tile: Tile, tile_input: TileInput, prediction: TilePrediction
) -> tuple[Points, Ints, Floats]:
    """This tile's points in their scenes' pixels, each one's scene, and its position on the grid.

    Every query is anchored in exactly one tile, so no point is reported twice. Queries that are
    anchored on no-data are dropped.
    """
    window = tile_input.window
    halo_px = tile_input.box.left - window.box.left
    col, row = np.floor(prediction.anchors / CELL_PX).astype(np.intp).T * CELL_PX
    on_data = _cells_with_data(window.owner, row + halo_px, col + halo_px)
    points = prediction.points[tile_input.near_field[row, col] & on_data]

    in_window = _onto_valid_pixels(points.xy.astype(np.float64) + halo_px, window)
    col, row = in_window.astype(np.intp).T
    scenes = window.owner[row, col].astype(np.int32)
    ours = _is_counted(scenes, tile)
    on_grid, scenes = in_window[ours] + window.box.corner, scenes[ours]

    pixels = np.empty_like(on_grid)
    for index in np.flatnonzero(np.bincount(scenes)):
        scene, its = tile.scenes[index], np.flatnonzero(scenes == index)
        pixels[its] = in_scene = scene.clamp(tile.grid.to_scene(on_grid.take(its, axis=0), scene))
        on_grid[its] = tile.grid.from_scene(in_scene, scene)
    return points[ours].moved_to(pixels), scenes, on_grid


def _cells_with_data(owner: Ints, top: Ints, left: Ints) -> Mask:
    """Which of the cells that start at these pixels have a valid one. Most start with one."""
    has_data = np.asarray(owner[top, left] != NO_SCENE)
    rest = np.flatnonzero(~has_data)
    rows, cols = (start[rest, None] + np.arange(CELL_PX) for start in (top, left))
    has_data[rest] = (owner[rows[:, :, None], cols[:, None]] != NO_SCENE).any(axis=(1, 2))
    return has_data


def _onto_valid_pixels(xy: Floats, window: MosaicWindow) -> Floats:
    """Move each point that lies on no-data to the nearest valid pixel."""
    xy = xy.clip(0, np.array(window.box.shape[::-1]) - 1e-3)
    col, row = xy.astype(np.intp).T
    for index in np.flatnonzero(window.owner[row, col] == NO_SCENE):
        radius = 2
        while True:  # This ends soon, since the point's query is anchored on valid pixels.
            top, left = max(row[index] - radius, 0), max(col[index] - radius, 0)
            near = window.owner[top : row[index] + radius + 1, left : col[index] + radius + 1]
            centres = np.argwhere(near != NO_SCENE)[:, ::-1] + (left + 0.5, top + 0.5)
            if len(centres):
                xy[index] = centres[np.hypot(*(centres - xy[index]).T).argmin()]
                break
            radius *= 2
    return xy
