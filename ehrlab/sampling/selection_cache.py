"""The on-disk cache of a large cohort's latest selection and its summaries, beside the parsed cohort."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from ehrlab.core.hashing import hash_values
from ehrlab.core.questions import Answer, StudyQuestion
from ehrlab.data.cohort import Cohort
from ehrlab.data.cohort_cache import CohortCache
from ehrlab.data.parsing.type_inference import Column
from ehrlab.data.snapshots import register_dataclasses
from ehrlab.sampling.centers import CenterFolds
from ehrlab.sampling.column_table import ColumnLayout, ColumnTable
from ehrlab.sampling.follow_up_resolution import Assumption
from ehrlab.sampling.outcomes import Outcomes
from ehrlab.sampling.sample import ExistingScoreColumn, Sample
from ehrlab.sampling.selection import Selection
from ehrlab.sampling.time_series import CodeVocabulary, PatientTimeSeries, RecordArrays, SeriesSummary
from ehrlab.sampling.variable_source import TypedColumn, VariableInputs
from ehrlab.study import Study

# A cohort below both limits is selected in under a second.
MIN_ROW_COUNT, MIN_RECORD_COUNT = 50_000, 2_000_000
_ENTRY_PREFIX = "selection-"

register_dataclasses(
    *(Selection, Sample, Outcomes, CenterFolds, Assumption, StudyQuestion, Answer),
    *(Column, ColumnLayout, ColumnTable, ExistingScoreColumn, TypedColumn, VariableInputs),
    *(PatientTimeSeries, RecordArrays, SeriesSummary, CodeVocabulary),
)


@dataclass(frozen=True)
class SelectionCache:
    """The cached values of one selection. Saving a selection deletes those of the cohort's other selections."""

    cohort_cache: CohortCache
    entry_name: str

    @classmethod
    def from_definition(cls, cohort_cache: CohortCache, cohort: Cohort, study: Study, definition: str) -> Self:
        """Return the cache of the selection that the text ``definition`` identifies.

        It is disabled for a small ``cohort``, and for a repeated index, whose selection holds the whole cohort.
        """
        is_large = len(cohort.ids) >= MIN_ROW_COUNT or len(cohort.records) >= MIN_RECORD_COUNT
        is_enabled = is_large and not study.is_repeated
        return cls(cohort_cache if is_enabled else CohortCache(None), _ENTRY_PREFIX + hash_values(definition))

    def load_selection(self, study: Study) -> Selection | None:
        """Return the saved selection of ``study``, or None on a cache miss."""
        with suppress(OSError, ValueError):
            selection, settings, summary = self.cohort_cache.read_entry(self.entry_name)
            vars(selection.sample.time_series.arrays)["summary"] = summary  # fills the cached property
            return replace(selection, study=Study.from_settings(settings, directory=study.directory))
        return None

    def save_selection(self, selection: Selection) -> None:
        """Save ``selection`` with the statistics of its time series. A failed write is ignored."""
        if self.cohort_cache.directory is None:
            return
        sample, settings = selection.sample, selection.study.model_dump(mode="json", exclude_unset=True)
        if Study.from_settings(settings, directory=selection.study.directory) != selection.study:
            return
        inputs = sample.variable_inputs and replace(sample.variable_inputs, cache={})
        changes: dict[str, Any] = {"study": None, "sample": replace(sample, variable_inputs=inputs)}
        value = replace(selection, **changes), settings, sample.time_series.arrays.summary
        with suppress(OSError, TypeError):
            for path in list(self.cohort_cache.directory.glob(f"*.{_ENTRY_PREFIX}*")):
                if self.entry_name not in path.name:
                    path.unlink()
            self.cohort_cache.save_entry(self.entry_name, value)

    def load_or_compute[Value](self, compute: Callable[[], Value], name: str) -> Value:
        """Return the summary ``name`` of the selection. On a miss, call ``compute`` and save its result."""
        return self.cohort_cache.load_or_compute(compute, f"{self.entry_name}-{name}")
