"""Standardization, weighted Gram matrices, and matrix products whose results do not depend on the batch."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Floats, Ints, make_batch_slices
from ehrlab.core.jit import compile_kernel

_GRAM_BLOCK_SIZE = 1024  # rows; a block fits in the CPU cache
_PRODUCT_BLOCK_SIZE = 256  # rows
# A matrix with at least this many cells, of which at most this fraction differs from the median, is faster if sparse.
_MIN_SPARSE_CELLS, _MAX_SPARSE_DENSITY = 500_000, 0.25
_SAMPLED_ROW_COUNT = 500  # for those medians
# BLAS spends most of its time packing a tall, narrow matrix. Within these limits, ``_add_gram_tiles`` is faster.
_MIN_TILED_ROWS, _MAX_TILED_COLUMNS = 4096, 64
_TRANSPOSED_BLOCK_SIZE = 112  # rows; a multiple of the vector width, and not a power of two, to avoid cache conflicts


def standardize_columns(X: Floats) -> tuple[Floats, Floats, Floats]:
    """Return ``X`` with zero mean and unit standard deviation, the means, and the standard deviations.

    A constant column becomes zero, and its standard deviation is reported as infinity.
    """
    # Subtracting the first row makes a constant column exactly zero; subtracting its rounded mean would not.
    scaled = np.subtract(X, X[:1], dtype=np.float64, order="C")
    offset = np.einsum("ij->j", scaled) / len(X)
    scaled -= offset
    variance = np.einsum("ij,ij->j", scaled, scaled) / len(X)
    sd = np.where(variance > 0, np.sqrt(variance), np.inf)
    scaled /= sd
    return scaled, X[0] + offset, sd


def select_columns_in_place(X: Floats, indices: Ints) -> Floats:
    """Return ``X[:, indices]`` in C order, for increasing ``indices``. It reuses and overwrites the memory of ``X``."""
    if len(indices) == X.shape[1]:
        return X
    selected = X.reshape(-1)[: len(X) * len(indices)].reshape(len(X), len(indices))
    for rows in make_batch_slices(len(X), _PRODUCT_BLOCK_SIZE):
        selected[rows] = X[rows].take(indices, axis=1)
    return selected


class StandardizedDesign(NamedTuple):
    """``scaled`` is ``(X - origin) / sd`` for the columns whose ``sd`` is finite. The others are constant."""

    scaled: Any  # a dense array or a CSR array
    origin: Floats
    mean: Floats
    sd: Floats


def standardize_design(X: Floats) -> StandardizedDesign:
    """Standardize the columns of ``X`` that vary, for a model that is invariant to their origin.

    If ``X`` is tall and large, and most values equal their column's median, as with one-hot categories or imputed
    values, the result is sparse. Such columns then have that median as their origin.
    """
    row_count, column_count = X.shape
    is_sparse = X.size >= _MIN_SPARSE_CELLS and column_count <= row_count
    if is_sparse:
        sampled_rows = np.sort(X[:: max(row_count // _SAMPLED_ROW_COUNT, 1)], axis=0)
        median = sampled_rows[len(sampled_rows) // 2].astype(np.float64)
        densities = (sampled_rows != median).mean(axis=0)
        is_sparse = np.where(densities > 0.5, 1, densities).mean() <= _MAX_SPARSE_DENSITY
    if not is_sparse:
        scaled, mean, sd = standardize_columns(X)
        return StandardizedDesign(select_columns_in_place(scaled, np.flatnonzero(np.isfinite(sd))), mean, mean, sd)
    X, totals = np.require(X, np.float64, ["C", "W"]), np.zeros((2, column_count))
    mean = X.mean(axis=0)
    _accumulate_column_totals(X, mean, median, *totals)
    differing_counts, squares = totals
    sd = np.sqrt(squares / row_count, out=np.full(column_count, np.inf), where=differing_counts * squares > 0)
    is_dense, columns = 2 * differing_counts > row_count, np.flatnonzero(np.isfinite(sd))
    origin, capacity = (
        np.where(is_dense, mean, median),
        int(np.where(is_dense, row_count, differing_counts)[columns].sum()) + 1,
    )
    values, indices, starts = np.empty(capacity), np.empty(capacity, np.int32), np.zeros(row_count + 1, np.int64)
    _fill_scaled_rows(X, columns.astype(np.uint64), origin[columns], sd[columns], values, indices, starts)
    starts = starts.astype(sparse.get_index_dtype(maxval=capacity))
    scaled = sparse.csr_array((values[: starts[-1]], indices[: starts[-1]], starts), (row_count, len(columns)))
    return StandardizedDesign(scaled, origin, mean, sd)


@compile_kernel(reference_counting=False)
def _accumulate_column_totals(X: Floats, mean: Floats, median: Floats, differing: Floats, squares: Floats) -> None:
    """Count each column's values that differ from ``median``, and sum its squared deviations from ``mean``."""
    for row in range(len(X)):
        for column in range(len(mean)):
            differing[column] += 1.0 if X[row, column] != median[column] else 0.0
            squares[column] += (X[row, column] - mean[column]) ** 2


