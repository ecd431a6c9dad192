"""From what the network saw in a tile to the tile's own share of every count."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Ints, Mask
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.zonal import NUDGE_PX, points_in
from countgeo_pipeline.imagery.window import NO_SCENE, MosaicWindow, read_mosaic
from countgeo_pipeline.statistics.appearance import patch_appearance
from countgeo_pipeline.tiling.count_map import COVERAGE, GSP, CountMap
from countgeo_pipeline.tiling.plan import Tile, Tiling

NO_FIELD = -1


@dataclass(frozen=True)
class TileInput:
    """A tile as read: trimmed to the blocks that matter, with its halo."""

    box: Box
    window: MosaicWindow
    kept: Mask
    """(rows, cols) of `box`: valid, near a field, and from a scene that is counted on this grid."""
    wanted: Mask
    """(rows, cols) of `box`: near a field."""


@dataclass(frozen=True)
class TilePrediction:
    """The network's answer. Positions are (col, row) from the corner of the ground's box."""

    cells: Floats
    anchors: Floats
    points: Floats
    scores: Floats


@dataclass(frozen=True)
class TileResult:
    """One tile's results."""

    box: Ints
    cells: Floats
    """The count map over `box`."""
    covered: Ints
    """Which pixels of `box` were counted, as packed bits, compressed."""
    looks: Floats
    imaged: Ints
    """`CountMap.imaged` as WKB, or nothing."""

    rows: Ints
    """What the sums are of: rows of the fields file or, with no fields, the tile's scenes."""
    sums: Floats

    pixels: Floats
    """Each point's (col, row) in its scene."""
    scenes: Ints
    """Each point's scene, among the tile's."""
    scores: Floats
    hits: Ints
    """(2, n) pairs of a point and a place in `rows` that holds it, sorted by both."""

    seconds: Floats

    @property
    def gsp_counts(self) -> Floats:
        return np.asarray(self.sums[GSP])

    @property
    def coverages(self) -> Floats:
        return np.asarray(self.sums[COVERAGE])

    @property
    def point_counts(self) -> Ints:
        return np.bincount(self.hits[1], minlength=len(self.rows))

    def imaged_cells(self) -> Mask:
        """The cells that hold a counted pixel. Each row of a cell is one byte."""
        rows, cols = self.cells.shape
        bits = np.frombuffer(zlib.decompress(self.covered.data), np.uint8)
        return np.asarray(bits.reshape(rows, -1, cols).any(axis=1))

    @property
    def first_rows(self) -> Ints:
        return first_rows(len(self.scores), self.hits[0], self.rows[self.hits[1]])


def first_rows(count: int, points: Ints, rows: Ints) -> Ints:
    """For each of `count` points, the first row that holds it, or NO_FIELD. Pairs come sorted."""
    first = np.full(count, NO_FIELD, np.int32)
    held, at = np.unique(points, return_index=True)
    first[held] = rows[at]
    return first


def read_tile(tile: Tile, tiling: Tiling) -> TileInput | None:
    """Read a tile, unless it has nothing to count."""
    step = tiling.block_px
    wanted = tile.wanted_blocks(tiling).repeat(step, axis=0).repeat(step, axis=1)
    if not wanted.any():
        return None
    box = _bounding(wanted, tile.box).snapped(step)
    wanted = wanted[box.within(tile.box)]
    window = read_mosaic(tile.scenes, tile.grid, box.grown(tiling.halo_px))
    kept = wanted & _counted(window.owner[box.within(window.box)], tile)
    return TileInput(box, window, kept, wanted) if kept.any() else None


