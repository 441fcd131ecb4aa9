"""A binary classification training set, binned once and shared by all bags and trees."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.models.forest.binned_matrix import BinnedMatrix, build_binned_matrix
from ehrlab.models.forest.binning import bin_rows
from ehrlab.models.forest.bootstrap import Bag, make_bag
from ehrlab.models.forest.gini import make_gini_criterion
from ehrlab.models.forest.histograms import MAX_ROWS
from ehrlab.models.forest.row_access import Matrix
from ehrlab.models.forest.tree_arrays import Trees
from ehrlab.models.forest.tree_builder import TreeLimits, build_trees

# A bag this many times smaller than the training set is faster on a compact copy. The trees are identical.
_COMPACT_COPY_RATIO = 4


@dataclass(frozen=True, eq=False)
class BagSampler:
    """Builds bags from the labels, sample weights and class weights."""

    is_case: Bools
    weights: Floats
    class_weight: Any  # None, "balanced", "balanced_subsample", or the two classes' weights
    bootstrap: bool

    def drop_zero_weight_rows(self, row_indices: Ints) -> Ints:
        """Return the elements of ``row_indices`` whose sample weight and class weight are both positive."""
        weights = self.weights[row_indices]
        if isinstance(self.class_weight, np.ndarray):
            weights = weights * self.class_weight[self.is_case[row_indices].astype(np.intp)]
        return row_indices[weights > 0]

    def build_bag(self, row_indices: Ints) -> Bag:
        """Build a ``Bag`` of ``row_indices``, controls first. Repeats of a row are merged by summing their weights."""
        row_indices = self.drop_zero_weight_rows(row_indices)
        rows, repeats = np.unique(row_indices, return_counts=True)
        order = np.argsort(self.is_case[rows], kind="stable")
        rows, label = rows[order], self.is_case[rows[order]].astype(np.intp)
        weights = repeats[order] * self.weights[rows]
        if isinstance(self.class_weight, np.ndarray):
            weights *= self.class_weight[label]
        elif self.class_weight == "balanced":
            weights /= np.bincount(label, weights)[label]
        return make_bag(rows, weights, len(row_indices) if self.bootstrap else 0)


class TrainingSet:
    """The binned rows of ``X`` that occur in any of ``bags``. Thread-safe."""

    def __init__(self, X: Matrix, sampler: BagSampler, bags: Ints) -> None:
        rows = sampler.build_bag(bags.ravel()).rows
        if len(rows) > MAX_ROWS:
            raise ValueError(f"X must have at most {MAX_ROWS:,} rows of positive weight; got {len(rows):,}.")
        self.X, self.sampler = X, sampler
        self._binned_rows, self._n_rows = bin_rows(X, rows), len(rows)
        self._n_controls = int((~sampler.is_case[rows]).sum())
        self._binned_row_index = np.zeros(X.shape[0], np.uint32)
        self._binned_row_index[rows] = np.arange(len(rows))

    @cached_property
    def _columns(self) -> BinnedMatrix:
        return build_binned_matrix(self._binned_rows)

    def fit_trees(self, bag: Bag, limits: TreeLimits, seeds: Ints) -> Trees:
        class_weight = self.sampler.class_weight
        balance_classes = isinstance(class_weight, str) and class_weight == "balanced_subsample"
        n_controls, rows = self._n_controls, self._binned_row_index[bag.rows]
        if len(rows) * _COMPACT_COPY_RATIO < self._n_rows:
            columns = build_binned_matrix(self._binned_rows, rows)
            n_controls, rows = int((rows < n_controls).sum()), np.arange(len(rows), dtype=np.uint32)
        else:
            columns = self._columns
        criterion = make_gini_criterion(columns, n_controls, limits.max_features, balance_classes)
        return build_trees(columns, criterion, bag._replace(rows=rows), limits, seeds)
