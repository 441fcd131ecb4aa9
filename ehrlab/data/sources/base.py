"""Types and column operations that the readers of all export formats share."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehrlab.core.diagnostics import Diagnostics, DiagnosticType
from ehrlab.core.errors import InputError, format_quoted_list
from ehrlab.data.code_dictionary import CodeNames
from ehrlab.data.concepts import ConceptSystem
from ehrlab.data.errors import EmptyTableError
from ehrlab.data.parsing.conventions import parse_valid_timestamps
from ehrlab.data.parsing.dates import format_iso_dates
from ehrlab.data.patient_index import normalize_ids
from ehrlab.data.raw_table import RawColumn, RawTable
from ehrlab.data.readers import archives, batches
from ehrlab.data.readers.dispatch import read_table
from ehrlab.data.row_filters import FilterCounts
from ehrlab.data.row_selectors import PatientSelector, ValuePredicate
from ehrlab.settings import DataSettings, EventFile

type MemberReader = Callable[[Path, Sequence[str] | None], RawTable]
EventTable = tuple[RawTable, EventFile]
EXPORT_FORMAT = DiagnosticType("export-format", "{file} was read as {description}.")
UNUSED_TABLES = DiagnosticType("unused-tables", "{file}: tables not used: {tables:list}.")
# File names of Spark, Arrow, DuckDB, BigQuery, Snowflake and Athena, including bare UUIDs.
_SHARD_NAME = re.compile(r"(?i)\d|(part|data|chunk|shard|batch|file)([-_.]|\d)|[\da-f]{8,}[-_.]")
_SHARD_SUFFIX = re.compile(r"(?i)(?<=[a-z])([-_]?(part|chunk|shard|batch)[-_]?(?=\d)|[-_]?(?=\d))(\d|[-_]|of)+$")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Source:
    """A patient table, with the event tables and settings that its format implies. Fields are as in ``Cohort``."""

    kind: str | None
    patients: RawTable
    id_column: str | None = None
    events: Sequence[EventTable] = ()
    code_names: Sequence[CodeNames] = ()
    birth_column: str | None = None
    death_column: str | None = None
    observation_start_column: str | None = None
    observation_end_column: str | None = None
    withheld_columns: tuple[str, ...] = ()
    diagnostics: Diagnostics = field(default_factory=list)
    concepts: ConceptSystem | None = None  # set if the numeric codes of ``events`` are concept ids
    observation_gaps: pd.DataFrame | None = None
    inferred_settings: Mapping[str, Any] = field(default_factory=dict)  # keys of ``DataSettings``, which a run pins
    table_names: tuple[str, ...] = ()  # the tables of an export that were read
    filter_counts: tuple[FilterCounts, ...] = ()  # of ``data.table_filters``
    prepare_table: Callable[[RawTable], RawTable] = lambda table: table  # applies to each further table of the study
    memory_budget: batches.MemoryBudget = field(default_factory=batches.MemoryBudget)  # shared with its event files


@dataclass(frozen=True)
class RecordScope:
    """Whose records to keep from a large export. With ``skips_records``, only its patient table is needed."""

    find_cohort_keys: Callable[[], frozenset[str] | None] = lambda: None  # as ``PatientSelector`` takes them
    skips_records: bool = False
    budget: batches.MemoryBudget = field(default_factory=batches.MemoryBudget)


class Export:
    """A directory or zip of tables.

    A table may be sharded, as labs_1.csv, labs/part-0.csv, labs.parquet/data_0.parquet or labs/year=2019/0.parquet.
    With a ``scope``, its tables of records are read in batches.
    """

    def __init__(self, path: Path, scope: RecordScope | None = None) -> None:
        self.path, self.members, self.scope = path, archives.list_table_files(path), scope
        self.table_names: set[str] = set()  # of the tables that were requested
        self._shards = {member: _parse_shard_path(member) for member in self.members}

    def find_shards(self, *names: str) -> list[str]:
        """List the members that are shards of the tables ``names``."""
        return [member for name in names for member, shard in self._shards.items() if shard.table.lower() == name]

    def find_distinct_shards(self, name: str) -> list[str]:
        """Like ``find_shards``, but raise ``InputError`` if the export holds two copies of the table."""
        members = self.find_shards(name)
        shards = [self._shards[member] for member in members]
        has_whole_file = any(shard.key == (name,) for shard in shards)
        if len({shard.key for shard in shards}) < len(shards) or (
            has_whole_file and any(shard.is_in_directory for shard in shards)
        ):
            raise InputError(
                f"{self.path.name} holds the same table twice: {format_quoted_list(members)}. Keep one of them."
            )
        return members

    def read_member(self, member: str, columns: Sequence[str] | None, reader: MemberReader = read_table) -> RawTable:
        """Read ``member``, with a column for each ``name=value`` directory in its path that the file lacks."""
        self.table_names.add((shard := self._shards[member]).table)
        table = reader(self.path / member, columns)
        if not shard.is_in_directory:
            return table
        partition_columns = [
            RawColumn.from_constant("" if text == _NULL_PARTITION else text, len(table), file=member, name=name)
            for name, text in shard.partitions.items()
            if not table.find(name) and (columns is None or name.lower() in columns)
        ]
        # File names repeat across tables and partitions.
        file_columns = (replace(cells, file=member) for cells in table.columns)
        return replace(table, file=member, columns=(*file_columns, *partition_columns))

    def read_shards(
        self, name: str, columns: Sequence[str] | None, reader: MemberReader = read_table
    ) -> list[RawTable]:
        """Read the non-empty shards of the table ``name``. If ``columns`` is None, read every column."""
        shards = []
        for member in self.find_distinct_shards(name):
            with suppress(EmptyTableError):
                shards.append(self.read_member(member, columns, reader))
        return shards

    def read_record_shards(self, name: str, columns: Sequence[str]) -> list[RawTable]:
        """Like ``read_shards``, for a table of records whose patient id is ``columns[0]``."""
        if self.scope and self.scope.skips_records:
            self.table_names.update(self._shards[member].table for member in self.find_shards(name))
            return []
        return self.read_shards(name, columns, self.build_record_reader(columns[:1]))

    def build_record_reader(
        self, id_names: Sequence[str], exemptions: Mapping[str, ValuePredicate] = frozendict()
    ) -> MemberReader:
        """Return a reader that keeps the records in ``scope``. The parameters are those of ``PatientSelector``."""
        if (scope := self.scope) is None:
            return read_table

        def read_records(path: Path, columns: Sequence[str] | None) -> RawTable:
            filter_names = self.list_filter_names(path.relative_to(self.path).as_posix())
            selector = PatientSelector(id_names, scope.find_cohort_keys(), exemptions, filter_names)
            return selector.read_table(path, columns, scope.budget)

        return read_records

    def list_filter_names(self, member: str) -> list[str]:
        """List the normalized names of the columns that a filter on ``member`` reads."""
        return []

    def report_unused_tables(self, used_members: Sequence[str]) -> Diagnostics:
        unused_names = sorted({self._shards[member].table for member in set(self.members) - set(used_members)})
        return [UNUSED_TABLES(file=self.path.name, tables=unused_names)] if unused_names else []


class _Shard(NamedTuple):
    table: str
    key: tuple[str, ...]  # equal for two copies of one shard, whatever their formats and outer directories
    partitions: dict[str, str]
    is_in_directory: bool  # whether a directory, and not the file, is named for the table


def _parse_shard_path(member: str) -> _Shard:
    *directories, file_name = member.split("/")
    partition_names: list[str] = []
    while directories and "=" in directories[-1]:
        partition_names.append(directories.pop())
    partitions = {name: unquote(text) for name, _, text in (entry.partition("=") for entry in partition_names)}
    key = (*partition_names, PurePosixPath(file_name.lower().removesuffix(".gz")).stem)
    directory = directories[-1] if directories else ""
    if directory and (_SHARD_NAME.match(file_name) or archives.get_suffix(directory) in archives.TABLE_SUFFIXES):
        return _Shard(archives.get_stem(directory), key, partitions, is_in_directory=True)
    table = _SHARD_SUFFIX.sub("", archives.get_stem(file_name))
    if partition_names and table.lower() == directory.lower():
        return _Shard(table, key, partitions, is_in_directory=True)
    return _Shard(table, key, partitions, is_in_directory=False)


def require_column(table: RawTable, name: str) -> RawColumn:
    if (cells := table.find(name)) is None:
        raise InputError(f'{table.file} has no column "{name}", which such a table should have. Export it again.')
    return cells


def coalesce_columns(*columns: RawColumn | None) -> RawColumn | None:
    """Return, in each row, the first non-missing value of ``columns``, or None if every column is None."""
    present = [cells for cells in columns if cells is not None]
    non_empty = [cells for cells in present if not cells.missing_mask.all()] or present[:1]
    if len(non_empty) <= 1:
        return next(iter(non_empty), None)
    codes, unfilled_mask, offset = non_empty[0].codes.copy(), np.ones(len(non_empty[0].codes), bool), 0
    for cells in non_empty:
        selected_mask = unfilled_mask & cells.filled_row_mask
        codes[selected_mask] = cells.codes[selected_mask] + offset
        unfilled_mask &= ~selected_mask
        offset += len(cells.values)
    values = pa.concat_arrays([cells.values for cells in non_empty])
    name = " or ".join(cells.name for cells in non_empty)
    return RawColumn(non_empty[0].file, name, codes, values).replace_values(values).take(slice(None))


def map_ids(cells: RawColumn, mapping: Mapping[str, str]) -> RawColumn:
    """Map each id in ``cells`` through ``mapping``. An id without an entry becomes empty."""
    return cells.replace_values([mapping.get(text, "") for text in normalize_ids(cells)])


def strip_midnight(cells: RawColumn) -> RawColumn:
    """Remove a time of 00:00. Databases store a date as midnight, which would precede that day's other records."""
    return cells.replace_values(pc.replace_substring_regex(cells.values, r"[T ]0?0:00(:00(\.0+)?)?(Z|\+00:?00)?$", ""))


