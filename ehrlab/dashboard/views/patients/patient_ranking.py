"""Ranked patients for the Patients page: held-out predictions of the study, or scores of a new batch."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from ehrlab.core.errors import InputError, format_noun_count
from ehrlab.dashboard.components import caching, forms, override_controls, result_widgets, session
from ehrlab.dashboard.components.markdown import escape_markdown
from ehrlab.dashboard.views.model_updates import select_update
from ehrlab.dashboard.views.patients import batch_controls
from ehrlab.dashboard.workspace.batches import Batch, BatchAnswers
from ehrlab.dashboard.workspace.projects import Project
from ehrlab.methods.calibration import RiskModel
from ehrlab.methods.comparators.config import ExistingScoreConfig
from ehrlab.pipeline.inference.age_shift import AGE_ADVANCED, AgeColumnError
from ehrlab.pipeline.inference.mismatches import MismatchOverrides, PredictorMismatchError
from ehrlab.pipeline.inference.model_updating import rank_scored_patients
from ehrlab.pipeline.inference.reading_overrides import list_study_columns
from ehrlab.pipeline.inference.scoring import ScoringInput, ScoringOptions, load_scoring_input
from ehrlab.pipeline.inference.training_profile import MISSING_CODES, MISSING_COLUMN, tabulate_drift
from ehrlab.results.result import Result, load_model
from ehrlab.sampling.sample import Sample
from ehrlab.study import Study

_INDEX_LABEL, _AGE_LABEL, _KEEP_AGE_LABEL = "Time of prediction", "Age to advance", "Use ages as given"
_LABELS_BY_OPTION = {
    "--index": _INDEX_LABEL,
    "window.index": _INDEX_LABEL,
    "--keep-age": _KEEP_AGE_LABEL,
    "--age": _AGE_LABEL,
}


@dataclass(frozen=True)
class RankedPatients:
    """The patients of ``sample``, ranked by the predictions of ``method``."""

    cache_key: str  # changes whenever another field does
    run_directory: Path
    method: str
    sample: Sample
    # Indexed by sample row, highest risk first. Columns: patient_id, score, risk and part (the model's fold id).
    table: pd.DataFrame
    unaligned_sample: Sample | None = (
        None  # new patients only: the sample before alignment with the training predictors
    )
    batch_name: str | None = None
    update_kind: str | None = None  # set if the risks are those of an updated model

    @property
    def row_noun(self) -> str:
        return "prediction" if self.sample.repeated else "patient"

    def select_listed_rows(self) -> pd.DataFrame:
        """Return one row of ``table`` for each patient: a study patient's highest, or a new patient's latest."""
        if not self.sample.repeated:
            return self.table
        rows = self.table.index.to_numpy()
        rows = rows if self.unaligned_sample is None else np.sort(rows)[::-1]
        return self.table[self.table.index.isin(rows[~pd.Index(self.sample.repeated.patient[rows]).duplicated()])]


@st.cache_resource(max_entries=12, show_spinner="Opening the model")
def load_cached_model(run_directory: str, method: str, fold_id: str) -> RiskModel:
    return load_model(Path(run_directory), method, fold_id)


@st.cache_resource(max_entries=2, show_spinner="Reading the new patients")
def _read_new_patients(
    key: str, _result: Result, _patients: Path, _events: list[Path], _options: ScoringOptions
) -> ScoringInput:
    return load_scoring_input(_result, _patients, _events, _options)


@st.cache_resource(max_entries=6, show_spinner="Scoring the new patients")
def _rank_new_patients(
    key: str, run_directory: str, method: str, update_kind: str | None, _result: Result, _sample: Sample
) -> pd.DataFrame:
    model = load_cached_model(run_directory, method, "final")
    return rank_scored_patients(_result, method, model, _sample, update_kind).assign(part="final")


def rank_study_patients(project: Project, result: Result, method: str) -> RankedPatients:
    if project.latest_run["fingerprint"] != project.fingerprint:
        session.stop_with_prerequisite("To see the study's own patients, bring the results up to date.", "methods")
    run_directory, sample = result_widgets.get_run_directory(project), caching.require_selection(project)[1].sample
    return RankedPatients(
        f"{run_directory} {method}",
        run_directory,
        method,
        sample,
        _rank_held_out_predictions(str(run_directory), method, result, sample),
    )


@st.cache_resource(max_entries=6, show_spinner=False)
def _rank_held_out_predictions(run_directory: str, method: str, _result: Result, _sample: Sample) -> pd.DataFrame:
    rows = _result.get_first_repeat(method)
    ids, fold_ids = (
        rows["patient_id"].to_numpy(),
        np.array([f"0-{fold}" for fold in range(rows["fold"].max() + 1)], object),
    )
    if np.array_equal(ids, _sample.patient_ids):
        row_indices = np.arange(len(ids))
    else:
        keys = pd.DataFrame(_sample.key_columns)
        row_indices = pd.MultiIndex.from_frame(keys).get_indexer(pd.MultiIndex.from_frame(rows[keys.columns]))
    table = (
        rows.filter(["patient_id", "index", "score", "risk", "outcome"])
        .assign(part=fold_ids[rows["fold"]])
        .set_axis(row_indices)
    )
    return table.iloc[np.lexsort((-table["score"], -table["risk"]))]


def render_batch_scoring(project: Project, result: Result, method: str) -> RankedPatients:
    """Render the batch controls and return the selected batch's ranking. Stop the script if it cannot be scored."""
    with st.container(border=True):
        render_index = partial(_render_index, result.study)
        batch = batch_controls.render_batches(
            project, render_index, has_events=bool(result.study.data.events or result.study.data.joins)
        )
    if not batch or not (patients := batch.patient_table):
        st.info(batch_controls.describe_missing_input(batch))
        st.stop()
    answers = batch.read_answers()
    run_directory, events, overrides = (
        result_widgets.get_run_directory(project),
        batch.used_events,
        MismatchOverrides(answers.allow_missing, answers.accept_units),
    )
    options = ScoringOptions(
        answers.index,
        answers.age_columns if answers.index else None,
        overrides,
        answers.reading,
        is_for_existing_scores=isinstance(result.study.get_method(method), ExistingScoreConfig),
    )
    update_kind = select_update(result, method)
    external_files = override_controls.ExternalFiles(
        batch.id,
        patients,
        events,
        answers.reading,
        lambda path, value: batch.write_answer(("reading", *path), value, answers),
        partial(list_study_columns, result.study.data),
    )
    key = repr([run_directory, options, patients, events])  # A batch's files are immutable.
    try:
        new_patients = _read_new_patients(key, result, patients, events, options)
        table = _rank_new_patients(key, str(run_directory), method, update_kind, result, new_patients.sample)
    except InputError as error:
        if isinstance(error, PredictorMismatchError):
            override_controls.render_mismatches(error, "These patients' predictors do not match the study's.")
        else:
            st.error(_format_message(error))
        _render_answers(batch, answers, error, error.candidates if isinstance(error, AgeColumnError) else None)
        override_controls.render_parsing_overrides(external_files, error)
        st.stop()
    if unscored_count := len(new_patients.sample) - len(table):
        st.warning(
            f"Not listed, for lack of this score or an input of it: {format_noun_count(unscored_count, 'patient')}."
        )
    for warning in new_patients.warnings:
        st.warning(_format_message(warning))
    advanced_age_columns = next(
        (diagnostic.parameters["names"] for diagnostic in AGE_ADVANCED.select(new_patients.warnings)), None
    )
    _render_answers(batch, answers, None, advanced_age_columns)
    override_controls.render_parsing_overrides(external_files, None)
    batch_name = f"{batch.number} {patients.name}" + (f", updated {update_kind}" if update_kind else "")
    if new_patients.drift:
        has_missing_predictors = bool(
            MISSING_COLUMN.select(new_patients.drift) or MISSING_CODES.select(new_patients.drift)
        )
        panel = st.expander(
            "These patients' data differ from the study's", has_missing_predictors, icon=":material/warning:"
        )
        with panel, result_widgets.label_downloads(batch=batch_name):
            result_widgets.render_table(tabulate_drift(new_patients.drift).rename(columns=str.capitalize), "departures")
    st.caption(" ".join(map(_format_message, new_patients.diagnostics)))
    return RankedPatients(
        f"{key} {method}",
        run_directory,
        method,
        new_patients.sample,
        table,
        new_patients.unaligned_sample,
        batch_name,
        update_kind,
    )


