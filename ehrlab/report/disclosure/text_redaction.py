"""Redact text: a code, a category, a rule or a note can identify one patient, or quote a date or a value."""

import re
from dataclasses import dataclass
from typing import Self

import pandas as pd

from ehrlab.core.diagnostics import Severity
from ehrlab.methods.diagnostics import COMPARATOR_FAILED
from ehrlab.results import schemas
from ehrlab.results.result import Result
from ehrlab.results.summary import list_distinct_notes

RARE_PLACEHOLDER = "(a rare code or value)"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?(?:[T ]\d\d:[\d:.]+)?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d\b"
    rf"|\d\d?[- ]?{_MONTH}[- ]?\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}|\b(?:19|20)\d\d[01]\d[0-3]\d\b",
    re.IGNORECASE,
)


def redact_dates(text: str) -> str:
    return _DATE.sub("(a date)", text)


def is_data_free(text: str) -> bool:
    """Whether ``text`` quotes no data. ehrlab's messages put such values in double quotes or digits."""
    return not re.search(r'["\d]', text)


@dataclass(frozen=True)
class FeatureNameRedactor:
    """Replaces the names of features that few patients have."""

    row_counts: dict[str, float]  # by column, code and "column = level"
    min_row_count: int  # the minimum count, or more if one person has that many rows

    @classmethod
    def from_result(cls, result: Result) -> Self:
        rows, flow = result.details[schemas.TRAINING], result.flow.query("unit == 'patients'").iloc[-1]
        rows = rows[rows["kind"].isin(("number", "category", "level", "code"))]  # not the inputs of variables
        is_level = rows["kind"] == "level"
        columns = rows[rows["kind"] == "category"].set_index("key")["name"]
        names = rows["name"].mask(is_level, rows["key"].map(columns).astype(str) + " = " + rows["name"])
        min_row_count = result.study.report.minimum_count
        if flow["people"] < flow["count"]:
            ids = result.get_first_repeat(result.methods[0])["patient_id"]
            min_row_count = max(min_row_count, ids.str.replace(r" #\d+$", "", regex=True).value_counts().max() + 1)
        counts = (rows["share"] * flow["count"]).round().groupby(names).min()
        return cls(dict(zip(counts.index.tolist(), counts.tolist(), strict=True)), min_row_count)

    def redact_name(self, name: str, level_count: float = 0) -> str:
        """Return the feature ``name`` with any rare code or level redacted.

        A name starts with its column or code. The levels of a numeric column are not in ``row_counts``, so
        ``level_count`` supplies their number of rows.
        """
        source_name = next((name[:end] for end in range(len(name), 0, -1) if name[:end] in self.row_counts), "")
        count = (
            level_count
            if name[len(source_name) :].startswith(" = ")
            else self.row_counts.get(source_name, self.min_row_count)
        )
        column, separator, level = name.partition(" = ")
        if count >= self.min_row_count:
            return column + separator + redact_dates(level)
        return (
            f"{column} = {RARE_PLACEHOLDER}"
            if separator and self.row_counts.get(column, 0) >= self.min_row_count
            else RARE_PLACEHOLDER
        )


def redact_findings(result: Result) -> pd.DataFrame:
    """Return the audit's findings, without the ids, dates, values and counts that they quote."""
    rows = result.details[schemas.AUDIT]
    is_publishable = (
        rows["seen"].map(lambda evidence: is_data_free(re.sub(r"AUROC of \d\.\d+", "", evidence))).astype(bool)
    )
    return pd.DataFrame(
        {
            "Status": rows["level"].map({"confirmed": "Checked, and confirmed as sound"}).fillna("Not yet resolved"),
            "Finding": rows["title"],
            "Why it matters": (rows["seen"].where(is_publishable, "") + " " + rows["why"]).str.strip(),
        }
    )


def select_publishable_notes(result: Result) -> tuple[pd.DataFrame, int]:
    """Return the methods' informational messages that quote no data, and the number of messages withheld."""
    shareable_messages, warning_messages = set(), set()
    for method, diagnostics in result.diagnostics.items():
        failures = COMPARATOR_FAILED.select(diagnostics)
        for diagnostic in diagnostics:
            if diagnostic.severity == Severity.WARNING:  # listed among the limitations
                warning_messages.add(str(diagnostic))
            elif method and diagnostic not in failures and is_data_free(str(diagnostic)):
                shareable_messages.add(str(diagnostic))
    rows = [row for row in list_distinct_notes(result) if row[1] not in warning_messages]
    publishable_rows = [row for row in rows if row[1] in shareable_messages]
    return pd.DataFrame(publishable_rows, columns=["About", "Note"]), len(rows) - len(publishable_rows)
