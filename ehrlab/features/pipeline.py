"""The feature pipeline: concatenated feature blocks, followed by preprocessing steps and a column selection."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, Protocol, Self

import numpy as np
from scipy import sparse

from ehrlab.core.arrays import Floats, Ints, make_batch_slices
from ehrlab.core.schema import IndexArray, Instance, IntArray, ListOf, Nullable, Omittable, Sizes, make_choice_validator
from ehrlab.models.matrix_operations import convert_to_csr
from ehrlab.sampling.sample import Sample
from ehrlab.storage import register_serializable

Matrix = Any  # a dense array or a CSR array
TRANSFORM_BATCH_SIZE = 2048  # rows transformed at a time, which bounds the memory of intermediate arrays


# "change" is the difference between consecutive time bins, "pooled" the indicator of a category's rare levels, and
# "effect" the estimated effect of rare levels or codes.
type FeatureKind = Literal["value", "change", "pooled", "effect"]


# Format 1 stored only features of the default kind, and without the field.
@register_serializable(
    "feature",
    variable=str,
    detail=str,
    domain=str,
    kind=Omittable(make_choice_validator("value", "change", "pooled", "effect")),
)
@dataclass(frozen=True)
class Feature:
    """The description of a column. Columns with equal features, such as a variable's time bins, are explained
    together."""

    variable: str
    detail: str  # the display suffix, such as " (mean)" or " = female"; may be empty
    domain: str
    kind: FeatureKind = "value"

    @property
    def name(self) -> str:
        return self.variable + self.detail


class FeatureExtractor(Protocol):
    """A fitted extractor of columns from a ``Sample``. A wide one may define a ``batch_size`` in rows."""

    @property
    def features(self) -> list[Feature]: ...

    def extract_values(self, sample: Sample) -> Matrix:
        """Return a (rows, features) matrix in the original units, with NaN for missing values."""


class PreprocessingStep(Protocol):
    """A fitted transformation of a matrix that preserves its columns."""

    def transform(self, matrix: Matrix) -> Matrix: ...


@register_serializable(
    "design",
    blocks=ListOf(Instance("block.*"), allow_empty=False),
    steps=ListOf(Instance("step.*", features="columns")),
    selected_columns=Nullable(IntArray("features")),
)
@dataclass(frozen=True)
class FeaturePipeline:
    """Concatenate the columns of ``blocks``, apply ``steps`` in order, and keep ``selected_columns``."""

    blocks: list[FeatureExtractor]
    steps: tuple[PreprocessingStep, ...] = ()
    selected_columns: Ints | None = None  # None selects all columns

    @property
    def features(self) -> list[Feature]:
        features = [feature for block in self.blocks for feature in block.features]
        return features if self.selected_columns is None else [features[index] for index in self.selected_columns]

    def extract_values(self, sample: Sample) -> Matrix:
        """Return the selected columns before preprocessing, for display beside SHAP values."""
        return self._apply_selection(self._concatenate_blocks(sample))

    def build_matrix(self, sample: Sample) -> Matrix:
        """Return the model's input matrix for ``sample``."""
        batch_size = self._choose_batch_size()
        if len(sample) <= batch_size:
            return self._build_batch(sample)
        batches = map(self._build_batch, sample.iter_batches(batch_size))
        if sparse.issparse(first := next(batches)):
            return sparse.vstack([first, *batches], format="csr")
        matrix = np.empty((len(sample), first.shape[1]), first.dtype)
        for rows, batch in zip(make_batch_slices(len(sample), batch_size), chain([first], batches), strict=True):
            matrix[rows] = batch
        return matrix

    def _choose_batch_size(self) -> int:
        return min(getattr(block, "batch_size", TRANSFORM_BATCH_SIZE) for block in self.blocks)

    def _build_batch(self, sample: Sample) -> Matrix:
        matrix = self._concatenate_blocks(sample)
        for step in self.steps:
            matrix = step.transform(matrix)
        return self._apply_selection(matrix)

    def append_step(self, step: PreprocessingStep, matrix: Matrix) -> tuple[Self, Matrix]:
        """Return a copy of this pipeline with ``step`` appended, and the training ``matrix`` transformed by
        ``step``."""
        return replace(self, steps=(*self.steps, step)), step.transform(matrix)

    def select_columns(self, columns: Ints, matrix: Floats) -> tuple[Self, Floats]:
        """Return a copy of this pipeline that outputs only ``columns``, and those columns of the training
        ``matrix``."""
        return replace(self, selected_columns=columns), matrix[:, columns]

    def _concatenate_blocks(self, sample: Sample) -> Matrix:
        matrices = [block.extract_values(sample) for block in self.blocks]
        if any(sparse.issparse(matrix) for matrix in matrices):
            return sparse.hstack(
                [matrix if sparse.issparse(matrix) else convert_to_csr(matrix) for matrix in matrices], format="csr"
            )
        filled = [matrix for matrix in matrices if matrix.shape[1]]
        if len(filled) == 1 and filled[0].flags.owndata:  # a view of the sample is copied, since callers may modify it
            return filled[0].astype(np.result_type(*matrices), copy=False)
        return np.hstack(matrices)

    def _apply_selection(self, matrix: Matrix) -> Matrix:
        if self.selected_columns is None or np.array_equal(self.selected_columns, np.arange(matrix.shape[1])):
            return matrix
        # Indexing a dense matrix by columns is slower, and gives it Fortran order.
        return (
            matrix[:, self.selected_columns] if sparse.issparse(matrix) else matrix.take(self.selected_columns, axis=1)
        )

    def validate_state(self, sizes: Sizes) -> None:
        sizes.bind("columns", sum(len(block.features) for block in self.blocks))
        if self.selected_columns is None:
            sizes.bind("features", sizes["columns"])
        else:
            IndexArray("features", into="columns").validate_value(self.selected_columns, sizes)
