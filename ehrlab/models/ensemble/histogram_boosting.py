"""Gradient boosting on histograms, for samples of tens of thousands of rows.

Each tree sees a random subset of the columns, and rows sampled in proportion to their gradients (Ibragimov and Gusev,
"Minimal Variance Sampling in Stochastic Gradient Boosting"). A complex number holds a residual and its Hessian, so that
one addition updates both.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.models.ensemble.gradient_boosting import NodeArrays, route_rows
from ehrlab.models.ensemble.losses import LossFunction
from ehrlab.models.forest.intrinsics import entry_kernel, generate_random_index, generate_random_word, internal_kernel
from ehrlab.models.forest.tree_arrays import Trees
from ehrlab.models.forest.tree_layout import LEAF

TREES_PER_BATCH = 20
_MAX_DEPTH = 6
_L2_FRACTION, _MIN_LEAF_FRACTION = 0.03, 0.0015  # of the total Hessian
_MIN_HESSIAN = 1.0
_COLUMNS_PER_TREE, _ROW_FRACTION = 48, 0.22
_MAX_ROW_PROBABILITY = 0.7  # so that trees differ in their cases too
_BIN_COUNT = 64
_THRESHOLD_STRIDE = 8  # a node tries every 8th threshold from a random start, which smooths the sum of the trees
_MAX_NODES = 2 ** (_MAX_DEPTH + 1) - 1  # node numbers must fit in a byte


class BinnedColumns(NamedTuple):
    """A matrix quantized to ``_BIN_COUNT`` equally spaced values between each column's minimum and maximum."""

    bins: Ints  # shape (columns, rows)
    minimums: Floats
    widths: Floats

    @classmethod
    def from_matrix(cls, X: Floats) -> Self:
        minimums = X.min(axis=0)
        widths = np.maximum(X.max(axis=0) - minimums, 1e-12) / (_BIN_COUNT - 1)
        bins = np.empty(X.shape[::-1], np.uint8)
        for start in range(0, len(X), 512):
            bins[:, start : start + 512] = np.rint((X[start : start + 512] - minimums) / widths).astype(np.uint8).T
        return cls(bins, minimums, widths)


class _TreeSettings(NamedTuple):
    learning_rate: float
    l2_penalty: float
    min_hessian: float  # of a leaf


class _Workspace(NamedTuple):
    """The arrays that the kernels overwrite for each tree. Sampled rows are numbered from 0."""

    rows: Ints  # of each sampled row in ``BinnedColumns.bins``
    gradients: np.ndarray
    sampled_bins: Ints  # shape (sampled rows, the tree's columns)
    order: Ints  # the sampled rows, partitioned by node
    right_rows: Ints
    histograms: np.ndarray  # shape (slots, the tree's columns, bins)
    starts: Ints  # by node, into ``order``
    depths: Ints
    slots: Ints
    totals: np.ndarray
    leaves: Ints  # the node of every row, sampled or not

    @classmethod
    def allocate(cls, row_count: int, column_count: int) -> Self:
        return cls(
            np.empty(row_count, np.uint32),
            np.empty(row_count, np.complex64),
            np.empty((row_count, column_count), np.uint8),
            np.empty(row_count, np.uint32),
            np.empty(row_count, np.uint32),
            np.empty((2 ** (_MAX_DEPTH - 1), column_count, _BIN_COUNT), np.complex64),
            np.zeros(_MAX_NODES, np.int64),
            np.zeros(_MAX_NODES, np.int64),
            np.zeros(_MAX_NODES, np.int64),
            np.empty(_MAX_NODES, np.complex128),
            np.empty(row_count, np.uint8),
        )


