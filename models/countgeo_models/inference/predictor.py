"""Fast inference: arrays in, count maps and points out."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from countgeo_models.card import Calibration
from countgeo_models.inference.devices import Device, choose_device, choose_precision
from countgeo_models.inference.duplicates import MIN_MERGED_SCORE, without_duplicates
from countgeo_models.inference.runtime import Array, DeviceArray, Runtime
from countgeo_models.model_file import AnyModel, SavedModel
from countgeo_models.network.architecture import CELL_PX, PetSize

_MIN_COUNT = 0.05
"""A block of the count map that sums to less holds no object for PET to find."""


@dataclass(frozen=True)
class Prediction:
    """One tile without its halo. Positions are (col, row) pixels, and everything is fp32."""

    cells: Array
    anchors: Array
    points: Array
    scores: Array
    split: Array | None
    """PET's split map, from 0 to 1 for each region, where that head ran."""


class _Found(NamedTuple):
    """The queries of a whole batch that score enough to matter."""

    image: Array
    anchors: Array
    points: Array
    scores: Array


_NO_POSITIONS = np.empty((0, 2), np.float32)
_NOTHING = _Found(np.empty(0, int), _NO_POSITIONS, _NO_POSITIONS, np.empty(0, np.float32))


class Predictor:
    """A model, loaded once onto a device. Threads may share it."""

    def __init__(
        self,
        model: AnyModel,
        device: str = "auto",
        precision: str = "auto",
        points: bool = True,
        calibration: Calibration | None = None,
        threads: int | None = None,
        tile_px: int = 0,
    ) -> None:
        """`calibration` replaces the card's. Each call uses `threads` cores, or else all.

        Squares of `tile_px`, not counting their halos, may be counted faster than other shapes.
        """
        self.device = choose_device(device)
        has_graphs = isinstance(model, SavedModel) and bool(model.graphs)
        self.precision = choose_precision(precision, self.device, has_graphs)
        self._rule, heads = calibration or model.card.calibration, model.card.architecture
        self._pet, self._block_px = heads.pet if points else None, model.margins.block_px
        self._failed_batch_size = math.inf
        gated = heads.gsp and not heads.gsp.signed
        self._min_count = min(_MIN_COUNT, self._rule.threshold) if gated else -math.inf
        self._new_runtime = _runtimes(model, self.device, self.precision, points, threads, tile_px)
        self._idle = [self._new_runtime()]

    def close(self) -> None:
        for runtime in self._idle:
            runtime.close()

    def __call__(self, pixels: Sequence[Array], valid: Sequence[Array]) -> list[Prediction]:
        """Predict tiles of one shape, with their halos: (bands, rows, cols) and (rows, cols) each.

        A batch that does not fit in the device's memory is halved until it does.
        """
        if len(pixels) < self._failed_batch_size:
            try:
                return self._predict(pixels, valid)
            except MemoryError:
                if len(pixels) == 1:
                    raise
                self._failed_batch_size = min(self._failed_batch_size, len(pixels))
        half = len(pixels) // 2
        return self(pixels[:half], valid[:half]) + self(pixels[half:], valid[half:])

    def _predict(self, pixels: Sequence[Array], valid: Sequence[Array]) -> list[Prediction]:
        found, splits = _NOTHING, None
        with self._lent_runtime() as runtime:
            cells, features = runtime.trunk(pixels, valid)
            self._check_finite(cells)
            if self._pet:
                found, splits = self._query(runtime, self._pet, features, cells)
        predictions = []
        for index, counts in enumerate(cells * np.float32(self._rule.gsp_scale)):
            anchors, points, scores = (values[found.image == index] for values in found[1:])
            points, scores = without_duplicates(anchors, points, scores, self._rule, self._block_px)
            kept = (scores >= self._rule.threshold) & (scores > 0)
            split = None if splits is None else splits[index]
            predictions.append(Prediction(counts, anchors[kept], points[kept], scores[kept], split))
        return predictions

    @contextmanager
    def _lent_runtime(self) -> Iterator[Runtime]:
        """There are only as many runtimes as there have been calls at once."""
        try:
            runtime = self._idle.pop()
        except IndexError:
            runtime = self._new_runtime()
        try:
            yield runtime
        finally:
            self._idle.append(runtime)

    def _query(
        self, runtime: Runtime, pet: PetSize, features: Sequence[DeviceArray], cells: Array
    ) -> tuple[_Found, Array]:
        """Run PET on the blocks where the count map is not empty. Also returns the split maps.

        No attention window crosses a block's edge, so skipping other blocks changes no result.
        """
        images, rows, cols = cells.shape
        grid = rows * CELL_PX // pet.block_px, cols * CELL_PX // pet.block_px
        splits = np.zeros((images, rows // pet.region[0], cols // pet.region[1]), np.float32)
        blocks = np.argwhere(_as_blocks(cells, grid).sum(axis=(3, 4)) >= self._min_count)
        if not len(blocks):
            return _NOTHING, splits
        coarse, fine = (_as_blocks(level, grid) for level in features)
        answers, split = self._in_batches(runtime, "sparse", [coarse], blocks)
        _as_blocks(splits, grid)[*blocks.T] = split
        is_dense = split > 0.5
        if pet.queries != "quadtree":
            is_dense[:] = pet.queries == "dense"
        levels = [self._found(answers, blocks, ~is_dense, pet.block_px)]
        if (has_dense := is_dense.any(axis=(1, 2))).any():
            blocks, is_dense = blocks[has_dense], is_dense[has_dense]
            [answers] = self._in_batches(runtime, "dense", [coarse, fine], blocks)
            levels.append(self._found(answers, blocks, is_dense, pet.block_px))
        return _Found(*map(np.concatenate, zip(*levels, strict=True))), splits

    def _in_batches(
        self, runtime: Runtime, stage: str, features: list[DeviceArray], blocks: Array
    ) -> list[Array]:
        """Run a stage on these blocks. Some are repeated to fill the last batch."""
        parts, done = [], 0
        while done < len(blocks):
            size = runtime.batch_size(stage, len(blocks) - done)
            image, down, across = np.resize(blocks[done : done + size], (size, 3)).T.copy()
            parts.append(runtime.pet(stage, features, (image, down, across)))
            done += size
        outputs = [np.concatenate(part)[: len(blocks)] for part in zip(*parts, strict=True)]
        self._check_finite(*outputs)
        return outputs

    def _found(self, answers: Array, blocks: Array, regions: Array, block_px: int) -> _Found:
        """One level's queries, in those regions of its blocks where `regions` is true."""
        side = answers.shape[1]
        scores = 1 / (1 + np.exp(-answers[..., 0].clip(min=-80)))
        lowest = MIN_MERGED_SCORE if self._rule.merge_duplicates else self._rule.threshold
        block, row, col = (scores >= lowest).nonzero()
        own = regions[block, row * regions.shape[1] // side, col * regions.shape[2] // side]
        at = block, row, col = block[own], row[own], col[own]
        corners = blocks[block, :0:-1] * block_px
        anchors = (corners + (np.c_[col, row] + 0.5) * (block_px // side)).astype(np.float32)
        return _Found(blocks[block, 0], anchors, anchors + answers[at][:, 1:], scores[at])

    def _check_finite(self, *outputs: Array) -> None:
        if not all(np.isfinite(values).all() for values in outputs):
            advice = " Pass --precision fp32." if self.precision != "fp32" else ""
            raise FloatingPointError(f"The network overflowed in {self.precision}.{advice}")


def _runtimes(
    model: AnyModel, device: Device, precision: str, points: bool, threads: int | None, tile_px: int
) -> Callable[[], Runtime]:
    """A function that gives a runtime for one more thread. Only the library in use is imported."""
    if device.is_gpu or not (isinstance(model, SavedModel) and model.graphs):
        from countgeo_models.inference.torch_runtime import TorchRuntime

        shared = TorchRuntime(model.network, device.name, precision, threads)
        return lambda: shared

    from countgeo_models.inference.openvino_runtime import OpenVinoRuntime

    # OpenVINO may round pixels before it scales them, which would ruin values like 29,000 ± 50.
    precision = precision if model.card.imagery.scaled else "fp32"
    # A larger trunk would gain little, and hold much more memory.
    is_compact = model.card.architecture.trunk.name == "compact"
    usual_side_px = tile_px + 2 * model.margins.halo_px if is_compact else 0
    return lambda: OpenVinoRuntime(model.graphs, precision, points, threads, usual_side_px)


def _as_blocks(maps: DeviceArray, grid: tuple[int, int]) -> DeviceArray:
    """A view of (images, rows, cols, ...) as (images, down, across, rows, cols, ...)."""
    (images, rows, cols, *rest), (down, across) = maps.shape, grid
    return maps.reshape(images, down, rows // down, across, cols // across, *rest).swapaxes(2, 3)
