"""End-to-end browser tests of the dashboard."""

import codecs
import http.client
import re
import zipfile
from urllib.parse import urlsplit
from xml.etree import ElementTree

import pandas as pd
import pytest
from playwright.sync_api import expect
from support import markup_injection
from support.browser import (
    RUN_TIMEOUT_MS,
    fill_input,
    navigate_to,
    open_browser_page,
    run_server,
    save_download,
    select_option,
    upload_files,
    wait_for_script_run,
)
from support.cohorts import make_synthetic_cohort

from ehrlab.cli import main
from ehrlab.dashboard.server.authentication import SECRET_COOKIE_NAME
from ehrlab.dashboard.workspace.projects import Workspace

# If rendered as Markdown or HTML, this requests the loopback discard port, which open_browser_page reports.
MARKUP_COLUMN_NAME = "![a](http://127.0.0.1:9/x) <b>a*b*c</b> >= :smile:"


@pytest.fixture(scope="module")
def home_directory(tmp_path_factory):
    return str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def base_url(home_directory, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EHRLAB_HOME", home_directory)
        with run_server(cwd=tmp_path_factory.mktemp("elsewhere")) as server_url:
            yield server_url


def test_from_upload_to_shap(base_url, tmp_path):
    patients, events = make_synthetic_cohort(200)
    patients.rename(columns={"patient_id": "MRN", "age": MARKUP_COLUMN_NAME}).to_csv(
        tmp_path / "people.csv", index=False, sep=";"
    )
    lab_mask = events["domain"] == "lab"
    events[lab_mask].drop(columns="domain").set_axis(["MRN", "Day", "Test", "Result"], axis=1).to_csv(
        tmp_path / "labs.csv", index=False
    )
    events[~lab_mask].to_csv(tmp_path / "codes.csv", index=False)
    (tmp_path / "empty.csv").touch()

    with open_browser_page(base_url) as page:
        upload_files(page, "Patient table", tmp_path / "people.csv")
        upload_files(page, "event files", tmp_path / "labs.csv", tmp_path / "codes.csv")
        upload_files(page, "Replace the patient table", tmp_path / "empty.csv")
        expect(page.get_by_text("empty.csv is empty")).to_be_visible()
        expect(page.get_by_test_id("stMetric").filter(has_text="Records")).to_contain_text(f"{len(events):,}")

        navigate_to(page, "Study")
        expect(page.get_by_text("choose the time of prediction and the horizon")).to_be_visible()
        for tab_label in ("Validation", "Outcome and time"):  # unmounted controls must keep their values
            page.get_by_role("tab", name=tab_label).click()
            wait_for_script_run(page)
        expect(page.get_by_role("combobox", name="Outcome column")).to_have_value("event")
        fill_input(page, "Horizon (days)", "60")
        fill_input(page, "Time of prediction (index)", "-1")
        expect(page.get_by_text("The window holds no records")).to_be_visible()
        fill_input(page, "Time of prediction (index)", "100")
        page.reload()
        case_count = ((patients["event"] == 1) & (patients["time"] <= 160)).sum()
        expect(page.get_by_test_id("stMetric").filter(has_text="Had the event")).to_contain_text(str(case_count))

        navigate_to(page, "Methods")
        save_download(page, "Download study.toml", tmp_path / "study.toml")
        page.get_by_role("button", name="Run the study").click()
        expect(page.get_by_role("button", name="Cancel")).to_be_visible()
        page.reload()
        expect(page.get_by_text("ROC curves")).to_be_visible(timeout=RUN_TIMEOUT_MS)
        expect(page.locator(".st-key-risk-groups .scatterlayer")).to_be_visible()
        dashboard_metrics = pd.read_csv(save_download(page, "metrics.csv", tmp_path / "from page.csv"))

        navigate_to(page, "Thresholds")
        page.get_by_role("slider").press("Home")
        expect(page.locator("[data-rate=Sensitivity]")).to_have_text("100.0%")
        expect(page.get_by_label("Risk, in %")).to_have_value("0")

        select_option(page, "Method", "Progressive forest")
        navigate_to(page, "Subgroups")
        expect(page.get_by_role("combobox", name="Method")).to_have_value("Progressive forest")
        expect(page.get_by_test_id("stSliderThumbValue")).to_have_text("0%")

        navigate_to(page, "Masking")
        select_option(page, "Shares to hide", "85%")
        page.get_by_role("button", name="Update").click()
        expect(page.get_by_test_id("stPlotlyChart").first).to_contain_text("80%", timeout=RUN_TIMEOUT_MS)

        navigate_to(page, "Explain")
        for method in ("Patient similarity", "Repeated-measures Cox", "Progressive forest", "Binary-feature forest"):
            select_option(page, "Method", method)
            expect(page.locator(".st-key-beeswarm .point").first).to_be_attached()
        expect(page.locator(".st-key-importance")).to_contain_text(">= :smile:")
        for name, chart in (("One feature", "dependence"), ("One patient", "waterfall")):
            page.get_by_role("tab", name=name).click()
            expect(page.locator(f".st-key-{chart} .point").first).to_be_attached()
        page.get_by_role("tab", name="Top features").click()
        expect(page.locator(".text-table")).to_contain_text(MARKUP_COLUMN_NAME)

    assert main(["run", str(tmp_path / "study.toml"), "--out", str(tmp_path / "out")]) == 0
    pd.testing.assert_frame_equal(dashboard_metrics, pd.read_csv(tmp_path / "out/metrics.csv"), check_exact=True)


def test_user_text_is_escaped_on_every_page_and_in_downloads(base_url, home_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("EHRLAB_HOME", home_directory)
    names_by_marker = {
        re.search("Zq.", name)[0]: "".join(name.split()) for name in markup_injection.MARKUP_NAMES.values()
    }
    tabs_by_page = {
        "Data": [],
        "Study": ["Existing scores", "Missing values"],
        "Methods": [],
        "Performance": [],
        "Subgroups": [],
        "Masking": ["What each domain is worth"],
        "Patients": [],
        "Approaches": ["The measurements"],
        "Explain": ["One patient", "Top features", "Ratios", "All patients"],
    }
    seen_markers = set()
    with open_browser_page(base_url) as page:
        (cookie,) = (cookie["value"] for cookie in page.context.cookies() if cookie["name"] == SECRET_COOKIE_NAME)
        project = markup_injection.create_markup_project(Workspace.from_secret(cookie), tmp_path)
        page.goto(f"{base_url}/?study={project.directory.name}")
        for name, tab_labels in tabs_by_page.items():
            for tab_label in (None, *tab_labels):
                page.get_by_role("tab", name=tab_label).click() if tab_label else navigate_to(page, name)
                wait_for_script_run(page)
                for chart in page.get_by_test_id("stPlotlyChart").all():
                    chart.locator(".main-svg").first.wait_for()
                text = "".join(page.get_by_test_id("stApp").text_content().split())
                text = text.replace("Zqcpsis", "")  # widget labels keep only alphanumeric characters
                seen_markers |= set(re.findall("Zq.", text))
                altered = [
                    marker
                    for marker, literal_name in names_by_marker.items()
                    if text.count(marker) != text.count(literal_name)
                ]
                assert not altered, (
                    name,
                    tab_label,
                    [re.findall(f".{{0,9}}{marker}.{{0,30}}", text) for marker in altered],
                )
                links = page.get_by_role("button", name="Download this chart as SVG")
                assert links.count() == page.get_by_test_id("stPlotlyChart").count()

        chart = page.locator(".st-key-figure-importance")
        svg, png, csv = (
            save_download(page, label, tmp_path / label, chart) for label in ("SVG", "PNG", "Table behind")
        )
    assert seen_markers >= set(names_by_marker) - {"Zqa", "Zqb"}
    assert names_by_marker["Zq5"] in "".join("".join(ElementTree.parse(svg).getroot().itertext()).split())
    assert png.read_bytes().startswith(b"\x89PNG")
    assert png.stat().st_size > 10_000
    assert csv.read_bytes().startswith(codecs.BOM_UTF8)
    assert f"'{markup_injection.MARKUP_NAMES['bmi']}" in pd.read_csv(csv)["feature"].tolist()


def test_a_demo_run_survives_a_change_of_page_can_be_cancelled_and_is_private(base_url, tmp_path):
    with open_browser_page(base_url) as page:
        page.get_by_role("button", name="Run the kidney demo").click()
        expect(page.get_by_role("button", name="Cancel")).to_be_visible()
        page.get_by_test_id("stSidebarNav").get_by_text("Explain").click()
        expect(page.get_by_role("heading", name="Explain")).to_be_visible()
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_text("The run was cancelled")).to_be_visible()
        expect(page.get_by_text("There are no results yet")).to_be_visible()

        other_user_page = page.context.browser.new_page()
        other_user_page.goto(f"{base_url}/study")
        expect(other_user_page.get_by_text("There is no cohort yet")).to_be_visible()

        page.get_by_role("button", name="Manage").click()
        with page.expect_download() as download:
            page.get_by_role("button", name="Export").click()
        assert [client.request.get(download.value.url).status for client in (page, other_user_page)] == [200, 403]
        download.value.save_as(tmp_path / "kidney.zip")
        page.get_by_role("button", name="Delete").click()
        page.get_by_role("button", name="Delete for good").click()
        expect(page.get_by_text("There are no studies here yet")).to_be_visible()
        upload_files(page, "An exported study", tmp_path / "kidney.zip")
        expect(page.get_by_text("Synthetic kidney cohort was imported")).to_be_visible()
        page.get_by_role("button", name="New").click()
        expect(page.get_by_role("button", name="Run the PBC demo")).to_be_visible()


@pytest.mark.parametrize(
    ("headers", "status"),
    [({}, 200), ({"Host": "elsewhere.example"}, 400), ({"Origin": "http://elsewhere.example"}, 403)],
)
def test_the_server_rejects_a_foreign_host_or_origin(base_url, headers, status):
    connection = http.client.HTTPConnection(urlsplit(base_url).netloc)
    connection.request("GET", "/", headers=headers)
    assert connection.getresponse().status == status


def test_an_omop_zip_reaches_a_roc_curve_with_an_outcome_from_the_code_browser(base_url, tmp_path):
    patients, events = make_synthetic_cohort(150)
    start, person_ids = pd.Timestamp("2020-01-01"), patients.reset_index().set_index("patient_id")["index"] + 1

    def to_dates(days):
        return (start + pd.to_timedelta(days, "D")).dt.date

    marker, cases = events.query("code == 'marker'"), patients.query("event == 1")
    tables = {
        "PERSON": {
            "person_id": person_ids,
            "gender_concept_id": 8507,
            "year_of_birth": (2020 - patients["age"].astype(int)).to_numpy(),
        },
        "OBSERVATION_PERIOD": {
            "person_id": person_ids.to_numpy(),
            "observation_period_start_date": start.date(),
            "observation_period_end_date": to_dates(patients["time"]),
        },
        "MEASUREMENT": {
            "person_id": marker["patient_id"].map(person_ids),
            "measurement_concept_id": 11,
            "measurement_date": to_dates(marker["time"]),
            "value_as_number": marker["value"],
        },
        "CONDITION_OCCURRENCE": {
            "person_id": cases["patient_id"].map(person_ids),
            "condition_concept_id": 22,
            "condition_start_date": to_dates(cases["time"]),
        },
        "CONCEPT": {"concept_id": [11, 22], "concept_name": ["Serum marker", "Kidney failure"]},
    }
    with zipfile.ZipFile(tmp_path / "extract.zip", "w") as archive:
        for name, columns in tables.items():
            archive.writestr(f"{name}.csv", pd.DataFrame(columns).to_csv(index=False))

    with open_browser_page(base_url) as page:
        upload_files(page, "Patient table", tmp_path / "extract.zip")
        navigate_to(page, "Study")
        page.get_by_text("A new diagnosis or result").click()
        wait_for_script_run(page)
        select_option(page, "The outcome is the first record of", f"Kidney failure · {len(cases)} patients")
        fill_input(page, "Time of prediction (index)", "2020-04-10")
        fill_input(page, "Horizon (days)", "60")
        expect(page.get_by_test_id("stMetric").filter(has_text="Had the event")).to_contain_text(
            str((cases["time"] <= 160).sum())
        )
        for name in (
            "Who is in",
            "Codes",
            "Sampling and matching",
            "Validation",
            "Subpopulations",
            "Table 1",
            "Missing values",
            "Timelines",
            "Enough events?",
        ):
            page.get_by_role("tab", name=name).click()
            wait_for_script_run(page)
        expect(page.get_by_text("A regression on 3 predictors needs about")).to_be_visible()
        navigate_to(page, "Methods")
        page.get_by_role("button", name="Run the study").click()
        # Four methods, the baseline and the diagonal.
        expect(page.locator(".st-key-roc .scatterlayer .trace")).to_have_count(4 + 2, timeout=RUN_TIMEOUT_MS)
        expect(page.get_by_text('with the outcome "Kidney failure"')).to_be_visible()
        navigate_to(page, "Explain")
        expect(page.locator(".st-key-importance")).to_contain_text("Serum marker")
