"""The Present page: the presentation, the documents' downloads, the Methods text and the TRIPOD+AI checklist."""

from typing import Any

import pandas as pd
import streamlit as st

from ehrlab.core.paths import ASSETS_DIRECTORY
from ehrlab.dashboard.components import result_widgets
from ehrlab.dashboard.components.markdown import escape_markdown
from ehrlab.results import summary
from ehrlab.results.decision import get_decision_choice
from ehrlab.results.result import Result
lazy from ehrlab.dashboard.views.bias_review import render_bias_review
lazy from ehrlab.report import manuscript
lazy from ehrlab.report.calculator.html_renderer import list_calculator_methods, render_calculator_html
lazy from ehrlab.report.disclosure.controlled_result import DisclosureControlledResult
lazy from ehrlab.report.html_report import render_report_html
lazy from ehrlab.report.manuscript.tripod import (
    STATUS_COMPLETE,
    STATUS_PARTIAL,
    STATUS_UNANSWERED,
    build_methods_and_checklist,
)
lazy from ehrlab.report.slides.html_renderer import render_presentation_html
lazy from ehrlab.report.slides.pptx_renderer import render_slides_pptx


def _build_manuscript(result: Result, *cache_key: object) -> tuple[str, pd.DataFrame]:
    return build_methods_and_checklist(result)


def render_manuscript(result: Result) -> None:
    text, checklist_items = result_widgets.call_cached_on_result(
        _build_manuscript, result, result.study.report, result.study.decisions
    )
    render_bias_review(result)

    st.subheader("Manuscript")
    st.caption(
        "A draft paper for Word, with the abstract, Methods, Results, tables, figures and references. What only you "
        "know, such as the rationale, ethics and funding, is a highlighted gap."
    )
    provenance = result_widgets.get_provenance()
    st.download_button(
        "Word manuscript",
        lambda: manuscript.render_manuscript_docx(result, provenance),
        _format_document_name(result, manuscript.MANUSCRIPT_FILE),
        _DOCX_MIME_TYPE,
        type="primary",
        **_DOWNLOAD_BUTTON_OPTIONS,
    )

    st.subheader("Methods")
    st.caption("Written from the study as it ran. Put clinical names in place of the columns' and codes' own.")
    with st.container(gap=None, key="manuscript"):
        st.code(text, language=None, wrap_lines=True)
        result_widgets.render_file_download(text, manuscript.METHODS_FILE, "This text")
    if notes := summary.list_distinct_notes(result):
        lines = (f"- **{escape_markdown(source)}:** {escape_markdown(note)}" for source, note in notes)
        st.expander("Notes from the run (not for sharing: they may quote the data)").markdown("\n".join(lines))

    st.subheader("TRIPOD+AI checklist")
    status_counts = checklist_items["Status"].value_counts()
    st.caption(
        f"{status_counts[STATUS_COMPLETE]} items are filled in, {status_counts[STATUS_PARTIAL]} are begun, and "
        f"{status_counts[STATUS_UNANSWERED]} are for you alone. "
        "The numbers are the guideline's and the words are ours; a journal may want its official form."
    )
    result_widgets.render_csv_download(
        checklist_items, manuscript.CHECKLIST_FILE.removesuffix(".csv"), "The whole checklist"
    )
    for section, rows in checklist_items.groupby("Section", sort=False):
        if panel := result_widgets.render_lazy_expander(section):
            with panel:
                result_widgets.render_table(rows.drop(columns=["Section", "Page"]))


_PRESENTATION_SOURCES: dict[str, Any] = {
    extension: (ASSETS_DIRECTORY / f"present.{extension}").read_text("utf-8") for extension in ("html", "css", "js")
}
_PPTX_MIME_TYPE = "application/vnd.openxmlformats-officedocument.presentationml.presentation"
_DOCX_MIME_TYPE = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
_DOWNLOAD_BUTTON_OPTIONS: dict[str, Any] = {"icon": ":material/download:", "on_click": "ignore"}


def _build_slides_html(result: Result, *cache_key: object) -> str:
    return render_presentation_html(DisclosureControlledResult(result))


def render_presentation(result: Result) -> None:
    slides = result_widgets.call_cached_on_result(
        _build_slides_html, result, result.study.report, result.study.decisions
    )
    st.components.v2.component("presentation", **_PRESENTATION_SOURCES)(key="presentation", data={"slides": slides})


def render_report_download(result: Result, label: str) -> None:
    provenance = result_widgets.get_provenance()
    file_name = _format_document_name(result, "report.html")
    st.download_button(
        label, lambda: render_report_html(result, provenance), file_name, "text/html", **_DOWNLOAD_BUTTON_OPTIONS
    )


def render_slides_download(result: Result) -> None:
    provenance = result_widgets.get_provenance()
    file_name = _format_document_name(result, "slides.pptx")
    st.download_button(
        "PowerPoint slides",
        lambda: render_slides_pptx(result, provenance),
        file_name,
        _PPTX_MIME_TYPE,
        **_DOWNLOAD_BUTTON_OPTIONS,
    )


def render_calculator_download(result: Result) -> None:
    if list_calculator_methods(result):
        caption = result_widgets.get_provenance().format_caption()
        st.download_button(
            "Calculator",
            lambda: render_calculator_html(result, caption),
            _format_document_name(result, "calculator.html"),
            "text/html",
            help="One file that computes a patient's risk in any browser, offline. It holds no patient data.",
            **_DOWNLOAD_BUTTON_OPTIONS,
        )


def _format_document_name(result: Result, file_name: str) -> str:
    """Return ``file_name`` labelled with the study and the decided method and threshold.

    Only the name is labelled: the document states the decision itself, and also compares other methods.
    """
    provenance = result_widgets.get_provenance()
    if decision := result_widgets.get_standing_decision(result):
        provenance = provenance.add_labels(**get_decision_choice(decision).get_labels(result.study))
    return provenance.format_file_name(file_name)
