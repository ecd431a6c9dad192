import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from countgeo_pipeline.statistics.appearance import AppearanceRange, patch_appearance, weighted
from tests.support import discs, scatter

VALID = np.ones((128, 128), bool)
SPOILED = {
    "cloud": lambda pixels: 0.1 * pixels + 210,
    "haze": lambda pixels: 0.6 * pixels + 85,
    "blur": lambda pixels: gaussian_filter(pixels, (0, 2, 2)),
    "dark": lambda pixels: 0.4 * pixels,
    "bright": lambda pixels: 1.6 * pixels,
    "blue first": lambda pixels: pixels[::-1],
}


def image(seed):
    return discs(128, 128, scatter(128, 128, share=seed % 10 / 10, seed=seed), seed=seed) * 1.0


def is_unlike(usual, pixels, valid=VALID):
    return usual.excludes(weighted(patch_appearance(pixels, valid)).sum(axis=(1, 2))[:, None])[0]


@pytest.mark.parametrize("unit", [1, 1e-3, 200])
def test_spoiled_imagery_is_told_from_more_of_the_same_in_any_unit(unit):
    usual = AppearanceRange.of((image(seed) * unit, VALID) for seed in range(20))
    assert not any(is_unlike(usual, image(seed) * unit) for seed in range(20, 40))
    assert [n for n, f in SPOILED.items() if not is_unlike(usual, f(image(25)) * unit)] == []


def test_no_data_is_not_judged():
    usual = AppearanceRange.of((image(seed), VALID) for seed in range(20))
    valid = np.tri(128, dtype=bool)
    assert not is_unlike(usual, image(25) * valid, valid)
    assert not is_unlike(usual, image(25) * 0, ~VALID)


@pytest.mark.parametrize("bands", [1, 2])
def test_fewer_bands(bands):
    usual = AppearanceRange.of((image(seed)[:bands], VALID) for seed in range(20))
    assert [is_unlike(usual, image(25)[:bands] * gain) for gain in (1, 0.4)] == [False, True]


def test_too_little_imagery_says_nothing():
    assert AppearanceRange.of([(image(1)[:, :20], VALID[:20]), (image(2), VALID)]) is None
