"""A column gives the same results whether it is scanned alone or with the other columns of its table."""

from dataclasses import asdict

import numpy as np

from ehrlab.data.parsing.numbers import parse_number_column
from ehrlab.data.parsing.type_inference import infer_column_kind
from ehrlab.data.raw_table import RawColumn, RawTable
from ehrlab.data.shared_scans import MAX_SHARED_COLUMNS
from ehrlab.settings import DataSettings

TEXTS = ["1.5", "2,25", "1.234.567", "1,234.5", "<0.1", "7 mg/dL", "90+", "NA", "", "yes", "2020-01-31", "-", "+", "3"]


def describe_column(cells):
    table = RawTable("a.csv", (RawColumn.from_texts(["1"], file="a.csv", name="id"),), ",")
    numbers, kind = (
        parse_number_column(cells, table, decimal="point"),
        infer_column_kind(cells, DataSettings(patients="a.csv")),
    )
    return asdict(numbers), kind, cells.missing_mask, cells.match_regex(r"^\d")


def test_shared_scans_match_separate_scans():
    rows = np.random.default_rng(0).choice(TEXTS, (MAX_SHARED_COLUMNS + 10, 3)).tolist()
    separate, shared = ([RawColumn.from_texts(texts, file="a.csv", name="x") for texts in rows] for _ in range(2))
    table = RawTable("a.csv", tuple(shared), ",")
    np.testing.assert_equal(list(map(describe_column, table.columns)), list(map(describe_column, separate)))
