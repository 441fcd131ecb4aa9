"""Atomic writes, file locks, and transactional output directories that never overwrite a user's files."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

lazy import filelock

from ehrlab.core.errors import InputError, format_quoted_list

METADATA_DIRECTORY = ".ehrlab-output"  # subdirectory of an output directory, for its lock, its ledger and staged files
_LEDGER_FILE = "ledger.json"  # the SHA-256 of each file that ehrlab wrote, in the order of writing
_LOCK_TIMEOUT_SECONDS = 600
_SYNC_THREAD_COUNT = 16  # a file system commits concurrent syncs together
_RETRY_DELAYS_SECONDS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8)
Writer = Callable[[IO[bytes]], object]


class FileInUseError(InputError):
    """Another program has an output file open. Windows then refuses to rename, replace or delete it."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is open in another program, such as Excel, or may not be changed. Close it and try again."
        )


def retry_while_in_use[Output](operation: Callable[..., Output], *arguments: Any, **options: Any) -> Output:
    """Call ``operation``, and retry for about 1.5 seconds while it raises ``PermissionError``.

    Windows raises it for a file that is being replaced, or that a reader or a virus scanner has open for a moment.
    """
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            return operation(*arguments, **options)
        except PermissionError:
            time.sleep(delay_seconds)
    return operation(*arguments, **options)


def move_path(source: Path, destination: Path) -> Path:
    """Atomically rename the file or directory ``source``, replacing any file at ``destination``, which is returned."""
    return retry_while_in_use(source.replace, destination)


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_private_directory(directory: Path) -> None:
    """Create ``directory`` and any missing parents, accessible to their owner only."""
    if directory.parent != directory and not directory.parent.exists():  # on Windows, a drive may be absent
        make_private_directory(directory.parent)
    directory.mkdir(exist_ok=True, mode=0o700)


@contextmanager
def open_atomic(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open an owner-only temporary file that atomically replaces ``path`` when the context exits without an error.

    With ``durable``, it is synced to disk first, so that a power failure cannot leave a partial file.
    """
    make_private_directory(path.parent)
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=".part-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(descriptor)
        move_path(Path(temporary_path), path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def make_bytes_writer(data: bytes) -> Writer:
    return lambda file: file.write(data)


def write_json(path: Path, value: object) -> None:
    with open_atomic(path) as file:
        file.write(json.dumps(value, indent=1).encode())


@contextmanager
def acquire_lock(lock_path: Path, *, error_message: str, timeout_seconds: float = 0) -> Iterator[None]:
    """Hold an exclusive lock on ``lock_path`` against other threads and processes.

    Raise ``InputError(error_message)`` if it is not acquired within ``timeout_seconds``. The operating system releases
    the lock when its process exits, even after a crash. A file system without locks raises ``OSError``, because
    filelock's fallback, a marker file, could outlive its process.
    """
    make_private_directory(lock_path.parent)
    lock = filelock.FileLock(
        lock_path, timeout=timeout_seconds, mode=0o600, fallback_to_soft=False, preserve_lock_file=True
    )
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(error_message) from None
    except OSError as error:
        raise OSError(errno.ENOLCK, f"It cannot be locked ({error.strerror})", str(lock_path)) from None
    try:
        yield
    finally:
        lock.release()


def check_writable(directory: Path, names: Collection[str]) -> None:
    """Raise ``InputError`` if any of ``names`` in ``directory`` was not written by ehrlab, was edited or is in use."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Give a folder for the output.")
    if not (directory / METADATA_DIRECTORY).exists():
        return _reject_foreign_files(directory, names)
    with _lock_output_directory(directory):
        _reject_foreign_files(directory, names)
        for path in filter(Path.is_file, (directory / name for name in names)):
            with _detect_file_in_use(path):
                move_path(path, path)  # changes nothing, but fails on Windows if the file is open


