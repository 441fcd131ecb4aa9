"""Cox proportional-hazards regression."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.schema import FiniteArray, FloatArray
from ehrlab.models.linear.base import REGRESSION_FIELDS, PenalizedRegression
from ehrlab.models.linear.partial_likelihood import PartialLikelihood, split_survival_outcome
from ehrlab.models.matrix_operations import compute_linear_predictor, standardize_design
from ehrlab.storage import register_serializable

# The stored fields of a ``ProportionalHazards``, other than ``coef_``.
HAZARD_FIELDS = frozendict(
    mean_=FiniteArray("features"), event_times_=FloatArray("times"), cumulative_hazard_=FloatArray("times")
)


class ProportionalHazards(BaseEstimator):
    """Base class of fitted models with the hazard ``h(t | x) = h0(t) exp((x - mean_) · coef_)``."""

    mean_: Floats
    coef_: Floats
    event_times_: Floats
    cumulative_hazard_: Floats  # at ``event_times_``, for a row equal to ``mean_``

    def predict(self, X: Floats) -> Floats:
        """Return each row's log hazard ratio relative to ``mean_``. Higher values mean higher risk."""
        check_is_fitted(self)
        return compute_linear_predictor(
            validate_data(self, X, reset=False, ensure_min_features=0) - self.mean_, self.coef_
        )

    def cumulative_hazard(self, X: Floats) -> Floats:
        """Return ``-log S(t | x)`` with shape (rows, ``len(event_times_)``)."""
        return np.outer(np.exp(self.predict(X)), self.cumulative_hazard_)

    def event_probability(self, X: Floats, time: float) -> Floats:
        """Return each row's probability of the event at or before ``time``."""
        return -np.expm1(-np.exp(self.log_cumulative_hazard(X, time)))

    def log_cumulative_hazard(self, X: Floats, time: float) -> Floats:
        """Return ``log(-log S(time | x))`` for each row, the scale on which feature effects are additive."""
        log_hazard_ratios, elapsed_count = self.predict(X), np.searchsorted(self.event_times_, time, side="right")
        return log_hazard_ratios + (np.log(self.cumulative_hazard_[elapsed_count - 1]) if elapsed_count else -np.inf)


@register_serializable("survival.cox", **REGRESSION_FIELDS, **HAZARD_FIELDS)
class CoxModel(ProportionalHazards, PenalizedRegression):
    """Cox regression with Efron's method for ties, unpenalized by default.

    Parameters
    ----------
    ridge
        The L2 penalty on the coefficients of standardized columns, or "auto" to add one only where it is needed.
    penalty
        An optional positive semi-definite matrix of a quadratic penalty on ``coef_``.

    See Also
    --------
    PenalizedRegression : The objective, the rule for "auto", and the fitted attributes.
    """

    def fit(
        self,
        X: Floats,
        y: Floats,
        *,
        folds: Ints | None = None,
        needs_ridge_covariance: bool = True,
        initial_coef: Floats | None = None,
    ) -> Self:
        """Fit by Newton's method.

        Parameters
        ----------
        X
            A dense matrix without missing values.
        y
            Shape (rows, 2): the duration, and 1 for an event or 0 for censoring.
        folds
            Each row's fold, used only to select an automatic ridge penalty.
        needs_ridge_covariance
            If false, a fit with a ridge omits ``covariance_``, whose size is quadratic in the columns.
        initial_coef
            Coefficients near the solution, from which Newton's method needs fewer iterations.

        Returns
        -------
        The fitted estimator.
        """
        X, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, ensure_min_features=0)
        duration, event = split_survival_outcome(y)
        scaled, origin, self.mean_, sd = standardize_design(X)
        likelihood, beta = self._fit_standardized(
            lambda X_subset, rows: PartialLikelihood(X_subset, duration[rows], event[rows]),
            scaled,
            sd,
            float(event.sum()),
            folds,
            needs_ridge_covariance,
            None if initial_coef is None else initial_coef[np.isfinite(sd)] * sd[np.isfinite(sd)],
        )
        self.event_times_, self.cumulative_hazard_ = (
            likelihood.risk_sets.times,
            likelihood.evaluate_coefficients(beta).compute_baseline_hazard()
            * np.exp((self.mean_ - origin) @ self.coef_),
        )
        return self
