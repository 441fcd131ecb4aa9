"""Show a variable's first rows, distribution and missing share."""

import streamlit as st

from ehrlab.dashboard.components import result_widgets
from ehrlab.dashboard.components.markdown import escape_markdown
from ehrlab.figures.theme import PLOTLY_CONFIG
from ehrlab.figures.variables import plot_distribution
from ehrlab.sampling.variable_preview import VariablePreview


def render_variable_preview(preview: VariablePreview, key: str, *, noun: str = "Patients") -> None:
    rows_column, distribution_column = st.columns(2)
    with rows_column:
        result_widgets.render_table(preview.first_rows)
    with distribution_column:
        st.markdown(
            f"Missing for **{preview.missing_count:,} of {preview.row_count:,}** "
            f"({preview.missing_count / max(preview.row_count, 1):.0%}), before any eligibility rule. {preview.summary}"
        )
        if len(preview.distribution):
            st.plotly_chart(plot_distribution(preview.distribution, noun=noun), key=key, config=PLOTLY_CONFIG)
    for diagnostic in preview.diagnostics:
        st.caption(escape_markdown(diagnostic))
