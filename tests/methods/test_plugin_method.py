"""A method that is defined and registered in this file alone runs, and appears on the pages and in the documents."""

from functools import partial
from typing import Literal

import plotly.graph_objects as go
import pytest
from pydantic import Field
from streamlit.testing.v1 import AppTest
from support.cohorts import SURVIVAL, make_synthetic_cohort, write_study
from support.html_elements import list_tables

from ehrlab import InputError, Result, Study, present
from ehrlab.core.paths import APP_DIRECTORY
from ehrlab.core.table_schema import TableSchema
from ehrlab.dashboard.workspace import uploads, worker
from ehrlab.dashboard.workspace.job_scheduler import job_scheduler
from ehrlab.dashboard.workspace.projects import Workspace
from ehrlab.data.cohort import read_cohort
from ehrlab.features.pipeline import FeaturePipeline
from ehrlab.features.preprocessing import MedianImputer
from ehrlab.features.tabular import TableFeatures
from ehrlab.methods.base import MethodConfig, ProblemSize
from ehrlab.methods.panels import Chart, Choice, Form, Heading, MethodViews, Paragraph, Tab, TextTable
from ehrlab.methods.predictor import Predictor, select_labeled_rows
from ehrlab.methods.registry import METHODS, register_methods
from ehrlab.models import LogisticModel
from ehrlab.pipeline.resource_estimation import Workload, estimate_resources
from ehrlab.report.manuscript import methods_text
from ehrlab.report.manuscript.model_descriptions import MethodDescription
from ehrlab.results.final_model import select_final_rows
from ehrlab.sampling.selection import select_sample


class RidgeConfig(MethodConfig):
    title = "Table ridge"
    summary = "A ridge regression on the patient table."
    color = "#8E44AD"
    training_module = description_module = views_module = __name__

    name: Literal["table-ridge"] = "table-ridge"
    model: Literal["logistic"] = "logistic"
    penalty: float = Field(1.0, gt=0, title="Ridge penalty", description="Larger values shrink more.")

    def estimate_problem_size(self, shape):
        return ProblemSize(
            shape.patient_count, shape.column_count, shape.patient_count * shape.column_count**2 / self.penalty
        )


WEIGHTS = TableSchema("ridge_weights", "The coefficient of each feature.", ("method", "part", "feature", "weight"))


def fit(sample, config, seed):
    design = FeaturePipeline([TableFeatures.fit(sample)])
    matrix = design.build_matrix(sample)
    design, matrix = design.append_step(MedianImputer.fit(matrix), matrix)
    model = LogisticModel(ridge=config.penalty).fit(*select_labeled_rows(sample, matrix))
    weights = {"feature": [feature.name for feature in design.features], "weight": model.coef_}
    return Predictor(design, model, matrix.mean(axis=0, keepdims=True), [], tables={WEIGHTS: weights})


def build_weights_form(result, method):
    choice = Choice("Sort by", {"feature": "Name", "weight": "Weight"})
    return [Form({"sort_column": choice}, partial(build_weights_panel, select_final_rows(result, WEIGHTS, method)))]


def build_weights_panel(weights, sort_column):
    weights = weights.sort_values(sort_column)
    yield Heading(f"Weights by {sort_column}")
    yield Chart(go.Figure(go.Bar(x=weights["feature"], y=weights["weight"])), weights, "weight-chart")
    yield TextTable(weights, "weight-table")


