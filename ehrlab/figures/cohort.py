"""Figures of the cohort: the patient flow, missingness, the study's window and patients' timelines."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ehrlab.figures.theme import (
    DECREASE_COLOR,
    GREY,
    INCREASE_COLOR,
    LEGEND_ABOVE_PLOT,
    ROW_HEIGHT,
    apply_layout,
    build_row_axis,
    escape_plotly_text,
    to_rgba,
    wrap_plotly_label,
)
from ehrlab.results.summary import format_period, format_schedule
from ehrlab.study import Study

_ENDPOINT_MARKERS = {
    "Event": ("x", INCREASE_COLOR),
    "Competing event": ("diamond", GREY),
    "Last contact": ("circle-open", GREY),
}


def plot_flow_diagram(flow: pd.DataFrame, *, noun: str) -> go.Figure:
    """Plot the patient flow from the input files to the analyzed sample, with a branch for each exclusion."""
    last_index, line, annotations = len(flow) - 1, {"type": "line", "line": {"color": GREY, "width": 1.5}}, []
    shapes = [line | {"x0": 0.14, "x1": 0.14, "y0": 0.33, "y1": last_index - 0.33}]
    for index, (step, count, people) in enumerate(flow[["step", "count", "people"]].to_numpy()):
        is_terminal = index in (0, last_index)
        count_text = f"{count:,} {escape_plotly_text(noun)}" if is_terminal else f"− {count:,}"
        people_text = "" if np.isnan(people) else f" ({'' if is_terminal else '− '}{people:,.0f} people)"
        left, color = (0, DECREASE_COLOR) if is_terminal else (0.22, GREY)
        if not is_terminal:
            shapes.append(line | {"x0": 0.14, "x1": left, "y0": index, "y1": index})
        box = {"line": {"color": color, "width": 1.2}, "fillcolor": to_rgba(color, 0.12 if is_terminal else 0.05)}
        shapes.append({"type": "rect", "x0": left, "x1": 1, "y0": index - 0.33, "y1": index + 0.33, **box})
        label = f"<b>{count_text}</b>{people_text}&nbsp; {wrap_plotly_label(step, width=48)}"
        position = {"x": left + 0.015, "y": index, "xanchor": "left", "align": "left", "showarrow": False}
        hover_text = escape_plotly_text(step, max_length=300)
        annotations.append(position | {"text": label, "hovertext": hover_text, "font_size": 13})
    hidden = {"visible": False, "fixedrange": True}
    return apply_layout(
        go.Figure(),
        height=10 + 58 * len(flow),
        shapes=shapes,
        annotations=annotations,
        xaxis=hidden | {"range": [-0.005, 1.005]},
        yaxis=hidden | {"range": [last_index + 0.4, -0.4]},
        margin={"l": 0, "r": 0, "t": 5, "b": 5},
    )


def plot_missingness_map(bands: pd.DataFrame) -> go.Figure:
    heatmap = go.Heatmap(
        z=bands.to_numpy().T,
        zmin=0,
        zmax=1,
        colorscale=[[0, to_rgba(DECREASE_COLOR, 0.08)], [1, DECREASE_COLOR]],
        ygap=2,
        colorbar={"title_text": "Missing", "tickformat": ".0%", "thickness": 10, "outlinewidth": 0},
        hovertemplate="%{z:.0%} missing<extra></extra>",
    )
    figure, band_positions = go.Figure(heatmap), pd.Series(range(len(bands)), bands.index).groupby(level=0, sort=False)
    for edge in band_positions.min().iloc[1:]:
        figure.add_vline(edge - 0.5, line={"color": INCREASE_COLOR, "width": 2})
    y_axis = {
        "tickvals": list(range(bands.shape[1])),
        "ticktext": [escape_plotly_text(name, max_length=40) for name in bands],
        "autorange": "reversed",
    }
    x_axis = {"tickvals": band_positions.mean().tolist(), "ticktext": list(band_positions.mean().index)}
    apply_layout(figure, height=max(200, 80 + 22 * bands.shape[1]), x="Patients", xaxis=x_axis, yaxis=y_axis)
    return figure.update_xaxes(showgrid=False).update_yaxes(showgrid=False)


def plot_patient_timelines(endings: pd.DataFrame, records: pd.DataFrame, study: Study) -> go.Figure:
    figure, row_by_patient = go.Figure(), {patient: index for index, patient in enumerate(endings["patient"])}
    start = -(study.window.lookback or max(-records["time"].min(), study.gap, 0) if len(records) else study.gap)
    if study.is_repeated:
        indexes = endings[["patient", "indexes"]].explode("indexes")
        figure.add_scatter(
            x=indexes["indexes"].astype(float),
            y=indexes["patient"].map(row_by_patient) - 0.3,
            name="Prediction",
            mode="markers",
            marker={"symbol": "triangle-down", "size": 7, "color": INCREASE_COLOR},
            hoverinfo="x",
        )
    else:
        figure.add_vrect(start, -study.gap, fillcolor=to_rgba(DECREASE_COLOR, 0.1), line_width=0, layer="below")
    if study.horizon and not study.is_repeated and endings["time"].notna().any():
        figure.add_vrect(0, study.horizon, fillcolor=to_rgba(INCREASE_COLOR, 0.08), line_width=0, layer="below")
    figure.add_vline(0, line={"color": GREY, "dash": "dot"})
    for used, name, color, size in ((True, "Record used", DECREASE_COLOR, 16), (False, "Record not used", GREY, 8)):
        trace_rows = records[records["used"] == used]
        marker = {"symbol": "line-ns", "size": size, "line": {"color": color, "width": 2}}
        figure.add_scatter(
            x=trace_rows["time"],
            y=trace_rows["patient"].map(row_by_patient),
            name=name,
            mode="markers",
            marker=marker,
            hoverinfo="x",
        )
    for name, trace_rows in endings.dropna().groupby("ending"):
        marker = {"symbol": _ENDPOINT_MARKERS[name][0], "color": _ENDPOINT_MARKERS[name][1], "size": 13}
        figure.add_scatter(
            x=trace_rows["time"],
            y=trace_rows["patient"].map(row_by_patient),
            name=name,
            mode="markers",
            marker=marker,
            hoverinfo="x",
        )
    labels = [
        f"{escape_plotly_text(patient, max_length=24)}: {ending.lower()}"
        for patient, ending in endings[["patient", "ending"]].to_numpy()
    ]
    return apply_layout(
        figure,
        height=340,
        x=f"{study.data.time_unit.capitalize()} from the {'first' if study.is_repeated else 'time of'} prediction",
        yaxis={
            "tickvals": list(row_by_patient.values()),
            "ticktext": labels,
            "range": [len(row_by_patient) - 0.5, -0.5],
        },
        legend=LEGEND_ABOVE_PLOT,
    )


MAX_TIMELINE_CODES = 12
_EFFECT_STYLES = {
    1: ("Raises the score", INCREASE_COLOR, "triangle-up"),
    -1: ("Lowers it", DECREASE_COLOR, "triangle-down"),
    0: ("No effect", GREY, "circle"),
}


def plot_record_timeline(records: pd.DataFrame, *, unit: str, height: int) -> go.Figure:
    """Plot one patient's records: a row for each of the most influential codes, annotated with its first and last
    value.
    """
    figure, labels, legend_names = go.Figure(), list[str](), set()
    for (code, _), code_records in list(records.groupby(["code", "domain"], sort=False))[:MAX_TIMELINE_CODES]:
        effect, row = code_records["effect"].iloc[0], len(labels)
        name, color, symbol = _EFFECT_STYLES[int(np.sign(effect))]
        values = ["" if pd.isna(value) else f"{value:,.4g}" for value in code_records["value"]]
        figure.add_scatter(
            x=code_records["time"],
            y=[row] * len(code_records),
            mode="markers",
            marker={"color": color, "symbol": symbol, "size": 10},
            text=values,
            hovertemplate="%{text}<extra></extra>" if any(values) else "Recorded<extra></extra>",
            name=name,
            legendgroup=name,
            showlegend=name not in legend_names,
        )
        if any(values):
            value_text = values[0] if len(values) == 1 else f"{values[0]} → {values[-1]}"
            figure.add_annotation(
                x=1, xref="paper", xanchor="left", xshift=4, y=row, text=value_text, showarrow=False, font_size=12
            )
        labels.append(code)
        legend_names.add(name)
    figure.add_vline(0, line={"color": GREY, "dash": "dot", "width": 1})
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom", "itemclick": False, "itemdoubleclick": False}
    return apply_layout(
        figure,
        height=max(height, 90 + ROW_HEIGHT * len(labels)),
        x=f"{unit.capitalize()} from the prediction",
        yaxis=build_row_axis(labels, width=26) | {"showgrid": True},
        legend=legend,
        margin_r=105,
    )


def plot_window_diagram(study: Study, *, has_records: bool, is_time_to_event: bool) -> go.Figure:
    """Draw the study's observation window, gap and outcome period as a diagram that is not to scale."""
    window, unit = study.window, study.data.time_unit
    window_text = f"the {format_period(window.lookback, unit)} before" if window.lookback else "all history"
    outcome_text = (
        f"within {format_period(study.horizon, unit)}" if is_time_to_event and study.horizon else "as recorded"
    )
    outcome_text = "before the stay ends" if study.outcome.at_risk_until and not is_time_to_event else outcome_text
    outcome_text = "being a case, on the case's date" if study.outcome.sampling_design == "matched" else outcome_text
    gap = 1.6 if study.gap else 0
    spans = [
        (
            -6,
            -gap,
            DECREASE_COLOR,
            f"<b>Records used</b><br>{window_text}" if has_records else "<b>Patient table</b><br>taken as known",
        ),
        *([(-gap, 0, GREY, f"<b>Gap</b><br>{format_period(study.gap, unit)}")] if gap else []),
        (0, 5, INCREASE_COLOR, f"<b>Outcome</b><br>{outcome_text}"),
    ]
    figure = go.Figure()
    for start, end, color, label in spans:
        shading = {"fillcolor": to_rgba(color, 0.14), "line": {"color": color, "width": 1.5}}
        figure.add_shape(type="rect", x0=start, x1=end, y0=0, y1=1, **shading)
        figure.add_annotation(x=(start + end) / 2, y=0.5, text=label, showarrow=False, font_size=14)
    index_text = "<b>Prediction is made (index)</b>"
    figure.add_annotation(x=0, y=1, text=index_text, ax=0, ay=-28, arrowhead=2, arrowcolor=GREY, font_size=14)
    if rule := window.repeated_index:
        for step in (1, 2, 3):  # the later windows, each shifted to the right and drawn as a thin bar
            offset, top = 0.8 * step, -0.04 - 0.16 * (step - 1)
            for start, end, color, _ in spans:
                left = start if start == -6 and not window.lookback else start + offset
                bar = {"x0": left, "x1": end + offset, "y0": top - 0.11, "y1": top, "line_width": 0}
                figure.add_shape(type="rect", fillcolor=to_rgba(color, 0.35), **bar)
        schedule = escape_plotly_text(format_schedule(rule, unit, str(rule.each)), max_length=90)
        figure.add_annotation(x=0, y=-0.72, text=f"<b>Repeated</b> {schedule}", showarrow=False, font_size=14)
    hidden_axis = {"visible": False, "fixedrange": True}
    return apply_layout(
        figure,
        height=195 if rule else 125,
        xaxis=hidden_axis | {"range": [-6.02, 7.42 if rule else 5.02]},
        yaxis=hidden_axis | {"range": [-0.92 if rule else -0.03, 1.6]},
        margin={"l": 0, "r": 0, "t": 5, "b": 0},
    )
