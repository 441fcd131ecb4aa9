"""Fit the members of ``stack``, and their weights on out-of-fold predictions."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.diagnostics import DiagnosticType
from ehrlab.core.table_schema import TableSchema
from ehrlab.features.code_vocabulary import CodeVocabulary
from ehrlab.features.record_summaries import MAX_CODES, MIN_CODE_PATIENTS
from ehrlab.features.tabular import TABLE_DOMAIN
from ehrlab.methods.predictor import Predictor, Table, fit_constant_predictor, sample_background_rows
from ehrlab.methods.stack.config import MAX_SMALL_ROW_COUNT, StackConfig, choose_row_count, count_code_features
from ehrlab.methods.stack.design_matrix import DesignMatrix, fit_design_matrix
from ehrlab.models.ensemble.dropout_mlp import iter_network_outputs, iter_network_path
from ehrlab.models.ensemble.fold_bagging import InnerFold, fit_bagged_members
from ehrlab.models.ensemble.gradient_boosting import iter_boosting_outputs, iter_boosting_path
from ehrlab.models.ensemble.losses import CoxPartialLikelihoodLoss, LogLoss, LossFunction
from ehrlab.models.ensemble.piecewise_linear import iter_regression_outputs, iter_regression_path
from ehrlab.models.ensemble.stacking import (
    WEIGHT_SHRINKAGE,
    BaseLearner,
    FittedMembers,
    LabeledData,
    StackedEnsemble,
    fit_stacking_weights,
    fit_with_early_stopping,
)
from ehrlab.models.reference_panel import compute_sampling_weights
from ehrlab.sampling.outcomes import Outcomes
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.splits import INNER_FOLD_COUNT, assign_folds, subsample_by_class

MIN_NETWORK_CLASS_SIZE = 200  # cases, and controls, for the blend to include a neural network
MAX_FOLLOW_UP_HORIZONS = 2  # later events are censored: they say little about the risk by the horizon
BAGGED_WEIGHT_SHRINKAGE = 5.0  # a large sample determines two weights well
LEARNING_RATE, REPEATED_LEARNING_RATE = 0.1, 0.05  # of bagged trees, which overfit a patient's similar rows sooner
FULL_WEIGHT_FRACTION = 0.2  # of the rows, which must differ from the median for a table feature to get its full weight
TABLE_COLUMN_WEIGHT = 10  # the chance that a bagged tree sees a table feature, relative to one of a code's many

BLEND = TableSchema("blend", "The weight of each member in the blend.", ("method", "part", "member", "weight"))
TRAINING_ROWS_CAPPED = DiagnosticType(
    "stack-rows-capped",
    "The cohort is large, so the model learned from a sample of {count:#patient}.",
    "The stacked model was trained on a sample of {count:#patient}, not on the whole cohort.",
)
TRAINING_ROWS_WEIGHTED = DiagnosticType(
    "stack-rows-weighted",
    "The model learned from {count:,} of the training predictions, favouring those before an event, and was "
    "reweighted to all of them.",
    "The stacked model was trained on {count:,} predictions, sampled by outcome and reweighted to all of them.",
)
NETWORK_SKIPPED = DiagnosticType(
    "stack-network-skipped", "With under {minimum_count} cases or controls, the blend has no neural network."
)
BAGGED = DiagnosticType(
    "stack-bagged",
    "With over {row_count:,} training rows, the model is boosted trees and a regression, each averaged "
    "over three inner folds. It has no neural network.",
)


def fit(sample: Sample, config: StackConfig, seed: int) -> Predictor:
    return fit_scored(sample, config, seed)[0]


def fit_scored(sample: Sample, config: StackConfig, seed: int) -> tuple[Predictor, Floats]:
    """Return the predictor, and the blend of each patient's out-of-fold member outputs (NaN if not subsampled)."""
    is_large = len(sample) > MAX_SMALL_ROW_COUNT
    row_count = choose_row_count(_estimate_column_count(sample)) if is_large else len(sample)
    subsample_mask = subsample_by_class(sample.outcomes.is_case, row_count, seed)
    subsample, scores = sample.take(subsample_mask), np.full(len(sample), np.nan)
    design = fit_design_matrix(subsample, seed, is_large=is_large)
    pipeline, matrix, _, diagnostics = design
    if not matrix.shape[1]:
        constant_predictor = fit_constant_predictor(pipeline, pipeline.build_matrix(sample), sample)
        return constant_predictor, constant_predictor.score(sample)

    fit_members = _fit_bagged_members if is_large else _fit_independent_members
    members, outputs = fit_members(subsample, design, assign_folds(subsample, INNER_FOLD_COUNT, seed), seed)
    sampling_weights = compute_sampling_weights(
        np.flatnonzero(subsample_mask), sample.outcomes.is_case.astype(int), sample.outcomes.weights
    )
    weights, intercept = fit_stacking_weights(
        outputs,
        LogLoss(subsample.outcomes.is_case, sampling_weights),
        BAGGED_WEIGHT_SHRINKAGE if is_large else WEIGHT_SHRINKAGE,
    )
    scores[subsample_mask] = expit(intercept + outputs @ weights)
    if len(subsample) < len(sample):
        diagnostics.append((TRAINING_ROWS_WEIGHTED if sample.repeated else TRAINING_ROWS_CAPPED)(count=len(subsample)))
    if is_large:
        diagnostics.append(BAGGED(row_count=MAX_SMALL_ROW_COUNT))
    elif len(members) == 2:
        diagnostics.append(NETWORK_SKIPPED(minimum_count=MIN_NETWORK_CLASS_SIZE))
    tables: dict[str, Table] = {BLEND: {"member": list(members), "weight": weights}}
    blend = StackedEnsemble(list(members.values()), weights, intercept)
    return Predictor(pipeline, blend, sample_background_rows(matrix, seed), diagnostics, tables=tables), scores


