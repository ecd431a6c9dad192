"""Finding the gaps between an image's dots that are too large to be there by chance."""

import math
from dataclasses import dataclass

import numpy as np
import shapely

from countgeo_pipeline.arrays import Floats, Mask
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.reader import read_window
from countgeo_pipeline.labels.area import LabelledArea

RADIUS_PER_SPACING = 2.5
"""A gap's least radius, in distances to a fourth neighbour. A trial's alleys are narrower."""
_DOTS_PER_DISC = 23
"""How many dots a disc of that radius holds, where they are scattered at random."""
_MAX_CELLS = 1_000_000
_PROBES = 200


@dataclass(frozen=True)
class Gaps:
    """The parts of a labelled area that a disc can reach without touching a dot."""

    area: LabelledArea
    radius_px: float
    mask: Mask
    """A coarse grid over the whole scene, which is True in the gaps."""

    @classmethod
    def of(cls, area: LabelledArea, radius_px: float) -> "Gaps":
        from scipy.ndimage import distance_transform_edt
        from scipy.spatial import KDTree

        size = np.array([area.scene.width, area.scene.height])
        cell_px = max(min(radius_px / 4, size.min() / 32), math.sqrt(size.prod() / _MAX_CELLS))
        cols, rows = np.ceil(size / cell_px).astype(int)
        centres = (np.dstack(np.meshgrid(range(cols), range(rows))) + 0.5) * size / (cols, rows)
        mask = np.isinf(KDTree(area.dots).query(centres, distance_upper_bound=radius_px)[0])
        if mask.any():  # Stop a little short of the dots, since each object has some room.
            mask = distance_transform_edt(~mask) * cell_px <= 0.85 * radius_px
            mask[mask] = shapely.intersects_xy(area.region, centres[mask])
        return cls(area, radius_px, mask)

    @property
    def cell_px(self) -> Floats:
        rows, cols = self.mask.shape
        return np.array([self.area.scene.width / cols, self.area.scene.height / rows])

    @property
    def area_px(self) -> float:
        return float(self.mask.mean() * self.area.scene.frame.area)

    @property
    def room(self) -> float:
        """How many dots the gaps would hold, if they were as crowded as the rest."""
        return self.area_px / (math.pi * self.radius_px**2) * _DOTS_PER_DISC

    def contains(self, xy: Floats) -> Mask:
        cells = (xy // self.cell_px).astype(int).clip(0, np.array(self.mask.shape[::-1]) - 1)
        return np.asarray(self.mask[cells[:, 1], cells[:, 0]])


def gap_radius_px(dots: Floats) -> float:
    """The radius of the smallest gap, from the usual distance to a dot's fourth neighbour."""
    from scipy.spatial import KDTree

    if (neighbour := min(4, len(dots) - 1)) < 1:
        return 64 * RADIUS_PER_SPACING
    distances = KDTree(dots).query(dots, k=neighbour + 1)[0][:, -1]
    return RADIUS_PER_SPACING * max(float(np.median(distances)) * math.sqrt(4 / neighbour), 1)


def gap_share(all_gaps: list[Gaps], least: float) -> float:
    """The fraction of the imagery that is in gaps, or 0 if it is below `least`.

    No-data is not imagery. Its part of the gaps is estimated from a sample of pixels.
    """
    gap_px = np.array([gaps.area_px for gaps in all_gaps])
    dotted_px = max(sum(gaps.area.region.area for gaps in all_gaps) - gap_px.sum(), 0)
    if gap_px.sum() < least * (gap_px.sum() + dotted_px):
        return 0
    rng, valid = np.random.default_rng(0), 0
    for gaps, probes in zip(all_gaps, rng.multinomial(_PROBES, gap_px / gap_px.sum()), strict=True):
        cells = np.argwhere(gaps.mask)[:, ::-1]  # Top down, the order in which PNGs decode.
        chosen = cells[((np.arange(probes) + rng.random(probes)) / probes * len(cells)).astype(int)]
        for col, row in ((chosen + 0.5) * gaps.cell_px).astype(int).tolist():
            valid += int(read_window(gaps.area.scene, Box(col, row, col + 1, row + 1))[1].sum())
    imagery_px = gap_px.sum() * valid / _PROBES
    share = float(imagery_px / max(imagery_px + dotted_px, 1))
    return share if share >= least else 0
