"""The column operations, against numpy's."""

import numpy as np
import pytest

from ehrlab.features.column_operations import compute_column_sd, fill_and_clip


@pytest.mark.parametrize("shape", [(1, 3), (7, 0), (3000, 41)])
def test_column_sd_equals_that_of_numpy(shape):
    matrix = np.random.default_rng(0).normal(1e6, 2, shape)
    np.testing.assert_allclose(compute_column_sd(matrix), matrix.std(axis=0), rtol=1e-12)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("order", ["C", "F"])
def test_filling_and_clipping_equal_those_of_numpy(order, overwrite):
    rng = np.random.default_rng(0)
    original = np.where(rng.random((50, 9)) < 0.2, np.nan, rng.normal(size=(50, 9)))
    matrix, fill_values, bounds = original.copy(order), np.append(rng.normal(size=8), np.nan), rng.random(9)
    actual = fill_and_clip(
        matrix, fill_values=fill_values, lower_bounds=-bounds, upper_bounds=bounds, overwrite=overwrite
    )
    np.testing.assert_array_equal(actual, np.clip(np.where(np.isnan(original), fill_values, original), -bounds, bounds))
    assert overwrite or np.array_equal(matrix, original, equal_nan=True)
