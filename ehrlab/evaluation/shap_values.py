"""SHAP values of a fitted method on the model's own scale: exact if the model allows, and otherwise sampled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Floats, Ints, make_batch_slices
from ehrlab.core.schema import FloatArray, Instance, ListOf
from ehrlab.features.pipeline import Feature
from ehrlab.methods.predictor import Predictor, group_feature_columns
from ehrlab.models import ForestClassifier, LogisticModel, PsDF, SurvivalForest
from ehrlab.models.base import SupportsLogHazard, SupportsLogOdds, SupportsShap
from ehrlab.models.competing_risks import CumulativeIncidence
from ehrlab.models.linear.cox import ProportionalHazards
from ehrlab.sampling.sample import Sample
from ehrlab.storage import register_serializable

_MAX_BATCH_CELLS = 2_000_000  # in one call of the explained function


def estimate_shapley_values(
    function: Callable[[Floats], Floats], rows: Floats, reference: Floats, permutations: Ints
) -> Floats:
    """Estimate Shapley values as each column's mean marginal effect over ``permutations``.

    Columns change one at a time from ``reference`` to the row's values. The effects along a permutation sum to
    ``function(row) - function(reference)``, so the estimates are additive for any number of permutations. A column that
    equals the reference has no effect and is not evaluated.
    """
    column_count = rows.shape[1]
    values, base = np.zeros(rows.shape), function(reference[None])[0]
    change_steps = np.argsort(permutations, axis=1)  # the step at which each column changes, in each permutation
    batch_size = max(1, _MAX_BATCH_CELLS // max(1, len(permutations) * column_count * column_count))
    for start in range(0, len(rows), batch_size):
        patient, permutation, step = np.nonzero((rows[start : start + batch_size] != reference)[:, permutations])
        if not len(patient):
            continue
        outputs = np.empty(len(patient))
        for batch in make_batch_slices(len(patient), max(_MAX_BATCH_CELLS // column_count, 1)):
            is_changed = change_steps[permutation[batch]] <= step[batch, None]
            outputs[batch] = function(np.where(is_changed, rows[start + patient[batch]], reference))
        starts_path = np.diff(patient * len(permutations) + permutation, prepend=-1) != 0
        effects = outputs - np.where(starts_path, base, np.roll(outputs, 1))
        np.add.at(values, (start + patient, permutations[permutation, step]), effects / len(permutations))
    return values


def draw_antithetic_permutations(column_count: int, pair_count: int, seed: int) -> Ints:
    """Draw random permutations and their reverses, which makes the Shapley values exact up to pairwise interactions."""
    permutations = np.random.default_rng(seed).permuted(np.tile(np.arange(column_count), (pair_count, 1)), axis=1)
    return np.vstack([permutations, permutations[:, ::-1]])


# Rows times nodes. Beyond this, each part of a forest is explained against its part of the background.
MAX_EXACT_FOREST_WORK, _FOREST_PART_COUNT = 20_000_000, 16
_PERMUTATION_PAIR_COUNT = 2
_MAX_PATH_LENGTH = 100  # mean columns in which a row differs from the reference; above it, PsDF updates its distances
_COALITION_BATCH_SIZE = 4096  # rows scored in one call


@register_serializable(
    "cache.attribution",
    features=ListOf(Instance("feature"), "features"),
    values=FloatArray("rows", "features"),
    shap=FloatArray("rows", "features"),
    base=float,
    scale=str,
    estimate_kind=str,
)
@dataclass(frozen=True)
class Attribution:
    """For each patient, ``base`` plus their row of ``shap`` is the model's output on ``scale``."""

    features: list[Feature]
    values: Floats  # as recorded; the mean where several columns make one feature
    shap: Floats
    base: float
    scale: str  # "score", its "log-odds", "cumulative hazard", which is -log(1 - score), or its log, "log hazard"
    estimate_kind: str = ""  # "partitioned" for a large forest, or "sampled" for permutations; else empty


