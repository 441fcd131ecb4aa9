"""Copy the selected patients' rows from a database to Parquet files, which a study then reads like any others."""

import datetime
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from itertools import batched
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
import sqlalchemy as sa

from ehrlab.core import atomic_io
from ehrlab.core.errors import InputError, format_quoted_list
from ehrlab.data import column_roles
from ehrlab.data.database.catalog import Catalog, CatalogTable
from ehrlab.data.database.conditions import Condition, translate_condition
from ehrlab.data.database.connections import Database, connect_read_only
from ehrlab.data.database.patient_keys import build_comparable_keys, find_patient_reference
from ehrlab.data.readers.parquet import NUMBER_FIELD_KEY, ORIGIN_KEY
from ehrlab.data.sources import omop, omop_vocabulary

FETCH_ROW_COUNT = 50_000
_MAX_BOUND_VALUES = 1000  # Oracle's limit for one IN list
_OMOP_ID_NAMES = ("person_id", "subject_id")  # the second is the name in OMOP's COHORT table
_EXTRACT_SUFFIX = ".parquet"
_PATIENT_ROWS_KEY = b"ehrlab.patient-rows"  # the Parquet metadata that marks a table with a patient id


@dataclass(frozen=True)
class Criterion:
    """Patients need a row of ``table`` that meets ``condition``, or with ``is_exclusion`` must have none."""

    table: str
    condition: str = ""  # in the formula language; empty means any row
    is_exclusion: bool = False

    def __str__(self) -> str:
        where = f" where {self.condition}" if self.condition else ""
        return f'{"no" if self.is_exclusion else "a"} row in "{self.table}"{where}'


@dataclass(frozen=True)
class ExtractRequest:
    """What to extract. Without a ``patient_table``, it is an OMOP CDM."""

    patient_table: str | None = None
    id_column: str | None = None  # by default, it is inferred from the column names
    tables: tuple[str, ...] = ()  # further tables
    criteria: tuple[Criterion, ...] = ()  # all must hold


@dataclass
class ExtractedTable:
    file_name: str
    id_column: str | None  # None if the table has no patient id, and so was not restricted to the patients
    row_count: int = 0


@dataclass(frozen=True)
class Extract:
    tables: list[ExtractedTable]  # the patient table is first
    origin: str  # a sentence on how the patients were selected


@dataclass
class _TablePlan:
    table: CatalogTable
    columns: list[sa.ColumnClause]
    id_column: str | None
    list_conditions: Callable[[], Iterable[Condition]]  # one query is run for each
    concept_ids: set[str] | None = None  # if given, it receives the values of the concept columns
    origin: str = ""
    extracted: ExtractedTable = field(init=False)

    def __post_init__(self) -> None:
        stem = re.sub(r"[^\w-]+", "_", self.table.label)[:60]
        self.extracted = ExtractedTable(stem + _EXTRACT_SUFFIX, self.id_column)


