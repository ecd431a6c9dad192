"""Where the public data sets keep their splits, and how their points are matched."""

from pathlib import Path
from typing import NamedTuple


class Split(NamedTuple):
    images: Path
    labels: Path


RADII = {"trees": "6m", "wheat": "32px", "maize": "16px", "cars": "20px", "crowds": "8px"}


def splits_of(data: Path, name: str) -> dict[str, Split]:
    """Those of `train`, `val` and `test` that the data set has."""
    return {
        images.parent.name: Split(images, next(images.parent.glob("labels*")))
        for images in (data / name).glob("*/images")
    }
