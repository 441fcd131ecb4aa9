"""Check the counts and claims of the Methods text against the fitted models and the CSV files of each design."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from support.cohorts import BINARY, write_study
from support.designs import DESIGNS, EVENTS, PATIENTS, run_design

import ehrlab
from ehrlab.cli import main
from ehrlab.evaluation import shap_values
from ehrlab.features import imputation
from ehrlab.methods.base import FitOutline
from ehrlab.methods.registry import METHODS
from ehrlab.models.base import SurvivalModel
from ehrlab.report import manuscript
from ehrlab.report.html_report import render_report_html
from ehrlab.report.manuscript.methods_section import build_methods_sections
from ehrlab.report.manuscript.sections import SectionId

COHORT_METHODS = ["cox", "binary-rf", "progressive-rf:tree", "psdf", "stack", "points", "regression"]


@cache
def get_text(design):
    return manuscript.methods_text(run_design(design))


@cache
def get_checklist(design):
    return manuscript.checklist(run_design(design)).set_index("Item")


def read_csv(design, name):
    return pd.read_csv(run_design(design).study.directory / name)


def get_model_paragraph(design, method):
    prefix = f"“{run_design(design).study.display_names[method]}” "
    return next(text for text in get_text(design).split("\n\n") if text.startswith(prefix) and "final model" in text)


def get_predictor(design, method):
    return run_design(design).models[method]["final"].predictor


def test_the_cohort_design_runs_every_method():
    assert {method.name for method in run_design("cohort").study.methods} >= {
        name for name, config in METHODS.items() if config.__module__.startswith("ehrlab.")
    }


@pytest.mark.parametrize("design", DESIGNS)
def test_the_held_out_counts_are_those_of_the_predictions(design):
    rows = read_csv(design, "out/predictions.csv").drop_duplicates(["patient_id", *["index"] * (design == "repeated")])
    counts = re.search(r"Performance was measured on (\d+) .*?, of whom (\d+) had", get_text(design)).groups()
    assert tuple(map(int, counts)) == (len(rows), rows.query("outcome == 1")["patient_id"].nunique())


@pytest.mark.parametrize("design", DESIGNS)
def test_the_text_has_no_id_value_or_formatting_fault(design):
    text, patients = get_text(design) + get_checklist(design).to_csv(), read_csv(design, "patients.csv")
    values = {*patients.filter(["bmi", "size"]).stack().dropna(), *EVENTS.query("code == 'marker'")["value"]}
    numbers = set(map(float, re.findall(r"(?<!penalty of )(?<![\d.])\d\d\.\d+\b(?! per parameter)", text)))
    assert not re.search(r"p\d{4}|\bnan\b|None\b(?! of)|False|[{}]|“”|  | ,|,\.", text)
    assert not numbers & values


@pytest.mark.parametrize("design", DESIGNS)
def test_a_saved_result_gives_the_same_text(design):
    assert manuscript.methods_text(ehrlab.Result.load(run_design(design).study.directory / "out")) == get_text(design)


@pytest.mark.parametrize("method", COHORT_METHODS)
def test_the_training_rows_exclude_the_censored_only_for_a_classifier(method):
    outcome = read_csv("cohort", "out/predictions.csv").drop_duplicates("patient_id")["outcome"]
    has_survival_loss = isinstance(get_predictor("cohort", method).model, SurvivalModel) or method == "stack"
    expected = (
        f"trained on all {len(outcome)} patients, including those censored"
        if has_survival_loss
        else f"trained on {outcome.count()} patients whose outcome at the horizon was known. It left out "
        f"{outcome.isna().sum()} patients censored earlier, and weighted the others"
    )
    assert expected in get_model_paragraph("cohort", method)


@pytest.mark.parametrize("method", COHORT_METHODS)
def test_the_codes_used_are_those_of_the_fitted_model(method):
    codes = set(read_csv("cohort", "events.csv")["code"])
    used_count = len(codes & {feature.variable for feature in get_predictor("cohort", method).design.features})
    expected = f"It used {used_count} of" if used_count else "None of"
    assert f"{expected} the {len(codes)} candidate codes" in get_model_paragraph("cohort", method)


@pytest.mark.parametrize("method", COHORT_METHODS)
def test_an_indicator_of_missingness_is_stated_if_the_model_has_one(method):
    name = run_design("cohort").study.display_names[method]
    sentence = re.search(rf"In [^.]*“{re.escape(name)}”[^.]*\. ([^.]*\.)", get_text("cohort"))[1]
    has_indicator = "bmi (missing)" in {feature.name for feature in get_predictor("cohort", method).design.features}
    assert sentence.endswith("was a further predictor for “bmi”.") == has_indicator


@pytest.mark.parametrize("design", ["flat", "competing", "several-rows", "leave-one-out", "external"])
def test_complete_data_are_not_said_to_be_imputed(design):
    assert not re.search("imput|training median|missingness", get_text(design))


@pytest.mark.parametrize(
    ("design", "method"), [("cohort", "cox"), ("matched", "cox:last"), ("flat", "cox"), ("repeated", "cox:last")]
)
def test_the_ridge_penalty_is_that_of_the_fitted_model(design, method):
    match = re.search(r"ridge penalty of ([\d.]+)", get_model_paragraph(design, method))
    assert float(match[1] if match else 0) == pytest.approx(get_predictor(design, method).model.ridge_, rel=1e-3)


def test_the_lasso_keeps_the_stated_number_of_features():
    coefficients = get_predictor("case-control", "binary-rf:lasso").model.coefficients
    assert f"kept {np.count_nonzero(coefficients)} of {len(coefficients)} features" in get_text("case-control")


@pytest.mark.parametrize(
    ("design", "expected"),
    [
        ("cohort", "The intervals shown are not adjusted for multiple comparisons."),
        ("cohort", "and from the validation folds for a final model"),
        ("cohort", "For “Repeated-measures Cox”, “Patient similarity (PsDF)” and “Regression”, the reference was one"),
        ("cohort", "In “Regression”, a number that was then missing was predicted by linear ridge regression"),
        ("matched", "The models were not conditional on the sets."),
        ("case-control", "“Regression” was its risk, with the intercept shifted to the target prevalence"),
        ("case-control", "For every model, these came from up to 3 inner folds"),
        ("case-control", "the interaction “age” × “sex”"),
        ("competing", "The competing event had a Cox regression on the same terms."),
        ("competing", "In all, 39 patients had a competing event by the horizon."),
        ("several-rows", "299 rows, from 180 people"),
        ("several-rows", "observed until the latest time in the data"),
        ("repeated", "For the fit, follow-up was censored at the horizon."),
        ("leave-one-out", "each of 3 centres"),
        ("external", "For 9 parameters, Riley's criteria require"),
        ("external", "No selection took place: “nodes” served at most the baseline."),
        ("external", "in a second cohort of 160 patients"),
        ("external", "For “Regression”, the coefficients were also estimated again"),
        ("external", "the test of proportional hazards failed for “treated”"),
        ("published", "no model was developed"),
        ("published", "Patients without a value of an existing score were excluded."),
    ],
)
def test_each_design_is_described(design, expected):
    assert expected in get_text(design)


def test_the_bootstrap_unit_of_admissions_is_the_person():
    assert "bootstrap samples of people, each with all their rows" in get_text("several-rows")


@pytest.mark.parametrize("item", ["12b", "12g", "16", "22"])
def test_an_item_on_a_published_models_development_is_not_filled_in(item):
    assert get_checklist("published").loc[item, "Status"] != "Filled in"


def test_admissions_are_never_counted_as_patients():
    assert not re.search(r"\d (held-out )?patients", get_text("several-rows"))


def test_a_subsample_of_the_rows_is_stated(tmp_path):
    sections = {"validation": {"test_share": 0.3}, "masking": {"rates": []}}
    study = write_study(tmp_path, PATIENTS, None, BINARY, sections, methods=[{"name": "psdf", "panel": 60}])
    assert "trained on a sample of 60 patients out of 240" in manuscript.methods_text(ehrlab.run(study, workers=1))


def test_a_small_count_of_censored_patients_is_withheld():
    text = manuscript.methods_text(run_design("cohort").replace_report_settings({"minimum_count": 25}))
    assert not re.search(r"\b(21|219)\b", text)


def test_a_default_knot_is_withheld_if_few_patients_lie_beyond_it():
    text = manuscript.methods_text(run_design("external").replace_report_settings({"minimum_count": 25}))
    assert "“age”, as a restricted cubic spline with knots at the quantiles 0.05, 0.35, 0.65 and 0.95 of" in text


def expand_described_term(data, name, coding):
    """Build a term's columns as the text says, by evaluating its own formula of the spline basis."""
    x = data.eval(name)
    if match := re.search("reference level “(.*?)”", coding):
        return {f"{name} = {level}": x == level for level in set(x) - {match[1]}}
    if not (match := re.search(r"knots at ([^(]*)", coding)):
        return {name: x}
    knots = dict(enumerate(map(float, re.findall(r"\d+(?:\.\d+)?", match[1])), 1))
    formula = re.search(r"the column (\(c.*?), where c\[j\] = max\(x − t\[j\], 0\)³", get_text("external"))[1]
    formula = formula.translate(str.maketrans({"−": "-", "×": "*", "²": "**2"}))
    names = {"t": knots, "k": len(knots), "c": {j: np.maximum(x - knot, 0) ** 3 for j, knot in knots.items()}}
    return {name: x} | {name + "'" * j: eval(formula, names | {"j": j}) for j in range(1, len(knots) - 1)}


