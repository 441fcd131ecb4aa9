"""Selectors that keep only a cohort's patients, or only the concepts in use, while a table is read in batches."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrlab.core.arrays import Bools, Ints
from ehrlab.core.diagnostics import DiagnosticType
from ehrlab.data.patient_index import build_loose_keys, normalize_ids
from ehrlab.data.raw_table import OmittedRows, RawColumn, RawTable, normalize_name
from ehrlab.data.readers import batches
from ehrlab.data.readers.cleaning import find_non_data_values

type ValuePredicate = Callable[[RawColumn], Bools]  # masks the distinct values of a column

_MAX_EXAMPLE_COUNT = 50_000  # for each column that a filter reads
BATCHED_TABLE = DiagnosticType(
    "batched-table",
    "{file} is large, so {count:#row} of patients outside the cohort were skipped while it was read. Its filters and "
    "other notes do not count them.",
)


def build_cohort_keys(person_ids: Collection[str]) -> frozenset[str]:
    """Return the keys of every id that ``match_ids`` could join to one of ``person_ids``."""
    return frozenset(build_loose_keys(person_ids))


class PatientSelector:
    """Selects the rows whose id has a key in ``cohort_keys``, and counts the rows of every other id.

    Parameters
    ----------
    id_names
        The normalized names that the id column may have, in order of preference.
    cohort_keys
        The result of ``build_cohort_keys``, or None to select every row.
    exemptions
        By normalized column name, the values whose rows are selected for every patient.
    filter_names
        The normalized names of the columns that a filter will read. One row with each of their values is selected,
        whoever the patient, so that the filter finds the levels, types and date formats of the whole file.
    """

    def __init__(
        self,
        id_names: Sequence[str],
        cohort_keys: frozenset[str] | None,
        exemptions: Mapping[str, ValuePredicate] = frozendict(),
        filter_names: Collection[str] = (),
    ) -> None:
        self._id_names, self._cohort_keys, self._exemptions = id_names, cohort_keys, exemptions
        self._filter_names = set(filter_names) - set(id_names)
        self.key_names = () if cohort_keys is None else (*id_names, *exemptions, *self._filter_names)
        self.reset_state()

    def reset_state(self) -> None:
        self._seen_values = pa.array([], pa.string())
        self._examples = dict.fromkeys(self._filter_names, self._seen_values)
        self._is_selected, self._omitted_counts = np.zeros(0, bool), np.zeros(0, np.int64)

    def select_rows(self, keys: RawTable) -> Bools:
        cells = next(filter(None, map(keys.find, self._id_names)), None)
        if cells is None or len(keys.columns) > len(set(map(normalize_name, keys.column_names))):
            return np.ones(len(keys), bool)  # the parser reports a missing or repeated column
        seen_indices = pc.index_in(cells.values, self._seen_values).fill_null(-1).to_numpy().copy()
        if new_count := int((is_new := seen_indices < 0).sum()):
            seen_indices[is_new] = len(self._seen_values) + np.arange(new_count)
            self._add_values(replace(cells, values=cells.values.filter(is_new), codes=np.arange(new_count)))
        row_mask = self._is_selected[seen_indices][cells.codes]
        for name, is_exempt in self._exemptions.items():
            if exempt_cells := keys.find(name):
                row_mask |= is_exempt(exempt_cells)[exempt_cells.codes]
        for name in self._filter_names:
            if operand := keys.find(name):
                row_mask[self._add_examples(name, operand)] = True
        self._omitted_counts[seen_indices] += np.bincount(cells.codes[~row_mask], minlength=len(cells.values))
        return row_mask

    def _add_examples(self, name: str, cells: RawColumn) -> Ints:
        """Return the index of one row for each value of ``cells`` that the column ``name`` has not had before."""
        examples = self._examples[name]
        is_new = ~pc.is_in(cells.values, examples).to_numpy(zero_copy_only=False)
        new_codes = np.flatnonzero(is_new & (cells.counts > 0))[: _MAX_EXAMPLE_COUNT - len(examples)]
        self._examples[name] = pa.concat_arrays([examples, cells.values.take(new_codes)])
        row_indices = np.empty(len(cells.values), np.int64)
        row_indices[cells.codes] = np.arange(len(cells.codes))
        return row_indices[new_codes]

    def _add_values(self, cells: RawColumn) -> None:
        ids = normalize_ids(cells)
        is_selected = np.array([key in (self._cohort_keys or ()) for key in build_loose_keys(ids)], bool)
        is_selected |= (ids == "") | find_non_data_values(cells)
        self._seen_values = pa.concat_arrays([self._seen_values, cells.values])
        self._is_selected = np.concatenate([self._is_selected, is_selected])
        self._omitted_counts = np.concatenate([self._omitted_counts, np.zeros(len(ids), np.int64)])

    def read_table(self, path: Path, columns: Collection[str] | None, budget: batches.MemoryBudget) -> RawTable:
        """Read the selected rows of the table at ``path``, with the counts of the others in ``omitted_rows``."""
        self.reset_state()
        table = batches.read_selected_rows(path, columns, self, budget)
        if not (is_omitted := self._omitted_counts > 0).any():
            return table
        cells = RawColumn(table.file, "", np.arange(is_omitted.sum()), self._seen_values.filter(is_omitted))
        return replace(
            table,
            omitted_rows=OmittedRows(cells.texts, normalize_ids(cells), self._omitted_counts[is_omitted]),
            diagnostics=(*table.diagnostics, BATCHED_TABLE(file=table.file, count=self._omitted_counts.sum())),
        )


class ValueSelector:
    """Selects the rows whose value in the column ``name`` satisfies ``predicate``."""

    def __init__(self, name: str, predicate: ValuePredicate) -> None:
        self.key_names, self._predicate = (name,), predicate

    def reset_state(self) -> None:
        """It has no state."""

    def select_rows(self, keys: RawTable) -> Bools:
        return self._predicate(keys.columns[0])[keys.columns[0].codes]
