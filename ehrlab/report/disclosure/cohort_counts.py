"""The cohort's counts and patient flow, under disclosure control."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ehrlab.core.table_schema import TableSchema
from ehrlab.report.disclosure.cell_suppression import format_controlled_count, is_small_count, select_publishable_rows
from ehrlab.report.disclosure.eligibility_rules import count_people, is_exclusion_quotable, is_inclusion_quotable
from ehrlab.report.disclosure.text_redaction import FeatureNameRedactor, redact_dates
from ehrlab.results import schemas
from ehrlab.results.complete_cases import build_outcomes, list_subsets
from ehrlab.results.result import Result


@dataclass(frozen=True)
class OutcomeCounts:
    patients: str
    events: str | None  # None if too few have the event, or too few do not
    censored: str | None  # None if zero or too few
    published_counts: tuple[int, ...]  # the counts above, and those derivable from them

    @classmethod
    def from_predictions(cls, predictions: pd.DataFrame, minimum_count: int) -> Self:
        """Count the patients of one repeat. Under a repeated index, each has the worst of their known outcomes."""
        outcome = predictions["outcome"]
        if "index" in predictions:
            outcome = outcome.groupby(predictions["patient_id"], sort=False).max()
        return cls.from_outcomes(outcome, minimum_count)

    @classmethod
    def from_outcomes(cls, outcome: pd.Series, minimum_count: int) -> Self:
        events, non_events, censored = outcome.eq(1).sum(), outcome.eq(0).sum(), outcome.isna().sum()
        is_publishable = min(events, non_events) >= minimum_count
        return cls(
            format_controlled_count(len(outcome), minimum_count),
            f"{events:,}" if is_publishable else None,
            f"{censored:,}" if is_publishable and censored >= minimum_count else None,
            (len(outcome), *((events, non_events, censored, len(outcome) - events) if is_publishable else ())),
        )


def count_test_outcomes(result: Result) -> OutcomeCounts:
    first_repeat = result.get_first_repeat(result.methods[0])
    return OutcomeCounts.from_predictions(first_repeat, result.study.report.minimum_count)


def count_rows(result: Result) -> int:
    """Count the patients that were analyzed. The count is exact, and not yet controlled."""
    return int(result.flow.query("unit == 'patients'")["count"].iloc[-1])


def list_small_subsets(result: Result, schema: TableSchema) -> list[str]:
    """List the complete-case subsets of the metrics ``schema`` that have a small class, or whose complement has."""
    is_external, minimum_count = schema == schemas.EXTERNAL_METRICS, result.study.report.minimum_count
    sizes = result.details[schemas.SUBSET_TABLES[schema]].drop_duplicates("subset")
    if result.study.is_repeated:  # ``sizes`` counts predictions
        if is_external:  # whose masks are not stored
            return sizes["subset"].tolist()
        follow_up = result.details[schemas.FOLLOW_UP]
        is_case = build_outcomes(follow_up, result.study).is_case
        return [
            subset.name
            for subset in list_subsets(result)
            if is_small_count(follow_up["patient"].groupby([subset.included, is_case]).nunique(), minimum_count).any()
        ]
    predictions = result.details[schemas.EXTERNAL_PREDICTIONS] if is_external else result.predictions
    outcome = predictions.drop_duplicates("patient_id")["outcome"]
    subset_counts = np.column_stack([sizes["events"], sizes["patients"] - sizes["events"]])
    complement_counts = np.array([outcome.sum(), len(outcome) - outcome.sum()]) - subset_counts
    return sizes["subset"][is_small_count([subset_counts, complement_counts], minimum_count).any(axis=(0, 2))].tolist()


def build_flow_table(result: Result) -> pd.DataFrame:
    minimum_count = result.study.report.minimum_count
    rows = [(step, format_controlled_count(count, minimum_count)) for step, count in list_flow_steps(result)]
    return pd.DataFrame(rows, columns=["Step", "Patients"])


def list_flow_steps(result: Result) -> list[tuple[str, int]]:
    """Return (step, count) pairs. Exclusion reasons with small counts are merged, with others if needed."""
    rows, minimum_count = result.flow.query("unit == 'patients'"), result.study.report.minimum_count
    (first_step, first_count), *reasons, (last_step, last_count) = rows[["step", "count"]].to_numpy().tolist()
    if is_small_count(first_count - last_count, minimum_count) or is_small_count(last_count, minimum_count):
        steps = [("Left out", first_count - last_count)] * int(last_count >= minimum_count)
    elif reasons:
        publish_mask = select_publishable_rows([count for _, count in reasons], minimum_count)
        reason_texts = np.array([_format_exclusion_reason(result, step, count) for step, count in reasons], object)
        groups = [*np.flatnonzero(publish_mask)[:, None], np.flatnonzero(~publish_mask)]
        steps = [(first_step, first_count)] + [
            ("Left out: " + "; or ".join(dict.fromkeys(reason_texts[group])), sum(reasons[index][1] for index in group))
            for group in groups
            if len(group)
        ]
    else:
        steps = [(first_step, first_count)]
    return [*steps, (last_step, last_count)]


def list_derivable_flow_counts(result: Result) -> list[int]:
    """Return the flow's counts. If it merges a small reason, include sums of its reasons, which a diagnostic may
    state."""
    counts = [count for _, count in list_flow_steps(result)]
    reason_counts = result.flow.query("unit == 'patients'")["count"].iloc[1:-1]
    sums = {0}
    if is_small_count(reason_counts, result.study.report.minimum_count).any():
        for count in counts[1:-1]:
            sums |= {total + count for total in sums}
    return [*counts, *sorted(sums)]


def _format_exclusion_reason(result: Result, step: str, count: int) -> str:
    """Describe an exclusion step. A rule that lists values, or that few patients meet, is not quoted."""
    prefix, _, rule_text = step.partition(": ")
    rules = {"Does not meet": result.study.cohort.include, "Excluded": result.study.cohort.exclude}.get(prefix)
    if rules is None:
        return step[0].lower() + step[1:]
    rule, is_below_minimum = (
        next((rule for rule in rules if str(rule) == rule_text), None),
        count < result.study.report.minimum_count,
    )
    is_quotable = rule is None or (
        is_exclusion_quotable(result, rule)
        if prefix == "Excluded"
        else is_inclusion_quotable(result, rule, count_people(result).iloc[-1])
    )
    if rule and rule.column and (is_below_minimum or not is_quotable):
        return f'by a rule on "{rule.column}"'
    return (
        "by a rule on codes"
        if is_below_minimum or not is_quotable
        else f"{'meets' if prefix == 'Excluded' else 'does not meet'} “{redact_dates(rule_text)}”"
    )


def format_person_count(result: Result) -> str | None:
    """Format the number of distinct people, or return None if each has one row."""
    last, minimum_count = result.flow.query("unit == 'patients'").iloc[-1], result.study.report.minimum_count
    if not last["people"] < last["count"]:
        return None
    return (
        "slightly fewer"
        if last["count"] - last["people"] < minimum_count
        else format_controlled_count(last["people"], minimum_count)
    )


def format_cohort_differences(result: Result, schema: TableSchema, redactor: FeatureNameRedactor) -> pd.DataFrame:
    """Return the ten largest standardized differences in the table ``schema``, without counts or means."""
    rows = result.details[schema].dropna(subset="standardised difference").head(10)
    difference_texts = rows["standardised difference"].map("{:+z.1f}".format)
    return pd.DataFrame(
        {"Variable": rows["variable"].map(redactor.redact_name), "Standardised difference": difference_texts}
    )
