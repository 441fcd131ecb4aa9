"""Compare the compiled tree builder with the reference implementation and with scikit-learn, and test binning."""

from fractions import Fraction

import numpy as np
import pytest
from reference.tree_builder import build_reference_tree, draw_bootstrap_counts, make_mixed_format_data, to_nested_tuples
from scipy import sparse
from sklearn.tree import DecisionTreeClassifier

from ehrlab.models.forest import ForestClassifier
from ehrlab.models.forest.binned_matrix import BYTES, LISTED, PACKED, TRACKED, build_binned_matrix
from ehrlab.models.forest.binning import bin_rows


def build_reference_gini_tree(X, y, weights, seed, **limits):
    """Build the reference tree. Integer ``weights`` keep the arithmetic exact."""

    def compute_impurity(rows):
        cases, total = int(weights[rows][y[rows]].sum()), int(weights[rows].sum())
        return Fraction(cases * (total - cases), total)

    def compute_case_fraction(rows):
        return round(np.average(y[rows], weights=weights[rows]), 9)

    criterion = compute_impurity, lambda children: sum(map(compute_impurity, children)), compute_case_fraction
    return build_reference_tree(X, np.flatnonzero(weights), seed, criterion, **limits)


@pytest.fixture(autouse=True)
def track_any_rare_column(monkeypatch):
    monkeypatch.setattr("ehrlab.models.forest.binned_matrix._MIN_TRACKED_CANDIDATES", 0)


def test_example_data_covers_every_storage_format():
    X, _ = make_mixed_format_data(2100)
    columns = build_binned_matrix(bin_rows(X.astype(np.float32), np.arange(len(X))))
    assert set(columns.storage_format) == {PACKED, TRACKED, BYTES, LISTED}


@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array])
@pytest.mark.parametrize(
    ("n_rows", "limits"),
    [
        (150, {"max_features": 1}),
        (128, {"max_features": 24}),
        (300, {"max_features": 4, "min_samples_leaf": 3}),
        (300, {"max_features": 4, "min_samples_split": 12, "max_depth": 6}),
        (2100, {"max_features": 5}),
    ],
)
def test_trees_match_the_reference(n_rows, limits, container):
    X, y = make_mixed_format_data(n_rows)
    forest = ForestClassifier(2, random_state=n_rows, **limits).fit(container(X), y)
    for root, seed in zip(forest.trees_.roots, forest.seeds_.tolist(), strict=True):
        assert to_nested_tuples(forest.trees_, root) == build_reference_gini_tree(
            X, y, draw_bootstrap_counts(y, seed), seed, **limits
        )


def test_balanced_subsample_weighs_each_trees_classes_equally():
    X, y = make_mixed_format_data(200)
    forest = ForestClassifier(3, min_samples_leaf=4, max_features=5, class_weight="balanced_subsample", random_state=0)
    forest.fit(X, y)
    for root, seed in zip(forest.trees_.roots, forest.seeds_.tolist(), strict=True):
        counts = draw_bootstrap_counts(y, seed)
        weights = counts * np.where(y, counts[~y].sum(), counts[y].sum())
        assert to_nested_tuples(forest.trees_, root) == build_reference_gini_tree(
            X, y, weights, seed, max_features=5, min_samples_leaf=4
        )


def test_tracked_columns_match_the_reference_with_large_weights():
    rng = np.random.default_rng(0)
    X = (rng.random((2500, 30)) < 0.03).astype(np.float32)
    y, weights = rng.random(len(X)) < 0.1 + 0.2 * X[:, :5].sum(axis=1), rng.integers(1, 1000, len(X))
    assert set(build_binned_matrix(bin_rows(X, np.arange(len(X)))).storage_format) == {TRACKED}
    forest = ForestClassifier(2, max_features=3, bootstrap=False, random_state=0).fit(sparse.csr_array(X), y, weights)
    for root, seed in zip(forest.trees_.roots, forest.seeds_.tolist(), strict=True):
        assert to_nested_tuples(forest.trees_, root) == build_reference_gini_tree(X, y, weights, seed, max_features=3)


