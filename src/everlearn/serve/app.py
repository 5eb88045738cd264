"""The FastAPI application: its routes, its API key check and its error responses."""

import asyncio
import hashlib
import hmac
import secrets
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from everlearn.data.task import Example
from everlearn.serve.errors import APIError, to_api_error
from everlearn.serve.job import Event, Job
from everlearn.serve.metrics import ServerMetrics
from everlearn.serve.protocol import BaseRequest, parse_classify, parse_completion
from everlearn.serve.responses import RequestOutput, ResponseBuilder, TextDelta
from everlearn.serve.responses_api import ResponseObjectBuilder, parse_response_request
from everlearn.serve.worker import Worker

UPLOAD_SECONDS = 60.0
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
_CLIENT_CLOSED_REQUEST = 499  # nginx's status for it

_Parser = Callable[[bytes], tuple[BaseRequest, list[Example]]]
_Builder = ResponseBuilder | ResponseObjectBuilder


def create_app(worker: Worker, api_key: str | None) -> FastAPI:
    reloader = worker.reloader

    async def require_api_key(http_request: Request) -> None:
        if not _is_authorized(http_request, api_key):
            raise APIError(401, "invalid_api_key", "Send this server's key as `Authorization: Bearer KEY`.")

    app = FastAPI(openapi_url=None, exception_handlers={APIError: _on_api_error, HTTPException: _on_unknown_route})
    app.state.metrics = ServerMetrics(worker)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(require_api_key)])

    @app.get("/health")
    async def health(http_request: Request) -> Response:
        served, load_error = reloader.served, reloader.load_error
        status = "stale" if load_error else "ok"
        body = {
            "status": status if served else "empty",
            "stage": served.stage if served else None,
            "waiting": len(worker.waiting),
            "problem": load_error if _is_authorized(http_request, api_key) else None,  # it names files and tasks
        }
        return JSONResponse(body, 200 if served else 503)

    @app.get("/metrics", dependencies=[Depends(require_api_key)])  # the metrics name tasks
    async def metrics() -> Response:
        return Response(generate_latest(app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @v1.get("/models")
    async def list_models() -> Response:
        served = reloader.require_model()
        cards = [_model_card(name, served.loaded_at) for name in served.model_names()]
        return JSONResponse({"object": "list", "data": cards})

    @v1.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        served = reloader.require_model()
        served.resolve_task(name)  # raises if there is no such model
        return JSONResponse(_model_card(name or served.name, served.loaded_at))

    @v1.post("/chat/completions")
    async def create_chat_completion(http_request: Request) -> Response:
        return await _complete(http_request, worker, is_chat=True)

    @v1.post("/completions")
    async def create_completion(http_request: Request) -> Response:
        return await _complete(http_request, worker, is_chat=False)

    @v1.post("/responses")
    async def create_response(http_request: Request) -> Response:
        parse = partial(parse_response_request, max_new_tokens=worker.config.max_new_tokens)
        return await _respond(http_request, worker, parse, lambda model, _: ResponseObjectBuilder(model))

    @v1.post("/classify")
    async def classify(http_request: Request) -> Response:
        _, output, _ = await _submit(http_request, worker, parse_classify)
        assert isinstance(output, RequestOutput)  # this route never streams
        return JSONResponse({"data": output.predictions, "stage": output.stage})

    app.include_router(v1)
    return app


def _is_authorized(http_request: Request, api_key: str | None) -> bool:
    if api_key is None:
        return True
    scheme, _, client_key = http_request.headers.get("authorization", "").partition(" ")
    # Compare hashes, so that the time taken gives away neither the key nor its length.
    expected, received = (hashlib.sha256(key.encode()).digest() for key in (api_key, client_key.strip()))
    return hmac.compare_digest(expected, received) and scheme.lower() == "bearer"


def _model_card(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "everlearn"}


def _metrics(http_request: Request) -> ServerMetrics:
    return http_request.app.state.metrics


async def _on_api_error(http_request: Request, error: APIError) -> Response:
    _metrics(http_request).record_status(error.status)
    return JSONResponse(error.body, error.status, _ERROR_HEADERS.get(error.status))


async def _on_unknown_route(http_request: Request, error: HTTPException) -> Response:
    _metrics(http_request).record_status(error.status_code)
    routes = "POST /v1/chat/completions, /v1/completions, /v1/responses and /v1/classify, "
    routes += "and GET /v1/models, /health and /metrics"
    api_error = APIError(error.status_code, "unknown_route", f"{error.detail}. This server has {routes}.")
    return JSONResponse(api_error.body, api_error.status, error.headers)


async def _complete(http_request: Request, worker: Worker, is_chat: bool) -> Response:
    parse = partial(parse_completion, is_chat=is_chat, max_new_tokens=worker.config.max_new_tokens)
    return await _respond(http_request, worker, parse, partial(ResponseBuilder, is_chat))


async def _respond(
    http_request: Request, worker: Worker, parse: _Parser, make_builder: Callable[[str, bool], _Builder]
) -> Response:
    """`make_builder` takes the model's name, and whether a stream should end with the usage."""
    job, first_event, events = await _submit(http_request, worker, parse)
    builder = make_builder(job.request.model or worker.reloader.name, bool(job.request.stream_options.include_usage))
    metrics = _metrics(http_request)
    if isinstance(first_event, RequestOutput) and not job.request.stream:
        return JSONResponse(builder.response(first_event))

    def on_close() -> None:
        if not job.finished:
            metrics.record_status(_CLIENT_CLOSED_REQUEST)
        worker.abort(job)

    return _EventStreamResponse(_server_sent_events(first_event, events, builder, metrics), on_close)


async def _submit(
    http_request: Request, worker: Worker, parse: _Parser
) -> tuple[Job, TextDelta | RequestOutput, asyncio.Queue[Event]]:
    """Parse a request and queue it. Return its job, the job's first event, and the queue of any later events.

    Even a stream waits here for its first event, so that an early error still gets its own HTTP status.
    """
    try:
        request, examples = parse(await _read_body(http_request, worker.config.max_body_bytes))
    except Exception as error:  # uvicorn would log its message, which may quote the request
        raise to_api_error(error) from None
    events: asyncio.Queue[Event] = asyncio.Queue()
    loop, arrival_time = asyncio.get_running_loop(), time.monotonic()

    def emit(event: Event) -> None:  # called from the worker's thread
        if isinstance(event, RequestOutput):
            _metrics(http_request).record_success(request, event, arrival_time)
        if not loop.is_closed():  # a forced exit closes the loop while jobs are still running
            loop.call_soon_threadsafe(events.put_nowait, event)

    job = Job(request, examples, emit, seed=secrets.randbits(63) if request.seed is None else request.seed)
    worker.submit(job)

    async def abort_on_disconnect() -> None:
        while (await http_request.receive())["type"] != "http.disconnect":
            pass
        worker.abort(job)
        events.put_nowait(_disconnect_error())

    listener = asyncio.create_task(abort_on_disconnect())
    try:
        first_event = await events.get()
    finally:
        listener.cancel()
    if isinstance(first_event, APIError):
        raise first_event
    return job, first_event, events


def _disconnect_error() -> APIError:
    return APIError(_CLIENT_CLOSED_REQUEST, "client_left", "The client closed the connection.")


async def _read_body(http_request: Request, max_bytes: int) -> bytes:
    """Read the body, and check its size as it arrives, because a chunked body declares no length."""
    too_large = APIError(413, "body_too_large", f"The body is over this server's limit of {max_bytes} bytes.")
    if int(http_request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in http_request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise too_large
    except TimeoutError:
        raise APIError(408, "upload_timeout", f"The body did not arrive within {UPLOAD_SECONDS:g} seconds.") from None
    except ClientDisconnect:
        raise _disconnect_error() from None
    return bytes(body)


async def _server_sent_events(
    event: Event, events: asyncio.Queue[Event], builder: _Builder, metrics: ServerMetrics
) -> AsyncIterator[str]:
    """Yield the body of a stream, starting with `event`."""
    while isinstance(event, TextDelta):
        yield builder.events(event)
        event = await events.get()
    if isinstance(event, APIError):
        metrics.record_status(event.status)
    yield builder.events(event)


class _EventStreamResponse(StreamingResponse):
    """A stream that calls `on_close` however it ends.

    A `finally` in the generator would not do: it never runs if the client disconnects before the first chunk.
    """

    def __init__(self, content: AsyncIterator[str], on_close: Callable[[], None]) -> None:
        super().__init__(content, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._on_close = on_close

    async def __call__(self, *asgi_arguments: Any) -> None:  # type: ignore[override]
        try:
            await super().__call__(*asgi_arguments)
        finally:
            self._on_close()
