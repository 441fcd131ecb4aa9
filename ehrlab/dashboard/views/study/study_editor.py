"""The project being edited and its cohort, with the widgets that the Study page's forms share."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pandas as pd
import streamlit as st

from ehrlab.core.errors import InputError
from ehrlab.dashboard.components import caching, forms
from ehrlab.dashboard.workspace.projects import Project
from ehrlab.data.cohort import Cohort
from ehrlab.data.formula_source import parse_formula_column
from ehrlab.data.parsing.type_inference import infer_column_kind
from ehrlab.data.profiling import count_code_usage
from ehrlab.sampling.question_kinds import list_outcome_columns
from ehrlab.sampling.variable_preview import VariablePreview, list_levels
from ehrlab.sampling.variable_source import TypedColumn
from ehrlab.settings import DataSettings

SettingsPath = tuple[str | int, ...]
_OPERAND_KINDS = {"number": "number", "yes/no": "boolean", "date": "date"}

MAX_LISTED_CODES = 2000  # in a list of options; a browser takes 0.7 s to load one of 20,000


@st.cache_resource(max_entries=30, show_spinner=False)
def _build_code_catalog(key: str, _editor: StudyEditor) -> tuple[pd.DataFrame, dict[str, str]]:
    disk_cache = caching.open_cohort_cache(_editor.project, _editor.data_settings)
    table = disk_cache.load_or_compute(partial(count_code_usage, _editor.cohort), "code-usage")
    unique_codes = table.drop_duplicates("code")[["code", "name", "patients"]].to_numpy()
    return table, {
        code: " · ".join(filter(None, (code, name, f"{count:,} patients"))) for code, name, count in unique_codes
    }


@dataclass(frozen=True)
class StudyEditor:
    """Renders widgets bound to the settings of ``project``, with choices from ``cohort``."""

    project: Project
    cohort: Cohort
    variable_count: int | None = None  # while a variable is edited, the number that precede it

    @property
    def column_names(self) -> list[str]:
        return self.cohort.patients.column_names

    @property
    def variable_names(self) -> list[str]:
        return [entry["name"] for entry in self.project.get("variables") or []][: self.variable_count]

    @property
    def column_and_variable_names(self) -> list[str]:
        return [*self.column_names, *self.variable_names]

    @cached_property
    def _variable_preview(self) -> VariablePreview | None:
        """The preview of the last variable. It is None if there is none, or if the page reports an error instead."""
        with suppress(InputError):
            if variables := caching.load_study(self.project, "data", "variables").variables[: self.variable_count]:
                return caching.load_variable_preview(self.project, variables)
        return None

    @cached_property
    def variable_kinds(self) -> dict[str, str]:
        return self._variable_preview.kinds if self._variable_preview else dict.fromkeys(self.variable_names, "number")

    def list_variable_levels(self, name: str) -> list[str]:
        """List the values of the variable ``name`` if it is text or a condition."""
        kind, preview = self.variable_kinds.get(name), self._variable_preview
        return (
            ["yes", "no"] if kind == "boolean" else preview.levels.get(name, []) if preview and kind == "text" else []
        )

    @cached_property
    def operand_kinds(self) -> dict[str, str]:
        """The kind of each column and variable that a formula may read: "number", "boolean", "text" or "date"."""
        cohort, data = self.cohort, self.data_settings
        outcome = (self.project.get("outcome") or {}) | {"next_row": None}
        hidden_names = {cohort.id_column, cohort.death_column, *list_outcome_columns(outcome)}
        kinds = {
            cells.name: _OPERAND_KINDS.get(infer_column_kind(cells, data), "text")
            for cells in cohort.patients.columns
            if cells.name not in hidden_names
        }
        return kinds | ({"age": "number"} if cohort.birth_column else {}) | self.variable_kinds

    def list_levels(self, name: str) -> list[str]:
        """List the distinct values of the column or variable ``name``."""
        if cells := self.cohort.patients.find(name):
            with suppress(InputError):  # the preview reports an unparsable column
                value = parse_formula_column(cells, self.cohort.patients, self.data_settings, [])
                return list_levels(TypedColumn.from_value(name, value))
        return self._variable_preview.levels.get(name, []) if self._variable_preview else []

    @property
    def data_settings(self) -> DataSettings:
        return caching.load_study(self.project, "data").data

    @property
    def time_unit(self) -> str:
        return self.project.get("data", "time_unit") or "days"

    @property
    def code_catalog(self) -> tuple[pd.DataFrame, dict[str, str]]:
        """The table of codes with their counts, and each code's display label."""
        return _build_code_catalog(
            caching.build_cohort_key(self.project, caching.load_study(self.project, "data")), self
        )

    @property
    def code_choices(self) -> dict[str, str]:
        """The display label of each code group and each code."""
        groups = {group.name: f"{group.name} · code group" for group in self.data_settings.code_groups}
        return groups | self.code_catalog[1]

    def build_widget_key(self, *components: object) -> str:
        return f"{self.project.directory.name} {components}"

    def render_field(self, *path: str | int, **options: Any) -> Any:
        return forms.render_setting(self.project, *path, **options)

    def render_text_input(self, *path: str) -> None:
        field, current = forms.find_setting_field(*path), str(self.project.get(*path) or "")
        assert field

        def save_text(text: str) -> None:
            self.project.set(path, text.strip() or None)

        forms.mark_as_rendered(*path)
        forms.render_bound_widget(
            st.text_input, self.build_widget_key(path), current, save_text, label=field.title, help=field.description
        )

    def render_code_picker(self, *path: str | int, **options: Any) -> Any:
        code_labels = self.code_choices
        picker_options = {
            "format_func": lambda code: code_labels.get(code, code),
            "accept_new_options": True,
            "filter_mode": "contains",
        }
        return self.render_field(
            *path, choices=list(code_labels), **picker_options | {"placeholder": "Search by code or name"} | options
        )

    def render_section_toggle(self, path: SettingsPath, label: str, help: str | None = None) -> bool:
        """Render a checkbox that adds the section at ``path``, with its defaults, or removes it."""
        is_present = self.project.get(*path) is not None
        return forms.render_bound_widget(
            st.checkbox,
            self.build_widget_key(path),
            is_present,
            lambda is_checked: self.project.set(path, {} if is_checked else None),
            label=label,
            help=help,
        )

    def render_add_button(self, path: SettingsPath, label: str, item: dict[str, Any]) -> None:
        append_item = partial(self.project.set, path, [*(self.project.get(*path) or []), item])
        st.button(label, key=self.build_widget_key(path, label), icon=":material/add:", on_click=append_item)

    def render_remove_button(self, path: SettingsPath, item_index: int) -> None:
        remaining = [item for index, item in enumerate(self.project.get(*path)) if index != item_index]
        st.button(
            "Remove",
            key=self.build_widget_key(path, item_index, "remove"),
            type="tertiary",
            on_click=self.project.set,
            args=(path, remaining or None),
        )
