"""The ranked patient table, with search, paging, decision flags and download."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import streamlit as st

from ehrlab.core.errors import format_noun_count
from ehrlab.core.parallel import run_parallel
from ehrlab.dashboard.components import result_widgets
from ehrlab.dashboard.components.markdown import escape_markdown
from ehrlab.dashboard.views.patients.patient_ranking import RankedPatients, load_cached_model
from ehrlab.pipeline.inference import scoring
from ehrlab.pipeline.inference.stored_profile import get_training_profile
from ehrlab.results import summary
from ehrlab.results.alert_metrics import format_alert_count
from ehrlab.results.decision import Choice, flag_by_decision, get_decision_choice, get_scoring_choice
from ehrlab.results.model_updates import UPDATED_SCORING_NOTE
from ehrlab.results.result import Result

_PAGE_SIZE = 25  # patients listed and explained per page
_BLOCK_SIZE = 500  # patients explained per call for the download; longer lists show a progress bar
_FLAG_LABELS = {1: "Flagged", 0: "–"}
_ALERT_LABELS = {2: "Raised", 1: "Silenced", 0: "–"}  # by flagged + alert
_OUTCOME_LABELS = {1: "Had the event", 0: "No event"}


@st.cache_resource(max_entries=6, show_spinner=False)
def _get_reason_cache(key: str) -> dict[int, str]:
    """Return the mutable cache of reasons by sample row, from which an interrupted download resumes."""
    return {}


def _make_explainer(ranked_patients: RankedPatients, result: Result) -> Callable[[pd.DataFrame], list[str]]:
    """Return a function that maps rows of ``ranked_patients.table`` to their reasons."""
    cache, training_profile = _get_reason_cache(ranked_patients.cache_key), get_training_profile(result)

    def get_reasons(rows: pd.DataFrame) -> list[str]:
        calls = []
        for fold_id, uncached in rows[[row not in cache for row in rows.index]].groupby("part"):
            model = load_cached_model(str(ranked_patients.run_directory), ranked_patients.method, fold_id)
            row_indices = uncached.index.to_numpy()
            calls.append(partial(scoring.compute_reasons, model, ranked_patients.sample, row_indices, training_profile))
        for _, reasons in run_parallel(calls, None) if calls else ():
            cache.update(reasons)
        return [cache[row] for row in rows.index]

    return get_reasons


def _find_choice(result: Result, cache_key: object) -> tuple[Choice | None, str]:
    return get_scoring_choice(result)


def _render_decision(ranked_patients: RankedPatients, result: Result) -> tuple[Choice | None, pd.DataFrame]:
    """Render the count that the recorded decision flags, or why it flags none.

    Return its choice if it applies, and ``ranked_patients.table`` with its flags.
    """
    table = ranked_patients.table
    if ranked_patients.update_kind:
        st.info(UPDATED_SCORING_NOTE)
        return None, table
    choice, explanation = result_widgets.call_cached_on_result(_find_choice, result, result.study.decisions)
    if ranked_patients.unaligned_sample is None and (decision := result_widgets.get_standing_decision(result)):
        choice = get_decision_choice(decision)  # May refer to a comparator.
    if choice is None:
        if explanation:
            st.warning(escape_markdown(explanation))
        return None, table
    if choice.method != ranked_patients.method:
        name = summary.get_display_names(result.study)[choice.method]
        st.info(
            f"The recorded decision is on {escape_markdown(name)}, so nobody is flagged here. Choose it under “Method”."
        )
        return None, table
    flags = flag_by_decision(table, result.study.decisions[-1], ranked_patients.sample.repeated)
    counts = f"{flags['flagged'].sum():,} of {format_noun_count(len(table), ranked_patients.row_noun)}"
    counts += format_alert_count(flags, ranked_patients.sample.repeated)
    st.markdown(escape_markdown(f"The recorded decision, {choice.description}, flags {counts}."))
    return choice, flags


def render_ranking(ranked_patients: RankedPatients, result: Result) -> int:
    """Render one page of the ranking, and return the sample row of the selected patient."""
    table, has_risks = ranked_patients.select_listed_rows(), ranked_patients.method in result.methods_with_risks
    heading_column, search_column, pager_column = st.columns([2, 1.2, 1.2], vertical_alignment="bottom")
    heading_column.subheader(
        f"Highest {'risk' if has_risks else 'score'} first",
        help="The reasons are the variables with the largest positive SHAP values. They show what the model relies on, "
        "not what causes the outcome.",
    )
    if ranked_patients.sample.repeated:
        listed_row = "highest" if ranked_patients.unaligned_sample is None else "latest"
        st.caption(f"Each patient is listed at their {listed_row} prediction. The download has every prediction.")
    query = search_column.text_input("Find a patient", placeholder="Any part of an id").strip()
    matches = scoring.search_ids(table["patient_id"], query)
    if not len(matches):
        st.info(f"No id here contains “{escape_markdown(query)}”, so the whole list is shown.")
        matches = np.arange(len(table))
    label = f"From {'rank' if len(matches) == len(table) else 'match'} (of {len(matches):,})"
    pager_key = f"first row {ranked_patients.cache_key} {query}"
    start = (
        pager_column.container(key="stepped").number_input(label, 1, len(matches), step=_PAGE_SIZE, key=pager_key) - 1
    )
    indices = matches[start : start + _PAGE_SIZE]
    choice, flagged_table = _render_decision(ranked_patients, result)
    rows = flagged_table.loc[table.index[indices]]
    display_table = pd.DataFrame({"Rank": indices + 1, "Patient": rows["patient_id"]})
    if "index" in rows:
        display_table["Time"] = rows["index"]
    display_table["Risk" if has_risks else "Score"] = (
        rows["risk"].map(summary.format_risk_percentage) if has_risks else rows["score"].round(3)
    )
    if choice:
        display_table["By the decision"] = rows["level"] if "level" in rows else rows["flagged"].map(_FLAG_LABELS)
    if "alert" in rows:
        display_table["Alert"] = (rows["flagged"] + rows["alert"]).map(_ALERT_LABELS)
    if "outcome" in rows:
        display_table["What happened"] = rows["outcome"].map(_OUTCOME_LABELS).fillna("Lost to follow-up")
    get_reasons = _make_explainer(ranked_patients, result)
    with st.spinner("Working out the reasons"):
        display_table["Main reasons"] = get_reasons(rows)
    with st.container(gap=None):
        selection = st.dataframe(
            display_table,
            key=f"ranked {ranked_patients.cache_key} {start} {query}",
            hide_index=True,
            height=min(len(rows), 6) * 35 + 38,
            on_select="rerun",
            selection_mode="single-row",
            column_config={
                "Rank": {"width": _estimate_width(display_table["Rank"], 50)},
                "Patient": {"width": _estimate_width(display_table["Patient"], 70)},
                "Risk": {"width": 60},
                "What happened": {"width": 125},
                "Main reasons": {"width": 620},
            },
        )["selection"]
        with result_widgets.label_downloads(threshold=choice.get_labels(result.study)["threshold"] if choice else None):
            _render_download(ranked_patients, flagged_table, get_reasons)
    return int(rows.index[next(iter(selection["rows"]), 0)])


def _estimate_width(values: pd.Series, minimum: int) -> int:
    """Return the pixel width of the longest of ``values``. The grid's automatic sizing would truncate outliers."""
    return max(minimum, 20 + max(sum(map(_get_character_width, str(value))) for value in values))


