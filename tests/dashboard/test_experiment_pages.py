"""The Approaches and Simulations pages under AppTest, with jobs run in the test process."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from streamlit.testing.v1 import AppTest
from support.cohorts import BINARY, SURVIVAL, make_synthetic_cohort, write_study

from ehrlab.approaches.verdicts import would_more_patients_help
from ehrlab.core.paths import APP_DIRECTORY
from ehrlab.dashboard.workspace import jobs, uploads, worker
from ehrlab.dashboard.workspace.job_scheduler import job_scheduler
from ehrlab.dashboard.workspace.projects import Workspace
from ehrlab.simulate import repeated_measures
from ehrlab.simulate.psdf import add_intervals

PATIENTS, EVENTS = make_synthetic_cohort()


@pytest.fixture(autouse=True)
def run_jobs_in_process(monkeypatch):
    monkeypatch.setattr(
        job_scheduler,
        "start_job",
        lambda job, kind, parent=None: worker.execute_job(jobs.build_job_request(job, kind, parent=parent)),
    )
    monkeypatch.setattr("streamlit.page_link", lambda *_, **__: None)


def open_page(name, *button_labels, tab_label="Compare approaches"):
    page = AppTest.from_file(APP_DIRECTORY / f"pages/{name}.py", default_timeout=120)
    page.session_state["secret"] = "secret"
    page.session_state["approaches view"] = tab_label
    page.run()
    for label in button_labels:
        page.session_state["approaches view"] = tab_label
        next(button for button in page.button if button.label == label).click().run()
    assert not page.exception
    assert not page.error
    return page


def create_project(directory, events, design):
    project = Workspace.from_secret("secret").create_project("Test")
    uploads.import_study(project, write_study(directory, PATIENTS, events, design))
    return project


def test_each_tab_renders_its_result_and_warns_when_the_sample_changes(tmp_path):
    project = create_project(tmp_path, EVENTS.replace({"code": {"marker": "![a](b) <b>"}}), SURVIVAL)
    for job_name in ("comparison", "stability"):
        project.get_subproject(job_name).set(("models",), ["last", "mean"])
    buttons_by_tab = {
        "Compare approaches": "Compare approaches",
        "Would more patients help?": "Refit on fewer patients",
        "The measurements": "Other patients",
    }
    pages = [open_page("approaches", button, tab_label=tab_label) for tab_label, button in buttons_by_tab.items()]
    page_text = " ".join(text.value for page in pages for text in [*page.markdown, *page.caption])
    assert "last value" in page_text
    assert "training patients changed" in page_text
    assert "![a]" not in page_text
    assert [len(page.get("plotly_chart")) for page in pages] == [1, 1, 2]
    assert not any(page.warning for page in pages)
    project.set(("masking", "rates"), [0.1])
    assert project.get_subproject("comparison").latest_run["fingerprint"] == project.sample_fingerprint
    project.set(("window", "lookback"), 50)
    assert [len(open_page("approaches", tab_label=tab_label).warning) for tab_label in buttons_by_tab] == [1, 1, 0]


def test_a_binary_outcome_has_no_survival_curve(tmp_path):
    create_project(tmp_path, EVENTS, BINARY)
    assert len(open_page("approaches", tab_label="The measurements").get("plotly_chart")) == 1


def test_a_cohort_without_measurements_shows_a_notice(tmp_path):
    create_project(tmp_path, None, BINARY)
    assert "The window holds none" in open_page("approaches").info[0].value


def test_the_cox_simulation_plots_results_and_true_weights(monkeypatch):
    monkeypatch.setattr(repeated_measures, "TEST_PATIENTS", 200)
    job = Workspace.from_secret("secret").get_simulation_project("cox")
    for name, value in {"models": ["last", "mean", "sd"], "repeats": 2, "sizes": [500]}.items():
        job.set((name,), value)
    page = open_page("simulations", "Run these designs")
    assert len(page.get("plotly_chart")) == 3
    assert not page.warning
    assert "◀ 0." in str(json.loads(page.get("plotly_chart")[0].proto.spec))  # the SD model is outside the axis range


def test_a_cleared_list_of_approaches_stays_empty_and_blocks_the_run(tmp_path):
    create_project(tmp_path, EVENTS, BINARY)
    page = open_page("approaches")
    next(widget for widget in page.multiselect if widget.label == "Approaches").set_value([]).run()
    for current_page in (page, open_page("approaches")):
        assert next(widget for widget in current_page.multiselect if widget.label == "Approaches").value == []
        assert current_page.button[0].disabled
        assert "“Approaches”" in current_page.info[0].value


def test_simulation_intervals_use_student_t_and_need_two_repeats():
    values = [0.70, 0.74, 0.71, 0.78, 0.69]
    table = pd.DataFrame({"value": np.mean(values), "standard_error": [stats.sem(values), np.nan], "repeats": [5, 1]})
    format_1 = table.assign(high=table["value"] + 1.96 * table["standard_error"]).drop(columns="standard_error")
    expected = [stats.ttest_1samp(values, 0).confidence_interval(), (np.nan, np.nan)]
    for stored in (table, format_1):
        np.testing.assert_allclose(add_intervals(stored)[["low", "high"]], expected)


def test_the_best_approach_is_the_highest_on_all_training_patients():
    half_size_auroc, full_size_auroc = np.array([0.79, 0.70]), np.array([0.80, 0.82])
    gains = pd.DataFrame(
        {
            "model": ["last", "forest"],
            "marker": "",
            "half": 100,
            "whole": 200,
            "gain": full_size_auroc - half_size_auroc,
        }
    )
    assert '"Forest"' in would_more_patients_help(
        gains.assign(level=(half_size_auroc + full_size_auroc) / 2, low=0.0, high=0.2)
    )
