import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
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


def random_range(rng, apart=1.0, unit=1.0):
    units = np.r_[unit, unit, np.ones(4)]
    shape = rng.normal(size=(6, 8)) * units[:, None]
    limits = np.sort(rng.uniform(5, 12, 4))[::-1]
    inverse = np.linalg.inv(shape @ shape.T)
    return AppearanceRange(tuple(rng.normal(0, apart, 6) * units), tuple(inverse.ravel()), limits)


def areas_at(usual, share_of_limit, rng, n=3000):
    """The sums of areas of many sizes, whose distances are this share of their limits."""
    patches = rng.uniform(0.5, 10, n) ** 2
    directions = rng.normal(size=(6, n))
    limits = np.interp(np.sqrt(patches), (1, 2, 4, 8), usual.limits)
    directions *= share_of_limit * limits / np.linalg.norm(directions, axis=0)
    root = np.linalg.cholesky(np.linalg.inv(np.reshape(usual.inverse_covariance, (6, 6))))
    return np.vstack([np.ones(n), np.c_[list(usual.mean)] + root @ directions]) * patches


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([0, 1, 10, 300]), st.sampled_from([1e-2, 1, 100]))
def test_a_range_that_includes_another_flags_nothing_that_either_accepts(seed, apart, unit):
    rng = np.random.default_rng(seed)
    first, second = random_range(rng, apart, unit), random_range(rng, apart, unit)
    both = first.including(second)
    for part in (first, second):
        edge = areas_at(part, 1 - 1e-6, rng)
        assert not part.excludes(edge).any()
        assert not both.excludes(edge).any()


def test_including_a_range_that_lies_inside_changes_nothing():
    rng = np.random.default_rng(0)
    large, small = random_range(rng), random_range(rng)
    small = small._replace(limits=tuple(small.limits / 50))
    for both in (large.including(small), small.including(large), large.including(large)):
        assert both.excludes(areas_at(large, 1.001, rng)).all()


def test_including_like_imagery_again_and_again_still_flags_spoiled_imagery():
    images = [(image(seed), VALID) for seed in range(30)]
    rng, usual, volumes = np.random.default_rng(0), AppearanceRange.of(images), []
    for _ in range(60):
        usual = usual.including(AppearanceRange.of(images[i] for i in rng.permutation(30)[:5]))
        volumes.append(usual._log_volume())
    assert volumes[-1] - volumes[29] < 6 * np.log(1.05)  # Each axis grows by under 5%.
    assert [n for n, f in SPOILED.items() if not is_unlike(usual, f(image(35)))] == []


def test_thick_haze_is_flagged_and_thin_haze_is_not_where_clear_images_vary_widely():
    def town(seed):
        rng = np.random.default_rng(seed)
        grain = gaussian_filter(rng.normal(size=(128, 128)), rng.uniform(1, 2))
        grey = 115 + rng.normal(0, 14) + grain / grain.std() * 30 * rng.lognormal(0, 0.2)
        return (grey * rng.normal(1, 0.03, (3, 1, 1))).clip(0, 255)

    usual = AppearanceRange.of((town(seed), VALID) for seed in range(100))
    clear, thin, thick = (
        np.mean(
            [is_unlike(usual, town(seed) * (1 - haze) + 220 * haze) for seed in range(100, 200)]
        )
        for haze in (0, 0.25, 0.5)
    )
    assert clear <= 0.05
    assert thin <= 0.1
    assert thick >= 0.9


def test_a_range_is_widened_only_for_imagery_that_it_flags():
    usual = AppearanceRange.of((image(seed), VALID) for seed in range(20))
    assert usual.widened_for([(image(seed), VALID) for seed in range(20, 25)]) == usual
    wider = usual.widened_for([(image(seed) * 0.4, VALID) for seed in range(20, 30)])
    assert not any(is_unlike(wider, image(35) * gain) for gain in (1, 0.4))
    assert is_unlike(wider, SPOILED["cloud"](image(35)))
