"""Validation of the external cohort on the Study page, so that errors appear before any model is fitted."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import streamlit as st

from ehrlab.core.errors import InputError
from ehrlab.core.questions import StudyQuestion, UnansweredQuestionsError
from ehrlab.dashboard.components import caching, forms, override_controls, study_questions
from ehrlab.dashboard.components.caching import call_cached
from ehrlab.dashboard.views.study.external_mapping_form import render_column_mapping
from ehrlab.dashboard.views.study.external_outcome_form import convert_question, render_external_outcome
from ehrlab.dashboard.workspace.projects import TASK_CACHE_DIRECTORY, Project
from ehrlab.data.cohort import Cohort
from ehrlab.data.errors import MissingColumnError
from ehrlab.data.formula_source import TableSource
from ehrlab.data.parsing.type_inference import Column
from ehrlab.data.readers.dispatch import build_table_path
from ehrlab.data.renamed_columns import rename_columns
from ehrlab.data.sources import read_source
from ehrlab.pipeline.inference.cohort_mapping import collect_mappable_columns
from ehrlab.pipeline.inference.cohort_overlap import SHARED_IDS_EXCLUDED, SHARED_IDS_RETAINED, SharedIdsError
from ehrlab.pipeline.inference.external_validation import EXTERNAL_MESSAGE_PREFIX, load_external_cohort
from ehrlab.pipeline.inference.mismatches import MismatchOverrides, PredictorMismatchError
from ehrlab.pipeline.inference.reading_overrides import list_study_columns, override_settings
from ehrlab.pipeline.inference.training_profile import build_training_profile
from ehrlab.sampling.selection import Selection
from ehrlab.settings.validation import ExternalSettings
from ehrlab.study import Study


@dataclass(frozen=True)
class _ExternalCohortSummary:
    heading: str
    notes: tuple[str, ...]
    has_shared_ids: bool
    columns: Mapping[str, Column]


def _check_external_cohort(
    inputs: tuple[Cohort, Selection], external: ExternalSettings, cache_directory: Path
) -> _ExternalCohortSummary | InputError:
    """Read and summarize the external cohort. An ``InputError`` is returned instead of raised, so that it is cached."""
    cohort, selection = inputs
    study = selection.study.model_copy(update={"data": selection.pin_data_settings(cohort), "external": external})
    try:
        external_cohort = load_external_cohort(
            study, selection.sample, build_training_profile(selection.sample), cache_directory
        )
    except InputError as error:
        return error.with_traceback(None)
    assert external_cohort
    return _ExternalCohortSummary(
        external_cohort.summary,
        tuple(map(str, external_cohort.diagnostics)),
        bool(
            SHARED_IDS_EXCLUDED.select(external_cohort.diagnostics)
            or SHARED_IDS_RETAINED.select(external_cohort.diagnostics)
        ),
        collect_mappable_columns(external_cohort.selection),
    )


def render_external_cohort_check(project: Project, selection: Selection) -> bool:
    """Render the external cohort's diagnostics or error. Return False if the study cannot run with it."""
    if not project.get("external", "patients"):
        return True
    external = caching.load_study(project, "data", "external").external
    assert external
    with st.spinner("Reading the second cohort"):
        check_result = call_cached(
            project.sample_fingerprint,
            _check_external_cohort,
            (caching.load_cohort(project), selection),
            external,
            project.directory / TASK_CACHE_DIRECTORY,
        )
    mismatch_error = check_result if isinstance(check_result, PredictorMismatchError) else None
    if mismatch_error:
        override_controls.render_mismatches(mismatch_error, "The second cohort's predictors do not match the study's.")
    elif questions := _list_answerable_questions(project, check_result):
        study_questions.render_questions(project, questions)
    elif isinstance(check_result, InputError):
        for name in ("shared_ids", "variables", "outcome", "outcome_time_unit", "status_at_horizon"):
            forms.mark_as_rendered("external", name)
        forms.render_input_error(
            project, InputError(_format_error(check_result)), caching.load_cohort(project).patients.column_names
        )
    else:
        with st.expander(check_result.heading):
            st.caption(
                "\n".join(
                    f"- {forms.format_with_widget_labels(_replace_setting_keys(note))}" for note in check_result.notes
                )
                or "It was read as the study's files were."
            )
    _render_mapping(project, selection, external, check_result)
    overrides = MismatchOverrides(external.allow_missing, external.accept_units)
    override_controls.render_mismatch_overrides(
        f"{project.directory.name} external", overrides, mismatch_error, partial(_save_override, project)
    )
    if (
        external.shared_ids
        or isinstance(check_result, SharedIdsError)
        or getattr(check_result, "has_shared_ids", False)
    ):
        forms.render_setting(project, "external", "shared_ids", placeholder="Choose", width=420)
    external_files = override_controls.ExternalFiles(
        "external",
        project.uploads_directory / external.patients,
        [project.uploads_directory / name for name in external.events],
        external.reading,
        lambda path, value: project.set(("external", "reading", *path), value),
        lambda: call_cached(project.sample_fingerprint, _list_study_columns, (caching.load_cohort(project), selection)),
    )
    override_controls.render_parsing_overrides(
        external_files, check_result if isinstance(check_result, InputError) else None
    )
    return not isinstance(check_result, InputError)


