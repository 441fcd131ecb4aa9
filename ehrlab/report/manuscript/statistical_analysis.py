"""The Methods sentences on validation, performance measures and further analyses."""

import numpy as np

from ehrlab.core.errors import format_noun_count, join_with_conjunction
from ehrlab.data.column_roles import find_role_columns
from ehrlab.report.approximations import describe_shap_estimates
from ehrlab.report.disclosure import eligibility_rules
from ehrlab.report.disclosure.cell_suppression import format_controlled_count, is_small_count
from ehrlab.report.disclosure.cohort_counts import OutcomeCounts, count_test_outcomes
from ehrlab.report.disclosure.controlled_result import DisclosureControlledResult
from ehrlab.report.disclosure.limitations import get_data_diagnostics, summarize_limitation_group
from ehrlab.report.disclosure.text_redaction import redact_dates
from ehrlab.report.manuscript.model_descriptions import describe_training_size, group_methods
from ehrlab.report.manuscript.sections import Citation, Paragraph, build_paragraph
from ehrlab.report.manuscript.study_design import get_row_noun, get_unit_of_analysis, list_column_predictors
from ehrlab.report.manuscript.validation_text import describe_range_differences
from ehrlab.report.outcome_text import format_external_outcome, has_competing_events, is_time_to_event
from ehrlab.report.phrases import (
    format_exact_period,
    format_plain_number,
    format_plural_count,
    join_quoted,
    join_sentences,
)
from ehrlab.results import schemas
from ehrlab.results.alert_metrics import format_alert_rules
from ehrlab.results.decision import get_active_decision, get_decision_choice
from ehrlab.results.model_updates import describe_updating, list_updates
from ehrlab.results.result import Result
from ehrlab.results.summary import get_display_names
from ehrlab.sampling.centers import CENTERS_GROUPED
from ehrlab.sampling.eligibility import POORLY_OBSERVED
from ehrlab.sampling.validation_groups import DUPLICATES_JOINED, HOLDOUT_SHARES_PEOPLE, PERSON_COLUMN_JOINED
from ehrlab.settings import Criterion
from ehrlab.study import FULL_POPULATION

_METRIC_DESCRIPTIONS = {
    "auroc": "the area under the ROC curve (AUROC)",
    "auprc": "the area under the precision-recall curve",
    "c_index": "Harrell's C (over all follow-up)",
    "uno_c": "Uno's C (up to the horizon)",
    "c_within_sets": "concordance within matched sets",
}
_METRIC_CITATIONS = {"c_index": Citation.HARRELL_C, "uno_c": Citation.UNO_C}
_WEIGHTING_TEXT = "Measures at the horizon were weighted by the inverse Kaplan-Meier probability of being uncensored."
_MAX_PER_TYPE = 5  # limitations
_MASKING_UNITS = {
    "code": "each patient's codes",
    "record": "single records",
    "domain": "each patient's domains",
    "recent": "the window, from its latest end,",
}


def _is_grouped(result: Result) -> bool:
    return not result.details[schemas.FOLLOW_UP]["group"].is_unique


