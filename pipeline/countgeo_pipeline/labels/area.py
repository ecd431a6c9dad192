"""A labelled part of a scene. All coordinates here are in the scene's own pixels."""

from dataclasses import dataclass, field, replace

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Ints
from countgeo_pipeline.imagery.scene import Scene


@dataclass(frozen=True)
class LabelledArea:
    scene: Scene
    region: shapely.Geometry
    """The area in which every object is labelled. The rest is unknown, not empty."""
    dots: Floats = field(default_factory=lambda: np.empty((0, 2)))
    """(n, 2) col and row, all inside the region."""
    total: float | None = None
    """The number of objects in the region, if it has a count and no dots."""
    size_px: float | None = None
    """The typical side of an object, where the labels were boxes."""
    negatives: Floats = field(default_factory=lambda: np.empty((0, 2)))
    vouched: bool = False
    """Whether the labels' format says that they are complete, however sparse they look."""
    name: str = ""
    """The field that this is, or is a piece of. Pieces with one name are scored together."""

    @property
    def count(self) -> float:
        return len(self.dots) if self.total is None else self.total

    def within(self, region: shapely.Geometry) -> "LabelledArea":
        """The part of this area, and of its dots, that lies in another region."""
        region = shapely.intersection(self.region, region)
        shapely.prepare(region)
        dots, negatives = (xy[rows_inside(xy, region)] for xy in (self.dots, self.negatives))
        return replace(self, region=region, dots=dots, negatives=negatives)


def rows_inside(xy: Floats, region: shapely.Geometry) -> Ints:
    """The indexes of the points that lie in a region."""
    left, top, right, bottom = region.bounds
    rows = np.flatnonzero((xy[:, 1] >= top - 1) & (xy[:, 1] <= bottom))
    rows = rows[(xy[rows, 0] >= left - 1) & (xy[rows, 0] <= right)]
    nudged = xy[rows] + np.array([1e-6, 0.618e-6])  # Gives a dot on an edge to one side only.
    return np.asarray(rows[shapely.contains_xy(region, nudged)])
