"""Detect and parse serial dates: Excel's, in which 45292 is 2024-01-01, and those on a file's own epoch."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrlab.core.arrays import Bools, Floats
from ehrlab.core.errors import format_quoted_list
from ehrlab.data import column_roles
from ehrlab.data.errors import AmbiguousFormatError
from ehrlab.data.parsing.dates import SECONDS_PER_DAY, format_iso_dates
from ehrlab.data.raw_table import RawColumn
from ehrlab.settings import SECONDS_PER_UNIT, DataSettings

_SERIAL_1970 = 25_569
_SERIAL_2310 = 150_000
_SERIAL_1927 = 10_000
_SERIAL_1990 = 32_874
_MIN_UNNAMED_DATE_COUNT = 5
WORKBOOK_1904_EPOCH = "1904-01-01"


def _cast_short_numbers(values: pa.StringArray) -> Floats:
    is_number = pc.match_substring_regex(values, r"^-?\d{1,6}([.,]\d+)?$")
    return pc.if_else(is_number, pc.replace_substring(values, ",", "."), "nan").cast(pa.float64()).to_numpy()


def _parse_serial_numbers(cells: RawColumn) -> Floats:
    """Return each distinct value as a number, or NaN if it is outside the range of serial dates."""
    numbers = cells.compute_scan(_cast_short_numbers, _cast_short_numbers)
    minimum = 1 if cells.epoch in (None, WORKBOOK_1904_EPOCH) else -_SERIAL_1970  # SAS has births before 1960
    return np.where((numbers >= minimum) & (numbers < _SERIAL_2310), numbers, np.nan)


def find_serial_dates(cells: RawColumn) -> Bools:
    """Mask the distinct values that could be serial dates in a date column, excluding those that could be years."""
    numbers = _parse_serial_numbers(cells)
    return (numbers >= 2400) | ((numbers >= 61) & (numbers < 1800) & (np.sum(numbers >= _SERIAL_1927) > 0))


def contains_serial_dates(cells: RawColumn, data: DataSettings, *, as_time: bool) -> bool:
    """Whether a numeric column holds serial dates.

    ``as_time`` means that the study uses the column as a time. Numbers that could also be SAS or Stata dates, which
    count from 1960, then raise ``AmbiguousFormatError``.
    """
    if cells.options.kind not in (None, "date"):
        return False
    has_date_name = bool(column_roles.find_role_column("date", [cells.name]))
    # Over 70 years in days is implausible as follow-up, but plausible as an age.
    is_implausible_duration = SECONDS_PER_UNIT[data.time_unit] >= SECONDS_PER_DAY and not column_roles.find_role_column(
        "age", [cells.name]
    )
    if not (cells.options.kind or has_date_name or (as_time and is_implausible_duration)):
        return False
    numbers = _parse_serial_numbers(cells)
    in_range_mask = ~np.isnan(numbers)
    if not in_range_mask.any() or cells.counts[in_range_mask].sum() < 0.9 * cells.counts[~cells.missing_mask].sum():
        return False
    median = np.median(numbers[in_range_mask])
    if cells.options.kind or median >= _SERIAL_1970:
        return True
    if has_date_name and median >= _SERIAL_1927 and as_time:
        raise AmbiguousFormatError(
            f"{cells.location} holds numbers such as {format_quoted_list(cells.texts[in_range_mask][:1])}, which "
            f"could be {f'days since {cells.epoch}' if cells.epoch else "Excel's dates"} or "
            'plain numbers. Say which (kind = "date" or "number" in the file\'s columns).'
            + ("" if cells.epoch else " Dates from SAS or Stata count from another day: export those as dates."),
            file=cells.file,
            column=cells.name,
            key="kind",
            options=("date", "number"),
        )
    return has_date_name and bool(median >= _SERIAL_1927)


def check_not_serial_dates(cells: RawColumn, data: DataSettings) -> None:
    """Raise ``AmbiguousFormatError`` if every number of a predictor could be a serial date from 1990 to next year."""
    if data.conventions != "learn" or cells.options.kind or len(cells.values) < _MIN_UNNAMED_DATE_COUNT:
        return
    is_whole = cells.match_regex(r"^[345]\d{4}(\.0)?$")
    if is_whole.sum() < _MIN_UNNAMED_DATE_COUNT or not (is_whole | cells.missing_mask).all():
        return
    numbers = _parse_serial_numbers(cells)[is_whole]
    max_serial = _SERIAL_1970 + (datetime.date.today() - datetime.date(1969, 1, 1)).days
    is_quantity = any(column_roles.has_role(role, cells.name) for role in ("serial", "count", "age"))
    if numbers.min() >= _SERIAL_1990 and numbers.max() <= max_serial and not is_quantity and (numbers % 10).any():
        seconds, is_date_only = parse_serial_dates(cells, data)
        days = format_iso_dates(np.array([np.nanmin(seconds), np.nanmax(seconds)]), is_date_only[:2])
        raise AmbiguousFormatError(
            f"{cells.location} holds {cells.counts[is_whole].sum():,} numbers from {numbers.min():.0f} to "
            f"{numbers.max():.0f}, which could be Excel's dates ({days[0]} to {days[1]}) or a predictor. Say which "
            '(kind = "date" or "number" in the file\'s columns).',
            file=cells.file,
            column=cells.name,
            key="kind",
            options=("date", "number"),
        )


def select_epoch(cells: RawColumn, data: DataSettings) -> str | None:
    """Return the date of serial number 0 in ``cells``, or None for Excel's default."""
    if data.conventions == "off" or cells.epoch is None:
        return None
    # From 1960, these would be dates after 2030. They were imported from a spreadsheet.
    numbers = _parse_serial_numbers(cells)
    is_imported = np.sum(numbers >= _SERIAL_1970) > np.sum(numbers < _SERIAL_1970)
    return None if is_imported and cells.epoch != WORKBOOK_1904_EPOCH else cells.epoch


def parse_serial_dates(cells: RawColumn, data: DataSettings) -> tuple[Floats, Bools]:
    """Return seconds since 1970 for each distinct value, and a mask of those without a time of day."""
    numbers = _parse_serial_numbers(cells)
    if epoch := select_epoch(cells, data):
        days = numbers + np.datetime64(epoch, "D").astype(float)
    else:
        days = numbers + (numbers < 61) - _SERIAL_1970  # Excel counts a nonexistent 29 February 1900
    seconds = np.round(days * SECONDS_PER_DAY)
    return seconds, np.full(len(seconds), not (seconds % SECONDS_PER_DAY > 0).any())
