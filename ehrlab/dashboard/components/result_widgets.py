"""Result loading, per-run caching, and the charts, tables and downloads that result pages share."""

import mimetypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from ehrlab.core.csv_export import encode_excel_csv
from ehrlab.core.errors import InputError
from ehrlab.core.paths import ASSETS_DIRECTORY
from ehrlab.dashboard.components import forms, session, threshold_state
from ehrlab.dashboard.components.caching import call_cached
from ehrlab.dashboard.components.markdown import escape_markdown
from ehrlab.dashboard.components.text_table import render_text_table
from ehrlab.dashboard.workspace.job_scheduler import job_scheduler
from ehrlab.dashboard.workspace.projects import Project
from ehrlab.figures.theme import PLOTLY_CONFIG
from ehrlab.results import summary
from ehrlab.results.complete_cases import ALL_PATIENTS, describe_subsets, format_patient_notice, restrict_result
from ehrlab.results.decision import get_active_decision, get_default_choice, replace_decisions
from ehrlab.results.duplicate_baseline import omit_duplicate_baseline
from ehrlab.results.manifest import STUDY_FILE
from ehrlab.results.provenance import Provenance
from ehrlab.results.result import Result
from ehrlab.settings.report import Decision
from ehrlab.study import Study
lazy from ehrlab.pipeline.result_writer import rewrite_study

_FIGURE_EXPORT_SCRIPT = "".join(
    (ASSETS_DIRECTORY / name).read_text(encoding="utf-8") for name in ("figure-image.js", "figure-export.js")
)
_OUTDATED_PAGE_KEY = "page with outdated results"
_PROVENANCE: ContextVar[Provenance | None] = ContextVar("provenance", default=None)


@st.cache_resource(max_entries=12, show_spinner="Opening the results")
def _load_cached_result(run_directory: str) -> Result:
    return omit_duplicate_baseline(Result.load(run_directory, defer_details=True))


def get_run_directory(project: Project) -> Path:
    return project.directory / "runs" / project.latest_run["name"]


def require_result() -> Result:
    """Return the latest result with the current decisions and report settings. Stop the script if there is none."""
    project = session.require_project()
    is_running, latest = job_scheduler.get_status(project).state == "running", project.latest_run
    if not latest and is_running:
        st.info("The results will appear here when the run ends. You can open other pages meanwhile.")
        with st.container(key="unseen"):  # Preloads Plotly in the browser during the run.
            st.plotly_chart({"data": [{"type": "scatter"}]}, height=10, config=PLOTLY_CONFIG)
        st.stop()
    if not latest:
        session.stop_with_prerequisite("There are no results yet. Choose the methods and run them.", "methods")
    run_directory = st.session_state["run"] = str(get_run_directory(project))
    result = replace_decisions(
        _load_cached_result(run_directory), tuple(map(Decision.model_validate, project.get("decisions") or ()))
    )
    result = result.replace_report_settings(project.get("report") or {})
    threshold_state.sync_with_decisions(result.study.decisions, get_standing_decision(result))
    _update_study_file(project, result, Path(run_directory))
    st.session_state.pop(_OUTDATED_PAGE_KEY, None)
    with st.container():
        if latest["fingerprint"] != project.fingerprint:
            st.session_state[_OUTDATED_PAGE_KEY] = st.session_state.get("page")
            rerun_hint = "A new run is under way." if is_running else "Run again from Methods to bring them up to date."
            st.warning(f"These results are from before your last change to the files or settings. {rerun_hint}")
        for method, reason in result.failures.items():
            st.error(
                f"**{escape_markdown(summary.get_display_names(result.study)[method])} failed.** "
                f"{escape_markdown(reason)} The other methods finished."
            )
    return result


@st.fragment
def render_section(render: Callable[[Result], None], result: Result) -> None:
    """Call ``render(result)`` in a fragment, so that its controls rerun only that section of the page."""
    project = session.get_project()
    if not project or not project.latest_run or str(get_run_directory(project)) != st.session_state["run"]:
        st.rerun()  # another tab has deleted the study or replaced its results
    render(result)


def _update_study_file(project: Project, result: Result, run_directory: Path) -> None:
    """Sync the decisions and ``[report]`` of the run's study.toml, which exports include, with the project's."""
    sections = (result.study.decisions, result.study.report)
    if st.session_state.get("study file sections") == (run_directory, sections):
        return
    # The project also stores them, so a full disk or a concurrently replaced directory is not fatal.
    with project.acquire_lock(), suppress(OSError, InputError):
        stored = Study.load(run_directory / STUDY_FILE)
        if (stored.decisions, stored.report) != sections:
            rewrite_study(result, run_directory, report=False)
        st.session_state["study file sections"] = (run_directory, sections)


def call_cached_on_result[Answer](function: Callable[..., Answer], result: Result, *arguments: Any) -> Answer:
    """Return ``function(result, *arguments)``, memoized for the current run."""
    return call_cached(st.session_state["run"], function, result, *arguments)


def get_standing_decision(result: Result) -> Decision | None:
    return call_cached_on_result(_find_standing_decision, result, result.study.decisions)


def _find_standing_decision(result: Result, cache_key: object) -> Decision | None:
    return get_active_decision(result)


def call_cached_on_subset[Answer](
    function: Callable[..., Answer], result: Result, subset_name: str, *arguments: Any
) -> Answer:
    """Return ``function(restrict_result(result, subset_name), *arguments)``, memoized for the current run."""
    return call_cached(
        f"{st.session_state['run']}\0{subset_name}", function, restrict_result(result, subset_name), *arguments
    )


