"""Read a large delimited or Parquet file in batches, keeping only the selected rows and the requested columns."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from itertools import batched, chain
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from ehrlab.core import memory_limit
from ehrlab.core.arrays import Bools
from ehrlab.core.errors import InputError
from ehrlab.data.raw_table import RawColumn, RawTable, normalize_name
from ehrlab.data.readers import archives, delimited, delimited_stream, dispatch, limits
from ehrlab.data.readers.cleaning import normalize_unicode
from ehrlab.data.readers.parquet import ParquetStream

LARGE_TABLE_BYTES = 2**27  # by ``estimate_table_bytes``
BATCH_BYTES = 2**26  # of the requested columns
PREVIEW_ROW_COUNT = 50_000
# The first and last rows are always kept, so that ``clean_table`` finds the same labels and footers as in a whole file.
HEAD_ROW_COUNT, TAIL_ROW_COUNT = 1_100, 100
_TYPICAL_COMPRESSION_RATIO = 8
_MAX_PENDING_TABLES = 2  # awaiting encoding; every second table is an empty head
_PARSING_BYTES_PER_ROW = 45  # the peak memory of building the records, in addition to the encoded columns
_INDEX_BYTES = 4  # of a dictionary-encoded cell
# A count of the selected rows parses one excerpt from each stride of a delimited file.
_STRIDES_PER_BLOCK, _STRIDE_TO_EXCERPT_RATIO, _EXCERPTS_PER_TABLE = 4, 32, 256
_SAMPLING_MARGIN = 1.1  # so that sampling error does not refuse a selection that fits


class BatchStream(Protocol):
    column_names: list[str]

    def estimate_row_count(self, text_bytes: int) -> float: ...
    def iter_batches(self) -> Generator[pa.Table]: ...
    def convert_column(self, index: int, column: pa.ChunkedArray) -> RawColumn: ...
    def build_table(self, columns: tuple[RawColumn, ...]) -> RawTable: ...


class RowSelector(Protocol):
    """Selects the rows of one table. It sees each row at most once after ``reset_state``, which a copy also needs."""

    @property
    def key_names(self) -> Collection[str]:
        """The normalized names of the columns that ``select_rows`` reads."""

    def select_rows(self, keys: RawTable) -> Bools: ...
    def reset_state(self) -> None: ...


@dataclass
class MemoryBudget:
    """The memory that the selected rows of all of a cohort's tables will need."""

    used_bytes: int = 0

    def reserve_rows(self, table: pa.Table, file: str) -> None:
        """Raise ``InputError`` if the dictionary-encoded ``table`` does not fit."""
        self.used_bytes += table.nbytes + _PARSING_BYTES_PER_ROW * len(table)
        _check_memory(self.used_bytes, file)


def _check_memory(byte_count: float, file: str) -> None:
    if byte_count > (limit_bytes := memory_limit.get_memory_limit()):
        raise InputError(
            f"{file}: the cohort's records need more than the {limit_bytes / memory_limit.GB:,.1f} GB of memory here. "
            "Select fewer patients with a filter on the patient table (data.filter), or use a computer with more "
            "memory."
        )


def estimate_table_bytes(path: Path) -> int:
    """Estimate the size of the table at ``path`` as plain text. Return 0 if it cannot be read in batches."""
    with suppress(InputError):  # ``read_table`` reports it
        location = dispatch.locate_table(path)
        if (file_format := dispatch.detect_stream_format(location)) is not None:
            size, is_gzip = archives.get_stored_size(location.file, location.member)
            return size * (_TYPICAL_COMPRESSION_RATIO if is_gzip or file_format == "parquet" else 1)
    return 0


def is_large_table(path: Path) -> bool:
    return estimate_table_bytes(path) > LARGE_TABLE_BYTES


