"""The paths for one-hot and for wide matrices agree with the general ones."""

import numpy as np
import pytest
from scipy import sparse

from ehrlab.features.preprocessing import find_independent_columns
from ehrlab.models import CoxModel, ForestClassifier, LogisticModel, matrix_operations
from ehrlab.models.linear.schoenfeld import compute_schoenfeld_statistics
from ehrlab.models.psdf import distances, similarity_network


@pytest.fixture(scope="module")
def design():
    rng = np.random.default_rng(0)
    indicators = (rng.integers(31, size=(600, 4, 1)) == np.arange(30)).reshape(600, -1)
    X = np.column_stack([indicators[:, :60], rng.normal(2020, 3, 600), np.full(600, 0.1), indicators[:, 60:]])
    X[:, 70] = np.where(X[:, 70], rng.normal(size=600), 98.6)  # mostly imputed
    return X, np.column_stack([rng.integers(1, 50, 600), rng.random(600) < 0.3 + 0.03 * (X[:, 60] - 2020)])


@pytest.mark.parametrize("ridge", [5.0, "auto"])
@pytest.mark.parametrize("estimator", [CoxModel, LogisticModel])
def test_a_sparse_fit_equals_the_dense_fit(design, estimator, ridge, monkeypatch):
    X, y = design[0], design[1] if estimator is CoxModel else design[1][:, 1]
    expected = estimator(ridge=ridge).fit(X, y)
    monkeypatch.setattr(matrix_operations, "_MIN_SPARSE_CELLS", 0)
    assert sparse.issparse(matrix_operations.standardize_design(X).scaled)
    actual = estimator(ridge=ridge).fit(X, y)
    for name in ("coef_", "covariance_", "cumulative_hazard_" if estimator is CoxModel else "intercept_"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-6, atol=1e-8)


def test_a_sparse_design_loses_its_constant_and_redundant_columns(design, monkeypatch):
    monkeypatch.setattr(matrix_operations, "_MIN_SPARSE_CELLS", 0)
    X = np.column_stack([design[0], 1 - design[0][:, :30].sum(axis=1), np.zeros(600)])
    assert np.setdiff1d(np.arange(124), find_independent_columns(X)).tolist() == [61, 122, 123]


def test_a_ridge_fit_can_omit_its_covariance(design):
    X, y = design[0][:30], design[1][:30]
    model = CoxModel(ridge="auto").fit(X, y, needs_ridge_covariance=False)
    assert model.covariance_ is None
    np.testing.assert_array_equal(model.coef_, CoxModel(ridge="auto").fit(X, y).coef_)


@pytest.mark.parametrize("is_local", [True, False])
def test_sparse_distances_give_the_weights_of_dense_ones(design, is_local, monkeypatch):
    X = np.delete(design[0], 61, axis=1)

    def compute_weights():
        network, training_weights = similarity_network.SimilarityNetwork.fit(
            X[:550], np.arange(121), neighbor_count=200, mu=0.5, is_local=is_local
        )
        return np.vstack([training_weights, network.compute_weights(X[540:])])

    actual = compute_weights()
    monkeypatch.setattr(distances, "_MAX_SPARSE_DENSITY", -1)
    np.testing.assert_allclose(actual, compute_weights(), rtol=1e-4)


def test_partitioned_shap_values_are_additive_and_close_to_the_exact_ones(design):
    X, y = design[0][:, 55:65], design[1][:, 1]
    forest = ForestClassifier(200, min_samples_leaf=10, random_state=0).fit(X, y)
    exact, _ = forest.shap_values(X[:20], X[20:52])
    values, base = forest.shap_values(X[:20], X[20:52], part_count=16)
    np.testing.assert_allclose(values.sum(axis=1) + base, forest.predict_proba(X[:20])[:, 1])
    assert np.linalg.norm(values - exact) < 0.15 * np.linalg.norm(exact)


def test_schoenfeld_statistics_of_sparse_columns_equal_those_of_dense_terms(design, monkeypatch):
    X, (duration, event) = np.delete(design[0], 61, axis=1)[:, 50:80], design[1].T
    coefficients = CoxModel(ridge=5.0).fit(X, design[1]).coef_
    expected = compute_schoenfeld_statistics((X - X.mean(axis=0)) * coefficients, duration, event == 1)
    monkeypatch.setattr(matrix_operations, "_MIN_SPARSE_CELLS", 0)
    actual = compute_schoenfeld_statistics(X, duration, event == 1, coefficients=coefficients)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("indices", [[], [0], [1, 2, 6], range(7)])
def test_selecting_columns_in_place_equals_indexing(indices, order):
    X, indices = np.random.default_rng(0).random((700, 7)), np.array(indices, int)
    np.testing.assert_array_equal(matrix_operations.select_columns_in_place(X.copy(order), indices), X[:, indices])