def _list_answerable_questions(project: Project, check_result: object) -> list[StudyQuestion]:
    cause = getattr(check_result, "__cause__", None)
    questions = cause.questions if isinstance(cause, UnansweredQuestionsError) else ()
    return list(filter(None, (convert_question(project, question) for question in questions)))


def _render_mapping(
    project: Project,
    selection: Selection,
    external: ExternalSettings,
    check_result: _ExternalCohortSummary | InputError,
) -> None:
    """Render the mapping step, which opens on an error and then stays open until the user closes it."""
    key = f"{project.directory.name} external mapping"
    if isinstance(check_result, InputError):
        st.session_state[key] = True
    panel = st.expander("Map the second cohort to the study, and compare them", key=key, on_change="rerun")
    if not panel.open:
        return
    try:
        path = build_table_path(project.uploads_directory, external.patients, external.reading.sheet)
        data = override_settings(selection.study.data.model_copy(update={"columns": ()}), external.reading)
        table = read_source(path, data, caching.read_cached_table, replay=True, needs_records=False).patients
        table = rename_columns(table, external.reading.renamed_columns, [])
    except InputError:
        panel.caption("Its patient table must be readable first.")
        return
    with panel:
        render_external_outcome(project, table, is_time_to_event=selection.sample.outcomes.duration is not None)
        st.divider()
        render_column_mapping(
            project,
            TableSource(table, data, []),
            collect_mappable_columns(selection),
            getattr(check_result, "columns", {}),
            [mismatch.name for mismatch in getattr(check_result, "mismatches", ())],
        )


def _list_study_columns(inputs: tuple[Cohort, Selection]) -> list[str]:
    return list_study_columns(inputs[1].pin_data_settings(inputs[0]))


def _replace_setting_keys(message: object) -> str:
    """Replace keys with labels, and keep advice on design settings, which apply to both cohorts and are on this
    page."""
    return override_controls.replace_keys_with_labels(
        message, retained_sections=[name for name in Study.model_fields if name != "data"]
    )


def _format_error(error: InputError) -> str:
    if isinstance(error.__cause__, UnansweredQuestionsError):
        question_text = " ".join(f"{question.title} {question.evidence}" for question in error.__cause__.questions)
        return _replace_setting_keys(
            f"{EXTERNAL_MESSAGE_PREFIX}its follow-up is in doubt. {question_text} Give these columns the study's "
            "names under “Renamed columns”, or remove them from the file."
        )
    if isinstance(error, MissingColumnError):
        hint = " If it defines the outcome, choose this cohort's own under “Its outcome column”."
        return EXTERNAL_MESSAGE_PREFIX + _replace_setting_keys(error) + hint * ("outcome." in str(error))
    return _replace_setting_keys(error)


def _save_override(project: Project, setting: str, names: list[str]) -> None:
    project.set(("external", setting), names or None)