def read_preview(path: Path, requested_columns: Collection[str] | None = None) -> RawTable:
    """Like ``read_table``, but return only the first rows of a large table."""
    if not is_large_table(path):
        return dispatch.read_table(path, requested_columns)

    def read_head(stream: BatchStream) -> RawTable:
        tables: list[pa.Table] = []
        with closing(stream.iter_batches()) as batches:
            for table in batches:
                tables.append(table)
                if sum(map(len, tables)) >= PREVIEW_ROW_COUNT or sum(each.nbytes for each in tables) >= BATCH_BYTES:
                    break
        return _build_table(stream, [_encode_columns(pa.concat_tables(tables).slice(0, PREVIEW_ROW_COUNT))])

    return replace(_read_stream(path, requested_columns, read_head), is_preview=True)


def read_selected_rows(
    path: Path,
    requested_columns: Collection[str] | None,
    selector: RowSelector,
    budget: MemoryBudget,
    *,
    translate_bytes: Callable[[bytes], bytes] | None = None,
) -> RawTable:
    """Read the rows of a table that ``selector`` selects.

    Parameters
    ----------
    path, requested_columns
        As in ``read_table``.
    selector
        It only saves memory: other rows may be returned, and a format that cannot be streamed is read whole.
    budget
        Is charged for the selected rows. If those so far predict that it will be exceeded, a quick count over the whole
        file decides, since the cohort's rows may be concentrated at its start.
    translate_bytes
        A byte-wise substitution that is applied to delimited text before it is parsed.
    """
    if not (text_bytes := estimate_table_bytes(path)):
        return dispatch.read_table(path, requested_columns)
    initial_bytes = budget.used_bytes

    def read_rows(stream: BatchStream) -> RawTable:
        selector.reset_state()
        budget.used_bytes, tables = initial_bytes, []
        min_row_bytes = _PARSING_BYTES_PER_ROW + _INDEX_BYTES * len(stream.column_names)
        max_row_count = (memory_limit.get_memory_limit() - initial_bytes) / min_row_bytes
        read_count, selected_count, is_counted = 0, 0, False
        pending: deque[Future[pa.Table]] = deque()  # encoding takes as long as parsing, so it has its own thread

        def collect_encoded(max_pending_count: int) -> None:
            while len(pending) > max_pending_count:
                tables.append(pending.popleft().result())
                budget.reserve_rows(tables[-1], path.name)

        with closing(stream.iter_batches()) as batches, ThreadPoolExecutor(1) as encoder:
            for batch, is_exempt in _merge_batches(batches):
                table = batch if is_exempt else _filter_rows(batch, stream, selector)
                pending.append(encoder.submit(_encode_columns, table))
                collect_encoded(_MAX_PENDING_TABLES)
                if is_exempt or is_counted:
                    continue
                read_count, selected_count = read_count + len(batch), selected_count + len(table)
                if is_counted := selected_count * stream.estimate_row_count(text_bytes) > max_row_count * read_count:
                    with closing(_iter_running_counts(path, stream, copy(selector))) as counts:
                        for count in counts:
                            _check_memory(initial_bytes + count * min_row_bytes / _SAMPLING_MARGIN, path.name)
            collect_encoded(0)
        return _build_table(stream, tables)

    return _read_stream(path, requested_columns, read_rows, translate_bytes)


def _filter_rows(table: pa.Table, stream: BatchStream, selector: RowSelector) -> pa.Table:
    keys = tuple(
        normalize_unicode(stream.convert_column(index, _encode_column(table[index])))
        for index, name in enumerate(stream.column_names)
        if len(table) and normalize_name(name) in selector.key_names
    )
    if not keys or (row_mask := selector.select_rows(RawTable(keys[0].file, keys, ""))).all():
        return table
    return table.filter(row_mask)


def _iter_running_counts(path: Path, stream: BatchStream, selector: RowSelector) -> Generator[int]:
    """Yield estimates of the number of selected rows up to successive positions in the file. No row is retained."""
    selector.reset_state()
    count, location = 0, dispatch.locate_table(path)
    if not isinstance(stream, delimited_stream.DelimitedStream):
        stream = _open_parquet_stream(location, selector.key_names or [normalize_name(stream.column_names[0])])
        for table in stream.iter_batches():
            yield (count := count + len(_filter_rows(table, stream, selector)))
        return
    stride_bytes = delimited_stream.BLOCK_BYTES // _STRIDES_PER_BLOCK
    excerpt_bytes = stride_bytes // _STRIDE_TO_EXCERPT_RATIO
    excerpts = archives.iter_chunks(
        location.file, location.member, excerpt_bytes, skipped_bytes=stride_bytes - excerpt_bytes
    )
    for tables in batched(map(stream.parse_excerpt, excerpts), _EXCERPTS_PER_TABLE, strict=False):
        count += _STRIDE_TO_EXCERPT_RATIO * len(_filter_rows(pa.concat_tables(tables), stream, selector))
        yield count


