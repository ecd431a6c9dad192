import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from countgeo_pipeline.statistics.metrics import CountMetrics, PointMetrics, matched_distances

points = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=25).map(
    lambda xy: np.reshape(xy, (-1, 2)).astype(float)
)
images = st.lists(st.tuples(st.floats(0, 500), st.integers(1, 500)), min_size=1, max_size=10)


def dense_assignment(found, true, radius):
    distances = cdist(found, true)
    chosen = distances[linear_sum_assignment(np.where(distances <= radius, distances, 1e6))]
    return chosen[chosen <= radius]


@given(points, points, st.sampled_from([0.5, 2.5, 6.5]))
def test_matches_are_those_of_a_dense_assignment(found, true, radius):
    matched, expected = (
        matched_distances(found, true, radius),
        dense_assignment(found, true, radius),
    )
    assert len(matched) == len(expected)
    assert matched.sum() == pytest.approx(expected.sum(), abs=1e-6)


def test_many_clusters_are_matched_as_one():
    found, true = np.random.default_rng(0).random((2, 1500, 2)) * 100
    matched, expected = matched_distances(found, true, 2.2), dense_assignment(found, true, 2.2)
    assert len(matched) == len(expected)
    assert matched.sum() == pytest.approx(expected.sum())


def test_count_metrics_by_hand():
    metrics = CountMetrics.of(np.array([12.0, 15, 3]), np.array([10.0, 20, 0]))
    assert metrics.mae == pytest.approx(10 / 3)
    assert metrics.rmse == pytest.approx((38 / 3) ** 0.5)
    assert metrics.percent_mae == pytest.approx(22.5)
    assert metrics.percent_rmse == pytest.approx(((400 + 625) / 2) ** 0.5)
    assert metrics.percent_rmae == pytest.approx(100 / 3)
    assert metrics.percent_bias == 0


@given(images, st.floats(1, 50))
def test_an_empty_image_changes_all_but_the_per_image_percentages(pairs, false_count):
    without = CountMetrics.of(*np.array(pairs).T)
    with_empty = CountMetrics.of(*np.array([*pairs, (false_count, 0)]).T)
    assert with_empty.percent_mae == without.percent_mae
    assert with_empty.percent_rmse == without.percent_rmse
    assert with_empty.percent_rmae > without.percent_rmae
    assert with_empty.percent_bias > without.percent_bias


def test_only_empty_images_have_no_percentages():
    assert CountMetrics.of(np.array([2.0]), np.array([0.0])) == CountMetrics(2, 2, *[None] * 4)


@pytest.mark.parametrize(
    ("matched", "found", "true", "expected"),
    [(2, 4, 2, (0.5, 1, 2 / 3)), (0, 0, 3, (0, 0, 0)), (0, 0, 0, (1, 1, 1))],
)
def test_point_metrics(matched, found, true, expected):
    metrics = PointMetrics.of(np.ones(matched), found, true, 6, "m")
    assert (metrics.precision, metrics.recall, metrics.f) == pytest.approx(expected)