@compile_kernel(reference_counting=False)
def _fill_scaled_rows(
    X: Floats, columns: Ints, origin: Floats, sd: Floats, values: Floats, indices: Ints, starts: Ints
) -> None:
    """Write the CSR arrays of ``(X[:, columns] - origin) / sd``. They need one more element than is nonzero."""
    count = np.uint64(0)
    for row in range(len(X)):
        for index in range(len(columns)):
            indices[count] = index
            count += np.uint64(X[row, columns[index]] != origin[index])
        starts[row + 1] = count
        for position in range(np.uint64(starts[row]), count):
            target = np.uint32(indices[position])
            values[position] = (X[row, columns[target]] - origin[target]) / sd[target]


def convert_to_csr(X: Floats) -> Any:
    """Equivalent to ``sparse.csr_array(X)``, and several times faster."""
    positions = np.flatnonzero(X != 0)
    row_starts = np.searchsorted(positions, np.arange(len(X) + 1) * X.shape[1])
    indices = _subtract_row_offsets(positions, row_starts, X.shape[1])
    row_starts = row_starts.astype(sparse.get_index_dtype(maxval=len(positions)))
    return sparse.csr_array((X.take(positions), indices, row_starts), shape=X.shape)


@compile_kernel
def _subtract_row_offsets(positions: Ints, row_starts: Ints, column_count: int) -> Ints:
    indices = np.empty(len(positions), np.int32)
    for row in range(len(row_starts) - 1):
        for index in range(np.uint64(row_starts[row]), np.uint64(row_starts[row + 1])):
            indices[index] = positions[index] - row * column_count
    return indices


