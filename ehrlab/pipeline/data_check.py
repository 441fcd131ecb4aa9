"""The ``ehrlab check`` command: report how a study's files are read, without fitting a model."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ehrlab.audit.audit import format_findings, require_answers, run_audit
from ehrlab.core import atomic_io
from ehrlab.core.csv_export import encode_csv
from ehrlab.core.errors import format_noun_count, format_quoted_list
from ehrlab.data import pinned_settings, profiling
from ehrlab.data.cohort import Cohort
from ehrlab.data.cohort_cache import read_cached_cohort
from ehrlab.data.normalized_export import export_event_table, export_patient_table
from ehrlab.results.question_summary import format_question
from ehrlab.sampling.predictors import find_reserved_columns
from ehrlab.sampling.selection import Selection, select_sample
from ehrlab.sampling.variables import tabulate_variables
from ehrlab.study import Study
lazy from ehrlab.methods.fitting import check_sample
lazy from ehrlab.pipeline.inference.external_validation import load_external_cohort
lazy from ehrlab.pipeline.inference.training_profile import build_training_profile
lazy from ehrlab.pipeline.task_cache import CACHE_DIRECTORY_NAME

VARIABLES_FILE = "variables.csv"
_USAGE_BY_KIND = dict.fromkeys(("date", "text", "empty"), "not used") | dict.fromkeys(("list", "pair"), "split")


def check_study(
    study: Study, output_directory: Path | None = None, results_directory: Path | None = None
) -> Iterator[str]:
    """Yield the lines of the report. With ``output_directory``, also write the normalized tables and the variables.

    With ``results_directory``, the parsed cohort is shared with the runs that write there.
    """
    cache_directory = results_directory and results_directory / CACHE_DIRECTORY_NAME
    if output_directory is not None:
        atomic_io.check_writable(output_directory, ("patients.csv", "events.csv", VARIABLES_FILE))
    cohort, data = read_cached_cohort(study, cache_directory), study.data
    printed_lines = set()
    for line in _describe_inputs(cohort, study):
        printed_lines.add(line)
        yield line
    if output_directory is not None:
        normalized_tables = {
            "patients.csv": export_patient_table(cohort, data),
            "events.csv": export_event_table(cohort),
        }
        atomic_io.publish_files(
            output_directory,
            {name: atomic_io.make_bytes_writer(encode_csv(table)) for name, table in normalized_tables.items()},
        )
        yield f"Wrote patients.csv and events.csv in {output_directory}"

    if study.outcome.name:
        selection = select_sample(cohort, study)
        study = selection.study
        yield from _describe_variables(selection, output_directory)
        yield from (line for line in map(str, selection.diagnostics) if line not in printed_lines)
        for unit, steps in selection.flow.groupby("unit"):
            yield f"{unit[0].upper()}{unit[1:]}:"
            for step, count, person_count in steps[["step", "count", "people"]].itertuples(index=False):
                row_and_patient_counts = (
                    None
                    if np.isnan(person_count)
                    else f"{format_noun_count(count, 'row')}, {format_noun_count(int(person_count), 'patient')}"
                )
                yield f"  {step}: {row_and_patient_counts or format(count, ',')}"
        outcomes = selection.sample.outcomes
        yield (
            f"{'Predictions' if study.is_repeated else 'Outcome'}: {outcomes.is_case.sum():,} with the event, "
            f"{outcomes.is_control.sum():,} without, {(~outcomes.is_known).sum():,} censored before the horizon"
        )
        yield format_question(selection)
        yield from format_findings(run_audit(cohort, study, selection))
        require_answers(cohort, selection)
        for method in study.methods:
            check_sample(selection.sample, method)
        if study.external:
            yield from _describe_external_cohort(cohort, study, selection, cache_directory)


def _describe_variables(selection: Selection, output_directory: Path | None) -> Iterator[str]:
    if not selection.variables:
        return
    table = tabulate_variables(selection.sample.patient_ids, selection.variables, selection.included_mask)
    if repeated := selection.sample.repeated:
        table.insert(1, "index", repeated.index, allow_duplicates=True)
    predictor_names = {column.name for column in selection.sample.columns}
    yield "Variables:"
    for variable in selection.variables:
        usage = "predictor" if variable.name in predictor_names else "not a predictor"
        yield f"  {variable.name}: {table[variable.name].isna().mean():.0%} missing, {usage}"
    if output_directory is not None:
        atomic_io.publish_files(output_directory, {VARIABLES_FILE: atomic_io.make_bytes_writer(encode_csv(table))})
        yield f"Wrote {VARIABLES_FILE} in {output_directory}"


def _describe_external_cohort(
    cohort: Cohort, study: Study, selection: Selection, cache_directory: Path | None
) -> Iterator[str]:
    pinned_study = study.model_copy(update={"data": selection.pin_data_settings(cohort)})
    training_sample = selection.sample
    profile = build_training_profile(training_sample)
    if external_cohort := load_external_cohort(pinned_study, training_sample, profile, cache_directory):
        yield external_cohort.summary
        yield from (f"  {note}" for note in external_cohort.diagnostics)


def _describe_inputs(cohort: Cohort, study: Study) -> Iterator[str]:
    rows = f" in {format_noun_count(len(cohort.ids), 'row')}" if len(cohort.ids) > len(cohort.person_ids) else ""
    yield f"{cohort.patients.file}: {format_noun_count(len(cohort.person_ids), 'patient')}{rows}"
    reserved = find_reserved_columns(cohort, study)
    for name, kind, missing in profiling.profile_columns(cohort, study.data).itertuples(index=False):
        usage = reserved.get(name, _USAGE_BY_KIND.get(kind, "predictor"))
        yield f"  {name}: {kind}, {missing:.0%} missing, {usage}"
    yield from dict.fromkeys(
        f"{file}: " + ", ".join(f'{role} from "{name}"' for role, name in roles.items())
        for file, roles in cohort.event_roles
    )
    if len(cohort.records):
        time_range = profiling.format_record_time_range(cohort, study.data) or "without times"
        yield f"{format_noun_count(len(cohort.records), 'record')}, {time_range}"
        for domain, codes, records, absent_fraction in profiling.profile_domains(cohort).itertuples(index=False):
            counts_text = f"{format_noun_count(codes, 'code')}, {format_noun_count(records, 'record')}"
            yield f"  {domain}: {counts_text}, none for {absent_fraction:.0%} of patients"
    columns = pinned_settings.infer_column_options(cohort, study.data)
    yield from map(str, dict.fromkeys([*cohort.diagnostics, *columns.diagnostics]))
    yield from (
        f"{file}: ids not in the patient table: {format_quoted_list(sorted(ids))}"
        for file, ids in cohort.unmatched_ids.items()
    )
    yield from (f"Not readable as it stands: {problem}" for problem in columns.errors)
