"""Gradient boosting of extremely randomized trees.

Each node evaluates one random threshold on each of a contiguous range of columns. Averaged over hundreds of trees, that
gives smooth effects, and it needs no sorting or histograms: a node is one vectorized pass over its rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.schema import FINITE, Instance
from ehrlab.models.ensemble.losses import LossFunction
from ehrlab.models.ensemble.vectors import add_vectors, fill_vector, load_vector, select_where_less, store_vector
from ehrlab.models.forest.intrinsics import entry_kernel, generate_random_index, internal_kernel
from ehrlab.models.forest.row_access import to_canonical_matrix
from ehrlab.models.forest.tree_arrays import Trees, concatenate_trees, predict_mean_leaf_value
from ehrlab.models.forest.tree_layout import LEAF
from ehrlab.models.forest.tree_shap import compute_interventional_shap
from ehrlab.storage import register_serializable

ROUND_CHECKPOINTS = (25, 50, 100, 150, 200, 300, 400, 550, 750, 1000)
_LEARNING_RATE, _MAX_DEPTH, _L2_PENALTY = 0.02, 6, 1.5
_MIN_LEAF_HESSIAN = 0.2  # per leaf; approximately a number of expected events
_COLUMN_FRACTION, _CANDIDATE_MULTIPLE = 0.1, 32
_LANE_COUNT = 16  # the candidate columns that one pass over a node's rows evaluates
_MAX_NODES = 2 ** (_MAX_DEPTH + 1) - 1
_MAX_BIN = 255  # columns are quantized to bytes between their minimum and maximum, to fit in the CPU cache


@register_serializable("blend-member.boosted-trees", trees=Instance("trees", features="features"), intercept=FINITE)
@dataclass(frozen=True, eq=False)
class BoostedTrees:
    trees: Trees
    intercept: float

    def predict_raw(self, X: Floats) -> Floats:
        self.trees.check_feature_count(X.shape[1])
        return self.intercept + len(self.trees.roots) * predict_mean_leaf_value(self.trees, to_canonical_matrix(X), 1)

    def compute_attributions(self, X: Floats, background: Floats) -> Floats:
        self.trees.check_feature_count(min(X.shape[1], background.shape[1]))
        return len(self.trees.roots) * compute_interventional_shap(
            self.trees, to_canonical_matrix(X), to_canonical_matrix(background), 1
        )


class NodeArrays(NamedTuple):
    """The fields of ``Trees`` while they are grown, with thresholds as bin numbers."""

    feature: Ints
    threshold: Ints
    left: Ints
    value: Floats
    weight: Floats
    n_rows: Ints

    @classmethod
    def allocate(cls, node_count: int) -> Self:
        dtypes = (np.int32, np.uint8, np.int32, np.float64, np.float32, np.int32)
        return cls._make(np.zeros(node_count, dtype) for dtype in dtypes)

    def to_trees(self, ends: list[int], columns: Ints, minimums: Floats, bin_widths: Floats) -> Trees:
        """Return the trees between consecutive ``ends``. ``columns`` maps each binned column to its feature."""
        used_nodes = NodeArrays._make(array[: ends[-1]] for array in self)
        feature = np.where(used_nodes.left == LEAF, LEAF, columns[used_nodes.feature]).astype(np.int32)
        threshold = (minimums[feature] + bin_widths[feature] * (used_nodes.threshold + 0.5)).astype(np.float32)
        return Trees(np.array(ends[:-1], np.int32), feature, threshold, *used_nodes[2:])


class _Workspace(NamedTuple):
    """The binned training rows followed by any test rows, and the arrays that the kernel overwrites for each tree."""

    row_bins: Ints  # shape (rows, wrapped columns and padding)
    column_bins: Ints  # the transpose
    gradients: Floats  # each row's residual and Hessian
    orders: Ints  # the sampled rows, partitioned by node, for the even and the odd depths
    leaves: Ints  # the node of every row, sampled or not
    starts: Ints  # by node, into ``orders``
    depths: Ints
    totals: Floats  # by node, the sums of ``gradients``
    candidates: Floats  # for each: its first bin on the right, the two sums on the left, and its gain

    @classmethod
    def from_bins(cls, bins: Ints, candidate_count: int) -> Self:
        padded_bins = np.zeros((len(bins), bins.shape[1] + _LANE_COUNT), np.uint8)
        padded_bins[:, : bins.shape[1]] = bins
        return cls(
            padded_bins,
            bins.T.copy(),
            np.empty((len(bins), 2), np.float32),
            np.empty((2, len(bins)), np.uint32),
            np.empty(len(bins), np.uint8),
            np.zeros(_MAX_NODES, np.int64),
            np.zeros(_MAX_NODES, np.int64),
            np.empty((_MAX_NODES, 2), np.float32),
            np.zeros((4, candidate_count + _LANE_COUNT), np.float32),
        )


def iter_boosting_path(X: Floats, loss_function: LossFunction, seed: int) -> Iterator[BoostedTrees]:
    """Yield the model after each of ``ROUND_CHECKPOINTS``. Each tree is grown on a random half of the rows."""
    tree_batches = []
    for build_trees, offset, _ in _iter_tree_batches(X, loss_function, seed, X[:0]):
        tree_batches.append(build_trees())
        yield BoostedTrees(concatenate_trees(tree_batches), loss_function.initial_prediction + offset)


def iter_boosting_outputs(X: Floats, loss_function: LossFunction, seed: int, X_test: Floats) -> Iterator[Floats]:
    """Yield the raw predictions of ``iter_boosting_path`` for ``X_test``, whose rows descend each tree as it grows."""
    return (output + offset for _, offset, output in _iter_tree_batches(X, loss_function, seed, X_test))


def _iter_tree_batches(
    X: Floats, loss_function: LossFunction, seed: int, X_test: Floats
) -> Iterator[tuple[Callable[[], Trees], float, Floats]]:
    """At each checkpoint, yield a function that returns the new trees, the loss's offset, and the test output."""
    random, (row_count, column_count) = np.random.default_rng(seed), X.shape
    multiple_count = max(1, round(_COLUMN_FRACTION * column_count / _CANDIDATE_MULTIPLE))
    candidate_count = min(column_count, _CANDIDATE_MULTIPLE * multiple_count)
    # The shuffled columns wrap around, so that every column is in equally many contiguous ranges.
    order = np.resize(random.permutation(column_count), column_count + candidate_count - 1).astype(np.int32)
    minimums, bin_widths = X.min(axis=0), np.maximum(np.ptp(X, axis=0), 1e-12) / _MAX_BIN
    bins = np.rint((np.vstack([X, X_test]) - minimums) / bin_widths).clip(0, _MAX_BIN).astype(np.uint8)
    workspace = _Workspace.from_bins(bins.take(order, axis=1), candidate_count)
    training_output, test_output = np.split(output := np.full(len(bins), loss_function.initial_prediction), [row_count])
    for count in np.diff(ROUND_CHECKPOINTS, prepend=0).tolist():
        nodes, ends = NodeArrays.allocate(count * _MAX_NODES), [0]
        for _ in range(count):
            _, residuals, hessians = loss_function.compute_derivatives(training_output)
            words = random.bit_generator.random_raw(row_count + 1)
            ends.append(_grow_tree(workspace, candidate_count, residuals, hessians, words, nodes, ends[-1], output))
        build_trees = partial(nodes.to_trees, ends, order, minimums, bin_widths)
        yield build_trees, loss_function.compute_offset(training_output), test_output