def compute_weighted_gram(X: Any, weights: Floats) -> Floats:
    """Return ``X' diag(weights) X``, for a dense or CSR ``X``."""
    if sparse.issparse(X):
        pair_sums = np.zeros((X.shape[1], X.shape[1]))
        _add_row_products(X.indptr, X.indices.astype(np.uint32), X.data, weights, pair_sums)
        return pair_sums + pair_sums.T - np.diag(pair_sums.diagonal())
    (row_count, column_count), roots = X.shape, np.sqrt(weights)
    if row_count >= _MIN_TILED_ROWS and column_count <= _MAX_TILED_COLUMNS:
        padded_count = -(-column_count // 3) * 3
        total, transposed = np.zeros((padded_count, padded_count)), np.zeros(padded_count * _TRANSPOSED_BLOCK_SIZE)
        X, roots = np.require(X, np.float64, ["C", "W"]), np.require(roots.reshape(row_count), np.float64, "C")
        _add_gram_tiles(X, roots, transposed, total)
        return (np.tril(total) + np.tril(total, -1).T)[:column_count, :column_count]
    total = np.zeros((column_count, column_count))
    for block in make_batch_slices(len(X), _GRAM_BLOCK_SIZE):
        weighted_block = X[block] * roots[block, None]
        total += weighted_block.T @ weighted_block
    return total


@compile_kernel(reference_counting=False)
def _add_row_products(starts: Ints, columns: Ints, values: Floats, weights: Floats, pair_sums: Floats) -> None:
    """Add the weighted product of each unordered pair of a row's entries to one side of ``pair_sums``."""
    for row in range(len(weights)):
        stop = np.uint64(starts[row + 1])
        for first in range(np.uint64(starts[row]), stop):
            factor, sums = weights[row] * values[first], pair_sums[columns[first]]
            for second in range(first, stop):
                sums[columns[second]] += factor * values[second]


@compile_kernel(reference_counting=False, fastmath={"reassoc", "contract"})
def _add_gram_tiles(X: Floats, row_scales: Floats, transposed: Floats, total: Floats) -> None:
    """Add the Gram matrix of the scaled rows of ``X`` to the lower triangle of ``total``, in tiles of 3 by 3.

    ``transposed`` is a zeroed buffer for one block of rows in column-major order. A tile's sums stay in registers.
    """
    size = _TRANSPOSED_BLOCK_SIZE
    for start in range(0, len(X), size):
        for row in range(size):
            source_row = min(start + row, len(X) - 1)
            source, scale = X[source_row], row_scales[source_row] if start + row < len(X) else 0.0
            for column in range(len(source)):
                transposed[np.uint64(column * size + row)] = source[column] * scale
        for i in range(0, len(total), 3):
            for j in range(0, i + 1, 3):
                left, right = transposed[i * size :], transposed[j * size :]
                s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
                for row in range(size):
                    a0, a1, a2 = left[row], left[size + row], left[2 * size + row]
                    b0, b1, b2 = right[row], right[size + row], right[2 * size + row]
                    s00, s01, s02 = s00 + a0 * b0, s01 + a0 * b1, s02 + a0 * b2
                    s10, s11, s12 = s10 + a1 * b0, s11 + a1 * b1, s12 + a1 * b2
                    s20, s21, s22 = s20 + a2 * b0, s21 + a2 * b1, s22 + a2 * b2
                _add_triple(total[np.uint64(i)], j, s00, s01, s02)
                _add_triple(total[np.uint64(i + 1)], j, s10, s11, s12)
                _add_triple(total[np.uint64(i + 2)], j, s20, s21, s22)


@compile_kernel(reference_counting=False, forceinline=True)
def _add_triple(totals: Floats, start: int, first: float, second: float, third: float) -> None:
    totals[np.uint64(start)] += first
    totals[np.uint64(start + 1)] += second
    totals[np.uint64(start + 2)] += third


def compute_linear_predictor(X: Floats, coefficients: Floats) -> Floats:
    """Return ``X @ coefficients``, summed in a fixed order so that a row's result is the same in any batch."""
    return np.einsum("ij,j->i", np.ascontiguousarray(X), coefficients)


def multiply_reproducibly(weights: Floats, columns: Floats) -> Floats:
    """Return ``weights @ columns``, summed in a fixed order so that results are independent of batch and threads."""
    totals = np.zeros((len(weights), columns.shape[1]))
    if weights.shape[1] != len(columns):
        raise ValueError(f"X has {len(columns)} features, but the model expects {weights.shape[1]}.")
    _add_products(*(np.require(matrix, np.float64, ["C", "W"]) for matrix in (weights, columns)), totals)
    return totals


@compile_kernel(reference_counting=False)
def _add_products(weights: Floats, columns: Floats, totals: Floats) -> None:
    for start in range(0, columns.shape[1], _PRODUCT_BLOCK_SIZE):
        for input_index in range(len(columns)):
            column = columns[input_index, start : start + _PRODUCT_BLOCK_SIZE]
            for output_index in range(len(weights)):
                weight, total = (
                    weights[output_index, input_index],
                    totals[output_index, start : start + _PRODUCT_BLOCK_SIZE],
                )
                for row in range(len(column)):
                    total[row] += weight * column[row]
