import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from countgeo_models.card import Calibration
from countgeo_models.inference.duplicates import without_duplicates


def merged(anchors, points, scores, apart_px, block_px):
    rule = Calibration(apart_px=apart_px, merge_duplicates=True)
    return without_duplicates(anchors, points, scores, rule, block_px)


@pytest.mark.parametrize(("dense_apart_px", "kept"), [(0, [0.9, 0.6, 0.7]), (3, [0.9, 0, 0.7])])
def test_dense_queries_have_their_own_distance(dense_apart_px, kept):
    anchors, points = np.array([[2.0, 2], [6, 2], [10, 2]]), np.array([[4.0, 2], [5, 2], [9, 2]])
    rule = Calibration(apart_px=6, dense_apart_px=dense_apart_px)
    assert list(without_duplicates(anchors, points, np.array([0.9, 0.6, 0.7]), rule, 64)[1]) == kept


def test_weak_points_of_one_object_add_up_and_its_neighbour_stays_apart():
    anchors = np.array([[4.0, 4], [12, 4], [4, 12], [28, 4]])
    points = np.array([[8.0, 8], [10, 8], [8, 10], [24, 8]])
    moved, scores = merged(anchors, points, np.array([0.4, 0.2, 0.2, 0.3]), 6, 64)
    assert scores == pytest.approx([0.8, 0, 0, 0.3])
    assert moved[[0, 3]] == pytest.approx(np.array([[8.5, 8.5], [24, 8]]))


@given(seed=st.integers(0, 1000), apart_px=st.floats(0, 20))
def test_merging_keeps_the_sum_of_the_scores_in_each_block(seed, apart_px):
    rng = np.random.default_rng(seed)
    anchors = np.argwhere(rng.random((16, 8)) < 0.5) * 8.0 + 4
    scores = rng.uniform(0, 0.01, len(anchors))
    _, totals = merged(anchors, anchors + rng.normal(0, 4, anchors.shape), scores, apart_px, 64)
    blocks = (anchors[:, 0] // 64).astype(int)
    assert np.bincount(blocks, totals) == pytest.approx(np.bincount(blocks, scores))


def test_equal_scores_add_up_too():
    anchors, points = np.array([[4.0, 4], [12, 4]]), np.array([[8.0, 4], [9, 4]])
    assert sorted(merged(anchors, points, np.array([0.4, 0.4]), 6, 64)[1]) == [0, 0.8]
