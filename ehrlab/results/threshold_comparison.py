"""Compare candidate thresholds: directly, at equal workload, by subgroup and under masking."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Floats
from ehrlab.evaluation.operating_points import CONFUSION_COLUMNS
from ehrlab.evaluation.threshold_selection import ThresholdTarget
from ehrlab.results import masking, schemas, subgroups, threshold_criteria, threshold_metrics
from ehrlab.results.complete_cases import (
    describe_patients,
    get_availability,
    get_patient_mask,
    join_score_names,
    select_common_patients,
)
from ehrlab.results.decision import RISK_LEVELS, Choice, list_scales
from ehrlab.results.method_comparison import get_weighted_patients
from ehrlab.results.result import Result
from ehrlab.results.summary import get_display_names
from ehrlab.sampling.existing_scores import has_enough_outcomes


def compare_thresholds(result: Result, choices: Sequence[Choice]) -> pd.DataFrame:
    """Return the threshold metrics of each of ``choices``, on the patients that ``iterate_comparisons`` selects."""
    return tabulate_comparisons(
        [
            (
                candidate,
                threshold_metrics.compute_threshold_metrics(
                    common_result, candidate.method, candidate.scale, candidate.threshold
                ),
                label,
            )
            for common_result, comparable, label in iterate_comparisons(result, choices)
            for candidate in comparable
        ]
    )


def list_comparator_choices(result: Result, choice: Choice) -> list[Choice]:
    """Return ``choice``, followed by one without a threshold for each other method."""
    methods = (method for method in result.compared_methods if method != choice.method)
    return [choice, *(Choice(method, list_scales(result, method)[0], np.nan) for method in methods)]


def compare_at_equal_workload(
    result: Result,
    choice: Choice,
    get_points: Callable[..., pd.DataFrame] = threshold_criteria.compute_candidate_points,
) -> pd.DataFrame:
    """Return each method's metrics at its lowest threshold that flags no more patients than ``choice``, if any.

    ``get_points`` may be a cached ``compute_candidate_points`` for ``result``, so it is never called on a subset of the
    patients.
    """
    comparisons = []
    for common_result, comparable, label in iterate_comparisons(result, list_comparator_choices(result, choice)):
        metrics = threshold_metrics.compute_threshold_metrics(
            common_result, choice.method, choice.scale, choice.threshold
        )
        comparisons.append((choice, metrics, label))
        for other_choice in comparable[1:]:
            points = (get_points if common_result is result else threshold_criteria.compute_candidate_points)(
                common_result, other_choice.method, other_choice.scale
            )
            threshold = threshold_criteria.find_target_threshold(
                points, ThresholdTarget("capacity", metrics["flagged"].item())
            )
            if threshold is not None:
                comparisons.append(
                    (
                        other_choice,
                        threshold_metrics.compute_threshold_metrics(
                            common_result, other_choice.method, other_choice.scale, threshold
                        ),
                        label,
                    )
                )
    return tabulate_comparisons(comparisons)


def compare_by_subgroup(result: Result, choices: Sequence[Choice], column: str) -> pd.DataFrame:
    """Return the metrics of ``choices`` in each evaluable subgroup of ``column``, weighted as on the Subgroups page."""
    comparisons = []
    for common_result, comparable, label in iterate_comparisons(result, choices):
        partition = subgroups.partition_patients(common_result, column)
        weights = partition.patients
        rates = {
            candidate: subgroups.compute_subgroup_rates(common_result, candidate, partition)
            for candidate in (comparable if partition.is_case_control else ())
        }
        for name, rows in partition.select_evaluable().items():
            patients = replace(weights, case=weights.case[rows], weight=weights.weight[rows], group=weights.group[rows])
            for candidate in comparable:
                values = threshold_metrics.get_prediction_values(common_result, candidate.method, candidate.scale)[
                    :, rows
                ]
                metrics = threshold_metrics.compute_weighted_threshold_metrics(
                    patients, values, candidate.scale, candidate.threshold, result.study.outcome.has_absolute_risks
                )
                if partition.is_case_control:
                    metrics = _replace_rates(metrics, rates[candidate][rates[candidate]["subgroup"] == name])
                comparisons.append((candidate, metrics, label | {"subgroup": str(name)}))
    return tabulate_comparisons(comparisons)


def _replace_rates(metrics: pd.DataFrame, rates: pd.DataFrame) -> pd.DataFrame:
    """In a case-control design, replace the rates in ``metrics`` by the subgroup's ``rates``, and drop the others.

    ``compute_weighted_threshold_metrics`` would treat the subgroup's own numbers of cases and controls as fixed.
    """
    by_metric = rates.set_index("metric").reindex(subgroups.PREVALENCE_DEPENDENT_RATES)
    columns = {
        f"{metric}{suffix}": by_metric[source][metric]
        for metric in by_metric.index
        for suffix, source in (("", "value"), ("_low", "low"), ("_high", "high"))
    }
    for suffix, opposite in (("", ""), ("_low", "_high"), ("_high", "_low")):
        columns[f"needed{suffix}"] = 1 / columns[f"precision{opposite}"] if columns["precision"] > 0 else np.nan
    return metrics.assign(**columns).drop(columns=metrics.filter(regex="^(npv|accuracy)").columns)


def iterate_comparisons(
    result: Result, choices: Sequence[Choice]
) -> Iterator[tuple[Result, list[Choice], dict[str, str]]]:
    """Yield a result for each set of patients that ``choices[0]`` shares with a choice, starting with its own.

    Each comes with the choices available for all of those patients and, if any score is incomplete, a label for the
    column "patients".
    """
    availability, first_method, seen_masks = get_availability(result), choices[0].method, set()
    if not any(candidate.method in availability for candidate in choices):
        yield result, list(choices), {}
        return
    for choice in choices:
        included = get_patient_mask(result, first_method, choice.method)
        if included.tobytes() in seen_masks:
            continue
        seen_masks.add(included.tobytes())
        if included.all() or has_enough_outcomes(subgroups.get_tested_outcomes(result).take(included)):
            comparable = [
                candidate for candidate in choices if get_patient_mask(result, candidate.method)[included].all()
            ]
            score_names = join_score_names(availability.keys() & {first_method, choice.method}, result.study)
            label = {"patients": describe_patients(score_names, int(included.sum()), result.study)}
            yield select_common_patients(result, (first_method, choice.method)), comparable, label


def list_masking_rates(result: Result) -> list[float]:
    rates = result.details[schemas.MASKS]["rate"] if schemas.MASKS in result.details else pd.Series()
    return sorted(rates[rates > 0].unique().tolist())


def iterate_masked_values(
    result: Result, choices: Sequence[Choice], rate: float
) -> Iterator[tuple[Result, Choice, Floats, dict[str, str]]]:
    """Like ``iterate_comparisons``, with each choice's values in the first repeat, and masked at ``rate``."""
    for common_result, comparable, label in iterate_comparisons(result, choices):
        for candidate in comparable:
            masks = result.get_method_rows(schemas.MASKS, candidate.method)
            if masking.is_maskable(result, candidate.method) and len(masks := masks[masks["rate"] == rate]):
                unmasked = threshold_metrics.get_prediction_values(common_result, candidate.method, candidate.scale)[:1]
                masked = common_result.get_masked_predictions(masks, candidate.scale)
                for masking_rate, values in ((0, unmasked), (rate, masked)):
                    yield common_result, candidate, values, label | {"hidden": masking.format_rate(masking_rate)}


