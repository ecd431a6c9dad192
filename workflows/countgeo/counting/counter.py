"""A loaded model that counts tiles. Every command runs the network through this."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from dask.system import CPU_COUNT

from countgeo.errors import InputError
from countgeo.inputs.compatibility import is_read_as_rgb
from countgeo_models.card import Calibration, Card, MarginFactors
from countgeo_models.inference.devices import Device
from countgeo_models.inference.predictor import Predictor
from countgeo_models.model_file import AnyModel, Margins
from countgeo_pipeline.geometry.points import Points
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.imagery.scene import Scene
from countgeo_pipeline.imagery.window import MosaicWindow
from countgeo_pipeline.output.measures import Blend
from countgeo_pipeline.statistics.intervals import ErrorMargin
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
CORES_PER_PROCESS = 8
"""The most cores that one process counts on. With more, its threads wait for the GIL."""

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

log = logging.getLogger("countgeo")


def announce(device: Device, precision: str) -> None:
    log.info("Counting in %s on %s.", precision, device.description)


def tiling_for(margins: Margins, scale: Scale, tile_px: int | None = None) -> Tiling:
    """Tiles of about `tile_px`, rounded up to a whole number of the network's blocks."""
    tile_px = DEFAULT_TILE_PX if tile_px is None else tile_px
    if not 1 <= tile_px <= MAX_TILE_PX:
        raise InputError(f"--tile-size must be from 1 to {MAX_TILE_PX}, not {tile_px}.")
    return Tiling(
        scale=scale,
        tile_px=tile_px + -tile_px % margins.block_px,
        block_px=margins.block_px,
        halo_px=margins.halo_px,
        margin_px=max(margins.reach_px, _MIN_MARGIN_PX),
    )


def blend_for(card: Card, points: bool = True, scenes: Iterable[Scene] = ()) -> Blend:
    """How a model's `count` is made, with its points or without them.

    The prepared `scenes` choose only the margin, so no count depends on the other scenes of a run.
    """
    heads, calibration = card.architecture, card.calibration
    factors = calibration.margin if points else calibration.gsp_margin
    rgb_factors = calibration.rgb_margin if points else calibration.rgb_gsp_margin
    needed = {rgb_factors if rgb_factors and is_read_as_rgb(s) else factors for s in scenes}
    margin = _widest(needed or {factors})
    return Blend(bool(heads.gsp), bool(heads.pet and points), calibration.gsp_weight, margin)


def _widest(margins: set[MarginFactors | None]) -> ErrorMargin | None:
    """Take the largest of each factor, since one field may lie on scenes of every kind."""
    if None in margins:
        return None
    return ErrorMargin(*map(max, zip(*margins, strict=True)))


class Counter:
    """A loaded model that counts tiles in the calling thread, with no cluster. It is reusable."""

    def __init__(
        self,
        model: AnyModel,
        scale: Scale,
        device: str = "auto",
        precision: str = "auto",
        *,
        points: bool = True,
        calibration: Calibration | None = None,
        tile_px: int | None = None,
        concurrency: int = 1,
        cores_each: int | None = None,
        scenes: Iterable[Scene] = (),
    ) -> None:
        """`concurrency` threads may run the network at once, while any others read their tiles.

        Each uses `cores_each` cores, or else all. `scenes` are those that it will count, which
        choose the intervals of its `blend`.
        """
        self.tiling = tiling_for(model.margins, scale, tile_px)
        self._predictor = Predictor(
            model, device, precision, points, calibration, cores_each, self.tiling.tile_px
        )
        self._concurrency, self._running = concurrency, threading.Semaphore(concurrency)
        self.device, self.precision = self._predictor.device, self._predictor.precision
        self.blend = blend_for(model.card, points, scenes)

    def close(self) -> None:
        self._predictor.close()

    def map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """As the built-in, on as many threads as may run the network. Few results are held."""
        if self._concurrency == 1:
            yield from map(work, items)
            return
        with ThreadPoolExecutor(self._concurrency) as pool:
            begun: deque[Future[_Result]] = deque()
            for item in items:
                begun.append(pool.submit(work, item))
                if len(begun) > 2 * self._concurrency:
                    yield begun.popleft().result()
            while begun:
                yield begun.popleft().result()

    def count(self, tiles: Sequence[Tile]) -> list[TileResult | None]:
        """Read and count a batch. A tile with nothing to count gives None."""
        started = time.thread_time()
        by_shape: dict[tuple[int, int], dict[int, TileInput]] = defaultdict(dict)
        for index, tile in enumerate(tiles):
            if tile_input := read_tile(tile, self.tiling):
                by_shape[tile_input.box.shape][index] = tile_input

        results: list[TileResult | None] = [None] * len(tiles)
        for tile_inputs in by_shape.values():
            predictions = self.predict([tile_input.window for tile_input in tile_inputs.values()])
            for (index, tile_input), prediction in zip(
                tile_inputs.items(), predictions, strict=True
            ):
                resolved = resolve_seams(
                    tiles[index], tile_input, prediction, self.tiling, self.predict
                )
                seconds = (time.thread_time() - started) / len(tiles)
                results[index] = tile_result(tiles[index], tile_input, resolved, seconds)
        return results

    def predict(self, windows: Sequence[MosaicWindow]) -> list[TilePrediction]:
        """Run the network on windows of one shape: whole blocks, with a halo around them."""
        with self._running:
            found = self._predictor([w.pixels for w in windows], [w.valid for w in windows])
        return [
            TilePrediction(p.cells, Points(p.points, p.scores), p.anchors, p.split) for p in found
        ]


def counting_on_all_cores(
    model: AnyModel, scale: Scale, device: str, precision: str, **options: Any
) -> "closing[Counter]":
    """A counter whose `map` keeps this machine busy, for a command that starts no cluster."""
    cores = min(CPU_COUNT, CORES_PER_PROCESS)
    counter = Counter(model, scale, device, precision, concurrency=cores, cores_each=1, **options)
    announce(counter.device, counter.precision)
    return closing(counter)
