"""The kernels of PsDF, against numpy and SciPy."""

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

from ehrlab.models.psdf.distances import PointIndex, compute_signed_distances, iter_neighborhoods
from ehrlab.models.psdf.products import multiply_rows
from ehrlab.models.psdf.similarity_network import _compute_exponential
from ehrlab.models.psdf.unique_rows import find_unique_rows
from ehrlab.models.psdf.welch import compute_welch_t


@pytest.mark.parametrize("k", [1, 2, 50, 99, 100])
@pytest.mark.parametrize("spread", [0, 1e-8, 1])  # exact ties, ties in float32 alone, and none
def test_signed_distances_mark_the_nearest_and_their_ties(k, spread):
    rng = np.random.default_rng(k)
    squared = rng.integers(6, size=(40, 100)) * (1 + spread * rng.random((40, 100)))
    distance, radius = compute_signed_distances(squared, k, np.full(40, 1e-14))
    ordered = np.sort(squared, axis=1)
    np.testing.assert_array_equal(~np.signbit(distance), squared <= ordered[:, [k - 1]] + 1e-14)
    np.testing.assert_allclose(abs(distance), np.sqrt(squared), rtol=1e-6)
    np.testing.assert_allclose(radius, np.sqrt(ordered[:, :k]).mean(axis=1), rtol=1e-6)


@pytest.mark.parametrize("density", [0.05, 0.2, 0.95])
def test_distances_equal_those_of_scipy(density):
    rng = np.random.default_rng(0)
    values = 3 + rng.normal(size=(300, 40)) * (rng.random((300, 40)) < density)
    blocks = iter_neighborhoods(values[:120], PointIndex.from_points(values[100:]), 10, exclude_self=False)
    actual = np.vstack([distance for _, distance, _ in blocks])
    np.testing.assert_allclose(abs(actual), cdist(values[:120], values[100:]), rtol=1e-6)


def test_the_exponential_has_float32_precision():
    x = np.append(-np.geomspace(1e-6, 120, 2000), [0, -np.inf]).astype(np.float32)
    np.testing.assert_allclose(list(map(_compute_exponential, x)), np.exp(x.astype(float)), rtol=2e-7, atol=2e-45)


@pytest.mark.parametrize("column_count", [1, 3, 40])
def test_unique_rows_are_distinct_and_rebuild_the_matrix(column_count):
    rng = np.random.default_rng(0)
    values = rng.integers(3, size=(200, column_count))[rng.integers(200, size=500)] / 3
    unique, inverse = find_unique_rows(values)
    assert len(unique) == len(np.unique(values, axis=0))
    np.testing.assert_array_equal(unique[inverse], values)


@pytest.mark.parametrize("exclude_self", [False, True])
def test_welch_t_equals_that_of_scipy(exclude_self):
    similarity = np.random.default_rng(0).random((30, 30), np.float32)
    values = np.where(np.eye(30, dtype=bool) & exclude_self, np.nan, similarity.astype(float))
    expected = stats.ttest_ind(values[:, :12], values[:, 12:], axis=1, equal_var=False, nan_policy="omit").statistic
    np.testing.assert_allclose(compute_welch_t(similarity, 12, exclude_self=exclude_self), expected, rtol=1e-9)


@pytest.mark.parametrize("shape", [(1, 1, 1), (4, 37, 5), (50, 2000, 70)])
def test_the_product_equals_that_of_numpy(shape):
    rng = np.random.default_rng(0)
    rows, matrix = rng.random(shape[:2], np.float32), rng.random(shape[1:], np.float32)
    np.testing.assert_allclose(multiply_rows(rows, matrix), rows.astype(float) @ matrix, rtol=2e-6)
