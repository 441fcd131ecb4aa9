"""Propose a study's settings from its files. The dashboard shows the proposals for the user to correct."""

from itertools import chain
from typing import Any

from ehrlab.data import column_roles
from ehrlab.data.code_dictionary import propose_dictionary_columns
from ehrlab.data.event_layout import EVENT_ROLES, find_patient_key, is_wide_format
from ehrlab.data.parsing.dates import find_date_values
from ehrlab.data.parsing.type_inference import infer_column_kind
from ehrlab.data.raw_table import RawTable, normalize_name
from ehrlab.settings import DataSettings

_NON_PREDICTOR_ROLES = ("after the index", "identifying", "stay")


def propose_patient_settings(table: RawTable) -> dict[tuple[str, str], Any]:
    """Propose settings from a patient table, by section and key. Numeric times and horizons are never proposed."""
    data = DataSettings(patients=table.file)

    def find_column_of_kind(role: str, *kinds: str) -> str | None:
        columns = (
            table.get_column(name, role=role, setting="")
            for name in column_roles.find_role_columns(role, table.column_names)
        )
        return next((cells.name for cells in columns if infer_column_kind(cells, data) in kinds), None)

    first_column = table.columns[0]
    is_unique = len(first_column.values) == len(table) and not first_column.match_regex(r"[.,]\d*[1-9]").any()
    id_column = column_roles.find_role_column("id", table.column_names) or (first_column.name if is_unique else "")
    event = find_column_of_kind("event", "yes/no") or find_column_of_kind("event", "category", "number")
    return {
        ("data", "id"): id_column,
        ("data", "exclude"): [
            name
            for role in _NON_PREDICTOR_ROLES
            for name in column_roles.find_role_columns(role, table.column_names)
            if name != id_column and not column_roles.has_role("direct identifier", name)
        ],
        ("outcome", "event"): event,
        ("outcome", "time"): find_column_of_kind("follow-up", "number", "date"),
        ("window", "index"): find_column_of_kind("index", "date", "number"),
    }


def propose_event_settings(table: RawTable, id_column: str | None) -> dict[str, Any]:
    """Propose a column for each role, or "" if none matches, and under "wide" whether the file is wide."""
    proposed: dict[str, Any] = {}
    id_column = find_patient_key(table, id_column or "") or id_column
    for role in EVENT_ROLES:
        unassigned = [name for name in table.column_names if name not in proposed.values()]
        id_matches = [
            name for name in unassigned if role == "id" and normalize_name(name) == normalize_name(id_column or "")
        ]
        name_matches = column_roles.find_role_columns(role, unassigned)
        date_columns = [
            name
            for name in unassigned
            if role == "time" and find_date_values(table.find(name) or table.columns[0]).any()
        ]
        # If there is also a date column, a column named time holds the time of day.
        name_matches.sort(
            key=lambda name: name not in date_columns or bool(column_roles.find_role_column("birth", [name]))
        )
        fallback = unassigned[:1] if role in ("id", "code") else []
        proposed[role] = next(chain(id_matches, name_matches, date_columns, fallback), "")
    return proposed | {"wide": is_wide_format(table, DataSettings(patients=table.file))}


def is_code_dictionary(table: RawTable, id_column: str | None) -> bool:
    """Whether ``table`` has no id column, a name column, and nearly unique codes."""
    if (
        table.find(id_column or "")
        or column_roles.find_role_column("id", table.column_names)
        or not column_roles.find_role_column("name", table.column_names)
    ):
        return False
    code = table.find(propose_dictionary_columns(table)["code"] or "")
    return code is not None and len(code.values) > 0.9 * len(table)


def has_unique_ids(table: RawTable) -> bool:
    ids = table.find(column_roles.find_role_column("id", table.column_names) or "")
    return ids is not None and len(ids.values) == len(table)