def describe_validation(result: Result) -> str:
    settings, rows = result.study.validation, result.get_method_rows(schemas.PREDICTIONS, result.methods[0])
    repeats = int(rows["repeat"].max()) + 1
    if result.record and result.record.has_custom_folds:
        validation_text = f"Models were validated in {rows['fold'].nunique()} folds that the investigators supplied"
    elif holdout := settings.holdout:
        bounds = [
            f"{preposition} {bound}"
            for preposition, bound in (("from", holdout.start), ("until", holdout.end))
            if bound is not None
        ]
        is_quotable = count_test_outcomes(result).events is not None
        holdout_text = (
            " ".join(bounds) or f"equal to {f'“{redact_dates(str(holdout.value))}”' if is_quotable else 'one value'}"
        )
        validation_text = (
            f"Models were trained without the patients with “{holdout.column}” {holdout_text}, and tested on them"
        )
    elif settings.leave_one_out:
        validation_text = (
            f"Models were validated by internal-external cross-validation: each of {rows['fold'].nunique()} centres"
            + " or groups of small centres" * bool(CENTERS_GROUPED.select(get_data_diagnostics(result)))
            + f", given by “{settings.leave_one_out}”, was held out in turn"
        )
    elif settings.test_share:
        validation_text = (
            f"Models were tested on a random {format_plain_number(100 * settings.test_share)}% of the data, "
            "stratified by outcome, and trained on the rest"
        )
    else:
        scheme = (
            "leaving out one matched set at a time"
            if settings.folds == "sets"
            else f"{rows['fold'].nunique()}-fold cross-validation, stratified by outcome"
        )
        validation_text = f"Models were validated internally by {scheme}" + f", repeated {repeats} times" * (
            repeats > 1
        )
    diagnostics = get_data_diagnostics(result)
    has_joined_duplicates = DUPLICATES_JOINED.select(diagnostics) or (
        # Under rules version 1 the setting was off by default, and there were no typed diagnostics.
        result.rules_version == 1 and settings.join_duplicates and "join_duplicates" in settings.model_fields_set
    )
    grouping_texts = [
        "each matched set"
        if result.study.outcome.sampling_design == "matched"
        else f"rows with the same “{settings.groups}”" * bool(settings.groups),
        "each person's rows" * bool(get_unit_of_analysis(result) == "row" or PERSON_COLUMN_JOINED.select(diagnostics)),
        "any ids that seemed to be one patient's" * bool(has_joined_duplicates),
    ]
    return join_sentences(
        not result.study.methods
        and "A score as supplied needed no fitting, unlike its recalibration and the baseline.",
        f"{validation_text} (seed {settings.seed}).",
        describe_training_size(result),
        repeats > 1 and "Performance was averaged over the repeats.",
        rows["fold"].nunique() > 1 and "The held-out predictions of all folds were pooled.",
        _is_grouped(result)
        and not (result.record and result.record.has_custom_folds)
        and any(grouping_texts)
        and not HOLDOUT_SHARES_PEOPLE.select(diagnostics)
        and f"Every split kept together {join_with_conjunction(grouping_texts)}.",
        len(result.compared_methods) > 1 and "All models shared the same splits.",
        "Every step that learned from the data"
        + ", except the removal of poorly observed measurements," * bool(POORLY_OBSERVED.select(diagnostics))
        + " used the training data only.",
        result.study.methods and "Each method was then run once more, with nothing held out, to give its final model.",
    )


def _format_events(outcome_counts: OutcomeCounts, minimum_count: int) -> str:
    if outcome_counts.events is None:
        return f"of whom fewer than {minimum_count} had the outcome, or fewer than {minimum_count} did not"
    return f"of whom {outcome_counts.events} had the outcome"


def _describe_test_predictions(result: Result) -> str:
    """Count the held-out predictions and their patients. A count is withheld unless enough patients contribute."""
    rows = result.get_first_repeat(result.methods[0])
    minimum_count, patient_count = result.study.report.minimum_count, rows["patient_id"].nunique()
    case_count = rows["patient_id"][rows["outcome"] == 1].nunique()
    noun = "patient" if get_unit_of_analysis(result) == "patient" else "episode"
    patients = format_plural_count(format_controlled_count(patient_count, minimum_count), f"held-out {noun}")
    is_withheld = is_small_count(np.array([case_count, patient_count - case_count]), minimum_count).any()
    return join_sentences(
        f"Performance was measured on {len(rows):,} predictions for {patients}, of whom "
        f"{'a withheld number' if is_withheld else format(case_count, ',')} had the outcome within the horizon of a "
        "prediction.",
        rows["outcome"].isna().any() and _WEIGHTING_TEXT,
    )


def describe_test_patients(result: Result) -> str:
    if result.study.is_repeated:
        return _describe_test_predictions(result)
    outcome_counts, minimum_count = count_test_outcomes(result), result.study.report.minimum_count
    is_censored = result.get_method_rows(schemas.PREDICTIONS, result.methods[0])["outcome"].isna().any()
    events = _format_events(outcome_counts, minimum_count)
    censored = outcome_counts.censored or (f"fewer than {minimum_count}" if outcome_counts.events else "some")
    # The report counts the events among patients who have the chosen score, which would allow differencing.
    subset_counts = DisclosureControlledResult(result).test_counts.published_counts
    if len(subset_counts) == len(outcome_counts.published_counts) and (
        is_small_count(np.subtract(outcome_counts.published_counts, subset_counts), minimum_count).any()
    ):
        events, censored = "of whom a withheld number had the outcome", "some"
    return join_sentences(
        "Performance was measured on "
        f"{format_plural_count(outcome_counts.patients, f'held-out {get_unit_of_analysis(result)}')}, "
        + events
        + (f" and {censored} were censored before the horizon." if is_censored else "."),
        is_censored and _WEIGHTING_TEXT,
    )


