"""A lazy subset of patients against plain boolean indexing."""

import numpy as np
import pandas as pd
import pytest

from ehrlab.sampling.time_series import PatientTimeSeries

PATIENT_COUNT, CODE_COUNT = 40, 12


def build_series(rng):
    patient, code = np.divmod(np.sort(rng.integers(PATIENT_COUNT * CODE_COUNT, size=120)), CODE_COUNT)
    values = rng.choice([np.nan, 0, 1, 7.5], 120, p=[0.7, 0.1, 0.1, 0.1])
    codes = pd.DataFrame({"key": [str(index) for index in range(CODE_COUNT)]})
    return PatientTimeSeries.from_records(patient, code, rng.random(120), values, codes)


def list_series(series):
    return list(zip(series.patient, series.code, series.series_index, strict=True))


def filter_series_naively(series, patient_mask, code_mask=(True,) * CODE_COUNT):
    return [
        (patient_mask[:patient].sum(), code, index)
        for patient, code, index in list_series(series)
        if patient_mask[patient] and code_mask[code]
    ]


@pytest.fixture(params=range(4))
def inputs(request):
    rng = np.random.default_rng(request.param)
    return build_series(rng), rng.random(PATIENT_COUNT) < request.param / 4, rng


def test_a_view_and_a_copy_hold_the_selected_series(inputs):
    series, patient_mask, rng = inputs
    view, code_mask = series.select_patients_lazily(patient_mask), rng.random(CODE_COUNT) < 0.5
    expected = filter_series_naively(series, patient_mask)
    assert list_series(series.select_patients(patient_mask)) == expected
    assert list_series(view) == expected
    assert len(view) == len(expected)
    assert list_series(view.filter_codes(code_mask)) == filter_series_naively(series, patient_mask, code_mask)


def test_a_view_counts_codes_and_selects_patients_without_a_full_copy(inputs):
    series, patient_mask, _ = inputs
    view, expected = series.select_patients_lazily(patient_mask), filter_series_naively(series, patient_mask)
    numeric_codes = {code for _, code, index in expected if series.get_statistic("max")[index] > 1}
    assert view.count_by_code().tolist() == [sum(row[1] == code for row in expected) for code in range(CODE_COUNT)]
    assert set(np.flatnonzero(view.mark_numeric_codes())) == numeric_codes
    inner_mask = np.arange(patient_mask.sum()) % 3 > 0
    patient_mask[patient_mask.copy()] = inner_mask
    assert list_series(view.select_patients_lazily(inner_mask)) == filter_series_naively(series, patient_mask)
    assert "resolved" not in vars(view)
