"""Find the distinct rows of a matrix by hashing. Duplicates are common within a domain, and in masking and SHAP."""

import numpy as np

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.jit import compile_kernel


def find_unique_rows(values: Floats) -> tuple[Floats, Ints]:
    """Return the bitwise distinct rows in order of first appearance, and the index among them of each row."""
    values = np.require(values, np.float64, ["C", "W"])
    first_rows, inverse = _index_rows(values.view(np.uint64))
    return values if len(first_rows) == len(values) else values[first_rows], inverse


@compile_kernel
def _index_rows(words: Ints) -> tuple[Ints, Ints]:
    first_rows, inverse, count = np.empty(len(words), np.int64), np.empty(len(words), np.int64), 0
    table = np.full(2 * len(words) + 1, -1)
    for row in range(len(words)):
        digest = np.uint64(0)
        for column in range(words.shape[1]):
            word = (words[row, column] ^ words[row, column] >> np.uint64(32)) + np.uint64(column << 32)
            word *= np.uint64(0x9E3779B97F4A7C15)
            digest += (word ^ word >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
        slot = np.int64(digest % np.uint64(len(table)))
        while table[slot] >= 0 and not _are_equal(words[row], words[first_rows[table[slot]]]):
            slot = (slot + 1) % len(table)
        if table[slot] < 0:
            table[slot], first_rows[count], count = count, row, count + 1
        inverse[row] = table[slot]
    return first_rows[:count], inverse


@compile_kernel(forceinline=True)
def _are_equal(first: Ints, second: Ints) -> bool:
    difference = np.uint64(0)
    for index in range(len(first)):
        difference |= first[index] ^ second[index]
    return bool(difference == 0)
