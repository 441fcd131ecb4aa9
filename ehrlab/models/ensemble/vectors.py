"""A kernel type for a vector of float32 lanes, held in SIMD registers. numba would keep such accumulators in memory.

``lane_count`` must be a compile-time constant. An offset counts the elements of a C-ordered array, and is not checked.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types


def _register_intrinsic(function: Any) -> Any:
    return extending.intrinsic(prefer_literal=True)(function)


_INDEX, _FLOAT = ir.IntType(32), ir.FloatType()


class _VectorType(types.Type):
    def __init__(self, lane_count: int) -> None:
        self.lane_count = lane_count
        super().__init__(f"float32x{lane_count}")


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, ir.VectorType(_FLOAT, vector_type.lane_count))


@_register_intrinsic
def fill_vector(_context: Any, number: Any, lane_count: Any) -> Any:
    """Return a vector with ``number`` in every lane."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        count = lane_count.literal_value
        vector = builder.insert_element(ir.VectorType(_FLOAT, count)(None), args[0], _INDEX(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX, count)(None))

    return _VectorType(lane_count.literal_value)(types.float32, lane_count), generate_code


@_register_intrinsic
def load_vector(_context: Any, array: Any, offset: Any, lane_count: Any) -> Any:
    """Return the elements of a float32 or uint8 ``array`` from ``offset``."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = builder.load(_get_pointer(context, builder, signature, args, lane_count.literal_value), align=1)
        is_float = array.dtype == types.float32
        return vector if is_float else builder.uitofp(vector, context.get_value_type(signature.return_type))

    return _VectorType(lane_count.literal_value)(array, types.int64, lane_count), generate_code


@_register_intrinsic
def store_vector(_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write ``vector`` to the float32 ``array`` from ``offset``."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _get_pointer(context, builder, signature, args, vector.lane_count), align=4)
        return context.get_dummy_value()

    return types.none(array, types.int64, vector), generate_code


@_register_intrinsic
def add_vectors(_context: Any, first: Any, second: Any) -> Any:
    """Return ``first + second``, fused with a product in either where the CPU can."""
    return first(first, first), lambda _context, builder, _signature, args: builder.fadd(*args, flags=["contract"])


@_register_intrinsic
def multiply_vectors(_context: Any, first: Any, second: Any) -> Any:
    """Return ``first * second``."""
    return first(first, first), lambda _context, builder, _signature, args: builder.fmul(*args, flags=["contract"])


@_register_intrinsic
def select_where_less(_context: Any, first: Any, second: Any, values: Any) -> Any:
    """Return ``values`` in the lanes where ``first < second``, and 0 in the others."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[2].type(None))

    return first(first, first, first), generate_code


@_register_intrinsic
def sum_lanes(_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes, whose count is a power of two. It adds halves, in the same order on any CPU."""

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        total = args[0]
        while count := total.type.count // 2:
            halves = (ir.VectorType(_INDEX, count)(list(range(start, start + count))) for start in (0, count))
            total = builder.fadd(*(builder.shuffle_vector(total, total, half) for half in halves))
        return builder.extract_element(total, _INDEX(0))

    return types.float32(vector), generate_code


def _get_pointer(context: Any, builder: Any, signature: Any, args: Any, lane_count: int) -> Any:
    """Return a pointer to the vector at offset ``args[1]`` of the array ``args[0]``."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    vector_type = ir.VectorType(context.get_data_type(signature.args[0].dtype), lane_count)
    return builder.bitcast(builder.gep(data, [args[1]]), vector_type.as_pointer())
