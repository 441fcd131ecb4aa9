"""The ordered list of a study's variables, and the editor that adds or changes one."""

from dataclasses import replace
from typing import Any

import streamlit as st

from ehrlab.core.errors import InputError, format_quoted_list, join_with_conjunction
from ehrlab.core.questions import UnansweredQuestionsError
from ehrlab.dashboard.components import caching
from ehrlab.dashboard.components.markdown import escape_markdown
from ehrlab.dashboard.views.study import question_form
from ehrlab.dashboard.views.study.study_editor import StudyEditor
from ehrlab.dashboard.views.study.variable_forms import RECORD_FORM_LABELS, VARIABLE_FORMS
from ehrlab.dashboard.views.study.variable_preview import render_variable_preview
from ehrlab.data.raw_table import normalize_name
from ehrlab.formulas.evaluator import format_signature
from ehrlab.formulas.registry import FUNCTIONS
from ehrlab.settings.variables import Variable
from ehrlab.study import Study

_PATH = ("variables",)
_OPEN_STEP_KEY = "open variable"  # the name of the variable being edited, or _NEW_STEP
_EDIT_COUNT_KEY = "variable edit count"  # part of the widget keys, so that each edit starts with empty forms
_NEW_STEP, _TYPED_FORM, _UNNAMED = "", "Type a formula", "new variable"


def render_variable_steps(editor: StudyEditor) -> None:
    st.caption(
        "A variable is computed from columns, earlier variables and the records in the window. It can then be a "
        "predictor, a rule, a subgroup, a matching key or an existing score."
    )
    entries, open_name = editor.project.get(*_PATH) or [], st.session_state.get(_OPEN_STEP_KEY)
    for index, entry in enumerate(entries):
        with st.container(border=True):
            if entry["name"] == open_name:
                _render_step_editor(replace(editor, variable_count=index), entries, index)
            else:
                _render_step(editor, entry, index)
    if open_name == _NEW_STEP:
        with st.container(border=True):
            _render_step_editor(editor, entries, len(entries))
    else:
        st.button("Add a variable", icon=":material/add:", on_click=_open_step, args=(_NEW_STEP,))


def _open_step(name: str | None) -> None:
    st.session_state[_OPEN_STEP_KEY] = name
    st.session_state[_EDIT_COUNT_KEY] = st.session_state.get(_EDIT_COUNT_KEY, 0) + 1


def _render_step(editor: StudyEditor, entry: dict[str, Any], index: int) -> None:
    name, key = entry["name"], editor.build_widget_key("variable", entry["name"])
    name_column, formula_column, button_column = st.columns([2, 5, 2], vertical_alignment="center")
    role = "" if _is_predictor(editor, entry) else "  \n:gray[Not a predictor]"
    name_column.markdown(f"{index + 1}\\. **{escape_markdown(name)}**{role}")
    formula_column.code(entry["formula"], language=None, wrap_lines=True)
    with button_column.container(horizontal=True, horizontal_alignment="right"):
        st.button("Edit", key=f"{key} edit", type="tertiary", on_click=_open_step, args=(name,))
        if references := _list_references(editor, name, index):
            reason = escape_markdown(f"It is used by {join_with_conjunction(references)}.")
            st.button("Remove", key=f"{key} remove", type="tertiary", disabled=True, help=reason)
        else:
            editor.render_remove_button(_PATH, index)
    with (expander := st.expander("Preview", key=f"{key} preview", on_change="rerun", type="compact")):
        if expander.open:
            render_draft_preview(editor, editor.project.get(*_PATH)[: index + 1])


def _is_predictor(editor: StudyEditor, entry: dict[str, Any]) -> bool:
    names = [*(editor.project.get("data", "exclude") or []), *_list_score_names(editor)]
    return entry.get("predictor", True) and normalize_name(entry["name"]) not in map(normalize_name, names)


def _list_score_names(editor: StudyEditor) -> list[str]:
    return [score.column for score in editor.data_settings.existing_scores]


