"""The variance that training adds to a cross-validated metric.

A bootstrap of held-out predictions treats the folds' errors as independent. They are not: each fold's patients train
the other folds' models (Bayle et al., 2020; Bates, Hastie and Tibshirani, 2021). The covariance between folds is at
most the variance, over training sets, of the patients' influence on the metric. It equals that variance when patient
``i`` affects the prediction for ``j`` as ``j`` affects that for ``i``, as in a regression without signal. This module
estimates that variance by a delete-one-fold jackknife, as a ratio to the variance with the models held fixed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
lazy from scipy.stats import rankdata

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.evaluation import influence
from ehrlab.evaluation.metrics import Draws

_RANK_METRICS = ("auroc", "auprc", "precision_at_80_recall", "c_index", "uno_c", "c_within_sets")
# The influence function whose variance ratio each metric takes. Observed / expected has no covariance between folds.
_INFLUENCE_BY_METRIC = dict.fromkeys(_RANK_METRICS, "auroc") | {name: name for name in ("brier", "calibration_slope")}
_MAX_VARIANCE_RATIO = 4
# The prior mean and SD of the additive term's ratio, which runs from 0 (strong signal) to about 1 (no signal).
_PRIOR_RATIO = 0.5


@dataclass(frozen=True)
class ProbeDesign:
    """The evaluated patients, and the "probe" patients among them whom several fitted models score."""

    case: Bools
    weights: Floats  # for censoring and prevalence; 0 if the outcome is unknown
    probe_indices: Ints
    in_training: Bools  # shape (fold models, probes)
    fold_count: int
    repeat_count: int
    evaluated_fraction: float = 1  # of the cross-validated patients; only pairs of evaluated patients covary


@dataclass(frozen=True)
class _Influence:
    held_out: Floats  # of each evaluated patient, averaged over repeats
    # Shape (fold models, probes): the influence under a fold model less that under the final one. NaN if held out.
    deviations: Floats | float = 0


@dataclass(frozen=True)
class TrainingVariance:
    """Standard-error multipliers for each method and pair. Without a ``design``, every multiplier is 1."""

    design: ProbeDesign | None = None
    influences: Mapping[tuple[str, str], _Influence] = field(default_factory=dict)  # by method and influence function
    _multiplier_cache: dict[tuple[str, str, str | None], float] = field(default_factory=dict, compare=False)

    def compute_multiplier(self, metric: str, method: str, comparator: str | None = None) -> float:
        """Return the standard-error multiplier for ``metric`` of ``method``, or for its difference from
        ``comparator``."""
        if self.design is None:
            return 1
        if (key := (_INFLUENCE_BY_METRIC.get(metric, ""), method, comparator)) not in self._multiplier_cache:
            self._multiplier_cache[key] = self._estimate_multiplier(self.design, *key)
        return self._multiplier_cache[key]

    def _estimate_multiplier(self, design: ProbeDesign, name: str, method: str, comparator: str | None) -> float:
        first = self.influences.get((method, name))
        second = _Influence(np.zeros(1)) if comparator is None else self.influences.get((comparator, name))
        if first is None or second is None:
            return 1
        fixed_variance, deviations = (
            np.sum((first.held_out - second.held_out) ** 2),
            first.deviations - second.deviations,
        )
        if not isinstance(deviations, np.ndarray) or not fixed_variance > 1e-20:
            return 1
        ratio = _estimate_variance_ratio(deviations / np.sqrt(fixed_variance), design)
        return float(np.sqrt(1 + min(ratio, _MAX_VARIANCE_RATIO)))

    def widen_draws(self, draws: Draws, method: str) -> Draws:
        """Return the bootstrap ``draws`` of ``method``, with the variance from training added."""
        widened = dict(draws)
        for metric, values in draws.items():
            if (multiplier := self.compute_multiplier(metric, method)) > 1:
                scaled = scale_spread(values[1:], multiplier)
                widened[metric] = np.r_[values[0], scaled if metric == "calibration_slope" else scaled.clip(0, 1)]
        return widened


FIXED_MODELS = TrainingVariance()


def scale_spread(draws: Floats, multiplier: float) -> Floats:
    """Multiply the deviations of ``draws`` from their median."""
    finite = draws[np.isfinite(draws)]
    return draws + (multiplier - 1) * (draws - np.median(finite)) if len(finite) else draws


def estimate_training_variance(
    predictions: Mapping[str, Sequence[tuple[Floats, Floats]]], probe_scores: Mapping[str, Floats], design: ProbeDesign
) -> TrainingVariance:
    """Compute each method's influence functions under its fold models.

    Parameters
    ----------
    predictions
        Each method's held-out (score, risk) for each repeat.
    probe_scores
        The probes' scores, with a row for each fold model and a last row for the final model. A method that is absent
        is a fixed score.
    """
    influences = {}
    for method, repeats in predictions.items():
        quantiles = _compute_quantiles(probe_scores[method], design) if method in probe_scores else None
        by_repeat = [_compute_influences(score, risk, design) for score, risk in repeats]
        for name, (values, first_repeat) in by_repeat[0].items():
            held_out = np.mean([repeat_influences[name][1] for repeat_influences in by_repeat], axis=0)
            if np.isfinite(held_out).all():
                deviations = 0 if quantiles is None else _compute_deviations(quantiles, values, first_repeat, design)
                influences[method, name] = _Influence(held_out, deviations)
    return TrainingVariance(design, influences)


def _compute_influences(score: Floats, risk: Floats, design: ProbeDesign) -> dict[str, tuple[Floats, Floats]]:
    """Return, by influence function, the predictions that it depends on and its value for each patient."""
    case, weights = design.case, design.weights
    influences = {"auroc": (score, influence.compute_auroc_influence(score, case, weights)[1])}
    if not np.isnan(risk).any():
        influences["brier"] = risk, influence.compute_mean_influence((case - risk) ** 2, weights)[1]
        influences["calibration_slope"] = risk, influence.compute_slope_influence(risk, case, weights)[1]
    return influences


def _compute_quantiles(scores: Floats, design: ProbeDesign) -> Floats:
    """Each probe's mid-rank quantile within its class, shape (2, fold models, probes): fold model, then final model.

    Only one model has not seen a patient, so models are compared on the patients whom they were all trained on.
    Ranking within a class removes the shift by which a model that memorizes its training rows separates the classes.
    """
    paired = np.where(design.in_training, np.array(np.broadcast_arrays(scores[:-1], scores[-1])), np.nan)
    is_case = design.case[design.probe_indices]
    for members in (is_case, ~is_case):
        ranks = rankdata(paired[..., members], axis=-1, nan_policy="omit")
        paired[..., members] = (ranks - 0.5) / np.maximum(design.in_training[:, members].sum(axis=1, keepdims=True), 1)
    return paired


def _compute_deviations(quantiles: Floats, values: Floats, influences: Floats, design: ProbeDesign) -> Floats:
    """Give each quantile the influence of the held-out prediction at that quantile, and subtract the final model's.

    The result is scaled so that a sum of squares over the probes estimates that over all evaluated patients.
    """
    deviations = np.empty(quantiles.shape[1:])
    for in_class in (design.case, ~design.case):
        indices, members = np.flatnonzero(in_class & (design.weights > 0)), in_class[design.probe_indices]
        ordered = indices[np.argsort(values[indices], kind="stable")]
        grid = (np.arange(len(ordered)) + 0.5) / len(ordered)
        fold, final = np.interp(quantiles[..., members], grid, influences[ordered] / design.weights[ordered])
        deviations[:, members] = (fold - final) * np.sqrt(len(ordered) / members.sum())
    return np.where(design.in_training, deviations * design.weights[design.probe_indices], np.nan)


def _estimate_variance_ratio(deviations: Floats, design: ProbeDesign) -> float:
    """Estimate the variance over training sets, from ``deviations`` in units of the fixed-model standard error.

    It has a term ``additive`` that sums over the training folds, which the jackknife scales up, and a ``residual``,
    such as a forest's own randomness, which it must not. With K folds, the variance among fold models is ``additive /
    (K - 1) + residual``, and their mean squared deviation from the final model is ``additive / K + 2 * residual``.
    """
    fold_count, probe_count = design.fold_count, deviations.shape[1]
    from_final = float(np.nanmean(deviations**2, axis=0).sum())
    if fold_count == 2:  # one fold model for each patient, so the terms cannot be separated
        additive, residual = fold_count * from_final, 0.0
    else:
        among_folds = float(np.nanvar(deviations, axis=0, ddof=1).sum())
        divisor = 2 / (fold_count - 1) - 1 / fold_count
        additive = (2 * among_folds - from_final) / divisor
        residual = max(among_folds - max(additive, 0) / (fold_count - 1), 0)
        # With many folds the residual's sampling error swamps the additive term, which then shrinks to its prior.
        error_variance = 2 * (residual / divisor) ** 2 / probe_count
        shrinkage = error_variance / (error_variance + _PRIOR_RATIO**2)
        additive = max(additive + shrinkage * (_PRIOR_RATIO - additive), 0)
    # Averaging over repeats removes the part that depends on which patients share a fold.
    retained_fraction = 1 - (1 - 1 / design.repeat_count) / fold_count
    return (additive + residual) * retained_fraction * design.evaluated_fraction
