"""Turning crops into varied training patches."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from countgeo_models.architecture import CELL_PX
from countgeo_models.network import Network


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    """(batch, bands, side, side), unscaled"""
    valid: Tensor
    """(batch, side, side)"""
    known: Tensor
    """(batch, side / 8, side / 8): the part of each cell where the labels are complete"""
    dots: list[Tensor]
    """(n, 2) for each patch"""
    totals: Tensor | None
    """(batch,), in place of dots, where counts are the only labels"""


@dataclass(frozen=True)
class Augmenter:
    """Draws from torch's global generator, which the training seed sets."""

    turn: bool
    scale_jitter: float
    colour_jitter: float
    blank_share: float

    def crop_px(self, patch_px: int) -> int:
        """The side of a crop that holds the patch at any angle and scale."""
        return 2 * math.ceil(
            patch_px / 2 * math.exp(self.scale_jitter) * (2**0.5 if self.turn else 1)
        )

    def __call__(
        self,
        crops: Tensor,
        dots: list[Tensor],
        totals: Tensor | None,
        patch_px: int,
        network: Network,
    ) -> Batch:
        """`crops` are (batch, bands + 2, side, side), with valid and known as their last planes.

        `dots` are measured from each crop's centre.
        """
        count, device = len(crops), crops.device
        views = self._views(count).to(device)
        theta = F.pad(views * patch_px / crops.shape[2], (0, 1))
        grid = F.affine_grid(theta, [count, 1, patch_px, patch_px], align_corners=False)
        patches = F.grid_sample(crops.float(), grid, align_corners=False)
        valid, known = patches[:, -2] > 0.99, patches[:, -1]
        pixels = self._recolour(patches[:, :-2], network.mean, network.spread)

        moved = []
        for index, inverse in enumerate(torch.linalg.inv(views)):
            xy = dots[index] @ inverse.T + patch_px / 2
            xy = xy[((xy >= 0) & (xy < patch_px)).all(dim=1)]
            shown = known[index] > 0
            if totals is None and torch.rand(()) < self.blank_share:
                shown &= ~_blank(pixels[index], valid[index], network)
            col, row = xy.long().unbind(1)
            moved.append(xy[shown[row, col]])
        return Batch(pixels, valid, F.avg_pool2d(known * valid, CELL_PX), moved, totals)

    def _views(self, count: int) -> Tensor:
        """(count, 2, 2) maps from patch to crop. Half keep whole pixels, and so stay sharp."""
        free = torch.rand(count) < 0.5
        angle = torch.rand(count) * 4 * self.turn
        angle = torch.where(free, angle, angle.floor()) * math.pi / 2
        scale = (free * self.scale_jitter * (2 * torch.rand(count) - 1)).exp()
        mirror = torch.randint(2, (count,)) * 2 - 1
        cos, sin = scale * angle.cos(), scale * angle.sin()
        return torch.stack([cos * mirror, -sin, sin * mirror, cos], dim=1).view(count, 2, 2)

    def _recolour(self, pixels: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
        """Change contrast and brightness, and to a lesser degree each band's own."""
        count, bands = pixels.shape[:2]
        shared = torch.randn(2, count, 1, 1, 1).to(mean) * self.colour_jitter
        own = torch.randn(2, count, bands, 1, 1).to(mean) * self.colour_jitter
        gain, shift = 1 + shared[0] + own[0] / 3, 2 * shared[1] + own[1] / 2
        return torch.addcmul(mean * (1 - gain) + spread * shift, pixels, gain)


def _blank(pixels: Tensor, valid: Tensor, network: Network) -> Tensor:
    """Cut a straight edge through one patch, as the edge of a flight does. Returns what is lost.

    Beyond it lies no-data, or the plain black or white of a collar that is not marked as such.
    """
    side = len(valid)
    along = torch.arange(side, device=valid.device) - side / 2
    angle, depth, kind = torch.rand(3).tolist()
    angle *= 2 * math.pi
    beyond: Tensor = along * math.cos(angle) + along[:, None] * math.sin(angle) > depth * side / 2
    if kind < 0.5:
        valid &= ~beyond
    else:
        fill = torch.zeros_like(network.mean) if kind < 0.8 else network.mean + 3 * network.spread
        pixels.copy_(torch.where(beyond, fill, pixels))
    return beyond
