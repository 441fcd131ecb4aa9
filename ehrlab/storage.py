"""Serialize fitted objects as arrays and JSON. Loading runs no code, and rebuilds only registered classes."""

import json
import zipfile
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from itertools import chain
from typing import IO, Any

import numpy as np
import pandas as pd
from scipy import sparse

from ehrlab.core.diagnostics import Diagnostic
from ehrlab.core.errors import InputError
from ehrlab.core.migration import FORMAT, migrate_object
from ehrlab.core.schema import (
    SCHEMAS,
    AnyValue,
    FieldType,
    IndexArray,
    Schema,
    SchemaError,
    Sizes,
    check_invariant,
)

_CLASSES_BY_TAG: dict[str, type] = {}
_OUTLINE_NAME = "outline"  # the archive member that holds the JSON document
_MIN_DICTIONARY_ENCODED_SIZE = 2048  # elements; also the length of the prefix that is tested for repeated values
_MIN_ROW_ENCODED_LENGTH = 64  # of a list
_SHARED_ROW_COUNT = 2**17  # decoded rows that are reused, since the folds' models describe the same features


def register_serializable[Class: type](type_tag: str, /, **fields: FieldType) -> Callable[[Class], Class]:
    """Register a class for serialization.

    Parameters
    ----------
    type_tag
        Identifies the class in files, so the class itself can be renamed or moved.
    fields
        The type of every instance attribute (see ``ehrlab.core.schema``). Renaming or adding one changes the format,
        and needs an entry in ``ehrlab.core.migration``.
    """

    def register_class(cls: Class) -> Class:
        if _CLASSES_BY_TAG.setdefault(type_tag, cls) is not cls:
            raise TypeError(f"Type tag {type_tag!r} is registered twice.")
        SCHEMAS[cls] = Schema(type_tag, fields)
        return cls

    return register_class


def save(value: Any, file: IO[bytes]) -> None:
    """Write ``value`` to ``file`` as a compressed ``.npz`` archive.

    Parameters
    ----------
    value : object
        A fitted estimator or other registered object, or arrays, tables, scalars and containers of them.
    file : binary file
        Open for writing.
    """
    arrays: dict[str, Any] = {}

    def add_array(array: np.ndarray) -> str:
        arrays[name := f"a{len(arrays)}"] = array
        return name

    def encode_value(item: Any) -> Any:
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, np.generic):
            return item.item()
        if isinstance(item, np.ndarray):
            if item.dtype == object:  # which numpy would pickle
                return {"object_array": encode_value(item.tolist())}
            if encoded := _encode_as_dictionary(item):
                return {"dictionary": add_array(encoded[0]), "codes": add_array(encoded[1])}
            return {"array": add_array(item)}
        if isinstance(item, list):
            return _encode_uniform_list(item) or [encode_value(element) for element in item]
        if isinstance(item, tuple):
            return {"tuple": encode_value(list(item))}
        if isinstance(item, dict):
            return {"dict": [[encode_value(key), encode_value(element)] for key, element in item.items()]}
        if isinstance(item, pd.DataFrame):
            return {"table": encode_value(item.to_dict("list"))}
        if isinstance(item, Diagnostic):
            return {"diagnostic": item.to_json()}
        if sparse.issparse(item):
            matrix = item.tocsr()
            return {"sparse": encode_value([matrix.data, matrix.indices, matrix.indptr]), "shape": matrix.shape}
        if (schema := SCHEMAS.get(type(item))) is None:
            raise TypeError(f"Cannot serialize {type(item).__name__}: it is not marked @register_serializable.")
        schema.check_field_names(state := _get_state(item))
        return {"type": schema.type_tag, "fields": {name: encode_value(element) for name, element in state.items()}}

    document = json.dumps({"format": FORMAT, "value": encode_value(value)})
    # Zstandard is three times as fast as Deflate. The outline uses Deflate, so that any release can read the format.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in {_OUTLINE_NAME: np.frombuffer(document.encode(), np.uint8), **arrays}.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            member.compress_type = zipfile.ZIP_DEFLATED if name == _OUTLINE_NAME else zipfile.ZIP_ZSTANDARD
            member.compress_level = 1
            with archive.open(member, "w", force_zip64=array.nbytes > 2**30) as stream:
                np.lib.format.write_array(stream, array, allow_pickle=False)


def _get_state(instance: Any) -> dict[str, Any]:
    """Return the attributes of ``instance``, except the values of its cached properties."""
    attributes, cls = vars(instance).copy(), type(instance)
    return {name: attributes[name] for name in attributes if not isinstance(getattr(cls, name, None), cached_property)}


def _encode_uniform_list(items: list[Any]) -> Any:
    """Encode a long list of scalars, or of tuples or objects that hold only strings, without recursion. Else None."""
    if len(items) < _MIN_ROW_ENCODED_LENGTH:
        return None
    item_types, header = set(map(type, items)), dict[str, Any]()
    if item_types <= {bool, int, float, str}:
        return items
    if len(item_types) == 1 and (schema := SCHEMAS.get(type(items[0]))):
        states = list(map(vars, items))
        if set(map(tuple, states)) != {tuple(schema.fields)}:
            return None
        items, header = [tuple(state.values()) for state in states], {"type": schema.type_tag, "names": [*states[0]]}
    elif item_types != {tuple}:
        return None
    return header | {"rows": items} if set(map(type, chain.from_iterable(items))) == {str} else None


