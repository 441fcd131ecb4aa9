"""Read new files with the parsing settings that were pinned for the study's files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pandas as pd

from ehrlab.core.diagnostics import Diagnostics, DiagnosticType
from ehrlab.core.errors import InputError, format_quoted_list
from ehrlab.data import pinned_settings
from ehrlab.data.cohort import Cohort, read_cohort
from ehrlab.data.cohort_cache import CohortCache
from ehrlab.data.errors import EmptyTableError, MissingColumnError
from ehrlab.data.event_layout import EVENT_ROLES
from ehrlab.data.raw_table import RawTable, normalize_name, normalize_text
from ehrlab.data.readers import archives, batches, dispatch
from ehrlab.data.readers.dispatch import TableReader, build_table_path, read_table
from ehrlab.data.record_annotations import ANNOTATION_ROLES
from ehrlab.data.renamed_columns import rename_columns
from ehrlab.data.sources import read_source
from ehrlab.pipeline.inference.column_checks import check_columns
from ehrlab.pipeline.inference.join_replay import add_joined_header, explain_absent_columns, resolve_join_files
from ehrlab.pipeline.inference.mismatches import Mismatch, MismatchKind
from ehrlab.pipeline.inference.reading_overrides import override_settings
from ehrlab.pipeline.inference.variable_replay import add_absent_inputs, expand_profile
from ehrlab.sampling.predictors import AGE_COLUMN, list_variable_keys
from ehrlab.sampling.repeated_rows import TIME_COLUMN
from ehrlab.settings import EventFile
from ehrlab.settings.data import ReadingOverrides
from ehrlab.study import Study

EMPTY_EVENT_FILE = DiagnosticType("empty-event-file", "{file} holds no records.")


def read_with_study_settings(
    study: Study,
    profile: pd.DataFrame,
    patients: Path,
    events: Sequence[Path],
    diagnostics: Diagnostics,
    overrides: ReadingOverrides,
    cache_directory: Path | None = None,
) -> tuple[Cohort, Study, list[Mismatch]]:
    """Read the files with the settings of ``study``, as saved by a run, through any cache in ``cache_directory``.

    Return the cohort, a copy of ``study`` that refers to these files, and the absent or unparsable columns and files.
    """
    profile = expand_profile(profile, study)
    for path in (patients, *events):
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
    tables: dict[Path, RawTable] = {}
    rename_diagnostics: Diagnostics = []

    def load_table(path: Path) -> RawTable:
        if path not in tables:
            tables[path] = rename_columns(read_table(path), overrides.renamed_columns, rename_diagnostics)
        return tables[path]

    @cache
    def load_preview(path: Path) -> RawTable:
        if not batches.is_large_table(path):
            return load_table(path)
        return rename_columns(batches.read_preview(path), overrides.renamed_columns, rename_diagnostics)

    data, patients = override_settings(study.data, overrides), patients.resolve()
    joins, events = resolve_join_files(data, study.directory, patients, events, load_preview, diagnostics)

    def load_joined_header(path: Path) -> RawTable:
        return add_joined_header(load_preview(path), joins)

    paired = [
        (entry, patients)
        for entry in data.events
        if entry.sheet in _list_sheets(patients) and entry.file == data.patients
    ]
    empty_file_count = 0
    for path in dict.fromkeys(path.resolve() for path in events):
        sheet = _find_sheet(path, overrides.event_sheets.get(path.name))
        try:
            paired += [
                (entry, path) for entry in _match_event_files(path, sheet, data.events, profile, load_joined_header)
            ]
        except EmptyTableError:  # a small batch may have no records of some kind
            diagnostics.append(EMPTY_EVENT_FILE(file=path.name))
            empty_file_count += 1
    absent = [entry for entry in data.events if all(entry is not other for other, _ in paired)]
    absent = absent if len(absent) > empty_file_count else []
    has_dictionary = data.dictionary and (study.directory / data.dictionary.file).exists()
    data = data.model_copy(
        update={
            "patients": str(patients),
            "joins": joins,
            "sheet": _find_sheet(patients, overrides.sheet, data.sheet),
            "events": tuple(
                dict.fromkeys(_redirect_event_file(entry, path, overrides, load_preview) for entry, path in paired)
            ),
            "dictionary": data.dictionary if has_dictionary else None,
            # A run of format 1 pinned no conventions, and its rules compare results in their own units.
            "convert_units": data.convert_units and "conventions" in data.model_fields_set,
        }
    )
    if data.born or data.died:
        table = read_source(
            build_table_path(study.directory, data.patients, data.sheet),
            data,
            load_table,
            replay=True,
            needs_records=False,
        ).patients
        joined_keys = {normalize_name(name) for entry in joins for name in entry.added_names}
        missing_names = [
            key
            for key in ("born", "died")
            if not table.find(name := getattr(data, key) or "") and normalize_name(name) not in joined_keys
        ]
        data = data.model_copy(update=dict.fromkeys(missing_names))
    data = pinned_settings.add_impossible_sentinels(data, profile)
    cohort_cache = CohortCache.from_inputs(cache_directory, data, study.directory, None, overrides)
    parse_files = partial(
        read_cohort,
        data,
        study.directory,
        table_reader=load_table,
        replay=True,
        renamed_columns=overrides.renamed_columns,
    )
    cohort, rename_diagnostics = cohort_cache.load_or_compute(lambda: (parse_files(), rename_diagnostics))
    data = data.model_copy(update={"conventions": cohort.conventions})  # later parsing must not learn either
    cohort, mismatches = check_columns(
        replace(cohort, diagnostics=(*rename_diagnostics, *cohort.diagnostics)), data, profile
    )
    mismatches = explain_absent_columns(mismatches, study.data.joins)
    mismatches += _report_absent_files(absent, cohort, profile)
    cohort = add_absent_inputs(cohort, study, mismatches)
    return cohort, _drop_absent_names(study.model_copy(update={"data": data}), cohort), mismatches


def _report_absent_files(absent: Sequence[EventFile], cohort: Cohort, profile: pd.DataFrame) -> Iterator[Mismatch]:
    """Yield a mismatch for each ``absent`` file that supplied a predictor. An outcome-only file is not required."""
    domains = set(profile["domain"][profile["kind"] == "code"])
    for entry in absent:
        # If a column supplies the domain, attribute to this file the domains that no other file has.
        file_domains = domains - set(cohort.records.codes["domain"]) if entry.domain else domains & {entry.domain_name}
        if file_domains:
            evidence = (
                "is an event file of the study, and none was given in its place. If these patients truly have no such "
                "records, give the file with only its header."
            )
            yield Mismatch(MismatchKind.ABSENT, _get_display_name(entry), evidence, domains=tuple(sorted(file_domains)))


def _drop_absent_names(study: Study, cohort: Cohort) -> Study:
    """Remove settings that name columns or codes absent from ``cohort``, which would otherwise raise as typos."""
    codes = cohort.records.codes
    known_names = set(map(normalize_name, [*cohort.patients.column_names, *codes["code"], AGE_COLUMN, TIME_COLUMN]))
    variable_keys = list_variable_keys(study)
    known_names.update(variable_keys)

    def has_column(name: str) -> bool:
        return normalize_name(name) in variable_keys or cohort.patients.find(name) is not None

    filtered_settings = {
        "exclude": tuple(name for name in study.data.exclude if normalize_name(name) in known_names),
        "existing_scores": tuple(score for score in study.data.existing_scores if has_column(score.column)),
        "categories": tuple(name for name in study.data.categories if has_column(name)),
    }
    domains = set(map(normalize_text, codes["domain"]))
    roll_up = {domain: size for domain, size in study.codes.roll_up.items() if normalize_text(domain) in domains}
    return study.model_copy(
        update={
            "data": study.data.model_copy(update=filtered_settings),
            "codes": study.codes.model_copy(update={"roll_up": roll_up}),
        }
    )


def _match_event_files(
    path: Path, sheet: str | None, entries: Sequence[EventFile], profile: pd.DataFrame, load_table: TableReader
) -> list[EventFile]:
    """Match ``path`` to the study's event files by sheets, columns and file name, and then by code overlap."""
    if not entries:
        raise InputError(f"The study had no event files, so its models cannot use {path.name}. Leave it out.")
    if not sheet and (by_sheet := [entry for entry in entries if entry.sheet in _list_sheets(path)]):
        return [entry for entry in by_sheet if Path(entry.file).name == path.name] or by_sheet
    table = load_table(path / sheet if sheet else path)
    candidates = [entry for entry in entries if all(table.find(name) for name in _list_role_columns(entry))]
    candidates = [entry for entry in candidates if not entry.wide or any(map(table.find, entry.tests))]
    if not candidates:
        nearest = min(entries, key=lambda entry: sum(not table.find(name) for name in _list_role_columns(entry)))
        missing_names = [name for name in _list_role_columns(nearest) if not table.find(name)] or list(nearest.tests)
        raise MissingColumnError(
            f"{path.name} has no column {format_quoted_list(missing_names)}, which the study's "
            f"{_get_display_name(nearest)} had.",
            "Give the columns the same names as in the study's files.",
        )
    candidates = [
        entry for entry in candidates if archives.get_stem(Path(entry.file).name) == archives.get_stem(path.name)
    ] or candidates

    def count_shared_codes(entry: EventFile) -> int:
        if entry.wide:
            return sum(table.find(test) is not None for test in entry.tests)
        domain_rows = profile if entry.domain else profile[profile["domain"] == entry.domain_name]
        codes = table.get_column(entry.code or "code", role="the code", setting="data.events").texts
        return len(set(map(normalize_text, codes)) & set(map(normalize_text, domain_rows["code"])))

    max_overlap = max(map(count_shared_codes, candidates))
    candidates = [entry for entry in candidates if count_shared_codes(entry) == max_overlap]
    if len({None if entry.domain else entry.domain_name for entry in candidates}) > 1:
        raise InputError(
            f"{path.name} could stand for any of {format_quoted_list(map(_get_display_name, candidates))}. Give it "
            "the name of the one it does."
        )
    return candidates[:1]


def _redirect_event_file(
    entry: EventFile, path: Path, overrides: ReadingOverrides, load_table: TableReader
) -> EventFile:
    sheet = _find_sheet(path, overrides.event_sheets.get(path.name), entry.sheet)
    table = load_table(path / sheet if sheet else path)
    tests = tuple(filter(table.find, entry.tests))
    # Often only the outcome reads these columns. A rule that needs an absent one raises.
    absent_roles = {role: "" for role in ANNOTATION_ROLES if not table.find(getattr(entry, role) or "")}
    return entry.model_copy(update={"file": str(path), "sheet": sheet, "tests": tests or entry.tests} | absent_roles)


def _find_sheet(path: Path, *candidates: str | None) -> str | None:
    """Return the first of ``candidates`` that is a sheet of ``path``."""
    return next((sheet for sheet in candidates if sheet and sheet in _list_sheets(path)), None)


def _list_sheets(path: Path) -> list[str]:
    return [] if path.is_dir() else dispatch.list_sheets(path)


def _list_role_columns(entry: EventFile) -> list[str]:
    return [name for role in EVENT_ROLES if (name := getattr(entry, role))]


def _get_display_name(entry: EventFile) -> str:
    return entry.sheet or Path(entry.file).name
