"""The random survival forest."""

import math
from typing import Any, Self

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ehrlab.core.arrays import Floats
from ehrlab.core.schema import FloatArray, Instance
from ehrlab.models.forest.binned_matrix import build_binned_matrix
from ehrlab.models.forest.binning import bin_rows
from ehrlab.models.forest.bootstrap import make_bag, split_tree_range
from ehrlab.models.forest.intrinsics import map_in_threads
from ehrlab.models.forest.log_rank import make_log_rank_criterion
from ehrlab.models.forest.nelson_aalen import compute_hazard_increments, make_hazard_trees, predict_cumulative_hazard
from ehrlab.models.forest.parameter_validation import FOREST_FIELDS, resolve_tree_limits, validate_integer
from ehrlab.models.forest.row_access import to_canonical_matrix
from ehrlab.models.forest.tree_arrays import Trees, concatenate_trees, predict_mean_leaf_value
from ehrlab.models.forest.tree_builder import build_trees
from ehrlab.models.forest.tree_shap import compute_interventional_shap
from ehrlab.models.linear.partial_likelihood import split_survival_outcome
from ehrlab.storage import register_serializable


@register_serializable(
    "survival.forest",
    **FOREST_FIELDS,
    event_times_=FloatArray("times", allow_empty=False),
    hazard_increments_=Instance("hazard-jumps", nodes="nodes", times="times"),
)
class SurvivalForest(BaseEstimator):
    """Random survival forest: log-rank trees on bootstrap samples, averaging their leaves' Nelson-Aalen hazards.

    A patient censored at an event time is in the risk set at that time.

    Parameters
    ----------
    n_estimators : int, default=500
        Number of trees.
    n_jobs : int or None, default=None
        Number of threads. The fitted forest does not depend on it.
    random_state : int, RandomState instance or None, default=None
        Source of the per-tree seeds.
    max_depth : int or None, default=None
        Maximum depth of a tree. None means unlimited.
    min_samples_split : int or float, default=2
        Minimum number of distinct rows needed to split a node. A float is a fraction of the rows.
    min_samples_leaf : int or float, default=15
        Minimum number of distinct rows in a leaf. A float is a fraction of the rows.
    max_features : {"sqrt", "log2"}, int, float or None, default="sqrt"
        Number of candidate features per split, as in ``ForestClassifier``, except that ``"sqrt"`` rounds up.

    Attributes
    ----------
    event_times_ : ndarray of shape (n_times,)
        The sorted distinct event times of the training data.
    n_features_in_ : int
        Number of features seen in ``fit``.
    trees_ : Trees
        The fitted trees.
    seeds_ : ndarray of shape (n_estimators,)
        The seed of each tree.
    hazard_increments_ : HazardIncrements
        The increments of each leaf's cumulative hazard.
    """

    def __init__(
        self,
        n_estimators: int = 500,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        *,
        max_depth: int | None = None,
        min_samples_split: float = 2,
        min_samples_leaf: float = 15,
        max_features: str | float | None = "sqrt",
    ) -> None:
        self.n_estimators = n_estimators
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features

    def fit(self, X: Any, y: Any) -> Self:
        """Build the forest.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Dense training data without missing values, converted to float32.
        y : array-like of shape (n_samples, 2)
            Duration and event indicator.

        Returns
        -------
        self : SurvivalForest
            The fitted estimator.
        """
        X, y = validate_data(self, X, y, dtype=np.float32, multi_output=True)
        duration, event = split_survival_outcome(y)
        n_trees = validate_integer("n_estimators", self.n_estimators, 1)
        limits = resolve_tree_limits(self, *X.shape)
        if self.max_features == "sqrt":
            limits = limits._replace(max_features=math.ceil(math.sqrt(X.shape[1])))
        self.seeds_ = check_random_state(self.random_state).randint(2**63 - 1, size=n_trees, dtype=np.int64)
        self.event_times_ = np.unique(duration[event])

        order, rows = np.lexsort((~event, duration)), np.arange(len(X))
        X, event, time_ranks = to_canonical_matrix(X[order]), event[order], self._count_event_times(duration[order])
        columns, bag = build_binned_matrix(bin_rows(X, rows), only_bytes=True), make_bag(rows, np.ones(len(X)), len(X))

        def build_batch(tree_slice: slice) -> Trees:
            return build_trees(
                columns, make_log_rank_criterion(event, time_ranks), bag, limits, self.seeds_[tree_slice]
            )

        n_threads = effective_n_jobs(self.n_jobs)
        self.trees_ = concatenate_trees(
            map_in_threads(build_batch, split_tree_range(n_trees, min(n_trees, n_threads)), n_threads)
        )
        self.hazard_increments_ = compute_hazard_increments(
            self.trees_, self.seeds_, bag, X, event, time_ranks, n_threads
        )
        return self

    def predict(self, X: Any) -> Floats:
        """Predict risk scores.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Input rows.

        Returns
        -------
        scores : ndarray of shape (n_samples,)
            The cumulative hazard averaged over ``event_times_``. Higher means higher risk.
        """
        X = self._validate_input(X)
        return predict_mean_leaf_value(self.trees_, X, effective_n_jobs(self.n_jobs))

    def cumulative_hazard(self, X: Any) -> Floats:
        """Predict the cumulative hazard function, ``-log S(t | x)``.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Input rows.

        Returns
        -------
        hazards : ndarray of shape (n_samples, n_times)
            The cumulative hazard at each of ``event_times_``.
        """
        X = self._validate_input(X)
        return predict_cumulative_hazard(
            self.trees_, self.hazard_increments_, len(self.event_times_), X, effective_n_jobs(self.n_jobs)
        )

    def event_probability(self, X: Any, time: float) -> Floats:
        """Predict the probability of the event at or before ``time``.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Input rows.
        time : float
            Prediction horizon, in the unit of the training durations.

        Returns
        -------
        probabilities : ndarray of shape (n_samples,)
            ``1 - S(time | x)``.
        """
        X = self._validate_input(X)
        return -np.expm1(-predict_mean_leaf_value(self._make_trees_at_time(time), X, effective_n_jobs(self.n_jobs)))

    def hazard_shap_values(self, X: Any, background: Any, time: float) -> tuple[Floats, float]:
        """Compute exact interventional SHAP values of the cumulative hazard at ``time``.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows to explain.
        background : array-like of shape (n_background, n_features)
            Reference rows.
        time : float
            Prediction horizon, in the unit of the training durations.

        Returns
        -------
        values : ndarray of shape (n_samples, n_features)
            A row's values sum to its cumulative hazard minus ``base_value``.
        base_value : float
            Mean cumulative hazard over ``background``.
        """
        X = self._validate_input(X)
        background = self._validate_input(background)
        n_threads = effective_n_jobs(self.n_jobs)
        trees = self._make_trees_at_time(time)
        return compute_interventional_shap(trees, X, background, n_threads), float(
            predict_mean_leaf_value(trees, background, 1).mean()
        )

    @property
    def resolution(self) -> float:
        """The mean hazard that one event in one tree contributes. A predicted probability of 0 means less than this."""
        return (
            float(self.hazard_increments_.increment.mean()) / len(self.seeds_)
            if len(self.hazard_increments_.increment)
            else 1e-6
        )

    def _count_event_times(self, time: Any) -> Any:
        """Return the number of ``event_times_`` at or before ``time``."""
        return np.searchsorted(self.event_times_, time, side="right")

    def _make_trees_at_time(self, time: float) -> Trees:
        return make_hazard_trees(self.trees_, self.hazard_increments_, int(self._count_event_times(time)))

    def _validate_input(self, X: Any) -> Floats:
        check_is_fitted(self, "trees_")
        X = to_canonical_matrix(validate_data(self, X, dtype=np.float32, reset=False))
        self.trees_.check_feature_count(X.shape[1])
        return X
