"""Folding batch norms and shortcuts into their convolutions, for inference."""

from copy import deepcopy
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from countgeo_models.network.network import Network
from countgeo_models.network.trunks import Block


@torch.no_grad()
def folded(network: Network) -> Network:
    """A copy that computes the same function in fewer passes over memory."""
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
