"""Discrimination and calibration in each held-out center, and their random-effects summaries."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from ehrlab.core.arrays import Floats, Ints
from ehrlab.evaluation import subgroups
from ehrlab.evaluation.calibration_curves import evaluate_calibration
from ehrlab.evaluation.hypothesis_tests import Z_95
from ehrlab.evaluation.meta_analysis import pool_random_effects
from ehrlab.sampling.outcomes import Outcomes

# The scale on which each metric is pooled, and its inverse.
POOLING_SCALES = frozendict(
    auroc=(logit, expit), observed_expected=(np.log, np.exp), calibration_slope=(np.positive, np.positive)
)
_INTERVAL = ["value", "low", "high"]


def evaluate_centers(
    predictions: tuple[Floats, Floats],
    outcomes: Outcomes,
    groups: Ints,
    fold_indices: Ints,
    *,
    prevalence: float | None,
    min_outcome_count: int,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the metrics and the calibration curves of one method's (score, risk) in each fold.

    Censoring is estimated within each fold. A fold below ``min_outcome_count`` events or non-events has no rows. For
    the metrics of ``POOLING_SCALES``, ``pooling_value`` and ``standard_error`` are on the scale of pooling.
    """
    partition = subgroups.SubgroupPartition(outcomes, groups, pd.Categorical(fold_indices), prevalence)

    def estimate_metrics(clusters: Ints) -> pd.DataFrame:
        clustered = replace(partition, groups=clusters)
        estimates = subgroups.estimate_subgroup_metrics([predictions], clustered, min_outcome_count=min_outcome_count)
        return estimates.rename(columns={"subgroup": "fold"})

    rows = estimate_metrics(groups)
    if len(np.unique(groups)) < len(groups):  # the cluster-robust variance is biased towards zero with few groups
        independent = estimate_metrics(np.arange(len(groups)))
        rows = rows.assign(
            low=np.fmin(rows["low"], independent["low"]), high=np.fmax(rows["high"], independent["high"])
        )
    rows = rows[rows["metric"].isin(list(POOLING_SCALES))].dropna(subset=_INTERVAL)

    members, fold_outcomes, weights = partition.members, partition.subgroup_outcomes, partition.patients.weight
    metrics, curves = [], []
    for fold, fold_rows in rows.groupby("fold"):
        indices, center = members[fold], fold_outcomes[fold]
        calibration = evaluate_calibration(
            {"": [predictions[1][indices]]}, center, groups[indices], prevalence=prevalence, weights=weights[indices]
        )
        minority_count = int(min(center.is_case.sum(), center.is_control.sum()))
        estimates = fold_rows[["metric", *_INTERVAL]].copy()
        estimates[["pooling_value", "standard_error"]] = [
            _transform_estimate(metric, interval, minority_count) for metric, *interval in estimates.to_numpy()
        ]
        table = pd.concat([estimates, calibration.metrics.drop(columns="method")])
        metrics.append(table.assign(fold=fold, patients=len(indices), events=center.is_case.sum()))
        curves.append(calibration.curves.drop(columns="method").assign(fold=fold))
    return (pd.concat(metrics), pd.concat(curves)) if metrics else (pd.DataFrame(), pd.DataFrame())


def _transform_estimate(metric: str, interval: Sequence[float], minority_count: int) -> tuple[float, float]:
    """Return the estimate on the scale of pooling, and the standard error that its 95% limits imply."""
    if metric == "auroc" and not 1e-9 < interval[0] < 1 - 1e-9:  # a continuity correction keeps the logit finite
        value = (interval[0] * minority_count + 0.5) / (minority_count + 1)
        return float(logit(value)), float(((minority_count + 1) * value * (1 - value)) ** -0.5)
    value, low, high = POOLING_SCALES[metric][0](np.array(interval, float))
    return float(value), float((high - low) / (2 * Z_95))


def pool_centers(metrics: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each method and metric that at least two centers have. ``tau`` is on the scale of pooling."""
    is_usable = np.isfinite(metrics[["pooling_value", "standard_error"]]).all(axis=1) & (metrics["standard_error"] > 0)
    rows = []
    for (method, metric), centers in metrics[is_usable].groupby(["method", "metric"], sort=False):
        if len(centers) > 1:
            pooled = asdict(
                pool_random_effects(centers["pooling_value"].to_numpy(), centers["standard_error"].to_numpy() ** 2)
            )
            for name in (*_INTERVAL, "prediction_low", "prediction_high"):
                pooled[name] = POOLING_SCALES[metric][1](pooled[name])
            rows.append({"method": method, "metric": metric, **pooled, "center_count": len(centers)})
    return pd.DataFrame(rows)
