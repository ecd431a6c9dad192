"""The `flag` column, which says why a field's count should be checked."""

import numpy as np
import pyarrow as pa

from countgeo_pipeline.arrays import Floats, Mask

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


def flags(coverage: Floats, disagree: Mask, unlike: Mask) -> pa.Array:
    seen = coverage > 0
    holds = [~seen, seen & (coverage < _FULL_COVERAGE), seen & disagree, seen & unlike]
    return pa.array(_TEXTS).take(np.packbits(holds, axis=0, bitorder="little")[0])


def disagreeing(gsp_counts: Floats, point_counts: Floats) -> Mask:
    """Return where the counts differ by more than edge objects, chance and bias would explain."""
    mean = np.abs(gsp_counts + point_counts) / 2
    return np.asarray(np.abs(gsp_counts - point_counts) > 2 + np.sqrt(mean) + 0.1 * mean)
