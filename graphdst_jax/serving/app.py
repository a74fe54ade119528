"""The ASGI application: its routes and its error responses."""

import logging
import threading
import traceback
from importlib import resources
from typing import Any

import msgspec
from litestar import Litestar, Request, Response, get, post
from litestar.exceptions import HTTPException, ServiceUnavailableException
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import OpenAPIConfig, ResponseSpec
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.params import JSONBody
from litestar.types import ASGIApp
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from graphdst_jax.errors import UserError, prefix_errors
from graphdst_jax.inference.conversation import Conversation, StepRecord
from graphdst_jax.inference.tracker import Tracker
from graphdst_jax.schema import Schema
from graphdst_jax.serving.batcher import MAX_PENDING_TURNS, Batcher, QueueFullError
from graphdst_jax.serving.metrics import Metrics

MAX_BODY_BYTES = 128 * 1024
_TRACK_PATH = "/v1/track"
_STATIC_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_CONTENT_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}
_ERROR_DESCRIPTIONS = {
    400: "The request is invalid",
    413: f"The body exceeds {MAX_BODY_BYTES:,} bytes",
    503: "The model is warming up, or the queue is full",
}

log = logging.getLogger(__name__)


class TrackRequest(msgspec.Struct, forbid_unknown_fields=True):
    """One turn. `conversation` is the last reply's, or null to start one."""

    user: str
    system: str | None = ""
    conversation: Conversation | None = None
    n_best: int = 0
    graph: bool = False


class ErrorReply(msgspec.Struct):
    """The body of every error response."""

    status_code: int
    detail: str


class HealthReply(msgspec.Struct):
    """`status` is `ready` or `warming up`."""

    status: str


class _StrictRequest(Request[Any, Any, Any]):
    async def json(self) -> TrackRequest:
        """Litestar would decode untyped JSON of any depth, and then coerce its types."""
        with prefix_errors("invalid request body", msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(await self.body(), type=TrackRequest)


def create_app(tracker: Tracker, is_warm: threading.Event, max_pending_turns: int = MAX_PENDING_TURNS) -> ASGIApp:
    """The application for `tracker`. It answers /health and /v1/track with 503 until `is_warm` is set."""
    metrics = Metrics()
    batcher = Batcher(tracker, metrics.batch_turns.observe, max_pending_turns)
    metrics.pending_turns.set_function(lambda: batcher.pending_count)

    async def admit_request(request: Request) -> None:
        """Runs before the body is parsed, so that a rejection costs little."""
        if not is_warm.is_set():
            raise ServiceUnavailableException("the model is warming up")
        batcher.check_capacity()
        if not await request.body():
            raise UserError('the request body is empty; send a JSON object such as {"user": "..."}')

    @post(
        _TRACK_PATH,
        status_code=200,
        request_class=_StrictRequest,
        before_request=admit_request,
        responses={
            status: ResponseSpec(ErrorReply, description=description, generate_examples=False)
            for status, description in _ERROR_DESCRIPTIONS.items()
        },
    )
    async def track_turn(data: JSONBody[TrackRequest]) -> StepRecord:
        """Track one turn of a conversation."""
        turn = tracker.prepare_turn(data.conversation, data.system, data.user, data.n_best, data.graph)
        return (await batcher.track_turn(turn)).to_record()

    @get("/health")
    async def get_health() -> Response[HealthReply]:
        """200 once the model is warm, and 503 before."""
        status, status_code = ("ready", 200) if is_warm.is_set() else ("warming up", 503)
        return Response(HealthReply(status), status_code=status_code)

    @get("/v1/schema")
    async def get_schema() -> Schema:
        """The model's slots as [domain, name], and the rules for their values."""
        return tracker.schema

    @get("/metrics", media_type="text/plain")
    async def get_metrics() -> Response[bytes]:
        """Prometheus metrics."""
        return Response(generate_latest(metrics.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    @get("/openapi.json", include_in_schema=False)
    async def get_openapi_document(request: Request) -> dict[str, Any]:
        return request.app.openapi_schema.to_schema()

    static_routes = [_create_static_route(path, *file) for path, file in _STATIC_FILES.items()]
    app = Litestar(
        [track_turn, get_health, get_schema, get_metrics, get_openapi_document, *static_routes],
        exception_handlers={Exception: _build_error_response},
        request_max_body_size=MAX_BODY_BYTES,
        logging_config=None,
        # The default render plugins load scripts from a CDN.
        openapi_config=OpenAPIConfig(
            "Graph-DST", "1", use_handler_docstrings=True, render_plugins=[JsonRenderPlugin()]
        ),
    )
    return metrics.instrument_app(app, _TRACK_PATH)


def _create_static_route(path: str, file_name: str, media_type: str) -> HTTPRouteHandler:
    content = (resources.files("graphdst_jax.serving") / "static" / file_name).read_bytes()

    @get(path, media_type=media_type, response_headers=_CONTENT_POLICY, include_in_schema=False)
    async def get_file() -> bytes:
        return content

    return get_file


def _build_error_response(_request: Request, error: Exception) -> Response[ErrorReply]:
    headers = {}
    if isinstance(error, HTTPException):
        status, headers = error.status_code, error.headers or {}
        detail = _ERROR_DESCRIPTIONS[413] if status == 413 else error.detail
    elif isinstance(error, UserError | QueueFullError):
        status, detail = 400 if isinstance(error, UserError) else 503, str(error)
    else:
        status, detail = 500, "internal server error"
        # Without the exception's message, which can hold an utterance.
        log.error("%s in a request:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    if status == 503:
        headers = {"Retry-After": "1"}
    return Response(ErrorReply(status, detail), status_code=status, headers=headers, media_type="application/json")
