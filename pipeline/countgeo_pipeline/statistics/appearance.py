"""Cheap colour and texture features of imagery, and a test of whether they match training."""

from collections.abc import Iterable, Sequence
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
_FAMILIAR_OUTLIERS = 0.1
"""Images are familiar while at most this share of their largest windows is out of range."""
MIN_FEATURE_STD = np.array([0.03, 0.03, 0.05, 0.05, 0.015, 0.015])
"""A floor on each feature's standard deviation, for very uniform training images."""
_DARKEST, _DARKEST_WEIGHT = 1, 0.5
"""The index of the darkest value, and the share of its squared z-score that is added to a squared
distance. Haze lifts it, but also moves the other features as bright, plain terrain does."""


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

    used = np.ones((down * _SAMPLES, across * _SAMPLES), bool)
    if not (is_whole := valid.all()):
        used = sampled(valid) & sampled(valid, 1) & sampled(valid, 2)
    samples = by_patch(used.astype(np.float32))

    def values(band: int, offset: int = 0) -> Floats:
        plane = sampled(pixels[min(band, len(pixels) - 1)], offset)
        plane = plane.astype(np.promote_types(plane.dtype, np.float32))
        return plane if is_whole else plane * used

    red, green, blue, second, third = values(0), values(1), values(2), values(1, 1), values(1, 2)
    grey = (red + green + blue) / 3

    def mean(plane: Floats) -> Floats:
        return by_patch(plane) / np.maximum(samples, 1)

    level = mean(np.abs(grey)) + 1e-12
    contrast = np.sqrt(np.maximum(mean(grey**2) - mean(grey) ** 2, 0))
    features = [
        np.sqrt(level),
        np.sqrt(by_patch(grey if is_whole else np.where(used, grey, np.inf), np.minimum).clip(0)),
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

    def widened_for(self, images: Sequence[tuple[Pixels, Mask]]) -> "AppearanceRange":
        """Return this range if it accepts nearly all of the images, or else one that has theirs.

        The range of a few images is loose, so including it needlessly would let thick haze pass.
        """
        patches = (weighted(patch_appearance(*image)) for image in images)
        windows = np.hstack([_window_means(p, _WINDOWS[-1]) for p in patches]).T
        if (self._distances(windows) > self.limits[-1]).sum() <= _FAMILIAR_OUTLIERS * len(windows):
            return self
        other = self.of(images)
        return self.including(other) if other else self

    def including(self, other: "AppearanceRange") -> "AppearanceRange":
        """Return a range that accepts all that either range accepts, for areas of every size.

        It is the smallest of several blends of the two, each widened just enough to hold both.
        So where one range holds the other, the result is that range.
        """
        blends = (self._blended(other, share) for share in np.linspace(0, 1, 21))
        return min(blends, key=AppearanceRange._log_volume)

    def _blended(self, other: "AppearanceRange", share: float) -> "AppearanceRange":
        offset = np.subtract(other.mean, self.mean)
        first, second = (np.linalg.inv(r._inverse) * r.limits[-1] ** 2 for r in (self, other))
        spread = (1 - share) * (first + share * np.outer(offset, offset)) + share * second
        inverse = np.linalg.inv(spread / _MIN_LIMIT**2)
        mean = self.mean + share * offset
        blend = AppearanceRange(tuple(mean.tolist()), tuple(inverse.ravel().tolist()), ())
        # The farthest distance is convex in a limit, so interpolated limits hold both ranges too.
        limits = np.maximum(blend._farthest(self), blend._farthest(other))
        return blend._replace(limits=tuple(limits.tolist()))

    def _farthest(self, other: "AppearanceRange") -> Floats:
        """Return, for each window size, a close upper bound on the distances within `other`."""
        own, others = (np.linalg.cholesky(r._inverse) for r in (self, other))
        axes, lengths, _ = np.linalg.svd(np.linalg.solve(others, own).T)
        offsets = np.subtract(other.mean, self.mean) @ own @ axes
        # Each Lagrange multiplier above the longest axis squared gives a bound. The least is exact.
        multipliers = lengths[0] ** 2 * (1 + np.geomspace(1e-9, 1e6, 500)[:, None])
        shifts = (offsets**2 * multipliers / (multipliers - lengths**2)).sum(axis=1, keepdims=True)
        return np.asarray(np.sqrt((multipliers * np.square(other.limits) + shifts).min(axis=0)))

    def _log_volume(self) -> float:
        """Return the log of the range's volume, less a constant, averaged over window sizes."""
        log_determinant = np.linalg.slogdet(self._inverse)[1]
        return float(FEATURES * np.log(self.limits).mean() - log_determinant / 2)

    @property
    def _inverse(self) -> Floats:
        return np.reshape(self.inverse_covariance, (FEATURES, FEATURES))

    @classmethod
    def _fit(cls, windows: Floats, patches: Floats) -> "AppearanceRange":
        mean = windows.mean(axis=0)
        min_std = MIN_FEATURE_STD * np.r_[mean[0], mean[0], np.ones(FEATURES - 2)]
        # Few windows understate the covariance, so some of the patches' covariance is added.
        correction = 2 * np.cov(patches.T) / len(windows)
        covariance = np.cov(windows.T) + correction + np.diag(min_std**2)
        inverse = np.linalg.inv(covariance)
        inverse[_DARKEST, _DARKEST] += _DARKEST_WEIGHT / covariance[_DARKEST, _DARKEST]
        return cls(tuple(mean.tolist()), tuple(inverse.ravel().tolist()), ())

    def _distances(self, features: Floats) -> Floats:
        offsets = features - self.mean
        return np.asarray(np.sqrt(((offsets @ self._inverse) * offsets).sum(axis=1)))


def _window_means(patches: Floats, side: int) -> Floats:
    """Average the features over windows of patches -> (FEATURES, windows that hold data)."""
    planes, down, across = patches.shape
    padded = np.pad(patches, [(0, 0), (0, -down % side), (0, -across % side)])
    squares = padded.reshape(planes, -(-down // side), side, -(-across // side), side)
    sums = squares.sum(axis=(2, 4))
    return np.asarray(sums[1:, sums[0] > 0] / sums[0, sums[0] > 0])
