"""Finding the bands of a scene that are not what a model learned, such as height in place of NIR.

The limits below hold for near-infrared in NAIP imagery of cities, desert and water.
"""

from contextlib import suppress
from itertools import islice
from statistics import median

import numpy as np

from countgeo_models.card import Imagery
from countgeo_pipeline.arrays import Floats, Mask
from countgeo_pipeline.errors import SceneError
from countgeo_pipeline.imagery.bands import FULL_SCALE
from countgeo_pipeline.imagery.reader import read_sample, sample_statistics
from countgeo_pipeline.imagery.sampling import BandStatistics, sample_windows
from countgeo_pipeline.imagery.scene import Scene

_LEVEL = (0.3, 6.0)
_DETAIL = (0.4, 3.5)
"""A band's brightness and detail, each as a multiple of those of the scene's typical band."""
_SHARED = (0.3, 0.995)
"""Below this range a band shows other things than the rest. Above, it was computed from them."""
_MIN_SHARPNESS, _MIN_AGREEMENT = 0.72, 0.15
"""A band that is both smoother than the others and does not brighten with them is not light."""
_MAX_OPPOSITION = 0.35
"""A band that darkens this much where the others brighten is an index, such as NDVI."""
_SURE = 1.5
"""One window clears a scene if it passes with every limit tightened by this factor."""
_SMALL_SCENE_PX = 128**2
_MIN_CONTRAST = 0.15
"""A window with less contrast than this, relative to training, is too plain to judge."""
_MAX_SPREADS = 5
"""How far other kinds of band may be from the training mean, in standard deviations."""
_VOTES, _MISFIT_SHARE = 5, 0.6
"""A band is rejected if it fails in more than this share of the first few windows judged."""


def find_misfits(scene: Scene, imagery: Imagery) -> list[int]:
    """Return the positions of the bands that do not fit a model that takes this many bands."""
    bands = scene.bands
    if bands.count == 1 or bands.are_chosen:
        return []
    if bands.count <= 3:
        # A PNG or JPEG is no stack of bands, and a sample would decode most of it.
        return [] if scene.from_top else _constant_bands(scene, imagery)
    if first := bands.statistics:  # It was gathered on opening, so most scenes need no more reads.
        black, white = bands.value_range or (0, FULL_SCALE)
        gain = FULL_SCALE / (white - black)
        scaled = first._replace(
            mean=(first.mean - black) * gain, spread=first.spread * gain, detail=first.detail * gain
        )
        failed = _failures(scaled, imagery, margin=_SURE)
        if failed is not None and not failed.any():
            return []
    # A scene hardly larger than one window gives a single vote, which must be a clear one.
    margin = 1 if scene.width * scene.height > _SMALL_SCENE_PX else 1 / _SURE
    votes = (_failures(window, imagery, margin) for window in sample_statistics(scene))
    cast = []
    for vote in islice((vote for vote in votes if vote is not None), _VOTES):
        cast.append(vote)
        if np.sum(np.logical_not(cast), axis=0).min() >= (1 - _MISFIT_SHARE) * _VOTES:
            return []  # Every band has passed too often to be rejected.
    rejected = np.flatnonzero(np.sum(cast, axis=0) > _MISFIT_SHARE * len(cast)).tolist()
    return [at for at in rejected if bands.indexes[at] not in bands.described_as_light]


def learned_eight_bits(imagery: Imagery) -> bool:
    """A percentile of 8-bit training images is a whole number, and one of scaled data is not."""
    return float(imagery.bright).is_integer()


def _constant_bands(scene: Scene, imagery: Imagery) -> list[int]:
    """Return the bands with one value in every sample, unless the model learned that value."""
    values = np.empty((scene.bands.count, 0))
    for window in islice(sample_windows(scene.width, scene.height), _VOTES):
        with suppress(SceneError):  # Counting retries the read, and may not need this part.
            pixels, valid = read_sample(scene, window)
            values = np.hstack([values, pixels[:, valid]])
        if values.size and np.ptp(values, axis=1).all():
            return []
    if (
        not values.size
        or (values.std(axis=1) / imagery.spread[: len(values)]).max() < _MIN_CONTRAST
    ):
        return []
    is_learned = np.isclose(values[:, 0], imagery.mean[: len(values)], atol=1e-3)
    return [int(at) for at in np.flatnonzero((np.ptp(values, axis=1) == 0) & ~is_learned)]


def _failures(window: BandStatistics, imagery: Imagery, margin: float) -> Mask | None:
    """Return which bands do not fit in one window, or None if the window is too plain to tell."""
    mean, spread = np.array(imagery.mean), np.array(imagery.spread)
    if median(window.spread / spread) < _MIN_CONTRAST:
        return None
    level = _relative(window.mean / mean.clip(1e-9))
    fails = _outside(level, _LEVEL, margin)
    # More bands may include a thermal one, which is smooth, or neighbours that are nearly equal.
    if len(mean) == 4:
        fails |= _unlike_light(window, imagery, margin)

    # The model may itself have learned a band such as height. Then only its values can be checked.
    is_light = ~(_outside(mean / max(median(mean[:3]), 1e-9), (0.5, 3)))
    is_light &= ~_outside(spread / median(spread[:3]), (0.4, 3))
    offset = np.hypot(window.mean - mean, window.spread) / spread
    return np.asarray(np.where(is_light, fails, offset > _MAX_SPREADS / margin))


def _unlike_light(window: BandStatistics, imagery: Imagery, margin: float) -> Mask:
    """Return which of four bands have detail that red, green, blue and near-infrared would not."""
    sharpness = _relative(window.detail / window.spread.clip(1e-9))
    fails = _outside(_relative(window.detail / imagery.spread), _DETAIL, margin)
    if median(window.shared) > 0.7:  # In noisy imagery no band has edges in common with others.
        fails |= window.shared < _SHARED[0] * margin
        fails |= (sharpness < _MIN_SHARPNESS * margin) & (
            window.agreement < _MIN_AGREEMENT * margin
        )
    fails[3] |= window.shared[3] > _SHARED[1]
    if learned_eight_bits(imagery):  # A drone's deeper near-infrared can oppose bright soil.
        fails[3] |= window.agreement[3] < -_MAX_OPPOSITION / margin
    return fails


def _relative(values: Floats) -> Floats:
    return np.asarray(values / max(median(values), 1e-9))


def _outside(values: Floats, limits: tuple[float, float], margin: float = 1) -> Mask:
    return np.asarray((values < limits[0] * margin) | (values > limits[1] / margin))