def _open_parquet_stream(location: dispatch.TableLocation, requested_columns: Collection[str] | None) -> ParquetStream:
    is_plain_file = not location.member and not archives.get_stored_size(location.file, None)[1]
    source = location.file if is_plain_file else archives.read_file_bytes(location.file, location.member)
    return ParquetStream(source, location.name, requested_columns)


def _read_stream(
    path: Path,
    requested_columns: Collection[str] | None,
    consume: Callable[[BatchStream], RawTable],
    translate_bytes: Callable[[bytes], bytes] | None = None,
) -> RawTable:
    location = dispatch.locate_table(path)
    limits.check_batched_size(location.name, archives.get_stored_size(location.file, location.member)[0])
    if dispatch.detect_stream_format(location) == "parquet":
        return consume(_open_parquet_stream(location, requested_columns))

    @contextmanager
    def open_text(encoding: str | None) -> Iterator[BatchStream]:
        with closing(archives.iter_chunks(location.file, location.member, delimited_stream.BLOCK_BYTES)) as chunks:
            translated = map(translate_bytes, chunks) if translate_bytes else chunks
            yield delimited_stream.DelimitedStream(translated, location.name, requested_columns, encoding)

    for encoding in (None, "cp1252"):  # the first byte that is not UTF-8 may follow the head
        with suppress(UnicodeError), open_text(encoding) as stream:
            return consume(stream)
    raise delimited.make_encoding_error(location.name)


def _merge_batches(batches: Iterator[pa.Table]) -> Iterator[tuple[pa.Table, bool]]:
    """Yield tables of about ``BATCH_BYTES``, each with whether it belongs to the head or the tail of the file."""
    pending: list[pa.Table] = []
    pending_bytes, head_row_count = 0, HEAD_ROW_COUNT
    for batch in chain(batches, [None]):
        if batch is not None:
            pending.append(batch)
            if (pending_bytes := pending_bytes + batch.nbytes) < BATCH_BYTES:
                continue
        table = pa.concat_tables(pending)
        tail_start = max(0, len(table) - TAIL_ROW_COUNT)
        head_end = min(head_row_count, tail_start)
        yield table.slice(0, head_end), True
        yield table.slice(head_end, tail_start - head_end), False
        pending, pending_bytes, head_row_count = [table.slice(tail_start)], 0, head_row_count - head_end
    yield pending[0], True


def _encode_columns(table: pa.Table) -> pa.Table:
    return pa.table(list(map(_encode_column, table.columns)), names=table.column_names)


def _encode_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Dictionary-encode ``column`` with only the values that it holds."""
    if not pa.types.is_dictionary(column.type):
        return pa.chunked_array([column.combine_chunks().dictionary_encode()])
    # Each batch of a Parquet file carries the dictionary of its whole row group.
    chunks = [(chunk.indices.dictionary_encode(), chunk.dictionary) for chunk in column.chunks]
    return pa.chunked_array(
        [pa.DictionaryArray.from_arrays(used.indices, values.take(used.dictionary)) for used, values in chunks],
        pa.dictionary(pa.int32(), column.type.value_type),
    )


def _build_table(stream: BatchStream, tables: list[pa.Table]) -> RawTable:
    """Merge the encoded ``tables``, and empty that list so that each column's chunks are freed once it is merged."""
    chunked_columns = pa.concat_tables(tables).columns
    tables.clear()
    columns = []
    for index in range(len(chunked_columns)):
        columns.append(stream.convert_column(index, chunked_columns.pop(0)))
        pa.default_memory_pool().release_unused()
    return stream.build_table(tuple(columns))
