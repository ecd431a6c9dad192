"""Telling imagery that is labelled all over from imagery that is dotted only in places."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Mask, Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.fields.fields import Fields
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.gaps import Gaps, gap_radius_px, gap_share
from countgeo_pipeline.labels.look_alikes import look_alike_ratio
from countgeo_pipeline.labels.options import Unlabelled

_FEW_SCENES = 3
"""Among up to this many images, each is checked by itself."""
_TILE_SIDE_PX = 500
"""One of so few images is a mosaic if it is georeferenced, and larger than this square."""
_LARGE_SIDE_PX = 2500
"""So is any image that is larger than this square."""
_MANY_DOTS = 100
_LARGE_GAP = 0.35
"""So much of a mosaic in wide gaps always needs explaining. Urban trees leave up to a quarter."""
_MOST = 0.75
"""So does this much in gaps of any width. A trial's alleys and borders can take two thirds."""
_LARGE_PART = 0.25
"""Fewer of the objects than this may seem to be unlabelled, or of the regions be empty."""
_LARGE_PART_OF_ONE = 0.15
"""The same for a lone image, whose few dots reveal only some of the unlabelled objects."""
_FEW_DOTS = 12
"""A gap that would hold fewer dots than this, or an image that does, shows nothing."""
_ANSWERS = (
    "Pass --regions with the polygons that were labelled, --unlabelled unknown to use only the "
    "area around the labels, or --unlabelled empty if the rest holds no objects."
)

log = logging.getLogger("countgeo")


def labelled_parts(
    areas: list[LabelledArea], unlabelled: Unlabelled | None, skipped: int, by_image: bool
) -> list[LabelledArea]:
    """The parts of whole images in which every object is labelled. Asks if that is in doubt.

    `skipped` is the number of other images, which have no labels. Labels were drawn `by_image`, or
    else on one map layer that takes no notice of where the images end.
    """
    doubtful = [area for area in areas if not area.vouched]
    if unlabelled == "empty" or not any(len(area.dots) for area in doubtful):
        return areas
    few = len(areas) + skipped <= _FEW_SCENES
    question = _question(doubtful, few)
    if unlabelled is None:
        if question:
            raise InputError(f"{question} {_ANSWERS}")
        return areas
    # If many photographs are skipped whole, the others were probably labelled whole.
    trust = by_image and skipped and not (few or question)

    def is_whole(area: LabelledArea) -> bool:
        if area.vouched or (trust and not _is_large(area)):
            return True
        if question:
            return False
        return not len(area.dots) or Gaps.of(area, gap_radius_px(area.dots)).mask.mean() < 0.1

    parts = [area if is_whole(area) else around_dots(area) for area in areas]
    parts = [part for part in parts if part.region.area > 0]
    if cut := [part for part in parts if part.region.area < part.scene.frame.area]:
        log.info(
            "Using only the area around the labels on %d images, such as %s. --regions is more "
            "exact.",
            *(len(cut), cut[0].scene.name),
        )
    return parts


def within_regions(
    areas: list[LabelledArea],
    regions: Fields,
    unlabelled: Unlabelled | None,
    other_dots: Mapping[str, Floats] | None = None,
) -> list[LabelledArea]:
    """The parts of images that lie in regions. Asks if many regions have no dots.

    `other_dots` are those of other label files, by scene name. A region that holds only such dots
    is not empty, and is left to those files.
    """
    found, dotted_anywhere = [], set()
    for area in areas:
        scene = area.scene
        rows, on_map = regions.near(scene.footprint(scene.crs), scene.crs)
        shapes = scene.shapes_to_pixels(on_map, scene.crs)
        dotted = holding_dots(shapes, area.dots)
        if other_dots:
            ours = dotted | ~holding_dots(shapes, other_dots[scene.name])
            rows, shapes, dotted = rows[ours], shapes[ours], dotted[ours]
        dotted_anywhere |= set(rows[dotted].tolist())
        found.append((area, rows, shapes, dotted))
    parts = []
    for area, rows, shapes, dotted in found:
        shares = shapely.area(shapely.intersection(shapes, area.region)) / shapely.area(shapes)
        # The end of a dotted region may lie on another tile, and hold no objects there.
        dotted |= (shares < 0.5) & np.array([row in dotted_anywhere for row in rows.tolist()], bool)
        present = shares > 1e-6
        empty = rows[present & ~dotted]
        if unlabelled is None and len(empty) and len(empty) >= _LARGE_PART * present.sum():
            raise InputError(
                f"{len(empty)} of the {present.sum()} regions of {regions.path} on "
                f"{area.scene.name} hold no labels, such as {regions.ids[int(empty[0])]}. Pass "
                "--unlabelled empty if they hold no objects, or --unlabelled unknown to skip them."
            )
        kept = shapes[dotted] if unlabelled == "unknown" else shapes
        if (part := area.within(shapely.union_all(kept))).region.area > 0:
            parts.append(part)
    return parts


def holding_dots(polygons: Shapes, dots: Floats) -> Mask:
    """Which of the polygons hold a dot."""
    tree = shapely.STRtree(shapely.points(dots))
    return np.isin(np.arange(len(polygons)), tree.query(polygons, predicate="intersects")[0])


def dotted_parts(fields: list[LabelledArea], unlabelled: Unlabelled | None) -> list[LabelledArea]:
    """Check for large gaps inside each image's fields, which nobody has said are fully dotted."""
    parts = []
    for area in fields:
        if unlabelled != "empty" and len(area.dots) and not area.vouched:
            gaps = [Gaps.of(area, gap_radius_px(area.dots))]
            if _hides_objects(gaps, share := _large_share(gaps)):
                if unlabelled is None:
                    raise InputError(
                        f"About {share:.0%} of the area of the fields on {area.scene.name} has no "
                        f"labels, but looks as if it holds objects. {_ANSWERS}"
                    )
                area = around_dots(area)
        parts.append(area)
    return parts


