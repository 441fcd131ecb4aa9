"""Test the report, the slides and the presentation: their disclosure control, escaping and consistency."""

import base64
import html
import io
import json
import re
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from pptx import Presentation
from python_calamine import CalamineWorkbook
from support.browser import TEST_FLAGS, find_browser
from support.cohorts import BINARY, make_synthetic_cohort, write_study

import ehrlab
from ehrlab.cli import main
from ehrlab.report import explorer_data as slider
from ehrlab.report import manuscript
from ehrlab.report.disclosure.cell_suppression import select_publishable_rows
from ehrlab.report.disclosure.controlled_result import DisclosureControlledResult
from ehrlab.report.disclosure.text_redaction import RARE_PLACEHOLDER, redact_dates
from ehrlab.report.disclosure.threshold_grid import select_threshold_grid
from ehrlab.report.html_report import render_report_html
from ehrlab.report.slides import build_slides
from ehrlab.report.slides.html_renderer import render_presentation_html
from ehrlab.report.slides.model import RESEARCH_USE_NOTICE, Slide, paginate_slides
from ehrlab.report.slides.pptx_renderer import render_slides_pptx
from ehrlab.results.decision import Choice, record_decision
from ehrlab.results.threshold_metrics import compute_threshold_metrics, format_threshold_sentence

COLUMN, LABEL = '=1+1 <b>"x"</b> *y*', "=</script><i>M</i> & %{x}"
REASON = '=SUM(A1) **bold** </script><img src=x> "quoted" $style'
SECRETS = ["ZQX7", "Zebulon", "ONLYHERS", "97.43", "31337", "18.07", "see Dr Who", "extract-", "2011-", "2017-"]


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    """A run whose audit, notes, rules, subgroups and features each quote a value of one patient."""
    rng, size, root = np.random.default_rng(0), 400, tmp_path_factory.mktemp("presenting")
    marker = rng.normal(size=size)
    event = rng.random(size) < 1 / (1 + np.exp(0.8 - 1.8 * marker))
    event[10:14] = True
    ids = np.array([f"ZQX7{index:04}" for index in range(size)])
    visit_dates = np.where(event, np.datetime64("2017-01-01"), np.datetime64("2011-01-01")) + rng.integers(
        300, size=size
    )
    patients = pd.DataFrame(
        {
            "patient_id": ids,
            "seen": visit_dates,
            "age": np.r_[rng.uniform(20, 90, size - 2).round(2), 97.43, 18.07],
            "site": np.where(np.isin(np.arange(size), [10, 11, 12, 13]), "Zebulon", rng.choice(["A", "B"], size)),
            COLUMN: marker.round(3),
            "weight": [*rng.normal(70, 9, size - 2).round(1), 31337, "see Dr Who"],
            "event": event.astype(int),
        }
    )
    patient_indices = np.r_[10:16, 100:300]
    events = pd.DataFrame(
        {
            "patient_id": ids[patient_indices],
            "time": visit_dates[patient_indices] - np.timedelta64(5, "D"),
            "code": ["ONLYHERS"] * 6 + ["common"] * 200,
        }
    )
    events.to_csv(root / "extract-2019-03-04.csv", index=False)
    study = write_study(
        root,
        patients,
        data={"events": ["extract-2019-03-04.csv"]},
        outcome={"event": "event"},
        window={"index": "seen"},
        cohort={
            "exclude": [{"column": "patient_id", "values": [ids[0]]}, {"column": "patient_id", "values": [*ids[20:40]]}]
        },
        masking={"rates": [0.5]},
        methods=[{"name": "cox", "model": "last", "label": LABEL}],
    )
    ehrlab.run(study, out=root / "out")
    return root / "out"


@pytest.fixture(scope="module")
def result(result_directory):
    return record_threshold(ehrlab.Result.load(result_directory), 0.4)


@pytest.fixture(scope="module")
def report(result):
    return render_report_html(result)


@pytest.fixture(scope="module")
def slides(result):
    return render_slides_pptx(result)


def record_threshold(result, threshold, high=None):
    return record_decision(result, Choice(LABEL, "risk", threshold, high), reason=REASON, agreed_by="=The <team>")


def parse_embedded_data(report):
    return json.loads(re.search(r'id="data">(.*?)</script>', report, re.S)[1])


def extract_report_content(report):
    """Return the report's body and embedded data, with Plotly's base64 arrays decoded."""

    def decode_array(json_object):
        return (
            np.frombuffer(base64.b64decode(json_object["bdata"]), json_object["dtype"]).tolist()
            if "bdata" in json_object
            else json_object
        )

    data = json.loads(json.dumps(parse_embedded_data(report)), object_hook=decode_array)
    return report[report.index("<body>") : report.index("<script")] + json.dumps(data)


