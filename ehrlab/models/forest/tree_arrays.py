"""Fitted trees as flat arrays: validation, prediction, impurity importances and export."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.schema import FloatArray, IndexArray, IntArray, Sizes, check_invariant
from ehrlab.models.forest import bitset_traversal
from ehrlab.models.forest.intrinsics import entry_kernel, inline_kernel, select_or_zero
from ehrlab.models.forest.row_access import Matrix, compress_if_mostly_zero, process_row_blocks
from ehrlab.models.forest.row_masks import MASK_SIZE
from ehrlab.models.forest.tree_layout import LEAF, KernelTrees
from ehrlab.storage import register_serializable

_BITSET_COLUMN_THRESHOLD = 256  # for sparse input with more columns, bitset traversal is faster than dense blocks
_MAX_BITSET_NODES_PER_ROW = 3  # of a tree, for each row of a mask
_MAX_BITSET_COLUMNS_PER_TREE = 4  # with more, transposing the rows takes longer than the traversal saves


@register_serializable(
    "trees",
    left=IndexArray("nodes", into="nodes", minimum=LEAF),
    roots=IndexArray("trees", into="nodes"),
    feature=IndexArray("nodes", into="features", minimum=LEAF),
    threshold=FloatArray("nodes"),
    value=FloatArray("nodes"),
    weight=FloatArray("nodes"),
    n_rows=IntArray("nodes"),
)
@dataclass(frozen=True, eq=False)
class Trees:
    """The concatenated nodes of all trees. Each tree starts with its root, and children follow their parents.

    A row goes to ``left`` if ``row[feature] <= threshold``, and otherwise to ``left + 1``. At a leaf, ``feature`` and
    ``left`` are -1. ``weight`` and ``n_rows`` are the total weight and the number of the training rows in a node.
    """

    roots: Ints
    feature: Ints
    threshold: Floats
    left: Ints
    value: Floats
    weight: Floats
    n_rows: Ints

    def __post_init__(self) -> None:
        # Kernels do not check bounds, and these arrays may come from a corrupt file.
        if not self._is_well_formed():
            raise ValueError(
                "roots, left and feature do not describe a set of trees, or the node arrays differ in shape."
            )

    def check_feature_count(self, n_columns: int) -> None:
        if self.feature.max() >= n_columns:
            raise ValueError(f"Trees reference feature index {self.feature.max()}, but X has {n_columns} features.")

    def _is_well_formed(self) -> bool:
        arrays = (self.feature, self.threshold, self.left, self.value, self.weight, self.n_rows)
        if any(array.shape != (len(self.left),) for array in arrays) or self.roots.ndim != 1:
            return False
        return _has_valid_links(to_kernel_trees(self), np.zeros(len(self.left), bool))

    def validate_state(self, sizes: Sizes) -> None:
        check_invariant(self._is_well_formed(), "roots, left and feature do not describe a set of trees")


@entry_kernel
def _has_valid_links(trees: KernelTrees, has_parent: Bools) -> bool:
    """Return whether every non-root node has exactly one parent, at a lower index in the same tree."""
    for tree in range(len(trees.roots)):
        root = trees.roots[tree]
        stop = trees.roots[tree + 1] if tree + 1 < len(trees.roots) else len(has_parent)
        if not 0 <= root < stop <= len(has_parent):
            return False
        for node in range(root, stop):
            left, feature = trees.left[node], trees.feature[node]
            if has_parent[node] == (node == root):
                return False
            if left == LEAF and feature == LEAF:
                continue
            if feature < 0 or not node < left < stop - 1 or has_parent[left] or has_parent[left + 1]:
                return False
            has_parent[left] = has_parent[left + 1] = True
    return len(trees.roots) > 0 and trees.roots[0] == 0


def to_kernel_trees(trees: Trees) -> KernelTrees:
    dtypes = (np.int32, np.int32, np.float32, np.int32, np.float64)
    field_dtypes = zip(KernelTrees._fields, dtypes, strict=True)
    return KernelTrees(*(np.require(getattr(trees, name), dtype, ["C", "W"]) for name, dtype in field_dtypes))


def concatenate_trees(batches: Sequence[Trees]) -> Trees:
    """Concatenate the trees of ``batches``, offsetting their node indices."""
    if len(batches) == 1:
        return batches[0]
    arrays = {field.name: np.concatenate([getattr(batch, field.name) for batch in batches]) for field in fields(Trees)}
    sizes = [len(batch.left) for batch in batches]
    offsets = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
    arrays["roots"] += np.repeat(offsets, [len(batch.roots) for batch in batches])
    arrays["left"] += np.repeat(offsets, sizes) * (arrays["left"] != LEAF)
    return Trees(**arrays)


def slice_trees(trees: Trees, tree_slice: slice) -> Trees:
    """Return the consecutive trees in ``tree_slice``, whose start and stop are not negative."""
    start, stop = np.append(trees.roots, len(trees.left))[[tree_slice.start, tree_slice.stop]].tolist()
    arrays = {field.name: getattr(trees, field.name)[start:stop] for field in fields(Trees)}
    left = np.where(arrays["left"] == LEAF, LEAF, arrays["left"] - start)
    return Trees(**arrays | {"roots": trees.roots[tree_slice] - start, "left": left})


def predict_mean_leaf_value(trees: Trees, X: Matrix, n_threads: int) -> Floats:
    """Return each row's leaf value, averaged over the trees."""
    return predict_by_tree_slice(trees, X, [slice(None)], n_threads)[0]


