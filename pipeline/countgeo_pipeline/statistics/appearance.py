"""Cheap colour and texture features of imagery, and a test of whether they match training."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from countgeo_pipeline.arrays import Floats, Mask, Pixels

PATCH_PX = 32
"""Features are measured on patches of this side. Tiles start at multiples of it, so split none."""
FEATURES = 6
"""The number of features: brightness, darkest value, contrast, detail, two colour differences."""
_STEP_PX = 4
_SAMPLES = PATCH_PX // _STEP_PX
_WINDOWS = (1, 2, 4, 8)
"""Window sides, in patches. Small areas vary more than large, so each size has its own limit."""
_LIMIT_QUANTILES = (0.97, 0.97, 0.97, 0.95)
_MIN_LIMIT = 5.0
MIN_FEATURE_STD = np.array([0.03, 0.03, 0.05, 0.05, 0.015, 0.015])
"""A floor on each feature's standard deviation, for very uniform training images."""


def patch_appearance(pixels: Pixels, valid: Mask) -> Floats:
    """Return each patch's features -> (FEATURES, down, across), or NaN if it is mostly no-data.

    They use the first three bands, sampled at three diagonal pixels in every 4 x 4 square.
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
    features = [
        np.sqrt(level),
        np.sqrt(by_patch(np.where(used, grey, np.inf), np.minimum).clip(0)),
        np.log(contrast / level + 0.01),
        np.log(np.minimum(mean(np.abs(green - 2 * second + third)) / level, 4) + 0.005),
        *((mean(band - green) / level).clip(-3, 3) for band in (red, blue)),
    ]
    return np.where(samples >= _SAMPLES**2 / 2, features, np.nan).astype(np.float16)


def weighted(features: Floats, weights: Floats | float = 1.0) -> Floats:
    """Stack the weights and the weighted features. Their sums over an area give its means."""
    known = np.where(np.isnan(features[0]), 0.0, weights)
    return np.concatenate([known[None], np.nan_to_num(features.astype(np.float64)) * known])


class AppearanceRange(NamedTuple):
    """The range of the training imagery's features, as a limit on Mahalanobis distance."""

    mean: tuple[float, ...]
    inverse_covariance: tuple[float, ...]
    limits: tuple[float, ...]
    """For each window size, the distance that nearly all training windows stay within."""

    @classmethod
    def of(cls, images: Iterable[tuple[Pixels, Mask]]) -> "AppearanceRange | None":
        """Fit the range to training images. Return None if they have too few patches."""
        patches = [weighted(patch_appearance(*image)) for image in images]
        sizes = [np.hstack([_window_means(p, side) for p in patches]).T for side in _WINDOWS]
        if len(sizes[-1]) < 2:
            return None
        usual = cls._fit(sizes[-1], sizes[0])
        # A few odd places, such as a lake, would stretch the range towards them.
        distances = usual._distances(sizes[-1])
        ordinary = distances <= np.quantile(distances, 0.95, method="higher")
        usual = cls._fit(sizes[-1][ordinary], sizes[0])
        limits = (
            max(float(np.quantile(usual._distances(windows), share)), _MIN_LIMIT)
            for windows, share in zip(sizes, _LIMIT_QUANTILES, strict=True)
        )
        return usual._replace(limits=tuple(limits))

    def excludes(self, sums: Floats) -> Mask:
        """Return which areas are out of range, given their (1 + FEATURES, n) sums of `weighted`."""
        patches = np.maximum(sums[0], 1e-6)
        limits = np.interp(np.sqrt(patches), _WINDOWS, self.limits)
        return np.asarray((sums[0] > 1e-6) & (self._distances((sums[1:] / patches).T) > limits))

    @classmethod
    def _fit(cls, windows: Floats, patches: Floats) -> "AppearanceRange":
        mean = windows.mean(axis=0)
        min_std = MIN_FEATURE_STD * np.r_[mean[0], mean[0], np.ones(FEATURES - 2)]
        # Few windows understate the covariance, so some of the patches' covariance is added.
        correction = 2 * np.cov(patches.T) / len(windows)
        inverse = np.linalg.inv(np.cov(windows.T) + correction + np.diag(min_std**2))
        return cls(tuple(mean.tolist()), tuple(inverse.ravel().tolist()), ())

    def _distances(self, features: Floats) -> Floats:
        offsets = features - self.mean
        inverse = np.reshape(self.inverse_covariance, (FEATURES, FEATURES))
        return np.asarray(np.sqrt(((offsets @ inverse) * offsets).sum(axis=1)))


def _window_means(patches: Floats, side: int) -> Floats:
    """Average the features over windows of patches -> (FEATURES, windows that hold data)."""
    planes, down, across = patches.shape
    padded = np.pad(patches, [(0, 0), (0, -down % side), (0, -across % side)])
    squares = padded.reshape(planes, -(-down // side), side, -(-across // side), side)
    sums = squares.sum(axis=(2, 4))
    return np.asarray(sums[1:, sums[0] > 0] / sums[0, sums[0] > 0])
