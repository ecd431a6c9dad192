"""Spoiling a training patch as real imagery is spoiled: by shade, haze, JPEG and no-data."""

import io
import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_MAX_HAZE = 0.45
_JPEG_QUALITY = (55, 95)
_PARCEL_PX = (24, 96)


@dataclass(frozen=True)
class Degrader:
    """Each method changes one patch in place. Its pixels are unscaled: (bands, side, side)."""

    generator: torch.Generator
    mean: Tensor
    spread: Tensor
    """Each band's mean and standard deviation: (bands, 1, 1)."""

    def shade(self, pixels: Tensor) -> None:
        """Cast the shadow of a building or a cloud on a part of the patch, or on all of it."""
        depth, *tint = self._uniform(1 + len(pixels))
        light = (0.25 + 0.55 * depth) * (0.85 + 0.3 * pixels.new_tensor(tint))[:, None, None]
        black = self.mean - torch.minimum(3 * self.spread, self.mean.abs())
        shaded = self._beyond_a_line(len(pixels[0]), nearest=-1.5)
        pixels.copy_(torch.where(shaded, torch.lerp(black, pixels, light), pixels))

    def haze(self, pixels: Tensor) -> None:
        """Mix in a pale grey."""
        thickness, brightness = self._uniform(2)
        # A band in other units, such as a height, must stay near its own values.
        grey = self.mean[:3].median().clamp(self.mean - self.spread, self.mean + self.spread)
        pixels.lerp_(grey + (1 + 2 * brightness) * self.spread, _MAX_HAZE * thickness)

    def compress(self, pixels: Tensor) -> None:
        """Save the first three bands, or the first, as a JPEG with colour at half resolution."""
        bands = 3 if len(pixels) >= 3 else 1
        mean, spread = self.mean[:bands], self.spread[:bands]
        black = torch.where(mean > 0, (mean - 4 * spread).clamp(min=0), mean - 4 * spread)
        step = (mean + 4 * spread - black) / 255
        levels = ((pixels[:bands] - black) / step).round_()
        stored = levels.clamp(0, 255)
        quality, *phase = self._uniform(3)
        top, left = (int(16 * share) for share in phase)  # JPEG's blocks can start anywhere.
        padded = np.pad(stored.byte().permute(1, 2, 0), [(top, 0), (left, 0), (0, 0)], "edge")
        file = io.BytesIO()
        Image.fromarray(padded.squeeze()).save(
            file, "JPEG", quality=round(np.interp(quality, (0, 1), _JPEG_QUALITY))
        )
        read = torch.from_numpy(np.atleast_3d(np.array(Image.open(file))))[top:, left:]
        pixels[:bands] += (read.permute(2, 0, 1) - stored) * step

    def add_collar(self, pixels: Tensor) -> Tensor:
        """Paint one side black or white, as at the edge of a flight. Returns the painted pixels."""
        lost = self._beyond_a_line(len(pixels[0]), nearest=0)
        colour = 0 if self._uniform(1)[0] < 0.6 else self.mean + 3 * self.spread
        pixels.copy_(torch.where(lost, colour, pixels))
        return lost

    def no_data(self, side: int) -> Tensor:
        """A mask of the pixels that are lost where imagery is clipped to strips or to parcels."""
        turn, is_turned, is_strip = self._uniform(3)
        turn = turn if is_turned < 0.5 else math.floor(4 * turn) / 4
        lost = torch.zeros(side, side, dtype=torch.bool)
        for direction in (turn,) if is_strip < 0.4 else (turn, turn + 1 / 4):
            width, gap, phase = self._uniform(3)
            width_px = np.interp(width, (0, 1), _PARCEL_PX)
            period_px = width_px + 4 + 28 * gap
            lost |= (_along(side, direction) * side / 2 + phase * period_px) % period_px > width_px
        return lost

    def _uniform(self, count: int) -> list[float]:
        return torch.rand(count, generator=self.generator).tolist()

    def _beyond_a_line(self, side: int, nearest: float) -> Tensor:
        """The pixels beyond a random line, `nearest` to 1 half-widths from the centre."""
        turn, share = self._uniform(2)
        return torch.gt(_along(side, turn), nearest + share * (1 - nearest))


def _along(side: int, turn: float) -> Tensor:
    """Each pixel's distance from the centre in half-widths, in a direction given in whole turns."""
    axis = torch.linspace(-1, 1, side)
    return axis * math.cos(2 * math.pi * turn) + axis[:, None] * math.sin(2 * math.pi * turn)