def compare_under_masking(result: Result, choices: Sequence[Choice], rate: float) -> pd.DataFrame:
    """Return the first repeat's metrics without masking, and averaged over the masks at ``rate``."""
    comparisons = []
    for common_result, candidate, values, label in iterate_masked_values(result, choices, rate):
        patients = get_weighted_patients(common_result, candidate.method)
        metrics = threshold_metrics.compute_weighted_threshold_metrics(
            patients, values, candidate.scale, candidate.threshold, result.study.outcome.has_absolute_risks
        )
        comparisons.append((candidate, metrics, label))
    return tabulate_comparisons(comparisons)


def tabulate_comparisons(comparisons: Sequence[tuple[Choice, pd.DataFrame, dict[str, str]]]) -> pd.DataFrame:
    rows = [
        labels | {"method": choice.method, "scale": choice.scale} | metrics.to_dict("records")[0]
        for choice, metrics, labels in comparisons
    ]
    return pd.DataFrame(rows)


def format_row_labels(row: threshold_metrics.Row, display_names: Mapping[str, str]) -> dict[str, str]:
    """Format the cells that identify one ``row`` of a comparison table."""
    cells = {key.capitalize(): row[key] for key in ("patients", "subgroup") if key in row}
    cells |= {"Method": display_names[row["method"]]} if "method" in row else {}
    cells["Threshold"] = (
        f"{row['scale'].capitalize()}\xa0≥\xa0{threshold_metrics.format_threshold(row['threshold'], row['scale'])}"
    )
    return cells | ({"Hidden": row["hidden"]} if "hidden" in row else {})


