"""The Subgroups page: the grouping editor, and estimates and differences by subgroup."""

import re
from collections.abc import Callable
from functools import partial

import pandas as pd
import streamlit as st

from ehrlab.dashboard.components import forms, result_widgets, session
from ehrlab.dashboard.components.markdown import escape_markdown
from ehrlab.dashboard.workspace.projects import Project
from ehrlab.evaluation.subgroups import MIN_OUTCOME_COUNT, SubgroupPartition, compute_subgroup_differences
from ehrlab.figures.robustness import plot_subgroup_metrics
from ehrlab.figures.theme import get_series_styles
from ehrlab.results import subgroups
from ehrlab.results.complete_cases import get_subset_name, restrict_result
from ehrlab.results.decision import Choice
from ehrlab.results.result import Result
from ehrlab.sampling.subgroup_variables import MISSING_LEVEL, POOLED_LEVEL, format_cut_point
from ehrlab.settings.report import MAX_CUT_POINTS, Grouping

_ERROR_KEY = "grouping error"
_MAX_SELECTABLE_LEVELS = 1000


def select_subgroup_column(result: Result, **options: object) -> str:
    return _select_option(
        "subgroup column", subgroups.list_grouping_columns(result), label="Divide by", width=360, **options
    )


def _select_option(view_key: str, choices: list[str], **options: object) -> str:
    """Render a select box whose value persists in the view state under ``view_key``. It defaults to ``choices[0]``."""
    view_state = session.get_view_state()
    current = view_state[view_key] if view_state.get(view_key) in choices else choices[0]
    return forms.render_bound_widget(
        st.selectbox, view_key, current, partial(view_state.__setitem__, view_key), options=choices, **options
    )


def render_group_editor(result: Result, column: str) -> None:
    """Render the editor of cut points and merged levels. They are stored with the study and need no refit."""
    project, grouping = session.require_project(), subgroups.get_grouping(result, column)
    if subgroups.is_numeric_grouping(result, column):
        forms.render_bound_widget(
            st.text_input,
            f"cut points {column}",
            ", ".join(map(format_cut_point, grouping.cut_points)),
            partial(_set_cut_points, project, column),
            label="Cut points",
            placeholder="Such as 65, 80",
            help="Each starts a new group. Empty means quarters. Dates are cut by year.",
            width=360,
        )
    elif subgroups.get_raw_values(result, column) is None:
        st.info(
            "These results are from an earlier version, which kept only the default groups. They can be merged. "
            "For your own cut points, or the column's own labels, run the study again from Methods."
        )
    level_counts = subgroups.list_levels(result, column).value_counts()
    merged = {level for levels in grouping.merged_levels.values() for level in levels}
    unmerged_levels = [
        level for level in level_counts.nlargest(_MAX_SELECTABLE_LEVELS).sort_index().index if level not in merged
    ]
    key = f"merge {column} {unmerged_levels}"
    with st.form(key, border=False):
        levels_column, name_column, button_column = st.columns([5, 3, 1.6], vertical_alignment="bottom")
        levels_column.multiselect(
            "Levels to merge", unmerged_levels, key=f"{key} levels", placeholder="Choose two or more"
        )
        name_column.text_input("Name of the merged group", key=f"{key} name", max_chars=80, placeholder="Optional")
        arguments = (project, grouping, unmerged_levels, key)
        button_column.form_submit_button("Merge", width="stretch", on_click=_merge_levels, args=arguments)
    if error := session.get_view_state().pop(_ERROR_KEY, None):
        st.error(escape_markdown(error))
    for index, (name, levels) in enumerate(grouping.merged_levels.items()):
        with st.container(horizontal=True, vertical_alignment="center"):
            present_levels = ", ".join(level for level in levels if level in level_counts.index)
            st.caption(
                escape_markdown(f"{name}: {present_levels or 'none of its levels is in these results'}"),
                width="content",
            )
            other_groups = {
                other_name: members for other_name, members in grouping.merged_levels.items() if other_name != name
            }
            updated_grouping = grouping.model_copy(update={"merged_levels": other_groups})
            st.button("Separate", f"separate {index}", on_click=_store_grouping, args=(project, updated_grouping))


def _set_cut_points(project: Project, column: str, text: str) -> None:
    """Parse and store the cut points in ``text``. This discards merged levels, since the bands change."""
    try:
        if re.search(r"\d,\d", text):
            raise ValueError("ambiguous comma")  # "1,5" may be one number or two.
        cut_points = tuple(sorted({float(token) for token in re.split(r"[\s,;]+", text) if token}))
        _store_grouping(project, Grouping(column=column, cut_points=cut_points))
    except ValueError:
        session.get_view_state()[_ERROR_KEY] = (
            f'"{text}" was not used as cut points. Type up to {MAX_CUT_POINTS} numbers with spaces between them and a '
            "point for decimals, such as 18.5, 25, 30."
        )