def publish_files(directory: Path, writers: Mapping[str, Writer], *, obsolete_prefixes: tuple[str, ...] = ()) -> None:
    """Write the files in ``writers`` into ``directory`` as one transaction: all of them or, after any failure, none.

    They are staged, and one rename commits them. The old files are then removed before the new ones are moved in, so
    the two sets are never mixed. The last of ``writers`` is removed first and moved in last, so it marks a complete
    set. The first is never absent. Earlier ehrlab files whose names start with one of ``obsolete_prefixes`` are
    removed. If another program has an old file open, all are restored and ``FileInUseError`` is raised.
    """
    check_writable(directory, writers)
    staging_directory, committed_directory = (directory / METADATA_DIRECTORY / name for name in ("part", "committed"))
    with _lock_output_directory(directory):
        try:
            for name, write in writers.items():
                with open_atomic(staging_directory / "new" / name, durable=False) as file:
                    write(file)
            with ThreadPoolExecutor(_SYNC_THREAD_COUNT) as pool:
                new_hashes = list(pool.map(_sync_and_hash, (staging_directory / "new" / name for name in writers)))
            ledger = _read_ledger(directory / METADATA_DIRECTORY)
            retained_hashes = {
                name: file_hash
                for name, file_hash in ledger.items()
                if name not in writers and not name.startswith(obsolete_prefixes)
            }
            write_json(staging_directory / _LEDGER_FILE, retained_hashes | dict(zip(writers, new_hashes, strict=True)))
            _reject_foreign_files(directory, writers)  # checked again, since writing took time
            move_path(staging_directory, committed_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            _apply_commit(directory)
        except FileInUseError:
            shutil.rmtree(move_path(committed_directory, staging_directory), ignore_errors=True)
            raise


def _sync_and_hash(path: Path) -> str:
    with retry_while_in_use(path.open, "r+b") as file:  # Windows syncs only a file that is open for writing
        os.fsync(file.fileno())
    return compute_sha256(path)


def read_recorded_hashes(directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each file published in ``directory``, by path. It is empty if there is no ledger."""
    return _read_ledger(directory / METADATA_DIRECTORY)


def adopt_files(directory: Path, names: Iterable[str]) -> None:
    """Let ``publish_files`` replace ``names`` in an output ``directory`` that was copied without its ledger."""
    if not (directory / METADATA_DIRECTORY / _LEDGER_FILE).exists():
        hashes = {name: compute_sha256(directory / name) for name in names if (directory / name).is_file()}
        write_json(directory / METADATA_DIRECTORY / _LEDGER_FILE, hashes)


def recover_pending_commit(directory: Path) -> None:
    """Wait for a commit in progress in ``directory``, or finish one whose writer crashed. Call this before reading."""
    if (directory / METADATA_DIRECTORY / "committed").exists():
        with _lock_output_directory(directory):
            pass


@contextmanager
def _lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock the output ``directory``, discard uncommitted files, and finish any interrupted commit."""
    error_message = f"Another ehrlab is still writing in {directory}. Wait for it, or choose another folder."
    with acquire_lock(
        directory / METADATA_DIRECTORY / "lock", error_message=error_message, timeout_seconds=_LOCK_TIMEOUT_SECONDS
    ):
        shutil.rmtree(directory / METADATA_DIRECTORY / "part", ignore_errors=True)
        if (directory / METADATA_DIRECTORY / "committed").exists():
            _reject_foreign_files(directory, _list_pending_files(directory))
            _apply_commit(directory)
        yield


def _list_pending_files(directory: Path) -> list[str]:
    committed = directory / METADATA_DIRECTORY / "committed"
    return [name for name in _read_ledger(committed) if (committed / "new" / name).is_file()]


def _apply_commit(directory: Path) -> None:
    """Move the committed files into ``directory``. This is idempotent, and may be interrupted at any point.

    ``FileInUseError`` means that this call changed no file in ``directory``.
    """
    committed = directory / METADATA_DIRECTORY / "committed"
    if (committed / _LEDGER_FILE).exists():
        old_ledger, new_ledger, pending_names = (
            _read_ledger(directory / METADATA_DIRECTORY),
            _read_ledger(committed),
            _list_pending_files(directory),
        )
        obsolete_names = [name for name in reversed(pending_names[1:]) if (directory / name).exists()]
        obsolete_names += [
            name for name in old_ledger if name not in new_ledger and _matches_ledger(directory, name, old_ledger)
        ]
        for parent in {(directory / name).parent for name in pending_names}:
            make_private_directory(parent)
        backup_paths = {}
        try:
            for index, name in enumerate(obsolete_names):
                with _detect_file_in_use(directory / name):
                    backup_paths[name] = move_path(directory / name, committed / f"old-{index}")
            for name in pending_names[:1]:  # the only old file that is still in place
                with _detect_file_in_use(directory / name):
                    move_path(committed / "new" / name, directory / name)
        except FileInUseError:
            for name, backup_path in reversed(backup_paths.items()):
                move_path(backup_path, directory / name)
            raise
        for name in pending_names[1:]:
            move_path(committed / "new" / name, directory / name)
        move_path(committed / _LEDGER_FILE, directory / METADATA_DIRECTORY / _LEDGER_FILE)
    retry_while_in_use(shutil.rmtree, committed)


@contextmanager
def _detect_file_in_use(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise FileInUseError(path) from error


def _read_ledger(ledger_directory: Path) -> dict[str, str]:
    try:
        return dict(json.loads((ledger_directory / _LEDGER_FILE).read_bytes()))
    except FileNotFoundError:
        return {}
    except ValueError, TypeError:
        raise InputError(
            f"{ledger_directory / _LEDGER_FILE} is damaged. Choose another folder for the output."
        ) from None


def _reject_foreign_files(directory: Path, names: Iterable[str]) -> None:
    ledger = _read_ledger(directory / METADATA_DIRECTORY)

    def find_conflict(name: str) -> str | None:
        if os.path.lexists(parent := (directory / name).parent) and not (
            parent.is_dir() and _is_inside(directory, parent)
        ):
            return Path(name).parent.as_posix()
        return name if os.path.lexists(directory / name) and not _matches_ledger(directory, name, ledger) else None

    if conflicts := dict.fromkeys(filter(None, map(find_conflict, names))):
        raise InputError(
            f"{directory} holds {format_quoted_list(conflicts)}, which ehrlab did not write or which has been edited. "
            "Nothing was changed. Move it away, or choose another folder for the output."
        )


def _is_inside(directory: Path, path: Path) -> bool:
    return path.resolve().is_relative_to(directory.resolve())


def _matches_ledger(directory: Path, name: str, ledger: Mapping[str, str]) -> bool:
    """Return whether ``name`` is a file in ``directory`` with the hash recorded in ``ledger``."""
    path = directory / name
    with _detect_file_in_use(path):
        return _is_inside(directory, path) and path.is_file() and compute_sha256(path) == ledger.get(name)
