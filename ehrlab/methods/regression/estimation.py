"""Fit and shrink the logistic, Cox or cause-specific estimator of a design matrix.

A cause's ``y`` is 0 or 1 for a binary outcome, and otherwise has the duration and the event in two columns.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.methods.cox.training import MIN_COMPETING_EVENTS
from ehrlab.methods.regression.equation import Estimator, get_cause_models
from ehrlab.models import CoxModel, LogisticModel
from ehrlab.models.competing_risks import CumulativeIncidence
from ehrlab.models.linear.logistic import BinomialLikelihood
from ehrlab.models.linear.newton_solver import maximize_likelihood
from ehrlab.models.linear.partial_likelihood import PartialLikelihood, RiskSets, split_survival_outcome
from ehrlab.models.matrix_operations import standardize_columns
from ehrlab.sampling.outcomes import Outcomes


def censor_at_horizon(outcomes: Outcomes) -> Outcomes:
    if outcomes.duration is None:
        return outcomes
    competing = outcomes.competing & (outcomes.duration <= outcomes.horizon)
    return Outcomes(outcomes.is_case, competing, np.minimum(outcomes.duration, outcomes.horizon), outcomes.horizon)


def build_targets(outcomes: Outcomes) -> dict[str, Floats]:
    """Return ``y`` for each cause that has enough events for coefficients."""
    if outcomes.duration is None:
        return {"event": outcomes.event.astype(float)}
    targets = {"event": np.column_stack([outcomes.duration, outcomes.event])}
    if outcomes.competing.sum() >= MIN_COMPETING_EVENTS:
        targets["competing"] = np.column_stack([outcomes.duration, outcomes.competing])
    return targets


def build_likelihood(X: Floats, y: Floats) -> BinomialLikelihood | PartialLikelihood:
    if y.ndim == 1:
        return BinomialLikelihood(X, y, np.ones(len(y)))
    return PartialLikelihood(X, *split_survival_outcome(y))


def fit_estimator(X: Floats, outcomes: Outcomes, *, folds: Ints | None = None) -> Estimator:
    """Fit each cause of ``outcomes``, which are censored at the horizon.

    A cause has no penalty, unless its likelihood has no maximum; the penalty is then cross-validated on ``folds``.
    """
    models = {}
    for cause, y in build_targets(outcomes).items():
        ridge = 0.0 if _has_maximum(X, y) else "auto"
        models[cause] = (LogisticModel if y.ndim == 1 else CoxModel)(ridge=ridge).fit(X, y, folds=folds)
    return _complete_causes(models, X, outcomes)


def refit_estimator(estimator: Estimator, X: Floats, outcomes: Outcomes, *, min_ridge: float) -> Estimator:
    """Fit a resample with the penalties of ``estimator``, but at least ``min_ridge``, and without covariances."""
    models: dict[str, Any] = {}
    for cause, y in build_targets(outcomes).items():
        original = get_cause_models(estimator)[cause]
        model = type(original)(ridge=max(original.ridge_, min_ridge))
        options = {} if y.ndim == 1 else {"initial_coef": original.coef_}
        models[cause] = model.fit(X, y, needs_ridge_covariance=False, **options)
    return _complete_causes(models, X, outcomes)


def _complete_causes(models: dict[str, Any], X: Floats, outcomes: Outcomes) -> Estimator:
    """Combine ``models``. A competing cause with too few events for coefficients gets only a baseline hazard."""
    if outcomes.duration is not None and outcomes.competing.any() and "competing" not in models:
        models["competing"] = CoxModel().fit(np.zeros_like(X), np.column_stack([outcomes.duration, outcomes.competing]))
    return _combine_causes(models, outcomes)


def _has_maximum(X: Floats, y: Floats) -> bool:
    return X.shape[1] < len(X) and maximize_likelihood(build_likelihood(standardize_columns(X)[0], y), 0).converged


def shrink_estimator(estimator: Estimator, X: Floats, outcomes: Outcomes, factors: Mapping[str, float]) -> Estimator:
    """Multiply each cause's coefficients by its entry in ``factors``, and estimate its intercept or baseline again."""
    models, targets = get_cause_models(estimator), build_targets(outcomes)
    models |= {cause: _shrink_model(models[cause], X, targets[cause], factor) for cause, factor in factors.items()}
    return _combine_causes(models, outcomes)


def _shrink_model(model: Any, X: Floats, y: Floats, factor: float) -> Any:
    model = copy(model)
    model.coef_, model.covariance_ = factor * model.coef_, None
    if y.ndim == 1:
        predictor = X @ model.coef_
        bounds = (-predictor.max() - 50, -predictor.min() + 50)
        model.intercept_ = float(brentq(lambda intercept: (expit(intercept + predictor) - y).sum(), *bounds))
    else:
        model = _fit_baseline(model, X, *split_survival_outcome(y))
    return model


def extend_baselines(estimator: Estimator, X: Floats, outcomes: Outcomes) -> Estimator:
    """Estimate the baseline hazards on all follow-up, for predictions after the horizon. Earlier ones do not change."""
    if outcomes.duration is None:
        return estimator
    events = {"event": outcomes.event, "competing": outcomes.competing}
    models = {
        cause: _fit_baseline(model, X, outcomes.duration, events[cause])
        for cause, model in get_cause_models(estimator).items()
    }
    return _combine_causes(models, outcomes)


def _fit_baseline(model: CoxModel, X: Floats, duration: Floats, event: Bools) -> CoxModel:
    model, risk_sets = copy(model), RiskSets(duration, event)
    model.event_times_ = risk_sets.times
    model.cumulative_hazard_ = risk_sets.evaluate_predictor(model.predict(X)).compute_baseline_hazard()
    return model


def _combine_causes(models: Mapping[str, Any], outcomes: Outcomes) -> Estimator:
    if outcomes.duration is None or "competing" not in models:
        return models["event"]
    return CumulativeIncidence(**models, times=np.sort(outcomes.duration[outcomes.event | outcomes.competing]))
