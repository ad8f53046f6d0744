"""How a call that is sent again is answered again, and applied only once."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from sparseloom.errors import ShardError
from sparseloom.remote.wire import Message

_MAX_CLIENTS = 65536
_MAX_CLIENT_ID_LENGTH = 64


class _Call(NamedTuple):
    sequence: int
    reply: Future[Message]


class IdempotencyCache:
    """The reply to each client's last change. A client numbers its changes and makes one at a time, so that will do."""

    def __init__(self) -> None:
        self._last_calls: OrderedDict[str, _Call] = OrderedDict()  # By client, the most recent last.
        self._lock = threading.Lock()

    def reply_to(self, client: str, sequence: int) -> tuple[Future[Message], bool]:
        """Return a call's reply, and whether the call is new. The caller must `resolve` the reply to a new one."""
        if len(client) > _MAX_CLIENT_ID_LENGTH:
            raise ValueError("the client's id is too long")
        with self._lock:
            last_call = self._last_calls.get(client)
            if last_call is not None:
                if sequence == last_call.sequence:
                    return last_call.reply, False
                if sequence < last_call.sequence:
                    raise ShardError("it has had a later call from this client.")

            reply: Future[Message] = Future()
            self._last_calls[client] = _Call(sequence, reply)
            self._last_calls.move_to_end(client)
            if len(self._last_calls) > _MAX_CLIENTS:
                self._last_calls.popitem(last=False)
            return reply, True


def resolve(reply: Future[Message], work: Callable[[], Message | Future[Message]]) -> None:
    """Set a reply to what `work` returns or raises. A step that waits for other workers returns a future of its own."""
    try:
        outcome = work()
    except Exception as error:
        reply.set_exception(error.with_traceback(None))
        return
    if isinstance(outcome, Future):
        outcome.add_done_callback(lambda done: resolve(reply, done.result))
    else:
        reply.set_result(outcome)