def predict_by_tree_slice(trees: Trees, X: Matrix, tree_slices: Sequence[slice], n_threads: int) -> Floats:
    """Return each row's mean leaf value within each of ``tree_slices``, with shape (n_slices, n_rows)."""
    all_trees, totals = to_kernel_trees(trees), np.zeros((len(tree_slices), X.shape[0]))
    batches = [all_trees._replace(roots=all_trees.roots[tree_slice]) for tree_slice in tree_slices]

    def process_block(rows: slice, block: Floats) -> None:
        row_nodes = np.empty(len(block), np.uint32)
        for batch, batch_totals in zip(batches, totals, strict=True):
            _accumulate_leaf_values(batch, block, row_nodes, batch_totals[rows])

    if _has_small_trees(trees, X) or (
        X.shape[1] > _BITSET_COLUMN_THRESHOLD and sparse.issparse(X := _compress_indicators(X))
    ):
        bitset_traversal.accumulate_leaf_values(batches, X, totals, n_threads)
    else:
        process_row_blocks(X, process_block, n_threads)
    return totals / [[len(batch.roots)] for batch in batches]


def _has_small_trees(trees: Trees, X: Matrix) -> bool:
    """Return whether the trees are small enough, and ``X`` has enough rows, for bitset traversal to be faster."""
    tree_count, row_count = len(trees.roots), min(X.shape[0], MASK_SIZE)
    return (
        2 * row_count >= MASK_SIZE
        and len(trees.left) <= _MAX_BITSET_NODES_PER_ROW * row_count * tree_count
        and X.shape[1] <= _MAX_BITSET_COLUMNS_PER_TREE * tree_count
    )


def _compress_indicators(X: Matrix) -> Matrix:
    """Return a dense ``X`` as CSR if it is mostly 0 and otherwise 1, since a binary column needs only a mask."""
    compressed = compress_if_mostly_zero(X)
    return compressed if compressed is not X and (compressed.data == 1).all() else X


def find_leaf_indices(trees: KernelTrees, block: Floats) -> Ints:
    """Return the leaf index of each row of a small dense ``block``, with shape (n_trees, n_rows)."""
    leaves = np.empty((len(trees.roots), len(block)), np.uint32)
    _fill_leaf_indices(trees, block, leaves)
    return leaves


