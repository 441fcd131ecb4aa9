"""Ownership of the threshold, decision, grouping and masking state across tabs and studies."""

import time

import pandas as pd
import pytest
from streamlit.testing.v1 import AppTest
from support.cohorts import BINARY, make_synthetic_cohort, write_study
from support.html_elements import list_tables

from ehrlab import Result
from ehrlab.core.paths import APP_DIRECTORY
from ehrlab.dashboard.components import result_widgets
from ehrlab.dashboard.workspace import archive, jobs, uploads, worker
from ehrlab.dashboard.workspace.job_scheduler import job_scheduler
from ehrlab.dashboard.workspace.projects import Workspace

PATIENTS, EVENTS = make_synthetic_cohort(200)
SETTINGS = {"methods": [{"name": "cox", "model": "last"}], "validation": {"folds": 2}, "masking": {"rates": [0.5]}}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr("streamlit.page_link", lambda *_, **__: None)
    project = Workspace.from_secret("secret").create_project("Liver")
    uploads.import_study(project, write_study(tmp_path, PATIENTS, EVENTS, BINARY, SETTINGS))
    assert worker.execute_job(jobs.build_job_request(project)).state == "done"
    return project


def open_page(name, **state):
    page = AppTest.from_file(APP_DIRECTORY / f"pages/{name}.py", default_timeout=60)
    for key, value in {"secret": "secret", **state}.items():
        page.session_state[key] = value
    assert not page.run().exception
    return page


def find_widget(widgets, label):
    return next(widget for widget in widgets if widget.label.startswith(label))


def get_risk_input(page):
    return find_widget(page.number_input, "Risk, in %")


def fill_decision_form(page, percent, reason):
    get_risk_input(page).set_value(percent).run()
    find_widget(page.text_input, "Why").set_value(reason)
    find_widget(page.text_input, "Who").set_value("The team")


def click_button(page, label):
    assert not find_widget(page.button, label).click().run().exception


def test_every_tab_follows_the_decision_and_records_what_it_showed(project):
    first_tab, second_tab = open_page("thresholds"), open_page("thresholds")
    initial_percent = get_risk_input(first_tab).value
    fill_decision_form(first_tab, 20.0, "First")
    fill_decision_form(second_tab, 30.0, "Second")
    click_button(second_tab, "Record")
    click_button(first_tab, "Record")
    assert [(entry["threshold"], entry["reason"]) for entry in project.get("decisions")] == [
        (0.3, "Second"),
        (0.2, "First"),
    ]
    assert get_risk_input(second_tab.run()).value == 20
    assert find_widget(second_tab.button, "Back to a risk of at least 30%")
    assert get_risk_input(get_risk_input(second_tab).set_value(None).run()).value == 20

    click_button(first_tab, "Withdraw")
    assert get_risk_input(second_tab.run()).value == initial_percent
    assert any("Withdrawn on" in text.value for text in second_tab.markdown)
    assert Result.load(result_widgets.get_run_directory(project)).study.decisions[-1].withdrawn
    project.undo_edit(project.history.read_entries()[-1].edit_id)
    assert get_risk_input(first_tab.run()).value == 20
    assert not Result.load(result_widgets.get_run_directory(project)).study.decisions[-1].withdrawn


def test_the_undo_button_names_pinning_and_unpinning(project):
    page = AppTest.from_string("import app; app.main()", default_timeout=60)
    page.session_state["secret"] = "secret"
    page.run().switch_page(str(APP_DIRECTORY / "pages/thresholds.py")).run()
    click_button(page, "Pin this threshold")
    assert page.button(key="undo").label == "Undo: pinning a threshold"
    page.button(key="pin 0").click().run()
    assert page.button(key="undo").label == "Undo: unpinning a threshold"


