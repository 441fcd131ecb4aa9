"""Build a ``Result`` from the outputs of the fitted tasks."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.errors import InputError
from ehrlab.core.memory_limit import release_free_memory
from ehrlab.core.table_schema import RANKING
from ehrlab.evaluation.feature_importance import compute_mean_ranking, tabulate_shap_values
from ehrlab.evaluation.hypothesis_tests import compute_sign_tests
from ehrlab.evaluation.metrics import compute_half_threshold_metrics
from ehrlab.methods.calibration import RiskModel, calibrate_predictor
from ehrlab.pipeline.center_tables import build_center_tables
from ehrlab.pipeline.delay_tables import build_delay_tables
from ehrlab.pipeline.detail_tables import (
    RepeatPredictions,
    build_patient_tables,
    compute_top_ten_frequencies,
    tabulate_masked_predictions,
)
from ehrlab.pipeline.evaluator import Evaluator, group_by_rate, stack_by_method, stack_by_rate
from ehrlab.pipeline.fit_diagnostics import collect_fit_diagnostics
from ehrlab.pipeline.populations import Population
from ehrlab.pipeline.task_cache import TaskCache
from ehrlab.pipeline.tasks import Task, TaskResult
from ehrlab.pipeline.time_tables import build_time_tables
from ehrlab.results import schemas
from ehrlab.results.result import Result
from ehrlab.sampling.existing_scores import find_score_availability, find_scored_patients
from ehrlab.sampling.masking import NO_MASK, Mask
from ehrlab.sampling.matching_balance import find_matched_columns
from ehrlab.study import FULL_POPULATION

TaskOutputs = dict[Task, TaskResult]


def build_result(
    population: Population, task_outputs: Mapping[Task, TaskResult | str], cache: TaskCache, workers: int
) -> Result:
    """Evaluate the ``task_outputs`` of ``population``, and collect its tables and models in a ``Result``."""
    study, selection, plan = population.study, population.selection, population.plan
    finished, failures = _group_outputs_by_method(population, task_outputs)
    sample, tested = selection.sample, plan[0] >= 0
    outcomes = sample.outcomes.take(tested)
    availability, not_compared = find_score_availability(sample, tested, study.comparators)
    finished = {method: method_outputs for method, method_outputs in finished.items() if method not in not_compared}
    failures = {method: reason for method, reason in failures.items() if method not in not_compared}
    availability = {method: available for method, available in availability.items() if method in finished}
    by_mask = {
        method: _collect_held_out_predictions(method_outputs, plan) for method, method_outputs in finished.items()
    }
    release_free_memory()
    tables = Evaluator(population, finished, by_mask, cache, workers).evaluate_all(availability)
    result_tables = {name: tables.pop(name) for name in (schemas.METRICS, schemas.MASKING, schemas.SURVIVAL)}

    all_patients = np.ones(len(outcomes), bool)
    predictions = [
        _tabulate_predictions(population, method, by_mask[method][NO_MASK], availability.get(method, all_patients))
        for method in finished
    ]
    attributions = {
        method: [
            (sample.ids[task.explained_mask], fit.attribution)
            for task, fit in method_outputs.items()
            if fit.attribution and not task.split_index[0]
        ]
        for method, method_outputs in finished.items()
    }
    # An existing score has no attribution if all of the explained patients lack it.
    explanations = {method: tabulate_shap_values(folds) for method, folds in attributions.items() if folds}
    release_free_memory()
    scores = {method: np.array([score for score, _ in by_mask[method][NO_MASK]]) for method in finished}
    method_keys = [method.key for method in study.primary_methods]
    mean_scores = {
        method: repeats.mean(axis=0)[outcomes.is_known] for method, repeats in scores.items() if method in method_keys
    }
    if sample.repeated:  # the sign test needs independent rows
        mean_scores = {}
    details = _collect_model_tables(finished) | {
        schemas.SIGN_TESTS: compute_sign_tests(mean_scores, outcomes.is_case[outcomes.is_known]).assign(
            population=FULL_POPULATION
        )
    }
    release_free_memory()
    details |= (
        tables
        | compute_top_ten_frequencies(population, finished)
        | tabulate_masked_predictions(by_mask)
        | build_delay_tables(population, by_mask)
        | build_patient_tables(population)
        | build_time_tables(population, {method: by_mask[method][NO_MASK] for method in finished}, task_outputs)
        | build_center_tables(population, {method: by_mask[method][NO_MASK][0] for method in finished})
    )
    if half_threshold_tables := _evaluate_at_half_threshold(
        group_by_rate(by_mask, study, rates=study.masking.rates), population, tested, cache, workers
    ):
        details[schemas.AT_HALF] = stack_by_rate(half_threshold_tables)
    if selection.matched_sets is not None:
        details[schemas.MATCHED] = pd.DataFrame({"variable": find_matched_columns(selection, study)}, dtype=object)
    result = Result(
        study,
        selection.outcome_description,
        predictions=pd.concat(predictions, ignore_index=True),
        **result_tables,
        **{
            name: stack_by_method({method: getattr(tables, name) for method, tables in explanations.items()})
            for name in (schemas.FEATURES, schemas.VARIABLES, schemas.SHAP, schemas.EXPLAINED)
        },
        flow=selection.flow,
        details=details,
        diagnostics=collect_fit_diagnostics(
            finished, {key: failures[key] for key in failures if key not in method_keys}
        )
        | {method: [diagnostic] for method, diagnostic in not_compared.items()},
        failures={method: reason for method, reason in failures.items() if method in method_keys},
        inputs={},
        models={
            method: _collect_models(method_outputs, scores[method][0], population)
            for method, method_outputs in finished.items()
        },
    ).split_comparator_rows()
    # The methods are evaluated on every tested patient, so only the comparators' rows need a count.
    return replace(result, metrics=result.metrics.drop(columns="patients", errors="ignore"))


def _tabulate_predictions(
    population: Population, method: str, repeats: RepeatPredictions, included: Bools
) -> pd.DataFrame:
    """Return a row for each repeat and ``included`` tested patient, with censoring weights estimated among them."""
    sample, plan = population.selection.sample, population.plan
    indices = np.flatnonzero(plan[0] >= 0)[included]
    outcomes = sample.outcomes.take(indices)
    weights = outcomes.reweight_to_prevalence(outcomes.weights, population.study.outcome.prevalence)
    return pd.concat(
        pd.DataFrame(
            {name: values[indices] for name, values in sample.key_columns.items()}
            | {"method": method, "repeat": repeat, "fold": plan[repeat, indices]}
            | {"outcome": outcomes.label, "score": score[included], "risk": risk[included], "weight": weights}
        )
        for repeat, (score, risk) in enumerate(repeats)
    )


def _group_outputs_by_method(
    population: Population, task_outputs: Mapping[Task, TaskResult | str]
) -> tuple[dict[str, TaskOutputs], dict[str, str]]:
    """Group task outputs by method, and return failure reasons separately. Raise ``InputError`` if all methods
    failed."""
    finished: dict[str, TaskOutputs] = {}
    failures = {}
    for task in population.tasks:
        if isinstance(output := task_outputs[task], str):
            failures[task.method.key] = output
        else:
            finished.setdefault(task.method.key, {})[task] = output
    method_keys = [method.key for method in population.study.primary_methods]
    if set(method_keys) <= set(failures):
        raise InputError(" ".join(f'"{method}" failed. {failures[method]}' for method in method_keys))
    return {method: method_outputs for method, method_outputs in finished.items() if method not in failures}, failures


def _evaluate_at_half_threshold(
    held_out: Mapping[tuple[str, float], list[tuple[Floats, Floats]]],
    population: Population,
    tested: Bools,
    cache: TaskCache,
    workers: int,
) -> dict[tuple[str, float], pd.DataFrame]:
    """Compute the metrics at a score of 0.5, for the methods that have an ``at_half_title``.

    If a method samples controls, its metrics refer to the same ratio of controls to cases.
    """
    study, sample = population.study, population.selection.sample
    tables: dict[tuple[str, float], pd.DataFrame] = {}
    ratios = {method.key: method.controls_per_case for method in study.methods if method.at_half_title}
    for ratio in dict.fromkeys(ratios.values()):
        scores = {
            key: [score for score, _ in repeats] for key, repeats in held_out.items() if ratios.get(key[0], -1) == ratio
        }
        prevalence = (
            max(1 / (1 + ratio), np.average(sample.outcomes.is_case, weights=sample.outcomes.weights))
            if ratio
            else None
        )
        tables |= cache.compute_cached(
            compute_half_threshold_metrics,
            scores,
            sample.outcomes.take(tested),
            sample.groups[tested],
            prevalence=prevalence,
            seed=study.validation.seed,
            workers=workers,
        )
    return tables


def _collect_held_out_predictions(method_outputs: TaskOutputs, plan: Ints) -> dict[Mask, list[tuple[Floats, Floats]]]:
    """Return the tested patients' scores and risks, by mask and repeat. They are NaN where an existing score is
    missing.

    They are removed from ``method_outputs``, because they take 0.5 GB for 400,000 patients.
    """
    first_task, predictions = next(iter(method_outputs)), {}
    is_missing = ~find_scored_patients(first_task.sample, first_task.method)
    for mask in first_task.masks:
        score, risk = np.zeros(plan.shape), np.zeros(plan.shape)
        for task, fit in method_outputs.items():
            if task.split_index:
                cells = task.split_index[0], task.test_mask
                score[cells], risk[cells] = fit.predictions.pop(mask)
        score[:, is_missing] = risk[:, is_missing] = np.nan
        predictions[mask] = list(zip(score[:, plan[0] >= 0], risk[:, plan[0] >= 0], strict=True))
    return predictions


def _collect_models(method_outputs: TaskOutputs, scores: Floats, population: Population) -> dict[str, RiskModel]:
    """Return one method's models by split name. Under cross-validation, the final one is calibrated on ``scores``."""
    models, outcomes = (
        {task.name: fit.model for task, fit in method_outputs.items() if fit.model},
        population.selection.sample.outcomes,
    )
    if len(scores) == len(outcomes):
        scored = ~np.isnan(scores)
        predictor, settings = models["final"].predictor, population.study.outcome
        models["final"] = calibrate_predictor(predictor, scores[scored], outcomes.take(scored), settings)
    return models


def _collect_model_tables(finished: Mapping[str, TaskOutputs]) -> dict[str, pd.DataFrame]:
    """Concatenate the models' own tables, with the columns ``method`` and ``part`` ("final", or "0-3" for a fold).

    Rankings are instead averaged over folds and repeats.
    """
    tables_by_name: dict[str, list[pd.DataFrame]] = {}
    for method, method_outputs in finished.items():
        if rankings := [
            fit.tables[RANKING] for task, fit in method_outputs.items() if task.split_index and RANKING in fit.tables
        ]:
            tables_by_name.setdefault(RANKING, []).append(stack_by_method({method: compute_mean_ranking(rankings)}))
        for task, fit in method_outputs.items():
            for name in fit.tables.keys() - {RANKING}:
                tables_by_name.setdefault(name, []).append(
                    pd.DataFrame({"method": method, "part": task.name} | fit.tables[name])
                )
    return {name: pd.concat(tables_by_name.pop(name), ignore_index=True) for name in sorted(tables_by_name)}
