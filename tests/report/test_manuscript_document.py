"""Test manuscript.docx: its numbers against the run's CSV files, its claims, its disclosure control and its markup."""

import io
import re
import zipfile
from dataclasses import replace
from functools import cache
from itertools import pairwise

import docx
import numpy as np
import pandas as pd
import pytest
from docx.table import Table
from PIL import Image
from pptx import Presentation
from support.cohorts import SURVIVAL, make_synthetic_cohort, write_study
from support.designs import DESIGNS, run_design
from support.libreoffice import render_page_texts
from support.markup_injection import MARKUP_NAMES

import ehrlab
from ehrlab.cli import main
from ehrlab.report import manuscript
from ehrlab.report.disclosure.controlled_result import DisclosureControlledResult
from ehrlab.report.manuscript.document import abstract, results_section
from ehrlab.report.manuscript.document.findings import Findings
from ehrlab.report.manuscript.document.references import REFERENCES
from ehrlab.report.manuscript.document.word_tables import compute_column_widths
from ehrlab.report.manuscript.sections import Citation, SectionId
from ehrlab.report.slides.pptx_renderer import render_slides_pptx
from ehrlab.results.decision import Choice, record_decision
from ehrlab.results.summary import get_display_names

METRIC_COLUMNS = {
    "AUROC": "auroc",
    "AUPRC": "auprc",
    "Harrell's C": "c_index",
    "Uno's C": "uno_c",
    "C within sets": "c_within_sets",
    "Brier score": "brier",
    "Calibration slope": "calibration_slope",
    "Observed / expected": "observed_expected",
    "ICI": "ici",
    "Hazard slope": "hazard_slope",
    "E50": "e50",
    "E90": "e90",
}
NUMBER = r"[-+−]?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?"


class ParsedManuscript:
    """A .docx file's paragraphs as (style, text), and its tables by caption."""

    def __init__(self, content):
        self.content, self.document = content, docx.Document(io.BytesIO(content))
        self.paragraphs, self.tables = [], {}
        for item in self.document.iter_inner_content():
            if isinstance(item, Table):
                header, *rows = ([read_text(cell._tc) for cell in row.cells] for row in item.rows)
                self.tables[self.paragraphs[-1][1]] = pd.DataFrame(rows, columns=header)
            else:
                self.paragraphs.append((item.style.name, read_text(item._p)))
        self.text = "\n".join(text for _, text in self.paragraphs)

    def list_texts(self, *styles):
        return [text for style, text in self.paragraphs if style in styles]

    def find_tables(self, pattern):
        return [table for caption, table in self.tables.items() if re.search(pattern, caption)]

    def get_abstract_part(self, lead_in):
        return next(text for _, text in self.paragraphs if text.startswith(lead_in))

    def read_parts(self):
        """Return the text of every part of the archive. That of an image is its metadata."""
        with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
            return {
                name: str(Image.open(archive.open(name)).info) if name.endswith(".png") else archive.read(name).decode()
                for name in archive.namelist()
            }


def read_text(element):
    return "".join(element.xpath(".//w:t/text()")).replace("\xa0", " ")


def parse_numbers(text):
    return [float(number.replace("−", "-").replace(",", "")) for number in re.findall(NUMBER, text)]


def is_rounded(text, expected):
    """Whether the numbers in ``text`` are ``expected``, each rounded to the decimals that it shows."""
    tolerances = [0.5001 * 10.0 ** -len(number.partition(".")[2]) for number in re.findall(NUMBER, text)]
    return len(tolerances) == len(expected) and (np.abs(np.subtract(parse_numbers(text), expected)) <= tolerances).all()


@cache
def read_manuscript(design):
    return ParsedManuscript(manuscript.render_manuscript_docx(run_design(design)))


def read_output(design, *names):
    paths = [run_design(design).study.directory / "out" / f"{name}.csv" for name in names]
    return pd.concat(pd.read_csv(path) for path in paths if path.exists())


