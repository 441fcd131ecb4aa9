"""Gather the records inside each row's window as time series."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.data.cohort import Cohort
from ehrlab.data.parsing.timestamps import Timestamps
from ehrlab.data.records import Records
from ehrlab.sampling import predictors, window
from ehrlab.sampling.code_roll_up import roll_up_codes
from ehrlab.sampling.series_slices import find_series
from ehrlab.sampling.time_series import PatientTimeSeries
from ehrlab.study import Study


class WindowRecords(NamedTuple):
    time_series: PatientTimeSeries  # the predictors: without excluded codes, and rolled up
    unfiltered: PatientTimeSeries  # for variables; identical to ``time_series`` if the study has none
    # One entry per pair of a row and a record of its person:
    row_indices: Ints
    exclusions: dict[str, Bools]


def extract_window_records(cohort: Cohort, study: Study, index: Timestamps | None) -> WindowRecords:
    assignment = window.assign_records_to_windows(cohort, study, index)
    is_excluded_code = predictors.mark_excluded_codes(cohort, study)
    exclusions = assignment.exclusions | {
        "Of codes left out": is_excluded_code[cohort.records.code[assignment.record_indices]]
    }
    unfiltered, row_indices, record_indices = None, assignment.row_indices, assignment.record_indices
    if study.variables and (study.codes.roll_up or is_excluded_code.any()):
        unfiltered = gather_unfiltered_series(cohort, study, assignment)
    keep_mask = _mark_kept_records(exclusions, len(row_indices))
    age, records = _compute_ages(assignment, keep_mask, study), cohort.records
    del assignment  # its times are as large as the sample's values
    if study.codes.roll_up:
        code, codes = records.by_source_code
        code, value = code[record_indices][keep_mask], records.value[record_indices][keep_mask]
        time_series = roll_up_codes(row_indices[keep_mask], code, age, value, codes, study.codes.roll_up, study.data)[0]
    else:
        time_series = _build_series(records, row_indices, record_indices, keep_mask, age)
    return WindowRecords(time_series, time_series if unfiltered is None else unfiltered, row_indices, exclusions)


def gather_unfiltered_series(cohort: Cohort, study: Study, assignment: window.WindowAssignment) -> PatientTimeSeries:
    """Return every record inside the windows, including those of excluded codes."""
    keep_mask = _mark_kept_records(assignment.exclusions, len(assignment.row_indices))
    age = _compute_ages(assignment, keep_mask, study)
    return _build_series(cohort.records, assignment.row_indices, assignment.record_indices, keep_mask, age)


def _mark_kept_records(exclusions: dict[str, Bools], record_count: int) -> Bools:
    return ~reduce(np.logical_or, exclusions.values(), np.zeros(record_count, bool))


def _compute_ages(assignment: window.WindowAssignment, keep_mask: Bools, study: Study) -> Floats:
    age = assignment.time_since_index[keep_mask]
    np.negative(age, out=age)
    return np.subtract(age, study.gap, out=age)


def _build_series(
    records: Records, row_indices: Ints, record_indices: Ints | slice, keep_mask: Bools, age: Floats
) -> PatientTimeSeries:
    """Build the series of the pairs of a row and a record in ``keep_mask``, whose ages are ``age``."""
    series = find_series(row_indices, records.code[record_indices], keep_mask)
    return PatientTimeSeries.from_series(*series, age, records.value[record_indices][keep_mask], records.codes)
