"""Which rows most deserve a look."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import shapely

from countgeo.reporting.results import Results
from countgeo_pipeline.arrays import Floats


@dataclass(frozen=True)
class Doubt:
    row: int
    reason: str


def most_doubtful(results: Results, wanted: int) -> list[Doubt]:
    """Choose rows, flagged ones first. Flags take turns, so a common one hides no rare one."""
    disagreement, unflagged = _disagreement(results)
    counted = np.flatnonzero(np.isfinite(results.numbers("count")))
    turns: Counter[str] = Counter()
    ranks = {}
    for row in counted[np.argsort(-disagreement[counted], kind="stable")].tolist():
        flag = results.flags[row]
        turns[flag] += 1
        if turns[flag] <= wanted:
            ranks[row] = (not flag, turns[flag])
    chosen = sorted(ranks, key=ranks.__getitem__)[:wanted]
    return [Doubt(row, results.flags[row] or unflagged) for row in chosen]


def _disagreement(results: Results) -> tuple[Floats, str]:
    """How far two estimates of each row differ, in Poisson standard deviations, and a caption."""
    first, second = results.numbers("gsp_count"), results.numbers("point_count")
    meaning = "no flag: ranked by GSP against PET"
    if np.isnan(first - second).all():
        first, meaning = results.numbers("count"), "no flag: ranked by unusual density"
        area = shapely.area(results.counts.shapes) * results.numbers("coverage")
        second, groups = np.zeros(len(results)), results.groups[1]
        for group in np.unique(groups):
            if (rows := (groups == group) & (area > 0) & np.isfinite(first)).any():
                second[rows] = np.median(first[rows] / area[rows]) * area[rows]
    return np.nan_to_num(np.abs(first - second) / np.sqrt(np.abs(first + second) + 1)), meaning
