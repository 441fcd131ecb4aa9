"""The on-disk cache of parsed cohorts, keyed by a hash of their files, their reading settings and the code."""

import datetime
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from ehrlab.core import atomic_io
from ehrlab.core.hashing import VERSIONS, hash_values
from ehrlab.data.cohort import Cohort, list_data_files, read_cohort
from ehrlab.data.column_roles import find_role_columns
from ehrlab.data.readers import archives
from ehrlab.data.snapshots import read_snapshot, write_snapshot
from ehrlab.settings import DataSettings
from ehrlab.study import Study

COHORT_DIRECTORY_NAME = "cohorts"  # inside the task cache's directory
EXTERNAL_DIRECTORY_NAME = "external"  # inside that directory too: the cache of the external cohort
NON_READING_SETTINGS = {"exclude", "existing_scores", "categories"}
MIN_INPUT_BYTES = 2**20  # smaller inputs are parsed about as fast as a snapshot is loaded
MAX_COHORT_COUNT = 2  # so that the last edit can be undone without parsing
MAX_TOTAL_BYTES = 4 * 2**30  # the latest cohort is exempt, and is bounded by the memory that it was parsed in
MIN_FREE_BYTES = 2 * 2**30  # the disk space that is left for results
_IDENTIFIER_ROLES = ("identifying", "direct identifier")
_ABANDONED_FILE_SECONDS = 3600
_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{32}\.[\w-]+|\.part-\w{8}")
_READER_VERSIONS = {name: version(name) for name in ("charset-normalizer", "pint", "pyreadstat", "python-calamine")}


@dataclass(frozen=True)
class CohortCache:
    """The cached values of one cohort. A missing or corrupt entry is a miss, and a failed write is ignored."""

    directory: Path | None  # None disables the cache
    key: str = ""
    input_paths: tuple[Path, ...] = ()
    is_beside_inputs: bool = False  # if not, its directory may be passed on as results, so it must hold no names

    @classmethod
    def from_inputs(
        cls,
        cache_directory: Path | None,
        data: DataSettings,
        data_directory: Path,
        digests: Mapping[str, str] | None,
        options: Any = None,
    ) -> Self:
        """Return the cache, under ``cache_directory``, of the cohort that ``data`` reads from ``data_directory``.

        ``digests`` maps the names from ``list_data_files`` to their SHA-256. A missing one disables the cache, and
        None computes them. ``options`` is anything else that affects reading.
        """
        if cache_directory is None:
            return cls(None)
        names = list_data_files(data, data_directory)
        digests = compute_file_digests(names, data_directory) if digests is None else digests
        file_digests, paths = [digests.get(name) for name in names], tuple(data_directory / name for name in names)
        if not all(file_digests) or sum(path.stat().st_size for path in paths) < MIN_INPUT_BYTES:
            return cls(None)
        export_path = data_directory / data.patients
        table_names = archives.list_table_files(export_path) if export_path.is_dir() else []
        settings = data.model_dump(mode="json", exclude_unset=True, exclude=NON_READING_SETTINGS)
        environment = VERSIONS, _READER_VERSIONS, datetime.date.today().year  # which resolves two-digit years
        key = hash_values(environment, json.dumps(settings, sort_keys=True), options, file_digests, table_names)
        is_beside_inputs = all(path.resolve().is_relative_to(cache_directory.resolve().parent) for path in paths)
        return cls(cache_directory / COHORT_DIRECTORY_NAME, key, paths, is_beside_inputs)

    def has_entry(self, name: str = "cohort") -> bool:
        return self.directory is not None and (self.directory / f"{self.key}.{name}").exists()

    def load_or_compute[Value](self, compute: Callable[[], Value], name: str = "cohort") -> Value:
        """Return the entry ``name``. On a miss, call ``compute`` and save its result."""
        if self.directory is None:
            return compute()
        with suppress(OSError, ValueError):
            return self.read_entry(name)
        with suppress(OSError):
            atomic_io.make_private_directory(self.directory)
        modified_times = self._list_modified_times()
        value = compute()
        with suppress(OSError, TypeError):  # a value that a snapshot cannot hold is not cached
            is_unchanged = modified_times == self._list_modified_times()  # or else the key describes other files
            if is_unchanged and (self.is_beside_inputs or not _has_direct_identifiers(value)):
                self.save_entry(name, value)
        return value

    def read_entry(self, name: str) -> Any:
        """Return the entry ``name``. Raise ``OSError`` or ``ValueError`` on a miss."""
        value = read_snapshot(path := self._get_path(name))
        os.utime(path)
        return value

    def _get_path(self, name: str) -> Path:
        if self.directory is None:
            raise FileNotFoundError(f"The cache is disabled, so it has no entry {name!r}.")
        return self.directory / f"{self.key}.{name}"

    def _list_modified_times(self) -> list[int]:
        return [path.stat().st_mtime_ns for path in self.input_paths if path.exists()]

    def save_entry(self, name: str, value: Any) -> None:
        path = self._get_path(name)
        # If the study was deleted meanwhile, this raises before ``open_atomic`` can recreate its directory.
        _evict_entries(path.parent, self.key)
        with atomic_io.open_atomic(path, durable=False) as file:  # the checksum detects a partial write
            write_snapshot(value, file)
        _evict_entries(path.parent, self.key)
        if shutil.disk_usage(path.parent).free < MIN_FREE_BYTES:
            path.unlink()


