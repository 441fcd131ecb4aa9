"""The Methods text on missing values: which predictors had any, and what each final model did with them."""

from ehrlab.features.neighbor_votes import NEIGHBOR_COUNT
from ehrlab.methods.fit_record import FitRecord
from ehrlab.report.approximations import describe_capped_imputation
from ehrlab.report.manuscript.diagnostic_wording import describe_diagnostics
from ehrlab.report.manuscript.model_descriptions import (
    get_fit,
    group_methods,
    list_finished_methods,
    load_description,
    quote_method,
)
from ehrlab.report.manuscript.sections import Gap, Paragraph, SectionId, build_paragraph
from ehrlab.report.manuscript.study_design import get_row_noun
from ehrlab.report.phrases import join_names, join_sentences
from ehrlab.results import schemas
from ehrlab.results.result import Result

_TREATMENTS = {
    "median": "replaced by the training median",
    "normal-score": "given the normal score 0, the centre of the training distribution",
    "regression": "predicted by linear ridge regression on the other predictors, without the outcome",
    "neighbors": "predicted by linear ridge regression on the other predictors or, for a category or a yes/no value, "
    f"given the most frequent value among the {NEIGHBOR_COUNT} nearest training rows",
    "band": "scored in the band of the training median, or in another band if that clearly fitted better",
    "none": "passed to the model as missing",
}
_ONE_HOT_IMPUTATIONS = ("median", "normal-score")  # whose methods encode a missing category, and do not impute it


def describe_missing_data(result: Result) -> list[Paragraph]:
    exclusions = (
        result.flow["step"].str.startswith("No value of the existing score").any()
        and f"{get_row_noun(result).capitalize()}s without a value of an existing score were excluded."
    )
    if not result.record:
        return [(Gap("State how missing values were handled. This result does not record it; a new run does."),)]
    baseline = [result.study.baseline] * (result.study.baseline.key in result.compared_methods)
    methods = [*list_finished_methods(result), *baseline]
    fits = {quote_method(result, method): fit for method in methods if (fit := get_fit(result, method))}
    names = [name for fit in fits.values() for name in (*fit.incomplete_numbers, *fit.incomplete_categories)]
    if names:
        overview = f"Among the predictors in the final models, values were missing in {join_names(sorted(set(names)))}."
    elif any(fit.has_missing_summaries for fit in fits.values()):
        overview = "Among the predictors in the final models, only summaries of measurements had missing values."
    else:
        overview = "No value of the predictors in the final models was missing."
    treatments = group_methods({name: _describe_treatment(fit) for name, fit in fits.items()})
    return [
        build_paragraph(
            exclusions,
            overview,
            describe_diagnostics(result, "", SectionId.MISSING_DATA),
            *(f"In {method_names}, {text}" for text, method_names in treatments.items()),
            describe_capped_imputation(result),
            any(fit.indicator_names for fit in fits.values())
            and "With an indicator, a missing value can give another risk than a recorded value equal to its "
            "replacement.",
            any(fit.code_count for fit in fits.values())
            and "Where a code was not recorded, any feature of its count or presence was 0, and not missing.",
            _describe_second_cohort(result, fits),
        ),
        *(
            build_paragraph(load_description(method).describe_imputation(result, method))
            for method in list_finished_methods(result)
        ),
    ]


def _describe_treatment(fit: FitRecord) -> str:
    """Return the sentences that follow "In <method>,", or "" if the model met no missing value."""
    encoded = fit.incomplete_categories if fit.imputation in _ONE_HOT_IMPUTATIONS else ()
    imputed = [name for name in (*fit.incomplete_numbers, *fit.incomplete_categories) if name not in encoded]
    subjects = [
        *([f"a missing value of {join_names(imputed, 'or')}"] if imputed else []),
        *["a summary for which there were too few measurements"] * fit.has_missing_summaries,
    ]
    clauses = [
        *(
            [f"{', or '.join(subjects)}{',' * (len(subjects) > 1)} was {_TREATMENTS[fit.imputation]}"]
            if subjects
            else []
        ),
        *([f"a missing value of {join_names(encoded, 'or')} counted as none of its levels"] if encoded else []),
    ]
    if not clauses:
        return ""
    return f"{', and '.join(clauses)}. " + (
        f"An indicator of missingness was a further predictor for {join_names(fit.indicator_names)}."
        if fit.indicator_names
        else "No indicator of missingness was added."
    )


def _describe_second_cohort(result: Result, fits: dict[str, FitRecord]) -> str:
    if (rows := result.details.get(schemas.EXTERNAL_DIFFERENCES)) is None:
        return ""
    incomplete_names = set(rows["variable"][rows["missing in test"] > 0])
    texts = {
        name: _TREATMENTS[fit.imputation] for name, fit in fits.items() if incomplete_names & set(fit.column_names)
    }
    return join_sentences(
        *(
            f"For {names}, a number that was missing in the second cohort was {text}, as learned in the first cohort."
            for text, names in group_methods(texts).items()
        )
    )


def describe_masked_values(result: Result) -> str:
    """Describe how each method filled in what masking hid."""
    texts = {
        quote_method(result, method): _TREATMENTS[fit.imputation]
        for method in list_finished_methods(result)
        if (fit := get_fit(result, method)) and fit.feature_count
    }
    return join_sentences(
        "What was hidden counted as not recorded, and variables were computed again."
        if result.study.variables
        else "What was hidden counted as not recorded.",
        *(f"In {names}, a number that was then missing was {text}." for text, names in group_methods(texts).items()),
    )
