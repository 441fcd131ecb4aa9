"""Features from the columns of the patient table."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Self

import numpy as np

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.diagnostics import Diagnostic, DiagnosticType
from ehrlab.core.jit import compile_kernel
from ehrlab.core.schema import DictOf, FiniteArray, Instance, ListOf, Sizes, check_invariant
from ehrlab.data.parsing.type_inference import Column
from ehrlab.data.raw_table import normalize_text
from ehrlab.features.pipeline import Feature, FeatureKind
from ehrlab.sampling.column_table import ColumnLayout
from ehrlab.sampling.sample import Sample
from ehrlab.storage import register_serializable

TABLE_DOMAIN = "demographics"
MAX_CATEGORY_LEVELS = 100
# A level is rare if its count is below this fraction of the training rows, clipped to these limits.
RARE_FRACTION, RARE_COUNT_LIMITS = 0.01, (2, 10)
POOLED_LEVEL = "other (rare levels)"
LEVEL_ENCODINGS = ("level", "other")
_ENCODINGS = ("number", "missing", "either", *LEVEL_ENCODINGS)
_UNMATCHED = np.finfo(np.float64).min  # equals no input
# A feature copies its input column if its target is NaN, and else compares that column with the target.
_RESOLVED_SOURCE = np.dtype([("input", np.uint64), ("target", np.float64), ("encoding", np.int64)])

type _Source = tuple[str, str, str]  # a normalized column name, one of _ENCODINGS, and a normalized level
type _Encodings = tuple[tuple[str, str, str], ...]  # each feature's encoding, normalized level and ``Feature.detail``

_NUMBER_ENCODINGS: _Encodings = (("number", "", ""),)
_MISSING_ENCODINGS: _Encodings = (("missing", "", " (missing)"),)

RARE_LEVELS_POOLED = DiagnosticType(
    "rare-levels-pooled",
    "Rare levels were pooled into one level in {columns:list}.",
    "Rare levels of {columns:list} were pooled, so their separate effects were not estimated.",
)


@register_serializable(
    "block.table",
    features=ListOf(Instance("feature"), "features"),
    sources=ListOf(ListOf(str, 3), "features"),
    frequent_levels=DictOf(ListOf(str)),
)
@dataclass(frozen=True)
class TableFeatures:
    """Numeric columns unchanged, one-hot encoded categories, and a missingness indicator for each incomplete column.

    Levels that are rare in the training rows are pooled into one "other" feature, which also covers unseen levels.
    """

    features: list[Feature]
    sources: list[_Source]  # of each feature
    frequent_levels: dict[str, list[str]] = field(default_factory=dict)  # for each column that has an "other" feature

    @classmethod
    def fit(cls, sample: Sample, *, max_rare_count: int = RARE_COUNT_LIMITS[1]) -> Self:
        """Encode each column. ``max_rare_count`` replaces the upper limit in ``RARE_COUNT_LIMITS``."""
        table, frequent_levels, described = sample.table, {}, list[tuple[Feature, _Source]]()
        describe_features, missing_counts = _get_feature_describer(table.layout), np.isnan(table.values).sum(axis=1)
        for index, (template, count) in enumerate(zip(table.layout.templates, missing_counts.tolist(), strict=True)):
            if count == len(sample):
                continue
            encodings = _NUMBER_ENCODINGS if template.levels is None else _list_encodings(table[index], max_rare_count)
            described += describe_features(index, encodings, count > 0)
            if encodings and encodings[-1][0] == "other":
                frequent_levels[table.layout.keys[index]] = [level for _, level, _ in encodings[:-1]]
        return cls([feature for feature, _ in described], [source for _, source in described], frequent_levels)

    def extract_values(self, sample: Sample, *, missing_level: float = 0.0) -> Floats:
        """Return the features. ``missing_level`` is the value of each level's indicator where the category is missing.

        A binary category has one indicator, which is then always NaN, because 0 would assert the other level.
        """
        table, matrix = sample.table, np.empty((len(sample), len(self.sources)))
        if not matrix.size:
            return matrix
        resolve_source = _get_source_resolver(table.layout)
        resolved = np.frombuffer(b"".join(map(resolve_source, map(tuple, self.sources))), _RESOLVED_SOURCE)
        source_indices, encodings = resolved["input"].copy(), resolved["encoding"]
        pooled_indices = np.flatnonzero(encodings == _ENCODINGS.index("other"))
        inputs = np.empty((len(sample), len(table) + len(pooled_indices)))
        inputs[:, : len(table)] = table.values.T
        for input_index, index in enumerate(pooled_indices, len(table)):
            column = table[source_indices[index]]
            levels = index_levels(column.levels or ())
            frequent = [levels.get(key, -1) for key in self.frequent_levels[self.sources[index][0]]]
            inputs[:, input_index] = np.where(np.isnan(column.values), np.nan, ~np.isin(column.values, frequent))
            source_indices[index] = input_index
        missing_values = {"missing": 1.0} | dict.fromkeys(LEVEL_ENCODINGS, missing_level)
        by_encoding = np.array([missing_values.get(encoding, np.nan) for encoding in _ENCODINGS])
        _encode_rows(inputs, source_indices, resolved["target"].copy(), by_encoding[encodings], matrix)
        return matrix

    def validate_state(self, sizes: Sizes) -> None:
        for name, encoding, _ in self.sources:
            check_invariant(encoding in _ENCODINGS, f"sources: expected one of {_ENCODINGS}; got {encoding!r:.40}")
            check_invariant(
                encoding != "other" or name in self.frequent_levels, "frequent_levels lacks a pooled column"
            )


@lru_cache(maxsize=4)
def _get_feature_describer(layout: ColumnLayout) -> Callable[[int, _Encodings, bool], list[tuple[Feature, _Source]]]:
    """Return a memoized function that describes a column's features, so that the folds' models share the objects."""

    @cache
    def describe_feature(index: int, encoding: str, level: str, detail: str) -> tuple[Feature, _Source]:
        kind: FeatureKind = "pooled" if encoding == "other" else "value"
        return Feature(layout.names[index], detail, TABLE_DOMAIN, kind), (layout.keys[index], encoding, level)

    @lru_cache(maxsize=2 * len(layout.names))
    def describe_features(index: int, encodings: _Encodings, is_incomplete: bool) -> list[tuple[Feature, _Source]]:
        return [describe_feature(index, *item) for item in encodings + _MISSING_ENCODINGS * is_incomplete]

    return describe_features


@lru_cache(maxsize=4)
def _get_source_resolver(layout: ColumnLayout) -> Callable[[tuple[str, ...]], bytes]:
    """Return a memoized function that packs a source as a ``_RESOLVED_SOURCE``. Joining bytes builds arrays fastest."""

    @cache
    def resolve_source(source: tuple[str, ...]) -> bytes:
        name, encoding, level = source
        index, target = layout.index_by_key[name], _UNMATCHED if encoding == "missing" else np.nan
        if encoding in ("level", "either"):
            target = index_levels(layout.templates[index].levels or ()).get(level, -1)
        return struct.pack("=Qdq", index, target, _ENCODINGS.index(encoding))

    return resolve_source


@lru_cache(maxsize=256)
def index_levels(levels: tuple[str, ...]) -> Mapping[str, int]:
    """Map each of the normalized ``levels`` to its index. It is cached, because every batch of rows needs it."""
    return {normalize_text(text): index for index, text in enumerate(levels)}


@compile_kernel
def _encode_rows(inputs: Floats, source_indices: Ints, targets: Floats, missing_values: Floats, matrix: Floats) -> None:
    for row in range(len(matrix)):
        for index in range(len(source_indices)):
            matrix[row, index] = inputs[row, source_indices[index]]
        for index in range(len(source_indices)):  # separate from the previous loop so that it vectorizes
            value, target, missing_value = matrix[row, index], targets[index], missing_values[index]
            encoded = value if np.isnan(target) else np.float64(value == target)
            matrix[row, index] = missing_value if np.isnan(value) else encoded


def describe_pooling(features: list[Feature]) -> list[Diagnostic]:
    """Return a diagnostic that lists the columns whose rare levels were pooled, if there are any."""
    estimated = {feature.variable for feature in features if feature.kind == "effect"}
    columns = [
        feature.variable for feature in features if feature.kind == "pooled" and feature.variable not in estimated
    ]
    return [RARE_LEVELS_POOLED(columns=columns)] if columns else []


def _list_encodings(column: Column, max_rare_count: int) -> _Encodings:
    """Return the encodings of the levels of the category ``column``. That of any pooled levels is last."""
    assert column.levels is not None
    missing = np.isnan(column.values)
    counts = np.bincount(column.values[~missing].astype(np.int64))
    minimum_count = min(max(int(RARE_FRACTION * len(missing)), RARE_COUNT_LIMITS[0]), max_rare_count)
    frequent = _find_frequent_levels(counts, minimum_count)
    # Without a frequent level, "other" would be constant. With a single row, it would identify that patient.
    is_pooled = len(frequent) > 0 and counts.sum() - counts[frequent].sum() > 1
    pooled = [("other", normalize_text(POOLED_LEVEL), f" = {POOLED_LEVEL}")] if is_pooled else []
    is_binary = len(frequent) == 2 and counts[frequent].sum() == len(missing)
    levels = [column.levels[index] for index in frequent[int(is_binary) :]]
    encoding = "either" if is_binary else "level"
    return *((encoding, normalize_text(level), f" = {level}") for level in levels), *pooled


def _find_frequent_levels(counts: Ints, minimum_count: int) -> Ints:
    """Return the sorted indices of the levels that keep a feature of their own.

    Pooling a single level would only rename it. If all levels are rare, those that repeat are kept.
    """
    rare_level_count = ((counts > 0) & (counts < minimum_count)).sum()
    if rare_level_count == 1 or counts.max() < minimum_count:
        minimum_count = 2
    return np.sort(np.argsort(-counts, kind="stable")[: min(MAX_CATEGORY_LEVELS, (counts >= minimum_count).sum())])


_MAX_INTEGER_LEVELS = 10


@register_serializable(
    "block.integer-levels", source_columns=Instance("block.table", features="features"), levels=FiniteArray("features")
)
@dataclass(frozen=True)
class IntegerLevelFeatures:
    """One-hot encoding of numeric columns with few distinct integers, which may be categories such as wards 1 to 4."""

    source_columns: TableFeatures  # the source column of each entry of ``levels``
    levels: Floats

    @classmethod
    def fit(cls, sample: Sample, table: TableFeatures) -> Self:
        features, sources, levels = [], [], []
        columns = dict(zip(sample.table.layout.keys, sample.table.values, strict=True))
        for feature, source in zip(table.features, table.sources, strict=True):
            if source[1] != "number":
                continue
            column = columns[source[0]]
            distinct = np.unique(column[~np.isnan(column)])
            if 2 < len(distinct) <= _MAX_INTEGER_LEVELS and (distinct == np.rint(distinct)).all():
                features += [Feature(feature.variable, f" = {level:.0f}", TABLE_DOMAIN) for level in distinct]
                sources += [source] * len(distinct)
                levels += distinct.tolist()
        return cls(TableFeatures(features, sources), np.array(levels, np.float64))

    @property
    def features(self) -> list[Feature]:
        return self.source_columns.features

    def extract_values(self, sample: Sample) -> Floats:
        numbers = self.source_columns.extract_values(sample)
        return np.where(np.isnan(numbers), np.nan, numbers == self.levels)
