"""Build the ``RunRecord`` of a finished run."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import pandas as pd

from ehrlab.data.cohort import Cohort
from ehrlab.evaluation.bootstrap import DRAW_COUNT
from ehrlab.methods.fit_record import FitRecord
from ehrlab.methods.fit_recording import classify_calibration
from ehrlab.pipeline.populations import Population
from ehrlab.pipeline.tasks import Task, TaskResult
from ehrlab.results import schemas
from ehrlab.results.duplicate_baseline import find_duplicate_of_baseline
from ehrlab.results.result import Result
from ehrlab.results.run_record import RunRecord
from ehrlab.sampling.selection import Selection

type FollowUpEnd = Literal["source", "last-record", "end-of-data"] | None


def classify_follow_up_end(cohort: Cohort, selection: Selection) -> FollowUpEnd:
    """Return what ``read_end_of_follow_up`` used, or None if a column of the outcome's settings ended follow-up."""
    outcome = selection.study.outcome
    if selection.sample.outcomes.duration is None or outcome.time or any(entry.time for entry in outcome.endpoints):
        return None
    if outcome.followed_to or outcome.at_risk_until:
        return outcome.followed_to
    return "source" if cohort.observation_end_column else "end-of-data" if outcome.next_row else "last-record"


def build_run_record(
    result: Result,
    population: Population,
    task_outputs: Mapping[Task, TaskResult | str],
    follow_up_end: FollowUpEnd,
    *,
    has_custom_folds: bool,
) -> RunRecord:
    """``result`` must have its models and the table ``TRAINING``."""
    sample, has_outer_scores = population.selection.sample, bool((population.plan >= 0).all())
    outcomes, fits = sample.outcomes.censor_at_horizon(), {}
    shap_estimates = {}
    for task in population.tasks:
        output, key = task_outputs[task], task.method.key
        if isinstance(output, TaskResult) and output.attribution and output.attribution.estimate_kind:
            shap_estimates[key] = output.attribution.estimate_kind
        if not task.split_index and key in result.models and isinstance(output, TaskResult):
            calibration = classify_calibration(result.models[key]["final"], has_outer_scores=has_outer_scores)
            fits[key] = FitRecord.model_validate_json(output.record).model_copy(update={"calibration": calibration})
    included = result.flow.query("unit == 'patients'").iloc[-1]
    patient_count = sample.count_patients(np.ones(len(sample), bool))
    return RunRecord(
        row_count=len(sample),
        person_count=patient_count if pd.isna(included["people"]) else int(included["people"]),
        event_count=int(sample.outcomes.is_case.sum()),
        censored_count=int((~sample.outcomes.is_known).sum()),
        competing_count=int(outcomes.competing.sum()),
        code_count=int((result.details[schemas.TRAINING]["kind"] == "code").sum()),
        follow_up_end=follow_up_end,
        bootstrap_sample_count=DRAW_COUNT,
        has_custom_folds=has_custom_folds,
        duplicate_of_baseline=find_duplicate_of_baseline(result),
        fits=fits,
        shap_estimates=shap_estimates,
    )
