"""Performance by subgroup, and against the fraction of data masked."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ehrlab.figures.theme import (
    GREY,
    SeriesStyle,
    apply_layout,
    build_error_bars,
    build_interval_band,
    build_row_axis,
    move_legend_above,
)
from ehrlab.results.subgroups import SUBGROUP_METRICS
from ehrlab.results.summary import METRIC_DESCRIPTIONS, RATE_DESCRIPTIONS


def plot_masking_curves(
    table: pd.DataFrame, styles: Mapping[str, SeriesStyle], unit_name: str, *, show_intervals: bool = False
) -> go.Figure:
    """Plot each method against the masking rate, with a subplot for each metric."""
    definitions = METRIC_DESCRIPTIONS | RATE_DESCRIPTIONS
    metrics = [metric for metric in definitions if metric in set(table["metric"])]
    column_count = 4 if len(metrics) in (4, 7, 8) else min(len(metrics), 3)
    row_count = -(-len(metrics) // column_count)
    titles = [definitions[metric].name for metric in metrics]
    figure = make_subplots(
        row_count, column_count, subplot_titles=titles, horizontal_spacing=0.08, vertical_spacing=0.2
    )
    traces, numbers = [], table[["rate", "value", "low", "high"]].to_numpy(float)
    row_indices = table.groupby(["metric", "method"]).indices
    for metric, method in dict.fromkeys(zip(table["metric"], table["method"], strict=True)):
        style, index = styles[method], metrics.index(metric)
        rate, value, low, high = numbers[row_indices[metric, method]].T
        subplot_options = {"xaxis": f"x{index + 1}", "yaxis": f"y{index + 1}", "legendgroup": style.name}
        traces += build_interval_band(rate, low, high, style.color, **subplot_options) if show_intervals else []
        hover = "%{x:.0%} hidden: %{y:.3f} (%{customdata[0]:.3f} to %{customdata[1]:.3f})"
        points = {"x": rate, "y": value, "customdata": np.column_stack([low, high]), "hovertemplate": hover}
        traces.append(points | style.line_with_markers | subplot_options | {"showlegend": index == 0})
    figure.add_traces(traces)
    for index, metric in enumerate(metrics):
        if (ideal := definitions[metric].ideal) is not None:
            axis_references = {"xref": f"x{index + 1} domain", "yref": f"y{index + 1}"}
            figure.add_shape(
                type="line",
                x0=0,
                x1=1,
                y0=ideal,
                y1=ideal,
                line={"color": GREY, "dash": "dot", "width": 1},
                **axis_references,
            )
    x_axes = {"tickformat": ".0%", "tickangle": 0}
    apply_layout(figure, height=max(70 + 225 * row_count, 400), x_axes=x_axes, margin={"t": 30, "b": 66})
    move_legend_above(figure, line_length=160, offset=35 / (figure.layout.height - 110))
    figure.add_annotation(
        text=f"{unit_name} hidden", x=0.5, xref="paper", y=0, yref="paper", yshift=-52, showarrow=False
    )
    return figure.update_annotations(font_size=14)


def plot_subgroup_metrics(table: pd.DataFrame, style: SeriesStyle) -> go.Figure:
    """Plot each subgroup's value and interval, with a subplot for each metric."""
    metrics = [metric for metric in SUBGROUP_METRICS if metric in set(table["metric"])]
    names = table[table["metric"] == "auroc"]["subgroup"].tolist()
    figure = make_subplots(
        1, len(metrics), shared_yaxes=True, subplot_titles=[SUBGROUP_METRICS[metric].name for metric in metrics]
    )
    for column, metric in enumerate(metrics, 1):
        rows = table[table["metric"] == metric]
        points = go.Scatter(
            x=rows["value"],
            y=list(range(len(names))),
            error_x=build_error_bars(rows["value"], rows["low"], rows["high"]),
            mode="markers",
            marker={"color": style.color, "size": 10},
            hoverinfo="x",
        )
        figure.add_trace(points, 1, column)
        if metric in RATE_DESCRIPTIONS:
            figure.layout[f"xaxis{column}"].tickformat = ".0%"
        if (ideal := SUBGROUP_METRICS[metric].ideal) is not None:
            line = {"color": GREY, "dash": "dot", "width": 1}
            axis_references = {"xref": f"x{column}", "yref": f"y{column if column > 1 else ''} domain"}
            figure.add_shape(type="line", x0=ideal, x1=ideal, y0=0, y1=1, line=line, **axis_references)
    return apply_layout(
        figure.update_annotations(font_size=13),
        height=100 + 42 * len(names),
        x_axes={"nticks": 5, "tickangle": 0, "tickfont_size": 11},
        y_axes=build_row_axis(names, width=28) | {"showgrid": True},
        showlegend=False,
        margin_t=40,
    )
