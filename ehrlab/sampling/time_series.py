"""Ragged time series, one per patient and code, and their summary statistics.

A series depends on no other patient, so its statistics are computed once and shared by all subsets.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints, Texts, concatenate_ranges, count_codes, make_batch_slices
from ehrlab.sampling.series_slices import SeriesSlices, count_series, find_series, gather_series

STATISTIC_NAMES = ("count", "zeros", "mean", "min", "max", "sd", "last", "slope")


@dataclass(frozen=True)
class SeriesSummary:
    """Statistics stored only for the series with values, since most series in hospital data have none."""

    statistic_index: Ints  # per series, into ``statistics``; the last entry is shared by series without values
    statistics: dict[str, Floats]
    is_numeric: Bools  # per series: has a value other than 0 and 1


def summarize_series(offsets: Ints, age: Floats, value: Floats) -> SeriesSummary:
    """Compute ``count``, ``zeros``, ``mean``, ``min``, ``max``, ``sd``, ``last`` and ``slope`` for each series.

    ``last`` is the mean of the values at the latest time, ``sd`` has divisor n - 1, and ``slope`` is the least-squares
    slope per time unit. A statistic is NaN if the series has too few values.
    """
    statistic_index, is_numeric = np.empty(len(offsets) - 1, np.int32), np.empty(len(offsets) - 1, bool)
    batches, entry_count = [], 0
    for block in make_batch_slices(len(is_numeric), 100_000):
        bounds = offsets[block.start : block.stop + 1]
        ages, values = age[bounds[0] : bounds[-1]], value[bounds[0] : bounds[-1]]
        positions = np.flatnonzero(~np.isnan(values))
        sizes = np.diff(np.append(0, np.cumsum(~np.isnan(values), dtype=np.int32)).take(bounds - bounds[0]))
        valued_series = block.start + np.flatnonzero(sizes)
        ages, values, sizes = ages.take(positions), values.take(positions), sizes[sizes > 0]
        statistic_index[block], is_numeric[block] = -1, False
        statistic_index[valued_series] = entry_count + np.arange(len(sizes))
        is_numeric[valued_series] = np.logical_or.reduceat((values != 0) & (values != 1), np.cumsum(sizes) - sizes)
        batches.append(_compute_statistics(sizes, ages, values))
        entry_count += len(sizes)
    statistics = {
        name: np.concatenate([*(batch.pop(name) for batch in batches), [0 if name in STATISTIC_NAMES[:2] else np.nan]])
        for name in STATISTIC_NAMES
    }
    return SeriesSummary(statistic_index, statistics, is_numeric)


def _compute_statistics(sizes: Ints, age: Floats, value: Floats) -> dict[str, Floats]:
    starts = np.cumsum(sizes) - sizes

    def sum_segments(terms: Floats | Bools) -> Floats:
        return np.add.reduceat(terms, starts, dtype=np.float64)

    def average_segments(terms: Floats, mask: Bools) -> Floats:
        return sum_segments(np.where(mask, terms, 0)) / sum_segments(mask)

    def center_segments(terms: Floats, mask: Bools) -> Floats:
        return np.where(mask, terms - np.repeat(average_segments(terms, mask), sizes), 0)

    with np.errstate(invalid="ignore", divide="ignore"):
        minimum, maximum = np.minimum.reduceat(value, starts), np.maximum.reduceat(value, starts)
        newest, oldest = np.fmin.reduceat(age, starts), np.fmax.reduceat(age, starts)
        is_latest = (age == np.repeat(newest, sizes)) | np.repeat(np.isnan(newest), sizes)
        # Rounding error in the mean must not give a constant series a nonzero SD or slope.
        varies, is_timed, average = maximum > minimum, ~np.isnan(age), sum_segments(value) / sizes
        centered_age = center_segments(age, is_timed)
        slope = -sum_segments(centered_age * center_segments(value, is_timed)) / sum_segments(centered_age**2) * varies
        sd = np.sqrt(sum_segments((value - np.repeat(average, sizes)) ** 2) / (sizes - 1)) * varies
        return {
            "count": sizes.astype(np.float64),
            "zeros": sum_segments(value == 0),
            "mean": np.where(varies, average, minimum),
            "min": minimum,
            "max": maximum,
            "sd": np.where(sizes > 1, sd, np.nan),
            "last": average_segments(value, is_latest),
            "slope": np.where(oldest > newest, slope, np.nan),
        }


_MAX_CACHED_LOOKUPS = 32


class SeriesRanges(NamedTuple):
    """Series ``i`` has the records ``starts[i]:stops[i]``, oldest first, whose ages are ``age + shifts[i]``."""

    age: Floats
    value: Floats
    starts: Ints
    stops: Ints
    shifts: Floats


@dataclass(frozen=True)
class RecordArrays:
    """The records inside the window. Series ``i`` is the slice ``offsets[i]:offsets[i + 1]``, oldest first."""

    offsets: Ints
    age: Floats  # time before the end of the window; NaN for an untimed baseline record
    value: Floats

    @cached_property
    def summary(self) -> SeriesSummary:
        return summarize_series(self.offsets, self.age, self.value)

    @property
    def record_count(self) -> int:
        return len(self.age)

    def to_ranges(self) -> SeriesRanges:
        return SeriesRanges(self.age, self.value, self.offsets[:-1], self.offsets[1:], np.zeros(len(self.offsets) - 1))


@dataclass(frozen=True)
class CodeVocabulary:
    """Metadata for each code index. Models store ``keys``, not indices, so that they apply to other cohorts."""

    table: pd.DataFrame

    @cached_property
    def keys(self) -> list[str]:
        return self.table["key"].tolist()

    @cached_property
    def labels(self) -> list[str]:
        return self.table["label"].tolist()

    @cached_property
    def domains(self) -> list[str]:
        return self.table["domain"].tolist()

    @cached_property
    def domain_array(self) -> Texts:
        return np.array(self.domains)

    @cached_property
    def families(self) -> dict[str, Texts]:
        """Each key's ``code`` and ``domain`` prefix. Each unit and text result of a code has a separate key."""
        suffix_counts = {"code": 2, "domain": 3}
        return {
            unit: np.array([key.rsplit("\t", n)[0] for key in self.keys], object) for unit, n in suffix_counts.items()
        }

    @cached_property
    def index_by_key(self) -> dict[str, int]:
        return {key: code_index for code_index, key in enumerate(self.keys)}

    def find_positions(self, keys: list[str]) -> Ints:
        """Return each code's position in ``keys``, or -1. A model asks this for every batch, so it is cached."""
        if (positions := self._positions_by_keys.get(lookup := tuple(keys))) is None:
            positions = np.full(len(self.keys) + 1, -1, np.int32)
            positions[[self.index_by_key.get(key, -1) for key in keys]] = np.arange(len(keys))
            if len(self._positions_by_keys) >= _MAX_CACHED_LOOKUPS:
                self._positions_by_keys.clear()
            self._positions_by_keys[lookup] = positions
        return positions[:-1]

    @cached_property
    def _positions_by_keys(self) -> dict[tuple[str, ...], Ints]:
        return {}


