"""Assemble the Methods section and the limitations."""

from ehrlab.report import outcome_text
from ehrlab.report.disclosure.controlled_result import DisclosureControlledResult
from ehrlab.report.manuscript import model_descriptions, statistical_analysis, study_design, validation_text
from ehrlab.report.manuscript.diagnostic_wording import describe_diagnostics
from ehrlab.report.manuscript.missing_data import describe_masked_values, describe_missing_data
from ehrlab.report.manuscript.sections import (
    Citation,
    Gap,
    Paragraph,
    SectionId,
    TextSection,
    build_paragraph,
    build_section,
    format_paragraph,
)
from ehrlab.report.manuscript.table_descriptions import describe_table_preparation
from ehrlab.report.manuscript.variable_descriptions import describe_variables
from ehrlab.results.duplicate_baseline import omit_duplicate_baseline
from ehrlab.results.result import Result


def methods_text(result: Result) -> str:
    """Draft the Methods section of a paper.

    Parameters
    ----------
    result : Result
        A finished run.

    Returns
    -------
    str
        Plain-text headings and paragraphs on the data, the models, their evaluation and any limitations. What only the
        authors know is marked as "[Authors: ...]".
    """
    return format_sections(build_text_sections(result))


def build_text_sections(result: Result) -> list[TextSection]:
    return [*build_methods_sections(result), build_limitations_section(result)]


def format_sections(sections: list[TextSection]) -> str:
    return "\n\n".join(
        text
        for section in sections
        if section.paragraphs
        for text in (section.heading, *(format_paragraph(item, marks_gaps=True) for item in section.paragraphs))
    )


def build_methods_sections(result: Result) -> list[TextSection]:
    """Build the nonempty subsections of Methods, in order."""
    result = omit_duplicate_baseline(result)
    sections = [*_build_data_sections(result), *_build_model_sections(result), *_build_evaluation_sections(result)]
    return [section for section in sections if section.paragraphs]


def build_limitations_section(result: Result) -> TextSection:
    """Build the section on what was assumed, dropped or capped, and could affect the results."""
    return build_section(
        SectionId.LIMITATIONS,
        statistical_analysis.describe_limitations(result),
        model_descriptions.describe_failed_assumptions(result),
    )


def _build_data_sections(result: Result) -> list[TextSection]:
    study, unit_text = result.study, study_design.describe_unit(result)
    return [
        build_section(
            SectionId.DESIGN,
            (
                study_design.describe_aim(result),
                study_design.describe_sampling(study),
                Gap("State the source of the data, why it was chosen, the setting and the dates."),
                unit_text and (unit_text, Gap("Say what a row is, such as an admission.")),
            ),
            (describe_table_preparation(result), describe_diagnostics(result, "", SectionId.DESIGN)),
        ),
        build_section(
            SectionId.PARTICIPANTS,
            (study_design.describe_time_origin(result), study.is_repeated and Citation.LANDMARKING),
            (
                study_design.describe_eligibility(result),
                study_design.describe_patient_flow(result),
                Gap("State any criteria that were applied before the data were extracted, and the treatments given."),
            ),
        ),
        build_section(
            SectionId.OUTCOME,
            (
                outcome_text.format_outcome(result),
                model_descriptions.describe_competing_count(result),
                describe_diagnostics(result, "", SectionId.OUTCOME),
                Gap("Say why this outcome was chosen, how and by whom it was assessed, and with what blinding."),
            ),
        ),
        build_section(
            SectionId.PREDICTORS,
            (
                study_design.describe_predictors(result),
                Gap("Say why these predictors were chosen, and how, when and in what units each was measured."),
            ),
            (describe_variables(result), describe_diagnostics(result, "", SectionId.PREDICTORS)),
            study_design.describe_audit(result),
        ),
    ]


def _build_model_sections(result: Result) -> list[TextSection]:
    balancing = model_descriptions.describe_class_balancing(result)
    return [
        build_section(SectionId.SAMPLE_SIZE, (_describe_sample_size(result), Gap("Say how the study's size arose."))),
        build_section(SectionId.MISSING_DATA, *describe_missing_data(result)),
        build_section(
            SectionId.MODELS,
            *model_descriptions.describe_models(result),
            (
                (balancing, Gap("Say why the classes were balanced."))
                if balancing
                else result.record and result.study.methods and "No method balanced cases and controls.",
                model_descriptions.describe_calibration(result),
            ),
            (
                model_descriptions.describe_comparators(result),
                Gap("Say why these models were chosen, and what was done to assess their fairness."),
            ),
        ),
    ]


def _describe_sample_size(result: Result) -> Paragraph:
    aggregates = DisclosureControlledResult(result)
    texts_by_name = {
        f"“{aggregates.method_names[method]}”": summary.text
        for method in result.methods
        if (summary := aggregates.get_sample_size(method))
    }
    groups = model_descriptions.group_methods(texts_by_name)
    return build_paragraph(
        *(f"{names}: {text}" if len(result.methods) > 1 else text for text, names in groups.items()),
        groups and Citation.RILEY_SAMPLE_SIZE,
    )


def _build_evaluation_sections(result: Result) -> list[TextSection]:
    analysis, external_text = statistical_analysis, statistical_analysis.describe_external_validation(result)
    ranking_text = analysis.describe_feature_ranking(result)
    return [
        build_section(
            SectionId.VALIDATION,
            (analysis.describe_validation(result), analysis.describe_test_patients(result)),
            (center_text := validation_text.describe_center_pooling(result))
            and (center_text, Citation.INTERNAL_EXTERNAL, Citation.META_ANALYSIS),
            external_text
            and (
                external_text,
                describe_diagnostics(result, "", SectionId.VALIDATION),
                Gap("State the second cohort's source, and how its setting, eligibility and measurements differ."),
            ),
            analysis.describe_model_updates(result),
        ),
        build_section(
            SectionId.PERFORMANCE_MEASURES,
            (analysis.describe_metrics(result), Gap("Say why these measures suit the intended use.")),
            analysis.describe_intervals(result),
            validation_text.describe_calibration_curves(result),
        ),
        build_section(
            SectionId.FURTHER_ANALYSES,
            (
                (masking_text := analysis.describe_masking(result)) and (masking_text, describe_masked_values(result)),
                analysis.describe_time_analyses(result),
                analysis.describe_subpopulations(result),
            ),
            (ranking_text and (ranking_text, Citation.SHAP), analysis.describe_threshold_decision(result)),
        ),
        build_section(SectionId.SOFTWARE, analysis.describe_software(result)),
    ]
