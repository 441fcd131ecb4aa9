"""The ``Predictor`` that every method's ``fit`` returns, and helpers that training modules share."""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.diagnostics import Diagnostic, DiagnosticType
from ehrlab.core.schema import AnyValue, DictOf, FloatMatrix, Instance, ListOf, Sizes
from ehrlab.core.table_schema import RANKING
from ehrlab.features.pipeline import TRANSFORM_BATCH_SIZE, Feature, FeaturePipeline, Matrix
from ehrlab.models import ForestClassifier, LogisticModel, PsDF
from ehrlab.models.base import Model, SuppliedScore, get_score_resolution, predict_scores
from ehrlab.models.linear.cox import ProportionalHazards
from ehrlab.sampling.sample import Sample
from ehrlab.storage import register_serializable

type Table = dict[str, Any]  # each column is a list, an array, or a scalar for all rows

BACKGROUND_ROW_COUNT = 32
MAX_RANKED_FEATURES = 500  # per fold; thousands of codes in each of a thousand folds would bloat a result

NO_FEATURES = DiagnosticType(
    "no-features",
    "No usable feature was found, so every patient gets the same score.",
    "A model had no usable feature, and gives every patient the same score.",
)
CENSORED_IN_TRAINING = DiagnosticType(
    "censored-in-training",
    "{count:#patient} lost to follow-up before the horizon could not be learned from. The others were weighted to "
    "stand in for them.",
    "A classifier was trained without the {count:#patient} censored before the horizon. Its censoring weights "
    "assume that censoring is unrelated to risk.",
)


@register_serializable(
    "predictor",
    design=Instance("design", features="features"),
    model=Instance("classifier.*", "survival.*", "cumulative-incidence", features="features"),
    reference=FloatMatrix("reference_rows", "features", allow_empty=False),
    diagnostics=ListOf(Diagnostic),
    horizon=float,
    tables=DictOf(DictOf(AnyValue())),
)
@dataclass(frozen=True)
class Predictor:
    """A fitted feature pipeline and model, with the diagnostics and tables of the fit."""

    design: FeaturePipeline
    model: Model
    reference: Matrix  # SHAP background: training rows, or one representative row
    diagnostics: list[Diagnostic]
    horizon: float = np.inf  # of a survival model
    # by table name, then column; collected into Result.details
    tables: dict[str, Table] = field(default_factory=dict)

    def validate_state(self, sizes: Sizes) -> None:
        if isinstance(self.model, ProportionalHazards | LogisticModel | SuppliedScore):
            sizes.bind("reference_rows", 1)  # their SHAP values subtract a single reference row from each row

    def score(self, sample: Sample) -> Floats:
        """Return the model's uncalibrated output for each patient in ``sample``.

        For a survival model, this is the probability of the event by ``horizon``.
        """
        # PsDF is faster when duplicate rows are in one batch
        if len(sample) <= TRANSFORM_BATCH_SIZE or isinstance(self.model, PsDF):
            return self.score_matrix(self.design.build_matrix(sample))
        return np.concatenate([self.score(block) for block in sample.iter_batches(TRANSFORM_BATCH_SIZE)])

    def score_matrix(self, matrix: Matrix) -> Floats:
        return predict_scores(self.model, matrix, self.horizon)

    @property
    def resolution(self) -> float:
        """The smallest score that is distinguishable from zero. A forest's 0 means only that no tree voted for the
        event.
        """
        return 0.005 if isinstance(self.model, ForestClassifier) else get_score_resolution(self.model)


def select_labeled_rows(sample: Sample, matrix: Matrix) -> tuple[Matrix, np.ndarray, Floats]:
    """Return the rows of ``matrix``, labels and censoring weights of the patients with a known outcome at the
    horizon."""
    outcomes, known_indices = sample.outcomes, np.flatnonzero(sample.outcomes.is_known)
    return (
        matrix if len(known_indices) == len(sample) else matrix[known_indices],
        outcomes.is_case[known_indices].astype(int),
        outcomes.weights[known_indices],
    )


def sample_background_rows(matrix: Matrix, seed: int) -> Matrix:
    rows = np.random.default_rng(seed).permutation(matrix.shape[0])[:BACKGROUND_ROW_COUNT]
    return matrix[np.sort(rows)]


def fit_constant_predictor(design: FeaturePipeline, matrix: Matrix, sample: Sample) -> Predictor:
    """Fit an intercept-only model, for a ``matrix`` without columns: every patient gets the training risk."""
    dense_matrix = matrix.toarray() if sparse.issparse(matrix) else matrix
    return Predictor(
        design, LogisticModel().fit(*select_labeled_rows(sample, dense_matrix)), dense_matrix[:1], [NO_FEATURES()]
    )


def tabulate_ranking(features: list[Feature], importance: Floats) -> dict[str, Table]:
    """Return ``Predictor.tables`` with the top ``features`` by ``importance``. An unlisted feature counts as zero."""
    top_indices = np.argsort(-importance, kind="stable")[: min(MAX_RANKED_FEATURES, np.count_nonzero(importance))]
    names, domains = [features[index].name for index in top_indices], [features[index].domain for index in top_indices]
    return {RANKING: {"feature": names, "domain": domains, "importance": importance[top_indices]}}


def group_feature_columns(features: list[Feature]) -> tuple[list[Feature], Ints]:
    """Return the distinct ``features``, and the index among them of each column's feature."""
    feature_indices: dict[Feature, int] = {}
    column_groups = np.array(
        [feature_indices.setdefault(feature, len(feature_indices)) for feature in features], np.int64
    )
    return list(feature_indices), column_groups


def describe_censoring(sample: Sample) -> list[Diagnostic]:
    censored_count = int((~sample.outcomes.is_known).sum())
    return [CENSORED_IN_TRAINING(count=censored_count)] if censored_count else []


def concatenate_tables(tables: list[Table]) -> Table:
    """Concatenate ``tables`` by rows, filling absent columns with NaN. Return {} if there are no rows."""
    lengths = [
        max((len(values) for values in source.values() if isinstance(values, list | np.ndarray)), default=1)
        for source in tables
    ]
    table = {}
    for name in dict.fromkeys(name for source in tables for name in source) if sum(lengths) else ():
        chunks = [
            np.broadcast_to(source.get(name, np.nan), length)
            for source, length in zip(tables, lengths, strict=True)
            if length
        ]
        column = np.concatenate(chunks)
        table[name] = list(map(sys.intern, column.tolist())) if column.dtype.kind == "U" else column
    return table
