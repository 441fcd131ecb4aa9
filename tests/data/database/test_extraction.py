"""An extract of a database gives the cohort that the same data gives as files, on SQLite and on PostgreSQL."""

import logging
import os
import secrets
import traceback

import pandas as pd
import pytest
import sqlalchemy as sa
from support import databases, exports
from support.cohort_equality import assert_same_cohort
from support.file_factories import write_files

from ehrlab.cli import main
from ehrlab.core.errors import InputError
from ehrlab.data.cohort import read_cohort
from ehrlab.data.database import extraction
from ehrlab.data.database.connections import Database, connect_read_only
from ehrlab.data.database.extraction import Criterion, ExtractRequest, count_selected_rows, extract_tables
from ehrlab.data.readers.dispatch import read_table
from ehrlab.data.row_filters import filter_rows
from ehrlab.settings import DataSettings

OMOP_TABLES = exports.make_omop_tables(seed=0)
ODD_TABLE, ODD_COLUMN = 'x"; DROP TABLE person; --%s', 'a "b" :c %d'
PEOPLE = pd.DataFrame(
    {
        "id": ["1", "2", "3", "4", "5"],
        "age": ["40", "", "65", "80", "18"],
        "ratio": ["1.234", "2.5", "", "0.125", "3.75"],
        "seen": ["2020-01-31 23:30:00", "2020-02-01 00:00:00", "2020-01-31 00:00:00", "", "2019-05-05 10:00:00"],
        "ward": ["ICU", "icu ", "", "O'Neil", "50%_x"],
        ODD_COLUMN: ["a", "b", "a", "'; DROP TABLE person; --", "b"],
    }
)


@pytest.fixture(scope="module")
def postgresql_url():
    if not databases.find_postgresql_directory():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("These tests need PostgreSQL's server programs.")
    with databases.run_postgresql() as url:
        yield url


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def make_database(request, tmp_path_factory):
    def make_database(tables):
        if request.param == "sqlite":
            url, schema = f"sqlite:///{tmp_path_factory.mktemp('sqlite') / 'a b#.db'}", None
        else:
            url, schema = request.getfixturevalue("postgresql_url"), f"CDM {secrets.token_hex(4)}"
        databases.load_tables(url, tables, schema)
        return Database("hospital", url.replace("+pg8000", ""), (schema,))

    return make_database


@pytest.fixture(scope="module")
def database(make_database):
    return make_database(OMOP_TABLES | {ODD_TABLE: PEOPLE})


def write_csv_files(directory, tables):
    write_files(directory, {f"{name}.csv": table.to_csv(index=False) for name, table in tables.items()})


def list_column(path, name):
    return sorted(read_table(path).find(name).row_texts)


def test_omop_cohort_equals_that_of_the_files(tmp_path, database):
    write_csv_files(tmp_path / "files/cdm", OMOP_TABLES)
    extract_tables(database, ExtractRequest(), tmp_path / "database/cdm")
    data = DataSettings(patients="cdm")
    assert_same_cohort(read_cohort(data, tmp_path / "database"), read_cohort(data, tmp_path / "files"), data)
    assert not read_table(tmp_path / "database/cdm/person.parquet").find("person_source_value")
    assert len(read_table(tmp_path / "database/cdm/concept.parquet")) <= 6


def test_selected_omop_cohort_equals_the_filtered_files(tmp_path, database):
    conditions = OMOP_TABLES["condition_occurrence"]
    diabetic_ids = set(conditions["person_id"][conditions["condition_concept_id"] == "201826"])
    person = OMOP_TABLES["person"]
    ids = set(person["person_id"][person["year_of_birth"] < "1960"]) & diabetic_ids - set(
        OMOP_TABLES["death"].person_id
    )
    tables = {
        name: table[table["person_id"].isin(ids)] if "person_id" in table else table
        for name, table in OMOP_TABLES.items()
    }
    write_csv_files(tmp_path / "files/cdm", tables)
    criteria = (
        Criterion("PERSON", "year_of_birth < 1960"),
        Criterion("condition_occurrence", "descends_from(condition_concept_id, 201820)"),
        Criterion("death", is_exclusion=True),
    )
    extract_tables(database, ExtractRequest(criteria=criteria), tmp_path / "database/cdm")
    data = DataSettings(patients="cdm")
    assert_same_cohort(read_cohort(data, tmp_path / "database"), read_cohort(data, tmp_path / "files"), data)
    assert set(list_column(tmp_path / "database/cdm/measurement.parquet", "person_id")) == ids