def _encode_as_dictionary(array: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the distinct values of ``array`` and each element's index among them, or None if few values repeat.

    Values are compared by their bits, so the encoding is lossless. It halves the compressed size of a forest.
    """
    if array.size < _MIN_DICTIONARY_ENCODED_SIZE or array.dtype.str[:2] not in ("<f", "<i", "<u"):
        return None
    if array.itemsize not in (4, 8) or not array.flags.c_contiguous:
        return None
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    if len(pd.unique(bits[:_MIN_DICTIONARY_ENCODED_SIZE])) > _MIN_DICTIONARY_ENCODED_SIZE // 2:
        return None
    codes, distinct_bits = pd.factorize(bits)
    if len(distinct_bits) > min(2**16, array.size // 4):
        return None
    return distinct_bits.view(array.dtype), codes.astype(np.min_scalar_type(len(distinct_bits) - 1)).reshape(
        array.shape
    )


def load(file: IO[bytes], *, name: str) -> Any:
    """Read and validate the value saved in ``file``. The modules of its classes must have been imported.

    Parameters
    ----------
    file : binary file
        An archive written by ``save``.
    name : str
        The file's name, for error messages.

    Returns
    -------
    object
        The saved value.

    Raises
    ------
    InputError
        If the file is corrupt, has a newer format, or does not match its classes' schemas.
    """
    format_version = None
    try:
        with np.load(file, allow_pickle=False) as arrays:
            document = json.loads(arrays[_OUTLINE_NAME].tobytes())
            format_version = document["format"]
            if format_version > FORMAT:
                raise InputError(
                    f"{name} was saved by a newer ehrlab (format_version={format_version}). Upgrade to open it."
                )
            value = _decode_document(document["value"], arrays, format_version)
        AnyValue().validate_value(value, Sizes())
        return value
    except MemoryError, InputError:
        raise
    except SchemaError as error:
        raise InputError(
            f"Cannot deserialize {name}: {error} (format_version={format_version}). Upgrade ehrlab or rerun the study."
        ) from error
    except Exception as error:  # the zip, numpy and JSON readers raise many types on corrupt input
        raise InputError(
            f"Cannot deserialize {name}: the file is damaged ({type(error).__name__}). Restore it or rerun the study."
        ) from error


def _decode_document(root: Any, arrays: Mapping[str, Any], format_version: int) -> Any:
    def decode_value(item: Any) -> Any:
        if isinstance(item, list):
            return [decode_value(element) for element in item]
        if not isinstance(item, dict):
            return item
        match migrate_object(item, format_version):
            case {"array": key}:
                return arrays[key]
            case {"dictionary": values_key, "codes": codes_key}:
                values = arrays[values_key]
                check_invariant(values.ndim == 1 and values.itemsize <= 8, "a dictionary must be a vector of numbers")
                return values.take(arrays[codes_key])
            case {"object_array": items}:
                return np.array(decode_value(items), object)
            case {"tuple": elements}:
                return tuple(decode_value(elements))
            case {"dict": pairs}:
                return dict(decode_value(pairs))
            case {"table": columns}:
                return pd.DataFrame(decode_value(columns))
            case {"diagnostic": fields}:
                return Diagnostic.from_json(fields)
            case {"sparse": elements, "shape": shape}:
                return _build_sparse_matrix(*decode_value(elements), shape=tuple(shape))
            case {"type": type_tag, "fields": fields}:
                return _build_instance(type_tag, {name: decode_value(element) for name, element in fields.items()})
            case {"rows": rows}:
                check_invariant(set(map(type, chain.from_iterable(rows))) <= {str}, "rows must hold only strings")
                header = (item["type"], *item["names"]) if "type" in item else ()
                return [_decode_row(header, tuple(row)) for row in rows]
        raise SchemaError(f"no encoding has the keys {sorted(item)!r:.80}")

    return decode_value(root)


def _build_instance(type_tag: str, fields: Mapping[str, Any]) -> Any:
    check_invariant(type_tag in _CLASSES_BY_TAG, f"type tag {type_tag!r:.80} is not registered")
    instance: Any = object.__new__(_CLASSES_BY_TAG[type_tag])
    vars(instance).update(fields)
    return instance


@lru_cache(maxsize=_SHARED_ROW_COUNT)
def _decode_row(header: tuple[str, ...], row: tuple[str, ...]) -> Any:
    """Return ``row``, or the object whose fields it holds. ``header`` is then the type tag and the field names."""
    return _build_instance(header[0], dict(zip(header[1:], row, strict=True))) if header else row


def _build_sparse_matrix(data: Any, indices: Any, indptr: Any, *, shape: tuple[int, int]) -> sparse.csr_array:
    """scipy's compiled routines trust ``indices`` and ``indptr``, and its constructor checks only their lengths."""
    sizes = Sizes(columns=shape[1], offsets=len(data) + 1)
    IndexArray(None, into="columns").validate_value(indices, sizes)
    IndexArray(None, into="offsets").validate_value(indptr, sizes)
    check_invariant((indptr[:-1] <= indptr[1:]).all(), "the indptr of a sparse matrix must be non-decreasing")
    return sparse.csr_array((data, indices, indptr), shape=shape)