def list_wrong_cells(design, tables, metrics):
    """List the cells of performance ``tables`` that differ from the rows of ``metrics``."""
    keys = {name: key for key, name in get_display_names(run_design(design).study).items()}
    expected = metrics.set_index(["method", "metric"]).sort_index()[["value", "low", "high"]]
    cells = pd.concat(table.melt("Model") for table in tables).query("value != '–'")
    assert "AUROC" in set(cells["variable"])
    return [
        (name, column, text)
        for name, column, text in cells.to_numpy()
        if not is_rounded(text, expected.loc[(keys[name], METRIC_COLUMNS[column])].tolist())
    ]


@pytest.mark.parametrize("design", DESIGNS)
def test_performance_tables_match_the_metrics_files(design):
    tables = read_manuscript(design).find_tables(r"\. (Discrimination|Calibration).* in (?!the external)")
    assert list_wrong_cells(design, tables, read_output(design, "metrics", "comparator_metrics")) == []


def test_external_tables_match_the_external_metrics_file():
    tables = read_manuscript("external").find_tables(r"\. (Discrimination|Calibration).* in the external")
    assert len(tables) == 3
    assert list_wrong_cells("external", tables, read_output("external", "external_metrics")) == []


@pytest.mark.parametrize("design", DESIGNS)
def test_abstract_matches_the_predictions_and_metrics_files(design):
    text, predictions = read_manuscript(design).get_abstract_part("Results."), read_output(design, "predictions")
    outcomes = predictions.groupby("patient_id")["outcome"].max()
    best = read_output(design, "metrics").query("metric == 'auroc'").nlargest(1, "value").iloc[0]
    pattern = r"(\d+) (?:patients|rows)(?: from \d+ people| in the test set|, with \d+ predictions)?; (\d+) "
    patient_count, event_count = re.search(pattern, text).groups()
    name, estimate = re.search(r"“([^”]+)” had an AUROC of (.+?\))", text.replace("95% CI ", "")).groups()
    assert (int(patient_count), int(event_count)) == (len(outcomes), outcomes.sum())
    assert name == get_display_names(run_design(design).study)[best["method"]]
    assert is_rounded(estimate, best[["value", "low", "high"]].tolist())


def test_a_single_published_model_is_not_said_to_be_selected():
    assert "selected" not in read_manuscript("published").get_abstract_part("Results.")


@pytest.mark.parametrize("design", DESIGNS)
def test_threshold_table_matches_the_predictions(design):
    caption, table = next(item for item in read_manuscript(design).tables.items() if "Classification" in item[0])
    keys = {name: key for key, name in get_display_names(run_design(design).study).items()}
    rows = run_design(design).predictions.query("weight > 0")  # predictions.csv lacks the censoring weights
    rows, title = rows[rows["method"] == keys[re.search("“(.+)”", caption)[1]]], table.columns[1]
    is_flagged = rows[title.split()[0].lower()] >= parse_numbers(title)[0] / (100 if "%" in title else 1)
    for label, rate_name in ((1, "Sensitivity"), (0, "Specificity")):
        class_mask, text = rows["outcome"] == label, table.set_index("Measure").loc[rate_name, title]
        expected = 100 * np.average(is_flagged[class_mask] == label, weights=rows["weight"][class_mask])
        values = parse_numbers(text)
        low, high = (values[0], values[0]) if "(" in text else (values[0], values[-1])  # an estimate, or a range
        assert low - 0.051 <= expected <= high + 0.051


@pytest.mark.parametrize("design", ["external", "leave-one-out"])
def test_coefficients_match_the_coefficients_file(design):
    (table,) = read_manuscript(design).find_tables("coefficients")
    expected = read_output(design, "coefficients").query("term != '(intercept)'")
    texts = table.set_index("Term")["Coefficient"][expected["term"]]
    assert [parse_numbers(text)[0] for text in texts] == pytest.approx(expected["coefficient"].tolist(), rel=1e-5)


def test_table_one_matches_both_cohorts_files():
    directory, (table,) = run_design("external").study.directory, read_manuscript("external").find_tables("Table 1\\.")
    cells = table.set_index("Characteristic")
    for column, name in ((cells.columns[0], "patients.csv"), (cells.columns[-1], "second.csv")):
        patients = pd.read_csv(directory / name)
        assert parse_numbers(column) == [len(patients)]
        assert is_rounded(cells.loc["treated", column], [patients["treated"].sum(), 100 * patients["treated"].mean()])
        assert is_rounded(cells.loc["age", column], patients["age"].quantile([0.5, 0.25, 0.75]))


