"""The parts of ``DisclosureControlledResult`` that describe fitted models."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import pandas as pd

from ehrlab.report.approximations import describe_capped_imputation, describe_shap_estimates
from ehrlab.report.disclosure import cohort_counts, feature_summaries
from ehrlab.report.disclosure.controlled_cohort import ControlledCohort
from ehrlab.report.disclosure.formulas import redact_formula
from ehrlab.report.disclosure.published_table import PublishedTable
from ehrlab.report.disclosure.sample_sizes import SampleSizeSummary, summarize_sample_sizes, tabulate_sample_sizes
from ehrlab.report.disclosure.score_cards import redact_card
from ehrlab.report.phrases import join_sentences
from ehrlab.results import schemas, summary
from ehrlab.results.final_model import has_method_rows, select_final_rows
from ehrlab.results.score_cards import CardSummary, compute_length_accuracy


class ControlledModels(ControlledCohort):
    """The final models' sample sizes, coefficients and score cards, and the importance of their features."""

    def get_sample_size(self, method: str) -> SampleSizeSummary | None:
        return summarize_sample_sizes(self._full_result).get(method)

    @property
    def sample_size_table(self) -> PublishedTable | None:
        return tabulate_sample_sizes(self._full_result)

    def select_model_rows(self, table_name: str, method: str) -> pd.DataFrame:
        """Select the rows of a final model's table whose ``patient_count`` is not small, without that column."""
        if (rows := self.select_model_statistics(table_name, method)).empty:
            return rows
        return rows[rows["patient_count"] >= self.minimum_count].drop(columns="patient_count")

    def list_withheld_causes(self, table_name: str, method: str) -> list[str]:
        """List the ``cause`` of each row that ``select_model_rows`` omits. It is "event" in a table without causes."""
        rows = self.select_model_statistics(table_name, method).to_dict("records")
        return [row.get("cause", "event") for row in rows if row["patient_count"] < self.minimum_count]

    def select_feature_ratios(self, table_name: str, method: str) -> pd.DataFrame:
        """Select a final model's ratio for each feature. ``feature`` is null in the rows that may not be published."""
        if (rows := self.select_model_statistics(table_name, method)).empty:
            return rows
        return feature_summaries.redact_feature_ratios(rows, cohort_counts.count_rows(self._result), self._redactor)

    def select_model_statistics(self, table_name: str, method: str) -> pd.DataFrame:
        """Select a final model's whole table, if there are enough events. Publish no name or count from it."""
        is_publishable = self.test_counts.events and has_method_rows(self._full_result, table_name, method)
        return select_final_rows(self._full_result, table_name, method) if is_publishable else pd.DataFrame()

    def describe_variables(self, terms: Collection[str]) -> str:
        """Give the publishable formula of each derived variable that ``terms`` name, or "" if there is none."""
        definitions = [
            f"“{variable.name}” = {formula}"
            for variable in self.study.variables
            if any(variable.name in term for term in terms) and (formula := redact_formula(self._full_result, variable))
        ]
        return f"Derived variables: {'; '.join(definitions)}." * bool(definitions)

    def select_score_card(self, method: str) -> CardSummary | None:
        """Return the redacted score card of ``method``. None if it has none, or there are too few events."""
        card = CardSummary.from_result(self._full_result, method) if self.test_counts.events else None
        return card and redact_card(card, self._redactor)

    def compute_length_accuracy(self, method: str) -> pd.DataFrame:
        """Return the AUROC of each length of card. It is a rank metric, and so reveals no count."""
        return compute_length_accuracy(self._full_result, method)

    @cached_property
    def top_variables(self) -> pd.DataFrame:
        """The chosen method's top variables, with ``display_name`` and ``importance_fraction``."""
        return feature_summaries.select_top_features(self._result, self.choice.method, "variables", self._redactor)[
            ["display_name", "importance_fraction"]
        ]

    @cached_property
    def feature_effects(self) -> pd.DataFrame:
        return feature_summaries.compute_tertile_effects(self._result, self.choice.method, self._redactor)

    @property
    def effect_scale(self) -> str:
        return self._result.get_method_rows(schemas.EXPLAINED, self.choice.method)["scale"].iloc[0]

    @property
    def top_features(self) -> tuple[pd.DataFrame, str]:
        """A table of each method's top features, and a note that explains its percentages and any estimates."""
        features_by_method = {
            method: feature_summaries.select_top_features(self._result, method, "features", self._redactor)
            for method in self.methods
        }
        features = pd.concat(features_by_method, names=["method"]).reset_index("method")
        redacted_result = replace(self._result, features=features.assign(feature=features["display_name"]))
        note = join_sentences(summary.format_top_ten_note(redacted_result), describe_shap_estimates(self._result))
        return summary.format_top_features(redacted_result), note

    @property
    def imputation_note(self) -> str:
        return describe_capped_imputation(self._result)