def format_threshold_comparison(result: Result, table: pd.DataFrame) -> pd.DataFrame:
    """Format a comparison table for display. Counts are included only if all rows have the same denominator."""
    display_names, rows = get_display_names(result.study), []
    rates = {
        name: description
        for name, description in threshold_metrics.get_rate_descriptions(
            result.study.outcome.has_absolute_risks
        ).items()
        if name != "npv"
    }
    include_counts = "subgroup" not in table and result.study.outcome.has_absolute_risks and table["per"].nunique() == 1
    for row in table.to_dict("records"):
        cells = format_row_labels(row, display_names)
        cells |= {
            description[0]: threshold_metrics.format_rate_with_interval(row, name)
            for name, description in rates.items()
        }
        for cell in CONFUSION_COLUMNS[:3] if include_counts else ():
            cells[f"{threshold_metrics.CONFUSION_LABELS[cell]} per {row['per']:,}"] = f"{row[f'{cell}_per']:,}"
        rows.append(cells)
    return pd.DataFrame(rows)


def compute_risk_level_metrics(result: Result, choice: Choice) -> pd.DataFrame:
    """Return each risk level's proportion of ``patients`` and of ``events``, and its observed ``risk``."""
    patients, values = (
        get_weighted_patients(result, choice.method),
        threshold_metrics.get_prediction_values(result, choice.method, choice.scale),
    )
    level_indices, rows = choice.assign_levels(values), []
    for level_index, name in enumerate(RISK_LEVELS):
        membership = (level_indices == level_index).mean(axis=0)
        proportions = {
            "patients": patients.estimate_proportion(membership, np.ones(len(membership))),
            "events": patients.estimate_proportion(membership * patients.case, 1.0 * patients.case),
            "risk": patients.estimate_proportion(membership * patients.case, membership),
        }
        keys = list(proportions) if result.study.outcome.has_absolute_risks else ["events"]
        columns = {
            key + suffix: proportions[key][index] for key in keys for index, suffix in enumerate(("", "_low", "_high"))
        }
        rows.append({"level": name} | columns)
    return pd.DataFrame(rows)


def format_risk_level_metrics(table: pd.DataFrame, row_noun: str = "patient") -> pd.DataFrame:
    titles = {"patients": f"Share of the {row_noun}s", "events": "Share of the events", "risk": "Had the event"}
    return pd.DataFrame(
        {"Level": row["level"].capitalize()}
        | {
            title: threshold_metrics.format_rate_with_interval(row, name)
            for name, title in titles.items()
            if name in row
        }
        for row in table.to_dict("records")
    )


def drop_high_threshold(choice: Choice) -> Choice:
    return replace(choice, high=None)