def describe_metrics(result: Result) -> Paragraph:
    available_metrics = set(result.metrics["metric"][result.metrics["value"].notna()])
    discrimination = join_with_conjunction(
        text for name, text in _METRIC_DESCRIPTIONS.items() if name in available_metrics
    )
    return build_paragraph(
        f"Discrimination was measured by {discrimination}.",
        tuple(citation for name, citation in _METRIC_CITATIONS.items() if name in available_metrics),
        "brier" in available_metrics
        and (
            "Risks were assessed by the Brier score, the calibration slope, the ratio of observed to expected events, "
            "calibration plots and decision curves.",
            Citation.DECISION_CURVES,
            "The calibration slope was the coefficient of the logit of the risk in a logistic regression of the outcome"
            + (" at the horizon, with the censoring weights." if is_time_to_event(result) else "."),
            is_time_to_event(result)
            and f"The observed risk was the {'Aalen-Johansen' if has_competing_events(result) else 'Kaplan-Meier'} "
            "estimate at the horizon.",
        ),
        result.study.outcome.prevalence and "Cases and controls were weighted to the target prevalence.",
    )


def describe_intervals(result: Result) -> Paragraph:
    resampling_unit = "whole groups" if _is_grouped(result) else f"{get_unit_of_analysis(result)}s"
    if result.study.outcome.sampling_design == "matched":
        resampling_unit = "matched sets"
    elif (column := result.study.validation.groups) and column != result.study.validation.leave_one_out:
        resampling_unit += f" (by “{column}”)" * _is_grouped(result)
    elif _is_grouped(result):
        resampling_unit = f"people, each with all their {'predictions' if result.study.is_repeated else 'rows'}"
    sample_count = f"{result.record.bootstrap_sample_count:,} " if result.record else ""
    has_delong_tests = len(result.details.get(schemas.DELONG, ()))
    return build_paragraph(
        f"The 95% confidence intervals of these measures are percentiles of {sample_count}bootstrap samples of "
        f"{resampling_unit}, with the fitted models held fixed.",
        has_training_variance(result)
        and "For cross-validated models they were widened by the variance from training, which was estimated by a "
        "jackknife over the folds' models.",
        len(result.details[schemas.DIFFERENCES])
        and (
            "Models were compared by paired differences in the same samples"
            + (", and by DeLong's test." if has_delong_tests else "."),
            has_delong_tests and Citation.DELONG,
            f"The intervals {'and p-values ' * bool(has_delong_tests)}shown are not adjusted for multiple comparisons.",
            "A difference was called statistically significant only after such adjustment: for each measure, the "
            "family-wise error rate over all pairs of models was held at 5% by the bootstrap distribution of the "
            "largest standardised difference.",
        ),
    )


def has_training_variance(result: Result) -> bool:
    """Whether the intervals include the variance from training. A single holdout tests a fixed model."""
    return result.rules_version > 1 and result.predictions["fold"].nunique() > 1


def describe_masking(result: Result) -> str:
    settings = result.study.masking
    if not (rates := sorted(set(result.masking["rate"]) - {0})):
        return ""
    unit_text = _MASKING_UNITS[settings.unit] if result.has_records else "the patient table's values"
    if not result.has_records and (unmasked_names := find_role_columns("age or sex", list_column_predictors(result))):
        unit_text += f" (except {join_quoted(unmasked_names)})"
    is_averaged = settings.repeats > 1 and settings.unit != "recent"
    return (
        "To test robustness to missing data, "
        f"{join_with_conjunction((f'{format_plain_number(100 * rate)}%' for rate in rates), 'or')} of {unit_text} "
        "were hidden from the held-out patients, who were scored again by the same models"
        + (f" (averaged over {settings.repeats} random masks)." if is_averaged else ".")
    )


def describe_time_analyses(result: Result) -> str:
    delays = sorted(set(result.details.get(schemas.DELAY_METRICS, {"delay": ()})["delay"]) - {0})
    periods = [format_exact_period(delay, result.study.data.time_unit) for delay in delays]
    return join_sentences(
        schemas.TIME_METRICS in result.details
        and "Performance was also estimated by time since the origin, and compared with that of the time alone.",
        periods
        and "To test the effect of late results, the held-out patients were scored again as if every record had "
        f"arrived {join_with_conjunction(periods, 'or')} late.",
    )


