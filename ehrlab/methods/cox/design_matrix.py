"""The design matrix of a ``cox`` model, in the data's own units so that its coefficients are too."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ehrlab.core.arrays import Floats, Ints
from ehrlab.core.diagnostics import Diagnostic, DiagnosticType
from ehrlab.data.raw_table import normalize_name, normalize_text
from ehrlab.features.column_operations import fill_and_clip
from ehrlab.features.pipeline import FeatureExtractor, FeaturePipeline
from ehrlab.features.preprocessing import MedianImputer, Winsorizer, find_independent_columns
from ehrlab.features.tabular import LEVEL_ENCODINGS, POOLED_LEVEL, TableFeatures, index_levels
from ehrlab.models.matrix_operations import select_columns_in_place
from ehrlab.sampling.sample import Sample

REDUNDANT_COLUMNS = DiagnosticType("cox-redundant-columns", "Dropped as constant or redundant: {names:list}.")


@dataclass(frozen=True)
class DesignMatrix:
    """Feature blocks with their fitted imputation and clipping, and the resulting training matrix."""

    blocks: list[FeatureExtractor]
    medians: MedianImputer
    clipping: Winsorizer
    selected_indices: np.ndarray
    matrix: Floats  # of the training patients

    @classmethod
    def fit(cls, sample: Sample, blocks: list[FeatureExtractor], *, clip: bool) -> Self:
        matrix = FeaturePipeline(blocks).build_matrix(sample)
        medians = MedianImputer.fit(matrix)
        matrix = fill_and_clip(matrix, fill_values=medians.medians, overwrite=True)  # to halve the peak memory
        clipping = Winsorizer.fit(matrix) if clip else create_unbounded_clipping(matrix.shape[1])
        matrix = clipping.transform(matrix, overwrite=True)
        return cls(blocks, medians, clipping, np.arange(matrix.shape[1]), matrix)

    @classmethod
    def from_estimates(cls, sample: Sample, block: FeatureExtractor) -> Self:
        """Wrap a ``block`` of model estimates, which need neither imputation nor clipping."""
        matrix = block.extract_values(sample)
        column_count = matrix.shape[1]
        return cls(
            [block],
            MedianImputer(np.full(column_count, np.nan)),
            create_unbounded_clipping(column_count),
            np.arange(column_count),
            matrix,
        )

    @property
    def design(self) -> FeaturePipeline:
        return FeaturePipeline(self.blocks, (self.medians, self.clipping), self.selected_indices)

    def append_columns(self, other: Self) -> Self:
        return type(self)(
            self.blocks + other.blocks,
            MedianImputer(np.append(self.medians.medians, other.medians.medians)),
            Winsorizer(
                np.append(self.clipping.lower_bounds, other.clipping.lower_bounds),
                np.append(self.clipping.upper_bounds, other.clipping.upper_bounds),
            ),
            np.append(self.selected_indices, len(self.medians.medians) + other.selected_indices),
            np.hstack([self.matrix, other.matrix]),
        )

    def drop_redundant_columns(self, diagnostics: list[Diagnostic]) -> Self:
        """Drop the columns that are constant or linearly dependent on earlier ones, by ``retain_columns``."""
        features, selected_indices = (self.design.features, find_independent_columns(self.matrix))
        if len(selected_indices) == len(features):
            return self
        dropped_names = [features[index].name for index in np.setdiff1d(np.arange(len(features)), selected_indices)]
        diagnostics.append(REDUNDANT_COLUMNS(names=dropped_names))
        return self.retain_columns(selected_indices)

    def retain_columns(self, indices: Ints) -> Self:
        """Return the design of the columns ``indices``. It overwrites ``matrix``, whose memory it reuses."""
        matrix = select_columns_in_place(self.matrix, indices)
        return replace(self, selected_indices=self.selected_indices[indices], matrix=matrix)


def create_unbounded_clipping(column_count: int) -> Winsorizer:
    return Winsorizer(np.full(column_count, -np.inf), np.full(column_count, np.inf))


def fit_contrast_features(sample: Sample) -> TableFeatures:
    """Return the patient table's features without the most frequent level of each category, which is the reference."""
    table = TableFeatures.fit(sample)
    levels = dict[str, list[int]]()
    for index, (name, encoding, _) in enumerate(table.sources):
        if encoding in LEVEL_ENCODINGS:
            levels.setdefault(name, []).append(index)
    reference_indices = set()
    for name, level_indices in levels.items():
        if len(level_indices) > 1:
            column = sample.table[sample.table.layout.index_by_key[name]]
            index_by_level, codes = index_levels(column.levels or ()), column.values[~np.isnan(column.values)]
            frequent = [
                index_by_level[table.sources[index][2]] for index in level_indices if table.sources[index][1] == "level"
            ]
            counts = np.bincount(codes.astype(np.int64), minlength=len(column.levels or ()))[frequent]
            # The pooled level, if there is one, is last.
            reference_indices.add(
                level_indices[np.append(counts, len(codes) - counts.sum())[: len(level_indices)].argmax()]
            )
    selected_indices = [index for index in range(len(table.sources)) if index not in reference_indices]
    return replace(
        table,
        features=[table.features[index] for index in selected_indices],
        sources=[table.sources[index] for index in selected_indices],
    )


def describe_reference_levels(sample: Sample, table: TableFeatures, used_indices: np.ndarray) -> dict[str, str]:
    """Name each category's levels that have no coefficient. ``used_indices`` are the features of ``table`` that have
    one.
    """
    modeled_levels, descriptions = {(table.sources[index][0], table.sources[index][2]) for index in used_indices}, {}
    for column in sample.columns:
        if column.levels is not None:
            counts = np.bincount(column.values[~np.isnan(column.values)].astype(np.int64))
            observed_levels = [column.levels[index] for index in np.argsort(-counts, kind="stable") if counts[index]]
            name = normalize_name(column.name)
            if (frequent := table.frequent_levels.get(name)) is not None:
                observed_levels = list(
                    dict.fromkeys(
                        level if normalize_text(level) in frequent else POOLED_LEVEL for level in observed_levels
                    )
                )
            reference_names = [
                level for level in observed_levels if (name, normalize_text(level)) not in modeled_levels
            ]
            descriptions[column.name] = ", ".join(reference_names[:3]) + " and others" * (len(reference_names) > 3)
    return descriptions
