"""How far a count may be from the truth, for ground of any size."""

from typing import NamedTuple

import numpy as np

from countgeo_pipeline.arrays import Floats

LEVEL = 0.9
LEAST_SAMPLES = 20
NO_INTERVALS = (
    f"count_low and count_high are NULL: they need a model that was validated on {LEAST_SAMPLES} "
    "or more images or blocks."
)
_ROUNDS = 30
_LEAST_VARIANCE = 0.01
"""Keeps empty ground, where nothing is ever wrong, from outweighing the rest."""


class Errors(NamedTuple):
    """Counts of pieces of ground, each made without seeing that ground's truth."""

    counts: Floats
    areas_px: Floats
    errors: Floats


class ErrorMargin(NamedTuple):
    """Half an interval. Its square is the sum of four terms, and these are their factors."""

    missed: float
    """Times the area: objects on ground where the model sees none."""
    independent: float
    """Times the count: errors that cancel each other, as a field grows."""
    edge: float
    """Times the density and the side: objects that a field's outline cuts."""
    shared: float
    """Times the count's square: errors that a whole field shares, and that never cancel."""

    @classmethod
    def fit(cls, folds: list[Errors], parts: list[Errors]) -> "ErrorMargin":
        """The margin that holds `LEVEL` of new ground like the pieces in `folds`, which lie apart.

        Pieces of one size cannot say how errors grow with it, so the shape is fitted to their
        `parts` too. The width is then set on the whole pieces alone.
        """
        whole, shape = _joined(folds), _variance(_joined(folds + parts))
        objects = max(whole.counts.sum(), 1)
        # The bias was removed on this ground, so on any other it is known only this well.
        shape[-1] += sum(fold.errors.sum() ** 2 for fold in folds) / objects**2
        scores = whole.errors**2 / _squared(shape, whole.counts, whole.areas_px).clip(1e-12)
        # The rank LEVEL x (n + 1), since a new piece is one more than those at hand. Where nearly
        # all are exactly right it is 0, and the few errors would still add up on a large field.
        factors = shape * max(np.quantile(scores, LEVEL, method="weibull"), 1)
        # Errors at this rate can go unseen among so many objects.
        unseen = -np.log(1 - LEVEL) / objects
        return cls(*np.maximum(factors, [0, unseen, 0, unseen**2]).tolist())

    def at(self, counts: Floats, areas_px: Floats) -> Floats:
        return np.asarray(np.sqrt(_squared(np.array(self), counts, areas_px)))

    def interval(self, counts: Floats, areas_px: Floats) -> tuple[Floats, Floats]:
        margins = self.at(counts, areas_px)
        # Only a signed count map gives a count below zero, and its interval still holds it.
        return np.maximum(counts - margins, np.minimum(counts, 0)), counts + margins


def _joined(several: list[Errors]) -> Errors:
    return Errors(*map(np.concatenate, zip(*several, strict=True)))


def _terms(counts: Floats, areas_px: Floats) -> Floats:
    counts, areas_px = np.abs(counts), np.abs(areas_px)
    return np.column_stack([areas_px, counts, counts / np.sqrt(areas_px.clip(1)), counts**2])


def _squared(factors: Floats, counts: Floats, areas_px: Floats) -> Floats:
    return np.asarray(_terms(counts, areas_px) @ factors)


def _variance(seen: Errors) -> Floats:
    """The likeliest factors of the errors' variance, by reweighted least squares."""
    from scipy.optimize import nnls

    terms = _terms(seen.counts, seen.areas_px)
    units = terms.mean(axis=0) + 1e-12
    terms, squares = terms / units, seen.errors**2
    factors = np.full(len(units), squares.mean() / len(units))
    for _ in range(_ROUNDS):
        variances = terms @ factors + _LEAST_VARIANCE
        # Half steps, since whole ones can swing between two answers.
        factors = (factors + nnls(terms / variances[:, None], squares / variances)[0]) / 2
    return np.asarray(factors / units)
