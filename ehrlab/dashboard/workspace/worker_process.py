"""Both ends of a worker process's pipes. A worker executes one request at a time, and exits with the server."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ehrlab.core.paths import PACKAGE_DIRECTORY

_PRIORITY = psutil.BELOW_NORMAL_PRIORITY_CLASS if sys.platform == "win32" else 5  # below the server's
_MAX_REUSABLE_RSS_BYTES = 2**30
_EXIT_TIMEOUT_SECONDS = 5


class WorkerProcess:
    """The server's handle on a worker process."""

    def __init__(self) -> None:
        # Standard error is discarded, since a library's warning could quote a patient's value.
        self._child = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=PACKAGE_DIRECTORY.parent,
        )

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    @property
    def is_reusable(self) -> bool:
        """Whether it is alive and small. After a large cohort, only exiting returns its memory to the system."""
        with suppress(psutil.Error):
            rss_bytes = sum(process.memory_info().rss for process in self._list_processes())
            return self.is_alive and rss_bytes < _MAX_REUSABLE_RSS_BYTES
        return False

    def _list_processes(self) -> list[psutil.Process]:
        """Return the child and its descendants. On Windows, a virtual environment's python.exe is only a launcher."""
        with suppress(psutil.Error):
            if self.is_alive:
                child = psutil.Process(self._child.pid)
                return [child, *child.children(recursive=True)]
        return []

    def send_request(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """Send ``request`` and wait for the job's final status. Return None if the process exits first."""
        assert self._child.stdin
        assert self._child.stdout
        with suppress(OSError, ValueError):
            self._child.stdin.write(json.dumps(request).encode() + b"\n")
            self._child.stdin.flush()
            return json.loads(self._child.stdout.readline())
        return None

    def terminate(self) -> None:
        """Kill the process, and wait until it has exited."""
        descendants = self._list_processes()[1:]
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while any(map(_is_running, descendants)) and time.monotonic() < deadline:
            time.sleep(0.005)  # until their files and locks are released
        self._child.kill()
        self._child.wait()
        for pipe in filter(None, (self._child.stdin, self._child.stdout)):
            with suppress(OSError):
                pipe.close()


def _is_running(process: psutil.Process) -> bool:
    """Unlike ``psutil.wait_procs``, count a zombie as ended: its parent may never reap it."""
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _serve_requests() -> None:
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    request_pipe, responses = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    # On Windows, loading OpenBLAS queries standard input, and hangs while another thread is reading from that pipe.
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), 0)
    os.dup2(2, 1)

    def read_requests() -> None:
        """Exit when the pipe closes, which it does even if the server is killed."""
        for line in request_pipe:
            requests.put(line)
        os._exit(0)

    with suppress(psutil.AccessDenied):  # the server's own priority is lower still
        psutil.Process().nice(_PRIORITY)
    threading.Thread(target=read_requests, daemon=True).start()

    # Imported only in the worker, and after the listener starts, because they take seconds to load.
    from ehrlab.dashboard.workspace.worker import execute_job
    from ehrlab.pipeline.precompile import precompile_kernels

    with suppress(Exception):  # a real job would raise the same error, and report it
        precompile_kernels(should_stop=lambda: not requests.empty())
    while True:
        print(json.dumps(vars(execute_job(json.loads(requests.get())))), file=responses, flush=True)


if __name__ == "__main__":
    _serve_requests()
