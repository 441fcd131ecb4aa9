"""Apply ``data.table_filters`` to the tables of an export as its reader requests them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import override

from ehrlab.core.diagnostics import Diagnostics
from ehrlab.core.errors import InputError
from ehrlab.data.errors import EmptyTableError
from ehrlab.data.raw_table import RawTable, normalize_name
from ehrlab.data.readers.dispatch import read_table
from ehrlab.data.row_filters import FilteredTable, filter_rows, sum_counts
from ehrlab.data.sources.base import Export, MemberReader, RecordScope, Source
from ehrlab.formulas.parser import parse_formula
from ehrlab.settings import DataSettings

PATIENT_TABLES = ("patient", "patients", "person")  # filtered by ``data.filter``, which the patient flow counts


class FilteredExport(Export):
    def __init__(self, path: Path, data: DataSettings, scope: RecordScope | None, *, replay: bool) -> None:
        super().__init__(path, scope)
        self._data, self._replay = data, replay
        self._entries = {
            member: entry for entry in data.table_filters for member in self.find_shards(entry.table.lower())
        }
        self._results: dict[str, FilteredTable] = {}  # by member, since a reader may request a table twice

    @override
    def list_filter_names(self, member: str) -> list[str]:
        entry = self._entries.get(member)
        return list(map(normalize_name, parse_formula(entry.filter).names)) if entry else []

    @override
    def read_member(self, member: str, columns: Sequence[str] | None, reader: MemberReader = read_table) -> RawTable:
        if (entry := self._entries.get(member)) is None:
            return super().read_member(member, columns, reader)
        operand_names = self.list_filter_names(member)
        table = super().read_member(member, None if columns is None else [*columns, *operand_names], reader)
        # One shard may lack a compared value, or have no matching row.
        is_lenient = self._replay or len(self.find_shards(entry.table.lower())) > 1
        result = filter_rows(
            table, entry.filter, entry.parse_options, self._data, replay=is_lenient, is_event_table=True
        )
        self._results[member] = replace(result, table=replace(table, columns=()))
        if not len(result.table):
            raise EmptyTableError(f"The filter of {entry.table} keeps no row of {member}.")
        return result.table

    @override
    def report_unused_tables(self, used_members: Sequence[str]) -> Diagnostics:
        joined_names = {entry.table_name for entry in self._data.joins}
        joined_members = [member for member in self.members if PurePosixPath(member).name in joined_names]
        return super().report_unused_tables([*used_members, *joined_members])

    def add_filter_counts(self, source: Source) -> Source:
        """Return ``source`` with the counts and pinned settings of the filters that applied while it was read."""
        counts, settings = [], []
        for entry in self._data.table_filters:
            results = [result for member, result in self._results.items() if self._entries[member] is entry]
            if entry.table.lower() in PATIENT_TABLES:
                raise InputError(f'"{entry.table}" is the patient table. Move its filter to data.filter.')
            if results:
                counts.append(sum_counts(entry.table, [result.counts[0] for result in results]))
                settings.append(
                    {"table": entry.table, "filter": entry.filter, "parse_options": results[0].parse_options}
                )
            elif not self._replay and not (self.scope and self.scope.skips_records):
                raise InputError(
                    f'{self.path.name}: no table "{entry.table}" is read, so its filter would have no effect. Correct '
                    "the name, or remove the filter (data.table_filters)."
                )
        pinned = {"table_filters": settings} if settings else {}
        return replace(
            source,
            table_names=tuple(sorted(self.table_names)),
            filter_counts=tuple(counts),
            inferred_settings={**source.inferred_settings, **pinned},
        )
