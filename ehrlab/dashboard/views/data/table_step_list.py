"""The ordered list of a study's joins, row filters and columns of codes, and the editor that adds or changes one."""

from typing import Any

import streamlit as st

from ehrlab.core.errors import InputError, format_quoted_list
from ehrlab.dashboard.components.markdown import escape_markdown
from ehrlab.dashboard.views.data import join_form, step_tables
from ehrlab.dashboard.views.data.column_settings import format_parsing_message
from ehrlab.dashboard.views.data.condition_form import render_condition_form
from ehrlab.dashboard.views.study.variable_preview import render_variable_preview
from ehrlab.dashboard.workspace import file_store, table_steps
from ehrlab.dashboard.workspace.projects import Project
from ehrlab.dashboard.workspace.table_steps import SettingsPath, TableStep
from ehrlab.data import column_roles
from ehrlab.sampling.step_previews import StepPreview, compute_codes_preview, compute_filter_preview
from ehrlab.settings.data import CodeColumns, ColumnParseOptions
from ehrlab.study import Study

_OPEN_STEP_KEY = "open table step"
_EDIT_COUNT_KEY = "table step edit count"  # part of the widget keys, so that each edit starts with empty forms
type _Draft = tuple[SettingsPath, Any]


def render_table_steps(project: Project) -> None:
    steps, open_step = table_steps.list_table_steps(project), st.session_state.get(_OPEN_STEP_KEY)
    with st.expander("Join tables and filter rows", expanded=bool(open_step or steps)):
        for number, step in enumerate(steps, 1):
            with st.container(border=True):
                if step == open_step:
                    _render_editor(project, step)
                else:
                    _render_step(project, step, number)
        new_steps = {
            "Join a table": TableStep("join", table_steps.build_append_path(project, "joins")),
            "Filter rows": TableStep("filter", ()),
            "Read columns of codes": TableStep("codes", table_steps.build_append_path(project, "code_columns")),
        }
        if open_step and open_step in new_steps.values():
            with st.container(border=True):
                _render_editor(project, open_step)
        elif open_step not in steps:
            with st.container(horizontal=True):
                for label, step in new_steps.items():
                    st.button(label, icon=":material/add:", on_click=_open_step, args=(project, step))


def _open_step(project: Project, step: TableStep | None) -> None:
    st.session_state[_OPEN_STEP_KEY] = step
    st.session_state[_EDIT_COUNT_KEY] = st.session_state.get(_EDIT_COUNT_KEY, 0) + 1
    for name in st.session_state.pop(join_form.UPLOADS_KEY, []):
        file_store.discard_unused_file(project, name)


def _render_step(project: Project, step: TableStep, number: int) -> None:
    value, key = project.get(*step.path), f"{project.directory.name} {step}"
    condition = value if isinstance(value, str) else value.get("filter")
    text_column, formula_column, button_column = st.columns([4, 3, 2], vertical_alignment="center")
    text_column.markdown(f"{number}\\. {_describe_step(step, value)}")
    if condition:
        formula_column.code(condition, language=None, wrap_lines=True)

    def remove_step() -> None:
        table_steps.set_step_value(project, step.path, None)
        _open_step(project, None)

    with button_column.container(horizontal=True, horizontal_alignment="right"):
        st.button("Edit", key=f"{key} edit", type="tertiary", on_click=_open_step, args=(project, step))
        st.button("Remove", key=f"{key} remove", type="tertiary", on_click=remove_step)
    with (expander := st.expander("Preview", key=f"{key} preview", on_change="rerun", type="compact")):
        if expander.open:
            try:
                _render_preview(project, (step.path, value), key)
            except InputError as error:
                st.error(format_parsing_message(error))


def _describe_step(step: TableStep, value: Any) -> str:
    name = f"**{escape_markdown(step.table_name)}**"
    if step.kind == "filter":
        return f"Filter {name}"
    columns = escape_markdown(format_quoted_list(value.get("columns") or ()) or "every column")
    if step.kind == "codes":
        return f"Read {columns} as the domain {name}"
    selection = f", the {value['keep']} match" if value.get("keep") else ""
    selection += ", inside the window" if value.get("time") else ""
    return f"Join {name} on {escape_markdown(format_quoted_list(value['on']))}: {columns}{selection}"


