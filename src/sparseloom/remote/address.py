"""A network address, written `host:port`."""

import ipaddress
import re
import socket
from typing import NamedTuple, Self

from sparseloom.errors import InputError

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):(?P<port>[0-9]{1,5})")
_MAX_PORT = 65535


class Address(NamedTuple):
    """A host and a port. An IPv6 host is held without the brackets that it is written in."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the address that a user wrote, such as "10.0.0.7:7001" or "[::1]:7001"."""
        match = _ADDRESS.fullmatch(str(text).strip())
        if not match or int(match["port"]) > _MAX_PORT:
            raise InputError(f'"{text}" is not an address. Write HOST:PORT, such as 127.0.0.1:7001.')
        return cls(match["ipv6"] or match["host"], int(match["port"]))

    def __str__(self) -> str:
        if self.family == socket.AF_INET6:
            return f"[{self.host}]:{self.port}"
        return f"{self.host}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        """The family of a socket that listens here."""
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach it. Other names than localhost aren't looked up, as they can change."""
        if self.host == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    @property
    def is_wildcard(self) -> bool:
        """Whether it stands for all of this machine's addresses."""
        return self.host in ("0.0.0.0", "::")

    def local_host(self) -> str:
        """Return this machine's own host on the route to this address. Nothing is sent."""
        family, kind, _, _, target = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
