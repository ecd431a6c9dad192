"""Making one point of several queries that have located the same object.

Training teaches only one query to answer for each object, but a small decoder learns that
imperfectly. Only queries of one block are compared, so that the result does not depend on the tile.
"""

import numpy as np
from scipy.spatial import KDTree

from countgeo_models.card import Calibration
from countgeo_models.inference.runtime import Array
from countgeo_models.network.architecture import CELL_PX

MIN_MERGED_SCORE = 0.01
"""Queries that score less add too little to be worth merging."""


def is_sparse(anchors: Array) -> Array:
    """Which queries are sparse ones, which stand at the centres of cells."""
    return np.asarray(anchors[:, 0] % CELL_PX == CELL_PX / 2)


def without_duplicates(
    anchors: Array, points: Array, scores: Array, rule: Calibration, block_px: int
) -> tuple[Array, Array]:
    """The points and scores, with a score of 0 for each duplicate."""
    weaker, stronger = _close_pairs(anchors, points, scores, rule, block_px)
    if rule.merge_duplicates:
        return _merged(points, scores, weaker, stronger)
    return points, scores * ~np.isin(np.arange(len(scores)), weaker)


def _merged(points: Array, scores: Array, weaker: Array, stronger: Array) -> tuple[Array, Array]:
    """The points and scores after each point, strongest first, has taken in its free neighbours.

    A query that is unsure whether it or its neighbour should answer gets a part of the object's
    score, so the scores are added up, and the positions are averaged by score.
    """
    owner = np.full(len(scores), -1)
    order = np.argsort(scores, kind="stable")[::-1]  # In a tie, the later point is the stronger.
    by_stronger = np.argsort(stronger, kind="stable")
    starts = np.searchsorted(stronger[by_stronger], np.arange(len(scores) + 1))
    for index in order.tolist():
        if owner[index] < 0:
            near = weaker[by_stronger[starts[index] : starts[index + 1]]]
            owner[near[owner[near] < 0]] = owner[index] = index
    totals = np.bincount(owner, scores, len(scores))
    sums = np.column_stack([np.bincount(owner, scores * axis, len(scores)) for axis in points.T])
    means = sums / totals.clip(1e-9)[:, None]
    return means.astype(points.dtype), totals.clip(0, 1).astype(scores.dtype)


def _close_pairs(
    anchors: Array, points: Array, scores: Array, rule: Calibration, block_px: int
) -> tuple[Array, Array]:
    """The indexes of the weaker and of the stronger point, in each pair that is too close."""
    reach_px = max(rule.apart_px, rule.dense_apart_px)
    pairs = KDTree(points).query_pairs(reach_px, output_type="ndarray")
    first, second = np.moveaxis(anchors[pairs] // block_px, 1, 0)
    apart_px = np.where(is_sparse(anchors)[pairs].all(axis=1), rule.apart_px, rule.dense_apart_px)
    distances = np.linalg.norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1)
    pairs = pairs[(first == second).all(axis=1) & (distances <= apart_px) & (apart_px > 0)]
    rows, weaker = np.arange(len(pairs)), scores[pairs].argmin(axis=1)
    return pairs[rows, weaker], pairs[rows, 1 - weaker]
