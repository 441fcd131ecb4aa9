"""Compute and format all metrics at a threshold, for pages, reports, slides and decisions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ehrlab.core.arrays import Floats
from ehrlab.evaluation.confidence_intervals import WeightedPatients, compute_rate_intervals
from ehrlab.evaluation.operating_points import (
    CONFUSION_COLUMNS,
    compute_event_rate,
    compute_net_benefit,
    compute_weighted_operating_points,
)
from ehrlab.results import schemas
from ehrlab.results.complete_cases import get_patient_mask
from ehrlab.results.method_comparison import get_weighted_patients
from ehrlab.results.result import Result

type Row = Mapping[Any, Any] | pd.Series
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
CONFUSION_LABELS = {"caught": "Caught", "false_alarms": "False alarms", "missed": "Missed", "cleared": "Rightly left"}
_RATE_DESCRIPTIONS = {
    "flagged": ("Flagged", "of all patients"),
    "sensitivity": ("Sensitivity", "of events are caught"),
    "specificity": ("Specificity", "of the rest are left alone"),
    "precision": ("Precision", "of flags are right"),
    "npv": ("NPV", "of all-clears are right"),
    "needed": ("Number to evaluate", "flags per event caught"),
}


def compute_threshold_metrics(result: Result, method: str, scale: str, thresholds: ArrayLike) -> pd.DataFrame:
    """Return ``compute_weighted_threshold_metrics`` for the held-out predictions of ``method``.

    If the index repeats, the counts are of predictions, which the further column ``is_repeated`` marks.
    """
    values = get_prediction_values(result, method, scale)
    table = compute_weighted_threshold_metrics(
        get_weighted_patients(result, method), values, scale, thresholds, result.study.outcome.has_absolute_risks
    )
    return table.assign(is_repeated=1) if result.study.is_repeated else table


def get_row_noun(row: Row) -> str:
    """Return what the counts of ``row`` are of: "patient" or "prediction"."""
    return "prediction" if row.get("is_repeated") == 1 else "patient"


def get_prediction_values(result: Result, method: str, scale: str) -> Floats:
    """Return the held-out risks or scores, with shape (repeats, patients)."""
    return (
        result.get_method_rows(schemas.PREDICTIONS, method)[scale]
        .to_numpy()
        .reshape(-1, get_patient_mask(result, method).sum())
    )


def compute_weighted_threshold_metrics(
    patients: WeightedPatients, values: Floats, scale: str, thresholds: ArrayLike, has_prevalence: bool
) -> pd.DataFrame:
    """Return, for each threshold, weighted counts, rates, the number ``needed`` to evaluate, and net benefit.

    Rates have the limits NAME_low and NAME_high. The confusion counts also appear as integers, NAME_per, out of ``per``
    patients: 1,000, or more for a rare event. If ``has_prevalence`` is False, they are out of 100 cases and 100
    controls, and ``needed`` is NaN.
    """
    thresholds = np.atleast_1d(np.asarray(thresholds, float))
    case, weight = np.tile(patients.case, len(values)), np.tile(patients.weight / len(values), len(values))
    points, limits = (
        compute_weighted_operating_points(values.ravel(), case, weight, thresholds),
        compute_rate_intervals(patients, values, thresholds),
    )
    event_rate = float(np.average(patients.case, weights=patients.weight))
    per = next(per for per in (1000, 10_000, 100_000, 1_000_000) if per * event_rate >= 10 or per == 1_000_000)
    per, event_rate = (per, event_rate) if has_prevalence else (200, 0.5)
    exact_counts = (
        per * event_rate * points["sensitivity"].fillna(0),
        per * (1 - event_rate) * (1 - points["specificity"].fillna(1)),
    )
    # Round so that the totals of events, flagged patients and all patients are preserved.
    event_count, true_positives = round(per * event_rate), np.round(exact_counts[0]).astype(int)
    false_positives = (
        np.round(exact_counts[0] + exact_counts[1]).astype(int) - true_positives
        if has_prevalence
        else np.round(exact_counts[1]).astype(int)
    )
    false_positives = np.minimum(false_positives, per - event_count)
    rounded_counts = dict(
        zip(
            CONFUSION_COLUMNS,
            (true_positives, event_count - true_positives, false_positives, per - event_count - false_positives),
            strict=True,
        )
    )
    extra_columns = {"per": per} | {f"{name}_per": count for name, count in rounded_counts.items()}
    for needed_suffix, precision_suffix in (("", ""), ("_low", "_high"), ("_high", "_low")):
        extra_columns[f"needed{needed_suffix}"] = 1 / limits[f"precision{precision_suffix}"].where(
            has_prevalence & (points["caught"] > 0)
        )
    if scale == "risk":
        extra_columns |= compute_net_benefit(points)
    return pd.concat([points, limits.filter(regex="_low$|_high$"), pd.DataFrame(extra_columns)], axis=1)


def format_threshold_sentence(row: Row) -> str:
    true_positives, false_negatives, false_positives = (int(row[f"{name}_per"]) for name in CONFUSION_COLUMNS[:3])
    if not is_population_row(row):
        return (
            f"Of 100 cases, {_format_count_clause(true_positives)} flagged and "
            f"{_format_count_clause(false_negatives)} missed. "
            f"Of 100 controls, {_format_count_clause(false_positives)} flagged."
        )
    flagged_count = true_positives + false_positives
    flagged_text = (
        f"Of {row['per']:,.0f} {get_row_noun(row)}s, {_format_count_clause(flagged_count, row['flagged'])} flagged."
    )
    if not flagged_count:
        return f"{flagged_text} {false_negatives:,} will have the event, and are missed."
    true_positive_text = _format_count(true_positives, row["caught"]).capitalize()
    false_negative_text = _format_count_clause(false_negatives, row["missed"], " who will")
    return f"{flagged_text} {true_positive_text} of them will have the event, and {false_negative_text} missed."


def is_population_row(row: Row) -> bool:
    """Return whether the counts in ``row`` refer to a population, and not to 100 cases and 100 controls."""
    return bool(row["per"] >= 1000)


def get_rate_descriptions(has_prevalence: bool) -> dict[str, tuple[str, str]]:
    """Return each rate's name and meaning. Without a known prevalence, only sensitivity and specificity apply."""
    return (
        _RATE_DESCRIPTIONS
        if has_prevalence
        else {name: _RATE_DESCRIPTIONS[name] for name in ("sensitivity", "specificity")}
    )