def iter_tree_batches(
    binned: BinnedColumns,
    training_mask: Bools,
    loss_function: LossFunction,
    column_weights: Floats,
    learning_rate: float,
    seed: int,
) -> Iterator[tuple[Trees, Floats]]:
    """Yield each next ``TREES_PER_BATCH`` trees without end, and every row's raw prediction so far.

    A raw prediction is ``loss_function.initial_prediction`` plus the sum of the trees.

    Parameters
    ----------
    binned
        The training rows and the held-out rows. The latter are only predicted.
    training_mask
        The rows that ``loss_function`` describes.
    column_weights
        The relative chance that a tree sees each column. At least one must be positive.
    """
    random, training_rows = np.random.default_rng(seed), np.flatnonzero(training_mask).astype(np.uint32)
    candidates = np.flatnonzero(column_weights)
    column_count = min(_COLUMNS_PER_TREE, len(candidates))
    workspace = _Workspace.allocate(len(training_mask), column_count)
    output = np.full(len(training_mask), loss_function.initial_prediction, np.float32)
    total_hessian = float(loss_function.compute_gradients(output[training_rows])[1].sum())
    penalties = (max(fraction * total_hessian, _MIN_HESSIAN) for fraction in (_L2_FRACTION, _MIN_LEAF_FRACTION))
    settings = _TreeSettings(learning_rate, *penalties)
    while True:
        nodes, ends = NodeArrays.allocate(TREES_PER_BATCH * _MAX_NODES), [0]
        for _ in range(TREES_PER_BATCH):
            row_seed, threshold_seed = random.integers(1 << 62, size=2).tolist()
            residuals, hessians = loss_function.compute_gradients(output.take(training_rows))
            row_count = _sample_rows(
                training_rows, residuals, hessians, _compute_probabilities(residuals, hessians), row_seed, workspace
            )
            keys = random.exponential(size=len(candidates)) / column_weights[candidates]
            columns = candidates[np.argsort(keys)[:column_count]]
            ends.append(
                _grow_tree(
                    binned.bins, columns, row_count, settings, threshold_seed, workspace, nodes, ends[-1], output
                )
            )
        yield (
            nodes.to_trees(ends, np.arange(len(binned.bins)), binned.minimums, binned.widths),
            output.astype(np.float64),
        )


def _compute_probabilities(residuals: Floats, hessians: Floats) -> Floats:
    magnitudes = np.sqrt(residuals * residuals + hessians * hessians)
    return np.minimum(magnitudes * (_ROW_FRACTION / max(float(magnitudes.mean()), 1e-30)), _MAX_ROW_PROBABILITY)


@entry_kernel
def _sample_rows(
    rows: Ints, residuals: Floats, hessians: Floats, probabilities: Floats, seed: int, workspace: _Workspace
) -> int:
    """Store a sample of ``rows`` with inverse-probability-weighted gradients in ``workspace``, and return its size."""
    count, positions = 0, workspace.order
    for position in range(len(rows)):
        positions[np.uint64(count)] = position
        count += np.float32(generate_random_word(seed, position) & 0xFFFFFF) < probabilities[position] * 2**24
    for index in range(count):
        source = positions[index]
        workspace.rows[index], positions[index] = rows[source], index
        workspace.gradients[index] = complex(
            residuals[source] / probabilities[source], hessians[source] / probabilities[source]
        )
    return count


