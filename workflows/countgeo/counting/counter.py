"""Counting tiles: the step that inference, evaluation and validation all share."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from countgeo.errors import InputError
from countgeo_models.inference.predictor import Predictor
from countgeo_models.network.network import Network
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.window import MosaicWindow
from countgeo_pipeline.tiling.plan import Tile, Tiling
from countgeo_pipeline.tiling.result import (
    TileInput,
    TilePrediction,
    TileResult,
    read_tile,
    tile_result,
)
from countgeo_pipeline.tiling.seams import resolve_seams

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

    def count(self, tiles: Sequence[Tile]) -> list[TileResult | None]:
        """Read and count a batch. A tile with nothing to count gives None."""
        started = time.thread_time()
        by_shape: dict[tuple[int, int], dict[int, TileInput]] = defaultdict(dict)
        for index, tile in enumerate(tiles):
            if tile_input := read_tile(tile, self.tiling):
                by_shape[tile_input.box.shape][index] = tile_input

        results: list[TileResult | None] = [None] * len(tiles)
        for tile_inputs in by_shape.values():
            predictions = self._look([tile_input.window for tile_input in tile_inputs.values()])
            for (index, tile_input), seen in zip(tile_inputs.items(), predictions, strict=True):
                prediction = resolve_seams(tiles[index], tile_input, seen, self.tiling, self._look)
                seconds = (time.thread_time() - started) / len(tiles)
                results[index] = tile_result(tiles[index], tile_input, prediction, seconds)
        return results

    def _look(self, windows: Sequence[MosaicWindow]) -> list[TilePrediction]:
        with self.turns:
            found = self.predictor([c.pixels for c in windows], [c.valid for c in windows])
        return [
            TilePrediction(seen.cells, seen.anchors, seen.points, seen.scores) for seen in found
        ]
