"""All metrics of many sets of predictions, with intervals from one shared bootstrap."""

from collections.abc import Callable, Mapping, Sequence, Sized
from hashlib import sha256
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Floats, Ints
from ehrlab.evaluation.bootstrap import (
    DRAW_COUNT,
    WeightedSums,
    compute_percentile_interval,
    map_over_predictions,
    run_bootstrap,
    share_weight_rows,
)
from ehrlab.evaluation.calibration import CalibrationMetrics
from ehrlab.evaluation.discrimination import Concordance, CurveAreas, ScoreRanking
from ehrlab.evaluation.operating_points import HALF_THRESHOLD_METRICS, compute_classification_rates
from ehrlab.sampling.outcomes import Outcomes

# Takes counts and weights, each of shape (rows, draws), and returns the metrics of each set of predictions.
MetricFunction = Callable[[Floats, Floats], list[dict[str, Floats]]]
Draws = dict[str, Floats]  # by metric: the point estimate, then its value in each draw


def tabulate_metric_draws[Key](draws: Mapping[Key, Draws]) -> dict[Key, pd.DataFrame]:
    """Return a table of metric, value and 95% percentile limits for each entry of ``draws``."""
    return {
        key: pd.DataFrame(
            [(name, values[0], *compute_percentile_interval(values[1:])) for name, values in metric_draws.items()],
            columns=["metric", "value", "low", "high"],
        )
        for key, metric_draws in draws.items()
    }


def bootstrap_metrics[Key](
    predictions: Mapping[Key, Sequence[tuple[Floats, Floats]]],
    outcomes: Outcomes,
    groups: Ints,
    *,
    sets: Ints | None = None,
    prevalence: float | None = None,
    seed: int = 0,
    workers: int = 1,
    draw_count: int = DRAW_COUNT,
) -> dict[Key, Draws]:
    """Return the point estimate and bootstrap draws of every metric, for each entry of ``predictions``.

    An entry has a (score, risk) pair for each repeat, and values are averaged over repeats. Whole ``groups`` are drawn,
    identically for every entry, so differences are paired. Censoring weights are re-estimated in each draw.
    """
    is_weighted = prevalence is not None or sets is not None or not outcomes.is_known.all()
    weight_rows, groups = share_weight_rows(groups, is_weighted=is_weighted)
    # In the order of time, concordance reads the counts in sequence.
    order = slice(None) if outcomes.duration is None or weight_rows is not None else outcomes.descending_time_order
    outcomes = outcomes.take(order)
    weights = outcomes.reweight_to_prevalence(outcomes.weights, prevalence)
    # A sampled control represents many, and the bootstrap cannot draw high-scoring controls that the sample missed. So
    # every second draw, but not the point estimate, adds one control above all scores, as a mid-p interval would.
    pseudo_control_weight = (
        max(float(weights[outcomes.is_control].mean() - weights[outcomes.is_case].mean()), 0) if prevalence else 0
    )

    def build_discrimination_function(score: Floats) -> Callable[[Floats, Floats, Floats], dict[str, Floats]]:
        ranking = ScoreRanking(score[order], weight_rows)
        curves = CurveAreas(ranking, outcomes.is_case)
        concordance = None if outcomes.duration is None else Concordance(ranking, outcomes)
        pairs = None if sets is None else np.array(ranking.count_pairs_within_sets(outcomes.is_case, sets[order]))

        def compute_discrimination(counts: Floats, weights: Floats, censoring_weights: Floats) -> dict[str, Floats]:
            areas = curves.compute_areas(weights, pseudo_control_weight * (np.arange(counts.shape[1], dtype=float) % 2))
            values = dict(zip(("auroc", "auprc", "precision_at_80_recall"), areas, strict=True))
            if concordance:
                values["c_index"], values["uno_c"] = concordance.compute_indices(counts, censoring_weights)
            if pairs is not None:
                values["c_within_sets"] = np.divide(*(pairs @ counts))
            return values

        return compute_discrimination

    # Masking leaves some predictions unchanged, such as an existing score's. Evaluate duplicates once.
    key_by_digest: dict[bytes, Key] = {}
    canonical_keys = {
        key: key_by_digest.setdefault(sha256(np.array(repeats).data).digest(), key)
        for key, repeats in predictions.items()
    }
    distinct = {key: predictions[key] for key in key_by_digest.values()}
    scores, risks = ([repeat[part] for repeats in distinct.values() for repeat in repeats] for part in (0, 1))
    functions = map_over_predictions(build_discrimination_function, scores, len(outcomes), workers)
    calibrated_indices = [index for index, risk in enumerate(risks) if not np.isnan(risk).any()]
    calibration = (
        CalibrationMetrics(
            [risks[index][order] for index in calibrated_indices], outcomes.is_case, weights, weight_rows, workers
        )
        if calibrated_indices
        else None
    )

    def compute_metrics(counts: Floats, weights: Floats) -> list[dict[str, Floats]]:
        censoring_weights = outcomes.compute_censoring_weights(counts) if prevalence else weights
        values = [function(counts, weights, censoring_weights) for function in functions]
        if calibration:
            for name, rows in calibration.compute_metrics(weights, weights if prevalence else counts).items():
                for index, row in zip(calibrated_indices, rows, strict=True):
                    values[index][name] = row
        return values

    values = _bootstrap_repeat_means(
        compute_metrics, distinct, outcomes, groups, prevalence, seed, workers, draw_count=draw_count, row_order=order
    )
    return {key: values[canonical_key] for key, canonical_key in canonical_keys.items()}


