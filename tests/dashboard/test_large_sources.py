"""The Data page with large files, with a database, and after a restart."""

import io
import zipfile

import pytest
import streamlit as st
from streamlit.testing.v1 import AppTest
from support import databases, exports
from support.cohort_equality import use_tiny_batches
from support.file_factories import write_files

from ehrlab.core.paths import APP_DIRECTORY
from ehrlab.dashboard.components import caching
from ehrlab.dashboard.server import launch_token
from ehrlab.dashboard.views.data import slow_read_prompt
from ehrlab.dashboard.workspace import archive, uploads
from ehrlab.dashboard.workspace.database_extracts import add_extract
from ehrlab.dashboard.workspace.projects import Workspace
from ehrlab.data import cohort_cache
from ehrlab.data.database.connections import Database
from ehrlab.data.database.extraction import ExtractRequest
from ehrlab.data.readers.dispatch import read_table


@pytest.fixture(autouse=True)
def isolate_page(monkeypatch):
    monkeypatch.setattr("streamlit.page_link", lambda *_, **__: None)  # a page that runs standalone has no navigation
    st.cache_data.clear()


def open_data_page():
    page = AppTest.from_file(APP_DIRECTORY / "pages/data.py", default_timeout=60)
    page.session_state["secret"] = "secret"
    return page.run()


def find_widget(widgets, label):
    return next(widget for widget in widgets if label in widget.label)


def get_totals(page):
    assert [*page.exception, *page.error] == []
    return {metric.label: metric.value for metric in page.metric}


def list_exported_files():
    with zipfile.ZipFile(io.BytesIO(archive.export_project(Workspace.from_secret("secret").projects[0]))) as zip_file:
        return {name: zip_file.read(name) for name in zip_file.namelist()}


def test_large_export_is_read_on_request_and_only_once(tmp_path, monkeypatch):
    tables = exports.make_mimic_tables(seed=0)
    write_files(tmp_path / "mimic", {f"{name}.csv": table.to_csv(index=False) for name, table in tables.items()})
    monkeypatch.setenv("EHRLAB_DATA_FOLDER", str(tmp_path))
    use_tiny_batches(monkeypatch, block_bytes=2048)
    for module, name in ((slow_read_prompt, "SLOW_READ"), (cohort_cache, "MIN_INPUT"), (cohort_cache, "MIN_FREE")):
        monkeypatch.setattr(module, f"{name}_BYTES", 0)
    page = open_data_page()
    find_widget(page.selectbox, "data folder").set_value("mimic/").run()
    find_widget(page.button, "Open as the cohort").click().run()
    assert get_totals(page) == {}
    find_widget(page.button, "Filter rows").click().run()
    find_widget(page.selectbox, "Table to filter").set_value("labevents").run()
    find_widget(page.checkbox, "Type a formula").check().run()
    find_widget(page.text_input, "Keep the rows where").set_value("itemid == 1").run()  # in none of the first rows
    assert get_totals(page) == {}
    assert not find_widget(page.button, "Save the step").disabled
    find_widget(page.button, "Cancel").click().run()
    find_widget(page.button, "Read the records").click().run()
    assert (totals := get_totals(page))["Patients"] == "30"

    st.cache_resource.clear()
    monkeypatch.setattr(caching, "read_cohort", lambda *_, **__: pytest.fail("The files were parsed again."))
    assert get_totals(open_data_page()) == totals
    assert {name.split("/")[0] for name in list_exported_files()} == {"project.json", "files"}


def test_named_tables_are_extracted_for_the_selected_patients(tmp_path, monkeypatch):
    tables = exports.make_plain_tables(seed=0)
    tables["labs"]["patient_id"] = tables["labs"]["patient_id"].str.lstrip("0")
    databases.load_tables(url := f"sqlite:///{(tmp_path / 'private-name.db').as_posix()}", tables)
    write_files(tmp_path, {"databases.toml": f'[hospital]\nurl = "{url}"'})
    monkeypatch.setenv("EHRLAB_DATABASES", str(tmp_path / "databases.toml"))
    page = open_data_page()

    def run_with_open_panel(widget):
        page.session_state["database 0"] = True
        widget.run()

    run_with_open_panel(page)
    run_with_open_panel(find_widget(page.selectbox, "Table of patients").set_value("patients"))
    run_with_open_panel(find_widget(page.multiselect, "Other tables").set_value(["labs"]))
    run_with_open_panel(page.selectbox(key="database hospital 0").set_value("patients"))
    run_with_open_panel(find_widget(page.selectbox, "Where").set_value("patient_id"))
    assert find_widget(page.button, "Extract as the cohort").disabled
    run_with_open_panel(find_widget(page.selectbox, "Condition").set_value("is at most"))
    run_with_open_panel(find_widget(page.number_input, "Limit").set_value(110))
    run_with_open_panel(find_widget(page.button, "Extract as the cohort").click())
    totals = get_totals(page)
    assert totals["Patients"] == "10"
    assert totals["Records"] == str((tables["labs"]["patient_id"].astype(int) <= 110).sum())
    assert not any(b"private-name" in content for content in list_exported_files().values())
    assert launch_token.is_required()


def test_new_extract_removes_the_event_files_of_the_earlier_one(tmp_path):
    databases.load_tables(url := f"sqlite:///{(tmp_path / 'a.db').as_posix()}", exports.make_plain_tables(seed=0))
    project = Workspace.from_secret("secret").create_project("Extract")
    add_extract(project, Database("hospital", url), ExtractRequest("patients", tables=("labs",)), read_table)
    uploads.add_events(project, "drugs.csv", b"patient_id,time,code\n101,2020-01-01,aspirin", read_table)
    add_extract(project, Database("hospital", url), ExtractRequest("patients"), read_table)
    assert [entry["file"] for entry in project.get("data", "events")] == ["drugs.csv"]
