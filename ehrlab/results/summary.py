"""Format a ``Result`` for display: metric descriptions, headlines and summary tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ehrlab.core.errors import join_with_conjunction
from ehrlab.evaluation.calibration_curves import DISTANCE_METRICS
from ehrlab.evaluation.operating_points import compute_averaged_curve, compute_event_rate
from ehrlab.results import schemas
from ehrlab.results.complete_cases import CountFormatter, describe_patients, get_stacked_metrics, restrict_result
from ehrlab.results.result import Result
from ehrlab.settings import IndexRule
from ehrlab.study import Study


@dataclass(frozen=True)
class MetricDescription:
    name: str
    meaning: str
    ideal: float | None = None  # set if neither higher nor lower is better


METRIC_DESCRIPTIONS = {
    "auroc": MetricDescription(
        "AUROC", "How often a patient with the event scores above one without. 0.5 is a coin toss."
    ),
    "auprc": MetricDescription(
        "AUPRC", "Precision, averaged over thresholds. Guessing gives the share of patients with the event."
    ),
    "c_index": MetricDescription(
        "C-index", "How often the patient whose event comes first scores higher, over all follow-up."
    ),
    "uno_c": MetricDescription("Uno's C", "The C-index for events up to the horizon, corrected for loss to follow-up."),
    "c_within_sets": MetricDescription(
        "C within sets", "How often a case scores above a control of its own matched set."
    ),
    "precision_at_80_recall": MetricDescription(
        "Precision at 80% recall", "The share of flags that are right, when enough are raised to catch 80% of events."
    ),
    "brier": MetricDescription("Brier score", "The mean squared error of the risks. Lower is better."),
    "calibration_slope": MetricDescription("Calibration slope", "1 is ideal. Below 1, the risks are too extreme.", 1),
    "observed_expected": MetricDescription("Observed / expected", "1 is ideal. Above 1, the risks are too low.", 1),
    "ici": MetricDescription("ICI", "The mean gap between predicted and observed risk. 0 is ideal.", 0),
    "e50": MetricDescription("E50", "The median gap between predicted and observed risk.", 0),
    "e90": MetricDescription("E90", "The gap between predicted and observed risk that 90% of patients stay within.", 0),
    "hazard_slope": MetricDescription(
        "Hazard slope", "The calibration slope from a Cox or Fine-Gray model of the times to event. 1 is ideal.", 1
    ),
}
DISCRIMINATION_METRICS = ("auroc", "auprc", "c_index", "uno_c", "c_within_sets")
CALIBRATION_METRICS = ("brier", "calibration_slope", "observed_expected")
CURVE_METRICS = ("ici", "e50", "e90", "hazard_slope")
CURVE_HELP = (
    "ICI (the integrated calibration index), E50 and E90 are the mean, median and 90th percentile of the gap between "
    "a patient's predicted risk and the curve. 0 is ideal, and 0.02 is two percentage points. With times to event, the "
    "hazard slope is the calibration slope from a Cox or Fine-Gray model, and 1 is ideal."
)
RATE_DESCRIPTIONS = {
    "sensitivity": MetricDescription(
        "Sensitivity", "Of those who have the event, the share flagged. Also called recall."
    ),
    "specificity": MetricDescription("Specificity", "Of those who do not have the event, the share not flagged."),
    "precision": MetricDescription("Precision", "Of those flagged, the share who have the event. Also called PPV."),
    "npv": MetricDescription("NPV", "Of those not flagged, the share who do not have the event."),
    "accuracy": MetricDescription("Accuracy", "The share of all patients put on the right side."),
    "f1": MetricDescription("F1", "The harmonic mean of sensitivity and precision."),
    "f2": MetricDescription("F2", "Like F1, with sensitivity counted as twice as important."),
}


def get_display_names(study: Study) -> dict[str, str]:
    """Return each method's display name by label. For the study of a result, it names the model that was fitted."""
    return study.display_names


def format_period(length: float, unit: str) -> str:
    """Format a duration, as "3 years" for 1,095 days or "48 hours" for 2,880 minutes."""
    if unit == "days" and length >= 360 and abs(length / 365.25 - round(length / 365.25)) < 0.01:
        length, unit = round(length / 365.25), "years"
    elif unit == "minutes" and length >= 120 and length % 60 == 0:
        length, unit = length / 60, "hours"
    return f"{length:,.6g} {unit.removesuffix('s') if length == 1 else unit}"


def format_risk_percentage(risk: float) -> str:
    """Format ``risk`` as a percentage, but never as 0% or 100%."""
    return "–" if np.isnan(risk) else "over 99%" if risk > 0.99 else "under 0.1%" if risk < 0.001 else f"{risk:.1%}"


