"""Screen the features, select a reference panel, and fit PsDF or one of its paper's benchmark models."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.diagnostics import Diagnostic, DiagnosticType
from ehrlab.core.errors import InputError, format_quoted_list
from ehrlab.data.raw_table import normalize_name
from ehrlab.features.code_features import CodeFeatures
from ehrlab.features.code_vocabulary import CodeVocabulary
from ehrlab.features.pipeline import FeaturePipeline
from ehrlab.features.preprocessing import MedianImputer, Winsorizer
from ehrlab.features.tabular import TABLE_DOMAIN, TableFeatures
from ehrlab.methods.predictor import (
    Predictor,
    Table,
    describe_censoring,
    fit_constant_predictor,
    sample_background_rows,
)
from ehrlab.methods.psdf.config import PsDFConfig
from ehrlab.methods.psdf.tables import (
    SCREENING,
    SCREENING_COUNTS,
    count_features_by_domain,
    tabulate_network,
    tabulate_similar_patients,
)
from ehrlab.models import ForestClassifier, LogisticModel, PsDF
from ehrlab.models.psdf.feature_selection import expand_selection, find_informative_domains, screen_features
from ehrlab.models.reference_panel import compute_sampling_weights, sample_reference_panel, select_matched_panel
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.splits import mark_one_row_per_patient

MAX_UNSCREENED_COLUMNS = 2  # a domain this small, such as age and sex, is not screened
MIN_CODE_PATIENTS = 5
CLIPPED_TAIL_FRACTION = 0.05  # clipped from each tail; the extremes of a skewed test would dominate a squared distance
MAX_BENCHMARK_PATIENTS = 50_000  # for the random forest and the logistic regression
MAX_VALIDATION_CELLS = 5_000_000
VALIDATION_SIZE_RANGE = (3000, 40_000)  # minimum and maximum
# The cross-validated AUROC that a wider selection must gain. Fusion gives a weak domain equal weight, which costs more
# than this validation measures.
MIN_GAIN, MIN_FUSED_GAIN = 0.005, 0.04
MIN_CANDIDATE_RATIO = 1.5  # candidates per member of a matched panel

CONTROLS_SAMPLED = DiagnosticType(
    "psdf-controls-sampled", "Training controls were sampled at 1:{ratio}. The score reflects that; the risk does not."
)
SCREENED = DiagnosticType("psdf-screening", "Screening kept {kept_count:,} of {feature_count:,} features.")
SCREENING_WIDENED = DiagnosticType(
    "psdf-screening-widened",
    "Strict screening lost signal among the training patients, so it was widened by {added_count:,} features.",
)
REFERENCE_PANEL = DiagnosticType(
    "psdf-reference-panel", "The model was built on a reference panel of {count:#} training patients."
)
MATCHED_PANEL = DiagnosticType(
    "psdf-matched-panel",
    "The model was built on a reference panel of {count:#} training patients, chosen so that its cases and controls "
    "differ as those of the whole cohort do.",
)
SINGLE_DOMAIN = DiagnosticType(
    "psdf-single-domain", "Only {domains:list} has usable features, so there was nothing to fuse."
)


@dataclass(frozen=True)
class _Preset:
    value_statistics: tuple[str, ...]
    panel_size: int
    rank: int
    thin: bool
    max_codes: int
    max_screened_patients: int
    subsample_count: int
    tree_count: int


_PRESETS = {
    "quick": _Preset(("present", "last"), 2000, 24, True, 500, 3000, 30, 200),
    "paper": _Preset(("present",), 3000, 48, False, 2000, 10_000, 1000, 500),
}


def create_psdf_estimator(
    model: str, domains: list[str], seed: int, **psdf_parameters: Any
) -> PsDF | ForestClassifier | LogisticModel:
    if model == "forest":
        return ForestClassifier(500, random_state=seed)
    if model == "logistic":  # The paper's is unpenalized. This ridge only keeps it finite under separation.
        return LogisticModel(ridge=1e-6)
    weighting = "learned" if model == "weighted" else "equal"
    return PsDF(None if model == "naive" else domains, weighting, random_state=seed, **psdf_parameters)


def fit(sample: Sample, config: PsDFConfig, seed: int) -> Predictor:
    """Fit on ``sample``. Each step builds features only for its subsample, so the cost hardly grows with the cohort."""
    preset, diagnostics = _PRESETS[config.preset], describe_censoring(sample)
    weights = _compute_training_weights(sample, config.controls, seed, diagnostics)
    table, vocabulary = _reassign_domains(
        sample, CodeVocabulary.fit(sample, min_patients=MIN_CODE_PATIENTS, max_codes=preset.max_codes), config
    )
    codes = CodeFeatures(vocabulary, preset.value_statistics, "present")
    # Screening has its own folds and tests, which assume independent rows.
    screening_weights = weights * mark_one_row_per_patient(sample, seed)
    # With rare cases no feature changes the accuracy, so screening uses at most the paper's 1:5 ratio of controls.
    screened_count = min(preset.max_screened_patients, 6 * int(sample.outcomes.is_case.sum()))
    screening_sample = sample.take(
        _subsample_weights(sample, screening_weights, screened_count, seed, min_class_fraction=1 / 6) > 0
    )
    # Weak signals need many patients, so the selection is validated on as many as ``MAX_VALIDATION_CELLS`` allows.
    validation_count = np.clip(
        MAX_VALIDATION_CELLS // max(len(table.features) + len(codes.features), 1), *VALIDATION_SIZE_RANGE
    )
    validation_mask = (
        _subsample_weights(sample, screening_weights, int(validation_count), seed, min_class_fraction=1 / 2) > 0
    )
    diagnostics = [*vocabulary.diagnostics, *diagnostics]
    design, screening_counts = _screen_features(
        screening_sample, sample.take(validation_mask), table, codes, preset, seed, diagnostics
    )
    if not (features := design.features):
        return fit_constant_predictor(design, design.build_matrix(sample), sample)
    tables: dict[str, Table] = {
        SCREENING: {
            "feature": [feature.name for feature in features],
            "domain": [feature.domain for feature in features],
        },
        SCREENING_COUNTS: screening_counts,
    }

    is_benchmark, panel_size = config.model in ("forest", "logistic"), config.panel or preset.panel_size
    panel_weights, reserved_weights = (
        _subsample_weights(sample, weights, MAX_BENCHMARK_PATIENTS if is_benchmark else panel_size, seed),
        None,
    )
    if not is_benchmark and not sample.repeated and (SCREENING_WIDENED.select(diagnostics) or not len(vocabulary)):
        panel_weights, reserved_weights = _match_panel(
            design, sample, weights, validation_mask, panel_weights > 0, seed
        ) or (panel_weights, None)
    training = sample.take(panel_weights > 0)
    if len(training) < np.count_nonzero(weights):
        diagnostics.append((REFERENCE_PANEL if reserved_weights is None else MATCHED_PANEL)(count=len(training)))
    matrix = design.build_matrix(training)
    psdf_parameters = {"mu": config.mu, "neighbours": config.neighbours, "rank": preset.rank, "thin": preset.thin}
    model = create_psdf_estimator(
        config.model, [feature.domain for feature in features], seed, panel=panel_size, **psdf_parameters
    )
    model.fit(matrix, training.outcomes.is_case.astype(int), panel_weights[panel_weights > 0])

    # The panel oversamples cases, so the SHAP background is resampled to the training prevalence.
    background_indices = np.random.default_rng(seed).choice(
        len(matrix), 1000, p=panel_weights[panel_weights > 0] / panel_weights.sum()
    )
    if isinstance(model, PsDF):
        if reserved_weights is not None:
            reserved_sample = sample.take(reserved_weights > 0)
            model.refit_regression(
                design.build_matrix(reserved_sample),
                reserved_sample.outcomes.is_case.astype(int),
                reserved_weights[reserved_weights > 0],
            )
        if len(model.domains_) == 1 and config.model != "naive":
            diagnostics.append(SINGLE_DOMAIN(domains=model.domains_))
        tables |= tabulate_network(model, training)
    if config.model == "forest":
        reference = matrix[sample_background_rows(background_indices, seed)]
    else:
        reference = _compute_median_row(matrix, background_indices)
    return Predictor(design, model, reference, diagnostics, tables=tables)


def tabulate_patients(predictor: Predictor, sample: Sample) -> dict[str, Table]:
    return tabulate_similar_patients(predictor, sample)


def _compute_median_row(matrix: Floats, row_indices: Ints) -> Floats:
    """Return the lower median of each column of ``matrix[row_indices]``, without copying a row for each repeat."""
    rows, counts = np.unique(row_indices, return_counts=True)
    order, columns = np.argsort(matrix[rows], axis=0), np.arange(matrix.shape[1])
    ranks = np.argmax(2 * counts[order].cumsum(axis=0) >= len(row_indices), axis=0)
    return matrix[rows[order[ranks, columns]], columns][None]


def _compute_training_weights(
    sample: Sample, controls_per_case: int | None, seed: int, diagnostics: list[Diagnostic]
) -> Floats:
    """Return censoring weights, which are zero for censored patients and for controls beyond ``controls_per_case``."""
    outcomes, weights = sample.outcomes, sample.outcomes.weights.copy()
    control_indices = np.random.default_rng(seed).permutation(np.flatnonzero(outcomes.is_control))
    if controls_per_case and len(control_indices) > (control_count := controls_per_case * outcomes.is_case.sum()):
        weights[control_indices[control_count:]] = 0
        weights[control_indices] *= controls_per_case * weights[outcomes.is_case].sum() / weights[control_indices].sum()
        diagnostics.append(CONTROLS_SAMPLED(ratio=controls_per_case))
    return weights


def _subsample_weights(
    sample: Sample, weights: Floats, size: int, seed: int, min_class_fraction: float = 1 / 3
) -> Floats:
    """Subsample at most ``size`` patients of nonzero weight, and return their sampling weights; others get 0."""
    rows = np.flatnonzero(weights)
    selected = sample_reference_panel(
        sample.outcomes.is_case[rows].astype(int), size, seed, min_fraction=min_class_fraction
    )
    return _reweight_rows(sample, weights, rows[selected])


def _reweight_rows(sample: Sample, weights: Floats, rows: Ints) -> Floats:
    """Return weights that are zero outside ``rows``, whose members take over the total weight of their class."""
    new_weights = np.zeros(len(sample))
    new_weights[rows] = compute_sampling_weights(rows, sample.outcomes.is_case.astype(int), weights)
    return new_weights / new_weights[new_weights > 0].mean()


def _match_panel(
    design: FeaturePipeline, sample: Sample, weights: Floats, candidate_mask: Bools, panel_mask: Bools, seed: int
) -> tuple[Floats, Floats] | None:
    """Return the weights of a matched panel of the size of ``panel_mask``, and of the patients reserved for the
    regression.

    Return None if ``candidate_mask`` has too few patients of either class.
    """
    y = sample.outcomes.is_case.astype(int)
    class_sizes, candidate_counts = np.bincount(y[panel_mask], minlength=2), np.bincount(y[candidate_mask], minlength=2)
    if (candidate_counts < MIN_CANDIDATE_RATIO * class_sizes).any():
        return None
    rng, reserved_mask = np.random.default_rng(seed), np.zeros(len(y), bool)
    for label, count in enumerate(np.minimum(candidate_counts // 5, class_sizes)):
        reserved_mask[rng.permutation(np.flatnonzero(candidate_mask & (y == label)))[:count]] = True
    eligible_mask = candidate_mask & ~reserved_mask
    matched_indices = select_matched_panel(
        design.build_matrix(sample.take(eligible_mask)), y[eligible_mask], class_sizes, seed
    )
    return (
        _reweight_rows(sample, weights, np.flatnonzero(eligible_mask)[matched_indices]),
        _reweight_rows(sample, weights, np.flatnonzero(reserved_mask)),
    )


def _reassign_domains(
    sample: Sample, vocabulary: CodeVocabulary, config: PsDFConfig
) -> tuple[TableFeatures, CodeVocabulary]:
    """Return the table's features and ``vocabulary``, with the domains that ``config.domains`` assigns."""
    assigned_domains = {normalize_name(name): domain for domain, names in config.domains.items() for name in names}
    codes = sample.time_series.codes
    if assigned_domains:
        known_keys = {
            *map(
                normalize_name,
                (TABLE_DOMAIN, *codes.domains, *codes.table["code"], *(column.name for column in sample.columns)),
            )
        }
        if unknown_names := [
            name for names in config.domains.values() for name in names if normalize_name(name) not in known_keys
        ]:
            raise InputError(
                f"Its domains name {format_quoted_list(unknown_names)}, which is no predictor, code or domain. "
                "Correct it."
            )

    def get_domain(name: str, domain: str) -> str:
        return assigned_domains.get(normalize_name(name), assigned_domains.get(normalize_name(domain), domain))

    table = TableFeatures.fit(sample)
    if not assigned_domains:
        return table, vocabulary
    features = [replace(feature, domain=get_domain(feature.variable, feature.domain)) for feature in table.features]
    domains = [
        get_domain(key.split("\t")[1], domain) for key, domain in zip(vocabulary.keys, vocabulary.domains, strict=True)
    ]
    return replace(table, features=features), replace(vocabulary, domains=domains)