def _render_answers(batch: Batch, answers: BatchAnswers, error: InputError | None, age_candidates: Any) -> None:
    """Render the controls that resolve or undo the batch's overrides. ``age_candidates`` are column names."""
    key, overrides = batch.id, MismatchOverrides(answers.allow_missing, answers.accept_units)

    def save_answer(name: str, value: list[str] | None) -> None:
        batch.write_answer((name,), value, answers)

    override_controls.render_mismatch_overrides(
        key, overrides, error if isinstance(error, PredictorMismatchError) else None, save_answer
    )
    if not answers.index or (age_candidates is None and answers.age_columns is None):
        return
    selected_columns = list(answers.age_columns or ())
    keeps_ages = answers.age_columns == ()
    with st.container(horizontal=True, vertical_alignment="bottom"):
        forms.render_bound_widget(
            st.multiselect,
            f"{key} age columns",
            selected_columns,
            lambda names: save_answer("age_columns", names or None),
            label=_AGE_LABEL,
            options=list(dict.fromkeys([*selected_columns, *(age_candidates or ())])),
            placeholder="Choose" if error else "As above",
            help="Each patient's age at the study's time of prediction. It is advanced to the time given above.",
            disabled=keeps_ages,
            width=320,
        )
        forms.render_bound_widget(
            st.checkbox,
            f"{key} keep ages",
            keeps_ages,
            lambda is_checked: save_answer("age_columns", [] if is_checked else None),
            label=_KEEP_AGE_LABEL,
        )


def _format_message(message: object) -> str:
    return escape_markdown(override_controls.replace_keys_with_labels(message, _LABELS_BY_OPTION))


def _render_index(study: Study, batch: Batch) -> None:
    answers = batch.read_answers()
    is_timed = study.window.index is not None or study.matching is not None or study.outcome.rules
    if answers.index or (not study.is_repeated and (is_timed or batch.used_events)):
        forms.render_bound_widget(
            st.text_input,
            f"{batch.id} index",
            answers.index or "",
            lambda text: batch.write_answer(("index",), text.strip() or None, answers),
            label=_INDEX_LABEL,
            placeholder="As in the study",
            help="A date, a number or a column. It applies to this batch only.",
            width=220,
        )
