"""Setting labelled areas aside for validation."""

import math
from os.path import realpath

import numpy as np
import shapely

from countgeo_pipeline.arrays import Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.crs import LON_LAT
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.statistics.intervals import LEAST_SAMPLES

_HOLD_ONE_IN = 6
_HELD_BLOCKS = 8
_MAX_BLOCK_PX = 512
_MIN_BLOCK_PX = 64
_MAX_HELD_OUT_PX = 50_000_000


def blocks_of(
    labelled: LabelledArea, scale: Scale, side_px: float = _MAX_BLOCK_PX
) -> list[LabelledArea]:
    """The separate pieces of a region, with large ones cut into squares of working pixels."""
    if labelled.total is not None:
        return [labelled]
    side = side_px * math.sqrt(math.prod(scale.pixels_of(labelled.scene)))
    blocks: list[LabelledArea] = []
    for part in filter(shapely.area, shapely.get_parts(labelled.region)):
        piece = labelled.within(part)
        blocks += (piece.within(box.outline) for box in Box.around(*part.bounds).split(side))
    return [block for block in blocks if block.region.area >= 1]


def hold_out(
    labelled: list[LabelledArea], scale: Scale, seed: int
) -> tuple[list[LabelledArea], list[LabelledArea]]:
    """Split the areas into training and validation sets that do not overlap.

    Whole images or regions are held out if there are enough, and otherwise blocks of them. They
    are sorted by count and picked at even steps, so that both sets have sparse and dense areas.
    """
    pieces = _distinct(labelled)
    areas_px = [item.region.area / math.prod(scale.pixels_of(item.scene)) for item in pieces]
    if len(pieces) < 2 * _HOLD_ONE_IN or max(areas_px) > 2048**2:
        side_px = math.sqrt(sum(areas_px) / (_HELD_BLOCKS * _HOLD_ONE_IN))
        side_px = min(max(side_px, _MIN_BLOCK_PX), _MAX_BLOCK_PX)
        pieces = [block for item in pieces for block in blocks_of(item, scale, side_px)]
    occupied = sum(piece.count > 0 for piece in pieces)
    if occupied < 2:
        raise InputError(
            f"At a working resolution of {scale}, too little is labelled to hold any out for "
            "validation. Label more, pass --val, or pass a finer --working-resolution."
        )
    shuffled = [pieces[at] for at in np.random.default_rng(seed).permutation(len(pieces))]
    step = max(_HOLD_ONE_IN, math.ceil(sum(areas_px) / _MAX_HELD_OUT_PX))
    ordered = sorted(shuffled, key=lambda piece: -piece.count)
    training, held = divide(labelled, ordered[min(step, occupied) // 2 :: step])
    return training, _in_enough_blocks(held, scale)


def _in_enough_blocks(held: list[LabelledArea], scale: Scale) -> list[LabelledArea]:
    """Cut the areas into the largest blocks that are numerous enough to calibrate intervals."""
    for side_px in np.geomspace(_MAX_BLOCK_PX, _MIN_BLOCK_PX, 13):
        blocks = [block for item in held for block in blocks_of(item, scale, side_px)]
        if len(blocks) >= LEAST_SAMPLES:
            return blocks
    return held


def divide(
    labelled: list[LabelledArea], held: list[LabelledArea]
) -> tuple[list[LabelledArea], list[LabelledArea]]:
    """Split areas into the parts outside `held` and the parts inside, on images of any date."""
    outside: list[LabelledArea] = []
    inside: list[LabelledArea] = []
    for item, shared in zip(labelled, _overlaps(labelled, held), strict=True):
        if shared.area < 1e-3 * item.region.area and shared.area < _MIN_BLOCK_PX:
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
    tree, shared = shapely.STRtree(_in_lon_lat(held)), []
    for item, place in zip(labelled, _in_lon_lat(labelled), strict=True):
        parts = []
        for other in (held[at] for at in tree.query(place)):
            if realpath(other.scene.source) == realpath(item.scene.source):
                parts.append(other.region)
            elif other.scene.crs and item.scene.crs:
                on_map = other.scene.shapes_to_map(np.array([other.region]), item.scene.crs)
                parts.extend(item.scene.shapes_to_pixels(on_map, item.scene.crs))
        shared.append(item.region & shapely.union_all(parts))
    return shared


def _distinct(labelled: list[LabelledArea]) -> list[LabelledArea]:
    """Drop each area that an earlier one mostly covers, as on a repeat flight."""
    places = _in_lon_lat(labelled)
    tree = shapely.STRtree(places)

    def repeats(index: int) -> bool:
        earlier = [at for at in tree.query(places[index]) if at < index]
        shared = shapely.area(shapely.intersection(places[earlier], places[index]))
        return bool((shared > places[index].area / 2).any())

    return [item for at, item in enumerate(labelled) if not (item.scene.crs and repeats(at))]


def _in_lon_lat(labelled: list[LabelledArea]) -> Shapes:
    """Each region in longitude and latitude, or in its image's coordinates if that has no CRS."""
    return np.array([i.scene.shapes_to_map(np.array([i.region]), LON_LAT)[0] for i in labelled])
