"""Confusion counts, rates and net benefit by threshold. A patient at or above a threshold is flagged."""

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.evaluation.confidence_intervals import WeightedPatients, count_thresholds_reached
from ehrlab.evaluation.survival import assign_risk_groups

CONFUSION_COLUMNS = ("caught", "missed", "false_alarms", "cleared")
CURVE_POINT_COUNT = 600
HALF_THRESHOLD_METRICS = ("f1", "f2", "sensitivity", "precision")  # the PsDF paper reports these at a score of 0.5


def compute_operating_points(
    predictions: pd.DataFrame, scale: str, thresholds: Floats | None = None, *, max_count: int | None = None
) -> pd.DataFrame:
    """Return one method's confusion counts and rates at each of ``thresholds``, by default at every distinct value.

    ``scale`` is "score" or "risk". Counts are weighted for censoring and prevalence, and averaged over repeats. An
    undefined rate is NaN. ``max_count`` selects about that many distinct values, evenly spaced along the ROC curve.
    """
    weight = predictions["weight"].to_numpy() / predictions["repeat"].nunique()
    return compute_weighted_operating_points(
        predictions[scale].to_numpy(), predictions["outcome"].to_numpy() == 1, weight, thresholds, max_count=max_count
    )


def compute_weighted_operating_points(
    values: Floats, case: Bools, weight: Floats, thresholds: Floats | None, *, max_count: int | None = None
) -> pd.DataFrame:
    bin_indices: Ints
    if thresholds is None:
        known_indices = np.flatnonzero(weight > 0)
        values, case, weight = values[known_indices], case[known_indices], weight[known_indices]
        sorted_thresholds, bin_indices = np.unique(values, return_inverse=True)
        thresholds, bin_indices = np.append(np.inf, sorted_thresholds[::-1]), bin_indices + 1
        threshold_indices = np.arange(len(thresholds))
    else:
        sorted_thresholds, thresholds = np.unique(thresholds), np.asarray(thresholds, float)
        bin_indices = count_thresholds_reached(values, sorted_thresholds)
        threshold_indices = len(sorted_thresholds) - np.searchsorted(sorted_thresholds, thresholds)

    # Row 0 is controls and row 1 cases. Column k is the weight in the k highest bins.
    bin_count = len(sorted_thresholds) + 1
    histograms = np.bincount(bin_indices + bin_count * case, weight, 2 * bin_count).reshape(2, bin_count)
    cumulative_weights = np.zeros((2, bin_count + 1))
    np.cumsum(histograms[:, ::-1], axis=1, out=cumulative_weights[:, 1:])
    totals, labels = cumulative_weights[:, -1:], None
    if max_count is not None and len(thresholds) > max_count:
        with np.errstate(invalid="ignore"):
            control_weights, case_weights = cumulative_weights[:, :-1]
            arc_lengths = case_weights / totals[1] + 1 - (totals[0] - control_weights) / totals[0]
        indices = np.searchsorted(arc_lengths, np.linspace(0, arc_lengths[-1], max_count))
        labels = threshold_indices = np.union1d(indices, len(thresholds) - 1)
        thresholds = thresholds[labels]
    (fp, tp), (tn, fn) = (flagged := cumulative_weights[:, threshold_indices]), totals - flagged
    counts = {"threshold": thresholds, "caught": tp, "missed": fn, "false_alarms": fp, "cleared": tn}
    return pd.DataFrame(counts | compute_classification_rates(tp, fn, fp, tn), labels)


def compute_classification_rates(tp: Floats, fn: Floats, fp: Floats, tn: Floats) -> dict[str, Floats]:
    with np.errstate(invalid="ignore"):
        return {
            "flagged": (tp + fp) / (tp + fp + fn + tn),
            "sensitivity": tp / (tp + fn),
            "specificity": tn / (tn + fp),
            "precision": tp / (tp + fp),
            "npv": tn / (tn + fn),
            "accuracy": (tp + tn) / (tp + fp + fn + tn),
            "f1": 2 * tp / (2 * tp + fn + fp),
            "f1_of_non_events": 2 * tn / (2 * tn + fn + fp),
            "f2": 5 * tp / (5 * tp + 4 * fn + fp),
        }


def compute_curve_points(predictions: pd.DataFrame, scale: str) -> pd.DataFrame:
    """Return about ``CURVE_POINT_COUNT`` operating points, evenly spaced along the ROC curve."""
    return compute_operating_points(predictions, scale, max_count=CURVE_POINT_COUNT)


def compute_event_rate(predictions: pd.DataFrame) -> float:
    """Return the weighted proportion of patients with the event."""
    return float(np.average(predictions["outcome"].eq(1).fillna(False), weights=predictions["weight"]))


def compute_averaged_curve(predictions: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Return the ROC (``kind="roc"``) or precision-recall (``"pr"``) curve, averaged vertically over repeats."""
    if predictions["repeat"].nunique() == 1:
        return compute_curve_points(predictions, "score")
    grid = np.linspace(0, 1, CURVE_POINT_COUNT + 1)
    repeats = [compute_operating_points(rows, "score") for _, rows in predictions.groupby("repeat")]
    if kind == "roc":
        sensitivity = np.mean(
            [np.interp(grid + 1e-12, 1 - points["specificity"], points["sensitivity"]) for points in repeats], axis=0
        )
        return pd.DataFrame({"specificity": np.append(1, 1 - grid), "sensitivity": np.append(0, sensitivity)})
    point_indices = [np.searchsorted(points["sensitivity"], np.maximum(grid - 1e-12, 1e-12)) for points in repeats]
    precision = np.mean(
        [points["precision"].to_numpy()[indices] for points, indices in zip(repeats, point_indices, strict=True)],
        axis=0,
    )
    return pd.DataFrame({"sensitivity": grid, "precision": precision})


def compute_decision_curve(predictions: pd.DataFrame, thresholds: Floats) -> pd.DataFrame:
    """Return the net benefit per patient of flagging ``risk >= threshold``, and of flagging all (column
    ``everyone``)."""
    return pd.DataFrame(
        {"threshold": thresholds} | compute_net_benefit(compute_operating_points(predictions, "risk", thresholds))
    )


def compute_net_benefit(points: pd.DataFrame) -> dict[str, pd.Series]:
    """Return both net benefits at ``points``. A false positive has weight ``t / (1 - t)`` (Vickers and Elkin, 2006)."""
    total = sum(points[name] for name in CONFUSION_COLUMNS)
    tp, fn, fp, tn = (points[name] / total for name in CONFUSION_COLUMNS)
    cost = points["threshold"] / (1 - points["threshold"].where(points["threshold"] < 1))
    return {"net_benefit": tp - cost * fp, "everyone": tp + fn - cost * (fp + tn)}


def compute_calibration_groups(patients: WeightedPatients, risk: Floats) -> pd.DataFrame:
    """Return the mean predicted risk and observed event rate in three to ten quantile groups of ``risk``."""
    group_indices, rows = assign_risk_groups(risk, patients.case), []
    for group_mask in (group_indices == group_index for group_index in np.unique(group_indices[patients.weight > 0])):
        case_mask, predicted = (
            group_mask & patients.case,
            np.average(risk[group_mask], weights=patients.weight[group_mask]),
        )
        rows.append(
            (
                group_mask.sum(),
                case_mask.sum(),
                0,
                predicted,
                *patients.estimate_proportion(case_mask * 1.0, group_mask * 1.0),
            )
        )
    return pd.DataFrame(rows, columns=["patients", "events", "competing", "predicted", "observed", "low", "high"])