@entry_kernel
def _fill_leaf_indices(trees: KernelTrees, block: Floats, leaves: Ints) -> None:
    for tree in range(len(trees.roots)):
        _traverse_block(trees, trees.roots[tree], block, leaves[tree])


@entry_kernel
def _accumulate_leaf_values(trees: KernelTrees, block: Floats, row_nodes: Ints, totals: Floats) -> None:
    for root in trees.roots:
        _traverse_block(trees, root, block, row_nodes)
        for row in range(len(block)):
            totals[row] += trees.value[row_nodes[row]]


@inline_kernel
def _traverse_block(trees: KernelTrees, root: int, block: Floats, row_nodes: Ints) -> None:
    """Advance eight rows a level at a time, in registers and without branches, so that their memory reads overlap."""
    last_row, left = len(block) - 1, trees.left
    for start in range(0, len(block), 8):
        a = b = c = d = e = f = g = h = np.uint32(root)
        while left[a] & left[b] & left[c] & left[d] & left[e] & left[f] & left[g] & left[h] != LEAF:  # all bits set
            a = _select_child(trees, a, block, start)
            b = _select_child(trees, b, block, min(start + 1, last_row))
            c = _select_child(trees, c, block, min(start + 2, last_row))
            d = _select_child(trees, d, block, min(start + 3, last_row))
            e = _select_child(trees, e, block, min(start + 4, last_row))
            f = _select_child(trees, f, block, min(start + 5, last_row))
            g = _select_child(trees, g, block, min(start + 6, last_row))
            h = _select_child(trees, h, block, min(start + 7, last_row))
        for offset, node in enumerate((a, b, c, d, e, f, g, h)):
            row_nodes[np.uint64(min(start + offset, last_row))] = node


@inline_kernel
def _select_child(trees: KernelTrees, node: np.uint32, block: Floats, row: int) -> np.uint32:
    """Return the child of ``node`` that ``row`` goes to, or ``node`` itself if it is a leaf."""
    left, column = trees.left[node], np.uint32(max(trees.feature[node], 0))
    child = left + (block[np.uint64(row), column] > trees.threshold[node])
    return np.uint32(node + select_or_zero(left != LEAF, child - np.int64(node)))


def compute_gini_importances(trees: Trees, n_features: int) -> Floats:
    """Return each feature's fraction of a tree's impurity decrease, averaged over trees, or zeros if there is none."""
    split_nodes = np.flatnonzero(trees.left != LEAF)
    left = trees.left[split_nodes]
    value_difference = trees.value[left] - trees.value[left + 1]
    decrease = value_difference**2 * trees.weight[left] * trees.weight[left + 1] / trees.weight[split_nodes]
    split_nodes, decrease = split_nodes[decrease > 0], decrease[decrease > 0]
    tree = np.searchsorted(trees.roots, split_nodes, side="right")
    importances = np.bincount(trees.feature[split_nodes], decrease / np.bincount(tree, decrease)[tree], n_features)
    return importances / importances.sum() if len(split_nodes) else np.zeros(n_features)


def export_shap_model(trees: Trees) -> dict[str, Any]:
    """Return ``trees`` in the dictionary format that ``shap.TreeExplainer`` accepts."""
    exported = []
    for root, stop in zip(trees.roots, [*trees.roots[1:], len(trees.left)], strict=True):
        nodes = slice(root, stop)
        is_split = trees.left[nodes] != LEAF
        left = np.where(is_split, trees.left[nodes] - root, LEAF)
        exported.append(
            {
                "children_left": left,
                "children_right": left + is_split,
                "children_default": left,
                "features": trees.feature[nodes],
                "thresholds": trees.threshold[nodes].astype(np.float64),
                # shap sums over trees, and crashes on a 1-D array
                "values": trees.value[nodes, None] / len(trees.roots),
                "node_sample_weight": trees.weight[nodes].astype(np.float64),
            }
        )
    return {"trees": exported, "base_offset": 0.0, "input_dtype": np.float32, "tree_output": "probability"}
