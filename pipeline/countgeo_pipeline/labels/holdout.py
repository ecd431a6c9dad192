"""Setting labelled ground aside for validation."""

import math
from collections import defaultdict

import numpy as np
import shapely

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.grid import Box, Scale
from countgeo_pipeline.labels.labelled import Labelled

_ONE_IN = 6
_MAX_BLOCK_PX = 512
_MIN_BLOCK_PX = 64
_MAX_HELD_OUT_PX = 50_000_000


def blocks_of(labelled: Labelled, scale: Scale, side_px: float = _MAX_BLOCK_PX) -> list[Labelled]:
    """The separate pieces of a region, with large ones cut into squares of working pixels."""
    if labelled.total is not None:
        return [labelled]
    side = side_px * math.sqrt(math.prod(scale.pixels_of(labelled.scene)))
    blocks: list[Labelled] = []
    for part in filter(shapely.area, shapely.get_parts(labelled.region)):
        piece = labelled.within(part)
        blocks += (piece.within(box.outline) for box in Box.around(*part.bounds).split(side))
    return [block for block in blocks if block.region.area > 0]


def hold_out(
    labelled: list[Labelled], scale: Scale, seed: int
) -> tuple[list[Labelled], list[Labelled]]:
    """Split into training and validation ground that do not overlap.

    Whole images or regions are held out where there are enough, and else blocks of them. They are
    taken evenly through the order of their counts, so that both sides see sparse and dense ground.
    """
    areas_px = [item.region.area / math.prod(scale.pixels_of(item.scene)) for item in labelled]
    pieces = list(enumerate(labelled))
    if len(labelled) < 2 * _ONE_IN or max(areas_px) > 2048**2:
        side_px = np.clip(math.sqrt(sum(areas_px) / (2 * _ONE_IN)), _MIN_BLOCK_PX, _MAX_BLOCK_PX)
        pieces = [(i, block) for i, item in pieces for block in blocks_of(item, scale, side_px)]
    if sum(piece.count > 0 for _, piece in pieces) < 2:
        raise InputError(
            "Too little is labelled to hold any out for validation. Label more, or pass --val."
        )

    rng = np.random.default_rng(seed)
    order = sorted(rng.permutation(len(pieces)).tolist(), key=lambda at: -pieces[at][1].count)
    step = max(_ONE_IN, math.ceil(sum(areas_px) / _MAX_HELD_OUT_PX))
    occupied = sum(piece.count > 0 for _, piece in pieces)
    held = defaultdict(list)
    for at in order[min(step, occupied) // 2 :: step]:
        held[pieces[at][0]].append(pieces[at][1].region)

    training, validation = [], []
    for index, item in enumerate(labelled):
        region = shapely.union_all(held[index])
        if region.is_empty:
            training.append(item)
        elif item.total is not None:
            validation.append(item)
        else:
            validation.append(item.within(region))
            training.append(item.within(item.region - region))
    return [item for item in training if item.region.area > 0], validation
