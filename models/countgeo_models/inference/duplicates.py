"""Dropping the weaker of two sparse queries that have found the same object.

Matching teaches a query to yield to its neighbour, but a small decoder learns that only in part.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from countgeo_models.network.architecture import CELL_PX


def without_duplicates(found: NDArray[Any], apart_px: float, block_px: int) -> NDArray[Any]:
    """Filter rows of an anchor's col and row, a point's col and row, and a score.

    Only queries of one block are compared, so the result does not depend on the tile. Dense queries
    are left alone, since their objects can really stand this close.
    """
    if not apart_px:
        return found
    anchors, points, scores = found[:, :2], found[:, 2:4], found[:, 4]
    sparse = np.flatnonzero(anchors[:, 0] % CELL_PX == CELL_PX / 2)
    pairs = sparse[_pairs_within(anchors[sparse] // block_px @ (1, 2**16))]
    pairs = pairs[np.hypot(*(points[pairs[:, 0]] - points[pairs[:, 1]]).T) <= apart_px]
    weaker = pairs[np.arange(len(pairs)), scores[pairs].argmin(axis=1)]
    return np.delete(found, weaker, axis=0)


def _pairs_within(groups: NDArray[Any]) -> NDArray[np.intp]:
    """Each pair of indices that are in the same group -> (pairs, 2)."""
    order = np.argsort(groups, kind="stable")
    later = np.searchsorted(groups[order], groups[order], "right") - np.arange(len(order)) - 1
    first = np.repeat(np.arange(len(order)), later)
    nth = np.arange(len(first)) - np.repeat(later.cumsum() - later, later)
    return order[np.column_stack([first, first + 1 + nth])]
