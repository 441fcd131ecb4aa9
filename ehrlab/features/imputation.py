"""Imputation of missing values by ridge regression on the other variables, or by nearest neighbors."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg

from ehrlab.core.arrays import Bools, Floats, Ints, make_batch_slices
from ehrlab.core.jit import compile_kernel
from ehrlab.core.schema import FiniteArray, FloatArray, IndexArray, Instance, ListOf, Nullable, Sizes, check_invariant
from ehrlab.features.column_operations import fill_and_clip
from ehrlab.features.neighbor_votes import fill_categories
from ehrlab.features.pipeline import Feature
from ehrlab.features.preprocessing import MedianImputer, Standardizer, Winsorizer
from ehrlab.features.tabular import TableFeatures
from ehrlab.sampling.sample import Sample
from ehrlab.storage import register_serializable

_RIDGE_PENALTY = 10.0  # in units of rows, so estimates of a rarely measured variable shrink to its mean
# With more variables than this, only some are regressors: a quarter as many as there are rows, within these limits.
MAX_UNSELECTED_VARIABLES, _REGRESSOR_COUNT_LIMITS = 400, (20, 200)
_MAX_SELECTION_ROWS = 500
_MIN_REGRESSOR_FREQUENCY = 0.05  # of the values that differ from the median
_MAX_SOLVER_CELLS = 50_000  # of the excluded rows of all the variables in one batch


@register_serializable(
    "step.regression-imputation",
    intercepts=FiniteArray("variables"),
    slopes=FiniteArray("regressors", "variables"),
    regressor_indices=Nullable(IndexArray("regressors", into="variables")),
    variable_indices=IndexArray("features", into="variables", minimum=-1),
    median_imputer=Instance("step.median-imputation", features="variables"),
    winsorizer=Instance("step.clipping", features="variables"),
    scaler=Instance("step.scaling", features="variables"),
)
@dataclass(frozen=True)
class RegressionImputer:
    """Impute each variable by ridge regression on the other variables.

    A variable is the mean of the columns that share a feature, and its estimate fills each of those columns. A missing
    feature of kind "change" is imputed as 0, since the estimate is the same in every time bin.

    Above ``MAX_UNSELECTED_VARIABLES``, the regressors are a subset, so that the size is linear in the variables.
    """

    variable_indices: Ints  # for each column; -1 for a feature of kind "change"
    median_imputer: MedianImputer
    winsorizer: Winsorizer
    scaler: Standardizer
    intercepts: Floats
    slopes: Floats
    regressor_indices: Ints | None = None  # among the variables; None for all of them

    @classmethod
    def fit(cls, matrix: Floats, features: list[Feature], *, skipped_columns: Ints | None = None) -> Self:
        """Fit to the training ``matrix``. The variables of ``skipped_columns`` are imputed by their median."""
        index_by_feature: dict[Feature, int] = {}
        variable_indices = np.array(
            [
                -1 if feature.kind == "change" else index_by_feature.setdefault(feature, len(index_by_feature))
                for feature in features
            ],
            int,
        )
        clipped = _compute_variable_means(matrix, variable_indices, len(index_by_feature))
        missing_mask, median_imputer = np.isnan(clipped), MedianImputer.fit(clipped)
        clipped = fill_and_clip(clipped, fill_values=median_imputer.medians, overwrite=True)
        winsorizer = Winsorizer.fit(clipped)
        clipped = winsorizer.transform(clipped, overwrite=True)
        scaler, is_incomplete = Standardizer.fit(clipped), missing_mask.any(axis=0) & ~missing_mask.all(axis=0)
        regressor_indices = None
        if len(index_by_feature) > MAX_UNSELECTED_VARIABLES:
            regressor_indices = _select_regressors(
                scaler.transform(clipped[:: -(-len(matrix) // _MAX_SELECTION_ROWS)]),
                is_incomplete,
                int(np.clip(len(matrix) // 4, *_REGRESSOR_COUNT_LIMITS)),
            )
        if skipped_columns is not None:
            is_incomplete[variable_indices[skipped_columns]] = False
        regressors = np.arange(len(index_by_feature)) if regressor_indices is None else regressor_indices
        slopes = np.zeros((len(regressors) + 1, len(index_by_feature)))
        slopes[-1] = median_imputer.medians
        # A variable's missingness indicator is constant in the rows where it is observed, so its ridge coefficient is
        # 0.
        if len(incomplete_indices := np.flatnonzero(is_incomplete)):
            scaled = (clipped.take(regressors, axis=1) - scaler.mean[regressors]) / scaler.sd[regressors]
            inputs = np.column_stack([scaled, np.ones(len(matrix))])
            excluded_masks = missing_mask.T[incomplete_indices]
            solver, targets = _RidgeSolver(inputs), (clipped.T[incomplete_indices] * ~excluded_masks) @ inputs
            for batch in solver.iter_batches(excluded_masks):
                # Adding a multiple of the second solution constrains a variable's coefficient on itself to 0.
                is_self = incomplete_indices[batch, None] == np.append(regressors, -1)
                solution, correction = np.unstack(
                    solver.solve(excluded_masks[batch], np.stack([targets[batch], is_self], axis=-1)), axis=-1
                )
                rows = np.flatnonzero(is_self.any(axis=1))
                solution[rows] -= correction[rows] * (solution[is_self] / correction[is_self])[:, None]
                slopes[:, incomplete_indices[batch]] = np.where(is_self, 0, solution).T
        return cls(variable_indices, median_imputer, winsorizer, scaler, slopes[-1], slopes[:-1], regressor_indices)

    @property
    def regressor_variables(self) -> Ints:
        return np.arange(len(self.intercepts)) if self.regressor_indices is None else self.regressor_indices

    def compute_regressors(self, matrix: Floats) -> Floats:
        """Return the standardized regressors, with the median in place of missing values."""
        indices = self.regressor_variables
        positions = np.full(len(self.intercepts) + 1, -1)  # the last is for the columns without a variable
        positions[indices] = np.arange(len(indices))
        values = fill_and_clip(
            _compute_variable_means(matrix, positions[self.variable_indices], len(indices)),
            fill_values=self.median_imputer.medians[indices],
            lower_bounds=self.winsorizer.lower_bounds[indices],
            upper_bounds=self.winsorizer.upper_bounds[indices],
            overwrite=True,
        )
        values -= self.scaler.mean[indices]
        values /= self.scaler.sd[indices]
        return values

    def transform(self, matrix: Floats) -> Floats:
        return self.impute_values(matrix, self.compute_regressors(matrix))

    def impute_values(self, matrix: Floats, regressors: Floats) -> Floats:
        """Return a copy of ``matrix`` without missing values, given its ``compute_regressors``."""
        filled = np.array(matrix, np.float64, order="C")
        limits = (self.winsorizer.lower_bounds, self.winsorizer.upper_bounds)
        slopes = self.slopes.T.copy()
        _impute_in_place(
            filled, self.variable_indices, regressors, self.intercepts, slopes, slopes.any(axis=1), *limits
        )
        return filled

    def validate_state(self, sizes: Sizes) -> None:
        sizes.bind("variables", max(self.variable_indices.tolist(), default=-1) + 1)
        sizes.bind("regressors", len(self.regressor_variables))


def _select_regressors(scaled: Floats, target_mask: Bools, max_count: int) -> Ints:
    """Select columns of ``scaled`` one at a time, each explaining the most remaining variance of the target columns.

    Without any target, all columns are targets. Return the sorted indices.
    """
    # A standardized rare level is an outlier in a few rows, and would seem to explain the other rare levels of those.
    is_common = (scaled != np.median(scaled, axis=0)).mean(axis=0) >= _MIN_REGRESSOR_FREQUENCY
    if is_common.any() and not is_common.all():
        return np.flatnonzero(is_common)[_select_regressors(scaled[:, is_common], target_mask[is_common], max_count)]
    targets = scaled[:, target_mask] if target_mask.any() else scaled
    gram, basis, selected = targets @ targets.T, np.zeros((max_count, len(scaled))), list[np.intp]()
    # Of each column's residual r: r' gram r, and r' r.
    explained, norms = np.einsum("ij,ij->j", gram @ scaled, scaled), np.einsum("ij,ij->j", scaled, scaled)
    while len(selected) < max_count and (is_candidate := norms > 1e-6 * len(scaled)).any():
        selected.append(np.argmax(np.divide(explained, norms, out=np.full(len(norms), -np.inf), where=is_candidate)))
        direction = scaled[:, selected[-1]] - basis @ scaled[:, selected[-1]] @ basis
        direction /= np.linalg.norm(direction)
        image = gram @ direction
        loadings, cross_terms = direction @ scaled, (image - basis @ image @ basis) @ scaled
        explained += loadings * (loadings * (direction @ image) - 2 * cross_terms)
        norms -= loadings**2
        basis[len(selected) - 1] = direction
    return np.sort(np.array(selected, np.int64))


class _RidgeSolver:
    """The normal equations of a ridge regression on ``inputs``, whose last column is the intercept's."""

    def __init__(self, inputs: Floats) -> None:
        self.inputs, self.penalty = inputs, np.diag(np.append(np.full(inputs.shape[1] - 1, _RIDGE_PENALTY), 0))
        self.gram = inputs.T @ inputs + self.penalty
        self.inverse = linalg.cho_solve(linalg.cho_factor(self.gram), np.eye(len(self.gram)))

    @cached_property
    def _projected_inputs(self) -> Floats:
        """``inputs`` times the inverse Gram matrix."""
        return self.inputs @ self.inverse

    def _is_update_faster(self, excluded_count: int) -> bool:
        return excluded_count < min(self.inputs.shape) / 2

    def iter_batches(self, excluded_masks: Bools) -> Iterator[Ints]:
        """Yield the indices of the rows of ``excluded_masks`` that one call of ``solve`` can take together."""
        counts = excluded_masks.sum(axis=1)
        for count in np.unique(counts).tolist():
            indices = np.flatnonzero(counts == count)
            size = max(_MAX_SOLVER_CELLS // (count * len(self.gram)), 1) if self._is_update_faster(count) else 1
            yield from (indices[batch] for batch in make_batch_slices(len(indices), size))

    def solve(self, excluded_masks: Bools, targets: Floats) -> Floats:
        """Solve for each matrix of ``targets`` without the rows in its mask. The masks exclude equally many rows.

        If few rows are excluded, the Woodbury identity updates the solution on all rows.
        """
        excluded_mask, excluded_count = excluded_masks[0], int(np.count_nonzero(excluded_masks[0]))
        if self._is_update_faster(excluded_count):
            rows = np.nonzero(excluded_masks)[1].reshape(-1, excluded_count)
            projected = self._projected_inputs[rows]
            capacitance = np.eye(excluded_count) - projected @ self.inputs[rows].mT
            return self.inverse @ targets + projected.mT @ np.linalg.solve(capacitance, projected @ targets)
        is_minority = excluded_count < len(excluded_mask) / 2
        subset = self.inputs[excluded_mask if is_minority else ~excluded_mask]
        gram = self.gram - subset.T @ subset if is_minority else self.penalty + subset.T @ subset
        return linalg.cho_solve(linalg.cho_factor(gram), targets[0])[None]


def _compute_variable_means(matrix: Floats, variable_indices: Ints, variable_count: int) -> Floats:
    """Average the columns of each variable, giving shape (rows, variables)."""
    means = np.zeros((len(matrix), variable_count))
    _accumulate_variable_means(
        np.ascontiguousarray(matrix, np.float64),
        variable_indices,
        1 / np.bincount(variable_indices + 1)[variable_indices + 1],
        means,
    )
    return means


@compile_kernel
def _accumulate_variable_means(matrix: Floats, variable_indices: Ints, weights: Floats, means: Floats) -> None:
    columns = np.flatnonzero(variable_indices >= 0).astype(np.uint64)
    for row in range(len(matrix)):
        for column in columns:
            means[row, np.uint64(variable_indices[column])] += matrix[row, column] * weights[column]


@compile_kernel
def _impute_in_place(
    matrix: Floats,
    variable_indices: Ints,
    inputs: Floats,
    intercepts: Floats,
    slopes: Floats,
    has_slopes: Bools,
    lower_bounds: Floats,
    upper_bounds: Floats,
) -> None:
    """Impute the NaN entries of ``matrix`` in place. The summation order is fixed, so results are batch-independent."""
    estimates, cached_row = np.zeros(len(intercepts)), np.full(len(intercepts), -1)
    for row in range(len(matrix)):
        for column in range(len(variable_indices)):
            if not np.isnan(matrix[row, column]):
                continue
            variable = variable_indices[column]
            if variable >= 0 and cached_row[variable] != row:
                total = 0.0
                for other in range(inputs.shape[1] if has_slopes[variable] else 0):
                    total += inputs[row, other] * slopes[variable, other]
                estimates[variable], cached_row[variable] = (
                    min(max(intercepts[variable] + total, lower_bounds[variable]), upper_bounds[variable]),
                    row,
                )
            matrix[row, column] = estimates[variable] if variable >= 0 else 0


_MAX_DONORS = 1000


@register_serializable("block.table-with-missing", table=Instance("block.table"))
@dataclass(frozen=True)
class NullableTableFeatures:
    """The patient table's features, with NaN instead of 0 in every indicator of a missing category."""

    table: TableFeatures

    @property
    def features(self) -> list[Feature]:
        return self.table.features

    def extract_values(self, sample: Sample) -> Floats:
        return self.table.extract_values(sample, missing_level=np.nan)

    def find_categorical_columns(self, matrix: Floats) -> list[Ints]:
        """Return the column indices of each categorical or binary variable in ``matrix``, which starts with this
        table."""
        columns_by_name: dict[str, list[int]] = {}
        values = matrix[:, : len(self.table.sources)]
        is_binary = ((values == 0) | (values == 1) | np.isnan(values)).all(axis=0)
        for column_index, (name, encoding, _) in enumerate(self.table.sources):
            if encoding != "missing" and is_binary[column_index]:
                columns_by_name.setdefault(name, []).append(column_index)
        return [np.array(columns) for columns in columns_by_name.values()]


@register_serializable(
    "step.neighbor-imputation",
    regression=Instance("step.regression-imputation", features="features", regressors="regressors"),
    donors=FloatArray("donors", "regressors"),
    donor_values=FloatArray("donors", "answer_columns"),
    categories=ListOf(IndexArray(None, into="answer_columns", allow_empty=False)),
)
@dataclass(frozen=True)
class NearestNeighborImputer:
    """Impute ``categories`` by the mode among the nearest training rows, and all other columns by ``regression``.

    Distance is Euclidean over the regression's standardized inputs, excluding the imputed variable. Donors tied with
    the fifth nearest also vote, and a tied vote goes to the more frequent level.
    """

    regression: RegressionImputer
    categories: list[Ints]
    donors: Floats  # the donors' standardized inputs
    donor_values: Floats  # the donors' leading columns, which include ``categories``

    @classmethod
    def fit(cls, matrix: Floats, features: list[Feature], categories: list[Ints]) -> Self:
        width = max((columns.max() + 1 for columns in categories), default=0)
        donors = matrix[:: -(-len(matrix) // _MAX_DONORS)] if categories else matrix[:0]
        voted_columns = [columns for columns in categories if not np.isnan(donors[:, columns[0]]).all()]
        regression = RegressionImputer.fit(
            matrix, features, skipped_columns=np.concatenate(voted_columns) if voted_columns else None
        )
        return cls(
            regression, categories, regression.compute_regressors(donors).astype(np.float32), donors[:, :width].copy()
        )

    def transform(self, matrix: Floats) -> Floats:
        regression, regressors = self.regression, self.regression.compute_regressors(matrix)
        filled = regression.impute_values(matrix, regressors)
        if len(self.donors) and np.isnan(matrix.take([columns[0] for columns in self.categories], axis=1)).any():
            owners = np.full(len(regression.intercepts), -1)
            for category, columns in enumerate(self.categories):
                owners[regression.variable_indices[columns]] = category
            fill_categories(
                filled,
                matrix,
                regressors,
                defaults=regression.compute_regressors(np.full((1, matrix.shape[1]), np.nan))[0],
                points=self.donors,
                values=self.donor_values,
                categories=self.categories,
                owners=owners[regression.regressor_variables],
            )
        return filled

    def validate_state(self, sizes: Sizes) -> None:
        check_invariant(sizes["answer_columns"] <= sizes["features"], "answers has more columns than the input")
