"""calculator.html in a browser with the network off, against `ehrlab score`."""

import json
import re

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support.bedside import MARKUP_LEVEL, VARIABLES, make_bedside_cohort, score_tables
from support.browser import TEST_FLAGS, find_browser
from support.cohorts import SURVIVAL, write_study

from ehrlab import run
from ehrlab.report.calculator.fields import round_range
from ehrlab.report.calculator.html_renderer import render_calculator_html
from ehrlab.results.decision import Choice, record_decision
from ehrlab.results.result import Result

PATIENTS, EVENTS = make_bedside_cohort(240)
PATIENTS.loc[:1, "ward"] = "Zanzibar"
NEW_PATIENTS, NEW_EVENTS = make_bedside_cohort(8, seed=1)
NEW_PATIENTS.loc[0, ["age", "size"]] = None
NEW_PATIENTS.loc[1, ["sex", "ward"]] = None
NEW_PATIENTS.loc[2, ["age", "ward"]] = 104, "Zanzibar"
NEW_EVENTS.loc[NEW_EVENTS["code"].eq("creatinine").idxmax(), "value"] = 6000  # impossible in CKD-EPI
TERMS = ["spline(age)", "age * sex", "log(bmi)", "ward", "egfr", "size_over_20", "band", "exposure"]
TERMS += [f"bmi > {PATIENTS['bmi'].nlargest(9).min():.1f}"]  # true of fewer than 11 patients
REGRESSION = {"name": "regression", "terms": TERMS, "bootstrap_samples": 10, "imputations": 5}
POINTS = {"name": "points", "max_items": 5, "require": ["egfr", "ward", "bmi", "marker (mean)", "risky (count)"]}
DESIGNS = {
    "logistic with prevalence": {
        "data": {"exclude": ["time", "status"]},
        "outcome": {"event": "event", "prevalence": 0.1},
        "window": {"index": 100},
        "methods": [REGRESSION | {"clip": True}],
    },
    "cox": SURVIVAL | {"data": {"exclude": ["status"]}, "methods": [REGRESSION, POINTS]},
    "competing": {
        "data": {"exclude": ["event"]},
        "outcome": {"event": "status", "time": "time", "event_values": ["1"], "competing_values": ["2"]},
        "window": SURVIVAL["window"],
        "methods": [REGRESSION],
    },
}


@pytest.fixture(scope="module")
def page():
    executable = find_browser()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=TEST_FLAGS)
        yield browser.new_context(offline=True).new_page()


@pytest.fixture(scope="module")
def calculators(tmp_path_factory):
    """The path of each design's calculator. Its results are in the sibling directory `out`."""
    paths = {}
    for name, settings in DESIGNS.items():
        directory = tmp_path_factory.mktemp("calculator")
        study = write_study(directory, PATIENTS, EVENTS, settings, variables=VARIABLES, validation={"folds": 2})
        result = run(study, out=directory / "out", workers=1, report=False)
        result = record_decision(result, Choice("regression", "risk", 0.3), reason=MARKUP_LEVEL, agreed_by="The team")
        paths[name] = directory / "calculator.html"
        paths[name].write_text(render_calculator_html(result), "utf-8")
    return paths


def list_entries(patient):
    """Return what a clinician would type for a row of NEW_PATIENTS, by the label of its field."""
    records = NEW_EVENTS[NEW_EVENTS["patient_id"] == patient["patient_id"]]
    return {
        **patient[["sex", "bmi"]],
        "age (years)": patient["age"],
        "ward": "Another value, rare in the study" if patient["ward"] == "Zanzibar" else patient["ward"],
        "size (mm)": patient["size"].removesuffix(" mm") if isinstance(patient["size"], str) else np.nan,
        "creatinine, last value (umol/L)": records.query("code == 'creatinine'")["value"].max(),
        "marker (mean)": records.query("code == 'marker'")["value"].mean(),
        "risky (count)": records["code"].eq("risky").sum() or np.nan,
        "risky on record": "Yes (1)" if records["code"].eq("risky").any() else np.nan,
        "drug*, number of records, in the past 50 days": len(records.query("domain == 'drug' and time >= 50")),
    }


def fill_fields(page, entries):
    """Fill in every field, and return the unrounded result as text."""
    return page.evaluate(
        """(entries) => {
            for (const { textContent, control } of document.querySelectorAll("#fields label")) {
                if (!(textContent in entries)) throw new Error(`Unexpected field ${textContent}`);
                const text = entries[textContent];
                control.value = control.options ? [...control.options].find((item) => item.text === text).value : text;
                control.dispatchEvent(new Event("input", { bubbles: true }));
            }
            return document.getElementById("risk").dataset.value;
        }""",
        {label: "" if value is None or value != value else str(value) for label, value in entries.items()},
    )