def compute_half_threshold_metrics[Key](
    scores: Mapping[Key, Sequence[Floats]],
    outcomes: Outcomes,
    groups: Ints,
    *,
    prevalence: float | None,
    seed: int = 0,
    workers: int = 1,
) -> dict[Key, pd.DataFrame]:
    """Return tables of F1, F2, sensitivity and precision, with intervals, when ``score >= 0.5`` is flagged."""
    is_flagged = np.array([score >= 0.5 for repeats in scores.values() for score in repeats])[:, None]
    decisions = np.hstack([is_flagged, ~is_flagged])
    confusion_sums = WeightedSums(np.hstack([decisions & outcomes.is_case, decisions & ~outcomes.is_case]), None)

    def compute_metrics(_: Floats, weights: Floats) -> list[dict[str, Floats]]:
        return [
            {name: rate for name, rate in compute_classification_rates(*sums).items() if name in HALF_THRESHOLD_METRICS}
            for sums in confusion_sums.compute_sums(weights)
        ]

    return tabulate_metric_draws(
        _bootstrap_repeat_means(compute_metrics, scores, outcomes, groups, prevalence, seed, workers)
    )


def _bootstrap_repeat_means[Key](
    metric_function: MetricFunction,
    repeats_by_key: Mapping[Key, Sized],
    outcomes: Outcomes,
    groups: Ints,
    prevalence: float | None,
    seed: int,
    workers: int,
    **bootstrap_options: Any,
) -> dict[Key, Draws]:
    """Bootstrap the mean over each key's repeats. ``metric_function`` lists the repeats of all keys in order."""

    def compute_metrics(counts: Floats) -> dict[Key, dict[str, Floats]]:
        weights = np.ascontiguousarray(
            outcomes.reweight_to_prevalence(outcomes.compute_censoring_weights(counts), prevalence)
        )
        values = iter(metric_function(counts, weights))
        repeat_metrics = {key: list(islice(values, len(repeats))) for key, repeats in repeats_by_key.items()}
        return {
            key: dict(zip(runs[0], np.mean([list(run.values()) for run in runs], axis=0), strict=True))
            for key, runs in repeat_metrics.items()
        }

    point_estimates, blocks = run_bootstrap(compute_metrics, groups, seed, workers, **bootstrap_options)
    return {
        key: {
            name: np.concatenate([value, *(block[key][name] for block in blocks)]) for name, value in estimates.items()
        }
        for key, estimates in point_estimates.items()
    }
