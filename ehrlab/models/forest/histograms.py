"""Histograms of a node's rows by class and bin, for each column storage format.

Rows are ordered with the controls first. A *packed sum* is an int64 with the total integer weight of a set of rows in
its high bits and their count in its low ``COUNT_BITS`` bits, so that one addition updates both. A *dual sum* is the
controls' packed sum plus the cases' shifted left by ``_CASE_SHIFT`` bits. It needs a weight below ``2 ** _CASE_SHIFT``.
"""

from typing import NamedTuple

import numpy as np

from ehrlab.core.arrays import Ints
from ehrlab.models.forest.binned_matrix import PACKED, TRACKED, BinnedMatrix
from ehrlab.models.forest.binning import MAX_BINS
from ehrlab.models.forest.bootstrap import WEIGHT_BITS
from ehrlab.models.forest.intrinsics import (
    count_bits,
    find_lower_bound,
    inline_kernel,
    internal_kernel,
    prefetch_element,
    select_or_zero,
)
from ehrlab.models.forest.row_lists import sum_row_lists

COUNT_BITS = 62 - WEIGHT_BITS
MAX_ROWS = (1 << COUNT_BITS) - 1
_CASE_SHIFT = COUNT_BITS // 2
_CONTROL_MASK = ((1 << _CASE_SHIFT) - 1) * ((1 << COUNT_BITS) + 1)  # the bits of the controls in a dual sum
_BINARY_SEARCH_COST = 16  # cost of one binary search, in steps of a linear scan
_PREFETCH_DISTANCE = 6  # in rows


class HistogramBuffers(NamedTuple):
    """Per-thread buffers for building histograms."""

    first_case: int
    # The current tree:
    row_sums: Ints  # the packed sum of each row
    bit_planes: Ints  # shape (word, k): bit k of each row's weight minus one
    n_planes: Ints  # shape (1,)
    # The current node:
    node_totals: Ints  # packed sums by class
    node_row_sums: Ints  # as row_sums, but 0 outside the node
    node_rows: Ints  # terminated by -1
    removed_rows: Ints  # rows of the previous node that are not in this one
    tracked_sums: Ints  # shape (class, slot): packed sums of the upper bin of each TRACKED column
    dual_row_sums: Ints  # the dual sum of each row, and 0 for the padding of the row lists; zeroed between uses
    # The packed sum of a PACKED column is the sum over terms of multiplier * count_bits(mask & column word).
    term_words: Ints
    term_masks: Ints
    term_multipliers: Ints
    term_stops: Ints  # by class; the last is 0 until the node's terms are built
    # The node's two-bin candidate columns:
    candidate_indices: Ints  # indices into the candidates
    upper_sums: Ints  # shape (class, column): packed sums of the upper bin
    slots: Ints
    words: Ints
    # The histogram of one BYTES or LISTED column, zeroed between uses:
    bin_sums: Ints  # packed sums, at index 2 * bin + class
    occupied_bins: Ints  # one bit per bin


