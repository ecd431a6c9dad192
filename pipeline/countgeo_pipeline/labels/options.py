"""The options that say how to read labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from countgeo_pipeline.errors import InputError

Unlabelled = Literal["empty", "unknown"]


@dataclass(kw_only=True)
class SharedLabelOptions:
    """The options that hold for every --labels. `classes` is --class."""

    unlabelled: Unlabelled | None = None
    classes: Sequence[str] = ()
    count_column: str | None = None
    id_column: str | None = None

    def __post_init__(self) -> None:
        if self.unlabelled not in (None, "empty", "unknown"):
            raise InputError(f"--unlabelled is empty or unknown, not {self.unlabelled!r}.")
        if isinstance(self.classes, str):
            self.classes = [self.classes]


@dataclass(kw_only=True)
class LabelOptions(SharedLabelOptions):
    """The options for one file or folder of labels."""

    labels_crs: str | None = None
    labels_layer: str | None = None