@dataclass(frozen=True)
class PatientTimeSeries:
    """A set of time series, sorted by patient and code. A subset is a view that copies no records."""

    patient: Ints
    code: Ints
    series_index: Ints  # index into ``arrays``
    arrays: RecordArrays
    codes: CodeVocabulary

    def __len__(self) -> int:
        return len(self.series_index)

    @property
    def resolved(self) -> Self:
        """This set itself. Under a repeated index, the ranges that ``RepeatedTimeSeries`` computes on demand."""
        return self

    @property
    def record_count(self) -> int:
        """The number of stored records, including those of series outside this subset."""
        return self.arrays.record_count

    @classmethod
    def from_records(cls, patient: Ints, code: Ints, age: Floats, value: Floats, codes: pd.DataFrame) -> Self:
        """Build from record arrays sorted by patient, code and time."""
        return cls.from_series(*find_series(patient, code, np.ones(len(patient), bool)), age, value, codes)

    @classmethod
    def from_series(
        cls, patient: Ints, code: Ints, offsets: Ints, age: Floats, value: Floats, codes: pd.DataFrame
    ) -> Self:
        """Build from the result of ``find_series``, and the ``age`` and ``value`` of the records that it kept."""
        indices = np.arange(len(patient), dtype=np.int32)
        return cls(patient, code, indices, RecordArrays(offsets, age, value), CodeVocabulary(codes))

    def get_statistic(self, name: str) -> Floats:
        """Return a statistic per series: ``"records"`` for the record count, or a name from ``summarize_series``."""
        if name == "records":
            return (
                self.arrays.offsets[1:].take(self.series_index) - self.arrays.offsets.take(self.series_index)
            ).astype(np.float64)
        summary = self.arrays.summary
        return summary.statistics[name].take(summary.statistic_index.take(self.series_index))

    def count_by_code(self, series_mask: Bools | None = None) -> Ints:
        """Count the patients with each code, restricted to the series in ``series_mask`` if it is given."""
        return (
            self._patient_counts.copy()
            if series_mask is None
            else count_codes(self.code[series_mask], len(self.codes.keys))
        )

    def count_patients_by_code(self) -> Ints:
        """Like ``count_by_code``, but the rows of a repeated index count once for each patient."""
        return self.count_by_code()

    @cached_property
    def _patient_counts(self) -> Ints:
        return count_codes(self.code, len(self.codes.keys))

    @cached_property
    def numeric_patient_counts(self) -> Ints:
        """Per code, the number of patients with a numeric value other than 0 and 1."""
        return count_series(self.to_slices(), len(self.codes.keys), self.arrays.summary.is_numeric)[:, 1]

    def mark_numeric_codes(self) -> Bools:
        """Mark the codes that have a numeric value other than 0 and 1."""
        return self.numeric_patient_counts > 0

    @cached_property
    def record_indices(self) -> tuple[Ints, Ints]:
        """Per record, the index of its series in this set and its index in ``arrays``."""
        sizes = self.get_statistic("records").astype(np.int64)
        return np.repeat(np.arange(len(self)), sizes), concatenate_ranges(self.arrays.offsets[self.series_index], sizes)

    def filter_series(self, keep_mask: Bools) -> Self:
        return self if keep_mask.all() else self.take(np.flatnonzero(keep_mask))

    def filter_codes(self, code_mask: Bools) -> Self:
        """Return the series with a code in ``code_mask``."""
        return self if code_mask.all() else self.gather_slices(self.to_slices(), code_mask)

    def select_codes(self, code_mask: Bools) -> Self:
        """Like ``filter_codes``, but lazy under a repeated index."""
        return self.filter_codes(code_mask)

    def to_slices(self, patients: Ints | None = None) -> SeriesSlices:
        """Locate all series, or those of the ascending ``patients``, who are then renumbered from 0."""
        arrays = (np.require(array, np.int32, ["C", "W"]) for array in (self.patient, self.code, self.series_index))
        if patients is None:
            return SeriesSlices._make((*arrays, np.array([0]), np.array([len(self)]), np.array([0])))
        return SeriesSlices._make((*arrays, *self._find_patient_bounds(patients), patients - np.arange(len(patients))))

    def gather_slices(self, slices: SeriesSlices, code_mask: Bools | None = None) -> Self:
        """Copy the series in ``slices``, which are from ``to_slices``, with a code in ``code_mask``."""
        code_mask = np.ones(len(self.codes.keys), bool) if code_mask is None else np.array(code_mask)
        patient, code, series_index = gather_series(slices, code_mask)
        return replace(self, patient=patient, code=code, series_index=series_index)

    def iter_blocks(self, row_count: int, max_age: float = np.inf) -> Iterator[tuple[int, Self]]:
        """Yield the size and the series of consecutive blocks of rows. Only a repeated index needs more than one.

        Records older than ``max_age`` may be omitted.
        """
        yield row_count, self

    def gather_records(self) -> tuple[Ints, Ints, Floats, Floats]:
        """Return the patient, code, age and value of each record."""
        starts = self.arrays.offsets.take(self.series_index)
        sizes = self.arrays.offsets[1:].take(self.series_index) - starts
        indices = concatenate_ranges(starts, sizes)
        ages, values = self.arrays.age.take(indices), self.arrays.value.take(indices)
        return np.repeat(self.patient, sizes), np.repeat(self.code, sizes), ages, values

    def filter_records(self, selector: Bools | slice) -> Self:
        """Copy the records that ``selector`` picks, in the order of ``gather_records``."""
        patient, code, age, value = (array[selector] for array in self.gather_records())
        copy = self.from_records(patient, code, age, value, self.codes.table)  # type: ignore[arg-type]
        return replace(copy, codes=self.codes)

    def take(self, indices: Ints) -> Self:
        return replace(
            self,
            patient=self.patient.take(indices),
            code=self.code.take(indices),
            series_index=self.series_index.take(indices),
        )

    def select_patients(self, selector: Bools | slice) -> Self:
        """Return the series of the patients selected by a mask or a slice, with patient indices renumbered from 0."""
        if isinstance(selector, slice):
            series_slice = slice(
                *np.searchsorted(self.patient, np.array([selector.start, selector.stop], self.patient.dtype))
            )
            return replace(
                self,
                patient=self.patient[series_slice] - selector.start,
                code=self.code[series_slice],
                series_index=self.series_index[series_slice],
            )
        return self if selector.all() else self.gather_slices(self.to_slices(np.flatnonzero(selector)))

    def select_patients_lazily(self, patient_mask: Bools) -> PatientTimeSeries:
        """Like ``select_patients``, but lazy. A training set is most of the sample, and is read only in parts."""
        if patient_mask.all():
            return self
        return cast("PatientTimeSeries", TimeSeriesView(self, np.flatnonzero(patient_mask)))

    def find_patient_series(self, patients: Ints) -> Ints:
        """Return the indices of the series of ``patients``, by binary search."""
        first, last = self._find_patient_bounds(patients)
        return concatenate_ranges(first, last - first)

    def _find_patient_bounds(self, patients: Ints) -> tuple[Ints, Ints]:
        patients = patients.astype(self.patient.dtype)
        return np.searchsorted(self.patient, patients), np.searchsorted(self.patient, patients, "right")

    def get_record_ages(self) -> Floats:
        """Return the ages of all timed records."""
        series_mask = np.zeros(len(self.arrays.offsets) - 1, bool)
        series_mask[self.series_index] = True
        ages = self.arrays.age[np.repeat(series_mask, np.diff(self.arrays.offsets))]
        return ages[~np.isnan(ages)]


