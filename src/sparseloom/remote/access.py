"""Tokens and certificates. A token comes from a file or the environment, never from a command line."""

import os
import re
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Self

from sparseloom.checkpoint.files import local_path
from sparseloom.errors import InputError

TOKEN_VARIABLE = "SPARSELOOM_TOKEN"
AUTHORITY_VARIABLE = "SPARSELOOM_TLS_CA"

_JOB_NAME = "sparseloom-job"

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class ServerAccess:
    token: str | None = field(default=None, repr=False)
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    insecure: bool = False


@dataclass(frozen=True)
class ClientAccess:
    token: str | None = field(default=None, repr=False)
    authority: bytes | None = None
    """The certificate to trust. With one, connections use TLS."""
    name: str | None = None
    """What the shards' certificate is for, if not their addresses."""


def read(path: PathLike | None) -> bytes | None:
    try:
        return None if path is None else local_path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None


def find_token(given: str | None) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE) or None if given is None else given
    if token is not None and not re.fullmatch(r"[!-~]{16,1024}", token.strip()):
        raise InputError("A token must be 16 to 1,024 printable ASCII characters, as from `openssl rand -hex 32`.")
    return token and token.strip()


@dataclass(frozen=True)
class JobSecret:
    """The token, and off loopback the certificate, that one job's processes share. Made for the job, never stored."""

    token: str = field(repr=False)
    certificate: str | None = None
    key: str | None = field(default=None, repr=False)

    @classmethod
    def make(cls, tls: bool) -> Self:
        return cls(secrets.token_hex(32), *(_self_signed() if tls else ()))

    @property
    def server(self) -> ServerAccess:
        certificate, key = (each.encode() if each else None for each in (self.certificate, self.key))
        return ServerAccess(self.token, certificate, key)

    @property
    def client(self) -> ClientAccess:
        return ClientAccess(self.token, self.server.certificate, _JOB_NAME if self.certificate else None)


def _self_signed() -> tuple[str, str]:
    """A certificate and its key, as PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _JOB_NAME)])
    lifetime = (now - timedelta(days=1), now + timedelta(days=3650))
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *lifetime)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(_JOB_NAME)]), critical=False)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    return certificate.decode(), key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
