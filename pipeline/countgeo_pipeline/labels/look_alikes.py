"""Estimating whether the gaps between dots hold unlabelled objects, from how the pixels look.

A pixel's features are its colour and its edge strength, each blurred at four scales. One Gaussian
is fitted to the features at the dots, and one to those of all pixels. A look-alike is a pixel that
fits the first as most dots do, and fits it better than the second by as much as the median dot.
"""

from collections.abc import Callable, Iterator

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Mask
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.reader import read_window
from countgeo_pipeline.labels.gaps import RADIUS_PER_SPACING, Gaps

_WINDOWS = 96
_WINDOW_PX = 256
_SPACING_PX = 24
"""Images are reduced, by up to `_MAX_REDUCTION`, until the dots are about this far apart."""
_MAX_REDUCTION = 3
_PIXELS = 384_000
"""The windows share this sample. Look-alikes are rare, so a small image is searched whole."""
_LEAST_DOTS = 8


def look_alike_ratio(all_gaps: list[Gaps]) -> float:
    """How common look-alikes are in the gaps, relative to the rest. Near 1 if objects are there."""
    samples = list(_samples(all_gaps))
    if not samples:
        return 0
    at_dots, anywhere, in_gap = (np.concatenate(parts) for parts in zip(*samples, strict=True))
    if len(at_dots) < _LEAST_DOTS or in_gap.all() or not in_gap.any():
        return 0
    # With no more dots than features, an unshrunk Gaussian would fit those dots and nothing else.
    spread, scarcity = np.cov(anywhere.T), at_dots.shape[1] / len(at_dots)
    floor = 0.3 * scarcity * np.diag(spread) + 1e-6 * (anywhere.var() + 1e-6)
    shrinkage = (0.1 + scarcity) * spread + np.diag(floor)
    objects, background = (_distance_from(values, shrinkage) for values in (at_dots, anywhere))
    typical = np.median(background(at_dots) - objects(at_dots))
    distances = objects(anywhere) - 1e-6
    alike = background(anywhere) - distances >= typical
    alike &= distances <= np.percentile(objects(at_dots), 75)
    return float(alike[in_gap].mean() / max(alike[~in_gap].mean(), 1e-4))


def _distance_from(features: Floats, shrinkage: Floats) -> Callable[[Floats], Floats]:
    """The squared Mahalanobis distance from a Gaussian that is fitted to features."""
    mean = features.mean(axis=0)
    whitening = np.linalg.inv(np.linalg.cholesky(np.cov(features.T) + shrinkage))
    return lambda others: np.square((others - mean) @ whitening.T).sum(axis=1)


def _samples(all_gaps: list[Gaps]) -> Iterator[tuple[Floats, Floats, Mask]]:
    """For some windows: the features at the dots and at random pixels, and which are in gaps."""
    spacing_px = np.median([gaps.radius_px for gaps in all_gaps]) / RADIUS_PER_SPACING
    step = int(np.clip(round(spacing_px / _SPACING_PX), 1, _MAX_REDUCTION))
    windows = [
        (gaps, box)
        for gaps in all_gaps
        for box in Box(0, 0, gaps.area.scene.width, gaps.area.scene.height).split(_WINDOW_PX * step)
        if min(box.shape) >= 4 * step
    ]
    bands = min(gaps.area.scene.bands.count for gaps in all_gaps)
    rng = np.random.default_rng(0)
    for at in np.sort(rng.permutation(len(windows))[:_WINDOWS]):
        gaps, box = windows[at]
        pixels, valid = read_window(gaps.area.scene, box)
        rows, cols = np.array(box.shape) // step
        blocks = pixels[:, : rows * step, : cols * step].reshape(-1, rows, step, cols, step)
        small = np.nan_to_num(blocks.mean(axis=(2, 4), dtype=np.float32))
        # Grey images among colour ones leave only brightness in common.
        features = _features(
            small if len(small) == bands else small.mean(axis=0)[None].repeat(bands, 0)
        )
        dots = ((gaps.area.dots - box.corner) // step).astype(int)
        dots = dots[((dots >= 0) & (dots < (cols, rows))).all(axis=1)]
        drawn = rng.permutation(rows * cols)[: _PIXELS // min(len(windows), _WINDOWS)]
        xy = np.column_stack([drawn % cols, drawn // cols])
        xy = xy[valid[xy[:, 1] * step, xy[:, 0] * step]]
        xy = xy[shapely.intersects_xy(gaps.area.region, box.corner + xy * step)]
        in_gap = gaps.contains(box.corner + xy * step)
        yield features[dots[:, 1], dots[:, 0]], features[xy[:, 1], xy[:, 0]], in_gap


def _features(pixels: Floats) -> Floats:
    """(bands, rows, cols) -> (rows, cols, features), from the first four bands."""
    from scipy.ndimage import gaussian_filter, gaussian_gradient_magnitude

    planes = [*pixels[:4], gaussian_gradient_magnitude(pixels.mean(axis=0), 0.7)]
    blurred = [gaussian_filter(plane, px, truncate=2.5) for plane in planes for px in (1, 2, 4, 8)]
    return np.dstack(blurred).astype(np.float64)
