"""``Cohort``, the patient table with its records, and ``read_cohort``, which builds it from files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from ehrlab.core.arrays import Bools, Ints, Texts
from ehrlab.core.diagnostics import Diagnostic
from ehrlab.core.errors import InputError
from ehrlab.data import birth_dates, column_roles, implausible_dates, sources
from ehrlab.data.code_columns import list_code_columns, stack_code_columns
from ehrlab.data.code_dictionary import read_dictionary
from ehrlab.data.column_units import convert_column_units
from ehrlab.data.event_files import check_any_id_matches, parse_event_file
from ehrlab.data.large_event_files import EventFileReader
from ehrlab.data.parsing.coded_columns import find_identifiers
from ehrlab.data.parsing.conventions import apply_conventions
from ehrlab.data.parsing.options import apply_parse_options
from ehrlab.data.parsing.times_of_day import join_times_of_day
from ehrlab.data.patient_index import build_patient_index
from ehrlab.data.raw_table import RawColumn, RawTable
from ehrlab.data.readers import batches, sas_spss_stata
from ehrlab.data.readers.dispatch import TableReader, build_table_path, read_table
from ehrlab.data.records import Records, combine_event_batches
from ehrlab.data.row_filters import FilterCounts
from ehrlab.data.table_preparation import DatedJoin, TablePreparer
from ehrlab.settings import DataSettings
from ehrlab.study import Study


@dataclass(frozen=True)
class Cohort:
    """The patient table and the records, with the diagnostics and inferred settings from reading them."""

    ids: Texts  # one for each row, sorted as text: "12", or "12 #2" if any person has several rows
    id_column: str | None
    patients: RawTable  # in the order of ``ids``
    records: Records
    event_roles: tuple[tuple[str, dict[str, str]], ...]  # each event file, with its column name for each role
    diagnostics: tuple[Diagnostic, ...]  # what was inferred or dropped
    person_ids: Texts  # the distinct ids, sorted as text; ``records.patient`` indexes this array
    person_index: Ints  # each row's index in ``person_ids``
    source_kind: str | None = None  # the export format, such as "OMOP", if one was detected
    birth_column: str | None = None  # birth dates or years
    death_column: str | None = None  # dates of death
    observation_start_column: str | None = None  # the date from which the source captures a patient's records
    observation_end_column: str | None = None  # the date until which the source captures a patient's records
    # The gaps between observation periods: person_id, and the days last_observed and next_observed in seconds.
    observation_gaps: pd.DataFrame | None = None
    withheld_columns: tuple[str, ...] = ()  # never predictors: known only after the index, or not clinical data
    event_settings: tuple[dict[str, Any], ...] = ()  # ``data.events``, with every inferred setting made explicit
    # by event file, the ids that are not in the patient table
    unmatched_ids: dict[str, Texts] = field(default_factory=dict)
    identifier_columns: tuple[str, ...] = ()  # the withheld columns that hold names, addresses or coordinates
    conventions: str = "off"  # the value of ``data.conventions`` that applied
    source_settings: Mapping[str, Any] = field(default_factory=dict)  # the keys of [data] that reading inferred
    dated_joins: tuple[DatedJoin, ...] = ()  # their columns are empty in ``patients`` until the index is known
    patient_filter_counts: tuple[FilterCounts, ...] = ()  # of ``data.filter``
    table_filter_counts: tuple[FilterCounts, ...] = ()  # of every other row filter

    def list_dated_columns(self) -> tuple[RawColumn, ...]:
        """Return the columns of ``patients`` that a dated join supplies, with the parts of those that were split."""
        names = {name for join in self.dated_joins for name in join.matches.table.column_names}
        return tuple(cells for cells in self.patients.columns if cells.name in names or cells.parent_name in names)

    def replace_dated_columns(self, columns: Sequence[RawColumn]) -> Self:
        """Return a copy with ``columns`` in place of ``list_dated_columns()``."""
        if not self.dated_joins:
            return self
        names = {cells.name for cells in (*self.list_dated_columns(), *columns)}
        undated = (cells for cells in self.patients.columns if cells.name not in names)
        return replace(self, patients=replace(self.patients, columns=(*undated, *columns)))

    def has_records(self, record_mask: Bools) -> Bools:
        """Mask the rows whose person has any record in ``record_mask``."""
        return np.isin(self.person_index, self.records.patient[record_mask])

    def has_baseline_records(self, record_mask: Bools) -> Bools:
        """Like ``has_records``, counting only untimed records that were known at the index."""
        return self.has_records(record_mask & ~self.records.has_time & self.records.is_baseline)


def read_cohort(
    data: DataSettings,
    directory: Path,
    *,
    table_reader: TableReader = read_table,
    replay: bool = False,
    renamed_columns: Mapping[str, str] = frozendict(),
) -> Cohort:
    """Read the patient table and the records.

    Parameters
    ----------
    data
        The files and their parse options.
    directory
        The directory that the paths in ``data`` are relative to.
    table_reader
        Reads one file. Callers may pass a caching wrapper of ``read_table``.
    replay
        Whether ``data`` holds the settings that a run pinned, and the files hold other patients. Nothing is then
        learned from the files, conventions apply only if the run pinned them, and an event file may match no patient.
    renamed_columns
        The renaming that ``table_reader`` applies. Large event files bypass that reader, and are renamed here.

    Returns
    -------
    Cohort
        Its row order is independent of the order in the files.
    """
    if replay:
        if "conventions" not in data.model_fields_set:  # a run of format 1, with the reading rules of that release
            data = data.model_copy(update={"result_time": "collected", "convert_units": False})
        is_pinned = "conventions" in data.model_fields_set and data.conventions != "off"
        data = data.model_copy(update={"conventions": "fixed" if is_pinned else "off"})
    data = data.model_copy(update={"categories": ()})  # so that one cached cohort serves every value of data.categories
    source = sources.read_source(
        build_table_path(directory, data.patients, data.sheet), data, table_reader, replay=replay
    )
    diagnostics = [*source.diagnostics, *source.patients.diagnostics]
    data = data.model_copy(update={"id": source.id_column}) if source.id_column else data
    id_columns = (
        [data.id] if data.id is not None else column_roles.find_role_columns("id", source.patients.column_names)[:1]
    )
    preparer = TablePreparer(data, directory, table_reader, source, diagnostics, replay)
    patients = preparer.filter_patients(source.patients, next(iter(id_columns), ""))
    patients = join_times_of_day(patients, data.columns, data, diagnostics)
    patients = apply_parse_options(patients, data.columns, data, diagnostics, exempt_columns=id_columns)
    patient_index = build_patient_index(patients, data, diagnostics)
    patients = preparer.join_patients(patient_index.table)
    code_columns = list_code_columns(data, patients)
    patients = apply_conventions(patients, data, diagnostics, skip=[patient_index.id_column or "", *code_columns])
    patients = convert_column_units(patients, data, diagnostics, skip=patient_index.id_column)
    patient_index = replace(patient_index, table=patients)

    event_files = []
    for table, settings in source.events:
        diagnostics += table.diagnostics
        table = preparer.drop_removed_patients(table, settings.id or "")
        event_files.append(parse_event_file(table, settings, data, patient_index, diagnostics))
    if source.concepts:
        for event_file in event_files:
            event_file.batches[:] = [
                replace(batch, codes=source.concepts.annotate_codes(batch.codes)) for batch in event_file.batches
            ]
    for entry in data.code_columns:
        event_files += [
            parse_event_file(table, settings, data, patient_index, diagnostics)
            for table, settings in stack_code_columns(entry, patient_index)
        ]
    event_settings = []
    event_reader = EventFileReader(data, patient_index, table_reader, renamed_columns, source.memory_budget)
    for settings in data.events:
        if data.events.count(settings) > 1:
            raise InputError(
                f"{settings.file} is listed twice in data.events, so its records would count twice. List it once."
            )
        table, filter_settings = preparer.read_events(settings, partial(event_reader.read_table, settings))
        table = preparer.drop_removed_patients(table, settings.id or patient_index.id_column or "")
        event_files.append(parse_event_file(table, settings, data, patient_index, diagnostics))
        del table
        pa.default_memory_pool().release_unused()
        event_settings.append(event_files[-1].settings | filter_settings)
        if not replay:
            check_any_id_matches(event_files[-1], data, patient_index)
    prepared_settings = preparer.collect_settings(patients)
    code_names = list(source.code_names)
    if data.dictionary:
        table = table_reader(build_table_path(directory, data.dictionary.file, data.dictionary.sheet))
        code_names.append(read_dictionary(table, data.dictionary))

    def resolve_column(configured_name: str | None, setting: str, role: str) -> str | None:
        return configured_name and patient_index.table.get_column(configured_name, role=role, setting=setting).name

    birth_column = resolve_column(data.born or source.birth_column, "data.born", "the date of birth")
    death_column = resolve_column(data.died or source.death_column, "data.died", "the date of death")
    likely_birth_column = birth_column or column_roles.find_role_column("birth", patient_index.table.column_names)
    likely_death_column = death_column or column_roles.find_role_column("death", patient_index.table.column_names)
    patient_index, event_batches = implausible_dates.clear_outlier_dates(
        patient_index, [batch for event_file in event_files for batch in event_file.batches], data, diagnostics
    )
    patient_index = birth_dates.resolve_birth_centuries(
        patient_index, event_batches, data, likely_birth_column, diagnostics
    )
    event_batches = implausible_dates.clear_times_before_birth(
        patient_index, event_batches, data, birth_column, diagnostics
    )
    records = combine_event_batches(event_batches, data, pd.concat(code_names) if code_names else None, diagnostics)
    diagnostics += implausible_dates.count_records_outside_life(
        patient_index, records, data, birth_column=likely_birth_column, death_column=likely_death_column
    )
    identifier_columns = find_identifiers(
        patient_index.table, data, diagnostics, skip=[patient_index.id_column or "", *source.withheld_columns]
    )
    return Cohort(
        ids=patient_index.ids,
        id_column=patient_index.id_column,
        patients=preparer.add_dated_columns(patient_index.table),
        records=records,
        event_roles=tuple((event_file.file, event_file.roles) for event_file in event_files),
        diagnostics=tuple(dict.fromkeys(diagnostics)),
        person_ids=patient_index.person_ids,
        person_index=patient_index.person_index,
        source_kind=source.kind,
        birth_column=birth_column,
        death_column=death_column,
        observation_start_column=source.observation_start_column,
        observation_end_column=source.observation_end_column,
        observation_gaps=source.observation_gaps,
        withheld_columns=(*source.withheld_columns, *identifier_columns),
        event_settings=tuple(event_settings),
        unmatched_ids={
            event_file.file: event_file.unmatched_ids for event_file in event_files if len(event_file.unmatched_ids)
        },
        identifier_columns=identifier_columns,
        conventions=data.conventions,
        source_settings={**source.inferred_settings, **prepared_settings},
        dated_joins=tuple(preparer.dated_joins),
        patient_filter_counts=preparer.patient_counts,
        table_filter_counts=tuple(preparer.table_counts),
    )


def list_data_files(data: DataSettings, directory: Path) -> list[str]:
    """List every file that ``data`` reads, including export tables and SAS catalogs, relative to ``directory``."""
    paths = []
    for name in data.files:
        if (directory / name).is_dir():
            paths += [Path(name, member).as_posix() for member in sources.list_export_files(directory / name)]
        else:
            catalog_path = sas_spss_stata.find_sas_catalog(directory / name)
            paths += [name, *([Path(name).with_name(catalog_path.name).as_posix()] if catalog_path else [])]
    return list(dict.fromkeys(paths))


def list_batched_files(data: DataSettings, directory: Path) -> list[str]:
    """List the members of ``list_data_files`` that are large event files, or belong to a large export."""
    path = build_table_path(directory, data.patients, data.sheet)
    is_large_export = (kind := sources.detect_export_format(path)) and sources.is_large_export(path, kind)
    return [
        *(list_data_files(DataSettings(patients=data.patients), directory) if is_large_export else ()),
        *(
            entry.file
            for entry in data.events
            if batches.is_large_table(build_table_path(directory, entry.file, entry.sheet))
        ),
    ]


def list_study_files(study: Study) -> list[str]:
    """List every input file of ``study``, including those of its external cohort."""
    sections = [study.data, *([study.external.data] if study.external else [])]
    return list(dict.fromkeys(file for data in sections for file in list_data_files(data, study.directory)))
