"""Training the `dinov2` trunk in seconds, on windows whose frozen features are computed once."""

import math
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
import torch
from torch import Tensor

from countgeo.progress import progress
from countgeo.training.pool import ChunkPool
from countgeo.training.recipe import Training
from countgeo.training.sampler import Sampler
from countgeo_models.inference.devices import computes_bf16
from countgeo_models.network.architecture import CELL_PX
from countgeo_models.network.dinov2 import TOKEN_PX, Dinov2Trunk
from countgeo_models.network.network import Network
from countgeo_models.training.augment import Batch

MAX_BYTES = 1536 * 2**20
_VIEWS = 6
"""More augmented views of each labelled pixel than this teach little more."""
_WINDOWS_AT_ONCE = 4
_CHANNEL_DROPOUT = 0.2


@dataclass(frozen=True)
class Window:
    """One patch of a `Batch`, with its tokens."""

    pixels: Tensor
    valid: Tensor
    known: Tensor
    dots: Tensor
    tokens: Tensor
    source: int
    """The index of the pool that it came from."""


class TokenCache:
    """Stands in for a `Sampler`, and draws its patches from the cached windows."""

    def __init__(
        self,
        pools: list[ChunkPool],
        training: Training,
        network: Network,
        seed: int,
        seconds: float,
    ) -> None:
        """Fill the cache for at most `seconds`, from each of `pools` in proportion to its area."""
        trunk = network.trunk
        assert isinstance(trunk, Dinov2Trunk)
        self._training, self._device = training, network.mean.device
        self._generator = torch.Generator().manual_seed(seed)
        self.windows: list[Window] = []
        side, started = trunk.window_px + 2 * network.halo_px, time.monotonic()
        whole = msgspec.structs.replace(training, patch_px=side, batch=_WINDOWS_AT_ONCE)
        samplers = [Sampler(pool, whole, network, seed + at) for at, pool in enumerate(pools)]
        areas_px, drawn = np.array([pool.labelled_px for pool in pools]), np.zeros(len(pools))
        tokens = (side // TOKEN_PX) ** 2 * len(trunk.token_mean)
        room = MAX_BYTES // (side**2 * (4 * len(network.mean) + 1) + 2 * tokens)
        wanted = min(max(math.ceil(_VIEWS * areas_px.sum() / side**2), 4 * _VIEWS), room)
        with progress("Computing features") as report:
            done = 0.0
            while done < 1 or not (self.windows and drawn.all()):
                drawn[source := int((drawn / areas_px).argmin())] += 1
                self._add(samplers[source].draw(1)[0](), source, network, trunk)
                done = max(len(self.windows) / wanted, (time.monotonic() - started) / seconds)
                report(done, f"{len(self.windows)} windows")
        if not trunk.token_mean.any():  # A model that is fine-tuned keeps its own scaling.
            self._standardise(trunk)

    def without(self, source: int) -> "TokenCache":
        rest = copy(self)
        rest.windows = [window for window in self.windows if window.source != source]
        return rest

    def draw(self, parts: int) -> list[Callable[[], Batch]]:
        seeds = torch.randint(2**62, (parts,), generator=self._generator).tolist()
        sizes = ((self._training.batch + part) // parts for part in range(parts))
        return [partial(self._batch, size, seed) for size, seed in zip(sizes, seeds, strict=True)]

    def _add(self, batch: Batch, source: int, network: Network, trunk: Dinov2Trunk) -> None:
        with torch.autocast(self._device.type, torch.bfloat16, computes_bf16(self._device)):
            tokens = trunk.tokens(network.scaled(batch.pixels, batch.valid)).half()
        windows = zip(batch.pixels, batch.valid, batch.known, batch.dots, tokens, strict=True)
        for pixels, valid, known, dots, its_tokens in windows:
            if known.any():
                parts = pixels.cpu(), valid.cpu(), known.cpu(), dots.cpu(), its_tokens.cpu()
                self.windows.append(Window(*parts, source))

    def _standardise(self, trunk: Dinov2Trunk) -> None:
        sample = torch.stack([window.tokens[:, ::4, ::4] for window in self.windows]).float()
        std, mean = (values[0] for values in torch.std_mean(sample, (0, 2, 3), keepdim=True))
        trunk.token_mean.copy_(mean)
        trunk.token_std.copy_(std.clamp_(min=1e-3))
        for window in self.windows:
            window.tokens.copy_((window.tokens - mean) / std)

    def _batch(self, size: int, seed: int) -> Batch:
        generator = torch.Generator().manual_seed(seed)
        chosen = torch.randint(len(self.windows), (size,), generator=generator).tolist()
        crops = [self._crop(self.windows[at], n % 2 == 1, generator) for n, at in enumerate(chosen)]
        pixels, valid, known, tokens = (
            torch.stack([getattr(crop, name) for crop in crops])
            for name in ("pixels", "valid", "known", "tokens")
        )
        kept = torch.rand(*tokens.shape[:2], 1, 1, generator=generator) > _CHANNEL_DROPOUT
        tokens = tokens * (kept / (1 - _CHANNEL_DROPOUT))
        dots = [crop.dots for crop in crops]
        return Batch(pixels, valid, known, dots, None, generator, tokens).to(self._device)

    def _crop(self, window: Window, on_object: bool, generator: torch.Generator) -> Window:
        """A patch of whole tokens, around a random dot or a random labelled cell."""
        side = min(self._training.patch_px, Dinov2Trunk.window_px)
        has_dot = on_object and len(window.dots)
        places = window.dots if has_dot else window.known.nonzero().flip(1) * CELL_PX
        place = places[torch.randint(len(places), (), generator=generator)]
        corner = (place - side * torch.rand(2, generator=generator)) / TOKEN_PX
        corner = (corner.round() * TOKEN_PX).clamp(0, len(window.valid) - side)
        left, top = corner.long().tolist()

        def cut(values: Tensor, stride: int) -> Tensor:
            rows, cols = (slice(at // stride, (at + side) // stride) for at in (top, left))
            return values[..., rows, cols]

        dots = window.dots - corner
        return Window(
            cut(window.pixels, 1),
            cut(window.valid, 1),
            cut(window.known, CELL_PX),
            dots[((dots >= 0) & (dots < side)).all(dim=1)],
            cut(window.tokens, TOKEN_PX),
            window.source,
        )
