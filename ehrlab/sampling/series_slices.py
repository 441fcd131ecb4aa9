"""Kernels that index records as time series, and read the series of some patients without intermediate copies."""

from typing import NamedTuple

import numpy as np

from ehrlab.core.arrays import Bools, Ints
from ehrlab.core.jit import compile_kernel


class SeriesSlices(NamedTuple):
    """The elements ``starts[i]:stops[i]`` of three parallel arrays. Their patient is ``patient - shifts[i]``."""

    patient: Ints
    code: Ints
    series_index: Ints
    starts: Ints
    stops: Ints
    shifts: Ints


def find_series(patient: Ints, code: Ints, keep_mask: Bools) -> tuple[Ints, Ints, Ints]:
    """Return the patient and code of each series of the sorted records in ``keep_mask``, and its offsets among them."""
    patient, code = (np.require(array, np.int32, ["C", "W"]) for array in (patient, code))
    series_count = _index_series(patient, code, keep_mask, *np.empty((3, 1), np.int32))
    patients, codes, offsets = (np.empty(series_count + 1, np.int32) for _ in range(3))
    _index_series(patient, code, keep_mask, patients, codes, offsets)
    offsets[-1] = np.count_nonzero(keep_mask)
    return patients[:-1], codes[:-1], offsets


@compile_kernel
def _index_series(patient: Ints, code: Ints, keep_mask: Bools, patients: Ints, codes: Ints, offsets: Ints) -> int:
    """Return the number of series, and write as many as fit before the last element of the three output arrays."""
    series_count, kept_count, previous_key = 0, 0, -1
    for record in range(len(patient)):
        target, key = np.uint64(min(series_count, len(offsets) - 1)), patient[record] << 32 | code[record]
        patients[target], codes[target], offsets[target] = patient[record], code[record], kept_count
        series_count += keep_mask[record] & (key != previous_key)
        kept_count, previous_key = kept_count + keep_mask[record], key if keep_mask[record] else previous_key
    return series_count


@compile_kernel
def gather_series(slices: SeriesSlices, code_mask: Bools) -> tuple[Ints, Ints, Ints]:
    """Return the patient, code and series index of the elements of ``slices`` with a code in ``code_mask``."""
    count, is_filtered = 0, not code_mask.all()
    for index in range(len(slices.starts)):
        codes = slices.code[slices.starts[index] : slices.stops[index]]
        for position in range(len(codes) if is_filtered else 0):
            count += code_mask[np.uint32(codes[position])]
        count += 0 if is_filtered else len(codes)
    # Writing every element and advancing only past the selected ones avoids an unpredictable branch.
    patient, code, series_index = (
        np.empty(count + 1, np.int32),
        np.empty(count + 1, np.int32),
        np.empty(count + 1, np.int32),
    )
    target = np.uint64(0)
    for index in range(len(slices.starts)):
        shift = slices.shifts[index]
        for source in range(np.uint64(slices.starts[index]), np.uint64(slices.stops[index])):
            source_code = slices.code[source]
            patient[target], code[target] = slices.patient[source] - shift, source_code
            series_index[target] = slices.series_index[source]
            target += np.uint64(code_mask[np.uint32(source_code)])
    return patient[:count], code[:count], series_index[:count]


@compile_kernel
def count_series(slices: SeriesSlices, code_count: int, is_flagged: Bools) -> Ints:
    """Count the elements of ``slices`` by code. Column 1 counts those whose series ``is_flagged``."""
    counts = np.zeros((code_count, 2), np.int64)
    for index in range(len(slices.starts)):
        for source in range(np.uint64(slices.starts[index]), np.uint64(slices.stops[index])):
            code = np.uint32(slices.code[source])
            counts[code, 0] += 1
            counts[code, 1] += is_flagged[np.uint32(slices.series_index[source])]
    return counts
