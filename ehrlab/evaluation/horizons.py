"""Time-dependent AUROC and Brier score, at multiples of the study's horizon."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Floats, Ints
from ehrlab.evaluation.bootstrap import WeightedSums, compute_percentile_interval, run_bootstrap, share_weight_rows
from ehrlab.evaluation.discrimination import CurveAreas, ScoreRanking
from ehrlab.evaluation.training_variance import FIXED_MODELS, TrainingVariance
from ehrlab.sampling.outcomes import Outcomes

_HORIZON_MULTIPLES = np.arange(1, 9) / 4
_MIN_COUNT = 10  # of events up to a horizon, and of patients still at risk at it


def list_horizons(outcomes: Outcomes) -> list[float]:
    """Return the study's horizon, and each quarter multiple up to twice it that has enough events and follow-up."""
    assert outcomes.duration is not None
    return [
        time
        for time in (outcomes.horizon * _HORIZON_MULTIPLES).tolist()
        if time == outcomes.horizon
        or min((outcomes.duration[outcomes.event] <= time).sum(), (outcomes.duration >= time).sum()) >= _MIN_COUNT
    ]


def bootstrap_horizon_metrics(
    scores: Mapping[str, Sequence[Floats]],
    probabilities: Mapping[str, Floats],
    horizons: Sequence[float],
    outcomes: Outcomes,
    groups: Ints,
    *,
    seed: int = 0,
    workers: int = 1,
) -> dict[tuple[str, str, float], Floats]:
    """Return the estimate followed by its bootstrap draws, keyed by method, metric and horizon.

    ``auroc`` is the cumulative/dynamic AUC of each method's ``scores``, averaged over repeats. ``brier`` uses its event
    ``probabilities``, with one row per horizon. The method "" is the null model, which predicts the observed risk. A
    competing event is a known non-event. Censoring weights are re-estimated in each draw.
    """
    horizon_outcomes = [replace(outcomes, horizon=horizon) for horizon in horizons]
    is_weighted = not all(outcome.is_known.all() for outcome in horizon_outcomes)
    weight_rows, groups = share_weight_rows(groups, is_weighted=is_weighted)
    rankings = {method: [ScoreRanking(score, weight_rows) for score in repeats] for method, repeats in scores.items()}
    curves = [
        {method: [CurveAreas(ranking, outcome.is_case) for ranking in repeats] for method, repeats in rankings.items()}
        for outcome in horizon_outcomes
    ]

    def build_brier_sums(horizon_index: int) -> WeightedSums:
        """Sum the patients, the cases, and then the squared errors of each of ``probabilities``."""
        case = horizon_outcomes[horizon_index].is_case
        errors = [(case - probability[horizon_index]) ** 2 for probability in probabilities.values()]
        return WeightedSums(np.array([np.ones(len(case)), case, *errors])[:, None], weight_rows)

    brier_sums = list(map(build_brier_sums, range(len(horizons) if probabilities else 0)))

    def compute_metrics(counts: Floats) -> dict[tuple[str, str, float], Floats]:
        metrics = {}
        for horizon_index, outcome in enumerate(horizon_outcomes):
            weights = np.ascontiguousarray(outcome.compute_censoring_weights(counts))
            for method, repeats in curves[horizon_index].items():
                metrics[method, "auroc", outcome.horizon] = np.mean(
                    [curve.compute_areas(weights)[0] for curve in repeats], axis=0
                )
            if probabilities:
                total, cases, *squared_errors = brier_sums[horizon_index].compute_sums(weights)[:, 0]
                for method, squared_error in zip(probabilities, squared_errors, strict=True):
                    metrics[method, "brier", outcome.horizon] = squared_error / total
                metrics["", "brier", outcome.horizon] = cases / total * (1 - cases / total)
            del weights  # before the next horizon's are allocated
        return metrics

    point_estimates, blocks = run_bootstrap(compute_metrics, groups, seed, workers)
    return {key: np.concatenate([value, *(block[key] for block in blocks)]) for key, value in point_estimates.items()}


def tabulate_horizons(
    draws: Mapping[tuple[str, str, float], Floats], variance: TrainingVariance = FIXED_MODELS
) -> pd.DataFrame:
    """Return rows of method, metric, horizon, value, low and high. ``variance`` applies to every horizon."""
    rows = [
        (
            method,
            metric,
            horizon,
            values[0],
            *compute_percentile_interval(variance.widen_draws({metric: values}, method)[metric][1:]),
        )
        for (method, metric, horizon), values in draws.items()
    ]
    return pd.DataFrame(rows, columns=["method", "metric", "horizon", "value", "low", "high"])
