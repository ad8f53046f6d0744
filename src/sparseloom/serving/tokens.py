"""Which token opens which route."""

from dataclasses import dataclass, field

from starlette.responses import Response

from sparseloom.remote.auth import is_bearer
from sparseloom.serving.responses import refusal


@dataclass(frozen=True)
class Tokens:
    """A token for each job. A server without any, which can only be on loopback, answers everyone."""

    scoring: str | None = field(default=None, repr=False)
    embeddings: str | None = field(default=None, repr=False)
    metrics: str | None = field(default=None, repr=False)

    def refusal(self, path: str, authorization: bytes) -> Response | None:
        """Return the answer to a request whose Authorization header doesn't open its route, or else None."""
        if path == "/health":
            return None
        if path == "/v1/embeddings":
            accepted = [self.embeddings]
        elif path == "/metrics":  # They tell no more than /v1/model does.
            accepted = [self.metrics, self.scoring]
        else:
            accepted = [self.scoring]
        if not (self.scoring or any(accepted)) or _is_any(authorization, accepted):
            return None

        if not _is_any(authorization, [self.scoring, self.embeddings, self.metrics]):
            fault = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
            return refusal(401, fault, "Authorization", {"WWW-Authenticate": "Bearer"})
        flag = {"/v1/embeddings": "--embeddings-token-file", "/metrics": "--metrics-token-file"}.get(path)
        fault = f"This token is for another job. The route needs the one in the server's {flag or '--token-file'}."
        return refusal(403, fault, "Authorization")


def _is_any(authorization: bytes, tokens: list[str | None]) -> bool:
    return any(is_bearer(authorization, token) for token in tokens if token)
