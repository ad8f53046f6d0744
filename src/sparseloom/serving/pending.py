"""An answer that has been begun."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")
Later = TypeVar("Later")


@dataclass(slots=True)
class Pending(Generic[Result]):
    """What is left of an answer, in two parts. Calling it does both.

    Only the first is worth a thread. Python there would take the GIL from the event loop at each of its kernels.
    """

    compute: Callable[[], Any]
    """Is mostly kernels, and so lets other threads run."""
    conclude: Callable[[Any], Result] = lambda computed: computed
    """Is given what `compute` has returned, and is mostly Python."""

    def __call__(self) -> Result:
        return self.conclude(self.compute())

    def then(self, function: Callable[[Result], Later]) -> "Pending[Later]":
        """Return the same work, with a function applied to its result."""
        return Pending(self.compute, lambda computed: function(self.conclude(computed)))