def _render_editor(project: Project, step: TableStep) -> None:
    key, draft = f"{project.directory.name} table step {st.session_state[_EDIT_COUNT_KEY]}", None
    render_form = {"join": _render_join_form, "filter": _render_filter_form, "codes": _render_codes_form}[step.kind]
    try:
        if draft := render_form(project, step, key):
            _render_preview(project, draft, key)
    except InputError as error:
        draft = None
        st.error(format_parsing_message(error))
    with st.container(horizontal=True, vertical_alignment="center"):
        # No callback, which would save the draft of the previous script run and so lose the text just typed.
        if st.button("Save the step", type="primary", disabled=not draft) and draft:
            table_steps.set_step_value(project, *draft)
            _open_step(project, None)
            st.rerun()
        st.button("Cancel", key=f"{key} cancel", type="tertiary", on_click=_open_step, args=(project, None))


def _render_join_form(project: Project, step: TableStep, key: str) -> _Draft | None:
    entry = join_form.render_join_form(
        project, key, int(step.path[2]), table_steps.get_step_value(project, step.path) or {}
    )
    return (step.path, entry) if entry else None


def _render_filter_form(project: Project, step: TableStep, key: str) -> _Draft | None:
    if step.path:
        st.markdown(_describe_step(step, None))
        path, export_table = step.path, step.table_name if step.path[1] == "table_filters" else ""
    else:
        tables = step_tables.list_filterable_tables(project)
        if not (label := st.selectbox("Table to filter", list(tables), None, key=f"{key} table", placeholder="Choose")):
            return None
        path, export_table = tables[label]
    saved = table_steps.get_step_value(project, path)
    table, data = step_tables.read_filter_input(project, path, export_table), step_tables.load_data_settings(project)
    condition = render_condition_form(
        table, data, f"{key} {path} {export_table}", saved and (saved["filter"] if export_table else saved)
    )
    if not condition:
        return None
    return path, ((saved or {}) | {"table": export_table, "filter": condition} if export_table else condition)


def _render_codes_form(project: Project, step: TableStep, key: str) -> _Draft | None:
    saved, names = (
        table_steps.get_step_value(project, step.path) or {},
        step_tables.read_patient_table(project).column_names,
    )
    options: dict[str, dict[str, Any]] = {
        name: {"label": field.title, "help": field.description, "key": f"{key} {name}"}
        for name, field in CodeColumns.model_fields.items()
    }
    proposed = [name for name in names if column_roles.has_role("diagnosis", name)]
    default = [name for name in saved.get("columns", proposed) if name in names]
    st.session_state.setdefault(f"{key} time", saved.get("time") if saved.get("time") in names else None)
    columns_column, domain_column, time_column = st.columns([2, 1, 1])
    entry = {
        "columns": columns_column.multiselect(
            options=names, default=default, placeholder="Choose", **options["columns"]
        ),
        "domain": domain_column.text_input(value=saved.get("domain", "diagnosis"), **options["domain"]).strip(),
    }
    time = time_column.selectbox(options=names, index=None, placeholder="Before the prediction", **options["time"])
    return (step.path, entry | ({"time": time} if time else {})) if all(entry.values()) else None


def _build_preview(project: Project, path: SettingsPath, value: Any) -> StepPreview:
    data = step_tables.load_data_settings(project)
    if path[1] == "joins":
        entry = Study.from_settings({"data": {"patients": data.patients, "joins": [value]}}).data.joins[0]
        return join_form.build_join_preview(project, int(path[2]), entry)
    if path[1] == "code_columns":
        return compute_codes_preview(CodeColumns.model_validate(value), step_tables.read_patient_table(project), data)
    owner = value if isinstance(value, dict) else project.get(*path[:-1])
    options = [ColumnParseOptions(**entry) for name in ("columns", "parse_options") for entry in owner.get(name, ())]
    table = step_tables.read_filter_input(project, path, owner.get("table", ""))
    return compute_filter_preview(table, value["filter"] if isinstance(value, dict) else value, options, data)


def _render_preview(project: Project, draft: _Draft, key: str) -> None:
    preview = _build_preview(project, *draft)
    if preview.diagnostics:
        st.info(
            "\n".join(f"- {format_parsing_message(diagnostic)}" for diagnostic in dict.fromkeys(preview.diagnostics))
        )
    name = preview.column_names[0]
    if len(preview.column_names) > 1:
        name = st.selectbox("Column to summarise", preview.column_names, key=f"{key} {preview.column_names}", width=360)
    try:
        render_variable_preview(
            preview.summarize_column(name, step_tables.load_data_settings(project)), f"{key} chart", noun="Rows"
        )
    except InputError as error:  # an unreadable column fails only the studies that use it
        st.warning(format_parsing_message(error))
