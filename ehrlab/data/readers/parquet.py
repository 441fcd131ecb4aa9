"""Read Parquet, and convert typed Arrow columns to the text that a clean CSV would hold."""

from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from ehrlab.core.diagnostics import DiagnosticType
from ehrlab.core.errors import InputError
from ehrlab.data.errors import make_empty_table_error
from ehrlab.data.raw_table import RawColumn, RawTable, normalize_name
from ehrlab.data.readers import limits
from ehrlab.data.readers.cleaning import clean_table

# From this magnitude a float may have lost digits, so it is written with an exponent, which id parsing rejects.
MAX_EXACT_INTEGER = 1e15
BATCH_ROW_COUNT = 2**20
_MAX_BATCH_CELLS = 2**23
# Metadata that a database extract writes: a text column holds formatted numbers; how the rows were selected.
NUMBER_FIELD_KEY, ORIGIN_KEY = b"ehrlab.number", b"ehrlab.origin"
TABLE_ORIGIN = DiagnosticType("table-origin", "{file}: {origin}")
NESTED_COLUMNS = DiagnosticType(
    "nested-columns", "{file}: columns that hold lists, bytes or durations ignored: {columns:list}."
)


class ParquetStream:
    """The ``requested_columns`` of a Parquet file, given as its path or its content."""

    def __init__(self, source: Path | bytes, file: str, requested_columns: Collection[str] | None) -> None:
        self._source, self._file = source, file
        with self._open_file() as parquet:
            self._schema, self._metadata = parquet.schema_arrow, parquet.metadata
        fields = [field for field in self._schema if not field.name.startswith("__index_level_")]
        fields = [field for field in fields if normalize_name(field.name) in (requested_columns or ())] or fields
        self._fields = [field for field in fields if _is_supported_type(field.type)]
        self._unsupported_names = [field.name for field in fields if not _is_supported_type(field.type)]
        self.column_names = [field.name for field in self._fields]
        limits.check_shape(file, row_count=0, column_count=len(self._fields))

    def read_whole(self) -> RawTable:
        limits.check_shape(self._file, row_count=self._metadata.num_rows, column_count=len(self.column_names))
        limits.check_size(self._file, self._count_bytes())
        with self._open_file(self.column_names) as parquet:
            chunked_columns = (parquet.read([name]).column(0) for name in self.column_names)
            columns = tuple(self.convert_column(index, column) for index, column in enumerate(chunked_columns))
        return self.build_table(columns)

    def estimate_row_count(self, text_bytes: int) -> float:
        return self._metadata.num_rows

    def iter_batches(self) -> Generator[pa.Table]:
        limits.check_batched_size(self._file, self._count_bytes())
        if not self._metadata.num_rows or not self.column_names:
            raise make_empty_table_error(self._file)
        row_count = max(1, min(BATCH_ROW_COUNT, _MAX_BATCH_CELLS // len(self.column_names)))
        with self._open_file(self.column_names) as parquet:
            for batch in parquet.iter_batches(row_count, columns=self.column_names, use_threads=False):
                yield pa.table(batch)

    def convert_column(self, index: int, column: pa.ChunkedArray) -> RawColumn:
        cells = convert_arrow_column(self._file, self.column_names[index], column)
        is_number = NUMBER_FIELD_KEY in (self._fields[index].metadata or {})
        return replace(cells, text_numbers=()) if is_number else cells

    def build_table(self, columns: tuple[RawColumn, ...]) -> RawTable:
        diagnostics = []
        if self._unsupported_names:
            diagnostics.append(NESTED_COLUMNS(file=self._file, columns=self._unsupported_names))
        if origin := (self._schema.metadata or {}).get(ORIGIN_KEY):
            diagnostics.append(TABLE_ORIGIN(file=self._file, origin=origin[:2000].decode(errors="replace")))
        return clean_table(RawTable(self._file, columns, ""), diagnostics)

    def _count_bytes(self) -> int:
        return sum(self._metadata.row_group(index).total_byte_size for index in range(self._metadata.num_row_groups))

    @contextmanager
    def _open_file(self, encoded_names: list[str] | None = None) -> Iterator[pq.ParquetFile]:
        """Strings in ``encoded_names`` stay dictionary-encoded, or a long value would be copied for each row."""
        source = pa.BufferReader(self._source) if isinstance(self._source, bytes) else self._source
        try:
            with pq.ParquetFile(source, read_dictionary=encoded_names, pre_buffer=False) as parquet:
                yield parquet
        except pa.ArrowException, OSError:
            raise InputError(f"{self._file} is a damaged Parquet file. Save or copy it again.") from None


def convert_arrow_column(file: str, name: str, column: pa.ChunkedArray) -> RawColumn:
    if pa.types.is_null(getattr(column.type, "value_type", column.type)):
        column = column.cast(pa.string())
    encoded = column.dictionary_encode().unify_dictionaries().combine_chunks()
    values = pa.concat_arrays([_format_arrow_values(encoded.dictionary), pa.array([""], pa.string())])
    codes = encoded.indices.cast(pa.int32()).fill_null(len(values) - 1).to_numpy()
    cells = RawColumn(file, " ".join(name.split()), codes, values).replace_values(values).take(slice(None))
    is_text = pa.types.is_string(encoded.dictionary.type) or pa.types.is_large_string(encoded.dictionary.type)
    return cells.with_text_cells(cells.values) if is_text else cells


def _is_supported_type(data_type: pa.DataType) -> bool:
    unsupported_predicates = (
        pa.types.is_nested,
        pa.types.is_binary,
        pa.types.is_large_binary,
        pa.types.is_fixed_size_binary,
    )
    return not any(predicate(data_type) for predicate in (*unsupported_predicates, pa.types.is_duration))


def _format_arrow_values(values: pa.Array) -> pa.StringArray:
    texts = values.cast(pa.string())
    if pa.types.is_floating(values.type):
        doubles = values.cast(pa.float64())
        limit = MAX_EXACT_INTEGER if values.type == pa.float64() else 2**24
        is_integer = pc.and_(pc.equal(pc.floor(doubles), doubles), pc.less(pc.abs(doubles), limit))
        integer_texts = pc.if_else(is_integer, doubles, 0.0).cast(pa.int64()).cast(pa.string())
        texts = pc.if_else(pc.is_nan(doubles), "", pc.if_else(is_integer, integer_texts, texts))
    elif pa.types.is_decimal(values.type) or pa.types.is_temporal(values.type):
        texts = pc.replace_substring_regex(texts, r"\.0+($|[Z+-])", r"\1")
    return pc.utf8_trim_whitespace(texts).fill_null("")