def test_named_mimic_tables_give_the_cohort_of_the_files(tmp_path, make_database):
    write_csv_files(tmp_path / "files/mimic", tables := exports.make_mimic_tables(seed=0))
    extract_tables(make_database(tables), ExtractRequest("patients", tables=tuple(tables)), tmp_path / "database/mimic")
    data = DataSettings(patients="mimic")
    assert_same_cohort(read_cohort(data, tmp_path / "database"), read_cohort(data, tmp_path / "files"), data)


@pytest.mark.parametrize(
    "condition",
    [
        "40 <= age < 80",
        "not age > 50 or is_missing(age)",
        "ratio >= 1.234 and age != -1",
        "age in ('18', 65)",
        "seen <= '2020-01-31'",
        "seen > '2020-01-31'",
        "seen == '2020-01-31'",
        "seen >= '2020-01-31 23:30:00'",
        "ward == 'Icu'",
        "ward not in (\"O'Neil\", '50%_x')",
        f"""column({ODD_COLUMN!r}) == "'; DROP TABLE person; --" """,
    ],
)
def test_condition_selects_the_rows_that_a_filter_keeps(tmp_path, database, condition):
    write_csv_files(tmp_path, {"people": PEOPLE})
    data = DataSettings(patients="people.csv")
    expected = filter_rows(read_table(tmp_path / "people.csv"), condition, (), data, replay=False).table
    request = ExtractRequest(ODD_TABLE, criteria=(Criterion(ODD_TABLE, condition),))
    extract = extract_tables(database, request, tmp_path / "extract")
    assert list_column(tmp_path / "extract" / extract.tables[0].file_name, "id") == sorted(
        expected.find("id").row_texts
    )


@pytest.mark.parametrize(("prefixes", "expected_count"), [("'ic', 'o'", 3), ("'%'", 0), ("'50%_'", 1)])
def test_starts_with_has_no_wildcards(database, prefixes, expected_count):
    request = ExtractRequest(ODD_TABLE, criteria=(Criterion(ODD_TABLE, f"starts_with(ward, {prefixes})"),))
    assert count_selected_rows(database, request) == (expected_count, len(PEOPLE))