def _format_count(count: int, exact_count: float) -> str:
    """Format ``count``, distinguishing a small ``exact_count`` that rounds to 0 from a true zero."""
    return f"{count:,}" if count else "fewer than 1" if exact_count > 1e-9 else "none"


def _format_count_clause(count: int, exact_count: float = 0, qualifier: str = "") -> str:
    count_text = _format_count(count, exact_count)
    return f"{count_text}{qualifier} {'is' if count == 1 or count_text.startswith('fewer') else 'are'}"


def format_threshold(threshold: float, scale: str) -> str:
    """Format ``threshold`` with all its digits, because a rounded threshold would flag different patients."""
    value = round(100 * threshold, 13) if scale == "risk" else threshold
    return np.format_float_positional(value + 0.0, trim="-") + "%" * (scale == "risk")


def format_rate_parts(row: Row, name: str) -> tuple[str, str]:
    """Format the rate ``name``, or the number ``needed``, as a value and an interval."""
    value, low, high = (row[name + suffix] for suffix in ("", "_low", "_high"))
    if np.isnan(value):
        return "–", ""
    if name == "needed":
        return f"{value:,.1f}", f"{low:,.1f} to {high:,.1f}"
    return f"{value:.1%}", f"{100 * low:.1f} to {high:.1%}"


def format_rate_with_interval(row: Row, name: str) -> str:
    value, interval = format_rate_parts(row, name)
    return f"{value} ({interval.replace(' ', _NO_BREAK_SPACE)})" if interval else value


RARE_EVENT_RATE = 0.05  # below this event rate, risk steps are spaced logarithmically
_MAX_DISCRETE_VALUE_COUNT = 100  # a score with no more distinct values gets a step at each
_MAX_STEP_FRACTION = 0.01  # of the patients between two steps, above which the gap is subdivided


def build_slider_steps(predictions: pd.DataFrame, scale: str) -> Floats:
    """Return a few hundred round thresholds that span the predictions, with finer steps where patients are dense."""
    values = np.sort(predictions[scale].to_numpy())
    low, high = values[0], values[-1]
    if scale == "risk" and compute_event_rate(predictions) < RARE_EVENT_RATE and high > 0:
        steps = np.array([float(f"{digits}e{power}") for power in range(-8, 0) for digits in range(10, 101)])
        steps = np.unique(steps[steps <= 1])
        first, last = np.searchsorted(steps, [max(values[len(values) // 200], high / 1e4), high], side="right")
        steps = steps[max(first - 1, 0) : last + 1]
    elif (
        scale == "score"
        and len(distinct_values := np.unique(values)) <= _MAX_DISCRETE_VALUE_COUNT
        and (distinct_values == distinct_values.round(3)).all()
    ):
        return np.append(
            distinct_values, round(high + (np.diff(distinct_values).min() if len(distinct_values) > 1 else 1), 3)
        )
    else:
        low = 0 if 0 <= low <= high <= 1 else low
        digits = 2 - int(np.floor(np.log10((high - low) or 1) - 1e-9))
        steps = np.round(np.arange(np.floor(low * 10**digits), np.floor(high * 10**digits) + 2) / 10**digits, digits)
        steps = steps[steps <= 1] if scale == "risk" else steps
    for _ in range(2):
        dense_mask = np.diff(np.searchsorted(values, steps)) > max(_MAX_STEP_FRACTION * len(values), 20)
        finer_steps = steps[:-1][dense_mask, None] + np.diff(steps)[dense_mask, None] * np.arange(1, 10) / 10
        steps = np.union1d(steps, np.round(finer_steps, 12))
    return steps + 0


def list_table_thresholds(predictions: pd.DataFrame, scale: str) -> Floats:
    """Return about a dozen round thresholds, for a table."""
    values = np.unique(predictions[scale])
    if scale == "risk":
        steps = np.array([0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 20, 25, 30, 40, 50, 60, 70, 80]) / 100
        return steps[steps <= max(values[-1], steps[0])][-12:].round(3)
    if values[0] >= 0 and values[-1] <= 1:
        return np.array([0.1, 0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8, 0.9])
    return np.unique([float(f"{value:.4g}") for value in np.quantile(values, np.linspace(0, 1, 11), method="nearest")])
