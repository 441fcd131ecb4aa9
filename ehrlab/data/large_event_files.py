"""Read a study's event files. Of a large one, only the cohort's rows and the columns in use are kept."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ehrlab.data import column_roles
from ehrlab.data.event_layout import EVENT_ROLES
from ehrlab.data.parsing.numbers import infer_table_decimal_mark
from ehrlab.data.parsing.times_of_day import list_pairable_names
from ehrlab.data.patient_index import PatientIndex
from ehrlab.data.raw_table import RawTable, normalize_name
from ehrlab.data.readers import batches
from ehrlab.data.readers.dispatch import TableReader
from ehrlab.data.record_annotations import ANNOTATION_ROLES
from ehrlab.data.renamed_columns import rename_columns
from ehrlab.data.row_selectors import PatientSelector, build_cohort_keys
from ehrlab.formulas.parser import parse_formula
from ehrlab.settings import DataSettings, EventFile


@dataclass(frozen=True)
class EventFileReader:
    data: DataSettings
    patient_index: PatientIndex
    table_reader: TableReader  # for files that are read whole
    renamed_columns: Mapping[str, str]  # the renaming that ``table_reader`` applies
    budget: batches.MemoryBudget

    @cached_property
    def cohort_keys(self) -> frozenset[str]:
        return build_cohort_keys(self.patient_index.person_ids)

    def read_table(self, settings: EventFile, path: Path) -> RawTable:
        if not batches.is_large_table(path):
            return self.table_reader(path)
        file_preview = batches.read_preview(path)
        preview = rename_columns(file_preview, self.renamed_columns, [])
        file_names = {
            normalize_name(new): normalize_name(old)
            for old, new in self.renamed_columns.items()
            if new and file_preview.find(old)
        }

        def get_file_name(name: str) -> str:
            return file_names.get(normalize_name(name), normalize_name(name))

        id_name, columns = settings.id or self.patient_index.id_column or "", None
        if used_names := list_used_columns(preview, settings, self.data, id_name):
            columns = set(map(get_file_name, used_names))
            columns |= {re.sub(r"_\(\d+\)$", "", name) for name in columns}  # columns that share a name are numbered
        filter_names = [get_file_name(name) for name in _list_filter_names(settings)]
        selector = PatientSelector([get_file_name(id_name)], self.cohort_keys, filter_names=filter_names)
        return rename_columns(selector.read_table(path, columns, self.budget), self.renamed_columns, [])


def list_used_columns(preview: RawTable, settings: EventFile, data: DataSettings, id_name: str) -> list[str] | None:
    """List the columns of an event file that can affect its records, or return None if every column can.

    It is also None if a column that a setting names is absent, so that the error can list the file's columns.
    """
    is_long = settings.wide is False or (
        settings.wide is None and not settings.tests and (settings.code or preview.find("code"))
    )
    if not is_long and not settings.tests:
        return None
    names = [
        id_name,
        *filter(None, (getattr(settings, role) for role in (*EVENT_ROLES, *ANNOTATION_ROLES))),
        *settings.tests,
        *settings.fallback_codes,
        *_list_filter_names(settings),
    ]
    if not data.joins and not all(map(preview.find, names)):
        return None
    names += [options.name for options in settings.columns]
    names += [name for entry in data.joins for name in (*entry.on, *entry.added_names)]
    names += [role for role in EVENT_ROLES if getattr(settings, role) is None]
    names += [] if settings.id else column_roles.find_role_columns("person", preview.column_names)
    inferred_roles = [role for role in ("time", "value", "unit") if getattr(settings, role) is None]
    for role in (*inferred_roles, "diagnosis priority"):
        if not preview.find(role):
            names += column_roles.find_role_columns(role, preview.column_names)
    return [*names, *list_pairable_names(preview, data), *_list_decimal_mark_evidence(preview, names)]


def _list_filter_names(settings: EventFile) -> list[str]:
    return list(parse_formula(settings.filter).names) if settings.filter else []


def _list_decimal_mark_evidence(preview: RawTable, used_names: list[str]) -> list[str]:
    """List the columns that show the file's decimal mark, unless ``used_names`` show it. It decides what 1,234 is."""

    def infer_mark(names: Iterable[str]) -> str | None:
        columns = tuple(filter(None, map(preview.find, names)))
        return infer_table_decimal_mark(replace(preview, columns=columns)) if columns else None

    if infer_mark(used_names) == infer_table_decimal_mark(preview):
        return []
    return [name for name in preview.column_names if infer_mark([name])]
