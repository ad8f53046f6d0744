"""The requests and responses, as /openapi.json describes them. The classes' names are published there.

Nothing is validated by these: `requests` reads a body itself, to keep ids exact.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_Cell = int | float | str | bool | None
_Instance = dict[str, _Cell | list[Any] | dict[str, Any]]

_REFUSAL_REASONS = {
    400: "Not JSON",
    401: "No valid token",
    403: "Another job's token",
    413: "Past a limit",
    422: "A bad field",
    503: "A shard is down, or the server is busy",
}


class PredictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    instances: list[_Instance] = Field(description="Raw values by column, as in the training data. See /v1/model.")
    context: _Instance | None = Field(None, description="Values for every instance that doesn't have its own.")
    include_unknown: bool = Field(False, description="Whether to say which ids the model doesn't know.")


class Predictions(BaseModel):
    predictions: list[float] | list[dict[str, float]] = Field(description="Objects, if there are several labels.")
    unknown: list[list[str]] | None = Field(
        None, description="If it was asked for: each instance's columns that have an id without a row."
    )
    checkpoint: str


class RecommendRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    context: _Instance = Field(description="The user, or someone's recent items as ITEM:history. See /v1/model.")
    top: int = Field(10, ge=1, description="The length of the list.")
    allowed: list[_Cell] | None = Field(None, description="The only items to choose from.")
    include_seen: bool = Field(False, description="Whether the list may have items that the user has had.")
    include_vector: bool = Field(False, description="Whether to add the user's vector.")


class Recommendations(BaseModel):
    items: list[str] | list[int] | list[float] = Field(description="Best first, as the log had them.")
    scores: list[float] = Field(description="Cosines, or for popular items their shares of all events.")
    popular: bool = Field(description="Whether the user is unknown, and so is given the most popular items.")
    vector: list[float] | None = Field(None, description="If it was asked for. An unknown user has none.")
    checkpoint: str


class EmbeddingsRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    table: str
    ids: list[_Cell] = Field(description="Raw values, as in a categorical column.")


class Embeddings(BaseModel):
    embeddings: list[list[float]] = Field(description="Zeros for an id without a row.")
    found: list[bool]
    checkpoint: str


class About(BaseModel):
    checkpoint: str
    step: int
    day: str | None
    fingerprint: str
    model: str
    labels: dict[str, str] = Field(description="Each one's task.")
    columns: dict[str, str] = Field(
        description="Those that a request needs or, for a list, may have. With their roles."
    )
    items: int | None = Field(description="The size of a two-tower model's catalogue.")
    search: Literal["exact", "approximate"] | None
    agreement: float | None = Field(description="How much of a sample's exact top 10 the search finds.")
    tables: dict[str, dict[str, int]] = Field(description="Each one's rows and dim.")
    limits: dict[str, int]
    pinned: bool
    reload_error: str | None = Field(description="Why the run's best checkpoint isn't the one being served.")


class Health(BaseModel):
    status: Literal["ok", "unavailable"]


class Refusal(BaseModel):
    error: str
    field: str | None = Field(description="The part of the request that is at fault, such as instances[3].price.")


def post_route(
    request: type[BaseModel], response: type[BaseModel], *, is_for_any_model: bool = False
) -> dict[str, Any]:
    """Return the keywords that describe a POST route to FastAPI, without having it parse the body."""
    reasons = _REFUSAL_REASONS if is_for_any_model else _REFUSAL_REASONS | {404: "Another kind of model is served"}
    refusals = {status: {"model": Refusal, "description": reason} for status, reason in sorted(reasons.items())}
    body = {"required": True, "content": {"application/json": {"schema": request.model_json_schema()}}}
    return {"response_model": response, "responses": refusals, "openapi_extra": {"requestBody": body}}
