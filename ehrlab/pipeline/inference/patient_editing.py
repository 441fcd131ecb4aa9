"""Change one patient's columns and records, or enter a new patient, and prepare the result for scoring."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ehrlab.core.arrays import Floats
from ehrlab.core.errors import InputError
from ehrlab.data.parsing.sentinels import MAX_MAGNITUDE
from ehrlab.data.parsing.type_inference import Column
from ehrlab.data.raw_table import normalize_name
from ehrlab.formulas.parser import parse_formula
from ehrlab.methods.calibration import RiskModel
from ehrlab.pipeline.inference.training_profile import (
    OUT_OF_RANGE,
    detect_drift,
    group_levels,
    tabulate_drift,
)
from ehrlab.results.schemas import INPUT_PREFIX
from ehrlab.sampling.predictors import AGE_COLUMN
from ehrlab.sampling.sample import ExistingScoreColumn, Sample
from ehrlab.sampling.time_series import PatientTimeSeries
from ehrlab.sampling.variable_source import TypedColumn, VariableSource
from ehrlab.sampling.variables import list_input_keys, select_dependencies
from ehrlab.settings.variables import Variable
from ehrlab.study import Study

type CellValue = float | str | None  # a number, 1 or 0, a level, or seconds since 1970; None is missing


@dataclass(frozen=True)
class EditableColumn:
    name: str
    kind: Literal["number", "boolean", "text", "date"]
    value: CellValue
    levels: tuple[str, ...] = ()
    unit: str | None = None


class Record(NamedTuple):
    code_key: str
    time_before: float  # the time from the record to the prediction; NaN for a baseline record
    value: float


@dataclass(frozen=True)
class PatientEditor:
    """Lists what ``model`` reads of ``patient``, a sample of one row, and applies changes to it."""

    patient: Sample
    model: RiskModel
    study: Study
    profile: pd.DataFrame

    def list_columns(self) -> list[EditableColumn]:
        """List the columns that the model reads, directly or through a variable."""
        variables, inputs = self._used_variables, self.patient.variable_inputs
        keys = self._used_keys - {normalize_name(variable.name) for variable in self.study.variables}
        keys |= {inputs.aliases.get(key, key) for key in list_input_keys(variables)} if inputs else set()
        columns = (*self.patient.existing_scores, *self.patient.columns, *(inputs.columns if inputs else ()))
        columns_by_key = {normalize_name(column.name): column for column in columns}
        return [self._describe_column(column) for key, column in columns_by_key.items() if key in keys]

    @cached_property
    def code_labels(self) -> dict[str, str]:
        """A distinct label by key, for each code that the model reads or the patient has. Empty if it reads none."""
        codes, features = self.patient.time_series.codes, self.model.predictor.design.features
        used_labels = {(feature.variable, feature.domain) for feature in features}
        keys = {
            key
            for key, *label in zip(codes.keys, codes.labels, codes.domains, strict=True)
            if tuple(label) in used_labels
        }
        if inputs := self.patient.variable_inputs:
            # A variable reads codes before roll-up, so those are offered in place of their categories.
            keys = {key for key, categories in self._categories.items() if keys.intersection(categories)}
            source = VariableSource(inputs, 1, [])
            for variable in self._used_variables:
                source.evaluate_variable(variable, is_replay=True)
            for code_mask in source.used_code_masks.values():
                keys.update(source.codes["key"][code_mask])
        keys.update(record.code_key for record in (self.list_records() if keys else ()))
        table = pd.concat([series.codes.table for series in self._series]).drop_duplicates("key")
        table = table[table["key"].isin(keys)].sort_values("label")
        units = table["only unit"].where(table["unit"] == "", "").fillna("")
        labels = table["label"] + (" (" + units + ")").where(units != "", "")
        labels = labels.mask(
            labels.duplicated(keep=False), labels + ", " + table["key"].str.replace("\t", " ").str.strip()
        )
        return dict(zip(table["key"], labels, strict=True))

    def list_records(self) -> list[Record]:
        """List the patient's records in the window. One that both a variable and the features read is listed once."""
        *raw_series, feature_series = self._series[::-1]
        records = [record for series in raw_series for record in self._read_records(series)]
        listed = Counter(
            (key, str(record.time_before)) for record in records for key in self._categories[record.code_key]
        )
        for record in self._read_records(feature_series):
            listed[identity := (record.code_key, str(record.time_before))] -= 1
            if listed[identity] < 0:
                records.append(record)
        return records

    def apply_changes(self, values: Mapping[str, CellValue], records: Sequence[Record] | None = None) -> Sample:
        """Return the patient with ``values``, by column name, and ``records`` in place of all of theirs.

        Variables are recomputed. Raise ``InputError`` for a record outside the window, or a number that is too large.
        """
        values = {normalize_name(name): value for name, value in values.items()}
        self._validate_changes(values, records or ())

        def replace_values[C: Column](columns: Iterable[C]) -> tuple[C, ...]:
            return tuple(
                _replace_value(column, values[key]) if (key := normalize_name(column.name)) in values else column
                for column in columns
            )

        sample = replace(
            self.patient,
            columns=replace_values(self.patient.columns),
            existing_scores=replace_values(self.patient.existing_scores),
        )
        if records is not None:
            sample = replace(sample, time_series=self._build_series(sample.time_series, self._roll_up(records)))
        if not sample.variable_inputs:
            return sample
        inputs = sample.to_input_sample()
        series = inputs.time_series if records is None else self._build_series(inputs.time_series, records)
        return sample.recompute_variables(replace(inputs, columns=replace_values(inputs.columns), time_series=series))

    def clear_patient(self) -> PatientEditor:
        """Return an editor of a patient with no values and no records."""
        inputs = self.patient.variable_inputs
        columns = (*self.patient.columns, *self.patient.existing_scores, *(inputs.columns if inputs else ()))
        return replace(self, patient=self.apply_changes(dict.fromkeys(column.name for column in columns), []))

    def list_range_warnings(self, sample: Sample) -> list[str]:
        """Describe each value of ``sample``, or of its variables' inputs, that is outside the training range."""
        drift = detect_drift(sample, self.profile)
        if sample.variable_inputs:
            rows = self.profile[self.profile["kind"].str.startswith(INPUT_PREFIX)]
            drift += detect_drift(
                sample.to_input_sample(), rows.assign(kind=rows["kind"].str.removeprefix(INPUT_PREFIX))
            )
        rows = tabulate_drift(OUT_OF_RANGE.select(drift)).drop_duplicates()
        return [f"{problem}: {name}. {detail}" for problem, name, _, detail in rows.itertuples(index=False)]

    @cached_property
    def _used_keys(self) -> set[str]:
        """The normalized names in the model's features. A feature's name may be a formula on several columns."""
        names = {feature.variable for feature in self.model.predictor.design.features}
        for name in names - {*self.profile["name"].tolist()}:
            with suppress(InputError):
                names.update(parse_formula(name).names)
        keys = set(map(normalize_name, names))
        return keys | {normalize_name(AGE_COLUMN)} if "age" in keys else keys

    @cached_property
    def _used_variables(self) -> tuple[Variable, ...]:
        inputs = self.patient.variable_inputs
        return select_dependencies(inputs.definitions, self._used_keys) if inputs else ()

    @property
    def _series(self) -> list[PatientTimeSeries]:
        """The records that the features read, and then those that the variables read."""
        inputs = self.patient.variable_inputs
        return [self.patient.time_series, *([inputs.time_series] if inputs else [])]

    @cached_property
    def _categories(self) -> dict[str, list[str]]:
        """For each code's key, its keys among the features' codes: itself, its roll-up categories, or none."""
        codes, raw_codes = self.patient.time_series.codes, self._series[-1].codes
        keys_by_member: dict[tuple[str, str], list[str]] = {}
        if "members" in codes.table:
            for key, domain, members in zip(codes.keys, codes.domains, codes.table["members"], strict=True):
                for member in members if key not in raw_codes.index_by_key else ():
                    keys_by_member.setdefault((domain, member), []).append(key)
        return {
            key: [key] if key in codes.index_by_key else keys_by_member.get((domain, code), [])
            for key, domain, code in zip(raw_codes.keys, raw_codes.domains, raw_codes.table["code"], strict=True)
        }

    def _roll_up(self, records: Sequence[Record]) -> list[Record]:
        """As in ``roll_up_codes``, a category has no values, and no record whose value was 0."""
        return [
            record if key == record.code_key else Record(key, record.time_before, np.nan)
            for record in records
            for key in self._categories.get(record.code_key, [record.code_key])
            if key == record.code_key or record.value != 0
        ]

    def _read_records(self, series: PatientTimeSeries) -> list[Record]:
        _, codes, ages, values = (array.tolist() for array in series.gather_records())
        rows = zip(codes, ages, values, strict=True)
        return [Record(series.codes.keys[code], age + self.study.gap, value) for code, age, value in rows]

    def _build_series(self, template: PatientTimeSeries, records: Sequence[Record]) -> PatientTimeSeries:
        indices = template.codes.index_by_key
        rows = [(indices[key], time - self.study.gap, value) for key, time, value in records if key in indices]
        codes, ages, values = np.array(rows, float).reshape(-1, 3).T
        order = np.lexsort((-ages, codes))
        arrays = np.zeros(len(rows), np.int32), codes[order].astype(np.int32), ages[order], values[order]
        return replace(PatientTimeSeries.from_records(*arrays, template.codes.table), codes=template.codes)

    def _validate_changes(self, values: Mapping[str, CellValue], records: Sequence[Record]) -> None:
        for number in (*values.values(), *(record.value for record in records)):
            if isinstance(number, int | float) and abs(number) > MAX_MAGNITUDE:
                raise InputError(f"The value {number:g} is too large. Correct it.")
        earliest, unit = self.study.window.lookback or np.inf, self.study.data.time_unit
        existing_times = {record.time_before for record in self.list_records()} if records else set()
        for time in {record.time_before for record in records} - existing_times:
            if time < self.study.gap or time > earliest or np.isinf(time):
                limits = (
                    f"{self.study.gap:g} to {earliest:g}" if np.isfinite(earliest) else f"{self.study.gap:g} or more"
                )
                raise InputError(
                    f"A record {time:g} {unit} before the prediction is outside the study's window, which is {limits} "
                    f"{unit} before it. Correct its time, or delete it."
                )

    def _describe_column(self, column: Column) -> EditableColumn:
        key, number = normalize_name(column.name), _get_raw_values(column)[0]
        options = next((item for item in self.study.data.columns if normalize_name(item.name) == key), None)
        value, profile = None if np.isnan(number) else float(number), self.profile[self.profile["key"] == key]
        training_levels = group_levels(profile.assign(kind=profile["kind"].str.removeprefix(INPUT_PREFIX))).get(key, ())
        if column.levels is not None or training_levels:
            level = None if value is None or column.levels is None else column.levels[int(value)]
            levels = tuple(dict.fromkeys([*training_levels, *filter(None, [level])]))
            return EditableColumn(column.name, "text", level, levels)
        if options and options.kind == "yes/no":
            return EditableColumn(column.name, "boolean", value)
        kind: Literal["date", "number"] = "date" if getattr(column, "kind", None) == "date" else "number"
        return EditableColumn(column.name, kind, value, unit=options.unit if options else None)


def _get_raw_values(column: Column) -> Floats:
    """Return the values on the scale on which they were entered."""
    if not isinstance(column, ExistingScoreColumn):
        return column.values
    return (
        np.round(column.values * 100, 12)
        if column.is_percent
        else -column.values
        if column.is_negated
        else column.values
    )


def _replace_value[C: Column](column: C, value: CellValue) -> C:
    if isinstance(value, str):
        levels = tuple(dict.fromkeys([*(column.levels or ()), value]))
        column, value = replace(column, levels=levels), levels.index(value)
    values = np.array([value], float)
    if isinstance(column, ExistingScoreColumn):
        return column.with_raw_values(values)
    if isinstance(column, TypedColumn) and column.kind == "missing" and value is not None:  # empty in a whole batch
        return replace(column, values=values, kind="number" if column.levels is None else "text")
    return replace(column, values=values)