@entry_kernel
def _grow_tree(
    workspace: _Workspace, candidate_count: int, residuals: Floats, hessians: Floats, random_words: Ints,
    nodes: NodeArrays, root: int, output: Floats,
) -> int:  # fmt: skip
    """Grow one tree breadth-first from ``root``, add it to ``output``, and return the next free node index.

    ``random_words`` has one element for each training row, which samples it, and then the seed of the splits.
    """
    _, column_bins, gradients, orders, leaves, starts, depths, totals, candidates = workspace
    seed, row_count, total, weight = np.int64(random_words[-1] >> np.uint64(2)), 0, 0.0, 0.0
    for row in range(len(residuals)):
        is_sampled = (np.int64(random_words[row]) >= 0) & (hessians[row] > 0)
        gradients[row, 0], gradients[row, 1] = residuals[row], hessians[row]
        orders[0, np.uint64(row_count)] = row
        row_count += is_sampled
    for row in orders[0, :row_count]:
        total, weight = total + residuals[row], weight + hessians[row]
    leaves[:] = 0
    nodes.n_rows[root], totals[0, 0], totals[0, 1], node, node_count = row_count, total, weight, -1, 1
    while node + 1 < node_count:
        node += 1
        index, depth, total, weight = root + node, depths[node], totals[node, 0], totals[node, 1]
        nodes.left[index], nodes.weight[index] = LEAF, weight
        nodes.value[index] = _LEARNING_RATE * total / (weight + _L2_PENALTY)
        if depth == _MAX_DEPTH or weight < 2 * _MIN_LEAF_HESSIAN:
            continue
        start, stop = starts[node], starts[node] + nodes.n_rows[index]
        rows = orders[depth % 2, start:stop]
        first_column, best = _find_split(workspace, candidate_count, rows, node, seed)
        if best < 0:
            continue

        left, right, node_count = node_count, node_count + 1, node_count + 2
        bins, threshold = column_bins[first_column + best], np.uint8(candidates[0, best] - 1)
        nodes.feature[index], nodes.threshold[index] = first_column + best, threshold
        nodes.left[index], nodes.value[index] = root + left, 1  # TreeSHAP skips the subtree of a node whose value is 0
        child_rows, middle, last = orders[1 - depth % 2], start, stop - 1
        for row in rows:
            child_rows[np.uint64(middle)] = child_rows[np.uint64(last)] = row
            goes_right = bins[row] > threshold
            middle, last = middle + 1 - goes_right, last - goes_right
        starts[left], nodes.n_rows[root + left], depths[left] = start, middle - start, depth + 1
        starts[right], nodes.n_rows[root + right], depths[right] = middle, stop - middle, depth + 1
        totals[left, 0], totals[right, 0] = candidates[1, best], total - candidates[1, best]
        totals[left, 1], totals[right, 1] = candidates[2, best], weight - candidates[2, best]
        route_rows(leaves, bins, np.uint8(node), np.uint8(left), threshold)
    values = nodes.value[root:]
    for row in range(len(output)):
        output[row] += values[leaves[row]]
    return root + node_count


