"""Compute the tables in ``Result.details``: comparisons, masked predictions, per-patient data and horizons."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats
from ehrlab.core.table_schema import RANKING
from ehrlab.evaluation.feature_importance import compute_mean_ranking, select_leading_variables, tabulate_shap_values
from ehrlab.evaluation.horizons import bootstrap_horizon_metrics, list_horizons, tabulate_horizons
from ehrlab.evaluation.hypothesis_tests import compute_closed_form_tables, compute_paired_differences
from ehrlab.evaluation.masking_sensitivity import compute_auroc_decrease
from ehrlab.evaluation.metrics import Draws
from ehrlab.evaluation.survival import estimate_observed_risks
from ehrlab.evaluation.training_variance import TrainingVariance
from ehrlab.methods.comparators.config import ExistingScoreConfig
from ehrlab.pipeline.populations import Population
from ehrlab.pipeline.task_cache import TaskCache
from ehrlab.pipeline.tasks import Task, TaskResult
from ehrlab.results import schemas
from ehrlab.sampling.masking import DELAY, DROP_DOMAIN, NO_MASK, Mask
from ehrlab.sampling.splits import is_small_sample
from ehrlab.sampling.subgroup_variables import group_values


def compare_methods(
    population: Population,
    evaluated: Bools,
    held_out: Mapping[str, Sequence[tuple[Floats, Floats]]],
    draws: Mapping[str, Draws],
    variance: TrainingVariance,
) -> dict[str, pd.DataFrame]:
    """Return the paired differences on the ``evaluated`` patients, and the closed-form tables if they apply."""
    study, sample = population.study, population.selection.sample
    score_columns = {
        method.key: method.column for method in study.comparators if isinstance(method, ExistingScoreConfig)
    }
    # Skip the pair of a score and its recalibration: they rank patients alike, apart from noise between folds.
    pairs = [
        (a, b)
        for a, b in combinations(held_out, 2)
        if a not in score_columns or score_columns[a] != score_columns.get(b)
    ]
    tables: dict[str, pd.DataFrame] = {schemas.DIFFERENCES: compute_paired_differences(draws, pairs, variance)}
    outcomes = sample.outcomes.take(evaluated)
    if (
        has_independent_rows(population, evaluated)
        and outcomes.is_known.all()
        and min(outcomes.is_case.sum(), outcomes.is_control.sum()) > 1
    ):
        tables |= compute_closed_form_tables(
            held_out, pairs, outcomes.is_case, variance, include_calibration=study.outcome.sampling_design == "cohort"
        )
    return tables


def has_independent_rows(population: Population, evaluated: Bools) -> bool:
    """Return whether no two ``evaluated`` rows share a group, such as a person or a matched set."""
    groups = population.selection.sample.groups[evaluated]
    return len(np.unique(groups)) == len(groups)


def compute_top_ten_frequencies(
    population: Population, finished: Mapping[str, Mapping[Task, TaskResult]]
) -> dict[str, pd.DataFrame]:
    """In a small sample, return the fraction of fold models that rank each feature in their top ten, by ranking."""
    sample, rows = population.selection.sample, []
    if not is_small_sample(sample) or (population.plan < 0).any():
        return {}
    for method, method_outputs in finished.items():
        folds = [(task, fit) for task, fit in method_outputs.items() if task.split_index]
        explained = [
            tabulate_shap_values([(sample.ids[task.explained_mask], select_leading_variables(fit.attribution, 10))])
            for task, fit in folds
            if fit.attribution
        ]
        rankings = {name: [getattr(fold, name) for fold in explained] for name in (schemas.FEATURES, schemas.VARIABLES)}
        rankings[RANKING] = [compute_mean_ranking([fit.tables[RANKING]]) for _, fit in folds if RANKING in fit.tables]
        for name, tables in rankings.items():
            counts = Counter(
                (feature.removesuffix(f", {domain}"), domain)
                for table in tables
                for _, feature, domain, importance in table.head(10).itertuples(index=False)
                if importance > 0
            )
            rows += [(method, name, *feature, count / len(tables), len(tables)) for feature, count in counts.items()]
    return {schemas.TOP_TEN: pd.DataFrame(rows, columns=schemas.TOP_TEN.columns)}


RepeatPredictions = list[tuple[Floats, Floats]]  # the scores and risks of each repeat


def tabulate_masked_predictions(by_mask: Mapping[str, Mapping[Mask, RepeatPredictions]]) -> dict[str, pd.DataFrame]:
    """Return the tables ``MASKS`` and ``MASKED_PREDICTIONS``, from which masking can be evaluated at any threshold."""
    mask_rows, details = [], {}
    for method_index, (method, method_predictions) in enumerate(by_mask.items()):
        table_name, columns = f"{schemas.MASKED_PREDICTIONS}-{method_index}", {}
        masked = {mask: repeats for mask, repeats in method_predictions.items() if mask != NO_MASK and mask[0] != DELAY}
        for mask_index, (mask, repeats) in enumerate(masked.items()):
            columns[f"score {mask_index}"], columns[f"risk {mask_index}"] = repeats[0]
            mask_rows.append(
                (method, table_name, mask_index, *((np.nan, mask[1]) if mask[0] == DROP_DOMAIN else (mask[1], None)))
            )
        details[table_name] = pd.DataFrame(columns, copy=False)
    if not mask_rows:
        return {}
    return details | {schemas.MASKS: pd.DataFrame(mask_rows, columns=schemas.MASKS.columns)}


def compute_domain_costs(
    population: Population,
    evaluated: Bools,
    by_mask: Mapping[str, Mapping[Mask, RepeatPredictions]],
    cache: TaskCache,
    workers: int,
) -> dict[str, pd.DataFrame]:
    """Return the table ``DOMAIN_COSTS``, or no table if no domain was masked."""
    study, sample = population.study, population.selection.sample
    pairs = {
        (method, mask[1]): [
            (unmasked[0], masked[0]) for unmasked, masked in zip(method_predictions[NO_MASK], repeats, strict=True)
        ]
        for method, method_predictions in by_mask.items()
        for mask, repeats in method_predictions.items()
        if mask[0] == DROP_DOMAIN
    }
    if not pairs:
        return {}
    shared = (sample.outcomes.take(evaluated), sample.groups[evaluated], study.validation.seed)
    rows = [
        (*key, *masked)
        for key, masked in cache.compute_cached(_compute_auroc_decreases, pairs, *shared, workers=workers).items()
    ]
    return {schemas.DOMAIN_COSTS: pd.DataFrame(rows, columns=schemas.DOMAIN_COSTS.columns)}


def _compute_auroc_decreases(
    pairs: Mapping[Any, RepeatPredictions], *shared: Any, **options: Any
) -> dict[Any, list[float]]:
    return dict(zip(pairs, compute_auroc_decrease(pairs, *shared, **options).to_numpy().tolist(), strict=True))


def build_patient_tables(population: Population) -> dict[str, pd.DataFrame]:
    """Return the tested patients' follow-up and subgroups, in the order of the predictions."""
    sample, tested = population.selection.sample, population.plan[0] >= 0
    outcomes = sample.outcomes
    follow_up: dict[str, Any] = {"event": outcomes.event, "competing": outcomes.competing, "group": sample.groups}
    if sample.repeated:
        assert outcomes.strata is not None
        follow_up |= {
            "patient": sample.repeated.patient,
            "elapsed": sample.repeated.elapsed,
            "next_elapsed": sample.repeated.next_elapsed,
            "stratum": outcomes.strata,
        }
    duration_column = {} if outcomes.duration is None else {"duration": outcomes.duration}
    tables = {
        schemas.FOLLOW_UP: pd.DataFrame(follow_up | duration_column),
        schemas.GROUPINGS: pd.DataFrame(
            {name: group_values(values) for name, values in population.raw_groupings.items()}
        ),
        schemas.RAW_GROUPINGS: population.raw_groupings,
    }
    return {name: table[tested].reset_index(drop=True) for name, table in tables.items() if table.shape[1]}


