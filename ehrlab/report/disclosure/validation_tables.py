"""The publishable calibration curves, and the publishable results by center."""

from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd

from ehrlab.report.disclosure.calibration_curves import select_publishable_curve
from ehrlab.report.disclosure.subgroup_tables import select_publishable_folds
from ehrlab.report.disclosure.text_redaction import FeatureNameRedactor, redact_dates
from ehrlab.results import schemas
from ehrlab.results.result import Result


@dataclass(frozen=True)
class ControlledCenters:
    """One method's rows of ``CENTERS``, ``CENTER_CURVES`` and ``POOLED_CENTERS``, without the groups' members."""

    metrics: pd.DataFrame
    curves: pd.DataFrame
    pooled: pd.DataFrame


def select_publishable_curves(result: Result, *, external: bool) -> pd.DataFrame:
    """Return each method's curve in the tested patients, or in the second cohort. Format 1 has none."""
    schema = schemas.EXTERNAL_CALIBRATION_CURVES if external else schemas.CALIBRATION_CURVES
    if (curves := result.details.get(schema)) is None:
        return pd.DataFrame()

    def select_points(method: str) -> pd.DataFrame:
        predictions = (
            result.get_method_rows(schemas.EXTERNAL_PREDICTIONS, method)
            if external
            else result.get_first_repeat(method)
        )
        minimum_count = result.study.report.minimum_count
        return select_publishable_curve(curves[curves["method"] == method], predictions, minimum_count)

    return pd.concat([curves[:0], *map(select_points, curves["method"].unique())], ignore_index=True)


def select_publishable_update_curves(result: Result, methods: Collection[str], patient_count: int) -> pd.DataFrame:
    """Return the updates' curves for those ``methods``, whose own are publishable, that cover all the patients."""
    curves, metrics = result.details[schemas.UPDATED_CURVES], result.details[schemas.UPDATED_METRICS]
    complete_methods = set(metrics["method"][metrics["patients"] == patient_count]).intersection(methods)
    is_publishable = curves["side_count"] >= result.study.report.minimum_count
    return curves[curves["method"].isin(complete_methods) & is_publishable].drop(columns="side_count")


def select_publishable_centers(result: Result, method: str, redactor: FeatureNameRedactor) -> ControlledCenters:
    """Return the centers whose counts reveal no small cell, alone or with the published subgroups."""
    folds = select_publishable_folds(result, method, redactor)
    metrics, curves = (
        rows[rows["fold"].isin(folds)].drop(columns="members", errors="ignore")
        for rows in (result.get_method_rows(schema, method) for schema in (schemas.CENTERS, schemas.CENTER_CURVES))
    )
    predictions = result.get_method_rows(schemas.PREDICTIONS, method).groupby("fold")
    points = [
        select_publishable_curve(curve, predictions.get_group(fold), result.study.report.minimum_count)
        for fold, curve in curves.groupby("fold")
    ]
    metrics, curves = (
        rows.assign(center=rows["center"].map(redact_dates)) for rows in (metrics, pd.concat([curves[:0], *points]))
    )
    return ControlledCenters(metrics, curves, result.get_method_rows(schemas.POOLED_CENTERS, method))