@pytest.mark.parametrize(
    ("table", "condition", "message"),
    [
        ("persons", "", 'The nearest is "person"'),
        ("person", "age > 1", 'no column "age"'),
        ("person", "year_of_birth > 'old'", "must be a number"),
        ("person", "person_source_value > 1", "has no order"),
        ("person", "pg_sleep(1)", "a selection compares"),
        ("person", "year_of_birth > 3000", "matches none of the 30 rows"),
        ("concept", "", "to select patients by"),
    ],
)
def test_invalid_selection_writes_nothing(tmp_path, database, table, condition, message):
    with pytest.raises(InputError, match=message):
        extract_tables(database, ExtractRequest(criteria=(Criterion(table, condition),)), tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_connection_is_read_only(database):
    with pytest.raises(InputError, match="A query failed"), connect_read_only(database) as connection:
        connection.execute(sa.table("death", schema=database.schemas[0]).delete())


def test_dropped_connection_keeps_the_earlier_extract(tmp_path, monkeypatch, caplog, postgresql_url):
    databases.load_tables(postgresql_url, OMOP_TABLES, "dropped")
    database = Database("hospital", postgresql_url, ("dropped",))
    extract_tables(database, ExtractRequest(criteria=(Criterion("death"),)), tmp_path)
    earlier_files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def drop_connection(table):
        if table.file_name == "measurement.parquet" and table.row_count:
            with databases.connect_as_owner(postgresql_url) as connection:
                connection.exec_driver_sql(
                    "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
                    "WHERE usename = 'reader' AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
                )

    monkeypatch.setattr(extraction, "FETCH_ROW_COUNT", 50)
    with caplog.at_level(logging.INFO), pytest.raises(InputError, match="The connection was lost"):
        extract_tables(database, ExtractRequest(), tmp_path, drop_connection)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == earlier_files
    assert databases.PASSWORD not in caplog.text


def test_postgresql_types_keep_their_values(tmp_path, postgresql_url):
    with databases.connect_as_owner(postgresql_url) as connection:
        connection.exec_driver_sql(
            "CREATE MATERIALIZED VIEW typed AS SELECT 9007199254740993::numeric(20, 2) AS id, 0.1::real AS ratio, true "
            "AS smoker, 'infinity'::date AS until, '2020-06-01 00:30+00'::timestamptz AS seen, 'a'::bytea AS scan, "
            "'1 day'::interval AS stay"
        )
        connection.exec_driver_sql("ALTER ROLE reader SET timezone = 'America/New_York'")
    extract_tables(Database("hospital", postgresql_url), ExtractRequest("typed"), tmp_path)
    assert pd.read_parquet(tmp_path / "typed.parquet").iloc[0].to_dict() == {
        **{"id": "9007199254740993", "ratio": "0.1", "smoker": "true"},
        **{"until": "infinity", "seen": "2020-05-31 20:30:00-04:00"},
    }


def test_wrong_password_is_reported_without_credentials(postgresql_url):
    url = postgresql_url.replace("s3cret", "wrong")
    with pytest.raises(InputError, match="refused the user name or the password") as error_info:
        count_selected_rows(Database("hospital", url), ExtractRequest())
    text = "".join(traceback.format_exception(error_info.value))
    assert [secret for secret in (sa.make_url(url).password, "reader", "127.0.0.1") if secret in text] == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[hospital]\nurl = "sqlite:///{directory}/hunter2.db"', "cannot be reached"),
        ('[hospital]\nurl = "me:hunter2"', "not an SQLAlchemy URL"),
        ('[hospital]\nurl = "hunter2://me@/db"', "not an SQLAlchemy URL"),
        ("[hospital]\nurl = hunter2", "not valid TOML"),
        ('[hospital]\npassword = "hunter2"', "needs a section"),
        ('[other]\nurl = "sqlite:///hunter2"', 'It has "other"'),
    ],
)
def test_command_rejects_a_bad_databases_file_without_quoting_it(tmp_path, capsys, content, message):
    write_files(tmp_path, {"databases.toml": content.format(directory=tmp_path.as_posix())})
    assert main(["extract", "hospital", "--databases", f"{tmp_path}/databases.toml", "--out", f"{tmp_path}/out"]) == 2
    assert message in (output := capsys.readouterr().err)
    assert "hunter2" not in output
    assert [path.name for path in tmp_path.iterdir()] == ["databases.toml"]


