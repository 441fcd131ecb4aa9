"""The codes that are selected from the training rows as features."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.core.diagnostics import Diagnostic, DiagnosticType
from ehrlab.core.jit import compile_kernel
from ehrlab.core.schema import BoolArray, ListOf
from ehrlab.features.pipeline import Feature
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.time_series import PatientTimeSeries
from ehrlab.storage import register_serializable

_MIN_ASSOCIATION_Z_SCORE = 3.5  # 1 in 2,000 unassociated codes reaches this z-score

CODES_LEFT_OUT = DiagnosticType(
    "codes-left-out",
    "{used_count:#code} used; {left_out_count:,} rarer ones were left out.",
    "Rarer codes were left out of a model's predictors.",
)


@register_serializable(
    "vocabulary",
    keys=ListOf(str, "codes"),
    labels=ListOf(str, "codes"),
    domains=ListOf(str, "codes"),
    is_numeric=BoolArray("codes"),
    excluded_count=int,
)
@dataclass(frozen=True)
class CodeVocabulary:
    """The key, label, domain and type of each selected code, and the number of codes that were excluded."""

    keys: list[str]
    labels: list[str]
    domains: list[str]
    is_numeric: Bools  # whether the code's training values are numeric and not binary
    excluded_count: int

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def fit(cls, sample: Sample, *, min_patients: int = 1, max_codes: int | None = None) -> Self:
        """Select the codes that at least ``min_patients`` patients have.

        If there are more than ``max_codes``, up to half are chosen by a significant association of their presence with
        the outcome, and the rest by frequency, favoring numeric codes. Ranking all by association would select noise.
        """
        histories, codes = sample.time_series, sample.time_series.codes

        patient_counts, is_numeric = histories.count_by_code(), histories.mark_numeric_codes()
        selected = np.flatnonzero(histories.count_patients_by_code() >= max(min_patients, sample.min_patients_per_code))
        if max_codes is not None and len(selected) > max_codes:
            event = sample.outcomes.event
            prevalence, event_rate = patient_counts[selected] / len(sample), event.mean()
            excess_events = (
                np.abs(
                    histories.select_patients(event).count_by_code()[selected] - patient_counts[selected] * event_rate
                )
                - 0.5
            )
            z_scores = excess_events / np.sqrt(
                np.maximum(len(sample) * prevalence * (1 - prevalence) * event_rate * (1 - event_rate), 1e-12)
            )
            strongest = np.argsort(-z_scores, kind="stable")[
                : min(max_codes // 2, (z_scores > _MIN_ASSOCIATION_Z_SCORE).sum())
            ]
            priority = prevalence * np.where(is_numeric[selected], 4, 1)
            priority[strongest] = np.inf
            selected = np.sort(selected[np.argsort(-priority, kind="stable")[:max_codes]])
        keys, labels, domains = (
            [names[index] for index in selected] for names in (codes.keys, codes.labels, codes.domains)
        )
        return cls(keys, labels, domains, is_numeric[selected], int((patient_counts > 0).sum()) - len(selected))

    def build_features(self, numeric_suffixes: list[str], other_suffixes: list[str] | None = None) -> list[Feature]:
        """Return a feature for each code and suffix. ``other_suffixes``, if given, applies to non-numeric codes."""
        return [
            Feature(label, detail, domain)
            for label, domain, is_numeric in zip(self.labels, self.domains, self.is_numeric, strict=True)
            for detail in (numeric_suffixes if is_numeric or other_suffixes is None else other_suffixes)
        ]

    def take(self, indices: Ints) -> Self:
        keys, labels, domains = (
            [names[index] for index in indices] for names in (self.keys, self.labels, self.domains)
        )
        return type(self)(keys, labels, domains, self.is_numeric[indices], self.excluded_count)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return [CODES_LEFT_OUT(used_count=len(self), left_out_count=self.excluded_count)] if self.excluded_count else []

    def select_time_series(self, sample: Sample) -> tuple[PatientTimeSeries, Ints]:
        """Return the time series of ``sample`` whose code is in this vocabulary, and each one's index in it."""
        index_by_code = sample.time_series.codes.find_positions(self.keys)
        selected = sample.time_series.filter_codes(index_by_code >= 0)
        return selected, index_by_code.take(selected.code)

    def count_occurrences(self, histories: PatientTimeSeries, code_indices: Ints) -> Floats:
        """Count the records of each time series. For a non-numeric code, records with the value 0 are not counted."""
        arrays = histories.arrays
        offsets, series_index, statistic_index, code_indices = (
            np.require(array, np.int32, ["C", "W"])
            for array in (arrays.offsets, histories.series_index, arrays.summary.statistic_index, code_indices)
        )
        zero_counts = np.require(arrays.summary.statistics["zeros"], np.float64, ["C", "W"])
        return _count_occurrences(series_index, code_indices, offsets, statistic_index, zero_counts, ~self.is_numeric)


@compile_kernel
def _count_occurrences(
    series_index: Ints,
    code_indices: Ints,
    offsets: Ints,
    statistic_index: Ints,
    zero_counts: Floats,
    skips_zeros: Bools,
) -> Floats:
    counts = np.empty(len(series_index))
    for position in range(len(counts)):
        series = np.uint32(series_index[position])
        zero_count = zero_counts[statistic_index[series]] * skips_zeros[np.uint32(code_indices[position])]
        counts[position] = offsets[series + np.uint32(1)] - offsets[series] - zero_count
    return counts
