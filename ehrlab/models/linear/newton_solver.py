"""Newton's method for a concave log-likelihood with a quadratic penalty, and cross-validation of a ridge penalty."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from scipy.linalg import lapack

from ehrlab.core.arrays import Bools, Floats, Ints

_MAX_ITERATIONS = 30
# Ridge penalties per event, on standardized columns, strongest first.
_RIDGE_GRID = (10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_MAX_PREDICTOR_DRIFT = 0.3  # approximately the standard deviation of the change in the linear predictor


class Likelihood(Protocol):
    """A log-likelihood as a function of the coefficients of standardized columns."""

    @property
    def penalized_mask(self) -> Bools: ...

    def compute_value(self, beta: Floats) -> float: ...

    def compute_gradient(self, beta: Floats) -> Floats: ...

    def compute_information(self, beta: Floats) -> Floats: ...


@dataclass
class _CachedInformationLikelihood:
    """A likelihood that reuses its information matrix while the linear predictor changes little.

    Newton's method converges to the same point. With hundreds of columns, the information matrix costs ten times as
    much as the rest of an iteration.
    """

    exact: Likelihood
    event_count: float
    cached: tuple[Floats, Floats] | None = None

    @property
    def penalized_mask(self) -> Bools:
        return self.exact.penalized_mask

    def compute_value(self, beta: Floats) -> float:
        return self.exact.compute_value(beta)

    def compute_gradient(self, beta: Floats) -> Floats:
        return self.exact.compute_gradient(beta)

    def compute_information(self, beta: Floats) -> Floats:
        if (
            self.cached is None
            or (change := beta - self.cached[0]) @ self.cached[1] @ change > _MAX_PREDICTOR_DRIFT**2 * self.event_count
        ):
            self.cached = beta, self.exact.compute_information(beta)
        return self.cached[1]


@dataclass(frozen=True)
class NewtonResult:
    beta: Floats
    converged: bool


def build_penalty_matrix(likelihood: Likelihood, ridge: float, quadratic: Floats | None) -> Floats:
    """Return the matrix ``P`` of the penalty ``beta' P beta / 2``. ``quadratic`` covers only penalized coefficients."""
    penalized_mask = likelihood.penalized_mask
    penalty = np.diag(float(ridge) * penalized_mask)
    if quadratic is not None:
        penalty[np.ix_(penalized_mask, penalized_mask)] += quadratic
    return penalty


def maximize_likelihood(
    likelihood: Likelihood,
    ridge: float,
    *,
    quadratic: Floats | None = None,
    start: Floats | None = None,
    tolerance: float = 1e-5,
) -> NewtonResult:
    """Maximize ``likelihood - (ridge * |beta|² + beta' quadratic beta) / 2`` by Newton's method with step halving.

    Convergence requires a step below ``tolerance``. A test on the objective would be wrong under separation, where its
    gain vanishes while the coefficients diverge.
    """
    penalty = build_penalty_matrix(likelihood, ridge, quadratic)
    beta = np.zeros(len(penalty)) if start is None else start

    def compute_objective(coefficients: Floats) -> float:
        return likelihood.compute_value(coefficients) - 0.5 * float(coefficients @ penalty @ coefficients)

    current_objective, factored_information, penalty_magnitudes = compute_objective(beta), None, np.abs(penalty)
    for _ in range(_MAX_ITERATIONS):
        gradient, information = likelihood.compute_gradient(beta), likelihood.compute_information(beta)
        # LAPACK is called directly, because scipy's wrappers take longer than a small system.
        if information is not factored_information:
            factor, status = lapack.dpotrf((information + penalty).T, clean=False, overwrite_a=True)
            if status or not np.isfinite(factor).all():
                break
            factored_information = information
        step = lapack.dpotrs(factor, gradient - penalty @ beta)[0] if len(beta) else beta
        if not np.isfinite(step_size := np.abs(step).max(initial=0)):
            break
        if step_size < tolerance:
            return NewtonResult(beta + step, True)
        # A large penalty suffers cancellation, and its rounding error must not be mistaken for a decrease.
        rounding = 1e-12 * abs(current_objective) + 1e-15 * float(np.abs(beta) @ penalty_magnitudes @ np.abs(beta))
        for _ in range(30):
            if (trial_objective := compute_objective(beta + step)) >= current_objective - rounding:
                break
            step = step / 2
        else:
            break
        beta, current_objective = beta + step, trial_objective
    return NewtonResult(beta, False)


def select_ridge_penalty(
    make_likelihood: Callable[[Any, Ints], Likelihood],
    X: Any,
    folds: Ints,
    event_count: float,
    quadratic: Floats | None,
) -> tuple[float, Floats | None]:
    """Decrease the ridge penalty while the held-out likelihood improves. Return it, and coefficients for a warm
    start. ``make_likelihood`` takes some rows of ``X``, and their indices."""
    # With the folds in a cycle, each training set follows its test fold, so all are views of one copy of ``X``.
    order, stops = np.argsort(folds, kind="stable"), np.unique(folds, return_counts=True)[1].cumsum()
    first_rows = np.append(0, stops[:-1])
    rows = np.append(order, order[: first_rows[-2:][0]])
    cycled = X[rows]

    def make_slice_likelihood(start: int, stop: int) -> Likelihood:
        span = slice(start, stop) if start < len(folds) else slice(0, stop - start)
        return make_likelihood(cycled[span], rows[span])

    splits = [
        (
            _CachedInformationLikelihood(make_slice_likelihood(stop, start + len(folds)), event_count),
            make_slice_likelihood(start, stop),
        )
        for start, stop in zip(first_rows.tolist(), stops.tolist(), strict=True)
    ]
    starts: Sequence[Floats | None] = [None] * len(splits)
    best_log_likelihood, best_strength = -np.inf, float(_RIDGE_GRID[0])
    for strength in _RIDGE_GRID:
        ridge = strength * event_count * (1 - 1 / len(splits))
        fits = [
            maximize_likelihood(train, ridge, quadratic=quadratic, start=start, tolerance=0.03).beta
            for (train, _), start in zip(splits, starts, strict=True)
        ]
        test_log_likelihood = sum(test.compute_value(beta) for (_, test), beta in zip(splits, fits, strict=True))
        if test_log_likelihood <= best_log_likelihood:
            break
        best_log_likelihood, best_strength, starts = test_log_likelihood, strength, fits
    return best_strength * event_count, starts[0]
