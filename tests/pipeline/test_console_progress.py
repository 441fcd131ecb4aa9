import os
import sys

import pytest

from ehrlab.pipeline.console_progress import show_progress
from ehrlab.pipeline.executor import Progress


def report_every_percent():
    with show_progress() as report_progress:
        report_progress(Progress(0, "Reading"))
        for percent in range(2, 100):
            report_progress(Progress((percent + 0.5) / 100, "Fitting", 120))


def test_a_pipe_gets_one_plain_line_for_each_tenth(capsys):
    report_every_percent()
    expected = "".join(f"{percent}% Fitting, about 2 minutes left\n" for percent in (2, *range(10, 100, 10)))
    assert capsys.readouterr() == ("", expected)


def test_a_terminal_gets_a_bar_that_is_redrawn_and_then_erased(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    report_every_percent()
    text = capsys.readouterr().err
    assert f" 50% |{'█' * 10:20}| Fitting, about 2 minutes left" in text
    assert "\n" not in text
    assert text.split("\r")[-2].isspace()


@pytest.mark.skipif(os.name != "posix", reason="Needs a pseudo-terminal.")
def test_a_terminal_without_a_size_gets_the_bar(monkeypatch):
    controller, terminal = os.openpty()
    with os.fdopen(controller, "rb", 0) as output, os.fdopen(terminal, "w", encoding="utf-8") as stream:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            with show_progress() as report_progress:
                report_progress(Progress(0.5, "Fitting"))
        print("END", file=stream, flush=True)
        assert b"| Fitting" in output.readline()