def make_histogram_buffers(columns: BinnedMatrix, first_case: int, n_candidates: int) -> HistogramBuffers:
    n_rows, n_words = columns.codes.shape[1], columns.bits.shape[1]
    n_terms = (n_words + 1) * (WEIGHT_BITS + 2) + 1
    return HistogramBuffers(
        int(first_case),
        row_sums=np.zeros(n_rows, np.int64),
        bit_planes=np.zeros((n_words, WEIGHT_BITS + 1), np.int64),
        n_planes=np.zeros(1, np.int64),
        node_totals=np.zeros(2, np.int64),
        node_row_sums=np.zeros(n_rows, np.int64),
        node_rows=np.full(n_rows + 1, -1, np.int32),
        removed_rows=np.empty(n_rows, np.uint32),
        tracked_sums=np.zeros((2, columns.n_tracked), np.int64),
        dual_row_sums=np.zeros(n_rows + 1, np.int64),
        term_words=np.empty(n_terms, np.uint32),
        term_masks=np.empty(n_terms, np.int64),
        term_multipliers=np.empty(n_terms, np.int64),
        term_stops=np.zeros(2, np.int64),
        candidate_indices=np.empty(n_candidates, np.uint32),
        slots=np.empty(n_candidates, np.uint32),
        words=np.empty(n_candidates, np.int64),
        upper_sums=np.empty((2, n_candidates), np.int64),
        bin_sums=np.zeros(2 * MAX_BINS, np.int64),
        occupied_bins=np.zeros(MAX_BINS // 64, np.int64),
    )


@internal_kernel
def set_row_weights(histograms: HistogramBuffers, rows: Ints, weights: Ints) -> None:
    """Set the packed sums and bit planes of a new tree from its ``rows`` and their ``weights``."""
    bits_used = n_planes = 0
    for index in range(len(rows)):
        histograms.row_sums[rows[index]] = (weights[index] << COUNT_BITS) + 1
        bits_used |= weights[index] - 1
    while bits_used >> n_planes:
        n_planes += 1
    histograms.n_planes[0] = n_planes
    for plane in range(n_planes):
        word, bits = -1, 0
        for index in range(len(rows)):
            row = rows[index]
            bits = bits if row >> 6 == word else 0
            word = row >> 6
            bits |= (((weights[index] - 1) >> plane) & 1) << (row & 63)
            histograms.bit_planes[word, plane] = bits


@internal_kernel
def _update_node_rows(histograms: HistogramBuffers, columns: BinnedMatrix, rows: Ints, is_added: bool) -> None:
    """Add ``rows`` to the current node if ``is_added``, or else remove them, and update ``tracked_sums``."""
    for index in range(len(rows)):
        # Prefetch, because in a large cohort the memory latency of a row's slots exceeds the cost of the additions.
        prefetch_start = columns.tracked_starts[rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)]]
        for cache_line in range(5):
            prefetch_element(columns.tracked_slots, prefetch_start + 16 * cache_line)
        row = rows[index]
        packed_sum = histograms.row_sums[row] * is_added
        delta = packed_sum - histograms.node_row_sums[row]
        class_sums = histograms.tracked_sums[int(row >= histograms.first_case)]
        histograms.node_row_sums[row] = packed_sum
        for position in range(np.uint64(columns.tracked_starts[row]), np.uint64(columns.tracked_starts[row + 1])):
            class_sums[columns.tracked_slots[position]] += delta


@internal_kernel
def move_to_node(histograms: HistogramBuffers, columns: BinnedMatrix, rows: Ints) -> None:
    """Update ``node_row_sums`` and ``tracked_sums`` from the previous node to the node with the sorted ``rows``.

    The cost is proportional to the rows removed or added. A rare column splits off few rows, so moving to the larger
    child is cheap regardless of its size.
    """
    n_retained = n_removed = 0
    for position in range(len(histograms.node_rows)):
        row = np.int64(histograms.node_rows[position])
        if row < 0:
            break
        if (
            n_retained < len(rows)
            and rows[n_retained] == row
            and histograms.node_row_sums[row] == histograms.row_sums[row]
        ):
            histograms.node_rows[n_retained] = row
            n_retained += 1
        else:
            histograms.removed_rows[n_removed] = row
            n_removed += 1
    _update_node_rows(histograms, columns, histograms.removed_rows[:n_removed], False)
    _update_node_rows(histograms, columns, rows[n_retained:], True)
    for position in range(n_retained, len(rows)):
        histograms.node_rows[position] = rows[position]
    histograms.node_rows[len(rows)] = -1


@internal_kernel
def _build_popcount_terms(histograms: HistogramBuffers, rows: Ints) -> None:
    """Encode a node's sorted ``rows``, which include both classes, as popcount terms for the PACKED columns."""
    n_terms = mask = 0
    for position in range(len(rows)):
        row = rows[position]
        mask |= 1 << (row & 63)
        next_row = rows[position + 1] if position + 1 < len(rows) else -1
        is_last_control = row < histograms.first_case <= next_row
        if next_row >> 6 == row >> 6 and not is_last_control:
            continue
        # Plane -1 adds each row's count and the first unit of its weight.
        for plane in range(-1, histograms.n_planes[0]):
            term_mask = mask if plane < 0 else mask & histograms.bit_planes[row >> 6, plane]
            histograms.term_words[n_terms] = row >> 6
            histograms.term_masks[n_terms] = term_mask
            histograms.term_multipliers[n_terms] = (1 << COUNT_BITS) + 1 if plane < 0 else 1 << (COUNT_BITS + plane)
            n_terms += term_mask != 0
        histograms.term_stops[0 if is_last_control else 1] = n_terms
        mask = 0


