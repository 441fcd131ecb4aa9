"""The Gini split criterion and node values for binary classification."""

from typing import NamedTuple

import numpy as np

from ehrlab.core.arrays import Floats, Ints
from ehrlab.models.forest.binned_matrix import BYTES, PACKED, TRACKED, BinnedMatrix
from ehrlab.models.forest.histograms import (
    COUNT_BITS,
    MAX_ROWS,
    HistogramBuffers,
    build_byte_histogram,
    build_sparse_histogram,
    can_use_row_lists,
    make_histogram_buffers,
    move_to_node,
    set_row_weights,
    sum_candidate_row_lists,
    sum_two_bin_columns,
)
from ehrlab.models.forest.intrinsics import convert_to_float, find_lowest_set_bit, inline_kernel, internal_kernel

_TIE_FACTOR = 1 + 1e-12  # a later split must exceed the best gain by more than rounding error
_LEAF_TOO_SMALL, _CONSTANT_COLUMN = -1.0, -2.0  # sentinel gains


class GiniCriterion(NamedTuple):
    """Per-thread state of the Gini criterion."""

    balance_classes: bool  # whether each tree gives its two classes equal weight
    class_weights: Floats
    histograms: HistogramBuffers
    two_bin_gains: Floats
    gains: Floats  # two_bin_gains, indexed by candidate


def make_gini_criterion(
    columns: BinnedMatrix, first_case: int, max_features: int, balance_classes: bool
) -> GiniCriterion:
    """Allocate a criterion for one thread and one bag. Rows below index ``first_case`` are the controls."""
    histograms = make_histogram_buffers(columns, first_case, max_features)
    return GiniCriterion(bool(balance_classes), np.ones(2), histograms, np.empty(max_features), np.empty(max_features))


@internal_kernel
def start_tree(criterion: GiniCriterion, rows: Ints, weights: Ints) -> None:
    """Set the row weights and class weights of a new tree."""
    set_row_weights(criterion.histograms, rows, weights)
    controls = cases = 0
    for index in range(len(rows)):
        is_case = rows[index] >= criterion.histograms.first_case
        cases += weights[index] * is_case
        controls += weights[index] * (not is_case)
    should_balance = criterion.balance_classes and controls > 0 and cases > 0
    criterion.class_weights[0] = (controls + cases) / (2 * controls) if should_balance else 1.0
    criterion.class_weights[1] = (controls + cases) / (2 * cases) if should_balance else 1.0


@inline_kernel
def evaluate_node(criterion: GiniCriterion, rows: Ints) -> tuple[float, float, bool]:
    """Return a node's value (the weighted fraction of cases), its weight, and whether it is pure."""
    total = cases = 0
    for position in range(len(rows)):
        packed_sum = criterion.histograms.row_sums[rows[position]]
        total += packed_sum
        cases += packed_sum * (rows[position] >= criterion.histograms.first_case)
    criterion.histograms.node_totals[0], criterion.histograms.node_totals[1] = total - cases, cases
    case_weight = criterion.class_weights[1] * (cases >> COUNT_BITS)
    weight = criterion.class_weights[0] * ((total - cases) >> COUNT_BITS) + case_weight
    return case_weight / weight, weight, cases == 0 or cases == total


@inline_kernel
def _get_weight(packed_sum: int) -> float:
    return convert_to_float(np.uint64(packed_sum) >> np.uint64(COUNT_BITS))


@inline_kernel
def _compute_gain(controls: int, cases: int, node: tuple[int, int, float, float], min_samples_leaf: int) -> float:
    """Return the decrease in Gini impurity, up to a per-node factor, of a split.

    ``controls`` and ``cases`` are the packed sums of one child. ``node`` has the parent's packed sums and the two class
    weights.
    """
    node_controls, node_cases, control_weight, case_weight = node
    a, b = _get_weight(controls), _get_weight(cases)
    c, d = _get_weight(node_controls - controls), _get_weight(node_cases - cases)
    gain = (a * d - b * c) ** 2 / ((control_weight * a + case_weight * b) * (control_weight * c + case_weight * d))
    smaller_child_size = min((controls + cases) & MAX_ROWS, (node_controls + node_cases - controls - cases) & MAX_ROWS)
    return (
        gain if smaller_child_size >= min_samples_leaf else _LEAF_TOO_SMALL if smaller_child_size else _CONSTANT_COLUMN
    )


