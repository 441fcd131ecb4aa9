"""Fit the plain baseline, and an existing score as supplied or recalibrated."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logit

from ehrlab.core.arrays import Floats
from ehrlab.core.diagnostics import DiagnosticType
from ehrlab.core.errors import InputError
from ehrlab.core.schema import POSITIVE, Sizes
from ehrlab.features.column_operations import compute_column_sd, fill_and_clip
from ehrlab.features.pipeline import Feature, FeaturePipeline
from ehrlab.features.preprocessing import MedianImputer
from ehrlab.features.tabular import TableFeatures
from ehrlab.methods.calibration import compute_clipping_margin
from ehrlab.methods.comparators.config import MAX_BASELINE_TERMS, ComparatorConfig, ExistingScoreConfig
from ehrlab.methods.cox import training as cox
from ehrlab.methods.cox.config import CoxConfig
from ehrlab.methods.predictor import Predictor, Table, select_labeled_rows
from ehrlab.models import LogisticModel
from ehrlab.sampling.sample import ExistingScoreColumn, Sample
from ehrlab.storage import register_serializable

SCORE_REVERSED = DiagnosticType(
    "existing-score-reversed",
    "Higher values go with lower risk here. If they should, set the score's scale to reversed.",
    'Higher values of the existing score "{column}" went with lower risk, which understates its performance as '
    "supplied.",
)
BASELINE_WITHOUT_COLUMNS = DiagnosticType(
    "baseline-without-columns",
    "The patient table has no predictors, so everyone gets the same risk.",
    "The plain baseline had no predictors, so beating it means only beating chance.",
)
BASELINE_COLUMNS_CAPPED = DiagnosticType(
    "baseline-columns-capped",
    "It uses the {column_count} columns most strongly tied to the outcome.",
    "The plain baseline used only the {column_count} columns most strongly associated with the outcome.",
)


@register_serializable("block.existing-score", name=str, negated=bool)
@dataclass(frozen=True)
class ExistingScoreFeature:
    """The feature block of one existing score."""

    name: str
    negated: bool = False

    @property
    def features(self) -> list[Feature]:
        return [Feature(self.name, " (negated)" * self.negated, "existing score")]

    def find_score(self, sample: Sample) -> ExistingScoreColumn:
        for score in sample.existing_scores:
            if score.name == self.name:
                return score
        raise InputError(
            f'These patients have no usable "{self.name}". Add it to their table, written as in the study.'
        )

    def extract_values(self, sample: Sample) -> Floats:
        return self.find_score(sample).values[:, None]


@register_serializable("step.logit", margin=POSITIVE)
@dataclass(frozen=True)
class LogitTransform:
    margin: float  # risks of 0 or 1 were rounded, and are clipped to this distance from the bounds

    def transform(self, matrix: Floats) -> Floats:
        return logit(np.clip(matrix, self.margin, 1 - self.margin))


@register_serializable("classifier.identity", states_risks=bool)
@dataclass(frozen=True)
class PassthroughModel:
    """The model whose score is its single input column."""

    states_risks: bool

    def predict_proba(self, matrix: Floats) -> Floats:
        return np.hstack([1 - matrix, matrix])

    def shap_values(self, matrix: Floats, reference: Floats) -> tuple[Floats, float]:
        return matrix - reference, float(reference[0, 0])

    def validate_state(self, sizes: Sizes) -> None:
        sizes.bind("features", 1)


def fit(sample: Sample, config: ComparatorConfig, seed: int) -> Predictor:
    return (
        _fit_existing_score(sample, config) if isinstance(config, ExistingScoreConfig) else _fit_baseline(sample, seed)
    )


def tabulate_patients(predictor: Predictor, sample: Sample) -> dict[str, Table]:
    return cox.tabulate_patients(predictor, sample)


def _fit_existing_score(sample: Sample, config: ExistingScoreConfig) -> Predictor:
    score = ExistingScoreFeature(config.column).find_score(sample)
    column, values, is_risk = ExistingScoreFeature(score.name, score.is_negated), score.values[:, None], score.is_risk
    design, matrix = FeaturePipeline([column]).append_step(MedianImputer.fit(values), values)
    if not config.recalibrated:
        return Predictor(design, PassthroughModel(is_risk), matrix.mean(axis=0, keepdims=True), [])
    if is_risk:
        design, matrix = design.append_step(LogitTransform(compute_clipping_margin(matrix)), matrix)
    model = LogisticModel(ridge="auto").fit(*select_labeled_rows(sample, matrix))
    diagnostics = [SCORE_REVERSED(column=score.name)] if model.coef_[0] < 0 else []
    return Predictor(design, model, matrix.mean(axis=0, keepdims=True), diagnostics)


def _fit_baseline(sample: Sample, seed: int) -> Predictor:
    reduced_sample = _select_strongest_columns(sample)
    predictor = cox.fit_inner(reduced_sample, CoxConfig(model="base"), seed)
    diagnostics = []
    if not sample.columns:
        diagnostics.append(BASELINE_WITHOUT_COLUMNS())
    elif len(reduced_sample.columns) < len(sample.columns):
        diagnostics.append(BASELINE_COLUMNS_CAPPED(column_count=len(reduced_sample.columns)))
    return replace(predictor, diagnostics=diagnostics)


def _select_strongest_columns(sample: Sample) -> Sample:
    """Keep the columns most correlated with the outcome, up to a total of ``MAX_BASELINE_TERMS`` features."""
    table = TableFeatures.fit(sample)
    if len(table.features) <= MAX_BASELINE_TERMS:
        return sample
    matrix, y, _ = select_labeled_rows(sample, table.extract_values(sample))
    matrix = fill_and_clip(matrix, fill_values=MedianImputer.fit(matrix).medians, overwrite=True)
    association = np.abs((y - y.mean()) @ matrix) / np.maximum(compute_column_sd(matrix), 1e-9)
    names = [name for name, _, _ in table.sources]
    term_counts, ranking = Counter(names), np.argsort(-association, kind="stable")[:MAX_BASELINE_TERMS]
    selected_names, remaining_term_count = set(), MAX_BASELINE_TERMS
    for name in dict.fromkeys(names[index] for index in ranking):
        if (term_count := term_counts[name]) <= remaining_term_count:
            selected_names.add(name)
            remaining_term_count -= term_count
    indices = sorted(sample.table.layout.index_by_key[name] for name in selected_names)
    return replace(sample, columns=[sample.columns[index] for index in indices])
