"""Which labelled areas show the same place, in one image or on several dates."""

from collections import defaultdict
from os.path import realpath

import numpy as np
import shapely

from countgeo_pipeline.arrays import Shapes
from countgeo_pipeline.geometry.crs import LON_LAT
from countgeo_pipeline.labels.area import LabelledArea

_SLIVER_PX = 64


def divide(
    labelled: list[LabelledArea], held: list[LabelledArea]
) -> tuple[list[LabelledArea], list[LabelledArea]]:
    """Split areas into the parts outside `held` and the parts inside, on images of any date."""
    outside: list[LabelledArea] = []
    inside: list[LabelledArea] = []
    for item, shared in zip(labelled, _overlaps(labelled, held), strict=True):
        if shared.area < 1e-3 * item.region.area and shared.area < _SLIVER_PX:
            outside.append(item)
        elif item.total is not None:
            (inside if shared.area > 0.1 * item.region.area else outside).append(item)
        else:
            inside.append(item.within(shared))
            outside.append(item.within(item.region - shared))
    # Drop the slivers that reprojection leaves between outlines of the same area.
    return [item for item in outside if item.region.area > item.region.length / 2], inside


def _overlaps(labelled: list[LabelledArea], held: list[LabelledArea]) -> list[shapely.Geometry]:
    """The part of each area that overlaps a held-out one, in its own scene's pixels."""
    in_file = defaultdict(list)
    for other in held:
        in_file[realpath(other.scene.source)].append(other)
    mapped = [other for other in held if other.scene.crs]
    tree, shared = shapely.STRtree(_in_lon_lat(mapped)), []
    for item, place in zip(labelled, _in_lon_lat(labelled), strict=True):
        path, parts = realpath(item.scene.source), []
        # Images with no CRS all lie at the same coordinates, and overlap only themselves.
        for other in [mapped[at] for at in tree.query(place)] if item.scene.crs else in_file[path]:
            if realpath(other.scene.source) == path:
                parts.append(other.region)
            else:
                on_map = other.scene.shapes_to_map(np.array([other.region]), item.scene.crs)
                parts.extend(item.scene.shapes_to_pixels(on_map, item.scene.crs))
        shared.append(item.region & shapely.union_all(parts))
    return shared


def firsts_and_repeats(
    labelled: list[LabelledArea],
) -> tuple[list[LabelledArea], list[LabelledArea]]:
    """The areas of new places, and those that an earlier one mostly covers, as on a second date."""
    places = _in_lon_lat(labelled)
    tree = shapely.STRtree(places)

    def repeats(index: int) -> bool:
        earlier = [at for at in tree.query(places[index]) if at < index]
        shared = shapely.area(shapely.intersection(places[earlier], places[index]))
        return bool((shared > places[index].area / 2).any())

    sides: tuple[list[LabelledArea], list[LabelledArea]] = [], []
    for at, item in enumerate(labelled):
        sides[bool(item.scene.crs) and repeats(at)].append(item)
    return sides


def _in_lon_lat(labelled: list[LabelledArea]) -> Shapes:
    """Each region in longitude and latitude, or in its image's coordinates if that has no CRS."""
    return np.array([i.scene.shapes_to_map(np.array([i.region]), LON_LAT)[0] for i in labelled])
