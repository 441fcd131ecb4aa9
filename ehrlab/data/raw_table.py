"""``RawTable`` and ``RawColumn``: a file's cells as dictionary-encoded text, before type inference."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import batched
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrlab.core.arrays import Bools, Ints, Texts, count_codes
from ehrlab.core.diagnostics import Diagnostic
from ehrlab.core.errors import format_quoted_list
from ehrlab.data.errors import MissingColumnError
from ehrlab.data.shared_scans import MAX_SHARED_COLUMN_BYTES, MAX_SHARED_COLUMNS, ScannedValues, concatenate_values
from ehrlab.settings.data import ColumnParseOptions

MISSING_TOKENS = (
    *("", "na", "n/a", "n.a.", "nan", "nat", "null", "(null)", "<na>", "\\n", "unknown", "missing"),
    *(".", "-", "--", "–", "—", "?", "#n/a", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!"),
)
BOOLEAN_TOKENS = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}
# For use inside a regex character class. The Unicode letter class takes milliseconds to compile on every call.
LETTER_RANGES = r"a-zA-Zµ\x{d8}-\x{24f}\x{c0}-\x{d6}\x{370}-\x{6ff}\x{3040}-\x{d7a3}"
_DEFAULT_OPTIONS = ColumnParseOptions(name="")


@lru_cache(maxsize=16_384)
def normalize_name(name: str) -> str:
    """Return a lookup key for ``name`` that ignores letter case, and treats spaces and underscores alike."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


@lru_cache(maxsize=256)
def _build_lookup_options(candidates: tuple[str, ...]) -> pc.SetLookupOptions:
    return pc.SetLookupOptions(pa.array(candidates, pa.string()))


