"""Coordinate descent for the lasso, and the logistic lasso path on dense or sparse columns.

scikit-learn's solvers share one random generator between threads, and input validation dominates their small fits.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.special import logit

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.jit import compile_kernel
from ehrlab.models.model_selection import cross_validate_path, has_stopped_improving

_MAX_ITERATIONS, _MAX_HALVINGS, _MAX_SWEEPS, _MAX_QUADRATIC_SWEEPS = 200, 30, 30, 1000
_MIN_CANDIDATE_COUNT = 50  # a step may add this many columns to the working set, or as many as are active


def compute_max_penalty(columns: Floats, y: Floats) -> float:
    """Return the smallest penalty at which every coefficient is zero."""
    return float(np.abs(columns @ (y - y.mean())).max() / len(y))


def iter_lasso_path(
    columns: Any, y: Floats, penalties: Floats, *, weights: Floats | None = None, tolerance: float = 0.01
) -> Iterator[tuple[float, Floats]]:
    """Yield the logistic lasso's solution at each penalty, warm-started from the previous one.

    The objective is ``weighted mean deviance / 2 + penalty * |beta|``. Each iteration is a proximal Newton step on the
    active columns and those with the largest KKT violations.

    Parameters
    ----------
    columns
        Shape (features, rows). A sparse matrix stays sparse.
    y, weights
        The 0/1 labels and optional sample weights.
    penalties
        In decreasing order.
    tolerance
        A fit ends when no KKT violation exceeds ``tolerance * penalty``, or when a step lowers the objective by a
        fraction below ``tolerance / 1000``, as happens with nearly collinear columns.

    Yields
    ------
    The intercept and the coefficients.
    """
    if sparse.issparse(columns):
        columns = sparse.csr_array(columns, dtype=np.float64)
        layout = (columns.data, columns.indices.astype(np.uint32), columns.indptr.astype(np.int64))
    else:
        columns = np.ascontiguousarray(columns, np.float64)
        layout = _build_dense_layout(columns)
    row_weights = np.full(len(y), 1 / len(y)) if weights is None else np.asarray(weights / weights.sum(), np.float64)
    beta, intercept = np.zeros(columns.shape[0]), float(logit(np.clip(row_weights @ y, 1e-9, 1 - 1e-9)))
    y, log_odds = np.ascontiguousarray(y, np.float64), np.full(len(y), intercept)
    for penalty in map(float, penalties):
        intercept = _fit_logistic_lasso(*layout, y, row_weights, beta, log_odds, intercept, penalty, float(tolerance))
        yield intercept, beta.copy()


class Deviance(NamedTuple):
    """Half the out-of-fold binomial deviance per row."""

    mean: float
    standard_error: float


def cross_validate_deviance(
    columns: Floats, y: Floats, penalties: Floats, folds: Ints, *, n_iter_no_change: int
) -> list[Deviance]:
    """Cross-validate the logistic lasso on dense ``columns``, until ``n_iter_no_change`` penalties follow the best."""
    test_masks = [folds == fold for fold in np.unique(folds)]
    test_matrices = [columns.compress(mask, axis=1).T for mask in test_masks]
    y_test = np.concatenate([y[mask] for mask in test_masks])

    def compute_deviance(fits: Sequence[tuple[float, Floats]]) -> Deviance:
        log_odds = predict_out_of_fold(fits, test_matrices)
        losses = np.logaddexp(0, log_odds) - y_test * log_odds
        mean = float(losses.sum()) / len(y)
        deviations = losses - mean  # np.std's overhead is measurable in a small fit
        return Deviance(mean, float(deviations @ deviations) ** 0.5 / len(y))

    return cross_validate_path(
        [iter_lasso_path(columns.compress(~mask, axis=1), y[~mask], penalties) for mask in test_masks],
        compute_deviance,
        lambda deviances: has_stopped_improving([deviance.mean for deviance in deviances], n_iter_no_change),
    )


def predict_out_of_fold(fits: Sequence[tuple[float, Floats]], test_matrices: Sequence[Any]) -> Floats:
    """Concatenate the log-odds that each fold's (intercept, coefficients) give to that fold's test rows."""
    return np.concatenate([intercept + X @ beta for (intercept, beta), X in zip(fits, test_matrices, strict=True)])


def solve_quadratic_lasso(
    cholesky_factor: Floats, gradient: Floats, start: Floats, penalty: float, tolerance: float
) -> Floats:
    """Minimize ``d' L L' d / 2 - gradient · d + penalty * |start + d|`` over ``d``, and return ``start + d``.

    ``L`` is ``cholesky_factor``, the lower factor of the Hessian. Its rows replace the data columns, so the cost of a
    sweep is independent of the sample size.
    """
    size, solution = len(start), start.copy()
    residual = linalg.solve_triangular(cholesky_factor, gradient, lower=True, check_finite=False)
    _run_coordinate_descent(
        *_build_dense_layout(cholesky_factor),
        np.arange(size),
        np.ones(size),
        residual,
        solution,
        penalty,
        tolerance,
        False,
        _MAX_QUADRATIC_SWEEPS,
    )
    return solution


def combine_active_columns(columns: Floats, beta: Floats) -> Floats:
    """Return ``beta @ columns`` for dense ``columns``, reading only those with a nonzero coefficient."""
    active, totals = np.flatnonzero(beta), np.zeros(columns.shape[1])
    _add_columns(*_build_dense_layout(columns), active, beta[active], totals)
    return totals


def _build_dense_layout(columns: Floats) -> tuple[Floats, Ints, Ints]:
    """Return the (data, indices, indptr) arrays that the kernels take. Empty indices mark dense columns."""
    return columns.ravel(), np.empty(0, np.uint32), np.arange(len(columns) + 1) * columns.shape[1]


@compile_kernel(fastmath=True, reference_counting=False)
def _add_columns(values: Floats, rows: Ints, starts: Ints, working_set: Ints, beta: Floats, totals: Floats) -> None:
    for index in range(len(working_set)):
        span = slice(starts[working_set[index]], starts[working_set[index] + 1])
        column, row_indices = values[span], rows[span]
        for entry in range(len(column)):
            totals[row_indices[entry] if len(row_indices) else np.uint64(entry)] += beta[index] * column[entry]


@compile_kernel(fastmath=True, reference_counting=False)
def _compute_dot_product(values: Floats, rows: Ints, vector: Floats) -> float:
    total = 0.0
    if len(rows):
        for index in range(len(values)):
            total += values[index] * vector[rows[index]]
    else:
        for index in range(len(values)):
            total += values[index] * vector[index]
    return total


@compile_kernel(fastmath=True)
def _run_coordinate_descent(
    values: Floats, rows: Ints, starts: Ints, working_set: Ints, weights: Floats, residual: Floats, beta: Floats,
    penalty: float, tolerance: float, has_intercept: bool, max_sweeps: int,
) -> float:  # fmt: skip
    """Solve one weighted least-squares lasso in place, and return the change in the intercept.

    ``rows`` is empty for dense columns. The intercept is updated with each coefficient, which centers the columns
    implicitly and preserves their sparsity.
    """
    total, shift = 0.0, 0.0
    for row in range(len(weights)):
        total += weights[row]
        shift += residual[row]
    inverse_total = 1 / total if has_intercept else 0.0
    shift *= inverse_total
    sums, curvature, is_full_sweep = np.zeros(len(working_set)), np.zeros(len(working_set)), True
    for sweep in range(max_sweeps):
        max_change = 0.0
        for index in range(len(working_set)):
            if not is_full_sweep and beta[index] == 0:
                continue
            span = slice(starts[working_set[index]], starts[working_set[index] + 1])
            column, row_indices = values[span], rows[span]
            if sweep == 0:
                sums[index], squares = _compute_dot_product(column, row_indices, weights), 0.0
                for entry in range(len(column)):
                    squares += (
                        column[entry] ** 2 * weights[row_indices[entry] if len(row_indices) else np.uint64(entry)]
                    )
                curvature[index] = max(squares - sums[index] ** 2 * inverse_total, 1e-12 * squares + 1e-30)
            partial_correlation = (
                _compute_dot_product(column, row_indices, residual)
                - shift * sums[index]
                + curvature[index] * beta[index]
            )
            step = (max(partial_correlation - penalty, 0.0) + min(partial_correlation + penalty, 0.0)) / curvature[
                index
            ] - beta[index]
            if step == 0:
                continue
            beta[index] += step
            shift -= step * sums[index] * inverse_total
            max_change = max(max_change, abs(step) * curvature[index])
            if len(row_indices):
                for entry in range(len(column)):
                    residual[row_indices[entry]] -= step * column[entry] * weights[row_indices[entry]]
            else:
                for entry in range(len(column)):
                    residual[entry] -= step * column[entry] * weights[entry]
        # Iterate on the active columns until convergence, then verify with a full sweep.
        if max_change < tolerance and is_full_sweep:
            break
        is_full_sweep = max_change < tolerance
    return shift


@compile_kernel(reference_counting=False)
def _compute_logistic_objective(y: Floats, weights: Floats, log_odds: Floats, beta: Floats, penalty: float) -> float:
    total = 0.0
    for row in range(len(y)):
        value = log_odds[row]
        total += weights[row] * (max(value, 0.0) - y[row] * value + np.log1p(np.exp(-abs(value))))
    for coefficient in beta:
        total += penalty * abs(coefficient)
    return total


@compile_kernel(reference_counting=False)
def _select_working_set(gradient: Floats, beta: Floats, penalty: float, working_set: Ints) -> tuple[int, int, float]:
    """Fill ``working_set`` with the active columns, then the candidates by decreasing KKT violation.

    Returns the number of active columns, the number of candidates, and the largest violation of any column.
    """
    active_count, max_violation = 0, 0.0
    for column in range(len(beta)):
        if beta[column] != 0:
            working_set[active_count], active_count = column, active_count + 1
            max_violation = max(max_violation, abs(gradient[column] - np.copysign(penalty, beta[column])))
    size, capacity = active_count, active_count + max(_MIN_CANDIDATE_COUNT, active_count)
    for column in range(len(beta)):
        magnitude = abs(gradient[column])
        if beta[column] == 0 and magnitude > (penalty if size < capacity else abs(gradient[working_set[size - 1]])):
            max_violation, size = max(max_violation, magnitude - penalty), min(size + 1, capacity)
            index = size - 1  # an insertion sort, which drops the last candidate at capacity
            while index > active_count and abs(gradient[working_set[index - 1]]) < magnitude:
                working_set[index], index = working_set[index - 1], index - 1
            working_set[index] = column
    return active_count, size - active_count, max_violation


@compile_kernel
def _fit_logistic_lasso(
    values: Floats, rows: Ints, starts: Ints, y: Floats, weights: Floats, beta: Floats, log_odds: Floats,
    intercept: float, penalty: float, tolerance: float,
) -> float:  # fmt: skip
    """Update ``beta`` and ``log_odds`` in place to the solution at ``penalty``, and return its intercept."""
    residual, curvature = np.zeros(len(y)), np.zeros(len(y))
    gradient, coefficients, column_indices = np.zeros(len(beta)), np.zeros(len(beta)), np.zeros(len(beta), np.int64)
    objective = _compute_logistic_objective(y, weights, log_odds, beta, penalty)
    for _ in range(_MAX_ITERATIONS):
        intercept_gradient = 0.0
        for row in range(len(y)):
            probability = 1 / (1 + np.exp(-log_odds[row]))
            residual[row] = weights[row] * (y[row] - probability)
            curvature[row] = weights[row] * max(probability * (1 - probability), 1e-10)
            intercept_gradient += residual[row]
        for column in range(len(beta)):
            span = slice(starts[column], starts[column + 1])
            gradient[column] = _compute_dot_product(values[span], rows[span], residual)
        active_count, candidate_count, max_violation = _select_working_set(gradient, beta, penalty, column_indices)
        max_violation = max(max_violation, abs(intercept_gradient))
        if max_violation <= tolerance * penalty:
            break
        working_set = column_indices[: active_count + candidate_count]
        trial = coefficients[: len(working_set)]
        for index in range(len(working_set)):
            trial[index] = beta[working_set[index]]
        # The casts avoid a second compilation of the callee, specialized for literal arguments.
        shift = _run_coordinate_descent(
            values, rows, starts, working_set, curvature, residual, trial, penalty, max_violation / 10,
            np.bool_(True), np.int64(_MAX_SWEEPS),
        )  # fmt: skip
        previous_objective = objective
        for halving_count in range(_MAX_HALVINGS):
            if halving_count:
                shift /= 2
                for index in range(len(working_set)):
                    trial[index] = (beta[working_set[index]] + trial[index]) / 2
            for row in range(len(y)):
                log_odds[row] = intercept + shift
            _add_columns(values, rows, starts, working_set, trial, log_odds)
            objective = _compute_logistic_objective(y, weights, log_odds, trial, penalty)
            if objective <= previous_objective * (1 + 1e-12):
                break
        intercept += shift
        for index in range(len(working_set)):
            beta[working_set[index]] = trial[index]
        if 1 - objective / previous_objective < tolerance / 1000 and candidate_count < _MIN_CANDIDATE_COUNT:
            break
    return intercept
