"""Serialize a cohort, or tables derived from it, as raw arrays and JSON. Loading runs no code.

Unlike ``ehrlab.storage``, the format has no schema or migration, because only the code that wrote a snapshot reads
it. In exchange, its arrays are memory-mapped and not copied.
"""

import json
import mmap
import os
import struct
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import BaseModel
from xxhash import xxh3_64

from ehrlab.core.diagnostics import Diagnostic
from ehrlab.data.cohort import Cohort
from ehrlab.data.concepts import Ancestor
from ehrlab.data.joins import JoinMatches
from ehrlab.data.parsing.timestamps import Timestamps
from ehrlab.data.raw_table import RawColumn, RawTable
from ehrlab.data.record_annotations import RecordAnnotations
from ehrlab.data.records import Records
from ehrlab.data.row_filters import FilterCounts
from ehrlab.data.table_preparation import DatedJoin
from ehrlab.settings.base import Section

_DATACLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(Cohort, RawTable, RawColumn, Records, RecordAnnotations),
        *(Timestamps, DatedJoin, JoinMatches, FilterCounts),
    )
}
_ALIGNMENT = 64
# The offset of the JSON outline, and the XXH3 checksum of all earlier bytes. CRC-32 takes eight times as long.
_TRAILER = struct.Struct("<QQ")
_CAN_DELETE_MAPPED_FILES = os.name == "posix"  # on Windows, a mapped file would prevent the deletion of its study


def register_dataclasses(*classes: type) -> None:
    """Let snapshots hold instances of ``classes``, which a later layer defines."""
    _DATACLASSES.update({cls.__name__: cls for cls in classes})


def write_snapshot(value: Any, file: IO[bytes]) -> None:
    """Write ``value`` to the empty ``file``. Raise ``TypeError`` if it holds an unsupported type."""
    checksum = xxh3_64()
    written_arrays: dict[int, tuple[np.ndarray, int]] = {}  # by id, with its offset, so that each is written once

    def write_buffer(buffer: Any) -> int:
        padding = bytes(-file.tell() % _ALIGNMENT)
        offset = file.tell() + len(padding)
        for chunk in (padding, buffer):
            checksum.update(chunk)
            file.write(chunk)
        return offset

    def encode_items(items: Any) -> list[Any]:
        return [item if type(item) is str else encode_value(item) for item in items]

    def encode_value(item: Any) -> Any:
        match item:
            case np.generic():
                return item.item()
            case None | bool() | int() | float() | str():
                return item
            case np.ndarray() if item.dtype == object:
                return ["objects", encode_items(item)]
            case np.ndarray():
                if id(item) not in written_arrays:
                    written_arrays[id(item)] = item, write_buffer(np.ascontiguousarray(item).data)
                return ["array", item.dtype.str, item.shape, written_arrays[id(item)][1]]
            case pa.StringArray():
                _, offsets, text_bytes = (compact := pa.concat_arrays([item])).buffers()
                buffers = (np.frombuffer(buffer or b"", np.uint8) for buffer in (offsets, text_bytes))
                return ["strings", len(compact), *encode_items(buffers)]
            case pd.DataFrame():
                columns = [[name, str(column.dtype), encode_value(column.to_numpy())] for name, column in item.items()]
                is_default_index = item.index.equals(pd.RangeIndex(len(item)))
                return ["table", len(item), None if is_default_index else encode_value(item.index.to_numpy()), columns]
            case Diagnostic():
                return ["diagnostic", item.to_json()]
            case Ancestor():
                return ["ancestor", *item]
            case list() | tuple():
                return ["list" if isinstance(item, list) else "tuple", encode_items(item)]
            case dict() | frozendict():
                return [
                    "dict" if isinstance(item, dict) else "frozendict",
                    encode_items(item),
                    encode_items(item.values()),
                ]
            case Section():
                set_values = {name: getattr(item, name) for name in item.model_fields_set}
                return ["settings", type(item).__name__, encode_value(set_values)]
            case _ if is_dataclass(item) and type(item) in _DATACLASSES.values():
                return ["object", type(item).__name__, encode_items(getattr(item, each.name) for each in fields(item))]
        raise TypeError(f"A snapshot cannot hold a value of type {type(item).__name__}.")

    outline_offset = write_buffer(json.dumps(encode_value(value)).encode())
    file.write(_TRAILER.pack(outline_offset, checksum.intdigest()))


def read_snapshot(path: Path) -> Any:
    """Return the value saved in ``path``. Raise ``ValueError`` if the file is truncated or corrupt."""
    with path.open("rb") as file:
        content = memoryview(
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            if _CAN_DELETE_MAPPED_FILES
            else np.fromfile(file, np.uint8).data
        )
    body, trailer = content[: -_TRAILER.size], content[-_TRAILER.size :]
    if not len(body) or _TRAILER.unpack(trailer)[1] != xxh3_64(body).intdigest():
        raise ValueError(f"The checksum of {path.name} does not match its content.")
    settings_classes: dict[str, type[BaseModel]] = {cls.__name__: cls for cls in Section.__subclasses__()}
    settings_classes |= {cls.__name__: cls for base in Section.__subclasses__() for cls in base.__subclasses__()}

    def decode_items(items: list[Any]) -> list[Any]:
        return [decode_value(item) if type(item) is list else item for item in items]

    def decode_value(item: Any) -> Any:
        match item:
            case ["objects", items]:
                return np.fromiter(decode_items(items), object, len(items))
            case ["array", dtype, shape, offset]:
                return np.frombuffer(body, dtype, np.prod(shape, dtype=int), offset).reshape(shape)
            case ["strings", length, *buffers]:
                return pa.StringArray.from_buffers(length, *map(pa.py_buffer, decode_items(buffers)))
            case ["table", row_count, labels, columns]:
                index = pd.RangeIndex(row_count) if labels is None else pd.Index(decode_value(labels))
                series = {name: pd.Series(decode_value(values), index, dtype) for name, dtype, values in columns}
                return pd.DataFrame(series, index)
            case ["diagnostic", diagnostic_fields]:
                return Diagnostic.from_json(diagnostic_fields)
            case ["ancestor", *ancestor_fields]:
                return Ancestor(*ancestor_fields)
            case ["list", items]:
                return decode_items(items)
            case ["tuple", items]:
                return tuple(decode_items(items))
            case ["dict" | "frozendict" as kind, keys, values]:
                return (dict if kind == "dict" else frozendict)(
                    zip(decode_items(keys), decode_items(values), strict=True)
                )
            case ["settings", class_name, set_values]:
                return settings_classes[class_name].model_construct(**decode_value(set_values))
            case ["object", class_name, values]:
                return _DATACLASSES[class_name](*decode_items(values))
        return item

    return decode_value(json.loads(bytes(body[_TRAILER.unpack(trailer)[0] :])))
