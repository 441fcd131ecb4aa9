"""The Methods text about the fitted models, from each one's ``FitRecord`` and its method's ``MethodDescription``."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module

from ehrlab.core.diagnostics import Diagnostic, DiagnosticType
from ehrlab.core.errors import format_noun_count, join_with_conjunction
from ehrlab.features.code_vocabulary import CODES_LEFT_OUT
from ehrlab.methods.base import MethodConfig
from ehrlab.methods.comparators.config import ExistingScoreConfig
from ehrlab.methods.comparators.training import BASELINE_COLUMNS_CAPPED, BASELINE_WITHOUT_COLUMNS
from ehrlab.methods.fit_record import FitRecord
from ehrlab.methods.predictor import NO_FEATURES
from ehrlab.report.disclosure.cell_suppression import format_controlled_count, is_small_count
from ehrlab.report.disclosure.cohort_counts import count_test_outcomes, list_derivable_flow_counts
from ehrlab.report.disclosure.controlled_result import DisclosureControlledResult
from ehrlab.report.disclosure.limitations import ControlledCountFormatter
from ehrlab.report.disclosure.text_redaction import FeatureNameRedactor
from ehrlab.report.manuscript.diagnostic_wording import describe_diagnostics
from ehrlab.report.manuscript.sections import Citation, Paragraph, SectionId, build_paragraph
from ehrlab.report.manuscript.study_design import get_row_noun, list_column_predictors
from ehrlab.report.outcome_text import is_time_to_event
from ehrlab.report.phrases import join_names, join_sentences
from ehrlab.results import schemas
from ehrlab.results.complete_cases import list_subsets
from ehrlab.results.duplicate_baseline import get_duplicate_of_baseline
from ehrlab.results.proportional_hazards import list_violations
from ehrlab.results.result import Result
from ehrlab.results.summary import get_display_names
from ehrlab.sampling.splits import INNER_FOLD_COUNT

# For ``describe_balancing``, where a large cohort was subsampled.
CLASS_SAMPLING = "learned from a sample that was drawn separately from cases and controls, and may favour the rarer."
_CAUSE_PHRASES = {"event": "", "competing": " on the competing event"}
_SCALE_PHRASES = {True: "a risk", False: "a score"}


@dataclass(frozen=True)
class MethodDescription[Config: MethodConfig]:
    """A method's contribution to the Methods text. The rows, codes, penalty and imputation come from its ``FitRecord``.

    Parameters
    ----------
    describe_model
        Returns the text about the model. It follows the method's name, as in "was a random forest.".
    describe_balancing
        Returns, in the same form, how cases and controls were balanced, or "" if they were not.
    describe_imputation
        Returns any sentences that the section on missing data needs beyond the ``FitRecord``.
    citation
        The method's source paper.
    """

    describe_model: Callable[[Result, Config], str | Paragraph]
    describe_balancing: Callable[[Result, Config], str] = lambda result, method: ""
    describe_imputation: Callable[[Result, Config], str | Paragraph] = lambda result, method: ""
    citation: Citation | None = None


def load_description(method: MethodConfig) -> MethodDescription[MethodConfig]:
    if method.description_module is None:
        return MethodDescription(lambda result, method: f"was as follows. {method.summary}")
    return import_module(method.description_module).DESCRIPTION


def get_fit(result: Result, method: MethodConfig) -> FitRecord | None:
    """Return the record of the final model, or None for a result of format 1."""
    return result.record.fits.get(method.key) if result.record else None


def list_finished_methods(result: Result) -> list[MethodConfig]:
    return [method for method in result.study.methods if method.key in result.methods]


def quote_method(result: Result, method: MethodConfig) -> str:
    return f"“{get_display_names(result.study)[method.key]}”"


def get_regression_name(result: Result) -> str:
    return "Cox regression" if is_time_to_event(result) else "logistic regression"


def select_final_diagnostics(
    result: Result, method: MethodConfig, *diagnostic_types: DiagnosticType
) -> list[Diagnostic]:
    """Select the final model's diagnostics of ``diagnostic_types``. Those of only some folds have other codes."""
    diagnostics = result.diagnostics.get(method.key, [])
    return [diagnostic for diagnostic_type in diagnostic_types for diagnostic in diagnostic_type.select(diagnostics)]


def group_methods(texts_by_name: Mapping[str, str]) -> dict[str, str]:
    """Map each distinct nonempty text to the joined names that have it."""
    return {
        text: join_with_conjunction(name for name, other in texts_by_name.items() if other == text)
        for text in texts_by_name.values()
        if text
    }


def _create_count_formatter(result: Result) -> ControlledCountFormatter:
    published_counts = (*count_test_outcomes(result).published_counts, *list_derivable_flow_counts(result))
    row_counts = [result.record.row_count] if result.record else []
    return ControlledCountFormatter(result.study.report.minimum_count, (*published_counts, *row_counts))


