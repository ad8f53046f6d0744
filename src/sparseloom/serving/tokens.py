"""Which token opens which route."""

from dataclasses import dataclass, field

from starlette.responses import Response

from sparseloom.remote.auth import is_bearer
from sparseloom.serving.responses import error_response

_FLAG_BY_PATH = {"/v1/embeddings": "--embeddings-token-file", "/metrics": "--metrics-token-file"}


@dataclass(frozen=True)
class Tokens:
    """A token for each kind of client. A server without any, which can only be on loopback, answers everyone."""

    scoring: str | None = field(default=None, repr=False)
    embeddings: str | None = field(default=None, repr=False)
    metrics: str | None = field(default=None, repr=False)

    def refusal(self, path: str, authorization: bytes) -> Response | None:
        """Return the response to a request whose Authorization header doesn't open its route, or else None."""
        if path == "/health":
            return None
        accepted = self._accepted_at(path)
        is_guarded = self.scoring or any(accepted)
        if not is_guarded or _carries_any(authorization, accepted):
            return None

        if _carries_any(authorization, [self.scoring, self.embeddings, self.metrics]):
            flag = _FLAG_BY_PATH.get(path, "--token-file")
            error = f"This token is for another job. The route needs the one in the server's {flag}."
            return error_response(403, error, "Authorization")
        error = "The token is missing or wrong. Send the header Authorization: Bearer TOKEN."
        return error_response(401, error, "Authorization", headers={"WWW-Authenticate": "Bearer"})

    def _accepted_at(self, path: str) -> list[str | None]:
        if path == "/v1/embeddings":
            return [self.embeddings]
        if path == "/metrics":  # They tell no more than /v1/model does.
            return [self.metrics, self.scoring]
        return [self.scoring]


def _carries_any(authorization: bytes, tokens: list[str | None]) -> bool:
    return any(is_bearer(authorization, token) for token in tokens if token)
