"""One attempt at one call to one shard, over Arrow Flight."""

from contextlib import suppress

import pyarrow as pa
from pyarrow import flight

from sparseloom.errors import ShardError
from sparseloom.remote import forks, wire
from sparseloom.remote.address import Address
from sparseloom.remote.auth import ClientAccess
from sparseloom.remote.wire import Message

_DESCRIPTOR = flight.FlightDescriptor.for_command(b"sparseloom")
_CHANNEL_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),  # A new client must dial afresh, not wait out the backoff of an old one.
    ("grpc.enable_http_proxy", 0),  # A cluster's traffic is not for a web proxy.
]


class RetryableError(ShardError):
    """Trying again may help. The call may or may not have been applied."""


class RpcClient:
    """A connection to one `Server`. It dials at its first call, and any thread may use it."""

    def __init__(self, address: Address, access: ClientAccess) -> None:
        access.check(address)
        forks.register(self)
        self.address = address
        self._uses_tls = access.ca_certificate is not None
        self._option_names = access.options
        self._headers = []
        if access.token:
            self._headers.append((b"authorization", f"Bearer {access.token}".encode()))

        scheme = "grpc+tls" if self._uses_tls else "grpc+tcp"
        self._flight = flight.connect(
            f"{scheme}://{address}",
            tls_root_certs=access.ca_certificate,
            override_hostname=access.tls_name,
            generic_options=_CHANNEL_OPTIONS,
        )

    def call(self, request: Message, timeout_secs: float) -> Message:
        """Send a request, and return its reply. Raise the server's own error, or `RetryableError` without a reply."""
        forks.check()
        batch = wire.encode(Message({"protocol": wire.PROTOCOL, **request.header}, request.arrays))
        try:
            reply = wire.decode(self._exchange(batch, timeout_secs))
        except flight.FlightUnauthenticatedError:
            raise ShardError(
                f"Shard {self.address} refuses the token. Give its own with {self._option_names.token}."
            ) from None
        except (pa.ArrowException, OSError, ValueError) as error:
            raise RetryableError(f"Shard {self.address} {self._explain(error)}.") from None
        if "error" in reply.header:
            raise wire.error_from_reply(reply.header, f"Shard {self.address}: ")
        return reply

    def _exchange(self, batch: pa.RecordBatch, timeout_secs: float) -> pa.RecordBatch:
        # A deadline covers a whole Flight stream, so each call has a stream of its own.
        options = flight.FlightCallOptions(timeout=timeout_secs, headers=self._headers)
        writer, reader = self._flight.do_exchange(_DESCRIPTOR, options)
        with writer:
            with suppress(pa.ArrowInvalid, OSError):  # A stream that the shard has ended: reading says why.
                writer.begin(batch.schema)
                writer.write_batch(batch)
                writer.done_writing()
            [answer] = reader.read_all().to_batches()
        return answer

    def _explain(self, error: Exception) -> str:
        """Return what went wrong in a user's terms, as the rest of a sentence about the shard."""
        text = str(error).lower()
        names = self._option_names
        if isinstance(error, flight.FlightTimedOutError):
            return "doesn't answer"
        if "refused" in text:
            return "refuses connections"
        if not self._uses_tls:
            return f"can't be reached, or expects TLS ({names.ca_certificate})"
        if any(word in text for word in ("ssl", "tls", "handshake", "certificate", "peer")):
            return (
                f"fails the TLS handshake: check {names.ca_certificate}, and {names.tls_name} if the certificate is "
                "for another name"
            )
        return "can't be reached"