def tile_result(
    tile: Tile, tile_input: TileInput, prediction: TilePrediction, seconds: float
) -> TileResult:
    pixels, scenes, scores, on_grid = _own_points(tile, tile_input, prediction)
    count_map = _count_map(tile, tile_input, prediction.cells)
    rows: Ints
    if tile.zones is None:
        rows, sums = np.flatnonzero(tile.counted), _scene_sums(tile, tile_input, count_map)
        hits: Ints = np.stack([np.arange(len(scenes)), np.searchsorted(rows, scenes)])
    else:
        rows, sums = tile.zones.rows, count_map.sums(tile.zones.shapes, tile.zones.areas_px)
        hits = points_in(tile.zones.shapes, on_grid + NUDGE_PX)
    return TileResult(
        box=np.array(tile_input.box),
        cells=prediction.cells.astype(np.float16),
        covered=np.frombuffer(zlib.compress(np.packbits(tile_input.kept).data, 1), np.uint8),
        looks=count_map.looks,
        imaged=np.frombuffer(b"" if count_map.imaged is None else count_map.imaged.wkb, np.uint8),
        rows=rows,
        sums=sums,
        pixels=pixels,
        scenes=scenes,
        scores=scores,
        hits=hits,
        seconds=np.array([seconds]),
    )


def _bounding(mask: Mask, box: Box) -> Box:
    rows, cols = (np.flatnonzero(mask.any(axis=axis)).tolist() for axis in (1, 0))
    return Box(
        box.left + cols[0], box.top + rows[0], box.left + cols[-1] + 1, box.top + rows[-1] + 1
    )


def _counted(owner: Ints, tile: Tile) -> Mask:
    if all(tile.counted):
        return np.asarray(owner != NO_SCENE)
    return np.array([*tile.counted, False])[owner]  # NO_SCENE picks the last.


def _count_map(tile: Tile, tile_input: TileInput, cells: Floats) -> CountMap:
    rows, cols = tile_input.box.within(tile_input.window.box)
    valid = tile_input.window.owner[rows, cols] != NO_SCENE
    looks = patch_appearance(tile_input.window.pixels[:, rows, cols], valid)
    imaged = shapely.union_all([tile.grid.footprint(scene) for scene in tile.scenes])
    is_filled = imaged.contains(tile_input.box.outline)
    return CountMap(tile_input.box, cells, tile_input.kept, looks, None if is_filled else imaged)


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
) -> tuple[Floats, Ints, Floats, Floats]:
    """The points that this tile reports: in their scenes' pixels, scenes, scores, and on the grid.

    A query belongs to one tile, so no point is reported twice. One that stands on no-data is mute.
    """
    window = tile_input.window
    side = tile_input.kept.shape[0] // prediction.cells.shape[0]
    halo_px = tile_input.box.left - window.box.left
    col, row = (prediction.anchors // side * side).astype(np.intp).T
    within = np.arange(side) + halo_px
    cell = window.owner[(row[:, None] + within)[:, :, None], (col[:, None] + within)[:, None, :]]
    speaks = tile_input.wanted[row, col] & (cell != NO_SCENE).any(axis=(1, 2))

    on_canvas = _onto_data(prediction.points[speaks].astype(np.float64) + halo_px, window)
    col, row = on_canvas.astype(np.intp).T
    scenes = window.owner[row, col].astype(np.int32)
    ours = _counted(scenes, tile)
    on_grid, scenes = on_canvas[ours] + window.box.corner, scenes[ours]

    pixels = np.empty_like(on_grid)
    for index in np.unique(scenes):
        scene, its = tile.scenes[index], scenes == index
        pixels[its] = scene.clamp(tile.grid.to_scene(on_grid[its], scene))
        on_grid[its] = tile.grid.from_scene(pixels[its], scene)
    return pixels, scenes, prediction.scores[speaks][ours], on_grid


def _onto_data(points: Floats, window: MosaicWindow) -> Floats:
    """Move a point that has slipped off the data, at its edge, to the nearest valid pixel."""
    points = points.clip(0, np.array(window.box.shape[::-1]) - 1e-3)
    col, row = points.astype(np.intp).T
    for index in np.flatnonzero(window.owner[row, col] == NO_SCENE):
        radius = 2
        while True:  # It ends within the point's reach, since its query stands on data.
            top, left = max(row[index] - radius, 0), max(col[index] - radius, 0)
            near = window.owner[top : row[index] + radius + 1, left : col[index] + radius + 1]
            centres = np.argwhere(near != NO_SCENE)[:, ::-1] + (left + 0.5, top + 0.5)
            if len(centres):
                points[index] = centres[np.hypot(*(centres - points[index]).T).argmin()]
                break
            radius *= 2
    return points
