"""The form that extracts a cohort from one of the server's databases. A page sees only their names."""

import datetime
from collections.abc import Callable, Mapping
from functools import partial

import streamlit as st

from ehrlab.dashboard.components import caching
from ehrlab.dashboard.workspace.database_extracts import add_extract
from ehrlab.dashboard.workspace.projects import Project
from ehrlab.data import column_roles
from ehrlab.data.database.catalog import Catalog, ColumnKind
from ehrlab.data.database.connections import Database, connect_read_only
from ehrlab.data.database.extraction import Criterion, ExtractRequest, count_selected_rows
from ehrlab.formulas import builders
from ehrlab.formulas.parser import quote_name

type FileAdder = Callable[[Mapping[str, Callable[[Project], None]]], None]

_OMOP, _NAMED_TABLES = "An OMOP CDM", "Tables that I choose"
_INCLUSION, _EXCLUSION = "a row in", "no row in"
_MAX_CRITERION_COUNT, _MAX_CONDITION_COUNT = 10, 5
_CATALOG_TTL_SECONDS = 300
_ORDERINGS = {"is at least": ">=", "is above": ">", "is at most": "<=", "is below": "<"}
_PRESENCE_TEMPLATES = {"has a value": "not is_missing({})", "is empty": "is_missing({})"}
_FUNCTIONS = {"starts with": "starts_with", "is or descends from": "descends_from"}
_TESTS_BY_KIND = {
    "number": ["is", "is not", *_ORDERINGS],
    "date": [*_ORDERINGS],
    "yes/no": ["is"],
    "text": ["is", "is not", "starts with"],
}


@st.cache_data(ttl=_CATALOG_TTL_SECONDS, show_spinner="Listing the tables")
def _list_tables(name: str, _database: Database) -> list[str]:
    with connect_read_only(_database) as connection:
        return Catalog(connection, _database).table_labels


@st.cache_data(ttl=_CATALOG_TTL_SECONDS, show_spinner=False)
def _list_columns(name: str, table: str, _database: Database) -> dict[str, ColumnKind]:
    with connect_read_only(_database) as connection:
        return Catalog(connection, _database).get_table(table).kinds


def render_database_form(databases: Mapping[str, Database], add_files: FileAdder) -> None:
    """Render the form. ``add_files`` applies a function to the tab's study, and records its error."""
    only_index = 0 if len(databases) == 1 else None
    if not (name := st.selectbox("Database", list(databases), only_index, placeholder="Choose", width=420)):
        return
    database = databases[name]
    request = _render_request(database)
    with st.container(horizontal=True, vertical_alignment="center"):
        is_extracting = st.button("Extract as the cohort", type="primary", disabled=not request)
        if st.button("Count the patients", disabled=not request) and request:
            st.write("**{:,}** of {:,} are selected.".format(*count_selected_rows(database, request)))
    st.caption("The study keeps a copy of the selected rows, so it runs again without the database.")
    if is_extracting and request:
        status = st.empty()
        add_files(
            {
                name: partial(
                    add_extract,
                    database=database,
                    request=request,
                    reader=caching.read_cached_preview,
                    progress=lambda table: status.text(f"Extracting {table.file_name}: {table.row_count:,} rows"),
                )
            }
        )
        st.rerun()


def _render_request(database: Database) -> ExtractRequest | None:
    """Return the request, or None while a part of it is incomplete."""
    tables, key = _list_tables(database.name, database), f"database {database.name}"
    patient_table = id_column = None
    other_tables: list[str] = []
    is_omop = "person" in map(str.lower, tables)
    if not is_omop or st.radio("It holds", (_OMOP, _NAMED_TABLES), horizontal=True, key=f"{key} model") != _OMOP:
        table_column, id_selector_column, others_column = st.columns([1, 1, 2])
        patient_table = table_column.selectbox("Table of patients", tables, None, key=f"{key} patients")
        if not patient_table:
            return None
        names = list(_list_columns(database.name, patient_table, database))
        proposed_name = column_roles.find_role_column("id", names)
        id_column = id_selector_column.selectbox(
            "Column of patient ids",
            names,
            names.index(proposed_name) if proposed_name else None,
            key=f"{key} {patient_table} id",
        )
        other_tables = others_column.multiselect(
            "Other tables",
            [table for table in tables if table != patient_table],
            key=f"{key} {patient_table} others",
            help="A table that has a patient id is restricted to the selected patients. Any other is copied whole.",
        )
    criteria, is_complete = [], bool(id_column or not patient_table)
    for index in range(_MAX_CRITERION_COUNT):
        with st.container(border=True):
            role_column, table_column = st.columns([1, 3], vertical_alignment="bottom")
            label = "And with" if index else "Only patients with"
            role = role_column.selectbox(label, (_INCLUSION, _EXCLUSION), key=f"{key} {index} role")
            placeholder = "Nothing else" if index else "Choose a table, or leave this empty for all patients"
            table = table_column.selectbox("Table", tables, None, key=f"{key} {index}", placeholder=placeholder)
            if not table:
                break
            conditions = _render_conditions(database, table, f"{key} {index} {table}")
        is_complete &= all(conditions)
        criteria.append(Criterion(table, builders.build_conjunction(conditions), role == _EXCLUSION))
    return ExtractRequest(patient_table, id_column, tuple(other_tables), tuple(criteria)) if is_complete else None


def _render_conditions(database: Database, table: str, key: str) -> list[str]:
    """Return the formula of each condition on ``table``, or "" for one that still lacks its value."""
    kinds, conditions = _list_columns(database.name, table, database), []
    has_hierarchy = "concept_ancestor" in map(str.lower, _list_tables(database.name, database))
    for index in range(_MAX_CONDITION_COUNT):
        name_column, test_column, value_column = st.columns([2, 1.2, 2], vertical_alignment="bottom")
        label, placeholder = ("And where", "Nothing else") if index else ("Where", "Any row")
        if not (name := name_column.selectbox(label, kinds, None, key=f"{key} {index}", placeholder=placeholder)):
            break
        tests = _TESTS_BY_KIND[kinds[name]]
        if name.lower().endswith("concept_id"):
            tests = [*["is or descends from"] * has_hierarchy, "is", "is not"]
        test = test_column.selectbox("Condition", [*tests, *_PRESENCE_TEMPLATES], key=f"{key} {index} {name} test")
        with value_column:
            conditions.append(_render_operand(name, kinds[name], test, f"{key} {index} {name}"))
    return conditions


def _render_operand(name: str, kind: ColumnKind, test: str, key: str) -> str:
    if test in _PRESENCE_TEMPLATES:
        return _PRESENCE_TEMPLATES[test].format(quote_name(name))
    if kind == "date":
        date = st.date_input("Date", None, datetime.date.min, datetime.date.max, key=f"{key} date")
        return f"{quote_name(name)} {_ORDERINGS[test]} '{date}'" if date else ""
    if test in _ORDERINGS:
        limit = st.number_input("Limit", value=None, format="%g", key=f"{key} limit")
        return "" if limit is None else f"{quote_name(name)} {_ORDERINGS[test]} {builders.format_number(limit)}"
    choices = ["yes", "no"] if kind == "yes/no" else []
    values = st.multiselect(
        "Values", choices, key=f"{key} values", accept_new_options=not choices, placeholder="Type each, and press Enter"
    )
    if not values:
        return ""
    if test in _FUNCTIONS:
        return f"{_FUNCTIONS[test]}({quote_name(name)}, {', '.join(map(repr, values))})"
    return (builders.build_membership_formula if test == "is" else builders.build_exclusion_formula)(name, values)
