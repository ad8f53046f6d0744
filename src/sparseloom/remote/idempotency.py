"""How a call that is sent again is answered again, and applied only once."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

from sparseloom.errors import ShardError
from sparseloom.remote.wire import Message

_CLIENTS_REMEMBERED = 65536
_LONGEST_CLIENT_ID = 64


class IdempotencyCache:
    """Each client numbers its calls and makes one at a time, so only its last is kept."""

    def __init__(self) -> None:
        self._last: OrderedDict[str, tuple[int, Future[Message]]] = OrderedDict()
        self._lock = threading.Lock()

    def result(self, client: str, sequence: int) -> tuple[Future[Message], bool]:
        """Also returns whether the call is new, and so is still to be settled."""
        if len(client) > _LONGEST_CLIENT_ID:
            raise ValueError("the client's id is too long")
        with self._lock:
            last, result = self._last.get(client, (-1, Future()))
            if sequence < last:
                raise ShardError("it has had a later call from this client.")
            if sequence > last:
                self._last[client] = sequence, (result := Future())
                self._last.move_to_end(client)
                if len(self._last) > _CLIENTS_REMEMBERED:
                    self._last.popitem(last=False)
            return result, sequence > last


def settle(result: Future[Message], work: Callable[[], Message | Future[Message]]) -> None:
    """With what `work` returns or raises. A step that waits for other workers returns a future of its own."""
    try:
        outcome = work()
    except Exception as error:
        result.set_exception(error.with_traceback(None))
    else:
        if isinstance(outcome, Future):
            outcome.add_done_callback(lambda done: settle(result, done.result))
        else:
            result.set_result(outcome)