@dataclass(frozen=True)
class RawColumn:
    """A dictionary-encoded text column, in which row ``i`` holds ``values[codes[i]]``.

    Parsing operates on the distinct ``values``, and masks have one element for each unless their name says ``row``.
    """

    file: str
    name: str
    codes: Ints
    values: pa.StringArray
    options: ColumnParseOptions = _DEFAULT_OPTIONS  # the study's parse options for this column
    original: RawColumn | None = None  # the same rows before any value was blanked or replaced
    stored_numbers: RawColumn | None = None  # the same rows as numbers, if the file's format made them dates
    epoch: str | None = None  # the date of serial number 0, if the file does not count as Excel does by default
    parent_name: str | None = None  # the list or pair column that this one was split from
    text_numbers: tuple[str, ...] = ()  # values such as "32.500" that a typed format stores as text, in lower case

    @property
    def is_split(self) -> bool:
        """Whether the cells hold lists or pairs."""
        return self.options.split in ("list", "pair")

    alias: str = ""  # a second name that ``RawTable.find`` accepts

    @property
    def location(self) -> str:
        """The file and column name, for messages."""
        return f'{self.file}, column "{self.name}"'

    @property
    def texts(self) -> Texts:
        """The distinct ``values`` as a numpy object array."""
        return self.values.to_numpy(zero_copy_only=False)

    @property
    def row_texts(self) -> Texts:
        """The text of each row."""
        return self.texts[self.codes]

    @cached_property
    def counts(self) -> Ints:
        """The number of rows that hold each distinct value."""
        return count_codes(self.codes, len(self.values))

    def match_regex(self, pattern: str) -> Bools:
        """Mask the distinct values that contain a match of the regular expression ``pattern``."""
        return self.compute_scan(pattern, pc.match_substring_regex, pattern).to_numpy(zero_copy_only=False)

    def compute_scan(self, cache_key: Hashable, compute: Callable[..., Any], *args: Any) -> Any:
        """Return this column's slice of ``ScannedValues.compute_scan``, which may cover other columns too."""
        scanned, value_range = self._scanned_range
        return scanned.compute_scan(cache_key, compute, *args)[value_range]

    @cached_property
    def _scanned_range(self) -> tuple[ScannedValues, slice]:
        return ScannedValues(self.values), slice(None)

    def get_cached(self, cache_key: str, compute: Callable[..., Any], *args: Any) -> Any:
        """Return ``compute(values, *args)``, memoized under ``cache_key``.

        Many steps repeat the same scan, on up to thousands of columns.
        """
        if cache_key not in self._cache:
            self._cache[cache_key] = compute(self.values, *args)
        return self._cache[cache_key]

    @cached_property
    def _cache(self) -> dict[str, Any]:
        return {}

    def is_in(self, candidates: tuple[str, ...]) -> Bools:
        """Mask the distinct values whose lower-case form is in ``candidates``."""
        options, scanned = _build_lookup_options(candidates), self._scanned_range[0]
        mask = self.compute_scan(candidates, lambda _: pc.is_in(scanned.lowercase_values, options=options))
        return mask.to_numpy(zero_copy_only=False)

    @cached_property
    def missing_mask(self) -> Bools:
        """A mask of the distinct values that are in ``MISSING_TOKENS``."""
        # In a column with grades such as + and ++, a dash is a negative result.
        is_graded = self.is_in(("+", "++", "+++", "1+", "2+", "3+")).any()
        return self.is_in(tuple(token for token in MISSING_TOKENS if not (is_graded and token == "-")))

    @property
    def filled_row_mask(self) -> Bools:
        """A mask of the rows that are not missing."""
        return ~self.missing_mask[self.codes]

    def replace_values(self, texts: pa.Array | Sequence[str] | Texts) -> Self:
        """Return a copy with ``texts[i]`` in place of distinct value ``i``. Values that become equal are merged."""
        encoded = (texts if isinstance(texts, pa.Array) else pa.array(texts, pa.string())).dictionary_encode()
        has_duplicates = len(encoded.dictionary) < len(self.values)
        codes = encoded.indices.to_numpy()[self.codes] if has_duplicates else self.codes
        return replace(self, codes=codes, values=encoded.dictionary)

    def clear_values(self, mask: Bools | Sequence[bool]) -> Self:
        """Return a copy in which the distinct values in ``mask`` are empty strings."""
        return self.replace_values(pc.if_else(pa.array(mask, pa.bool_()), "", self.values))

    def clear_rows(self, row_mask: Bools) -> Self:
        """Return a copy in which the rows in ``row_mask`` are empty strings."""
        values = pa.concat_arrays([self.values, pa.array([""], self.values.type)])
        codes = np.where(row_mask, np.int32(len(self.values)), self.codes)
        return replace(self, codes=codes, values=values).replace_values(values).take(slice(None))

    def with_text_cells(self, texts: pa.Array) -> Self:
        """Return a copy whose ``text_numbers`` are the ``texts`` in which a point could be a thousands mark."""
        numbers = texts.filter(pc.match_substring_regex(texts, r"^\D{0,3}\d{1,3}\.\d{3}(\D.{0,20})?$"))
        return replace(self, text_numbers=tuple(pc.utf8_lower(numbers).to_pylist()))

    def mark_missing(self, mask: Bools) -> Self:
        """Like ``clear_values``, but retain the unmodified column as ``original``."""
        return replace(self.clear_values(mask), original=self.original or self) if mask.any() else self

    def with_options(self, options: ColumnParseOptions) -> Self:
        """Return a copy with other ``options``. It shares the cache, whose keys include any option that affects
        them."""
        cells = replace(self, options=options)
        vars(cells).update(_cache=self._cache, _scanned_range=self._scanned_range)
        return cells

    def take(self, row_selector: Ints | Bools | slice) -> Self:
        codes = self.codes[row_selector]
        used_mask = count_codes(codes, len(self.values)) > 0
        codes, original = (
            (np.cumsum(used_mask, dtype=np.int32) - 1)[codes],
            self.original and self.original.take(row_selector),
        )
        stored_numbers = self.stored_numbers and self.stored_numbers.take(row_selector)
        return replace(
            self, codes=codes, values=self.values.filter(used_mask), stored_numbers=stored_numbers, original=original
        )

    def factorize_normalized(self, *, match_case: bool = False) -> tuple[Ints, list[str]]:
        """Encode the distinct values so that those which differ only in letter case and whitespace share a code.

        Return each value's code, assigned in alphabetical order, and the most frequent spelling of each code.
        """
        texts = self.texts
        keys = np.array([normalize_text(text, match_case=match_case) for text in texts], dtype=object)
        distinct_keys, key_codes = np.unique(keys, return_inverse=True)
        by_ascending_count = sorted(zip(self.counts.tolist(), texts, key_codes.tolist(), strict=True))
        spelling_by_code = {code: text for _, text, code in by_ascending_count}
        return key_codes, [spelling_by_code[code] for code in range(len(distinct_keys))]

    @classmethod
    def from_texts(cls, texts: Sequence[str] | Texts, *, file: str, name: str) -> Self:
        encoded = pa.array(texts, pa.string()).dictionary_encode()
        return cls(file, name, encoded.indices.to_numpy(), encoded.dictionary)

    @classmethod
    def from_constant(cls, text: str, row_count: int, *, file: str, name: str) -> Self:
        return cls(file, name, np.zeros(row_count, np.int32), pa.array([text], pa.string()))


