"""Render the report: one offline HTML file with a summary of each slide, then the detailed tables and charts.

Only ``render_report_html`` receives the ``Result``. The sections are built from its disclosure-controlled view.
"""

import base64
import gzip
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain

import pandas as pd
from jinja2.utils import htmlsafe_json_dumps
from plotly.offline import get_plotlyjs
from plotly.utils import PlotlyJSONEncoder

from ehrlab.audit.audit import NO_FINDINGS_MESSAGE
from ehrlab.core.errors import format_noun_count
from ehrlab.core.version import __version__
from ehrlab.figures.nomogram import Nomogram, plot_nomogram
from ehrlab.figures.theme import PLOTLY_CONFIG
from ehrlab.report import aggregate_charts, explorer_data
from ehrlab.report.disclosure.controlled_result import DisclosureControlledResult
from ehrlab.report.html_blocks import Block, BulletList, ChartPair, EmbeddedData, Paragraph, ThresholdExplorerBlock
from ehrlab.report.slides import build_slides, threshold_slides
from ehrlab.report.slides.model import BarChart, Slide, format_footer
from ehrlab.report.slides.vector_plot import VectorPlot
from ehrlab.report.table_sections import build_bias_section, build_models_section, build_table_blocks
from ehrlab.report.templates import read_assets, render_template
from ehrlab.report.time_section import build_time_section
from ehrlab.report.validation_sections import build_centers_section, build_curve_blocks, build_updates_section
from ehrlab.results import complete_cases, method_comparison, schemas, summary
from ehrlab.results.late_results import DELAY_HELP
from ehrlab.results.provenance import Provenance
from ehrlab.results.result import Result
from ehrlab.results.threshold_metrics import format_threshold


@dataclass(frozen=True)
class _SlideSummary:
    topic: str
    title: str
    blocks: list[Block]
    trailing_blocks: list[Block]  # rendered after the summary's section


@cache
def _compress_plotly_script() -> str:
    """Return plotly.js as gzip in Base64, which takes 2 MB instead of 5. ``assets/report.js`` decompresses it."""
    return base64.b64encode(gzip.compress(get_plotlyjs().encode(), compresslevel=4, mtime=0)).decode()


def render_report_html(result: Result, provenance: Provenance | None = None) -> str:
    """Return the report of ``result``. ``provenance`` labels the header and every download."""
    provenance = provenance or Provenance()
    aggregates, embedded = DisclosureControlledResult(result), EmbeddedData(provenance)
    summaries = [_build_slide_summary(embedded, aggregates, slide) for slide in build_slides(aggregates)]
    sections = {title: blocks for title, blocks in _build_sections(embedded, aggregates) if blocks}
    method_name = aggregates.method_names[aggregates.choice.method]
    script_data = {
        "charts": embedded.charts,
        "files": embedded.files,
        "board": explorer_data.build_controlled_explorer_data(aggregates),
        "config": PLOTLY_CONFIG,
        "fileNames": {name: provenance.format_file_name(name) for name in embedded.files},
        "caption": provenance.format_caption(),
        "boardProvenance": provenance.format_board_template(method_name, aggregates.choice.scale),
    }
    return render_template(
        "report.html.jinja",
        style=read_assets("threshold-explorer.css", "report.css"),
        compressed_plotly=_compress_plotly_script(),
        script=read_assets("figure-image.js", "threshold-explorer.js", "report.js"),
        data=htmlsafe_json_dumps(script_data, cls=PlotlyJSONEncoder, ensure_ascii=False),
        title=aggregates.study.report.title or provenance.labels.get("study") or aggregates.title,
        provenance=provenance.format_caption(),
        notice=format_footer(aggregates.minimum_count),
        summaries=summaries,
        sections=sections,
        version=__version__,
    )


def _append_note(blocks: list[Block], note: str) -> list[Block]:
    """Return ``blocks`` followed by ``note``, or nothing if ``blocks`` is empty."""
    return [*blocks, Paragraph(note, is_note=True)] if blocks else []


def _build_slide_summary(embedded: EmbeddedData, aggregates: DisclosureControlledResult, slide: Slide) -> _SlideSummary:
    name, exhibit = "-".join(slide.topic.lower().replace(",", "").split()), slide.exhibit
    blocks: list[Block] = []
    if isinstance(exhibit, BarChart):
        blocks.append(embedded.add_chart(name, aggregate_charts.plot_bar_chart(exhibit), exhibit.table))
    elif isinstance(exhibit, Nomogram):
        blocks.append(embedded.add_chart(name, plot_nomogram(exhibit), exhibit.table))
    elif isinstance(exhibit, VectorPlot):
        blocks.append(embedded.add_chart(name, exhibit.figure, exhibit.table))
    elif exhibit is not None:
        blocks += embedded.add_table(name, exhibit)
    blocks.append(BulletList([*slide.bullet_points, *chain.from_iterable(slide.limitations)]))
    explorer = (
        _build_threshold_explorer(embedded, aggregates) if slide.topic == threshold_slides.THRESHOLD_TOPIC else []
    )
    return _SlideSummary(slide.topic, slide.title, blocks, [Paragraph(slide.footnote, is_note=True), *explorer])


