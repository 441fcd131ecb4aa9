"""The time rule: a record is a predictor if ``index - lookback <= time <= index - gap``; the outcome follows the index.

The index is the prediction time. This cutoff prevents temporal leakage, and all comparisons with it are here.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints, concatenate_ranges, make_batch_slices
from ehrlab.core.errors import InputError
from ehrlab.core.jit import compile_kernel
from ehrlab.data.cohort import Cohort
from ehrlab.data.constant_codes import mark_constant_codes
from ehrlab.data.parsing.dates import SECONDS_PER_DAY
from ehrlab.data.parsing.timestamps import Timestamps, parse_timestamps
from ehrlab.data.raw_table import RawColumn, RawTable
from ehrlab.data.records import Records
from ehrlab.settings import SECONDS_PER_UNIT, DataSettings
from ehrlab.study import Study


@dataclass(frozen=True)
class PatientTimestamps:
    """Timestamps that each belong to a person, such as the times of records."""

    person: Ints  # sorted ascending
    time: Timestamps

    @classmethod
    def from_records(cls, cohort: Cohort, record_mask: Bools | None = None) -> Self:
        """Return the times of the records in ``record_mask``, or of all records."""
        records = cohort.records
        return (
            cls(records.patient, records.time)
            if record_mask is None
            else cls(records.patient[record_mask], records.time.take(record_mask))
        )

    def join_rows(self, cohort: Cohort) -> tuple[Ints, Ints | slice]:
        """Join timestamps to patient-table rows by person. Return the row index and timestamp index of each pair."""
        if len(cohort.ids) == len(cohort.person_ids) and (cohort.person_index == np.arange(len(cohort.ids))).all():
            return self.person, slice(None)
        offsets = np.searchsorted(self.person, np.arange(len(cohort.person_ids) + 1))
        sizes = np.diff(offsets)[cohort.person_index]
        row_indices = np.repeat(np.arange(len(cohort.ids), dtype=np.int32), sizes)
        return row_indices, concatenate_ranges(offsets[cohort.person_index], sizes)

    def find_extreme_times(self, cohort: Cohort, *, latest: bool) -> Timestamps:
        """Return the earliest or ``latest`` timestamp of each row's person, or NaN if there is none."""
        if not len(self.person):
            return replace(Timestamps.from_numbers(np.full(len(cohort.ids), np.nan)), is_date=self.time.is_date)
        position = np.full(len(cohort.person_ids), -1)
        person, value = np.require(self.person, np.int32, ["C", "W"]), np.require(self.time.value, float, ["C", "W"])
        _locate_maxima(person, value, 1.0 if latest else -1.0, position)
        times = self.time.take(position[cohort.person_index])
        return replace(times, value=np.where(position[cohort.person_index] < 0, np.nan, times.value))


@compile_kernel
def _locate_maxima(person: Ints, value: Floats, sign: float, position: Ints) -> None:
    """Set each person's ``position`` to the last index of their maximum of ``sign * value``, ignoring NaN."""
    maximum = -np.inf
    for index in range(len(person)):
        if index and person[index] != person[index - 1]:
            maximum = -np.inf
        if sign * value[index] >= maximum:
            maximum, position[person[index]] = sign * value[index], index


def mark_within_period(
    times: Timestamps, start: str | None, end: str | None, data: DataSettings, setting: str
) -> Bools:
    """Mark the ``times`` in ``[start, end]``. A date-only ``end`` includes its whole day; missing times are outside."""
    is_inside = ~np.isnan(times.value)
    for text, is_end in ((start, False), (end, True)):
        if text is None:
            continue
        cells = RawColumn.from_constant(text, 1, file="The study", name=setting)
        bound = parse_timestamps(cells, RawTable("The study", (cells,), ""), data, [])
        if bound.is_date != times.is_date or np.isnan(bound.value[0]):
            expected_format = "dates, such as 2024-01-31" if times.is_date else "numbers"
            raise InputError(
                f'"{text}" cannot bound the period ({setting}). Write its ends as {expected_format}, as the data do.'
            )
        if not is_end:
            is_inside &= times.value >= bound.value[0]
        else:
            is_inside &= (
                times.value < bound.value[0] + SECONDS_PER_DAY
                if bound.is_date_only[0]
                else times.value <= bound.value[0]
            )
    return is_inside


UNTIMED_EXCLUSION = "Without a time"
INDEX_DAY_EXCLUSION = "Without a value, on the day of prediction"
_END_OF_DAY_SECONDS = SECONDS_PER_DAY - 1e-3
DECIMALS = 9  # rounding precision, so that 0.3 - 0.1 equals a window boundary of 0.2


@dataclass(frozen=True)
class WindowAssignment:
    """All pairs of a patient-table row and a record of the same person."""

    row_indices: Ints
    record_indices: Ints | slice
    time_since_index: Floats  # negative before the index; NaN for a record without a time
    exclusions: dict[str, Bools]  # exclusion reason -> mask


def compute_time_since_index(
    times: Timestamps, index: Timestamps, study: Study, *, use_end_of_day: bool = False
) -> Floats:
    """Return ``times - index`` in ``data.time_unit``.

    With ``use_end_of_day``, a date-only time is treated as the end of its day if ``index`` has a time of day.
    """
    elapsed = subtract_index(times, index, use_end_of_day=use_end_of_day)
    return np.round(elapsed / get_clock_scale(index, study) if index.is_date else elapsed, DECIMALS)


