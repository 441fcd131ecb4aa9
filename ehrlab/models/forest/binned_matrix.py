"""The binned training matrix, with a storage format chosen for each column."""

from typing import NamedTuple

import numpy as np

from ehrlab.core.arrays import Ints
from ehrlab.models.forest.binning import BinnedRows, Bins
from ehrlab.models.forest.intrinsics import entry_kernel, internal_kernel, prefetch_element
from ehrlab.models.forest.row_lists import RowLists, allocate_row_lists

PACKED = 0  # at most two bins: one bit per row
TRACKED = 1  # two bins, a rare upper bin and many rows: stored in both CSC and CSR order
BYTES = 2  # one byte per row
LISTED = 3  # mostly zero: the non-zero rows and their bin codes, in CSC order

_MAX_BYTES_PER_NONZERO = 16  # maximum memory per non-zero value at which BYTES, which is faster than LISTED, is used
_TRACKED_ROW_THRESHOLD = 2048  # up to this many rows, PACKED is always faster than TRACKED
_PREFETCH_DISTANCE = 4  # in rows
_MIN_TRACKED_CANDIDATES = 3  # at a typical node; fewer do not repay the cost of tracking the node's rows


class BinnedMatrix(NamedTuple):
    """A matrix of bin codes. A bin code is the index of a bin within its column."""

    storage_format: Ints  # by column: PACKED, TRACKED, BYTES or LISTED
    slot: Ints  # by column: its index among the columns of the same format
    zero_bin: Ints  # by column: the bin code of the value 0
    bins: Bins
    bits: Ints  # PACKED columns, shape (slot, word); slot 0 is all zeros and shared by constant columns
    codes: Ints  # BYTES columns, shape (slot, row)
    list_starts: Ints  # CSC offsets of the LISTED and TRACKED columns
    list_rows: Ints
    list_codes: Ints
    n_tracked: int
    tracked_starts: Ints  # CSR offsets of the TRACKED columns
    tracked_slots: Ints
    row_lists: RowLists


