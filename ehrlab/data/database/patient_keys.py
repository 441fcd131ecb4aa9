"""Find the column by which a table refers to the patient table, and compare ids that have different types."""

from typing import Any

import sqlalchemy as sa

from ehrlab.data import column_roles
from ehrlab.data.database.catalog import CatalogTable
from ehrlab.data.raw_table import normalize_name

type Key = sa.ColumnElement[Any]


def find_patient_reference(table: CatalogTable, patients: CatalogTable, id_name: str) -> sa.ColumnClause | None:
    """Return the column of ``table`` that holds values of the column ``id_name`` of ``patients``, or None.

    A declared foreign key decides, and otherwise the name. A column named "id" is often the key of its own table.
    """
    if table.label == patients.label:
        return table.find_column(id_name)
    target = normalize_name(patients.clause.name), normalize_name(id_name)
    references = [name for name, referred in table.foreign_keys.items() if referred == target]
    if len(references) == 1:
        return table.find_column(references[0])
    if normalize_name(id_name) != "id":
        return table.find_column(id_name)
    person_names = column_roles.find_role_columns("person", references or table.kinds)
    # A column that the patient table also has, such as mrn, holds another kind of id.
    candidates = [name for name in person_names if patients.find_column(name) is None]
    if len(candidates) == 1:
        return table.find_column(candidates[0])
    is_row_key = person_names or list(map(normalize_name, table.primary_key)) == ["id"]
    return None if is_row_key else table.find_column(id_name)


def build_comparable_keys(*sides: tuple[CatalogTable, sa.ColumnClause]) -> list[Key]:
    """Return an expression for each id column of ``sides``, cast only if the database could not compare them."""
    kinds = [table.kinds[column.name] for table, column in sides]
    if set(kinds) == {"number", "text"}:
        return [
            sa.case((sa.cast(column, sa.String).regexp_match(r"^\s*[0-9]+\s*$"), sa.cast(column, sa.Numeric)))
            if kind == "text"
            else column
            for kind, (_, column) in zip(kinds, sides, strict=True)
        ]
    if len({isinstance(table.types[column.name], sa.Uuid) for table, column in sides}) > 1:
        return [sa.func.lower(sa.cast(column, sa.String)) for _, column in sides]
    return [column for _, column in sides]
