"""Euclidean distances from rows to the points of a network, and each row's K nearest points."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from ehrlab.core.arrays import Floats, Ints, make_batch_slices
from ehrlab.core.jit import compile_kernel

DISTANCE_TOLERANCE = 1e-10  # the rounding error of a squared distance, relative to the squared norms
_BLOCK_ENTRIES = 60_000  # distances processed at a time, so that repeated passes stay in the CPU cache
_MAX_SPARSE_DENSITY = 0.2  # of the points that differ from a column's median; above it, BLAS is faster


class PointIndex(NamedTuple):
    """Points relative to ``origin``, their median. A column that is mostly at its median is held as a list."""

    origin: Floats
    dense_columns: Ints
    dense_factors: Floats  # shape (dense columns + 1, points): -2 y, and then |y|²
    sparse_columns: Ints
    starts: Ints  # per sparse column, into the next two arrays
    point_indices: Ints
    sparse_factors: Floats  # -2 y
    max_norm: float  # the largest |y|² before subtracting ``origin``

    @classmethod
    def from_points(cls, points: Floats) -> Self:
        origin = np.sort(points[:: max(len(points) // 100, 1)], axis=0)
        origin = origin[len(origin) // 2].copy()
        centered = (points - origin).T
        is_sparse = np.count_nonzero(centered, axis=1) <= _MAX_SPARSE_DENSITY * len(points)
        sparse_rows = centered[is_sparse]
        column_indices, point_indices = np.nonzero(sparse_rows)
        return cls(
            origin,
            np.flatnonzero(~is_sparse),
            np.vstack([-2 * centered[~is_sparse], np.einsum("ij,ij->j", centered, centered)]),
            np.flatnonzero(is_sparse),
            np.searchsorted(column_indices, np.arange(len(sparse_rows) + 1)),
            point_indices.astype(np.uint32),
            -2 * sparse_rows[column_indices, point_indices],
            float(np.einsum("ij,ij->i", points, points).max()),
        )


def iter_neighborhoods(
    rows: Floats, index: PointIndex, k: int, *, exclude_self: bool
) -> Iterator[tuple[slice, Floats, Floats]]:
    """Yield each block of ``rows``, with its ``compute_signed_distances`` to the points of ``index``."""
    # Equal distances differ by rounding error, and breaking ties on it would depend on the row order.
    tolerances = DISTANCE_TOLERANCE * (np.einsum("ij,ij->i", rows, rows) + index.max_norm)
    centered = np.subtract(rows, index.origin, order="C")
    dense_rows = np.column_stack([centered.take(index.dense_columns, axis=1), np.ones(len(rows))])
    point_count = index.dense_factors.shape[1]
    for block in make_batch_slices(len(rows), max(16, _BLOCK_ENTRIES // point_count)):
        squared = dense_rows[block] @ index.dense_factors
        _complete_squared_distances(centered[block], index, squared)
        if exclude_self:
            np.fill_diagonal(squared[:, block], np.inf)
        distance, radius = compute_signed_distances(squared, k, tolerances[block])
        if exclude_self:
            np.fill_diagonal(distance[:, block], -0.0)
        yield block, distance, radius


@compile_kernel(fastmath={"reassoc"})
def _complete_squared_distances(centered: Floats, index: PointIndex, squared: Floats) -> None:
    """Add |x|² and the products of the sparse columns to ``squared``."""
    for row in range(len(centered)):
        norm = 0.0
        for column in range(centered.shape[1]):
            norm += centered[row, column] ** 2
        for point in range(squared.shape[1]):
            squared[row, point] += norm
        for position, column in enumerate(index.sparse_columns):
            value = centered[row, column]
            if value != 0:
                for entry in range(np.uint64(index.starts[position]), np.uint64(index.starts[position + 1])):
                    squared[row, index.point_indices[entry]] += value * index.sparse_factors[entry]


@compile_kernel(fastmath={"reassoc"})
def compute_signed_distances(squared: Floats, k: int, tolerances: Floats) -> tuple[Floats, Floats]:
    """Return the distances, and each row's mean of its ``k`` smallest.

    A distance is negated unless it is among the ``k`` smallest, or is within the row's tolerance of the last of them.
    A squared distance below that tolerance counts as zero.
    """
    distance, radius = np.empty(squared.shape, np.float32), np.empty(len(squared), np.float32)
    keys, tied_values = np.empty(squared.shape[1], np.float32), np.empty(squared.shape[1])
    for row in range(len(squared)):
        values, tolerance = squared[row], tolerances[row]
        for index in range(len(values)):
            keys[index] = np.sqrt(np.float32(values[index] if values[index] >= tolerance else 0))
        last_key = _select_ranked_key(keys, k)
        total, nearer_count = 0.0, 0
        for index in range(len(values)):
            total += float(keys[index] if keys[index] < last_key else np.float32(0))
            nearer_count += keys[index] < last_key
        radius[row] = (total + (k - nearer_count) * np.float64(last_key)) / k
        limit = tolerance
        if last_key > 0:  # float32 keys cannot tell a tie from a near tie
            tied_count = 0
            for index in range(len(values)):
                if keys[index] == last_key:
                    tied_values[tied_count] = values[index]
                    tied_count += 1
            limit += _select_ranked_value(tied_values[:tied_count], k - nearer_count)
        for index in range(len(values)):
            distance[row, index] = keys[index] if values[index] <= limit else -keys[index]
    return distance, radius


@compile_kernel(forceinline=True)
def _select_ranked_key(keys: Floats, rank: int) -> np.float32:
    """Return the ``rank``-th smallest of the non-negative ``keys``, by bisection of their bits, which vectorizes."""
    bits = keys.view(np.int32)
    low, high = np.int32(2**31 - 1), np.int32(0)
    for index in range(len(bits)):
        low, high = min(low, bits[index]), max(high, bits[index])
    while low < high:
        pivot, count, below, above = np.int32(low + (high - low) // 2), np.int32(0), low, high
        for index in range(len(bits)):
            is_below = bits[index] <= pivot
            count = np.int32(count + np.int32(is_below))
            below, above = max(below, bits[index] if is_below else low), min(above, high if is_below else bits[index])
        low, high = (below if count == rank else low, below) if count >= rank else (above, high)
    return np.int32(low).view(np.float32)


@compile_kernel(forceinline=True)
def _select_ranked_value(values: Floats, rank: int) -> float:
    """Return the ``rank``-th smallest of ``values``, of which few are distinct."""
    selected = -np.inf
    while rank > 0:
        smallest, count = np.inf, 0
        for value in values:
            smallest = min(smallest, value if value > selected else np.inf)
        for value in values:
            count += value == smallest
        selected, rank = smallest, rank - max(count, 1)
    return selected