@pytest.mark.parametrize("design", DESIGNS)
def test_no_part_of_the_archive_has_an_id_or_a_path(design):
    pattern = rf"\bp\d{{4}}\b|{re.escape(run_design(design).study.directory.name)}|python-docx"
    assert [name for name, text in read_manuscript(design).read_parts().items() if re.search(pattern, text)] == []


@pytest.mark.parametrize("design", DESIGNS)
def test_references_are_numbered_in_order_of_citation_and_all_cited(design):
    parsed = read_manuscript(design)
    runs = parsed.document.element.xpath("//w:r[w:rPr/w:rStyle/@w:val='Citation']/w:t/text()")
    cited = list(dict.fromkeys(int(number) for run in runs for number in run.split(",")))
    assert cited == [int(text.partition(".")[0]) for text in parsed.list_texts("Bibliography")]


@pytest.mark.parametrize("design", DESIGNS)
def test_each_table_and_figure_is_referred_to_once_in_order(design):
    body = read_manuscript(design).document.element
    targets = [field.split()[1] for field in body.xpath("//w:fldSimple/@w:instr") if field.startswith("REF")]
    assert targets == body.xpath("//w:bookmarkStart/@w:name")


@pytest.mark.parametrize("design", DESIGNS)
def test_document_has_every_section_that_the_checklist_names(design):
    parsed = read_manuscript(design)
    named = " ".join(parsed.find_tables("TRIPOD")[0]["Manuscript section"])
    headings = {SectionId.TITLE, *parsed.list_texts("Heading 1", "Heading 2")}
    assert {section for section in SectionId if section in named} - headings == set()


def test_every_citation_has_a_reference():
    assert set(REFERENCES) == set(Citation)


def test_references_are_only_those_of_the_methods_used():
    assert REFERENCES[Citation.RANDOM_FOREST] in read_manuscript("cohort").text
    assert REFERENCES[Citation.RANDOM_FOREST] not in read_manuscript("external").text
    assert REFERENCES[Citation.COX] not in read_manuscript("flat").text


def test_cohort_has_all_six_figures_at_print_resolution():
    parsed = read_manuscript("cohort")
    subjects = ["Flow", "Receiver operating", "Calibration", "Decision curves", "SHAP", "Performance with data masked"]
    images = [Image.open(io.BytesIO(part.blob)) for part in parsed.document.part.package.image_parts]
    resolutions = [
        image.width / shape.width.inches for image, shape in zip(images, parsed.document.inline_shapes, strict=True)
    ]
    for number, (subject, caption) in enumerate(zip(subjects, parsed.list_texts("Caption"), strict=True), 1):
        assert caption.startswith(f"Figure {number}. {subject}")
    assert resolutions == pytest.approx([300] * 6, abs=1)


def test_tables_have_a_style_and_a_repeated_header_row():
    document = read_manuscript("cohort").document
    assert {table.style.name for table in document.tables} == {"Journal Table"}
    assert len(document.element.xpath("//w:tbl/w:tr[1]/w:trPr/w:tblHeader")) == len(document.tables)


def test_every_style_in_use_is_defined():
    document = read_manuscript("cohort").document
    used = set(document.element.xpath("//w:pStyle/@w:val | //w:rStyle/@w:val | //w:tblStyle/@w:val"))
    assert used <= {style.style_id for style in document.styles}


def test_ethics_and_funding_are_highlighted_gaps():
    paragraphs = read_manuscript("flat").document.paragraphs
    declarations = [paragraph for paragraph in paragraphs if paragraph.text.startswith(("Ethics.", "Funding."))]
    assert [[run.style.name for run in item.runs] for item in declarations] == [["Strong", "Author Gap"]] * 2


def test_best_of_several_methods_is_called_optimistic():
    assert "highest AUROC of 7 models in these same data" in read_manuscript("cohort").get_abstract_part("Results.")
    assert "highest AUROC" not in read_manuscript("external").get_abstract_part("Results.")