@dataclass(frozen=True)
class TimeSeriesView:
    """Stands in for ``source.select_patients``, and copies only the patients or codes that a caller selects.

    A member that is not defined here is read from ``resolved``, the full copy.
    """

    source: PatientTimeSeries
    patients: Ints  # ascending

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("resolved", "source"):
            raise AttributeError(name)
        return getattr(self.source if name in ("arrays", "codes", "record_count") else self.resolved, name)

    def __len__(self) -> int:
        return int((self._slices.stops - self._slices.starts).sum())

    @cached_property
    def resolved(self) -> PatientTimeSeries:
        return self.source.gather_slices(self._slices)

    def select_patients(self, selector: Bools | slice) -> PatientTimeSeries | Self:
        if len(patients := self.patients[selector]) == len(self.patients):
            return self
        return self.source.gather_slices(self.source.to_slices(patients))

    def select_patients_lazily(self, patient_mask: Bools) -> Self:
        return replace(self, patients=self.patients[patient_mask])

    def filter_codes(self, code_mask: Bools) -> PatientTimeSeries:
        return self.resolved if code_mask.all() else self.source.gather_slices(self._slices, code_mask)

    def count_by_code(self, series_mask: Bools | None = None) -> Ints:
        return self._counts[:, 0].copy() if series_mask is None else self.resolved.count_by_code(series_mask)

    def count_patients_by_code(self) -> Ints:
        return self.count_by_code()

    def mark_numeric_codes(self) -> Bools:
        return self._counts[:, 1] > 0

    def get_record_ages(self) -> Floats:
        return self.source.gather_slices(self._slices).get_record_ages()  # without retaining the copy

    @cached_property
    def _slices(self) -> SeriesSlices:
        return self.source.to_slices(self.patients)

    @cached_property
    def _counts(self) -> Ints:
        return count_series(self._slices, len(self.source.codes.keys), self.source.arrays.summary.is_numeric)