VIEWS = MethodViews(
    [Tab("Weights", WEIGHTS, build_weights_form)],
    lambda result, method, patient_id: [Paragraph(f"Ridge note on *{patient_id}*")],
)
DESCRIPTION = MethodDescription(lambda result, config: f"was a ridge regression with penalty {config.penalty:g}.")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A dashboard project with a finished run of the method."""
    directory = tmp_path_factory.mktemp("plugin")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EHRLAB_HOME", str(directory / "home"))
        patch.setattr(job_scheduler, "prepare_worker", lambda *_: None)
        patch.setattr("streamlit.page_link", lambda *_, **__: None)  # a page on its own has no navigation
        register_methods(RidgeConfig)
        sections = {"validation": {"folds": 2}, "masking": {"rates": []}}
        study = write_study(
            directory, *make_synthetic_cohort(), SURVIVAL, sections, methods=[{"name": "table-ridge", "penalty": 2}]
        )
        project = Workspace.from_secret("secret").create_project("Plugin")
        uploads.import_study(project, study)
        request = {"folder": project.directory, "settings": project.settings, "fingerprint": project.fingerprint}
        status = worker.execute_job(request)
        assert status.state == "done", status
        yield project
        del METHODS["table-ridge"]


@pytest.fixture(scope="module")
def result(project):
    return Result.load(project.directory / "runs" / project.latest_run["name"], models=True)


@pytest.fixture
def open_page(project, monkeypatch):
    monkeypatch.setenv("EHRLAB_HOME", str(next(path for path in project.directory.parents if path.name == "home")))

    def open_page(name, state=None):
        page = AppTest.from_file(APP_DIRECTORY / f"pages/{name}.py", default_timeout=120)
        for key, value in {"secret": "secret", **(state or {})}.items():
            page.session_state[key] = value
        page.run()
        assert not page.exception
        assert not page.error
        return page

    return open_page


def test_run_stores_the_methods_config_model_and_table(result):
    assert result.study.methods == (RidgeConfig(penalty=2),)
    assert result.methods == ["table-ridge"]
    assert result.models["table-ridge"]["final"].predictor.model.ridge == 2
    assert "age" in set(select_final_rows(result, WEIGHTS, "table-ridge")["feature"])


def test_study_validates_the_methods_settings(result):
    with pytest.raises(InputError, match=r'"methods\.penalty": it should be greater than 0'):
        Study.from_settings({"data": {"patients": "-"}, "methods": [{"name": "table-ridge", "penalty": 0}]})


def test_a_name_cannot_be_registered_twice(project):
    class DuplicateConfig(RidgeConfig):
        pass

    with pytest.raises(ValueError, match="'table-ridge' is already registered"):
        register_methods(DuplicateConfig)


def test_estimate_uses_the_methods_problem_size(result):
    study = result.study
    cohort = read_cohort(study.data, study.directory)
    workload = Workload.from_selection(cohort, select_sample(cohort, study), study)
    slower_study = study.model_copy(update={"methods": (RidgeConfig(penalty=1e-6),)})
    assert (
        0
        < estimate_resources(study, workload, 1).cpu_seconds
        < estimate_resources(slower_study, workload, 1).cpu_seconds
    )


def test_methods_page_has_a_card_with_the_settings(open_page):
    page = open_page("methods")
    assert next(checkbox for checkbox in page.checkbox if checkbox.label == "Table ridge").value
    assert any(widget.label == "Ridge penalty" and widget.value == 2 for widget in page.number_input)


def test_performance_page_lists_the_method(open_page):
    assert any("Table ridge" in table.to_csv() for table in list_tables(open_page("performance")))


def test_explain_page_renders_the_methods_tab_and_its_choice(open_page):
    page = open_page("explain", {"explain view": "Weights"})
    assert [heading.value for heading in page.subheader] == ["Weights by feature"]
    assert len(page.get("plotly_chart")) == 1
    assert len(list_tables(page)) == 1
    page.session_state["explain view"] = "Weights"
    page.radio[0].set_value("weight").run()
    assert [heading.value for heading in page.subheader] == ["Weights by weight"]


def test_explain_page_renders_the_patient_panel_as_plain_text(open_page):
    page = open_page("explain", {"explain view": "One patient"})
    assert any(text.value.startswith(r"Ridge note on \*p") for text in page.markdown)


def test_report_names_the_method(result, tmp_path):
    present(result, tmp_path)
    assert "Table ridge" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_methods_text_has_the_methods_description(result):
    assert "“Table ridge” was a ridge regression with penalty 2." in methods_text(result)


def test_methods_text_defaults_to_the_summary(result, monkeypatch):
    monkeypatch.setattr(RidgeConfig, "description_module", None)
    assert f"“Table ridge” was as follows. {RidgeConfig.summary}" in methods_text(result)
