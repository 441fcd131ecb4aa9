"""Scoring under masks equals scoring each masked copy on its own."""

import numpy as np
import pytest
from support.cohorts import BINARY, make_selection, make_synthetic_cohort

from ehrlab.pipeline.masked_scoring import score_under_masks
from ehrlab.sampling.masking import list_masks, make_masker, map_delays_to_masks


def sum_row_contents(sample):
    """Return a score that changes with any cell, existing score or record of a row."""
    patient, code, age, _ = sample.time_series.gather_records()
    cells = np.vstack([sample.table.values, *(score.values for score in sample.existing_scores)])
    return np.bincount(patient, 1 + code + np.sqrt(1 + age), len(sample)) + np.nan_to_num(cells, nan=-np.pi).sum(axis=0)


@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.parametrize("unit", ["code", "domain", "record", "recent"])
def test_scores_equal_those_of_each_masked_copy(tmp_path, unit, has_records):
    patients, events = make_synthetic_cohort(60)
    formula = "last('marker')" if has_records else "bmi * 2"
    selection = make_selection(
        tmp_path,
        patients,
        events if has_records else None,
        BINARY if has_records else {"data": BINARY["data"], "outcome": BINARY["outcome"]},
        data={"existing_scores": [{"column": "derived"}]},
        variables=[{"name": "derived", "formula": formula}],
        masking={"unit": unit, "rates": [0.1, 0.15, 0.6, 1], "repeats": 2, "delays": [10, 50]},
    )
    sample, settings = selection.sample, selection.study.masking
    masks = [*list_masks(sample, settings), *map_delays_to_masks(sample, settings, 0).values()]
    apply_mask, scored_counts = make_masker(sample, 1, lambda: 100), []

    def score(rows):
        scored_counts.append(len(rows))
        return sum_row_contents(rows)

    actual = score_under_masks(score, sample, masks, apply_mask, can_concatenate=unit in ("code", "domain"))
    np.testing.assert_array_equal(actual, [sum_row_contents(apply_mask(mask)) for mask in masks])
    assert sum(scored_counts) < actual.size or unit in ("record", "recent")
