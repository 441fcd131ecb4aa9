"""The alert metrics at one threshold, without those from which a small number of patients could be derived."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Floats
from ehrlab.evaluation.alerts import WARNING_BIN_COLUMNS
from ehrlab.report.disclosure.cell_suppression import is_small_count
from ehrlab.results.alert_metrics import compute_alert_table, get_alert_periods, get_recorded_periods
from ehrlab.results.decision import Choice
from ehrlab.results.result import Result
from ehrlab.settings.report import Decision

_GROUP_COUNTS = (4, 2)  # of warning times, tried in this order
_FIGURES = frozendict(  # by the count of patients that they depend on
    caught=("events_alerted", "median_warning", "alerts_per_event"),
    alerted=("patients_alerted", "alerts_per_100_days", "alerts_per_event"),
)


@dataclass(frozen=True)
class ControlledAlerts:
    row: dict[str, float]  # the periods, and the publishable metrics with their limits
    withheld: list[str]
    is_missed_small: bool  # whether ``events_alerted`` is withheld only because few events had no alert in time
    warning_fractions: list[float]  # of events, in equal parts of the credit window; empty if withheld


def compute_controlled_alerts(result: Result, choice: Choice, decision: Decision | None) -> ControlledAlerts:
    """Return the alerts at ``choice``, with the periods of ``decision``, or without one those of the study."""
    periods = get_recorded_periods(decision.figures if decision else {}) or get_alert_periods(result.study)
    table = compute_alert_table(result, choice.method, choice.scale, choice.threshold, periods)
    return select_publishable_alerts(table.iloc[0], result.study.report.minimum_count)


def compute_stop_alerts(
    result: Result, choice: Choice, thresholds: Floats, selected: ControlledAlerts
) -> list[ControlledAlerts]:
    """Return the alerts at each of ``thresholds``, with the periods of the already published ``selected``."""
    periods, all_thresholds = get_recorded_periods(selected.row), np.r_[selected.row["threshold"], thresholds]
    assert periods
    table = compute_alert_table(result, choice.method, choice.scale, all_thresholds, periods)
    return select_spaced_alerts(table, result.study.report.minimum_count)[1:]


def select_spaced_alerts(table: pd.DataFrame, minimum_count: int) -> list[ControlledAlerts]:
    """Apply ``select_publishable_alerts`` to each row in turn, allowing for the counts that earlier rows reveal.

    Only the first row keeps its warning times, whose differences would otherwise need the same control.
    """
    published: dict[str, list[float]] = {"caught": [], "alerted": [], "false": []}
    controlled: list[ControlledAlerts] = []
    for _, row in table.iterrows():
        counts = {"caught": row["caught_count"], "alerted": row["alerted_count"]}
        counts["false"] = counts["alerted"] - counts["caught"]
        is_close = {
            name: is_small_count(np.subtract(published[name], count), minimum_count).any()
            for name, count in counts.items()
        }
        alerts = select_publishable_alerts(row, minimum_count)
        available_figures = {
            name: {figure for figure in figures if figure in alerts.row} for name, figures in _FIGURES.items()
        }
        withheld = {figure for name in _FIGURES if is_close[name] for figure in _FIGURES[name]}
        if is_close["false"] and available_figures["caught"] - withheld:
            withheld |= set(_FIGURES["alerted"])
        is_revealed = {name: bool(figures - withheld) for name, figures in available_figures.items()}
        for name in counts:
            published[name] += [counts[name]] * is_revealed.get(name, all(is_revealed.values()))
        names = [name for name in alerts.row if name.removesuffix("_low").removesuffix("_high") not in withheld]
        controlled.append(
            replace(
                alerts,
                row={name: alerts.row[name] for name in names},
                withheld=sorted({*alerts.withheld, *withheld}),
                warning_fractions=[] if controlled else alerts.warning_fractions,
            )
        )
    return controlled


def select_publishable_alerts(row: pd.Series, minimum_count: int) -> ControlledAlerts:
    """Apply small-cell suppression to a row of ``compute_alert_table``."""
    detected_count, alerted = row["caught_count"], row["alerted_count"]
    is_detected_small, is_missed_small, is_alerted_small, is_never_alerted_small, is_false_small = is_small_count(
        [
            detected_count,
            row["event_count"] - detected_count,
            alerted,
            row["patient_count"] - alerted,
            alerted - detected_count,
        ],
        minimum_count,
    )
    is_withheld = {
        "events_alerted": is_detected_small or is_missed_small,
        "median_warning": is_detected_small,
        "alerts_per_100_days": is_alerted_small or is_never_alerted_small or is_false_small,
        "alerts_per_event": is_detected_small or is_missed_small or is_never_alerted_small or is_false_small,
        "patients_alerted": is_alerted_small or is_never_alerted_small or is_false_small,
    }
    names = [name + suffix for name in is_withheld if not is_withheld[name] for suffix in ("", "_low", "_high")]
    fractions, counts = (
        row[[name + suffix for name in WARNING_BIN_COLUMNS]].to_numpy(float) for suffix in ("", "_count")
    )
    warning_fractions = (
        np.reshape(fractions, (group_count, -1)).sum(axis=1).tolist()
        for group_count in _GROUP_COUNTS
        if detected_count
        and not is_missed_small
        and not is_small_count(counts.reshape(group_count, -1).sum(axis=1), minimum_count).any()
    )
    return ControlledAlerts(
        {name: float(row[name]) for name in ("threshold", "silencing_period", "credit_window", *names)},
        [name for name in is_withheld if is_withheld[name]],
        bool(is_missed_small and detected_count >= minimum_count),
        next(warning_fractions, []),
    )