@inline_kernel
def _has_only_packed(columns: BinnedMatrix, candidates: Ints) -> bool:
    n_others = 0
    for index in range(len(candidates) if len(columns.codes) or len(columns.list_rows) else 0):
        n_others += columns.storage_format[candidates[index]] != PACKED
    return n_others == 0


@inline_kernel
def _select_two_bin_split(gains: Floats, candidates: Ints, is_retry: bool) -> tuple[int, int, int, bool]:
    """Return the result of ``find_best_split`` for ``candidates`` that all have their gain in ``gains``."""
    first = 0
    while first < len(candidates) and gains[first] == _CONSTANT_COLUMN:
        first += 1
    best_gain, best_column = _LEAF_TOO_SMALL, -1
    for index in range(np.uint64(first), np.uint64(min(first + 1, len(candidates)) if is_retry else len(candidates))):
        if gains[index] > best_gain:
            best_gain, best_column = gains[index] * _TIE_FACTOR, candidates[index]
    return best_column, 0, 1, first < len(candidates)


@internal_kernel
def find_best_split(
    criterion: GiniCriterion, columns: BinnedMatrix, rows: Ints, candidates: Ints, min_samples_leaf: int, is_retry: bool
) -> tuple[int, int, int, bool]:
    """Find the best split of the node last passed to ``evaluate_node``.

    Return its column (-1 if none), the occupied bins on either side of the threshold, and whether any candidate is
    non-constant in the node. Ties go to the earlier candidate, then the lower threshold. With ``is_retry``, the search
    stops after the first non-constant candidate.
    """
    histograms = criterion.histograms
    use_row_lists = can_use_row_lists(histograms, columns, len(rows))
    if not is_retry:
        histograms.term_stops[1] = 0
    if not is_retry and len(columns.list_rows) > 0:
        move_to_node(histograms, columns, rows)
    node = histograms.node_totals[0], histograms.node_totals[1], criterion.class_weights[0], criterion.class_weights[1]
    if use_row_lists:
        sum_candidate_row_lists(histograms, columns, rows, candidates)
        n_two_bins, two_bin_gains = len(candidates), criterion.gains
    else:
        n_two_bins, two_bin_gains = sum_two_bin_columns(histograms, columns, rows, candidates), criterion.two_bin_gains
    for index in range(n_two_bins):  # separate from the next loop so that it vectorizes
        two_bin_gains[index] = _compute_gain(
            histograms.upper_sums[0, index], histograms.upper_sums[1, index], node, min_samples_leaf
        )
    for index in range(0 if use_row_lists else n_two_bins):
        criterion.gains[histograms.candidate_indices[index]] = two_bin_gains[index]

    if n_two_bins == len(candidates) and (not use_row_lists or _has_only_packed(columns, candidates)):
        return _select_two_bin_split(criterion.gains, candidates, is_retry)

    best_gain, best_column, left_bin, right_bin, has_non_constant = _LEAF_TOO_SMALL, -1, 0, 0, False
    for candidate_index in range(len(candidates)):
        if is_retry and has_non_constant:
            break
        column = candidates[candidate_index]
        storage_format, slot = columns.storage_format[column], columns.slot[column]
        if storage_format in (PACKED, TRACKED):
            has_non_constant |= criterion.gains[candidate_index] != _CONSTANT_COLUMN
            if criterion.gains[candidate_index] > best_gain:
                best_gain = criterion.gains[candidate_index] * _TIE_FACTOR
                best_column, left_bin, right_bin = column, 0, 1
            continue

        if storage_format == BYTES:
            build_byte_histogram(histograms, columns.codes, slot, rows)
        else:
            build_sparse_histogram(histograms, columns, column, rows)
        controls, cases, previous_code = np.int64(0), np.int64(0), -1
        for word in range(len(histograms.occupied_bins)):
            occupied_mask = histograms.occupied_bins[word]
            histograms.occupied_bins[word] = 0
            while occupied_mask:
                code = 64 * word + find_lowest_set_bit(occupied_mask)
                occupied_mask &= occupied_mask - 1
                gain = _compute_gain(controls, cases, node, min_samples_leaf)
                if gain > best_gain:
                    best_gain, best_column, left_bin, right_bin = gain * _TIE_FACTOR, column, previous_code, code
                has_non_constant |= previous_code >= 0
                controls += histograms.bin_sums[2 * code]
                cases += histograms.bin_sums[2 * code + 1]
                histograms.bin_sums[2 * code] = histograms.bin_sums[2 * code + 1] = 0
                previous_code = code
    return best_column, left_bin, right_bin, has_non_constant
