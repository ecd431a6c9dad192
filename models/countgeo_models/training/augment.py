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
from countgeo_models.training.degrade import Degrader

Turns = Literal["auto", "any", "upright"]


class Augmentation(Struct, frozen=True, forbid_unknown_fields=True):
    turns: Turns = "auto"
    """Whether patches are turned to any angle, or only mirrored and tilted."""
    scale_jitter: Annotated[float, Meta(ge=0, le=0.7)] = 0.15
    colour_jitter: Share = 0.1
    blank_share: Share = 0.05
    """The share of patches that get a black or white border."""
    shade_share: Share = 0
    """The share of patches on which a shadow is cast."""
    rgb_share: Share = 0
    """The share of patches with green in place of the bands beyond RGB, so RGB can be counted."""
    clip_share: Share = 0.2
    """The share of patches that no-data cuts into strips or parcels."""
    haze_share: Share = 0.25
    jpeg_share: Share = 0.25
    tilt_degrees: Annotated[float, Meta(ge=0, le=180)] = 25
    """The most that an upright patch leans, since a scene's grid may be turned."""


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
    tokens: Tensor | None = None
    """The cached output of a frozen transformer, for the `dinov2` trunk."""

    def to(self, device: torch.device) -> "Batch":
        def sent(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=True)

        totals, tokens = (None if t is None else sent(t) for t in (self.totals, self.tokens))
        maps = sent(self.pixels), sent(self.valid), sent(self.known)
        return Batch(*maps, list(map(sent, self.dots)), totals, tokens)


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
        return 2 * math.ceil(patch_px / 2 * math.exp(self.settings.scale_jitter) * 2**0.5)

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
            self._degrade(pixels[index])
            shown = known[index] > 0
            if totals is None:
                shown &= ~self._blank(pixels[index], valid[index])
            col, row = xy.long().unbind(1)
            moved.append(xy[shown[row, col]])
        known = F.avg_pool2d(known * valid, CELL_PX)
        return Batch(pixels, valid, known, moved, totals)

    def _uniform(self, count: int) -> Tensor:
        return torch.rand(count, generator=self.generator)

    def _views(self, count: int) -> tuple[Tensor, Tensor]:
        """Random (count, 2, 2) maps from patch to crop, and which of them need no interpolation."""
        free = self._uniform(count) < 0.5
        if self.settings.turns == "any":
            quarters = self._uniform(count) * 4
            angle = torch.where(free, quarters, quarters.floor()) * math.pi / 2
        else:
            angle = free * math.radians(self.settings.tilt_degrees) * (2 * self._uniform(count) - 1)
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

    def _degrade(self, pixels: Tensor) -> None:
        settings, degrader = self.settings, Degrader(self.generator, self.mean, self.spread)
        # One draw decides both JPEG and RGB, since a JPEG has no fourth band.
        shade, haze, saved = self._uniform(3).tolist()
        if shade < settings.shade_share:
            degrader.shade(pixels)
        if haze < settings.haze_share:
            degrader.haze(pixels)
        if saved < settings.jpeg_share:
            degrader.compress(pixels)
        if saved < settings.rgb_share:
            pixels[3:] = pixels[1:2]  # Green stands in, as for an RGB scene.

    def _blank(self, pixels: Tensor, valid: Tensor) -> Tensor:
        """Perhaps hide parts of a patch, by no-data or a border. Returns the hidden pixels."""
        degrader, kind = Degrader(self.generator, self.mean, self.spread), self._uniform(1)
        if kind < self.settings.clip_share:
            valid &= ~degrader.no_data(len(valid))
        elif kind > 1 - self.settings.blank_share:
            return degrader.add_collar(pixels)
        return ~valid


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
