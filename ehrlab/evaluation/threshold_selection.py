"""Select a threshold for a clinical criterion, and estimate its out-of-bag performance."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Floats, Ints
from ehrlab.evaluation.bootstrap import compute_percentile_interval, run_bootstrap
from ehrlab.evaluation.operating_points import compute_classification_rates, compute_operating_points

Criterion = Literal["sensitivity", "precision", "capacity", "worth", "youden", "f1", "f2"]
MAX_CANDIDATE_COUNT = 2000
OUT_OF_BAG_DRAW_COUNT, _MAX_CLUSTER_COUNT = 200, 500
_TOLERANCE = 1e-9  # absorbs rounding, so that 80% of ten weighted events is eight


@dataclass(frozen=True)
class ThresholdTarget:
    """A criterion for selecting a threshold."""

    criterion: Criterion
    value: float = np.nan  # a proportion or, for "worth", the false positives accepted per true positive


def list_candidate_thresholds(predictions: pd.DataFrame, scale: str) -> Floats:
    """Return ascending thresholds, one for each distinct split of the patients.

    At most about ``MAX_CANDIDATE_COUNT`` are returned, evenly spaced along the ROC curve. Each is rounded to the fewest
    digits that give the same split.
    """
    points = compute_operating_points(predictions, scale, max_count=MAX_CANDIDATE_COUNT)
    upper_bounds = points["threshold"].to_numpy()[:0:-1]
    lower_bounds, thresholds = np.append(min(0, upper_bounds[0]) - 1, upper_bounds[:-1]), upper_bounds.copy()
    for digits in range(15, -1, -1):
        rounded = np.round(upper_bounds, digits)
        rounded = np.where(rounded > upper_bounds, np.round(rounded - 10.0**-digits, digits), rounded)
        thresholds = np.where((rounded > lower_bounds) & (rounded <= upper_bounds), rounded, thresholds)
    return thresholds + 0


def select_threshold_index(confusion_counts: Floats, target: ThresholdTarget) -> Ints:
    """Return the index of the threshold that best meets ``target``, or -1 if none meets it.

    ``confusion_counts`` holds TP, FN, FP and TN on its first axis, and ascending thresholds on its last. A tie goes to
    the highest threshold, which flags the fewest patients.
    """
    true_positives, _, false_positives, _ = confusion_counts
    rates_by_name = compute_classification_rates(*confusion_counts)
    match target.criterion:
        case "sensitivity":
            objective = np.where(rates_by_name["sensitivity"] >= target.value - _TOLERANCE, 0, np.nan)
        case "precision":
            objective = np.where(rates_by_name["precision"] >= target.value - _TOLERANCE, true_positives, np.nan)
        case "capacity":
            objective = np.where(
                rates_by_name["flagged"] <= target.value + _TOLERANCE, rates_by_name["flagged"], np.nan
            )
        case "worth":
            objective = np.where(
                true_positives * target.value > false_positives, true_positives - false_positives / target.value, np.nan
            )
        case "youden":
            objective = rates_by_name["sensitivity"] + rates_by_name["specificity"]
        case _:
            objective = rates_by_name[target.criterion]
    objective = np.where(
        np.isnan(objective) | (true_positives + false_positives == 0), -np.inf, np.round(objective, 12)
    )
    best_index = objective.shape[-1] - 1 - np.argmax(objective[..., ::-1], axis=-1)
    return np.where(np.isfinite(objective.max(axis=-1)), best_index, -1)


def assign_clusters(groups: Ints, seed: int) -> Ints:
    """Merge ``groups`` at random into at most ``_MAX_CLUSTER_COUNT`` clusters, which leaves the variance unchanged."""
    group_indices = pd.factorize(groups)[0]
    return np.random.default_rng(seed).permutation(group_indices.max() + 1)[group_indices] % _MAX_CLUSTER_COUNT


def estimate_out_of_bag_rates(
    predictions: pd.DataFrame, groups: Ints, scale: str, thresholds: Floats, target: ThresholdTarget, seed: int
) -> dict[str, float]:
    """Return the rates when a threshold is selected in each bootstrap draw and evaluated on its out-of-bag patients.

    The result also has the 95% percentile interval of the selected thresholds, and the fraction of draws that met
    ``target``. Counts are pooled over those draws.
    """
    cluster_indices = np.resize(assign_clusters(groups, seed), len(predictions))
    cluster_count = cluster_indices.max() + 1
    bin_indices, bin_count = np.searchsorted(thresholds, predictions[scale], side="right"), len(thresholds) + 1
    flat_indices = (
        (predictions["outcome"].to_numpy() != 1) * cluster_count + cluster_indices
    ) * bin_count + bin_indices
    weights = np.bincount(flat_indices, predictions["weight"], 2 * cluster_count * bin_count).reshape(
        2, cluster_count, bin_count
    )
    weight_above = np.ascontiguousarray(np.cumsum(weights[..., ::-1], axis=-1)[..., ::-1])

    def compute_confusion_counts(weights: Floats) -> Floats:
        """Return TP, FN, FP and TN from ``weights``: each class's total, followed by its weight at the thresholds."""
        flagged, totals = weights[..., 1:], weights[..., :1]
        return np.array([flagged[0], totals[0] - flagged[0], flagged[1], totals[1] - flagged[1]])

    def evaluate_draws(counts: Floats) -> Floats:
        selected_indices = select_threshold_index(compute_confusion_counts(counts.T @ weight_above), target)
        is_out_of_bag, selected_indices = counts[:, selected_indices >= 0] == 0, selected_indices[selected_indices >= 0]
        bins = np.column_stack([np.zeros_like(selected_indices), selected_indices + 1])
        out_of_bag_weights = (weight_above[..., bins] * is_out_of_bag[..., None]).sum(axis=1)
        return np.vstack([thresholds[selected_indices], compute_confusion_counts(out_of_bag_weights)[..., 0]])

    draws = np.hstack(run_bootstrap(evaluate_draws, np.arange(cluster_count), seed, 1, OUT_OF_BAG_DRAW_COUNT)[1])
    pooled_rates = {name: float(rate) for name, rate in compute_classification_rates(*draws[1:].sum(axis=1)).items()}
    low, high = compute_percentile_interval(draws[0])
    return pooled_rates | {
        "threshold_low": float(low),
        "threshold_high": float(high),
        "reached": draws.shape[1] / OUT_OF_BAG_DRAW_COUNT,
    }
