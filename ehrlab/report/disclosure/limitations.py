"""Format the diagnostics that could affect the result as sentences whose counts are under disclosure control."""

from collections.abc import Iterable, Mapping

from ehrlab.core.diagnostics import Diagnostic, Severity, format_count
from ehrlab.core.errors import join_with_conjunction
from ehrlab.core.migration import DATA_NOTE_TYPES
from ehrlab.report.disclosure import cohort_counts
from ehrlab.report.disclosure.cell_suppression import is_small_count
from ehrlab.results import complete_cases, schemas, summary
from ehrlab.results.external_validation import get_external_diagnostics
from ehrlab.results.result import Result

UNTYPED_LIMITATION = (
    "This result is from an earlier ehrlab, whose notes on the data cannot be listed here. Read them in the dashboard, "
    "or run the study again."
)
# Counts of these nouns reveal nothing about patients. Every other noun is controlled.
_STRUCTURAL_NOUNS = {"code", "column", "domain", "feature", "file", "fold", "method", "predictor", "score", "variable"}
_PATIENT_NOUNS = {"", "admission", "case", "control", "event", "id", "patient", "person", "prediction", "row", "stay"}


class ControlledCountFormatter:
    """Withholds a count that is small, or that differs by a small amount from one that is published already.

    A count of patients is compared with ``published_counts`` and with earlier counts of patients. A count of anything
    else, such as missing values, is compared with ``cohort_sizes`` only.
    """

    def __init__(self, minimum: int, published_counts: Iterable[float], cohort_sizes: Iterable[float] = ()) -> None:
        self._minimum = minimum
        self._published_counts, self._cohort_sizes = (
            [int(count) for count in counts if count >= minimum] for counts in (published_counts, cohort_sizes)
        )

    def is_published(self, count: int) -> bool:
        return count in self._published_counts

    def __call__(self, count: int, noun: str) -> str:
        head_noun = noun.rpartition(" ")[2]
        if not count or head_noun in _STRUCTURAL_NOUNS:
            return format_count(count, noun)
        if is_small_count(count, self._minimum):
            return f"fewer than {format_count(self._minimum, noun)}"
        references = self._published_counts if head_noun in _PATIENT_NOUNS else [*self._cohort_sizes]
        if count not in references:
            for reference in references:
                if is_small_count(count - reference, self._minimum):
                    return f"about {format_count(reference, noun)}"
            references.append(count)
        return format_count(count, noun)


def create_subset_formatter(result: Result) -> ControlledCountFormatter:
    """Create the formatter of the sizes of complete-case subsets."""
    # A method predicts every tested patient in each repeat, and an existing score need not.
    predictions = result.get_first_repeat(result.methods[0]) if result.study.methods else result.predictions
    tables = [predictions, result.details.get(schemas.EXTERNAL_PREDICTIONS)]
    totals = [table["patient_id"].nunique() for table in tables if table is not None]
    formatter = ControlledCountFormatter(result.study.report.minimum_count, totals)
    for subset in complete_cases.list_subsets(result):  # a fixed order, so that all documents withhold the same counts
        formatter(int(subset.included.sum()), "")
    return formatter


def create_limitation_formatter(
    result: Result, external_counts: cohort_counts.OutcomeCounts | None, subset_formatter: ControlledCountFormatter
) -> ControlledCountFormatter:
    """Create a formatter that knows the counts of outcomes, subsets and exclusions that the documents publish."""
    counts_by_cohort = [cohort_counts.count_test_outcomes(result), *([external_counts] if external_counts else [])]
    counts = [count for outcome_counts in counts_by_cohort for count in outcome_counts.published_counts]
    subset_sizes = (int(subset.included.sum()) for subset in complete_cases.list_subsets(result))
    counts += [size for size in subset_sizes if subset_formatter.is_published(size)]
    counts += cohort_counts.list_derivable_flow_counts(result)
    cohort_sizes = [outcome_counts.published_counts[0] for outcome_counts in counts_by_cohort]
    cohort_sizes.append(cohort_counts.list_flow_steps(result)[-1][1])
    return ControlledCountFormatter(result.study.report.minimum_count, counts, cohort_sizes)


def get_data_diagnostics(result: Result) -> list[Diagnostic]:
    return result.diagnostics.get("", [])


def format_limitations(result: Result, formatter: ControlledCountFormatter) -> list[list[str]]:
    """Return the distinct sentences, grouped by diagnostic code: of the data, the external cohort, then the methods."""
    data_diagnostics, external_diagnostics = get_data_diagnostics(result), get_external_diagnostics(result)
    groups = [
        [prefix + sentence for sentence in group]
        for prefix, diagnostics in (("", data_diagnostics), ("In the second cohort: ", external_diagnostics))
        for group in _group_warnings({"": diagnostics}, formatter)
    ]
    method_names = summary.get_display_names(result.study)
    by_method = {f"“{method_names.get(key, key)}”": items for key, items in result.diagnostics.items() if key}
    has_untyped_notes = result.rules_version == 1 and any(
        note_type.select([*data_diagnostics, *external_diagnostics]) for note_type in DATA_NOTE_TYPES
    )
    return groups + _group_warnings(by_method, formatter) + [[UNTYPED_LIMITATION]] * bool(has_untyped_notes)


def _group_warnings(by_subject: Mapping[str, list[Diagnostic]], formatter: ControlledCountFormatter) -> list[list[str]]:
    """For each code, its distinct sentences, each preceded by the nonempty subjects that it applies to."""
    subjects_by_code: dict[str, dict[str, dict[str, None]]] = {}
    for subject, diagnostics in by_subject.items():
        for diagnostic in diagnostics:
            if diagnostic.severity == Severity.WARNING:
                sentence = _capitalize_sentence(diagnostic.format_limitation(formatter))
                subjects_by_code.setdefault(diagnostic.code, {}).setdefault(sentence, {})[subject] = None
    return [
        [
            f"{join_with_conjunction(subjects)}: {sentence}" if any(subjects) else sentence
            for sentence, subjects in group.items()
        ]
        for group in subjects_by_code.values()
    ]


def summarize_limitation_group(sentences: list[str]) -> str:
    """Return the first of one type's ``sentences``, followed by the number of others."""
    if len(sentences) == 1:
        return sentences[0]
    return f"{sentences[0]} The report lists {len(sentences) - 1:,} more of this kind."


def _capitalize_sentence(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:] if sentence.startswith(("fewer than ", "about ")) else sentence
