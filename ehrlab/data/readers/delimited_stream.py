"""Stream delimited text through Arrow's CSV reader, with the repairs that ``delimited`` applies to a whole file."""

import codecs
import csv
import io
import threading
from collections.abc import Collection, Generator, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, override

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ehrlab.core.diagnostics import Diagnostics
from ehrlab.data.errors import make_empty_table_error
from ehrlab.data.raw_table import RawColumn, RawTable
from ehrlab.data.readers import delimited, limits
from ehrlab.data.readers.header_detection import HEAD_CHARACTERS

BLOCK_BYTES = 2**22  # exceeds the longest permitted cell; Arrow reads 32 blocks ahead


class DelimitedStream:
    """One pass over the ``chunks`` of a delimited file.

    The encoding is detected from the head unless ``encoding`` is given, so iteration may raise ``UnicodeError``.
    """

    def __init__(
        self, chunks: Iterator[bytes], file: str, requested_columns: Collection[str] | None, encoding: str | None
    ) -> None:
        head = b""
        while len(head) < HEAD_CHARACTERS and (chunk := next(chunks, b"")):
            head += chunk
        self.encoding = encoding or _detect_encoding(head, file)
        chunks = _convert_chunks_to_utf8(chain([head], chunks), self.encoding)
        head = next(chunks).removeprefix(codecs.BOM_UTF8)
        self._layout, body_offset, self._diagnostics = delimited.read_header(head, file, self.encoding)
        self._lines_per_byte = head.count(b"\n") / len(head)
        self._chunks: Iterator[bytes] = chain([head[body_offset:]], chunks)
        if delimited.has_space_before_quote(head, body_offset, self._layout):
            self._chunks = (
                delimited.remove_spaces_before_quotes(rows, self._layout) for rows in _align_to_rows(self._chunks)
            )
        self._file, self._indices = file, delimited.select_column_indices(self._layout, requested_columns)
        self.column_names = [self._layout.header[index] for index in self._indices]
        self._invalid_row_count = self._skipped_count = self._ragged_count = 0
        self._repaired_rows: list[tuple[int, list[str]]] = []  # each follows that many well-formed rows
        self._handler_error: Exception | None = None
        self._arrow_names = [str(index) for index in range(len(self._layout.header))]
        self._schema = pa.schema([(str(index), pa.string()) for index in self._indices])

    def estimate_row_count(self, text_bytes: int) -> float:
        return text_bytes * self._lines_per_byte

    def parse_excerpt(self, excerpt: bytes) -> pa.Table:
        """Return the complete, well-formed rows in ``excerpt``, which may start and end anywhere in the file."""
        lines = excerpt.decode(self.encoding, "ignore").partition("\n")[2].rpartition("\n")[0]
        with suppress(pa.ArrowInvalid):
            return pyarrow.csv.read_csv(
                pa.BufferReader(lines.encode()),
                pyarrow.csv.ReadOptions(column_names=self._arrow_names, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self._layout.separator, invalid_row_handler=lambda _: "skip"),
                pyarrow.csv.ConvertOptions(column_types=self._schema, include_columns=self._schema.names),
            )
        return self._schema.empty_table()

    def iter_batches(self) -> Generator[pa.Table]:
        """Yield the rows in file order, with a string column for each of ``column_names``."""
        names, schema = self._arrow_names, self._schema
        # The leading row makes a body without rows readable. It is removed below.
        leading_row = ('""' + self._layout.separator * (len(names) - 1) + "\n").encode()
        source, reader, row_count = _ChunkReader(chain([leading_row], self._chunks)), None, 0
        try:
            reader = pyarrow.csv.open_csv(
                io.BufferedReader(source),
                pyarrow.csv.ReadOptions(column_names=names, block_size=BLOCK_BYTES, use_threads=False),
                pyarrow.csv.ParseOptions(
                    delimiter=self._layout.separator,
                    newlines_in_values=True,
                    invalid_row_handler=self._handle_invalid_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=schema, include_columns=schema.names, check_utf8=False),
            )
            for batch in chain(reader, [pa.RecordBatch.from_pylist([], schema)]):
                yield self._insert_repaired_rows(pa.table(batch), row_count).slice(row_count == 0)
                row_count += len(batch)
        except pa.ArrowInvalid:
            raise self._handler_error or limits.make_cell_length_error(self._file) from None
        finally:
            source.stop_reading()
            with suppress(Exception):  # drain the read-ahead thread, which must not outlive the interpreter
                for _ in reader or ():
                    pass

    def convert_column(self, index: int, column: pa.ChunkedArray) -> RawColumn:
        return delimited.build_column(self._file, self.column_names[index], column)

    def build_table(self, columns: tuple[RawColumn, ...]) -> RawTable:
        if not len(columns[0].codes) and not self._skipped_count:
            raise make_empty_table_error(self._file)
        diagnostics: Diagnostics = [*self._diagnostics]
        for diagnostic_type, count in (
            (delimited.TITLE_ROWS, self._layout.title_row_count),
            (delimited.RAGGED_ROWS, self._ragged_count),
            (delimited.SKIPPED_LINES, self._skipped_count),
        ):
            diagnostics += [diagnostic_type(file=self._file, count=count)] if count else []
        return delimited.build_table(columns, self._layout, self._file, diagnostics)

    def _handle_invalid_row(self, row: pyarrow.csv.InvalidRow) -> str:
        self._invalid_row_count += 1
        try:
            cells = next(csv.reader(io.StringIO(row.text, newline=""), delimiter=self._layout.separator), [])
            cells = delimited.repair_row(cells, self._layout, self._file)
        except csv.Error:
            return "error"
        except Exception as error:  # Arrow discards an exception that its handler raises
            self._handler_error = error
            return "error"
        if len(cells) == len(self._layout.header):
            self._ragged_count += 1
            self._repaired_rows.append((row.number - self._invalid_row_count, cells))
        else:
            self._skipped_count += bool(row.text.strip())
        return "skip"

    def _insert_repaired_rows(self, table: pa.Table, preceding_row_count: int) -> pa.Table:
        end = preceding_row_count + len(table)
        if not (rows := [row for row in self._repaired_rows if row[0] <= end]):
            return table
        del self._repaired_rows[: len(rows)]
        repaired = pa.table([[cells[index] for _, cells in rows] for index in self._indices], table.schema)
        positions = np.array([position for position, _ in rows]) - preceding_row_count
        order = np.insert(np.arange(len(table)), positions, len(table) + np.arange(len(rows)))
        return pa.concat_tables([table, repaired]).take(order)


