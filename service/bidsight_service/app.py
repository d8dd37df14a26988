"""The HTTP routes. The busy ones are served from `routes.py`, as `direct.py` serves them."""

import asyncio
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from bidsight_models.errors import BidsightError
from bidsight_models.schema import Amount, ScoreBody, ScoreReply
from bidsight_service import inference
from bidsight_service.engine import Engine, refuse
from bidsight_service.heads import check_token
from bidsight_service.inference import MODEL_NAME
from bidsight_service.learning.events import EventBatch
from bidsight_service.learning.notices import NOTICE_PARAMETERS
from bidsight_service.metrics import exposition
from bidsight_service.openapi import BODY_REFUSALS, Document, parameter
from bidsight_service.reports import Accepted
from bidsight_service.rollout import Rollout
from bidsight_service.routes import INFER_ROUTE, busy_routes
from bidsight_service.wire import HttpError, Reply, check_size

type Serve = Callable[[Request, str], Awaitable[Response]]


class Status(msgspec.Struct):
    """The model that is served, its age in seconds, and the state of online learning."""

    model: str
    model_age: float
    bundle_refused: str | None
    online: dict[str, Any]


def create_app(engine: Engine, rollout: Rollout, stopping: asyncio.Event) -> FastAPI:
    """One worker's app. `stopping` is set once the worker has begun to drain."""
    app = FastAPIOffline(  # Users type their token into /docs, so it loads no outside script.
        title="Bidsight",
        version=version("bidsight"),
        redoc_url=None,
        redirect_slashes=False,
    )
    for kind in (BidsightError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _handle_error)
    document, routes = Document(app), busy_routes(engine)

    async def serve(request: Request, route: str) -> Response:
        submit = routes[route](dict(request.scope["headers"]), request.scope["query_string"])
        replies: asyncio.Queue[Reply] = asyncio.Queue()
        submit(await _receive(request, engine.settings.max_body), replies.put_nowait)
        return _response(await replies.get())

    _add_scoring(app, document, serve)
    _add_events(app, document, serve)
    _add_inference(app, document, engine, serve)
    _add_monitoring(app, document, engine, rollout, stopping)
    document.finish()
    return app


def _add_scoring(app: FastAPI, document: Document, serve: Serve) -> None:
    example = {"requests": [{"id": "a1", "features": {"publisher": "p-17"}, "bid": 1.8}]}
    scoring: dict[str, Any] = {"reply": ScoreReply, "refusals": BODY_REFUSALS}

    @app.post(
        "/v1/score",
        **document.operation(body=ScoreBody, example=example, **scoring),
    )
    async def score(request: Request) -> Response:
        """What each impression is worth, what it will cost, and what to bid."""
        return await serve(request, "POST /v1/score")

    @app.post(
        "/v1/openrtb",
        **document.operation(
            body=dict[str, Any],
            example={"id": "r1", "imp": [{"id": "1", "banner": {"w": 300, "h": 250}}]},
            parameters=[
                parameter("value", "What one outcome is worth.", Amount),
                parameter("exchange", "Put in front of each result's id."),
            ],
            **scoring,
        ),
    )
    async def openrtb(request: Request) -> Response:
        """The same for each impression of an OpenRTB 2.5 or 2.6 bid request."""
        return await serve(request, "POST /v1/openrtb")


def _add_events(app: FastAPI, document: Document, serve: Serve) -> None:
    @app.post(
        "/v1/events",
        **document.operation(body=EventBatch, reply=Accepted, status=202, refusals=BODY_REFUSALS),
    )
    async def events(request: Request) -> Response:
        """Report bids, wins, losses and outcomes for ids that were scored."""
        return await serve(request, "POST /v1/events")

    @app.get(
        "/v1/notice",
        **document.operation(
            status=204,
            refusals=(400, 403, 503),
            parameters=[parameter(*item) for item in NOTICE_PARAMETERS.items()],
        ),
    )
    async def notice(request: Request) -> Response:
        """One event from an exchange's `burl` or `lurl`. It carries a signature, not the token."""
        return await serve(request, "GET /v1/notice")


