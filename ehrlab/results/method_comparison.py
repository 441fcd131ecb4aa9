"""Compare methods for display: the verdict, paired differences, calibration groups and decision curves."""

import numpy as np
import pandas as pd

from ehrlab.evaluation.confidence_intervals import WeightedPatients
from ehrlab.evaluation.hypothesis_tests import COMPARED_METRICS
from ehrlab.evaluation.operating_points import compute_calibration_groups, compute_decision_curve
from ehrlab.methods.comparators.config import BaselineConfig
from ehrlab.results import schemas
from ehrlab.results.complete_cases import (
    CountFormatter,
    describe_subsets,
    get_patient_table,
    restrict_result,
)
from ehrlab.results.result import Result
from ehrlab.results.summary import METRIC_DESCRIPTIONS, format_estimate, get_display_names, get_event_rate
from ehrlab.settings.validation import SMALL_SAMPLE_EVENT_COUNT

DIFFERENCES_HELP = (
    "Each figure is the method's less its rival's, on the same patients. A difference in AUROC is called clear only "
    "if it stands after allowing for the number of comparisons; the intervals and p-values make no such allowance."
)
NET_BENEFIT_HELP = (
    "The threshold is the risk at which you would act: at 10%, catching one event is worth nine false alarms. Net "
    "benefit is the events caught, less the false alarms at that rate. A method is worth using where its line is "
    "above both flagging everyone and flagging nobody."
)
_MAX_NAMED_METHODS = 3
_CLOSED_FORM_TITLES = {
    "auroc": "AUROC (DeLong)",
    "brier": "Brier score",
    "calibration_in_the_large": "Calibration in the large",
    "calibration_intercept": "Calibration intercept",
    "calibration_slope": "Calibration slope",
}


def get_differences_from(result: Result, reference: str, table: str = "differences") -> pd.DataFrame:
    """Return the rows of ``table`` (differences or delong) that involve ``reference``, oriented to subtract it."""
    rows = result.details[table]
    reversed_rows = rows[rows["method"] == reference].rename(
        columns={"method": "rival", "rival": "method", "low": "high", "high": "low"}
    )
    signed_columns = [name for name in ("value", "low", "high", "clear", "z") if name in reversed_rows]
    return pd.concat([rows[rows["rival"] == reference], reversed_rows.assign(**(0 - reversed_rows[signed_columns]))])


def find_best_comparator(result: Result) -> str:
    """Return the strongest comparator, by its AUROC difference from the best method on their common patients.

    Without comparators, return the best method.
    """
    auroc = _get_aurocs(result)
    best, comparators = auroc[result.methods].idxmax(), auroc.drop(result.methods).index
    if comparators.empty:
        return str(best)
    return str(
        get_differences_from(result, str(best))
        .query("metric == 'auroc'")
        .set_index("method")["value"][comparators]
        .idxmax()
    )


def format_verdict(result: Result, format_count: CountFormatter = "{:,}".format) -> str:
    """State which method has the highest AUROC and whether it is significantly ahead, overall and in each subset."""
    if not (subsets := describe_subsets(result, format_count)):
        return _format_subset_verdict(result)
    noun = "" if result.study.is_repeated else " patients"  # ``describe_subsets`` names predictions itself
    return " ".join(
        f"{f'The {patients}' if name else patients + noun}: {_format_subset_verdict(restrict_result(result, name))}"
        for name, patients in subsets.items()
    )


def _format_subset_verdict(result: Result) -> str:
    auroc, display_names = _get_aurocs(result), get_display_names(result.study)
    leader = auroc.idxmax()
    signs = get_differences_from(result, leader).query("metric == 'auroc'").set_index("method")["clear"]
    # An existing score counts as one comparator, and is outperformed only if both of its forms are.
    comparator_names = {
        comparator.key: "the plain baseline"
        if isinstance(comparator, BaselineConfig)
        else getattr(comparator, "column", "")
        for comparator in result.study.comparators
    }
    outperformed = (
        (signs < 0).groupby(lambda key: (key not in comparator_names, comparator_names.get(key, key)), sort=False).all()
    )
    other_method_count = len(result.methods) - (leader in result.methods)

    def join_names(is_ahead: bool) -> str:
        competitors = [
            competitor for competitor, is_outperformed in outperformed.items() if is_outperformed == is_ahead
        ]
        methods = [display_names[name] for is_method, name in competitors if is_method]
        if len(methods) == other_method_count > 1:
            methods = ["the other methods" if leader in result.methods else "the methods"]
        elif len(methods) > _MAX_NAMED_METHODS:
            methods = [f"{len(methods)} of the methods"]
        labels = [*methods, *(name for is_method, name in competitors if not is_method)]
        return f" {'and' if is_ahead else 'or'} ".join(filter(None, (", ".join(labels[:-1]), *labels[-1:])))

    tied_names, outperformed_names = join_names(False), join_names(True)
    leader_name = (
        "The plain baseline"
        if comparator_names.get(leader) == "the plain baseline"
        else comparator_names.get(leader, display_names[leader])
    )
    if result.get_method_rows(schemas.METRICS, leader).query("metric == 'auroc'")["low"].iloc[0] <= 0.5:
        return f"There is no clear difference from chance, even for the highest AUROC ({auroc[leader]:.3f})."
    if len(auroc) == 1:
        return f"{leader_name} has an AUROC of {auroc[leader]:.3f}, and no other model to be compared with."
    opening = f"{leader_name} has the highest AUROC ({auroc[leader]:.3f})"
    if not tied_names:
        return opening + (f", and is clearly ahead of {outperformed_names}." if outperformed_names else ".")
    return f"{opening}, with no clear difference from {tied_names}" + (
        f"; it is clearly ahead of {outperformed_names}." if outperformed_names else "."
    )


