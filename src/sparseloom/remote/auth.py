"""Tokens and certificates. A token comes from a file or the environment, never from a command line."""

import hmac
import os
import re
import secrets
import ssl
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, Self

from sparseloom.errors import InputError
from sparseloom.fs.files import local_path
from sparseloom.remote.address import Address

TOKEN_VARIABLE = "SPARSELOOM_TOKEN"
_AUTHORITY_VARIABLE = "SPARSELOOM_TLS_CA"
INSECURE_VARIABLE = "SPARSELOOM_INSECURE"

_JOB_NAME = "sparseloom-job"

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class ServerAccess:
    token: str | None = field(default=None, repr=False)
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    insecure: bool = False

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise InputError("TLS needs both --tls-cert and --tls-key.")


class OptionNames(NamedTuple):
    """What a client's options are called where its user gives them, for error messages."""

    token: str = f"token= or {TOKEN_VARIABLE}"
    ca_certificate: str = f"tls_ca= or {_AUTHORITY_VARIABLE}"
    tls_name: str = "tls_name="
    insecure: str = f"insecure=True or {INSECURE_VARIABLE}=1"


@dataclass(frozen=True)
class ClientAccess:
    token: str | None = field(default=None, repr=False)
    ca_certificate: bytes | None = None
    """The certificate to trust. With one, connections use TLS."""
    tls_name: str | None = None
    """What the shards' certificate is for, if not their addresses."""
    insecure: bool = False
    """Whether the token may leave this machine without TLS."""
    options: OptionNames = field(default_factory=OptionNames)

    def check(self, shard: Address) -> None:
        """Refuse to send the token where others on the network could read it."""
        if self.token and not (self.ca_certificate or shard.is_loopback or self.insecure):
            raise InputError(
                f"The token would travel to shard {shard} in the clear. Give the issuer of its certificate with "
                f"{self.options.ca_certificate}. If the network protects it, give {self.options.insecure}."
            )


def read_file(path: PathLike | None) -> bytes | None:
    try:
        return None if path is None else local_path(path).read_bytes()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None


def find_token(given: str | None) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE) or None if given is None else given
    if token is not None and not re.fullmatch(r"[!-~]{16,1024}", token.strip()):
        raise InputError("A token must be 16 to 1,024 printable ASCII characters, as from `openssl rand -hex 32`.")
    return token and token.strip()


def read_token(file: str | None) -> str | None:
    """Read the token from a file or, without one, from the environment."""
    given = read_file(file)
    return find_token(None if given is None else given.decode(errors="replace"))


def read_dedicated_token(file: str | None) -> str | None:
    """Read a token that has a job of its own, and so is never taken from the environment."""
    return None if file is None else read_token(file)


def find_ca_certificate(file: PathLike | None) -> bytes | None:
    return read_file(file or os.environ.get(_AUTHORITY_VARIABLE) or None)


def check_access(listen: Address, access: ServerAccess) -> None:
    if not (listen.is_loopback or access.insecure or (access.certificate and access.token)):
        raise InputError(
            f"To listen on {listen}, a shard needs TLS (--tls-cert, --tls-key) and a token (--token-file or "
            f"{TOKEN_VARIABLE}). On a network that you trust, pass --insecure."
        )


def is_bearer(authorization: bytes, token: str) -> bool:
    scheme, _, given = authorization.partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given, token.encode())


def tls_context(access: ServerAccess) -> ssl.SSLContext | None:
    """For HTTPS."""
    if access.certificate is None or access.key is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.TemporaryDirectory() as private:  # OpenSSL takes them only from a file.
        (path := Path(private, "both.pem")).write_bytes(access.key + b"\n" + access.certificate)
        try:
            context.load_cert_chain(path, password="")
        except ssl.SSLError:
            raise InputError("--tls-cert and --tls-key must be a PEM certificate and its unencrypted key.") from None
    return context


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
