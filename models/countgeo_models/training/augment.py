"""Turning crops into varied training patches."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor
from torch.nn import functional as F

from countgeo_models.card import Share
from countgeo_models.network.architecture import CELL_PX

Turns = Literal["auto", "any", "upright"]


class Augmentation(Struct, frozen=True, forbid_unknown_fields=True):
    turns: Turns = "auto"
    """Whether patches are turned to any angle, or only mirrored from left to right."""
    scale_jitter: Annotated[float, Meta(ge=0, le=0.7)] = 0.15
    colour_jitter: Share = 0.1
    blank_share: Share = 0.1
    """The share of patches that get an edge of no-data."""
    shade_share: Share = 0
    """The share of patches on which a shadow is cast."""
    rgb_share: Share = 0
    """The share of patches with green in place of the bands beyond RGB, so RGB can be counted."""


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    """(batch, bands, side, side), unscaled"""
    valid: Tensor
    """(batch, side, side)"""
    known: Tensor
    """(batch, side / 8, side / 8): the fraction of each cell in which every object is labelled"""
    dots: list[Tensor]
    """(n, 2) for each patch"""
    totals: Tensor | None
    """(batch,), in place of dots, where counts are the only labels"""
    generator: torch.Generator | None = None
    """The random generator for this batch's loss."""
    tokens: Tensor | None = None
    """The cached output of a frozen transformer, for the `dinov2` trunk."""

    def to(self, device: torch.device) -> "Batch":
        def sent(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        totals, tokens = (None if t is None else sent(t) for t in (self.totals, self.tokens))
        maps = sent(self.pixels), sent(self.valid), sent(self.known)
        return Batch(*maps, list(map(sent, self.dots)), totals, self.generator, tokens)


@dataclass(frozen=True)
class Augmenter:
    """Augments one batch on the CPU, with its own generator, so that threads stay repeatable."""

    generator: torch.Generator
    mean: Tensor
    spread: Tensor
    """Each band's mean and standard deviation: (bands, 1, 1)."""
    settings: Augmentation

    def crop_px(self, patch_px: int) -> int:
        """The side of a crop that holds the patch at any angle and scale."""
        diagonal = 2**0.5 if self.settings.turns == "any" else 1
        return 2 * math.ceil(patch_px / 2 * math.exp(self.settings.scale_jitter) * diagonal)

    def __call__(
        self, crops: Tensor, dots: list[Tensor], totals: Tensor | None, patch_px: int
    ) -> Batch:
        """`crops` are (batch, bands + 2, side, side), with valid and known as their last planes.

        `dots` are measured from each crop's centre.
        """
        views, sharp = self._views(len(crops))
        patches = torch.stack(
            [_patch(*each, patch_px) for each in zip(crops, views, sharp.tolist(), strict=True)]
        )
        valid, known = patches[:, -2] > 0.99, patches[:, -1]
        pixels = self._recolour(patches[:, :-2])

        moved = []
        for index, inverse in enumerate(torch.linalg.inv(views)):
            xy = dots[index] @ inverse.T + patch_px / 2
            xy = xy[((xy >= 0) & (xy < patch_px)).all(dim=1)]
            shown = known[index] > 0
            if self._uniform(1) < self.settings.shade_share:
                self._shade(pixels[index])
            if self._uniform(1) < self.settings.rgb_share:
                pixels[index, 3:] = pixels[index, 1:2]  # Green stands in, as for an RGB scene.
            if totals is None and self._uniform(1) < self.settings.blank_share:
                shown &= ~self._blank(pixels[index], valid[index])
            col, row = xy.long().unbind(1)
            moved.append(xy[shown[row, col]])
        known = F.avg_pool2d(known * valid, CELL_PX)
        return Batch(pixels, valid, known, moved, totals, self.generator)

    def _uniform(self, count: int) -> Tensor:
        return torch.rand(count, generator=self.generator)

    def _views(self, count: int) -> tuple[Tensor, Tensor]:
        """Random (count, 2, 2) maps from patch to crop, and which of them need no interpolation."""
        free = self._uniform(count) < 0.5
        angle = self._uniform(count) * 4 * (self.settings.turns == "any")
        angle = torch.where(free, angle, angle.floor()) * math.pi / 2
        scale = (free * self.settings.scale_jitter * (2 * self._uniform(count) - 1)).exp()
        mirror = torch.where(self._uniform(count) < 0.5, -1, 1)
        cos, sin = scale * angle.cos(), scale * angle.sin()
        return torch.stack([cos * mirror, -sin, sin * mirror, cos], 1).view(count, 2, 2), ~free

    def _recolour(self, pixels: Tensor) -> Tensor:
        """Vary the contrast and brightness of all bands together, and of each band a little."""
        count, bands = pixels.shape[:2]
        shared = torch.randn(2, count, 1, 1, 1, generator=self.generator)
        own = torch.randn(2, count, bands, 1, 1, generator=self.generator)
        shared, own = (noise * self.settings.colour_jitter for noise in (shared, own))
        gain, shift = 1 + shared[0] + own[0] / 3, 2 * shared[1] + own[1] / 2
        return torch.addcmul(self.mean * (1 - gain) + self.spread * shift, pixels, gain)

    def _shade(self, pixels: Tensor) -> None:
        """Cast the shadow of a building or a cloud on a part of one patch, or on all of it."""
        depth, *tint = self._uniform(1 + len(pixels)).tolist()
        light = (0.25 + 0.55 * depth) * (0.85 + 0.3 * pixels.new_tensor(tint))[:, None, None]
        black = self.mean - torch.minimum(3 * self.spread, self.mean.abs())
        shaded = self._beyond_a_line(pixels, nearest=-1.5)
        pixels.copy_(torch.where(shaded, torch.lerp(black, pixels, light), pixels))

    def _blank(self, pixels: Tensor, valid: Tensor) -> Tensor:
        """Blank one side of a patch, as at the edge of a flight, and return the blanked pixels.

        They become no-data, or the plain black or white of a border that is not marked as such.
        """
        lost, kind = self._beyond_a_line(pixels, nearest=0), self._uniform(1)
        if kind < 0.5:
            valid &= ~lost
        else:
            white = self.mean + 3 * self.spread
            pixels.copy_(torch.where(lost, 0 if kind < 0.8 else white, pixels))
        return lost

    def _beyond_a_line(self, pixels: Tensor, nearest: float) -> Tensor:
        """The pixels beyond a random line, `nearest` to 1 half-widths from the centre."""
        turn, share = self._uniform(2).tolist()
        along = torch.linspace(-1, 1, pixels.shape[1])
        past = along * math.cos(2 * math.pi * turn) + along[:, None] * math.sin(2 * math.pi * turn)
        return torch.gt(past, nearest + share * (1 - nearest))


def _patch(crop: Tensor, view: Tensor, sharp: bool, patch_px: int) -> Tensor:
    """The middle of a crop, transformed by `view`. A `sharp` view only flips and transposes."""
    if sharp:
        edge = (crop.shape[1] - patch_px) // 2
        patch = crop[:, edge : edge + patch_px, edge : edge + patch_px]
        backwards = [dim for dim, sign in zip((1, 2), view.sum(0).flip(0), strict=True) if sign < 0]
        return (patch if view[0, 0].round() else patch.mT).flip(backwards).float()
    along = (torch.arange(patch_px) + (1 - patch_px) / 2) * 2 / crop.shape[1]
    col, row = (along * weights[0] + along[:, None] * weights[1] for weights in view)
    planes = crop[:-2] if crop[-1].min() else crop
    grid = torch.stack([col, row], dim=2)
    patch = F.grid_sample(planes[None].float(), grid[None], align_corners=False)[0]
    return F.pad(patch, (0, 0, 0, 0, 0, len(crop) - len(planes)), value=1)