def format_method_differences(
    result: Result, reference: str, format_count: CountFormatter = "{:,}".format
) -> pd.DataFrame:
    rows, display_names = get_differences_from(result, reference), get_display_names(result.study)
    methods = [method for method in result.compared_methods if method in set(rows["method"])]
    table = pd.DataFrame({"Method": [display_names[method] for method in methods]}, methods)
    auroc = rows.query("metric == 'auroc'").set_index("method")
    if "patients" in auroc:
        table[f"{result.study.row_noun.capitalize()}s compared"] = auroc["patients"].map(format_count)
    table["Ranks patients"] = auroc["clear"].map({1: "Clearly better", 0: "No clear difference", -1: "Clearly worse"})
    for metric in (name for name in COMPARED_METRICS if name in set(rows["metric"]) and name != "uno_c"):
        metric_rows = rows[rows["metric"] == metric].set_index("method")[["value", "low", "high"]]
        name = METRIC_DESCRIPTIONS[metric].name + (" (lower is better)" if metric == "brier" else "")
        table[name] = pd.Series([_format_signed_estimate(*row) for row in metric_rows.to_numpy()], metric_rows.index)
        if metric == "auroc" and schemas.DELONG in result.details:
            table["DeLong's p"] = (
                get_differences_from(result, reference, "delong").set_index("method")["p"].map(format_p_value)
            )
    return table.fillna("–")


def format_closed_form_intervals(result: Result) -> pd.DataFrame:
    rows = result.details[schemas.CLASSICAL]
    texts = rows.assign(text=[format_estimate(row.value, row.low, row.high, 3) for row in rows.itertuples()])
    wide = texts.pivot(index="method", columns="metric", values="text").reindex(rows["method"].unique()).fillna("–")
    columns = {title: wide[metric] for metric, title in _CLOSED_FORM_TITLES.items() if metric in wide}
    return pd.DataFrame({"Method": wide.index.map(get_display_names(result.study))} | columns)


def format_p_value(p: float) -> str:
    return "–" if np.isnan(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"


def get_calibration_groups(result: Result, method: str) -> pd.DataFrame:
    """Return the predicted and observed risk in each group of a calibration plot."""
    if schemas.OBSERVED_RISKS in result.details:
        return result.get_method_rows(schemas.OBSERVED_RISKS, method)
    return compute_calibration_groups(
        get_weighted_patients(result, method),
        result.get_first_repeat(method)["risk"].to_numpy(),
    )


def compute_decision_curves(result: Result, methods: list[str], *, min_upper_limit: float = 0) -> pd.DataFrame:
    """Return net benefit at round thresholds, up to about four times the event rate and at least ``min_upper_limit``.

    ``methods`` must have the same patients, as they do in a result from ``restrict_result``.
    """
    required_limit = max(4 * get_event_rate(result), min_upper_limit)
    upper_limit = next(
        (upper_limit for upper_limit in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5) if required_limit <= upper_limit), 1
    )
    thresholds = np.round(np.arange(100) * upper_limit / 100, 6)
    thresholds = (
        np.append(thresholds, upper_limit)
        if upper_limit < 1
        else thresholds[thresholds <= max(0.8, min_upper_limit + 0.01)]
    )
    tables = {
        method: compute_decision_curve(result.get_method_rows(schemas.PREDICTIONS, method), thresholds)
        for method in methods
    }
    return pd.concat(tables, names=["method"]).reset_index("method")


def format_small_sample_notice(result: Result) -> str:
    """Return a notice if the result has few events, or else ""."""
    event_count = int(result.get_first_repeat(result.methods[0])["outcome"].sum())
    if event_count >= SMALL_SAMPLE_EVENT_COUNT:
        return ""
    return (
        f"This sample is small: the results rest on {event_count} event{'s' * (event_count != 1)}. Intervals are "
        "wide, real differences can be missed, and the order of methods and features may change with other patients."
    )


def get_weighted_patients(result: Result, method: str) -> WeightedPatients:
    groups, is_case_control = (
        get_patient_table(result, schemas.FOLLOW_UP, method)["group"],
        result.study.outcome.sampling_design != "cohort",
    )
    first_repeat = result.get_method_rows(schemas.PREDICTIONS, method).iloc[: len(groups)]
    return WeightedPatients(
        first_repeat["outcome"].to_numpy() == 1, first_repeat["weight"].to_numpy(), groups.to_numpy(), is_case_control
    )


def _get_aurocs(result: Result) -> pd.Series:
    return result.table(schemas.METRICS).query("metric == 'auroc'").set_index("method")["value"]


def _format_signed_estimate(value: float, low: float, high: float) -> str:
    if np.isnan(value):
        return "–"
    digits = 4 if 0 < high - low < 0.004 else 3
    return "{} ({} to {})".format(*(f"{number:+z.{digits}f}".replace("-", "−") for number in (value, low, high)))
