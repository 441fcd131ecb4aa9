"""The public behaviour of ``ForestClassifier``."""

import dataclasses
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference.tree_builder import make_mixed_format_data
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from sklearn.utils import estimator_checks

from ehrlab.models.forest import ForestClassifier, Search, Trees, tree_builder
from ehrlab.models.forest.gini import GiniCriterion
from ehrlab.models.forest.grid_search import _accumulate_truncated_values
from ehrlab.models.forest.out_of_bag import _accumulate_accuracy_decreases
from ehrlab.models.forest.tree_arrays import _accumulate_leaf_values
from ehrlab.models.forest.tree_shap import _explain_block


def make_classification_data(n_rows=300, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=(n_rows, 4)), rng.random((n_rows, 12)) < 0.15])
    return X, X[:, 0] + 2 * X[:, 4] + rng.normal(size=n_rows) > 1.5


def assert_same_trees(actual, expected):
    np.testing.assert_equal(dataclasses.asdict(actual.trees_), dataclasses.asdict(expected.trees_))


# scikit-learn's own forest fails these too: a weight of 2 and a repeated row give different bootstrap draws.
WEIGHT_EQUIVALENCE_CHECKS = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]


@estimator_checks.parametrize_with_checks(
    [ForestClassifier(10)], expected_failed_checks=lambda _: dict.fromkeys(WEIGHT_EQUIVALENCE_CHECKS, "bootstrapping")
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("check", WEIGHT_EQUIVALENCE_CHECKS)
def test_without_bootstrapping_a_weight_is_a_number_of_repeats(check):
    getattr(estimator_checks, check)("ForestClassifier", ForestClassifier(10, bootstrap=False))


@pytest.mark.parametrize("class_weight", [None, "balanced", "balanced_subsample", {True: 3}])
def test_scores_agree_with_scikit_learns_forest(class_weight):
    (X, y), (X_test, y_test) = make_classification_data(800), make_classification_data(1000, seed=1)
    parameters = {"min_samples_leaf": 5, "class_weight": class_weight, "random_state": 0, "oob_score": True}
    weights = np.random.default_rng(0).uniform(1, 3, len(y))
    forest = ForestClassifier(300, **parameters).fit(X, y, weights)
    reference = RandomForestClassifier(150, **parameters)
    scores, expected = forest.predict_proba(X_test)[:, 1], reference.fit(X, y, weights).predict_proba(X_test)[:, 1]
    assert np.abs(scores - expected).mean() < 0.025
    assert roc_auc_score(y_test, scores) == pytest.approx(roc_auc_score(y_test, expected), abs=0.01)
    assert np.abs(forest.oob_decision_function_ - reference.oob_decision_function_).mean() < 0.04
    assert forest.oob_score_ == pytest.approx(reference.oob_score_, abs=0.03)
    np.testing.assert_allclose(forest.feature_importances_, reference.feature_importances_, atol=0.03)


def test_the_forest_does_not_depend_on_threads_or_container():
    X, y = make_classification_data()

    def fit_and_evaluate(case):
        n_jobs, container = case
        forest = ForestClassifier(31, n_jobs=n_jobs, random_state=0, oob_score=True).fit(container(X), y)
        X_input = container(X)
        return forest, (
            forest.predict_proba(X_input),
            forest.oob_decision_function_,
            forest.oob_permutation_importance(X_input, y),
            forest.shap_values(X_input, container(X[:5])),
        )

    cases = [(1, np.asarray), (3, np.asfortranarray), (1, sparse.csr_matrix), (2, sparse.coo_array), (40, np.float32)]
    with ThreadPoolExecutor(4) as pool:
        (first, expected), *others = pool.map(fit_and_evaluate, cases)
    for forest, results in others:
        assert_same_trees(forest, first)
        np.testing.assert_equal(results, expected)


def test_each_kernel_is_compiled_for_one_signature():
    X, y = make_classification_data(60)
    read_only = np.float32(X)
    read_only.flags.writeable = False
    for X_input in (X, read_only, sparse.csr_array(X), X[:, :1]):
        forest = ForestClassifier(np.int32(4), np.uint8(3), oob_score=True).fit(X_input, y, search=Search(folds=2))
        forest.shap_values(X_input[:1], X_input)
        forest.oob_permutation_importance(X_input, y)
    assert (
        sum(signature[1].instance_class is GiniCriterion for signature in tree_builder._build_tree_batch.signatures)
        == 1
    )
    for kernel in (
        _accumulate_leaf_values,
        _explain_block,
        _accumulate_accuracy_decreases,
        _accumulate_truncated_values,
    ):
        assert len(kernel.signatures) == 1


def test_trees_do_not_depend_on_node_buffer_capacity(monkeypatch):
    expected = ForestClassifier(20, random_state=0).fit(*make_classification_data())
    monkeypatch.setattr(tree_builder, "_NODES_PER_CALL", 100)
    assert_same_trees(ForestClassifier(20, random_state=0).fit(*make_classification_data()), expected)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_a_compact_copy_of_a_bag_grows_the_same_trees(container, monkeypatch):
    rng = np.random.default_rng(0)
    X, y = make_mixed_format_data(3000)
    bags = rng.integers(3000, size=(60, 120))
    compact = ForestClassifier(60, random_state=0).fit(container(X), y, bags=bags)
    monkeypatch.setattr("ehrlab.models.forest.training_set._COMPACT_COPY_RATIO", 10**6)
    assert_same_trees(compact, ForestClassifier(60, random_state=0).fit(container(X), y, bags=bags))


def test_a_rows_score_does_not_depend_on_other_rows():
    X, y = make_classification_data()
    forest = ForestClassifier(20, min_samples_leaf=3, random_state=0).fit(X, y)
    single_row_scores = [forest.predict_proba(sparse.csr_array(X[[row]]))[0] for row in range(0, 300, 37)]
    np.testing.assert_array_equal(single_row_scores, forest.predict_proba(X)[::37])


def test_unsorted_repeated_and_zero_sparse_entries_are_read_without_changing_the_input():
    X, y = make_classification_data()
    rows, columns = np.indices(X.shape)
    halves = np.float32(np.hstack([X, X])[:, ::-1] / 2)
    non_canonical = sparse.csr_array(
        (halves.ravel(), np.hstack([columns, columns])[:, ::-1].ravel(), np.arange(301) * 32)
    )
    forest = ForestClassifier(5, random_state=0).fit(non_canonical, y)
    assert_same_trees(forest, ForestClassifier(5, random_state=0).fit(X, y))
    np.testing.assert_array_equal(forest.predict_proba(non_canonical), forest.predict_proba(X))
    assert non_canonical.nnz == 2 * rows.size


def test_sparse_input_stays_sparse():
    rng = np.random.default_rng(0)
    X = sparse.random_array((50_000, 10_000), density=2e-4, format="csr", random_state=rng, dtype=np.float32)
    y = rng.random(50_000) < 0.1
    forest = ForestClassifier(1, max_depth=5, oob_score=True).fit(X[:50], np.arange(50) % 2)
    forest.predict_proba(X[:1])  # exclude compilation from the measurement
    tracemalloc.start()
    try:
        forest.fit(X, y).predict_proba(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50_000 * 10_000 / 16


@pytest.mark.parametrize("class_weight", [None, "balanced", "balanced_subsample"])
def test_zero_weight_rows_are_ignored(class_weight):
    X, y = make_classification_data(900)
    weights = np.random.default_rng(0).integers(0, 3, len(y)) * 0.7
    weighted, filtered = (ForestClassifier(10, class_weight=class_weight, random_state=0) for _ in range(2))
    positive_mask = weights > 0
    assert_same_trees(
        weighted.fit(X, y, weights), filtered.fit(X[positive_mask], y[positive_mask], weights[positive_mask])
    )
    np.testing.assert_array_equal(
        weighted.oob_permutation_importance(X, y),
        filtered.oob_permutation_importance(X[positive_mask], y[positive_mask]),
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("constant", [0.0, -3.0])
def test_constant_columns_give_a_constant_forest(container, constant):
    X, y = container(np.full((200, 3), constant)), np.arange(200) < 50
    forest = ForestClassifier(random_state=0).fit(X, y)
    np.testing.assert_allclose(forest.predict_proba(X)[:, 1], 0.25, atol=0.01)
    assert not forest.feature_importances_.any()
    assert not forest.oob_permutation_importance(X, y).any()
    assert not forest.shap_values(X, X[:3])[0].any()


def test_each_bags_trees_are_those_of_a_separate_forest():
    X, y = make_classification_data(200)
    bags = np.random.default_rng(0).integers(0, 200, (3, 80))
    combined = ForestClassifier(12, random_state=0).fit(X, y, bags=bags).predict_proba(X)
    random_state = np.random.RandomState(0)
    separate = [
        ForestClassifier(4, random_state=random_state).fit(X, y, bags=bag[None]).predict_proba(X) for bag in bags
    ]
    np.testing.assert_allclose(combined, np.mean(separate, axis=0))


def test_trees_draw_from_their_own_bag_in_proportion_to_repeats():
    y = np.array([0, 1, 0, 1])
    bags = np.array([[0] * 30 + [1] * 10, [2] * 40])
    trees = ForestClassifier(400, random_state=0).fit(np.zeros((4, 1)), y, bags=bags).trees_
    assert trees.value[:200].mean() == pytest.approx(0.25, abs=0.02)
    assert not trees.value[200:].any()
    assert (trees.weight == 40).all()


def test_out_of_bag_auc_is_one_half_for_random_labels():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, 5)), rng.random(600) < 0.5
    forest = ForestClassifier(random_state=0, oob_score=True).fit(X, y)
    assert forest.score(X, y) == 1
    assert roc_auc_score(y, forest.oob_decision_function_[:, 1]) == pytest.approx(0.5, abs=0.07)


def test_permutation_importance_matches_shuffling_whole_columns():
    X, y = make_classification_data(400)
    rng, random_state, decreases, expected = np.random.default_rng(0), np.random.RandomState(0), [], []
    for _ in range(60):
        tree = ForestClassifier(1, random_state=random_state, oob_score=True).fit(X, y)
        decreases.append(tree.oob_permutation_importance(X, y))
        oob_mask = ~np.isnan(tree.oob_decision_function_[:, 1])
        shuffled = np.repeat(X[None, oob_mask], X.shape[1], axis=0)
        for column in range(X.shape[1]):
            rng.shuffle(shuffled[column, :, column])
        correct = tree.predict(np.vstack(shuffled)).reshape(X.shape[1], -1) == y[oob_mask]
        expected.append(tree.oob_score_ - correct.mean(axis=1))
    importance = ForestClassifier(60, random_state=0).fit(X, y).oob_permutation_importance(X, y)
    np.testing.assert_allclose(importance, np.mean(decreases, axis=0), atol=1e-12)
    np.testing.assert_allclose(importance, np.mean(expected, axis=0), atol=0.01)
    assert importance[[0, 4]].min() > 0.05


def test_permutation_importance_rejects_non_training_rows():
    X, y = make_classification_data()
    with pytest.raises(ValueError, match="fitted on"):
        ForestClassifier(2).fit(X, y).oob_permutation_importance(X[::-1], y[::-1])


def test_fitted_state_is_serializable_and_reset_by_refit():
    X, y = make_classification_data()
    forest = ForestClassifier(4, oob_score=True).fit(X, y, np.ones(300), bags=[range(300)], search=Search(folds=2))
    assert all(isinstance(value, np.ndarray | int | float | str | Trees | None) for value in vars(forest).values())
    forest.set_params(oob_score=False).fit(X, y)
    assert not {"oob_score_", "bag_auc_"} & set(vars(forest))


@pytest.mark.parametrize(
    ("name", "invalid_value"), [("left", 0), ("left", 3), ("left", 10**6), ("feature", -2), ("roots", 1)]
)
def test_corrupt_tree_arrays_are_rejected(name, invalid_value):
    arrays = dataclasses.asdict(ForestClassifier(2, random_state=0).fit(*make_classification_data()).trees_)
    arrays[name][0] = invalid_value
    with pytest.raises(ValueError, match="do not describe"):
        Trees(**arrays)


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"n_estimators": 0}, {}, "n_estimators"),
        ({"max_depth": 0}, {}, "max_depth"),
        ({"min_samples_split": 1}, {}, "min_samples_split"),
        ({"min_samples_leaf": 0}, {}, "min_samples_leaf"),
        ({"max_features": "auto"}, {}, "max_features"),
        ({"class_weight": "even"}, {}, "class_weight"),
        ({"class_weight": {"case": 2}}, {}, "class_weight"),
        ({"oob_score": True, "bootstrap": False}, {}, "bootstrap"),
        ({}, {"sample_weight": np.full(300, -1)}, "negative"),
        ({}, {"bags": [[0, 300]]}, "row indices"),
        ({}, {"bags": [0, 1]}, "shape"),
        ({"n_estimators": 1}, {"bags": [[0], [1]]}, "at least 2"),
        ({}, {"bags": [[0], [1]], "sample_weight": np.arange(300)}, "Every bag"),
        ({}, {"groups": [1, 2]}, "groups"),
    ],
)
def test_invalid_parameters_raise_descriptive_errors(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        ForestClassifier(**parameters).fit(*make_classification_data(), **arguments)