def test_matched_design_reports_no_risk():
    parsed = read_manuscript("matched")
    assert [text for text in parsed.list_texts("Caption", "Table Caption") if re.search("Calibr|Decision", text)] == []
    assert "Positive predictive value" not in set(parsed.find_tables("Classification")[0]["Measure"])


def test_validation_without_development_claims_none():
    parsed = read_manuscript("published")
    assert parsed.list_texts("Title")[0].startswith("Validation of an existing score")
    assert "was selected" not in parsed.get_abstract_part("Results.")
    assert "develop" not in " ".join(map(parsed.get_abstract_part, ("Objective.", "Methods.", "Conclusions.")))


@pytest.mark.parametrize(
    ("metric", "interval", "expected"),
    [
        ("auroc", (0.49, 0.9), "was not shown to discriminate better than chance"),
        ("auroc", (0.51, 0.9), "” discriminated better than chance."),
        ("observed_expected", (1.01, 1.4), "too low on average"),
        ("observed_expected", (0.6, 0.99), "too high on average"),
        ("calibration_slope", (0.4, 0.99), "too extreme"),
        ("calibration_slope", (1.01, 1.5), "too close to the average"),
        ("calibration_slope", (1.01, 1.08), "slightly too close to the average"),
    ],
)
def test_conclusion_follows_the_interval(metric, interval, expected):
    result = run_design("flat")
    intervals = {
        "auroc": (0.6, 0.8),
        "observed_expected": (0.9, 1.1),
        "calibration_slope": (0.9, 1.1),
        metric: interval,
    }
    metrics = result.metrics.copy()
    for name, (low, high) in intervals.items():
        metrics.loc[metrics["metric"] == name, ["value", "low", "high"]] = (low + high) / 2, low, high
    findings = Findings(DisclosureControlledResult(replace(result, metrics=metrics)), "patient")
    assert expected in abstract.list_conclusions(findings)[0]


def test_comparison_matches_the_differences_file():
    findings = Findings(DisclosureControlledResult(run_design("external")), "patient")
    row = read_output("external", "differences").query("metric == 'auroc'").iloc[0]
    text = findings.describe_comparison().rpartition("”")[2]
    assert row["method"] == findings.method
    assert is_rounded(text, row[["value", "low", "high"]].tolist())
    assert ("not statistically significant" in text) == (row["clear"] == 0)


def test_conclusions_compare_the_external_aurocs():
    aurocs = read_output("external", "external_metrics").query("metric == 'auroc'")["value"].tolist()
    text = re.search(r"\([\d.]+ against [\d.]+\)", read_manuscript("external").get_abstract_part("Conclusions."))[0]
    assert is_rounded(text, aurocs)


def test_table_notes_mention_only_what_happened():
    plain, imputed, shrunk, competing = (
        " ".join(read_manuscript(design).list_texts("Table Note"))
        for design in ("external", "cohort", "case-control", "competing")
    )
    assert re.findall("(?:the|any) shrinkage|imput|competing", plain) == []
    assert "“node_count” = min(nodes, 15)" in plain
    assert "imputed once" in imputed
    assert "include the shrinkage" in shrunk
    assert "had a competing event" in competing


def test_nonlinearity_is_tested_for_each_spline():
    (table,) = read_manuscript("external").find_tables("Wald tests")
    assert table["Test of"].tolist() == ["nonlinearity"] * 2


def test_agreed_threshold_is_in_the_abstract():
    choice = Choice("regression", "risk", 0.5, high=0.7)
    result = record_decision(run_design("external"), choice, reason="Capacity", agreed_by="The ward")
    findings = Findings(DisclosureControlledResult(result), "patient")
    assert results_section.describe_threshold(findings).startswith("At the agreed risk threshold of 50%")
    assert "agreed risk threshold" in str(list(abstract.iter_abstract(findings)))