def evaluate_over_time(
    population: Population,
    evaluated: Bools,
    finished: Mapping[str, Mapping[Task, TaskResult]],
    held_out: Mapping[str, Sequence[tuple[Floats, Floats]]],
    variance: TrainingVariance,
    cache: TaskCache,
    workers: int,
) -> dict[str, pd.DataFrame]:
    """Return the tables ``HORIZONS`` and ``OBSERVED_RISKS``, for a cohort with times to event.

    Other designs have neither, because sampling controls distorts the event rate at every time.
    """
    study, sample = population.study, population.selection.sample
    if sample.outcomes.duration is None or study.outcome.sampling_design != "cohort":
        return {}
    outcomes = sample.outcomes.take(evaluated)
    # Under a repeated index, models are fitted on follow-up that ends at the horizon.
    horizons = [time for time in list_horizons(outcomes) if not sample.repeated or time <= outcomes.horizon]
    scores = {method: [score for score, _ in repeats] for method, repeats in held_out.items()}
    probabilities = {
        method: method_probabilities[:, evaluated]
        for method, method_outputs in finished.items()
        if (method_probabilities := _predict_horizon_probabilities(method_outputs, horizons)) is not None
    }
    risks = {method: repeats[0][1] for method, repeats in held_out.items()}
    observed = {
        method: estimate_observed_risks(risk, outcomes, sample.groups[evaluated])
        for method, risk in risks.items()
        if not np.isnan(risk).any()
    }
    entries = {method: (scores[method], probabilities.get(method)) for method in scores}
    shared = (horizons, outcomes, sample.groups[evaluated])
    draws_by_method = cache.compute_cached(
        _bootstrap_horizons_by_method, entries, *shared, seed=study.validation.seed, workers=workers
    )
    draws = {
        (method if is_method else "", metric, horizon): values
        for method, method_draws in draws_by_method.items()
        for (is_method, metric, horizon), values in method_draws.items()
    }
    return {
        schemas.HORIZONS: tabulate_horizons(draws, variance).sort_values("horizon", kind="stable", ignore_index=True),
        schemas.OBSERVED_RISKS: pd.concat(observed, names=["method"]).reset_index("method").reset_index(drop=True),
    }