class PatientSelection:
    """The SQL conditions that restrict each table to the patients of ``request``."""

    def __init__(self, catalog: Catalog, request: ExtractRequest) -> None:
        self.is_omop, self._has_criteria = request.patient_table is None, bool(request.criteria)
        if self.is_omop and catalog.find_table("person") is None:
            raise InputError("The database shows no table PERSON, so it is no OMOP CDM. Name its patient table.")
        self.table = catalog.get_table(request.patient_table or "person")
        id_name = request.id_column or column_roles.find_role_column("id", list(self.table.kinds))
        if not self.is_omop and not id_name:
            raise InputError(
                f'Name the patient id of "{self.table.label}", out of {format_quoted_list(self.table.kinds)}.'
            )
        self.id_column = self.table.get_column(_OMOP_ID_NAMES[0] if self.is_omop else id_name or "")
        self.condition = sa.and_(sa.true(), *(self._translate_criterion(catalog, each) for each in request.criteria))

    def find_id_column(self, table: CatalogTable) -> sa.ColumnClause | None:
        if not self.is_omop:
            return find_patient_reference(table, self.table, self.id_column.name)
        return next((column for column in map(table.find_column, _OMOP_ID_NAMES) if column is not None), None)

    def build_table_condition(self, table: CatalogTable) -> Condition:
        if not self._has_criteria or (id_column := self.find_id_column(table)) is None:
            return sa.true()
        patient_key, key = build_comparable_keys((self.table, self.id_column), (table, id_column))
        return key.in_(sa.select(patient_key).where(self.condition).correlate(None))

    def count_rows(self, connection: sa.Connection) -> tuple[int, int]:
        """Return the number of selected rows of the patient table, and its total."""
        query = sa.select(sa.func.count()).select_from(self.table.clause)
        return connection.scalar(query.where(self.condition)) or 0, connection.scalar(query) or 0

    def _translate_criterion(self, catalog: Catalog, criterion: Criterion) -> Condition:
        table = catalog.get_table(criterion.table)
        table = self.table if table.label == self.table.label else table
        condition = translate_condition(criterion.condition, table, catalog) if criterion.condition else sa.true()
        if table is self.table and not criterion.is_exclusion:
            return condition
        if (id_column := self.find_id_column(table)) is None:
            raise InputError(
                f'The table "{table.label}" has no column to select patients by. It needs a foreign key to '
                f'"{self.id_column.name}" in "{self.table.label}", or a column named as the patient id.'
            )
        patient_key, key = build_comparable_keys((self.table, self.id_column), (table, id_column))
        matching_keys = sa.select(key).where(condition).correlate(None)
        if criterion.is_exclusion:  # NOT IN would select nobody if an id were NULL
            excluded_ids = sa.select(self.id_column).where(patient_key.in_(matching_keys))
            return self.id_column.in_(sa.select(self.id_column).correlate(None).except_(excluded_ids.correlate(None)))
        return patient_key.in_(matching_keys)


def count_selected_rows(database: Database, request: ExtractRequest) -> tuple[int, int]:
    """Return the number of rows of the patient table that ``request`` selects, and its total."""
    with connect_read_only(database) as connection:
        return PatientSelection(Catalog(connection, database), request).count_rows(connection)


def extract_tables(
    database: Database,
    request: ExtractRequest,
    directory: Path,
    progress: Callable[[ExtractedTable], object] = lambda _: None,
) -> Extract:
    """Write a Parquet file for each table in ``directory``: all of them or, after any failure, none.

    They replace an earlier extract in ``directory``. ``progress`` is called after each batch of rows.
    """
    if any(not name.endswith(_EXTRACT_SUFFIX) or "/" in name for name in atomic_io.read_recorded_hashes(directory)):
        raise InputError(f"{directory} holds other output of ehrlab. Choose a new folder for the extract.")
    with connect_read_only(database) as connection:
        catalog = Catalog(connection, database)
        selection = PatientSelection(catalog, request)
        plans = _build_plans(catalog, selection, request)
        selected_count, total_count = selection.count_rows(connection)
        if not selected_count:
            raise InputError(
                f'The selection matches none of the {total_count:,} rows of "{selection.table.label}". Change it.'
            )
        criteria_text = f", those with {' and '.join(map(str, request.criteria))}" if request.criteria else ""
        plans[0].origin = (
            f'{selected_count:,} of {total_count:,} rows extracted from the database "{database.name}" on '
            f"{datetime.date.today()}{criteria_text}."
        )
        writers = {plan.extracted.file_name: partial(_write_table, connection, plan, progress) for plan in plans}
        if len({name.lower() for name in writers}) < len(plans):
            raise InputError("Two of the tables would be saved under one file name. Extract only one of them.")
        atomic_io.publish_files(directory, writers, obsolete_prefixes=("",))
    return Extract([plan.extracted for plan in plans], plans[0].origin)


def is_extracted_patient_data(path: Path) -> bool:
    """Whether the file at ``path`` was written by ``extract_tables``, and holds only the selected patients' rows."""
    with suppress(pa.ArrowException, OSError):
        return _PATIENT_ROWS_KEY in (pq.read_schema(path).metadata or {})
    return False


