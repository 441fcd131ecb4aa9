"""Per-patient explanations: SHAP values, top risk factors and the underlying records."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from ehrlab.core.arrays import Ints, concatenate_ranges
from ehrlab.evaluation import OTHER_FEATURES_LABEL
from ehrlab.evaluation.shap_values import Attribution, compute_attribution
from ehrlab.features.pipeline import Feature
from ehrlab.methods.calibration import RiskModel
from ehrlab.results.shap_tables import format_feature_value
from ehrlab.sampling.sample import Sample

_MAX_REASONS = 3


def explain_rows(model: RiskModel, sample: Sample, rows: Ints) -> Attribution:
    """Compute SHAP values for ``rows``, in the order given."""
    row_mask = np.zeros(len(sample), bool)
    row_mask[rows] = True
    with threadpool_limits(1):
        attribution = compute_attribution(model.predictor, sample.take(row_mask), 0)
    order = np.argsort(np.argsort(rows))
    return replace(attribution, values=attribution.values[order], shap=attribution.shap[order])


def tabulate_waterfall(
    attribution: Attribution, row_index: int, profile: pd.DataFrame, max_features: int = 9
) -> pd.DataFrame:
    """Return one patient's ``max_features`` largest SHAP values, plus a remainder row that preserves their sum."""
    shap = attribution.shap[row_index]
    top_features = np.argsort(-np.abs(shap), kind="stable")[: min(max_features, np.count_nonzero(shap))]
    table = pd.DataFrame(
        list_feature_effects(attribution, row_index, top_features, find_numeric_variables(profile)),
        columns=["feature", "value", "yes_no", "shap"],
    )
    remainder = np.delete(shap, top_features)
    if remainder.any() or table.empty:
        table.loc[len(table)] = [OTHER_FEATURES_LABEL, np.nan, False, remainder.sum()]
    return table


def format_top_reasons(attribution: Attribution, profile: pd.DataFrame) -> list[str]:
    """Format, per patient, the variables that raise the score most, each as its top feature and that feature's
    value."""
    numeric_variables, reasons = find_numeric_variables(profile), []
    index_by_variable: dict[tuple[str, str], int] = {}
    variable_indices = np.array(
        [index_by_variable.setdefault((f.variable, f.domain), len(index_by_variable)) for f in attribution.features],
        int,
    )
    for row_index, shap in enumerate(attribution.shap):
        totals = np.bincount(variable_indices, shap)
        raising_variables = np.flatnonzero(totals > 0)
        top_variables = raising_variables[np.argsort(-totals[raising_variables], kind="stable")[:_MAX_REASONS]]
        top_features = np.array(
            [
                np.argmax(np.where(variable_indices == variable_index, shap, -np.inf))
                for variable_index in top_variables
            ],
            int,
        )
        effects = list_feature_effects(attribution, row_index, top_features, numeric_variables)
        reasons.append("; ".join(name + format_feature_value(value, yes_no) for name, value, yes_no, _ in effects))
    return reasons


def tabulate_record_effects(sample: Sample, row: int, attribution: Attribution, gap: float) -> pd.DataFrame:
    """List the patient's records in the window with each code's summed SHAP value, largest magnitude first.

    ``attribution`` must hold only this patient. ``time`` is relative to the index, and NaN for baseline records.
    """
    patient_series = sample.time_series.select_patients(slice(row, row + 1)).resolved
    arrays = patient_series.arrays
    sizes = patient_series.get_statistic("records").astype(int)
    record_indices = concatenate_ranges(arrays.offsets[patient_series.series_index], sizes)
    codes = patient_series.codes.table.iloc[np.repeat(patient_series.code, sizes)]
    effects: defaultdict[tuple[str, str], float] = defaultdict(float)
    for feature, shap in zip(attribution.features, attribution.shap[0], strict=True):
        effects[feature.variable, feature.domain] += shap
    effect = np.array([effects[key] for key in zip(codes["label"], codes["domain"], strict=True)], float)
    table = pd.DataFrame({"code": codes["label"].to_numpy(), "domain": codes["domain"].to_numpy()})
    table = table.assign(time=0.0 - arrays.age[record_indices] - gap, value=arrays.value[record_indices], effect=effect)
    return table.iloc[np.argsort(-np.abs(effect), kind="stable")]


def find_numeric_variables(profile: pd.DataFrame) -> set[str]:
    return set(profile["name"][profile["low"].notna() & ~(profile["low"].isin((0, 1)) & profile["high"].isin((0, 1)))])


def list_feature_effects(
    attribution: Attribution, row_index: int, feature_indices: Ints, numeric_variables: set[str]
) -> list[tuple[str, float, bool, float]]:
    def is_yes_no(feature: Feature, value: float) -> bool:
        is_binary_variable = not feature.detail and feature.variable not in numeric_variables
        return value in (0, 1) and (
            is_binary_variable or feature.detail.startswith((" = ", " (missing)", " (recorded)"))
        )

    entries = zip(
        (attribution.features[column] for column in feature_indices),
        attribution.values[row_index, feature_indices],
        attribution.shap[row_index, feature_indices],
        strict=True,
    )
    return [(feature.name, value, is_yes_no(feature, value), shap) for feature, value, shap in entries]
