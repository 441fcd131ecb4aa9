"""Calibration metrics, vectorized over sets of risks and over bootstrap draws: each draw is a column of weights."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.special import expit, logit

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.evaluation.bootstrap import WeightedSums, map_over_predictions
from ehrlab.methods.calibration import compute_clipping_margin
from ehrlab.models.linear.logistic import BinomialLikelihood
from ehrlab.models.linear.newton_solver import maximize_likelihood


def compute_clipped_log_odds(risk: Floats) -> Floats:
    margin = compute_clipping_margin(risk)
    return logit(np.clip(risk, margin, 1 - margin))


class CalibrationMetrics:
    """The logistic recalibration of each of ``risks`` in the full sample, from which each draw's metrics are derived.

    If ``weight_rows`` is given, it is each patient's row in the draws' weights.
    """

    def __init__(
        self, risks: Sequence[Floats], case: Bools, weights: Floats, weight_rows: Ints | None, workers: int
    ) -> None:
        self._risks, self._case = np.array(risks), case.astype(float)
        self._x, self._probability = np.empty((2, *self._risks.shape))
        fit_slope = partial(self._fit_recalibration, weights)
        self._slopes = np.array(map_over_predictions(fit_slope, range(len(risks)), len(case), workers))
        self._risk_sums = WeightedSums(self._risks[:, None], weight_rows)
        self._class_sums = WeightedSums(np.array([np.ones(len(case)), case]), weight_rows)
        # A bound method would form a reference cycle, which keeps these arrays until the next garbage collection.
        arrays = self._risks, self._x, self._probability, self._case
        self._term_sums = WeightedSums(partial(_compute_row_terms, *arrays), weight_rows)

    def compute_metrics(self, weights: Floats, expected_weights: Floats) -> dict[str, Floats]:
        """Return the Brier score, calibration slope and observed/expected ratio, with shape (risks, draws).

        Censored patients have zero ``weights`` but nonzero ``expected_weights``, because their risk counts toward the
        expected total. A draw's slope is one Newton step from the full sample's, which equals a refit to first order.
        """
        sums = self._term_sums.compute_sums(weights)
        squared_errors, gradient, x_gradient, hessian, x_hessian, xx_hessian = sums.swapaxes(0, 1)
        total, cases = self._class_sums.compute_sums(weights)
        expected = self._risk_sums.compute_sums(expected_weights)[:, 0]
        mean_risks = expected / self._class_sums.compute_sums(expected_weights)[0]
        return {
            "brier": squared_errors / total,
            "calibration_slope": self._slopes[:, None]
            + (hessian * x_gradient - x_hessian * gradient) / (hessian * xx_hessian - x_hessian**2),
            "observed_expected": cases / total / mean_risks,
        }

    def _fit_recalibration(self, weights: Floats, index: int) -> float:
        """Fill row ``index`` of the centered log odds and the fitted probabilities, and return its slope."""
        x = compute_clipped_log_odds(self._risks[index])
        x -= x.mean()
        is_weighted = weights > 0
        likelihood = BinomialLikelihood(x[is_weighted, None], self._case[is_weighted], weights[is_weighted])
        start = np.array([logit(np.clip(np.average(self._case, weights=weights), 1e-6, 1 - 1e-6)), 0])
        fit = maximize_likelihood(likelihood, 0, start=start, tolerance=1e-8)
        intercept, slope = fit.beta if fit.converged else (np.nan, np.nan)
        self._x[index], self._probability[index] = x, expit(intercept + slope * x)
        return slope


def _compute_row_terms(risks: Floats, x: Floats, probability: Floats, case: Floats, rows: slice) -> Floats:
    """Return the terms of the Brier score and of the Newton step for ``rows``, with shape (risks, terms, rows)."""
    x, probability, case = x[:, rows], probability[:, rows], case[rows]
    terms = np.empty((len(x), 6, x.shape[1]))
    squared_error, error, x_error, variance, x_variance, xx_variance = terms.swapaxes(0, 1)
    np.square(case - risks[:, rows], out=squared_error)
    np.multiply(np.subtract(case, probability, out=error), x, out=x_error)
    np.multiply(np.multiply(probability, 1 - probability, out=variance), x, out=x_variance)
    np.multiply(x_variance, x, out=xx_variance)
    return terms
