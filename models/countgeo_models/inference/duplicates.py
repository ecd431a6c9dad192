"""Finding the weaker of two sparse queries that have located the same object.

Training teaches only one query to answer for each object, but a small decoder learns that
imperfectly.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from countgeo_models.network.architecture import CELL_PX

Array = NDArray[Any]


def is_duplicate(
    anchors: Array, points: Array, scores: Array, apart_px: float, block_px: int
) -> Array:
    """Which points lie within `apart_px` of a point with a higher score.

    Only queries of one block are compared, so the result does not depend on the tile. Dense queries
    are never duplicates, since their objects can really stand this close.
    """
    duplicate = np.zeros(len(scores), dtype=bool)
    if apart_px:
        sparse = np.flatnonzero(anchors[:, 0] % CELL_PX == CELL_PX / 2)
        pairs = sparse[KDTree(points[sparse]).query_pairs(apart_px, output_type="ndarray")]
        first, second = np.moveaxis(anchors[pairs] // block_px, 1, 0)
        pairs = pairs[(first == second).all(axis=1)]
        duplicate[pairs[np.arange(len(pairs)), scores[pairs].argmin(axis=1)]] = True
    return duplicate