class _ChunkReader(io.RawIOBase):
    """A file over ``chunks``. Arrow reads it on another thread."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._remainder, self._lock = filter(None, chunks), memoryview(b""), threading.Lock()

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Any) -> int:
        with self._lock:
            remainder = self._remainder or memoryview(next(self._chunks, b""))
            size = min(len(buffer), len(remainder))
            buffer[:size], self._remainder = remainder[:size], remainder[size:]
            return size

    def stop_reading(self) -> None:
        """Wait for a read in progress, and make every later one report the end of the file."""
        with self._lock:
            self._chunks, self._remainder = filter(None, ()), memoryview(b"")


def _detect_encoding(head: bytes, file: str) -> str:
    """Detect the encoding from the whole lines of ``head``, which may end inside a multibyte character."""
    end = head.rfind(b"\n") + 1 or len(head)
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return delimited.convert_to_utf8(head[: end + end % 2 * is_utf16], file)[1]


def _convert_chunks_to_utf8(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    """Yield ``chunks`` in UTF-8 and without NUL characters."""
    decoder = codecs.getincrementaldecoder(encoding)()
    for chunk in chunks:
        is_unchanged = encoding != "utf_16" and not decoder.getstate()[0] and chunk.isascii()
        yield (chunk if is_unchanged else decoder.decode(chunk).encode()).replace(b"\0", b"")
    yield decoder.decode(b"", final=True).encode()


def _align_to_rows(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the same bytes in chunks that end at a line break outside quotes."""
    pending = b""
    for chunk in chunks:
        pending += chunk
        end = pending.rfind(b"\n") + 1
        if pending.count(b'"', 0, end) % 2:
            end = pending.rfind(b"\n", 0, pending.rfind(b'"', 0, end)) + 1
        if end and pending.count(b'"', 0, end) % 2 == 0:
            yield pending[:end]
            pending = pending[end:]
        elif len(pending) > 8 * BLOCK_BYTES:  # an unbalanced quote
            yield pending
            pending = b""
    yield pending
