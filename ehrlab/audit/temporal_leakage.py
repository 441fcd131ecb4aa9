"""Detect temporal leakage: codes just before the event, and class differences in calendar time or record length."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ehrlab.audit.leakage_finding import LeakageFinding, SuspectFeatures, propose_exclusion
from ehrlab.audit.target_leakage import list_source_codes
from ehrlab.audit.univariate_separation import ClassHistogram, is_auroc_significant, is_enrichment_significant
from ehrlab.core.arrays import Bools, Floats
from ehrlab.core.errors import format_quoted_list
from ehrlab.data.cohort import Cohort
from ehrlab.data.parsing.dates import format_iso_dates
from ehrlab.results.summary import format_period
from ehrlab.sampling import window
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.selection import Selection
from ehrlab.sampling.window import PatientTimestamps
from ehrlab.settings import SECONDS_PER_UNIT
from ehrlab.study import Study

LATE_CODES_SUBJECT, CALENDAR_SUBJECT, RECORD_LENGTH_SUBJECT = (
    "codes just before the event",
    "calendar time",
    "length of record",
)
MIN_SEPARATION_AUROC = 0.75
_INTERVAL_FRACTIONS = (0.003, 0.01, 0.03, 0.1, 0.2)  # of the window length
_MAX_INTERVAL_DAYS = 90  # an earlier code is a valid early sign


def find_pre_event_codes(sample: Sample, study: Study) -> Iterator[LeakageFinding]:
    """Find codes that cluster in the final interval of the cases' windows, but not of other patients' windows."""
    if 2 * sample.time_series.get_statistic("records").sum() < sample.time_series.record_count:
        # Each interval scans all stored records, so drop those of other patients.
        sample = replace(sample, time_series=sample.time_series.filter_records(slice(None)))
    time_series, ages = sample.time_series, sample.time_series.get_record_ages()
    if not len(ages) or not (
        window_length := sample.window_length or float(np.quantile(ages[:: len(ages) // 10**6 + 1], 0.95))
    ):
        return
    max_interval = _round_duration(
        _MAX_INTERVAL_DAYS * SECONDS_PER_UNIT["days"] / SECONDS_PER_UNIT[study.data.time_unit]
    )
    intervals = dict.fromkeys(
        min(_round_duration(window_length * fraction), max_interval) for fraction in _INTERVAL_FRACTIONS
    )
    excess_by_interval = {interval: _compute_excess_cases(sample, interval) for interval in intervals}
    # Choose the shortest interval that captures 95% of each code's maximum excess.
    max_excess = np.array(list(excess_by_interval.values())).max(axis=0)
    if not len(codes := np.flatnonzero(max_excess)):
        return
    codes = codes[np.argsort(-max_excess[codes], kind="stable")]
    interval = max(
        next(candidate for candidate, cases in excess_by_interval.items() if cases[code] >= 0.95 * max_excess[code])
        for code in codes
    )
    unit, gap = study.data.time_unit, study.gap + interval
    suggested_fix = (f"Ignore the last {format_period(gap, unit)}", {"window.gap": gap})
    if interval > window_length / 2:
        suggested_fix = propose_exclusion(study, *(name for code in codes for name in list_source_codes(sample, code)))
    yield LeakageFinding(
        "late codes",
        LATE_CODES_SUBJECT,
        "Some codes cluster just before the event",
        "In patients with the event, and hardly in others, "
        f"{format_quoted_list(time_series.codes.labels[code] for code in codes)} "
        f"crowd{'s' * (len(codes) == 1)} into the last {format_period(gap, unit)} before it.",
        "Such records are usually the work-up of an event that someone already suspects. A model that relies on them "
        "gives no early warning.",
        *suggested_fix,
        features=SuspectFeatures(code_indices=tuple(codes.tolist()), max_record_age=interval),
    )


def _compute_excess_cases(sample: Sample, interval: float) -> Floats:
    """Return, per code, the excess of cases with a record in the final ``interval``; 0 unless the code clusters
    there."""
    time_series, outcomes, arrays = sample.time_series, sample.outcomes, sample.time_series.arrays
    recent_counts = np.add.reduceat(arrays.age < interval, arrays.offsets[:-1], dtype=np.int32)[
        time_series.series_index
    ]
    record_counts, code_count = time_series.get_statistic("records"), len(time_series.codes.keys)
    # With a timed outcome, only events within ``interval`` of the index can have records just before them.
    is_case = outcomes.is_case if outcomes.duration is None else outcomes.is_case & (outcomes.duration <= interval)
    totals, class_masks = (
        (int(is_case.sum()), int((~is_case).sum())),
        (is_case[time_series.patient], ~is_case[time_series.patient]),
    )
    cases, non_cases = (time_series.count_by_code((recent_counts > 0) & class_mask) for class_mask in class_masks)
    case_recent_counts, case_record_counts = (
        np.bincount(time_series.code, counts * class_masks[0], code_count) for counts in (recent_counts, record_counts)
    )
    baseline_fraction = recent_counts[class_masks[1]].sum() / max(record_counts[class_masks[1]].sum(), 1)
    is_clustered = (cases >= max(5, 0.2 * totals[0])) & (cases * totals[1] >= 5 * non_cases * totals[0])
    is_clustered &= case_recent_counts >= max(0.4, 2 * baseline_fraction) * case_record_counts
    if outcomes.duration is not None:  # a recent illness often predicts an early event, but rarely in most patients
        is_clustered &= cases >= non_cases
    for code in np.flatnonzero(is_clustered):
        is_clustered[code] = is_enrichment_significant(
            cases[code], non_cases[code], *totals, code_count * len(_INTERVAL_FRACTIONS)
        )
    return (cases - non_cases * totals[0] / max(totals[1], 1)) * is_clustered


def find_calendar_confounding(study: Study, selection: Selection) -> Iterator[LeakageFinding]:
    if (index := selection.index) is None:
        return
    index_times, is_case = index.value[selection.included_mask], selection.sample.outcomes.is_case
    if not _is_separating(index_times, is_case):
        return

    def format_times(*times: float) -> list[str]:
        days = format_iso_dates(np.array(times), np.ones(len(times), bool)) if index.is_date else None
        return [f"{time:.10g}" for time in times] if days is None else days.tolist()

    ranges = np.array(
        [np.quantile(index_times[class_mask], [0.05, 0.95], method="nearest") for class_mask in (is_case, ~is_case)]
    )
    start, end = ranges[:, 0].max(), ranges[:, 1].min()
    in_overlap, (first, last) = (index_times >= start) & (index_times <= end), format_times(start, end)
    suggested_fix = f"Keep only {first} to {last}", {"cohort.index_from": first, "cohort.index_until": last}
    yield LeakageFinding(
        "calendar",
        CALENDAR_SUBJECT,
        "Patients with and without the event come from different times",
        "The median time of prediction is {} with the event, and {} without.".format(
            *format_times(*(float(np.median(index_times[class_mask])) for class_mask in (is_case, ~is_case)))
        ),
        "Codes, tests and drugs change over the years, so a model can learn the date instead of the disease.",
        *(suggested_fix if min((in_overlap & is_case).sum(), (in_overlap & ~is_case).sum()) >= 10 else ("", {})),
        features=SuspectFeatures(confounder=index_times),
    )


def find_record_length_confounding(cohort: Cohort, study: Study, selection: Selection) -> Iterator[LeakageFinding]:
    if selection.index is None or not cohort.records.has_any_time:
        return
    first = PatientTimestamps.from_records(cohort).find_extreme_times(cohort, latest=False)
    length = -window.compute_time_since_index(first, selection.index, study)[selection.included_mask]
    length, is_case = np.clip(np.nan_to_num(length), 0, study.window.lookback), selection.sample.outcomes.is_case
    if not _is_separating(length, is_case):
        return
    unit, medians = study.data.time_unit, [float(np.median(length[class_mask])) for class_mask in (is_case, ~is_case)]
    common_length = _round_duration(
        min(float(np.quantile(length[class_mask], 0.25)) for class_mask in (is_case, ~is_case)), up=False
    )
    suggested_fix = f"Look back only {format_period(common_length, unit)}", {"window.lookback": common_length}
    yield LeakageFinding(
        "record length",
        RECORD_LENGTH_SUBJECT,
        "Patients with and without the event have different lengths of record",
        "The record goes back a median of {} with the event, and {} without.".format(
            *(format_period(float(f"{median:.3g}"), unit) for median in medians)
        ),
        "A longer record holds more of every code, so a model can learn how patients were chosen, not who falls ill.",
        *(suggested_fix if common_length > study.gap else ("", {})),
        features=SuspectFeatures(confounder=length),
    )


def _is_separating(values: Floats, is_case: Bools) -> bool:
    """Whether ``values`` separate cases from the rest. Censored rows count as non-cases: recent entry is not a leak."""
    histogram = ClassHistogram.from_values(values, is_case, ~is_case)
    auroc = histogram.compute_auroc(np.arange(len(histogram.values)))
    return max(auroc, 1 - auroc) >= MIN_SEPARATION_AUROC and is_auroc_significant(
        auroc, int(is_case.sum()), int((~is_case).sum()), 1
    )


def _round_duration(length: float, *, up: bool = True) -> float:
    """Round ``length`` up to one significant figure, or down to two."""
    if length <= 0:
        return 0.0
    step = 10.0 ** (np.floor(np.log10(length)) - (not up))
    return float(f"{(np.ceil if up else np.floor)(round(length / step, 9)) * step:.6g}")
