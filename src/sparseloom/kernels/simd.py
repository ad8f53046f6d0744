"""Eight float32 lanes as a Numba type, with prefetching and raw pointers.

LLVM vectorises a short loop poorly, and a sum only by reordering it. With explicit vectors, a kernel is vectorised at
every dim and its result doesn't depend on the processor's vector width. A row is walked as

    for k in range(0, dim, LANES):
        save(out, k, dim - k, 0.5 * load(row, k, dim - k))

Vectors take + - * / with each other and with numbers, which are rounded to float32 first.

Most of this file is Numba intrinsics. The function `_load` below defines the `load` that kernels call: it is given the
types of the arguments, and returns a signature and a function that generates the LLVM code.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from sparseloom.kernels.jit import Native, inline

LANES = 8

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT_VECTOR = ir.VectorType(_I32, LANES)
_ZEROS = ir.Constant(_VECTOR, None)


class _VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for a `_VECTOR`."""


vector_type = _VectorType("float32x8")
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR))


# Generating code.


def splat(builder: Any, scalar: Any, num_lanes: int = LANES) -> Any:
    """Generate a vector with `scalar` in every lane."""
    zeros = ir.Constant(ir.VectorType(scalar.type, num_lanes), None)
    in_first_lane = builder.insert_element(zeros, scalar, _I32(0))
    all_from_first_lane = ir.Constant(ir.VectorType(_I32, num_lanes), None)
    return builder.shuffle_vector(in_first_lane, zeros, all_from_first_lane)


