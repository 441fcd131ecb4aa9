"""Show a run's progress on standard error: a bar on a terminal, and plain lines in a log or a pipe."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm

from ehrlab.core.jit import on_first_compile
from ehrlab.pipeline.executor import Progress
from ehrlab.pipeline.resource_estimation import format_duration

_LINE_STEP_PERCENT = 10


def _get_size_options() -> dict[str, Any]:
    """A pseudo-terminal, as in a container, may report a size of zero, at which tqdm would draw nothing."""
    with suppress(OSError):
        if all(os.get_terminal_size(sys.stderr.fileno())):
            return {"dynamic_ncols": True}
    return {"ncols": 79, "nrows": 24}


@contextmanager
def show_progress() -> Iterator[Callable[[Progress], None]]:
    """Yield the ``progress`` callback of a run. The bar is erased on exit, also after an error."""
    is_terminal, printed_step = sys.stderr.isatty(), -1
    bar_options = {"bar_format": "{percentage:3.0f}% |{bar:20}| {desc}", "leave": False, **_get_size_options()}

    def report_progress(progress: Progress) -> None:
        nonlocal printed_step
        text, percent = progress.message, int(100 * progress.done)
        if progress.seconds_left is not None:
            text += f", about {format_duration(progress.seconds_left)} left"
        if is_terminal:
            bar.n = percent
            bar.set_description_str(text)
        # Nothing is printed at 0%, so that an error in the input is the only message.
        elif progress.done and percent // _LINE_STEP_PERCENT > printed_step:
            printed_step = percent // _LINE_STEP_PERCENT
            print(f"{percent}% {text}", file=sys.stderr, flush=True)

    with (
        tqdm(total=100, disable=not is_terminal, **bar_options) as bar,
        on_first_compile(lambda: tqdm.write("Compiling, which only a first run has to do.", file=sys.stderr)),
    ):
        yield report_progress