def test_lifelines_reproduces_the_coefficients_from_the_text_and_the_data():
    text, data = get_text("external"), read_csv("external", "patients.csv")
    variable, column, limit = re.search(r"derived: “(\w+)” = min\((\w+), (\d+)\)", text).groups()
    data[variable] = np.minimum(data[column], int(limit))
    *endpoint_names, horizon = re.search(r"was “(\w+)” at “(\w+)” or “(\w+)” at “(\w+)” within ([\d,]+)", text).groups()
    statuses, times, horizon = data[endpoint_names[::2]], data[endpoint_names[1::2]], int(horizon.replace(",", ""))
    event_time = times.where(statuses.to_numpy() == 1).min(axis=1)
    columns = {"time": event_time.fillna(times.min(axis=1)).clip(upper=horizon), "event": event_time <= horizon}
    for term in re.search(r"Its terms were: (.*?)\. [A-Z]", text)[1].split("; "):
        columns |= expand_described_term(data, *re.fullmatch("“(.*?)”, (.*)", term).groups())
    actual = CoxPHFitter().fit(pd.DataFrame(columns).astype(float), "time", "event", fit_options={"precision": 1e-12})
    expected = read_csv("external", "out/coefficients.csv").set_index("term")["coefficient"]
    assert actual.params_.to_dict() == pytest.approx(expected.to_dict(), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "is_time_to_event", "codes", "expected"),
    [
        ({"name": "cox"}, True, (), "Repeated-measures Cox"),
        ({"name": "cox"}, False, (), "Repeated-measures logistic"),
        ({"name": "cox"}, True, ("cox-no-markers",), "Cox regression"),
        ({"name": "cox", "model": "base"}, False, (), "Logistic regression"),
        ({"name": "cox", "model": "forest"}, True, ("cox-marker-too-rare",), "Random survival forest"),
        ({"name": "cox", "model": "joint"}, True, (), "Repeated-measures joint model"),
        ({"name": "binary-rf", "features": "counts", "model": "lasso"}, False, (), "Code-count lasso"),
        ({"name": "binary-rf"}, False, ("binary-rf-no-codes",), "Random forest"),
        ({"name": "progressive-rf", "model": "bayes"}, False, ("progressive-rf-no-steps",), "Bagged naive Bayes"),
        ({"name": "psdf", "model": "logistic"}, False, (), "Screened logistic regression"),
        ({"name": "psdf"}, False, ("psdf-single-domain",), "Patient similarity (one network)"),
    ],
)
def test_a_method_is_named_for_what_ran(settings, is_time_to_event, codes, expected):
    config = METHODS[settings["name"]](**settings)
    assert config.format_fitted_name(FitOutline(is_time_to_event, frozenset(codes), None)) == expected


