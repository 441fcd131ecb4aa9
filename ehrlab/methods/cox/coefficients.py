"""Tables of a regression's coefficients: ratios, the proportional-hazards test and the equation's terms."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from ehrlab.core.arrays import Bools, Floats, make_batch_slices
from ehrlab.features.column_operations import compute_column_sd
from ehrlab.features.pipeline import Feature, Matrix
from ehrlab.features.tabular import TableFeatures
from ehrlab.features.time_grid import CarriedForwardFeatures
from ehrlab.methods.cox.design_matrix import DesignMatrix, describe_reference_levels
from ehrlab.methods.cox.trajectory_features import CurrentValues, SmoothedCurves
from ehrlab.methods.predictor import Table, concatenate_tables, group_feature_columns
from ehrlab.models import CoxLasso, CoxModel, LogisticModel
from ehrlab.models.competing_risks import compute_baseline_hazards
from ehrlab.models.joint import JointOdds, JointPrediction
from ehrlab.models.linear.logistic import LogisticLasso
from ehrlab.models.linear.schoenfeld import compute_schoenfeld_statistics
from ehrlab.sampling.sample import Sample

Z_95 = 1.959963984540054


def get_penalty_type(model: Any) -> str:
    """Return "lasso", "spline", "ridge", or "" for an unpenalized ``model``."""
    if isinstance(model, CoxLasso | LogisticLasso):
        return "lasso"
    if isinstance(model, CoxModel | LogisticModel) and model.penalty is not None:
        return "spline"
    return "ridge" if model.ridge_ else ""


def tabulate_hazard_ratios(model: Any, design_matrix: DesignMatrix, sample: Sample) -> Table:
    """Tabulate the ratio per unit of each feature with a nonzero coefficient; for a curve, per unit at every time.

    Intervals and p-values are withheld where they are invalid: under a penalty, and with grouped rows, which the
    likelihood assumes to be independent.
    """
    features, indicators = _group_nonzero_terms(model, design_matrix)
    coefficient, penalty = model.coef_ @ indicators, get_penalty_type(model)
    withheld_reason = penalty or ("groups" if len(np.unique(sample.groups)) < len(sample) else "")
    standard_error = (
        np.full(len(features), np.nan) if withheld_reason else np.sqrt(np.diag(model.covariance_) @ indicators)
    )
    values, table, value_indices = design_matrix.matrix, design_matrix.blocks[0], indicators.tocsc().indices
    if len(value_indices) > len(features):  # a curve has several columns
        values, value_indices = _sum_columns(values, indicators / indicators.sum(axis=0)), np.arange(len(features))
    assert isinstance(table, TableFeatures)
    used_indices = design_matrix.selected_indices[
        (design_matrix.selected_indices < len(table.features)) & (model.coef_ != 0)
    ]
    levels = describe_reference_levels(sample, table, used_indices)
    reference_by_feature = {
        table.features[index]: levels.get(table.features[index].variable, "")
        for index in used_indices
        if table.sources[index][2]
    }
    with np.errstate(over="ignore"):  # one unit may far exceed the data's range, as for a slope per minute
        ratio, low, high = np.exp(
            [coefficient, coefficient - Z_95 * standard_error, coefficient + Z_95 * standard_error]
        )
    return {
        "feature": [feature.name for feature in features],
        "against": [reference_by_feature.get(feature, "") for feature in features],
        "measure": "odds ratio" if sample.outcomes.duration is None else "hazard ratio",
        "ratio": ratio,
        "low": low,
        "high": high,
        "p": 2 * ndtr(-np.abs(coefficient / standard_error)),
        "coefficient": coefficient,
        "standard_error": standard_error,
        "sd": compute_column_sd(values)[value_indices],
        "yes_no": ((values == 0) | (values == 1)).all(axis=0)[value_indices],
        "penalised": bool(penalty),
        "withheld": withheld_reason,
    }


def tabulate_associations(ratios: Table, block: CurrentValues) -> Table:
    """Tabulate the markers' rows of a joint model's ``ratios``, with their between-patient and measurement SDs."""
    marker_count = len(block.association)
    marker_rows = {
        name: ratios[name][-marker_count:] for name in ("ratio", "low", "high", "p", "coefficient", "standard_error")
    }
    return (
        {"marker": block.source.markers.labels}
        | marker_rows
        | {
            "between_sd": np.sqrt(np.diag(block.trajectories.intercept_covariance)),
            "noise_sd": np.sqrt(block.trajectories.noise_variance),
        }
        | {name: ratios[name] for name in ("measure", "penalised", "withheld")}
    )


def tabulate_proportional_hazards(model: Any, design_matrix: DesignMatrix, duration: Floats, event: Bools) -> Table:
    """Test each feature's whole term, so that a curve is tested once. Under a penalty the test is approximate."""
    features, indicators = _group_nonzero_terms(model, design_matrix)
    if len(features) == len(model.coef_):  # each column is a term, so a large matrix needs no copy
        statistic = compute_schoenfeld_statistics(design_matrix.matrix, duration, event, coefficients=model.coef_)
    else:
        terms = _sum_columns(design_matrix.matrix, indicators * model.coef_[:, None])
        statistic = compute_schoenfeld_statistics(terms, duration, event)
    return {
        "feature": [feature.name for feature in features],
        "statistic": statistic,
        "p": 2 * ndtr(-np.sqrt(statistic)),
        "penalised": bool(get_penalty_type(model)),
    }


