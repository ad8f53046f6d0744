"""Eight float32 lanes as a Numba type, with prefetching and raw pointers.

LLVM vectorises a short loop poorly, and a sum only by reordering it. With explicit vectors, a kernel is vectorised at
every dim and its result doesn't depend on the processor's vector width. A row is walked as

    for k in range(0, dim, LANES):
        save(out, k, dim - k, 0.5 * load(row, k, dim - k))

Vectors take + - * / with each other and with numbers, which are rounded to float32 first.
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

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_ZEROS = ir.Constant(_VECTOR, None)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_vector = _VectorType("float32x8")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def splat(builder: Any, scalar: Any, count: int = LANES) -> Any:
    """The code for a vector with this in every lane."""
    lanes = ir.Constant(ir.VectorType(scalar.type, count), None)
    first = builder.insert_element(lanes, scalar, _I32(0))
    return builder.shuffle_vector(first, lanes, ir.Constant(ir.VectorType(_I32, count), None))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == _vector else splat(builder, context.cast(builder, value, kind, types.float32))


def _element(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    """The address of `values[0][values[1]]`, for an array or a pointer."""
    base = values[0]
    if isinstance(kinds[0], types.Array):
        base = context.make_array(kinds[0])(context, builder, base).data
    return builder.gep(base, [context.cast(builder, values[1], kinds[1], types.int64)])


def _by_length(builder: Any, left: Any, whole: Callable[[], Any], one: Callable[[], Any], some: Any) -> None:
    """Branch on how many lanes are left. One lane has its own path as linear models have nothing else."""
    with builder.if_else(builder.icmp_signed(">=", left, _I64(LANES))) as (enough, short):
        with enough:
            whole()
        with short, builder.if_else(builder.icmp_signed("==", left, _I64(1))) as (single, several):
            with single:
                one()
            with several:
                lanes = ir.Constant(ir.VectorType(_I32, LANES), list(range(LANES)))
                some(builder.icmp_signed("<", lanes, splat(builder, builder.trunc(left, _I32))))


def _load(_: Any, source: Any, at: Any, left: Any) -> Any:
    """`source[at : at + min(left, LANES)]`, padded with zeros."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _element(context, builder, signature.args, values)
        lanes = builder.bitcast(first, _VECTOR.as_pointer())
        result = cgutils.alloca_once(builder, _VECTOR)
        _by_length(
            builder,
            values[2],
            lambda: builder.store(builder.load(lanes, align=4), result),
            lambda: builder.store(builder.insert_element(_ZEROS, builder.load(first), _I32(0)), result),
            lambda mask: builder.store(
                _call(builder, "llvm.masked.load.v8f32.p0", _VECTOR, lanes, _I32(4), mask, _ZEROS), result
            ),
        )
        return builder.load(result)

    return _vector(source, at, types.int64), generate


def _save(_: Any, target: Any, at: Any, left: Any, value: Any) -> Any:
    """Write the first `min(left, LANES)` lanes to `target[at:]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first = _element(context, builder, signature.args, values)
        lanes = builder.bitcast(first, _VECTOR.as_pointer())
        vector = _as_vector(context, builder, values[3], value)
        _by_length(
            builder,
            values[2],
            lambda: builder.store(vector, lanes, align=4),
            lambda: builder.store(builder.extract_element(vector, _I32(0)), first),
            lambda mask: _call(builder, "llvm.masked.store.v8f32.p0", ir.VoidType(), vector, lanes, _I32(4), mask),
        )

    return types.none(target, at, types.int64, value), generate


def _total(_: Any, vector: Any) -> Any:
    """The sum of the lanes, in a fixed tree."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums = values[0]
        for distance in (4, 2, 1):
            partners = ir.Constant(ir.VectorType(_I32, LANES), [lane ^ distance for lane in range(LANES)])
            sums = builder.fadd(sums, builder.shuffle_vector(sums, _ZEROS, partners))
        return builder.extract_element(sums, _I32(0))

    return types.float32(vector), generate


def _first_candidate(_: Any, words: Any, at: Any, skip: Any, pattern: Any, slack: Any) -> Any:
    """The first lane from `skip` on of the uint32s `words[at : at + LANES]` that is 0, or whose XOR with `pattern` is
    at most `slack`; else LANES."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(_I32, LANES)
        lanes = builder.load(
            builder.bitcast(_element(context, builder, signature.args, values), kind.as_pointer()), align=4
        )
        skipped, wanted, most = (builder.trunc(value, _I32) for value in values[2:])
        near = builder.icmp_unsigned("<=", builder.xor(lanes, splat(builder, wanted)), splat(builder, most))
        hits = builder.or_(near, builder.icmp_unsigned("==", lanes, ir.Constant(kind, None)))
        bits = builder.and_(
            builder.zext(builder.bitcast(hits, ir.IntType(LANES)), _I32), builder.shl(_I32(-1), skipped)
        )
        return builder.zext(builder.cttz(builder.or_(bits, _I32(1 << LANES)), cgutils.true_bit), _I64)

    return types.int64(words, at, types.int64, types.int64, types.int64), generate


def _matches(_: Any, data: Any, at: Any, a: Any, b: Any, c: Any) -> Any:
    """A bit for each of the 64 bytes from `data[at]` on: whether it is one of these three."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.VectorType(ir.IntType(8), 64)
        found = builder.load(
            builder.bitcast(_element(context, builder, signature.args, values), kind.as_pointer()), align=1
        )
        wanted = (splat(builder, builder.trunc(each, kind.element), 64) for each in values[2:])
        return builder.bitcast(reduce(builder.or_, (builder.icmp_unsigned("==", found, each) for each in wanted)), _I64)

    return types.uint64(data, at, *[types.int64] * 3), generate


