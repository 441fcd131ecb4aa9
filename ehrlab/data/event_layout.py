"""Resolve the layout of an event file: long (a row a record) or wide (a row a visit), and its columns' roles."""

import pandas as pd

from ehrlab.core.diagnostics import Diagnostics, DiagnosticType
from ehrlab.core.errors import InputError
from ehrlab.data import column_roles
from ehrlab.data.parsing.split_columns import detect_split
from ehrlab.data.parsing.type_inference import infer_column_kind
from ehrlab.data.raw_table import RawColumn, RawTable, normalize_name
from ehrlab.settings import DataSettings, EventFile

EVENT_ROLES = ("id", "time", "code", "value", "unit", "domain")
NOT_TESTS = DiagnosticType(
    "columns-not-tests",
    "{file}: not read as tests, being dates, ids, free text or facts about the patient: {columns:list20}. To use "
    "one, name the tests.",
)


def is_wide_format(table: RawTable, data: DataSettings) -> bool:
    """Whether ``table`` has several result columns, and no pair of columns named like a code and its value."""
    if table.find("code") or (
        column_roles.find_role_column("code", table.column_names)
        and column_roles.find_role_column("value", table.column_names)
    ):
        return False
    if column_roles.find_role_column("name of the record", table.column_names):
        return False
    key_columns = {
        name
        for role in ("id", "time", "stay", "code")
        for name in column_roles.find_role_columns(role, table.column_names)
    }
    other_columns = [
        cells for cells in table.columns if cells.name not in key_columns and not cells.name.lower().endswith("_id")
    ]
    result_column_count = sum(infer_column_kind(cells, data) in ("number", "yes/no") for cells in other_columns)
    if column_roles.find_role_column("code", table.column_names):
        return result_column_count >= 5
    return result_column_count >= max(1, len(other_columns) / 2) and not column_roles.find_role_column(
        "value", [cells.name for cells in other_columns[:2]]
    )


def find_patient_key(table: RawTable, id_column: str) -> str | None:
    """Return a column such as patient_id, if ``id_column`` is "id" and only numbers the rows of ``table``."""
    if normalize_name(id_column) != "id" or (ids := table.find(id_column)) is None or len(ids.values) < len(table):
        return None
    columns = filter(None, map(table.find, column_roles.find_role_columns("person", table.column_names)))
    return next((cells.name for cells in columns if cells.counts[~cells.missing_mask].max(initial=0) > 1), None)


def resolve_role_columns(table: RawTable, settings: EventFile, id_column: str, *, is_wide: bool) -> dict[str, str]:
    """Return the column name for each role that the event file has."""
    if not settings.id and (key_name := find_patient_key(table, id_column)):
        raise InputError(
            f'{table.file}: "{id_column}" differs in every row, so it seems to number the records and not the '
            f'patients. In data.events, write {{ file = "{settings.file}", id = "{key_name}" }} to join on that '
            f'column, or id = "{id_column}" to join on this one.'
        )
    role_columns = {}
    for role in ("id", "time") if is_wide else EVENT_ROLES:
        configured_name = getattr(settings, role)
        name = configured_name or (id_column if role == "id" else role)
        if (
            configured_name
            or role in ("id", "code")
            or (configured_name is None and (table.find(name) or table.find(f"{name} (1)")))
        ):
            role_columns[role] = table.get_column(
                name, role=f"the record's {role}", setting=f"{role} in data.events"
            ).name
    # Ignoring a column that evidently has one of these roles would silently lose its data.
    unassigned = [name for name in table.column_names if name not in role_columns.values()]
    for role in ("time",) if is_wide else ("time", "value", "unit"):
        if (
            role not in role_columns
            and getattr(settings, role) is None
            and (name := column_roles.find_role_column(role, unassigned))
        ):
            raise InputError(
                f'{table.file} has no column "{role}", but has "{name}". In data.events, write '
                f'{{ file = "{settings.file}", {role} = "{name}" }} to use it, or {role} = "" if there is none.'
            )
    return role_columns


def select_test_columns(
    table: RawTable,
    settings: EventFile,
    role_columns: dict[str, str],
    patients: RawTable,
    data: DataSettings,
    diagnostics: Diagnostics,
) -> list[RawColumn]:
    """Return the columns of a wide file that hold results.

    Such files often repeat each patient's outcome on every visit, where it would leak as an early result.
    """
    if settings.tests:
        configured_columns = (
            table.get_column(name, role="a test", setting="tests in data.events") for name in settings.tests
        )
        return list({cells.name: cells for cells in configured_columns}.values())
    person_codes = table.get_column(role_columns["id"], role="the patient id", setting="id in data.events").codes
    other_columns = [cells for cells in table.columns if cells.name not in role_columns.values()]
    excluded_names = {
        name
        for role in ("after the index", "id", "stay", "identifying", "direct identifier")
        for name in column_roles.find_role_columns(role, table.column_names)
    }
    has_repeated_visits = len(set(person_codes)) < len(person_codes)

    def is_test(cells: RawColumn) -> bool:
        if cells.name in excluded_names:
            return False
        if infer_column_kind(cells, data) in ("date", "text") and not detect_split(cells, table, data).is_split:
            return False
        if not patients.find(cells.name) and not column_roles.find_role_column("event", [cells.name]):
            return True
        return has_repeated_visits and bool((pd.Series(cells.codes).groupby(person_codes).nunique() > 1).any())

    test_columns = [cells for cells in other_columns if is_test(cells)]
    if not test_columns:
        raise InputError(f"{table.file} has no column of test results. Name them (tests in data.events).")
    if skipped_names := [
        name for name in (cells.name for cells in other_columns) if name not in {cells.name for cells in test_columns}
    ]:
        diagnostics.append(NOT_TESTS(file=table.file, columns=skipped_names))
    return test_columns
