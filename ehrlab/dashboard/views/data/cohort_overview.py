"""The Data page's cohort overview, parsing diagnostics and global parsing options."""

from contextlib import suppress
from typing import Any

import streamlit as st

from ehrlab.core.diagnostics import Diagnostic, Severity
from ehrlab.core.errors import InputError
from ehrlab.dashboard.components import caching, forms, result_widgets, session, study_questions
from ehrlab.dashboard.views.data import column_settings, file_mapping, slow_read_prompt, table_step_list
from ehrlab.dashboard.views.study import code_group_form
from ehrlab.dashboard.workspace.projects import Project
from ehrlab.data import pinned_settings, profiling
from ehrlab.data.cohort import Cohort
from ehrlab.data.parsing.conventions import format_number
from ehrlab.sampling.letter_case import detect_letter_case_question
from ehrlab.settings import DataSettings

_MAX_VISIBLE_DIAGNOSTICS = 4
_PROGRESS_COLUMN_OPTIONS: dict[str, Any] = {"min_value": 0, "max_value": 1, "format": "percent", "color": "gray"}


def render_cohort_and_files(project: Project) -> Cohort | None:
    """Render the overview and a panel for each file. Return the cohort, or None if it cannot be read."""
    cohort = None
    with st.container():
        try:
            if not project.get("data", "patients"):
                st.info("Now add the patient table, with a row for each patient.")
            elif slow_read_prompt.confirm_reading(project):
                _render_cohort_overview(project, cohort := caching.load_cohort(project))
        except InputError as error:
            column_settings.render_parsing_error(project, error, is_blocking=True)
    st.header("Files and their columns")
    if project.get("data", "patients"):
        file_mapping.render_patient_file(project, cohort)
    for file_index in range(len(project.get("data", "events") or [])):
        file_mapping.render_event_file(project, file_index)
    if project.get("data", "dictionary"):
        file_mapping.render_dictionary_file(project)
    if project.get("data", "patients"):
        table_step_list.render_table_steps(project)
    if cohort:
        session.render_page_link("study", "Next: define the study")
    return cohort


def _render_cohort_overview(project: Project, cohort: Cohort) -> None:
    data = caching.load_study(project, "data").data
    key = caching.build_cohort_key(project, caching.load_study(project, "data")) + str(data.categories)
    tables, parsing_decisions = _compute_overview_tables(key, project, cohort, data)
    totals = {"Patients": f"{len(cohort.person_ids):,}"}
    if len(cohort.ids) > len(cohort.person_ids):
        totals["Rows"] = f"{len(cohort.ids):,}"
    totals["Columns"] = f"{len(cohort.patients.columns):,}"
    if len(cohort.records):
        totals |= {
            "Records": f"{len(cohort.records):,}",
            "Codes": f"{len(tables['codes']):,}",
            "Domains": f"{len(tables['domains']):,}",
        }
    for column, (label, value) in zip(st.columns(max(5, len(totals))), totals.items(), strict=False):
        column.metric(label, value, border=True)
    if len(cohort.records):
        time_span, recordless_count = tables["time span"], tables["recordless count"]
        st.caption(
            (f"Records run from {time_span}. " if time_span else "The records have no times. ")
            + (
                f"Patients without any record: {recordless_count:,}."
                if recordless_count
                else "Every patient has at least one."
            )
        )
    for error in parsing_decisions.errors[:_MAX_VISIBLE_DIAGNOSTICS]:
        column_settings.render_parsing_error(project, error, is_blocking=False)
    _render_diagnostics(
        list(dict.fromkeys([*cohort.diagnostics, *parsing_decisions.diagnostics])),
        parsing_decisions.errors[_MAX_VISIBLE_DIAGNOSTICS:],
    )
    column_settings.render_undo_controls(project, cohort)
    if cohort.records.spellings is not None:
        with suppress(InputError):  # the Study page reports an invalid study
            questions = list(detect_letter_case_question(cohort, caching.load_study(project)))
            study_questions.render_questions(project, questions)

    titles = {"columns": "Patient table"}
    titles |= {"domains": "Domains", "codes": "Codes"} if len(cohort.records) else {}
    titles |= {"strangers": "Ids that did not join"} if cohort.unmatched_ids else {}
    column_config = {
        "Missing": st.column_config.ProgressColumn(width=120, **_PROGRESS_COLUMN_OPTIONS),
        "Patients without": st.column_config.ProgressColumn("Patients without any", **_PROGRESS_COLUMN_OPTIONS),
        **{name: st.column_config.NumberColumn(format="localized") for name in ("Records", "Lowest", "Highest")},
    }
    tabs = st.tabs(list(titles.values()), key="data view", on_change="rerun")
    for tab, name in zip(tabs, titles, strict=True):
        if not tab.open:
            continue
        display_table = tables[name].rename(columns=str.capitalize)
        with tab, st.container(gap=None):
            height = 38 + 35 * min(len(display_table), 8)
            st.dataframe(display_table, hide_index=True, column_config=column_config, height=height, placeholder="")
            result_widgets.render_csv_download(display_table, name, "This table")


