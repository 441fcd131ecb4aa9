"""The on-disk cache returns the selection that was saved, and only for the same definition."""

import numpy as np
import pandas as pd
import pytest
from support.cohorts import BINARY, SURVIVAL, make_synthetic_cohort, write_study

from ehrlab.core.hashing import hash_values
from ehrlab.dashboard.components import caching
from ehrlab.dashboard.views.study.cohort_summary import _compute_table_one
from ehrlab.dashboard.workspace import uploads
from ehrlab.dashboard.workspace.projects import Workspace
from ehrlab.data import cohort_cache
from ehrlab.sampling import selection_cache

PATIENTS, EVENTS = make_synthetic_cohort()
PATIENTS = PATIENTS.assign(site=np.arange(len(PATIENTS)) % 3)
VARIABLES = [{"name": "doubled", "formula": "2 * last('marker')"}, {"name": "is_old", "formula": "age > 60"}]
DESIGNS = {
    "survival": (EVENTS, SURVIVAL),
    "variables": (EVENTS, SURVIVAL | {"variables": VARIABLES, "data": {"existing_scores": [{"column": "age"}]}}),
    "flat": (None, BINARY | {"window": {}, "validation": {"leave_one_out": "site"}}),
}


@pytest.fixture(autouse=True)
def cache_small_cohorts(monkeypatch):
    monkeypatch.setattr(cohort_cache, "MIN_INPUT_BYTES", 0)
    monkeypatch.setattr(cohort_cache, "MIN_FREE_BYTES", 0)
    monkeypatch.setattr(selection_cache, "MIN_ROW_COUNT", 0)


def create_project(directory, events, settings):
    project = Workspace.from_secret("secret").create_project("Test")
    uploads.import_study(project, write_study(directory, PATIENTS, events, settings))
    return project


def load_after_restart(project):
    caching._cache_small_cohort.clear()
    caching._cache_value.clear()
    selection = caching.load_selection(project)[1]
    caching._SELECTION_WRITER.submit(int).result()
    return selection, caching.get_questions(project), caching.load_selection_summary(project, _compute_table_one, ())


@pytest.mark.parametrize(("events", "settings"), DESIGNS.values(), ids=DESIGNS)
def test_a_restart_loads_the_same_selection_and_summaries(tmp_path, monkeypatch, events, settings):
    project = create_project(tmp_path, events, settings)
    expected, expected_questions, expected_table = load_after_restart(project)
    monkeypatch.delattr(caching, "select_sample")
    monkeypatch.delattr("ehrlab.sampling.descriptive_statistics.build_table_one")
    selection, questions, table = load_after_restart(project)
    assert hash_values(selection.sample) == hash_values(expected.sample)
    if inputs := expected.sample.variable_inputs:
        inputs.cache.clear()
    assert repr(selection) == repr(expected)
    assert selection.study == expected.study
    assert questions == expected_questions
    pd.testing.assert_frame_equal(table, expected_table)


def test_an_edit_selects_again_and_deletes_the_earlier_entries(tmp_path):
    project = create_project(tmp_path, EVENTS, SURVIVAL)
    load_after_restart(project)
    earlier_paths = set(project.directory.rglob("*.selection-*"))
    project.set(("window", "horizon"), 90)
    assert load_after_restart(project)[0].sample.outcomes.horizon == 90
    assert len(earlier_paths) == 3
    assert not any(path.exists() for path in earlier_paths)
