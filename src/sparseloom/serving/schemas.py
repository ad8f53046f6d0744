"""The requests and answers, as OpenAPI describes them. `bodies` reads requests itself, to keep ids exact."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_Cell = int | float | str | bool | None
_Row = dict[str, _Cell | list[Any] | dict[str, Any]]


class PredictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    instances: list[_Row] = Field(description="Raw values by column, as in the training data. See /v1/model.")
    context: _Row | None = Field(None, description="Values for every instance that doesn't have its own.")


class Predictions(BaseModel):
    predictions: list[float] | list[dict[str, float]] = Field(description="Objects, if there are several labels.")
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
    columns: dict[str, str] = Field(description="Those that a request needs, and their roles.")
    tables: dict[str, dict[str, int]] = Field(description="Each one's rows and dim.")
    limits: dict[str, int]
    pinned: bool
    reload_error: str | None = Field(description="Why the run's best checkpoint isn't the one being served.")


class Health(BaseModel):
    status: Literal["ok", "unavailable"]


class Refusal(BaseModel):
    error: str
    field: str | None = Field(description="The part of the request that is at fault, such as instances[3].price.")


def posting(request: type[BaseModel], answer: type[BaseModel]) -> dict[str, Any]:
    """The settings of a route."""
    reasons = {
        400: "Not JSON",
        401: "No valid token",
        403: "Another job's token",
        413: "Past a limit",
        422: "A bad field",
        503: "A shard is down, or the server is busy",
    }
    body = {"required": True, "content": {"application/json": {"schema": request.model_json_schema()}}}
    return {
        "response_model": answer,
        "responses": {status: {"model": Refusal, "description": text} for status, text in reasons.items()},
        "openapi_extra": {"requestBody": body},
    }
