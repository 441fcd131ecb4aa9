"""The Variables tab: forms that write formulas, the preview, and editing and removing steps."""

import pytest
from streamlit.testing.v1 import AppTest
from support.app_controls import click_button, set_controls
from support.cohorts import make_synthetic_cohort
from support.html_elements import list_tables

from ehrlab.dashboard.workspace import uploads
from ehrlab.dashboard.workspace.projects import Workspace
from ehrlab.data.readers.dispatch import read_table

PATIENTS, EVENTS = make_synthetic_cohort(60)


@pytest.fixture
def project():
    project = Workspace.from_secret("secret").create_project("Test")
    uploads.add_patients(
        project, "patients.csv", PATIENTS.drop(columns="time").to_csv(index=False).encode(), read_table
    )
    uploads.add_events(project, "records.csv", EVENTS.to_csv(index=False).encode(), read_table)
    project.apply_changes({"outcome.event": "event", "window.index": 100})
    return project


def open_variables_tab():
    def render_tab():
        from ehrlab.dashboard.components import caching, session
        from ehrlab.dashboard.views.study import study_editor, variable_steps

        project = session.require_project()
        variable_steps.render_variable_steps(study_editor.StudyEditor(project, caching.require_cohort(project)))

    page = AppTest.from_function(render_tab, default_timeout=60)
    page.session_state["secret"] = "secret"
    return page.run()


@pytest.mark.parametrize(
    ("kind", "values_by_label", "expected"),
    [
        ("Band", {"Number to band": "bmi", "Limits": "30, 18.5"}, "cut(bmi, 18.5, 30)"),
        (
            "Recode",
            {"Column to recode": "sex", "Values of group 1": ["f"], "Label of group 1": "it's"},
            """if_else(sex == 'f', "it's", sex)""",
        ),
        ("Yes/no condition", {"Column to test": "age", "Limit": 65}, "age >= 65"),
        ("Combine", {"Combination": "Mean", "Columns to combine": ["age", "bmi"]}, "(age + bmi) / 2"),
        ("Summarise a test", {"Test": ["marker"], "Only the last (days)": 30}, "last('marker', within=30)"),
        ("Ever had", {"Any of these codes": ["risky", "smokes"]}, "has('risky', 'smokes')"),
    ],
)
def test_each_form_shows_and_saves_its_formula(project, kind, values_by_label, expected):
    page = open_variables_tab()
    click_button(page, "Add a variable")
    set_controls(page, {"Kind of variable": kind, **values_by_label, "Name": "x"})
    assert page.code[0].value == expected
    assert len(list_tables(page)[0]) == 5
    click_button(page, "Save the variable")
    assert project.get("variables") == [{"name": "x", "formula": expected}]


def test_steps_are_edited_and_removed_but_never_left_invalid(project):
    entries = [{"name": "a", "formula": "bmi"}, {"name": "b", "formula": "a + 1"}]
    project.set(("variables",), entries)
    page = open_variables_tab()
    assert [button.disabled for button in page.button if button.label == "Remove"] == [True, False]
    click_button(page, "Edit")
    assert any(f"{PATIENTS['bmi'].isna().sum()} of 60" in element.value for element in page.markdown)
    set_controls(page, {"Formula": "bmj"})
    click_button(page, "Save the variable")
    assert "nearest" in page.error[0].value
    assert project.get("variables") == entries
    set_controls(page, {"Formula": "age"})
    click_button(page, "Save the variable")
    click_button(page, "Remove", 1)
    assert project.get("variables") == [{"name": "a", "formula": "age"}]


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        ("ckd_epi_2021", "ckd_epi_2021(last('creatinine'), age, sex == 'f')"),
        ("meld", "meld(last('bilirubin'), last('INR'), last('creatinine'), False)"),
        ("charlson", "charlson()"),
    ],
)
def test_clinical_form_proposes_the_inputs(project, definition, expected):
    records = (("creatinine", 1.2, "mg/dL"), ("bilirubin", 20, "umol/L"), ("INR", 1.1, ""), ("I50.9", "", ""))
    rows = (f"{PATIENTS['patient_id'][0]},1,{code},{value},{unit}" for code, value, unit in records)
    uploads.add_events(project, "ehr.csv", "\n".join(["patient_id,time,code,value,unit", *rows]).encode(), read_table)
    page = open_variables_tab()
    click_button(page, "Add a variable")
    set_controls(page, {"Kind of variable": "Clinical definition", "Definition": definition, "Name": "x"})
    click_button(page, "Save the variable")
    assert project.get("variables") == [{"name": "x", "formula": expected}]
