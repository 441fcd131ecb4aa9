"""Quantize each column into at most 256 ordered bins."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.models.forest.intrinsics import entry_kernel, find_lower_bound
from ehrlab.models.forest.row_access import KernelMatrix, Matrix, to_kernel_matrix
from ehrlab.models.matrix_operations import convert_to_csr

MAX_BINS = 256
_N_GAP_BOUNDARIES = 32


class Bins(NamedTuple):
    """Inclusive bounds of all bins. Column ``j`` has bins ``starts[j]`` to ``starts[j + 1] - 1``."""

    starts: Ints
    low: Floats
    high: Floats


class BinnedRows(NamedTuple):
    """Bin codes in CSR order. A code is the index of a bin within its column, and ``zero_bin`` is not stored."""

    bins: Bins
    zero_bin: Ints  # by column: the code of the value 0, or of a nearby value if no row has 0
    row_starts: Ints
    columns: Ints
    codes: Ints


def bin_rows(X: Matrix, rows: Ints) -> BinnedRows:
    """Bin ``X[rows]``. A column with at most ``MAX_BINS`` distinct values gets one bin per value."""
    matrix, rows = to_kernel_matrix(X if sparse.issparse(X) else convert_to_csr(X)), rows.astype(np.int64)
    bins, capacity = _find_bins(matrix, rows, X.shape[1]), np.diff(matrix.row_starts)[rows].sum() + 1
    zero_bin = np.minimum(np.diff(np.append(0, np.cumsum(bins.high < 0))[bins.starts]), np.diff(bins.starts) - 1)
    entries = np.empty(capacity, np.uint32), np.empty(capacity, np.uint8)
    binned = BinnedRows(bins, zero_bin.astype(np.uint8), np.zeros(len(rows) + 1, np.int64), *entries)
    _encode_rows(matrix, rows, binned)
    return binned


def _find_bins(matrix: KernelMatrix, rows: Ints, n_columns: int) -> Bins:
    counts, last_values, is_varying = (
        np.zeros(n_columns, np.int64),
        np.zeros(n_columns, np.float32),
        np.zeros(n_columns, bool),
    )
    _scan_columns(matrix, rows, counts, last_values, is_varying)
    # One zero represents all of a column's zeros, and one value represents non-zeros that are all equal.
    n_zeros, sizes = len(rows) - counts, np.where(is_varying, counts, counts > 0)
    starts = np.append(0, np.cumsum(sizes + (n_zeros > 0)))
    values, positions = np.zeros(starts[-1], np.float32), starts[1:] - sizes
    values[positions[counts > 0]] = last_values[counts > 0]
    if is_varying.any():
        _copy_varying_columns(matrix, rows, is_varying, positions, values)
    for column in np.flatnonzero(is_varying | (last_values < 0)):
        values[starts[column] : starts[column + 1]].sort()

    is_bin_start = np.append(True, values[1:] != values[:-1])
    is_bin_start[starts[:-1]] = True
    for column in np.flatnonzero(np.diff(starts) > MAX_BINS):
        column_slice = slice(starts[column], starts[column + 1])
        if len(first_indices := np.flatnonzero(is_bin_start[column_slice])) <= MAX_BINS:
            continue
        distinct_values = values[column_slice][first_indices]
        value_counts = np.diff(first_indices, append=column_slice.stop - column_slice.start).astype(np.float64)
        value_counts[distinct_values == 0] = n_zeros[column]
        is_bin_start[column_slice][first_indices] = _select_bin_starts(distinct_values, value_counts)

    first_indices = np.flatnonzero(is_bin_start)
    return Bins(
        np.searchsorted(first_indices, starts),
        values[first_indices],
        values[np.append(first_indices[1:], len(values)) - 1],
    )


@entry_kernel
def _scan_columns(matrix: KernelMatrix, rows: Ints, counts: Ints, last_values: Floats, is_varying: Bools) -> None:
    """Count each column's non-zeros in ``rows``, keep the last one, and mark the columns in which they differ."""
    for row in rows:
        for position in range(np.uint64(matrix.row_starts[row]), np.uint64(matrix.row_starts[row + 1])):
            column, value = np.uint32(matrix.columns[position]), matrix.values[position]
            if value:
                is_varying[column] |= (counts[column] > 0) & (value != last_values[column])
                counts[column], last_values[column] = counts[column] + 1, value


@entry_kernel
def _copy_varying_columns(matrix: KernelMatrix, rows: Ints, is_varying: Bools, positions: Ints, values: Floats) -> None:
    """Write the non-zeros of each column that ``is_varying`` to ``values``, starting at its entry of ``positions``."""
    for row in rows:
        for position in range(np.uint64(matrix.row_starts[row]), np.uint64(matrix.row_starts[row + 1])):
            column, value = np.uint32(matrix.columns[position]), matrix.values[position]
            if is_varying[column] and value:
                values[np.uint64(positions[column])] = value
                positions[column] += 1


@entry_kernel
def _encode_rows(matrix: KernelMatrix, rows: Ints, binned: BinnedRows) -> None:
    bins, target = binned.bins, np.uint64(0)
    for index, row in enumerate(rows):
        for position in range(np.uint64(matrix.row_starts[row]), np.uint64(matrix.row_starts[row + 1])):
            column = np.uint32(matrix.columns[position])
            first_bin, stop_bin = bins.starts[column], bins.starts[column + np.uint32(1)]
            code = find_lower_bound(bins.high, first_bin, stop_bin, matrix.values[position]) - first_bin
            binned.columns[target], binned.codes[target] = column, code
            target += np.uint64(code != binned.zero_bin[column])
        binned.row_starts[index + 1] = target


def _select_bin_starts(distinct_values: Floats, counts: Floats) -> Bools:
    """Return a mask of the ascending ``distinct_values`` that start a bin, for a column with over ``MAX_BINS`` of them.

    Most boundaries are quantiles, which are robust to outliers. The rest are the widest gaps, so that a rare, distant
    value, such as a sentinel for "not measured", does not share a bin with ordinary values.
    """
    n_quantiles = MAX_BINS - _N_GAP_BOUNDARIES
    # Cap each count at two quantiles: a frequent value then gets its own bin without exhausting the bins.
    while counts.max() > 1.01 * (max_count := 2 * counts.sum() / n_quantiles):
        counts = np.minimum(counts, max_count)
    quantile = ((np.cumsum(counts) - counts / 2) * (n_quantiles / counts.sum())).astype(np.int64)
    is_bin_start = np.append(True, quantile[1:] != quantile[:-1])
    gaps = np.diff(distinct_values.astype(np.float64))
    is_bin_start[1:] |= gaps > np.partition(gaps, -_N_GAP_BOUNDARIES - 1)[-_N_GAP_BOUNDARIES - 1]
    return is_bin_start