def test_command_withholds_counts_below_its_minimum(tmp_path):
    result = run_design("flat")
    arguments = [str(result.study.directory / "out"), "--out", str(tmp_path), "--minimum-count", "200"]
    assert main(["manuscript", *arguments]) == 0
    parsed = ParsedManuscript((tmp_path / "manuscript.docx").read_bytes())
    event_count = int(result.predictions["outcome"].sum())
    assert re.findall(rf"(?<![\d.]){event_count}\b", " ".join([parsed.text, *map(str, parsed.tables.values())])) == []
    assert parsed.list_texts("Caption")[1:] == [text for text in parsed.list_texts("Caption") if "SHAP" in text]
    assert parsed.get_abstract_part("Conclusions.").startswith("Conclusions. The sample was too small")


@pytest.fixture(scope="module")
def markup_result(tmp_path_factory):
    """A run whose names have markup and control characters, and in which one patient has unique values."""
    names = MARKUP_NAMES | {"method": "_Zq9 $\\frac{$ \x07\x0b</w:t>病", "f": "Zq8\x01 {PAGE} " + "long " * 40}
    table, events = make_synthetic_cohort(200)
    table.loc[0, ["age", "bmi", "sex"]] = 17.43, 61.37, "Zebulon"
    table, events = table.replace(names).rename(columns=names), events.replace(names)
    events.loc[0, "code"] = "ONLYHERS"
    sections = {
        "outcome": {"event": names["event"]},
        "validation": {"folds": 2},
        "masking": {"rates": [0.5], "repeats": 1},
        "report": {"subgroups": [names["sex"], names["age"]]},
        "methods": [{"name": "cox", "model": "last", "label": names["method"]}],
    }
    return ehrlab.run(write_study(tmp_path_factory.mktemp("markup"), table, events, SURVIVAL, sections), workers=1)


@pytest.fixture(scope="module")
def markup_manuscript(markup_result):
    return ParsedManuscript(manuscript.render_manuscript_docx(markup_result))


def test_names_stay_text(markup_manuscript):
    assert MARKUP_NAMES["event"] in markup_manuscript.list_texts("Title")[0]
    assert "_Zq9 $\\frac{$   </w:t>病" in set(markup_manuscript.find_tables("Discrimination")[0]["Model"])
    assert "Zq" not in " ".join(markup_manuscript.document.element.xpath("//@w:instr"))


def test_no_part_of_the_archive_has_one_patients_value(markup_manuscript):
    text = " ".join(markup_manuscript.read_parts().values())
    assert re.findall(r"17\.43|61\.37|Zebulon|ONLYHERS|Zqb|\bp\d{4}\b", text) == []


def test_libreoffice_renders_the_manuscript_and_the_slides(markup_result, markup_manuscript, tmp_path):
    paths = [tmp_path / "manuscript.docx", tmp_path / "slides.pptx"]
    paths[0].write_bytes(markup_manuscript.content)
    paths[1].write_bytes(render_slides_pptx(markup_result))
    pages, slides = render_page_texts(paths, tmp_path)
    assert [page.split()[-1] for page in pages] == [str(number) for number in range(1, len(pages) + 1)]
    assert "Table 1. Characteristics" in " ".join(pages)
    assert "Reference source not found" not in " ".join(pages)
    assert "Supplement 2. Risk of bias" in " ".join(pages)
    assert len(slides) == len(Presentation(paths[1]).slides)
    assert "Zq4" in " ".join(slides)


@pytest.mark.parametrize("seed", range(20))
def test_column_widths_fill_the_page_and_fit_each_word(seed):
    rng = np.random.default_rng(seed)
    column_count = rng.integers(1, 7)
    texts = [[" ".join(["word"] * length) for length in rng.geometric(0.2, column_count)] for _ in range(4)]
    widths = compute_column_widths(texts, 480)
    assert widths.sum() == pytest.approx(480)
    assert widths.min() >= 27


def test_no_empty_paragraph_precedes_a_page_break():
    """After a table that fills its page, it would be alone on a page."""
    paragraphs = read_manuscript("cohort").paragraphs
    preceding_texts = [
        text for (_, text), (_, next_text) in pairwise(paragraphs) if next_text.startswith("Supplement ")
    ]
    assert preceding_texts
    assert all(preceding_texts)
