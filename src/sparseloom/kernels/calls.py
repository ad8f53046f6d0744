"""Calling a compiled function by its address: from another thread, or without compiling it into the caller.

The function is a `body(first, second, *arguments)` that returns nothing, and whose first two arguments are integers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparseloom.kernels.jit import Native

_I64 = ir.IntType(64)
_FUNCTION = ir.FunctionType(ir.VoidType(), [_I64] * 3)


def _addresses(typing: Any, body: Any, arguments: Any) -> Any:
    """Of a C function that runs `body`, and of the arguments, which stay on the caller's stack."""
    kinds = typing.resolve_function_type(body, (types.int64, types.int64, *arguments.types), {}).args

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled, stored = body.dispatcher.overloads[kinds], cgutils.alloca_once_value(builder, values[1])
        context.add_linking_libs([compiled.library])
        function = ir.Function(builder.module, _FUNCTION, builder.module.get_unique_name("entry"))
        function.linkage = "internal"
        inner = ir.IRBuilder(function.append_basic_block())
        own = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(function.args[0], stored.type)))
        context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, [*function.args[1:], *own])
        inner.ret_void()
        words = [builder.ptrtoint(each, _I64) for each in (function, stored)]
        return context.make_tuple(builder, signature.return_type, words)

    return types.UniTuple(types.int64, 2)(body, arguments), generate


def _call(_: Any, function: Any, arguments: Any, first: Any, second: Any) -> Any:
    """`arguments` is their address, or a tuple of the types that `addresses` was given."""
    packed = isinstance(arguments, types.BaseTuple)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.ptrtoint(cgutils.alloca_once_value(builder, values[1]), _I64) if packed else values[1]
        builder.call(builder.inttoptr(values[0], _FUNCTION.as_pointer()), [address, *values[2:]])

    return types.none(types.int64, arguments if packed else types.int64, types.int64, types.int64), generate


addresses: Native = intrinsic(_addresses)
call: Native = intrinsic(_call)
