"""One attempt at one call to one shard."""

from contextlib import suppress

import pyarrow as pa
from pyarrow import flight

from sparseloom.errors import ShardError
from sparseloom.remote import forks, wire
from sparseloom.remote.address import Address
from sparseloom.remote.auth import ClientAccess
from sparseloom.remote.wire import Message

_DESCRIPTOR = flight.FlightDescriptor.for_command(b"sparseloom")
# A new link must dial afresh, not wait out the backoff of an old one. And a cluster's traffic is not for a web proxy.
_CHANNEL = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


class RetryableError(ShardError):
    """Trying again may help. The call may or may not have been applied."""


class RpcClient:
    def __init__(self, address: Address, access: ClientAccess) -> None:
        access.check(address)
        forks.register(self)
        self.address = address
        self._secure = access.ca_certificate is not None
        self._options = access.options
        self._headers = [(b"authorization", f"Bearer {access.token}".encode())] if access.token else []
        self._client = flight.connect(
            f"grpc+{'tls' if self._secure else 'tcp'}://{address}",
            tls_root_certs=access.ca_certificate,
            override_hostname=access.tls_name,
            generic_options=_CHANNEL,
        )

    def call(self, request: Message, seconds: float) -> Message:
        """A deadline covers a whole Flight stream, so each call has one of its own."""
        forks.check()
        batch = wire.encode(Message({"protocol": wire.PROTOCOL, **request.header}, request.arrays))
        try:
            options = flight.FlightCallOptions(timeout=seconds, headers=self._headers)
            writer, reader = self._client.do_exchange(_DESCRIPTOR, options)
            with writer:
                with suppress(pa.ArrowInvalid, OSError):  # A stream that the shard has ended: reading says why.
                    writer.begin(batch.schema)
                    writer.write_batch(batch)
                    writer.done_writing()
                [answer] = reader.read_all().to_batches()
            reply = wire.decode(answer)
        except flight.FlightUnauthenticatedError:
            raise ShardError(
                f"Shard {self.address} refuses the token. Give its own with {self._options.token}."
            ) from None
        except (pa.ArrowException, OSError, ValueError) as error:
            raise RetryableError(f"Shard {self.address} {self._explain(error)}.") from None
        if "error" in reply.header:
            raise wire.error_from_reply(reply.header, f"Shard {self.address}: ")
        return reply

    def _explain(self, error: Exception) -> str:
        text = str(error).lower()
        if isinstance(error, flight.FlightTimedOutError):
            return "doesn't answer"
        if "refused" in text:
            return "refuses connections"
        if self._secure and any(word in text for word in ("ssl", "tls", "handshake", "certificate", "peer")):
            return (
                f"fails the TLS handshake: check {self._options.ca_certificate}, and {self._options.tls_name} if the "
                "certificate is for another name"
            )
        return "can't be reached" + ("" if self._secure else f", or expects TLS ({self._options.ca_certificate})")