@pytest.mark.parametrize("bootstrap", [True, False])
@pytest.mark.parametrize(("n_rows", "min_samples_leaf"), [(64, 1), (200, 1), (200, 3)])
def test_row_lists_match_the_reference(n_rows, min_samples_leaf, bootstrap):
    rng = np.random.default_rng(n_rows)
    X = (rng.random((n_rows, 80)) < 1 / (2 + 3 * np.arange(80))).astype(np.float32)
    X[:, 1] += 1  # two values, neither of them zero
    X[:, 2], X[:, 3], X[:, 4] = rng.integers(4, size=n_rows), 7, -X[:, 4]
    y = rng.random(n_rows) < 0.2 + 0.4 * X[:, 0]
    weights, limits = rng.integers(1, 1000, n_rows), {"max_features": 6, "min_samples_leaf": min_samples_leaf}
    assert build_binned_matrix(bin_rows(X, np.arange(n_rows))).row_lists.min_node_size < 10
    forest = ForestClassifier(2, bootstrap=bootstrap, random_state=0, **limits)
    forest.fit(X, y, None if bootstrap else weights)
    for root, seed in zip(forest.trees_.roots, forest.seeds_.tolist(), strict=True):
        tree_weights = draw_bootstrap_counts(y, seed) if bootstrap else weights
        assert to_nested_tuples(forest.trees_, root) == build_reference_gini_tree(X, y, tree_weights, seed, **limits)


def test_a_weighted_tree_matches_scikit_learn():
    rng = np.random.default_rng(1)
    X = np.column_stack([rng.normal(size=(250, 4)), rng.random((250, 4)) < 0.4])
    y, weights = X[:, 0] + 2 * X[:, 4] + rng.normal(size=250) > 1, rng.exponential(size=250)
    parameters = {"max_depth": 3, "min_samples_leaf": 15, "max_features": None, "class_weight": {0: 1, 1: 2.5}}
    forest = ForestClassifier(1, bootstrap=False, **parameters).fit(X, y, weights)
    reference = DecisionTreeClassifier(**parameters).fit(X, y, weights)
    X_test = rng.normal(size=(500, 8))
    np.testing.assert_allclose(forest.predict_proba(X_test), reference.predict_proba(X_test), atol=1e-7)
    np.testing.assert_allclose(forest.feature_importances_, reference.feature_importances_, atol=1e-6)


def test_neighbouring_and_extreme_floats_are_separated():
    largest, next_after_one = np.finfo(np.float32).max, np.nextafter(np.float32(1), np.float32(2))
    X = np.array(
        [
            -largest,
            0,
            1e-45,
            3e-45,
            1,
            next_after_one,
            np.nextafter(next_after_one, np.float32(2)),
            0.9 * largest,
            largest,
        ]
    )[:, None]
    y = np.arange(len(X)) % 2
    assert (ForestClassifier(1, bootstrap=False).fit(X, y).predict(X) == y).all()


def compute_bins_and_sizes(column):
    column = column.astype(np.float32)
    bins = bin_rows(column[:, None], np.arange(len(column))).bins
    assert len(bins.low) <= 256
    return bins, np.bincount(np.searchsorted(bins.high, column))


def test_outliers_get_separate_bins_without_coarsening_the_others():
    bins, sizes = compute_bins_and_sizes(
        np.append(np.random.default_rng(0).normal(7.4, 0.1, 50_000), [735, -999, -999])
    )
    assert (bins.high[0], bins.low[-1]) == (-999, 735)
    assert sizes.max() < 50_000 / 200


@pytest.mark.parametrize("frequent_value", [0, 0.25])
def test_a_frequent_value_occupies_exactly_one_bin(frequent_value):
    bins, sizes = compute_bins_and_sizes(
        np.append(np.full(100_000, frequent_value), np.random.default_rng(0).normal(size=1000))
    )
    assert bins.low[sizes.argmax()] == bins.high[sizes.argmax()] == frequent_value
    assert np.sort(sizes)[-2] <= 5
