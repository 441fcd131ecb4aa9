"""Detect columns that bear on follow-up but have no role in the study: times of events, deaths and discharges."""

from collections.abc import Iterator

import numpy as np

from ehrlab.core.diagnostics import DiagnosticType
from ehrlab.core.errors import format_noun_count, format_quoted_list
from ehrlab.data.raw_table import normalize_name
from ehrlab.sampling import column_heuristics
from ehrlab.sampling.endpoints import is_outcome_dated, read_status
from ehrlab.sampling.follow_up_state import Ambiguity, Changes, FollowUpState

ASSUMED_DEATH = DiagnosticType(
    "assumed-death-column",
    '"{column}" was taken to record death: nobody dead at the time of prediction is at risk, and a later death is a '
    "competing event.",
    "The column “{column}” was assumed to record death.",
)
ASSUMED_STAY_END = DiagnosticType(
    "assumed-end-of-stay",
    '"{column}" was taken to end the time at risk: nobody past it at the time of prediction is in the study.',
    "The time at risk was assumed to end at “{column}”.",
)
ASSUMED_EVENT_TIME = DiagnosticType(
    "assumed-event-time",
    '"{column}" was taken as the time of the event. The last contact gives nearly the same risk.',
    "The event was assumed to have occurred at “{column}”.",
)


def detect_event_time(state: FollowUpState) -> Iterator[Ambiguity]:
    """Detect a yes/no outcome whose time is in the table, even if that column is excluded as a predictor."""
    study, table = state.study, state.builder.cohort.patients
    if state.is_timed or state.builder.index is None or study.outcome.at_risk_until is not None:
        return
    name = column_heuristics.find_event_time(table, study.data, study.outcome.event)
    if not name or normalize_name(name) == normalize_name(str(study.window.index)):
        return
    event_free_durations = state.read_durations(name)[~state.follow_up.outcomes.event[state.eligible]]
    if not (event_free_durations <= 0).all():  # otherwise a constant stands for no event
        yield _describe_stay_end(state, name, {"outcome.at_risk_until": ""}, is_presumed=True)


def detect_death_time(state: FollowUpState) -> Iterator[Ambiguity]:
    study, cohort = state.study, state.builder.cohort
    if study.data.died or cohort.death_column or (state.builder.index is None and not state.is_timed):
        return
    for name in state.select_undeclared(column_heuristics.find_death_times(cohort.patients, study.data)):
        durations = state.read_durations(name)
        yield Ambiguity(
            "undeclared-death",
            f'Is "{name}" the time of death?',
            f"It is filled in for {format_noun_count(int((~np.isnan(durations)).sum()), 'patient')}, and is at or "
            f"before the time of prediction for {int((durations <= 0).sum()):,}.",
            {"Yes: death ends the time at risk": {"data.died": name}, **state.list_rejections(name)},
            ASSUMED_DEATH(column=name),
            column=name,
        )


def detect_discharge_time(state: FollowUpState) -> Iterator[Ambiguity]:
    study = state.study
    if state.is_timed or state.builder.index is None or study.outcome.at_risk_until is not None:
        return
    table = state.builder.cohort.patients
    names = column_heuristics.find_discharge_times(table, study.data)
    undeclared_names = state.select_undeclared(names)
    # Excluding a length of stay as a predictor does not say whether it ends the time at risk.
    for name in [*undeclared_names, *state.select_excluded(names)]:
        # A discharge that never follows the index belongs to an earlier stay.
        if not (state.read_durations(name) > 0).any():
            continue
        if name in undeclared_names:
            changes = {**state.exclude_column(name), "outcome.at_risk_until": ""}
            yield _describe_stay_end(state, name, changes, is_presumed=False)
        elif column_heuristics.has_known_time_unit(table.get_column(name, role="discharge", setting=""), study.data):
            yield _describe_stay_end(state, name, {"outcome.at_risk_until": ""}, is_presumed=False)


def _describe_stay_end(state: FollowUpState, name: str, rejection_changes: Changes, *, is_presumed: bool) -> Ambiguity:
    ended_count = int((state.read_durations(name) <= 0).sum())
    return Ambiguity(
        "undeclared-discharge",
        f'Does "{name}" end the time at risk?',
        f"It is at or before the time of prediction for {format_noun_count(ended_count, 'patient')}, whose outcome "
        "may already have been known.",
        {"Yes: leave them out": {"outcome.at_risk_until": name}, "No: they are still at risk": rejection_changes},
        ASSUMED_STAY_END(column=name),
        is_presumed,
        "" if is_presumed else name,
    )


