"""The HTTP routes. Scoring routes pass their bytes to the engine; see also `protocol.py`."""

import asyncio
from importlib.metadata import version
from time import perf_counter
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from bidsight_models.errors import BidsightError
from bidsight_models.schema import Amount, ScoreBody, ScoreReply
from bidsight_service import inference
from bidsight_service.engine import Engine, refuse
from bidsight_service.formats import OPENRTB, SCORE, Format
from bidsight_service.heads import Head, admit, check_token
from bidsight_service.inference import INFER, MODEL_NAME
from bidsight_service.learning.events import EventBatch
from bidsight_service.learning.notices import NOTICE_PARAMETERS
from bidsight_service.metrics import DURATION, exposition
from bidsight_service.openapi import BODY_REFUSALS, Document, parameter
from bidsight_service.rollout import Rollout
from bidsight_service.wire import HttpError, Reply, check_size, inflate

SCORING_ROUTES = {
    "/v1/score": SCORE,
    "/v1/openrtb": OPENRTB,
    f"/v2/models/{MODEL_NAME}/infer": INFER,
}


class Status(msgspec.Struct):
    """The model that is served, its age in seconds, and the state of online learning."""

    model: str
    model_age: float
    bundle_refused: str | None
    online: dict[str, Any]


class Accepted(msgspec.Struct):
    """How many events Redis now holds."""

    accepted: int


def create_app(engine: Engine, rollout: Rollout, stopping: asyncio.Event) -> FastAPI:
    """One worker's app. `stopping` is set once the worker has begun to drain."""
    app = FastAPI(
        title="Bidsight",
        version=version("bidsight"),
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        redirect_slashes=False,
    )
    for kind in (BidsightError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _handle_error)
    document = Document(app)
    _add_scoring(app, document, engine)
    _add_events(app, document, engine)
    _add_inference(app, document, engine)
    _add_monitoring(app, document, engine, rollout, stopping)
    document.finish()
    return app


def _add_scoring(app: FastAPI, document: Document, engine: Engine) -> None:
    example = {"requests": [{"id": "a1", "features": {"publisher": "p-17"}, "bid": 1.8}]}
    scoring: dict[str, Any] = {"reply": ScoreReply, "refusals": BODY_REFUSALS}

    @app.post(
        "/v1/score",
        **document.operation(body=ScoreBody, example=example, **scoring),
    )
    async def score(request: Request) -> Response:
        """What each impression is worth, what it will cost, and what to bid."""
        return await _score(request, engine, SCORE)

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
        return await _score(request, engine, OPENRTB)


def _add_events(app: FastAPI, document: Document, engine: Engine) -> None:
    @app.post(
        "/v1/events",
        **document.operation(body=EventBatch, reply=Accepted, status=202, refusals=BODY_REFUSALS),
    )
    async def events(request: Request) -> Response:
        """Report bids, wins, losses and outcomes for ids that were scored."""
        head, body = await _receive(request, engine)
        arrival = perf_counter()
        if head.compressed:
            body = inflate(body, engine.settings.max_body)
        accepted = Accepted(await engine.link.post_events(body))
        DURATION.labels("events").observe(perf_counter() - arrival)
        return _json(accepted, 202)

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
        arrival = perf_counter()
        await engine.link.notice(request.query_params)
        DURATION.labels("notice").observe(perf_counter() - arrival)
        return Response(status_code=204)


def _add_inference(app: FastAPI, document: Document, engine: Engine) -> None:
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
        return await _score(request, engine, INFER)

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


async def _receive(request: Request, engine: Engine) -> tuple[Head, bytes]:
    head = admit(dict(request.scope["headers"]), request.scope["query_string"], engine.settings)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        check_size(len(body), engine.settings.max_body)
    return head, bytes(body)


async def _score(request: Request, engine: Engine, form: Format) -> Response:
    head, body = await _receive(request, engine)
    replies: asyncio.Queue[Reply] = asyncio.Queue()
    engine.submit(form, head, body, replies.put_nowait)
    return _response(await replies.get())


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
