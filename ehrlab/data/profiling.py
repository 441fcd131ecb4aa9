"""Summary tables of a cohort's columns, domains and codes, with which users check how their files were read."""

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Ints
from ehrlab.core.errors import InputError
from ehrlab.data.cohort import Cohort
from ehrlab.data.parsing.dates import format_iso_dates
from ehrlab.data.parsing.numbers import find_numeric_values
from ehrlab.data.parsing.timestamps import Timestamps, parse_timestamps
from ehrlab.data.parsing.type_inference import infer_column_kind, parse_column
from ehrlab.data.raw_table import RawColumn
from ehrlab.settings import DataSettings


def format_record_time_range(cohort: Cohort, data: DataSettings) -> str | None:
    """Return the range of the records' times as text, or None if no record has a time."""
    return _format_time_range(cohort.records.time, data) or None


def _format_time_range(time: Timestamps, data: DataSettings) -> str:
    if np.isnan(time.value).all():
        return ""
    bounds = np.array([np.nanmin(time.value), np.nanmax(time.value)])
    if time.is_date:
        return " to ".join(format_iso_dates(bounds, np.ones(2, bool)))
    return f"{bounds[0]:,.8g} to {bounds[1]:,.8g} {data.time_unit}"


def profile_columns(cohort: Cohort, data: DataSettings) -> pd.DataFrame:
    """Return the kind and the missing fraction of each column of the patient table."""
    rows = [
        (
            cells.name,
            "id" if cells.name == cohort.id_column else _format_kind(cells, data),
            _compute_missing_fraction(cells, data, is_id=cells.name == cohort.id_column),
        )
        for cells in _list_columns(cohort)
    ]
    return pd.DataFrame(rows, columns=["column", "read as", "missing"])


def _list_columns(cohort: Cohort) -> tuple[RawColumn, ...]:
    """Return the patient table's columns. Those of a dated join hold its matching rows at all times."""
    previews = [cells for join in cohort.dated_joins for cells in join.preview.columns]
    return cohort.replace_dated_columns(previews).patients.columns


def _format_kind(cells: RawColumn, data: DataSettings) -> str:
    return str(cells.options.split) if cells.is_split else infer_column_kind(cells, data)


def _compute_missing_fraction(cells: RawColumn, data: DataSettings, *, is_id: bool) -> float:
    """Non-numeric values of a numeric column are parsed as missing, so they count. An id is always text."""
    missing_mask = (
        cells.missing_mask | ~find_numeric_values(cells)
        if not is_id and infer_column_kind(cells, data) == "number"
        else cells.missing_mask
    )
    return float(cells.counts[missing_mask].sum() / len(cells.codes))


def format_example_values(cohort: Cohort) -> list[str]:
    """Return the three most frequent unmodified values of each column, as one string a column."""
    originals = (cells.original or cells for cells in _list_columns(cohort))
    most_frequent = ((cells, np.argsort(-cells.counts, kind="stable")[:3]) for cells in originals)
    return [
        " · ".join(text[:30] for text in cells.values.take(value_indices).to_pylist() if text)
        for cells, value_indices in most_frequent
    ]


def describe_parsed_columns(cohort: Cohort, data: DataSettings) -> list[str]:
    """Describe each parsed column by its range, its count of yes, or its most frequent levels."""

    def describe_column(cells: RawColumn) -> str:
        if cells.name == cohort.id_column or (kind := infer_column_kind(cells, data)) in ("text", "empty"):
            return ""
        if kind == "date":
            return _format_time_range(parse_timestamps(cells, cohort.patients, data, []), data)
        column = parse_column(cells, cohort.patients, data, [])
        if column is None or not len(values := column.values[~np.isnan(column.values)]):
            return ""
        if column.levels is not None:
            counts = np.bincount(values.astype(np.int64))
            level_labels = [
                f"{column.levels[level_index][:30]} ({counts[level_index]:,})"
                for level_index in np.argsort(-counts, kind="stable")[:4]
            ]
            return " · ".join(level_labels + ([f"{len(counts) - 4:,} more"] if len(counts) > 4 else []))
        return f"{values.sum():,.0f} yes" if kind == "yes/no" else f"{values.min():.8g} to {values.max():.8g}"

    summaries = []
    for cells in _list_columns(cohort):
        try:
            summaries.append(describe_column(cells))
        except InputError:
            summaries.append("not readable yet")
    return summaries


