"""Build a ``FitRecord`` by inspecting a fitted predictor and its training rows."""

from collections.abc import Iterable
from importlib import import_module
from itertools import islice
from typing import Any

import numpy as np
from scipy import sparse

from ehrlab.core.diagnostics import DiagnosticType
from ehrlab.features.imputation import NearestNeighborImputer, RegressionImputer
from ehrlab.features.pipeline import TRANSFORM_BATCH_SIZE, FeaturePipeline
from ehrlab.features.preprocessing import MedianImputer, NormalScoreTransformer
from ehrlab.features.tabular import TABLE_DOMAIN
from ehrlab.methods.base import MethodConfig
from ehrlab.methods.calibration import RiskModel
from ehrlab.methods.fit_record import Calibration, FitRecord, Imputation
from ehrlab.methods.predictor import Predictor
from ehrlab.models import CoxLasso, CoxModel, ForestClassifier, LogisticModel, PsDF, SurvivalForest
from ehrlab.models.base import HasOwnRisk, SuppliedScore, SurvivalModel
from ehrlab.models.competing_risks import CumulativeIncidence
from ehrlab.models.joint import JointHazards, JointOdds
from ehrlab.models.linear.balanced_lasso import BalancedLasso
from ehrlab.models.linear.logistic import LogisticLasso
from ehrlab.sampling.sample import Sample

_MAX_INSPECTED_BATCHES = 5  # in the search for an undefined summary of records
# The first match applies.
_ESTIMATOR_NAMES: dict[type, str] = {
    JointHazards: "joint model of the measurements and a Weibull hazard",
    JointOdds: "joint model of the measurements and a logistic outcome",
    CoxLasso: "lasso-penalised Cox regression",
    LogisticLasso: "lasso-penalised logistic regression",
    BalancedLasso: "lasso-penalised logistic regression",
    CoxModel: "Cox regression",
    LogisticModel: "logistic regression",
    SurvivalForest: "random survival forest",
    ForestClassifier: "random forest",
    PsDF: "similarity network",
}
_IMPUTATIONS: dict[type, Imputation] = {
    MedianImputer: "median",
    NormalScoreTransformer: "normal-score",
    RegressionImputer: "regression",
    NearestNeighborImputer: "neighbors",
}


def build_fit_record(predictor: Predictor, sample: Sample, available: Sample, method: MethodConfig) -> FitRecord:
    """Record the fit of ``predictor`` on ``sample``, which is ``available`` or a subsample of it.

    ``calibration`` keeps its default, since the final model is calibrated after all folds finish.
    """
    is_fitted_classifier = not isinstance(predictor.model, SurvivalModel | SuppliedScore)
    censored_count = int((~sample.outcomes.is_known).sum()) * is_fitted_classifier
    record = FitRecord(
        row_count=len(available),
        used_row_count=len(sample) - censored_count,
        event_count=int(available.outcomes.is_case.sum()),
        sampled_row_count=len(sample) if len(sample) < len(available) else None,
        censored_excluded_count=censored_count,
        feature_count=len(predictor.design.features),
        background_row_count=predictor.reference.shape[0],
        imputation=next((_IMPUTATIONS[type(s)] for s in predictor.design.steps if type(s) in _IMPUTATIONS), "none"),
        is_imputation_capped=any(map(_is_capped_imputer, predictor.design.steps)),
        **inspect_estimator(predictor.model),
        **_inspect_features(predictor.design, sample),
    )
    if method.record_module is None or not record.feature_count:
        return record
    changes = import_module(method.record_module).amend_record(record, predictor, sample, method)
    return FitRecord.model_validate(dict(record) | changes)


