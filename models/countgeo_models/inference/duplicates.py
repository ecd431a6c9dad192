"""Making one point of several sparse queries that have located the same object.

Training teaches only one query to answer for each object, but a small decoder learns that
imperfectly. Only queries of one block are compared, so that the result does not depend on the tile.
Dense queries are never duplicates, since their objects can really stand this close.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from countgeo_models.network.architecture import CELL_PX

Array = NDArray[Any]

MIN_MERGED_SCORE = 0.01
"""Queries that score less add too little to be worth merging."""


def is_duplicate(
    anchors: Array, points: Array, scores: Array, apart_px: float, block_px: int
) -> Array:
    """Which points lie within `apart_px` of a point with a higher score."""
    weaker, _ = _close_pairs(anchors, points, scores, apart_px, block_px)
    return np.isin(np.arange(len(scores)), weaker)


def merged(
    anchors: Array, points: Array, scores: Array, apart_px: float, block_px: int
) -> tuple[Array, Array]:
    """The points and scores after each point, strongest first, has taken in its free neighbours.

    A query that is unsure whether it or its neighbour should answer gets a part of the object's
    score, so the scores are added up, and the positions are averaged by score. Duplicates are left
    with a score of 0.
    """
    weaker, stronger = _close_pairs(anchors, points, scores, apart_px, block_px)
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
    return (sums / totals.clip(1e-9)[:, None]).astype(points.dtype), totals.clip(0, 1).astype(
        scores.dtype
    )


def _close_pairs(
    anchors: Array, points: Array, scores: Array, apart_px: float, block_px: int
) -> tuple[Array, Array]:
    """The indexes of the weaker and of the stronger point, in each pair that is this close."""
    sparse = np.flatnonzero((anchors[:, 0] % CELL_PX == CELL_PX / 2) & (apart_px > 0))
    pairs = sparse[KDTree(points[sparse]).query_pairs(apart_px, output_type="ndarray")]
    first, second = np.moveaxis(anchors[pairs] // block_px, 1, 0)
    pairs = pairs[(first == second).all(axis=1)]
    rows, weaker = np.arange(len(pairs)), scores[pairs].argmin(axis=1)
    return pairs[rows, weaker], pairs[rows, 1 - weaker]
