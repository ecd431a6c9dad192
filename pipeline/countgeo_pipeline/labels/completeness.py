"""Telling a scene that is labelled all over from one where only a few places were dotted."""

import logging
from typing import Literal

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.labels.labelled import Labelled
from countgeo_pipeline.reader import valid_share

Unlabelled = Literal["empty", "unknown"]

_LARGE_SIDE_PX = 2500
"""An image smaller than this square is one that a person looks at, and labels, whole."""
_SMALL_PART = 0.25

log = logging.getLogger("countgeo")


def labelled_region(labelled: Labelled, unlabelled: Unlabelled | None) -> shapely.Geometry:
    """The whole scene, unless its dots keep to a small part of it."""
    scene, dots = labelled.scene, labelled.dots
    if scene.frame.area < _LARGE_SIDE_PX**2 or not len(dots):
        return scene.frame
    spacing_px = float(np.median(neighbour_distances(dots))) if len(dots) > 1 else 32
    squares = len(np.unique(dots // (8 * spacing_px), axis=0))
    share = squares * (8 * spacing_px) ** 2 / scene.frame.area
    if share >= _SMALL_PART or share >= _SMALL_PART * valid_share(scene):
        return scene.frame
    if unlabelled is None:
        raise InputError(
            f"The labels on {scene.name} cover about {share:.0%} of it. Pass --regions with the "
            "polygons that were labelled, --unlabelled unknown to use only the ground around the "
            "labels, or --unlabelled empty if the rest holds no objects."
        )
    log.info("%s: using only the ground around its labels. --regions is more exact.", scene.name)
    # Growing and then shrinking joins each cluster of dots, and leaves a narrow rim around it.
    grown = shapely.union_all(shapely.buffer(shapely.points(dots), 2.5 * spacing_px, quad_segs=4))
    return grown.buffer(-2 * spacing_px, quad_segs=4)


def neighbour_distances(dots: Floats) -> Floats:
    """From each dot to its nearest neighbour."""
    from scipy.spatial import KDTree

    return np.asarray(KDTree(dots).query(dots, k=2)[0][:, 1]) if len(dots) > 1 else np.empty(0)
