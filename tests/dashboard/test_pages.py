"""Every page under AppTest, in each state of a study."""

import time
import tomllib
from itertools import cycle

import pytest
from streamlit.testing.v1 import AppTest
from support.cohorts import BINARY, SURVIVAL, make_synthetic_cohort, write_study
from support.html_elements import list_tables

from ehrlab.core.paths import APP_DIRECTORY
from ehrlab.dashboard.views.thresholds.comparison_tabs import TAB_RENDERERS
from ehrlab.dashboard.workspace import batches, jobs, uploads, worker
from ehrlab.dashboard.workspace.job_scheduler import job_scheduler
from ehrlab.dashboard.workspace.projects import Workspace

PAGES = ["data", "study", "methods", "performance", "thresholds", "subgroups", "masking", "explain", "patients"]
PAGES += ["present"]
PATIENTS, EVENTS = make_synthetic_cohort()


@pytest.fixture(autouse=True)
def disable_worker_prestart(monkeypatch):
    monkeypatch.setattr(job_scheduler, "prepare_worker", lambda *_: None)


def open_page(name, state=None):
    page = AppTest.from_file(APP_DIRECTORY / f"pages/{name}.py", default_timeout=60)
    view_state = {key: value for key, value in (state or {}).items() if key in ("method", "set from")}
    views_by_study = {project.directory.name: view_state for project in Workspace.from_secret("secret").projects[:1]}
    for key, value in {"secret": "secret", "views by study": views_by_study, **(state or {})}.items():
        page.session_state[key] = value
    page.run()
    assert not page.exception
    return page


def create_project(study, *, finished=True):
    project = Workspace.from_secret("secret").create_project("Test")
    uploads.import_study(project, study)
    if finished:
        worker.execute_job(
            {"folder": project.directory, "settings": project.settings, "fingerprint": project.fingerprint}
        )
        assert job_scheduler.get_status(project).state == "done"
    return project


@pytest.fixture(autouse=True)
def disable_page_links(monkeypatch):
    monkeypatch.setattr("streamlit.page_link", lambda *_, **__: None)  # a page that runs standalone has no navigation


@pytest.mark.parametrize("name", PAGES[1:])
def test_a_page_names_its_missing_prerequisite(name):
    assert "no cohort yet" in open_page(name).info[0].value


@pytest.mark.parametrize(
    ("events", "sections"),
    [
        (EVENTS, [SURVIVAL, {"validation": {"repeats": 2}}]),
        (None, [BINARY, {"outcome": {"design": "case-control"}, "masking": {"rates": []}}]),
        (
            EVENTS,
            [BINARY, {"outcome": {"prevalence": 0.01}, "validation": {"holdout": {"column": "sex", "value": "f"}}}],
        ),
    ],
    ids=["survival", "flat without risks", "rare with a holdout"],
)
def test_every_page_shows_every_design(tmp_path, events, sections):
    methods = [{"name": "cox"}, {"name": "cox", "model": "base"}, {"name": "binary-rf"}]
    create_project(write_study(tmp_path, PATIENTS, events, *sections, methods=methods))
    for name in PAGES:
        page = open_page(name)
        assert not page.error
        assert not page.warning
        assert page.title[0].value == name.capitalize()
        rendered = list_tables(page) if name in ("subgroups", "thresholds") else page.get("plotly_chart")
        assert rendered or name in ("data", "methods", "present") or (name == "masking" and events is None)
    for tab_label, threshold_source in zip(
        TAB_RENDERERS, cycle(["80% recall", "How many we can see", "What a caught event is worth"])
    ):
        page = open_page("thresholds", {"threshold view": tab_label, "set from": threshold_source})
        assert not page.error, tab_label
        assert any(tab.label == tab_label and tab.children for tab in page.tabs), tab_label
    for tab_label in ("Decisions", "What each domain is worth") if events is not None else ():
        assert len(list_tables(open_page("masking", {"masking view": tab_label}))[0]) > 2