def _call_llvm(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    """Generate a call of one of LLVM's own functions."""
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _as_vector(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    """Return a vector as it is, and a number as a float32 in every lane."""
    if numba_type == vector_type:
        return value
    return splat(builder, context.cast(builder, value, numba_type, types.float32))


def _as_vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    arguments = zip(values, signature.args, strict=True)
    return [_as_vector(context, builder, value, numba_type) for value, numba_type in arguments]


def _element_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Generate the address of `source[index]`, which are an intrinsic's first two arguments.

    The source is an array or a pointer.
    """
    source, index = values[:2]
    source_type, index_type = signature.args[:2]
    if isinstance(source_type, types.Array):
        source = context.make_array(source_type)(context, builder, source).data
    return builder.gep(source, [context.cast(builder, index, index_type, types.int64)])


def _branch_on_remaining(
    builder: Any,
    remaining: Any,
    *,
    all_lanes: Callable[[], None],
    one_lane: Callable[[], None],
    masked_lanes: Callable[[Any], None],
) -> None:
    """Branch on how many floats remain. One has its own path, as linear models have nothing else."""
    with builder.if_else(builder.icmp_signed(">=", remaining, _I64(LANES))) as (enough, too_few):
        with enough:
            all_lanes()
        with too_few, builder.if_else(builder.icmp_signed("==", remaining, _I64(1))) as (just_one, several):
            with just_one:
                one_lane()
            with several:
                lane_numbers = ir.Constant(_INT_VECTOR, list(range(LANES)))
                limit = splat(builder, builder.trunc(remaining, _I32))
                masked_lanes(builder.icmp_signed("<", lane_numbers, limit))


# Reading and writing.


def _load(_: Any, source: Any, index: Any, remaining: Any) -> Any:
    """Return `source[index : index + min(remaining, LANES)]`, padded with zeros."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _element_pointer(context, builder, signature, values)
        pointer = builder.bitcast(first, _VECTOR.as_pointer())
        result = cgutils.alloca_once(builder, _VECTOR)

        def all_lanes() -> None:
            builder.store(builder.load(pointer, align=4), result)

        def one_lane() -> None:
            builder.store(builder.insert_element(_ZEROS, builder.load(first), _I32(0)), result)

        def masked_lanes(mask: Any) -> None:
            loaded = _call_llvm(builder, "llvm.masked.load.v8f32.p0", _VECTOR, pointer, _I32(4), mask, _ZEROS)
            builder.store(loaded, result)

        _branch_on_remaining(builder, values[2], all_lanes=all_lanes, one_lane=one_lane, masked_lanes=masked_lanes)
        return builder.load(result)

    return vector_type(source, index, types.int64), generate


def _save(_: Any, target: Any, index: Any, remaining: Any, value: Any) -> Any:
    """Write the first `min(remaining, LANES)` lanes of `value` to `target[index:]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first = _element_pointer(context, builder, signature, values)
        pointer = builder.bitcast(first, _VECTOR.as_pointer())
        vector = _as_vector(context, builder, values[3], value)

        def all_lanes() -> None:
            builder.store(vector, pointer, align=4)

        def one_lane() -> None:
            builder.store(builder.extract_element(vector, _I32(0)), first)

        def masked_lanes(mask: Any) -> None:
            _call_llvm(builder, "llvm.masked.store.v8f32.p0", ir.VoidType(), vector, pointer, _I32(4), mask)

        _branch_on_remaining(builder, values[2], all_lanes=all_lanes, one_lane=one_lane, masked_lanes=masked_lanes)

    return types.none(target, index, types.int64, value), generate


def _stream(_: Any, target: Any, index: Any, vector: Any) -> Any:
    """Write all lanes to `target[index:]`, which must be aligned, past the cache.

    Another thread may see the write late, unless an atomic operation follows, as one does after each task of a kernel.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first = _element_pointer(context, builder, signature, values)
        store = builder.store(values[2], builder.bitcast(first, _VECTOR.as_pointer()), align=4 * LANES)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.none(target, index, vector), generate


def _copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes between two addresses. The two ranges may overlap."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = builder.inttoptr(values[0], cgutils.voidptr_t)
        source = builder.inttoptr(values[1], cgutils.voidptr_t)
        cgutils.raw_memmove(builder, target, source, values[2], 1)

    return types.none(types.int64, types.int64, types.int64), generate


def _prefetch_to(cache_level: int) -> Native:
    """Return a function that starts fetching the line of `source[index]` into a cache. No address can fault."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_element_pointer(context, builder, signature, values), cgutils.voidptr_t)
        for_reading = _I32(0)
        locality = _I32(4 - cache_level)
        of_data = _I32(1)
        _call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, locality, of_data)

    return intrinsic(lambda _, source, index: (types.none(source, index), generate))


load: Native = intrinsic(_load)
save: Native = intrinsic(_save)
stream: Native = intrinsic(_stream)
copy_bytes: Native = intrinsic(_copy_bytes)
prefetch = _prefetch_to(1)
prefetch_far = _prefetch_to(2)
"""For what lies in main memory. The second level can wait for several times as many lines at once as the first."""


# Arithmetic.


def _sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes, added in a fixed tree."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums = values[0]
        for distance in (4, 2, 1):
            partners = ir.Constant(_INT_VECTOR, [lane ^ distance for lane in range(LANES)])
            sums = builder.fadd(sums, builder.shuffle_vector(sums, _ZEROS, partners))
        return builder.extract_element(sums, _I32(0))

    return types.float32(vector), generate


def _lanewise(instruction: Callable[..., Any], arity: int) -> Native:
    """Return a function of vectors or numbers, whose code `instruction(builder, *vectors)` generates."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return instruction(builder, *_as_vectors(context, builder, signature, values))

    if arity == 1:
        return intrinsic(lambda _, a: (vector_type(a), generate))
    return intrinsic(lambda _, a, b: (vector_type(a, b), generate))


def _define_operator(symbol: Any, instruction: str) -> None:
    """Let a Python operator take two vectors, or a vector and a number."""

    def result_type(a: Any, b: Any) -> Any:
        return vector_type if vector_type in (a, b) else None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b = _as_vectors(context, builder, signature, values)
        return getattr(builder, instruction)(a, b)

    type_callable(symbol)(lambda _: result_type)
    lower_builtin(symbol, _VectorType, _VectorType)(generate)
    lower_builtin(symbol, _VectorType, types.Number)(generate)
    lower_builtin(symbol, types.Number, _VectorType)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

sum_lanes: Native = intrinsic(_sum_lanes)
broadcast = _lanewise(lambda builder, a: a, arity=1)
"""Return a vector with a number in every lane."""
sqrt = _lanewise(lambda builder, a: _call_llvm(builder, "llvm.sqrt.v8f32", _VECTOR, a), arity=1)
absolute = _lanewise(lambda builder, a: _call_llvm(builder, "llvm.fabs.v8f32", _VECTOR, a), arity=1)
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), arity=2)
"""Return the larger of each pair of lanes, or the second if either is NaN."""
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b), arity=2)
"""Return the smaller of each pair of lanes, or the second if either is NaN."""
if_positive = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, _ZEROS), b, _ZEROS), arity=2)
"""Return the second argument where the first is positive, and else 0."""


# Searching.