@entry_kernel
def _grow_tree(
    bins: Ints, columns: Ints, row_count: int, settings: _TreeSettings, seed: int, workspace: _Workspace,
    nodes: NodeArrays, root: int, output: Floats,
) -> int:  # fmt: skip
    """Grow one tree breadth-first from ``root``, add it to ``output``, and return the next free node index."""
    learning_rate, l2_penalty, min_hessian = settings
    starts, depths, slots, totals = workspace.starts, workspace.depths, workspace.slots, workspace.totals
    for position in range(len(columns)):
        column_bins = bins[columns[position]]
        for row in range(row_count):
            workspace.sampled_bins[row, position] = column_bins[workspace.rows[row]]
    _fill_histogram(workspace, 0, 0, row_count)
    workspace.leaves[:] = 0
    nodes.n_rows[root], totals[0] = row_count, workspace.histograms[0, 0].sum()
    node, node_count, slot_count = -1, 1, 1
    while node + 1 < node_count:
        node += 1
        index, total = root + node, totals[node]
        nodes.left[index], nodes.weight[index] = LEAF, total.imag
        nodes.value[index] = learning_rate * total.real / (total.imag + l2_penalty)
        if depths[node] == _MAX_DEPTH or total.imag < 2 * min_hessian:
            continue
        position, threshold, left_total = _find_split(
            workspace.histograms[slots[node]], total, l2_penalty, min_hessian, generate_random_word(seed, node)
        )
        if position < 0:
            continue
        left, right, node_count = node_count, node_count + 1, node_count + 2
        nodes.feature[index], nodes.threshold[index] = columns[position], threshold
        nodes.left[index], nodes.value[index] = root + left, 1  # TreeSHAP skips the subtree of a node whose value is 0
        start, stop = starts[node], starts[node] + nodes.n_rows[index]
        middle = _partition_rows(workspace, start, stop, position, threshold)
        starts[left], nodes.n_rows[root + left], totals[left] = start, middle - start, left_total
        starts[right], nodes.n_rows[root + right], totals[right] = middle, stop - middle, total - left_total
        depths[left] = depths[right] = depths[node] + 1
        route_rows(workspace.leaves, bins[columns[position]], np.uint8(node), np.uint8(left), np.uint8(threshold))
        if depths[left] < _MAX_DEPTH:  # the larger child's histogram is its parent's minus the smaller child's
            smaller, larger = (left, right) if middle - start < stop - middle else (right, left)
            slots[smaller], slots[larger], slot_count = slot_count, slots[node], slot_count + 1
            _fill_histogram(workspace, slots[smaller], starts[smaller], starts[smaller] + nodes.n_rows[root + smaller])
            _subtract_histogram(workspace.histograms[slots[larger]], workspace.histograms[slots[smaller]])
    values = nodes.value[root:]
    for row in range(len(output)):
        output[row] += values[workspace.leaves[row]]
    return root + node_count


@internal_kernel
def _fill_histogram(workspace: _Workspace, slot: int, start: int, stop: int) -> None:
    histogram, sampled_bins = workspace.histograms[slot], workspace.sampled_bins
    histogram[:] = 0
    for row in workspace.order[start:stop]:
        gradient = workspace.gradients[row]
        for position in range(sampled_bins.shape[1]):
            histogram[position, sampled_bins[row, position]] += gradient


@internal_kernel
def _subtract_histogram(histogram: np.ndarray, subtrahend: np.ndarray) -> None:
    for position in range(len(histogram)):
        for bin_index in range(_BIN_COUNT):
            histogram[position, bin_index] -= subtrahend[position, bin_index]


@internal_kernel
def _find_split(
    histogram: np.ndarray, total: complex, l2_penalty: float, min_hessian: float, seed: int
) -> tuple[int, int, complex]:
    """Return the position of the best column (-1 if no split gains), the last bin on the left, and the left total."""
    best_gain, best_position, best_threshold, best_left = total.real**2 / (total.imag + l2_penalty), -1, 0, 0j
    for position in range(len(histogram)):
        left, start = np.complex64(0), 0
        first_threshold = generate_random_index(seed, position, _THRESHOLD_STRIDE)
        for threshold in range(first_threshold, _BIN_COUNT - 1, _THRESHOLD_STRIDE):
            for bin_index in range(start, threshold + 1):
                left += histogram[position, np.uint64(bin_index)]
            start, right = threshold + 1, total - left
            gain = left.real**2 / (left.imag + l2_penalty) + right.real**2 / (right.imag + l2_penalty)
            if gain > best_gain and min(left.imag, right.imag) >= min_hessian:
                best_gain, best_position, best_threshold, best_left = float(gain), position, threshold, complex(left)
    return best_position, best_threshold, best_left


@internal_kernel
def _partition_rows(workspace: _Workspace, start: int, stop: int, position: int, threshold: int) -> int:
    """Partition ``workspace.order[start:stop]`` stably, and return the index at which the right rows begin."""
    order, right_rows, middle, right_count = workspace.order, workspace.right_rows, start, 0
    for index in range(start, stop):
        row = order[np.uint64(middle)] = right_rows[np.uint64(right_count)] = order[np.uint64(index)]
        goes_right = workspace.sampled_bins[row, np.uint64(position)] > threshold
        middle, right_count = middle + 1 - goes_right, right_count + goes_right
    for index in range(right_count):
        order[np.uint64(middle + index)] = right_rows[index]
    return middle