def inspect_estimator(model: Any) -> dict[str, Any]:
    """Return the fields of a ``FitRecord`` on the estimator of the event, and on its penalty."""
    model = model.event if isinstance(model, CumulativeIncidence) else model
    name = next((name for kind, name in _ESTIMATOR_NAMES.items() if isinstance(model, kind)), "model")
    if isinstance(model, CoxLasso | LogisticLasso | BalancedLasso):
        count = np.count_nonzero(model.coefficients if isinstance(model, BalancedLasso) else model.coef_)
        return {"estimator": name, "penalty": "lasso", "nonzero_count": int(count), "selects_features": True}
    ridge, has_spline = float(getattr(model, "ridge_", 0)), getattr(model, "penalty", None) is not None
    return {"estimator": name, "penalty": "spline" if has_spline else "ridge" if ridge else "none", "ridge": ridge}


def inspect_columns(names: Iterable[str], sample: Sample) -> dict[str, Any]:
    """Return the fields of a ``FitRecord`` on the columns of ``sample`` that have one of ``names``."""
    name_set = set(names)
    columns = [column for column in sample.columns if column.name in name_set]
    incomplete_columns, incomplete_mask = [], np.zeros(len(sample), bool)
    for column in columns:
        if (missing_mask := np.isnan(column.values)).any():
            incomplete_columns.append(column)
            incomplete_mask |= missing_mask
    return {
        "column_names": [column.name for column in columns],
        "incomplete_row_count": int(incomplete_mask.sum()),
        "incomplete_numbers": [column.name for column in incomplete_columns if column.levels is None],
        "incomplete_categories": [column.name for column in incomplete_columns if column.levels is not None],
    }


def inspect_subsample(record: FitRecord, predictor: Predictor, *diagnostic_types: DiagnosticType) -> dict[str, Any]:
    """Return the row counts of a ``FitRecord``, if ``predictor`` reports a subsample in one of ``diagnostic_types``."""
    for diagnostic_type in diagnostic_types:
        for diagnostic in diagnostic_type.select(predictor.diagnostics):
            count: Any = diagnostic.parameters["count"]
            return {"sampled_row_count": count, "used_row_count": min(count, record.used_row_count)}
    return {}


def classify_calibration(model: RiskModel, *, has_outer_scores: bool) -> Calibration:
    """Classify the final ``model``. ``has_outer_scores`` is whether every row has a cross-validated score."""
    if model.recalibration is None:
        return "own" if model.is_score_a_risk else "score"
    estimator = model.predictor.model
    if isinstance(estimator, HasOwnRisk) and estimator.is_own_risk:
        return "offset"
    return "outer-folds" if has_outer_scores else "inner-folds"


def _is_capped_imputer(step: object) -> bool:
    imputer = step.regression if isinstance(step, NearestNeighborImputer) else step
    return isinstance(imputer, RegressionImputer) and imputer.regressor_indices is not None


def _inspect_features(design: FeaturePipeline, sample: Sample) -> dict[str, Any]:
    features, column_names = design.features, {column.name for column in sample.columns}
    labels, domains = set(sample.time_series.codes.labels), set(sample.time_series.codes.domains) - {TABLE_DOMAIN}
    # A column may have the name of a code, and a method may move either into a domain of its own.
    code_mask = np.array(
        [
            item.variable in labels and (item.variable not in column_names or item.domain in domains)
            for item in features
        ],
        bool,
    )
    table_features = [feature for feature, is_code in zip(features, code_mask, strict=True) if not is_code]
    batches = islice(sample.iter_batches(TRANSFORM_BATCH_SIZE), _MAX_INSPECTED_BATCHES * bool(code_mask.any()))
    matrices = (design.extract_values(batch)[:, np.flatnonzero(code_mask)] for batch in batches)
    return inspect_columns((feature.variable for feature in table_features), sample) | {
        "code_count": len({features[index].variable for index in np.flatnonzero(code_mask)}),
        "indicator_names": [feature.variable for feature in table_features if feature.detail == " (missing)"],
        "has_missing_summaries": any(np.isnan(m.data if sparse.issparse(m) else m).any() for m in matrices),
    }
