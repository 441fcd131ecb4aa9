"""The base class of logistic and Cox regression: standardization, penalties and convergence reporting."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.schema import ESTIMATOR_FIELDS, AnyValue, FloatArray, Nullable
from ehrlab.models.linear.newton_solver import (
    Likelihood,
    build_penalty_matrix,
    maximize_likelihood,
    select_ridge_penalty,
)

MIN_EVENTS_PER_COLUMN = 10
_MAX_COLUMNS_PER_ROW = 1.5  # above this ratio of columns to rows, a ridge fit is solved in the row space
_MAX_VARIANCE_INFLATION = 1e12  # the variance inflation factor at which the information matrix counts as singular
# The stored fields of a fitted ``PenalizedRegression``.
REGRESSION_FIELDS: Mapping[str, Any] = frozendict(
    ESTIMATOR_FIELDS,
    ridge=AnyValue(),
    penalty=AnyValue(),
    ridge_=float,
    ridge_reason_=str,
    converged_=bool,
    log_likelihood_=float,
    degrees_of_freedom_=float,
    coef_=FloatArray("features"),
    covariance_=Nullable(FloatArray("features", "features")),
)


class PenalizedRegression(BaseEstimator):
    """Maximize ``log-likelihood - ridge * |beta|² / 2 - coef_' penalty coef_ / 2``.

    ``beta`` holds the coefficients of the standardized columns. A constant column's coefficient is 0.

    Parameters
    ----------
    ridge
        A number, or "auto". With "auto" it is 0, unless there are fewer than ten events per column (per degree of
        freedom, given a ``penalty``) or the fit does not converge (separation). It is then cross-validated on the
        ``folds`` passed to ``fit``, and ``ridge_reason_`` records the cause.
    penalty
        An optional positive semi-definite matrix on the unscaled columns, such as a spline's roughness.

    Attributes
    ----------
    covariance_
        The covariance of ``coef_``: the inverse of the information plus the penalties, with sample weights as
        frequencies. Under a penalty it is a posterior covariance, and gives no frequentist confidence interval. NaN
        unless ``converged_``. None after a fit with a ridge and ``needs_ridge_covariance=False``.
    log_likelihood_
        The log-likelihood without the penalties.
    degrees_of_freedom_
        The trace of that inverse times the information, including any intercept. AIC is ``2 * (degrees_of_freedom_ -
        log_likelihood_)``. NaN unless ``converged_`` and ``covariance_`` was computed.
    """

    coef_: Floats
    covariance_: Any

    def __init__(self, *, ridge: float | str = 0.0, penalty: Floats | None = None) -> None:
        self.ridge = ridge
        self.penalty = penalty

    def _fit_standardized[Of: Likelihood](
        self,
        make_likelihood: Callable[[Floats, Ints], Of],
        scaled: Floats,
        sd: Floats,
        event_count: float,
        folds: Ints | None,
        needs_ridge_covariance: bool,
        start: Floats | None = None,
    ) -> tuple[Of, Floats]:
        """Fit the standardized columns whose ``sd`` is finite, and return the likelihood of all rows and its maximizer.

        ``make_likelihood`` takes a subset of the rows of ``scaled``, and their indices. ``start`` is where Newton's
        method begins, in the likelihood's coefficients.
        """
        (row_count, column_count), quadratic, basis = scaled.shape, self._scale_penalty(sd), None
        if column_count > _MAX_COLUMNS_PER_ROW * row_count and quadratic is None and self.ridge != 0:
            # A ridge solution lies in the row space, so the problem reduces to that space.
            basis, triangle = linalg.qr(scaled.T, mode="economic")
            scaled, start = triangle.T, None
        likelihood = make_likelihood(scaled, np.arange(row_count))
        is_auto_ridge = self.ridge == "auto"
        self.ridge_, self.ridge_reason_ = (0.0 if is_auto_ridge else float(self.ridge)), ""
        has_few_events = is_auto_ridge and quadratic is None and event_count < MIN_EVENTS_PER_COLUMN * column_count
        if not has_few_events:
            beta = self._maximize_likelihood(likelihood, quadratic, sd, basis, needs_ridge_covariance, start)
            has_few_events = event_count < MIN_EVENTS_PER_COLUMN * (
                self.degrees_of_freedom_ - (~likelihood.penalized_mask).sum() - 1e-6
            )
        if is_auto_ridge and (has_few_events or not self.converged_):
            self.ridge_reason_ = "few events" if has_few_events else "separation"
            folds = np.arange(row_count) % 3 if folds is None else folds
            self.ridge_, start = select_ridge_penalty(make_likelihood, scaled, folds, event_count, quadratic)
            beta = self._maximize_likelihood(likelihood, quadratic, sd, basis, needs_ridge_covariance, start)
        if not self.converged_:
            warnings.warn(
                "The fit did not converge: a column separates the outcomes, or repeats others. Drop it or set ridge.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return likelihood, beta

    def _scale_penalty(self, sd: Floats) -> Floats | None:
        """Validate ``penalty``, and convert it to the scale of the standardized, non-constant columns."""
        if self.penalty is None:
            return None
        penalty, is_varying = np.asarray(self.penalty, np.float64), np.isfinite(sd)
        if penalty.shape != (len(sd), len(sd)) or not np.isfinite(penalty).all():
            raise ValueError(
                f"penalty must be a finite matrix of shape {(len(sd), len(sd))}; got shape {penalty.shape}."
            )
        penalty = (penalty + penalty.T) / 2
        if np.linalg.eigvalsh(penalty).min(initial=0) < -1e-8 * np.abs(penalty).max(initial=0):
            raise ValueError("penalty must be positive semi-definite; got a matrix with a negative eigenvalue.")
        return (penalty / np.outer(sd, sd))[np.ix_(is_varying, is_varying)]

    def _maximize_likelihood(
        self,
        likelihood: Likelihood,
        quadratic: Floats | None,
        sd: Floats,
        basis: Floats | None,
        needs_ridge_covariance: bool,
        start: Floats | None = None,
    ) -> Floats:
        """Maximize ``likelihood`` at ``ridge_``, set the fitted attributes, and return the standardized
        coefficients."""
        solution = maximize_likelihood(likelihood, self.ridge_, quadratic=quadratic, start=start)
        is_varying, penalized_mask = np.isfinite(sd), likelihood.penalized_mask
        self.converged_, self.log_likelihood_ = solution.converged, likelihood.compute_value(solution.beta)
        self.coef_ = np.zeros(len(sd))
        self.coef_[is_varying] = (
            solution.beta[penalized_mask] if basis is None else basis @ solution.beta[penalized_mask]
        ) / sd[is_varying]
        if self.ridge_ and not needs_ridge_covariance:
            self.covariance_, self.degrees_of_freedom_ = None, np.nan
            return solution.beta
        self.covariance_, self.degrees_of_freedom_ = np.full((len(sd), len(sd)), np.nan), np.nan
        if not solution.converged:
            return solution.beta
        information = likelihood.compute_information(solution.beta)
        inverse = _invert_information(information, build_penalty_matrix(likelihood, self.ridge_, quadratic))
        if inverse is None:  # rounding error can let Newton's method converge despite collinear columns
            self.converged_ = False
            return solution.beta
        self.covariance_[:] = 0
        slope_covariance = inverse[np.ix_(penalized_mask, penalized_mask)]
        if basis is not None:  # outside the row space, only the ridge contributes precision
            slope_covariance = (
                basis @ (slope_covariance - np.eye(len(slope_covariance)) / self.ridge_) @ basis.T
                + np.eye(len(basis)) / self.ridge_
            )
        self.covariance_[np.ix_(is_varying, is_varying)] = slope_covariance / np.outer(sd[is_varying], sd[is_varying])
        self.degrees_of_freedom_ = float((inverse * information).sum())
        return solution.beta


def _invert_information(information: Floats, penalty: Floats) -> Floats | None:
    """Return the inverse of ``information + penalty``, or None if that is numerically singular."""
    try:
        inverse = linalg.cho_solve(linalg.cho_factor(information + penalty), np.eye(len(penalty)))
    except linalg.LinAlgError:
        return None
    return inverse if (inverse.diagonal() * information.diagonal() < _MAX_VARIANCE_INFLATION).all() else None