def _list_references(editor: StudyEditor, name: str, index: int) -> list[str]:
    """List the later variables and the settings that refer to the variable ``name``."""
    project = editor.project
    names_by_subject = {
        **{
            f"the variable {format_quoted_list([entry['name']])}": Variable(**entry).parse_formula().names
            for entry in project.get(*_PATH)[index + 1 :]
        },
        "a rule": [rule.get("column", "") for rule in question_form.list_criteria(editor)],
        "the matching": [*(project.get("matching", "same") or []), *(project.get("matching", "within") or {})],
        "the validation": [
            project.get("validation", *path) or "" for path in (("groups",), ("leave_one_out",), ("holdout", "column"))
        ],
        "the existing scores": _list_score_names(editor),
    }
    return [
        subject for subject, names in names_by_subject.items() if normalize_name(name) in map(normalize_name, names)
    ]


def _render_step_editor(editor: StudyEditor, entries: list[dict[str, Any]], index: int) -> None:
    entry = entries[index] if index < len(entries) else {}
    key = editor.build_widget_key("variable editor", st.session_state.get(_EDIT_COUNT_KEY))
    labels = [label for label in VARIABLE_FORMS if len(editor.cohort.records) or label not in RECORD_FORM_LABELS]
    label = st.radio(
        "Kind of variable", [*labels, _TYPED_FORM], len(labels) if entry else 0, key=f"{key} kind", horizontal=True
    )
    if label == _TYPED_FORM:
        formula: str | None = render_typed_form(key, entry.get("formula", ""))
    elif formula := VARIABLE_FORMS[label](editor, f"{key} {label}"):
        st.code(formula, language=None, wrap_lines=True)
    name_column, predictor_column = st.columns([1, 2], vertical_alignment="bottom")
    is_referenced = bool(entry and _list_references(editor, entry["name"], index))
    name = name_column.text_input(
        "Name",
        entry.get("name", ""),
        max_chars=80,
        key=f"{key} name",
        disabled=is_referenced,
        help="Other settings refer to this name." if is_referenced else None,
    ).strip()
    field, was_predictor = Variable.model_fields["predictor"], not entry or _is_predictor(editor, entry)
    is_predictor = predictor_column.checkbox(
        str(field.title), was_predictor, key=f"{key} predictor", help=field.description
    )
    draft = {"name": name or _UNNAMED, "formula": formula} | ({} if is_predictor else {"predictor": False})
    is_valid = bool(formula) and render_draft_preview(editor, [*entries[:index], draft], entries[index + 1 :])

    def save_step() -> None:
        editor.project.set(_PATH, [*entries[:index], draft, *entries[index + 1 :]])
        if is_predictor and not was_predictor:  # the audit's remedy names it in data.exclude
            excluded = editor.project.get("data", "exclude") or []
            editor.project.set(("data", "exclude"), [other for other in excluded if other != name] or None)
        _open_step(None)

    with st.container(horizontal=True, vertical_alignment="center"):
        # No callback, which would save the draft of the previous script run and so lose the text just typed.
        if st.button("Save the variable", type="primary", disabled=not formula) and is_valid:
            if name:
                save_step()
                st.rerun()
            st.error("Give the variable a name.")
        st.button("Cancel", type="tertiary", on_click=_open_step, args=(None,))


def render_typed_form(key: str, formula: str) -> str:
    signatures = ", ".join(f"`{format_signature(name, function)}`" for name, function in FUNCTIONS.items())
    help_text = (
        "Use `+ - * / **`, comparisons such as `sex == 'F'`, `and`, `or`, `not` and `in`. Write a name with spaces as "
        f"`column('a b')`.\n\nFunctions: {signatures}."
    )
    placeholder = "Such as weight / (height / 100) ** 2"
    return st.text_input("Formula", formula, key=f"{key} formula", help=help_text, placeholder=placeholder).strip()


def render_draft_preview(
    editor: StudyEditor, entries: list[dict[str, Any]], later_entries: list[dict[str, Any]] | None = None
) -> bool:
    """Preview the last of ``entries``. Return whether it can be saved."""
    try:
        settings = {"data": editor.project.get("data"), "variables": [*entries, *(later_entries or [])]}
        variables = Study.from_settings(settings).variables[: len(entries)]
        if missing_choices := question_form.list_missing_choices(editor):
            st.info(f"To see the values, choose {join_with_conjunction(missing_choices)}.")
            return True
        render_variable_preview(
            caching.load_variable_preview(editor.project, variables), f"distribution {len(entries)}"
        )
    except UnansweredQuestionsError:
        st.info("This variable raises a question, which is asked below once it is saved.")
    except InputError as error:
        st.error(escape_markdown(error))
        return False
    return True
