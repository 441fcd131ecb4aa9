"""Predict by bitset traversal: each node partitions a bitmask of a block of rows.

That takes a few word operations, however many rows the mask contains. It suits small trees, whose nodes each see many
rows, and trees on thousands of rare codes, which are hundreds of nodes deep and split off a few rows at each.

The leaves that a block reaches are numbered in Gray code, in which consecutive numbers differ in one bit. Each leaf
then updates only one bit plane of the rows' numbers, and the planes are decoded once for each tree.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Floats, Ints
from ehrlab.models.forest.intrinsics import entry_kernel, find_lowest_set_bit, inline_kernel, map_in_threads
from ehrlab.models.forest.row_access import KernelMatrix, Matrix, to_kernel_matrix
from ehrlab.models.forest.row_masks import (
    MASK_SIZE,
    MASK_WORD_COUNT,
    append_bits,
    find_greater_rows,
    has_rows,
    intersect_masks,
    load_mask,
    store_mask,
    toggle_rows,
)
from ehrlab.models.forest.tree_layout import LEAF, KernelTrees

_PLANE_COUNT = (MASK_SIZE - 1).bit_length()
_BINARY = -1
_CACHE_BITS = 11
_TRANSPOSED_ROW_COUNT = 16  # rows of a dense matrix copied at a time, which fill one cache line of each column


class _Block(NamedTuple):
    """The columns of a block of rows. A sparse column whose stored values are all 1 needs only a mask."""

    value_indices: Ints  # by column: its index in ``values``, or _BINARY
    values: Floats  # shape (non-binary column, row)
    masks: Ints  # shape (column, word): the rows in which a binary column is 1
    cached_keys: Ints  # by slot: the column and threshold of a comparison, or -1
    cached_masks: Ints  # shape (slot, word): its result


class _TraversalBuffers(NamedTuple):
    mask_stack: Ints  # shape (stack depth, word): the rows at each entry of node_stack
    node_stack: Ints
    planes: Ints  # shape (bit, word): the rows whose leaf code has that bit
    leaf_values: Floats  # by leaf code
    leaf_codes: Ints  # by row


def accumulate_leaf_values(forests: Sequence[KernelTrees], X: Matrix, totals: Floats, n_threads: int) -> None:
    """Add each row's leaf value in every tree of ``forests[i]`` to ``totals[i]``, in tree order.

    The items of ``forests`` share their node arrays, and differ in ``roots``.
    """
    matrix, is_numeric = to_kernel_matrix(X), np.ones(X.shape[1], bool)
    if sparse.issparse(X):
        is_numeric = np.bincount(X.indices[X.data != 1], minlength=X.shape[1]) > 0
        is_used = np.zeros(X.shape[1], bool)
        is_used[forests[0].feature] = True
        is_numeric &= is_used
    value_indices = np.where(is_numeric, np.cumsum(is_numeric) - 1, _BINARY).astype(np.int32)

    def process_blocks(thread_index: int) -> None:
        block = _Block(
            value_indices,
            np.zeros((is_numeric.sum(), MASK_SIZE), np.float32),
            np.zeros((X.shape[1], MASK_WORD_COUNT), np.int64),
            np.empty(1 << _CACHE_BITS, np.int64),
            np.empty((1 << _CACHE_BITS, MASK_WORD_COUNT), np.int64),
        )
        scratch = _TraversalBuffers(
            np.empty((MASK_SIZE + 1, MASK_WORD_COUNT), np.int64),  # every mask on the stack has at least one row
            np.empty(MASK_SIZE + 1, np.uint32),
            np.empty((_PLANE_COUNT, MASK_WORD_COUNT), np.int64),
            np.empty(MASK_SIZE),
            np.empty(MASK_SIZE, np.uint16),
        )
        for start in range(thread_index * MASK_SIZE, X.shape[0], n_threads * MASK_SIZE):
            stop = min(start + MASK_SIZE, X.shape[0])
            _load_block(matrix, start, stop, block, True)
            block.cached_keys[:] = -1
            for trees, forest_totals in zip(forests, totals, strict=True):
                _accumulate_block(trees, block, scratch, forest_totals[start:stop])
            _load_block(matrix, start, stop, block, False)

    map_in_threads(process_blocks, range(n_threads), n_threads)


@entry_kernel
def _load_block(matrix: KernelMatrix, start: int, stop: int, block: _Block, is_loading: bool) -> None:
    """Copy the rows from ``start`` to ``stop`` into ``block``. Unless ``is_loading``, reset sparse rows to zero."""
    if len(matrix.dense):
        for first in range(start, stop if is_loading else start, _TRANSPOSED_ROW_COUNT):
            for index in range(np.uint64(matrix.dense.shape[1])):
                for row in range(first, min(first + _TRANSPOSED_ROW_COUNT, stop)):
                    block.values[index, np.uint64(row - start)] = matrix.dense[np.uint64(row), index]
        return
    for row in range(stop - start):
        for position in range(matrix.row_starts[start + row], matrix.row_starts[start + row + 1]):
            column = np.uint32(matrix.columns[position])
            if block.value_indices[column] == _BINARY:
                block.masks[column, row >> 6] ^= 1 << (row & 63)
            else:
                block.values[block.value_indices[column], row] = matrix.values[position] if is_loading else 0


@entry_kernel
def _accumulate_block(trees: KernelTrees, block: _Block, scratch: _TraversalBuffers, totals: Floats) -> None:
    """Accumulate leaf values for the first ``len(totals)`` rows of ``block``."""
    for word in range(MASK_WORD_COUNT):
        n_bits = min(max(len(totals) - 64 * word, 0), 64)
        scratch.mask_stack[0, word] = -1 if n_bits == 64 else (1 << n_bits) - 1
    for root in trees.roots:
        scratch.planes.fill(0)
        scratch.leaf_codes.fill(0)
        leaf_count = _traverse_tree(trees, root, block, scratch)
        for plane in range(_PLANE_COUNT - 1, -1, -1):
            for word in range(MASK_WORD_COUNT if leaf_count > 1 << plane else 0):
                append_bits(scratch.leaf_codes, word, scratch.planes[plane, word])
        for row in range(len(totals)):
            totals[row] += scratch.leaf_values[scratch.leaf_codes[row]]


@inline_kernel
def _traverse_tree(trees: KernelTrees, root: int, block: _Block, scratch: _TraversalBuffers) -> int:
    """Send the rows of ``mask_stack[0]`` down one tree, depth first. Return the number of leaves reached."""
    rows = pending = load_mask(scratch.mask_stack, 0)
    node, stack_index, leaf_count = np.uint32(root), 0, 0
    while True:
        left = trees.left[node]
        if left == LEAF:
            scratch.leaf_values[np.uint64(leaf_count ^ (leaf_count >> 1))] = trees.value[node]
            leaf_count += 1
            if stack_index == 0:
                return leaf_count
            pending, plane = toggle_rows(pending, rows), find_lowest_set_bit(leaf_count)
            store_mask(scratch.planes, plane, toggle_rows(load_mask(scratch.planes, plane), pending))
            node, rows = scratch.node_stack[np.uint64(stack_index)], load_mask(scratch.mask_stack, stack_index)
            stack_index -= 1
            continue

        column, threshold = np.uint32(trees.feature[node]), trees.threshold[node]
        if block.value_indices[column] != _BINARY:
            right_rows = intersect_masks(rows, _compare_column(block, block.value_indices[column], threshold))
        elif 0 <= threshold < 1:
            right_rows = intersect_masks(rows, load_mask(block.masks, column))
        else:
            right_rows = rows if threshold < 0 else toggle_rows(rows, rows)
        left_rows = toggle_rows(rows, right_rows)
        store_mask(scratch.mask_stack, stack_index + 1, right_rows)
        scratch.node_stack[np.uint64(stack_index + 1)] = left + 1
        if has_rows(left_rows):
            node, rows, stack_index = np.uint32(left), left_rows, stack_index + has_rows(right_rows)
        else:
            node = np.uint32(left + 1)


@inline_kernel
def _compare_column(block: _Block, value_index: int, threshold: np.float32) -> Any:
    """Return the mask of the rows above ``threshold``. It is cached, since the trees repeat a column's thresholds."""
    key = np.int64(value_index) << 32 | np.float32(threshold).view(np.uint32)
    slot = np.int64(np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - _CACHE_BITS))
    if block.cached_keys[slot] != key:
        block.cached_keys[slot] = key
        store_mask(block.cached_masks, slot, find_greater_rows(block.values, value_index, threshold))
    return load_mask(block.cached_masks, slot)
