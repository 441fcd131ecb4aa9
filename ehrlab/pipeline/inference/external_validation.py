"""External validation: evaluate the final models, without refitting, on a second cohort."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats
from ehrlab.core.diagnostics import Diagnostic, Diagnostics, DiagnosticType
from ehrlab.core.errors import InputError
from ehrlab.core.questions import UnansweredQuestionsError
from ehrlab.data.cohort_cache import EXTERNAL_DIRECTORY_NAME
from ehrlab.evaluation import metrics
from ehrlab.evaluation.calibration_curves import evaluate_calibration
from ehrlab.pipeline.inference.cohort_differences import tabulate_cohort_differences
from ehrlab.pipeline.inference.cohort_overlap import find_independent_rows
from ehrlab.pipeline.inference.external_outcome import (
    check_external_outcome,
    convert_outcome_times,
    merge_outcome,
    resolve_untimed_outcome,
)
from ehrlab.pipeline.inference.input_loader import read_with_study_settings
from ehrlab.pipeline.inference.mismatches import MismatchOverrides, apply_overrides, require_allowed
from ehrlab.pipeline.inference.scoring import predict_scores_and_risks
from ehrlab.pipeline.inference.training_profile import align_to_profile, detect_drift
from ehrlab.pipeline.inference.variable_replay import (
    advance_external_ages,
    apply_external_variables,
    find_all_mismatches,
)
from ehrlab.results import schemas
from ehrlab.results.complete_cases import find_subsets
from ehrlab.results.external_validation import tabulate_diagnostics
from ehrlab.results.question_summary import format_sample_size
from ehrlab.results.result import Result
from ehrlab.sampling.descriptive_statistics import select_described_sample
from ehrlab.sampling.eligibility import format_exclusions
from ehrlab.sampling.existing_scores import find_score_availability
from ehrlab.sampling.repeated_rows import TIME_COLUMN
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.selection import Selection, select_sample
from ehrlab.settings import ValidationSettings
from ehrlab.settings.validation import ExternalSettings
from ehrlab.study import Study


def evaluate_external_cohort(
    predictions: Mapping[str, tuple[Floats, Floats]], selection: Selection, study: Study, workers: int
) -> tuple[dict[str, pd.DataFrame], list[Diagnostic]]:
    """Build ``external_metrics`` and ``external_predictions`` from each method's (score, risk).

    An existing score has rows only for the patients who have it. If any score is incomplete, ``external_metrics`` gains
    the column ``patients``, and ``subset_external_metrics`` evaluates every method on each score's patients.
    """
    sample, all_patients = selection.sample, np.ones(len(selection.sample), bool)
    comparators = [method for method in study.comparators if method.key in predictions]
    availability, not_compared = find_score_availability(sample, all_patients, comparators)
    methods = [method for method in predictions if method not in not_compared]

    curves: dict[str, pd.DataFrame] = {}  # by method, in all the patients who have its predictions

    def compute_metrics(included: Bools, keys: list[str]) -> pd.DataFrame:
        draws = metrics.bootstrap_metrics(
            {key: [(predictions[key][0][included], predictions[key][1][included])] for key in keys},
            sample.outcomes.take(included),
            sample.groups[included],
            workers=workers,
            sets=None if selection.matched_sets is None else selection.matched_sets[included],
            prevalence=selection.study.outcome.prevalence,
            seed=study.validation.seed,
        )
        table = pd.concat(metrics.tabulate_metric_draws(draws), names=["method"]).reset_index("method")
        calibration = evaluate_calibration(
            {key: [predictions[key][1][included]] for key in keys},
            sample.outcomes.take(included),
            sample.groups[included],
            prevalence=selection.study.outcome.prevalence,
        )
        for key in keys:
            if np.array_equal(included, availability.get(key, all_patients)):
                curves[key] = calibration.curves[calibration.curves["method"] == key]
        table = calibration.append_metrics(table)
        return table.assign(patients=included.sum()) if availability else table

    method_metrics, subset_metrics = [compute_metrics(all_patients, [m for m in methods if m not in availability])], []
    for subset in find_subsets(availability, study):
        table = compute_metrics(subset.included, [m for m in methods if m not in subset.excluded_methods])
        subset_metrics.append(table.assign(events=sample.outcomes.is_case[subset.included].sum(), subset=subset.name))
        subset_methods = [
            method for method, available in availability.items() if np.array_equal(available, subset.included)
        ]
        method_metrics.append(table[table["method"].isin(subset_methods)])
    rows = [
        pd.DataFrame(
            sample.key_columns
            | {"method": method, "outcome": sample.outcomes.label}
            | dict(zip(("score", "risk"), predictions[method], strict=True))
        )[availability.get(method, all_patients)]
        for method in methods
    ]
    tables: dict[str, pd.DataFrame] = {
        schemas.EXTERNAL_METRICS: pd.concat(method_metrics, ignore_index=True),
        schemas.EXTERNAL_CALIBRATION_CURVES: pd.concat(curves.values(), ignore_index=True),
        schemas.EXTERNAL_PREDICTIONS: pd.concat(rows, ignore_index=True).astype({"outcome": "Int8"}),
    }
    if subset_metrics:
        tables[schemas.SUBSET_EXTERNAL_METRICS] = pd.concat(subset_metrics, ignore_index=True)
    return tables, list(dict.fromkeys(not_compared.values()))


OPTION_NAMES = ("external.allow_missing", "external.accept_units")
EXTERNAL_MESSAGE_PREFIX = "In the second cohort: "

PATIENTS_EXCLUDED = DiagnosticType("external-patients-left-out", "{reasons}")
NOT_VALIDATED = DiagnosticType(
    "external-method-skipped", '"{method}" could not be validated. {reason}', '"{method}" could not be validated.'
)


@dataclass(frozen=True)
class ExternalCohort:
    selection: Selection  # aligned to the training columns
    diagnostics: list[Diagnostic]

    @property
    def summary(self) -> str:
        sample = self.selection.sample
        case_count = sample.count_patients(sample.outcomes.is_case)
        return f"Second cohort: {format_sample_size(sample)}, {case_count:,} with the event"


def load_external_cohort(
    study: Study, training_sample: Sample, profile: pd.DataFrame, cache_directory: Path | None = None
) -> ExternalCohort | None:
    """Load the cohort of ``study.external`` under the study's rules, or return None if there is none.

    ``study`` must hold the pinned parsing settings of the run. ``cache_directory`` is that of its task cache.
    """
    if (external := study.external) is None:
        return None
    try:
        external_directory = cache_directory and cache_directory / EXTERNAL_DIRECTORY_NAME
        return _select_external_cohort(study, external, training_sample, profile, external_directory)
    except UnansweredQuestionsError as error:
        remedy = (
            "Write the answer's outcome keys in external.outcome."
            if external.outcome
            else "It is read with the study's settings, so answer in those, or define its own external.outcome, or "
            "name its columns of death and discharge as the study's are, or remove them."
        )
        raise InputError(
            f"{EXTERNAL_MESSAGE_PREFIX}its follow-up is in doubt. {remedy}\n" + "\n".join(map(str, error.questions))
        ) from error.with_traceback(None)
    except InputError as error:
        # clear ``setting``: the dashboard's suggested fix would edit the study's own files
        error.args, error.setting = (f"{EXTERNAL_MESSAGE_PREFIX}{error}",), None
        raise


def _select_external_cohort(
    study: Study,
    external: ExternalSettings,
    training_sample: Sample,
    profile: pd.DataFrame,
    cache_directory: Path | None,
) -> ExternalCohort:
    diagnostics: Diagnostics = []
    events = [study.directory / file for file in external.events]
    patients = study.directory / external.patients
    # Without methods, the inputs of the existing scores are checked as those of the predictors are.
    changes = {"outcome": merge_outcome(study), "methods": ()}
    external_study, profile = apply_external_variables(study.model_copy(update=changes), profile)
    cohort, replayed_study, mismatches = read_with_study_settings(
        external_study, profile, patients, events, diagnostics, external.reading, cache_directory
    )
    cohort = convert_outcome_times(cohort, replayed_study)
    replayed_study = advance_external_ages(cohort, resolve_untimed_outcome(cohort, replayed_study))
    lacks_deaths = study.data.died and not cohort.death_column and not external.outcome
    if lacks_deaths and training_sample.outcomes.competing.any():
        raise InputError(
            f'{cohort.patients.file} has no column "{study.data.died}" (data.died), so its deaths would count as '
            "losses to follow-up, and not as competing events as in the study. Add the column."
        )
    groups = study.validation.groups
    has_groups = study.outcome.sampling_design == "matched" or cohort.patients.find(groups or "")
    unchanged = {name: getattr(study.validation, name) for name in ("seed", "join_duplicates", "join_people")}
    validation = ValidationSettings(groups=groups if has_groups else None, **unchanged)
    # Ignore the index period, since an external cohort often covers other years.
    criteria = study.cohort.model_copy(update={"index_from": None, "index_until": None})
    overrides = MismatchOverrides(external.allow_missing, external.accept_units, OPTION_NAMES)
    try:
        selection = select_sample(
            cohort,
            replayed_study.model_copy(update={"validation": validation, "cohort": criteria}),
            replayed_variables=study.variables,
        )
    except InputError:
        # An absent or unparsable predictor is the more likely cause, and has the more specific message.
        require_allowed(mismatches, overrides)
        raise
    if selection.questions:
        raise UnansweredQuestionsError(selection.questions)
    diagnostics += check_external_outcome(training_sample.outcomes, selection.sample.outcomes, study)
    mismatches += find_all_mismatches(selection.sample.collapse_to_patients(), profile, replayed_study, study.variables)
    unaligned_sample = apply_overrides(selection.sample, mismatches, overrides, diagnostics)
    sample = align_to_profile(unaligned_sample, profile)
    first_rows = sample.select_first_rows()
    is_independent = (
        find_independent_rows(training_sample.select_first_rows(), first_rows, external.shared_ids, diagnostics)
        if cohort.id_column
        else np.ones(len(first_rows), bool)
    )
    independent_rows = is_independent[pd.factorize(sample.repeated.patient)[0]] if sample.repeated else is_independent
    if entry := selection.entry:  # Table 1 describes these patients
        entry_sample, included = apply_overrides(entry.sample, mismatches, overrides, []), entry.included_mask.copy()
        entry_sample = align_to_profile(entry_sample, profile[profile["name"] != TIME_COLUMN]).take(is_independent)
        included[entry.included_mask] = is_independent
        selection = replace(selection, entry=replace(entry, sample=entry_sample, included_mask=included))
    diagnostics += detect_drift(unaligned_sample.take(independent_rows).collapse_to_patients(), profile)
    if exclusion_text := format_exclusions(selection.flow.query("unit == 'patients'")).strip():
        diagnostics.append(PATIENTS_EXCLUDED(reasons=exclusion_text))
    sets = None if selection.matched_sets is None else pd.factorize(selection.matched_sets[independent_rows])[0]
    diagnostics = list(dict.fromkeys([*diagnostics, *cohort.diagnostics, *selection.diagnostics]))
    return ExternalCohort(replace(selection, sample=sample.take(independent_rows), matched_sets=sets), diagnostics)


def validate_externally(
    result: Result, selection: Selection, external_cohort: ExternalCohort | None, workers: int
) -> Mapping[str, pd.DataFrame]:
    """Return the result tables for the holdout and for the ``external_cohort``, keyed by table name."""
    tables: dict[str, pd.DataFrame] = {}
    if (holdout_mask := (selection.entry or selection).holdout_mask) is not None:
        patients = select_described_sample(selection)
        tables[schemas.HOLDOUT_DIFFERENCES] = tabulate_cohort_differences(
            patients.take(~holdout_mask), patients.take(holdout_mask), is_crude=selection.study.is_repeated
        )
    if external_cohort is None:
        return tables
    sample, study = external_cohort.selection.sample, result.study
    predictions, diagnostics = {}, list(external_cohort.diagnostics)
    for method, models in result.models.items():
        try:
            predictions[method] = predict_scores_and_risks(models["final"], sample)
        except InputError as error:
            diagnostics.append(NOT_VALIDATED(method=method, reason=str(error)))
    if not predictions:
        raise InputError(f"{EXTERNAL_MESSAGE_PREFIX}{diagnostics[-1]}")
    metric_tables, not_compared = evaluate_external_cohort(predictions, external_cohort.selection, study, workers)
    diagnostics += not_compared
    return (
        tables
        | metric_tables
        | {
            schemas.EXTERNAL_DIFFERENCES: tabulate_cohort_differences(
                selection.sample.select_first_rows(), sample.select_first_rows(), is_crude=study.is_repeated
            ),
            schemas.EXTERNAL_NOTES: tabulate_diagnostics(diagnostics),
        }
    )