@inline_kernel
def _sum_packed_by_term(histograms: HistogramBuffers, columns: BinnedMatrix, n_packed: int) -> None:
    """Fill ``upper_sums`` for the first ``n_packed`` of ``slots``, from the node's popcount terms."""
    for label in range(2):
        word, upper_sums = -1, histograms.upper_sums[label]
        for index in range(n_packed):
            upper_sums[index] = 0
        for term in range(histograms.term_stops[0] if label else 0, histograms.term_stops[label]):
            if word != histograms.term_words[term]:
                word = histograms.term_words[term]
                for index in range(n_packed):  # gather into contiguous memory so that the next loop vectorizes
                    histograms.words[index] = columns.bits[histograms.slots[index], np.uint64(word)]
            mask, multiplier = histograms.term_masks[term], histograms.term_multipliers[term]
            for index in range(n_packed):
                upper_sums[index] += count_bits(histograms.words[index] & mask) * multiplier


@inline_kernel
def _sum_packed_by_row(histograms: HistogramBuffers, columns: BinnedMatrix, rows: Ints, n_packed: int) -> None:
    """Fill ``upper_sums`` for the first ``n_packed`` of ``slots``, by testing the bit of each of ``rows``."""
    n_controls = histograms.node_totals[0] & MAX_ROWS
    for label in range(2):
        class_rows = rows[n_controls:] if label else rows[:n_controls]
        for index in range(0, n_packed, 2):  # two columns share the loads of a row
            next_index = min(index + 1, n_packed - 1)
            bits, next_bits = columns.bits[histograms.slots[index]], columns.bits[histograms.slots[next_index]]
            total = next_total = 0
            for position in range(len(class_rows)):
                row = np.uint64(class_rows[position])
                word, shift, packed_sum = row >> np.uint64(6), np.int64(row) & 63, histograms.row_sums[row]
                total += packed_sum * ((bits[word] >> shift) & 1)
                next_total += packed_sum * ((next_bits[word] >> shift) & 1)
            histograms.upper_sums[label, index], histograms.upper_sums[label, next_index] = total, next_total


