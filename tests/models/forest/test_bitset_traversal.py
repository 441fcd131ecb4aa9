"""Bitset traversal, against a traversal of each row in numpy."""

import numpy as np
import pytest
from scipy import sparse

from ehrlab.models.forest import ForestClassifier, bitset_traversal
from ehrlab.models.forest.row_access import to_canonical_matrix
from ehrlab.models.forest.row_masks import MASK_SIZE
from ehrlab.models.forest.tree_arrays import to_kernel_trees
from ehrlab.models.forest.tree_layout import KernelTrees


def sum_leaf_values(trees, X):
    totals = np.zeros(len(X))
    for root in trees.roots:
        nodes = np.full(len(X), root)
        while (is_split := trees.left[nodes] >= 0).any():
            goes_right = X[np.arange(len(X)), trees.feature[nodes]] > trees.threshold[nodes]
            nodes = np.where(is_split, trees.left[nodes] + goes_right, nodes)
        totals += trees.value[nodes]
    return totals


def traverse_bitsets(forests, X, n_threads=1):
    totals = np.zeros((len(forests), X.shape[0]))
    bitset_traversal.accumulate_leaf_values(forests, to_canonical_matrix(X), totals, n_threads)
    return totals


@pytest.fixture(scope="module")
def matrix():
    rng = np.random.default_rng(0)
    X = (rng.random((2500, 300)) < 1 / (2 + np.arange(300))).astype(np.float32)
    X[:, ::3] *= rng.integers(-3, 4, (2500, 100))
    X[:, 1] = rng.normal(size=2500)
    X[:1100, 2] *= 0.3  # binary in one block of rows and not in another
    return X


@pytest.fixture(scope="module")
def forest(matrix):
    y = matrix[::2, 1] + np.random.default_rng(1).normal(size=1250) > 0
    return ForestClassifier(80, min_samples_leaf=2, random_state=0).fit(matrix[::2], y)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("row_count", "n_threads"), [(1, 1), (65, 2), (MASK_SIZE, 1), (2500, 1), (2500, 2)])
def test_totals_equal_those_of_a_traversal_by_row(matrix, forest, container, row_count, n_threads):
    trees, X = to_kernel_trees(forest.trees_), matrix[:row_count]
    forests = [trees._replace(roots=trees.roots[:3]), trees._replace(roots=trees.roots[3:12])]
    expected = [sum_leaf_values(item, X) for item in forests]
    np.testing.assert_array_equal(traverse_bitsets(forests, container(X), n_threads), expected)


@pytest.mark.parametrize("is_binary", [False, True])  # thresholds below 0 and above 1 then meet binary columns
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_probabilities_equal_those_of_a_traversal_by_row(matrix, forest, container, is_binary):
    X = (matrix[:600] != 0).astype(np.float32) if is_binary else matrix[:600]
    np.testing.assert_array_equal(forest.predict_proba(container(X))[:, 1], sum_leaf_values(forest.trees_, X) / 80)


@pytest.mark.parametrize("sign", [1, -1])
def test_each_row_of_a_mask_can_reach_its_own_leaf(sign):
    """A chain that splits off one row at each node fills the stack, and uses every leaf code."""
    node_count = 2 * MASK_SIZE - 1
    split_nodes = np.append(0, np.arange(MASK_SIZE - 2) * 2 + (1 if sign < 0 else 2))
    left, threshold = np.full(node_count, -1, np.int32), np.zeros(node_count, np.float32)
    left[split_nodes], threshold[split_nodes] = (
        np.arange(MASK_SIZE - 1) * 2 + 1,
        sign * (np.arange(MASK_SIZE - 1) + 0.5),
    )
    trees = KernelTrees(np.zeros(1, np.int32), np.minimum(left, 0), threshold, left, np.arange(float(node_count)))
    X = sign * np.arange(MASK_SIZE, dtype=np.float32)[:, None]
    (totals,) = traverse_bitsets([trees], X)
    assert len(np.unique(totals)) == MASK_SIZE
    np.testing.assert_array_equal(totals, sum_leaf_values(trees, X))
