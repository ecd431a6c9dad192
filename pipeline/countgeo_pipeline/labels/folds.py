"""Dividing labelled areas into samples to score, and into folds for cross-validation."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import shapely

from countgeo_pipeline.errors import InputError
from countgeo_pipeline.geometry.box import Box
from countgeo_pipeline.imagery.grid import Scale
from countgeo_pipeline.labels.area import LabelledArea
from countgeo_pipeline.labels.overlaps import divide, firsts_and_repeats

FOLDS = 3
_ENOUGH_SAMPLES = 20
"""No more folds are scored once they hold this many samples."""
_BLOCK_PX = 512
_MAX_SAMPLE_PX = 1024**2
_MAX_HELD_OUT_PX = 50_000_000


@dataclass(frozen=True)
class Fold:
    training: list[LabelledArea]
    held_out: list[LabelledArea]
    """The samples to score. None of them overlaps the training areas, on any date."""


def area_px(areas: list[LabelledArea], scale: Scale) -> float:
    return float(sum(a.region.area / math.prod(scale.pixels_of(a.scene)) for a in areas))


def samples_of(labelled: list[LabelledArea], scale: Scale) -> list[LabelledArea]:
    """Each whole image or plot. They are cut into blocks only if they are huge, or too few."""
    samples = [
        sample
        for whole in (piece for item in labelled for piece in _pieces(item))
        for sample in (
            [whole] if area_px([whole], scale) <= _MAX_SAMPLE_PX else blocks_of(whole, scale)
        )
    ]
    for side_px in (_BLOCK_PX / 2, _BLOCK_PX / 4, _BLOCK_PX / 8):
        if _occupied(samples) >= FOLDS:
            break
        samples = [b for s in samples for b in (blocks_of(s, scale, side_px) if s.count else [s])]
    return samples


def make_folds(labelled: list[LabelledArea], scale: Scale, seed: int) -> list[Fold]:
    """Up to three folds, which hold out every place once, on all its dates."""
    firsts, repeats = firsts_and_repeats(labelled)
    samples = _ordered(samples_of(firsts, scale), scale, seed)
    parts = (samples[at::FOLDS] for at in range(min(len(samples), FOLDS)))
    return [Fold(divide(labelled, held)[0], held + _within(repeats, held)) for held in parts]


def folds_to_score(
    labelled: list[LabelledArea], scale: Scale, seed: int, seen: Collection[str] = ()
) -> list[Fold]:
    """As few folds as give enough samples. Each holds out a part of `make_folds`' fold, or all.

    With many labels, one small fold says enough, and more would only take time from training.
    `seen` are the digests of samples that the starting model has learned. They are held out only if
    there are too few others.
    """
    firsts, repeats = firsts_and_repeats(labelled)
    samples = samples_of(firsts, scale)
    unseen = [sample for sample in samples if digest_of(sample) not in seen]
    samples = _ordered(unseen if _occupied(unseen) >= 2 else samples, scale, seed)
    is_plenty = len(samples) >= 2 * FOLDS * _ENOUGH_SAMPLES
    step = FOLDS * max(1 + is_plenty, math.ceil(area_px(samples, scale) / FOLDS / _MAX_HELD_OUT_PX))
    folds: list[Fold] = []
    for first in range(min(len(samples), FOLDS)):
        if sum(_occupied(fold.held_out) for fold in folds) < _ENOUGH_SAMPLES:
            held = samples[first::step]
            # A place errs alike on every date, so it is scored on one. The dates take turns.
            dates = ([sample, *_within(repeats, [sample])] for sample in held)
            scored = [same[(first + at) % len(same)] for at, same in enumerate(dates)]
            folds.append(Fold(divide(labelled, held)[0], scored))
    return folds


def digest_of(sample: LabelledArea) -> str:
    """Tells a sample again by its labels, and gives away neither its file nor its place."""
    labels = np.sort(sample.dots.round(), axis=0).tobytes()
    described = repr((sample.total, round(sample.region.area))).encode() + labels
    return hashlib.sha256(described).hexdigest()[:12]


def blocks_of(
    labelled: LabelledArea, scale: Scale, side_px: float = _BLOCK_PX
) -> list[LabelledArea]:
    """The separate pieces of a region, with large ones cut into squares of working pixels."""
    if labelled.total is not None:
        return [labelled]
    side = side_px * math.sqrt(math.prod(scale.pixels_of(labelled.scene)))
    blocks = (
        piece.within(box.outline)
        for piece in _pieces(labelled)
        for box in Box.around(*piece.region.bounds).split(side)
    )
    return [block for block in blocks if block.region.area >= 1]


def _pieces(labelled: LabelledArea) -> list[LabelledArea]:
    if labelled.total is not None:
        return [labelled]
    return [labelled.within(part) for part in shapely.get_parts(labelled.region) if part.area >= 1]


def _occupied(samples: list[LabelledArea]) -> int:
    return sum(sample.count > 0 for sample in samples)


def _ordered(samples: list[LabelledArea], scale: Scale, seed: int) -> list[LabelledArea]:
    """The samples from the fullest down, so that every fold gets dense and sparse ones."""
    if _occupied(samples) < 2:
        raise InputError(
            f"At a working resolution of {scale}, too little is labelled to hold any out for "
            "validation. Label more, pass --val, or pass a finer --working-resolution."
        )
    shuffled = [samples[at] for at in np.random.default_rng(seed).permutation(len(samples))]
    return sorted(shuffled, key=lambda sample: -sample.count)


def _within(areas: list[LabelledArea], places: list[LabelledArea]) -> list[LabelledArea]:
    return [piece for item in divide(areas, places)[1] for piece in _pieces(item)] if areas else []
