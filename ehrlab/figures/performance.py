"""ROC, precision-recall and decision curves."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from ehrlab.figures.theme import GREY, SeriesStyle, apply_layout

_PERCENT_AXIS = {"range": [-0.015, 1.02], "tickformat": ".0%", "dtick": 0.2, "showgrid": True}
_CHANCE_LINE = {
    "mode": "lines",
    "line": {"color": GREY, "dash": "dot", "width": 1.2},
    "hoverinfo": "skip",
    "showlegend": False,
}


def plot_roc_curves(
    points: pd.DataFrame, styles: Mapping[str, SeriesStyle], *, series_column: str = "method", height: int = 380
) -> go.Figure:
    figure = go.Figure(go.Scatter(x=[0, 1], y=[0, 1], **_CHANCE_LINE))
    hover = "%{y:.0%} of events caught, %{x:.0%} of the others flagged"
    for series, rows in points.groupby(series_column, sort=False):
        style = styles[series]
        figure.add_scatter(
            x=1 - rows["specificity"],
            y=rows["sensitivity"],
            name=style.name,
            mode="lines",
            line=style.line,
            hovertemplate=hover,
        )
    return apply_layout(
        figure,
        height=height,
        x="False alarms (1 − specificity)",
        y="Events caught (sensitivity)",
        xaxis=_PERCENT_AXIS,
        yaxis=_PERCENT_AXIS,
    )


def plot_precision_recall_curves(
    points: pd.DataFrame,
    styles: Mapping[str, SeriesStyle],
    *,
    event_rate: float | None,
    series_column: str = "method",
    height: int = 380,
) -> go.Figure:
    """Plot a curve for each value of ``series_column``, and a chance line unless ``event_rate`` is None."""
    figure = go.Figure()
    if event_rate is not None:
        figure.add_scatter(x=[0, 1], y=[event_rate, event_rate], **_CHANCE_LINE)
        figure.add_annotation(
            x=0,
            y=event_rate,
            text=f"Guessing: {event_rate:.1%}",
            xanchor="left",
            yanchor="top" if event_rate > 0.08 else "bottom",
            showarrow=False,
        )
    hover = "%{x:.0%} of events caught, %{y:.0%} of those flagged have the event"
    for series, rows in points.groupby(series_column, sort=False):
        style = styles[series]
        # A step line, since linear interpolation between two points of this curve is not attainable.
        line = style.line | {"shape": "vh"}
        figure.add_scatter(
            x=rows["sensitivity"],
            y=rows["precision"].bfill(),
            name=style.name,
            mode="lines",
            line=line,
            hovertemplate=hover,
        )
    x, y = "Events caught (sensitivity)", "Flags that are right (precision)"
    return apply_layout(figure, height=height, x=x, y=y, xaxis=_PERCENT_AXIS, yaxis=_PERCENT_AXIS)


def plot_decision_curves(
    table: pd.DataFrame,
    styles: Mapping[str, SeriesStyle],
    *,
    marked_threshold: float | None = None,
    height: int = 380,
    noun: str = "patient",
) -> go.Figure:
    figure, reference_rows = go.Figure(), table.drop_duplicates("threshold").sort_values("threshold")
    lines = [
        (styles[method].name, styles[method].line, rows["threshold"], rows["net_benefit"])
        for method, rows in table.groupby("method", sort=False)
    ]
    lines.append(
        (
            "Flag everyone",
            {"color": GREY, "dash": "dash", "width": 1.4},
            reference_rows["threshold"],
            reference_rows["everyone"],
        )
    )
    lines.append(
        (
            "Flag nobody",
            {"color": GREY, "dash": "dot", "width": 1.4},
            reference_rows["threshold"],
            0 * reference_rows["threshold"],
        )
    )
    for name, line, thresholds, benefit in lines:
        figure.add_scatter(x=thresholds, y=1000 * benefit, name=name, mode="lines", line=line, hovertemplate="%{y:.1f}")
    if marked_threshold is not None:
        figure.add_vline(marked_threshold, line={"color": "#F2B705", "width": 2.5})
    max_benefit = 1000 * reference_rows["everyone"].max()
    return apply_layout(
        figure,
        height=height,
        x="Flag patients whose risk is at least",
        y=f"Net benefit per 1,000 {noun}s",
        xaxis={"tickformat": ".2~%", "range": [0, reference_rows["threshold"].max()]},
        yaxis_range=[-0.15 * max_benefit, 1.05 * max_benefit],
        hovermode="x unified",
    )
