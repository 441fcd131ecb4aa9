"""Execute the tasks that are not cached. The failure of one method does not stop the others."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from ehrlab.core.errors import format_failure
from ehrlab.core.memory_limit import release_free_memory
from ehrlab.core.parallel import run_parallel
from ehrlab.pipeline.task_cache import TaskCache
from ehrlab.pipeline.tasks import Task, TaskResult, run_task

FITTING_FRACTION = 0.9  # of a run's duration
_RELEASE_INTERVAL_SECONDS = 3  # between tasks; short tasks would spend their time faulting the same pages in again


@dataclass(frozen=True)
class Progress:
    done: float  # from 0 to 1
    message: str
    seconds_left: float | None = None


def execute_tasks(
    tasks: list[Task],
    cache: TaskCache,
    workers: int,
    scheduler: str | None,
    progress_callback: Callable[[Progress], None],
) -> dict[Task, TaskResult | str]:
    """Return each task's output, or the reason why its method failed on its sample."""
    for module in {task.method.training_module for task in tasks}:
        import_module(module)  # before threads start, and before its classes are deserialized
    cached_outputs = {task: cached_output for task in tasks if (cached_output := cache.load_task_output(task))}
    outputs: dict[Task, TaskResult | str] = {
        t: fit for t, fit in cached_outputs.items() if tuple(fit.predictions) == t.masks
    }
    pending_tasks = [task for task in tasks if task not in outputs]
    for task in (task for task in pending_tasks if not task.sample.repeated):
        _ = task.sample.time_series.arrays.summary  # fills the cached property once, not in each thread

    def estimate_cost(task: Task) -> int:
        return len(task.sample) * (4 if task.needs_inner_calibration else 1)

    def report_progress(fraction: float, seconds_left: float | None) -> None:
        progress_callback(
            Progress(max(fraction, 0.02), f"Fitting models: {len(outputs):,} of {len(tasks):,} done", seconds_left)
        )

    failures: dict[tuple[int, str], str] = {}
    calls = [partial(_try_task, task, cached_outputs.get(task), failures) for task in pending_tasks]
    start_time, last_report_time, completed_cost, total_cost = (
        time.monotonic(),
        0.0,
        0,
        sum(map(estimate_cost, pending_tasks)),
    )
    last_release_time = 0.0
    method_count = len({task.method.key for task in pending_tasks})
    report_progress(0 if pending_tasks else FITTING_FRACTION, None)
    with closing(run_parallel(calls, workers, scheduler)) as completions:
        for count, (task_index, output) in enumerate(completions, 1):
            task = pending_tasks[task_index]
            # Save here and not in the task: a cluster cannot reach the local disk, and a full disk is not a method's
            # failure.
            if isinstance(output, TaskResult):
                cache.save_task_output(task, output)
            outputs[task], completed_cost, elapsed = (
                output,
                completed_cost + estimate_cost(task),
                time.monotonic() - start_time,
            )
            if elapsed > last_release_time + _RELEASE_INTERVAL_SECONDS:
                last_release_time = elapsed
                release_free_memory()
            if elapsed > last_report_time + 0.1:
                fraction, last_report_time = FITTING_FRACTION * completed_cost / total_cost, elapsed
                report_progress(fraction, elapsed * (1 - fraction) / fraction if count >= method_count else None)
    return outputs


def _try_task(task: Task, cached_output: TaskResult | None, failures: dict[tuple[int, str], str]) -> TaskResult | str:
    failure_key = (id(task.sample), task.method.key)
    try:
        return failures.get(failure_key) or run_task(task, cached_output)
    except Exception as error:
        return failures.setdefault(failure_key, format_failure(error))
