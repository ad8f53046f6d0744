"""Numba's compiler, without the work that kernels don't need. It makes the same machine code in under half the time.

Numba treats each function as one that Python may call and that may allocate. It optimises it, turns it into machine
code, and does both again for each caller that it is inlined into, and for each constant that it is passed. It also
works out the type of every `a + b` from scratch, five times over.

Like `cache.py`, this extends private classes, and tests/kernels holds them.
"""

import functools
import gc
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numba import types
from numba.core import errors, typed_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.lowering import Lower
from numba.core.registry import CPUDispatcher, cpu_target

_NEEDLESS_PASSES = (
    typed_passes.NopythonRewrites,  # It fuses array expressions, which allocate.
    typed_passes.IRLegalization,  # It marks where references are released, and kernels count none.
    typed_passes.AnnotateTypes,  # For `inspect_types`.
)


class _Compiler(CompilerBase):  # type: ignore[misc]
    """Runs those of Numba's passes that a function needs if it allocates nothing."""

    def define_pipelines(self) -> list[PassManager]:
        self.state.typingctx = _TypingContext()
        pipeline = _Pipeline("nopython")
        for stage, description in DefaultPassBuilder.define_nopython_pipeline(self.state).passes:
            if stage is typed_passes.NativeLowering:
                pipeline.add_pass(_LoweringPass, description)
            elif stage not in _NEEDLESS_PASSES:
                pipeline.add_pass(stage, description)
        pipeline.finalize()
        return [pipeline]


class _Pipeline(PassManager):  # type: ignore[misc]
    """Runs passes without timing, announcing and checking each, which takes longer than most of them."""

    def _runPass(self, index: int, stage: Any, state: Any) -> None:
        stage.analysis = self._analysis
        stage.run_pass(state)


# Kernels.


class KernelCompiler(_Compiler):
    """Compiles a function that Python calls."""

    def compile_extra(self, func: Any) -> Any:
        _scalar_signature.cache_clear()  # The program's own Numba code may have had `min` compiled with fastmath since.
        with _without_collector(), _without_colors():
            compiled = super().compile_extra(func)
        for environment in compiled._find_referenced_environments():  # An inlined function needs its own to `print`.
            compiled.codegen.set_env(environment.env_name, environment)
        return compiled


@contextmanager
def _without_collector() -> Iterator[None]:
    """Hold the garbage collector, which would walk the growing code again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _without_colors() -> Iterator[None]:
    """Keep Numba from setting up the terminal for each of the thousands of errors that it raises and catches."""
    colors = errors._termcolor_inst
    errors._termcolor_inst = _NoColors()
    try:
        yield
    finally:
        errors._termcolor_inst = colors


class _NoColors:
    """A color scheme in which every style leaves its text as it is."""

    def __getattr__(self, style: str) -> Any:
        return str


# Functions that are only ever compiled into kernels.


class InlineFunction:
    """A function for kernels to call. It costs nothing until one that calls it has to be compiled."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function = function
        self._options = options

    @functools.cached_property
    def dispatcher(self) -> CPUDispatcher:
        return _InlineDispatcher(self._function, targetoptions=self._options, pipeline_class=_InlineCompiler)

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self.dispatcher)


class _InlineDispatcher(CPUDispatcher):  # type: ignore[misc]
    """Compiles a function once for each set of argument types, and not for each constant too."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        args = [types.unliteral(argument) for argument in args]
        kws = {name: types.unliteral(argument) for name, argument in kws.items()}
        return super().get_call_template(args, kws)

    def add_overload(self, compiled: Any) -> None:
        """Keep a compiled version for other compiled functions, and not for Python."""
        self.overloads[tuple(compiled.signature.args)] = compiled


class _InlineCompiler(_Compiler):
    """Compiles a function as far as LLVM's intermediate code."""

    def compile_extra(self, func: Any) -> Any:
        context = self.state.targetctx  # This function's own copy.
        self.state.library = _InlineLibrary(context.codegen(), func.__qualname__)
        context.get_executable = lambda library, *_: library  # Callers need only a key to find the code by.
        return super().compile_extra(func)


class _InlineLibrary(JITCodeLibrary):  # type: ignore[misc]
    """A function's intermediate code, with that of its callees."""

    def _optimize_final_module(self) -> None:
        """Leave that to each kernel."""

    def _finalize_final_module(self) -> None:
        """Make no machine code."""
        self._finalized = True


# Typing and generating arithmetic on scalars, which is most of any kernel.


def _are_scalars(argument_types: Sequence[Any]) -> bool:
    return all(isinstance(argument, types.Integer | types.Float | types.Boolean) for argument in argument_types)


@functools.cache
def _scalar_signature(function: Any, *argument_types: Any) -> Any:
    """Return the signature of an operator, a built-in function or a cast for these scalars."""
    return cpu_target.typing_context.resolve_function_type(function, argument_types, {})


class _TypingContext:
    """Numba's typing context, but with `_scalar_signature`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.typing_context, name)

    def resolve_function_type(self, function: Any, args: Any, kws: Any) -> Any:
        if isinstance(function, types.Function | types.NumberClass) and _are_scalars(args) and not kws:
            return _scalar_signature(function, *args)
        return cpu_target.typing_context.resolve_function_type(function, args, kws)


class _Lower(Lower):  # type: ignore[misc]
    """Generates a function's intermediate code."""

    def emit_environment_object(self) -> None:
        """Leave that to code that uses Python's objects. Each environment has to be set whenever a kernel is loaded."""

    def lower_binop(self, result_type: Any, expression: Any, symbol: Any) -> Any:
        """Generate an operator on scalars without looking for special code for a constant, which only `**` has."""
        operand_types = self.fndesc.calltypes[expression].args
        if symbol in (operator.pow, operator.ipow) or not _are_scalars(operand_types):
            return super().lower_binop(result_type, expression, symbol)

        function = cpu_target.typing_context.resolve_value_type(symbol)
        signature = _scalar_signature(function, *operand_types)
        left = self._cast_var(expression.lhs, signature.args[0])
        right = self._cast_var(expression.rhs, signature.args[1])
        result = self.context.get_function(function, signature)(self.builder, (left, right))
        return self.context.cast(self.builder, result, signature.return_type, result_type)


@register_pass(mutates_CFG=True, analysis_only=False)
class _LoweringPass(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "sparseloom_lowering"
    lowering_class = _Lower