def format_headline(result: Result) -> str:
    """Describe the evaluated patients, the outcome and the validation design."""
    study, rows = result.study, result.get_first_repeat(result.methods[0])
    horizon_text = (
        f" within {format_period(study.horizon, study.data.time_unit)}"
        if len(result.survival) and study.horizon
        else ""
    )
    design_text = (
        "leaving out one matched set at a time"
        if study.validation.folds == "sets"
        else f"{rows['fold'].nunique()}-fold cross-validation"
    )
    if study.validation.leave_one_out:
        design_text = f'leaving out each centre of "{study.validation.leave_one_out}" in turn'
    if (repeat_count := result.predictions["repeat"].nunique()) > 1:
        design_text += f", repeated {repeat_count} times"
    if study.validation.test_share:
        design_text = f"a random {study.validation.test_share:.0%} held out"
    if holdout := study.validation.holdout:
        design_text = f"held out: {holdout}"
    sample_text, person_count = f"{len(rows):,} patients", result.flow.query("unit == 'patients'")["people"].iloc[-1]
    if not np.isnan(person_count):
        sample_text = f"{len(rows):,} rows" + (
            "" if holdout or study.validation.test_share else f" of {person_count:,.0f} people"
        )
    if result.study.is_repeated:
        patient_count, case_count = rows["patient_id"].nunique(), rows["patient_id"][rows["outcome"] == 1].nunique()
        noun = "patients" if np.isnan(person_count) else "episodes"
        return (
            f'{len(rows):,} predictions for {patient_count:,} {noun}. The outcome "{result.outcome}" followed '
            f"{int(rows['outcome'].sum()):,} of them{horizon_text}, in {case_count:,} {noun}. Each patient was "
            f"scored by a model that never saw them ({design_text})."
        )
    return (
        f'{sample_text}, {int(rows["outcome"].sum()):,} with the outcome "{result.outcome}"{horizon_text}. '
        f"Each was scored by a model that never saw them ({design_text})."
    )


def format_schedule(rule: IndexRule, unit: str, record_text: str) -> str:
    """Describe the times of a repeated index. ``record_text`` describes the records of ``rule.each``."""
    origin = f"“{rule.origin}”" if rule.origin else ""
    suffix = f" after {origin}" if origin else ""
    if rule.times:
        periods = [format_period(time, unit) for time in sorted(set(rule.times))]
        text = f"at {join_with_conjunction(periods)}{suffix}"
    else:
        start = f"{format_period(rule.start, unit)}{suffix}" if rule.start else origin
        text = (
            f"every {format_period(rule.every, unit).removeprefix('1 ')}"
            if rule.every
            else f"at each record of {record_text}"
        )
        text += f" from {start}" if start else " from time 0" * bool(rule.every)
    return text + ("" if rule.until is None else f" until {format_period(rule.until, unit)}{suffix}")


def format_prevalence_note(study: Study) -> str:
    if study.outcome.prevalence is None:
        return ""
    return (
        f"Risks, precision and net benefit are for a population in which {100 * study.outcome.prevalence:.3g}% have "
        "the event. Risks were scaled to that share, so this sample cannot check it."
    )


def format_estimate(value: float, low: float, high: float, digits: int = 2) -> str:
    return "–" if np.isnan(value) else f"{value:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def format_estimates(rows: pd.DataFrame) -> list[str]:
    """Format each of ``rows``. A metric keeps one number of decimals, set by its narrowest interval."""
    digits = np.where((rows["high"] - rows["low"]).groupby(rows["metric"]).transform("min") < 0.06, 3, 2)
    digits[rows["metric"].isin(DISTANCE_METRICS)] = 3
    return [format_estimate(*row) for row in zip(rows["value"], rows["low"], rows["high"], digits, strict=True)]


def format_result_metrics(result: Result, metrics: Sequence[str], table: str = "metrics") -> pd.DataFrame:
    """Apply ``format_metrics`` to the result's table named ``table``."""
    return format_metrics(get_stacked_metrics(result, table), metrics, result.study)


def format_metrics(
    rows: pd.DataFrame, metrics: Sequence[str], study: Study, format_count: CountFormatter = "{:,}".format
) -> pd.DataFrame:
    """Return a row for each method, with each of ``metrics`` as "0.83 (0.79 to 0.87)".

    If ``rows`` has the column ``subset``, a method has a row in each subset, and a first column names its patients.
    """
    rows = rows[rows["metric"].isin(metrics) & (rows.get("rate", 0) == 0)]
    cells = rows.assign(text=format_estimates(rows))
    keys = ["subset", "patients", "method"] if "subset" in rows else ["method"]
    labels = rows[keys].drop_duplicates()
    wide = cells.pivot(index=keys, columns="metric", values="text").reindex(labels.set_index(keys).index)
    columns = {
        f"{(METRIC_DESCRIPTIONS | RATE_DESCRIPTIONS)[metric].name} (95% interval)": wide[metric].fillna("–").to_numpy()
        for metric in metrics
        if metric in wide
    }
    table = pd.DataFrame({"Method": labels["method"].map(get_display_names(study)).to_numpy()} | columns)
    if "subset" in rows:
        patients = [describe_patients(name, count, study, format_count) for name, count, _ in labels.to_numpy()]
        table.insert(0, "Patients", patients)
    return table


