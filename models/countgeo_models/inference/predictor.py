"""Fast inference: arrays in, count maps and points out."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from countgeo_models.card import Calibration
from countgeo_models.inference.devices import DTYPES, choose_device, choose_precision
from countgeo_models.inference.duplicates import MIN_MERGED_SCORE, Array, without_duplicates
from countgeo_models.model_file import Model
from countgeo_models.network.architecture import CELL_PX
from countgeo_models.network.network import Network
from countgeo_models.network.pet.quadtree import PetHead, Queries
from countgeo_models.network.pet.windows import as_windows
from countgeo_models.network.trunks import Block, Features

_MIN_COUNT = 0.05
"""A block of the count map that sums to less holds no object for PET to find."""
_MAX_TOKENS = 2**17
"""The most tokens in one pass of PET. A GPU's attention kernels take at most 65,535 windows."""


@dataclass(frozen=True)
class Prediction:
    """One tile without its halo. Positions are (col, row) pixels, and everything is fp32."""

    cells: Array
    anchors: Array
    points: Array
    scores: Array
    split: Array | None
    """PET's split map, from 0 to 1 for each region, where that head ran."""


class Predictor:
    """A model, loaded once onto a device. Threads may share it."""

    def __init__(
        self,
        model: Model,
        device: str | torch.device = "auto",
        precision: str = "auto",
        points: bool = True,
        calibration: Calibration | None = None,
    ) -> None:
        """`calibration` replaces the one in the model's card."""
        self.device = choose_device(str(device))
        self.precision = choose_precision(precision, self.device)
        self._calibration = calibration or model.card.calibration
        network = folded(model.network).to(self.device).to(memory_format=torch.channels_last)
        for part in network.children():  # The scaling of pixel values stays in fp32.
            # On a CPU, PET's attention and norms are slower in half precision.
            if not (part is network.pet and self.device.type == "cpu"):
                part.to(DTYPES[self.precision])
        self._network, self._pet = network, network.pet if points else None
        self._failed_batch_size = math.inf
        gated = network.gsp and not network.gsp.signed
        self._min_count = min(_MIN_COUNT, self._calibration.threshold) if gated else -math.inf
        if self.device.type == "cuda" and self.precision == "fp32":
            # TF32 keeps ten bits, so little that results would depend on the tile size.
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cuda.matmul.allow_tf32 = False

    def __call__(self, pixels: Sequence[Array], valid: Sequence[Array]) -> list[Prediction]:
        """Predict tiles of one shape, with their halos: (bands, rows, cols) and (rows, cols) each.

        A batch that does not fit in the device's memory is halved until it does.
        """
        if len(pixels) < self._failed_batch_size:
            try:
                return self._predict(pixels, valid)
            except torch.OutOfMemoryError:
                if len(pixels) == 1:
                    raise
                self._failed_batch_size = min(self._failed_batch_size, len(pixels))
        half = len(pixels) // 2
        return self(pixels[:half], valid[:half]) + self(pixels[half:], valid[half:])

    @torch.inference_mode()
    def _predict(self, pixels: Sequence[Array], valid: Sequence[Array]) -> list[Prediction]:
        network = self._network
        mask = None if all(v.all() for v in valid) else self._send(valid)
        features = network(self._send(pixels), mask, network.halo_px)
        if network.gsp:
            cells = network.gsp(features.coarse)
        else:
            cells = torch.zeros_like(features.coarse[:, 0], dtype=torch.float32)
        queries, splits = Queries.none(self.device), [None] * len(pixels)
        if self._pet:
            queries, split = self._query(self._pet, features, cells)
            splits = list(split.cpu().numpy())
        scores = queries.logit.sigmoid()
        cells = cells + 0 * (scores.sum() + queries.point.sum())  # Passes on any NaN from PET.
        maps = cells.cpu().numpy() * self._calibration.gsp_scale
        if not np.isfinite(maps).all():
            raise FloatingPointError("The network overflowed. Pass --precision fp32.")

        lowest = (
            MIN_MERGED_SCORE if self._calibration.merge_duplicates else self._calibration.threshold
        )
        sure = (scores >= lowest).nonzero().squeeze(1)
        image, *found = (
            values[sure].cpu().numpy()
            for values in (queries.image, queries.anchor, queries.point, scores)
        )
        return [
            self._prediction(counts, split, *(values[image == index] for values in found))
            for index, (counts, split) in enumerate(zip(maps, splits, strict=True))
        ]

    def _prediction(
        self, cells: Array, split: Array | None, anchors: Array, points: Array, scores: Array
    ) -> Prediction:
        rule, block_px = self._calibration, self._network.block_px
        points, scores = without_duplicates(anchors, points, scores, rule, block_px)
        kept = (scores >= rule.threshold) & (scores > 0)
        return Prediction(cells, anchors[kept], points[kept], scores[kept], split)

    def _query(self, pet: PetHead, features: Features, cells: Tensor) -> tuple[Queries, Tensor]:
        """Run PET on the blocks where the count map is not empty. Also returns the split map.

        No attention window crosses a block's edge, so skipping other blocks changes no result.
        """
        block_px, (rows, cols) = pet.size.block_px, pet.size.region
        side = block_px // CELL_PX
        split = cells.new_zeros(len(cells), cells.shape[1] // rows, cells.shape[2] // cols, 1)
        regions = as_windows(split, (side // rows, side // cols))
        occupied = (F.avg_pool2d(cells, side, divisor_override=1) >= self._min_count).nonzero()
        parts = [Queries.none(self.device)]
        for first in range(0, len(occupied), at_once := _MAX_TOKENS // side**2):
            blocks = occupied[first : first + at_once].unbind(1)
            encoding = pet.encode(features.in_blocks(block_px, blocks))
            regions[blocks] = encoding.split_logits.sigmoid()[..., None]
            found = pet.decode(encoding, encoding.split_logits > 0)
            image, down, across = (index[found.image] for index in blocks)
            corner = torch.stack([across, down], dim=1) * block_px
            parts.append(Queries(image, found.anchor + corner, found.point + corner, found.logit))
        return Queries.concatenate(parts), split.squeeze(3)

    def _send(self, arrays: Sequence[Array]) -> Tensor:
        """Copy to the device in the stored type: bytes move four times as fast as floats."""
        if self.device.type == "cpu":
            return torch.from_numpy(arrays[0][None] if len(arrays) == 1 else np.stack(arrays))
        dtype = torch.from_numpy(np.empty(0, np.result_type(*arrays))).dtype
        pinned = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=True)
        np.stack(arrays, out=pinned.numpy())
        return pinned.to(self.device, non_blocking=True)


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