def _merge_levels(project: Project, grouping: Grouping, unmerged_levels: list[str], form_key: str) -> None:
    levels = tuple(level for level in unmerged_levels if level in st.session_state[f"{form_key} levels"])
    name = st.session_state[f"{form_key} name"].strip() or subgroups.MERGED_NAME_SEPARATOR.join(levels)
    if len(levels) < 2:
        session.get_view_state()[_ERROR_KEY] = "Choose two or more in “Levels to merge”."
    elif name in {*unmerged_levels, *grouping.merged_levels, MISSING_LEVEL, POOLED_LEVEL} - set(levels):
        session.get_view_state()[_ERROR_KEY] = f'Another group is called "{name}". Change “Name of the merged group”.'
    else:
        _store_grouping(project, grouping.model_copy(update={"merged_levels": grouping.merged_levels | {name: levels}}))


def _store_grouping(project: Project, grouping: Grouping) -> None:
    entries = {entry["column"]: entry for entry in project.get("report", "groupings") or ()}
    entries[grouping.column] = grouping.model_dump(mode="json", exclude_defaults=True)
    customized = [entry for entry in entries.values() if entry.keys() != {"column"}]
    project.apply_changes({"report.groupings": customized or None}, f"groups of {grouping.column}")


def render_subgroup_estimates(result: Result, choice: Choice, column: str) -> None:
    estimates_container = st.container()
    grouping, reference = subgroups.get_grouping(result, column), None
    subset_name = get_subset_name(result, choice.method)
    partition = _partition_patients(st.session_state["run"], subset_name, repr(grouping), result, column)
    if len(members := partition.select_evaluable()) > 1:
        st.header("Differences between groups")
        largest_first = sorted(members, key=lambda name: -len(members[name]))
        reference = _select_option(f"reference group {column}", largest_first, label="Compared with", width=360)
    # Independent estimates have a correlation of 0 with any reference, so one table serves all references.
    correlated_reference = None if partition.has_independent_estimates else reference

    def compute_table(compute: Callable[..., pd.DataFrame], subject: str | Choice) -> pd.DataFrame:
        def compute_on_partition(_: Result, *cache_key: object) -> pd.DataFrame:
            return compute(restrict_result(result, subset_name), subject, partition, correlated_reference)

        cache_key = compute.__name__, subject, grouping, correlated_reference
        return result_widgets.call_cached_on_result(compute_on_partition, result, *cache_key)

    table = subgroups.concatenate_subgroup_metrics(
        compute_table(subgroups.compute_subgroup_accuracy, choice.method),
        compute_table(subgroups.compute_subgroup_rates, choice),
    )
    if partition.has_independent_estimates:
        table = table.assign(correlation=0.0)
    with estimates_container:
        _render_groups(result, choice, table.drop(columns="correlation"))
    if reference is not None:
        differences = compute_subgroup_differences(table, reference)
        with result_widgets.label_downloads(reference=reference):
            result_widgets.render_table(
                result_widgets.make_intervals_nonbreaking(subgroups.format_subgroup_differences(differences))
            )
            result_widgets.render_csv_download(differences, "subgroup-differences", "These differences")
        st.caption(
            f"Each group minus “{escape_markdown(reference)}”, with 95% intervals. Rates differ in percentage "
            "points. Among many differences, some intervals will exclude 0 by chance."
        )


def _render_groups(result: Result, choice: Choice, table: pd.DataFrame) -> None:
    formatted = subgroups.format_subgroup_metrics(table, result.study.row_noun)
    flagged_counts = table.loc[table["metric"] == subgroups.FLAGGED_COUNT, "value"]
    formatted.insert(3, "Flagged", [f"{count:,.1f}".removesuffix(".0") for count in flagged_counts])
    result_widgets.render_table(
        result_widgets.make_intervals_nonbreaking(
            formatted.drop(columns=list(subgroups.THRESHOLD_FREE_TITLES), errors="ignore")
        )
    )
    notes = {
        f"Counts are of the tested {result.study.row_noun}s, and rates have 95% intervals.": True,
        "Both are averaged over the repeats.": result.predictions["repeat"].max() > 0,
        f"A subgroup needs {MIN_OUTCOME_COUNT} patients with the event "
        f"and {MIN_OUTCOME_COUNT} without to be judged.": True,
        "Precision is withheld: this design does not tell how common the event is in a subgroup.": (
            not subgroups.has_precision(result)
        ),
    }
    st.caption(" ".join(text for text, applies in notes.items() if applies))
    result_widgets.render_table(formatted.filter(["Subgroup", *subgroups.THRESHOLD_FREE_TITLES]))
    result_widgets.render_csv_download(formatted, "subgroups-as-shown", "These tables")
    if (table["metric"] == "auroc").any():
        result_widgets.render_chart(
            plot_subgroup_metrics(table, get_series_styles(result.study)[choice.method]), table, "subgroups"
        )


@st.cache_resource(max_entries=4, show_spinner=False)
def _partition_patients(
    run_directory: str, subset_name: str, grouping_key: str, _result: Result, column: str
) -> SubgroupPartition:
    return subgroups.partition_patients(restrict_result(_result, subset_name), column)
