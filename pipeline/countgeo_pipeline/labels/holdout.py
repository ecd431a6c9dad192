"""Setting labelled ground aside for validation."""

import math

import numpy as np
import shapely

from countgeo_pipeline.arrays import Shapes
from countgeo_pipeline.errors import InputError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.geometry.crs import LON_LAT
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.statistics.intervals import LEAST_SAMPLES

_ONE_IN = 6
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
    """Split into training and validation ground that do not overlap.

    Whole images or regions are held out where there are enough, and else blocks of them. They are
    taken evenly through the order of their counts, so that both sides see sparse and dense ground.
    """
    pieces = _distinct(labelled)
    areas_px = [item.region.area / math.prod(scale.pixels_of(item.scene)) for item in pieces]
    if len(pieces) < 2 * _ONE_IN or max(areas_px) > 2048**2:
        side_px = math.sqrt(sum(areas_px) / (_HELD_BLOCKS * _ONE_IN))
        side_px = min(max(side_px, _MIN_BLOCK_PX), _MAX_BLOCK_PX)
        pieces = [block for item in pieces for block in blocks_of(item, scale, side_px)]
    occupied = sum(piece.count > 0 for piece in pieces)
    if occupied < 2:
        raise InputError(
            f"At a working resolution of {scale}, too little is labelled to hold any out for "
            "validation. Label more, pass --val, or pass a finer --working-resolution."
        )
    shuffled = [pieces[at] for at in np.random.default_rng(seed).permutation(len(pieces))]
    step = max(_ONE_IN, math.ceil(sum(areas_px) / _MAX_HELD_OUT_PX))
    ordered = sorted(shuffled, key=lambda piece: -piece.count)
    training, held = divide(labelled, ordered[min(step, occupied) // 2 :: step])
    return training, _in_enough_blocks(held, scale)


def _in_enough_blocks(held: list[LabelledArea], scale: Scale) -> list[LabelledArea]:
    """The largest blocks of which there are enough for intervals, if the ground allows any."""
    for side_px in np.geomspace(_MAX_BLOCK_PX, _MIN_BLOCK_PX, 13):
        blocks = [block for item in held for block in blocks_of(item, scale, side_px)]
        if len(blocks) >= LEAST_SAMPLES:
            return blocks
    return held


def divide(
    labelled: list[LabelledArea], held: list[LabelledArea]
) -> tuple[list[LabelledArea], list[LabelledArea]]:
    """What lies off the held ground, and what lies on it, in any image of any date."""
    off: list[LabelledArea] = []
    on: list[LabelledArea] = []
    for item, shared in zip(labelled, _shared_ground(labelled, held), strict=True):
        if shared.area < 1e-3 * item.region.area and shared.area < _MIN_BLOCK_PX:
            off.append(item)
        elif item.total is not None:
            (on if shared.area > 0.1 * item.region.area else off).append(item)
        else:
            on.append(item.within(shared))
            off.append(item.within(item.region - shared))
    # Reprojection leaves hairlines, where the same ground was meant.
    return [item for item in off if item.region.area > item.region.length / 2], on


def _shared_ground(
    labelled: list[LabelledArea], held: list[LabelledArea]
) -> list[shapely.Geometry]:
    """The part of each item's region that is held, in its own pixels."""
    tree, shared = shapely.STRtree(_places(held)), []
    for item, place in zip(labelled, _places(labelled), strict=True):
        parts = []
        for other in (held[at] for at in tree.query(place)):
            if other.scene.source == item.scene.source:
                parts.append(other.region)
            elif other.scene.crs and item.scene.crs:
                on_map = other.scene.shapes_to_map(np.array([other.region]), item.scene.crs)
                parts.extend(item.scene.shapes_to_pixels(on_map, item.scene.crs))
        shared.append(item.region & shapely.union_all(parts))
    return shared


def _distinct(labelled: list[LabelledArea]) -> list[LabelledArea]:
    """Without the items that mostly repeat the ground of an earlier one."""
    places = _places(labelled)
    tree = shapely.STRtree(places)

    def repeats(index: int) -> bool:
        earlier = [at for at in tree.query(places[index]) if at < index]
        shared = shapely.area(shapely.intersection(places[earlier], places[index]))
        return bool((shared > places[index].area / 2).any())

    return [item for at, item in enumerate(labelled) if not (item.scene.crs and repeats(at))]


def _places(labelled: list[LabelledArea]) -> Shapes:
    """Each region on one map. That of an image with no CRS stays in the image's own space."""
    return np.array([i.scene.shapes_to_map(np.array([i.region]), LON_LAT)[0] for i in labelled])
