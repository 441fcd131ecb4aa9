"""A kernel type for a mask of ``MASK_SIZE`` rows, held in SIMD registers. numba does not vectorize these operations.

In memory, a mask is one row of an int64 array of shape (masks, ``MASK_WORD_COUNT``). No operation checks bounds.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types

from ehrlab.models.forest.intrinsics import intrinsic

MASK_WORD_COUNT = 16
_WORD_SIZE = 64
MASK_SIZE = _WORD_SIZE * MASK_WORD_COUNT

_INDEX, _WORD = ir.IntType(32), ir.IntType(_WORD_SIZE)
_WORDS = ir.VectorType(_WORD, MASK_WORD_COUNT)


class _MaskType(types.Type):
    pass


@extending.register_model(_MaskType)
class _MaskModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, mask_type: Any) -> None:
        super().__init__(manager, mask_type, _WORDS)


_MASK = _MaskType("row_mask")


@intrinsic
def load_mask(_context: Any, masks: Any, index: Any) -> Any:
    """Return ``masks[index]``."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_get_row_pointer(context, builder, signature, args, _WORDS), align=8)

    return _MASK(masks, types.int64), generate_code


@intrinsic
def store_mask(_context: Any, masks: Any, index: Any, mask: Any) -> Any:
    """Set ``masks[index]`` to ``mask``."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _get_row_pointer(context, builder, signature, args, _WORDS), align=8)
        return context.get_dummy_value()

    return types.none(masks, types.int64, _MASK), generate_code


@intrinsic
def intersect_masks(_context: Any, first: Any, second: Any) -> Any:
    """Return the rows that are in both masks."""
    return _MASK(_MASK, _MASK), lambda _context, builder, _signature, args: builder.and_(*args)


@intrinsic
def toggle_rows(_context: Any, first: Any, second: Any) -> Any:
    """Return the rows that are in exactly one of the masks."""
    return _MASK(_MASK, _MASK), lambda _context, builder, _signature, args: builder.xor(*args)


@intrinsic
def has_rows(_context: Any, mask: Any) -> Any:
    """Return whether ``mask`` has a set bit."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        flags = builder.bitcast(builder.icmp_unsigned("!=", args[0], _WORDS(None)), ir.IntType(MASK_WORD_COUNT))
        return builder.icmp_unsigned("!=", flags, flags.type(0))

    return types.boolean(_MASK), generate_code


@intrinsic
def find_greater_rows(_context: Any, values: Any, index: Any, threshold: Any) -> Any:
    """Return the mask of ``values[index] > threshold``, for float32 ``values`` with ``MASK_SIZE`` columns."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, mask = ir.VectorType(ir.FloatType(), _WORD_SIZE), _WORDS(None)
        thresholds = builder.insert_element(floats(None), args[2], _INDEX(0))
        thresholds = builder.shuffle_vector(thresholds, thresholds, ir.VectorType(_INDEX, _WORD_SIZE)(None))
        row = _get_row_pointer(context, builder, signature, args, ir.ArrayType(floats, MASK_WORD_COUNT))
        for word in map(_INDEX, range(MASK_WORD_COUNT)):
            flags = builder.fcmp_ordered(">", builder.load(builder.gep(row, [_INDEX(0), word]), align=4), thresholds)
            mask = builder.insert_element(mask, builder.bitcast(flags, _WORD), word)
        return mask

    return _MASK(values, types.int64, types.float32), generate_code


@intrinsic
def append_bits(_context: Any, codes: Any, word_index: Any, word: Any) -> Any:
    """Shift the 64 ``codes`` of a mask's word left by one, and take their lowest bits from ``word``."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = ir.VectorType(context.get_data_type(codes.dtype), _WORD_SIZE)
        pointer = _get_row_pointer(context, builder, signature, args, integers)
        vector = builder.load(pointer, align=1)
        bits = builder.zext(builder.bitcast(args[2], ir.VectorType(ir.IntType(1), _WORD_SIZE)), integers)
        builder.store(builder.add(builder.add(vector, vector), bits), pointer, align=1)
        return context.get_dummy_value()

    return types.none(codes, types.int64, types.int64), generate_code


def _get_row_pointer(context: Any, builder: Any, signature: Any, args: Any, row_type: Any) -> Any:
    """View the C-ordered array ``args[0]`` as elements of ``row_type``, and return a pointer to element ``args[1]``."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(builder.bitcast(data, row_type.as_pointer()), [args[1]])