def _add_inference(app: FastAPI, document: Document, engine: Engine, serve: Serve) -> None:
    def check_model(request: Request) -> None:
        _check_token(request, engine)
        name, current = request.path_params["name"], engine.model.scorer.version
        if name != MODEL_NAME or request.path_params.get("version", current) != current:
            raise HttpError(404, f"model: this service has {MODEL_NAME!r}, version {current!r}")

    @app.get("/v2", **document.operation(refusals=(401,)))
    async def server_metadata(request: Request) -> Response:
        """The Open Inference Protocol's description of this server."""
        _check_token(request, engine)
        extensions = ["binary_tensor_data"]
        return _json({"name": "bidsight", "version": app.version, "extensions": extensions})

    async def model_metadata(request: Request) -> Response:
        """The model's input and output tensors."""
        check_model(request)
        return _json(inference.metadata(engine.model))

    async def model_ready(request: Request) -> Response:
        """Whether this is the model that is served."""
        check_model(request)
        return _json({"name": MODEL_NAME, "ready": True})

    async def infer(request: Request) -> Response:
        """`/v1/score` with a tensor for each column."""
        check_model(request)
        return await serve(request, INFER_ROUTE)

    name = [parameter("name", f"`{MODEL_NAME}`", place="path") | {"example": MODEL_NAME}]
    lookup = document.operation(refusals=(401, 404), parameters=name)
    scoring = document.operation(
        body=inference.InferenceRequest,
        example={"inputs": [{"name": "hour", "shape": [1], "datatype": "INT32", "data": [21]}]},
        reply=inference.InferenceResponse,
        refusals=(*BODY_REFUSALS, 404),
        parameters=name,
    )
    for path in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        shown = "version" not in path
        app.get(path, include_in_schema=shown, **lookup)(model_metadata)
        app.get(f"{path}/ready", include_in_schema=shown, **lookup)(model_ready)
        app.post(f"{path}/infer", include_in_schema=shown, **scoring)(infer)


def _add_monitoring(
    app: FastAPI, document: Document, engine: Engine, rollout: Rollout, stopping: asyncio.Event
) -> None:
    @app.get("/v2/health/live")
    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz")
    async def live() -> Response:
        """Whether the worker answers at all."""
        return _json({"live": True})

    @app.get("/v2/health/ready", **document.operation(refusals=(503,)))
    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", **document.operation(refusals=(503,)))
    async def ready() -> Response:
        """Whether to send traffic here. Redis has no bearing on it."""
        if stopping.is_set():
            raise HttpError(503, "the service is shutting down")
        return _json({"ready": True})

    @app.get("/v1/status", **document.operation(reply=Status, refusals=(401,)))
    async def status(request: Request) -> Response:
        """The model that is served, and the state of online learning."""
        _check_token(request, engine)
        return _json(Status(online=await engine.link.status(), **rollout.status()))

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Prometheus metrics, summed over all workers."""
        extra = [*await engine.link.metrics(), *rollout.metrics()]
        engine.recorder.flush()
        return Response(await asyncio.to_thread(exposition, extra), media_type=CONTENT_TYPE_LATEST)


def _check_token(request: Request, engine: Engine) -> None:
    check_token(dict(request.scope["headers"]), engine.settings)


async def _receive(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        check_size(len(body), limit)
    return bytes(body)


async def _handle_error(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
        cause = f"{request.method} {request.scope['path']}: {error.detail.lower()}"
        error = HttpError(error.status_code, f"{cause}; /docs lists the routes")
    elif isinstance(error, ClientDisconnect):
        error = HttpError(400, "body: the client left before sending all of it")
    if "expect" in request.headers:
        headers["connection"] = "close"  # The body may never come, and would be waited for.
    response = _response(refuse(getattr(request.scope.get("route"), "name", "other"), error))
    response.headers.update(headers)
    return response


def _response(reply: Reply) -> Response:
    return Response(reply.body, reply.status, dict(reply.headers))


def _json(content: object, status: int = 200) -> Response:
    return _response(Reply(msgspec.json.encode(content), status))
