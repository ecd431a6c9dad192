"""Telling whether later dots redo earlier ones, or add to them, where no polygon says which."""

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Mask, Shapes
from countgeo_pipeline.labels.area import LabelledArea, rows_inside
from countgeo_pipeline.labels.completeness import around_dots, holding_dots, neighbour_distances

_MAX_SPACING_PX = 64
_NEAR = 1 / 2
"""A later dot within this fraction of the spacing may be on the same object."""
_SAME = 1 / 4
"""Within this fraction it is, even if the later dots repeat no others."""
_MOST = 2 / 3
_STRAYS = 12
"""Fewer dots than this, left over where nearly all were redone, were deleted on purpose."""


def replaced_dots(earlier: Floats, later: LabelledArea, polygons: Shapes) -> Mask:
    """Which of the earlier dots give way to the later ones. Each polygon is judged by itself.

    A cluster of later dots that repeats most of the earlier dots under it is complete, and replaces
    them all. Elsewhere the later dots are additions, and replace only the dots that they repeat.
    """
    if not (len(earlier) and len(later.dots)):
        return np.zeros(len(earlier), bool)
    apart = _spacings_to_partner(earlier, later.dots)
    replaced, repeated = apart <= _SAME, apart <= _NEAR
    for polygon in polygons[holding_dots(polygons, earlier[repeated])]:
        for cluster in shapely.get_parts(around_dots(later.within(polygon)).region):
            rows = rows_inside(earlier, cluster)
            replaced[rows] |= repeated[rows].sum() > _MOST * len(rows)
        rows = rows_inside(earlier, polygon)
        replaced[rows] |= (~replaced[rows]).sum() < min(_STRAYS, len(rows) / 4)
    return replaced


def _spacings_to_partner(earlier: Floats, later: Floats) -> Floats:
    """How far each earlier dot is from a later one, if each is the other's nearest, else inf."""
    from scipy.spatial import KDTree

    spacings = [float(np.median(neighbour_distances(xy))) for xy in (earlier, later) if len(xy) > 1]
    distances, nearest = KDTree(later).query(earlier)
    mutual = KDTree(earlier).query(later)[1][nearest] == np.arange(len(earlier))
    return np.where(mutual, distances / max(min([_MAX_SPACING_PX, *spacings]), 1), np.inf)
