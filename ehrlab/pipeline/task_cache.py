"""The on-disk cache of fitted tasks and bootstrap draws, keyed by a hash of their data, settings and code."""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from ehrlab import storage
from ehrlab.core.hashing import VERSIONS, hash_values
from ehrlab.disk_cache import DiskCache
from ehrlab.methods.calibration import RiskModel
from ehrlab.pipeline.tasks import Task, TaskResult

CACHE_DIRECTORY_NAME = "kept-folds"  # inside the output directory
_MODELS_POINTER_FILE = "published.npz"  # holds the relative path of the result's models directory
# Bootstrap draws have a fixed size, and a cost that grows with the predictions. A small sample's are not worth storing.
_MAX_OUTPUT_BYTES_PER_INPUT_BYTE = 3


@dataclass
class TaskCache(DiskCache):
    """The cache of a run, which stores each task's output and model as separate entries."""

    _sample_fingerprints: dict[int, str] = field(default_factory=dict)
    _keys: dict[Task, str] = field(default_factory=dict)
    # By id, each model that was loaded or saved, and its entry's name. The reference keeps the id unique.
    _model_entries: dict[int, tuple[RiskModel, str]] = field(default_factory=dict)

    def compute_key(self, task: Task) -> str:
        """Return a hash of everything that the fit depends on. That excludes the method's label and list position."""
        if id(task.sample) not in self._sample_fingerprints:
            self._sample_fingerprints[id(task.sample)] = hash_values(task.sample)
        if task not in self._keys:
            outcome, method = task.study.outcome, task.method.model_dump(exclude={"label"})
            settings = [method, task.study.validation.seed, outcome.prevalence, outcome.has_absolute_risks]
            split = [task.split_index, task.needs_inner_calibration, task.test_mask, task.explained_mask]
            self._keys[task] = hash_values(VERSIONS, self._sample_fingerprints[id(task.sample)], settings, split)
        return self._keys[task]

    def get_model_file_name(self, task: Task) -> str:
        """Return the file name of the task's model, both in the cache and in a result."""
        return f"{self.compute_key(task)}-model.npz"

    def load_task_output(self, task: Task) -> TaskResult | None:
        """Return the cached output of ``task``, or None on a cache miss."""
        if self.directory is None or (task_output := self.load_entry(f"{self.compute_key(task)}.npz")) is None:
            return None
        if not task.keeps_model:
            return task_output
        model = self.load_entry(name := self.get_model_file_name(task))
        if model is None and (models_directory := self.load_entry(_MODELS_POINTER_FILE)):
            model = self.load_entry(name := f"{models_directory}/{name}")
        if model is None:
            return None
        self._model_entries[id(model)] = model, name
        return replace(task_output, model=model)

    def save_task_output(self, task: Task, task_output: TaskResult) -> None:
        if self.directory is not None:
            if task.keeps_model and (model := task_output.model):
                self.save_entry(name := self.get_model_file_name(task), model)
                self._model_entries[id(model)] = model, name
            self.save_entry(f"{self.compute_key(task)}.npz", replace(task_output, model=None))

    def write_model(self, model: RiskModel, file: IO[bytes]) -> None:
        """Like ``storage.save``, but copy the entry of a ``model`` that this cache has loaded or saved."""
        if self.directory is not None and id(model) in self._model_entries:
            with suppress(FileNotFoundError), (self.directory / self._model_entries[id(model)][1]).open("rb") as entry:
                return shutil.copyfileobj(entry, file)
        storage.save(model, file)

    def compute_cached[Key, Value](
        self, compute: Callable[..., Mapping[Key, Value]], entries: Mapping[Key, Any], *shared: Any, **options: Any
    ) -> dict[Key, Value]:
        """Return ``compute(entries, *shared, **options)``, calling it only on the entries that are not cached.

        An entry's value must not depend on the other entries, on its key, or on the option ``workers``.
        """
        if self.directory is None:
            return dict(compute(entries, *shared, **options))
        name = f"{hash_values(VERSIONS, compute.__qualname__, shared, options | {'workers': None})}.npz"
        fingerprints, cached = {key: hash_values(entry) for key, entry in entries.items()}, self.load_entry(name) or {}
        if uncached := {key: entry for key, entry in entries.items() if fingerprints[key] not in cached}:
            cached |= {fingerprints[key]: value for key, value in compute(uncached, *shared, **options).items()}
            values = {digest: cached[digest] for digest in fingerprints.values()}
            if _count_array_bytes(values) <= _MAX_OUTPUT_BYTES_PER_INPUT_BYTE * _count_array_bytes(entries):
                self.save_entry(name, values)
        return {key: cached[digest] for key, digest in fingerprints.items()}

    def evict_unused_entries(self, models_directory: Path | None) -> None:
        """Delete the entries that this run did not use, and the models that ``models_directory`` already holds."""
        if self.directory is not None and models_directory is not None:
            path, start = models_directory.resolve(), self.directory.resolve()
            # On Windows, no relative path leads to another drive.
            pointer = Path(os.path.relpath(path, start) if path.anchor == start.anchor else path)
            self.save_entry(_MODELS_POINTER_FILE, pointer.as_posix())
        self.delete_unused_entries(models_directory)


def _count_array_bytes(value: Any) -> int:
    """Return the total size of the arrays in ``value``, which may be nested containers."""
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_count_array_bytes, value.values() if isinstance(value, Mapping) else value))
    return value.nbytes if isinstance(value, np.ndarray) else 0


lock_task_cache = TaskCache.open_locked
