"""The PET head: encode, decide which regions to split, and decode each with its own queries."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from types import EllipsisType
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
        levels = [self._queries(self.sparse, encoding, (~split).nonzero(as_tuple=True))]
        dense = _upsample(split).nonzero(as_tuple=True)
        if len(dense[0]):
            levels.append(self._queries(self.dense, encoding, dense))
        return Queries.concatenate(levels)

    def answer(
        self, level: Level, encoding: Encoding, windows: tuple[Tensor, ...] | EllipsisType = ...
    ) -> Tensor:
        """Each query's logit, and its (col, row) offset in pixels -> fp32 (windows, queries, 3).

        `windows` chooses some of the level's windows, by image, row and column.
        """
        under = as_windows(encoding.tokens, level.memory_window)[windows].flatten(0, -4)
        x = as_sequences(under)
        if level is self.dense:  # The pyramid's last top-down step.
            fine = as_sequences(as_windows(encoding.fine, self.size.region)[windows])
            x = self.embed_fine(fine.to(under.dtype)) + as_sequences(_upsample(under))
        memory = as_sequences(as_windows(encoding.memory, level.memory_window)[windows])
        for layer in self.decoder:
            x = layer(x, level.position, memory, level.memory_position)
        logit, offset = level.head(x).float().split([1, 2], dim=2)
        return torch.cat([logit, offset.tanh() * self.size.reach_px], dim=2)

    def _queries(self, level: Level, encoding: Encoding, windows: tuple[Tensor, ...]) -> Queries:
        answers = self.answer(level, encoding, windows).flatten(0, 1)
        image, down, across = windows
        rows, cols = self.size.region
        corner = torch.stack([across * cols, down * rows], dim=1) * level.stride_px
        anchor = (corner[:, None] + level.centres.float()).flatten(0, 1)
        image = image.repeat_interleave(rows * cols)
        return Queries(image, anchor, anchor + answers[:, 1:], answers[:, 0])


def _upsample(maps: Tensor) -> Tensor:
    """(n, rows, cols, ...) -> (n, 2 * rows, 2 * cols, ...)"""
    return maps.repeat_interleave(2, 1).repeat_interleave(2, 2)
