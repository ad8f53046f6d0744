"""A shard, or anything else that answers messages, on the network over Arrow Flight."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import flight

from sparseloom.errors import ShardError, SparseloomError
from sparseloom.remote import forks, wire
from sparseloom.remote.address import Address
from sparseloom.remote.auth import ServerAccess, check_access, is_bearer
from sparseloom.remote.wire import Message


class Server(flight.FlightServerBase):  # type: ignore[misc]
    """Serves from the moment that it is made until `stop`."""

    def __init__(self, answer: Callable[[Message], Message], listen: Address, access: ServerAccess) -> None:
        self._answer = answer
        check_access(listen, access)
        forks.register(self)
        try:
            super().__init__(
                f"grpc+{'tls' if access.certificate else 'tcp'}://{listen}",
                tls_certificates=[(access.certificate, access.key)] if access.certificate else None,
                middleware={"token": _TokenCheck(access.token)} if access.token else None,
            )
        except pa.ArrowException:
            causes = "the port is in use or the host isn't this machine"
            causes += ", or the certificate and key don't match" if access.certificate else ""
            raise ShardError(f"Can't listen on {listen}: {causes}.") from None
        self.address = Address(listen.host, self.port)

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        try:
            reply = wire.encode(self._answer(wire.decode_request(reader.read_chunk().data)))
        except (SparseloomError, MemoryError) as error:
            reply = wire.encode(wire.error_reply(error))
        except Exception as error:  # Whatever a caller sends, the shard goes on.
            reply = wire.encode(wire.error_reply(ShardError(f"the request is malformed ({error!r}).")))
        writer.begin(reply.schema)
        writer.write_batch(reply)

    def stop(self) -> None:
        """Calls in hand may finish, but a client that has gone silent mustn't keep the process alive."""
        stopping = threading.Thread(target=self.shutdown, daemon=True)
        stopping.start()
        stopping.join(5)


class _TokenCheck(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    def __init__(self, token: str) -> None:
        super().__init__()
        self._token = token

    def start_call(self, info: Any, headers: Mapping[str, Sequence[str]]) -> None:
        if not any(is_bearer(given.encode(), self._token) for given in headers.get("authorization", ())):
            raise flight.FlightUnauthenticatedError("The token is missing or wrong.")