def subtract_index(times: Timestamps, index: Timestamps, *, use_end_of_day: bool) -> Floats:
    """Return ``times - index`` on their own clock, which counts seconds for dates."""
    elapsed = times.subtract(index)
    if not index.is_date:
        return elapsed
    return elapsed + use_end_of_day * _END_OF_DAY_SECONDS * (times.is_date_only & ~index.is_date_only)


def get_clock_scale(index: Timestamps, study: Study) -> float:
    """Return the length of one ``data.time_unit`` on the clock of ``index``."""
    return SECONDS_PER_UNIT[study.data.time_unit] if index.is_date else 1


def compute_age_limits(shift: Floats, gap: float, lookback: float) -> tuple[Floats, Floats]:
    """Return the time rule for an index ``shift`` after the first, as inclusive limits on ``first index - time``."""
    tolerance = 1.5 * 10.0**-DECIMALS  # the shift and the time were rounded separately
    return gap - shift - tolerance, lookback - shift + tolerance


def assign_records_to_windows(cohort: Cohort, study: Study, index: Timestamps | None) -> WindowAssignment:
    """Pair each row with its person's records, and flag the records outside the row's window."""
    records = cohort.records
    row_indices, record_indices = PatientTimestamps.from_records(cohort).join_rows(cohort)
    if index is None:
        return WindowAssignment(row_indices, record_indices, np.full(len(row_indices), np.nan), {})
    elapsed, times = np.empty(len(row_indices)), records.time.take(record_indices)  # type: ignore[arg-type]
    for block in make_batch_slices(len(row_indices)):
        elapsed[block] = compute_time_since_index(
            times.take(block), index.take(row_indices[block]), study, use_end_of_day=True
        )  # type: ignore[arg-type]
    untimed = {UNTIMED_EXCLUSION: (~records.has_time & ~records.is_baseline)[record_indices]}
    return WindowAssignment(
        row_indices,
        record_indices,
        elapsed,
        untimed | find_unused_records(records, record_indices, elapsed, index, row_indices, study),
    )


def find_unused_records(
    records: Records, record_indices: Ints | slice, elapsed: Floats, index: Timestamps, rows: Ints, study: Study
) -> dict[str, Bools]:
    """Return a mask per exclusion reason over the timed records. ``rows`` maps each record to its entry in
    ``index``."""
    unused = mark_outside_window(elapsed, study)
    if study.window.index_day == "measurements":
        valueless = mark_valueless(
            records.value[record_indices], records.code[record_indices], records.codes, records.constant_codes
        )
        unused[INDEX_DAY_EXCLUSION] = mark_index_day_codes(elapsed, valueless, index, rows, study)
    return unused


def mark_valueless(values: Floats, code_indices: Ints, codes: pd.DataFrame, constant_codes: tuple[str, ...]) -> Bools:
    """Mark the records that have neither a numeric value nor a text result such as "positive".

    The number of one of ``constant_codes`` says only that the code is present, so it does not count.
    """
    has_no_number = np.isnan(values) | mark_constant_codes(codes, constant_codes)[code_indices]
    return has_no_number & (codes["result"] == "").to_numpy()[code_indices]


def mark_index_day_codes(elapsed: Floats, valueless: Bools, index: Timestamps, rows: Ints, study: Study) -> Bools:
    """Mark the ``valueless`` records whose timestamp identifies only the day of the index."""
    return valueless & mark_index_day_times(elapsed, compute_index_day_starts(index, study), rows)


def compute_index_day_starts(index: Timestamps, study: Study) -> Floats:
    """Return the time from each index to the start of its day.

    Numeric times in hours or minutes have no calendar day, so the result is NaN except for an index of 0.
    """
    unit_seconds = SECONDS_PER_UNIT[study.data.time_unit]
    if index.is_date:
        return -(index.value % SECONDS_PER_DAY) / unit_seconds
    if unit_seconds >= SECONDS_PER_DAY:
        return -(index.value % 1) * (unit_seconds == SECONDS_PER_DAY)
    return np.where(index.value == 0, 0, np.nan)


def mark_index_day_times(elapsed: Floats, day_starts: Floats, rows: Ints) -> Bools:
    """Mark the times that are the start of the day of their row's index, or a copy of that index."""
    day_start = day_starts[rows]
    return ((elapsed == 0) & ~np.isnan(day_start)) | (np.abs(elapsed - day_start) < 10.0 ** (1 - DECIMALS))


def mark_outside_window(elapsed: Floats, study: Study) -> dict[str, Bools]:
    """Return a mask per exclusion reason for the ``elapsed`` times that fall outside the window."""
    return {
        "After the time of prediction": elapsed > 0,
        "In the gap": elapsed > -round(study.gap, DECIMALS),
        "Before the look-back": elapsed < -round(study.window.lookback or np.inf, DECIMALS),
    }


def find_prior_and_next_occurrence(
    timestamps: PatientTimestamps, cohort: Cohort, study: Study, index: Timestamps
) -> tuple[Bools, Floats]:
    """Return, per row, whether a timestamp is at or before the index, and the time to the next one (inf if none)."""
    row_indices, timestamp_indices = timestamps.join_rows(cohort)
    elapsed = compute_time_since_index(
        timestamps.time.take(timestamp_indices), index.take(row_indices), study, use_end_of_day=True
    )  # type: ignore[arg-type]
    time_to_next = np.full(len(cohort.ids), np.inf)
    np.minimum.at(time_to_next, row_indices[elapsed > 0], elapsed[elapsed > 0])
    return np.bincount(row_indices[elapsed <= 0], minlength=len(cohort.ids)) > 0, time_to_next
