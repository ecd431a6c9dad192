"""The objects that a model has located."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from countgeo_pipeline.arrays import Floats, Ints, Mask


@dataclass(frozen=True)
class Points:
    xy: Floats = field(default_factory=lambda: np.empty((0, 2)))
    """The (n, 2) positions, in pixel or map coordinates as documented where they are used."""
    scores: Floats = field(default_factory=lambda: np.empty(0))
    """The model's confidence in each point, from 0 to 1."""

    @classmethod
    def concatenate(cls, parts: Iterable["Points"]) -> "Points":
        parts = [cls(), *parts]
        return cls(np.vstack([p.xy for p in parts]), np.hstack([p.scores for p in parts]))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Mask | Ints) -> "Points":
        return Points(self.xy[index], self.scores[index])

    def moved_to(self, xy: Floats) -> "Points":
        return replace(self, xy=xy)
