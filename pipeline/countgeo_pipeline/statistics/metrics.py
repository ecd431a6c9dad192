"""Accuracy metrics for counts, intervals and points."""

from dataclasses import dataclass

import numpy as np

from countgeo_pipeline.arrays import Floats, Ints


@dataclass(frozen=True)
class CountMetrics:
    """The five metrics of the GSP paper, and bias. Percentages are None with no true objects."""

    mae: float
    rmse: float
    percent_mae: float | None
    """The mean of each image's own percentage error. Empty images are left out."""
    percent_rmse: float | None
    percent_rmae: float | None
    """The sum of the absolute errors, as a percentage of the true total."""
    percent_bias: float | None
    """The signed error of the total count, as a percentage of the true total."""

    @classmethod
    def of(cls, predicted: Floats, true: Floats) -> "CountMetrics":
        errors = predicted - true
        percents = 100 * errors[true > 0] / true[true > 0]
        some = bool(len(percents))
        return cls(
            mae=float(np.abs(errors).mean()),
            rmse=float(np.sqrt(np.mean(errors**2))),
            percent_mae=float(np.abs(percents).mean()) if some else None,
            percent_rmse=float(np.sqrt(np.mean(percents**2))) if some else None,
            percent_rmae=float(100 * np.abs(errors).sum() / true.sum()) if some else None,
            percent_bias=float(100 * errors.sum() / true.sum()) if some else None,
        )


@dataclass(frozen=True)
class IntervalMetrics:
    percent_inside: float
    """The percentage of true counts that lie between `count_low` and `count_high`."""
    width: float
    """The mean width of an interval, in objects."""
    percent_width: float | None
    """The sum of the widths, as a percentage of the true total."""

    @classmethod
    def of(cls, low: Floats, high: Floats, true: Floats) -> "IntervalMetrics":
        return cls(
            percent_inside=float(100 * ((low <= true) & (true <= high)).mean()),
            width=float((high - low).mean()),
            percent_width=float(100 * (high - low).sum() / true.sum()) if true.any() else None,
        )


@dataclass(frozen=True)
class PointMetrics:
    """One-to-one matches within a radius, pooled over images."""

    precision: float
    recall: float
    f: float
    position_error: float | None
    """The mean distance between matched points, in `unit`."""
    radius: float
    unit: str

    @classmethod
    def of(
        cls, distances: Floats, found: int, true: int, radius: float, unit: str
    ) -> "PointMetrics":
        matched = len(distances)
        return cls(
            precision=matched / found if found else float(not true),
            recall=matched / true if true else 1.0,
            f=2 * matched / (found + true) if found + true else 1.0,
            position_error=float(distances.mean()) if matched else None,
            radius=radius,
            unit=unit,
        )


def matched_distances(found: Floats, true: Floats, radius: float) -> Floats:
    ours, theirs = match_points(found, true, radius)
    return np.asarray(np.hypot(*(found[ours] - true[theirs]).T))


def match_points(found: Floats, true: Floats, radius: float) -> Ints:
    """Find the most one-to-one matches within the radius, then the closest -> (2, n) indexes.

    Only pairs within the radius enter the graph, so a whole scene is matched at once.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components, min_weight_full_bipartite_matching
    from scipy.spatial import KDTree

    pairs = KDTree(found).sparse_distance_matrix(KDTree(true), radius, output_type="ndarray")
    if not len(pairs):
        return np.empty((2, 0), np.intp)
    ends = (pairs["i"], len(found) + pairs["j"])
    links = sparse.coo_array((np.ones(len(pairs)), ends), shape=(len(found) + len(true),) * 2)
    cluster = connected_components(links, directed=False)[1][pairs["i"]]
    # The solver's time grows with the square of its input, so it gets a few clusters at a time.
    pairs, cluster = pairs[np.argsort(cluster)], np.sort(cluster)
    starts = np.unique(np.searchsorted(cluster, cluster[::2000]))

    matches = []
    for batch in np.split(pairs, starts[1:]):
        (ours, rows), (theirs, cols) = (np.unique(batch[end], return_inverse=True) for end in "ij")
        near = sparse.csr_array((batch["v"] + radius, (rows, cols)))  # Zero means no edge.
        # Each point may stay unmatched, at a cost above anything that one more match could add.
        alone = sparse.eye_array(near.shape[0]) * 2 * radius * (near.shape[0] + 1)
        row, col = min_weight_full_bipartite_matching(sparse.hstack([near, alone], format="csr"))
        paired = col < near.shape[1]
        matches.append([ours[row[paired]], theirs[col[paired]]])
    return np.hstack(matches)
