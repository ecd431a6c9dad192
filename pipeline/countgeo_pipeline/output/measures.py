"""From a row's sums to its columns: the count, its interval and its flag."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from countgeo_pipeline.arrays import Floats, Mask
from countgeo_pipeline.statistics.appearance import AppearanceRange
from countgeo_pipeline.statistics.intervals import ErrorMargin
from countgeo_pipeline.tiling.count_map import APPEARANCE, AREA_PX, COVERAGE, GSP

NOT_COVERED = "not covered"
PARTLY_COVERED = "partly covered"
HEADS_DISAGREE = "GSP and PET disagree"
UNLIKE_TRAINING = "unlike the training imagery"
_REASONS = (NOT_COVERED, PARTLY_COVERED, HEADS_DISAGREE, UNLIKE_TRAINING)
_TEXTS = [
    "; ".join(reason for bit, reason in enumerate(_REASONS) if code >> bit & 1) or None
    for code in range(2 ** len(_REASONS))
]
_FULL_COVERAGE = 0.99


@dataclass(frozen=True)
class Blend:
    """Which heads ran, their weights in `count`, and the error margin for its interval."""

    gsp: bool
    pet: bool
    gsp_weight: float
    margin: ErrorMargin | None = None

    @property
    def weight(self) -> float:
        return self.gsp_weight if self.gsp and self.pet else float(self.gsp)

    def __str__(self) -> str:
        blend = f"{self.weight:g} x gsp_count + {1 - self.weight:g} x point_count"
        return {1.0: "gsp_count", 0.0: "point_count"}.get(self.weight, blend)

    def count(self, gsp_counts: Floats, point_counts: Floats) -> Floats:
        return self.weight * gsp_counts + (1 - self.weight) * point_counts


@dataclass(frozen=True)
class CountRules:
    """The model's settings that the columns depend on. An output stores them for `recount`."""

    blend: Blend
    usual_look: AppearanceRange | None

    def measures(self, sums: Floats, points: Floats, areas_m2: Floats) -> dict[str, pa.Array]:
        blend, covered = self.blend, sums[COVERAGE]
        # Snap coverage that is within rounding error of 0 or 1. A pixel is more than that, even
        # where it is a tiny part of a huge field.
        unseen = (covered < 1e-6) & (sums[AREA_PX] < 1)
        coverage = np.select([unseen, covered > 0.9999], [0, 1], covered)
        gsp = sums[GSP].round(9) + 0.0
        count = blend.count(gsp, points)
        low, high = blend.margin.interval(count, sums[AREA_PX]) if blend.margin else (count, count)
        disagree = disagreeing(gsp, points) & blend.gsp & blend.pet
        unlike = (
            self.usual_look.excludes(sums[APPEARANCE]) if self.usual_look else np.zeros_like(unseen)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            per_m2 = count / (areas_m2 * coverage)
        return {
            "count": pa.array(count, mask=unseen),
            "gsp_count": pa.array(gsp, mask=unseen | (not blend.gsp)),
            "point_count": pa.array(points.astype(np.int64), mask=unseen | (not blend.pet)),
            "count_low": pa.array(low, mask=unseen | (not blend.margin)),
            "count_high": pa.array(high, mask=unseen | (not blend.margin)),
            "area_m2": pa.array(areas_m2, mask=~np.isfinite(areas_m2)),
            "count_per_m2": pa.array(per_m2, mask=~np.isfinite(per_m2)),
            "coverage": pa.array(coverage),
            "flag": flags(coverage, disagree, unlike),
        }


def flags(coverage: Floats, disagree: Mask, unlike: Mask) -> pa.Array:
    seen = coverage > 0
    holds = [~seen, seen & (coverage < _FULL_COVERAGE), seen & disagree, seen & unlike]
    return pa.array(_TEXTS).take(np.packbits(holds, axis=0, bitorder="little")[0])


def disagreeing(gsp_counts: Floats, point_counts: Floats) -> Mask:
    """Return where the counts differ by more than edge objects, chance and bias would explain."""
    mean = np.abs(gsp_counts + point_counts) / 2
    return np.asarray(np.abs(gsp_counts - point_counts) > 2 + np.sqrt(mean) + 0.1 * mean)
