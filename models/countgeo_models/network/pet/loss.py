"""PET's losses: the paper's equations 3 to 5, and its dual supervision."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from countgeo_models.network.architecture import CELL_PX
from countgeo_models.network.pet.matcher import match
from countgeo_models.network.pet.quadtree import Encoding, PetHead, Queries

_NEARLY_DENSE = 0.6
BACKGROUND_WEIGHT = 0.5
LOCATION_WEIGHT_PER_PX = 0.05
SPLIT_WEIGHT = 0.1


def pet_loss(
    head: PetHead,
    encoding: Encoding,
    dots: Sequence[Tensor],
    cell_dots: Tensor,
    known: Tensor,
) -> Tensor:
    """The total loss of a batch.

    `cell_dots` and `known` are (batch, rows, cols): the dots in each cell, and whether its labels
    are complete.
    """
    per_px = F.avg_pool2d(cell_dots, head.size.region) / CELL_PX**2
    dense = per_px > 1 / head.size.dense_spacing_px**2
    # The sparse level learns from every region, so that it loses nothing by the quadtree. The dense
    # level learns from the regions that may be split, which are too few without the nearly dense.
    errors = _level_errors(head, encoding, dots, known, split=torch.zeros_like(dense))
    nearly_dense = per_px > _NEARLY_DENSE / head.size.dense_spacing_px**2
    split = nearly_dense | (encoding.split_logits > 0)
    if head.size.queries == "quadtree" and split.any():
        region_px = CELL_PX * known.new_tensor(head.size.region[::-1], dtype=torch.long)
        inside = [
            xy[s[*(xy.long() // region_px).flip(1).T]] for xy, s in zip(dots, split, strict=True)
        ]
        cells = split.repeat_interleave(head.size.region[0], 1).repeat_interleave(
            head.size.region[1], 2
        )
        errors = errors + _level_errors(head, encoding, inside, known & cells, split)

    # Dual supervision: each half of the batch is averaged alone, so that crowded patches do not
    # drown the sparse ones, nor empty ones dilute the crowded.
    objects = cell_dots.sum((1, 2))
    packs = objects.argsort().chunk(2)
    typical = objects.mean()
    query_loss = torch.stack(
        [errors[p].sum() / (objects[p].sum() + typical * len(p)).clamp(min=len(p)) for p in packs]
    ).sum()
    return query_loss + SPLIT_WEIGHT * split_loss(encoding.split_logits, dense)


def _level_errors(
    head: PetHead, encoding: Encoding, dots: Sequence[Tensor], cells: Tensor, split: Tensor
) -> Tensor:
    """The errors of the queries that lie on these cells, when these regions are split."""
    queries = head.decode(encoding, split)
    col, row = (queries.anchor / CELL_PX).long().unbind(1)
    return point_query_errors(queries[cells[queries.image, row, col]], dots)


def point_query_errors(queries: Queries, dots: Sequence[Tensor]) -> Tensor:
    """Equation 3 before averaging: classification and location error, summed per image."""
    matched, targets = match(queries, dots)
    is_object = torch.zeros_like(queries.logit).index_fill_(0, matched, 1)
    weight = BACKGROUND_WEIGHT + (1 - BACKGROUND_WEIGHT) * is_object
    error = F.binary_cross_entropy_with_logits(queries.logit, is_object, weight, reduction="none")
    location = F.smooth_l1_loss(queries.point[matched], targets, reduction="none").sum(1)
    error = error.index_add(0, matched, LOCATION_WEIGHT_PER_PX * location)
    return error.new_zeros(len(dots)).index_add(0, queries.image, error)


def split_loss(split_logits: Tensor, dense: Tensor) -> Tensor:
    """Equation 4, and a cross-entropy for each region.

    Equation 4 raises the highest value in a patch that has a dense region, and lowers the lowest.
    The second part is left out where a patch is dense all over, as a wheat plot can be.
    """
    split_map, dense = split_logits.flatten(1).sigmoid(), dense.flatten(1)
    extremes = dense.any(1) * (1 - split_map.amax(1)) + (~dense).any(1) * split_map.amin(1)
    regions = F.binary_cross_entropy_with_logits(split_logits.flatten(1), dense.float())
    return extremes.mean() + regions