def iter_xml_parts(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for name in archive.namelist():
            if name.endswith(".xlsx"):
                yield from iter_xml_parts(archive.read(name))
            elif name.endswith(".xml"):
                yield archive.read(name).decode()


def list_shapes(slides):
    return [shape for slide in Presentation(io.BytesIO(slides)).slides for shape in slide.shapes]


def list_slide_texts(slides):
    texts = [shape.text_frame.text for shape in list_shapes(slides) if shape.has_text_frame]
    return texts + [cell.text for shape in list_shapes(slides) if shape.has_table for cell in shape.table.iter_cells()]


def get_slide_titles(result):
    return {scene.topic: scene.title for scene in build_slides(DisclosureControlledResult(result))}


def test_no_id_date_or_value_of_a_patient_is_in_any_document(result, report, slides):
    tables = [result.flow, result.features, *(result.details[name] for name in ("audit", "training", "groupings"))]
    private_text = "".join(table.to_csv() for table in tables) + str(result.notes)
    assert not [secret for secret in SECRETS if secret not in private_text]
    documents = [
        extract_report_content(report),
        render_presentation_html(DisclosureControlledResult(result)),
        *iter_xml_parts(slides),
    ]
    documents += [manuscript.methods_text(result), manuscript.checklist(result).to_csv()]
    for secret in SECRETS:
        pattern = rf"(?<![\d.]){re.escape(secret)}" + r"(?!\d)" * secret.isdigit()
        assert not any(re.search(pattern, text) for text in documents), secret
    risks = result.predictions["risk"][result.predictions["risk"].between(0.01, 0.99)]
    assert not [risk for risk in risks if f"{risk:.12f}"[:11] in documents[0]]
    assert RARE_PLACEHOLDER in report
    assert "come from different times" in report
    for text in (report, documents[1], " ".join(list_slide_texts(slides))):
        assert RESEARCH_USE_NOTICE in text
        assert "come from different times" in text


def test_the_page_the_report_the_slides_and_the_csv_agree(result, report, slides):
    predictions = result.predictions
    flagged, case = predictions["risk"] >= 0.4, predictions["outcome"] == 1
    row, data = compute_threshold_metrics(result, LABEL, "risk", 0.4).iloc[0], parse_embedded_data(report)
    assert row["sensitivity"] == pytest.approx(flagged[case].mean())
    counts = [row[f"{cell}_per"] for cell in ("caught", "missed", "false_alarms", "cleared")]
    explorer_data, files = data["board"], {name: pd.read_csv(io.StringIO(text)) for name, text in data["files"].items()}
    assert explorer_data["thresholds"][explorer_data["start"]] == 0.4
    assert explorer_data["sentences"][explorer_data["start"]] == format_threshold_sentence(row)
    assert format_threshold_sentence(row) in report
    assert (
        format_threshold_sentence(row)
        in list_slide_texts(slides)[
            list_slide_texts(slides).index(get_slide_titles(result)["What the threshold means"]) + 1
        ]
    )
    assert files["what-the-threshold-means"].iloc[:, 1].tolist() == counts
    assert counts in [list(shape.chart.plots[0].series[0].values) for shape in list_shapes(slides) if shape.has_chart]
    exact_rows = files["thresholds"].dropna(subset="sensitivity")
    expected = compute_threshold_metrics(result, LABEL, "risk", exact_rows["threshold"])
    assert len(exact_rows) > 5
    assert np.allclose(exact_rows[expected.columns], expected)
    assert files["metrics"]["value"].tolist() == pytest.approx(result.table("metrics")["value"].tolist())


def test_user_text_is_escaped_in_html_and_in_embedded_json(result, report):
    embedded_json = re.search(r'id="data">(.*?)</script>', report, re.S)[1]
    assert "<" not in embedded_json
    assert json.loads(embedded_json)["board"]["name"] == LABEL
    for document in (
        report[report.index("<body>") : report.index("<script")],
        render_presentation_html(DisclosureControlledResult(result)),
    ):
        for user_text in (COLUMN, LABEL, REASON):
            assert user_text not in document
            assert user_text in html.unescape(document)


def test_user_text_is_literal_in_the_slides_and_their_workbooks(slides):
    assert {REASON, LABEL, "=The <team>"} <= set(list_slide_texts(slides))
    labels = []
    for chart in (shape.chart for shape in list_shapes(slides) if shape.has_chart):
        workbook, series = chart.part.chart_workbook.xlsx_part.blob, chart.plots[0].series[0]
        rows = (
            CalamineWorkbook.from_filelike(io.BytesIO(workbook))
            .get_sheet_by_index(0, load_merged_cells=False)
            .to_python()
        )
        assert not any("<f>" in xml_part for xml_part in iter_xml_parts(workbook))
        assert [row[1] for row in rows[: len(series.values) + 1]] == [series.name, *series.values]
        labels += [cell for row in rows for cell in row]
    assert {COLUMN, LABEL} <= set(labels)


def test_the_report_works_offline_and_shows_users_text_as_typed(result, report, tmp_path):
    (tmp_path / "report.html").write_text(report, encoding="utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_browser(), args=TEST_FLAGS)
        page, errors = browser.new_context(offline=True).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith("http") and errors.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        explorer_data = parse_embedded_data(report)["board"]
        page.get_by_role("slider").press("ArrowRight")
        expected_row = compute_threshold_metrics(
            result, LABEL, "risk", explorer_data["thresholds"][explorer_data["start"] + 1]
        ).iloc[0]
        expect(page.locator(".sentence")).to_have_text(format_threshold_sentence(expected_row))
        expect(page.get_by_role("cell", name=REASON, exact=True)).to_have_count(2)
        expect(page.locator("#what-drives-it .ytick").first).to_have_text(COLUMN)
        expect(page.locator("#roc .legendtext").first).to_have_text(LABEL)
        downloads = {}
        for file_format in ("SVG", "PNG", "CSV"):
            with page.expect_download() as download:
                page.get_by_role("button", name=f"Download what-drives-it as {file_format}").click()
            downloads[file_format] = download.value.path().read_bytes()
        assert downloads["PNG"].startswith(b"\x89PNG")
        assert COLUMN in html.unescape(downloads["SVG"].decode())
        assert pd.read_csv(io.BytesIO(downloads["CSV"])).iloc[0, 0] == f"'{COLUMN}"
        assert not errors
        browser.close()


@pytest.mark.parametrize("seed", range(20))
def test_grid_intervals_meet_the_minimum_and_exact_thresholds_have_no_small_cell(seed):
    rng = np.random.default_rng(seed)
    size, minimum_count = rng.choice([30, 200, 3000]), rng.choice([3, 11, 25])
    risk = rng.beta(1, rng.choice([2, 30]), size).round(rng.choice([1, 9]))
    case, known_mask = rng.random(size) < risk, rng.random(size) < 0.9
    rows = pd.DataFrame(
        {"risk": risk, "outcome": case * 1.0, "weight": known_mask * rng.uniform(1, 2, size), "repeat": 0}
    )
    thresholds, exact_mask = select_threshold_grid(rows, "risk", minimum_count)
    interval_indices = np.searchsorted(thresholds, risk, side="right")
    assert (
        not len(thresholds)
        or np.bincount(interval_indices[known_mask], minlength=len(thresholds) + 1).min() >= minimum_count
    )
    for threshold, is_exact in zip(thresholds, exact_mask, strict=True):
        cells = np.bincount((2 * case + (risk >= threshold))[known_mask])
        assert is_exact == (cells[cells > 0].min() >= minimum_count)


def test_grid_intervals_of_a_large_cohort_meet_the_minimum_in_both_classes():
    risk = np.random.default_rng(0).beta(1, 6, 3000)
    case = np.random.default_rng(1).random(3000) < risk
    thresholds, exact_mask = select_threshold_grid(
        pd.DataFrame({"risk": risk, "outcome": case * 1.0, "weight": 1.0, "repeat": 0}), "risk", 11
    )
    cells = np.bincount(2 * np.searchsorted(thresholds, risk, side="right") + case, minlength=2 * len(thresholds) + 2)
    assert len(thresholds) > 15
    assert exact_mask.all()
    assert cells.min() >= 11
    assert thresholds.tolist() == [float(f"{threshold:.2g}") for threshold in thresholds]


@pytest.mark.parametrize("seed", range(30))
def test_suppressed_rows_sum_to_no_small_count(seed):
    cells = np.random.default_rng(seed).choice([0, 1, 4, 10, 11, 12, 40, 300], (seed % 6 + 1, 2))
    publish_mask = select_publishable_rows(cells, 11)
    published_counts = [*cells[publish_mask].ravel(), *cells[~publish_mask].sum(axis=0)]
    assert not publish_mask.any() or not [count for count in published_counts if 0 < count < 11]
    assert publish_mask.all() == (not ((cells > 0) & (cells < 11)).any())


def test_ranges_contain_the_exact_metrics_and_are_equal_for_all_small_counts(result):
    event_risks = np.sort(result.predictions.query("outcome == 1")["risk"])
    displayed_counts = []
    for false_negative_count in (2, 9):
        decision = record_threshold(
            result, threshold := event_risks[false_negative_count - 1 : false_negative_count + 1].mean()
        )
        aggregates, expected = (
            DisclosureControlledResult(decision),
            compute_threshold_metrics(result, LABEL, "risk", threshold).iloc[0],
        )
        row, explorer_data = aggregates.threshold_tables.selected_row, slider.build_controlled_explorer_data(aggregates)
        for name in ("sensitivity", "specificity", "precision", "flagged", "missed_per", "false_alarms_per"):
            assert name not in row
            assert row[f"{name}_least"] - 1e-9 <= expected[name] <= row[f"{name}_most"] + 1e-9
        assert explorer_data["thresholds"][explorer_data["start"]] == threshold
        assert f"{expected['sensitivity']:.4f}"[:5] not in json.dumps(explorer_data["charts"][1:3])
        assert (
            slider.build_explorer_table(aggregates)
            .set_index("threshold")
            .loc[threshold, list(expected.index[1:])]
            .count()
            == 1
        )
        displayed_counts.append(
            (
                explorer_data["cells"]["missed"]["counts"][explorer_data["start"]],
                explorer_data["cells"]["caught"]["upto"][explorer_data["start"]],
            )
        )
    assert displayed_counts[0] == displayed_counts[1]


def test_small_counts_are_merged_or_suppressed_with_their_complements(result):
    aggregates = DisclosureControlledResult(result)
    assert aggregates.flow["Patients"].tolist() == ["400", "21", "379"]
    # otherwise the total minus sites A and B would reveal the third site's four patients
    assert len(aggregates.subgroups["site"]) == 1
    assert aggregates.subgroups["age"]["Subgroup"].str.contains("about").all()
    lenient = DisclosureControlledResult(result.replace_report_settings({"minimum_count": 4}))
    assert "Zebulon" in lenient.subgroups["site"]["Subgroup"].tolist()


def test_slide_titles_reflect_a_poor_model_and_an_outdated_decision(result):
    assert "data need checking" in get_slide_titles(result)["The question"]
    assert "40%" in get_slide_titles(result)["The decision"]
    assert "With 50% of the data hidden" in get_slide_titles(result)["Missing data"]
    assert "Low, medium and high" in get_slide_titles(record_threshold(result, 0.3, 0.6))
    chance_metrics = result.metrics.assign(low=0.45)
    stale = replace(result, metrics=chance_metrics, inputs={"patients.csv": "0" * 64})
    titles = get_slide_titles(stale)
    assert "not clearly better than chance" in titles["The question"]
    assert "coin toss" in titles["How good the model is"]
    assert "outdated" in titles["The decision"]
    assert "an example threshold" in titles["What the threshold means"]
    assert "Outdated. The data have changed" in render_report_html(stale)


def test_a_small_case_control_sample_reports_no_risks_and_no_small_counts(tmp_path):
    sections = {"masking": {"rates": []}, "methods": [{"name": "cox", "model": "last"}]}
    result = ehrlab.run(
        write_study(
            tmp_path, make_synthetic_cohort(70)[0], None, BINARY, outcome={"design": "case-control"}, **sections
        )
    )
    titles = get_slide_titles(result)
    assert "What a risk means" not in titles
    assert "of cases" in titles["What the threshold means"]
    assert "was not tested" in titles["Missing data"]
    strict = result.replace_report_settings({"minimum_count": 40})
    report, events = render_report_html(strict), int(result.predictions["outcome"].sum())
    assert parse_embedded_data(report)["board"] is None
    assert "AUPRC" not in extract_report_content(report)
    assert not re.search(rf"\b{events} (events|were|had)", report)
    assert "This sample is very small" in report
    assert "This sample is very small" in " ".join(list_slide_texts(render_slides_pptx(strict)))


def test_pagination_keeps_every_row_of_a_long_table():
    table = pd.DataFrame({"Finding": [f"{index} {'word ' * 50}end" for index in range(9)]})
    pages = list(paginate_slides([Slide("Audit", "Title", [], table)]))
    assert len(pages) > 1
    assert pd.concat(page.exhibit for page in pages).equals(table)


@pytest.mark.parametrize("date", ["2019-03-04", "4/3/2019", "04.03.2019", "4 Mar 2019", "March 4, 2019", "20190304"])
def test_dates_are_redacted_from_labels(date):
    assert redact_dates(f"batch {date}, 250.00") == "batch (a date), 250.00"


def test_present_command_writes_both_documents_and_rejects_a_minimum_count_of_one(result_directory, tmp_path, capsys):
    assert main(["present", str(result_directory), "--out", str(tmp_path / "talk"), "--minimum-count", "1"]) == 2
    assert "minimum_count" in capsys.readouterr().err
    assert not (tmp_path / "talk").exists()
    assert main(["present", str(result_directory), "--out", str(tmp_path / "talk"), "--minimum-count", "20"]) == 0
    assert "fewer than 20 patients" in (tmp_path / "talk/report.html").read_text(encoding="utf-8")
    assert "fewer than 20 patients" in " ".join(list_slide_texts((tmp_path / "talk/slides.pptx").read_bytes()))