def _has_direct_identifiers(value: Any) -> bool:
    """Whether ``value``, or an item of that tuple, is a cohort with a column of names, addresses or record numbers."""
    if isinstance(value, tuple):
        return any(map(_has_direct_identifiers, value))
    if not isinstance(value, Cohort):
        return False
    names = [name for name in value.patients.column_names if name != value.id_column]
    return bool(value.identifier_columns) or any(find_role_columns(role, names) for role in _IDENTIFIER_ROLES)


def read_cached_cohort(study: Study, cache_directory: Path | None, digests: Mapping[str, str] | None = None) -> Cohort:
    """Like ``read_cohort``, through the cache under ``cache_directory``. Missing ``digests`` are computed."""
    cache = CohortCache.from_inputs(cache_directory, study.data, study.directory, digests)
    cohort = cache.load_or_compute(lambda: read_cohort(study.data, study.directory))
    pa.default_memory_pool().release_unused()  # Arrow would retain the memory of the parsed files
    return cohort


def delete_obsolete_cohorts(study: Study, cache_directory: Path | None, digests: Mapping[str, str]) -> None:
    """Delete the cached patient data that ``study`` would never evict, because it caches no cohort of that kind."""
    if cache_directory is None:
        return
    is_cached = CohortCache.from_inputs(cache_directory, study.data, study.directory, digests).directory is not None
    for parent, is_used in ((cache_directory, is_cached), (cache_directory / EXTERNAL_DIRECTORY_NAME, study.external)):
        with suppress(OSError):
            for path in () if is_used else _list_entries(parent / COHORT_DIRECTORY_NAME):
                path.unlink()


def _list_entries(directory: Path) -> list[Path]:
    """List the cache's files. A directory that a caller chose as the cache may also hold their own."""
    return [path for path in directory.iterdir() if _ENTRY_NAME_PATTERN.fullmatch(path.name)]


def compute_file_digests(names: Iterable[str], directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each of ``names`` that is a file in ``directory``. Reading reports the others."""
    return {name: atomic_io.compute_sha256(directory / name) for name in names if (directory / name).is_file()}


def _evict_entries(directory: Path, current_key: str) -> None:
    """Delete abandoned temporary files, and the least recently used cohorts beyond the count and size limits."""
    stats = {path: path.stat() for path in _list_entries(directory)}
    sizes = {current_key: 0}
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime_ns):
        if not path.name.startswith("."):
            sizes[path.stem] = sizes.get(path.stem, 0) + stats[path].st_size
        elif stats[path].st_mtime < time.time() - _ABANDONED_FILE_SECONDS:
            path.unlink(missing_ok=True)
    keys = list(sizes)[:MAX_COHORT_COUNT]
    while len(keys) > 1 and sum(sizes[key] for key in keys) > MAX_TOTAL_BYTES:
        keys.pop()
    for path in stats:
        if not path.name.startswith(".") and path.stem not in keys:
            path.unlink(missing_ok=True)