def _look_up(_: Any, table: Any, at: Any) -> Any:
    """`table[at]` of float32s. LLVM would vectorise a loop of plain ones with gathers, which are slower."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_element(context, builder, signature.args, values), "unordered", 4)

    return types.float32(table, at), generate


def _prefetch_to(level: int) -> Native:
    """A function that starts fetching the line of `source[at]` into the cache of a level. No address can fault."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_element(context, builder, signature.args, values), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(4 - level), _I32(1))

    return intrinsic(lambda _, source, at: (types.none(source, at), generate))


def _stream(_: Any, target: Any, at: Any, value: Any) -> Any:
    """Write all lanes to `target[at:]`, which must be aligned, past the cache.

    Another thread may see the write late, unless an atomic operation follows, as one does after each piece of a kernel.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        lanes = builder.bitcast(_element(context, builder, signature.args, values), _VECTOR.as_pointer())
        store = builder.store(values[2], lanes, align=4 * LANES)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.none(target, at, value), generate


def _copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Between two addresses, which may overlap."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to, at = (builder.inttoptr(address, cgutils.voidptr_t) for address in values[:2])
        cgutils.raw_memmove(builder, to, at, values[2], 1)

    return types.none(types.int64, types.int64, types.int64), generate


def _stack_of(element: Any) -> Native:
    """A function from a constant to a pointer to so many elements, which last as long as the calling function."""

    def allocate(_: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            with builder.goto_entry_block():
                return builder.alloca(context.get_value_type(element), count.literal_value)

        return types.CPointer(element)(count), generate

    return intrinsic(prefer_literal=True)(allocate)


def _pointer_to(element: Any) -> Native:
    """A function from an address to something that indexes like an array of `element`."""

    def at(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return intrinsic(at)


def _like_at(_: Any, example: Any, address: Any) -> Any:
    """The same for the elements of an array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[1], context.get_value_type(signature.return_type))

    return types.CPointer(example.dtype)(example, types.int64), generate


def _lanewise(instruction: Callable[..., Any], arity: int) -> Native:
    """A function of vectors or numbers that is one LLVM instruction."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return instruction(builder, *(_as_vector(context, builder, value, kind) for value, kind in pairs))

    if arity == 1:
        return intrinsic(lambda _, a: (_vector(a), generate))
    return intrinsic(lambda _, a, b: (_vector(a, b), generate))


def _define_operator(symbol: Any, instruction: str) -> None:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b = (_as_vector(context, builder, *pair) for pair in zip(values, signature.args, strict=True))
        return getattr(builder, instruction)(a, b)

    type_callable(symbol)(lambda _: lambda a, b: _vector if _vector in (a, b) else None)
    for operands in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(symbol, *operands)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

load: Native = intrinsic(_load)
save: Native = intrinsic(_save)
total: Native = intrinsic(_total)
first_candidate: Native = intrinsic(_first_candidate)
matches: Native = intrinsic(_matches)
look_up: Native = intrinsic(_look_up)
prefetch = _prefetch_to(1)
# For what lies in main memory. The second level can wait for several times as many lines at once as the first.
prefetch_far = _prefetch_to(2)
stream: Native = intrinsic(_stream)
copy_bytes: Native = intrinsic(_copy_bytes)
stack_words = _stack_of(types.uint32)
stack_floats = _stack_of(types.float32)

spread = _lanewise(lambda builder, a: a, 1)
sqrt = _lanewise(lambda builder, a: _call(builder, "llvm.sqrt.v8f32", _VECTOR, a), 1)
magnitude = _lanewise(lambda builder, a: _call(builder, "llvm.fabs.v8f32", _VECTOR, a), 1)
# Both give the second argument where the first is NaN.
at_least = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b), 2)
at_most = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b), 2)
# The second argument where the first is positive, and else 0.
if_positive = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, _ZEROS), b, _ZEROS), 2)

like_at: Native = intrinsic(_like_at)
floats_at = _pointer_to(types.float32)
doubles_at = _pointer_to(types.float64)
uint16s_at = _pointer_to(types.uint16)
uint32s_at = _pointer_to(types.uint32)
uint64s_at = _pointer_to(types.uint64)


@inline
def copy_row(target: Native, to: int, source: Native, at: int, dim: int) -> None:
    for k in range(0, dim, LANES):
        save(target, to + k, dim - k, load(source, at + k, dim - k))


@inline
def stream_row(target: Native, to: int, source: Native, at: int, dim: int) -> None:
    """`copy_row` by `stream`, for a whole number of vectors."""
    for k in range(0, dim, LANES):
        stream(target, to + k, load(source, at + k, LANES))


@inline
def add_row(target: Native, to: int, source: Native, at: int, dim: int) -> None:
    for k in range(0, dim, LANES):
        save(target, to + k, dim - k, load(target, to + k, dim - k) + load(source, at + k, dim - k))


@inline
def clear_row(target: Native, to: int, dim: int) -> None:
    for k in range(0, dim, LANES):
        save(target, to + k, dim - k, spread(0))
