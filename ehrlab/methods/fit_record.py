"""The stored record of how a final model was fitted. Documents take their statements about a model from it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

type Imputation = Literal["median", "normal-score", "regression", "neighbors", "band", "none"]
type Penalty = Literal["ridge", "lasso", "spline", "none"]
# "score": no risks. "own": the model's output is the risk. "offset": the same, shifted to ``outcome.prevalence``.
# "outer-folds" and "inner-folds": the source of the scores to which a logistic recalibration was fitted.
type Calibration = Literal["score", "own", "offset", "outer-folds", "inner-folds"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class CovariateRecord(Record):
    """One formula in a regression's terms, as it was encoded."""

    name: str
    formula: str
    kind: Literal["number", "boolean", "category"]
    reference_level: str = ""
    knots: tuple[float, ...] = ()
    knot_rule: Literal["stated", "quantiles", "adjusted"] = "stated"  # "adjusted": for ties or a small sample
    knot_quantiles: tuple[float, ...] = ()
    knot_tail_count: int = 0  # the fewest rows at or beyond an outer knot
    limits: tuple[float, float] | None = None  # to which the values were clipped


class FitRecord(Record):
    """Counts are of rows, and have not passed disclosure control."""

    estimator: str  # a noun phrase, such as "Cox regression"
    row_count: int  # in the study
    used_row_count: int  # that entered the likelihood or loss
    event_count: int  # by the horizon, among ``row_count``
    sampled_row_count: int | None = None  # the size of a subsample, if one was drawn
    censored_excluded_count: int = 0  # dropped before any subsample of the method's own; the others were weighted
    feature_count: int  # the columns of the model's matrix, or a regression's coefficients for one cause
    nonzero_count: int | None = None  # the features that a lasso kept
    selects_features: bool = False
    penalty: Penalty = "none"
    ridge: float = 0.0  # on standardized coefficients
    column_names: tuple[str, ...] = ()  # of the patient table and the variables, in the model's matrix
    code_count: int = 0  # in the model's matrix
    imputation: Imputation = "none"
    is_imputation_capped: bool = False  # whether only some of the variables were its regressors
    incomplete_row_count: int = 0  # lacking any of ``column_names``
    incomplete_numbers: tuple[str, ...] = ()  # the numeric members of ``column_names`` with missing values
    incomplete_categories: tuple[str, ...] = ()
    indicator_names: tuple[str, ...] = ()  # the members of ``column_names`` with a missingness indicator
    has_single_row_levels: bool = False  # levels of a category that a regression read as missing
    has_missing_summaries: bool = False  # whether a summary of records was found undefined for some row
    background_row_count: int = 0  # of the reference for SHAP values
    calibration: Calibration = "score"
    covariates: tuple[CovariateRecord, ...] = ()
    interactions: tuple[tuple[int, ...], ...] = ()  # indices into ``covariates``

    @property
    def is_penalized(self) -> bool:
        return self.penalty != "none"
