"""The OpenAPI document, made from the same msgspec types that check the requests."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI

from bidsight_service.wire import Error

_REFUSALS = {
    400: "The request is malformed.",
    401: "The token is missing or wrong.",
    403: "The signature is missing or wrong.",
    404: "There is no such model.",
    413: "The request is past a limit on size or rows.",
    415: "The content encoding is not gzip or deflate.",
    503: "Overloaded, past `tmax` or `Bidsight-Timeout-Ms`, or without Redis. A retry can help.",
}
BODY_REFUSALS = (400, 401, 413, 415, 503)


class Document:
    """Describes routes whose bodies FastAPI never parses."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._schemas: dict[str, Any] = {}

    def operation(
        self,
        *,
        body: Any = None,
        example: Any = None,
        reply: Any = None,
        status: int = 200,
        refusals: tuple[int, ...] = (),
        parameters: list[dict[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """The keyword arguments for a route's decorator."""
        responses = {
            code: {"description": _REFUSALS[code], "content": self._content(Error)}
            for code in refusals
        }
        if reply is not None:
            responses[status] = {"content": self._content(reply)}
        extra: dict[str, Any] = {"parameters": parameters or []}
        if body is not None:
            extra["requestBody"] = {"required": True, "content": self._content(body, example)}
        if 401 in refusals:
            extra["security"] = [{"token": []}, {}]
        return {"status_code": status, "responses": responses, "openapi_extra": extra}

    def finish(self) -> None:
        """Add the types that the operations refer to. Call it after the last route."""
        self._app.openapi()["components"] = {
            "schemas": self._schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        }

    def _content(self, kind: Any, example: Any = None) -> Mapping[str, Any]:
        (schema,), schemas = msgspec.json.schema_components(
            [kind], ref_template="#/components/schemas/{name}"
        )
        self._schemas |= schemas
        return {"application/json": {"schema": schema, **({"example": example} if example else {})}}


def parameter(name: str, description: str, kind: Any = str, place: str = "query") -> dict[str, Any]:
    """One parameter of an operation."""
    return {
        "name": name,
        "in": place,
        "required": place == "path",
        "description": description,
        "schema": msgspec.json.schema(kind),
    }