def describe_subpopulations(result: Result) -> str:
    if schemas.POPULATIONS not in result.details:
        return ""
    study, analyzed_names = (
        result.study,
        set(result.details[schemas.POPULATION_METRICS]["population"]) - {FULL_POPULATION},
    )
    sizes = result.details[schemas.POPULATIONS].set_index("population")[["cases", "controls"]].sum(axis=1)

    def format_rule(rule: Criterion, name: str) -> str:
        is_quotable = eligibility_rules.is_inclusion_quotable(result, rule, sizes[name])
        return eligibility_rules.format_criterion(rule, study.data.time_unit, is_quotable=is_quotable)

    descriptions = [
        f"“{subpopulation.name}” (with "
        f"{join_with_conjunction(format_rule(criterion, subpopulation.name) for criterion in subpopulation.include)})"
        for subpopulation in study.subpopulations
        if subpopulation.name in analyzed_names
    ]
    failed = [subpopulation.name for subpopulation in study.subpopulations if subpopulation.name not in analyzed_names]
    return join_sentences(
        descriptions
        and f"The analysis was repeated, with models fitted afresh, in {join_with_conjunction(descriptions)}.",
        failed and f"It could not be done in {join_quoted(failed, 'or')}.",
    )


def describe_external_validation(result: Result) -> str:
    if not (cohort := DisclosureControlledResult(result).external):
        return ""
    outcome_counts, minimum_count = cohort[0], result.study.report.minimum_count
    has_repeated_ids = result.details[schemas.EXTERNAL_PREDICTIONS]["patient_id"].str.contains(r" #\d+$").any()
    return join_sentences(
        f"The {'final models' if result.study.methods else 'scores'} were validated externally, without refitting or "
        "further recalibration, in a second cohort of "
        f"{format_plural_count(outcome_counts.patients, 'row' if has_repeated_ids else 'patient')}, "
        f"{_format_events(outcome_counts, minimum_count)}.",
        format_external_outcome(result),
        describe_range_differences(result),
    )


def describe_model_updates(result: Result) -> Paragraph:
    if not (kinds_by_method := list_updates(result)):
        return ()
    names = get_display_names(result.study)
    refitted_names = [names[method] for method, kinds in kinds_by_method.items() if "coefficients" in kinds]
    return build_paragraph(
        describe_updating(result.study),
        f"For {join_quoted(names[method] for method in kinds_by_method)}, the intercept was updated, and then also "
        "the calibration slope.",
        refitted_names
        and f"For {join_quoted(refitted_names)}, the coefficients were also estimated again, with a ridge penalty "
        "towards the recalibrated ones.",
        Citation.MODEL_UPDATING,
    )


def describe_limitations(result: Result) -> str:
    groups = DisclosureControlledResult(result).limitations
    return join_sentences(
        *(summarize_limitation_group(group) if len(group) > _MAX_PER_TYPE else " ".join(group) for group in groups)
    )


def describe_feature_ranking(result: Result) -> str:
    if not result.study.methods:
        return ""
    explained = result.get_method_rows(schemas.EXPLAINED, result.methods[0])
    noun = f"held-out {get_row_noun(result)}"
    count = format_controlled_count(len(explained), result.study.report.minimum_count)
    names, fits = get_display_names(result.study), result.record.fits if result.record else {}
    references = {
        f"“{names[method]}”": "one row of means or medians" if row_count == 1 else f"a random {row_count} rows"
        for method in result.methods
        if method in fits and (row_count := fits[method].background_row_count)
    }
    return join_sentences(
        f"Predictors were ranked by their mean absolute SHAP value in {format_plural_count(count, noun)}.",
        *(
            f"For {method_names}, the reference was {text} of the training data."
            for text, method_names in group_methods(references).items()
        ),
        describe_shap_estimates(result),
    )


def describe_threshold_decision(result: Result) -> str:
    if result.study.decisions and result.study.decisions[-1].withdrawn:
        return "A threshold was agreed with the held-out results in view, and later withdrawn. None is in force."
    if not (decision := get_active_decision(result)):
        return ""
    earlier_count = len(result.study.decisions) - 1
    return join_sentences(
        "With the held-out results in view, it was agreed to flag patients with "
        f"{get_decision_choice(decision).description} by “{get_display_names(result.study)[decision.method]}”"
        + (f" (the rule: {decision.rule[0].lower()}{decision.rule[1:]})." if decision.rule else "."),
        earlier_count and f"This replaced {format_noun_count(earlier_count, 'earlier decision')}.",
        result.study.is_repeated
        and f"A prediction at or above the threshold raises an alert. "
        f"{format_alert_rules(decision.figures, result.study)} "
        "Alert figures were weighted for censoring, with intervals by patient.",
        "left_out_sensitivity" in decision.figures
        and "To allow for optimism, the threshold was chosen anew in bootstrap samples, and tested on the patients "
        "whom each left out.",
    )


def describe_software(result: Result) -> str:
    return f"The analysis used ehrlab {result.version}."