def _fit_preprocessing(design: FeaturePipeline, sample: Sample) -> tuple[FeaturePipeline, Floats]:
    matrix = design.build_matrix(sample)
    design, matrix = design.append_step(MedianImputer.fit(matrix), matrix)
    return design.append_step(Winsorizer.fit(matrix, tail=CLIPPED_TAIL_FRACTION), matrix)


def _screen_features(
    sample: Sample,
    validation_sample: Sample,
    table: TableFeatures,
    codes: CodeFeatures,
    preset: _Preset,
    seed: int,
    diagnostics: list[Diagnostic],
) -> tuple[FeaturePipeline, Table]:
    """Screen each domain on ``sample``, and widen the selection if it loses signal on ``validation_sample``.

    Return the pipeline of the selected features, and the table ``SCREENING_COUNTS``.
    """
    design, matrix = _fit_preprocessing(FeaturePipeline([table, codes]), sample)
    domains, y = np.array([feature.domain for feature in design.features]), sample.outcomes.is_case.astype(int)
    candidate_mask: Bools = np.ptp(matrix, axis=0) > 0
    screened_mask, lasso_mask, forest_mask = np.zeros((3, len(domains)), bool)
    for domain in np.unique(domains):
        columns = np.flatnonzero(candidate_mask & (domains == domain))
        if len(columns) > MAX_UNSCREENED_COLUMNS:
            screened_mask[columns] = True
            lasso_mask[columns], forest_mask[columns] = screen_features(
                matrix[:, columns], y, subsample_count=preset.subsample_count, tree_count=preset.tree_count, seed=seed
            )
    selected_mask = lasso_mask | forest_mask | (candidate_mask & ~screened_mask)
    min_gain = MIN_FUSED_GAIN if len(set(domains)) > 1 else MIN_GAIN
    validation_matrix, validation_y = (
        design.build_matrix(validation_sample),
        validation_sample.outcomes.is_case.astype(int),
    )
    widened_mask = expand_selection(validation_matrix, validation_y, selected_mask, min_gain=min_gain, seed=seed)
    if (added_mask := widened_mask & ~selected_mask).any():
        # In fusion, an uninformative domain would dilute the weak signal that widening recovered.
        informative_mask = find_informative_domains(validation_matrix, validation_y, domains)
        selected_mask = widened_mask & informative_mask if (widened_mask & informative_mask).any() else widened_mask
    if not selected_mask.all():
        diagnostics.append(SCREENED(kept_count=selected_mask.sum(), feature_count=len(selected_mask)))
    if (added_mask & selected_mask).any():
        diagnostics.append(SCREENING_WIDENED(added_count=(added_mask & selected_mask).sum()))

    code_indices: Ints = np.concatenate([np.full(len(table.features), -1), codes.column_code_indices])
    selected_codes = np.unique(code_indices[selected_mask & (code_indices >= 0)])
    design, matrix = _fit_preprocessing(
        FeaturePipeline([table, replace(codes, vocabulary=codes.vocabulary.take(selected_codes))]), sample
    )
    selected_columns = np.flatnonzero(selected_mask[(code_indices < 0) | np.isin(code_indices, selected_codes)])
    masks = {
        "candidates": candidate_mask,
        "screened": screened_mask,
        "lasso": lasso_mask,
        "forest": forest_mask,
        "either": lasso_mask | forest_mask,
        "kept": selected_mask,
    }
    return design.select_columns(selected_columns, matrix)[0], count_features_by_domain(domains, masks)