@pytest.fixture
def filled_page(page, calculators):
    page.goto(calculators["cox"].as_uri())
    fill_fields(page, list_entries(NEW_PATIENTS.iloc[4]))
    return page


@pytest.mark.parametrize("design", DESIGNS)
def test_risks_equal_those_of_the_score_command(page, calculators, design):
    scores = score_tables(calculators[design].parent / "out", NEW_PATIENTS, NEW_EVENTS)
    page.goto(calculators[design].as_uri())
    risks = [float(fill_fields(page, list_entries(patient))) for _, patient in NEW_PATIENTS.iterrows()]
    assert risks == pytest.approx(scores.loc["regression", "risk"].tolist(), abs=1e-6)


def test_points_give_the_risks_of_the_score_command(page, calculators):
    scores = score_tables(calculators["cox"].parent / "out", NEW_PATIENTS, NEW_EVENTS)
    page.goto(calculators["cox"].as_uri())
    page.get_by_label("Model").select_option("Points score")
    risks = [float(fill_fields(page, list_entries(patient))) for _, patient in NEW_PATIENTS.iterrows()]
    assert risks == pytest.approx(scores.loc["points", "risk"].tolist(), abs=1e-6)


def test_parts_add_up_to_the_difference_from_the_reference_patient(filled_page):
    parts = filled_page.locator(".part").evaluate_all("rows => rows.map(row => Number(row.dataset.value))")
    base = float(re.search(r"([\d.]+)%", filled_page.inner_text("#parts-note"))[1]) / 100
    assert base + sum(parts) == pytest.approx(float(filled_page.get_attribute("#risk", "data-value")), abs=5e-4)


@pytest.mark.parametrize(
    ("text", "warning", "has_risk"),
    [("270", "outside", True), ("1,200", "one number", False), ("0", "undefined", False), ("", "Missing", True)],
)
def test_a_doubtful_entry_is_flagged(filled_page, text, warning, has_risk):
    filled_page.get_by_label("bmi").fill(text)
    assert warning in filled_page.inner_text("#warnings")
    assert ("%" in filled_page.inner_text("#risk")) == has_risk


def test_the_recorded_decision_is_applied(filled_page):
    is_above = float(filled_page.get_attribute("#risk", "data-value")) >= 0.3
    assert filled_page.inner_text("#flag").startswith("Flagged" if is_above else "Not flagged")


def test_markup_stays_text(filled_page):
    assert MARKUP_LEVEL in filled_page.inner_text("#decision")
    assert filled_page.locator("#injected").count() == 0


def test_it_prints_on_one_page(filled_page):
    assert len(re.findall(rb"/Type\s*/Page\b", filled_page.pdf(format="Letter"))) == 1


def test_it_holds_no_rare_level_id_or_extreme_value(calculators):
    sizes = PATIENTS["size"].str.removesuffix(" mm").astype(float)
    texts = ["Zanzibar", *PATIENTS["patient_id"], f"{sizes.min():g}", f"{sizes.max():g}"]
    html = calculators["cox"].read_text("utf-8")
    assert [text for text in texts if re.search(rf"(?<!\d){re.escape(text)}(?!\d)", html)] == []


def test_a_card_with_withheld_bands_is_left_out(page, calculators):
    result = Result.load(calculators["cox"].parent / "out").replace_report_settings({"minimum_count": 100})
    page.set_content(render_calculator_html(result))
    assert "Points score is not offered here" in page.inner_text("header")
    assert [model["kind"] for model in json.loads(page.text_content("#models"))] == ["regression"]


def test_no_parameter_gives_the_frequency_of_a_rare_level(page, calculators):
    page.goto(calculators["cox"].as_uri())
    model = json.loads(page.text_content("#models"))[0]
    imputation, index = model["imputation"], len(model["predictors"]) - 1  # "bmi > ..." is the last term
    assert (imputation["means"][index], imputation["sds"][index], imputation["intercepts"][index]) == (0, None, 0)
    assert model["causes"][0]["intercept"] % 1 == 0


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(24, 93, (25, 90)), (0, 34, (0, 30)), (6.83, 7.71, (6.9, 7.7)), (-12.3, 0.47, (-12, 0.4)), (5, 5, None)],
)
def test_a_range_is_rounded_inward(low, high, expected):
    assert round_range(low, high) == expected
