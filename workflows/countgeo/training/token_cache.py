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
from countgeo.training.sampler import OVERHANG_PX, Sampler
from countgeo_models.inference.devices import computes_bf16
from countgeo_models.network.architecture import CELL_PX
from countgeo_models.network.dinov2 import TOKEN_PX, Dinov2Trunk
from countgeo_models.network.network import Network
from countgeo_models.training.augment import Batch

MAX_BYTES = 1536 * 2**20
_VIEWS = 4
"""More augmented views of each labelled pixel than this teach little more."""
_WINDOWS_AT_ONCE = 4
_FIRST_WINDOWS = 8
_STEPS_PER_RENEWAL = 6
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


def frozen_tokens(network: Network, pixels: Tensor, valid: Tensor) -> Tensor:
    """DINOv2's tokens for a batch of unscaled windows, in half precision."""
    trunk, device = network.trunk, network.mean.device
    assert isinstance(trunk, Dinov2Trunk)
    with torch.autocast(device.type, torch.bfloat16, computes_bf16(device)):
        return trunk.tokens(network.scaled(pixels, valid)).half()


class TokenCache:
    """Stands in for a `Sampler`, and draws its patches from cached windows."""

    def __init__(self, training: Training, network: Network, seed: int) -> None:
        assert isinstance(network.trunk, Dinov2Trunk)
        self._training, self._network, self._trunk = training, network, network.trunk
        self._generator = torch.Generator().manual_seed(seed)
        self.windows: list[Window] = []
        self._side = self._trunk.window_px + 2 * network.halo_px
        tokens = (self._side // TOKEN_PX) ** 2 * len(self._trunk.token_mean)
        self._room = MAX_BYTES // (self._side**2 * (4 * len(network.mean) + 1) + 2 * tokens)

    def fill(self, pools: list[ChunkPool], seconds: float) -> None:
        """Fill the cache for at most `seconds`, from each of `pools` in proportion to its area."""
        samplers, started = [self._sampler(p, _WINDOWS_AT_ONCE) for p in pools], time.monotonic()
        areas_px, drawn = np.array([pool.labelled_px for pool in pools]), np.zeros(len(pools))
        wanted = min(max(math.ceil(_VIEWS * areas_px.sum() / self._side**2), 24), self._room)
        with progress("Computing features") as report:
            done = 0.0
            while done < 1 or not (self.windows and drawn.all()):
                drawn[source := int((drawn / areas_px).argmin())] += 1
                self.windows += self._cached(samplers[source].draw(1)[0](), source)
                done = max(len(self.windows) / wanted, (time.monotonic() - started) / seconds)
                report(done, f"{len(self.windows)} windows")
        self._standardise()

    def without(self, source: int) -> "TokenCache":
        """The windows of the other pools, with a random generator of their own."""
        rest = copy(self)
        rest.windows = [window for window in self.windows if window.source != source]
        rest._generator = torch.Generator().manual_seed(self._seed())
        return rest

    def draw(self, parts: int) -> list[Callable[[], Batch]]:
        sizes = ((self._training.batch + part) // parts for part in range(parts))
        return [partial(self._batch, size, self._seed()) for size in sizes]

    def _seed(self) -> int:
        return int(torch.randint(2**62, (), generator=self._generator))

    def _sampler(self, pool: ChunkPool, batch: int, overhang_px: int = OVERHANG_PX) -> Sampler:
        whole = msgspec.structs.replace(self._training, patch_px=self._side, batch=batch)
        return Sampler(pool, whole, self._network, self._seed(), overhang_px)

    def _cached(self, batch: Batch, source: int) -> list[Window]:
        tokens = frozen_tokens(self._network, batch.pixels, batch.valid)
        windows = zip(batch.pixels, batch.valid, batch.known, batch.dots, tokens, strict=True)
        return [
            Window(pixels.cpu(), valid.cpu(), known.cpu(), dots.cpu(), its_tokens.cpu(), source)
            for pixels, valid, known, dots, its_tokens in windows
            if known.any()
        ]

    def _standardise(self) -> None:
        if self._trunk.token_mean.any():  # A network that has trained before keeps its scaling.
            return
        sample = torch.stack([window.tokens[:, ::4, ::4] for window in self.windows]).float()
        std, mean = (values[0] for values in torch.std_mean(sample, (0, 2, 3), keepdim=True))
        self._trunk.token_mean.copy_(mean)
        self._trunk.token_std.copy_(std.clamp_(min=1e-3))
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
        batch = Batch(pixels, valid, known, dots, None, tokens)
        return batch.to(self._network.mean.device)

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


class TokenStream(TokenCache):
    """A cache that takes in new windows as training goes, and drops its oldest when it is full."""

    def __init__(self, pool: ChunkPool, training: Training, network: Network, seed: int) -> None:
        super().__init__(training, network, seed)
        # The windows that count are fixed to the map, so those at a scene's edge are much blank.
        self._feed, self._steps = self._sampler(pool, 2, self._side // 2), 0
        self._arrivals: list[list[Window]] = []
        while len(self.windows) < _FIRST_WINDOWS:
            self.windows += self._cached(self._feed.draw(1)[0](), 0)
        self._standardise()

    def draw(self, parts: int) -> list[Callable[[], Batch]]:
        """The last step's batches are made by now, so the windows can change without a race."""
        self.windows += [window for arrived in self._arrivals for window in arrived]
        del self.windows[: -self._room]
        self._steps += 1
        self._arrivals, makers = [], super().draw(parts)
        if not self._steps % _STEPS_PER_RENEWAL:
            for part, patches in enumerate(self._feed.draw(min(parts, 2))):
                self._arrivals.append([])
                makers[part] = partial(self._renew, patches, self._arrivals[-1], makers[part])
        return makers

    def _renew(
        self, patches: Callable[[], Batch], arrived: list[Window], then: Callable[[], Batch]
    ) -> Batch:
        arrived += self._cached(patches(), 0)
        return then()
