"""The loss functions of a stack's members: log loss at the horizon, and Cox's partial likelihood."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ehrlab.core.arrays import Bools, Floats
from ehrlab.core.jit import compile_kernel
from ehrlab.models.linear.partial_likelihood import RiskSets

_LOG_2 = math.log(2)
# Taylor coefficients from the highest power: of exp(x), and of atanh(x) / x as a polynomial in x².
_EXPONENTIAL_SERIES = tuple(1 / math.factorial(power) for power in range(11, -1, -1))
_ARCTANH_SERIES = tuple(1 / (2 * power + 1) for power in range(11, -1, -1))


class LossDerivatives(NamedTuple):
    """A negative log-likelihood, with its negative gradient and diagonal Hessian in each row's raw prediction."""

    loss: float
    residuals: Floats
    hessians: Floats


class LogLoss:
    """Weighted log loss. A row whose outcome is unknown has weight 0."""

    def __init__(self, case: Bools, weights: Floats) -> None:
        self.case, self.weights = np.array(case, bool), np.array(weights, np.float64)
        self.event_count = int(min(case.sum(), (~case & (weights > 0)).sum()))
        self.initial_prediction = float(np.log((weights @ case + 0.5) / (weights @ ~case + 0.5)))

    def compute_derivatives(self, output: Floats) -> LossDerivatives:
        residuals, hessians = np.empty(len(self.case)), np.empty(len(self.case))
        if output.shape != self.case.shape:
            raise ValueError(f"output must have shape {self.case.shape}; got {output.shape}.")
        output = np.ascontiguousarray(output, np.float64)
        return LossDerivatives(
            _evaluate_log_loss(output, self.case, self.weights, residuals, hessians), residuals, hessians
        )

    def compute_gradients(self, output: Floats) -> tuple[Floats, Floats]:
        """Return only the residuals and Hessians, for a float32 ``output``, several times as fast."""
        case, weights = self._single_precision_arrays
        probability = 1 / (1 + np.exp(-np.maximum(output, -80)))
        return weights * (case - probability), weights * probability * (1 - probability)

    @cached_property
    def _single_precision_arrays(self) -> tuple[Floats, Floats]:
        return self.case.astype(np.float32), self.weights.astype(np.float32)

    def compute_offset(self, output: Floats) -> float:
        """Return 0, since raw predictions are already log-odds."""
        return 0.0


@compile_kernel(reference_counting=False, c_wrapper=False, fastmath={"reassoc", "contract"})
def _evaluate_log_loss(output: Floats, case: Bools, weights: Floats, residuals: Floats, hessians: Floats) -> float:
    """Fill ``residuals`` and ``hessians``, and return the loss. Unlike numba's exp and log1p, the series vectorize."""
    loss = 0.0
    for row in range(len(output)):
        log_odds, label = output[row], np.float64(case[row])
        exponent = -abs(log_odds) if abs(log_odds) < 700 else -700.0
        power = np.floor(exponent * (1 / _LOG_2) + 0.5)
        odds = _evaluate_polynomial(_EXPONENTIAL_SERIES, exponent - power * _LOG_2)
        odds *= np.int64((np.int64(np.int32(power)) + 1023) << 52).view(np.float64)  # 2 ** power
        reciprocal = 1 / ((1 + odds) * (2 + odds))
        larger, ratio = (2 + odds) * reciprocal, odds * (1 + odds) * reciprocal
        residuals[row] = weights[row] * (label - (larger if log_odds > 0 else odds * larger))
        hessians[row] = weights[row] * odds * larger * larger
        softplus = 2 * ratio * _evaluate_polynomial(_ARCTANH_SERIES, ratio * ratio)  # log(1 + odds)
        loss += weights[row] * ((log_odds if log_odds > 0 else 0.0) - label * log_odds + softplus)
    return loss


@compile_kernel(
    reference_counting=False, c_wrapper=False, python_wrapper=False, forceinline=True, fastmath={"contract"}
)
def _evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Apply Horner's rule to the even and the odd powers apart, which halves the latency."""
    even = odd = 0.0
    for index in range(0, len(coefficients), 2):
        odd, even = odd * (x * x) + coefficients[index], even * (x * x) + coefficients[index + 1]
    return even + x * odd


class CoxPartialLikelihoodLoss:
    """Cox's negative log partial likelihood, which also uses censored rows and events after the horizon."""

    initial_prediction = 0.0

    def __init__(self, duration: Floats, event: Bools, horizon: float) -> None:
        self.risk_sets, self.event, self.horizon = RiskSets(duration, event), event, horizon
        self.event_count = int(event.sum())

    def compute_derivatives(self, output: Floats) -> LossDerivatives:
        hazards = self.risk_sets.evaluate_predictor(output)
        expected = hazards.compute_expected_events()
        return LossDerivatives(-hazards.log_likelihood, self.event - expected, expected)

    def compute_gradients(self, output: Floats) -> tuple[Floats, Floats]:
        """Return only the residuals and Hessians, in float32."""
        expected = self.risk_sets.evaluate_predictor(output.astype(np.float64)).compute_expected_events()
        return (self.event - expected).astype(np.float32), expected.astype(np.float32)

    def compute_offset(self, output: Floats) -> float:
        """Return the offset that makes the training ``output`` a log cumulative hazard at the horizon, as in other
        fits.
        """
        return float(
            np.log(
                self.risk_sets.evaluate_predictor(output)
                .compute_baseline_hazard()[self.risk_sets.times <= self.horizon]
                .max(initial=1e-6)
            )
        )


LossFunction = LogLoss | CoxPartialLikelihoodLoss