def _build_threshold_explorer(embedded: EmbeddedData, aggregates: DisclosureControlledResult) -> list[Block]:
    if (rows := explorer_data.build_explorer_table(aggregates)).empty:
        return []
    note = (
        f"The slider has {format_noun_count(len(rows), 'stop')}, "
        f"with at least {aggregates.minimum_count} patients between any two."
    )
    if len(aggregates.threshold_tables.ranged):
        note += (
            f" Where a count would be below {aggregates.minimum_count}, figures are given as ranges, and the marks "
            "show the worse end."
        )
    block = ThresholdExplorerBlock("thresholds", note)
    embedded.add_csv(block.name, rows)
    return [block]


def _build_sections(
    embedded: EmbeddedData, aggregates: DisclosureControlledResult
) -> Iterator[tuple[str, list[Block]]]:
    """Yield the title and blocks of each detailed section. A section without blocks is omitted from the report."""
    yield "The patients", build_table_blocks(embedded, "table-1", [aggregates.table_one])
    yield "Sample size", build_table_blocks(embedded, "sample-size", [aggregates.sample_size_table])
    yield "All methods", _build_performance_section(embedded, aggregates)
    differences = embedded.add_table("differences", aggregates.differences)
    yield (
        f"Compared with: {aggregates.method_names[aggregates.comparator[0]]}",
        _append_note(differences, method_comparison.DIFFERENCES_HELP),
    )
    yield "Calibration", _build_calibration_section(embedded, aggregates) + build_curve_blocks(embedded, aggregates)
    yield "What updating gains", build_time_section(embedded, aggregates)
    yield "Across centres", build_centers_section(embedded, aggregates)
    if figure := aggregate_charts.plot_controlled_net_benefit(aggregates):
        rows = aggregates.curves[["method", "threshold", "net_benefit", "everyone"]].dropna()
        yield (
            "Decision curves",
            _append_note([embedded.add_chart("decisions", figure, rows)], method_comparison.NET_BENEFIT_HELP),
        )
    yield "Subgroups", _build_subgroup_section(embedded, aggregates)
    rows = aggregates.get_cohort_differences(schemas.HOLDOUT_DIFFERENCES)
    yield "How the patients held out differ", _build_cohort_differences(embedded, "holdout-differences", rows)
    if aggregates.external:
        yield "In the second cohort", _build_external_section(embedded, aggregates)
    yield "Updated models", build_updates_section(embedded, aggregates)
    if len(aggregates.masking):
        rows = aggregates.masking.assign(masking_unit=aggregates.masking_unit)
        yield (
            "With data missing",
            [embedded.add_chart("masking", aggregate_charts.plot_controlled_masking(aggregates), rows)],
        )
    yield "With late results", _append_note(embedded.add_table("late-results", aggregates.delay_metrics), DELAY_HELP)
    yield "The final models", build_models_section(embedded, aggregates)
    yield "Top features", _build_feature_section(embedded, aggregates)
    decisions = aggregates.decisions
    yield "Recorded decisions", embedded.add_table("recorded-decisions", decisions.loc[:, decisions.any()])
    yield "Risk of bias", build_bias_section(embedded, aggregates)
    yield "Notes", _build_notes_section(embedded, aggregates)


def _build_performance_section(embedded: EmbeddedData, aggregates: DisclosureControlledResult) -> list[Block]:
    table = aggregates.format_metrics_table(summary.DISCRIMINATION_METRICS)
    blocks = [Paragraph(aggregates.verdict), *embedded.add_table("metrics", table, aggregates.metrics_download)]
    if aggregates.other_subsets or aggregates.subset_name:
        blocks = _append_note(blocks, complete_cases.SUBSETS_HELP)
    metrics = [
        summary.METRIC_DESCRIPTIONS[name]
        for name in summary.DISCRIMINATION_METRICS
        if name in set(aggregates.metrics["metric"])
    ]
    blocks = _append_note(blocks, " ".join(f"{metric.name}: {metric.meaning}" for metric in metrics))
    if aggregates.curves.empty:
        return blocks
    rows = aggregates.curves[["method", "threshold", "sensitivity", "specificity", "precision"]]
    curves = ChartPair(
        embedded.add_chart("roc", aggregate_charts.plot_controlled_roc(aggregates), rows, "ROC curves"),
        embedded.add_chart(
            "precision-recall",
            aggregate_charts.plot_controlled_precision_recall(aggregates),
            rows,
            "Precision-recall curves",
        ),
    )
    note = "Curves join only the thresholds that may be shown. The table's figures are from every patient's own score."
    return _append_note([*blocks, curves], note)


