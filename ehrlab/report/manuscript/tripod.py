"""Answer the TRIPOD+AI checklist from a result. An item is filled in only if no part of it is left to the authors."""

from typing import NamedTuple

import pandas as pd

from ehrlab.report.disclosure.controlled_result import DisclosureControlledResult
from ehrlab.report.disclosure.run_facts import collect_run_facts
from ehrlab.report.manuscript import model_descriptions, statistical_analysis, study_design
from ehrlab.report.manuscript.methods_section import build_text_sections, format_sections
from ehrlab.report.manuscript.sections import SectionId, TextSection, format_paragraph
from ehrlab.report.manuscript.tripod_items import ITEMS_BY_SECTION
from ehrlab.report.manuscript.validation_text import describe_center_pooling
from ehrlab.report.phrases import join_sentences
from ehrlab.results import schemas
from ehrlab.results.duplicate_baseline import omit_duplicate_baseline
from ehrlab.results.result import Result

STATUS_COMPLETE, STATUS_PARTIAL, STATUS_UNANSWERED = "Filled in", "Add to this", "For the author"
_COLUMNS = ("Section", "Item", "Question", "Status", "From this study", "Page", "Manuscript section", "Still needed")


class _Answer(NamedTuple):
    text: str
    addition: str  # the parts of the item that ``text`` leaves to the authors; empty if there are none


def checklist(result: Result) -> pd.DataFrame:
    """Fill in the TRIPOD+AI checklist as far as the result allows.

    Parameters
    ----------
    result : Result
        A finished run.

    Returns
    -------
    pandas.DataFrame
        A row for each item, with its status, the generated answer, an empty column for the manuscript's page, the
        section of manuscript.docx that reports it, and what the authors must add to a partial answer.
    """
    return build_methods_and_checklist(result)[1]


def build_methods_and_checklist(result: Result) -> tuple[str, pd.DataFrame]:
    """Return ``methods_text`` and ``checklist`` of ``result``, building the sections that they share once."""
    result = omit_duplicate_baseline(result)
    text_sections = build_text_sections(result)
    answers, rows = _build_answers(result, text_sections), []
    for section, items in ITEMS_BY_SECTION.items():
        for item in items:
            text, addition = answers.get(item.number, ("", ""))
            status = STATUS_UNANSWERED if not text else STATUS_PARTIAL if addition else STATUS_COMPLETE
            rows.append((section, item.number, item.question, status, text, "", item.location.value, text and addition))
    return format_sections(text_sections), pd.DataFrame(rows, columns=_COLUMNS)


def _build_answers(result: Result, sections: list[TextSection]) -> dict[str, _Answer]:
    texts = dict.fromkeys(SectionId, "") | {
        section.identifier: " ".join(filter(None, map(format_paragraph, section.paragraphs))) for section in sections
    }
    return _answer_data_items(result, texts) | _answer_model_items(result, texts) | _answer_result_items(result, texts)


def _answer_data_items(result: Result, texts: dict[SectionId, str]) -> dict[str, _Answer]:
    has_exclusions = len(result.flow.query("unit == 'patients'")) > 2
    missing_text = texts[SectionId.MISSING_DATA]
    return {
        "4": _Answer(study_design.describe_aim(result), "The objectives, in clinical terms."),
        "5a": _Answer(
            study_design.describe_sampling(result.study), "The source, why it was chosen, and whom it represents."
        ),
        "6b": _Answer(texts[SectionId.PARTICIPANTS], "Any criteria that were applied before the data were extracted."),
        "7": _Answer(
            join_sentences(texts[SectionId.DESIGN], study_design.describe_audit(result)),
            "Any earlier cleaning, and whether it was the same for every group.",
        ),
        "8a": _Answer(
            texts[SectionId.OUTCOME], "The rationale, and how and when the outcome was assessed in each group."
        ),
        "9a": _Answer(study_design.describe_predictors(result), "Why these candidates."),
        "9b": _Answer(texts[SectionId.PREDICTORS], "How each was measured, and any blinding."),
        "10": _Answer(texts[SectionId.SAMPLE_SIZE], "How the study's size arose."),
        "11": _Answer(
            missing_text
            and join_sentences(missing_text, has_exclusions and study_design.describe_patient_flow(result)),
            "",
        ),
    }


