"""One trunk with its heads."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from countgeo_models.network.architecture import Architecture
from countgeo_models.network.gsp import GspHead
from countgeo_models.network.pet.quadtree import PetHead
from countgeo_models.network.trunks import Features, build_trunk


class Network(nn.Module):
    """The trunk, the heads, and the scaling of pixel values that training and inference share."""

    def __init__(
        self,
        architecture: Architecture,
        mean: Sequence[float],
        spread: Sequence[float],
        pretrained: dict[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.architecture = architecture
        self.trunk = build_trunk(architecture.trunk, len(mean), pretrained)
        gsp, pet, trunk = architecture.gsp, architecture.pet, self.trunk
        self.gsp = GspHead(gsp, trunk.width) if gsp else None
        self.pet = PetHead(pet, trunk.fine_width, trunk.width) if pet else None
        self.mean = nn.Buffer(torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.spread = nn.Buffer(torch.tensor(spread).view(-1, 1, 1), persistent=False)

    @property
    def block_px(self) -> int:
        """The pixels that a tile's edges must be multiples of, to match one whole pass."""
        return math.lcm(self.pet.size.block_px if self.pet else 32, self.trunk.stride_px)

    @property
    def reach_px(self) -> int:
        """How far a point can lie from its query, along each axis."""
        return self.pet.size.reach_px if self.pet else 0

    @property
    def halo_px(self) -> int:
        """The border that a tile needs: all that the trunk sees, and anywhere a point can land."""
        needed = max(self.trunk.radius_px, self.reach_px)
        return math.ceil(needed / self.trunk.stride_px) * self.trunk.stride_px

    def forward(self, pixels: Tensor, valid: Tensor | None, halo_px: int = 0) -> Features:
        """Raw pixels (batch, bands, rows, cols) -> the features of all but the halo.

        Where `valid` (batch, rows, cols) is false the trunk sees the mean colour.
        """
        # Interleave the bands while they are still bytes, and scale along whole rows. torch is
        # several times slower at either when its innermost loop is only over the bands.
        scaled = torch.stack(pixels.unbind(1), dim=3).float()
        mean, spread = (band.flatten().repeat(pixels.shape[3]) for band in (self.mean, self.spread))
        scaled.flatten(2).sub_(mean).div_(spread)
        if valid is not None:
            scaled.mul_(valid[..., None])
        dtype = next(self.trunk.parameters()).dtype
        features: Features = self.trunk(scaled.to(dtype).permute(0, 3, 1, 2))
        return features.without_halo(halo_px)