@internal_kernel
def sum_two_bin_columns(histograms: HistogramBuffers, columns: BinnedMatrix, rows: Ints, candidates: Ints) -> int:
    """Fill ``candidate_indices`` and ``upper_sums`` for the PACKED and TRACKED ``candidates``. Return their count."""
    n_packed = 0
    for candidate_index in range(len(candidates)):
        histograms.candidate_indices[np.uint64(n_packed)] = candidate_index
        histograms.slots[np.uint64(n_packed)] = columns.slot[candidates[candidate_index]]
        n_packed += columns.storage_format[candidates[candidate_index]] == PACKED

    # Estimated CPU cycles. The terms pay for themselves with many candidates, or with many rows in each word.
    n_terms = min(3 * len(rows) // 2, 3 * columns.bits.shape[1])
    if 2 * n_packed * (len(rows) + 6) <= 5 * len(rows) + n_terms * (30 + n_packed):
        _sum_packed_by_row(histograms, columns, rows, n_packed)
    else:
        if histograms.term_stops[1] == 0:
            _build_popcount_terms(histograms, rows)
        _sum_packed_by_term(histograms, columns, n_packed)

    n_filled = n_packed
    for candidate_index in range(len(candidates) if columns.n_tracked else 0):
        if columns.storage_format[candidates[candidate_index]] == TRACKED:
            slot, histograms.candidate_indices[n_filled] = columns.slot[candidates[candidate_index]], candidate_index
            controls, cases = histograms.tracked_sums[0, slot], histograms.tracked_sums[1, slot]
            histograms.upper_sums[0, n_filled], histograms.upper_sums[1, n_filled] = controls, cases
            n_filled += 1
    return n_filled


@inline_kernel
def can_use_row_lists(histograms: HistogramBuffers, columns: BinnedMatrix, n_rows: int) -> bool:
    """Return whether a node of ``n_rows`` rows is large enough for the row lists, and its weight fits a dual sum."""
    weight = (histograms.node_totals[0] + histograms.node_totals[1]) >> COUNT_BITS
    return n_rows >= columns.row_lists.min_node_size and weight < 1 << _CASE_SHIFT


@inline_kernel
def sum_candidate_row_lists(histograms: HistogramBuffers, columns: BinnedMatrix, rows: Ints, candidates: Ints) -> None:
    """Fill ``upper_sums``, indexed by candidate, from the row lists. A candidate that is not PACKED gets zeros."""
    n_controls = histograms.node_totals[0] & MAX_ROWS
    control_rows, case_rows = rows[:n_controls], rows[n_controls:]
    for position in range(len(control_rows)):
        histograms.dual_row_sums[control_rows[position]] = histograms.row_sums[control_rows[position]]
    for position in range(len(case_rows)):
        histograms.dual_row_sums[case_rows[position]] = histograms.row_sums[case_rows[position]] << _CASE_SHIFT
    control_sums, case_sums = histograms.upper_sums[0], histograms.upper_sums[1]
    sum_row_lists(columns.row_lists, candidates, histograms.dual_row_sums, control_sums)
    for index in range(len(candidates)):
        dual_sum = control_sums[index]
        control_sums[index], case_sums[index] = dual_sum & _CONTROL_MASK, (dual_sum >> _CASE_SHIFT) & _CONTROL_MASK
    for row in range(np.uint64(rows[0]), np.uint64(rows[-1] + 1)):  # contiguous stores are faster than scattered ones
        histograms.dual_row_sums[row] = 0


@inline_kernel
def build_byte_histogram(histograms: HistogramBuffers, codes: Ints, slot: int, rows: Ints) -> None:
    """Fill ``bin_sums`` and ``occupied_bins`` from a BYTES column."""
    for row in rows:
        code = codes[slot, row]
        histograms.bin_sums[2 * code + (row >= histograms.first_case)] += histograms.row_sums[row]
        histograms.occupied_bins[code >> 6] |= 1 << (code & 63)


@inline_kernel
def build_sparse_histogram(histograms: HistogramBuffers, columns: BinnedMatrix, column: int, rows: Ints) -> None:
    """Fill ``bin_sums`` and ``occupied_bins`` from a LISTED column.

    Either scan the column's non-zeros or binary-search them for each of ``rows``, whichever is cheaper.
    """
    start, stop = columns.list_starts[column], columns.list_starts[column + 1]
    use_binary_search = len(rows) * _BINARY_SEARCH_COST < stop - start
    controls, cases = histograms.node_totals[0], histograms.node_totals[1]
    for step in range(len(rows) if use_binary_search else stop - start):
        position = find_lower_bound(columns.list_rows, start, stop, rows[step]) if use_binary_search else start + step
        row, code = columns.list_rows[np.uint64(position)], columns.list_codes[np.uint64(position)]
        packed_sum = select_or_zero(not use_binary_search or row == rows[step], histograms.node_row_sums[row])
        is_case = row >= histograms.first_case
        histograms.bin_sums[2 * code + is_case] += packed_sum
        histograms.occupied_bins[code >> 6] |= (packed_sum > 0) << (code & 63)
        cases -= packed_sum * is_case
        controls -= packed_sum * (not is_case)
    zero_bin = columns.zero_bin[column]  # the remaining rows have the value zero
    histograms.bin_sums[2 * zero_bin] += controls
    histograms.bin_sums[2 * zero_bin + 1] += cases
    histograms.occupied_bins[zero_bin >> 6] |= (controls + cases > 0) << (zero_bin & 63)
