"""The sizes of a network. They are set by a recipe and stored in the model file."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from countgeo_models.errors import ModelError

CELL_PX = 8
"""The side of a count-map cell, and the stride of PET's tokens and sparse queries."""
COST_PER_PX = 0.05
"""In matching a point to a dot, how much score a pixel of distance is worth."""

Width = Annotated[int, Meta(ge=1, le=4096)]
Depth = Annotated[int, Meta(ge=0, le=64)]
Side = Annotated[int, Meta(ge=1, le=64)]
TrunkName = Literal["compact", "resnet18", "resnet34", "resnet50", "vgg16", "vgg16_bn", "dinov2"]
Window = tuple[Side, Side]
"""Rows and columns of tokens."""


class TrunkSize(Struct, frozen=True, forbid_unknown_fields=True):
    """The convolutions that the heads share."""

    name: TrunkName = "compact"
    width: Width = 48
    """Channels at stride 8."""
    depth: Depth = 3
    """Blocks at stride 8 in `compact`, and the transformer's blocks in `dinov2`."""
    fine_width: Width = 32
    """Channels at stride 4 (`compact` and `dinov2`)."""
    fine_depth: Depth = 1
    """Blocks at stride 4, after the stem (`compact` only)."""
    stem_width: Annotated[int, Meta(ge=0, le=4096)] = 0
    """Channels of a layer at stride 2, for fine texture. 0 leaves it out (`compact` only)."""
    context_width: Width = 64
    """Channels at stride 16 (`compact` and `dinov2`)."""
    context_depth: Depth = 0
    """Blocks at stride 16, for a wider view (`compact` only)."""
    pyramid: bool = True
    """False takes a torchvision network's last features as they are, as GSP's paper does."""

    def __post_init__(self) -> None:
        if self.name == "dinov2" and not 1 <= self.depth <= 12:
            raise ModelError("The dinov2 trunk has a depth of 1 to 12 blocks")
        if self.context_depth and not self.depth:
            raise ModelError("A trunk with a context_depth needs a depth of 1 or more")


class GspSize(Struct, frozen=True, forbid_unknown_fields=True):
    signed: bool = False
    """True gives the paper's plain linear layer, whose cells can be negative."""


class PetSize(Struct, frozen=True, forbid_unknown_fields=True):
    """The transformer that turns point queries into points."""

    width: Width = 32
    heads: Side = 1
    feed_forward: Width = 64
    encoder_windows: Annotated[tuple[Window, ...], Meta(max_length=64)] = ((8, 8), (4, 4))
    """One encoder layer for each, from large to small."""
    region: Window = (4, 4)
    """The tokens that are split or left whole together. Also the window of the sparse decoder."""
    decoder_layers: Depth = 1
    reach_px: Annotated[int, Meta(ge=4, le=512)] = 16
    """The largest offset of a point from its query, along each axis."""
    queries: Literal["quadtree", "sparse", "dense"] = "quadtree"
    dense_spacing_px: Annotated[float, Meta(ge=1, le=512)] = 9
    """A region is taught to split where its objects stand closer than this, on average.

    At 9 px, they would take more than three quarters of its sparse queries.
    """

    def __post_init__(self) -> None:
        if self.width % (4 * self.heads):
            raise ModelError(f"PET's width ({self.width}) must be a multiple of 4 x its heads")
        if any(side % 2 for side in self.region):
            raise ModelError(f"PET's region {self.region} is split in four: give it even sides")
        if self.block_px > 1024:
            raise ModelError("PET's windows must all divide a square of at most 128 tokens a side")

    @property
    def block_px(self) -> int:
        """The side of the smallest square that every attention window divides exactly."""
        windows = (*self.encoder_windows, self.region)
        return CELL_PX * math.lcm(*(side for window in windows for side in window))


class Architecture(Struct, frozen=True, forbid_unknown_fields=True):
    """One trunk, with both heads or one."""

    trunk: TrunkSize = TrunkSize()
    gsp: GspSize | None = GspSize()
    pet: PetSize | None = PetSize()

    def __post_init__(self) -> None:
        if not (self.gsp or self.pet):
            raise ModelError("A model needs at least one head")
        if self.pet and not self.trunk.pyramid:
            raise ModelError("PET needs a trunk with a pyramid")

    @property
    def min_weight_count(self) -> int:
        """A lower bound on the number of weights, known without building it."""
        trunk, pet = self.trunk, self.pet
        blocks = trunk.depth * trunk.width**2 + trunk.fine_depth * trunk.fine_width**2
        blocks += max(trunk.context_depth - 1, 0) * trunk.context_width**2
        layers = len(pet.encoder_windows) + pet.decoder_layers if pet else 0
        in_pet = layers * 2 * pet.width * (pet.width + pet.feed_forward) if pet else 0
        return 9 * blocks * (trunk.name == "compact") + in_pet