def _group_nonzero_terms(model: Any, design_matrix: DesignMatrix) -> tuple[list[Feature], Matrix]:
    """Return the distinct features with nonzero coefficients, and their sparse (columns, features) indicators."""
    features, column_groups = group_feature_columns(design_matrix.design.features)
    used_indices = np.unique(column_groups[model.coef_ != 0])
    indicators = sparse.eye_array(len(features), format="csr")[column_groups][:, used_indices]
    return [features[index] for index in used_indices], indicators


def _sum_columns(matrix: Floats, weights: Matrix) -> Floats:
    """Return ``matrix @ weights``. Batches keep the transposition of ``matrix`` inside the CPU cache."""
    sums, transposed_weights = np.empty((len(matrix), weights.shape[1])), sparse.csr_array(weights.T)
    for rows in make_batch_slices(len(matrix), 256):
        sums[rows] = (transposed_weights @ matrix[rows].T).T
    return sums


def tabulate_equation(
    model: Any, design_matrix: DesignMatrix, sample: Sample, times: Floats, *, is_only_cause: bool
) -> Table:
    """Tabulate a row for each ``term``, whose ``value`` multiplies the imputed and clipped feature minus its
    ``centre``.

    Then follows the ``intercept`` of a logistic model, or the cumulative ``baseline hazard`` at ``times``. The
    ``baseline risk`` is given only if ``is_only_cause``.
    """
    used_indices, center = np.flatnonzero(model.coef_), design_matrix.matrix.mean(axis=0)
    features, source = design_matrix.design.features, design_matrix.selected_indices[used_indices]
    terms = {
        "role": "term",
        "feature": [features[index].name for index in used_indices],
        "time": _get_column_times(design_matrix)[used_indices],
        "value": model.coef_[used_indices],
        "if_missing": design_matrix.design.build_matrix(_create_empty_patient(sample))[0, used_indices],
        "lowest": _replace_infinite_limits(design_matrix.clipping.lower_bounds[source]),
        "highest": _replace_infinite_limits(design_matrix.clipping.upper_bounds[source]),
        "centre": center[used_indices],
    }
    rows: list[Table] = (
        [{"role": "uncertainty", "feature": features[-1].name}] if isinstance(model, JointPrediction) else []
    )
    if isinstance(model, LogisticModel | JointOdds):
        intercept = model.intercept_ + (center @ model.coef_ if isinstance(model, LogisticModel) else 0)
        rows.append({"role": "intercept", "feature": "", "value": intercept})
    else:
        hazard = compute_baseline_hazards(model, times)
        rows.append({"role": "baseline hazard", "feature": "", "time": times, "value": hazard})
        rows += [{"role": "baseline risk", "feature": "", "time": times, "value": -np.expm1(-hazard)}] * is_only_cause
    return concatenate_tables([terms, *rows])


def _create_empty_patient(sample: Sample) -> Sample:
    """Create a patient with no values and no records, whose summaries are imputed and whose counts are zero."""
    patient = sample.take(np.arange(len(sample)) == 0)
    missing_columns = patient.table.with_values(np.full((len(patient.columns), 1), np.nan))
    return replace(
        patient,
        columns=missing_columns,
        time_series=patient.time_series.filter_series(np.zeros(len(patient.time_series), bool)),
    )


def _get_column_times(design_matrix: DesignMatrix) -> Floats:
    """Return each column's time on the grid, or NaN if it has none."""
    last_block, times = design_matrix.blocks[-1], np.full(len(design_matrix.selected_indices), np.nan)
    if isinstance(last_block, CarriedForwardFeatures | SmoothedCurves):
        source = last_block if isinstance(last_block, CarriedForwardFeatures) else last_block.source
        times[-len(source.markers) * source.grid.points :] = np.tile(source.grid.times, len(source.markers))
    return times


def _replace_infinite_limits(limits: Floats) -> Floats:
    return np.where(np.isfinite(limits), limits, np.nan)
