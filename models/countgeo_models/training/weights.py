"""Copying and averaging networks."""

from collections.abc import Sequence
from copy import deepcopy

import torch

from countgeo_models.network.network import Network


def copy_of(network: Network) -> Network:
    """A copy to train. It shares the frozen weights, which can be large."""
    return deepcopy(network, {id(w): w for w in network.parameters() if not w.requires_grad})


@torch.no_grad()
def weighted_mean(networks: Sequence[Network], shares: Sequence[float]) -> Network:
    """Average networks that were tuned from one start. Such a mean is as good as they are."""
    mean, states = copy_of(networks[0]), [network.state_dict() for network in networks]
    for name, values in mean.state_dict().items():
        is_frozen = values.data_ptr() == states[0][name].data_ptr()
        if values.is_floating_point() and not is_frozen:
            parts = [share * state[name] for share, state in zip(shares, states, strict=True)]
            values.copy_(torch.stack(parts).sum(0) / sum(shares))
    return mean
