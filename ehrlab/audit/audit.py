"""Run the leakage checks, tabulate their findings, and require answers to open questions before fitting."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ehrlab.audit import (
    discharge_columns,
    follow_up_columns,
    follow_up_pairs,
    index_day,
    patient_overlap,
    target_leakage,
    temporal_leakage,
)
from ehrlab.audit.ablation import flag_blocking_findings
from ehrlab.audit.index_day import detect_index_day_question
from ehrlab.audit.leakage_finding import LeakageFinding
from ehrlab.audit.probe_model import subsample_classes
from ehrlab.core.errors import InputError, format_noun_count
from ehrlab.core.questions import StudyQuestion, UnansweredQuestionsError, format_changes
from ehrlab.data.cohort import Cohort
from ehrlab.data.cohort_cache import read_cached_cohort
from ehrlab.data.raw_table import normalize_name
from ehrlab.sampling.letter_case import detect_letter_case_question
from ehrlab.sampling.repeated_rows import TIME_COLUMN
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.selection import Selection, select_sample
from ehrlab.sampling.splits import mark_one_row_per_patient
from ehrlab.study import Study

STOP, WARNING, CONFIRMED = "stop", "warning", "confirmed"
NO_FINDINGS_MESSAGE = (
    "The leakage audit found nothing suspect in single columns and codes, follow-up times, ids, timing or "
    "repeated patients."
)
_MAX_SCREENED_PER_CLASS = 5_000
# The columns of the stored table, in the order of ``_to_table_row``.
_TABLE_COLUMNS = ["level", "check", "subject", "title", "seen", "why", "mend", "changes", "rows"]


def run_audit(cohort: Cohort, study: Study, selection: Selection) -> pd.DataFrame:
    """Run every leakage check on ``selection``.

    Parameters
    ----------
    cohort : Cohort
        The data from which ``selection`` was built.
    study : Study
        Supplies ``audit.confirmed`` and the settings that fixes change.
    selection : Selection
        The sample to audit.

    Returns
    -------
    DataFrame
        One row per finding, most severe first, with its ``level`` and its ``changes`` as JSON.
    """
    confirmed_keys = set(map(normalize_name, study.audit.confirmed))
    if study.window.index_day == "all":
        confirmed_keys.add(normalize_name(index_day.INDEX_DAY_SUBJECT))
    entry = selection.entry or selection
    findings, later_sample = list(_run_checks(cohort, study, entry)), _select_one_row_per_patient(selection.sample)
    confirmed = [finding for finding in findings if normalize_name(finding.subject) in confirmed_keys]
    unconfirmed = [finding for finding in findings if normalize_name(finding.subject) not in confirmed_keys]
    unconfirmed = flag_blocking_findings(unconfirmed, entry.sample)
    if later_sample:
        # The first window lacks the later records, so codes and variables are screened again near the outcome.
        subjects = {
            finding.subject for finding in (*confirmed, *unconfirmed) if finding.is_blocking or finding in confirmed
        }
        later = [finding for finding in _find_later_leaks(later_sample, study) if finding.subject not in subjects]
        confirmed += [finding for finding in later if normalize_name(finding.subject) in confirmed_keys]
        later = [finding for finding in later if normalize_name(finding.subject) not in confirmed_keys]
        unconfirmed = [finding for finding in unconfirmed if all(finding.subject != item.subject for item in later)]
        unconfirmed += flag_blocking_findings(later, later_sample)
    by_level = {
        STOP: [finding for finding in unconfirmed if finding.is_blocking],
        WARNING: [finding for finding in unconfirmed if not finding.is_blocking],
        CONFIRMED: confirmed,
    }
    return pd.DataFrame(
        [_to_table_row(level, finding) for level, members in by_level.items() for finding in members],
        columns=_TABLE_COLUMNS,
        dtype=object,
    )


def _select_one_row_per_patient(sample: Sample) -> Sample | None:
    """Under a repeated index, return a sample with one row of each patient, and without the time."""
    if not sample.repeated:
        return None
    selected = sample.take(mark_one_row_per_patient(sample, seed=0))
    # These cases are later than these controls by construction, so the time itself is not screened.
    columns = tuple(column for column in selected.columns if column.name != TIME_COLUMN)
    return replace(selected, columns=columns, time_series=selected.time_series.resolved)


def _find_later_leaks(sample: Sample, study: Study) -> Iterator[LeakageFinding]:
    outcomes = sample.outcomes
    classes = (outcomes.is_case, outcomes.is_control, ~outcomes.is_known)
    screened_sample = sample.take(subsample_classes(sample, classes, _MAX_SCREENED_PER_CLASS))
    if outcomes.is_control.any():
        yield from target_leakage.find_leaking_columns(sample, screened_sample, study)
        yield from target_leakage.find_leaking_codes(screened_sample, study)


def _to_table_row(level: str, finding: LeakageFinding) -> tuple[str, ...]:
    texts = (finding.check, finding.subject, finding.title, finding.evidence, finding.explanation, finding.fix_label)
    return level, *texts, json.dumps(finding.changes), finding.patient_ids


def _run_checks(cohort: Cohort, study: Study, selection: Selection) -> Iterator[LeakageFinding]:
    sample, outcomes = selection.sample, selection.sample.outcomes
    rows = subsample_classes(
        sample, (outcomes.is_case, outcomes.is_control, ~outcomes.is_known), _MAX_SCREENED_PER_CLASS
    )
    screened_sample = sample.take(rows)
    durations = follow_up_columns.collect_durations(cohort, study, selection, rows)
    follow_up_findings = list(
        follow_up_columns.find_follow_up_columns(cohort, study, selection, screened_sample, durations)
    )
    yield from _merge_by_subject(
        [
            *target_leakage.find_leaking_columns(sample, screened_sample, study),
            *patient_overlap.find_split_people(cohort, study, selection),
            *follow_up_findings,
            *follow_up_pairs.find_follow_up_pairs(
                screened_sample, study, durations, {finding.subject for finding in follow_up_findings}
            ),
            *discharge_columns.find_discharge_columns(cohort, study, selection, screened_sample),
            *patient_overlap.find_serial_columns(sample, study),
        ]
    )
    yield from target_leakage.find_leaking_codes(screened_sample, study)
    yield from index_day.find_index_day_codes(cohort, study, selection)
    yield from index_day.find_late_codes(cohort, study, selection, screened_sample, rows)
    yield from temporal_leakage.find_calendar_confounding(study, selection)
    yield from temporal_leakage.find_record_length_confounding(cohort, study, selection)
    yield from patient_overlap.find_split_duplicates(cohort, study, selection)


def _merge_by_subject(findings: list[LeakageFinding]) -> list[LeakageFinding]:
    """Keep the first finding for each subject, with the most complete ``features`` of any of them."""
    merged: dict[str, LeakageFinding] = {}
    for finding in findings:
        first = merged.setdefault(finding.subject, finding)
        if finding.features and (finding.features.subtracted_column or not first.features):
            merged[finding.subject] = replace(first, features=finding.features)
    return list(merged.values())


def require_audit_passed(findings: pd.DataFrame, study: Study) -> None:
    """Raise ``InputError`` if a finding stops the run. The message lists every finding, and how to resolve it."""
    if stop_count := int((findings["level"] == STOP).sum()):
        heading = (
            f"{study.data.patients}: the leakage audit stops the run with "
            f"{format_noun_count(stop_count, 'finding')}. Remove "
            "what was not known at the time of prediction, or confirm that it was (audit.confirmed)."
        )
        raise InputError("\n".join([heading, *format_findings(findings)[1:]]))


def combine_exclusions(findings: pd.DataFrame) -> dict[str, list[str]]:
    """Merge the exclusions that ``findings`` propose into one change. Return {} unless there are at least two."""
    proposals = [names for changes in findings["changes"] if (names := json.loads(changes).get("data.exclude"))]
    names = list(dict.fromkeys(name for proposal in proposals for name in proposal))
    return {"data.exclude": names} if len(proposals) > 1 else {}


def format_findings(findings: pd.DataFrame) -> list[str]:
    """Format ``findings`` as terminal lines, without patient ids."""
    lines = ["Leakage audit:"] if len(findings) else [NO_FINDINGS_MESSAGE]
    for row in findings.itertuples():
        lines.append(f"  {row.level.capitalize()}: {row.title}. {row.seen}")
        if row.level != CONFIRMED:
            fix = f"{row.mend}: {format_changes(json.loads(row.changes))}. " if row.mend else ""
            lines += [f"    {row.why}", f'    {fix}If it is sound, add "{row.subject}" to audit.confirmed.']
    if changes := combine_exclusions(findings[findings["level"] != CONFIRMED]):
        lines.append(f"  To leave all of these out: {format_changes(changes)}")
    return lines


def find_questions(cohort: Cohort, selection: Selection) -> tuple[StudyQuestion, ...]:
    """Return the open questions. Codes define the outcome, and a predictor's gain depends on it: hence the order."""
    return (
        tuple(detect_letter_case_question(cohort, selection.study))
        or selection.questions
        or tuple(detect_index_day_question(cohort, selection.study, selection.entry or selection))
    )


def require_answers(cohort: Cohort, selection: Selection, findings: pd.DataFrame | None = None) -> None:
    """Raise ``UnansweredQuestionsError`` if a question is open. Its message also lists the audit's ``findings``."""
    if questions := find_questions(cohort, selection):
        raise UnansweredQuestionsError(
            questions, format_findings(findings) if findings is not None and len(findings) else ()
        )


def load_selection(study: Study, cache: str | os.PathLike[str] | None = None) -> Selection:
    """Read the files through ``cache`` and select the sample. An open question raises ``UnansweredQuestionsError``."""
    cohort = read_cached_cohort(study, None if cache is None else Path(cache))
    selection = select_sample(cohort, study)
    require_answers(cohort, selection)
    return selection
