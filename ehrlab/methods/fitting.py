"""Fit any registered method through its training module, and score its training patients on inner folds.

A training module defines ``fit``, and may define the others:

``fit(sample, config, seed) -> Predictor``
    Fit on every patient in ``sample``.
``fit_inner(sample, config, seed) -> Predictor``
    A cheaper fit for the inner folds that calibrate the scores.
``fit_scored(sample, config, seed) -> (Predictor, scores)``
    For a method whose own inner folds give out-of-fold scores.
``tabulate_patients(predictor, sample) -> {name: Table}``
    Tables about the held-out patients who are explained.
``check_sample(sample, config)``
    Raise ``InputError``, without fitting, if the settings name something that ``sample`` lacks.
``tabulate_held_out(predictor, sample, config) -> {name: Table}``
    Tables about all the held-out patients of a fold.
``tabulate_final(model, sample, config, seed) -> {name: Table}``
    Tables about the final ``RiskModel`` that are too costly for every fold.
"""

import math
from dataclasses import replace
from importlib import import_module

import numpy as np

from ehrlab.core.arrays import Bools, Floats
from ehrlab.core.diagnostics import Diagnostic, DiagnosticType
from ehrlab.methods.base import MethodConfig
from ehrlab.methods.calibration import RiskModel
from ehrlab.methods.predictor import Predictor, Table
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.splits import INNER_FOLD_COUNT, assign_folds

MAX_CALIBRATION_PATIENTS = 10_000  # per class; enough to estimate the two recalibration parameters
SUFFICIENT_CALIBRATION_PATIENTS = 200  # per class; the quick preset fits no further inner fold once these are scored
_MIN_SAMPLED_CASES = 200
MAX_TRAINING_ROWS = 50_000  # under a repeated index, unless there are more patients than this

TRAINING_ROWS_SAMPLED = DiagnosticType(
    "training-rows-sampled",
    "The model learned from a random {count:,} of the training predictions. It is evaluated on all held-out ones.",
    "A model was trained on a random sample of {count:,} predictions, and evaluated on all held-out predictions.",
)


def select_training_rows(sample: Sample, method: MethodConfig, seed: int) -> tuple[Sample, list[Diagnostic]]:
    """Prepare the rows of a repeated index for landmarking: censor them at the horizon, and cap their number.

    Every row has the same chance of selection, so an estimator without sample weights stays unbiased.
    """
    if not sample.repeated or method.subsamples_rows:
        return sample, []
    sample = replace(sample, outcomes=sample.outcomes.censor_at_horizon())
    assert sample.repeated
    # A rare outcome needs more rows for the same number of cases.
    case_fraction = max(float(sample.outcomes.is_case.mean()), 1e-9)
    row_count = max(MAX_TRAINING_ROWS, sample.repeated.patient_count, int(_MIN_SAMPLED_CASES / case_fraction))
    if len(sample) <= row_count:
        return sample, []
    # Systematic sampling spreads the rows evenly over patients and over cases. A random phase in each stride keeps it
    # from resonating with patients who have equally many rows.
    order, row_mask = np.argsort(sample.outcomes.is_case, kind="stable"), np.zeros(len(sample), bool)
    bounds = np.arange(row_count + 1) * len(sample) // row_count
    row_mask[order[np.random.default_rng(seed).integers(bounds[:-1], bounds[1:])]] = True
    return sample.take(row_mask), [TRAINING_ROWS_SAMPLED(count=row_count)]


def fit_predictor(sample: Sample, method: MethodConfig, seed: int) -> Predictor:
    return import_module(method.training_module).fit(sample, method, seed)


def check_sample(sample: Sample, method: MethodConfig) -> None:
    if check := getattr(import_module(method.training_module), "check_sample", None):
        check(sample, method)


def fit_with_scores(
    sample: Sample, method: MethodConfig, seed: int, *, needs_scores: bool
) -> tuple[Predictor, Floats | None]:
    """Return the predictor and, if ``needs_scores``, the out-of-fold scores of the patients in ``sample``."""
    needs_scores &= method.is_recalibrated
    if needs_scores and (fit_scored := getattr(import_module(method.training_module), "fit_scored", None)):
        return fit_scored(sample, method, seed)
    return fit_predictor(sample, method, seed), compute_out_of_fold_scores(
        sample, method, seed
    ) if needs_scores else None


def estimate_inner_fold_count(method: MethodConfig, minority_count: float) -> int:
    """Estimate the inner folds that ``fit_with_scores`` fits, if the smaller class has ``minority_count`` patients."""
    if method.preset != "quick" or hasattr(import_module(method.training_module), "fit_scored"):
        return INNER_FOLD_COUNT
    needed_count = math.ceil(SUFFICIENT_CALIBRATION_PATIENTS * INNER_FOLD_COUNT / max(minority_count, 1))
    return min(needed_count, INNER_FOLD_COUNT)


def compute_out_of_fold_scores(sample: Sample, method: MethodConfig, seed: int) -> Floats:
    """Score each patient with a model fitted, including its feature selection, on the other inner folds.

    The score is NaN for patients that calibration does not need: the censored, those beyond
    ``MAX_CALIBRATION_PATIENTS`` in their class, and those in the folds that ``SUFFICIENT_CALIBRATION_PATIENTS`` skips.
    """
    module = import_module(method.training_module)
    fit = getattr(module, "fit_inner", module.fit)
    folds, scores = assign_folds(sample, INNER_FOLD_COUNT, seed), np.full(len(sample), np.nan)
    scored_mask, rng = np.zeros(len(sample), bool), np.random.default_rng(seed)
    class_masks = sample.outcomes.is_case, sample.outcomes.is_control
    for class_mask in class_masks:
        scored_mask[rng.permutation(np.flatnonzero(class_mask))[:MAX_CALIBRATION_PATIENTS]] = True
    for fold in range(INNER_FOLD_COUNT):
        if (test_mask := scored_mask & (folds == fold)).any():
            scores[test_mask] = fit(sample.take_lazily(folds != fold), method, seed).score(sample.take(test_mask))
        # Rows of one group or patient are not independent, so each group counts once.
        group_count = min(len(np.unique(sample.groups[class_mask & ~np.isnan(scores)])) for class_mask in class_masks)
        if method.preset == "quick" and group_count >= SUFFICIENT_CALIBRATION_PATIENTS:
            break
    return scores


def tabulate_patients(predictor: Predictor, sample: Sample, method: MethodConfig) -> dict[str, Table]:
    """Return the method's own tables about the held-out patients in ``sample``, if it has any."""
    tabulate = getattr(import_module(method.training_module), "tabulate_patients", None)
    return tabulate(predictor, sample) if tabulate else {}


def tabulate_held_out(predictor: Predictor, sample: Sample, test_mask: Bools, method: MethodConfig) -> dict[str, Table]:
    """Return the method's own tables about the patients of ``sample`` in ``test_mask``, if it has any."""
    tabulate = getattr(import_module(method.training_module), "tabulate_held_out", None)
    return tabulate(predictor, sample.take(test_mask), method) if tabulate else {}


def tabulate_final(model: RiskModel, sample: Sample, method: MethodConfig, seed: int) -> dict[str, Table]:
    """Return the method's own tables about the final ``model``, which was fitted on ``sample``, if it has any."""
    tabulate = getattr(import_module(method.training_module), "tabulate_final", None)
    return tabulate(model, sample, method, seed) if tabulate else {}
