"""Robust statistics over labelled rows. NaN means not measured, and never raises a warning."""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from cluster.core.timeline import Floats, Ints

Flags = NDArray[np.bool_]


def median(values: Floats, default: float = np.nan) -> float:
    known = np.sort(values[np.isfinite(values)])
    if not known.size:
        return default
    return float(known[(known.size - 1) // 2] + known[known.size // 2]) / 2


def spread(deviations: Floats, quantile: float = 0.5) -> float:
    """The standard deviation about zero, unmoved by anything beyond `quantile`."""
    sizes = np.sort(np.abs(deviations[np.isfinite(deviations)]))
    if not sizes.size:
        return 0.0
    return float(sizes[int(quantile * sizes.size)]) / NormalDist().inv_cdf((1 + quantile) / 2)


def largest(values: Floats, default: float = 0.0) -> float:
    return float(np.fmax.reduce(values, initial=default))


def divide(top: Floats, bottom: Floats | Ints) -> Floats:
    quotient: Floats = top / np.where(bottom > 0, bottom, np.nan)
    return quotient


def column_medians(rows: Floats) -> Floats:
    ordered = np.sort(rows, axis=0)
    count = np.isfinite(rows).sum(axis=0)
    columns = np.arange(rows.shape[1])
    middle: Floats = ordered[np.maximum(count - 1, 0) // 2, columns] + ordered[count // 2, columns]
    return middle / 2


def sums(values: Floats, labels: Ints, size: int) -> Floats:
    known = np.where(np.isnan(values), 0.0, values)
    return np.bincount(labels, known, size).astype(np.float64, copy=False)


def means(values: Floats, labels: Ints, size: int) -> Floats:
    return divide(sums(values, labels, size), np.bincount(labels, ~np.isnan(values), size))


def maxima(values: Floats, labels: Ints, size: int) -> Floats:
    result = np.full(size, np.nan)
    np.fmax.at(result, labels, values)
    return result


def lower_medians(values: Floats, labels: Ints) -> Floats:
    """For each row, the lower median of its label: of two rows, the faster one."""
    ordered = values[np.lexsort((values, labels))]
    sizes = np.bincount(labels)
    known = np.bincount(labels[~np.isnan(values)], None, len(sizes))
    middle: Floats = ordered[(np.cumsum(sizes) - sizes + np.maximum(known - 1, 0) // 2)[labels]]
    return middle


def peer_medians(values: Floats, labels: Ints, trusted: Flags) -> Floats:
    """For each row, the median of the other trusted rows of its label.

    A row that is itself in doubt falls back on all the others, so that it can be cleared.
    """
    result = _medians_of_others(np.where(trusted, values, np.nan), labels)
    alone = np.isnan(result) & ~trusted
    return np.where(alone, _medians_of_others(values, labels), result) if alone.any() else result


def _medians_of_others(values: Floats, labels: Ints) -> Floats:
    order = np.lexsort((values, labels))
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    known = ~np.isnan(values)
    sizes = np.bincount(labels)
    first = (np.cumsum(sizes) - sizes)[labels]
    others = np.bincount(labels[known], None, len(sizes))[labels] - known
    middles = first + np.stack([others - 1, others]) // 2
    middles += known & (middles >= place)  # step over the row itself
    low, high = values[order].take(middles, mode="clip")
    return np.where(others > 0, (low + high) / 2, np.nan)