def detect_separate_event_time(state: FollowUpState) -> Iterator[Ambiguity]:
    """Detect a status whose ``outcome.time`` is only the last contact, while another column dates the event."""
    study, outcome = state.study, state.study.outcome
    if not (outcome.event and outcome.time) or is_outcome_dated(state.builder.cohort, study):
        return
    name = column_heuristics.find_event_time(state.builder.cohort.patients, study.data, outcome.event)
    if not name or not state.select_undeclared([name]):
        return
    competing: list[dict[str, object]] = [{"event": outcome.competing}] if outcome.competing else []
    if outcome.competing_values:
        competing.append({"event": outcome.event, "event_values": list(outcome.competing_values)})
    changes = state.convert_to_endpoints(
        *(entry | {"time": outcome.time, "role": "competing"} for entry in competing), time=name
    )
    removed = {f"outcome.{key}": None for key in ("competing", "competing_values") if getattr(outcome, key)}
    yield Ambiguity(
        "undeclared-event-time",
        f'Is "{name}" the time of the event?',
        f'The study takes each event to occur at "{outcome.time}".',
        {f'Yes, and "{outcome.time}" is the last contact': {**changes, **removed}, **state.list_rejections(name)},
        ASSUMED_EVENT_TIME(column=name),
        column=name,
    )


def detect_death_flag(state: FollowUpState) -> Iterator[Ambiguity]:
    study, cohort, outcome = state.study, state.builder.cohort, state.study.outcome
    if study.data.died or cohort.death_column:
        return
    for flag in column_heuristics.find_death_flags(cohort.patients):
        if normalize_name(flag.column) == normalize_name(outcome.event):
            yield from _detect_death_among_statuses(state, flag)
        elif state.select_undeclared([flag.column]):
            codings = [flag.values, *([flag.alternative_values] if flag.alternative_values else [])]
            interpretations = {}
            for values in codings:
                if interpretation := _interpret_death_flag(state, flag.column, values):
                    label = f'{interpretation[0]} ("{values[0]}")' if flag.alternative_values else interpretation[0]
                    interpretations[label] = interpretation[1]
            if interpretations:
                yield Ambiguity(
                    "undeclared-death",
                    f'Does "{flag.column}" record death?',
                    "Patients who have died cannot have the event afterwards.",
                    interpretations | state.list_rejections(flag.column),
                    ASSUMED_DEATH(column=flag.column),
                    column=flag.column,
                )


def _detect_death_among_statuses(state: FollowUpState, flag: column_heuristics.DeathFlag) -> Iterator[Ambiguity]:
    """Detect a level of the outcome column, such as Dead beside Relapsed, that is treated as censoring."""
    outcome = state.study.outcome
    values = [value for value in flag.values if normalize_name(value) not in map(normalize_name, outcome.event_values)]
    is_configured = "competing_values" in outcome.model_fields_set or flag.alternative_values
    if values and outcome.event_values and outcome.time and not is_configured:
        yield Ambiguity(
            "undeclared-death",
            f"Is {format_quoted_list(values)} a competing event?",
            "Patients who have died cannot have the event afterwards.",
            {
                "Yes: death is a competing event": {"outcome.competing_values": values},
                "No: censor them": {"outcome.competing_values": []},
            },
            ASSUMED_DEATH(column=flag.column),
        )


def _interpret_death_flag(state: FollowUpState, name: str, values: tuple[str, ...]) -> tuple[str, Changes] | None:
    """Return the label and the changes under which ``values`` in the column ``name`` denote death, if they can."""
    study, outcome = state.study, state.study.outcome
    cells = state.builder.cohort.patients.get_column(name, role="death", setting="")
    is_dead = state.included_mask & (read_status(cells, values, "") == 1)
    event_fraction = state.follow_up.outcomes.event[is_dead].sum() / max(is_dead.sum(), 1)
    # If nearly all of them had the event, the column is the outcome in another form, which the audit reports.
    if event_fraction >= 0.9:
        return None
    is_readmission = "readm" in outcome.name.casefold() and study.window.index is None
    # Patients who had the event after discharge did not die in that stay.
    if (is_readmission or column_heuristics.is_predicted_at_discharge(study)) and event_fraction <= 0.05:
        fatal_stay = {"column": name} | ({"values": list(values)} if values else {})
        return None if outcome.fatal_stay else ("Yes: they died during the stay", {"outcome.fatal_stay": fatal_stay})
    has_competing = (
        outcome.competing or outcome.competing_values or any(e.role == "competing" for e in outcome.endpoints)
    )
    if not state.is_timed or has_competing:
        return None
    label, time = (
        "Yes: death is a competing event",
        outcome.time or next((e.time for e in outcome.endpoints if e.time), None),
    )
    if not time or not (outcome.endpoints or outcome.event) or outcome.recurrent:
        return None if values else (label, {"outcome.competing": name})
    entry = {"event": name} | ({"event_values": list(values)} if values else {}) | {"time": time, "role": "competing"}
    return label, state.convert_to_endpoints(entry)
