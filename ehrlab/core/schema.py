"""Schemas of stored classes: the type, dtype, shape and index range of every field.

Compiled loops do not check bounds, so a deserialized object is validated before it is used. Array axes and list lengths
are named, and every use of a name within one object must have the same size. ``Instance`` shares names with a nested
object, which is how a model's input width is tied to its design's output width.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import UnionType
from typing import Any, Protocol

import numpy as np
from scipy import sparse

_FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
_INTEGER_DTYPES = (np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint32))


class SchemaError(ValueError):
    """A value does not match its schema. The message starts with the path of the field."""


def check_invariant(condition: Any, message: str) -> None:
    if not condition:
        raise SchemaError(message)


class Sizes(dict[str, int]):
    """The sizes of the named dimensions that are known so far."""

    def bind(self, dimension: str | int | None, size: int) -> None:
        """``dimension`` is a name, a fixed size, or None for any size."""
        expected = self.setdefault(dimension, size) if isinstance(dimension, str) else dimension
        check_invariant(
            expected in (None, size), f"dimension {dimension!r} has size {size}, but {expected} is expected"
        )


class Validator(Protocol):
    def validate_value(self, value: Any, sizes: Sizes) -> None: ...


type FieldType = Validator | type | UnionType


def validate_value(field_type: FieldType, value: Any, sizes: Sizes) -> None:
    if not isinstance(field_type, type | UnionType):
        field_type.validate_value(value, sizes)
    elif not isinstance(value, int | float if field_type is float else field_type):
        raise SchemaError(f"expected {getattr(field_type, '__name__', field_type)}; got {type(value).__name__}")


@dataclass(frozen=True)
class Schema:
    type_tag: str
    fields: Mapping[str, FieldType]

    def check_field_names(self, state: Mapping[str, Any]) -> None:
        required = {name for name, field_type in self.fields.items() if not isinstance(field_type, Omittable)}
        unexpected, missing = sorted(state.keys() - self.fields), sorted(required - state.keys())
        problems = [
            f"{kind} fields {names}" for kind, names in (("unexpected", unexpected), ("missing", missing)) if names
        ]
        check_invariant(not problems, f"type {self.type_tag!r} has {' and '.join(problems)}")

    def validate_value(self, instance: Any, sizes: Sizes) -> None:
        """Validate the fields in order, then call the class's ``validate_state(sizes)``, if it has one."""
        self.check_field_names(vars(instance))
        for name, field_type in self.fields.items():
            if name in vars(instance):
                try:
                    validate_value(field_type, vars(instance)[name], sizes)
                except SchemaError as error:
                    raise SchemaError(f"{name}: {error}") from error
        if hasattr(instance, "validate_state"):
            instance.validate_state(sizes)


SCHEMAS: dict[type, Schema] = {}


class Instance:
    """A stored object whose type tag matches one of the glob ``patterns``.

    Each keyword equates a dimension of that object with a dimension of its owner.
    """

    def __init__(self, *patterns: str, **shared_dimensions: str) -> None:
        self._patterns, self._shared_dimensions = patterns, shared_dimensions

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        schema = SCHEMAS.get(type(value))
        if schema is None or not any(fnmatchcase(schema.type_tag, pattern) for pattern in self._patterns):
            actual = schema.type_tag if schema else type(value).__name__
            raise SchemaError(f"expected type {' or '.join(self._patterns)}; got {actual}")
        nested = Sizes({inner: sizes[outer] for inner, outer in self._shared_dimensions.items() if outer in sizes})
        schema.validate_value(value, nested)
        for inner, outer in self._shared_dimensions.items():
            if inner in nested:
                sizes.bind(outer, nested[inner])


class AnyValue:
    """Any serializable value. Stored objects inside it are validated."""

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        if type(value) in SCHEMAS:
            SCHEMAS[type(value)].validate_value(value, Sizes())
        elif isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                self.validate_value(item, sizes)