def neighbour_distances(dots: Floats) -> Floats:
    """The distance from each dot to its nearest neighbour."""
    from scipy.spatial import KDTree

    return np.asarray(KDTree(dots).query(dots, k=2)[0][:, 1]) if len(dots) > 1 else np.empty(0)


def _question(areas: list[LabelledArea], few: bool) -> str:
    """Why the images seem to be only partly labelled, or "" if they do not.

    A photograph can well be half sky or water, so in a set of them a gap is not enough: it must
    also hold things that look like the labelled objects.
    """
    radii = {at: gap_radius_px(area.dots) for at, area in enumerate(areas) if len(area.dots)}
    reliable = {at: radius for at, radius in radii.items() if len(areas[at].dots) >= 8}
    usual = float(np.median(list((reliable or radii).values())))
    all_gaps = [Gaps.of(area, reliable.get(at, usual)) for at, area in enumerate(areas)]
    for gaps in all_gaps:
        area = gaps.area
        is_mosaic = _is_large(area, _TILE_SIDE_PX if few and area.scene.crs else _LARGE_SIDE_PX)
        if few or is_mosaic or (area.scene.crs and len(area.dots) >= _MANY_DOTS):
            share, least = _large_share([gaps]), _LARGE_PART if areas[1:] else _LARGE_PART_OF_ONE
            if areas[1:] and not (is_mosaic or area.scene.crs):
                least = _LARGE_GAP  # Each of several photographs is a chance of a false alarm.
            if (is_mosaic and _is_mostly_undotted(gaps, share)) or _hides_objects(
                [gaps], share, least
            ):
                return f"About {share:.0%} of {area.scene.name} has no labels."
    if len(areas) == 1:
        return ""
    has_enough = np.median([len(areas[at].dots) for at in radii]) >= _FEW_DOTS
    if has_enough and _hides_objects(all_gaps, share := _large_share(all_gaps)):
        worst = max(all_gaps, key=lambda gaps: gaps.mask.mean()).area.scene.name
        return (
            f"About {share:.0%} of the area of the {len(areas)} images, such as {worst}, has no "
            "labels, but looks as if it holds objects."
        )
    # A gap that is too small to tell from chance in one image is clear if every image has it.
    shared = _shared_gap(areas)
    if (share := float(shared.mean())) >= _LARGE_PART and not few:
        overlaid = [replace(gaps, mask=shared) for gaps in all_gaps]
        sizes = {(area.scene.width, area.scene.height) for area in areas}
        least = _LARGE_PART if len(sizes) == 1 else _LARGE_GAP  # Unlike images overlay loosely.
        # Frames of one street share most of their area, where a few look-alikes would add up.
        if _hides_objects(overlaid, min(_large_share(overlaid), 0.6), least):
            return f"The same {share:.0%} of each of the {len(areas)} images has no labels."
    return ""


def _large_share(all_gaps: list[Gaps]) -> float:
    """The fraction of the imagery that is in gaps, or 0 if that is too little to matter."""
    dots = sum(len(gaps.area.dots) for gaps in all_gaps)
    if not dots or sum(gaps.room for gaps in all_gaps) < _FEW_DOTS:
        return 0
    return gap_share(all_gaps, least=max(_LARGE_PART, _FEW_DOTS / (dots + _FEW_DOTS)))


def _is_mostly_undotted(gaps: Gaps, share: float) -> bool:
    """Whether a mosaic's gaps, which are `share` of it, need explaining however they look."""
    if not _LARGE_GAP <= share < _MOST:
        return share >= _MOST
    wide_px = gaps.area.scene.frame.area**0.5 / 10  # Alleys are narrower than twice this.
    return bool(gap_share([Gaps.of(gaps.area, max(wide_px, gaps.radius_px))], _LARGE_GAP))


def _hides_objects(all_gaps: list[Gaps], share: float, least: float = _LARGE_PART) -> bool:
    if not share or sum(len(gaps.area.dots) for gaps in all_gaps) < _FEW_DOTS:
        return False
    unlabelled = share * look_alike_ratio(all_gaps)
    return unlabelled >= least * (unlabelled + 1 - share)


def _shared_gap(areas: list[LabelledArea]) -> Mask:
    """The gaps that are left when all the images are laid on top of each other."""
    first = areas[0].scene
    scaled = [area.dots / area.scene.frame.bounds[2:] * first.frame.bounds[2:] for area in areas]
    dots = np.unique(np.vstack(scaled), axis=0)
    if len(dots) < 2 * _FEW_DOTS:
        return np.zeros((1, 1), bool)
    return Gaps.of(replace(areas[0], dots=dots), gap_radius_px(dots)).mask


def _is_large(area: LabelledArea, side_px: int = _LARGE_SIDE_PX) -> bool:
    return bool(area.scene.frame.area >= side_px**2)


def around_dots(area: LabelledArea) -> LabelledArea:
    """An area without the large gaps between its dots."""
    dots = area.dots
    if not len(dots):
        return replace(area, region=shapely.Polygon())
    spacing_px = float(np.median(neighbour_distances(dots))) if len(dots) > 1 else 32
    spacing_px = max(spacing_px, 1)
    # In clusters of two or three dots, the fourth neighbour is in another cluster.
    radius_px = min(gap_radius_px(dots), 6 * spacing_px)
    # Growing and then shrinking fills all but the large gaps, and leaves a narrow rim.
    grown = shapely.union_all(shapely.buffer(shapely.points(dots), radius_px, quad_segs=6))
    return area.within(grown.buffer(spacing_px / 2 - radius_px, quad_segs=6))
