"""Choosing where in the training set each training patch comes from."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from countgeo.training.pool import ChunkPool, LoadedChunk
from countgeo.training.recipe import Training
from countgeo_models.network.network import Network
from countgeo_models.training.augment import Augmenter, Batch
from countgeo_pipeline.arrays import Floats, Pixels
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.labels.chunks import Chunk

OVERHANG_PX = 16
_COUNTED_BATCH = 4
_MAX_BATCH_PX = 2**20


class BatchSource(Protocol):
    def draw(self, parts: int) -> list[Callable[[], Batch]]: ...


class Sampler:
    def __init__(
        self,
        pool: ChunkPool,
        training: Training,
        network: Network,
        seed: int,
        overhang_px: int = OVERHANG_PX,
    ) -> None:
        """A patch may extend `overhang_px` past an image, so that the network sees edges too."""
        self._overhang_px = overhang_px
        self._pool, self._training, self._network = pool, training, network
        self._rng = np.random.default_rng(seed)
        self._colours = network.mean.cpu(), network.spread.cpu()
        self._weigh()

    def draw(self, parts: int) -> list[Callable[[], Batch]]:
        """Choose the patches of one step, in parts. Any thread may then make a part's batch."""
        if self._pool.refresh():
            self._weigh()
        return [self._part((self._training.batch + part) // parts) for part in range(parts)]

    def _part(self, size: int) -> Callable[[], Batch]:
        generator = torch.Generator().manual_seed(int(self._rng.integers(2**63)))
        augment = Augmenter(generator, *self._colours, self._training)
        counts_only = self._pool.loaded[0].chunk.total is not None
        patch_px, picks = self._whole_regions(size) if counts_only else self._patches(size)
        side = patch_px if counts_only else augment.crop_px(patch_px)

        def make() -> Batch:
            crops = torch.from_numpy(np.stack([_crop(chunk, at, side) for chunk, at in picks]))
            dots = [torch.tensor(chunk.dots - at).float() for chunk, at in picks]
            totals = torch.tensor([chunk.total for chunk, _ in picks]) if counts_only else None
            return augment(crops, dots, totals, patch_px).to(self._network.mean.device)

        return make

    def _weigh(self) -> None:
        """Sample patches uniformly, and oversample objects in proportion to the empty area."""
        loaded = self._pool.loaded
        self._positions = np.cumsum([len(h.positions) for h in loaded])
        self._targets = np.cumsum([len(h.targets) for h in loaded])
        sparse = self._pool.emptiness if self._targets[-1] else 0
        self._object_share = self._training.object_share * sparse

    def _patches(self, size: int) -> tuple[int, list[tuple[Chunk, Floats]]]:
        side, rng = self._training.patch_px, self._rng
        picks = []
        for on_object in rng.random(size) < self._object_share:
            loaded, place = self._draw(on_object)
            centre = place + rng.uniform(-1, 1, 2) * (0.4 * side if on_object else 16)
            middle = np.array(loaded.chunk.valid.shape[::-1]) / 2
            leeway = np.maximum(middle - side / 2, 0) + self._overhang_px
            picks.append((loaded.chunk, centre.clip(middle - leeway, middle + leeway).round()))
        return side, picks

    def _draw(self, on_object: bool) -> tuple[LoadedChunk, Floats]:
        ends = self._targets if on_object else self._positions
        drawn = self._rng.integers(ends[-1])
        index = np.searchsorted(ends, drawn, side="right")
        loaded = self._pool.loaded[index]
        return loaded, (loaded.targets if on_object else loaded.positions)[drawn - ends[index]]

    def _whole_regions(self, size: int) -> tuple[int, list[tuple[Chunk, Floats]]]:
        """Patches that each hold a whole region at any angle and scale, as its count needs."""
        loaded, training = self._pool.loaded, self._training
        chunks: list[Chunk] = []
        side = 0
        wanted_px = size * training.patch_px**2
        least, most_px = np.array([_COUNTED_BATCH, _MAX_BATCH_PX]) * size / training.batch
        while len(chunks) * side**2 < np.clip(least * side**2, wanted_px, most_px):
            chunks.append(loaded[self._rng.integers(len(loaded))].chunk)
            shape = chunks[-1].valid.shape
            span = math.hypot(*shape)
            side = max(side, math.ceil((span + 16) * math.exp(training.scale_jitter)))
        centres = [
            np.array(chunk.valid.shape[::-1]) // 2 + self._rng.integers(-4, 5, 2)
            for chunk in chunks
        ]
        return side + -side % self._network.trunk.stride_px, list(zip(chunks, centres, strict=True))


def _crop(chunk: Chunk, centre: Floats, side: int) -> Pixels:
    """A square of a chunk: its bands, then its `valid` and `known` masks as two more."""
    col, row = centre.astype(int).tolist()
    wanted, whole = Box(col, row, col, row).grown(side // 2), Box(0, 0, *chunk.valid.shape[::-1])
    source, target = (wanted & whole).within(whole), (wanted & whole).within(wanted)
    crop = np.zeros((len(chunk.pixels) + 2, side, side), dtype=chunk.pixels.dtype)
    crop[:-2, *target] = chunk.pixels[:, *source]
    crop[-2, *target], crop[-1, *target] = chunk.valid[source], chunk.known[source]
    return crop