def _build_plans(catalog: Catalog, selection: PatientSelection, request: ExtractRequest) -> list[_TablePlan]:
    """Plan the patient table first, and the vocabulary last, since it depends on the rows of the others."""
    concept_ids: set[str] = set()

    def build_plan(table: CatalogTable, used_names: Sequence[str] | None) -> _TablePlan:
        is_patient_table = table.label == selection.table.label
        table = selection.table if is_patient_table else table
        condition = selection.condition if is_patient_table else selection.build_table_condition(table)
        id_column = selection.find_id_column(table)
        columns = _find_columns(table, table.kinds if used_names is None else used_names)
        id_name = None if id_column is None else str(id_column.name)
        return _TablePlan(table, columns, id_name, lambda: [condition], concept_ids if selection.is_omop else None)

    plans = {selection.table.label: build_plan(selection.table, None)}
    for name, used_names in omop.USED_COLUMNS.items() if selection.is_omop else ():
        if table := catalog.find_table(name):
            plans[table.label] = build_plan(table, used_names)
    plans |= {table.label: build_plan(table, None) for table in map(catalog.get_table, request.tables)}
    vocabulary = {"concept_ancestor": omop_vocabulary.ANCESTOR_COLUMNS, "concept": omop_vocabulary.CONCEPT_COLUMNS}
    for name, column_names in vocabulary.items() if selection.is_omop else ():
        if (table := catalog.find_table(name)) and table.label not in plans:
            list_conditions = partial(_iter_concept_conditions, table, column_names[0], concept_ids)
            plans[table.label] = _TablePlan(
                table, _find_columns(table, column_names), None, list_conditions, concept_ids
            )
    return list(plans.values())


def _find_columns(table: CatalogTable, names: Iterable[str]) -> list[sa.ColumnClause]:
    if not (columns := [column for column in map(table.find_column, names) if column is not None]):
        raise InputError(f'The table "{table.label}" has no column that can be extracted. Leave it out.')
    return columns


def _iter_concept_conditions(table: CatalogTable, id_name: str, concept_ids: set[str]) -> Iterator[Condition]:
    """Select the rows of ``concept_ids``, and of the lowest id, so that the extract of a filled table has a row."""
    column = table.get_column(id_name)
    convert_id = int if table.kinds[column.name] == "number" else str
    is_lowest = column == sa.select(sa.func.min(column)).correlate(None).scalar_subquery()
    values = sorted(convert_id(text) for text in concept_ids if text.isdecimal())
    yield is_lowest
    for chunk in batched(values, _MAX_BOUND_VALUES, strict=False):
        yield column.in_(chunk) & ~is_lowest


def _write_table(
    connection: sa.Connection, plan: _TablePlan, progress: Callable[[ExtractedTable], object], file: IO[bytes]
) -> None:
    """Write every value as text, which is exact for any declared type, and for SQLite's columns of mixed types."""
    number_metadata = {NUMBER_FIELD_KEY: b"true"}
    fields = [
        pa.field(str(name), pa.string(), metadata=number_metadata if plan.table.kinds[name] == "number" else None)
        for name in (column.name for column in plan.columns)
    ]
    metadata = {ORIGIN_KEY: plan.origin, _PATIENT_ROWS_KEY: plan.id_column}
    schema = pa.schema(fields, {key: text.encode() for key, text in metadata.items() if text})
    options = {"stream_results": True, "max_row_buffer": FETCH_ROW_COUNT}
    progress(plan.extracted)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for condition in plan.list_conditions():
            result = connection.execute(sa.select(*plan.columns).where(condition), execution_options=options)
            for rows in result.partitions(FETCH_ROW_COUNT):
                columns = [pa.array(map(_format_value, values), pa.string()) for values in zip(*rows, strict=True)]
                writer.write_table(pa.table(columns, schema))
                for name, column in zip(schema.names, columns, strict=True):
                    if plan.concept_ids is not None and name.lower().endswith("concept_id"):
                        plan.concept_ids.update(column.unique().drop_null().to_pylist())
                plan.extracted.row_count += len(rows)
                progress(plan.extracted)


def _format_value(value: Any) -> str | None:
    match value:
        case None | str():
            return value
        case bool():
            return "true" if value else "false"
        case float():
            return repr(value).removesuffix(".0")
        case Decimal():
            text = format(value, "f")
            return text.rstrip("0").removesuffix(".") if "." in text else text
        case bytes():
            return None
    return str(value)