def build_binned_matrix(binned: BinnedRows, rows: Ints | None = None, *, only_bytes: bool = False) -> BinnedMatrix:
    """Store ``rows`` of ``binned``, by default all, by column.

    Set ``only_bytes`` for a criterion with non-integer sums, which cannot use the other formats.
    """
    rows = np.arange(len(binned.row_starts) - 1) if rows is None else rows.astype(np.int64)
    bins, zero_bin, n_values = binned.bins, binned.zero_bin, np.zeros(len(binned.zero_bin), np.int64)
    _count_column_entries(binned, rows, n_values)
    n_bins = np.diff(bins.starts)

    is_binary = (n_bins == 2) & (zero_bin == 0) & (not only_bytes)
    # TRACKED costs time in proportion to the non-zeros, and PACKED to the probability of being a split candidate.
    is_rare = n_values < len(rows) * min(1 / 16, 4 / np.sqrt(len(n_bins)))
    tracked_mask = is_binary & is_rare & (len(rows) > _TRACKED_ROW_THRESHOLD)
    tracked_mask &= tracked_mask.sum() > _MIN_TRACKED_CANDIDATES * np.sqrt(len(n_bins))
    packed_mask = is_binary & ~tracked_mask
    bytes_mask = ~is_binary & (n_bins > 1) & (only_bytes | (len(rows) <= _MAX_BYTES_PER_NONZERO * n_values))
    storage_format = np.select(
        [packed_mask | (n_bins == 1), tracked_mask, bytes_mask], [PACKED, TRACKED, BYTES], LISTED
    )
    slot = np.select(
        [packed_mask, tracked_mask, bytes_mask],
        [packed_mask.cumsum(), tracked_mask.cumsum() - 1, bytes_mask.cumsum() - 1],
    )

    list_starts = np.append(0, np.cumsum(n_values * (tracked_mask | (storage_format == LISTED))))
    columns = BinnedMatrix(
        storage_format.astype(np.uint8),
        slot.astype(np.uint32),
        zero_bin,
        bins,
        bits=np.zeros((1 + packed_mask.sum(), -(-len(rows) // 64)), np.int64),
        codes=np.repeat(zero_bin[bytes_mask, None], len(rows), axis=1),
        list_starts=list_starts,
        list_rows=np.empty(list_starts[-1], np.uint32),
        list_codes=np.empty(list_starts[-1], np.uint8),
        n_tracked=int(tracked_mask.sum()),
        tracked_starts=np.zeros(len(rows) + 1, np.int64),
        tracked_slots=np.empty(n_values @ tracked_mask, np.uint32),
        row_lists=allocate_row_lists(n_values * packed_mask * (len(rows) <= _TRACKED_ROW_THRESHOLD), len(rows)),
    )
    _fill_columns(binned, rows, columns, list_starts.copy(), columns.row_lists.starts.copy())
    return columns


@entry_kernel
def _count_column_entries(binned: BinnedRows, rows: Ints, counts: Ints) -> None:
    for index, row in enumerate(rows):
        later_start = binned.row_starts[rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)]]
        for cache_line in range(4):
            prefetch_element(binned.columns, later_start + 16 * cache_line)
        for position in range(np.uint64(binned.row_starts[row]), np.uint64(binned.row_starts[row + 1])):
            counts[binned.columns[position]] += 1


@entry_kernel
def _fill_columns(
    binned: BinnedRows, rows: Ints, columns: BinnedMatrix, list_positions: Ints, row_list_positions: Ints
) -> None:
    """Write the entries of ``rows`` into ``columns``. The positions are each column's next free index in its lists."""
    n_tracked_entries = np.uint64(0)
    for row in range(np.uint64(len(rows))):
        for position in range(np.uint64(binned.row_starts[rows[row]]), np.uint64(binned.row_starts[rows[row] + 1])):
            column, code = binned.columns[position], binned.codes[position]
            storage_format, slot = columns.storage_format[column], columns.slot[column]
            if storage_format == BYTES:
                columns.codes[slot, row] = code
            elif storage_format == PACKED:
                columns.bits[slot, row >> 6] |= 1 << np.int64(row & 63)
                if len(columns.row_lists.rows):
                    columns.row_lists.rows[row_list_positions[column]] = row
                    row_list_positions[column] += 1
            else:
                list_index = np.uint64(list_positions[column])
                columns.list_rows[list_index], columns.list_codes[list_index] = row, code
                list_positions[column] += 1
                if storage_format == TRACKED:
                    columns.tracked_slots[n_tracked_entries] = slot
                    n_tracked_entries += np.uint64(1)
        columns.tracked_starts[np.int64(row) + 1] = n_tracked_entries


@internal_kernel
def partition_rows(
    columns: BinnedMatrix, column: int, last_left_bin: int, rows: Ints, row_buffer: Ints, code_buffer: Ints
) -> int:
    """Partition ``rows`` in place, left child first, and return the size of the left child. Both sides stay sorted.

    ``code_buffer`` has one zeroed byte per row. A column in CSC order is temporarily expanded into it.
    """
    storage_format, slot, zero_bin = columns.storage_format[column], columns.slot[column], columns.zero_bin[column]
    start, stop = np.uint64(columns.list_starts[column]), np.uint64(columns.list_starts[column + 1])
    for position in range(start, stop):
        code_buffer[columns.list_rows[position]] = columns.list_codes[position] ^ zero_bin
    n_left = n_right = 0
    # The sides of 64 rows are collected in a register first. If a store's address depended on the preceding load, a CPU
    # without speculative store bypass, as in most virtual machines, would process one row at a time.
    for block_start in range(0, len(rows), 64):
        block, right_mask = rows[block_start : block_start + 64], 0
        if storage_format == PACKED:  # last_left_bin is 0
            for index in range(len(block)):
                right_mask |= ((columns.bits[slot, block[index] >> 6] >> (block[index] & 63)) & 1) << index
        elif storage_format == BYTES:
            for index in range(len(block)):
                right_mask |= (columns.codes[slot, block[index]] > last_left_bin) << index
        else:
            for index in range(len(block)):
                right_mask |= (np.uint8(code_buffer[block[index]] ^ zero_bin) > last_left_bin) << index  # type: ignore[assignment]
        for index in range(len(block)):
            # Writing to both sides and advancing one avoids an unpredictable branch.
            rows[np.uint64(n_left)] = row_buffer[np.uint64(n_right)] = block[index]
            n_right += right_mask & 1
            n_left += ~right_mask & 1
            right_mask >>= 1
    for position in range(start, stop):
        code_buffer[columns.list_rows[position]] = 0
    right_rows = rows[n_left:]
    for position in range(len(right_rows)):
        right_rows[position] = row_buffer[position]
    return n_left
