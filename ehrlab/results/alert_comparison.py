"""Compare the alerts of candidate thresholds: directly, at an equal alert rate, by subgroup and under masking."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from ehrlab.evaluation.alert_budget import find_budget_threshold
from ehrlab.evaluation.alerts import AlertPeriods
from ehrlab.evaluation.subgroups import is_subgroup_evaluable
from ehrlab.results import alert_metrics, schemas, subgroups
from ehrlab.results.complete_cases import build_outcomes, get_patient_table
from ehrlab.results.decision import Choice
from ehrlab.results.result import Result
from ehrlab.results.summary import get_display_names
from ehrlab.results.threshold_comparison import (
    format_row_labels,
    iterate_comparisons,
    iterate_masked_values,
    list_comparator_choices,
    tabulate_comparisons,
)
from ehrlab.results.threshold_metrics import get_prediction_values


def _compute_choice_alerts(result: Result, choice: Choice, periods: AlertPeriods) -> pd.DataFrame:
    return alert_metrics.compute_alert_table(result, choice.method, choice.scale, choice.threshold, periods)


def compare_alerts(result: Result, choices: Sequence[Choice], periods: AlertPeriods) -> pd.DataFrame:
    """Return the alert metrics of each of ``choices``, on the rows that ``iterate_comparisons`` selects."""
    return tabulate_comparisons(
        [
            (candidate, _compute_choice_alerts(common_result, candidate, periods), label)
            for common_result, comparable, label in iterate_comparisons(result, choices)
            for candidate in comparable
        ]
    )


def compare_at_equal_alert_rate(
    result: Result,
    choice: Choice,
    periods: AlertPeriods,
    get_steps: Callable[..., pd.DataFrame] = alert_metrics.compute_step_alerts,
) -> pd.DataFrame:
    """Return each method's alert metrics at its lowest step with an alert rate of at most that of ``choice``, if any.

    ``get_steps`` may be a cached ``compute_step_alerts`` for ``result``, so it is never called on a subset of the rows.
    """
    comparisons = []
    for common_result, comparable, label in iterate_comparisons(result, list_comparator_choices(result, choice)):
        metrics = _compute_choice_alerts(common_result, choice, periods)
        comparisons.append((choice, metrics, label))
        for comparator in comparable[1:]:
            compute_steps = get_steps if common_result is result else alert_metrics.compute_step_alerts
            steps = compute_steps(common_result, comparator.method, comparator.scale, periods)
            if (threshold := find_budget_threshold(steps, metrics["alerts_per_100_days"].item())) is not None:
                comparisons.append((comparator, steps[steps["threshold"] == threshold], label))
    return tabulate_comparisons(comparisons)


def compare_alerts_by_subgroup(
    result: Result, choices: Sequence[Choice], column: str, periods: AlertPeriods
) -> pd.DataFrame:
    """Return the alert metrics in each evaluable subgroup. A patient is in the subgroup of their first prediction."""
    comparisons = []
    for common_result, comparable, label in iterate_comparisons(result, choices):
        follow_up = get_patient_table(common_result, schemas.FOLLOW_UP, comparable[0].method)
        row_groups = subgroups.assign_groups(common_result, column)
        codes = pd.Series(row_groups.codes).groupby(follow_up["patient"].to_numpy()).transform("first").to_numpy()
        for code in np.unique(codes):
            rows = follow_up[is_member := codes == code]
            if not is_subgroup_evaluable(build_outcomes(rows, result.study), rows["group"].to_numpy()):
                continue
            for candidate in comparable:
                values = get_prediction_values(common_result, candidate.method, candidate.scale)[:, is_member]
                metrics = alert_metrics.tabulate_alerts(rows, values, candidate.threshold, periods, result.study)
                comparisons.append((candidate, metrics, label | {"subgroup": str(row_groups.categories[code])}))
    return tabulate_comparisons(comparisons)


def compare_alerts_under_masking(
    result: Result, choices: Sequence[Choice], rate: float, periods: AlertPeriods
) -> pd.DataFrame:
    """Return the first repeat's alert metrics without masking, and averaged over the masks at ``rate``."""
    comparisons = []
    for common_result, candidate, values, label in iterate_masked_values(result, choices, rate):
        follow_up = get_patient_table(common_result, schemas.FOLLOW_UP, candidate.method)
        metrics = alert_metrics.tabulate_alerts(follow_up, values, candidate.threshold, periods, result.study)
        comparisons.append((candidate, metrics, label))
    return tabulate_comparisons(comparisons)


def format_alert_comparison(result: Result, table: pd.DataFrame) -> pd.DataFrame:
    """Format a comparison table for display."""
    display_names, rows = get_display_names(result.study), []
    for row in table.to_dict("records"):
        cells = format_row_labels(row, display_names)
        for name, (label, meaning) in alert_metrics.get_alert_descriptions(result.study).items():
            value, interval = alert_metrics.format_alert_parts(row, name, result.study)
            cells[f"{label}, {meaning}"] = value + f" ({interval.replace(' ', '\xa0')})" * bool(interval)
        rows.append(cells)
    return pd.DataFrame(rows)