def compute_method_curves(result: Result, kind: str) -> pd.DataFrame:
    """Return every method's "roc" or "pr" curve. For an incomplete score, pass a result from ``restrict_result``."""
    result = restrict_result(result)
    tables = {
        method: compute_averaged_curve(result.get_method_rows(schemas.PREDICTIONS, method), kind)
        for method in result.compared_methods
    }
    return pd.concat(tables, names=["method"]).reset_index("method")


def get_event_rate(result: Result) -> float:
    return compute_event_rate(result.get_method_rows(schemas.PREDICTIONS, result.methods[0]))


def list_matched_variables(result: Result) -> list[str]:
    return result.details[schemas.MATCHED]["variable"].tolist() if schemas.MATCHED in result.details else []


def format_top_features(result: Result, table: str = "features", max_count: int = 10) -> pd.DataFrame:
    """Return a column for each method, with its top ``max_count`` rows of "features", "variables" or "ranking"."""
    display_names, matched = get_display_names(result.study), list_matched_variables(result)

    def mark_matched(feature: str) -> str:
        return feature + " (matched)" * any(feature == name or feature.startswith(f"{name} =") for name in matched)

    columns = {}
    for method in result.methods:
        top_rows = result.get_method_rows(table, method).query("importance > 0").head(max_count)
        cells = list(map(mark_matched, top_rows["feature"]))
        if schemas.TOP_TEN in result.details:
            selection_frequencies = (
                result.get_method_rows(schemas.TOP_TEN, method)
                .query("table == @table")
                .set_index(["feature", "domain"])["share"]
            )
            cells = [
                f"{cell} · {selection_frequencies.get((feature.removesuffix(f', {domain}'), domain), 0):.0%}"
                for cell, feature, domain in zip(cells, top_rows["feature"], top_rows["domain"], strict=True)
            ]
        if cells:
            columns[display_names[method]] = pd.Series(cells, range(1, len(cells) + 1), object)
    return pd.DataFrame(columns).fillna("").reset_index(names="#")


def format_top_ten_note(result: Result) -> str:
    """Explain the percentages beside a small sample's top features, or return "" if there are none."""
    if schemas.TOP_TEN not in result.details:
        return ""
    return (
        "The sample is small, so each feature shows how often it reached the top ten across the cross-validation's "
        "models. Those models share most of their patients: new patients would change the list more."
    )


def list_distinct_notes(result: Result) -> list[tuple[str, str]]:
    """Return each distinct note, with the display names of the methods that it concerns."""
    display_names = get_display_names(result.study)
    methods_by_note: dict[str, list[str]] = {}
    for method, notes in result.notes.items():
        for note in notes:
            methods_by_note.setdefault(note, []).append(display_names.get(method, "Data"))
    return [(", ".join(methods), note) for note, methods in methods_by_note.items()]


def format_log_rank_test(result: Result, method: str) -> str:
    """Return a sentence on the log-rank test between the risk groups of ``method``, or "" if there is no test."""
    if (
        schemas.LOG_RANK not in result.details
        or (rows := result.get_method_rows(schemas.LOG_RANK, method).dropna()).empty
    ):
        return ""
    test = rows.iloc[0]
    p_text = "p < 0.001" if test["p"] < 0.001 else f"p = {test['p']:.3f}"
    text = (
        f"Log-rank test between thirds of the score: χ² = {test['statistic']:.1f} "
        f"({test['degrees_of_freedom']:.0f} df), {p_text}."
    )
    has_competing_events = result.details[schemas.FOLLOW_UP]["competing"].any()
    if has_competing_events:
        text += " It compares cause-specific hazards, so competing events are censored."
    return text


def format_count_titles(noun: str) -> dict[str, str]:
    """Map a column title to each of the counts "patients" and "events", which count rows of the kind ``noun``."""
    return {f"{noun.capitalize()}s": "patients", "Events" if noun == "patient" else "Followed by the event": "events"}


def format_observed_risks(groups: pd.DataFrame, noun: str = "patient") -> pd.DataFrame:
    def format_risk(risk: float, low: float, high: float) -> str:
        if np.isnan(risk):
            return "Nobody followed that long"
        return f"{risk:.0%}" if np.isnan(low) else f"{risk:.1%} ({low:.1%} to {high:.1%})"

    counts = format_count_titles(noun)
    counts |= {"Competing events": "competing"} if groups["competing"].any() else {}
    return pd.DataFrame(
        {title: groups[name].map("{:,}".format) for title, name in counts.items()}
        | {"Predicted": groups["predicted"].map(format_risk_percentage)}
        | {
            "Observed (95% interval)": list(
                map(format_risk, groups["observed"], groups["low"], groups["high"], strict=True)
            )
        }
    )
