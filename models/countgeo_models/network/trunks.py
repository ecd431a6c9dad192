"""Trunks: convolutions that turn pixels into features at strides 4 and 8.

None pools globally, so a feature depends only on the pixels within the trunk's `radius_px`.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from countgeo_models.errors import ModelError
from countgeo_models.network.architecture import TrunkSize


class Features(NamedTuple):
    fine: Tensor
    """(batch, fine_width, rows / 4, cols / 4)"""
    coarse: Tensor
    """(batch, width, rows / 8, cols / 8)"""

    def without_halo(self, halo_px: int) -> "Features":
        def crop(level: Tensor, by: int) -> Tensor:
            return level[:, :, by : -by or None, by : -by or None]

        return Features(crop(self.fine, halo_px // 4), crop(self.coarse, halo_px // 8))


class Trunk(nn.Module):
    fine_width: int
    width: int
    stride_px: int
    """The coarsest stride inside the trunk. Inputs must start on a multiple of it."""
    radius_px: int
    """How far outside its own cell a feature can see."""
    window_px = 0
    """If set, the trunk runs on each square of this side, with its halo, separately."""


class Block(nn.Module):
    """Convolution, batch norm and ReLU, with a shortcut wherever the shapes allow one."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        padding = (kernel - stride + 1) // 2
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(outputs)
        self.shortcut = inputs == outputs and stride == 1

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.conv(x))
        return (y + x if self.shortcut else y).relu_()


class CompactTrunk(Trunk):
    """A narrow trunk that spends almost nothing at full resolution."""

    def __init__(self, size: TrunkSize, bands: int) -> None:
        super().__init__()
        stem = (
            [Block(bands, size.stem_width, 4, 2), Block(size.stem_width, size.fine_width, stride=2)]
            if size.stem_width
            else [Block(bands, size.fine_width, kernel=4, stride=4)]
        )
        self.fine = nn.Sequential(*stem, *_blocks(size.fine_width, size.fine_depth))
        self.coarse = nn.Sequential(
            Block(size.fine_width, size.width, stride=2), *_blocks(size.width, size.depth)
        )
        self.fine_width, self.width = size.fine_width, size.width
        self.stride_px = 8
        self.radius_px = _radius_px([self.fine, self.coarse])
        self.context = None
        if size.context_depth:
            self.context = nn.Sequential(
                Block(size.width, size.context_width, stride=2),
                *_blocks(size.context_width, size.context_depth - 1),
                nn.Conv2d(size.context_width, size.width, 1),
            )
            self.stride_px = 16
            self.radius_px = _radius_px([self.fine, self.coarse, self.context]) + 8

    def forward(self, pixels: Tensor) -> Features:
        fine = self.fine(pixels)
        if not self.context:
            return Features(fine, self.coarse(fine))
        near = self.coarse[:-1](fine)
        far = F.interpolate(self.context(near), scale_factor=2)
        return Features(fine, self.coarse[-1](near + far))


class PlainTrunk(Trunk):
    """A torchvision network as far as stride 16. Each feature is repeated for 2 x 2 cells."""

    def __init__(self, size: TrunkSize, bands: int, weights: dict[str, Tensor] | None) -> None:
        super().__init__()
        self.stages = nn.ModuleList(_torchvision_stages(size.name, weights))
        _set_bands(_convolutions(self.stages[0])[0], bands)
        self.fine_width, _, self.width = (_convolutions(s)[-1].out_channels for s in self.stages)
        self.stride_px = 16
        self.radius_px = _radius_px(self.stages)

    def forward(self, pixels: Tensor) -> Features:
        at_4 = self.stages[0](pixels)
        at_16 = self.stages[2](self.stages[1](at_4))
        return Features(at_4, F.interpolate(at_16, scale_factor=2))


class PyramidTrunk(PlainTrunk):
    """A torchvision network as far as stride 16, merged back down to stride 8."""

    def __init__(self, size: TrunkSize, bands: int, weights: dict[str, Tensor] | None) -> None:
        super().__init__(size, bands, weights)
        self.lateral_8 = nn.Conv2d(_convolutions(self.stages[1])[-1].out_channels, size.width, 1)
        self.lateral_16 = nn.Conv2d(self.width, size.width, 1)
        self.merge = Block(size.width, size.width)
        self.width = size.width
        self.radius_px += 16  # `merge` sees one more cell, which can lie under the next feature.

    def forward(self, pixels: Tensor) -> Features:
        at_4 = self.stages[0](pixels)
        at_8 = self.stages[1](at_4)
        at_16 = self.stages[2](at_8)
        top_down = F.interpolate(self.lateral_16(at_16), scale_factor=2)
        return Features(at_4, self.merge(self.lateral_8(at_8) + top_down))


def build_trunk(size: TrunkSize, bands: int, weights: dict[str, Tensor] | None = None) -> Trunk:
    """Build the trunk that `size` names. `weights` are ImageNet's, for a torchvision trunk."""
    if size.name == "compact":
        return CompactTrunk(size, bands)
    return (PyramidTrunk if size.pyramid else PlainTrunk)(size, bands, weights)


def _blocks(width: int, depth: int) -> list[Block]:
    return [Block(width, width) for _ in range(depth)]


def _torchvision_stages(name: str, weights: dict[str, Tensor] | None) -> list[nn.Sequential]:
    """The parts of a classifier that end at strides 4, 8 and 16."""
    from torchvision import models  # It takes as long to import as torch does.

    if name.startswith("vgg"):
        layers = models.vgg.make_layers(models.vgg.cfgs["D"], batch_norm=name.endswith("_bn"))
        network = nn.ModuleDict({"features": layers})
        pools = [i for i, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2d)]
        stages = [layers[: pools[2]], layers[pools[2] : pools[3]], layers[pools[3] : pools[4]]]
    else:
        network = resnet = models.get_model(name)
        del resnet.layer4, resnet.fc
        stem = (resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool)
        stages = [nn.Sequential(*stem, resnet.layer1), resnet.layer2, resnet.layer3]
    if weights is not None:
        try:
            fits = not network.load_state_dict(weights, strict=False).missing_keys
        except RuntimeError:  # Tensors of the right name and the wrong shape.
            fits = False
        if not fits:
            raise ModelError(f"The pretrained weights are not those of a {name}.")
    return stages


def _convolutions(stage: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in stage.modules() if isinstance(layer, nn.Conv2d)]


def _set_bands(conv: nn.Conv2d, bands: int) -> None:
    """Give an RGB convolution any number of bands, and keep its response to grey."""
    rgb = conv.weight.detach()
    weight = rgb.mean(1, keepdim=True).repeat(1, bands, 1, 1)
    if bands >= 3:
        weight[:, :3] = rgb
    conv.weight = nn.Parameter(weight * 3 / bands)
    conv.in_channels = bands


def _radius_px(stages: Iterable[nn.Module]) -> int:
    """How far the output sees outside its cell: the sum of each layer's padding, in pixels."""
    radius, stride = 0, 1
    for stage in stages:
        for name, layer in stage.named_modules():
            if isinstance(layer, nn.Conv2d | nn.MaxPool2d) and "downsample" not in name:
                radius += stride * int(torch.tensor(layer.padding).max())
                stride *= int(torch.tensor(layer.stride).max())
    return radius
