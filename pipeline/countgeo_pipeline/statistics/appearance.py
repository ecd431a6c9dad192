"""What imagery looks like, in a few cheap figures, and whether that is like the training data."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from countgeo_pipeline.arrays import Floats, Mask, Pixels

PATCH_PX = 32
"""Every network's tiles lie on multiples of this, so no patch depends on the tiling."""
FEATURES = 6
"""Brightness, the darkest spot, contrast, fine detail, and two of colour."""
_STEP_PX = 4
_SAMPLES = PATCH_PX // _STEP_PX
_WINDOWS = (1, 2, 4, 8)
"""Sides, in patches. Small ground varies more than large, so each size has its own limit."""
_USUAL_SHARES = (0.97, 0.97, 0.97, 0.95)
_LEAST_LIMIT = 5.0
MIN_FEATURE_STD = np.array([0.03, 0.03, 0.05, 0.05, 0.015, 0.015])
"""The least spread of each figure, however uniform the training images were."""


def patch_appearance(pixels: Pixels, valid: Mask) -> Floats:
    """The figures of each whole patch -> (FIGURES, down, across). NaN where it is half no-data.

    They come from the first three bands, at one short diagonal of pixels in each small square.
    """
    down, across = (side // PATCH_PX for side in valid.shape)

    def sampled(plane: Pixels, offset: int = 0) -> Pixels:
        rows, cols = (slice(offset, side * PATCH_PX, _STEP_PX) for side in (down, across))
        return plane[rows, cols]

    def by_patch(plane: Pixels, combine: np.ufunc = np.add) -> Floats:
        strips = combine.reduce(plane.reshape(down, _SAMPLES, across * _SAMPLES), axis=1)
        return np.asarray(combine.reduce(strips.reshape(down, across, _SAMPLES), axis=2))

    used = sampled(valid) & sampled(valid, 1) & sampled(valid, 2)
    weights = used.astype(np.float32)
    samples = by_patch(weights)
    red, green, blue = (sampled(pixels[min(band, len(pixels) - 1)]) * weights for band in range(3))
    second, third = (sampled(pixels[min(1, len(pixels) - 1)], at) * weights for at in (1, 2))
    grey = (red + green + blue) / 3

    def mean(plane: Floats) -> Floats:
        return by_patch(plane) / np.maximum(samples, 1)

    level = mean(np.abs(grey)) + 1e-12
    contrast = np.sqrt(np.maximum(mean(grey**2) - mean(grey) ** 2, 0))
    figures = [
        np.sqrt(level),
        np.sqrt(by_patch(np.where(used, grey, np.inf), np.minimum).clip(0)),
        np.log(contrast / level + 0.01),
        np.log(np.minimum(mean(np.abs(green - 2 * second + third)) / level, 4) + 0.005),
        *((mean(band - green) / level).clip(-3, 3) for band in (red, blue)),
    ]
    return np.where(samples >= _SAMPLES**2 / 2, figures, np.nan).astype(np.float16)


def weighted(looks: Floats, weights: Floats | float = 1.0) -> Floats:
    """The weights, then each figure times them. Summed over any ground, these give its means."""
    known = np.where(np.isnan(looks[0]), 0.0, weights)
    return np.concatenate([known[None], np.nan_to_num(looks.astype(np.float64)) * known])


class AppearanceRange(NamedTuple):
    """The range of the training imagery's figures, as a limit on Mahalanobis distance."""

    mean: tuple[float, ...]
    inverse_covariance: tuple[float, ...]
    limits: tuple[float, ...]
    """For ground of each of four sizes, the distance that nearly all of it keeps within."""

    @classmethod
    def of(cls, images: Iterable[tuple[Pixels, Mask]]) -> "AppearanceRange | None":
        """None where there are too few patches to tell."""
        patches = [weighted(patch_appearance(*image)) for image in images]
        sizes = [np.hstack([_window_means(p, side) for p in patches]).T for side in _WINDOWS]
        if len(sizes[-1]) < 2:
            return None
        usual = cls._around(sizes[-1], sizes[0])
        # A few odd places, such as a lake, would stretch the range towards them.
        distances = usual._distances(sizes[-1])
        ordinary = distances <= np.quantile(distances, 0.95, method="higher")
        usual = cls._around(sizes[-1][ordinary], sizes[0])
        limits = (
            max(float(np.quantile(usual._distances(windows), share)), _LEAST_LIMIT)
            for windows, share in zip(sizes, _USUAL_SHARES, strict=True)
        )
        return usual._replace(limits=tuple(limits))

    def excludes(self, sums: Floats) -> Mask:
        """Which pieces of ground are unlike it, from their (1 + FIGURES, n) sums of `weighted`."""
        patches = np.maximum(sums[0], 1e-6)
        limits = np.interp(np.sqrt(patches), _WINDOWS, self.limits)
        return np.asarray((sums[0] > 1e-6) & (self._distances((sums[1:] / patches).T) > limits))

    @classmethod
    def _around(cls, windows: Floats, patches: Floats) -> "AppearanceRange":
        mean = windows.mean(axis=0)
        trifles = MIN_FEATURE_STD * np.r_[mean[0], mean[0], np.ones(FEATURES - 2)]
        # A few windows understate the spread in some direction. Their patches make up for it.
        few = 2 * np.cov(patches.T) / len(windows)
        inverse = np.linalg.inv(np.cov(windows.T) + few + np.diag(trifles**2))
        return cls(tuple(mean.tolist()), tuple(inverse.ravel().tolist()), ())

    def _distances(self, figures: Floats) -> Floats:
        offsets = figures - self.mean
        inverse = np.reshape(self.inverse_covariance, (FEATURES, FEATURES))
        return np.asarray(np.sqrt(((offsets @ inverse) * offsets).sum(axis=1)))


def _window_means(patches: Floats, side: int) -> Floats:
    """The mean figures of squares of patches -> (FIGURES, squares that hold any)."""
    planes, down, across = patches.shape
    padded = np.pad(patches, [(0, 0), (0, -down % side), (0, -across % side)])
    squares = padded.reshape(planes, -(-down // side), side, -(-across // side), side)
    sums = squares.sum(axis=(2, 4))
    return np.asarray(sums[1:, sums[0] > 0] / sums[0, sums[0] > 0])
