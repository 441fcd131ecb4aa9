"""The t-score of PsDF: Welch's t-statistic of a patient's similarities to the cases against those to the controls."""

from collections.abc import Sequence

import numpy as np

from ehrlab.core.arrays import Floats
from ehrlab.core.jit import compile_kernel
from ehrlab.models.psdf.products import multiply_rows


def compute_welch_t(similarity: Floats, case_count: int, *, exclude_self: bool) -> Floats:
    """Return each row's Welch t-statistic of its first ``case_count`` columns against the other columns.

    With ``exclude_self``, the diagonal is omitted. An undefined statistic (too few columns, or no variance) is 0.
    """
    means, squared_errors = [], []
    for class_slice in (slice(0, case_count), slice(case_count, None)):
        start, stop, _ = class_slice.indices(similarity.shape[1])
        count, sums, squares = _sum_powers(np.ascontiguousarray(similarity), start, stop, exclude_self)
        mean = sums / np.maximum(count, 1)
        squares = np.maximum(squares - count * mean**2, 0)
        means.append(np.where(count > 0, mean, np.nan))
        squared_errors.append(squares / np.maximum(count * (count - 1), 1))
    return _compute_t_statistic(means, squared_errors)


@compile_kernel(fastmath={"reassoc", "contract"})
def _sum_powers(similarity: Floats, start: int, stop: int, exclude_self: bool) -> Floats:
    """Return each row's count, sum and sum of squares in the columns from ``start`` to ``stop``, in float64."""
    totals = np.empty((3, len(similarity)))
    for row in range(len(similarity)):
        values, excluded_index = similarity[row, start:stop], row - start if exclude_self else -1
        total = square_total = 0.0
        for index in range(len(values)):
            value = np.float64(values[index]) if index != excluded_index else 0.0
            total, square_total = total + value, square_total + value * value
        totals[0, row] = len(values) - (0 <= excluded_index < len(values))
        totals[1, row], totals[2, row] = total, square_total
    return totals


def compute_low_rank_welch_t(coordinates: Floats, basis: Floats, case_count: int) -> Floats:
    """Return ``compute_welch_t(coordinates @ basis)`` without forming the product."""
    means, squared_errors = [], []
    for class_basis in np.split(basis.astype(np.float64), [case_count], axis=1):
        center, count = class_basis.mean(axis=1), class_basis.shape[1]
        class_basis = class_basis - center[:, None]
        gram = (class_basis @ class_basis.T).astype(coordinates.dtype)
        squares = np.einsum("ij,ij->i", multiply_rows(coordinates, gram), coordinates)
        means.append(np.einsum("ij,j->i", coordinates, center))
        squared_errors.append(np.maximum(squares, 0) / max(count * (count - 1), 1))
    return _compute_t_statistic(means, squared_errors)


def _compute_t_statistic(means: Sequence[Floats], squared_errors: Sequence[Floats]) -> Floats:
    error = np.sqrt(squared_errors[0] + squared_errors[1])
    is_defined = error > 1e-7 * (np.abs(means[0]) + np.abs(means[1]))
    return np.divide(means[0] - means[1], error, out=np.zeros(len(error)), where=is_defined)
