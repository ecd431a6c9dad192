"""Counting tiles: the step that inference, evaluation and validation all share."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from countgeo.errors import InputError
from countgeo_models.network import Network
from countgeo_models.predictor import Predictor
from countgeo_pipeline.canvas import Canvas
from countgeo_pipeline.grid import Scale
from countgeo_pipeline.plan import Tile, Tiling
from countgeo_pipeline.seams import settle_seams
from countgeo_pipeline.tally import Ground, Sighting, Tally, read_ground, tally_tile

DEFAULT_TILE_PX = 1024
MAX_TILE_PX = 8192
_MIN_MARGIN_PX = 16


def tiling_for(network: Network, scale: Scale, tile_px: int | None = None) -> Tiling:
    """Tiles of about `tile_px`, rounded up to lie on the network's windows."""
    tile_px = DEFAULT_TILE_PX if tile_px is None else tile_px
    if not 1 <= tile_px <= MAX_TILE_PX:
        raise InputError(f"--tile-size must be from 1 to {MAX_TILE_PX}, not {tile_px}.")
    return Tiling(
        scale=scale,
        tile_px=tile_px + -tile_px % network.block_px,
        block_px=network.block_px,
        halo_px=network.halo_px,
        margin_px=max(network.reach_px, _MIN_MARGIN_PX),
    )


@dataclass(frozen=True)
class Counter:
    predictor: Predictor
    tiling: Tiling
    turns: threading.Semaphore = field(default_factory=threading.Semaphore)
    """Limits how many threads compute at once. The others read meanwhile."""

    def count(self, tiles: Sequence[Tile]) -> list[Tally | None]:
        """Read and count a batch. A tile with nothing to count gives None."""
        started = time.thread_time()
        by_shape: dict[tuple[int, int], dict[int, Ground]] = defaultdict(dict)
        for index, tile in enumerate(tiles):
            if ground := read_ground(tile, self.tiling):
                by_shape[ground.box.shape][index] = ground

        tallies: list[Tally | None] = [None] * len(tiles)
        for grounds in by_shape.values():
            sightings = self._look([ground.canvas for ground in grounds.values()])
            for (index, ground), seen in zip(grounds.items(), sightings, strict=True):
                sighting = settle_seams(tiles[index], ground, seen, self.tiling, self._look)
                seconds = (time.thread_time() - started) / len(tiles)
                tallies[index] = tally_tile(tiles[index], ground, sighting, seconds)
        return tallies

    def _look(self, canvases: Sequence[Canvas]) -> list[Sighting]:
        with self.turns:
            found = self.predictor([c.pixels for c in canvases], [c.valid for c in canvases])
        return [Sighting(seen.cells, seen.anchors, seen.points, seen.scores) for seen in found]
