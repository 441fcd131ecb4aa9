"""The sentences, for the report and the manuscript, on approximations that a run made. They hold no patient counts."""

from ehrlab.features.imputation import MAX_UNSELECTED_VARIABLES
from ehrlab.report.phrases import join_quoted, join_sentences
from ehrlab.results.result import Result
from ehrlab.results.summary import get_display_names

_SHAP_ESTIMATES = {
    "partitioned": "each part of the large forest was explained against a part of the reference rows",
    "sampled": "they were averaged over a few random orders of the features",
}


def describe_shap_estimates(result: Result) -> str:
    names, estimates = get_display_names(result.study), result.record.shap_estimates if result.record else {}
    return join_sentences(
        *(
            f"The SHAP values of {join_quoted(method_names)} are estimates: {text}."
            for kind, text in _SHAP_ESTIMATES.items()
            if (method_names := [names[method] for method in result.methods if estimates.get(method) == kind])
        )
    )


def describe_capped_imputation(result: Result) -> str:
    """The number of regressors is omitted, since it can be a quarter of the number of patients."""
    names, fits = get_display_names(result.study), result.record.fits if result.record else {}
    method_names = [names[key] for key in result.methods if key in fits and fits[key].is_imputation_capped]
    return join_sentences(
        method_names
        and f"With more than {MAX_UNSELECTED_VARIABLES} variables, the imputation in {join_quoted(method_names)} "
        "predicted missing values from a subset of them, chosen in the training data without the outcome."
    )
