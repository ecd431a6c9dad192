"""Cutting a map of tokens into attention windows, and positions inside a window."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from countgeo_models.network.architecture import Window


def as_windows(tokens: Tensor, window: Window) -> Tensor:
    """A view of (..., rows, cols, width) as (..., down, across, *window, width)."""
    rows, cols = window
    *batch, height, length, width = tokens.shape
    cut = tokens.view(*batch, height // rows, rows, length // cols, cols, width)
    return cut.transpose(-4, -3)


def as_sequences(windows: Tensor) -> Tensor:
    """(..., rows, cols, width) -> (windows, rows * cols, width)."""
    rows, cols, width = windows.shape[-3:]
    return windows.reshape(-1, rows * cols, width)


def as_map(sequences: Tensor, window: Window, shape: Sequence[int]) -> Tensor:
    """Put sequences back together as the (batch, rows, cols, width) map they were cut from."""
    rows, cols = window
    return sequences.view(-1, shape[2] // cols, rows, cols, shape[3]).transpose(1, 2).reshape(shape)


def centres_px(window: Window, stride_px: int) -> Tensor:
    """The (col, row) centre of each cell, from the window's corner -> (rows * cols, 2)."""
    cells = torch.cartesian_prod(torch.arange(window[0]), torch.arange(window[1]))
    return (cells.flip(1) + 0.5) * stride_px


def sine_embedding(positions_px: Tensor, width: int) -> Tensor:
    """(n, 2) -> (n, width), with wavelengths from 16 to 512 px.

    Positions are local to a window and in pixels, so that nothing depends on the tile.
    """
    wavelengths_px = torch.logspace(4, 9, width // 4, base=2)
    angles = (2 * math.pi * positions_px[:, :, None] / wavelengths_px).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)