def test_an_existing_score_is_marked_on_study_and_shown_on_every_page(tmp_path):
    patients = PATIENTS.assign(points=(PATIENTS["age"] // 10).where(PATIENTS.index % 4 > 0))
    sections = {"validation": {"folds": 2}, "masking": {"rates": [0.5]}}
    study = write_study(tmp_path, patients, EVENTS, SURVIVAL, sections, methods=[{"name": "cox"}])
    project = create_project(study, finished=False)
    page = open_page("study", {"study part": "Existing scores"})
    next(widget for widget in page.multiselect if "to beat" in widget.label).set_value(["points"]).run()
    worker.execute_job({"folder": project.directory, "settings": project.settings, "fingerprint": project.fingerprint})
    for name in ("performance", "thresholds", "subgroups", "masking", "explain", "patients"):
        for method in ("points, as supplied", "points, recalibrated"):
            page = open_page(name, {"method": method, "masking view": "Decisions"})
            assert page.selectbox(key="method box").value == method
            assert not page.error
    page = open_page("performance", {"patients curves": "points", "patients benefit": "points"})
    assert list(page.radio(key="patients curves").options) == ["All 120", "90 with points"]
    assert not page.error
    for view in ("Equal workload", "Net benefit"):
        assert not open_page("thresholds", {"threshold view": view}).error


def test_results_are_marked_outdated_when_the_study_changes(tmp_path):
    create_project(write_study(tmp_path, PATIENTS, EVENTS, SURVIVAL, methods=[{"name": "cox"}]))
    next(widget for widget in open_page("study").number_input if "Horizon" in widget.label).set_value(30).run()
    assert "before your last change" in open_page("performance").warning[0].value


def test_a_former_outcome_column_does_not_become_a_predictor(tmp_path):
    project = create_project(write_study(tmp_path, PATIENTS, EVENTS, SURVIVAL), finished=False)
    next(widget for widget in open_page("study").selectbox if "last contact" in widget.label).set_value(None).run()
    assert project.get("outcome", "time") is None
    assert project.get("data", "exclude") == ["time"]


def test_matching_uses_the_event_as_index_and_a_cohort_design_restores_the_times(tmp_path):
    project = create_project(write_study(tmp_path, PATIENTS, EVENTS, SURVIVAL), finished=False)

    def select_design_and_get_times(design):
        page = open_page("study", {"study part": "Sampling and matching"})
        next(widget for widget in page.selectbox if "were chosen" in widget.label).set_value(design).run()
        return project.get("window", "index"), project.get("outcome", "time")

    assert select_design_and_get_times("Match controls to cases here") == ("time", None)
    assert select_design_and_get_times("Everyone at risk (cohort)") == (100, "time")


def test_failed_and_killed_runs_report_their_cause(tmp_path):
    project = create_project(
        write_study(tmp_path, PATIENTS.assign(event=0), EVENTS, BINARY, methods=[{"name": "cox"}]), finished=False
    )
    job_scheduler.start_job(project)
    for _ in range(1200):
        if (status := job_scheduler.get_status(project)).state != "running":
            break
        time.sleep(0.1)
    assert status.state == "failed"
    assert "only one class" in status.message
    job_scheduler.stop_all_jobs()
    job_scheduler.dismiss_status(project)
    jobs.write_job_status(project, jobs.JobStatus("running"))
    assert "stopped by a restart" in job_scheduler.get_status(project).message


def test_the_server_settings_are_private():
    settings = tomllib.loads((APP_DIRECTORY / ".streamlit/config.toml").read_text())
    assert settings["server"]["address"] == "127.0.0.1"
    assert settings["browser"]["gatherUsageStats"] is False


def test_explain_shows_each_kind_of_cox_model_with_a_competing_event(tmp_path):
    patients = PATIENTS.assign(died=(PATIENTS["event"] == 0) & (PATIENTS["age"] > 55))
    methods = [{"name": "cox", "model": model, "marker": "marker"} for model in ("fda", "joint")]
    sections = {"outcome": {"competing": "died"}, "validation": {"folds": 2}, "masking": {"rates": []}}
    create_project(write_study(tmp_path, patients, EVENTS, SURVIVAL, sections, methods=methods))
    for method, heading in (("cox:fda:marker", "When the value matters"), ("cox:joint:marker", "association")):
        page = open_page("explain", {"method": method, "explain view": "Ratios"})
        page.session_state["explain view"] = "Ratios"
        next(radio for radio in page.radio if radio.label == "Effects on").set_value("competing").run()
        assert not page.exception
        assert "ratios" in page.subheader[0].value
        for view in ("One patient", "Predicted curves", "Equation", "Measurements"):
            page = open_page("explain", {"method": method, "explain view": view})
        assert heading in " ".join(heading_element.value for heading_element in page.subheader)


def test_one_click_fixes_a_leak_and_reruns(tmp_path, monkeypatch):
    def run_in_process(project):
        worker.execute_job(
            {"folder": project.directory, "settings": project.settings, "fingerprint": project.fingerprint}
        )

    def click_button(name, label):
        next(button for button in open_page(name).button if label in button.label).click().run()

    monkeypatch.setattr(job_scheduler, "start_job", run_in_process)
    monkeypatch.setattr("streamlit.switch_page", lambda _: None)
    patients = PATIENTS.assign(status=PATIENTS["event"], row=range(len(PATIENTS)))
    study = write_study(tmp_path, patients, None, BINARY, methods=[{"name": "cox"}], masking={"rates": []})
    project = create_project(study, finished=False)
    assert next(button for button in open_page("methods").button if button.label == "Run the study").disabled
    click_button("methods", "Leave it out")
    assert "looks like an id" in open_page("performance").warning[0].value
    click_button("performance", "It is sound")
    assert not open_page("performance").warning
    assert project.get("audit", "confirmed") == ["row"]
    click_button("performance", "Undo")
    assert open_page("performance").warning
    assert project.get("data", "exclude") == ["time", "status"]


def test_a_holdout_period_and_an_external_cohort_are_set_on_the_study_page(tmp_path):
    patients = PATIENTS.assign(year=[2000 + row_index // 10 for row_index in range(len(PATIENTS))])
    study = write_study(tmp_path, patients, EVENTS, SURVIVAL, methods=[{"name": "cox"}], masking={"rates": []})
    project = create_project(study, finished=False)
    for kind in ("events", "patients"):
        uploads.add_external_files(project, kind, {f"{kind}.csv": tmp_path / f"{kind}.csv"})
    project.set(("external", "shared_ids"), "different-patients")
    page = open_page("study", {"study part": "Validation"})
    next(widget for widget in page.selectbox if "only on one" in widget.label).set_value("year").run()
    assert project.get("validation", "holdout") == {"column": "year", "start": "2008"}
    worker.execute_job({"folder": project.directory, "settings": project.settings, "fingerprint": project.fingerprint})
    assert {"How the patients held out differ", "In the second cohort"} <= {
        heading_element.value for heading_element in open_page("performance").header
    }
    uploads.remove_external_cohort(project)
    assert sorted(project.state["digests"]) == sorted(path.name for path in project.uploads_directory.iterdir())


def test_new_patients_are_ranked_and_explained(tmp_path):
    project = create_project(
        write_study(tmp_path, PATIENTS, EVENTS, SURVIVAL, methods=[{"name": "cox"}], masking={"rates": []})
    )
    assert "need no outcome" in open_page("patients", {"who": "New patients"}).info[0].value
    new_patients = PATIENTS.drop(columns=["event", "time", "bmi"])
    batch = batches.add_upload(project, "patients", {"new.csv": new_patients.to_csv(index=False).encode()})
    batches.add_upload(project, "events", {"more.csv": EVENTS.to_csv(index=False).encode()}, batch)
    batch.write_answer(("allow_missing",), ["bmi"])
    page = open_page("patients", {"who": "New patients"})
    assert "marker" in page.dataframe[0].value["Main reasons"].iloc[0]
    assert "bmi" in list_tables(page)[0].to_string()
    next(widget for widget in page.text_input if "Find" in widget.label).set_value("p0077").run()
    assert not page.exception
    assert "p0077" in page.header[0].value
    assert len(page.get("plotly_chart")) == 2


def test_the_methods_page_estimates_a_run_and_refuses_one_that_cannot_fit(tmp_path, monkeypatch):
    create_project(write_study(tmp_path, PATIENTS, EVENTS, SURVIVAL, methods=[{"name": "cox"}]), finished=False)
    page = open_page("methods")
    assert any("This run should take about" in text.value for text in page.markdown)
    assert not next(button for button in page.button if button.label == "Run the study").disabled
    monkeypatch.setenv("EHRLAB_MEMORY_GB", "0.1")
    page = open_page("methods")
    assert "To make it fit" in page.error[0].value
    assert next(button for button in page.button if button.label == "Run the study").disabled
