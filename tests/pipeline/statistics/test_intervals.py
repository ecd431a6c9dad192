import numpy as np
import pytest

from countgeo_pipeline.statistics.intervals import ErrorMargin, Errors

AREA_PX = 256**2


def ground(rng, fields, shared, size=1):
    """Fields of 16 parts each. Errors are partly each object's own, and partly the field's."""
    counts = rng.gamma(2, 1.5 * size, (fields, 1)) * rng.uniform(0.5, 1.5, (fields, 16))
    own = rng.normal(0, 0.7, counts.shape) * np.sqrt(counts)
    return counts, own + rng.normal(0, shared, (fields, 1)) * counts


def fitted(rng, fields, shared, f=None):
    counts, errors = ground(rng, fields, shared)
    groups = [
        (
            Errors(c.sum(keepdims=True), np.full(1, AREA_PX), e.sum(keepdims=True)),
            Errors(c, np.full(16, AREA_PX / 16), e),
        )
        for c, e in zip(counts, errors, strict=True)
    ]
    return ErrorMargin.fit(groups, f)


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
    margin = ErrorMargin.fit([(errors, errors)], f=1 - misses / 300)
    assert 10 < margin.at(np.array([1000.0]), np.array([200.0 * AREA_PX])) < 100


@pytest.mark.parametrize("shared", [0.1, 0.18, 0.22])
def test_five_fields_give_intervals_that_hold_on_every_draw(shared):
    """An F of 0.8 foretells a shared error of 0.18, which need not be quite right."""
    rng, shares = np.random.default_rng(0), []
    for _ in range(20):
        counts, errors = (values.sum(axis=1) for values in ground(rng, 200, shared))
        margins = fitted(rng, 5, shared, f=0.8).at(counts, np.full(200, AREA_PX))
        shares.append(np.mean(np.abs(errors) <= margins))
    assert np.mean(shares) > 0.85
    assert min(shares) > 0.7


def test_fewer_fields_give_wider_intervals():
    rng, field = np.random.default_rng(0), (np.array([50.0]), np.array([AREA_PX]))
    three, six, sixty = (
        np.median([fitted(rng, fields, 0.15).at(*field) for _ in range(15)])
        for fields in (3, 6, 60)
    )
    assert three > six > sixty


def test_no_interval_reaches_below_nothing():
    low, high = fitted(np.random.default_rng(0), 40, 0.1).interval(np.array([0.2]), np.ones(1))
    assert low == 0 < 0.2 < high
