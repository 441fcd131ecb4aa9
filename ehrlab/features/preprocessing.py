"""Preprocessing steps: median imputation, winsorization, scaling and the rank-based inverse normal transform."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri

from ehrlab.core.arrays import Bools, Floats, Ints, count_codes, make_batch_slices
from ehrlab.core.jit import compile_kernel
from ehrlab.core.schema import FiniteArray, FloatArray, Nullable, Omittable
from ehrlab.features.column_operations import compute_column_sd, fill_and_clip
from ehrlab.features.pipeline import Matrix
from ehrlab.models.matrix_operations import compute_weighted_gram, standardize_design
from ehrlab.storage import register_serializable

_SORT_BATCH_CELLS = 100_000
_TRANSPOSED_ROW_COUNT = 4096  # at a time, within the CPU cache
_MAX_NORMAL_SCORE = 2.6  # in standard deviations; 0.5% of a normal distribution lies above it
_KNOT_QUANTILES = np.concatenate([[0], ndtr(np.linspace(-_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE, 41)), [1]])  # quantiles
_INTERPOLATION_BLOCK_SIZE = 128  # rows


@register_serializable(
    "step.normal-scores",
    knots=FiniteArray("features", len(_KNOT_QUANTILES)),
    scores=FiniteArray("features", len(_KNOT_QUANTILES)),
    missing_scores=Omittable(Nullable(FiniteArray("features"))),
)
@dataclass(frozen=True)
class NormalScoreTransformer:
    """Rank-based inverse normal transform, which is robust to skew and to data-entry errors.

    A value maps to the normal quantile of its mid-rank among the training values, interpolated between knots. A missing
    value maps to its column's entry in ``missing_scores``, by default 0.
    """

    knots: Floats  # shape (columns, knots)
    scores: Floats
    missing_scores: Floats | None = None

    @classmethod
    def fit(cls, matrix: Floats, *, column_scales: Floats) -> Self:
        """Fit to the training ``matrix``. Each column's scores are multiplied by its entry in ``column_scales``."""
        knots, ranks = (
            np.zeros((matrix.shape[1], len(_KNOT_QUANTILES))),
            np.full((matrix.shape[1], len(_KNOT_QUANTILES)), 0.5),
        )
        batches = _iter_sorted_columns(matrix, np.ones(matrix.shape[1], bool))
        for index, column in enumerate(chain.from_iterable(ordered for _, ordered in batches)):
            if len(observed := column[np.isfinite(column)]):
                column_knots = knots[index] = observed[np.rint(_KNOT_QUANTILES * (len(observed) - 1)).astype(np.int64)]
                ranks[index] = (observed.searchsorted(column_knots) + observed.searchsorted(column_knots, "right")) / (
                    2 * len(observed)
                )
        return cls(knots, np.clip(ndtri(ranks), -_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE) * column_scales[:, None])

    def transform(self, matrix: Floats) -> Floats:
        missing_scores = np.zeros(len(self.knots)) if self.missing_scores is None else self.missing_scores
        if matrix.shape[1] != len(self.knots):
            raise ValueError(f"matrix has {matrix.shape[1]} columns, but the transformer expects {len(self.knots)}.")
        arrays = (matrix, self.knots, self.scores, missing_scores)
        return _interpolate_columns(*(np.require(array, np.float64, ["C", "W"]) for array in arrays))


@compile_kernel
def _interpolate_columns(matrix: Floats, knots: Floats, scores: Floats, missing_scores: Floats) -> Floats:
    """Apply ``np.interp`` to each column. Counting the distinct knots below each value is vectorized over rows."""
    output, values = np.empty(matrix.shape, np.float32), np.empty(_INTERPOLATION_BLOCK_SIZE)
    segments, last = np.empty(_INTERPOLATION_BLOCK_SIZE, np.uint64), knots.shape[1] - 1
    for start in range(0, len(matrix), _INTERPOLATION_BLOCK_SIZE):
        row_count = min(_INTERPOLATION_BLOCK_SIZE, len(matrix) - start)
        block, block_output = matrix[start:], output[start:]
        for column in range(matrix.shape[1]):
            x, y = knots[column], scores[column]
            for row in range(row_count):
                values[row], segments[row] = block[row, column], 0
            for knot_index in range(1, last):
                knot, index = x[knot_index], np.uint64(knot_index)
                for row in range(row_count if knot < x[knot_index + 1] else 0):
                    segments[row] = index if values[row] >= knot else segments[row]
            for row in range(row_count):
                value, left = values[row], segments[row]
                right = left + np.uint64(1)
                score = y[left] + (y[right] - y[left]) * ((value - x[left]) / (x[right] - x[left]))
                score = y[last] if value >= x[last] else y[0] if value <= x[0] else score
                block_output[row, column] = missing_scores[column] if np.isnan(value) else score
    return output


