"""A network as inference runs it: in stages, each of which is a graph with no branches."""

from copy import deepcopy
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from countgeo_models.network.network import Network
from countgeo_models.network.pet.quadtree import Encoding, Level, PetHead
from countgeo_models.network.pet.windows import as_map
from countgeo_models.network.trunks import Block, Features


class TrunkStage(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Tiles with their halos -> count maps, and coarse and fine features, channels last."""
        fine, coarse = self.network(pixels, valid, self.network.halo_px)
        gsp = self.network.gsp
        cells = gsp(coarse) if gsp else torch.zeros_like(coarse[:, 0], dtype=torch.float32)
        return cells, coarse.permute(0, 2, 3, 1), fine.permute(0, 2, 3, 1)


class SparseStage(nn.Module):
    def __init__(self, pet: PetHead) -> None:
        super().__init__()
        self.pet = pet

    def forward(self, coarse: Tensor) -> tuple[Tensor, Tensor]:
        """Blocks of features -> a map of every sparse query's answer, and the split map."""
        encoding = _encode(self.pet, coarse, coarse)  # Sparse queries use no fine features.
        return _answers(self.pet, self.pet.sparse, encoding), encoding.split_logits.sigmoid()


class DenseStage(nn.Module):
    def __init__(self, pet: PetHead) -> None:
        super().__init__()
        self.pet = pet

    def forward(self, coarse: Tensor, fine: Tensor) -> tuple[Tensor]:
        """Blocks of features -> a map of every dense query's answer."""
        return (_answers(self.pet, self.pet.dense, _encode(self.pet, coarse, fine)),)


def stages_of(network: Network) -> dict[str, nn.Module]:
    """The stages that a network has, by name. They are copies, and are faster than it is."""
    network = folded(network)
    stages: dict[str, nn.Module] = {"trunk": TrunkStage(network)}
    if pet := network.pet:
        stages["sparse"] = SparseStage(pet)
        if pet.size.queries != "sparse":
            stages["dense"] = DenseStage(pet)
    return {name: stage.eval() for name, stage in stages.items()}


@torch.no_grad()
def folded(network: Network) -> Network:
    """A faster copy, with batch norms and shortcuts folded into their convolutions."""
    network = deepcopy(network).eval().requires_grad_(False)
    for module in list(network.modules()):
        # In every trunk, a batch norm is declared straight after the convolution that feeds it.
        for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
        if isinstance(module, Block) and module.shortcut:
            module.conv.weight.add_(nn.init.dirac_(torch.empty_like(module.conv.weight)))
            module.shortcut = False
    return network


def _encode(pet: PetHead, coarse: Tensor, fine: Tensor) -> Encoding:
    return pet.encode(Features(fine.permute(0, 3, 1, 2), coarse.permute(0, 3, 1, 2)))


def _answers(pet: PetHead, level: Level, encoding: Encoding) -> Tensor:
    """(blocks, rows, cols, 3), with a row and a column for each of the level's queries."""
    side = pet.size.block_px // level.stride_px
    return as_map(pet.answer(level, encoding), pet.size.region, (-1, side, side, 3))