@internal_kernel
def _find_split(workspace: _Workspace, candidate_count: int, rows: Ints, node: int, seed: int) -> tuple[int, int]:
    """Fill ``workspace.candidates``. Return their first column, and the index of the best, or -1 if none gains."""
    row_bins, gradients, candidates = workspace.row_bins, workspace.gradients, workspace.candidates
    limits, sums, weights, gains = candidates[0], candidates[1], candidates[2], candidates[3]
    draw_offset, range_count = node * (candidate_count + 1), len(workspace.column_bins) - candidate_count + 1
    first_column = generate_random_index(seed, draw_offset + candidate_count, range_count)
    for index in range(candidate_count):
        limits[index] = generate_random_index(seed, draw_offset + index, _MAX_BIN) + 1
    for start in range(0, candidate_count, _LANE_COUNT):
        lane_limits = load_vector(limits, start, _LANE_COUNT)
        lane_sums = lane_weights = fill_vector(0, _LANE_COUNT)
        for row in rows:
            bins = load_vector(row_bins, row * row_bins.shape[1] + first_column + start, _LANE_COUNT)
            residual, hessian = fill_vector(gradients[row, 0], _LANE_COUNT), fill_vector(gradients[row, 1], _LANE_COUNT)
            lane_sums = add_vectors(lane_sums, select_where_less(bins, lane_limits, residual))
            lane_weights = add_vectors(lane_weights, select_where_less(bins, lane_limits, hessian))
        store_vector(sums, start, lane_sums)
        store_vector(weights, start, lane_weights)
    total, weight, penalty = workspace.totals[node, 0], workspace.totals[node, 1], np.float32(_L2_PENALTY)
    for index in range(len(gains)):
        left, right, right_weight = sums[index], total - sums[index], weight - weights[index]
        gain = left * left / (weights[index] + penalty) + right * right / (right_weight + penalty)
        gains[index] = gain if min(weights[index], right_weight) >= np.float32(_MIN_LEAF_HESSIAN) else np.float32(0)
    best, best_gain = -1, total * total / (weight + penalty)
    for index in range(candidate_count):
        if gains[index] > best_gain:
            best, best_gain = index, gains[index]
    return first_column, best


@internal_kernel
def route_rows(leaves: Ints, column_bins: Ints, node: np.uint8, left: np.uint8, threshold: np.uint8) -> None:
    """Move the rows at ``node`` to its children. A vectorized pass over all rows is faster than a traversal."""
    for row in range(len(leaves)):
        leaf, child = leaves[row], np.uint8(left + np.uint8(column_bins[row] > threshold))
        leaves[row] = child if leaf == node else leaf
