"""The Sample: the rows at risk, their outcomes, and only the records inside the observation window.

Methods receive no other data, which prevents temporal leakage.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Bools, Floats, Ints, Texts, make_batch_slices
from ehrlab.data.parsing.type_inference import Column
from ehrlab.data.raw_table import normalize_name
from ehrlab.sampling.column_table import ColumnTable
from ehrlab.sampling.outcomes import Outcomes
from ehrlab.sampling.repeated_rows import RepeatedRows
from ehrlab.sampling.repeated_series import RepeatedTimeSeries
from ehrlab.sampling.time_series import PatientTimeSeries
from ehrlab.sampling.variable_source import TypedColumn, VariableInputs, VariableSource


@dataclass(frozen=True)
class ExistingScoreColumn(Column):
    """An existing score, oriented so that higher is worse. If ``is_risk``, values are probabilities in [0, 1]."""

    is_risk: bool = False
    is_negated: bool = False
    is_percent: bool = False

    def with_raw_values(self, values: Floats) -> Self:
        """Return a copy that holds ``values``, converted from the score's own scale."""
        # Round so that 7.1% compares equal to a threshold of 0.071.
        return replace(
            self, values=np.round(values / 100, 14) if self.is_percent else -values if self.is_negated else values
        )


@dataclass(frozen=True)
class Sample:
    """Model input, with one row per patient and time of prediction."""

    ids: Texts  # sorted as text; under a repeated index, labels such as "12 at 730" sorted by patient and time
    columns: Sequence[Column]  # stored as a ``ColumnTable``
    time_series: PatientTimeSeries
    outcomes: Outcomes
    groups: Ints  # rows with the same label are kept together in every split and resample
    window_length: float | None  # None if the window has no start
    min_patients_per_code: int = 1  # training patients required to keep a code
    existing_scores: tuple[ExistingScoreColumn, ...] = ()  # read only by comparator methods
    variable_inputs: VariableInputs | None = None  # never read by methods
    repeated: RepeatedRows | None = None  # None unless the index repeats

    def __post_init__(self) -> None:
        if not isinstance(self.columns, ColumnTable):
            object.__setattr__(self, "columns", ColumnTable.from_columns(self.columns, len(self)))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def table(self) -> ColumnTable:
        """The ``columns``, for operations on all of them at once."""
        return cast("ColumnTable", self.columns)

    def take(self, rows: Bools | slice) -> Self:
        """Return the subset of rows that ``rows`` selects."""
        return self._select_rows(rows, self.time_series.select_patients(rows))

    def take_lazily(self, row_mask: Bools) -> Self:
        """Like ``take``, but copy the time series only as they are read. Use it for training sets."""
        return self._select_rows(row_mask, self.time_series.select_patients_lazily(row_mask))

    def _select_rows(self, rows: Bools | slice, time_series: PatientTimeSeries) -> Self:
        return replace(
            self,
            ids=self.ids[rows],
            columns=self.table.take(rows),
            time_series=time_series,
            outcomes=self.outcomes.take(rows),
            groups=self.groups[rows],
            existing_scores=tuple(replace(score, values=score.values[rows]) for score in self.existing_scores),
            variable_inputs=self.variable_inputs and self.variable_inputs.take(rows),
            repeated=self.repeated and self.repeated.take(rows),
        )

    @property
    def patient_ids(self) -> Texts:
        """Each row's id in the patient table."""
        return self.repeated.patient_ids if self.repeated else self.ids

    @property
    def key_columns(self) -> dict[str, Texts | Floats]:
        """The columns that identify each row in an output table."""
        return {"patient_id": self.patient_ids} | ({"index": self.repeated.index} if self.repeated else {})

    def count_patients(self, row_mask: Bools) -> int:
        """Count the rows in ``row_mask``, or under a repeated index their distinct patients."""
        return len(np.unique(self.repeated.patient[row_mask])) if self.repeated else int(row_mask.sum())

    def collapse_to_patients(self) -> Self:
        """Return each patient's last row with the records of all their windows, to describe the data. Never fit it."""
        if not self.repeated:
            return self

        def collapse_series(time_series: PatientTimeSeries) -> PatientTimeSeries:
            return time_series.collapse_to_patients() if isinstance(time_series, RepeatedTimeSeries) else time_series

        last = self.take(self.repeated.is_last)
        inputs = last.variable_inputs
        return replace(
            last,
            ids=last.patient_ids,
            time_series=collapse_series(last.time_series),
            variable_inputs=inputs and replace(inputs, time_series=collapse_series(inputs.time_series)),
            repeated=None,
        )

    def select_first_rows(self) -> Self:
        """Return each patient's first row, as a case if any of their rows is one, to compare cohorts. Never fit it."""
        if not self.repeated:
            return self
        first = self.take(np.roll(self.repeated.is_last, 1))
        is_case = np.bincount(pd.factorize(self.repeated.patient)[0], self.outcomes.is_case) > 0
        return replace(first, ids=first.patient_ids, outcomes=Outcomes(is_case, np.zeros_like(is_case)), repeated=None)

    def to_input_sample(self) -> Self:
        """Return the same rows, with the columns and records that the variables are computed from."""
        inputs = self.variable_inputs
        assert inputs
        return replace(
            self, columns=inputs.columns, time_series=inputs.time_series, existing_scores=(), variable_inputs=None
        )

    def recompute_variables(self, input_sample: Sample) -> Self:
        """Return a copy whose variables are computed from ``input_sample``, a modified ``to_input_sample()``."""
        assert self.variable_inputs
        input_columns = cast("tuple[TypedColumn, ...]", tuple(input_sample.columns))
        inputs = replace(self.variable_inputs, columns=input_columns, time_series=input_sample.time_series)
        variables = VariableSource(inputs, len(self), []).recompute_variables()
        return replace(
            self,
            columns=tuple(variables.get(normalize_name(column.name), column) for column in self.columns),
            existing_scores=tuple(
                score.with_raw_values(variable.values)
                if (variable := variables.get(normalize_name(score.name)))
                else score
                for score in self.existing_scores
            ),
            variable_inputs=inputs,
        )

    def transform_inputs(self, transform: Callable[[Sample], Sample]) -> Sample:
        """Apply ``transform`` to the columns and records, including the variables' inputs, and recompute those."""
        sample = transform(self)
        return sample.recompute_variables(transform(self.to_input_sample())) if self.variable_inputs else sample

    def compute_effective_window_length(self) -> float:
        """Return ``window_length``, or the 95th percentile of record ages if there is no look-back."""
        return self.window_length or (
            float(np.quantile(ages, 0.95)) if len(ages := self.time_series.get_record_ages()) else 0
        )

    def iter_batches(self, batch_size: int = 10_000) -> Iterator[Self]:
        return map(self.take, make_batch_slices(len(self), batch_size))

    @classmethod
    def concatenate(cls, copies: Sequence[Self]) -> Self:
        """Concatenate masked copies of one sample for batch prediction. ``copies`` must share their record arrays."""
        first, rows = copies[0], np.tile(np.arange(len(copies[0])), len(copies))
        if len(copies) == 1:
            return first
        series_copies = [copy.time_series for copy in copies]
        return replace(
            first,
            ids=first.ids[rows],
            columns=first.table.with_values(np.hstack([copy.table.values for copy in copies])),
            time_series=replace(
                first.time_series.resolved,
                patient=np.concatenate(
                    [series.patient + position * len(first) for position, series in enumerate(series_copies)]
                ),
                code=np.concatenate([series.code for series in series_copies]),
                series_index=np.concatenate([series.series_index for series in series_copies]),
            ),
            outcomes=first.outcomes.take(rows),
            groups=first.groups[rows],
            existing_scores=tuple(
                replace(score, values=np.concatenate([copy.existing_scores[position].values for copy in copies]))
                for position, score in enumerate(first.existing_scores)
            ),
            variable_inputs=None,
            repeated=first.repeated and first.repeated.take(rows),
        )
