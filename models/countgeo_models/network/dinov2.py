"""The teacher's trunk: a frozen DINOv2 vision transformer, under a few trainable convolutions.

DINOv2 (Oquab et al., 2023) already tells objects from their surroundings, so the convolutions can
learn from a few labels in seconds. It is too slow to count large scenes on a CPU.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from countgeo_models.errors import ModelError
from countgeo_models.network.architecture import TrunkSize
from countgeo_models.network.trunks import Block, Features, Trunk

TOKEN_PX = 16
"""The side of a token in working pixels, so that it covers 2 x 2 cells of the count map."""
_TOKEN_INPUT_PX = 14
_TOKEN_WIDTH = 384
_LAYERS_READ = 4
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""The mean and standard deviation of red, green and blue, on a scale from 0 to 1."""


class Dinov2Trunk(Trunk):
    """Each token attends to its whole input, so the input is cut into windows fixed to the map."""

    stride_px = TOKEN_PX
    window_px = 16 * TOKEN_PX
    radius_px = 2 * TOKEN_PX

    def __init__(
        self, size: TrunkSize, mean: Tensor, spread: Tensor, weights: dict[str, Tensor] | None
    ) -> None:
        """The input has had each band's `mean` taken off, and is in units of its `spread`."""
        super().__init__()
        from timm import create_model  # It takes seconds to import.

        self.transformer = create_model(
            "vit_small_patch14_reg4_dinov2", depth=size.depth, dynamic_img_size=True
        ).requires_grad_(False)
        if weights and self.transformer.load_state_dict(weights, strict=False).missing_keys:
            raise ModelError("The pretrained weights are not those of DINOv2-small with registers.")
        self._rgb = [0, 1, 2] if len(mean) >= 3 else [0, 0, 0]
        gain, offset = _to_photograph(mean[self._rgb], spread[self._rgb])
        self.gain, self.offset = (nn.Buffer(values, persistent=False) for values in (gain, offset))
        self._layers = sorted({size.depth * n // _LAYERS_READ - 1 for n in range(1, 5)} - {-1})
        channels, hidden = _TOKEN_WIDTH * len(self._layers), size.context_width
        self.token_mean = nn.Buffer(torch.zeros(channels, 1, 1))
        self.token_std = nn.Buffer(torch.ones(channels, 1, 1))
        self.from_tokens = nn.Sequential(
            Block(channels, hidden, kernel=1),
            Block(hidden, hidden),
            nn.Conv2d(hidden, 4 * size.width, 1),
            nn.PixelShuffle(2),
        )
        # The pixels themselves add finer positions, and any bands beyond RGB.
        self.fine = nn.Sequential(
            Block(len(mean), size.fine_width, kernel=4, stride=4),
            Block(size.fine_width, size.fine_width),
        )
        self.from_fine = Block(size.fine_width, size.width, stride=2)
        self.merge = Block(size.width, size.width)
        self.fine_width, self.width = size.fine_width, size.width

    @torch.no_grad()
    def tokens(self, pixels: Tensor) -> Tensor:
        """The frozen, slow part: (batch, bands, rows, cols) -> (batch, channels, down, across)."""
        rgb = pixels[:, self._rgb] * self.gain + self.offset
        size = [side // TOKEN_PX * _TOKEN_INPUT_PX for side in pixels.shape[2:]]
        resized = F.interpolate(rgb.float(), size, mode="bicubic", antialias=True).to(pixels.dtype)
        layers = self.transformer.forward_intermediates(  # type: ignore[operator]
            resized, self._layers, norm=True, intermediates_only=True
        )
        return (torch.cat(layers, dim=1) - self.token_mean) / self.token_std

    def forward(self, pixels: Tensor, tokens: Tensor | None = None) -> Features:
        """`tokens` saves computing them again, where they are cached."""
        fine = self.fine(pixels)
        coarse = self.from_tokens(self.tokens(pixels) if tokens is None else tokens)
        return Features(fine, self.merge(coarse + self.from_fine(fine)))


def _to_photograph(mean: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """The gain and offset that give standardised RGB its colours back, as DINOv2 was trained."""
    black, white = (mean - 3 * spread).min().clamp(max=0), (mean + 3 * spread).max()
    photo_mean, photo_std = (torch.tensor(values).view(3, 1, 1) for values in _IMAGENET)
    gain, offset = spread / (white - black), (mean - black) / (white - black)
    return gain / photo_std, (offset - photo_mean) / photo_std
