"""Harrell's restricted cubic splines ("Regression Modeling Strategies", section 2.4.5)."""

import numpy as np

from ehrlab.core.arrays import Floats

_OUTER_QUANTILES = frozendict({3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05, 7: 0.025})  # by knot count
_SMALL_SAMPLE_SIZE, _SMALL_SAMPLE_RANK = 100, 5


def compute_spline_basis(x: Floats, knots: Floats) -> Floats:
    """Return the nonlinear columns, with shape (rows, knots - 2), divided by the squared range of ``knots``.

    With ``x`` itself they span the cubic splines that are linear beyond the outer knots.
    """
    excess = np.maximum(x[:, None] - knots, 0)
    cubes = excess * excess * excess  # numpy would call pow for each element
    weights = (knots[-1] - knots[:-2]) / (knots[-1] - knots[-2])
    return (cubes[:, :-2] - cubes[:, -2:-1] * weights + cubes[:, -1:] * (weights - 1)) / (knots[-1] - knots[0]) ** 2


def compute_knot_quantiles(knot_count: int) -> Floats:
    return np.linspace(_OUTER_QUANTILES[knot_count], 1 - _OUTER_QUANTILES[knot_count], knot_count)


def compute_default_knots(values: Floats, knot_count: int) -> Floats:
    """Return at most ``knot_count`` distinct knots at Harrell's quantiles of ``values``.

    Under 100 values, the outer knots are the fifth smallest and largest. If ties make knots coincide, the most frequent
    value counts once; if they still do, every value counts once.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= knot_count:
        return distinct
    quantiles, mode = compute_knot_quantiles(knot_count), distinct[counts.argmax()]
    knots = np.quantile(values, quantiles)
    if _SMALL_SAMPLE_RANK <= len(values) < _SMALL_SAMPLE_SIZE:
        knots[[0, -1]] = np.sort(values)[[_SMALL_SAMPLE_RANK - 1, -_SMALL_SAMPLE_RANK]]
    for fallback_values in (np.append(values[values != mode], mode), distinct):
        if (np.diff(knots) <= 0).any():
            knots = np.quantile(fallback_values, quantiles)
    return knots