def build_event_table(
    template: RawTable, domain: str, /, *, baseline: bool = False, **columns: RawColumn | str | None
) -> EventTable:
    """Build an event table and its settings from ``columns`` by role. A string is a constant column."""
    row_count = len(next(cells for cells in columns.values() if isinstance(cells, RawColumn)).codes)
    role_columns = {
        role: RawColumn.from_constant(cells, row_count, file=template.file, name=f"({cells})")
        if isinstance(cells, str)
        else cells
        for role, cells in columns.items()
        if cells is not None
    }
    settings = dict.fromkeys(("time", "value", "unit", "domain", "priority"), "") | {
        role: column.name for role, column in role_columns.items()
    }
    event_file = EventFile.model_validate(
        settings | {"file": template.file, "domain_name": domain, "baseline": baseline}
    )
    return replace(template, columns=tuple(role_columns.values())), event_file


def build_text_frame(
    tables: Sequence[RawTable],
    data: DataSettings,
    diagnostics: Diagnostics,
    *,
    text_columns: Sequence[str],
    date_columns: Sequence[str] = (),
) -> pd.DataFrame:
    """Concatenate columns of ``tables`` as text. ``text_columns[0]`` is the id, and an absent column is empty.

    ``date_columns`` are formatted in ISO 8601, so that they sort as text.
    """
    frames = [pd.DataFrame(columns=[*text_columns, *date_columns], dtype=object)]
    for table in tables:
        diagnostics += table.diagnostics
        columns = {text_columns[0]: normalize_ids(cells := require_column(table, text_columns[0]))[cells.codes]}
        for name in (*text_columns[1:], *date_columns):
            if (column := table.find(name)) is None:
                columns[name] = np.full(len(table), "", dtype=object)
            elif name in date_columns:
                columns[name] = format_date_column(column, table, data, diagnostics)
            else:
                columns[name] = np.where(column.missing_mask, "", column.texts)[column.codes]
        frames.append(pd.DataFrame(columns, dtype=object))
    return pd.concat(frames, ignore_index=True)


