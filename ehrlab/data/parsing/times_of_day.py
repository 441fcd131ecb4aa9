"""Join a column of dates with the column that holds their times of day, as in "admit_date" and "admit_time"."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ehrlab.core.arrays import Floats
from ehrlab.core.diagnostics import Diagnostics, DiagnosticType
from ehrlab.data import column_roles
from ehrlab.data.errors import AmbiguousFormatError
from ehrlab.data.parsing import excel_dates
from ehrlab.data.parsing.dates import SECONDS_PER_DAY, find_date_values, format_iso_dates, remove_midnight
from ehrlab.data.parsing.partial_dates import find_partial_dates
from ehrlab.data.parsing.timestamps import is_predominant
from ehrlab.data.raw_table import RawColumn, RawTable, normalize_name
from ehrlab.settings.data import ColumnParseOptions, DataSettings

_TIME_NAME_PATTERN = re.compile(
    r"time_?of_?day|clock_?time|(?<!date)(?<!date_)time|(?<!d)tm$|tim$|hour|(uhr)?zeit|tijd|heure|hora"
)
_DATE_NAME_PATTERN = re.compile(r"datum|date|dat$|dt$|^dt|day|fecha")
# Spreadsheets and databases store a time of day on their day zero.
_DAY_ZERO_PATTERN = r"^(1899-12-3[01]|19(00|04|60|70)-01-01|30[./]12[./]1899|12/30/1899)[ T]"
_CLOCK_PATTERN = r"(?i)^([01]?\d|2[0-4]):[0-5]\d(:[0-5]\d(\.\d+)?)?\s*([ap]\.?m\.?)?(z|[-+]\d\d(:?\d\d)?)?$"
# Regular expressions and their replacements, which rewrite other spellings of a time of day as ``_CLOCK_PATTERN``.
_CLOCK_REWRITE_RULES = (
    (_DAY_ZERO_PATTERN, ""),
    (r"^(\d\d?) ?h ?([0-5]\d)$", r"\1:\2"),
    (r"(?i)^(\d\d?) ?([ap]\.?m\.?)$", r"\1:00 \2"),
)
_MILITARY_PATTERN = r"^([01]\d|2[0-3])([0-5]\d)([0-5]\d)?$"
_DAY_FRACTION_PATTERN = r"^(0|0?[.,]\d+|\d([.,]\d+)?[eE]-\d+)$"
_MIN_FRACTION_DIGITS = 6
_MIN_UNPADDED_TIME_COUNT = 20  # the chance that so many durations all end in 00 to 59 is under 1 in 10,000
_STEM_SYNONYM_PATTERN = re.compile(r"^(adm|disch)(?:it|itted|ission|arge|arged)$")
_PREVIEW_VALUE_COUNT = 100
JOINED_TIMES = DiagnosticType(
    "joined-times-of-day", '{file}: the dates in "{date_column}" and the times of day in "{time_column}" read together.'
)


def join_times_of_day(
    table: RawTable, column_options: Sequence[ColumnParseOptions], data: DataSettings, diagnostics: Diagnostics
) -> RawTable:
    """Return ``table`` with the date and time in both columns of each pair, so that a study can name either.

    A ``kind`` other than "date" in the ``column_options`` of either column keeps them apart.
    """
    if data.conventions == "off":
        return table
    options_by_name = {normalize_name(options.name): options for options in column_options}
    eligible_columns = [
        replace(cells, options=options) if options else cells
        for cells in table.columns
        if not (options := options_by_name.get(normalize_name(cells.name))) or options.kind in (None, "date")
    ]
    time_columns = {cells.name: times for cells in eligible_columns if (times := _detect_clock_times(cells, data))}
    if not time_columns:
        return table
    date_columns = _index_date_columns([cells for cells in eligible_columns if cells.name not in time_columns], data)
    joined_columns: dict[str, RawColumn] = {}
    for times in time_columns.values():
        if dates := date_columns.pop(_get_stem(times, _TIME_NAME_PATTERN), None):
            joined = append_clock_times(dates, times)
            joined_columns.setdefault(dates.name, joined)
            joined_columns[times.name] = replace(joined, name=times.name)
            diagnostics.append(JOINED_TIMES(file=table.file, date_column=dates.name, time_column=times.name))
    return replace(table, columns=tuple(joined_columns.get(cells.name, cells) for cells in table.columns))


def list_pairable_names(preview: RawTable, data: DataSettings) -> list[str]:
    """List the columns that can affect ``join_times_of_day`` on a table that starts with the rows of ``preview``."""
    time_names = [
        cells.name
        for cells in preview.columns
        if _TIME_NAME_PATTERN.search(normalize_name(cells.name))
        and (not find_date_values(cells).any() or _detect_clock_times(cells, data))
    ]
    date_names = (
        cells.name
        for cells in preview.columns
        if _DATE_NAME_PATTERN.search(normalize_name(cells.name)) or find_date_values(cells).any()
    )
    return [*time_names, *date_names] if time_names else []


def parse_clock_times(cells: RawColumn) -> RawColumn:
    """Return ``cells``, which is known to hold times of day, as hours and minutes. Any other value is cleared."""
    texts = cells.values
    for pattern, replacement in _CLOCK_REWRITE_RULES:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    texts = pc.if_else(cells.match_regex(r"^\d{1,3}$"), pc.utf8_lpad(texts, 4, "0"), texts)  # 830 is 0830
    texts = pc.utf8_rtrim(pc.replace_substring_regex(texts, _MILITARY_PATTERN, r"\1:\2:\3"), ":")
    if (is_fraction := (seconds := _parse_day_fractions(cells)) < SECONDS_PER_DAY - 0.5).any():
        datetimes = format_iso_dates(np.round(np.where(is_fraction, seconds, 0)), np.zeros(len(seconds), bool))
        texts = pc.if_else(is_fraction, pa.array([text[-8:] for text in datetimes], texts.type), texts)
    cells = cells.replace_values(texts)
    return cells.clear_values(~cells.match_regex(_CLOCK_PATTERN))


def _detect_clock_times(cells: RawColumn, data: DataSettings) -> RawColumn | None:
    """Return ``cells`` with only its times of day, or None if it is not named and filled as a column of them."""
    if not _TIME_NAME_PATTERN.search(normalize_name(cells.name)):
        return None
    preview = replace(cells, values=cells.values[:_PREVIEW_VALUE_COUNT], codes=cells.codes[:0])
    is_pinned = cells.options.kind == "date"
    if is_pinned and cells.missing_mask.all():
        return parse_clock_times(cells)
    # Without a leading zero, 1430 could be a duration.
    is_plausible = (
        is_pinned
        or preview.match_regex(r"\d:\d\d|^0\d[0-5]\d([0-5]\d)?$|\dh\d\d$|(?i)\d ?[ap]m$").any()
        or (data.conventions == "learn" and _contains_numeric_times(cells, preview))
    )
    if not is_plausible or parse_clock_times(preview).missing_mask.all():
        return None
    times = parse_clock_times(cells)
    is_clock_time = np.bincount(cells.codes[times.filled_row_mask], minlength=len(cells.values)) > 0
    return times if is_predominant(cells, is_clock_time, 0.9) else None


def _parse_day_fractions(cells: RawColumn) -> Floats:
    """Return the seconds since midnight of each distinct value that is a fraction of a day, and NaN for any other."""
    texts = pc.if_else(cells.match_regex(_DAY_FRACTION_PATTERN), pc.replace_substring(cells.values, ",", "."), "nan")
    return np.asarray(texts.cast(pa.float64()).to_numpy() * SECONDS_PER_DAY)


def _contains_numeric_times(cells: RawColumn, preview: RawColumn) -> bool:
    """Whether numbers are times of day, either as fractions of a day or as 830 for 08:30, and not durations."""
    if not (preview.match_regex(rf"{_DAY_FRACTION_PATTERN}|^\d{{1,4}}$") | preview.missing_mask).all():
        return False
    if cells.match_regex(rf"[.,]\d{{{_MIN_FRACTION_DIGITS}}}").any():
        # Whole seconds, to within the rounding of the digits. A follow-up time in years is not.
        seconds = _parse_day_fractions(cells)[~cells.missing_mask]
        return bool((np.abs(seconds - np.round(seconds)) < 0.05).all())
    is_time = cells.match_regex(r"^(\d|([01]?\d|2[0-3])?[0-5]\d)$")
    return bool(
        (is_time | cells.missing_mask).all()
        and cells.match_regex(r"^\d{4}$").any()
        and cells.match_regex(r"^\d+(\d[1-9]|[1-9]0)$").sum() >= _MIN_UNPADDED_TIME_COUNT
        and cells.match_regex(r"^\d+[45]\d$").any()  # unlike calendar years
    )


def _get_stem(cells: RawColumn, role_pattern: re.Pattern[str]) -> str:
    return _STEM_SYNONYM_PATTERN.sub(r"\1", re.sub(r"[\W_]+", "", role_pattern.sub("", normalize_name(cells.name))))


def _convert_serial_dates(cells: RawColumn, data: DataSettings) -> RawColumn:
    """Return a column that is named as a date and holds serial dates as ISO dates, and any other unchanged."""
    with suppress(AmbiguousFormatError):  # a study that uses the column asks the question
        if column_roles.has_role("date", cells.name) and excel_dates.contains_serial_dates(cells, data, as_time=True):
            texts = format_iso_dates(*excel_dates.parse_serial_dates(cells, data))
            return cells.replace_values(np.where(excel_dates.find_serial_dates(cells), texts, cells.texts))
    return cells


def _index_date_columns(columns: Sequence[RawColumn], data: DataSettings) -> dict[str, RawColumn]:
    """Map each stem to its only date column. The empty stem, as of "time", maps to the only date that is no birth."""
    columns_by_stem = defaultdict(list)
    for cells in (_convert_serial_dates(cells, data) for cells in columns):
        if is_predominant(cells, find_date_values(cells) | find_partial_dates(cells, data), 0.5):
            columns_by_stem[_get_stem(cells, _DATE_NAME_PATTERN)].append(cells)
    if "" not in columns_by_stem:
        date_columns = chain.from_iterable(columns_by_stem.values())
        columns_by_stem[""] = [cells for cells in date_columns if not column_roles.has_role("birth", cells.name)]
    return {stem: matches[0] for stem, matches in columns_by_stem.items() if len(matches) == 1}


def append_clock_times(dates: RawColumn, times: RawColumn) -> RawColumn:
    """Append each row's time to its date, unless that is partial or has a time of its own."""
    dates = remove_midnight(dates)
    is_date_only = find_date_values(dates) & ~dates.match_regex(r":|(^|[-/.])00[-/.]|^\d{4}-\d\d-00|[-/.]99[-/.]")
    codes, pairs = pd.factorize(dates.codes.astype(np.int64) * len(times.values) + times.codes)
    date_codes, time_codes = np.divmod(pairs, len(times.values))
    suffixes = pc.if_else(pa.array(is_date_only[date_codes]), times.values.take(time_codes), "")
    texts = pc.utf8_rtrim_whitespace(pc.binary_join_element_wise(dates.values.take(date_codes), suffixes, " "))
    return replace(dates, codes=codes.astype(np.int32), values=texts, stored_numbers=None).replace_values(texts)
