"""Fast inference: arrays in, count maps and points out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from countgeo_models.inference.devices import DTYPES
from countgeo_models.inference.duplicates import without_duplicates
from countgeo_models.inference.folding import folded
from countgeo_models.model_file import Model
from countgeo_models.network.architecture import CELL_PX
from countgeo_models.network.pet.quadtree import PetHead
from countgeo_models.network.pet.windows import as_windows
from countgeo_models.network.trunks import Features

Array = NDArray[Any]

_LEAST_COUNT = 0.05
"""A block of the count map that sums to less holds no object for PET to find."""
_MAX_TOKENS = 2**17
"""For one pass of PET. A GPU's attention kernels take at most 65,535 windows."""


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
    """A model made ready for one device. Threads may share it."""

    def __init__(
        self, model: Model, device: torch.device, precision: str, points: bool = True
    ) -> None:
        self.device = device
        self.calibration = model.card.calibration
        self.network = folded(model.network).to(device).to(memory_format=torch.channels_last)
        for part in self.network.children():  # The scaling of pixel values stays in fp32.
            # On a CPU, PET's attention and norms are slower in half precision.
            if not (part is self.network.pet and device.type == "cpu"):
                part.to(DTYPES[precision])
        self.points = points
        self._too_many = math.inf
        gated = self.network.gsp and not self.network.gsp.signed
        self._least_count = min(_LEAST_COUNT, self.calibration.threshold) if gated else -math.inf
        if device.type == "cuda" and precision == "fp32":
            # TF32 keeps ten bits, which is enough rounding for the tile size to show.
            torch.backends.cudnn.allow_tf32 = False
            torch.backends.cuda.matmul.allow_tf32 = False

    def __call__(self, pixels: Sequence[Array], valid: Sequence[Array]) -> list[Prediction]:
        """Tiles of one shape, with their halos: (bands, rows, cols) and (rows, cols) each."""
        if len(pixels) < self._too_many:
            try:
                return self._predict(pixels, valid)
            except torch.OutOfMemoryError:
                if len(pixels) == 1:
                    raise
                self._too_many = min(self._too_many, len(pixels))
        half = len(pixels) // 2
        return self(pixels[:half], valid[:half]) + self(pixels[half:], valid[half:])

    @torch.inference_mode()
    def _predict(self, pixels: Sequence[Array], valid: Sequence[Array]) -> list[Prediction]:
        network = self.network
        mask = None if all(v.all() for v in valid) else self._send(valid)
        features = network(self._send(pixels), mask, network.halo_px)
        if network.gsp:
            cells = network.gsp(features.coarse)
        else:
            cells = torch.zeros_like(features.coarse[:, 0], dtype=torch.float32)
        found = np.empty((0, 6), dtype=np.float32)
        splits = [None] * len(pixels)
        if network.pet and self.points:
            table, split = self._query(network.pet, features, cells)
            cells = cells + 0 * table.sum()  # So that the check below sees PET overflow too.
            found = table[table[:, 4] >= self.calibration.threshold].cpu().numpy()
            splits = list(split.cpu().numpy())
        maps = cells.cpu().numpy() * self.calibration.gsp_scale
        if not np.isfinite(maps).all():
            raise FloatingPointError("The network overflowed. Pass --precision fp32.")
        shares = (
            without_duplicates(
                found[found[:, 5] == index], self.calibration.apart_px, network.block_px
            )
            for index in range(len(pixels))
        )
        return [
            Prediction(counts, share[:, :2], share[:, 2:4], share[:, 4], split)
            for counts, share, split in zip(maps, shares, splits, strict=True)
        ]

    def _query(self, pet: PetHead, features: Features, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Run PET on the blocks where the count map shows anything.

        No window crosses a block's edge, so a block gets the answer that it would in a whole pass.
        Returns a row for each query (anchor, point, score and image), and the split map.
        """
        block_px, (rows, cols) = pet.size.block_px, pet.size.region
        side = block_px // CELL_PX
        split = cells.new_zeros(len(cells), cells.shape[1] // rows, cells.shape[2] // cols, 1)
        regions = as_windows(split, (side // rows, side // cols))
        occupied = (F.avg_pool2d(cells, side, divisor_override=1) >= self._least_count).nonzero()
        tables = [cells.new_empty(0, 6)]
        for first in range(0, len(occupied), at_once := _MAX_TOKENS // side**2):
            blocks = occupied[first : first + at_once].unbind(1)
            encoding = pet.encode(features.in_blocks(block_px, blocks))
            regions[blocks] = encoding.split_logits.sigmoid()[..., None]
            queries = pet.decode(encoding, encoding.split_logits > 0)
            image, down, across = (index[queries.image] for index in blocks)
            corner = torch.stack([across, down], dim=1) * block_px
            placed = queries.anchor + corner, queries.point + corner
            tables.append(torch.column_stack([*placed, queries.logit.sigmoid(), image]))
        return torch.cat(tables), split.squeeze(3)

    def _send(self, arrays: Sequence[Array]) -> Tensor:
        """Bytes travel to the device, where they become floats."""
        if self.device.type == "cpu":
            return torch.from_numpy(arrays[0][None] if len(arrays) == 1 else np.stack(arrays))
        dtype = torch.from_numpy(np.empty(0, np.result_type(*arrays))).dtype
        pinned = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=True)
        np.stack(arrays, out=pinned.numpy())
        return pinned.to(self.device, non_blocking=True)
