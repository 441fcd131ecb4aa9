"""Penalized piecewise-linear regression with a knot at zero, since both high and low values can raise risk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.jit import compile_kernel
from ehrlab.core.schema import FINITE, FiniteArray
from ehrlab.models.ensemble.lbfgs import minimize_convex
from ehrlab.models.ensemble.losses import LossFunction
from ehrlab.models.matrix_operations import compute_linear_predictor
from ehrlab.storage import register_serializable

# multiplied by the square root of the event count, the scale of the gradient's noise
PENALTY_STRENGTHS = (6, 3, 2, 1.4, 1, 0.7, 0.5, 0.3, 0.15)
_HUBER_DELTA = 0.01
_TOLERANCE = 1e-5  # the relative decrease of the objective at which a fit stops


@register_serializable(
    "blend-member.piecewise-linear",
    slopes=FiniteArray("features"),
    absolute_slopes=FiniteArray("features"),
    intercept=FINITE,
)
@dataclass(frozen=True, eq=False)
class PiecewiseLinearModel:
    """The model ``intercept + x · slopes + |x| · absolute_slopes``."""

    slopes: Floats
    absolute_slopes: Floats
    intercept: float

    def predict_raw(self, X: Floats) -> Floats:
        return self.intercept + compute_linear_predictor(self._compute_terms(X), np.ones(len(self.slopes)))

    def compute_attributions(self, X: Floats, background: Floats) -> Floats:
        return self._compute_terms(X) - self._compute_terms(background).mean(axis=0)

    def _compute_terms(self, X: Floats) -> Floats:
        return X * self.slopes + np.abs(X) * self.absolute_slopes


def iter_regression_path(X: Floats, loss_function: LossFunction, seed: int) -> Iterator[PiecewiseLinearModel]:
    """Yield the model at each of ``PENALTY_STRENGTHS``, with the penalty ``sum(sqrt(beta² + _HUBER_DELTA²))``.

    This pseudo-Huber penalty is a ridge on small coefficients, which spreads an effect over a variable's summaries, and
    a lasso on large ones, which shrinks a strong effect little.
    """
    return _iter_fits(X, loss_function, PENALTY_STRENGTHS, np.ones(len(X), bool), np.ones(X.shape[1], bool))


def iter_regression_outputs(X: Floats, loss_function: LossFunction, seed: int, X_test: Floats) -> Iterator[Floats]:
    """Yield the raw predictions of ``iter_regression_path`` for ``X_test``."""
    return (compute_training_output(model, X_test) for model in iter_regression_path(X, loss_function, seed))


def fit_regression(
    X: Floats,
    loss_function: LossFunction,
    strength: float,
    row_mask: Bools | None = None,
    column_mask: Bools | None = None,
) -> PiecewiseLinearModel:
    """Fit at one penalty ``strength``, on the rows and columns in the masks. By default, those are all."""
    row_mask = np.ones(len(X), bool) if row_mask is None else row_mask
    column_mask = np.ones(X.shape[1], bool) if column_mask is None else column_mask
    return next(_iter_fits(X, loss_function, [strength], row_mask, column_mask))


def compute_training_output(model: PiecewiseLinearModel, X: Floats) -> Floats:
    """Return ``model.predict_raw(X)`` in single precision, which is faster and needs no copy of a float32 ``X``."""
    beta = np.array([model.slopes, model.absolute_slopes], np.float32)
    return _multiply_rows(np.require(X, np.float32, ["C", "W"]), np.arange(len(X)), beta, model.intercept)


def _iter_fits(
    X: Floats, loss_function: LossFunction, strengths: Sequence[float], row_mask: Bools, column_mask: Bools
) -> Iterator[PiecewiseLinearModel]:
    X, rows = np.require(X, np.float32, ["C", "W"]), np.flatnonzero(row_mask)
    mean, is_free = _sum_rows(X, rows, np.full(len(rows), 1 / len(rows))), np.tile(column_mask, 2)

    def predict_raw(beta: Floats) -> Floats:
        return _multiply_rows(X, rows, beta[1:].astype(np.float32).reshape(2, -1), beta[0] - mean @ beta[1:])

    def compute_objective(penalty: float, beta: Floats) -> tuple[float, Floats]:
        loss, residuals, _ = loss_function.compute_derivatives(predict_raw(beta))
        sums, gradient = _sum_rows(X, rows, residuals), np.empty(len(beta))
        return loss + _add_penalty(beta, penalty, sums, residuals, mean, is_free, gradient), gradient

    beta = np.append(loss_function.initial_prediction, np.zeros(len(mean)))
    for strength in strengths:
        penalty = strength * max(loss_function.event_count, 1) ** 0.5
        beta = minimize_convex(partial(compute_objective, penalty), beta, tolerance=_TOLERANCE)
        slopes, absolute_slopes = beta[1:].reshape(2, -1)
        yield PiecewiseLinearModel(
            slopes, absolute_slopes, float(beta[0] - mean @ beta[1:]) + loss_function.compute_offset(predict_raw(beta))
        )


@compile_kernel(reference_counting=False, c_wrapper=False, fastmath={"reassoc"})
def _add_penalty(
    beta: Floats, penalty: float, sums: Floats, residuals: Floats, mean: Floats, is_free: Bools, gradient: Floats
) -> float:
    """Fill ``gradient`` from the ``_sum_rows`` of ``residuals``, for centered terms, and return the penalty term."""
    total = penalty_sum = 0.0
    for row in range(len(residuals)):
        total += residuals[row]
    gradient[0] = -total
    for term in range(len(sums)):
        magnitude = np.sqrt(beta[term + 1] ** 2 + _HUBER_DELTA**2)
        gradient[term + 1] = penalty * beta[term + 1] / magnitude - is_free[term] * (sums[term] - total * mean[term])
        penalty_sum += magnitude - _HUBER_DELTA
    return penalty * penalty_sum


@compile_kernel(fastmath={"reassoc", "contract"})
def _multiply_rows(X: Floats, rows: Ints, beta: Floats, intercept: float) -> Floats:
    """Return ``intercept + X[rows] @ beta[0] + abs(X[rows]) @ beta[1]``, without copying ``X``."""
    output = np.empty(len(rows))
    for position in range(len(rows)):
        row, total = X[rows[position]], np.float32(0)
        for column in range(len(row)):
            total += row[column] * beta[0, column] + abs(row[column]) * beta[1, column]
        output[position] = intercept + total
    return output


@compile_kernel(fastmath={"contract"})
def _sum_rows(X: Floats, rows: Ints, weights: Floats) -> Floats:
    """Return ``weights @ X[rows]`` followed by ``weights @ abs(X[rows])``, without copying ``X``."""
    sums, absolute_sums = np.zeros(X.shape[1], np.float32), np.zeros(X.shape[1], np.float32)
    for position in range(len(rows)):
        row, weight = X[rows[position]], np.float32(weights[position])
        for column in range(len(row)):
            sums[column] += weight * row[column]
            absolute_sums[column] += weight * abs(row[column])
    return np.concatenate((sums, absolute_sums)).astype(np.float64)
