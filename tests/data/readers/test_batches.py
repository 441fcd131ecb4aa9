"""Reading in batches gives the table, the cohort and the parsing decisions that reading a whole file gives."""

import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import exports
from support.cohort_equality import assert_same_cohort, use_tiny_batches
from support.file_factories import make_zip, write_files

from ehrlab.core.errors import InputError
from ehrlab.data import pinned_settings, sources
from ehrlab.data.cohort import read_cohort
from ehrlab.data.event_files import UNJOINED_RECORDS
from ehrlab.data.readers import batches, limits, parquet
from ehrlab.data.readers.dispatch import read_table
from ehrlab.data.row_selectors import BATCHED_TABLE, PatientSelector, build_cohort_keys
from ehrlab.settings import DataSettings

CELLS = st.sampled_from(["", "1.5", " x ", "é", '"a,b"', '"two\nlines"', '"5"" disc"', '5"', "'=1", "\0"])
ROWS = st.one_of(
    *[st.tuples(st.sampled_from(["1", "01", "2.0", "3", "4", "44", ""]), CELLS, CELLS).map(",".join)] * 6,
    st.sampled_from(["", ",,", "3,short", "1,a,b,,", "no separator", "id,code,value"]),
)
ENCODERS = {
    ".csv": lambda table: table.to_csv(index=False).encode(),
    ".csv.gz": lambda table: gzip.compress(table.to_csv(index=False, sep=";").encode("cp1252")),
    ".parquet": lambda table: table.reset_index(drop=True).to_parquet(row_group_size=max(50, len(table) // 20)),
}
PLAIN_SETTINGS = {"patients": "patients.csv", "events": [{"file": "labs.csv", "time": "date"}]}


def read_selected(path, ids):
    selector = PatientSelector(["id"], ids and build_cohort_keys(ids))
    return selector.read_table(path, None, batches.MemoryBudget())


def list_rows(table):
    return list(zip(*(cells.row_texts for cells in table.columns), strict=True))


def make_sorted_records():
    values = np.random.default_rng(0).integers(100, size=60_000)
    return pd.DataFrame({"id": np.arange(len(values)) // 60, "code": "urea", "value": values})


def write_tables(directory, tables, suffix=".csv"):
    write_files(directory, {f"{name}{suffix}": ENCODERS[suffix](table) for name, table in tables.items()})


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(ROWS, min_size=20, max_size=60),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    footer=st.sampled_from(["", "Total,1,2", "Exported by the laboratory,,"]),
    block_bytes=st.integers(48, 200),
)
def test_untidy_text_gives_the_same_rows_and_diagnostics(
    tmp_path_factory, rows, encoding, newline, footer, block_bytes
):
    path = tmp_path_factory.mktemp("text") / "labs.csv"
    lines = ["Laboratory results", "id,code,value", *["1,urea,1"] * 30, *rows, footer]
    path.write_bytes(newline.join(lines).encode(encoding))
    expected = read_table(path)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_tiny_batches(monkeypatch, block_bytes=block_bytes)
        complete, selected = read_selected(path, None), read_selected(path, ["1", "2"])
    assert list_rows(complete) == list_rows(expected)
    assert set(complete.diagnostics) == set(expected.diagnostics)
    cohort_ids = ("1", "01", "2.0")
    assert [row for row in list_rows(selected) if row[0] in cohort_ids] == [
        row for row in list_rows(expected) if row[0] in cohort_ids
    ]
    assert len(selected) + (selected.omitted_rows.counts.sum() if selected.omitted_rows else 0) == len(expected)


def test_spaces_before_quotes_are_removed_in_every_batch(tmp_path, monkeypatch):
    write_files(tmp_path, {"labs.csv": "id,code,value\n" + '1, "a, b", "x\n, y"\n' * 100})
    use_tiny_batches(monkeypatch, block_bytes=50)
    assert set(list_rows(read_selected(tmp_path / "labs.csv", None))) == {("1", "a, b", "x\n, y")}


@pytest.mark.parametrize("suffix", ENCODERS)
@pytest.mark.parametrize(("seed", "condition"), [(0, None), (1, "sex == 'F'")])
def test_event_file_gives_the_same_cohort_and_unmatched_ids(tmp_path, monkeypatch, suffix, seed, condition):
    write_tables(tmp_path, exports.make_plain_tables(seed), suffix)
    events = [{"file": f"labs{suffix}", "time": "date"}]
    data = DataSettings(patients=f"patients{suffix}", events=events, filter=condition)
    expected = read_cohort(data, tmp_path)
    use_tiny_batches(monkeypatch)
    actual = read_cohort(data, tmp_path)
    assert_same_cohort(actual, expected, data)
    assert set(actual.diagnostics) - set(expected.diagnostics) == set(BATCHED_TABLE.select(actual.diagnostics)) != set()
    assert UNJOINED_RECORDS.select(actual.diagnostics) == UNJOINED_RECORDS.select(expected.diagnostics)
    assert sorted(actual.unmatched_ids[f"labs{suffix}"]) == sorted(expected.unmatched_ids[f"labs{suffix}"])


@pytest.mark.parametrize(
    ("make_tables", "suffix", "condition"),
    [
        (exports.make_mimic_tables, ".csv.gz", "gender == 'F'"),
        (exports.make_mimic_tables, ".csv", "follow_up_end > '2020-03-01'"),
        (exports.make_eicu_tables, ".csv.gz", "gender == 'Female'"),
        (exports.make_omop_tables, ".csv", "sex == 'female'"),
        (exports.make_omop_tables, ".parquet", None),
        (exports.make_meds_tables, ".parquet", "GENDER == 'F'"),
    ],
)
def test_export_gives_the_same_cohort(tmp_path, monkeypatch, make_tables, suffix, condition):
    write_tables(tmp_path / "export", make_tables(seed=2), suffix)
    data = DataSettings(patients="export", filter=condition)
    expected = read_cohort(data, tmp_path)
    use_tiny_batches(monkeypatch)
    actual = read_cohort(data, tmp_path)
    assert_same_cohort(actual, expected, data)
    assert BATCHED_TABLE.select(actual.diagnostics)
    assert actual.patient_filter_counts == expected.patient_filter_counts
    assert UNJOINED_RECORDS.select(actual.diagnostics) == UNJOINED_RECORDS.select(expected.diagnostics)


def test_zipped_export_is_read_past_the_limit_of_a_whole_file(tmp_path, monkeypatch):
    files = {f"{name}.csv": table.to_csv(index=False) for name, table in exports.make_mimic_tables(0).items()}
    write_files(tmp_path, {"export.zip": make_zip(files)})
    data = DataSettings(patients="export.zip")
    expected = read_cohort(data, tmp_path)
    use_tiny_batches(monkeypatch)
    monkeypatch.setattr(limits, "MAX_BYTES", len(files["labevents.csv"]) - 1)
    assert_same_cohort(read_cohort(data, tmp_path), expected, data)


def test_patient_table_of_a_large_export_needs_no_records(tmp_path, monkeypatch):
    write_tables(tmp_path, exports.make_mimic_tables(0))
    use_tiny_batches(monkeypatch)
    monkeypatch.delattr(batches, "read_selected_rows")
    source = sources.read_source(tmp_path, DataSettings(patients="."), read_table, needs_records=False)
    assert len(source.patients) == exports.PATIENT_COUNT
    assert "labevents" in source.table_names


def test_unused_columns_are_not_kept(tmp_path, monkeypatch):
    write_tables(tmp_path, exports.make_plain_tables(0))
    use_tiny_batches(monkeypatch)
    tables, read_selected_rows = [], batches.read_selected_rows
    monkeypatch.setattr(
        batches, "read_selected_rows", lambda *arguments: tables.append(read_selected_rows(*arguments)) or tables[-1]
    )
    read_cohort(DataSettings(**PLAIN_SETTINGS), tmp_path)
    assert tables[0].column_names == ["patient_id", "date", "time", "code", "value"]


def test_replay_renames_the_columns_of_a_large_file(tmp_path, monkeypatch):
    tables, data = exports.make_plain_tables(0), DataSettings(**PLAIN_SETTINGS)
    write_tables(tmp_path, tables)
    expected = read_cohort(data, tmp_path)
    renamed_columns = {"mrn": "patient_id", "result": "value"}
    write_tables(tmp_path, {"labs": tables["labs"].rename(columns={"patient_id": "mrn", "value": "result"})})
    use_tiny_batches(monkeypatch)
    pinned = pinned_settings.pin_data_settings(expected, data)
    actual = read_cohort(pinned, tmp_path, replay=True, renamed_columns=renamed_columns)
    np.testing.assert_array_equal(actual.records.value, expected.records.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,code\n" + b"1,x\n" * 500 + b"1,x,y\n", "more cells than the header"),
        (b"id,code\n" + b"1,x\n" * 500 + b'1,"x\n' + b"1,x\n" * 500, "never closed"),
        (gzip.compress(b"id,code\n" + b"1,x\n" * 500)[:-9], "damaged"),
        (b"id,code\n" + b"1,x\n" * 500 + b"1.23E+17,x\n" + b"1,x\n" * 500, "rounded"),
        (b"id,code\n" + b"1,x\n" * 500 + b"1,\x81\n", "not a table"),
        (b"id,code\n", "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected(tmp_path, monkeypatch, content, message):
    write_files(tmp_path, {"labs.csv": content})
    use_tiny_batches(monkeypatch)
    with pytest.raises(InputError, match=message):
        read_selected(tmp_path / "labs.csv", ["1"])


def test_file_past_the_batched_limit_is_rejected(tmp_path, monkeypatch):
    write_tables(tmp_path, exports.make_plain_tables(0))
    use_tiny_batches(monkeypatch)
    monkeypatch.setattr(limits, "MAX_BATCHED_BYTES", 2000)
    with pytest.raises(InputError, match=r"labs\.csv holds over"):
        read_cohort(DataSettings(**PLAIN_SETTINGS), tmp_path)


def test_records_past_the_memory_limit_are_rejected(tmp_path, monkeypatch):
    write_tables(tmp_path, exports.make_plain_tables(0))
    use_tiny_batches(monkeypatch)
    monkeypatch.setenv("EHRLAB_MEMORY_GB", "0.000002")
    with pytest.raises(InputError, match="Select fewer patients"):
        read_cohort(DataSettings(**PLAIN_SETTINGS), tmp_path)


@pytest.mark.parametrize("suffix", ENCODERS)
def test_too_many_records_are_rejected_early(tmp_path, monkeypatch, suffix):
    write_tables(tmp_path, {"labs": make_sorted_records()}, suffix)
    use_tiny_batches(monkeypatch, block_bytes=2**16)
    monkeypatch.setattr(parquet, "BATCH_ROW_COUNT", 4000)
    monkeypatch.setenv("EHRLAB_MEMORY_GB", str(2 / 1024))
    budget, selector = batches.MemoryBudget(), PatientSelector(["id"], build_cohort_keys(list(map(str, range(900)))))
    with pytest.raises(InputError, match="Select fewer patients"):
        selector.read_table(tmp_path / f"labs{suffix}", None, budget)
    assert budget.used_bytes < 2**20


@pytest.mark.parametrize("suffix", ENCODERS)
def test_cohort_at_the_start_of_the_file_is_not_rejected(tmp_path, monkeypatch, suffix):
    write_tables(tmp_path, {"labs": make_sorted_records()}, suffix)
    use_tiny_batches(monkeypatch, block_bytes=2**16, tail_row_count=0)
    monkeypatch.setattr(parquet, "BATCH_ROW_COUNT", 4000)
    monkeypatch.setenv("EHRLAB_MEMORY_GB", str(2 / 1024))
    table = read_selected(tmp_path / f"labs{suffix}", list(map(str, range(400))))
    assert (len(table), table.omitted_rows.counts.sum()) == (24_000, 36_000)


@pytest.mark.parametrize(
    ("header", "early_cells", "other_cells", "late_cells", "settings"),
    [
        ("value;status", "1;final", "1;cancelled", "2;draft", {"filter": "status != 'cancelled'"}),
        ("value;day", "1;01/02/2020", "1;13/02/2020", "2;02/01/2020", {"filter": "day > '2020-01-15'"}),
        ("value;normal", "1,234;3,5", "1,234;3,5", "2,500;3,5", {}),
        ("value;time", "1;not recorded", "1;not recorded", "2;14:30", {}),
    ],
)
def test_evidence_in_skipped_rows_and_columns_gives_the_same_cohort(
    tmp_path, monkeypatch, header, early_cells, other_cells, late_cells, settings
):
    rows = [(1, early_cells)] * 20 + [(3, other_cells)] * 5 + [(2, late_cells)] * 300
    lines = [f"id;date;code;{header}", *(f"{patient};2020-01-31;urea;{cells}" for patient, cells in rows)]
    write_files(tmp_path, {"patients.csv": "id,age\n1,40\n2,50", "labs.csv": "\n".join(lines)})
    data = DataSettings(patients="patients.csv", events=[{"file": "labs.csv", "time": "date", **settings}])
    expected = read_cohort(data, tmp_path)
    use_tiny_batches(monkeypatch)
    monkeypatch.setattr(batches, "PREVIEW_ROW_COUNT", 10)
    assert_same_cohort(read_cohort(data, tmp_path), expected, data)


def test_filter_of_an_export_may_name_a_value_of_other_patients(tmp_path, monkeypatch):
    tables = exports.make_mimic_tables(seed=0)
    labs, patients = tables["labevents"], tables["patients"]
    other_rows = labs.index[labs["subject_id"].isin(patients["subject_id"][patients["gender"] == "M"])]
    labs["status"] = np.where(labs.index == other_rows[len(other_rows) // 2], "cancelled", "checked")
    write_tables(tmp_path, tables)
    table_filters = [{"table": "labevents", "filter": "status != 'cancelled'"}]
    data = DataSettings(patients=".", filter="gender == 'F'", table_filters=table_filters)
    expected = read_cohort(data, tmp_path)
    use_tiny_batches(monkeypatch)
    assert_same_cohort(read_cohort(data, tmp_path), expected, data)
