"""Fit one cause's estimator on a design matrix, and diagnose the fit.

``y`` has duration and event in two columns. A one-dimensional 0/1 ``y`` gets the logistic or classification
counterpart.
"""

from typing import Any

import numpy as np

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.diagnostics import Diagnostic, DiagnosticType
from ehrlab.core.errors import InputError, format_quoted_list
from ehrlab.features.column_operations import compute_column_sd
from ehrlab.methods.cox.design_matrix import DesignMatrix
from ehrlab.methods.cox.trajectory_features import CurrentValues, GriddedMarkers
from ehrlab.methods.predictor import group_feature_columns
from ehrlab.models import CoxLasso, CoxModel, ForestClassifier, LogisticModel, SurvivalForest
from ehrlab.models.base import HasConvergenceFlag, HasRidgeReason, Model
from ehrlab.models.functional.regression import fit_functional_regression
from ehrlab.models.joint import JointHazards, JointModel, JointOdds, MeanCurve
from ehrlab.models.linear.logistic import LogisticLasso
from ehrlab.sampling.sample import Sample

MIN_LEAF_SIZE = 15
_RIDGE_MESSAGE = "so a ridge penalty was added, chosen by cross-validation."
_SEPARATION_MESSAGE = (
    f"has no finite estimate (it separates the outcomes, or nearly repeats other columns), {_RIDGE_MESSAGE}"
)
_RIDGE_LIMITATION = "so its coefficients were shrunk by a ridge penalty."
_SEPARATION_LIMITATION = f"A regression had an effect with no finite estimate, {_RIDGE_LIMITATION}"

LASSO_SELECTED = DiagnosticType("cox-lasso-selected", "The lasso kept {kept_count:,} of {column_count:,} columns.")
LASSO_EMPTY = DiagnosticType(
    "cox-lasso-empty",
    "The lasso kept no column, so it tells no patients apart.",
    "A lasso kept no column, so it does not discriminate between patients.",
)
RIDGE_FOR_FEW_EVENTS = DiagnosticType(
    "cox-ridge-few-events",
    f"There are under ten events for each column, {_RIDGE_MESSAGE}",
    f"A regression had under ten events for each column, {_RIDGE_LIMITATION}",
)
RIDGE_FOR_SEPARATION = DiagnosticType(
    "cox-ridge-separation", "The effect of {names:list} " + _SEPARATION_MESSAGE, _SEPARATION_LIMITATION
)
RIDGE_FOR_UNKNOWN_SEPARATION = DiagnosticType(
    "cox-ridge-unknown-separation", f"Some column's effect {_SEPARATION_MESSAGE}", _SEPARATION_LIMITATION
)
RIDGE_FOR_COLLINEARITY = DiagnosticType(
    "cox-ridge-collinearity",
    "The data cannot tell the measurements' effects apart, so a ridge penalty was added.",
    f"A joint model could not separate the measurements' effects, {_RIDGE_LIMITATION}",
)


def fit_regression(X: Floats, y: Floats, folds: Ints) -> Any:
    return _get_regression_class(y)(ridge="auto").fit(X, y, folds=folds, needs_ridge_covariance=False)


def fit_curve_regression(X: Floats, y: Floats, folds: Ints, *, gridded_markers: GriddedMarkers) -> Any:
    return fit_functional_regression(
        _get_regression_class(y),
        X,
        y,
        curve_count=len(gridded_markers.markers),
        point_count=gridded_markers.grid.points,
        folds=folds,
    )


def fit_lasso(X: Floats, y: Floats, folds: Ints) -> Any:
    return (CoxLasso() if y.ndim == 2 else LogisticLasso()).fit(X, y, folds=folds)


