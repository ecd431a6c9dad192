"""Prediction intervals for the count of an area of any size."""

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
_MIN_VARIANCE = 0.01
"""A floor on a sample's variance, so that empty areas do not dominate the weighted fit."""


class Errors(NamedTuple):
    """The predicted counts, areas and errors of samples that were held out of calibration."""

    counts: Floats
    areas_px: Floats
    errors: Floats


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
    def fit(cls, folds: list[Errors], parts: list[Errors]) -> "ErrorMargin":
        """Fit a margin that covers `LEVEL` of new samples like those in the spatial `folds`.

        Samples of one size cannot show how errors grow with size, so the relative coefficients are
        also fitted to `parts` of the samples. The overall width is set on whole samples alone.
        """
        whole, shape = _joined(folds), _variance(_joined(folds + parts))
        objects = max(whole.counts.sum(), 1)
        # The bias was calibrated on these samples. Add the variance of that estimate.
        shape[-1] += sum(fold.errors.sum() ** 2 for fold in folds) / objects**2
        scores = whole.errors**2 / _squared(shape, whole.counts, whole.areas_px).clip(1e-12)
        # "weibull" takes rank LEVEL x (n + 1), as conformal prediction does. The floor of 1 is for
        # samples that are nearly all exact, whose few errors would still add up on a large field.
        factors = shape * max(np.quantile(scores, LEVEL, method="weibull"), 1)
        # An error rate this low could have produced no errors at all in the validation data.
        unseen = -np.log(1 - LEVEL) / objects
        return cls(*np.maximum(factors, [0, unseen, 0, unseen**2]).tolist())

    def at(self, counts: Floats, areas_px: Floats) -> Floats:
        return np.asarray(np.sqrt(_squared(np.array(self), counts, areas_px)))

    def interval(self, counts: Floats, areas_px: Floats) -> tuple[Floats, Floats]:
        margins = self.at(counts, areas_px)
        # The lower bound stops at zero, or at the count if a signed count map made it negative.
        return np.maximum(counts - margins, np.minimum(counts, 0)), counts + margins


def _joined(several: list[Errors]) -> Errors:
    return Errors(*map(np.concatenate, zip(*several, strict=True)))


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
