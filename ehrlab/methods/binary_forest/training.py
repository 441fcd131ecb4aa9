"""Fit the forest or the lasso of ``binary-rf``."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Floats, make_batch_slices
from ehrlab.core.diagnostics import Diagnostic, DiagnosticType
from ehrlab.features.code_features import CodeFeatures
from ehrlab.features.code_vocabulary import CodeVocabulary
from ehrlab.features.pipeline import TRANSFORM_BATCH_SIZE, FeaturePipeline, Matrix
from ehrlab.features.preprocessing import MedianImputer, SparseMinMaxScaler
from ehrlab.features.tabular import TableFeatures
from ehrlab.methods.binary_forest.config import BinaryForestConfig
from ehrlab.methods.predictor import (
    MAX_RANKED_FEATURES,
    Predictor,
    Table,
    describe_censoring,
    fit_constant_predictor,
    sample_background_rows,
    select_labeled_rows,
    tabulate_ranking,
)
from ehrlab.models import ForestClassifier
from ehrlab.models.linear.balanced_lasso import BalancedLasso
from ehrlab.models.matrix_operations import convert_to_csr
from ehrlab.models.model_selection import build_inner_test_masks
from ehrlab.models.reference_panel import sample_reference_panel
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.splits import INNER_FOLD_COUNT

TREE_COUNT = 500
# Beyond this many training patients, the quick preset grows fewer trees, each on a subsample of this size. Leaves of
# several patients keep the trees small, and gain more accuracy than the subsampling loses.
LARGE_COHORT_SIZE = 20_000
LARGE_COHORT_TREE_COUNT, LARGE_COHORT_SUBSAMPLE_COUNT, LARGE_COHORT_LEAF_SIZE = 200, 20, 4
# The paper weights the classes in the Gini gain. A balanced bootstrap does better on the public cohorts.
CLASS_WEIGHT_BY_PRESET = {"quick": "balanced", "paper": "balanced_subsample"}
MAX_LEAVE_ONE_OUT_FOLDS, FALLBACK_FOLD_COUNT = 50, 10  # with more groups of cases, leave-one-out is too slow

NO_CODES = DiagnosticType(
    "binary-rf-no-codes",
    "There are no codes, so the {model} uses the patient table alone.",
    "There were no codes, so the {model} used the patient table alone.",
)
TREES_CAPPED = DiagnosticType(
    "binary-rf-trees-capped",
    "The cohort is large, so the forest has {tree_count} trees, each grown on at most {size:,} patients, with leaves "
    "of at least {leaf_size}. The paper preset grows {full_tree_count} full trees on all patients.",
    "The forest had {tree_count} trees instead of {full_tree_count}, each grown on at most {size:,} "
    "patients, with leaves of at least {leaf_size}.",
)
SEARCH_FOLDS_CAPPED = DiagnosticType(
    "binary-rf-search-folds-capped",
    "There are too many cases to leave out each in turn, so {fold_count} folds chose the penalty.",
)
SEARCH_SKIPPED = DiagnosticType(
    "binary-rf-search-skipped",
    "There are too few cases or controls to choose the penalty, so a middling one was used.",
    "There were too few cases or controls to tune the lasso's penalty, so a fixed one was used.",
)
LASSO_SELECTED = DiagnosticType(
    "binary-rf-lasso-selected", "The lasso kept {kept_count:,} of {feature_count:#feature}."
)
LASSO_EMPTY = DiagnosticType(
    "binary-rf-lasso-empty",
    "The lasso kept no feature, so every patient gets the same score.",
    "The lasso kept no feature, and gives every patient the same score.",
)


def fit(sample: Sample, config: BinaryForestConfig, seed: int) -> Predictor:
    return _fit_predictor(sample, config, seed, len(sample))


def fit_inner(sample: Sample, config: BinaryForestConfig, seed: int) -> Predictor:
    """Fit the same kind of forest as the outer fit, so that the scores for calibration have the same variance."""
    return _fit_predictor(sample, config, seed, len(sample) * INNER_FOLD_COUNT // (INNER_FOLD_COUNT - 1))


def _fit_predictor(sample: Sample, config: BinaryForestConfig, seed: int, patient_count: int) -> Predictor:
    statistic = "present" if config.features == "binary" else "occurrences"
    table, vocabulary = TableFeatures.fit(sample), CodeVocabulary.fit(sample)
    codes = CodeFeatures(vocabulary, (statistic,), statistic, as_sparse=True)
    design = FeaturePipeline([table, codes])
    if not table.features and not len(vocabulary):
        return fit_constant_predictor(design, design.build_matrix(sample), sample)
    # Only the table has missing values, so the far larger matrix of codes is never copied to impute it.
    batches = sample.iter_batches(TRANSFORM_BATCH_SIZE)
    table_matrix = sparse.vstack([convert_to_csr(table.extract_values(batch)) for batch in batches], format="csr")
    imputer = MedianImputer(np.append(MedianImputer.fit(table_matrix).medians, np.zeros(len(vocabulary))))
    design, table_matrix = design.append_step(imputer, table_matrix)
    diagnostics = describe_censoring(sample)
    if not len(vocabulary):
        diagnostics.append(NO_CODES(model=config.model))

    if config.model == "lasso":
        matrix = _append_codes(table_matrix, codes, sample, np.float64)
        design, matrix = design.append_step(
            SparseMinMaxScaler.fit(matrix, winsorized_count=len(table.features)), matrix
        )
        lasso = _fit_lasso(sample, matrix, config, seed, diagnostics)
        tables = _rank_features(table, codes, np.abs(lasso.compute_standardized_coefficients(matrix)))
        return Predictor(design, lasso, matrix.mean(axis=0)[None], diagnostics, tables=tables)

    forest = ForestClassifier(TREE_COUNT, class_weight=CLASS_WEIGHT_BY_PRESET[config.preset], random_state=seed)
    is_background = np.isin(np.arange(len(sample)), sample_background_rows(np.arange(len(sample)), seed))
    reference = design.build_matrix(sample.take(is_background))
    table_matrix, y, weights = select_labeled_rows(sample, table_matrix)
    matrix = _append_codes(table_matrix, codes, sample.take_lazily(sample.outcomes.is_known), np.float32)
    bags = None
    if config.preset == "quick" and patient_count > LARGE_COHORT_SIZE:
        forest.set_params(n_estimators=LARGE_COHORT_TREE_COUNT, min_samples_leaf=LARGE_COHORT_LEAF_SIZE)
        seeds = np.random.SeedSequence(seed).generate_state(LARGE_COHORT_SUBSAMPLE_COUNT).tolist()
        bags = np.array([sample_reference_panel(y, LARGE_COHORT_SIZE, item, min_fraction=1 / 2) for item in seeds])
        diagnostics.append(
            TREES_CAPPED(
                tree_count=LARGE_COHORT_TREE_COUNT,
                full_tree_count=TREE_COUNT,
                size=LARGE_COHORT_SIZE,
                leaf_size=LARGE_COHORT_LEAF_SIZE,
            )
        )
    forest.fit(matrix, y, weights, bags=bags)
    return Predictor(
        design, forest, reference, diagnostics, tables=_rank_features(table, codes, forest.feature_importances_)
    )


def _append_codes(table_matrix: Matrix, codes: CodeFeatures, sample: Sample, dtype: type[np.floating]) -> Matrix:
    """Return the CSR matrix of ``table_matrix`` followed by the ``codes`` of ``sample``, converted in batches."""
    blocks = [
        sparse.hstack([table_matrix[rows], codes.extract_values(sample.take(rows))], format="csr", dtype=dtype)
        for rows in make_batch_slices(len(sample), TRANSFORM_BATCH_SIZE)
    ]
    return sparse.vstack(blocks, format="csr")


def _rank_features(table: TableFeatures, codes: CodeFeatures, importance: Floats) -> dict[str, Table]:
    """Rank the features, naming only the top codes: naming thousands takes half as long as growing a small forest."""
    table_importance, code_importance = np.split(importance, [len(table.features)])
    top_indices = np.argsort(-code_importance, kind="stable")[:MAX_RANKED_FEATURES]
    top_codes = replace(codes, vocabulary=codes.vocabulary.take(top_indices))
    return tabulate_ranking(
        table.features + top_codes.features, np.append(table_importance, code_importance[top_indices])
    )


def _fit_lasso(
    sample: Sample, matrix: Matrix, config: BinaryForestConfig, seed: int, diagnostics: list[Diagnostic]
) -> BalancedLasso:
    (X, y, weights), groups = select_labeled_rows(sample, matrix), sample.groups[sample.outcomes.is_known]
    is_paper_preset = config.preset == "paper"
    fold_count = len(np.unique(groups[y == 1])) if is_paper_preset else INNER_FOLD_COUNT
    if fold_count > MAX_LEAVE_ONE_OUT_FOLDS:
        fold_count = FALLBACK_FOLD_COUNT
        diagnostics.append(SEARCH_FOLDS_CAPPED(fold_count=fold_count))
    splits = build_inner_test_masks(y == 1, groups, fold_count, seed)
    if not splits:
        diagnostics.append(SEARCH_SKIPPED())
    lasso = BalancedLasso.fit(X, y, weights, splits, exhaustive=is_paper_preset)
    if selected_count := np.count_nonzero(lasso.coefficients):
        diagnostics.append(LASSO_SELECTED(kept_count=selected_count, feature_count=X.shape[1]))
    else:
        diagnostics.append(LASSO_EMPTY())
    return lasso