class Array:
    """A numpy array with one entry of ``shape`` for each axis."""

    dtypes: tuple[np.dtype[Any], ...] = ()

    def __init__(self, *shape: str | int | None, allow_empty: bool = True) -> None:
        self._shape, self._allow_empty = shape, allow_empty

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        check_invariant(isinstance(value, np.ndarray), f"expected an array; got {type(value).__name__}")
        self._validate_layout(value, sizes)

    def _validate_layout(self, value: Any, sizes: Sizes) -> None:
        if self.dtypes and value.dtype not in self.dtypes:
            raise SchemaError(f"expected dtype {' or '.join(map(str, self.dtypes))}; got {value.dtype}")
        check_invariant(value.ndim == len(self._shape), f"expected ndim={len(self._shape)}; got shape {value.shape}")
        check_invariant(self._allow_empty or value.shape[0], f"expected a non-empty array; got shape {value.shape}")
        for dimension, size in zip(self._shape, value.shape, strict=True):
            sizes.bind(dimension, size)


class BoolArray(Array):
    dtypes = (np.dtype(bool),)


class IntArray(Array):
    dtypes = _INTEGER_DTYPES


class FloatArray(Array):
    """Its values may be NaN or infinite."""

    dtypes = _FLOAT_DTYPES


class FiniteArray(FloatArray):
    def validate_value(self, value: Any, sizes: Sizes) -> None:
        super().validate_value(value, sizes)
        check_invariant(np.isfinite(value).all(), "expected finite values; got NaN or infinity")


class FloatMatrix(FloatArray):
    """A dense or sparse array."""

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        (self._validate_layout if sparse.issparse(value) else super().validate_value)(value, sizes)


class IndexArray(IntArray):
    """A vector of integers from ``minimum`` up to, but excluding, the size of the dimension ``into``, once known."""

    def __init__(self, length: str | None, *, into: str, minimum: int = 0, allow_empty: bool = True) -> None:
        super().__init__(length, allow_empty=allow_empty)
        self._into, self._minimum = into, minimum

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        super().validate_value(value, sizes)
        if len(value):
            lowest, highest, stop = int(value.min()), int(value.max()), sizes.get(self._into, 2**31)
            check_invariant(
                self._minimum <= lowest and highest < stop,
                f"indices into {self._into!r} must lie in [{self._minimum}, {stop}); got {lowest} to {highest}",
            )


@dataclass(frozen=True)
class Integer:
    """An integer within inclusive limits. With ``dimension``, it is that dimension's size."""

    dimension: str | None = None
    minimum: int = 0
    maximum: int = 2**31 - 1

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        is_valid = type(value) is int and self.minimum <= value <= self.maximum
        check_invariant(is_valid, f"expected an integer in [{self.minimum}, {self.maximum}]; got {value!r:.40}")
        sizes.bind(self.dimension, value)


@dataclass(frozen=True)
class Satisfying:
    description: str
    predicate: Callable[[Any], bool]

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        check_invariant(self.predicate(value), f"expected {self.description}; got {value!r:.40}")


def make_choice_validator(*options: str) -> Satisfying:
    return Satisfying(f"one of {options}", lambda value: isinstance(value, str) and value in options)


FINITE = Satisfying("a finite number", lambda value: isinstance(value, int | float) and math.isfinite(value))
POSITIVE = Satisfying("a finite number above 0", lambda value: isinstance(value, int | float) and 0 < value < math.inf)


@dataclass(frozen=True)
class ListOf:
    """A list or tuple of any ``length``, or of that dimension's size."""

    item_type: FieldType
    length: str | int | None = None
    allow_empty: bool = True

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        validate_value(list | tuple, value, sizes)
        check_invariant(self.allow_empty or value, "expected a non-empty list")
        sizes.bind(self.length, len(value))
        for item in value:
            validate_value(self.item_type, item, sizes)


@dataclass(frozen=True)
class DictOf:
    """A dictionary with string keys."""

    value_type: FieldType

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        validate_value(dict, value, sizes)
        ListOf(str).validate_value(list(value), sizes)
        ListOf(self.value_type).validate_value(list(value.values()), sizes)


@dataclass(frozen=True)
class Nullable:
    field_type: FieldType

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        if value is not None:
            validate_value(self.field_type, value, sizes)


@dataclass(frozen=True)
class Omittable:
    """An attribute that an estimator has only under some settings."""

    field_type: FieldType

    def validate_value(self, value: Any, sizes: Sizes) -> None:
        validate_value(self.field_type, value, sizes)


# The fields that scikit-learn's ``validate_data`` sets.
ESTIMATOR_FIELDS: Mapping[str, Any] = frozendict(
    n_features_in_=Integer("features"), feature_names_in_=Omittable(Array("features"))
)
