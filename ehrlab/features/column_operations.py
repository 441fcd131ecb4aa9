"""Operations on each column of a dense matrix that avoid the full-size temporary arrays of numpy's."""

import numpy as np

from ehrlab.core.arrays import Floats, make_batch_slices
from ehrlab.core.jit import compile_kernel

_BATCH_CELLS = 50_000  # fits in the CPU cache


def compute_column_sd(matrix: Floats) -> Floats:
    """Return ``matrix.std(axis=0)``."""
    mean, squares = matrix.mean(axis=0), np.zeros(matrix.shape[1])
    for rows in make_batch_slices(len(matrix), max(_BATCH_CELLS // max(matrix.shape[1], 1), 16)):
        centered = matrix[rows] - mean
        squares += np.einsum("ij,ij->j", centered, centered)
    return np.sqrt(squares / len(matrix))


def fill_and_clip(
    matrix: Floats,
    *,
    fill_values: Floats | float = np.nan,
    lower_bounds: Floats | float = -np.inf,
    upper_bounds: Floats | float = np.inf,
    overwrite: bool = False,
) -> Floats:
    """Return ``matrix`` in float64 with NaN replaced, and then clipped. ``overwrite`` permits reusing its memory."""
    parameters = np.empty((3, matrix.shape[1]))
    parameters[0], parameters[1], parameters[2] = fill_values, lower_bounds, upper_bounds
    source = np.require(matrix, np.float64, ["C", "W"])
    output = source if overwrite else np.empty(source.shape)
    _fill_and_clip_rows(source, parameters, output)
    return output


@compile_kernel
def _fill_and_clip_rows(source: Floats, parameters: Floats, output: Floats) -> None:
    buffer = np.empty(source.shape[1])  # the loops would not vectorize if ``output`` could overlap their input
    for row in range(len(source)):
        for column in range(len(buffer)):
            value = parameters[0, column] if np.isnan(source[row, column]) else source[row, column]
            value = parameters[1, column] if value < parameters[1, column] else value
            buffer[column] = parameters[2, column] if value > parameters[2, column] else value
        for column in range(len(buffer)):
            output[row, column] = buffer[column]
