"""A float32 matrix product that gives equal rows equal results, so that rounding does not rank identical patients."""

import numpy as np

from ehrlab.core.arrays import Floats
from ehrlab.core.jit import compile_kernel

_CACHE_ELEMENTS = 60_000  # of the columns that all rows are multiplied by at a time


def multiply_rows(rows: Floats, matrix: Floats) -> Floats:
    """Return ``rows @ matrix``. In float32, BLAS would round a row according to its position in ``rows``."""
    if np.result_type(rows, matrix) != np.float32:
        return rows @ matrix
    if rows.shape[1] != len(matrix):
        raise ValueError(f"rows has {rows.shape[1]} columns, but matrix has {len(matrix)} rows.")
    product = np.empty((len(rows), matrix.shape[1]), np.float32)
    _multiply_tiles(*(np.require(array, np.float32, ["C", "W"]) for array in (rows, matrix.T)), product)
    return product


@compile_kernel(reference_counting=False, fastmath={"reassoc", "contract"})
def _multiply_tiles(rows: Floats, columns: Floats, product: Floats) -> None:
    """Fill ``product`` in tiles of 3 by 3, whose sums stay in registers. A tile at the edge repeats the last index."""
    last_row, last_column = len(rows) - 1, len(columns) - 1
    chunk_size = 3 * max(_CACHE_ELEMENTS // max(3 * rows.shape[1], 1), 1)
    for start in range(0, len(columns), chunk_size):
        for i0 in range(0, len(rows), 3):
            i1, i2 = min(i0 + 1, last_row), min(i0 + 2, last_row)
            for j0 in range(start, min(start + chunk_size, len(columns)), 3):
                j1, j2 = min(j0 + 1, last_column), min(j0 + 2, last_column)
                s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = np.float32(0)
                for index in range(rows.shape[1]):
                    a0, a1, a2 = rows[i0, index], rows[i1, index], rows[i2, index]
                    b0, b1, b2 = columns[j0, index], columns[j1, index], columns[j2, index]
                    s00, s01, s02 = s00 + a0 * b0, s01 + a0 * b1, s02 + a0 * b2
                    s10, s11, s12 = s10 + a1 * b0, s11 + a1 * b1, s12 + a1 * b2
                    s20, s21, s22 = s20 + a2 * b0, s21 + a2 * b1, s22 + a2 * b2
                product[i0, j0], product[i0, j1], product[i0, j2] = s00, s01, s02
                product[i1, j0], product[i1, j1], product[i1, j2] = s10, s11, s12
                product[i2, j0], product[i2, j1], product[i2, j2] = s20, s21, s22
