"""Telling a scene that is labelled all over from one where only a few places were dotted."""

import logging
from typing import Literal

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.imagery.reader import valid_share
from countgeo_pipeline.labels.area import LabelledArea

Unlabelled = Literal["empty", "unknown"]

FEW_SCENES = 3
"""Up to this many images are taken to be mosaics, which may be only partly labelled."""
_LARGE_SIDE_PX = 2500
"""In a larger set, an image smaller than this square is taken to be fully labelled."""
_SMALL_PART = 0.25
_NEARLY_ALL = 0.7

log = logging.getLogger("countgeo")


def labelled_region(
    labelled: LabelledArea, unlabelled: Unlabelled | None, skips: bool
) -> shapely.Geometry:
    """The whole scene or, with `--unlabelled unknown`, the area around its dots.

    When that option `skips` unlabelled images, small labelled ones count as complete.
    """
    scene, dots = labelled.scene, labelled.dots
    large = scene.frame.area >= _LARGE_SIDE_PX**2
    if unlabelled is None and large:
        check_spread(labelled)
    if unlabelled != "unknown" or not len(dots) or (skips and not large):
        return scene.frame
    spacing_px = _spacing_px(dots)
    if _share_near(labelled, 5 * spacing_px) >= _NEARLY_ALL:
        return scene.frame
    log.info("%s: using only the area around its labels. --regions is more exact.", scene.name)
    # Growing and then shrinking joins each cluster of dots, and leaves a narrow rim around it.
    grown = shapely.union_all(shapely.buffer(shapely.points(dots), 2.5 * spacing_px, quad_segs=4))
    return grown.buffer(-2 * spacing_px, quad_segs=4)


def check_spread(labelled: LabelledArea) -> None:
    """Refuse dots that cover only a small part of their scene."""
    if labelled.vouched or not len(labelled.dots):
        return
    # Larger squares would overstate a trial's plots, which can be one row of plants wide.
    share = _share_near(labelled, 3 * _spacing_px(labelled.dots))
    if share < _SMALL_PART and share < _SMALL_PART * valid_share(labelled.scene):
        raise InputError(
            f"The labels on {labelled.scene.name} cover about {share:.0%} of it. Pass --regions "
            "with the polygons that were labelled, --unlabelled unknown to use only the area "
            "around the labels, or --unlabelled empty if the rest holds no objects."
        )


def dotted_regions(
    labelled: LabelledArea, regions: Shapes, unlabelled: Unlabelled | None
) -> LabelledArea:
    """Keep the dots inside the regions. Refuse if most regions have none: a likely mistake."""
    tree = shapely.STRtree(shapely.points(labelled.dots))
    dotted = np.unique(tree.query(regions, predicate="intersects")[0])
    if unlabelled is None and len(dotted) < len(regions) / 2:
        raise InputError(
            f"{len(regions) - len(dotted)} of the {len(regions)} regions on {labelled.scene.name} "
            "hold no labels. Pass --unlabelled empty if they hold no objects, or --unlabelled "
            "unknown to skip them."
        )
    return labelled.within(
        shapely.union_all(regions[dotted] if unlabelled == "unknown" else regions)
    )


def _spacing_px(dots: Floats) -> float:
    return float(np.median(neighbour_distances(dots))) if len(dots) > 1 else 32


def _share_near(labelled: LabelledArea, side_px: float) -> float:
    """The fraction of a scene that is covered by grid squares that hold a dot.

    Dots scattered at random fill 86% of squares of three times their spacing, and all of five.
    """
    squares = len(np.unique(labelled.dots // side_px, axis=0))
    return float(squares * side_px**2 / labelled.scene.frame.area)


def neighbour_distances(dots: Floats) -> Floats:
    """The distance from each dot to its nearest neighbour."""
    from scipy.spatial import KDTree

    return np.asarray(KDTree(dots).query(dots, k=2)[0][:, 1]) if len(dots) > 1 else np.empty(0)