def normalize_text(text: str, *, match_case: bool | None = False) -> str:
    """Collapse the whitespace in ``text``, and fold its letter case unless ``match_case``."""
    collapsed = " ".join(text.split())
    return collapsed if match_case else collapsed.casefold()


@dataclass(frozen=True)
class OmittedRows:
    """The ids whose rows were skipped while a table was read in batches, and the number of rows of each."""

    texts: Texts  # as the file spells them
    ids: Texts  # normalized
    counts: Ints

    def take(self, id_mask: Bools) -> Self:
        return type(self)(self.texts[id_mask], self.ids[id_mask], self.counts[id_mask])


@dataclass(frozen=True)
class RawTable:
    """The columns of one file or sheet, and the diagnostics from reading it."""

    file: str
    columns: tuple[RawColumn, ...]
    separator: str  # "" for formats with a native numeric type
    diagnostics: tuple[Diagnostic, ...] = ()
    sheet: str | None = None  # set only if the file has several sheets
    omitted_rows: OmittedRows | None = None
    is_preview: bool = False  # whether these are only the first rows of a large file

    def __post_init__(self) -> None:
        """Let the short columns share their scans."""
        unshared = (cells for cells in self.columns if not cells._scanned_range[0].is_shared)
        short = (cells for cells in unshared if cells.values.get_total_buffer_size() <= MAX_SHARED_COLUMN_BYTES)
        for group in batched(short, MAX_SHARED_COLUMNS, strict=False):
            ranges = concatenate_values([cells.values for cells in group])
            for cells, scanned_range in zip(group, ranges, strict=True):
                vars(cells)["_scanned_range"] = scanned_range

    def __len__(self) -> int:
        return len(self.columns[0].codes)

    @property
    def column_names(self) -> list[str]:
        return [cells.name for cells in self.columns]

    def find(self, name: str) -> RawColumn | None:
        """Return the column whose normalized name matches ``name``, or None."""
        return self._columns_by_name.get(normalize_name(name))

    @cached_property
    def cache(self) -> dict[str, Any]:
        """For the results of scans over all columns, which would be quadratic if each column repeated them."""
        return {}

    @cached_property
    def _columns_by_name(self) -> dict[str, RawColumn]:
        by_alias = {normalize_name(cells.alias): cells for cells in self.columns if cells.alias}
        return by_alias | {normalize_name(cells.name): cells for cells in self.columns}

    def get_column(self, name: str, *, role: str, setting: str) -> RawColumn:
        """Like ``find``, but raise ``MissingColumnError``, whose message quotes ``role`` and ``setting``."""
        cells = self.find(name)
        if cells is None:
            raise MissingColumnError(
                f'{self.file} has no column "{name}" for {role}. Its columns are '
                f"{format_quoted_list(self.column_names, max_items=20)}.",
                f"Choose one of them ({setting}).",
            )
        return cells

    def take(self, row_selector: Ints | Bools) -> Self:
        return replace(self, columns=tuple(cells.take(row_selector) for cells in self.columns))
