"""Execute a job request. Its results become visible only when the project's latest.json names them."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from ehrlab.approaches.comparison import compare
from ehrlab.approaches.stability import stability
from ehrlab.core import atomic_io
from ehrlab.core.errors import format_failure
from ehrlab.dashboard.workspace.jobs import RUN_SETTINGS_FILE, JobStatus, write_job_status
from ehrlab.dashboard.workspace.memory_reservations import open_reservation
from ehrlab.dashboard.workspace.projects import LATEST_RUN_FILE, TASK_CACHE_DIRECTORY, Project
from ehrlab.pipeline.run import Progress, run
from ehrlab.settings.approaches import Comparison, CoxSimulation, PsDFSimulation, Stability
from ehrlab.simulate import psdf, repeated_measures
from ehrlab.study import Study

_MIN_FRACTION_FOR_ESTIMATE = 0.05  # completed fraction below which the estimate of the remaining time is too noisy
_READ_BYTES_PER_FILE_BYTE = 3  # reserved until the cohort has been read, and a run's memory can be estimated


def execute_job(request: dict[str, Any]) -> JobStatus:
    """Run ``request``, record its progress and results in the project's directory, and return its final status."""
    project, run_name = Project(Path(request["folder"])), str(time.time_ns())
    run_directory = project.directory / "runs" / run_name

    def report_progress(progress: Progress) -> None:
        ends_at = None if progress.seconds_left is None else time.time() + progress.seconds_left
        write_job_status(project, JobStatus("running", progress.message, progress.done, ends_at))

    def report_waiting() -> None:
        report_progress(Progress(0, "Waiting for memory that other runs are using."))

    uploads_directory = Path(request.get("uploads", project.uploads_directory))
    options: dict[str, Any] = {
        "cache": uploads_directory.parent / TASK_CACHE_DIRECTORY,  # a subproject shares its parent's parsed cohort
        "scheduler": request.get("scheduler"),
    }
    try:
        with open_reservation(report_waiting) as reserve_memory:
            reserve_memory(
                _READ_BYTES_PER_FILE_BYTE * sum(path.stat().st_size for path in uploads_directory.rglob("*"))
            )
            if request.get("kind", "study") != "study":
                _save_tables(_run_experiment(request, report_progress, options), run_directory)
            else:
                study = Study.from_settings(request["settings"], directory=project.uploads_directory)
                # The pages build the report on demand, so that it includes later decisions.
                run(
                    study,
                    out=run_directory,
                    report=False,
                    progress=report_progress,
                    reserve_memory=reserve_memory,
                    **options,
                )
                atomic_io.write_json(project.directory / RUN_SETTINGS_FILE, request["settings"])
        atomic_io.write_json(
            project.directory / LATEST_RUN_FILE, {"name": run_name, "fingerprint": request["fingerprint"]}
        )
        final_status, obsolete_directories = (
            JobStatus("done", done=1),
            [path for path in run_directory.parent.iterdir() if path != run_directory],
        )
    except Exception as error:
        final_status, obsolete_directories = (
            JobStatus("failed", format_failure(error).replace(f"{project.directory}{os.sep}", "")),
            [run_directory],
        )
    for directory in obsolete_directories:
        shutil.rmtree(directory, ignore_errors=True)
    write_job_status(project, final_status)
    return final_status


def _run_experiment(
    request: dict[str, Any], progress_callback: Callable[[Progress], None], options: dict[str, Any]
) -> dict[str, pd.DataFrame]:
    kind, settings = request["kind"], request["settings"]
    message = "Fitting models" if "study" in request else "Simulating"
    first_report: tuple[float, float] | None = None  # its time and fraction, which includes the cached tasks

    def report_fraction(completed_fraction: float) -> None:
        nonlocal first_report
        start_time, start_fraction = first_report = first_report or (time.monotonic(), completed_fraction)
        seconds_left = None
        if (new_fraction := completed_fraction - start_fraction) > _MIN_FRACTION_FOR_ESTIMATE:
            seconds_left = (time.monotonic() - start_time) * (1 - completed_fraction) / new_fraction
        progress_callback(Progress(completed_fraction, message, seconds_left))

    options = options | {"progress": report_fraction}
    if kind == "simulation":
        return {"simulation": psdf.simulate(PsDFSimulation(**settings), **options)}
    if kind == "cox-simulation":
        return {"simulation": repeated_measures.simulate(CoxSimulation(**settings), **options)}
    study = Study.from_settings(request["study"], directory=request["uploads"])
    if kind == "comparison":
        return {"comparison": compare(study, Comparison(**settings), **options)}
    return vars(stability(study, Stability(**settings), **options))


def _save_tables(tables: dict[str, pd.DataFrame], directory: Path) -> None:
    for name, table in tables.items():
        with atomic_io.open_atomic(directory / f"{name}.parquet") as file:
            table.to_parquet(file)
