"""The memory available to a run: physical memory, or less inside a container or a cluster job."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
lazy import pyarrow as pa

from ehrlab.core.errors import InputError

GB = 2**30
MEMORY_LIMIT_VARIABLE = "EHRLAB_MEMORY_GB"
_ROOT = Path("/")


def get_memory_limit() -> float:
    """Return the limit in bytes: ``EHRLAB_MEMORY_GB``, or else the least of physical memory, ulimit and cgroup
    limits."""
    if configured := os.environ.get(MEMORY_LIMIT_VARIABLE):
        with suppress(ValueError):
            if float(configured) > 0:
                return float(configured) * GB
        raise InputError(
            f'{MEMORY_LIMIT_VARIABLE} is "{configured}". Set it to a number of gigabytes, such as 16, or remove it.'
        )
    address_space_limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else 0  # from ulimit -v
    return min(
        limit_bytes
        for limit_bytes in (psutil.virtual_memory().total, address_space_limit, *_iter_cgroup_limits())
        if limit_bytes > 0
    )


def _iter_cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and all its ancestors, under cgroup v1 or v2."""
    cgroup_file = _ROOT / "proc/self/cgroup"
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (process_group := Path(path.lstrip("/")), *process_group.parents):
                with suppress(OSError, ValueError):  # an unlimited cgroup contains "max"
                    yield int((_ROOT / "sys/fs/cgroup" / controllers / group / name).read_text())


def release_free_memory() -> None:
    """Return freed memory to the system. Each thread and library has its own heap, which the others cannot reuse."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":  # which otherwise keeps every free page below a live allocation
        ctypes.CDLL(None).malloc_trim(0)
