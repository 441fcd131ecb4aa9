"""Progressive features: each code's level in equal time bins of the window, and its change between bins."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.jit import compile_kernel
from ehrlab.core.schema import POSITIVE, FloatArray, Instance, Integer
from ehrlab.features.code_vocabulary import CodeVocabulary
from ehrlab.features.pipeline import TRANSFORM_BATCH_SIZE, Feature
from ehrlab.sampling.record_ranges import shift_age
from ehrlab.sampling.sample import Sample
from ehrlab.storage import register_serializable

_BATCH_CELLS, _MIN_BATCH_SIZE = 300_000, 256


@register_serializable(
    "block.time-steps",
    vocabulary=Instance("vocabulary", codes="codes"),
    bin_count=Integer(minimum=1, maximum=1000),
    span=POSITIVE,
    lower_bounds=FloatArray("codes"),
    upper_bounds=FloatArray("codes"),
)
@dataclass(frozen=True)
class TimeBinFeatures:
    """For each code, ``bin_count`` levels, oldest first, followed by the ``bin_count - 1`` differences between them.

    The level of a numeric code is its mean in the bin. Empty bins are interpolated linearly, or extrapolated from the
    nearest two and clipped to the training range. A single observed bin is held constant, and without any all are NaN.
    The level of any other code is its count. Records older than ``span``, or without a time, fall in the first bin.
    """

    vocabulary: CodeVocabulary
    bin_count: int
    span: float
    lower_bounds: Floats
    upper_bounds: Floats

    @classmethod
    def fit(cls, sample: Sample, vocabulary: CodeVocabulary, *, bin_count: int, span: float) -> Self:
        numeric_indices = np.flatnonzero(vocabulary.is_numeric)
        histories, subset_indices = vocabulary.take(numeric_indices).select_time_series(sample)
        code_indices = numeric_indices[subset_indices]
        lower_bounds, upper_bounds = np.full(len(vocabulary), np.inf), np.full(len(vocabulary), -np.inf)
        np.fmin.at(lower_bounds, code_indices, histories.get_statistic("min"))
        np.fmax.at(upper_bounds, code_indices, histories.get_statistic("max"))
        return cls(vocabulary, bin_count, span, lower_bounds, upper_bounds)

    @property
    def features(self) -> list[Feature]:
        features = []
        for level in self.vocabulary.build_features([""], [" (count)"]):
            features += [level] * self.bin_count + [replace(level, detail=" (Δ)", kind="change")] * (self.bin_count - 1)
        return features

    @property
    def batch_size(self) -> int:
        """The number of rows that stay in the CPU cache while the pipeline's steps copy them."""
        column_count = max(len(self.vocabulary), 1) * (2 * self.bin_count - 1)
        return min(max(_BATCH_CELLS // column_count, _MIN_BATCH_SIZE), TRANSFORM_BATCH_SIZE)

    def extract_values(self, sample: Sample) -> Floats:
        histories, code_indices = self.vocabulary.select_time_series(sample)
        is_numeric, ranges, series = self.vocabulary.is_numeric, histories.arrays.to_ranges(), histories.series_index
        binned = np.empty((len(sample), len(is_numeric), 2 * self.bin_count - 1))
        binned[:] = np.where(is_numeric, np.nan, 0).repeat(binned.shape[2]).reshape(binned.shape[1:])
        _fill_time_bins(
            *(
                binned,
                histories.patient,
                code_indices,
                ranges.starts[series],
                ranges.stops[series],
                ranges.shifts[series],
            ),
            *(ranges.age, ranges.value, is_numeric, self.lower_bounds, self.upper_bounds, float(self.span)),
        )
        return binned.reshape(len(sample), len(is_numeric) * binned.shape[2])


@compile_kernel
def _fill_time_bins(
    binned: Floats, patient: Ints, code_indices: Ints, start: Ints, stop: Ints, shifts: Floats, age: Floats,
    value: Floats, is_numeric: Bools, lower_bounds: Floats, upper_bounds: Floats, span: float,
) -> None:  # fmt: skip
    bin_count = (binned.shape[2] + 1) // 2
    level, counts, observed_bins = np.zeros(bin_count), np.zeros(bin_count), np.zeros(bin_count, np.int64)
    for history in range(len(start)):
        code = code_indices[history]
        for bin_index in range(bin_count):
            level[bin_index] = counts[bin_index] = 0
        for record in range(start[history], stop[history]):
            record_age = shift_age(age[record], shifts[history])
            bin_index = bin_count - 1 - int(record_age * bin_count / span) if record_age < span else 0
            if not is_numeric[code]:
                level[max(bin_index, 0)] += value[record] != 0
            elif not np.isnan(value[record]):
                level[max(bin_index, 0)] += value[record]
                counts[max(bin_index, 0)] += 1
        observed_count = 0
        for bin_index in range(bin_count):
            if counts[bin_index]:
                level[bin_index] /= counts[bin_index]
                observed_bins[observed_count] = bin_index
                observed_count += 1
        pair = 0
        for bin_index in range(bin_count if is_numeric[code] else 0):
            if counts[bin_index]:
                continue
            if observed_count < 2:
                level[bin_index] = level[observed_bins[0]] if observed_count else np.nan
                continue
            while pair < observed_count - 2 and observed_bins[pair + 1] < bin_index:
                pair += 1
            left, right = observed_bins[pair], observed_bins[pair + 1]
            interpolated = level[left] + (level[right] - level[left]) * (bin_index - left) / (right - left)
            level[bin_index] = (
                interpolated
                if left < bin_index < right
                else min(max(interpolated, lower_bounds[code]), upper_bounds[code])
            )
        for bin_index in range(bin_count):
            binned[patient[history], code, bin_index] = level[bin_index]
        for bin_index in range(1, bin_count):
            binned[patient[history], code, bin_count + bin_index - 1] = level[bin_index] - level[bin_index - 1]
