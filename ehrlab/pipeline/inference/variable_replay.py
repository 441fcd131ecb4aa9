"""Apply a study's variables to other patients: check their inputs against the training profile, and recompute them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from ehrlab.core.diagnostics import Diagnostics
from ehrlab.core.errors import InputError
from ehrlab.data.cohort import Cohort
from ehrlab.data.parsing.timestamps import Timestamps
from ehrlab.data.raw_table import RawColumn, normalize_name
from ehrlab.formulas.functions import ROW_FUNCTIONS
from ehrlab.pipeline.inference.mismatches import Mismatch, find_mismatches
from ehrlab.pipeline.inference.training_profile import detect_drift
from ehrlab.results.schemas import INPUT_PREFIX
from ehrlab.sampling.age_columns import infer_age_unit
from ehrlab.sampling.predictors import AGE_COLUMN
from ehrlab.sampling.repeated_follow_up import find_age_columns
from ehrlab.sampling.repeated_rows import TIME_COLUMN
from ehrlab.sampling.sample import Sample
from ehrlab.sampling.time_series import PatientTimeSeries
from ehrlab.sampling.variables import (
    ComputedVariables,
    compute_variables,
    list_input_keys,
    list_predictor_variables,
    select_dependencies,
)
from ehrlab.settings import SECONDS_PER_UNIT
from ehrlab.settings.variables import Variable
from ehrlab.study import Study

_COLUMN_KINDS = ("number", "category", "level")


def apply_external_variables(study: Study, profile: pd.DataFrame) -> tuple[Study, pd.DataFrame]:
    """Return the study and the profile by which the second cohort is read.

    The variables that supply a column come first, and then the study's or their replacements. A column that only the
    second cohort's own formulas read may be of another type than in the study, so it is neither pinned nor checked.
    """
    if not study.external or not study.external.variables:
        return study, profile
    supplied, variables = {normalize_name(variable.name): variable for variable in study.external.variables}, []
    for variable in study.variables:
        replacement = supplied.pop(normalize_name(variable.name), variable)
        variables.append(variable.model_copy(update={"formula": replacement.formula}))
    merged = (*supplied.values(), *variables)
    unchanged = [variable for variable in variables if variable in study.variables]
    is_input = profile["kind"].str.startswith(INPUT_PREFIX)
    is_unchanged_input = _mark_inputs(profile, unchanged) & ~profile["key"].isin(supplied)
    if len(unchanged) < len(variables):  # the profile does not say which variable reads each code
        is_unchanged_input &= profile["kind"] != f"{INPUT_PREFIX}code"
    profile = profile[~is_input | is_unchanged_input]
    unpinned_keys = set(list_input_keys(study.external.variables)) - set(_drop_variables(profile, merged)["key"])
    columns = tuple(
        options.model_copy(update={"kind": None, "unit": None})
        if normalize_name(options.name) in unpinned_keys
        else options
        for options in study.data.columns
    )
    return study.model_copy(
        update={"variables": merged, "data": study.data.model_copy(update={"columns": columns})}
    ), profile


def advance_external_ages(cohort: Cohort, study: Study) -> Study:
    """Return ``study`` so that, under a repeated index, the second cohort's ages advance as the study's do.

    An age that ``external.variables`` supplies is taken as that at the origin, unless its formula already depends on
    the time of prediction.
    """
    if not (rule := study.window.repeated_index) or not study.external:
        return study
    study_keys, external_variables = set(map(normalize_name, rule.ages or ())), study.external.variables
    supplied_keys = study_keys & {normalize_name(variable.name) for variable in external_variables}
    input_keys = set(list_input_keys(external_variables)) if study_keys else set()
    ages = [name for name in rule.ages or () if cohort.patients.find(name)]
    ages += [name for name in find_age_columns(cohort, study.data) if normalize_name(name) in input_keys]
    ages = [name for name in dict.fromkeys(ages) if normalize_name(name) not in supplied_keys]
    advancing_keys = set(map(normalize_name, [*ages, TIME_COLUMN]))

    def advance_variable(variable: Variable) -> Variable:
        if normalize_name(variable.name) not in supplied_keys:
            return variable
        dependencies = select_dependencies(study.variables, [variable.name])
        if advancing_keys.intersection(list_input_keys(dependencies)) or _has_record_functions(dependencies):
            return variable
        divisor = SECONDS_PER_UNIT[infer_age_unit(variable.name, 0)] / SECONDS_PER_UNIT[study.data.time_unit]
        return variable.model_copy(update={"formula": f"({variable.formula}) + column('{TIME_COLUMN}') / {divisor!r}"})

    window = study.window.model_copy(update={"index": rule.model_copy(update={"ages": tuple(ages)})})
    return study.model_copy(update={"window": window, "variables": tuple(map(advance_variable, study.variables))})


def _has_record_functions(variables: Sequence[Variable]) -> bool:
    function_names = {name for variable in variables for name, _ in variable.parse_formula().calls}
    return not function_names <= {*ROW_FUNCTIONS, "column"}


def restrict_to_existing_scores(study: Study, profile: pd.DataFrame) -> tuple[Study, pd.DataFrame]:
    """Return the study and the profile by which new patients need only the inputs of the existing scores."""
    variables = tuple(variable.model_copy(update={"predictor": False}) for variable in study.variables)
    is_input = profile["kind"].str.startswith(INPUT_PREFIX)
    return study.model_copy(update={"methods": (), "variables": variables}), profile[is_input]


def detect_input_drift(sample: Sample, profile: pd.DataFrame, study: Study) -> Diagnostics:
    """Like ``detect_drift``, for the inputs of the variables."""
    return (
        detect_drift(sample.to_input_sample(), _select_input_profile(profile, study)) if sample.variable_inputs else []
    )


def _mark_inputs(profile: pd.DataFrame, variables: Sequence[Variable]) -> pd.Series:
    """Mark the input rows of ``profile`` that ``variables`` may read."""
    input_keys = set(list_input_keys(variables))
    input_keys |= {normalize_name(AGE_COLUMN)} if "age" in input_keys else set()
    is_code = (profile["kind"] == f"{INPUT_PREFIX}code") & _has_record_functions(variables)
    return is_code | (profile["kind"].str.startswith(INPUT_PREFIX) & profile["key"].isin(input_keys))


def _select_input_profile(profile: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Return the profile of the inputs of the predictor variables and, without methods, of the existing scores."""
    score_names = [] if study.methods else [score.column for score in study.data.existing_scores]
    names = [*list_predictor_variables(study), *score_names]
    rows = profile[_mark_inputs(profile, select_dependencies(study.variables, names))]
    return rows.assign(kind=rows["kind"].str.removeprefix(INPUT_PREFIX))