def describe_training_size(result: Result) -> str:
    """State the size of a single split's training set, unless it would reveal a small test set."""
    if not result.record or not result.study.methods:
        return ""
    rows = result.get_method_rows(schemas.PREDICTIONS, result.methods[0])
    test_count = int((rows["repeat"] == 0).sum())
    if rows["fold"].nunique() > 1 or test_count == result.record.row_count:
        return ""
    size = _create_count_formatter(result)(result.record.row_count - test_count, get_row_noun(result))
    return f"The training set had {size}{' in the first repeat' * bool(rows['repeat'].any())}."


def describe_competing_count(result: Result) -> str:
    """State the number of competing events, unless it would reveal a small number of other non-events."""
    record, minimum_count = result.record, result.study.report.minimum_count
    if not record or not record.competing_count or not count_test_outcomes(result).events or result.study.is_repeated:
        return ""
    if is_small_count(
        record.row_count - record.event_count - record.censored_count - record.competing_count, minimum_count
    ):
        return ""
    count = format_controlled_count(record.competing_count, minimum_count)
    return f"In all, {count} {get_row_noun(result)}s had a competing event by the horizon."


def describe_models(result: Result) -> list[Paragraph]:
    """Return a paragraph for each method."""
    format_count, names = _create_count_formatter(result), get_display_names(result.study)
    return [
        *(_describe_method(result, method, format_count) for method in list_finished_methods(result)),
        *((f"“{names[method]}” was also planned, but could not be fitted.",) for method in result.failures),
    ]


def _describe_method(result: Result, method: MethodConfig, format_count: ControlledCountFormatter) -> Paragraph:
    name, description, fit = quote_method(result, method), load_description(method), get_fit(result, method)
    if select_final_diagnostics(result, method, NO_FEATURES):
        return (f"{name} found no usable predictor, and gave every {get_row_noun(result)} the same score.",)
    first_span, *spans = build_paragraph(description.describe_model(result, method))
    preset = "the published settings" if method.preset == "paper" else "ehrlab's quick settings"
    source = "a published method" if description.citation else f"“{method.paper}”"
    # Without records, a standard estimator owes nothing to the method's paper.
    is_standard = (
        fit and not fit.code_count and fit.estimator.endswith(("regression", "random forest", "survival forest"))
    )
    return build_paragraph(
        f"{name} {first_span}",
        tuple(spans),
        method.paper
        and not is_standard
        and (f"The procedure was adapted from {source}, and ran with {preset}.", description.citation),
        fit
        and (_describe_rows(result, fit, format_count), _describe_codes(result, method, fit), describe_penalty(fit)),
        describe_diagnostics(result, method.key, SectionId.MODELS),
        _describe_proportional_hazards(result, method),
    )


def _describe_rows(result: Result, fit: FitRecord, format_count: ControlledCountFormatter) -> Paragraph:
    noun = get_row_noun(result)
    total = format_count(fit.row_count, noun)
    if fit.sampled_row_count is not None:
        # The size may be a multiple of the number of cases.
        format_size = ControlledCountFormatter(result.study.report.minimum_count, [fit.row_count])
        size = f"{format_size(fit.sampled_row_count, noun)} out of " * bool(count_test_outcomes(result).events)
        rows = f"a sample of {size}{total}"
    elif fit.censored_excluded_count:
        rows = f"{format_count(fit.used_row_count, noun)} whose outcome at the horizon was known"
    else:
        has_censoring = result.record and result.record.censored_count
        rows = f"all {total}" + ", including those censored before the horizon" * bool(has_censoring)
    return build_paragraph(
        f"The final model was trained on {rows}.",
        fit.censored_excluded_count
        and (
            f"It left out {format_count(fit.censored_excluded_count, noun)} censored earlier, and weighted the others "
            "by the inverse of their Kaplan-Meier probability of remaining uncensored.",
            Citation.CENSORING_WEIGHTS,
        ),
    )


def _describe_codes(result: Result, method: MethodConfig, fit: FitRecord) -> str:
    if not result.record or not (candidate_count := result.record.code_count):
        return ""
    candidates = format_noun_count(candidate_count, "candidate code")
    if not fit.code_count:
        return f"None of the {candidates} entered it directly."
    return join_sentences(
        f"It used {fit.code_count:,} of the {candidates}.",
        select_final_diagnostics(result, method, CODES_LEFT_OUT)
        and "Codes were first filtered by their frequency in the training data and, if there were more than the "
        "method's limit, by their univariate association with the outcome.",
    )


def describe_penalty(fit: FitRecord) -> Paragraph:
    return build_paragraph(
        fit.penalty == "lasso"
        and (
            f"The lasso kept {fit.nonzero_count:,} of {format_noun_count(fit.feature_count, 'feature')}.",
            Citation.LASSO,
        ),
        fit.ridge
        and f"Its log-likelihood had a ridge penalty of {fit.ridge:.4g} times half the sum of the squared coefficients "
        "of the standardised features.",
    )


def _format_violations(result: Result, method: MethodConfig) -> str:
    redactor = FeatureNameRedactor.from_result(result)
    return join_with_conjunction(
        f"{join_names(list(map(redactor.redact_name, features)))}{_CAUSE_PHRASES[cause]}"
        for cause, features in list_violations(result, method.key).items()
        if features
    )


