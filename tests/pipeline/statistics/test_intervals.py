import numpy as np
import pytest

from countgeo_pipeline.statistics.intervals import ErrorMargin, Errors

AREA_PX = 256**2


def ground(rng, fields, shared, size=1):
    """Fields of 16 parts each. Errors are partly each object's own, and partly the field's."""
    counts = rng.gamma(2, 1.5 * size, (fields, 1)) * rng.uniform(0.5, 1.5, (fields, 16))
    own = rng.normal(0, 0.7, counts.shape) * np.sqrt(counts)
    return counts, own + rng.normal(0, shared, (fields, 1)) * counts


def fitted(rng, fields, shared):
    counts, errors = ground(rng, fields, shared)
    whole = [
        Errors(c.sum(keepdims=True), np.full(1, AREA_PX), e.sum(keepdims=True))
        for c, e in zip(counts, errors, strict=True)
    ]
    parts = Errors(counts.ravel(), np.full(counts.size, AREA_PX / 16), errors.ravel())
    return ErrorMargin.fit(whole, [parts])


@pytest.mark.parametrize(("size", "most"), [(1, 0.93), (0.25, 0.95), (16, 0.97)])
def test_new_ground_of_any_size_is_held_nine_times_in_ten(size, most):
    rng, shares = np.random.default_rng(0), []
    for _ in range(40):
        counts, errors = (values.sum(axis=1) for values in ground(rng, 200, 0.15, size))
        low, high = fitted(rng, 20, 0.15).interval(counts, np.full(200, AREA_PX * size))
        shares.append(np.mean((low <= counts + errors) & (counts + errors <= high)))
    assert 0.85 < np.mean(shares) < most


def test_a_vast_field_keeps_the_doubt_about_the_bias():
    rng = np.random.default_rng(0)
    vast = np.array([1e9]), np.array([1e12])
    few, many = (np.median([fitted(rng, n, 0).at(*vast) for _ in range(5)]) for n in (20, 500))
    assert few > many > 0.005 * 1e9


@pytest.mark.parametrize("misses", [0, 1])
def test_a_model_that_was_hardly_ever_wrong_may_be_on_a_large_field(misses):
    errors = Errors(np.full(30, 5.0), np.full(30, AREA_PX), 1.0 * (np.arange(30) < misses))
    assert (
        10 < ErrorMargin.fit([errors], []).at(np.array([1000.0]), np.array([200.0 * AREA_PX])) < 100
    )


def test_no_interval_reaches_below_nothing():
    low, high = fitted(np.random.default_rng(0), 40, 0.1).interval(np.array([0.2]), np.ones(1))
    assert low == 0 < 0.2 < high
