"""The PET head: encode, decide which regions to split, and decode each with its own queries."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from countgeo_models.network.architecture import CELL_PX, PetSize
from countgeo_models.network.pet.transformer import DecoderLayer, EncoderLayer
from countgeo_models.network.pet.windows import as_sequences, as_windows, centres_px, sine_embedding
from countgeo_models.network.trunks import Features

_UNLIKELY_LOGIT = -3.0
"""The initial bias of scores and splits: most queries find nothing, and most regions are sparse."""


@dataclass(frozen=True)
class Encoding:
    """What the decoder works from. Maps are (batch, rows, cols, channels)."""

    fine: Tensor
    tokens: Tensor
    memory: Tensor
    split_logits: Tensor
    """The split map before its sigmoid: (batch, regions down, regions across)."""


@dataclass(frozen=True)
class Queries:
    """The decoded point queries of a whole batch. Positions are fp32 (col, row) pixels."""

    image: Tensor
    """(n,) the index in the batch"""
    anchor: Tensor
    """(n, 2) the query's own position"""
    point: Tensor
    """(n, 2) the predicted position of its object"""
    logit: Tensor
    """(n,)"""

    @classmethod
    def none(cls, device: torch.device) -> "Queries":
        logit, xy = torch.empty(0, device=device), torch.empty(0, 2, device=device)
        return cls(logit.long(), xy, xy, logit)

    @classmethod
    def concatenate(cls, parts: Sequence["Queries"]) -> "Queries":
        return cls(*(torch.cat([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def __getitem__(self, index: Tensor) -> "Queries":
        return Queries(self.image[index], self.anchor[index], self.point[index], self.logit[index])


class Level(nn.Module):
    """One level of the quadtree: the positions of its queries, and its prediction head.

    Each level has as many queries in a window, so a deeper one has smaller windows.
    """

    def __init__(self, size: PetSize, depth: int) -> None:
        super().__init__()
        self.stride_px = CELL_PX >> depth
        self.memory_window = (size.region[0] >> depth, size.region[1] >> depth)
        centres = centres_px(size.region, self.stride_px)
        under = centres_px(self.memory_window, CELL_PX)
        self.position = nn.Buffer(sine_embedding(centres, size.width), persistent=False)
        self.memory_position = nn.Buffer(sine_embedding(under, size.width), persistent=False)
        # Integers, so that casting the network to half precision does not round them.
        self.centres = nn.Buffer(centres.long(), persistent=False)
        predict = nn.Linear(size.width, 3)
        with torch.no_grad():
            predict.weight.mul_(0.1)
            predict.bias.copy_(torch.tensor([_UNLIKELY_LOGIT, 0, 0]))
        self.head = nn.Sequential(nn.Linear(size.width, size.width), nn.ReLU(inplace=True), predict)

    @property
    def predict(self) -> nn.Linear:
        """The last layer, which gives each query's logit and then its offset."""
        return cast(nn.Linear, self.head[-1])


class PetHead(nn.Module):
    def __init__(self, size: PetSize, fine_width: int, coarse_width: int) -> None:
        super().__init__()
        self.size = size
        self.embed = nn.Linear(coarse_width, size.width)
        self.embed_fine = nn.Linear(fine_width, size.width)
        self.encoder = nn.Sequential(*(EncoderLayer(size, w) for w in size.encoder_windows))
        self.splitter = nn.Linear(size.width, 1)
        nn.init.constant_(self.splitter.bias, _UNLIKELY_LOGIT)
        self.decoder = nn.ModuleList(DecoderLayer(size) for _ in range(size.decoder_layers))
        self.sparse = Level(size, depth=0)
        self.dense = Level(size, depth=1)

    def encode(self, features: Features) -> Encoding:
        """Run progressive window attention, and the splitter on its result."""
        tokens = self.embed(features.coarse.permute(0, 2, 3, 1).to(self.embed.weight))
        memory = self.encoder(tokens)
        pooled = F.avg_pool2d(memory.permute(0, 3, 1, 2), self.size.region).permute(0, 2, 3, 1)
        split_logits = self.splitter(pooled).squeeze(3).float()
        return Encoding(features.fine.permute(0, 2, 3, 1), tokens, memory, split_logits)

    def regions_to_split(self, split: Tensor) -> Tensor:
        """`split`, unless the head has only one level of queries."""
        if self.size.queries == "quadtree":
            return split
        return torch.full_like(split, self.size.queries == "dense")

    def decode(self, encoding: Encoding, split: Tensor) -> Queries:
        """Decode dense queries in the regions where `split` is true, and sparse ones elsewhere."""
        split = self.regions_to_split(split)
        rows, cols = self.size.region
        sparse = (~split).nonzero(as_tuple=True)
        content = as_windows(encoding.tokens, (rows, cols))[sparse]
        levels = [self._decode_level(self.sparse, content, encoding.memory, sparse)]

        dense = _upsample(split, dims=(1, 2)).nonzero(as_tuple=True)
        if len(dense[0]):
            # The pyramid's last top-down step, taken only under the dense queries.
            above = as_windows(encoding.tokens, self.dense.memory_window)[dense]
            content = self.embed_fine(as_windows(encoding.fine, (rows, cols))[dense].to(above))
            content = content + _upsample(above, dims=(1, 2))
            levels.append(self._decode_level(self.dense, content, encoding.memory, dense))
        return Queries.concatenate(levels)

    def _decode_level(
        self, level: Level, content: Tensor, memory: Tensor, windows: tuple[Tensor, ...]
    ) -> Queries:
        """Decode one level's queries in the `windows`, given by image, row and column."""
        x = as_sequences(content)
        memory = as_sequences(as_windows(memory, level.memory_window)[windows])
        for layer in self.decoder:
            x = layer(x, level.position, memory, level.memory_position)
        predicted = level.head(x).flatten(0, 1).float()

        image, down, across = windows
        rows, cols = self.size.region
        corner = torch.stack([across * cols, down * rows], dim=1) * level.stride_px
        anchor = (corner[:, None] + level.centres.float()).flatten(0, 1)
        point = anchor + predicted[:, 1:].tanh() * self.size.reach_px
        return Queries(image.repeat_interleave(rows * cols), anchor, point, predicted[:, 0])


def _upsample(values: Tensor, dims: tuple[int, int]) -> Tensor:
    return values.repeat_interleave(2, dims[0]).repeat_interleave(2, dims[1])
