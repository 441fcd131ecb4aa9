"""The tables behind the SHAP charts."""

import numpy as np
import pandas as pd

from ehrlab.evaluation import OTHER_FEATURES_LABEL
from ehrlab.results import schemas
from ehrlab.results.result import Result
from ehrlab.sampling.repeated_rows import split_row_ids


def get_top_features(result: Result, method: str, max_count: int) -> pd.DataFrame:
    """Return up to ``max_count`` features with nonzero importance, most important first."""
    return result.get_method_rows(schemas.FEATURES, method).query("importance > 0").head(max_count)


def get_feature_shap_values(result: Result, method: str, features: list[str]) -> pd.DataFrame:
    """Return each explained patient's value and SHAP value for ``features``, in that order."""
    rows = result.get_method_rows(schemas.SHAP, method).drop(columns="patient_id")
    return rows[rows["feature"].isin(features)].set_index("feature").loc[features].reset_index()


def get_explained_patients(result: Result, method: str) -> pd.DataFrame:
    """Return the patients with SHAP values, indexed by id, by descending risk."""
    explained, predictions = (
        result.get_method_rows(schemas.EXPLAINED, method),
        result.get_method_rows(schemas.PREDICTIONS, method),
    )
    keys = (
        split_row_ids(explained["patient_id"], predictions["index"].dtype)
        if "index" in predictions
        else explained[["patient_id"]]
    )
    explained_predictions = predictions[
        predictions["patient_id"].isin(keys["patient_id"]) & (predictions["repeat"] == 0)
    ]
    rows = explained.assign(row_id=explained["patient_id"], **keys).merge(explained_predictions, on=list(keys))
    rows["patient_id"] = rows.pop("row_id")
    return rows.sort_values(["risk", "score"], ascending=False).set_index("patient_id")


def get_patient_contributions(result: Result, method: str, patient: str, max_count: int = 10) -> pd.DataFrame:
    """Return a patient's ``max_count`` largest SHAP values, and one row for the sum of the others."""
    rows = result.get_method_rows(schemas.SHAP, method)
    numeric_features = rows["feature"][rows["value"].notna() & ~rows["value"].isin((0, 1))].unique()
    rows = rows[rows["patient_id"] == patient].drop(columns="patient_id")
    rows = rows.assign(yes_no=~rows["feature"].isin(numeric_features) & ~rows["feature"].str.endswith("(count)"))
    nonzero_rows = rows[(rows["feature"] != OTHER_FEATURES_LABEL) & (rows["shap"] != 0)]
    largest = nonzero_rows.sort_values("shap", key=abs, ascending=False).head(max_count)
    other_values = rows.drop(largest.index)["shap"]
    return (
        pd.concat([largest, pd.DataFrame({"feature": [OTHER_FEATURES_LABEL], "shap": [other_values.sum()]})])
        if other_values.any() or largest.empty
        else largest
    )


def format_feature_value(value: float, is_binary: bool) -> str:
    """Format a feature's value as a suffix for its name."""
    if is_binary and not np.isnan(value):
        return ": yes" if value else ": no"
    return ": not recorded" if np.isnan(value) else f": {float(f'{value:.3g}'):,.10g}"