def test_the_names_of_a_result_do_not_change_its_settings():
    study = run_design("flat").study
    assert study == study.attach_fits({})


@pytest.mark.parametrize("has_record", [True, False])
def test_the_report_neither_misnames_a_logistic_regression_nor_compares_it_with_itself(has_record):
    result = run_design("flat")
    report = render_report_html(result if has_record else replace(result, record=None))
    body = report[report.index("<body") :]
    assert "Logistic regression" in body
    assert not re.search("repeated-measures|plain baseline", body, re.IGNORECASE)


def test_the_terminal_omits_a_duplicate_baseline_and_the_files_keep_it(tmp_path, capsys):
    assert main(["run", str(run_design("flat").study.directory / "study.toml"), "--out", str(tmp_path)]) == 0
    assert not re.search("repeated-measures|baseline", capsys.readouterr().out, re.IGNORECASE)
    assert set(pd.read_csv(tmp_path / "comparator_metrics.csv")["method"]) == {"Plain baseline"}


@pytest.mark.parametrize("design", DESIGNS)
def test_the_checklist_points_to_sections_that_exist(design):
    identifiers = list(SectionId)
    methods_identifiers = identifiers[identifiers.index(SectionId.DESIGN) : identifiers.index(SectionId.SOFTWARE) + 1]
    absent = set(methods_identifiers) - {section.identifier for section in build_methods_sections(run_design(design))}
    assert set(get_checklist(design)["Manuscript section"]) <= set(identifiers) - absent