def _bootstrap_horizons_by_method(
    entries: Mapping[str, tuple[list[Floats], Floats | None]], *shared: Any, **options: Any
) -> dict[str, dict[tuple[bool, str, float], Floats]]:
    """Return each method's draws under keys that start with True, and the null model's under keys with False.

    Only a survival model's entry has the null model's draws.
    """
    scores = {method: repeats for method, (repeats, _) in entries.items()}
    probabilities = {
        method: method_probabilities
        for method, (_, method_probabilities) in entries.items()
        if method_probabilities is not None
    }
    draws = bootstrap_horizon_metrics(scores, probabilities, *shared, **options)
    return {
        method: {
            (draw_method == method, metric, horizon): values
            for (draw_method, metric, horizon), values in draws.items()
            if draw_method == method or (not draw_method and method in probabilities)
        }
        for method in entries
    }


def _predict_horizon_probabilities(
    method_outputs: Mapping[Task, TaskResult], horizons: Sequence[float]
) -> Floats | None:
    """Return a survival model's held-out event probabilities by horizon, in the first repeat. None for a classifier."""
    probabilities = np.zeros((len(horizons), len(next(iter(method_outputs)).sample)))
    for task, fit in method_outputs.items():
        if task.split_index[:1] != (0,):
            continue
        assert fit.model
        predictor, block_probabilities = fit.model.predictor, []
        if not np.isfinite(predictor.horizon):
            return None
        for block in task.sample.take(task.test_mask).iter_batches():
            matrix = predictor.design.build_matrix(block)
            block_probabilities.append(
                [replace(predictor, horizon=horizon).score_matrix(matrix) for horizon in horizons]
            )
        probabilities[:, task.test_mask] = np.hstack(block_probabilities)
    return probabilities