def _build_calibration_section(embedded: EmbeddedData, aggregates: DisclosureControlledResult) -> list[Block]:
    if blocks := embedded.add_table("calibration", aggregates.format_metrics_table(summary.CALIBRATION_METRICS)):
        blocks.append(Paragraph(summary.format_prevalence_note(aggregates.study)))
    if not (
        groups := {
            method: rows for method in aggregates.method_names if len(rows := aggregates.compute_risk_groups(method))
        }
    ):
        return blocks
    rows = pd.concat(groups, names=["method"]).reset_index("method")
    caption = "Groups of rising risk. Where risks come true, they lie on the diagonal"
    blocks.append(
        embedded.add_chart(
            "risk-groups", aggregate_charts.plot_controlled_calibration(aggregates, groups), rows, caption
        )
    )
    return _append_note(blocks, aggregates.log_rank_text)


def _build_subgroup_section(embedded: EmbeddedData, aggregates: DisclosureControlledResult) -> list[Block]:
    blocks: list[Block] = []
    for number, (column, rows) in enumerate(aggregates.subgroups.items(), 1):
        blocks += embedded.add_table(f"subgroups-{number}", rows.rename(columns={"Subgroup": column})) or [
            Paragraph(f"{column}: its subgroups are too small to show, or differ from those above by too few patients.")
        ]
    row, choice = aggregates.threshold_tables.exact_row, aggregates.choice
    threshold_text = "" if row is None else f", at a threshold of {format_threshold(row['threshold'], choice.scale)}"
    introduction = (
        f"{aggregates.method_names[choice.method]}{threshold_text}. Subgroups with a count below "
        f"{aggregates.minimum_count} are "
        "left out, with any that would reveal one by subtraction, within a column or across columns. Among many "
        "subgroups, some will differ by chance."
    )
    return [Paragraph(introduction), *blocks] if blocks else []


def _build_external_section(embedded: EmbeddedData, aggregates: DisclosureControlledResult) -> list[Block]:
    blocks: list[Block] = []
    for name, metrics in {
        "discrimination": summary.DISCRIMINATION_METRICS,
        "calibration": summary.CALIBRATION_METRICS,
    }.items():
        blocks += embedded.add_table(f"second-cohort-{name}", aggregates.format_metrics_table(metrics, external=True))
    blocks += build_curve_blocks(embedded, aggregates, external=True)
    rows = aggregates.get_cohort_differences(schemas.EXTERNAL_DIFFERENCES)
    return blocks + _build_cohort_differences(embedded, "external-differences", rows)


def _build_cohort_differences(embedded: EmbeddedData, name: str, rows: pd.DataFrame) -> list[Block]:
    note = "A standardised difference above 0.1 is noticeable, and above 0.5 large."
    return _append_note(embedded.add_table(name, rows), note)


def _build_feature_section(embedded: EmbeddedData, aggregates: DisclosureControlledResult) -> list[Block]:
    top_features, note = aggregates.top_features
    blocks = embedded.add_table("top-features", top_features)
    if note:
        blocks.append(Paragraph(note, is_note=True))
    if len(rows := aggregates.feature_effects):
        caption = f"{aggregates.method_names[aggregates.choice.method]}: the effect of low, middle and high values"
        figure = aggregate_charts.plot_tertile_effects(rows, aggregates.effect_scale)
        blocks.append(embedded.add_chart("effects", figure, rows.drop(columns="yes_no"), caption))
    return blocks


def _build_notes_section(embedded: EmbeddedData, aggregates: DisclosureControlledResult) -> list[Block]:
    notes, withheld_count = aggregates.notes
    items = [NO_FINDINGS_MESSAGE] if aggregates.findings.empty else []
    items += [f"{name} failed, and has no results." for name in aggregates.failed_method_names]
    items += filter(None, [aggregates.imputation_note])
    if withheld_count:
        items.append(f"Left in the dashboard, as they may quote the data: {format_noun_count(withheld_count, 'note')}.")
    return embedded.add_table("notes", notes) + ([BulletList(items)] if items else [])