def _describe_proportional_hazards(result: Result, method: MethodConfig) -> Paragraph:
    if not list_violations(result, method.key):
        return ()
    violations = _format_violations(result, method)
    return (
        "Proportional hazards were tested by Grambsch and Therneau's approximate test of scaled Schoenfeld residuals "
        "against Kaplan-Meier time, at the 5% level with Holm's correction. Each test had one degree of freedom: a "
        "term of several columns was tested through its sum in the linear predictor, not by a joint test.",
        Citation.SCHOENFELD_TEST,
        f"The assumption was rejected for the effect of {violations}, and the model was not changed."
        if violations
        else "The assumption was not rejected.",
    )


def describe_failed_assumptions(result: Result) -> str:
    return join_sentences(
        *(
            f"In {quote_method(result, method)}, the test of proportional hazards failed for {violations}, so such a "
            "hazard ratio is an average over follow-up."
            for method in list_finished_methods(result)
            if (violations := _format_violations(result, method))
        )
    )


def describe_class_balancing(result: Result) -> str:
    """Describe how each method balanced cases and controls, omitting those that did not."""
    texts = {
        quote_method(result, method): load_description(method).describe_balancing(result, method)
        for method in list_finished_methods(result)
        if not select_final_diagnostics(result, method, NO_FEATURES)
    }
    return join_sentences(*(f"{names} {text}" for text, names in group_methods(texts).items()))


def describe_calibration(result: Result) -> str:
    if not result.study.outcome.has_absolute_risks:
        return "Since the design does not show how common the outcome is, the models gave scores, not risks."
    shift = ", with the intercept shifted to the target prevalence" * bool(result.study.outcome.prevalence)
    recalibration = f"was turned into a risk by logistic recalibration on cross-validated scores{shift}."
    inner_folds = f"up to {INNER_FOLD_COUNT} inner folds of its training data"
    texts = {
        None: recalibration,
        "own": "was its risk, with no recalibration.",
        "offset": f"was its risk{shift}, and no other recalibration.",
        "inner-folds": f"{recalibration} For every model, these came from {inner_folds}.",
        "outer-folds": f"{recalibration} These came from {inner_folds} for a model under validation, and from the "
        "validation folds for a final model.",
    }
    texts_by_name = {
        quote_method(result, method): texts.get(fit.calibration if (fit := get_fit(result, method)) else None, "")
        for method in list_finished_methods(result)
    }
    return join_sentences(*(f"The output of {names} {text}" for text, names in group_methods(texts_by_name).items()))


def describe_comparators(result: Result) -> Paragraph:
    format_count = DisclosureControlledResult(result).format_count
    return build_paragraph(
        _describe_baseline(result),
        _describe_existing_scores(result),
        *(
            f"Comparisons with “{subset.name}” were restricted to the {format_count(int(subset.included.sum()))} "
            f"{get_row_noun(result)}s for which it was recorded, with any censoring weights estimated among them. "
            "Missing scores were not imputed."
            for subset in list_subsets(result)
        ),
    )


def _describe_baseline(result: Result) -> Paragraph:
    baseline = result.study.baseline
    if duplicate := get_duplicate_of_baseline(result):
        name = get_display_names(result.study)[duplicate]
        return (f"No separate baseline is reported, since it would be the same model as “{name}”.",)
    if baseline.key not in result.compared_methods:
        return ()
    if select_final_diagnostics(result, baseline, BASELINE_WITHOUT_COLUMNS):
        return ("A baseline that gave every patient the same risk was evaluated alongside.",)
    fit = get_fit(result, baseline)
    columns = f"columns ({join_names(fit.column_names)})" if fit and fit.column_names else "columns"
    return build_paragraph(
        f"A baseline {get_regression_name(result)} on the patient table's {columns} alone was evaluated alongside, as "
        f"{quote_method(result, baseline)}.",
        fit
        and (
            len(fit.column_names) < len(list_column_predictors(result))
            and not select_final_diagnostics(result, baseline, BASELINE_COLUMNS_CAPPED)
            and "Its other columns were dropped as constant or linearly dependent on these.",
            "Its numbers entered linearly, limited to about their 1st and 99th training percentiles.",
            describe_penalty(fit),
            fit.calibration.endswith("folds")
            and "Its risks came from logistic recalibration on cross-validated scores.",
        ),
    )


def _describe_existing_scores(result: Result) -> str:
    evaluated = [
        comparator
        for comparator in result.study.comparators
        if isinstance(comparator, ExistingScoreConfig) and comparator.key in result.compared_methods
    ]
    recalibrated_columns = {comparator.column for comparator in evaluated if comparator.recalibrated}
    return join_sentences(
        *(
            f"The existing score “{comparator.column}” was evaluated as supplied, as "
            f"{_SCALE_PHRASES[comparator.key in result.methods_with_risks]}"
            + ", and after logistic recalibration in the training data" * (comparator.column in recalibrated_columns)
            + "."
            for comparator in evaluated
            if not comparator.recalibrated
        ),
        evaluated and result.study.methods and "No existing score was used as a predictor.",
    )
