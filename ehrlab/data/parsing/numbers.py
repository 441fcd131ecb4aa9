"""Parse numbers with either decimal mark, thousands marks, bounds such as <0.01, and units."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrlab.core.arrays import Bools, Floats, Texts
from ehrlab.core.errors import format_quoted_list
from ehrlab.data import column_roles
from ehrlab.data.errors import AmbiguousFormatError
from ehrlab.data.raw_table import LETTER_RANGES, RawColumn, RawTable

_RANGE_FLAG_PATTERN = r"HH?|LL|(?i:high|low)|[*!↑↓]+|\((?:HH?|LL?|(?i:high|low))\)"
_UNIT_PATTERNS = (
    # A unit follows a space or contains a symbol, so that "3a" and "1st" are not numbers with units.
    rf"\s*[%°].*?|\s*[{LETTER_RANGES}][{LETTER_RANGES}\d^*]*/[{LETTER_RANGES}].*?|\s+[{LETTER_RANGES}/][{LETTER_RANGES}\d/^*.²³]*",
    rf"\s+[x×]?\s?10(?:[\^*eE]\d+|[³⁶⁹]|¹²)/[{LETTER_RANGES}]+\d?|\s*[$€£]|\s+mm\s[hH]g|kg|lbs?|cm|mg|m[lL]|mm[hH]g",
)
_NUMBER_PATTERN = (
    r"^(?P<bound>[<>≤≥]?=?)\s*[$€£]?\s*(?P<digits>[-+]?[.,]?\d(?:[\d.,]|[ '’]\d{3})*(?:[eE][-+]?\d+)?)"
    # An out-of-range flag is not a unit. A single L could be liters, so it is parsed as a unit.
    rf"(?:\s*(?:{_RANGE_FLAG_PATTERN})|(?P<unit>{'|'.join(_UNIT_PATTERNS)})(?:\s+(?:L|{_RANGE_FLAG_PATTERN}))?)?$"
)
_EXPONENT_PATTERN = r"(?:[eE][-+]?\d+)?$"
_DECIMAL_POINT_PATTERN = r"^[-+]?(?:\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d*)?" + _EXPONENT_PATTERN
_DECIMAL_COMMA_PATTERN = r"^[-+]?(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?" + _EXPONENT_PATTERN
_MIN_MAJORITY_RATIO = 10


@dataclass(frozen=True)
class ParsedNumbers:
    """The parsed number of each distinct value of a column. ``value`` is NaN where it is not a number."""

    value: Floats
    unit: Texts
    is_bound: Bools
    decimal_mark: str | None  # "point" or "comma", if any value has a mark
    thousands_example: str | None  # an ambiguous value such as 1,234, if its mark was read as a thousands mark


@dataclass(frozen=True)
class _NumberTokens:
    """Each distinct value split into digits, unit and bound, and whether it is valid with each decimal mark."""

    digits: pa.StringArray
    unit: Texts
    is_bound: Bools
    is_valid_with_point: Bools
    is_valid_with_comma: Bools
    _source: tuple[_NumberTokens, slice] | None = None  # the tokens that these are a slice of
    _matches: dict[str, Bools] = field(default_factory=dict)

    def __getitem__(self, value_range: slice) -> _NumberTokens:
        arrays = (self.digits, self.unit, self.is_bound, self.is_valid_with_point, self.is_valid_with_comma)
        digits, unit, is_bound, with_point, with_comma = (array[value_range] for array in arrays)
        return _NumberTokens(digits, unit, is_bound, with_point, with_comma, (self, value_range))

    def match_digits(self, pattern: str) -> Bools:
        """Mask the ``digits`` that contain ``pattern``. Several steps parse each column, so the result is memoized."""
        if self._source:
            return self._source[0].match_digits(pattern)[self._source[1]]
        if pattern not in self._matches:
            self._matches[pattern] = _match_pattern(self.digits, pattern)
        return self._matches[pattern]

    def convert_digits(self, uses_comma: Bools) -> Floats:
        """Return the numbers, with a decimal comma where ``uses_comma``, and else a decimal point."""
        if not uses_comma.any():
            return self._point_values
        swapped = pc.replace_substring(pc.replace_substring(self.digits, ".", ""), ",", ".")
        canonical = pc.if_else(uses_comma, swapped, pc.replace_substring(self.digits, ",", ""))
        return _cast_valid(canonical, self.is_valid_with_point | self.is_valid_with_comma)

    @cached_property
    def _point_values(self) -> Floats:
        if self._source:
            return self._source[0]._point_values[self._source[1]]
        return _cast_valid(pc.replace_substring(self.digits, ",", ""), self.is_valid_with_point)

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark that the unambiguous values use by a ratio above ``_MIN_MAJORITY_RATIO``, or None."""
        point_count, comma_count = (
            (self.is_valid_with_point & ~self.is_valid_with_comma).sum(),
            (self.is_valid_with_comma & ~self.is_valid_with_point).sum(),
        )
        if point_count > _MIN_MAJORITY_RATIO * comma_count:
            return "point"
        return "comma" if comma_count > _MIN_MAJORITY_RATIO * point_count else None


def _cast_valid(canonical: pa.StringArray, is_valid: Bools) -> Floats:
    return pc.if_else(is_valid, canonical, "nan").cast(pa.float64()).to_numpy()


