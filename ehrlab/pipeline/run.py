"""Run a study: read the cohort, select the sample, fit each fold, and build the result."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from joblib import cpu_count

from ehrlab.audit.audit import require_answers, require_audit_passed, run_audit
from ehrlab.core import atomic_io
from ehrlab.core.arrays import Ints
from ehrlab.core.errors import InputError
from ehrlab.core.memory_limit import release_free_memory
from ehrlab.core.parallel import check_scheduler, limit_native_threads
from ehrlab.data.cohort import list_study_files
from ehrlab.data.cohort_cache import compute_file_digests, delete_obsolete_cohorts, read_cached_cohort
from ehrlab.data.parsing.conventions import select_applied_changes
from ehrlab.pipeline import populations, result_writer
from ehrlab.pipeline.characteristics import build_characteristic_tables
from ehrlab.pipeline.deciding import merge_earlier_decisions
from ehrlab.pipeline.executor import FITTING_FRACTION, Progress, execute_tasks
from ehrlab.pipeline.inference.external_validation import load_external_cohort, validate_externally
from ehrlab.pipeline.inference.model_updating import update_models
from ehrlab.pipeline.inference.training_profile import build_training_profile
from ehrlab.pipeline.populations import Population
from ehrlab.pipeline.resource_estimation import Workload, check_file_sizes, estimate_within_memory_limit
from ehrlab.pipeline.result_builder import build_result
from ehrlab.pipeline.run_recording import build_run_record, classify_follow_up_end
from ehrlab.pipeline.task_cache import CACHE_DIRECTORY_NAME, lock_task_cache
from ehrlab.results import schemas
from ehrlab.results.result import Result
from ehrlab.sampling.existing_scores import check_score_horizons
from ehrlab.sampling.repeated_rows import convert_counts
from ehrlab.sampling.selection import select_sample
from ehrlab.study import FULL_POPULATION, Study

__all__ = ["Progress", "run"]


def run(
    study: Study,
    *,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    folds: Ints | None = None,
    cache: Path | None = None,
    report: bool = True,
    progress: Callable[[Progress], None] = lambda _: None,
    reserve_memory: Callable[[float], None] = lambda _: None,
) -> Result:
    """Run a study and return its result. The numbers depend on neither ``workers`` nor ``scheduler``.

    Parameters
    ----------
    study
        The study to run.
    out
        The output directory. By default, no result files are written.
    workers
        The number of threads, by default one per CPU. Fewer are used if memory is short.
    scheduler
        The address of a Dask scheduler, on whose cluster the folds are fitted.
    folds
        Each patient's fold, in the order of their ids as text. It replaces the study's own folds.
    cache
        The directory of the task cache, by default inside ``out``. A later run parses and fits only what is not cached.
    report
        Whether to write report.html in ``out``.
    progress
        A callback that receives ``Progress`` updates.
    reserve_memory
        A callback that receives the estimated peak memory in bytes before any fit. It may block until that is free.

    Returns
    -------
    Result

    Raises
    ------
    InputError
        If the study or its files are invalid, the leakage audit stops the run, or every method fails.
    """
    if not study.primary_methods:
        raise InputError(
            'The study lists no methods. Add one, such as [[methods]] with name = "cox", or an existing score to '
            "validate (data.existing_scores)."
        )
    check_score_horizons(study.data.existing_scores, study.horizon, study.data.time_unit)
    output_directory = None if out is None else Path(out)
    if output_directory is not None:
        atomic_io.check_writable(output_directory, result_writer.FIXED_FILES)
        cache = cache or output_directory / CACHE_DIRECTORY_NAME
    check_file_sizes(study)
    check_scheduler(scheduler)
    progress(Progress(0, "Reading the files"))
    digests = compute_file_digests(list_study_files(study), study.directory)
    cohort = read_cached_cohort(study, cache, digests)
    selection = select_sample(cohort, study, requires_scores=not study.methods)
    study, findings = selection.study, run_audit(cohort, selection.study, selection)
    require_answers(cohort, selection, findings)
    full_population, subpopulations = (
        populations.build_population(cohort, selection, folds),
        populations.build_subpopulations(cohort, study),
    )
    workers = workers or cpu_count()
    estimate = estimate_within_memory_limit(
        study, Workload.from_selection(cohort, full_population.selection, study), 0 if scheduler else workers
    )
    require_audit_passed(findings, study)
    reserve_memory(estimate.memory_bytes)
    row_noun = "row" if len(cohort.ids) > len(cohort.person_ids) else "patient"
    row_diagnostics = [convert_counts(diagnostic, row_noun) for diagnostic in full_population.selection.diagnostics]
    diagnostics = select_applied_changes([*cohort.diagnostics, *row_diagnostics], study)
    pinned_study = study.model_copy(update={"data": selection.pin_data_settings(cohort)})
    follow_up_end = classify_follow_up_end(cohort, selection)
    del cohort
    release_free_memory()
    training = build_training_profile(full_population.selection.sample)
    external_cohort = load_external_cohort(pinned_study, full_population.selection.sample, training, cache)
    inputs = {Path(file).as_posix(): digest for file, digest in digests.items()}

    with lock_task_cache(cache) as task_cache, limit_native_threads():
        tasks = [
            task
            for population in (full_population, *subpopulations.values())
            if isinstance(population, Population)
            for task in (*population.tasks, *population.first_index_tasks)
        ]
        task_outputs = execute_tasks(tasks, task_cache, estimate.thread_count, scheduler, progress)
        release_free_memory()
        progress(Progress(FITTING_FRACTION, "Working out the intervals"))
        result = build_result(full_population, task_outputs, task_cache, workers)

        def try_build_result(population: Population | str) -> tuple[Population, Result] | str:
            try:
                return (
                    population
                    if isinstance(population, str)
                    else (population, build_result(population, task_outputs, task_cache, workers))
                )
            except InputError as error:
                return str(error)

        subpopulation_results = {name: try_build_result(population) for name, population in subpopulations.items()}
        external_tables = validate_externally(result, full_population.selection, external_cohort, workers)
        update_tables = update_models(result, (external_cohort or full_population).selection, workers)
        details = (
            dict(result.details)
            | {schemas.AUDIT: findings, schemas.TRAINING: training, **external_tables, **update_tables}
            | build_characteristic_tables(selection, external_cohort.selection if external_cohort else None)
            | (
                populations.compare_populations({FULL_POPULATION: (full_population, result)} | subpopulation_results)
                if subpopulations
                else {}
            )
        )
        diagnostics_by_method = {"": diagnostics} | {
            key: [convert_counts(diagnostic, row_noun) for diagnostic in items]
            for key, items in result.diagnostics.items()
        }
        result = replace(result, study=pinned_study, details=details, diagnostics=diagnostics_by_method, inputs=inputs)
        record = build_run_record(
            result, full_population, task_outputs, follow_up_end, has_custom_folds=folds is not None
        )
        result = replace(result, record=record)
        result.validate_tables()
        if output_directory is not None:
            release_free_memory()
            progress(Progress(0.97, "Saving the results"))
            result = merge_earlier_decisions(result, output_directory)
            model_names = {
                (task.method.key, task.name): task_cache.get_model_file_name(task) for task in full_population.tasks
            }
            result_writer.write_result(
                result, output_directory, model_names, report=report, write_model=task_cache.write_model
            )
        delete_obsolete_cohorts(study, cache, digests)
        task_cache.evict_unused_entries(
            None if output_directory is None else output_directory / result_writer.MODELS_DIRECTORY_NAME
        )
    return result
