"""The colors, layout and text escaping that all figures share."""

import html
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import plotly.graph_objects as go

from ehrlab.results.summary import get_display_names
from ehrlab.study import Study

GREY = "#7d8794"
GRID_COLOR = "rgba(125, 135, 148, 0.22)"
INCREASE_COLOR, DECREASE_COLOR = "#C2410C", "#2563A8"
ROW_HEIGHT = 34  # pixels; fits a label of two lines
PLOTLY_CONFIG = {"displaylogo": False, "showSendToCloud": False, "displayModeBar": False}
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot", "2px,7px", "9px,3px,2px,3px,2px,3px")
# Legend positions: just above the plot area, or at the figure's top, above its subplot titles.
LEGEND_ABOVE_PLOT = {"orientation": "h", "y": 1.02, "yanchor": "bottom"}
LEGEND_AT_TOP = {"orientation": "h", "y": 1, "yref": "container", "yanchor": "top", "x": 0}
_CATEGORY_COLORS = ("#1F2933", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # after Okabe and Ito
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "star", "triangle-down")
_SHARED_LAYOUT = {
    "margin": {"l": 10, "r": 15, "t": 15, "b": 10},
    "font": {"size": 14},
    "legend": {"bgcolor": "rgba(0, 0, 0, 0)", "font": {"size": 13}},
    "hoverlabel": {"namelength": -1},
}
_SHARED_AXIS = {
    "gridcolor": GRID_COLOR,
    "zeroline": False,
    "automargin": True,
    "tickfont": {"size": 13},
    "title": {"font": {"size": 14}},
}


@dataclass(frozen=True)
class SeriesStyle:
    name: str  # already escaped
    color: str
    dash: str
    symbol: str

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.color, "dash": self.dash, "width": 2.5}

    @property
    def line_with_markers(self) -> dict[str, Any]:
        """The options of a scatter trace that draws a line with a marker at each point."""
        marker = {"symbol": self.symbol, "size": 7}
        return {"name": self.name, "mode": "lines+markers", "line": self.line, "marker": marker}


def get_series_styles(study: Study) -> dict[str, SeriesStyle]:
    """Return each method's style. Dashes and symbols differ as well as colors, for color-blind readers."""
    display_names, patterns = get_display_names(study), zip(study.compared, cycle(_DASHES), cycle(_SYMBOLS))
    return {
        method.key: SeriesStyle(escape_plotly_text(display_names[method.key]), method.color, dash, symbol)
        for method, dash, symbol in patterns
    }


def get_category_styles(names: Iterable[str]) -> dict[str, SeriesStyle]:
    """Return a style for each of ``names``, for series that are not methods."""
    patterns = zip(names, cycle(_CATEGORY_COLORS), cycle(_DASHES), cycle(_SYMBOLS))
    return {name: SeriesStyle(escape_plotly_text(name), color, dash, symbol) for name, color, dash, symbol in patterns}


def escape_plotly_text(value: object, *, max_length: int = 60) -> str:
    """Escape ``value`` for Plotly, which renders tags and links, and truncate its middle to ``max_length``
    characters."""
    return html.escape(_truncate_label(str(value), max_length), quote=False).replace("%{", "&#37;{")


def wrap_plotly_label(value: object, *, width: int) -> str:
    """Like ``escape_plotly_text``, on up to two lines of ``width`` characters."""
    first, *rest = textwrap.wrap(full_text := " ".join(str(value).split()), width) or [""]
    return escape_plotly_text(first, max_length=width) + (
        f"<br>{escape_plotly_text(full_text[len(first) :].strip(), max_length=width)}" if rest else ""
    )


def _truncate_label(full_text: str, max_length: int) -> str:
    suffix_length = min(14, max_length // 2)
    return (
        full_text
        if len(full_text) <= max_length
        else f"{full_text[: max_length - suffix_length - 1]}…{full_text[-suffix_length:]}"
    )


def build_row_axis(names: Iterable[object], *, width: int) -> dict[str, object]:
    """Return a y axis with a row for each of ``names``, the first on top. Rows are numbered, as truncated names may
    collide.
    """
    labels = [wrap_plotly_label(name, width=width) for name in names]
    return {
        "tickvals": list(range(len(labels))),
        "ticktext": labels,
        "range": [len(labels) - 0.4, -0.6],
        "showgrid": False,
        "tickfont_size": 12 if any("<br>" in label for label in labels) else 13,
    }


def move_legend_above(figure: go.Figure, *, line_length: int, offset: float = 0.02) -> go.Figure:
    """Move the legend above the plot, and increase the figure's height to fit it.

    About ``line_length`` characters fit on a line. ``offset`` is the gap below the legend, as a fraction of the plot's
    height.
    """
    lengths = [len(trace.name) + 9 for trace in figure.data if trace.name and trace.showlegend is not False]
    line_count = -(-len(lengths) // max(line_length // max(lengths, default=1), 1))
    position = {
        "orientation": "h",
        "x": 0,
        "xanchor": "left",
        "y": 1 + offset,
        "yanchor": "bottom",
        "traceorder": "normal",
    }
    return figure.update_layout(height=figure.layout.height + 20 * line_count, legend=position, showlegend=True)


def to_rgba(color: str, opacity: float) -> str:
    return f"rgba({int(color[1:3], 16)}, {int(color[3:5], 16)}, {int(color[5:7], 16)}, {opacity})"


def build_interval_band(x: Any, low: Any, high: Any, color: str, **options: Any) -> list[dict[str, Any]]:
    """Return the two traces that shade the interval from ``low`` to ``high``."""
    # Dictionaries, because a figure would validate a ``go.Scatter`` a second time.
    edge = {"x": x, "mode": "lines", "line_width": 0, "showlegend": False, "hoverinfo": "skip", **options}
    return [edge | {"y": low}, edge | {"y": high, "fill": "tonexty", "fillcolor": to_rgba(color, 0.1)}]


def build_error_bars(value: Any, low: Any, high: Any) -> dict[str, Any]:
    """Return the interval as a trace's ``error_x`` or ``error_y``."""
    return {"array": high - value, "arrayminus": value - low, "thickness": 1.3, "width": 3}


def apply_layout(
    figure: go.Figure,
    *,
    height: int,
    x: str | None = None,
    y: str | None = None,
    x_axes: Mapping[str, Any] = frozendict(),
    y_axes: Mapping[str, Any] = frozendict(),
    **layout: Any,
) -> go.Figure:
    """Apply the shared layout and the axis titles ``x`` and ``y``, then the overrides.

    ``x_axes`` and ``y_axes`` override the axes of every subplot, and ``layout`` overrides anything.
    """
    # Merging dictionaries and assigning the result takes a fifth of the time of ``update_layout``.
    merged = figure.layout.to_plotly_json()
    merged.pop("template", None)
    axis_overrides = {
        "xaxis": go.layout.XAxis(title_text=x, **x_axes).to_plotly_json(),
        "yaxis": go.layout.YAxis(title_text=y, **y_axes).to_plotly_json(),
    }
    axes = {name: axis_overrides[name[:5]] for name in (*axis_overrides, *merged) if name[:5] in axis_overrides}
    overrides = go.Layout(height=height, **layout).to_plotly_json()
    for update in (_SHARED_LAYOUT, dict.fromkeys(axes, _SHARED_AXIS), axes, overrides):
        merged = _merge_dictionaries(merged, update)
    figure.layout = merged
    return figure


def _merge_dictionaries(base: dict[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merge_dictionaries(base.get(key, {}), value) if isinstance(value, dict) else value
        for key, value in update.items()
    }
