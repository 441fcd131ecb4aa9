"""Derive subgroup variables from the patient table's columns, including those that are not predictors."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Floats, Ints, Texts
from ehrlab.core.errors import InputError
from ehrlab.data.cohort import Cohort
from ehrlab.data.parsing.timestamps import parse_timestamps
from ehrlab.data.parsing.type_inference import Column, infer_column_kind, parse_yes_no
from ehrlab.data.raw_table import RawColumn
from ehrlab.sampling.dated_joins import fill_dated_columns
from ehrlab.sampling.predictors import AGE_COLUMN, find_reserved_columns
from ehrlab.sampling.repeated_rows import parse_patient_column
from ehrlab.sampling.selection import Selection
from ehrlab.study import Study

MAX_SUBGROUP_COLUMNS, MAX_SUBGROUPS = 500, 12
MISSING_LEVEL, POOLED_LEVEL = "(not recorded)", "(all others)"
_NON_SUBGROUP_ROLES = ("outcome", "time of outcome", "competing event", "patient id")


def read_subgroup_variables(cohort: Cohort, study: Study, selection: Selection) -> pd.DataFrame:
    """Return the non-constant columns: categories with all their levels, numbers as floats, and dates as years."""
    cohort = selection.repeated_cohort or fill_dated_columns(cohort, study, selection.index, [])
    table, reserved = cohort.patients, find_reserved_columns(cohort, study)
    raw_columns = {column.name: _to_series(column) for column in selection.sample.columns if column.name == AGE_COLUMN}
    for variable in selection.variables:
        labels = ("no", "yes") if variable.kind == "boolean" else variable.levels
        raw_columns[variable.name] = _to_series(Column("", variable.values[selection.included_mask], labels))
    for cells in [cells for cells in table.columns if reserved.get(cells.name) not in _NON_SUBGROUP_ROLES][
        :MAX_SUBGROUP_COLUMNS
    ]:
        with suppress(InputError):  # an excluded column may be unparsable
            if (kind := infer_column_kind(cells, study.data)) == "date":
                dates = pd.to_datetime(parse_timestamps(cells, table, study.data, []).value, unit="s", errors="coerce")
                raw_columns[cells.name] = pd.Series(dates.year.to_numpy(float)[selection.included_mask])
            elif column := parse_patient_column(cohort, cells, study, []):
                levels = _get_yes_no_labels(cells) if kind == "yes/no" else column.levels
                raw_columns[cells.name] = _to_series(Column("", column.values[selection.included_mask], levels))
    return pd.DataFrame({name: values for name, values in raw_columns.items() if values.nunique(dropna=False) > 1})


def group_values(values: pd.Series) -> pd.Categorical:
    """Return the default subgroups of ``values``: quartile groups of a number, or the most frequent levels."""
    return limit_levels(split_values(values))


def split_values(values: pd.Series, cut_points: Sequence[float] = ()) -> pd.Categorical:
    """Split ``values`` into category levels or left-closed numeric bands. Missing values form one more level."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return _label_codes(values.cat.codes.to_numpy(), values.cat.categories.tolist())
    numbers = values.to_numpy(float)
    codes, is_known = np.full(len(numbers), -1), ~np.isnan(numbers)
    if not cut_points:
        distinct, codes[is_known], sizes = np.unique(numbers[is_known], return_inverse=True, return_counts=True)
        return _label_codes(codes, _label_quartile_ranges(distinct, sizes).tolist())
    codes[is_known] = np.searchsorted(cut_points, numbers[is_known], side="right")
    ends = list(map(format_cut_point, cut_points))
    inner_bands = (f"{low} to under {high}" for low, high in pairwise(ends))
    return _label_codes(codes, [f"under {ends[0]}", *inner_bands, f"{ends[-1]} or more"])


def format_cut_point(cut_point: float) -> str:
    return np.format_float_positional(cut_point + 0.0, trim="-")


def merge_levels(groups: pd.Categorical, merged_levels: Mapping[str, Sequence[str]]) -> pd.Categorical:
    """Replace the levels listed under each name in ``merged_levels`` by that name."""
    names = {level: name for name, levels in merged_levels.items() for level in levels}
    return _label_codes(groups.codes, [names.get(level, level) for level in groups.categories])


def limit_levels(groups: pd.Categorical, required: Collection[str] = ()) -> pd.Categorical:
    """Keep the ``required`` levels and the most frequent others, up to ``MAX_SUBGROUPS``, and pool the rest."""
    if len(groups.categories) <= MAX_SUBGROUPS:
        return groups
    sizes = groups.value_counts().drop([MISSING_LEVEL, POOLED_LEVEL], errors="ignore")
    ranked = sorted(sizes.sort_values(ascending=False, kind="stable").index, key=lambda level: level not in required)
    return merge_levels(groups, {POOLED_LEVEL: ranked[MAX_SUBGROUPS:]})


def _to_series(column: Column) -> pd.Series:
    if column.levels is None:
        return pd.Series(column.values)
    return pd.Series(pd.Categorical.from_codes(np.nan_to_num(column.values, nan=-1).astype(int), column.levels))


def _get_yes_no_labels(cells: RawColumn) -> tuple[str, ...]:
    """Return the column's most frequent spelling of 0 and of 1."""
    flags, labels = parse_yes_no(cells), []
    for flag in (0, 1):
        counts = np.where(flags == flag, cells.counts, 0)
        text = cells.texts[counts.argmax()] if counts.any() else str(flag)
        labels.append(str(flag) if text[0].isdigit() else text)  # normalize "1.0" to "1"
    return tuple(labels)


def _label_codes(codes: Ints, labels: list[str]) -> pd.Categorical:
    """Build a Categorical in which code -1 is missing, equal ``labels`` are merged and unused levels are dropped."""
    all_labels = [*labels, MISSING_LEVEL]
    used_labels = {all_labels[code] for code in pd.unique(codes).tolist()}
    names = [label for label in dict.fromkeys(all_labels) if label in used_labels]
    names.sort(key=lambda name: (name == MISSING_LEVEL, name == POOLED_LEVEL))
    code_by_name = {name: code for code, name in enumerate(names)}
    return pd.Categorical.from_codes(np.array([code_by_name.get(label, -1) for label in all_labels])[codes], names)


def _label_quartile_ranges(distinct: Floats, sizes: Ints) -> Texts:
    """Label each ``distinct`` value with its quartile group's range. Up to ``MAX_SUBGROUPS`` values stay separate."""
    bin_indices = np.arange(len(distinct))
    if len(distinct) > MAX_SUBGROUPS:
        bin_indices = (4 * (np.cumsum(sizes) - sizes / 2) / sizes.sum()).astype(int)
    ends = {bin_index: distinct[bin_indices == bin_index][[0, -1]] for bin_index in np.unique(bin_indices)}
    for digits in range(4, 18):
        names = {n: " to ".join(dict.fromkeys(f"{end:.{digits}g}" for end in bounds)) for n, bounds in ends.items()}
        if len(set(names.values())) == len(names) and not any("e+" in name for name in names.values()):
            break
    return np.array([names[bin_index] for bin_index in bin_indices.tolist()], object)
