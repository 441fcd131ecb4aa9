"""Worker processes under the conditions of Windows, and their shared memory limit."""

import os
import subprocess
import sys
import threading

import psutil
import pytest

from ehrlab.core import atomic_io
from ehrlab.core.memory_limit import GB
from ehrlab.core.paths import get_home_directory
from ehrlab.dashboard.workspace import memory_reservations, worker_process
from ehrlab.dashboard.workspace.memory_reservations import Reservation, open_reservation

# On Windows, loading OpenBLAS queries standard input, which blocks while another thread reads from that pipe. The stub
# libraries block in the same way, by reading from it. The script gives up after 20 seconds.
WORKER_SCRIPT = """
import os, runpy, sys, threading, types
threading.Timer(20, os._exit, [1]).start()
def load_libraries(should_stop):
    while os.read(0, 1): pass
execute_job = lambda request: types.SimpleNamespace(request=request, pid=os.getpid())
sys.modules["ehrlab.pipeline.precompile"] = types.SimpleNamespace(precompile_kernels=load_libraries)
sys.modules["ehrlab.dashboard.workspace.worker"] = types.SimpleNamespace(execute_job=execute_job)
runpy.run_module("ehrlab.dashboard.workspace.worker_process", run_name="__main__")
"""
# On Windows, a virtual environment's python.exe starts the interpreter as its child.
LAUNCHER_SCRIPT = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]])"


@pytest.fixture
def worker(monkeypatch):
    command, start_process = [sys.executable, "-c", LAUNCHER_SCRIPT, WORKER_SCRIPT], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: start_process(command, **options))
    yield (process := worker_process.WorkerProcess())
    process.terminate()


def test_a_library_that_queries_standard_input_does_not_hang_the_worker(worker):
    assert worker.send_request({"folder": "Zoë 病院"})["request"] == {"folder": "Zoë 病院"}


def test_terminate_ends_the_interpreter_behind_a_launcher(worker):
    interpreter = psutil.Process(worker.send_request({})["pid"])
    worker.terminate()
    assert not Reservation(interpreter.pid, interpreter.create_time()).is_process_running


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no zombie processes")
def test_a_killed_descendant_counts_as_ended_before_it_is_reaped():
    with psutil.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        assert worker_process._is_running(process)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert not worker_process._is_running(process)


def write_other_reservation(monkeypatch, start_time_offset=0, **fields):
    """Reserve 6 GB of a limit of 10 GB for the parent process, and return the reservation's path."""
    monkeypatch.setenv("EHRLAB_MEMORY_GB", "10")
    monkeypatch.setattr(memory_reservations, "_POLL_SECONDS", 0.01)
    parent, path = psutil.Process(os.getppid()), get_home_directory() / "memory reservations/other.json"
    reservation = Reservation(parent.pid, parent.create_time() + start_time_offset, 6 * GB, **fields)
    atomic_io.write_json(path, vars(reservation))
    return path


def test_a_job_waits_until_its_memory_fits_beside_the_others(monkeypatch):
    other_path = write_other_reservation(monkeypatch)
    with open_reservation(threading.Timer(0.05, other_path.unlink).start) as reserve_memory:
        reserve_memory(4 * GB)
        assert other_path.exists()
        reserve_memory(5 * GB)
        assert not other_path.exists()
    assert list(other_path.parent.glob("*.json")) == []


@pytest.mark.parametrize("other", [{"is_waiting": True}, {"start_time_offset": -100}], ids=["waiting", "killed"])
def test_a_job_does_not_wait_for_one_that_cannot_finish(monkeypatch, other):
    waits, other_path = [], write_other_reservation(monkeypatch, **other)
    with open_reservation(lambda: waits.append(other_path.unlink())) as reserve_memory:
        reserve_memory(5 * GB)
    assert waits == []