def _answer_model_items(result: Result, texts: dict[SectionId, str]) -> dict[str, _Answer]:
    study, models = result.study, model_descriptions.list_finished_methods(result)
    balancing, calibration = (
        model_descriptions.describe_class_balancing(result),
        model_descriptions.describe_calibration(result),
    )
    external_text = statistical_analysis.describe_external_validation(result)
    decision_text = statistical_analysis.describe_threshold_decision(result)
    unrecorded = "" if result.record else "Details that a result from an earlier ehrlab does not record."
    is_described = all(method.description_module for method in models)
    may_share_people = collect_run_facts(result, result.methods[0]).may_share_people
    has_distinct_test_cohort = bool(external_text or study.validation.holdout or study.validation.leave_one_out)
    update_text = format_paragraph(statistical_analysis.describe_model_updates(result))
    return {
        "12a": _Answer(
            texts[SectionId.VALIDATION],
            "How the required sample size bore on the split."
            * bool(study.validation.holdout or study.validation.test_share),
        ),
        "12b": _Answer(
            texts[SectionId.MODELS], unrecorded or "The form of each predictor." * (not is_described or not models)
        ),
        "12c": _Answer(join_sentences(texts[SectionId.MODELS], texts[SectionId.VALIDATION]), "Why these models."),
        "12d": _Answer(describe_center_pooling(result), "Any other clustering."),
        "12e": _Answer(texts[SectionId.PERFORMANCE_MEASURES], "The rationale for these measures."),
        "12f": _Answer(update_text, ""),
        "12g": _Answer(
            join_sentences(
                models
                and "Each held-out prediction came from a model that had not been trained on that "
                f"{'row' if may_share_people else 'patient'}.",
                calibration,
                external_text,
                not models and format_paragraph(model_descriptions.describe_comparators(result)),
            ),
            "Where readers can get the model or formula that gave the predictions.",
        ),
        "13": _Answer(
            join_sentences(balancing or (result.record and "No method balanced cases and controls."), calibration),
            "Why the classes were balanced." if balancing else unrecorded or "Any balancing." * (not is_described),
        ),
        "15": _Answer(
            join_sentences(calibration, decision_text or "No threshold is in force."),
            "The rationale for the threshold." if decision_text else "The rationale for any threshold in the Results.",
        ),
        "16": _Answer(texts[SectionId.VALIDATION], "Differences in setting, eligibility, outcome and predictors.")
        if has_distinct_test_cohort or not models or (result.record and result.record.has_custom_folds)
        else _Answer("Training and test patients were drawn at random from the same data.", ""),
        "18f": _Answer(
            join_sentences(texts[SectionId.SOFTWARE], "With the data, study.toml repeats it."),
            "Where readers can get study.toml.",
        ),
    }


def _answer_result_items(result: Result, texts: dict[SectionId, str]) -> dict[str, _Answer]:
    external_text = statistical_analysis.describe_external_validation(result)
    counts = join_sentences(
        study_design.describe_patient_flow(result), statistical_analysis.describe_test_patients(result)
    )
    return {
        "20a": _Answer(counts, "A summary of the follow-up time, if the manuscript lacks one."),
        "20b": _Answer(
            "Table 1 has the characteristics and the missing values." * bool(result.record),
            "The key dates, the treatments, and differences between key groups.",
        ),
        "20c": _Answer(
            "Table 1 has the second cohort beside the first." * bool(external_text and result.record),
            "Any important predictor that it omits.",
        ),
        "21": _Answer(join_sentences(counts, external_text), "The numbers in tuning and in any further analysis."),
        "22": _Answer(
            "The results folder holds the final models, which ehrlab score applies to new patients. Check them "
            "before sharing: a model can hold some of its training patients' values." * bool(result.study.methods),
            "Where readers can get the models, and on what terms.",
        ),
        "23a": _Answer(_describe_performance(result), "Which subgroups are the key ones."),
        "23b": _Answer(
            "Tables give the performance in each centre, and pooled over centres."
            * bool(result.study.validation.leave_one_out),
            "Any other clustering.",
        ),
        "24": _Answer(
            "A table gives the performance of each update, and updates.csv its parameters."
            * (schemas.UPDATES in result.details),
            "Which update is proposed for use.",
        ),
        "26": _Answer(
            join_sentences(
                DisclosureControlledResult(result).small_sample_warning,
                texts[SectionId.LIMITATIONS],
                result.study.methods and not external_text and "There was no external validation.",
                not statistical_analysis.has_training_variance(result)
                and "The confidence intervals leave out how much refitting on other patients would change the models.",
            ),
            "Limitations of the data, and their effect on bias and generalisability.",
        ),
        "27a": _Answer(
            statistical_analysis.describe_masking(result), "How users should handle poor or missing inputs."
        ),
    }


def _describe_performance(result: Result) -> str:
    def format_aurocs(table: str) -> str:
        rows = DisclosureControlledResult(result).format_metrics_table(("auroc",), external=table == "external_metrics")
        return "; ".join(
            f"{method} {auroc}" + "".join(f" [patients: {subset_label}]" for subset_label in patients)
            for *patients, method, auroc in rows.to_numpy()
        )

    return join_sentences(
        f"AUROC (95% interval): {format_aurocs('metrics')}.",
        schemas.EXTERNAL_METRICS in result.details and f"In the second cohort: {format_aurocs('external_metrics')}.",
    )