def list_unmatched_ids(cohort: Cohort) -> pd.DataFrame:
    """Return the ids in event files that are not in the patient table, with their file."""
    rows = [(file, patient_id) for file, ids in cohort.unmatched_ids.items() for patient_id in sorted(ids)]
    return pd.DataFrame(rows, columns=["file", "id"])


def profile_domains(cohort: Cohort) -> pd.DataFrame:
    """Return each domain's code count, record count, and fraction of patients without a record."""
    domain_of_code, names = pd.factorize(cohort.records.codes["domain"], sort=True)
    table = _compute_coverage(cohort, *cohort.records.count_by_group(domain_of_code))
    return pd.DataFrame({"domain": names, "codes": np.bincount(domain_of_code, minlength=len(names))} | table)


def profile_codes(cohort: Cohort) -> pd.DataFrame:
    """Return each code's record count, fraction of patients without it, and value range, most frequent first."""
    records, code_table = cohort.records, cohort.records.codes
    value_ranges = pd.Series(records.value).groupby(records.code).agg(["min", "max"]).reindex(range(len(code_table)))
    table = pd.DataFrame(
        {"code": code_table["label"], "domain": code_table["domain"]}
        | ({"in the files": code_table["code"]} if (code_table["name"] != "").any() else {})
        | _compute_coverage(cohort, *records.code_counts)
        | {"lowest": value_ranges["min"], "highest": value_ranges["max"]}
    )
    return table.sort_values(["patients without", "code"], ignore_index=True)


def count_code_usage(cohort: Cohort) -> pd.DataFrame:
    """Return the patient and record counts of each code as a ``RecordFilter`` would name it, most frequent first."""
    records, code_table = cohort.records, cohort.records.codes
    text_results = code_table[code_table["result"] != ""]
    entries = pd.concat([code_table, text_results.assign(code=text_results["code"] + " = " + text_results["result"])])
    entry_index = entries.groupby(["domain", "code"]).ngroup().to_numpy(int)
    table = entries.iloc[np.unique(entry_index, return_index=True)[1]].reindex(
        columns=["code", "name", "domain"], fill_value=""
    )
    # A record counts under its code, and also under "code = result" if it has a text result.
    code_entries = pd.DataFrame({"kind": entries.index, "number": entry_index})
    record_counts, patient_counts = (
        np.bincount(entry_index, count[entries.index.to_numpy(int)]) for count in records.code_counts
    )
    # count a patient with several units or results once
    if len(merged := code_entries[code_entries.duplicated("number", keep=False)]):
        record_mask = np.isin(np.arange(len(code_table)), merged["kind"])[records.code]
        pairs = pd.DataFrame(
            {"kind": records.code[record_mask], "patient": records.patient[record_mask]}
        ).drop_duplicates()
        distinct_patient_counts = pairs.merge(merged).groupby("number")["patient"].nunique()
        patient_counts[distinct_patient_counts.index] = distinct_patient_counts
    table = table.reset_index(drop=True).assign(patients=patient_counts, records=record_counts)
    return (
        table[record_counts > 0]
        .astype({"patients": int, "records": int})
        .sort_values(["patients", "code"], ascending=[False, True], ignore_index=True)
    )


def count_patients_without_records(cohort: Cohort) -> int:
    patient = cohort.records.patient
    return int(
        (np.diff(np.searchsorted(patient, np.arange(len(cohort.person_ids) + 1, dtype=patient.dtype))) == 0).sum()
    )


def _compute_coverage(cohort: Cohort, record_counts: Ints, patient_counts: Ints) -> dict[str, np.ndarray]:
    return {"records": record_counts, "patients without": 1 - patient_counts / len(cohort.person_ids)}