def _get_character_width(character: str) -> int:
    """Return an upper bound on the pixel width of ``character`` in the grid's 14-pixel font."""
    if character in "MWmw@%" or not character.isascii():
        return 14
    return 10 if character.isupper() else 8


def _render_download(
    ranked_patients: RankedPatients, table: pd.DataFrame, get_reasons: Callable[[pd.DataFrame], list[str]]
) -> None:
    cache = _get_reason_cache(ranked_patients.cache_key)

    def build_table() -> pd.DataFrame:
        return scoring.tabulate_ranking(table).assign(reasons=get_reasons(table))

    with st.container(horizontal=True, vertical_alignment="center"):
        if len(table) - len(cache) > _BLOCK_SIZE:
            label = f"Prepare the whole list with reasons ({len(table):,} {ranked_patients.row_noun}s)"
            placeholder = st.empty()
            is_requested = placeholder.button(label, type="tertiary", icon=":material/play_arrow:", key="prepare list")
            if not is_requested:
                result_widgets.render_csv_download(lambda: scoring.tabulate_ranking(table), "scores", "Without reasons")
                return
            # Sort by model, so that each call explains a full block.
            ordered = table.sort_values("part", kind="stable")
            for start in range(0, len(table), _BLOCK_SIZE):
                placeholder.progress(start / len(table), f"Explained {start:,} of {len(table):,}", width=360)
                get_reasons(ordered.iloc[start : start + _BLOCK_SIZE])
            placeholder.empty()
        result_widgets.render_csv_download(build_table, "ranked-list", "The whole list, with reasons")
