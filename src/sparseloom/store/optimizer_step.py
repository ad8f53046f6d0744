"""The kernel of an optimizer step: `gather_update.update_rows`, with every rule of `store.optimizers` compiled in."""

from collections.abc import Callable, Sequence

from sparseloom.kernels.jit import Native, inline
from sparseloom.kernels.table.gather_update import UpdateArguments, update_rows
from sparseloom.kernels.work_queue import parallel_kernel
from sparseloom.store.optimizers import SOURCE_FILES
from sparseloom.store.optimizers.base import UPDATE_RULES


def _dispatcher(codes: Sequence[int]) -> Callable[..., None]:
    """Return a compiled function that runs the rule with its first argument's code, among some that ascend.

    It halves the codes at each test. In a chain of tests, the last rule would be compiled again at every link.
    """
    if len(codes) == 1:
        rule = UPDATE_RULES[codes[0]]

        def run_rule(code: int, row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
            rule(row, gradient, dim, lr, settings)

        return inline(run_rule)

    half = len(codes) // 2
    middle_code = codes[half]
    lower = _dispatcher(codes[:half])
    upper = _dispatcher(codes[half:])

    def choose_half(code: int, row: Native, gradient: Native, dim: int, lr: Native, settings: Native) -> None:
        if code < middle_code:
            lower(code, row, gradient, dim, lr, settings)
        else:
            upper(code, row, gradient, dim, lr, settings)

    return inline(choose_half)


_apply_rule = _dispatcher(sorted(UPDATE_RULES))


def _apply_gradients(task: int, thread_id: int, args: UpdateArguments) -> None:
    update_rows(task, thread_id, args, _apply_rule)


# With these sources, the cached machine code is not used once an optimizer's file is added or edited.
apply_gradients = parallel_kernel(_apply_gradients, sources=[__file__, *map(str, SOURCE_FILES)])