def test_command_saves_an_extract_that_is_checked_without_the_database(tmp_path, monkeypatch, capsys, database):
    schemas = f'schemas = ["{database.schemas[0]}"]' if database.schemas[0] else ""
    files = {"databases.toml": f'[hospital]\nurl = "{database.url}"\n{schemas}', "study.toml": '[data]\npatients="cdm"'}
    write_files(tmp_path, files)
    monkeypatch.setenv("EHRLAB_DATABASES", str(tmp_path / "databases.toml"))
    selection = ["--with", "person", "person_id <= 110", "--without", "death"]
    assert main(["extract", "hospital", *selection, "--out", str(tmp_path / "cdm")]) == 0
    (tmp_path / "databases.toml").unlink()
    capsys.readouterr()
    assert main(["check", str(tmp_path / "study.toml")]) == 0
    assert '4 of 30 rows extracted from the database "hospital"' in capsys.readouterr().out
    assert not any(database.url.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def clinic(make_database):
    """Every table has a column "id", and refers to the patients in another way."""
    database = make_database({"visits": pd.DataFrame({"id": ["2", "2", "3"], "ward": ["a", "b", "c"]})})
    prefix = f'"{database.schemas[0]}".' if database.schemas[0] else ""
    definitions = {
        "patients (id integer PRIMARY KEY, hba1c real)": "(1, 5.7), (2, 5.6), (3, 'NaN')",
        f"labs (id integer PRIMARY KEY, owner integer REFERENCES {prefix}patients (id))": "(1, 2), (2, 3), (3, 2)",
        "drugs (id integer, patient_id varchar(9))": "(1, '002'), (2, 'x'), (3, '2')",
        "wards (id integer PRIMARY KEY, name text)": "(8, 'a'), (9, 'b'), (2, 'c')",
    }
    with databases.connect_as_owner(database.url.replace("postgresql:", "postgresql+pg8000:")) as connection:
        for definition, rows in definitions.items():
            connection.exec_driver_sql(f"CREATE TABLE {prefix}{definition}")
            connection.exec_driver_sql(f"INSERT INTO {prefix}{definition.split()[0]} VALUES {rows}")
    return database


def test_tables_are_restricted_by_their_patient_id_and_not_their_own_key(tmp_path, clinic):
    request = ExtractRequest("patients", "id", ("labs", "drugs", "visits", "wards"), (Criterion("drugs"),))
    tables = extract_tables(clinic, request, tmp_path).tables
    expected = [("id", 1), ("owner", 2), ("patient_id", 2), ("id", 2), (None, 3)]
    assert [(table.id_column, table.row_count) for table in tables] == expected


@pytest.mark.parametrize(
    ("criterion", "expected_ids"),
    [
        (Criterion("patients", "hba1c >= 5.7"), ["1"]),
        (Criterion("patients", "hba1c in (5.6, 9)"), ["2"]),
        (Criterion("patients", "is_missing(hba1c)"), ["3"]),
        (Criterion("labs", is_exclusion=True), ["1"]),
        (Criterion("drugs", is_exclusion=True), ["1", "3"]),
    ],
    ids=str,
)
def test_selection_by_single_precision_nan_and_ids_of_another_type(tmp_path, clinic, criterion, expected_ids):
    extract_tables(clinic, ExtractRequest("patients", criteria=(criterion,)), tmp_path)
    assert list_column(tmp_path / "patients.parquet", "id") == expected_ids


def test_sqlite_text_column_of_dates_is_compared_by_its_local_day(tmp_path):
    people = pd.DataFrame({"id": ["1", "2"], "admit_date": ["2020-01-31T23:30:00-05:00", "2020-02-01"]})
    databases.load_tables(url := f"sqlite:///{tmp_path / 'a.db'}", {"people": people})
    request = ExtractRequest("people", criteria=(Criterion("people", "admit_date <= '2020-01-31'"),))
    assert count_selected_rows(Database("hospital", url), request) == (1, 2)


@pytest.mark.parametrize(
    ("query", "schemas", "message"),
    [
        ("sslmode=disable", ("pg_catalog", "Vocabulary"), 'no table in the schema "Vocabulary"'),
        ("sslmode=require", (None,), "accepts its sslmode"),  # the server has no certificate
        ("sslmode=yes", (None,), "must be one of disable"),
        ("sslmode=verify-full&sslrootcert=absent.pem", (None,), "not a readable certificate"),
        ("colour=red", (None,), "the driver does not know"),
    ],
)
def test_invalid_connection_setting_is_named(postgresql_url, query, schemas, message):
    with pytest.raises(InputError, match=message):
        count_selected_rows(Database("hospital", f"{postgresql_url}?{query}", schemas), ExtractRequest())
