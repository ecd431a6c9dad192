"""Bipartite matching of point queries to labelled dots."""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from countgeo_models.network.architecture import COST_PER_PX
from countgeo_models.network.pet.quadtree import Queries


@torch.no_grad()
def match(queries: Queries, dots: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Give each dot its own query, by distance and score, image by image.

    Returns the indices of the matched queries, (m,), and their dots, (m, 2).
    """
    image, point = queries.image.cpu(), queries.point.cpu()
    probability = queries.logit.sigmoid().cpu()
    if not (point.isfinite().all() and probability.isfinite().all()):
        raise FloatingPointError("The network's points are not numbers.")
    matched, targets = [], []
    for index, labelled in enumerate(dots):
        own = (image == index).nonzero().squeeze(1)
        cost = COST_PER_PX * torch.cdist(labelled.cpu(), point[own]) - probability[own]
        dot, query = linear_sum_assignment(cost.numpy())
        matched.append(own[query])
        targets.append(labelled[dot])
    return torch.cat(matched).to(queries.point.device), torch.cat(targets)
