"""A ``ColumnTable`` behaves as the tuple of columns that it was built from."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from ehrlab.data.parsing.type_inference import Column
from ehrlab.sampling.column_table import ColumnTable
from ehrlab.sampling.variable_source import TypedColumn

COLUMNS = (
    Column("Ward", np.array([0, 1, np.nan, 1]), ("east", "west")),
    TypedColumn("Body weight", np.array([70.5, 82, 64, np.nan]), unit="kg"),
)


@pytest.mark.parametrize("rows", [slice(1, 3), np.array([True, False, True, True]), np.array([3, 0, 0])])
def test_selected_rows_match_those_of_each_column(rows):
    expected = [asdict(replace(column, values=column.values[rows])) for column in COLUMNS]
    np.testing.assert_equal([asdict(column) for column in ColumnTable.from_columns(COLUMNS, 4).take(rows)], expected)


def test_a_table_without_columns_keeps_its_row_count():
    assert ColumnTable.from_columns((), 4).take(np.array([True, False, True, True])).values.shape == (0, 3)
