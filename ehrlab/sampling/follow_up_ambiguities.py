"""Detect study settings under which the end of follow-up has more than one interpretation."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ehrlab.core.diagnostics import DiagnosticType
from ehrlab.core.errors import format_noun_count
from ehrlab.data import column_roles
from ehrlab.sampling import column_heuristics, undeclared_columns
from ehrlab.sampling.follow_up import MISSING_END_TIME
from ehrlab.sampling.follow_up_state import Ambiguity, Changes, FollowUpState
from ehrlab.sampling.index_time import get_end_column
from ehrlab.settings import IndexRule

ASSUMED_LAST_RECORD = DiagnosticType(
    "assumed-last-record",
    "Follow-up ends at each patient's last record. The end of the data gives nearly the same risk.",
    "Follow-up was assumed to end at each patient's last record; following everyone to the end of the data gave nearly "
    "the same risk.",
)
ASSUMED_LAST_CONTACT = DiagnosticType(
    "assumed-last-contact",
    '"{column}" was taken as the last contact. The other ends of follow-up give nearly the same risk.',
    "Follow-up was assumed to end at “{column}”.",
)
LATE_EVENTS_COUNTED = DiagnosticType(
    "late-events-counted",
    "Events or deaths after the last contact were counted, for {count:#patient}. "
    "Censoring them gives nearly the same risk.",
    "Events or deaths after the last recorded contact and within the horizon were counted, for {count:#patient}.",
)
ASSUMED_UNKNOWN_END = DiagnosticType(
    "assumed-unknown-end",
    "Without a last contact, and so left out: {count:#event-free patient}. Keeping them gives nearly the same risk.",
)
ASSUMED_CENSORING = DiagnosticType(
    "assumed-censoring",
    "The end of follow-up without the event is censoring, for {count:#patient} before the horizon.",
    "Follow-up ended before the horizon for {count:#patient}, who were assumed to remain at risk.",
)


def _detect_undefined_end(state: FollowUpState) -> Iterator[Ambiguity]:
    """Detect a missing last-contact definition. Readmission is exempt: a patient who stays well has no record."""
    study, outcome = state.study, state.study.outcome
    index = study.window.index
    has_defined_end = outcome.followed_to or outcome.at_risk_until or any(entry.time for entry in outcome.endpoints)
    if not state.is_timed or has_defined_end or outcome.next_row or get_end_column(state.builder.cohort, study):
        return
    if not (isinstance(index, IndexRule) and index.before_end):
        ambiguity = Ambiguity(
            "end-of-follow-up",
            "Until when were patients followed?",
            "The study names no last contact. A patient without later records may have left, or may have stayed well.",
            {
                "To their last record: they could leave unseen": {"outcome.followed_to": "last-record"},
                "To the end of the data: every event is recorded": {"outcome.followed_to": "end-of-data"},
            },
            ASSUMED_LAST_RECORD(),
        )
        yield _add_last_contact_option(state, ambiguity)


def _add_last_contact_option(state: FollowUpState, ambiguity: Ambiguity) -> Ambiguity:
    """Return ``ambiguity`` with an undeclared last-contact column, if there is one, as its safest interpretation."""
    outcome = state.study.outcome
    if not (name := state.find_last_contact()) or (outcome.time and not outcome.event):
        return ambiguity
    # A status whose time is missing without the event keeps that column as the event's own time.
    changes = {**(state.convert_to_endpoints() if outcome.time else {}), "outcome.time": name}
    interpretations = {f'"{name}" is the last contact': changes, **ambiguity.interpretations}
    return replace(ambiguity, interpretations=interpretations, assumption=ASSUMED_LAST_CONTACT(column=name))


def _detect_missing_end(state: FollowUpState) -> Iterator[Ambiguity]:
    """Detect empty or sentinel (9999-12-31) last contacts, which often denote event-free patients still in
    follow-up."""
    other_exclusions = [rows for reason, rows in state.follow_up.exclusions.items() if reason != MISSING_END_TIME]
    missing = (
        state.follow_up.exclusions.get(MISSING_END_TIME, False) & state.eligible & ~np.any(other_exclusions, axis=0)
    )
    if missing.any() and not state.study.outcome.missing_end:
        ambiguity = Ambiguity(
            "missing-end",
            "What about event-free patients without a last contact?",
            f"Its time is empty or a stand-in for {format_noun_count(int(missing.sum()), 'patient')}.",
            {
                "Their follow-up is unknown: leave them out": {"outcome.missing_end": "exclude"},
                "They were still followed at the end of the data": {"outcome.missing_end": "end-of-data"},
            },
            ASSUMED_UNKNOWN_END(count=missing.sum()),
        )
        yield _add_last_contact_option(state, ambiguity)


def _detect_early_censoring(state: FollowUpState) -> Iterator[Ambiguity]:
    study, outcome, outcomes = state.study, state.study.outcome, state.follow_up.outcomes
    name = get_end_column(state.builder.cohort, study) or next((e.time for e in outcome.endpoints if e.time), None)
    if outcomes.duration is None or outcome.at_risk_until is not None or not name:
        return
    censored_count, row_count = int((state.included_mask & ~outcomes.is_known).sum()), int(state.included_mask.sum())
    is_discharge = column_heuristics.is_discharge_name(name)
    if censored_count > row_count / 2 or (censored_count and is_discharge):
        competing = {"It rules the event out, as a live discharge does": {"outcome.at_risk_until": name}}
        censoring = {"They were lost to follow-up, and stayed at risk": {"outcome.at_risk_until": ""}}
        yield Ambiguity(
            "early-loss",
            f'What does it mean when "{name}" passes without the event?',
            f"That happens before the horizon to {censored_count:,} of {format_noun_count(row_count, 'patient')}.",
            competing | censoring if is_discharge else censoring | competing,
            undeclared_columns.ASSUMED_STAY_END(column=name)
            if is_discharge
            else ASSUMED_CENSORING(count=censored_count),
        )


def _detect_late_events(state: FollowUpState) -> Iterator[Ambiguity]:
    late, outcomes = state.follow_up.has_late_event, state.follow_up.outcomes
    if late is None or state.study.outcome.late_events or outcomes.duration is None:
        return
    if count := int((late & state.included_mask & (outcomes.duration <= outcomes.horizon)).sum()):
        yield Ambiguity(
            "late-events",
            "Do events and deaths after the last contact count?",
            f"They are recorded for {format_noun_count(count, 'patient')}, while patients without an event are "
            "censored at their last contact.",
            {
                "Count them": {"outcome.late_events": "count"},
                "Censor everyone at the last contact": {"outcome.late_events": "censor"},
            },
            LATE_EVENTS_COUNTED(count=count),
        )


def _detect_unused_horizon(state: FollowUpState) -> Iterator[Ambiguity]:
    study, cohort = state.study, state.builder.cohort
    if state.is_timed or study.window.horizon is None:
        return
    interpretations: dict[str, Changes] = {}
    event_time_column = column_heuristics.find_event_time(cohort.patients, study.data, study.outcome.event)
    candidates = [study.outcome.at_risk_until, event_time_column, study.data.died or cohort.death_column]
    event, last_contact = state.follow_up.outcomes.event[state.eligible], state.find_last_contact()
    for name in filter(
        None, [*candidates, *column_roles.find_role_columns("length of follow-up", cohort.patients.column_names)[:2]]
    ):
        durations = state.read_durations(name)
        if (durations[~event] > 0).mean() > 0.5:
            interpretations[f'"{name}" is the time of the event or last contact'] = {"outcome.time": name}
        elif not np.isnan(durations[event]).all():
            changes = state.convert_to_endpoints(time=name)
            if last_contact:
                label = f'"{name}" dates the event, and "{last_contact}" is the last contact'
                interpretations[label] = {**changes, "outcome.time": last_contact}
            label = f'"{name}" dates the event, and every event is recorded'
            interpretations[label] = {**changes, "outcome.missing_end": "end-of-data"}
    yield Ambiguity(
        "unused-horizon",
        "How is the horizon to be applied?",
        f'"{study.outcome.event}" says whether the event happened but not when, so window.horizon cannot be applied '
        "without outcome.time.",
        interpretations | {"Predict the column as it stands, without a horizon": {"window.horizon": None}},
        None,
    )


# Order matters: each detector receives the interpretations assumed by the earlier ones.
DETECTORS: tuple[Callable[[FollowUpState], Iterator[Ambiguity]], ...] = (
    undeclared_columns.detect_event_time,
    undeclared_columns.detect_separate_event_time,
    undeclared_columns.detect_death_time,
    undeclared_columns.detect_discharge_time,
    _detect_unused_horizon,
    undeclared_columns.detect_death_flag,
    _detect_undefined_end,
    _detect_missing_end,
    _detect_early_censoring,
    _detect_late_events,
)
