"""Balancing the heads, on a network that has learned nothing."""

import numpy as np
import pytest
import torch

from countgeo.training.balance import balance_heads
from countgeo_models.card import Calibration
from countgeo_models.inference.duplicates import is_sparse
from countgeo_models.network.architecture import Architecture
from countgeo_models.network.network import Network
from countgeo_models.training.augment import Batch


@torch.no_grad()
def test_each_head_and_each_level_finds_as_many_objects_as_there_are():
    torch.manual_seed(0)
    network = Network(Architecture(), [0] * 3, [1] * 3).eval()
    pet, pixels = network.pet, 30 * torch.randn(2, 3, 256, 256)
    valid = torch.ones(2, 256, 256, dtype=torch.bool)
    for layer, bias in ((network.gsp.linear, -1), (pet.sparse.predict, 0), (pet.dense.predict, -1)):
        layer.bias[0] = bias
    network.gsp.linear.weight /= 10
    for level in (pet.sparse, pet.dense):
        level.predict.weight[0] *= 50  # Untrained scores are all but equal.
    pet.splitter.bias -= pet.encode(network(pixels, valid)).split_logits.median()
    dots = [256 * torch.rand(200, 2) for _ in pixels]

    balance_heads(network, [Batch(pixels, valid, torch.ones(2, 32, 32), dots, None)], Calibration())
    features = network(pixels, valid)
    split = (encoding := pet.encode(features)).split_logits > 0
    queries = pet.decode(encoding, split)
    found = np.bincount(~is_sparse(queries.anchor[queries.logit >= 0].numpy()))
    true = sum(
        split[at, *(xy // 32).long().flip(1).T].long().bincount() for at, xy in enumerate(dots)
    )
    assert found == pytest.approx(true.numpy(), rel=0.2)
    assert network.gsp(features.coarse).sum() == pytest.approx(400, rel=0.03)
