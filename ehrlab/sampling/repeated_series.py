"""The time series of rows that share their patient's records, because the index repeats."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints, concatenate_ranges, make_batch_slices
from ehrlab.core.jit import compile_kernel
from ehrlab.sampling import window
from ehrlab.sampling.record_ranges import RecordRanges
from ehrlab.sampling.time_series import CodeVocabulary, PatientTimeSeries, RecordArrays

_BLOCK_ROW_COUNT, _MAX_BLOCK_RECORD_COUNT = 4096, 1_000_000
_AGE_SAMPLE_ROW_COUNT = 2048


@dataclass(frozen=True)
class RepeatedTimeSeries:
    """Stands in for a ``PatientTimeSeries`` with one "patient" per row, and stores each record once.

    Selecting rows or codes is lazy. Any other member is read from ``resolved``, whose size is the number of pairs of a
    row and a code, so large samples should be processed in blocks.
    """

    history: PatientTimeSeries  # by row of the patient table; ages count back from its first index
    owner: Ints  # each row's ``history.patient``
    shift: Floats  # each row's time since the first index
    gap: float
    lookback: float  # infinite for all history
    is_valueless: Bools | None = None  # per record of ``history``, if index-day codes are excluded
    day_start: Floats | None = None  # per row, in that case: see ``window.compute_index_day_starts``

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "resolved":
            raise AttributeError(name)
        return getattr(self.resolved, name)

    def __len__(self) -> int:
        return len(self.resolved)

    def __bool__(self) -> bool:
        return bool(self.history)

    def as_time_series(self) -> PatientTimeSeries:
        return cast("PatientTimeSeries", self)

    @property
    def codes(self) -> CodeVocabulary:
        return self.history.codes

    @property
    def record_count(self) -> int:
        return self.history.record_count

    def select_patients(self, selector: Bools | slice) -> Self:
        """Return the rows in ``selector``."""
        day_start = None if self.day_start is None else self.day_start[selector]
        return replace(self, owner=self.owner[selector], shift=self.shift[selector], day_start=day_start)

    def select_patients_lazily(self, patient_mask: Bools) -> Self:
        return self.select_patients(patient_mask)

    def select_codes(self, code_mask: Bools) -> Self:
        return replace(self, history=self.history.select_codes(code_mask))

    def iter_blocks(self, row_count: int, max_age: float = np.inf) -> Iterator[tuple[int, PatientTimeSeries]]:
        """Yield blocks whose ranges end at ``max_age``, and are small enough for the caller to gather their records."""
        narrowed = replace(self, lookback=min(self.lookback, max_age + self.gap))
        for block in make_batch_slices(row_count, _BLOCK_ROW_COUNT):
            yield from narrowed.select_patients(block)._iter_halves()

    def _iter_halves(self) -> Iterator[tuple[int, PatientTimeSeries]]:
        if len(self.owner) == 1 or self.resolved.record_count <= _MAX_BLOCK_RECORD_COUNT:
            yield len(self.owner), self.resolved
            return
        for half in make_batch_slices(len(self.owner), (len(self.owner) + 1) // 2):
            yield from self.select_patients(half)._iter_halves()

    def collapse_to_patients(self) -> PatientTimeSeries:
        """Return the stored series of each distinct owner. Their ages do not refer to any one row."""
        patient_count = int(self.history.patient.max(initial=-1)) + 1
        return self.history.select_patients(np.bincount(self.owner, minlength=patient_count) > 0)

    def get_record_ages(self) -> Floats:
        """Return the ages of the timed records in evenly spaced rows."""
        step = max(len(self.owner) // _AGE_SAMPLE_ROW_COUNT, 1)
        return self.select_patients(slice(None, None, step)).resolved.get_record_ages()

    def count_patients_by_code(self) -> Ints:
        """Count the distinct patients who have each code in the window of any row."""
        code_count, pairs = len(self.codes.keys), []
        for block in make_batch_slices(len(self.owner), _BLOCK_ROW_COUNT):
            series = self.select_patients(block).resolved
            pairs.append(np.unique(self.owner[block][series.patient].astype(np.int64) * code_count + series.code))
        return np.bincount(np.unique(np.concatenate(pairs)) % max(code_count, 1), minlength=code_count)

    @cached_property
    def resolved(self) -> PatientTimeSeries:
        """The nonempty window of each row and code, as a range of ``history``."""
        history, arrays = self.history, self.history.arrays
        first, last = (np.searchsorted(history.patient, (self.owner + end).astype(np.int32)) for end in (0, 1))
        patient = np.repeat(np.arange(len(self.owner), dtype=np.int32), last - first)
        series = concatenate_ranges(first, last - first)
        stored = history.series_index.take(series)
        starts, stops = arrays.offsets.take(stored), arrays.offsets[1:].take(stored)
        limits = window.compute_age_limits(self.shift, self.gap, self.lookback)
        has_holes = _clip_ranges(arrays.age, patient, *limits, starts, stops)
        nonempty = np.flatnonzero(stops > starts)
        patient, code = patient.take(nonempty), history.code.take(series.take(nonempty))
        ranges = RecordRanges(
            arrays, starts.take(nonempty), stops.take(nonempty), self.shift.take(patient) - self.gap, code
        )
        result = PatientTimeSeries(
            patient, code, np.arange(len(nonempty), dtype=np.int32), cast("RecordArrays", ranges), self.codes
        )
        if not has_holes and self.is_valueless is None:
            return result
        sizes = ranges.stops - ranges.starts
        records, rows = concatenate_ranges(ranges.starts, sizes), np.repeat(patient, sizes)
        is_unused = arrays.age[records] > limits[1][rows]
        if self.is_valueless is not None and self.day_start is not None:
            elapsed = np.round(-arrays.age[records] - self.shift[rows], window.DECIMALS)
            is_unused |= self.is_valueless[records] & window.mark_index_day_times(elapsed, self.day_start, rows)
        return result.filter_records(~is_unused) if is_unused.any() else result


@compile_kernel
def _clip_ranges(age: Floats, rows: Ints, min_age: Floats, max_age: Floats, starts: Ints, stops: Ints) -> bool:
    """Clip each range, sorted oldest first, to the ages between the limits of its row.

    Untimed records come first and are in every window. Return whether they kept an older record inside any range.
    """
    has_holes = False
    for series in range(len(starts)):
        start, stop, row = starts[series], stops[series], rows[series]
        low, high = start, stop
        while low < high:
            middle = (low + high) >> 1
            low, high = (low, middle) if age[middle] < min_age[row] else (middle + 1, high)
        stops[series] = stop = low
        if start == stop or max_age[row] == np.inf:
            continue
        if np.isnan(age[start]):
            has_holes |= not np.isnan(age[stop - 1])
            continue
        low, high = start, stop
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if age[middle] > max_age[row] else (low, middle)
        starts[series] = low
    return has_holes
