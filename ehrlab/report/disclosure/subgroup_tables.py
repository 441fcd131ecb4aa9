"""Results by subgroup, without small cells and without the patient values that bound a numeric column's quartiles."""

import re
from itertools import pairwise

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.data import column_roles
from ehrlab.evaluation.subgroups import MIN_OUTCOME_COUNT
from ehrlab.report.disclosure.cell_suppression import compute_patient_fractions, select_publishable_rows
from ehrlab.report.disclosure.differencing import select_groups
from ehrlab.report.disclosure.published_table import WITHHELD
from ehrlab.report.disclosure.text_redaction import RARE_PLACEHOLDER, FeatureNameRedactor, redact_dates
from ehrlab.results import schemas, subgroups
from ehrlab.results.decision import Choice
from ehrlab.results.result import Result
from ehrlab.results.subgroups import MERGED_NAME_SEPARATOR, assign_groups, get_grouping, list_levels

_MAX_DEFAULT_COLUMNS = 4
_RANGE = re.compile(r"(-?\d[\d.e-]*)(?: to (-?\d[\d.e-]*))?")


def select_reported_columns(result: Result) -> list[str]:
    available_columns = subgroups.list_grouping_columns(result)
    if requested_columns := result.study.report.subgroups:
        return [column for column in requested_columns if column in available_columns]
    grouped_columns = [
        grouping.column for grouping in result.study.report.groupings if grouping.column in available_columns
    ]
    return list(
        dict.fromkeys(
            [*grouped_columns, *column_roles.find_role_columns("subgroup", available_columns)[:_MAX_DEFAULT_COLUMNS]]
        )
    )


def build_subgroup_tables(
    result: Result, choice: Choice, redactor: FeatureNameRedactor, *, include_rates: bool
) -> dict[str, pd.DataFrame]:
    """Return a table for each column, of its publishable subgroups. Without ``include_rates``, none uses the
    threshold."""
    groupings = {name: assign_groups(result, name) for name in select_reported_columns(result)}
    if not groupings:
        return {}
    codes = [groups.codes.astype(np.int64) for groups in groupings.values()]
    minimum_count, predictions = (
        result.study.report.minimum_count,
        result.get_method_rows(schemas.PREDICTIONS, choice.method),
    )
    flagged = (predictions[choice.scale].to_numpy() >= choice.threshold).reshape(-1, len(codes[0])).mean(axis=0)
    outcome = predictions["outcome"].to_numpy(float, na_value=np.nan)[: len(flagged)]
    is_event, is_non_event = outcome == 1, outcome == 0

    fractions = compute_patient_fractions(predictions.head(len(flagged)))
    publish_masks = _select_publishable_groups(codes, outcome, fractions, minimum_count, redactor)
    evaluated_masks = [
        mask & (np.minimum(np.bincount(column, is_event), np.bincount(column, is_non_event)) >= MIN_OUTCOME_COUNT)
        for column, mask in zip(codes, publish_masks, strict=True)
    ]
    sensitivity_masks, specificity_masks = (
        select_groups(
            codes, np.c_[flagged, 1 - flagged] * (class_mask * fractions)[:, None], minimum_count, evaluated_masks
        )
        if include_rates
        else evaluated_masks
        for class_mask in (is_event, is_non_event)
    )
    tables = {name: pd.DataFrame() for name in groupings}
    for index, (name, groups) in enumerate(groupings.items()):
        if not publish_masks[index].any():
            continue
        table = subgroups.format_subgroup_metrics(
            subgroups.evaluate_subgroups(result, choice, name), result.study.row_noun
        )
        rate_masks = {"Sensitivity": sensitivity_masks[index], "Specificity": specificity_masks[index]}
        rate_masks["Precision"] = sensitivity_masks[index] & specificity_masks[index]
        for rate in rate_masks.keys() & set(table):
            table[rate] = table[rate].mask(evaluated_masks[index] & ~rate_masks[rate], WITHHELD)
        table["Subgroup"] = _redact_group_names(result, name, list(groups.categories), redactor.min_row_count)
        dropped_columns = ["Calibration slope", *([] if include_rates else rate_masks)]
        tables[name] = table[publish_masks[index]].drop(columns=dropped_columns, errors="ignore")
    return tables


