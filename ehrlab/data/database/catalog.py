"""The tables and columns of a database. Every identifier in a query comes from here, and never from a user's text."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, cast

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql

from ehrlab.core.errors import InputError, format_quoted_list
from ehrlab.data import column_roles
from ehrlab.data.database.connections import Database
from ehrlab.data.raw_table import normalize_name
from ehrlab.formulas.parser import format_suggestion

type ColumnKind = Literal["number", "date", "yes/no", "text"]

_KINDS_BY_TYPE: dict[tuple[type, ...], ColumnKind] = {
    (sa.Integer, sa.Numeric, sa.Float): "number",
    (sa.Date, sa.DateTime): "date",
    (sa.Boolean,): "yes/no",
}
_UNSUPPORTED_TYPES = (sa.LargeBinary, sa.BINARY, sa.VARBINARY, sa.ARRAY, sa.JSON, sa.Interval, postgresql.INTERVAL)
ISO_DATE_GLOB = "[0-9]???-??-??*"


@dataclass(frozen=True)
class CatalogTable:
    label: str  # its name, with its schema if an earlier schema has a table of that name
    clause: sa.TableClause
    kinds: dict[str, ColumnKind]  # by column name
    types: dict[str, sa.types.TypeEngine[Any]]
    primary_key: list[str]
    foreign_keys: dict[str, tuple[str, str]]  # by column name, the normalized names of the referred table and column

    def find_column(self, name: str) -> sa.ColumnClause | None:
        matched_name = _find_name(name, self.kinds)
        return None if matched_name is None else self.clause.c[matched_name]

    def get_column(self, name: str) -> sa.ColumnClause:
        if (column := self.find_column(name)) is None:
            raise InputError(
                f'The table "{self.label}" has no column "{name}". Its columns are '
                f"{format_quoted_list(self.kinds, max_items=20)}."
            )
        return column


class Catalog:
    """The tables and views in the schemas of ``database``. A name is matched exactly, or else in any letter case."""

    def __init__(self, connection: sa.Connection, database: Database) -> None:
        self.dialect_name, self._connection = connection.dialect.name, connection
        self._inspector = sa.inspect(connection)
        # Dialects such as Oracle report upper-case names in lower case, and quote those only where necessary.
        self._force_quotes = None if connection.dialect.requires_name_normalize else True
        self._database_name, self._locations = database.name, dict[str, tuple[str | None, str]]()
        for schema in database.schemas:
            names = [*self._inspector.get_table_names(schema), *self._inspector.get_view_names(schema)]
            if self.dialect_name == "postgresql":
                names += self._inspector.get_materialized_view_names(schema)
                names += cast(postgresql.base.PGInspector, self._inspector).get_foreign_table_names(schema)
            if not names:  # a misspelled schema would otherwise omit its tables, such as the vocabulary
                location = f' in the schema "{schema}"' if schema else ""
                raise InputError(
                    f'The database "{database.name}" shows no table{location}. Check its schemas, including their '
                    "letter case, in the databases file."
                )
            for name in sorted(names):
                self._locations[f"{schema}.{name}" if name in self._locations else name] = (schema, name)

    @property
    def table_labels(self) -> list[str]:
        return list(self._locations)

    def find_table(self, label: str) -> CatalogTable | None:
        if (matched_label := _find_name(label, self._locations)) is None:
            return None
        schema, name = self._locations[matched_label]
        types = {
            column["name"]: base_type
            for column in self._inspector.get_columns(name, schema)
            if not isinstance(base_type := _get_base_type(column["type"]), _UNSUPPORTED_TYPES)
        }
        # The columns have no type, so that values arrive as the driver returns them.
        columns: list[sa.ColumnClause] = [sa.column(self._quote_name(column_name)) for column_name in types]
        clause = sa.table(self._quote_name(name), *columns, schema=schema and self._quote_name(schema))
        kinds = {str(column.name): self._classify_column(column, types[column.name]) for column in clause.columns}
        foreign_keys = {
            column_name: (normalize_name(key["referred_table"]), normalize_name(referred_name))
            for key in self._inspector.get_foreign_keys(name, schema)
            for column_name, referred_name in zip(key["constrained_columns"], key["referred_columns"], strict=False)
        }
        primary_key = self._inspector.get_pk_constraint(name, schema)["constrained_columns"]
        return CatalogTable(matched_label, clause, kinds, types, primary_key, foreign_keys)

    def has_rows(self, table: CatalogTable) -> bool:
        return self._connection.execute(sa.select(sa.null()).select_from(table.clause).limit(1)).first() is not None

    def _classify_column(self, column: sa.ColumnClause, column_type: sa.types.TypeEngine[Any]) -> ColumnKind:
        kind = next((kind for types, kind in _KINDS_BY_TYPE.items() if isinstance(column_type, types)), None)
        if kind is None and self.dialect_name == "sqlite" and _is_named_as_date(column.name):
            # SQLite has no date type, so dates are usually declared as text.
            is_iso_date = sa.select(column.op("GLOB")(ISO_DATE_GLOB)).where(column != "").limit(1)
            return "date" if self._connection.scalar(is_iso_date) else "text"
        return kind or "text"

    def get_table(self, label: str) -> CatalogTable:
        if (table := self.find_table(label)) is None:
            suggestion = format_suggestion(label, self._locations)
            raise InputError(f'The database "{self._database_name}" has no table "{label}".{suggestion}')
        return table

    def _quote_name(self, name: str) -> str:
        return sa.quoted_name(name, self._force_quotes)


def _is_named_as_date(name: str) -> bool:
    return column_roles.has_role("time", name) or column_roles.has_role("date", name)


def _get_base_type(column_type: sa.types.TypeEngine[Any]) -> sa.types.TypeEngine[Any]:
    return _get_base_type(column_type.data_type) if isinstance(column_type, postgresql.DOMAIN) else column_type


def _find_name(name: str, names: Iterable[str]) -> str | None:
    matches = [other for other in names if normalize_name(other) == normalize_name(name)]
    return name if name in matches else matches[0] if len(matches) == 1 else None
