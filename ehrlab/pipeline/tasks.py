"""The independent, cacheable units of a run: one method on one fold, or on all patients."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from ehrlab import storage
from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.diagnostics import Diagnostic
from ehrlab.core.errors import InputError
from ehrlab.core.schema import AnyValue, DictOf, Instance, ListOf, Nullable
from ehrlab.core.table_schema import RANKING
from ehrlab.evaluation import MAX_EXPLAINED_PATIENTS
from ehrlab.evaluation.feature_importance import select_leading_variables
from ehrlab.evaluation.shap_values import Attribution, compute_attribution
from ehrlab.features.tabular import describe_pooling
from ehrlab.methods.base import MethodConfig
from ehrlab.methods.calibration import RiskModel, calibrate_predictor
from ehrlab.methods.fit_recording import build_fit_record
from ehrlab.methods.fitting import (
    fit_with_scores,
    select_training_rows,
    tabulate_final,
    tabulate_held_out,
    tabulate_patients,
)
from ehrlab.models.base import SupportsDoublePrecision
from ehrlab.pipeline.masked_scoring import score_under_masks
from ehrlab.sampling.existing_scores import find_scored_patients, select_training_patients
from ehrlab.sampling.masking import Mask, hash_texts, list_masks, make_masker, map_delays_to_masks
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.splits import derive_fold_seed, is_small_sample
from ehrlab.settings.validation import SMALL_SAMPLE_REPEATS
from ehrlab.study import Study

_MASKING_BATCH_PATIENTS = 2000  # patients; their masked copies are similar, so scoring them together saves work


@dataclass(frozen=True, eq=False)
class Task:
    study: Study
    sample: Sample
    method: MethodConfig
    split_index: tuple[int, ...]  # (repeat, fold); empty for the final model
    test_mask: Bools
    explained_mask: Bools
    needs_inner_calibration: bool  # on inner folds
    masks: tuple[Mask, ...]  # under which the test patients are scored

    @property
    def name(self) -> str:
        return "-".join(map(str, self.split_index)) or "final"

    @property
    def seed(self) -> int:
        return derive_fold_seed(self.study.validation.seed, self.split_index)

    @property
    def keeps_model(self) -> bool:
        """False in repeats after the first, of which there may be thousands."""
        return not self.split_index or self.split_index[0] == 0


@storage.register_serializable(
    "cache.task-output",
    model=Nullable(Instance("risk-model")),
    diagnostics=ListOf(Diagnostic),
    tables=DictOf(DictOf(AnyValue())),
    predictions=dict,
    attribution=Nullable(Instance("cache.attribution")),
    record=str,
)
@dataclass(frozen=True)
class TaskResult:
    model: RiskModel | None
    diagnostics: list[Diagnostic]
    tables: dict[str, dict[str, Any]]
    predictions: dict[Mask, tuple[Floats, Floats]]  # the test patients' scores and risks
    attribution: Attribution | None
    record: str = ""  # the ``FitRecord`` of a final model, as JSON


def list_tasks(study: Study, sample: Sample, plan: Ints) -> list[Task]:
    """List the tasks fold by fold, so that the first few predict the duration of the rest."""
    empty_mask, tested_indices = np.zeros(len(sample), bool), np.flatnonzero(plan[0] >= 0)
    explained_mask = empty_mask.copy()
    explained_mask[
        tested_indices[
            np.argsort(hash_texts(sample.ids[tested_indices], study.validation.seed))[:MAX_EXPLAINED_PATIENTS]
        ]
    ] = True
    # In a small sample, later repeats are explained too, to measure the stability of the top features.
    explained_repeat_count = SMALL_SAMPLE_REPEATS if is_small_sample(sample) and study.validation.folds != "sets" else 1
    splits: list[tuple[tuple[int, ...], Bools, Bools, bool]] = [
        (
            (repeat, fold),
            folds == fold,
            explained_mask & (folds == fold) if repeat < explained_repeat_count else empty_mask,
            True,
        )
        for repeat, folds in enumerate(plan)
        for fold in np.unique(folds[folds >= 0]).tolist()
    ]
    # The final model is calibrated on the outer folds' scores if every patient has one, and else on inner folds.
    splits.append(((), empty_mask, empty_mask, len(tested_indices) < len(sample)))
    delay_masks = map_delays_to_masks(sample, study.masking, study.gap).values()
    record_masks = tuple(dict.fromkeys([*list_masks(sample, study.masking), *delay_masks]))
    scored_masks = {method.key: find_scored_patients(sample, method) for method in study.compared}
    return [
        Task(
            study,
            sample,
            method,
            split_index,
            test_mask,
            split_explained_mask & scored_masks[method.key],
            needs_inner_calibration and study.outcome.has_absolute_risks,
            record_masks if split_index else (),
        )
        for split_index, test_mask, split_explained_mask, needs_inner_calibration in splits
        for method in study.compared
    ]


def run_task(task: Task, cached: TaskResult | None = None) -> TaskResult:
    """Fit and score ``task``. ``cached`` is its result under other masks, whose model is reused."""
    task_result = cached if cached and cached.model else _fit_task(task)
    assert task_result.model
    if task.masks:
        task_result = replace(task_result, predictions=_predict_test_patients(task_result.model, task))
    if not task.keeps_model:
        retained_names = (RANKING, *task.method.tables_of_all_repeats)
        task_result = replace(
            task_result,
            model=None,
            # Only the stability of the top ten uses these, and a wide table's would dominate the memory.
            attribution=task_result.attribution and select_leading_variables(task_result.attribution, 10),
            tables={name: table for name, table in task_result.tables.items() if name in retained_names},
        )
    return task_result


def _fit_task(task: Task) -> TaskResult:
    available = select_training_patients(task.sample.take_lazily(~task.test_mask), task.method)
    training, sampling_diagnostics = select_training_rows(available, task.method, task.seed)
    predictor, scores = fit_with_scores(training, task.method, task.seed, needs_scores=task.needs_inner_calibration)
    if not task.split_index and isinstance(predictor.model, SupportsDoublePrecision):
        predictor.model.use_double_precision()
    model = calibrate_predictor(predictor, scores, training.outcomes, task.study.outcome)
    diagnostics = [*sampling_diagnostics, *predictor.diagnostics, *describe_pooling(predictor.design.features)]
    if not task.split_index:
        tables = predictor.tables | tabulate_final(model, training, task.method, task.seed)
        record = build_fit_record(predictor, training, available, task.method)
        return TaskResult(model, diagnostics, tables, {}, None, record.model_dump_json())
    tables = predictor.tables | tabulate_held_out(predictor, task.sample, task.test_mask, task.method)
    if not task.explained_mask.any():
        return TaskResult(model, diagnostics, tables, {}, None)
    explained = task.sample.take(task.explained_mask)
    tables |= tabulate_patients(predictor, explained, task.method)
    return TaskResult(model, diagnostics, tables, {}, compute_attribution(predictor, explained, task.seed))


def _predict_test_patients(model: RiskModel, task: Task) -> dict[Mask, tuple[Floats, Floats]]:
    get_window_length = cache(lambda: task.sample.take_lazily(~task.test_mask).compute_effective_window_length())

    def score_block(test: Sample) -> Floats:
        apply_mask = make_masker(test, task.study.validation.seed, get_window_length)
        can_concatenate = task.study.masking.unit in ("code", "domain")
        return score_under_masks(model.predictor.score, test, task.masks, apply_mask, can_concatenate=can_concatenate)

    scores = np.hstack(
        [score_block(block) for block in task.sample.take(task.test_mask).iter_batches(_MASKING_BATCH_PATIENTS)]
    )
    if not np.isfinite(scores).all():
        raise InputError("The model gave scores that are not numbers. Look for extreme values in the data.")
    return {mask: (row, model.predict_risk(row)) for mask, row in zip(task.masks, scores, strict=True)}
