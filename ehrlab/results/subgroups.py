"""Assign patients to subgroups by a column of the patient table, and evaluate a method in each."""

import pandas as pd

from ehrlab.evaluation import subgroups
from ehrlab.evaluation.subgroups import SubgroupPartition
from ehrlab.results import schemas
from ehrlab.results.complete_cases import build_outcomes, restrict_to_method
from ehrlab.results.decision import Choice
from ehrlab.results.result import Result
from ehrlab.results.summary import METRIC_DESCRIPTIONS, RATE_DESCRIPTIONS, format_count_titles, format_estimate
from ehrlab.results.threshold_metrics import get_prediction_values
from ehrlab.sampling.outcomes import Outcomes
from ehrlab.sampling.subgroup_variables import limit_levels, merge_levels, split_values
from ehrlab.settings.report import Grouping

MERGED_NAME_SEPARATOR = " + "  # joins the levels of a merged group that the user did not name


def get_grouping(result: Result, column: str) -> Grouping:
    return next(
        (grouping for grouping in result.study.report.groupings if grouping.column == column), Grouping(column=column)
    )


def get_raw_values(result: Result, column: str) -> pd.Series | None:
    return result.details[schemas.RAW_GROUPINGS][column] if schemas.RAW_GROUPINGS in result.details else None


def is_numeric_grouping(result: Result, column: str) -> bool:
    """Return whether ``result`` stores numeric values of ``column``, to which cut points can apply."""
    return (values := get_raw_values(result, column)) is not None and pd.api.types.is_float_dtype(values)


def _get_default_groups(result: Result, column: str) -> pd.Categorical:
    groups = result.details[schemas.GROUPINGS][column].array
    # remove_unused_categories would sort the codes.
    return groups.remove_categories(groups.categories[groups.value_counts().to_numpy() == 0])


def list_levels(result: Result, column: str) -> pd.Categorical:
    """Return each tested patient's level or band of ``column``, before levels are merged."""
    values, cut_points = get_raw_values(result, column), get_grouping(result, column).cut_points
    # The stored quartiles are those of the full sample, not only of the tested patients.
    if values is None or (is_numeric_grouping(result, column) and not cut_points):
        return _get_default_groups(result, column)
    return split_values(values, cut_points)


def assign_groups(result: Result, column: str) -> pd.Categorical:
    """Return each tested patient's subgroup, after the cut points and merged levels of the [report] section."""
    grouping = get_grouping(result, column)
    if not (grouping.cut_points or grouping.merged_levels):
        return _get_default_groups(result, column)
    return limit_levels(merge_levels(list_levels(result, column), grouping.merged_levels), grouping.merged_levels)


SUBGROUP_METRICS = {
    name: (METRIC_DESCRIPTIONS | RATE_DESCRIPTIONS)[name]
    for name in ("auroc", "observed_expected", "sensitivity", "specificity", "precision")
}
THRESHOLD_FREE_TITLES = tuple(
    METRIC_DESCRIPTIONS[name].name for name in ("auroc", "observed_expected", "calibration_slope")
)
PREVALENCE_DEPENDENT_RATES = ("flagged", "precision")
FLAGGED_COUNT = "flagged_count"


def list_grouping_columns(result: Result) -> list[str]:
    return list(result.details[schemas.GROUPINGS]) if schemas.GROUPINGS in result.details else []


def get_tested_outcomes(result: Result) -> Outcomes:
    return build_outcomes(result.details[schemas.FOLLOW_UP], result.study)


def has_precision(result: Result) -> bool:
    """Return whether the design preserves each subgroup's prevalence. Matching equalizes it between subgroups."""
    return result.study.outcome.has_absolute_risks and result.study.outcome.sampling_design != "matched"


def partition_patients(result: Result, column: str) -> SubgroupPartition:
    design, groups = result.study.outcome, result.details[schemas.FOLLOW_UP]["group"].to_numpy()
    return SubgroupPartition(
        get_tested_outcomes(result),
        groups,
        assign_groups(result, column),
        design.prevalence,
        design.sampling_design != "cohort",
    )


def compute_subgroup_accuracy(
    result: Result, method: str, partition: SubgroupPartition, reference: str | None = None
) -> pd.DataFrame:
    """Return the metrics that need no threshold. ``partition`` divides the patients who have ``method``."""
    scores, risks = (get_prediction_values(result, method, scale) for scale in ("score", "risk"))
    return subgroups.estimate_subgroup_metrics(list(zip(scores, risks, strict=True)), partition, reference=reference)


def compute_subgroup_rates(
    result: Result, choice: Choice, partition: SubgroupPartition, reference: str | None = None
) -> pd.DataFrame:
    """Return rows like those of ``compute_subgroup_accuracy``, for the rates at ``choice.threshold``."""
    flagged = (get_prediction_values(result, choice.method, choice.scale) >= choice.threshold).mean(axis=0)
    counts = pd.DataFrame(
        {
            "subgroup": list(partition.members),
            "metric": FLAGGED_COUNT,
            "value": [flagged[rows].sum() for rows in partition.members.values()],
        }
    )
    rates = subgroups.estimate_subgroup_rates(flagged, partition.patients, partition.select_evaluable(), reference)
    return concatenate_subgroup_metrics(
        counts, rates if has_precision(result) else rates[~rates["metric"].isin(PREVALENCE_DEPENDENT_RATES)]
    )


def evaluate_subgroups(result: Result, choice: Choice, column: str) -> pd.DataFrame:
    result = restrict_to_method(result, choice.method)
    partition = partition_patients(result, column)
    return concatenate_subgroup_metrics(
        compute_subgroup_accuracy(result, choice.method, partition), compute_subgroup_rates(result, choice, partition)
    ).drop(columns="correlation")


def concatenate_subgroup_metrics(accuracy: pd.DataFrame, rates: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([accuracy, rates], ignore_index=True) if len(rates) else accuracy


def format_subgroup_differences(differences: pd.DataFrame) -> pd.DataFrame:
    """Format the result of ``compute_subgroup_differences``, with rates in percentage points."""
    rows: dict[str, dict[str, str]] = {}
    for metric, description in SUBGROUP_METRICS.items():
        for name, _, *numbers in differences[differences["metric"] == metric].to_numpy():
            texts = (
                f"{100 * number:+z.0f}" if metric in RATE_DESCRIPTIONS else f"{number:+z.2f}" for number in numbers
            )
            rows.setdefault(name, {"Subgroup": name})[description.name] = "{} ({} to {})".format(*texts).replace(
                "-", "−"
            )
    return pd.DataFrame(rows.values()).fillna("–")


def format_subgroup_metrics(table: pd.DataFrame, noun: str = "patient") -> pd.DataFrame:
    rows = []
    for name, subgroup_rows in table.set_index("metric").groupby("subgroup", sort=False):
        estimates = subgroup_rows[["value", "low", "high"]]
        row = {"Subgroup": name} | {
            title: f"{subgroup_rows['value'][count]:,.0f}" for title, count in format_count_titles(noun).items()
        }
        for metric in [metric for metric in (*SUBGROUP_METRICS, "calibration_slope") if metric in subgroup_rows.index]:
            value, low, high = estimates.loc[metric]
            is_percentage = metric in RATE_DESCRIPTIONS and not pd.isna(value)
            text = f"{value:.0%} ({low:.0%} to {high:.0%})" if is_percentage else format_estimate(value, low, high)
            row[(METRIC_DESCRIPTIONS | RATE_DESCRIPTIONS)[metric].name] = text
        rows.append(row if "AUROC" in row else row | {"AUROC": "Too small to judge"})
    return pd.DataFrame(rows).fillna("–")
