"""Features that summarize a patient's whole time series of a code: presence, count and summary statistics."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.schema import Instance, ListOf, make_choice_validator
from ehrlab.features.code_vocabulary import CodeVocabulary
from ehrlab.features.pipeline import Feature, Matrix
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.time_series import PatientTimeSeries
from ehrlab.storage import register_serializable

_STATISTIC_SUFFIXES = {
    "present": " (recorded)",
    "occurrences": " (count)",
    "count": " (count)",
    "last": " (last)",
    "mean": " (mean)",
    "min": " (lowest)",
    "max": " (highest)",
    "sd": " (SD)",
    "slope": " (slope)",
}
_ZERO_IF_ABSENT = ("present", "occurrences", "count")


@register_serializable(
    "block.codes",
    vocabulary=Instance("vocabulary"),
    numeric_statistics=ListOf(make_choice_validator(*_STATISTIC_SUFFIXES)),
    default_statistic=make_choice_validator(*_STATISTIC_SUFFIXES),
    as_sparse=bool,
)
@dataclass(frozen=True)
class CodeFeatures:
    """One column for each of ``numeric_statistics`` per numeric code, and one ``default_statistic`` per other code."""

    vocabulary: CodeVocabulary
    numeric_statistics: tuple[str, ...]
    default_statistic: str
    as_sparse: bool = False  # valid only if all codes have the same one statistic, which is zero where a code is absent

    @property
    def features(self) -> list[Feature]:
        default_suffix = "" if self.default_statistic == "present" else _STATISTIC_SUFFIXES[self.default_statistic]
        return self.vocabulary.build_features(
            [_STATISTIC_SUFFIXES[name] for name in self.numeric_statistics], [default_suffix]
        )

    @property
    def column_code_indices(self) -> Ints:
        """The index in ``vocabulary`` of each column's code."""
        return np.repeat(
            np.arange(len(self.vocabulary)), np.where(self.vocabulary.is_numeric, len(self.numeric_statistics), 1)
        )

    def extract_values(self, sample: Sample) -> Matrix:
        vocabulary = self.vocabulary
        histories, code_indices = vocabulary.select_time_series(sample)
        widths = np.where(vocabulary.is_numeric, len(self.numeric_statistics), 1).astype(np.int32)
        column_offsets, shape = np.cumsum(widths, dtype=np.int32) - widths, (len(sample), int(widths.sum()))

        def compute_entries(subset: PatientTimeSeries, code_indices: Ints, name: str) -> Floats:
            if name not in ("present", "occurrences"):
                return subset.get_statistic(name)
            counts = vocabulary.count_occurrences(subset, code_indices)
            return np.minimum(counts, 1, out=counts) if name == "present" else counts

        columns = column_offsets.take(code_indices)
        entries = compute_entries(histories, code_indices, self.default_statistic)
        if self.as_sparse:
            row_starts = np.searchsorted(histories.patient, np.arange(len(sample) + 1, dtype=histories.patient.dtype))
            sparse_matrix = sparse.csr_array((entries, columns, row_starts.astype(np.int32)), shape=shape)
            sparse_matrix.sort_indices()
            sparse_matrix.eliminate_zeros()
            return sparse_matrix
        matrix = np.zeros(shape)
        matrix.ravel()[histories.patient.astype(np.intp) * shape[1] + columns] = entries
        numeric_positions = np.flatnonzero(vocabulary.is_numeric.take(code_indices))
        numeric_series, code_indices = histories.take(numeric_positions), code_indices.take(numeric_positions)
        cells = numeric_series.patient.astype(np.intp) * shape[1] + columns.take(numeric_positions)
        for offset, name in enumerate(self.numeric_statistics):
            if name not in _ZERO_IF_ABSENT:
                matrix[:, column_offsets[vocabulary.is_numeric] + offset] = np.nan
            matrix.ravel()[cells + offset] = compute_entries(numeric_series, code_indices, name)
        return matrix