def test_view_state_is_separate_for_each_study(project):
    page = open_page("thresholds")
    fill_decision_form(page, 25.0, "Capacity")
    click_button(page, "Record")
    copied_project = archive.copy_project(Workspace.from_secret("secret"), project)
    find_widget(page.selectbox, "Method").set_value("Plain baseline").run()
    find_widget(page.selectbox, "Scale").set_value("score").run()
    find_widget(page.selectbox, "Set the threshold").set_value("Best F1").run()
    page.session_state["study"] = copied_project.directory.name
    assert [widget.value for widget in page.run().selectbox[:2]] == ["cox:last", "risk"]
    assert get_risk_input(page).value == 25
    page.session_state["study"] = project.directory.name
    assert [widget.value for widget in page.run().selectbox[:3]] == ["Plain baseline", "score", "Best F1"]


def test_groups_are_stored_with_the_study_and_outdate_nothing(project):
    page = open_page("subgroups", **{"Define the groups": True})

    def rerun_with_editor_open(widget):
        page.session_state["Define the groups"] = True
        assert not widget.run().exception

    rerun_with_editor_open(find_widget(page.text_input, "Cut points").set_value("50,5"))
    assert "was not used" in page.error[0].value
    assert not project.get("report")
    rerun_with_editor_open(find_widget(page.text_input, "Cut points").set_value("70, 50 60"))
    find_widget(page.multiselect, "Levels").set_value(["50 to under 60", "under 50"])
    find_widget(page.text_input, "Name").set_value("young")
    rerun_with_editor_open(find_widget(page.button, "Merge").click())
    table = list_tables(open_page("subgroups"))[0]
    expected = pd.cut(PATIENTS["age"], [0, 60, 70, 200], right=False).value_counts(sort=False)
    assert table.iloc[:, 0].tolist() == ["young", "60 to under 70", "70 or more"]
    assert table.iloc[:, 1].astype(int).tolist() == expected.tolist()
    assert not page.warning
    rerun_with_editor_open(find_widget(page.button, "Separate").click())
    assert project.get("report") == {"groupings": [{"column": "age", "cut_points": [50, 60, 70]}]}


def test_update_applies_only_masking_and_cancel_restores_it(project, monkeypatch):
    class WorkerStub:
        """Runs the request in the test process once ``is_released`` is set."""

        is_alive, is_reusable, is_released = True, False, False

        def send_request(self, request):
            while self.is_alive and not WorkerStub.is_released:
                time.sleep(0.01)
            return vars(worker.execute_job(request)) if self.is_alive else None

        def terminate(self):
            self.is_alive = False

    def request_update():
        find_widget(page.selectbox, "What goes missing").set_value("record").run()
        click_button(page, "Update")

    job_scheduler.stop_all_jobs()
    monkeypatch.setattr(job_scheduler, "worker_factory", WorkerStub)
    original_result, page = Result.load(result_widgets.get_run_directory(project)), open_page("masking")
    project.set(("validation", "seed"), 7)
    request_update()
    assert find_widget(page.selectbox, "What goes missing").value == "record"
    job_scheduler.cancel_job(project)
    assert find_widget(page.run().selectbox, "What goes missing").value == "code"
    assert project.get("masking") == {"rates": [0.5]}

    request_update()
    WorkerStub.is_released = True
    while job_scheduler.get_status(project).state == "running":
        time.sleep(0.05)
    updated_result = Result.load(result_widgets.get_run_directory(project))
    assert updated_result.study.masking.unit == project.get("masking", "unit") == "record"
    assert updated_result.study.validation.seed == 0
    pd.testing.assert_frame_equal(updated_result.predictions, original_result.predictions)
    assert page.run().warning
    assert "Single records hidden" in page.get("plotly_chart")[0].proto.spec
    project.set(("validation", "seed"), None)
    assert not page.run().warning

    uploads.import_study(
        project, write_study(project.directory.parent / "other", PATIENTS[:150], EVENTS, BINARY, SETTINGS)
    )
    find_widget(page.run().number_input, "Repeats").set_value(2).run()
    assert find_widget(page.button, "Update").disabled
    assert "cannot be updated" in page.info[0].value
