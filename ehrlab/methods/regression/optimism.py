"""Harrell's bootstrap estimate of the optimism of a regression's apparent performance."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.auroc import compute_auroc
from ehrlab.methods.regression.equation import Estimator, get_cause_models
from ehrlab.methods.regression.estimation import build_likelihood, build_targets, refit_estimator
from ehrlab.models.base import predict_scores
from ehrlab.models.linear.newton_solver import maximize_likelihood
from ehrlab.sampling.outcomes import Outcomes

_NEGLIGIBLE_RIDGE = 1e-3  # gives a resample that separates the outcomes a finite, overfitted estimate
_MAX_RESAMPLED_ROWS = 2_000_000  # in all resamples together; in a larger cohort, fewer give the same precision
_MIN_SAMPLE_COUNT = 10
_MAX_WARM_START_SD = 2  # of a linear predictor; a wider one may come from a separated resample, whose slope is near 0


@dataclass(frozen=True)
class Optimism:
    """Measures by name: "auroc" and "brier" at the horizon, and the calibration slope of each cause, by its name."""

    apparent: dict[str, float]
    corrected: dict[str, float]
    sample_count: int


def estimate_optimism(
    estimator: Estimator, X: Floats, outcomes: Outcomes, groups: Ints, *, sample_count: int, seed: int
) -> Optimism:
    """Refit ``estimator`` on resamples of whole ``groups``, and subtract its mean loss on the original rows.

    The knots, the imputation and any ridge penalty are fixed. A resample that lacks one kind of outcome is skipped.
    """
    rng, targets = np.random.default_rng(seed), build_targets(outcomes)
    apparent, differences = _compute_measures(estimator, X, outcomes), []
    group_indices = np.unique(groups, return_inverse=True)[1]
    members = sparse.csr_array((np.ones(len(X)), (group_indices, np.arange(len(X)))))
    for _ in range(min(sample_count, max(_MIN_SAMPLE_COUNT, _MAX_RESAMPLED_ROWS // len(X)))):
        rows = members[rng.integers(members.shape[0], size=members.shape[0])].indices
        resample = outcomes.take(rows)
        if resample.is_case.any() and resample.is_control.any() and build_targets(resample).keys() == targets.keys():
            X_resample = X.take(rows, axis=0)
            refitted = refit_estimator(estimator, X_resample, resample, min_ridge=_NEGLIGIBLE_RIDGE)
            training = _compute_measures(refitted, X_resample, resample, is_training=True)
            test = _compute_measures(refitted, X, outcomes)
            differences.append([training[name] - test[name] for name in apparent])
    means = np.mean(differences, axis=0) if differences else np.full(len(apparent), np.nan)
    corrected = {name: float(value - mean) for (name, value), mean in zip(apparent.items(), means, strict=True)}
    return Optimism(apparent, corrected, len(differences))


def _compute_measures(
    estimator: Estimator, X: Floats, outcomes: Outcomes, *, is_training: bool = False
) -> dict[str, float]:
    risks, models = predict_scores(estimator, X, outcomes.horizon), get_cause_models(estimator)
    measures = {
        "auroc": float(compute_auroc(risks, outcomes.is_case, outcomes.weights)),
        "brier": float(np.average((risks - outcomes.is_case) ** 2, weights=outcomes.weights)),
    }
    for cause, y in build_targets(outcomes).items():
        is_exact = is_training and models[cause].ridge_ <= _NEGLIGIBLE_RIDGE  # a maximum-likelihood fit has slope 1
        measures[cause] = 1.0 if is_exact else _estimate_slope(X @ models[cause].coef_, y)
    return measures


def _estimate_slope(predictor: Floats, y: Floats) -> float:
    if np.ptp(predictor) == 0:
        return 1.0
    likelihood = build_likelihood((predictor[:, None] - predictor.mean()) / predictor.std(), y)
    start = np.array([predictor.std()]) if y.ndim == 2 and predictor.std() < _MAX_WARM_START_SD else None  # slope 1
    return float(maximize_likelihood(likelihood, _NEGLIGIBLE_RIDGE, start=start).beta[-1] / predictor.std())