def _render_diagnostics(diagnostics: list[Diagnostic], errors: list[InputError]) -> None:
    """Render ``errors``, then warnings, then the other diagnostics. Overflow goes in an expander."""
    ordered = sorted(diagnostics, key=lambda diagnostic: diagnostic.severity is not Severity.WARNING)
    lines = [
        f"- {line}"
        for line in (
            *map(column_settings.format_parsing_message, errors),
            *map(forms.format_with_widget_labels, ordered),
        )
    ]
    visible_count = len(lines) if len(lines) <= _MAX_VISIBLE_DIAGNOSTICS + 1 else _MAX_VISIBLE_DIAGNOSTICS
    if lines:
        st.info("\n".join(lines[:visible_count]))
    if hidden_lines := lines[visible_count:]:
        st.expander(f"{len(hidden_lines):,} more notes on how the files were read").markdown("\n".join(hidden_lines))


@st.cache_resource(max_entries=30, show_spinner=False)
def _compute_overview_tables(
    key: str, _project: Project, _cohort: Cohort, _data: DataSettings
) -> tuple[dict[str, Any], pinned_settings.InferredColumnOptions]:
    def profile_records() -> dict[str, Any]:
        return {
            "domains": profiling.profile_domains(_cohort),
            "codes": profiling.profile_codes(_cohort),
            "recordless count": profiling.count_patients_without_records(_cohort),
            "time span": profiling.format_record_time_range(_cohort, _data),
        }

    tables = {
        "columns": profiling.profile_columns(_cohort, _data).assign(
            **{
                "values as read": profiling.describe_parsed_columns(_cohort, _data),
                "examples from the file": profiling.format_example_values(_cohort),
            }
        ),
        "strangers": profiling.list_unmatched_ids(_cohort),
        **caching.open_cohort_cache(_project, _data).load_or_compute(profile_records, "profile"),
    }
    return tables, pinned_settings.infer_column_options(_cohort, _data)


def render_parsing_options(project: Project, cohort: Cohort | None) -> None:
    with st.expander("How to read the files"):
        date_column, decimal_column, missing_column, case_column = st.columns(4, vertical_alignment="bottom")
        with date_column:
            forms.render_setting(project, "data", "date_order", placeholder="From the file")
        with decimal_column:
            forms.render_setting(project, "data", "decimal", placeholder="From the file")
        with missing_column:
            common_sentinels = ("-1", "-9", "-99", "-999", "-9999", "99", "999", "9999")
            forms.render_setting(project, "data", "missing", choices=common_sentinels, accept_new_options=True)
        with case_column:
            forms.render_setting(project, "data", "match_case")
        conventions_column, keep_column, identifiers_column = st.columns(3, vertical_alignment="bottom")
        with conventions_column:
            forms.render_setting(project, "data", "conventions")
        with keep_column:
            forms.render_setting(project, "data", "keep", accept_new_options=True)
        with identifiers_column:
            forms.render_setting(
                project, "data", "allow_identifiers", choices=cohort.identifier_columns if cohort else ()
            )
        forms.render_setting(project, "data", "convert_units")
        if cohort is None:  # a code group can be the cause, and the Study page needs a cohort
            code_group_form.render_group_list(project, can_edit=False)
        if entries := project.get("data", "missing_results"):
            for entry in entries:
                for key, interpretation in (("values", "missing"), ("detected", "missing"), ("keep", "real")):
                    if values := entry.get(key):
                        st.text(
                            f"Results of {entry['code']} that are {interpretation}: "
                            f"{', '.join(map(format_number, values))}"
                        )
            st.button("Reset these results", on_click=project.set, args=(("data", "missing_results"), None))
        column_settings.render_column_editor(project, cohort)