def _first_candidate(_: Any, words: Any, index: Any, skip: Any, pattern: Any, slack: Any) -> Any:
    """Return the first lane, from `skip` on, of the uint32s `words[index : index + LANES]` that is a candidate.

    A candidate is 0, or its XOR with `pattern` is at most `slack`. If there is none, the result is LANES.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _element_pointer(context, builder, signature, values)
        lanes = builder.load(builder.bitcast(first, _INT_VECTOR.as_pointer()), align=4)
        skip, pattern, slack = (builder.trunc(value, _I32) for value in values[2:])

        difference = builder.xor(lanes, splat(builder, pattern))
        is_near = builder.icmp_unsigned("<=", difference, splat(builder, slack))
        is_zero = builder.icmp_unsigned("==", lanes, ir.Constant(_INT_VECTOR, None))
        is_candidate = builder.or_(is_near, is_zero)

        bits = builder.zext(builder.bitcast(is_candidate, ir.IntType(LANES)), _I32)
        bits = builder.and_(bits, builder.shl(_I32(-1), skip))
        bits = builder.or_(bits, _I32(1 << LANES))
        return builder.zext(builder.cttz(bits, cgutils.true_bit), _I64)

    return types.int64(words, index, types.int64, types.int64, types.int64), generate


def _matches(_: Any, data: Any, index: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a bit for each of the 64 bytes from `data[index]` on, which says whether it is one of `a`, `b` and `c`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        block_type = ir.VectorType(ir.IntType(8), 64)
        first = _element_pointer(context, builder, signature, values)
        block = builder.load(builder.bitcast(first, block_type.as_pointer()), align=1)
        comparisons = []
        for byte in values[2:]:
            wanted = splat(builder, builder.trunc(byte, block_type.element), 64)
            comparisons.append(builder.icmp_unsigned("==", block, wanted))
        return builder.bitcast(reduce(builder.or_, comparisons), _I64)

    return types.uint64(data, index, types.int64, types.int64, types.int64), generate


first_candidate: Native = intrinsic(_first_candidate)
matches: Native = intrinsic(_matches)


# Pointers.


def _stack_of(element_type: Any) -> Native:
    """Return a function from a constant to a pointer to so many elements, which last as long as its caller."""

    def allocate(_: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            with builder.goto_entry_block():
                return builder.alloca(context.get_value_type(element_type), count.literal_value)

        return types.CPointer(element_type)(count), generate

    return intrinsic(prefer_literal=True)(allocate)


def _pointer_to(element_type: Any) -> Native:
    """Return a function from an address to a pointer, which indexes like an array of `element_type`."""

    def pointer_at(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element_type)(types.int64), generate

    return intrinsic(pointer_at)


def _like_at(_: Any, array: Any, address: Any) -> Any:
    """Return an address as a pointer to elements of the same type as `array`'s."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[1], context.get_value_type(signature.return_type))

    return types.CPointer(array.dtype)(array, types.int64), generate


stack_words = _stack_of(types.uint32)
stack_floats = _stack_of(types.float32)
like_at: Native = intrinsic(_like_at)
floats_at = _pointer_to(types.float32)
doubles_at = _pointer_to(types.float64)
uint16s_at = _pointer_to(types.uint16)
uint32s_at = _pointer_to(types.uint32)
uint64s_at = _pointer_to(types.uint64)
int64s_at = _pointer_to(types.int64)


# Whole rows. A target or a source is a float32 array or pointer.


@inline
def copy_row(target: Native, target_start: int, source: Native, source_start: int, dim: int) -> None:
    """Copy `dim` floats from `source[source_start:]` to `target[target_start:]`."""
    for k in range(0, dim, LANES):
        save(target, target_start + k, dim - k, load(source, source_start + k, dim - k))


@inline
def stream_row(target: Native, target_start: int, source: Native, source_start: int, dim: int) -> None:
    """Copy a row past the cache. The target must be aligned, and `dim` a multiple of LANES."""
    for k in range(0, dim, LANES):
        stream(target, target_start + k, load(source, source_start + k, LANES))


@inline
def add_row(target: Native, target_start: int, source: Native, source_start: int, dim: int) -> None:
    """Add `dim` floats from `source[source_start:]` to `target[target_start:]`."""
    for k in range(0, dim, LANES):
        sums = load(target, target_start + k, dim - k) + load(source, source_start + k, dim - k)
        save(target, target_start + k, dim - k, sums)


@inline
def clear_row(target: Native, target_start: int, dim: int) -> None:
    """Write `dim` zeros to `target[target_start:]`."""
    for k in range(0, dim, LANES):
        save(target, target_start + k, dim - k, broadcast(0))
