"""The state that all parts of ``DisclosureControlledResult`` share."""

from dataclasses import replace
from functools import cached_property

import pandas as pd

from ehrlab.core.diagnostics import DiagnosticType
from ehrlab.methods.comparators.config import ExistingScoreConfig
from ehrlab.report import outcome_text
from ehrlab.report.disclosure import cohort_counts, limitations, text_redaction
from ehrlab.report.disclosure.cohort_counts import OutcomeCounts
from ehrlab.report.disclosure.limitations import ControlledCountFormatter
from ehrlab.report.disclosure.metric_tables import filter_publishable_metrics
from ehrlab.report.phrases import join_sentences
from ehrlab.results import complete_cases, decision, masking, method_comparison, schemas, summary
from ehrlab.results.duplicate_baseline import omit_duplicate_baseline
from ehrlab.results.external_validation import get_external_diagnostics
from ehrlab.results.result import Result


class ControlledCohort:
    """The study, its publishable counts, and the sentences that quote them."""

    def __init__(self, result: Result, subset_name: str | None = None) -> None:
        result = omit_duplicate_baseline(result)
        self._full_result, self.study, self.outcome = result, result.study, result.outcome
        self.minimum_count, self.method_names = (
            result.study.report.minimum_count,
            summary.get_display_names(result.study),
        )
        self.decision, self.choice = decision.get_active_decision(result), decision.get_default_choice(result)
        self.subset_name = subset_name or complete_cases.get_subset_name(result, self.choice.method)
        self._result = complete_cases.restrict_result(result, self.subset_name)
        self.methods, self.failed_method_names = (
            result.methods,
            [self.method_names[method] for method in result.failures],
        )
        self.is_time_to_event = bool(len(result.survival) and result.study.horizon)
        first_repeat = self._result.get_first_repeat(result.methods[0])
        self.test_counts, self.fold_count = (
            OutcomeCounts.from_predictions(first_repeat, self.minimum_count),
            first_repeat["fold"].nunique(),
        )
        if self.subset_name:
            self.test_counts = replace(
                self.test_counts, patients=self.format_count(first_repeat["patient_id"].nunique())
            )
        # None unless the index repeats. A subset's count could differ little from the whole cohort's.
        has_prediction_count = result.study.is_repeated and self.test_counts.events and not self.subset_name
        self.prediction_count_text = f"{len(first_repeat):,}" if has_prediction_count else None
        self.repeat_count = int(result.predictions["repeat"].max()) + 1
        self.flow, self.person_count_text = (
            cohort_counts.build_flow_table(result),
            cohort_counts.format_person_count(result),
        )
        self.has_records, self.masking_unit = result.has_records, masking.get_unit_name(result)
        self.findings = text_redaction.redact_findings(result)
        self.unresolved_finding_count = int((result.details[schemas.AUDIT]["level"] != "confirmed").sum())

    @property
    def title(self) -> str:
        """The study's ``report.title``, or else a name made from its outcome."""
        return self.study.report.title or f"Risk prediction of “{text_redaction.redact_dates(self.outcome)}”"

    @property
    def is_developed(self) -> bool:
        """Whether the chosen method was developed in this study, unlike an existing score."""
        return not isinstance(self.study.get_method(self.choice.method), ExistingScoreConfig)

    @property
    def candidate_count(self) -> int:
        """The number of models in ``methods``. An existing score and its recalibration count as one."""
        return len({getattr(self.study.get_method(method), "column", method) for method in self.methods})

    @property
    def small_sample_warning(self) -> str:
        if self.test_counts.events:
            return method_comparison.format_small_sample_notice(self._result)
        return (
            f"This sample is very small: fewer than {self.minimum_count} patients had the event, or fewer than "
            f"{self.minimum_count} did not. Most figures are withheld, and the rest are very uncertain."
        )

    @property
    def follow_up_text(self) -> str:
        return join_sentences(outcome_text.format_risk_set(self.study), outcome_text.format_follow_up(self._result))

    def format_count(self, count: int) -> str:
        """Format the size of a subset. It is withheld if it, or its difference from another subset's size, is small."""
        return self._count_formatter(count, "")

    @cached_property
    def external(self) -> tuple[OutcomeCounts, pd.DataFrame] | None:
        """The external cohort's counts and metrics."""
        if schemas.EXTERNAL_METRICS not in self._result.details:
            return None
        outcomes = self._result.details[schemas.EXTERNAL_PREDICTIONS].groupby("patient_id")["outcome"].max()
        outcome_counts = OutcomeCounts.from_outcomes(outcomes, self.minimum_count)
        return outcome_counts, filter_publishable_metrics(
            self._result.details[schemas.EXTERNAL_METRICS], outcome_counts
        )

    @cached_property
    def limitations(self) -> list[list[str]]:
        """A sentence for each diagnostic that could affect the result, grouped by type."""
        external_counts = self.external[0] if self.external else None
        formatter = limitations.create_limitation_formatter(self._full_result, external_counts, self._count_formatter)
        return limitations.format_limitations(self._full_result, formatter)

    @property
    def notes(self) -> tuple[pd.DataFrame, int]:
        return text_redaction.select_publishable_notes(self._result)

    def has_diagnostic(self, diagnostic_type: DiagnosticType) -> bool:
        """Whether the data or the second cohort has a diagnostic of ``diagnostic_type``."""
        diagnostics = (*limitations.get_data_diagnostics(self._result), *get_external_diagnostics(self._result))
        return bool(diagnostic_type.select(diagnostics))

    @cached_property
    def _count_formatter(self) -> ControlledCountFormatter:
        return limitations.create_subset_formatter(self._full_result)

    @cached_property
    def _redactor(self) -> text_redaction.FeatureNameRedactor:
        return text_redaction.FeatureNameRedactor.from_result(self._result)