@pytest.mark.parametrize("design", DESIGNS)
def test_an_item_is_filled_only_if_nothing_is_left_to_the_authors(design):
    items = get_checklist(design)
    assert (items["Status"] == "Add to this").equals(items["Still needed"] != "")
    assert items["Status"]["12e"] == "Add to this"


@pytest.mark.parametrize(("design", "expected"), [("cohort", "Add to this"), ("flat", "Filled in")])
def test_balancing_needs_a_rationale(design, expected):
    assert get_checklist(design)["Status"]["13"] == expected


def test_the_training_size_is_stated_only_for_a_single_split():
    test_count = read_csv("case-control", "out/predictions.csv")["patient_id"].nunique()
    assert f"The training set had {len(PATIENTS) - test_count} patients." in get_text("case-control")
    assert "The training set had" not in get_text("leave-one-out")


def test_no_approximation_is_stated_for_a_small_study():
    assert re.findall("large forest|from a subset", get_text("cohort")) == []


def test_documents_state_estimated_shap_values_and_capped_imputation(tmp_path, monkeypatch):
    monkeypatch.setattr(shap_values, "MAX_EXACT_FOREST_WORK", 0)
    monkeypatch.setattr(imputation, "MAX_UNSELECTED_VARIABLES", 1)
    methods = [{"name": "binary-rf"}, {"name": "progressive-rf", "model": "logistic"}]
    sections = {"validation": {"test_share": 0.5, "repeats": 1}, "masking": {"rates": []}}
    result = ehrlab.run(write_study(tmp_path, PATIENTS, None, BINARY, sections, methods=methods), workers=1)
    forest_name, imputing_name = (result.study.display_names[method] for method in result.methods)
    for text in (manuscript.methods_text(result), render_report_html(result)):
        assert f"The SHAP values of “{forest_name}” are estimates: each part of the large forest" in text
        assert f"the imputation in “{imputing_name}” predicted missing values from a subset" in text
