"""Read the bytes of a file in a directory, a zip or a gzip stream.

A path may continue inside a file: ``export.zip/labs.csv`` or ``book.xlsx/Sheet 1``.
"""

import gzip
import io
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa

from ehrlab.core.errors import InputError
from ehrlab.data.readers import limits

TABLE_SUFFIXES = (
    *(".csv", ".tsv", ".tab", ".txt", ".psv", ".dat", ".parquet"),
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".sas7bdat", ".xpt", ".sav", ".zsav", ".por", ".dta"),
)
_GZIP_SIGNATURE = b"\x1f\x8b"
_OFFICE_MARKER_FILES = {"[Content_Types].xml", "mimetype"}


def get_suffix(name: str) -> str:
    """Return the lower-case extension of ``name``, ignoring a final ``.gz``."""
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def get_stem(name: str) -> str:
    """Return the file name in ``name`` up to its first dot."""
    return PurePosixPath(name).name.partition(".")[0]


def split_inner_path(path: Path) -> tuple[Path, str | None]:
    """Split ``path`` into the file on disk and the path inside that file, which is None if there is none."""
    if not path.exists() and (file := next((parent for parent in path.parents if parent.is_file()), None)):
        return file, path.relative_to(file).as_posix()
    return path, None


def is_path_traversal(inner_path: str) -> bool:
    """Whether the sheet or member name ``inner_path`` is absolute or contains ``..``."""
    path = PurePath(inner_path)
    return bool(path.anchor) or ".." in path.parts


def is_archive(path: Path) -> bool:
    """Whether ``path`` is a zip other than a workbook."""
    if not path.is_file() or not zipfile.is_zipfile(path):
        return False
    with _open_zip(path) as archive:
        return not _OFFICE_MARKER_FILES & set(archive.namelist())


def list_table_files(path: Path) -> list[str]:
    """List the table files in the directory or zip at ``path``, as sorted relative paths."""
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
    else:
        with _open_zip(path) as archive:
            names = archive.namelist()
    return sorted(name for name in names if is_table_file(name))


def is_table_file(name: str) -> bool:
    """Whether ``name`` has a table's extension, and is neither hidden, a path traversal nor documentation."""
    is_hidden = any(
        component.startswith((".", "__MACOSX", "~$")) for component in name.split("/")
    ) or is_path_traversal(name)
    is_documentation = get_stem(name).lower().startswith(("readme", "licen", "changelog", "sha256"))
    return get_suffix(name) in TABLE_SUFFIXES and not is_hidden and not is_documentation


def read_file_bytes(file: Path, member: str | None = None) -> bytes:
    """Return the decompressed content of ``file``, or of its zip ``member``, within the size limits."""
    with _open_stored_file(file, member) as stored:
        limits.check_size(stored.name, stored.size, compressed_size=stored.compressed_size)
        content = stored.stream.read(stored.size + 1)
        return _decompress_gzip(content, stored.name) if content.startswith(_GZIP_SIGNATURE) else content


def iter_chunks(file: Path, member: str | None, chunk_size: int, *, skipped_bytes: int = 0) -> Generator[bytes]:
    """Like ``read_file_bytes``, but yield chunks, within the limits of a file that is read in batches.

    After each chunk, ``skipped_bytes`` of the decompressed content are skipped.
    """
    with _open_stored_file(file, member) as stored:
        limits.check_batched_size(stored.name, stored.size, compressed_size=stored.compressed_size)
        stream, size = gzip.GzipFile(fileobj=stored.stream) if stored.is_gzip else stored.stream, 0
        while chunk := stream.read(chunk_size):
            size += len(chunk)
            limits.check_batched_size(stored.name, size, compressed_size=stored.compressed_size)
            yield chunk
            if skipped_bytes:
                size = stream.seek(skipped_bytes, io.SEEK_CUR)


def get_stored_size(file: Path, member: str | None) -> tuple[int, bool]:
    """Return the size of ``file`` or of its extracted zip ``member``, and whether that content is a gzip stream."""
    with _open_stored_file(file, member) as stored:
        return stored.size, stored.is_gzip


class _StoredFile(NamedTuple):
    name: str
    stream: Any
    size: int
    compressed_size: int

    @property
    def is_gzip(self) -> bool:
        return bool(self.stream.peek(2).startswith(_GZIP_SIGNATURE))


@contextmanager
def _open_stored_file(file: Path, member: str | None) -> Iterator[_StoredFile]:
    """Open ``file`` or its zip ``member``. An error while it is opened or read becomes an ``InputError``."""
    name = PurePosixPath(member).name if member else file.name
    try:
        if member is None:
            with file.open("rb") as stream:
                yield _StoredFile(name, stream, size := file.stat().st_size, size)
        else:
            with _open_zip(file) as archive, archive.open(entry := archive.getinfo(member)) as member_stream:
                yield _StoredFile(name, member_stream, entry.file_size, entry.compress_size)
    except FileNotFoundError:
        raise InputError(f"{file} does not exist. Check the file's name and folder.") from None
    except KeyError:
        raise InputError(f'{file.name} holds no file "{member}". Check its name.') from None
    except RuntimeError:
        raise InputError(f"{file.name} has a password, or is packed in an unusual way. Unpack it first.") from None
    except OSError, EOFError, zipfile.BadZipFile, zlib.error:
        raise InputError(f"{name} cannot be opened, or is damaged. Save or copy it again.") from None


def check_decompressed_size(content: bytes, name: str) -> None:
    """Apply the size limits to a zip that a third-party library will decompress."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        limits.check_size(name, sum(entry.file_size for entry in archive.infolist()), compressed_size=len(content))


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except zipfile.BadZipFile, NotImplementedError, ValueError:
        raise InputError(f"{path.name} is a damaged zip file. Save or copy it again.") from None


def _decompress_gzip(compressed: bytes, name: str) -> bytes:
    """Decompress ``compressed``. Gzip records no reliable size, so a large stream is measured in a first pass."""
    with pa.input_stream(pa.py_buffer(compressed), compression="gzip") as stream:
        content = stream.read(limits.RATIO_EXEMPT_BYTES)
        if (size := len(content)) < limits.RATIO_EXEMPT_BYTES:
            return content
        del content
        while chunk := stream.read(2**24):
            size += len(chunk)
            limits.check_size(name, size, compressed_size=len(compressed))
    with pa.input_stream(pa.py_buffer(compressed), compression="gzip") as stream:
        return stream.read(size)
