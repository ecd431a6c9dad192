"""One trunk with its heads."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from countgeo_models.network.architecture import Architecture
from countgeo_models.network.dinov2 import Dinov2Trunk
from countgeo_models.network.gsp import GspHead
from countgeo_models.network.pet.quadtree import PetHead
from countgeo_models.network.trunks import Features, Trunk, build_trunk

_WINDOWS_AT_ONCE = 16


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
        self.mean = nn.Buffer(torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.spread = nn.Buffer(torch.tensor(spread).view(-1, 1, 1), persistent=False)
        self.trunk: Trunk = (
            Dinov2Trunk(architecture.trunk, self.mean, self.spread, pretrained)
            if architecture.trunk.name == "dinov2"
            else build_trunk(architecture.trunk, len(mean), pretrained)
        )
        gsp, pet, trunk = architecture.gsp, architecture.pet, self.trunk
        self.gsp = GspHead(gsp, trunk.width) if gsp else None
        self.pet = PetHead(pet, trunk.fine_width, trunk.width) if pet else None

    @property
    def block_px(self) -> int:
        """The pixels that a tile's edges must be multiples of, to match one whole pass."""
        return math.lcm(self.heads_block_px, self.trunk.window_px or self.trunk.stride_px)

    @property
    def heads_block_px(self) -> int:
        """The heads take squares whose side is a multiple of this."""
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
        """Raw pixels (batch, bands, rows, cols) -> the features of all but the halo."""
        scaled = self.scaled(pixels, valid)
        if self.trunk.window_px and halo_px:
            return self._by_window(scaled, halo_px)
        features: Features = self.trunk(scaled)
        return features.without_halo(halo_px)

    def scaled(self, pixels: Tensor, valid: Tensor | None) -> Tensor:
        """The trunk's input. Where `valid` (batch, rows, cols) is false, it is the mean colour."""
        if valid is not None and torch.onnx.is_in_onnx_export():  # Runtimes fuse this form.
            return (pixels - self.mean) / self.spread * valid[:, None]
        # Interleave the bands while they are still bytes, and scale along whole rows. torch is
        # several times slower at either when its innermost loop is only over the bands.
        scaled = torch.stack(pixels.unbind(1), dim=3).float()
        mean, spread = (band.flatten().repeat(pixels.shape[3]) for band in (self.mean, self.spread))
        scaled.flatten(2).sub_(mean).div_(spread)
        if valid is not None:
            scaled.mul_(valid[..., None])
        dtype = next(self.trunk.parameters()).dtype
        return scaled.to(dtype).permute(0, 3, 1, 2)

    def _by_window(self, scaled: Tensor, halo_px: int) -> Features:
        step, side = self.trunk.window_px, self.trunk.window_px + 2 * halo_px
        windows = scaled.unfold(2, side, step).unfold(3, side, step).movedim(1, 3)
        batches = windows.flatten(0, 2).split(_WINDOWS_AT_ONCE)
        parts = [self.trunk(batch).without_halo(halo_px) for batch in batches]

        def joined(level: Sequence[Tensor]) -> Tensor:
            laid_out = torch.cat(list(level)).view(*windows.shape[:3], *level[0].shape[1:])
            return laid_out.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)

        return Features(*map(joined, zip(*parts, strict=True)))
