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

_SECONDS_TO_FINISH = 5


class Server(flight.FlightServerBase):  # type: ignore[misc]
    """Answers requests on its own threads, from the moment that it is made until `stop`.

    Args:
        answer: Returns the reply to a request. An error that it raises goes to the client.
        listen: Where to listen. Port 0 picks a free one, which `address` then has.
        access: The token to ask for, and the certificate for TLS.
    """

    def __init__(self, answer: Callable[[Message], Message], listen: Address, access: ServerAccess) -> None:
        self._answer = answer
        check_access(listen, access)
        forks.register(self)

        scheme = "grpc+tcp"
        certificates = None
        if access.certificate:
            scheme = "grpc+tls"
            certificates = [(access.certificate, access.key)]
        middleware = {"token": _TokenCheck(access.token)} if access.token else None
        try:
            super().__init__(f"{scheme}://{listen}", tls_certificates=certificates, middleware=middleware)
        except pa.ArrowException:
            causes = "the port is in use or the host isn't this machine"
            if access.certificate:
                causes += ", or the certificate and key don't match"
            raise ShardError(f"Can't listen on {listen}: {causes}.") from None
        self.address = Address(listen.host, self.port)

    def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        """Answer one request. Flight calls this."""
        try:
            request = wire.decode_request(reader.read_chunk().data)
            batch = wire.encode(self._answer(request))
        except (SparseloomError, MemoryError) as error:
            batch = wire.encode(wire.error_reply(error))
        except Exception as error:  # Whatever a caller sends, the shard goes on.
            malformed = ShardError(f"the request is malformed ({error!r}).")
            batch = wire.encode(wire.error_reply(malformed))
        writer.begin(batch.schema)
        writer.write_batch(batch)

    def stop(self) -> None:
        """Stop serving. Calls in hand may finish, but a client that has gone silent mustn't keep the process alive."""
        stopping = threading.Thread(target=self.shutdown, daemon=True)
        stopping.start()
        stopping.join(_SECONDS_TO_FINISH)


class _TokenCheck(flight.ServerMiddlewareFactory):  # type: ignore[misc]
    """Refuses a call that doesn't have the token, before its request is read."""

    def __init__(self, token: str) -> None:
        super().__init__()
        self._token = token

    def start_call(self, info: Any, headers: Mapping[str, Sequence[str]]) -> None:
        authorizations = headers.get("authorization", ())
        if not any(is_bearer(authorization.encode(), self._token) for authorization in authorizations):
            raise flight.FlightUnauthenticatedError("The token is missing or wrong.")
