"""Scan the distinct values of several short columns in one call.

Arrow compiles a regular expression on every call, which takes longer than matching a few hundred values. Type inference
makes about 30 such calls for each column, and a table can have thousands of columns.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

# These limits bound the work that a scan wastes on the columns that do not need it.
MAX_SHARED_COLUMNS, MAX_SHARED_COLUMN_BYTES = 64, 16_384


@dataclass(frozen=True, eq=False)
class ScannedValues:
    """The concatenated distinct values of one or more columns, with the result of each scan so far."""

    values: pa.StringArray
    is_shared: bool = False
    _results: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def lowercase_values(self) -> pa.StringArray:
        return pc.utf8_lower(self.values)

    def compute_scan(self, cache_key: Hashable, compute: Callable[..., Any], *args: Any) -> Any:
        """Return ``compute(values, *args)``, memoized. Each element of the result must depend only on its own value."""
        if cache_key not in self._results:
            self._results[cache_key] = compute(self.values, *args)
        return self._results[cache_key]


def concatenate_values(arrays: Sequence[pa.StringArray]) -> list[tuple[ScannedValues, slice]]:
    """Concatenate ``arrays``, and return the result with each one's range in it."""
    shared = ScannedValues(pa.concat_arrays(arrays), is_shared=True)
    return [(shared, slice(*bounds)) for bounds in pairwise(accumulate(map(len, arrays), initial=0))]
