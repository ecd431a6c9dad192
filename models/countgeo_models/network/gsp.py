"""Global Sum Pooling (Aich and Stavness, 2018), as a count map.

The paper sums features over the image and applies a linear layer. The two commute, so here the
layer comes first and gives a count per cell. The sum over any region is then its count.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from countgeo_models.network.architecture import CELL_PX, GspSize

_EMPTY_LOGIT = -4.0
"""The head's initial bias. It predicts almost no objects, since most cells hold none."""


class GspHead(nn.Module):
    def __init__(self, size: GspSize, width: int) -> None:
        super().__init__()
        self.signed = size.signed
        # A bias outside the softplus would add a count to every empty cell.
        self.linear = nn.Linear(width, 1, bias=not size.signed)
        if size.signed:
            nn.init.zeros_(self.linear.weight)
        else:
            nn.init.constant_(self.linear.bias, _EMPTY_LOGIT)

    def forward(self, features: Tensor) -> Tensor:
        """(batch, width, rows, cols) -> fp32 counts, (batch, rows, cols)."""
        linear: Tensor = self.linear(features.permute(0, 2, 3, 1)).float().squeeze(3)
        return linear / CELL_PX**2 if self.signed else F.softplus(linear)


def dots_per_cell(points: Sequence[Tensor], known: Tensor) -> Tensor:
    """Share each (col, row) dot between its four nearest cells, as far as they are `known`.

    `known` and the result are (batch, rows, cols). A dot beside no-data still weighs 1.
    """

    def shares(along_px: Tensor, cells: int) -> Tensor:
        position = (along_px / CELL_PX - 0.5).clamp(0, cells - 1)
        return (1 - (position[:, None] - torch.arange(cells).to(position)).abs()).relu()

    maps = []
    for xy, weights in zip(points, known, strict=True):
        down, across = shares(xy[:, 1], len(weights)), shares(xy[:, 0], len(weights[0]))
        totals = (down @ weights * across).sum(1, keepdim=True).clamp(min=1e-6)
        maps.append((down / totals).T @ across * weights)
    return torch.stack(maps)


def window_loss(counts: Tensor, dots: Tensor, windows_px: Sequence[int], signed: bool) -> Tensor:
    """The error of the sums over every window of each size, per object.

    Small windows show where the objects are, and large ones hold the total right.
    """
    maps = torch.stack([counts, dots], dim=1)
    losses = []
    for window_px in windows_px:
        side = min(window_px // CELL_PX, *counts.shape[1:])
        sums = F.avg_pool2d(maps, side, max(side // 4, 1), divisor_override=1)
        losses.append(_error(sums[:, 0], sums[:, 1], signed).mean() * counts.numel() / side**2)
    return torch.stack(losses).mean() / dots.sum().clamp(min=len(dots))


def total_loss(counts: Tensor, totals: Tensor, signed: bool) -> Tensor:
    """The error of each patch's sum, for labels that are counts with no positions."""
    return _error(counts.sum((1, 2)), totals, signed).mean()


def _error(predicted: Tensor, true: Tensor, signed: bool) -> Tensor:
    """The Poisson deviance, or the absolute error for a head whose counts can be negative.

    The deviance is least at the mean count. An absolute error is least at the median, which in a
    small window is zero.
    """
    if signed:
        return (predicted - true).abs()
    return predicted - true + torch.xlogy(true, true) - true * (predicted + 1e-6).log()