def _drop_variables(profile: pd.DataFrame, variables: tuple[Variable, ...]) -> pd.DataFrame:
    keys = [normalize_name(variable.name) for variable in variables]
    return profile[~(profile["kind"].isin(_COLUMN_KINDS) & profile["key"].isin(keys))]


def expand_profile(profile: pd.DataFrame, study: Study) -> pd.DataFrame:
    """Return the profile of what new files must hold: each variable is replaced by the inputs that it reads."""
    if not study.variables:
        return profile
    direct, inputs = _drop_variables(profile, study.variables), _select_input_profile(profile, study)
    direct = direct[~direct["kind"].str.startswith(INPUT_PREFIX)]
    return pd.concat([direct, inputs[~inputs["key"].isin(direct["key"])]], ignore_index=True)


def add_absent_inputs(cohort: Cohort, study: Study, mismatches: list[Mismatch]) -> Cohort:
    """Add an empty column for each absent input. Its mismatch then stops the scoring, unless the user allows it."""
    table, input_keys = cohort.patients, list_input_keys(study.variables)
    names = ["age" if mismatch.name == AGE_COLUMN and "age" in input_keys else mismatch.name for mismatch in mismatches]
    columns = [
        RawColumn.from_constant("", len(table), file=table.file, name=name)
        for name in dict.fromkeys(names)
        if normalize_name(name) in input_keys and not table.find(name)
    ]
    return replace(cohort, patients=replace(table, columns=(*table.columns, *columns))) if columns else cohort


def find_all_mismatches(
    sample: Sample, profile: pd.DataFrame, study: Study, replayed: tuple[Variable, ...]
) -> Iterator[Mismatch]:
    """Like ``find_mismatches``, but check the inputs of each ``replayed`` variable in place of its values."""
    unchanged = tuple(variable for variable in study.variables if variable in replayed)
    yield from find_mismatches(sample, _drop_variables(profile, unchanged))
    if sample.variable_inputs:
        yield from find_mismatches(sample.to_input_sample(), _select_input_profile(profile, study))


def compute_available_variables(
    cohort: Cohort, study: Study, index: Timestamps | None, time_series: PatientTimeSeries, diagnostics: Diagnostics
) -> ComputedVariables:
    """Compute the predictors, and each other variable whose inputs ``cohort`` has, since no model requires those."""

    def compute_subset(names: list[str], diagnostics: Diagnostics) -> ComputedVariables:
        subset = study.model_copy(update={"variables": select_dependencies(study.variables, names)})
        return compute_variables(cohort, subset, index, time_series, diagnostics, replayed=study.variables)

    names = list_predictor_variables(study)
    rule_columns = (rule.column for rule in (*study.cohort.include, *study.cohort.exclude) if rule.column)
    for name in (*(score.column for score in study.data.existing_scores), *rule_columns):
        with suppress(InputError):
            compute_subset([name], [])
            names.append(name)
    return compute_subset(names, diagnostics)