def fit_forest(X: Floats, y: Floats, _: Ints, *, tree_count: int, seed: int) -> Any:
    forest_class = SurvivalForest if y.ndim == 2 else ForestClassifier
    # A leaf size of 15 would allow no split among a few dozen patients.
    return forest_class(
        tree_count, min_samples_leaf=int(np.clip(len(y) // 10, 2, MIN_LEAF_SIZE)), random_state=seed
    ).fit(X, y)


def fit_joint_model(
    design_matrix: DesignMatrix, y: Floats, folds: Ints, *, gridded_markers: GriddedMarkers, sample: Sample
) -> tuple[Any, DesignMatrix]:
    """Return the joint model, and ``design_matrix`` extended by the markers' estimated true levels."""
    mean_curve = MeanCurve(gridded_markers.grid.times)
    joint_model = JointModel.fit(
        gridded_markers.extract_measurements(sample), mean_curve, design_matrix.matrix, y, ridge="auto", folds=folds
    )
    if not joint_model.converged:
        raise InputError(
            f"The joint model of {format_quoted_list(gridded_markers.markers.labels)} did not converge, even with a "
            "ridge. Its Weibull "
            'baseline needs events at several different times. Try one marker at a time, or the model "mean".'
        )
    design_matrix = design_matrix.append_columns(
        DesignMatrix.from_estimates(
            sample, CurrentValues(gridded_markers, joint_model.trajectories, joint_model.association)
        )
    )
    coefficients, mean, coefficient_count = (
        np.append(joint_model.coefficients, 0),
        design_matrix.matrix.mean(axis=0),
        len(joint_model.coefficients),
    )
    covariance = (
        None
        if joint_model.covariance is None
        else np.pad(joint_model.covariance[:coefficient_count, :coefficient_count], (0, 1))
    )
    parameters = (
        joint_model.intercept + mean @ coefficients,
        coefficients,
        mean,
        covariance,
        joint_model.ridge,
        joint_model.ridge_reason,
    )
    return JointOdds(*parameters) if joint_model.shape is None else JointHazards(
        *parameters, joint_model.shape
    ), design_matrix


def check_fit(model: Model, design_matrix: DesignMatrix, y: Floats) -> list[Diagnostic]:
    """Return diagnostics of the model's penalty. Raise ``InputError`` if the fit did not converge."""
    if isinstance(model, HasConvergenceFlag) and not model.converged_:
        effect_order = np.argsort(-np.abs(model.coef_) * design_matrix.matrix.std(axis=0), kind="stable")
        features = design_matrix.design.features
        raise InputError(
            "The regression did not converge, even with a penalty. Leave out any column that mirrors the outcome "
            "(data.exclude). The strongest are "
            f"{format_quoted_list(dict.fromkeys(features[index].name for index in effect_order[:3]))}."
        )
    if isinstance(model, CoxLasso | LogisticLasso):
        selected_count = np.count_nonzero(model.coef_)
        return [
            LASSO_SELECTED(kept_count=selected_count, column_count=len(model.coef_))
            if selected_count
            else LASSO_EMPTY()
        ]
    match model.ridge_reason_ if isinstance(model, HasRidgeReason) else "":
        case "few events":
            return [RIDGE_FOR_FEW_EVENTS()]
        case "separation":
            names = _find_unbounded_features(design_matrix, y)
            return [RIDGE_FOR_SEPARATION(names=names) if names else RIDGE_FOR_UNKNOWN_SEPARATION()]
        case "flat":
            return [RIDGE_FOR_COLLINEARITY()]
    return []


def _get_regression_class(y: Floats) -> Any:
    return CoxModel if y.ndim == 2 else LogisticModel


def _find_unbounded_features(design_matrix: DesignMatrix, y: Floats) -> list[str]:
    """Name the features that have no finite coefficient. A curve's points are summed."""
    features, column_groups = group_feature_columns(design_matrix.design.features)
    totals = design_matrix.matrix
    if len(features) < len(column_groups):
        totals = totals @ np.eye(len(features))[column_groups]
    return [features[index].name for index in find_unbounded_columns(totals, y)]


def find_unbounded_columns(X: Floats, y: Floats) -> Ints:
    """Return the indices of the columns whose coefficients have a huge variance under a negligible ridge."""
    variances = np.diag(_get_regression_class(y)(ridge=1e-4).fit(X, y).covariance_)
    return np.flatnonzero(variances * compute_column_sd(X) ** 2 > 10)
