"""A model's card: all that inference needs besides the weights, and how the model came to be."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from countgeo_models.network.architecture import Architecture

Positive = Annotated[float, Meta(gt=0, lt=1e30)]
Factor = Annotated[float, Meta(ge=0, lt=1e30)]
MarginFactors = tuple[Factor, Factor, Factor, Factor]
"""The factors of area, count, outline and count squared in a 90% interval's squared half-width."""
AppearanceFactors = tuple[
    Annotated[tuple[float, ...], Meta(min_length=6, max_length=6)],
    Annotated[tuple[float, ...], Meta(min_length=36, max_length=36)],
    Annotated[tuple[float, ...], Meta(min_length=4, max_length=4)],
]
"""The mean and inverse covariance of six colour and contrast features, and limits on distance."""
Share = Annotated[float, Meta(ge=0, le=1)]


class Imagery(Struct, frozen=True):
    """What the model was trained on, and so what it must be given."""

    mean: Annotated[tuple[float, ...], Meta(min_length=1)]
    spread: tuple[Positive, ...]
    """Each band's mean and standard deviation."""
    bright: float
    """The 99th percentile of all values."""
    scaled: bool
    """Whether values were brought to 0..255 from a known range, or taken as stored."""
    takes_grey: bool
    """Whether it saw grey images, repeated into its three bands."""
    pixel_size: Positive
    """The working resolution: in metres or, where those were unknown, in the images' pixels."""
    in_metres: bool
    usual_look: AppearanceFactors | None = None
    """The range of colour and contrast in training. Fields outside it are flagged."""
    takes_rgb: bool = False
    """Whether it can count RGB too: it also learned with green in place of its other bands."""

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.spread):
            raise ValueError("each band needs a mean and a spread")

    @property
    def bands(self) -> int:
        return len(self.mean)


class Calibration(Struct, frozen=True):
    """The settings that are fitted to the validation set, after training."""

    threshold: Share = 0.5
    """The lowest score of a point that is reported."""
    gsp_scale: Positive = 1.0
    """Multiplies the count map, to remove its bias."""
    gsp_weight: Share = 1.0
    """The share of `gsp_count` in `count`. The rest is `point_count`."""
    radius_px: Positive = 8.0
    """How near, in working pixels, a point had to be to a dot to match it."""
    apart_px: Annotated[float, Meta(ge=0, le=64)] = 0.0
    """Of two points from sparse queries that are closer than this, the weaker is dropped."""
    margin: MarginFactors | None = None
    """Gives the interval around `count`. None where there was too little validation."""
    gsp_margin: MarginFactors | None = None
    """Gives the interval when points are not asked for, so that `count` is `gsp_count`."""
    merge_duplicates: bool = False
    """Whether points within `apart_px` are merged, adding up their scores, and none is dropped."""
    dense_apart_px: Annotated[float, Meta(ge=0, le=64)] = 0.0
    """Of two points that are closer than this, one of them from a dense query, the weaker is
    dropped."""
    rgb_margin: MarginFactors | None = None
    rgb_gsp_margin: MarginFactors | None = None
    """These replace `margin` and `gsp_margin` where a model of more bands counts RGB."""


class Card(Struct, frozen=True):
    architecture: Architecture
    imagery: Imagery
    calibration: Calibration = Calibration()
    validation: dict[str, Any] = {}
    training: dict[str, Any] = {}
