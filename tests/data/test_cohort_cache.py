"""The on-disk cache returns the cohort that parsing gives, and only for the same files, settings and code."""

import shutil
import stat

import pytest
from support import exports
from support.cohort_equality import assert_identical
from support.cohorts import SURVIVAL, make_synthetic_cohort, write_study
from support.file_factories import write_files

from ehrlab import Study
from ehrlab.audit.audit import load_selection
from ehrlab.data import cohort_cache, snapshots
from ehrlab.data.cohort import read_cohort
from ehrlab.data.cohort_cache import read_cached_cohort
from ehrlab.pipeline.data_check import check_study
from ehrlab.pipeline.inference import input_loader

PLAIN_SETTINGS = {"patients": "patients.csv", "events": [{"file": "labs.csv", "time": "date"}]}
DATED_JOIN = {"file": "labs.csv", "on": "patient_id", "time": "date", "keep": "latest", "columns": ["value"]}


@pytest.fixture(autouse=True)
def parse_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(cohort_cache, "MIN_INPUT_BYTES", 0)
    monkeypatch.setattr(cohort_cache, "MIN_FREE_BYTES", 0)
    monkeypatch.setattr(cohort_cache, "read_cohort", lambda *arguments: calls.append(1) or read_cohort(*arguments))
    return calls


def make_study(directory, tables=None, **settings):
    tables = tables or exports.make_plain_tables(0)
    write_files(directory / "data", {f"{name}.csv": table.to_csv(index=False) for name, table in tables.items()})
    return Study.from_settings({"data": PLAIN_SETTINGS | settings}, directory=directory / "data")


def list_entries(directory):
    return list((directory / "cohorts").iterdir())


@pytest.mark.parametrize(
    ("tables", "settings", "is_mapped"),
    [
        (None, {"joins": [DATED_JOIN], "filter": "sex == 'F'"}, True),
        (exports.make_omop_tables(0), {"patients": ".", "events": []}, True),
        (None, {"events": []}, False),
    ],
)
def test_cached_cohort_is_identical(tmp_path, monkeypatch, parse_calls, tables, settings, is_mapped):
    monkeypatch.setattr(snapshots, "_CAN_DELETE_MAPPED_FILES", is_mapped)
    study = make_study(tmp_path, tables, **settings)
    expected = read_cached_cohort(study, tmp_path)
    assert_identical(read_cached_cohort(study, tmp_path), expected)
    assert len(parse_calls) == 1


def test_changed_file_setting_or_code_is_a_miss(tmp_path, monkeypatch, parse_calls):
    read_cached_cohort(make_study(tmp_path), tmp_path)
    read_cached_cohort(make_study(tmp_path, exclude=["sex"]), tmp_path)
    assert len(parse_calls) == 1
    read_cached_cohort(make_study(tmp_path, missing=["7"]), tmp_path)
    read_cached_cohort(study := make_study(tmp_path, exports.make_plain_tables(1)), tmp_path)
    monkeypatch.setitem(cohort_cache.VERSIONS, "source", "edited")
    read_cached_cohort(study, tmp_path)
    assert len(parse_calls) == 4
    assert len(list_entries(tmp_path)) == cohort_cache.MAX_COHORT_COUNT


def test_size_limit_evicts_all_but_the_latest_cohort(tmp_path, monkeypatch, parse_calls):
    monkeypatch.setattr(cohort_cache, "MAX_TOTAL_BYTES", 1)
    for missing in ("1", "2", "2"):
        read_cached_cohort(make_study(tmp_path, missing=[missing]), tmp_path)
    assert len(list_entries(tmp_path)) == 1
    assert len(parse_calls) == 2


@pytest.mark.parametrize(
    "corrupt", [lambda content: b"", lambda content: content[:-40], lambda content: b"\xff" + content[1:]]
)
def test_corrupt_entry_is_parsed_again(tmp_path, parse_calls, corrupt):
    read_cached_cohort(study := make_study(tmp_path), tmp_path)
    (path,) = list_entries(tmp_path)
    path.write_bytes(corrupt(path.read_bytes()))
    for _ in range(2):
        read_cached_cohort(study, tmp_path)
    assert len(parse_calls) == 2


def test_entry_is_private(tmp_path):
    read_cached_cohort(make_study(tmp_path), tmp_path)
    (path,) = list_entries(tmp_path)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


def test_study_deleted_during_parsing_is_not_recreated(tmp_path, monkeypatch):
    monkeypatch.setattr(
        cohort_cache, "read_cohort", lambda *arguments: shutil.rmtree(tmp_path / "study") or read_cohort(*arguments)
    )
    read_cached_cohort(make_study(tmp_path), tmp_path / "study/folds")
    assert not (tmp_path / "study").exists()


def test_file_replaced_during_parsing_is_not_cached(tmp_path, monkeypatch):
    study = make_study(tmp_path)
    monkeypatch.setattr(cohort_cache, "read_cohort", lambda *_: make_study(tmp_path, exports.make_plain_tables(1)).data)
    read_cached_cohort(study, tmp_path)
    assert list_entries(tmp_path) == []


def test_obsolete_cohort_is_deleted_but_no_other_file(tmp_path, monkeypatch):
    write_files(tmp_path, {"cohorts/notes.csv": "id"})
    for missing in ("1", "2"):
        read_cached_cohort(study := make_study(tmp_path, missing=[missing]), tmp_path)
    monkeypatch.setattr(cohort_cache, "MIN_INPUT_BYTES", 2**30)
    cohort_cache.delete_obsolete_cohorts(study, tmp_path, {})
    assert list_entries(tmp_path) == [tmp_path / "cohorts/notes.csv"]


def test_check_and_experiments_share_both_cohorts_with_a_run(tmp_path, monkeypatch, parse_calls):
    patients, events = make_synthetic_cohort(60)
    other_patients = make_synthetic_cohort(60, seed=1)[0].rename(columns={"age": "years"})
    other_patients.to_csv(tmp_path / "other.csv", index=False)
    external = {
        "patients": "other.csv",
        "events": ["events.csv"],
        "shared_ids": "different-patients",
        "reading": {"renamed_columns": {"years": "age"}},
    }
    study = write_study(tmp_path, patients, events, SURVIVAL, external=external)
    expected = list(check_study(study, results_directory=tmp_path / "results"))
    monkeypatch.setattr(input_loader, "read_cohort", lambda *_, **__: pytest.fail("Parsed again."))
    assert list(check_study(study, results_directory=tmp_path / "results")) == expected
    load_selection(study, tmp_path / "results/kept-folds")
    assert len(parse_calls) == 1


@pytest.mark.parametrize("column", ["Surname", "mrn", "home_address"])
@pytest.mark.parametrize(("cache_path", "expected_parse_count"), [("results/kept-folds", 2), ("kept-folds", 1)])
def test_identifiers_are_cached_only_beside_their_files(
    tmp_path, parse_calls, column, cache_path, expected_parse_count
):
    tables = exports.make_plain_tables(0)
    tables["patients"][column] = [f"text {index}" for index in range(len(tables["patients"]))]
    study, cache_directory = make_study(tmp_path, tables, exclude=[column]), tmp_path / cache_path
    cache_directory.mkdir(parents=True)
    for _ in range(2):
        read_cached_cohort(study, cache_directory)
    assert len(parse_calls) == expected_parse_count
    assert len(list_entries(cache_directory)) == 2 - expected_parse_count