def format_date_column(cells: RawColumn, table: RawTable, data: DataSettings, diagnostics: Diagnostics) -> np.ndarray:
    """Return each row of ``cells`` in ISO 8601, or "" if it is missing."""
    times = parse_valid_timestamps(cells, table, data, diagnostics)
    if not times.is_date and not np.isnan(times.value).all():
        raise InputError(f"{cells.location} should hold dates, but holds numbers. Export them as dates (2024-01-31).")
    return format_iso_dates(times.value, times.is_date_only)


def convert_to_raw_table(dataframe: pd.DataFrame, file: str) -> RawTable:
    columns = (
        RawColumn.from_texts(column.where(column.notna(), "").to_numpy(object), file=file, name=str(name))
        for name, column in dataframe.items()
    )
    return RawTable(file, tuple(columns), "")


def select_value_by_id(dataframe: pd.DataFrame, column: str, ids: pd.Series, keep: str) -> pd.Series:
    """For each of ``ids``, return the "first" or "last" non-empty value of ``column`` in sorted order, or ""."""
    selected = dataframe[dataframe[column] != ""].sort_values(column).drop_duplicates(dataframe.columns[0], keep=keep)
    value_by_id = dict(zip(selected[dataframe.columns[0]], selected[column], strict=True))
    return pd.Series([value_by_id.get(person_id, "") for person_id in ids], index=ids.index, dtype=object)


def build_death_events(patients: RawTable, id_column: str) -> list[EventTable]:
    death_dates = require_column(patients, "death_date")
    if not (dead_mask := death_dates.filled_row_mask).any():
        return []
    ids, dates = require_column(patients, id_column).take(dead_mask), death_dates.take(dead_mask)
    return [build_event_table(patients, "death", id=ids, time=dates, code="death")]
