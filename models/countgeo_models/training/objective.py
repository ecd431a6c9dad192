"""What training minimises, and the optimisers that do it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from countgeo_models.network.gsp import dots_per_cell, total_loss, window_loss
from countgeo_models.network.network import Network
from countgeo_models.network.pet.loss import pet_loss
from countgeo_models.network.trunks import Features
from countgeo_models.training.augment import Batch
from countgeo_models.training.muon import Muon

_MUON_RATE = 10 / 3
"""Muon's learning rate, as a multiple of AdamW's."""


def batch_loss(
    network: Network, batch: Batch, windows_px: Sequence[int], bf16: bool = False
) -> Tensor:
    """The sum of the heads' losses. Counts alone train only GSP.

    With `bf16` the trunk runs in bfloat16, which has fp32's range, so no loss scaling is needed.
    """
    with torch.autocast(batch.pixels.device.type, torch.bfloat16, enabled=bf16):
        if batch.tokens is None:
            levels = network(batch.pixels, batch.valid)
        else:
            levels = network.trunk(network.scaled(batch.pixels, batch.valid), batch.tokens)
    features = Features(levels.fine.float(), levels.coarse.float())
    cell_dots = dots_per_cell(batch.dots, batch.known)
    losses = []
    if network.gsp:
        counts = network.gsp(features.coarse) * batch.known
        if batch.totals is None:
            losses.append(window_loss(counts, cell_dots, windows_px, network.gsp.signed))
        else:
            losses.append(total_loss(counts, batch.totals, network.gsp.signed))
    if network.pet and batch.totals is None:
        encoding = network.pet.encode(features)
        known, dots = batch.known > 0, batch.dots
        losses.append(pet_loss(network.pet, encoding, dots, cell_dots, known))
    return torch.stack(losses).sum()


def build_optimisers(
    network: Network, muon: bool, rate: float, trunk_rate: float, weight_decay: float
) -> list[torch.optim.Optimizer]:
    """AdamW for everything, or Muon for the hidden weight matrices and AdamW for the rest."""
    for_muon, for_adamw = [], []
    weights = [(name, p) for name, p in network.named_parameters() if p.requires_grad]
    for pretrained in (True, False):
        lr = rate * trunk_rate if pretrained else rate
        own = [p for name, p in weights if name.startswith("trunk.stages") == pretrained]
        matrices = [p for p in own if _is_hidden_matrix(p)]
        for_adamw.append(
            {"params": [p for p in own if not _is_hidden_matrix(p)], "lr": lr, "weight_decay": 0}
        )
        # Orthogonalising a pretrained trunk's large matrices would cost a CPU more than the step.
        if muon and not pretrained:
            for_muon += matrices
        else:
            for_adamw.append({"params": matrices, "lr": lr, "weight_decay": weight_decay})
    optimisers: list[torch.optim.Optimizer] = [
        torch.optim.AdamW(for_adamw, betas=(0.9, 0.99), fused=True)
    ]
    return optimisers + ([Muon(for_muon, rate * _MUON_RATE, weight_decay)] if for_muon else [])


def _is_hidden_matrix(weight: nn.Parameter) -> bool:
    """False for biases, norms, and the thin matrices of the input and output layers."""
    return weight.ndim > 1 and min(weight.shape[:2]) > 8
