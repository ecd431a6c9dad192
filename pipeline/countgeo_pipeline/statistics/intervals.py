"""Prediction intervals for the count of an area of any size."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from countgeo_pipeline.arrays import Floats

LEVEL = 0.9
LEAST_SAMPLES = 2
NO_INTERVALS = (
    "count_low and count_high are NULL, because the model had too little validation data. Train "
    "it again."
)
_PRIOR_SAMPLES = 10
"""The errors that a model's F foretells count for as much as this many samples."""
_SHARED_PER_MISS = 0.9
"""The standard deviation of a field's bias, as a multiple of 1 - F.

It is from 0.7 to 1.1 on trees, maize and wheat.
"""
_ROUNDS = 30
_MIN_VARIANCE = 0.01
"""A floor on a sample's variance, so that empty areas do not dominate the weighted fit."""


class Errors(NamedTuple):
    """The predicted counts, areas and errors of samples that were held out of calibration."""

    counts: Floats
    areas_px: Floats
    errors: Floats

    @classmethod
    def joined(cls, several: Iterable["Errors"]) -> "Errors":
        return cls(*map(np.concatenate, zip(*several, strict=True)))

    @property
    def true(self) -> Floats:
        return self.counts + self.errors


class ErrorMargin(NamedTuple):
    """The half-width of an interval. Its square is a sum of four terms with these coefficients."""

    missed: float
    """This multiplies the area, to allow for objects where the model finds none."""
    independent: float
    """This multiplies the count, for independent errors, which partly cancel in a large field."""
    edge: float
    """This multiplies count / sqrt(area), for objects that a field's outline cuts through."""
    shared: float
    """This multiplies the squared count, for a bias that the whole field shares."""

    @classmethod
    def fit(cls, groups: Sequence[tuple[Errors, Errors]], f: float | None) -> "ErrorMargin":
        """Fit a margin that covers `LEVEL` of new samples like these.

        Each spatial group has the errors of its whole samples, and of their parts. Samples of one
        size cannot show how errors grow with size, so the parts help to set the relative
        coefficients. The overall width is set on whole samples alone.

        A few samples can agree by luck. But they hold hundreds of objects, which measure the F of
        the points well, and `f` foretells how large the errors of counts are.
        """
        from scipy.special import ndtri, stdtrit

        whole = Errors.joined(errors for errors, _ in groups)
        shape = _variance(Errors.joined(errors for group in groups for errors in group))
        objects, samples = max(whole.counts.sum(), 1), len(whole.counts)
        # The bias was calibrated on these samples. Add the variance of that estimate.
        shape[-1] += sum(errors.errors.sum() ** 2 for errors, _ in groups) / objects**2
        scores = whole.errors**2 / _squared(shape, whole.counts, whole.areas_px).clip(1e-12)
        # A quantile, unlike a mean, is not thrown by one wild sample. The floor of 1 is for samples
        # that are nearly all exact, whose few errors would still add up on a large field.
        widest = max(np.quantile(scores, LEVEL), 1)
        variance, freedom = shape * widest / ndtri((1 + LEVEL) / 2) ** 2, samples - 1
        if f is not None:
            foretold = np.array([0, 2 * (1 - f), 0, (_SHARED_PER_MISS * (1 - f)) ** 2])
            variance = (samples * variance + _PRIOR_SAMPLES * foretold) / (samples + _PRIOR_SAMPLES)
            freedom += _PRIOR_SAMPLES
        factors = variance * stdtrit(freedom, (1 + LEVEL) / 2) ** 2
        # An error rate this low could have produced no errors at all in the validation data.
        unseen = -np.log(1 - LEVEL) / objects
        return cls(*np.maximum(factors, [0, unseen, 0, unseen**2]).tolist())

    def at(self, counts: Floats, areas_px: Floats) -> Floats:
        return np.asarray(np.sqrt(_squared(np.array(self), counts, areas_px)))

    def interval(self, counts: Floats, areas_px: Floats) -> tuple[Floats, Floats]:
        margins = self.at(counts, areas_px)
        # The lower bound stops at zero, or at the count if a signed count map made it negative.
        return np.maximum(counts - margins, np.minimum(counts, 0)), counts + margins


def _terms(counts: Floats, areas_px: Floats) -> Floats:
    counts, areas_px = np.abs(counts), np.abs(areas_px)
    return np.column_stack([areas_px, counts, counts / np.sqrt(areas_px.clip(1)), counts**2])


def _squared(factors: Floats, counts: Floats, areas_px: Floats) -> Floats:
    return np.asarray(_terms(counts, areas_px) @ factors)


def _variance(seen: Errors) -> Floats:
    """Fit the coefficients of the errors' variance, by iteratively reweighted least squares."""
    from scipy.optimize import nnls

    terms = _terms(seen.counts, seen.areas_px)
    units = terms.mean(axis=0) + 1e-12
    terms, squares = terms / units, seen.errors**2
    factors = np.full(len(units), squares.mean() / len(units))
    for _ in range(_ROUNDS):
        variances = terms @ factors + _MIN_VARIANCE
        # Take half steps, because whole steps can oscillate.
        factors = (factors + nnls(terms / variances[:, None], squares / variances)[0]) / 2
    return np.asarray(factors / units)
