"""Dropping the weaker of two sparse queries that have found the same object.

Matching teaches a query to yield to its neighbour, but a small decoder learns that only in part.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from countgeo_models.architecture import CELL_PX


def without_doubles(found: NDArray[Any], apart_px: float, block_px: int) -> NDArray[Any]:
    """Filter rows of an anchor's col and row, a point's col and row, and a score.

    Only queries of one block are compared, so the result does not depend on the tile. Dense queries
    are left alone, since their objects can really stand this close.
    """
    if not apart_px:
        return found
    anchors, points, scores = found[:, :2], found[:, 2:4], found[:, 4]
    pairs = KDTree(points).query_pairs(apart_px, output_type="ndarray")
    blocks, sparse = anchors // block_px, anchors[:, 0] % CELL_PX == CELL_PX / 2
    same_block = (blocks[pairs[:, 0]] == blocks[pairs[:, 1]]).all(axis=1)
    pairs = pairs[same_block & sparse[pairs].all(axis=1)]
    weaker = pairs[np.arange(len(pairs)), scores[pairs].argmin(axis=1)]
    return np.delete(found, weaker, axis=0)
