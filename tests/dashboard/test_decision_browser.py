"""Browser tests that a recorded decision gives the same counts on every page, on both scales."""

import re
from xml.etree import ElementTree

import pandas as pd
import pytest
from playwright.sync_api import expect
from pptx import Presentation
from support.browser import fill_input, navigate_to, open_browser_page, run_server, select_option, wait_for_script_run
from support.cohorts import BINARY, make_synthetic_cohort, write_study

from ehrlab import Result
from ehrlab.dashboard.server.authentication import SECRET_COOKIE_NAME
from ehrlab.dashboard.workspace import jobs, uploads, worker
from ehrlab.dashboard.workspace.projects import Workspace

PATIENTS, EVENTS = make_synthetic_cohort(250)  # a count per 1,000 is then exactly four times the raw count
SETTINGS = {"methods": [{"name": "cox", "model": "last"}], "validation": {"folds": 2}, "masking": {"rates": [0.5]}}


@pytest.fixture(scope="module")
def browser_page(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EHRLAB_HOME", str(tmp_path_factory.mktemp("home")))
        with run_server() as base_url, open_browser_page(base_url) as page:
            (secret,) = (cookie["value"] for cookie in page.context.cookies() if cookie["name"] == SECRET_COOKIE_NAME)
            project = Workspace.from_secret(secret).create_project("Liver study")
            uploads.import_study(
                project, write_study(tmp_path_factory.mktemp("data"), PATIENTS, EVENTS, BINARY, SETTINGS)
            )
            assert worker.execute_job(jobs.build_job_request(project)).state == "done"
            page.set_viewport_size({"width": 1024, "height": 768})
            page.goto(f"{base_url}/?study={project.directory.name}")
            yield page, project


def download_file(page, label, directory):
    with page.expect_download() as download:
        page.get_by_role("button", name=label).first.click()
    download.value.save_as(path := directory / download.value.suggested_filename)
    return path


def assert_accessible_layout(page):
    """Assert that no accessible name contains markup and no table is wider than the viewport."""
    assert not re.findall(r".*(?:\*\*|:\w+\[|:material/).*", page.get_by_test_id("stMain").aria_snapshot())
    for table in page.locator(".text-table table").all():
        assert table.bounding_box()["x"] + table.bounding_box()["width"] <= 1024


@pytest.mark.parametrize(("scale", "label", "unit"), [("risk", "Risk, in %", 100), ("score", "Score", 1)])
def test_every_page_shows_the_counts_of_the_decision(browser_page, scale, label, unit):
    page, project = browser_page
    result = Result.load(project.directory / "runs" / project.latest_run["name"])
    rows = result.get_method_rows("predictions", "cox:last").merge(PATIENTS, on="patient_id")
    threshold = round(rows[scale].quantile(0.4 if scale == "risk" else 0.55), 2)
    flagged_mask, case_mask = rows[scale] >= threshold, rows["outcome"] == 1
    flagged_after_masking = (
        result.get_masked_predictions(result.get_method_rows("masks", "cox:last").query("rate == 0.5"), scale)[0]
        >= threshold
    )
    sentence = (
        f"Of 1,000 patients, {4 * flagged_mask.sum()} are flagged. {4 * (flagged_mask & case_mask).sum()} of them "
        "will have the "
        f"event, and {4 * (~flagged_mask & case_mask).sum()} who will are missed."
    )

    navigate_to(page, "Thresholds")
    select_option(page, "Scale", scale.capitalize())
    fill_input(page, label, f"{unit * threshold:g}")
    fill_input(page, label, "")
    expect(page.get_by_role("spinbutton", name=label)).to_have_value(f"{unit * threshold:g}")
    page.get_by_label("Why this threshold").fill("Capacity")
    page.get_by_label("Who agreed").fill("The team")
    page.get_by_role("button", name="Record the decision").click()
    expect(page.get_by_text("This is the threshold decided")).to_be_visible()
    page.reload()
    expect(page.locator(".sentence")).to_have_text(sentence)
    assert_accessible_layout(page)

    navigate_to(page, "Subgroups")
    expect(page.get_by_text(sentence)).to_be_visible()
    select_option(page, "Divide by", "sex")
    for sex, group_flags in flagged_mask.groupby(rows["sex"]):
        row = page.get_by_role("row").filter(has=page.get_by_role("cell", name=sex, exact=True)).first
        expect(row.get_by_role("cell").nth(3)).to_have_text(str(group_flags.sum()))
    assert_accessible_layout(page)

    navigate_to(page, "Masking")
    page.get_by_role("tab", name="Decisions").click()
    expect(page.get_by_text(sentence)).to_be_visible()
    expect(
        page.get_by_role(
            "cell", name=f"{(flagged_mask & case_mask & ~flagged_after_masking).sum()} of {case_mask.sum()} "
        ).first
    ).to_be_visible()
    expect(page.get_by_role("cell", name=f"{(flagged_mask != flagged_after_masking).sum()} of 250 ")).to_be_visible()
    assert_accessible_layout(page)

    navigate_to(page, "Patients")
    expect(page.get_by_text(f"flags {flagged_mask.sum()} of 250 patients")).to_be_visible()

    navigate_to(page, "Present")
    expect(page.get_by_text(sentence)).to_be_attached()
    assert_accessible_layout(page)


def test_the_decision_form_survives_another_tab_and_downloads_carry_provenance(browser_page, tmp_path):
    page, project = browser_page
    navigate_to(page, "Thresholds")
    other_tab = page.context.new_page()
    other_tab.goto(page.url)
    for current_tab, percent in ((page, "41"), (other_tab, "52")):
        select_option(current_tab, "Scale", "Risk")
        fill_input(current_tab, "Risk, in %", percent)
        current_tab.get_by_label("Why this threshold").fill(f"Reason {percent}")
        current_tab.get_by_label("Who agreed").fill("The team")
    other_tab.get_by_role("button", name="Record the decision").click()
    expect(other_tab.get_by_text("Reason: Reason 52")).to_be_visible()
    other_tab.close()
    project.set(("validation", "seed"), 3)
    page.get_by_role("tab", name="Net benefit").click()
    page.get_by_role("button", name="Back to a risk of at least 41%").click()
    wait_for_script_run(page)
    page.get_by_role("button", name="Record the decision").click()
    expect(page.get_by_text("Reason: Reason 41")).to_be_visible()
    assert [entry["threshold"] for entry in project.get("decisions")[-2:]] == [0.52, 0.41]

    paths = [download_file(page, "ROC curve as SVG", tmp_path)]
    navigate_to(page, "Subgroups")
    paths += [download_file(page, label, tmp_path) for label in ("this chart as SVG", "Table behind")]
    navigate_to(page, "Present")
    paths += [download_file(page, "PowerPoint slides", tmp_path)]
    for path in paths:
        assert re.fullmatch(r"Liver-study_.*logistic.*_risk-from-41pct_OUT-OF-DATE\.\w+", path.name)
    for path in paths[:2]:
        text = "".join(ElementTree.parse(path).getroot().itertext())
        assert "Out of date" in text
        assert "Study: Liver study" in text
        assert "risk ≥ 41%" in text
    assert pd.read_csv(paths[2]).loc[0, ["study", "threshold"]].tolist() == ["Liver study", "risk ≥ 41%"]
    assert "Out of date" in Presentation(paths[3]).slides[0].shapes[-1].text
