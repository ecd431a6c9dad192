"""Removing the bias that a short training leaves in each head.

The heads' biases are shifted until the count map, the sparse queries and the dense queries each
find as many objects as some patches hold. The levels are balanced apart, so that crowded fields
are not counted high to make up for sparse ones. A score of 0.5 is then the right threshold.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional as F

from countgeo_models.card import Calibration
from countgeo_models.inference.duplicates import (
    MIN_MERGED_SCORE,
    is_sparse,
    without_duplicates,
)
from countgeo_models.inference.runtime import Array
from countgeo_models.network.architecture import CELL_PX
from countgeo_models.network.gsp import GspHead
from countgeo_models.network.network import Network
from countgeo_models.network.pet.quadtree import PetHead
from countgeo_models.network.trunks import Features
from countgeo_models.training.augment import Batch

_MAX_SHIFT = 2.5
"""In logits. Further than this, false points would only make up for missed objects."""
_ENOUGH_OBJECTS = 50
_HALVINGS = 8


@dataclass(frozen=True)
class _Patch:
    """The queries on a patch's labelled cells, and its numbers of sparse and of dense objects."""

    anchors: Array
    points: Array
    logits: Array
    objects: Array


@torch.no_grad()
def balance_heads(network: Network, batches: Iterable[Batch], rule: Calibration) -> None:
    """`rule` says how duplicate points are found."""
    gsp, pet = network.eval().gsp, network.pet
    logits, known, objects = [], [], 0.0
    patches: list[_Patch] = []
    for batch in batches:
        features = network(batch.pixels, batch.valid)
        objects += sum(map(len, batch.dots)) if batch.totals is None else batch.totals.sum().item()
        if gsp:
            logits.append(gsp.linear(features.coarse.permute(0, 2, 3, 1)).flatten())
            known.append(batch.known.flatten())
        if pet and batch.totals is None:
            patches += _query(pet, features, batch)
    if gsp and not gsp.signed:
        _balance_counts(gsp, torch.cat(logits), torch.cat(known), objects)
    if pet and patches:
        _balance_points(pet, patches, rule, network.block_px)


def _balance_counts(gsp: GspHead, logits: Tensor, known: Tensor, objects: float) -> None:
    gsp.linear.bias.add_(_shift(lambda by: float(F.softplus(logits + by) @ known), objects))


def _balance_points(pet: PetHead, patches: list[_Patch], rule: Calibration, block_px: int) -> None:
    shifts = np.zeros(2)

    def found(level: int, by: float) -> float:
        shifts[level], total = by, 0
        for patch in patches:
            levels = 1 - is_sparse(patch.anchors)
            scores = expit(patch.logits + shifts[levels])
            used = scores >= (MIN_MERGED_SCORE if rule.merge_duplicates else 0.5)
            queries = patch.anchors[used], patch.points[used], scores[used]
            scores = without_duplicates(*queries, rule, block_px)[1]
            total += int(((scores >= 0.5) & (levels[used] == level)).sum())
        return total

    for index, level in enumerate((pet.sparse, pet.dense)):
        objects = sum(patch.objects[index] for patch in patches)
        shifts[index] = _shift(partial(found, index), objects)
        level.predict.bias[0] += shifts[index]


def _query(pet: PetHead, features: Features, batch: Batch) -> Iterable[_Patch]:
    encoding = pet.encode(features)
    split = pet.regions_to_split(encoding.split_logits > 0)
    queries = pet.decode(encoding, split)
    col, row = (queries.anchor / CELL_PX).long().unbind(1)
    queries = queries[batch.known[queries.image, row, col] > 0]
    region_px = CELL_PX * split.new_tensor(pet.size.region[::-1], dtype=torch.long)
    for index, dots in enumerate(batch.dots):
        own = queries[queries.image == index]
        col, row = (dots.long() // region_px).unbind(1)
        objects = split[index, row, col].long().bincount(minlength=2)
        yield _Patch(*(t.cpu().numpy() for t in (own.anchor, own.point, own.logit, objects)))


def _shift(found: Callable[[float], float], objects: float) -> float:
    """The smallest shift at which the right number is found. With few objects, a part of it."""
    sign = math.copysign(1, objects - found(0))
    near, far = 0.0, _MAX_SHIFT
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        # Where objects are easy, a long way gains only the last few, which are at patches' edges.
        if sign * (objects - found(sign * middle)) > 0.005 * objects:
            near = middle
        else:
            far = middle
    return sign * near * min(objects / _ENOUGH_OBJECTS, 1)