def select_subset(result: Result, key: str) -> str:
    """Render a subset selector if an existing score has missing values. Return the selected subset's name."""
    if not (labels := describe_subsets(result)):
        return ALL_PATIENTS
    return st.radio(
        "Patients",
        list(labels),
        format_func=lambda name: escape_markdown(labels[name]),
        key=f"patients {key}",
        horizontal=True,
    )


def render_lazy_expander(label: str) -> DeltaGenerator | None:
    """Render an expander. Return it if it is open, else None, so that the caller can skip its contents."""
    panel = st.expander(label, key=label, on_change="rerun")
    return panel if panel.open else None


def select_method(result: Result, **options: Any) -> str:
    """Render the method selector, which persists across pages. The default is the decided method, else the best by
    AUROC.
    """
    method_labels, method = (
        summary.get_display_names(result.study),
        session.get_view_state().get(threshold_state.METHOD_KEY),
    )
    if method not in result.compared_methods:
        method = call_cached_on_result(_get_default_method, result, result.study.decisions)
    options |= {"label": "Method", "options": result.compared_methods, "format_func": method_labels.__getitem__}
    set_method = partial(threshold_state.set_value, threshold_state.METHOD_KEY)
    method = forms.render_bound_widget(st.selectbox, "method box", method, set_method, **options)
    if notice := format_patient_notice(result, method):
        st.caption(escape_markdown(notice))
    return method


def _get_default_method(result: Result, cache_key: object) -> str:
    return get_default_choice(result).method


def get_provenance() -> Provenance:
    """Return the provenance of downloads in the current ``label_downloads`` context."""
    if provenance := _PROVENANCE.get():
        return provenance
    project, state = session.get_project(), st.session_state
    is_outdated = _OUTDATED_PAGE_KEY in state and state[_OUTDATED_PAGE_KEY] == state.get("page")
    return Provenance({"study": project.title} if project else {}, is_outdated)


@contextmanager
def label_downloads(*, is_outdated: bool | None = None, **labels: str | None) -> Iterator[None]:
    """Add ``labels``, such as ``method``, ``threshold`` or ``patient``, to every download within this context.

    The study is always named, unless ``study`` is None. ``is_outdated`` defaults to the value from ``require_result``.
    """
    provenance = get_provenance().add_labels(**labels)
    token = _PROVENANCE.set(provenance if is_outdated is None else replace(provenance, is_outdated=is_outdated))
    try:
        yield
    finally:
        _PROVENANCE.reset(token)


def render_file_download(content: str | Callable[[], bytes], file: str, label: str) -> None:
    """Render a download link whose file name carries the provenance. A callable ``content`` runs only on click."""
    options: dict[str, Any] = {"type": "tertiary", "icon": ":material/download:", "on_click": "ignore"}
    file_name = get_provenance().format_file_name(file)
    st.download_button(label, content, file_name, mimetypes.guess_type(file)[0], key=f"save {file}", **options)


def render_csv_download(
    table: pd.DataFrame | Callable[[], pd.DataFrame], name: str, label: str = "Table behind this chart"
) -> None:
    """Render a CSV download link, with provenance in trailing columns. A callable ``table`` runs only on click."""
    provenance = get_provenance()

    def serialize_table() -> bytes:
        return encode_excel_csv(provenance.label_table(table if isinstance(table, pd.DataFrame) else table()))

    render_file_download(serialize_table, f"{name}.csv", label)


def render_chart(figure: Any, table: pd.DataFrame | None, name: str) -> None:
    """Render ``figure`` with downloads of ``table`` and of SVG and PNG images captioned with the provenance."""
    provenance = get_provenance()
    # URL-encoded, because the HTML sanitizer drops attributes that resemble markup.
    data_attributes = (
        f'data-name="{quote(provenance.format_file_name(name))}" data-caption="{quote(provenance.format_caption())}"'
    )
    buttons = "".join(
        f'<button data-image="{image_format}" {data_attributes} aria-label="Download this chart as '
        f'{image_format.upper()}">{image_format.upper()}</button>'
        for image_format in ("svg", "png")
    )
    with st.container(gap=None, key=f"figure-{name}"):
        st.plotly_chart(figure, key=name, config=PLOTLY_CONFIG)
        with st.container(horizontal=True, vertical_alignment="center"):
            if table is not None:
                render_csv_download(table, name)
            links = f'<div class="figure-export">{buttons}</div><script>{_FIGURE_EXPORT_SCRIPT}</script>'
            st.html(links, width="content", unsafe_allow_javascript=True)


def make_intervals_nonbreaking(rows: pd.DataFrame) -> pd.DataFrame:
    """Replace the spaces in each trailing "(1 to 2)" with no-break spaces, so that columns wrap before the interval."""
    return rows.replace(r"\((\S+) to (\S+)\)$", "(\\1\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}\\2)", regex=True)


def render_table(rows: pd.DataFrame, name: str | None = None) -> None:
    """Render ``rows`` as an HTML table, which is accessible to screen readers and can be copied.

    With ``name``, add a download of the formatted rows. Otherwise the caller adds ``render_csv_download`` of the data.
    """
    with st.container(gap=None):
        render_text_table(rows)
        if name:
            render_csv_download(rows, name, "This table")