def select_publishable_folds(result: Result, method: str, redactor: FeatureNameRedactor) -> Ints:
    """Return the first repeat's folds whose counts may be published in addition to those of the subgroups."""
    predictions = result.get_first_repeat(method)
    codes = [assign_groups(result, name).codes.astype(np.int64) for name in select_reported_columns(result)]
    outcome = predictions["outcome"].to_numpy(float, na_value=np.nan)
    masks = _select_publishable_groups(
        [*codes, predictions["fold"].to_numpy(np.int64)],
        outcome,
        compute_patient_fractions(predictions),
        result.study.report.minimum_count,
        redactor,
    )
    if result.study.is_repeated:  # a center's counts are of patients, who may have rows in both classes
        patients = predictions.groupby("patient_id").agg({"fold": "first", "outcome": "max"})
        cells = pd.crosstab(patients["fold"], patients["outcome"].fillna(0)).reindex(
            range(len(masks[-1])), fill_value=0
        )
        masks[-1] = select_publishable_rows(cells, result.study.report.minimum_count, eligible_mask=masks[-1])
    return np.flatnonzero(masks[-1])


def _select_publishable_groups(
    codes: list[Ints], outcome: Floats, patient_fractions: Floats, minimum_count: int, redactor: FeatureNameRedactor
) -> list[Bools]:
    # Patients minus events is a third published count, if some were censored.
    strata = np.column_stack([outcome == 1, outcome == 0, *[outcome != 1] * bool(np.isnan(outcome).any())])
    eligible_masks = [np.bincount(column) >= redactor.min_row_count for column in codes]
    return select_groups(codes, strata * patient_fractions[:, None], minimum_count, eligible_masks)


def _redact_group_names(result: Result, column: str, groups: list[str], minimum_count: int) -> list[str]:
    """Return publishable group names. A merged group's default name lists its levels, which may be rare or be data."""
    sizes, merged_levels = list_levels(result, column).value_counts(), get_grouping(result, column).merged_levels
    is_numeric = result.details[schemas.TRAINING].query("name == @column and kind == 'category'").empty
    labels = dict(zip(sizes.index, _redact_labels(sizes.index.tolist(), is_numeric), strict=True))

    def redact_group_name(group: str) -> str:
        if group not in merged_levels:
            return labels.get(group, group)
        if group != MERGED_NAME_SEPARATOR.join(merged_levels[group]):
            return redact_dates(group)
        level_labels = (
            labels[level] if sizes[level] >= minimum_count else RARE_PLACEHOLDER
            for level in merged_levels[group]
            if level in labels
        )
        return MERGED_NAME_SEPARATOR.join(dict.fromkeys(level_labels))

    return list(map(redact_group_name, groups))


def _redact_labels(labels: list[str], is_numeric: bool) -> list[str]:
    """Replace each range's bounds, which are two patients' values, by rounded cut points."""
    range_matches = [range_match for label in labels if (range_match := _RANGE.fullmatch(label))]
    if not is_numeric or not any(range_match[2] for range_match in range_matches):
        return list(map(redact_dates, labels))
    try:
        cuts = [f"{float(f'{float(range_match[1]):.2g}'):,.10g}" for range_match in range_matches[1:]]
    except ValueError:
        cuts = []
    if cuts and len(set(cuts)) == len(cuts):
        middle_labels = (f"about {low} to {high}" for low, high in pairwise(cuts))
        rounded_labels = [f"under about {cuts[0]}", *middle_labels, f"about {cuts[-1]} or more"]
    else:
        rounded_labels = [
            f"part {number} of {len(range_matches)}, from the lowest" for number in range(1, len(range_matches) + 1)
        ]
    replacements = dict(zip((range_match[0] for range_match in range_matches), rounded_labels, strict=True))
    return [replacements.get(label) or redact_dates(label) for label in labels]