def compute_attribution(predictor: Predictor, sample: Sample, seed: int) -> Attribution:
    """Compute the SHAP values of ``sample``. ``seed`` is used only for models without exact values."""
    model, matrix, reference = predictor.model, predictor.design.build_matrix(sample), predictor.reference
    features, feature_indices = group_feature_columns(predictor.design.features)
    estimate_kind = ""
    if isinstance(model, ForestClassifier) and len(sample) * len(model.trees_.left) > MAX_EXACT_FOREST_WORK:
        estimate_kind = "partitioned"
        (shap, base), scale = model.shap_values(matrix, reference, part_count=_FOREST_PART_COUNT), "score"
    elif isinstance(model, SupportsShap):
        shap, base = model.shap_values(matrix, reference)
        scale = "log-odds" if isinstance(model, SupportsLogOdds) else "score"
    elif isinstance(model, SurvivalForest):
        (shap, base), scale = model.hazard_shap_values(matrix, reference, predictor.horizon), "cumulative hazard"
    elif isinstance(model, ProportionalHazards):
        base, scale = float(model.log_cumulative_hazard(reference, predictor.horizon)[0]), "log hazard"
        shap = model.coef_ * (matrix - reference)
    elif isinstance(model, LogisticModel):
        base, scale = float(model.decision_function(reference)[0]), "log-odds"
        shap = model.coef_ * ((matrix.toarray() if sparse.issparse(matrix) else matrix) - reference)
    elif isinstance(model, PsDF) and model.networks_ and (matrix != reference).sum() > _MAX_PATH_LENGTH * len(matrix):
        (shap, base), scale = _estimate_wide_psdf_values(model, matrix, reference[0], seed), "log-odds"
        estimate_kind = "sampled"
    elif isinstance(model, CumulativeIncidence) and all(isinstance(m, ProportionalHazards) for m in model.cause_models):
        shap = _estimate_incidence_values(model, matrix, reference[0], predictor.horizon, feature_indices, seed)
        base, scale, estimate_kind = float(predictor.score_matrix(reference[:1])[0]), "score", "sampled"
    else:
        output: Callable[[Floats], Floats]
        output, scale, estimate_kind = predictor.score_matrix, "score", "sampled"
        if isinstance(model, SupportsLogOdds):
            output, scale = model.decision_function, "log-odds"
        elif isinstance(model, SupportsLogHazard):
            output, scale = partial(model.log_cumulative_hazard, time=predictor.horizon), "log hazard"
        shap, base = (
            _estimate_grouped_shapley_values(output, matrix, reference[0], feature_indices, seed),
            float(output(reference[:1])[0]),
        )

    pooling = sparse.csr_array(
        (np.ones(len(feature_indices)), (np.arange(len(feature_indices)), feature_indices)),
        (len(feature_indices), len(features)),
    )
    totals = predictor.design.extract_values(sample) @ pooling
    values = (totals.toarray() if sparse.issparse(totals) else totals) / pooling.sum(axis=0)
    return Attribution(features, values, shap @ pooling, base, scale, estimate_kind)


def _estimate_wide_psdf_values(model: PsDF, matrix: Floats, reference: Floats, seed: int) -> tuple[Floats, float]:
    """Return the values of ``estimate_shapley_values`` and their base, in time that is linear in the columns."""
    values, (base, *outputs) = np.zeros(matrix.shape), model.decision_function(np.vstack([reference, matrix]))
    permutations = draw_antithetic_permutations(matrix.shape[1], _PERMUTATION_PAIR_COUNT, seed)
    for row, row_values, output in zip(matrix, values, outputs, strict=True):
        for permutation in permutations if (row != reference).any() else ():
            order = permutation[(row != reference)[permutation]]
            path = model.compute_path_log_odds(reference, row, order)
            row_values[order] += np.diff(path[:-1], prepend=base, append=output) / len(permutations)
    return values, float(base)


def _estimate_incidence_values(
    model: CumulativeIncidence, matrix: Floats, reference: Floats, time: float, feature_indices: Ints, seed: int
) -> Floats:
    """Return the values of ``_estimate_grouped_shapley_values``, in time that is linear in the columns.

    Along a permutation, each cause's log hazard ratio is a cumulative sum.
    """
    sizes = np.bincount(feature_indices)
    permutations = draw_antithetic_permutations(len(sizes), _PERMUTATION_PAIR_COUNT, seed)
    starts, values = np.array([cause.predict(reference[None]) for cause in model.cause_models]), []
    for row in matrix:
        changes = [np.bincount(feature_indices, cause.coef_ * (row - reference)) for cause in model.cause_models]
        paths = np.insert(np.array(changes)[:, permutations], 0, starts, axis=2).cumsum(axis=2)
        risks = model.convert_log_hazard_ratios(paths.reshape(2, -1), time).reshape(paths.shape[1:])
        values.append(np.bincount(permutations.ravel(), np.diff(risks).ravel()) / len(permutations))
    return (np.reshape(values, (len(matrix), len(sizes))) / sizes)[:, feature_indices]


def _estimate_grouped_shapley_values(
    output: Callable[[Floats], Floats], matrix: Floats, reference: Floats, feature_indices: Ints, seed: int
) -> Floats:
    """Estimate Shapley values by permuting features, and divide each value evenly among the feature's columns.

    A variable with six time steps then costs one evaluation instead of six.
    """
    sizes, columns, sources = (
        np.bincount(feature_indices),
        np.arange(len(feature_indices)),
        np.vstack([reference, matrix]),
    )
    # Permute row indices into ``sources``: each feature comes from the patient's row, or from the reference in row 0.
    source_rows = np.zeros((len(matrix), len(sizes)))
    patient, column = np.nonzero(matrix != reference)
    source_rows[patient, feature_indices[column]] = patient + 1

    def evaluate_coalitions(coalitions: Floats) -> Floats:
        blocks = np.array_split(coalitions.astype(np.intp), -(-len(coalitions) // _COALITION_BATCH_SIZE))
        return np.concatenate([output(sources[block[:, feature_indices], columns]) for block in blocks])

    permutations = draw_antithetic_permutations(len(sizes), _PERMUTATION_PAIR_COUNT, seed)
    return (estimate_shapley_values(evaluate_coalitions, source_rows, np.zeros(len(sizes)), permutations) / sizes)[
        :, feature_indices
    ]
