"""The predictor columns of a ``Sample`` as one matrix, so that selecting rows costs no Python call for each column."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, overload, override

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Ints
from ehrlab.data.parsing.type_inference import Column
from ehrlab.data.raw_table import normalize_name

_NO_VALUES = np.empty(0)


@dataclass(frozen=True, eq=False)
class ColumnLayout:
    """The names, levels and types of columns. Every subset of a table's rows shares one, so it can key a cache."""

    templates: tuple[Column, ...]  # without values

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.templates)

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The normalized ``names``."""
        return tuple(map(normalize_name, self.names))

    @cached_property
    def index_by_key(self) -> Mapping[str, int]:
        return {key: index for index, key in enumerate(self.keys)}


@dataclass(frozen=True, eq=False)
class ColumnTable(Sequence[Column]):
    """A sequence of columns, each of which is a view of one row of ``values``."""

    layout: ColumnLayout
    values: Floats  # shape (columns, rows)

    @classmethod
    def from_columns(cls, columns: Sequence[Column], row_count: int) -> Self:
        layout = ColumnLayout(tuple(_replace_values(column, _NO_VALUES) for column in columns))
        values = np.array([column.values for column in columns], np.float64) if columns else np.empty((0, row_count))
        return cls(layout, values)

    @override
    def __len__(self) -> int:
        return len(self.values)

    @overload
    def __getitem__(self, index: int) -> Column: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Column, ...]: ...
    @override
    def __getitem__(self, index: int | slice) -> Column | tuple[Column, ...]:
        if isinstance(index, slice):
            return tuple(map(_replace_values, self.layout.templates[index], self.values[index], strict=True))
        return _replace_values(self.layout.templates[index], self.values[index])

    @override
    def __iter__(self) -> Iterator[Column]:
        return map(_replace_values, self.layout.templates, self.values, strict=True)

    def take(self, rows: Bools | Ints | slice) -> Self:
        if isinstance(rows, slice):
            return self.with_values(self.values[:, rows])
        # Indexing would return the matrix in Fortran order.
        return self.with_values(self.values.take(np.flatnonzero(rows) if rows.dtype == bool else rows, axis=1))

    def with_values(self, values: Floats) -> Self:
        return replace(self, values=values)


def _replace_values(column: Column, values: Floats) -> Column:
    """Return ``replace(column, values=values)``, in a quarter of its time."""
    copy = object.__new__(type(column))
    vars(copy).update(vars(column), values=values)
    return copy