@register_serializable("step.median-imputation", medians=FloatArray("features"))
@dataclass(frozen=True)
class MedianImputer:
    """Replace each missing value with its column's training median."""

    medians: Floats

    @classmethod
    def fit(cls, matrix: Matrix) -> Self:
        # Every dense column gets a median, since one that is complete in training can be masked later.
        medians, column_indices = np.zeros(matrix.shape[1]), np.arange(matrix.shape[1])
        if sparse.issparse(matrix):
            column_indices = np.flatnonzero(count_codes(matrix.indices, len(medians)) * 2 >= matrix.shape[0])
            matrix = matrix[:, column_indices].toarray()
        missing_counts, zero_counts, one_counts = _count_binary_values(matrix)
        observed_counts, is_binary = (
            len(matrix) - missing_counts,
            missing_counts + zero_counts + one_counts == len(matrix),
        )
        middle_ranks = np.array([observed_counts // 2, np.maximum(observed_counts - 1, 0) // 2])
        middle_values = (middle_ranks >= zero_counts) * (observed_counts > 0).astype(np.float64)
        for indices, ordered in _iter_sorted_columns(matrix, ~is_binary):  # NaN sorts last
            middle_values[:, indices] = ordered[np.arange(len(indices)), middle_ranks[:, indices]]
        medians[column_indices] = middle_values.sum(axis=0) / 2
        return cls(medians)

    def transform(self, matrix: Matrix) -> Matrix:
        if not sparse.issparse(matrix):
            return fill_and_clip(matrix, fill_values=self.medians)
        filled, missing_mask = matrix.data.copy(), np.isnan(matrix.data)
        filled[missing_mask] = self.medians[matrix.indices[missing_mask]]
        return sparse.csr_array((filled, matrix.indices, matrix.indptr), shape=matrix.shape)


def _count_binary_values(matrix: Floats) -> Ints:
    """Count each column's missing values, zeros and ones. An indicator's quantiles follow from them without sorting."""
    counts = np.zeros((3, matrix.shape[1]), np.int64)
    _accumulate_binary_counts(np.require(matrix, np.float64, ["C", "W"]), *counts)
    return counts


@compile_kernel
def _accumulate_binary_counts(matrix: Floats, missing_counts: Ints, zero_counts: Ints, one_counts: Ints) -> None:
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            value = matrix[row, column]
            missing_counts[column] += np.isnan(value)
            zero_counts[column] += value == 0
            one_counts[column] += value == 1


def _iter_sorted_columns(matrix: Floats, column_mask: Bools) -> Iterator[tuple[Ints, Floats]]:
    """Yield the indices of a batch of the columns in ``column_mask``, and their sorted values, one column per row.

    A batch has at least 8 columns, since they share cache lines. Each overwrites the values of the previous one.
    """
    indices = np.flatnonzero(column_mask)
    batch_size = max(8, _SORT_BATCH_CELLS // max(len(matrix), 1))
    buffer = np.empty((min(batch_size, len(indices)), len(matrix)), matrix.dtype)
    for batch in make_batch_slices(len(indices), batch_size):
        ordered = buffer[: len(indices[batch])]
        for rows in make_batch_slices(len(matrix), _TRANSPOSED_ROW_COUNT):
            ordered[:, rows] = matrix[rows].T[indices[batch]]
        ordered.sort(axis=1)
        yield indices[batch], ordered


@register_serializable("step.clipping", lower_bounds=FloatArray("features"), upper_bounds=FloatArray("features"))
@dataclass(frozen=True)
class Winsorizer:
    """Clip values to training quantiles, so that a data-entry error such as a pH of 735 cannot dominate a model."""

    lower_bounds: Floats
    upper_bounds: Floats

    @classmethod
    def fit(cls, matrix: Floats, *, tail: float = 0.01) -> Self:
        """Fit the quantiles ``tail`` and ``1 - tail``.

        Values equal to the median are excluded; otherwise a mostly zero count would be clipped to a constant.
        """
        _, zero_counts, one_counts = _count_binary_values(matrix)
        lower_bounds, upper_bounds = (zero_counts == 0).astype(np.float64), (one_counts > 0).astype(np.float64)
        for indices, ordered in _iter_sorted_columns(matrix, zero_counts + one_counts < len(matrix)):
            medians, rows = ordered[:, len(matrix) // 2], np.arange(len(indices))
            other_counts = np.count_nonzero(ordered != medians[:, None], axis=1)
            tail_counts = np.ceil(tail * (other_counts - 1)).astype(np.int64) * (other_counts > 2)
            lower_bounds[indices] = np.minimum(ordered[rows, tail_counts], medians)
            upper_bounds[indices] = np.maximum(ordered[rows, -1 - tail_counts], medians)
        return cls(lower_bounds, upper_bounds)

    def transform(self, matrix: Floats, *, overwrite: bool = False) -> Floats:
        return fill_and_clip(
            matrix, lower_bounds=self.lower_bounds, upper_bounds=self.upper_bounds, overwrite=overwrite
        )


@register_serializable("step.scaling", mean=FiniteArray("features"), sd=FloatArray("features"))
@dataclass(frozen=True)
class Standardizer:
    """Standardize to zero mean and unit standard deviation. A constant column becomes zero."""

    mean: Floats
    sd: Floats

    @classmethod
    def fit(cls, matrix: Floats) -> Self:
        return cls(matrix.mean(axis=0), np.where(np.ptp(matrix, axis=0) > 0, compute_column_sd(matrix), np.inf))

    def transform(self, matrix: Floats) -> Floats:
        centered = matrix - self.mean
        return np.divide(centered, self.sd, out=centered)


def find_independent_columns(matrix: Floats) -> Ints:
    """Return the indices of the columns of ``matrix`` that are not constant or a linear combination of earlier ones.

    With at least as many columns as rows, collinearity is unavoidable, so only constant columns are dropped.
    """
    scaled, origin, mean, sd = standardize_design(matrix)
    varying = np.flatnonzero(np.isfinite(sd))
    if len(varying) >= len(matrix):
        return varying
    scaled_mean = ((mean - origin) / sd)[varying]
    correlation = compute_weighted_gram(scaled, np.ones(len(matrix))) / len(matrix) - np.outer(scaled_mean, scaled_mean)
    factor, independent = np.zeros_like(correlation), []
    for index in range(len(varying)):  # Cholesky factorization that skips columns with a negligible pivot
        residual = correlation[index:, index] - factor[index:, :index] @ factor[index, :index]
        if residual[0] > 1e-8:
            factor[index:, index] = residual / np.sqrt(residual[0])
            independent.append(index)
    return varying[np.array(independent, np.int64)]


@register_serializable("step.unit-range", lower_bounds=FiniteArray("features"), upper_bounds=FiniteArray("features"))
@dataclass(frozen=True)
class SparseMinMaxScaler:
    """Clip each sparse column to its training range, and scale that range to [0, 1].

    A column with negative values gets a range of length 1 that maps zero to zero, which preserves sparsity.
    """

    lower_bounds: Floats
    upper_bounds: Floats

    @classmethod
    def fit(cls, matrix: Matrix, *, winsorized_count: int) -> Self:
        """Fit to the training ``matrix``. The first ``winsorized_count`` columns may contain data-entry errors, so
        their range is between quantiles. The other columns are counts.
        """
        lower_bounds, upper_bounds = np.zeros(matrix.shape[1]), matrix.max(axis=0).toarray().ravel()
        winsorizer = Winsorizer.fit(matrix[:, :winsorized_count].toarray())
        lower_bounds[:winsorized_count], upper_bounds[:winsorized_count] = (
            winsorizer.lower_bounds,
            winsorizer.upper_bounds,
        )
        return cls(lower_bounds, upper_bounds)

    def transform(self, matrix: Matrix) -> Matrix:
        origin, length = np.clip(0, self.lower_bounds, self.upper_bounds), self.upper_bounds - self.lower_bounds
        column_indices = matrix.indices
        clipped = np.clip(matrix.data, self.lower_bounds[column_indices], self.upper_bounds[column_indices])
        scaled = (clipped - origin[column_indices]) / np.where(length > 0, length, 1)[column_indices]
        return sparse.csr_array((scaled, column_indices, matrix.indptr), shape=matrix.shape)