def _match_pattern(values: pa.Array, pattern: str) -> Bools:
    return pc.match_substring_regex(values, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _tokenize_numbers(values: pa.Array) -> _NumberTokens:
    digits, unit, is_bound = values, np.full(len(values), "", dtype=object), np.zeros(len(values), bool)
    # Tokenizing is slow, and most values are bare numbers or contain no digit.
    needs_tokenizing = _match_pattern(values, r"\d") & ~_match_pattern(values, r"^-?\d+(?:[.,]\d+)?$")
    if needs_tokenizing.any():
        signed = pc.replace_substring_regex(values.filter(needs_tokenizing), "[−–]", "-")
        # An age of 90+ is a bound, while 2+ is a grade.
        groups = pc.extract_regex(pc.replace_substring_regex(signed, r"^(\d\d+) ?\+$", r">\1"), _NUMBER_PATTERN)
        ungrouped = pc.replace_substring_regex(pc.struct_field(groups, "digits"), "[ '’]", "")
        digits = pc.replace_with_mask(values, pa.array(needs_tokenizing), ungrouped.fill_null(""))
        unit[needs_tokenizing] = pc.utf8_trim_whitespace(pc.struct_field(groups, "unit").fill_null(""))
        is_bound[needs_tokenizing] = _match_pattern(pc.struct_field(groups, "bound"), "[<>≤≥]")
    is_number = _match_pattern(digits, r"^[-+]?[.,]?\d")
    return _NumberTokens(
        digits,
        unit,
        is_bound,
        is_number & _match_pattern(digits, _DECIMAL_POINT_PATTERN),
        is_number & _match_pattern(digits, _DECIMAL_COMMA_PATTERN),
    )


def _get_tokens(cells: RawColumn) -> _NumberTokens:
    tokens: _NumberTokens = cells.compute_scan(_NumberTokens, _tokenize_numbers)
    return tokens


def find_numeric_values(cells: RawColumn) -> Bools:
    """Mask the distinct values that are numbers with either decimal mark."""
    tokens = _get_tokens(cells)
    return tokens.is_valid_with_point | tokens.is_valid_with_comma


def parse_number_column(cells: RawColumn, table: RawTable, *, decimal: str | None) -> ParsedNumbers:
    """Parse the distinct values of ``cells`` as numbers.

    The mark in an ambiguous value such as 1,234 is resolved by the column's other values, then its parse options, then
    ``decimal``, and then the other columns of ``table``.
    """
    tokens = _get_tokens(cells)
    uses_comma = tokens.is_valid_with_comma & ~tokens.is_valid_with_point
    ambiguous_mask = tokens.is_valid_with_point & tokens.is_valid_with_comma & tokens.match_digits("[.,]")
    mark = tokens.decimal_mark or cells.options.decimal or decimal
    # In a typed format such as a workbook, a point is a decimal mark, except in a cell that is stored as text or in a
    # column that holds text such as 1.234,5.
    if not table.separator and not (tokens.decimal_mark == "comma" and tokens.match_digits(r"\.\d{3}[.,]").any()):
        is_text = cells.is_in(cells.text_numbers)
        if (ambiguous_mask & is_text).any() and mark == "point":  # the column's numeric cells are no evidence
            mark = cells.options.decimal or decimal or mark
        ambiguous_mask &= tokens.match_digits(",") | is_text
    if ambiguous_mask.any():
        mark = mark or _infer_file_decimal_mark(cells, table, ambiguous_mask)
        uses_comma |= ambiguous_mask & (mark == "comma")
    value = tokens.convert_digits(uses_comma)
    thousands_indices = np.flatnonzero(ambiguous_mask & tokens.match_digits(r"\." if mark == "comma" else ","))
    return ParsedNumbers(
        value=np.where(np.isfinite(value), value, np.nan),
        unit=tokens.unit.copy(),
        is_bound=tokens.is_bound.copy(),
        decimal_mark=mark if tokens.match_digits(r"\d[.,]|[.,]\d").any() else None,
        thousands_example=cells.values[thousands_indices[0]].as_py() if len(thousands_indices) else None,
    )


def infer_table_decimal_mark(table: RawTable, *, skip: str | None = None) -> str | None:
    """Return the decimal mark that the columns of ``table`` other than ``skip`` use, or None."""
    # Codes such as 250.00 are not evidence.
    code_columns = {
        skip,
        *column_roles.find_role_columns("code", table.column_names),
        *column_roles.find_role_columns("id", table.column_names),
    }
    column_samples = [other.values[:1000] for other in table.columns if other.name not in code_columns]
    return _tokenize_numbers(pa.concat_arrays([table.columns[0].values[:0], *column_samples])).decimal_mark


def _infer_file_decimal_mark(cells: RawColumn, table: RawTable, ambiguous_mask: Bools) -> str:
    """Infer the decimal mark from the columns of ``table``, or raise ``AmbiguousFormatError``."""
    if "decimal mark" not in table.cache:
        table.cache["decimal mark"] = infer_table_decimal_mark(table)
    mark = table.cache["decimal mark"]
    if not (ambiguous_mask & cells.match_regex(",")).any() and table.separator != ";":
        # Only a semicolon separator indicates a locale in which 1.234 is 1234. Weaker evidence of one raises.
        mark = None if mark == "comma" else "point"
    if mark:
        return mark
    raise AmbiguousFormatError(
        f"{cells.location}: in {format_quoted_list(cells.texts[ambiguous_mask][:1])} the mark could be a decimal "
        "mark or a thousands mark. "
        'Say which decimal mark the file uses (data.decimal = "point" or "comma").',
        file=cells.file,
        column=cells.name,
        key="decimal",
        options=("point", "comma"),
    )


def normalize_unit(unit: str) -> str:
    """Return a comparison key for ``unit``, so that µmol/l equals umol/L."""
    return "".join(unit.casefold().replace("μ", "u").split())


def parse_floats(texts: Iterable[str]) -> list[float]:
    """Return the members of ``texts`` that parse as floats."""
    numbers = []
    for text in texts:
        with suppress(ValueError):
            numbers.append(float(text))
    return numbers