def _estimate_column_count(sample: Sample) -> int:
    time_series = sample.collapse_to_patients().time_series
    is_common = time_series.count_by_code() >= MIN_CODE_PATIENTS
    measured_count = int((is_common & time_series.mark_numeric_codes()).sum())
    return len(sample.columns) + count_code_features(int(is_common.sum()), measured_count)


def _fit_bagged_members(sample: Sample, design: DesignMatrix, folds: Ints, seed: int) -> FittedMembers:
    # The partial likelihood would count a patient's event once for each of their rows.
    build_loss = _build_binary_loss if sample.repeated or sample.outcomes.duration is None else _build_survival_loss
    inner_folds = [
        InnerFold(
            test_mask,
            build_loss(sample.outcomes.take(~test_mask)),
            build_loss(sample.outcomes.take(test_mask)),
            _mark_selected_columns(sample, ~test_mask, design),
        )
        for test_mask in folds == np.unique(folds)[:, None]
    ]
    learning_rate = REPEATED_LEARNING_RATE if sample.repeated else LEARNING_RATE
    return fit_bagged_members(design.matrix, inner_folds, _compute_column_weights(design), learning_rate, seed)


def _compute_column_weights(design: DesignMatrix) -> Floats:
    """Return the relative chance that a bagged tree sees each column.

    A table feature is favored unless nearly all rows have one value, as in the many indicators of infrequent levels.
    """
    is_favored = [feature.domain == TABLE_DOMAIN or feature.kind == "effect" for feature in design.pipeline.features]
    rows = design.matrix[:: len(design.matrix) // 2000 + 1]
    minority_fractions = (rows != np.median(rows, axis=0)).mean(axis=0)
    table_weights = np.clip(TABLE_COLUMN_WEIGHT * minority_fractions / FULL_WEIGHT_FRACTION, 1, TABLE_COLUMN_WEIGHT)
    return np.where(is_favored, table_weights, 1)


def _mark_selected_columns(sample: Sample, row_mask: Bools, design: DesignMatrix) -> Bools:
    """Mark the columns of ``design``, except those of codes that the rows in ``row_mask`` alone would not select."""
    features, all_codes = design.pipeline.features, design.vocabulary
    if len(all_codes) < MAX_CODES:  # the outcome had no part in the selection
        return np.ones(len(features), bool)
    codes = CodeVocabulary.fit(sample.take(row_mask), min_patients=MIN_CODE_PATIENTS, max_codes=MAX_CODES)
    dropped = set(zip(all_codes.labels, all_codes.domains, strict=True)) - set(
        zip(codes.labels, codes.domains, strict=True)
    )
    return np.array([(feature.variable, feature.domain) not in dropped for feature in features])


def _fit_independent_members(sample: Sample, design: DesignMatrix, folds: Ints, seed: int) -> FittedMembers:
    """Tune each member on ``folds``, each with its own feature pipeline, and refit it on all of ``sample``."""
    splits = [_split_matrix(sample, design.matrix, folds == fold, seed) for fold in np.unique(folds)]
    learners, members = _choose_learners(sample.outcomes), {}
    outputs = np.zeros((len(sample), len(learners)))
    for learner_index, (name, (learner, build_loss)) in enumerate(learners.items()):
        fold_datasets = [
            (
                LabeledData(train_matrix, build_loss(sample.outcomes.take(~test_mask))),
                LabeledData(test_matrix, build_loss(sample.outcomes.take(test_mask))),
            )
            for test_mask, train_matrix, test_matrix in splits
        ]
        members[name], fold_outputs = fit_with_early_stopping(
            learner, LabeledData(design.matrix, build_loss(sample.outcomes)), fold_datasets, seed
        )
        outputs[np.argsort(folds, kind="stable"), learner_index] = np.concatenate(fold_outputs)
    return FittedMembers(members, outputs)


def _split_matrix(sample: Sample, matrix: Floats, test_mask: Bools, seed: int) -> tuple[Bools, Floats, Floats]:
    """Return ``test_mask``, and the training and test matrices from a pipeline fitted on the other rows."""
    design = fit_design_matrix(sample.take(~test_mask), seed)
    if not design.matrix.size:
        return test_mask, matrix[~test_mask], matrix[test_mask]
    return test_mask, design.matrix, design.pipeline.build_matrix(sample.take(test_mask))


def _choose_learners(outcomes: Outcomes) -> dict[str, tuple[BaseLearner, Callable[[Outcomes], LossFunction]]]:
    build_loss = _build_binary_loss if outcomes.duration is None else _build_survival_loss
    learners: dict[str, tuple[BaseLearner, Callable[[Outcomes], LossFunction]]] = {
        "boosted trees": (BaseLearner(iter_boosting_path, iter_boosting_outputs), build_loss),
        "regression": (BaseLearner(iter_regression_path, iter_regression_outputs), build_loss),
    }
    if _build_binary_loss(outcomes).event_count >= MIN_NETWORK_CLASS_SIZE:
        learners["neural network"] = (BaseLearner(iter_network_path, iter_network_outputs), _build_binary_loss)
    return learners


def _build_binary_loss(outcomes: Outcomes) -> LogLoss:
    return LogLoss(outcomes.is_case, outcomes.weights)


def _build_survival_loss(outcomes: Outcomes) -> CoxPartialLikelihoodLoss:
    """Build the survival loss. A patient with a competing event never has the event, so stays in every risk set."""
    assert outcomes.duration is not None
    event_mask = outcomes.event & (outcomes.duration <= MAX_FOLLOW_UP_HORIZONS * outcomes.horizon)
    return CoxPartialLikelihoodLoss(
        np.where(outcomes.competing, np.inf, outcomes.duration), event_mask, outcomes.horizon
    )
