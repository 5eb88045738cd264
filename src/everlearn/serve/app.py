"""The HTTP routes."""

import asyncio
import hashlib
import hmac
import json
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
from everlearn.serve.job import Event, Job
from everlearn.serve.meters import Meters
from everlearn.serve.protocol import Ask, Refusal, parse, parse_classify
from everlearn.serve.replies import Piece, Reply, Result
from everlearn.serve.worker import Worker

UPLOAD_SECONDS = 60.0
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}


def make_app(worker: Worker, api_key: str | None) -> FastAPI:
    follower = worker.follower

    async def check_key(request: Request) -> None:
        if not _has_key(request, api_key):
            raise Refusal(401, "invalid_api_key", "Send this server's key as `Authorization: Bearer KEY`.")

    app = FastAPI(openapi_url=None, exception_handlers={Refusal: _refuse, HTTPException: _no_such_route})
    app.state.meters = meters = Meters(worker)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])

    @app.get("/health")
    async def health(request: Request) -> Response:
        served, problem = follower.served, follower.problem
        body = {
            "status": "empty" if served is None else "stale" if problem else "ok",
            "stage": served and served.stages[-1].number,
            "waiting": len(worker.waiting),
            "problem": problem if _has_key(request, api_key) else None,  # it names files and tasks
        }
        return JSONResponse(body, 200 if served else 503)

    @app.get("/metrics", dependencies=[Depends(check_key)])  # it names tasks
    async def metrics() -> Response:
        return Response(generate_latest(meters.registry), media_type=CONTENT_TYPE_LATEST)

    @v1.get("/models")
    async def models() -> Response:
        served = follower.current()
        cards = [_card(name, served.loaded_at) for name in served.models()]
        return JSONResponse({"object": "list", "data": cards})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        served = follower.current()
        served.task_of(name)
        return JSONResponse(_card(name or served.name, served.loaded_at))

    @v1.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await _complete(request, worker, chat=True)

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await _complete(request, worker, chat=False)

    @v1.post("/classify")
    async def classify(request: Request) -> Response:
        _, result, _ = await _submit(request, worker, parse_classify)
        assert isinstance(result, Result)
        return JSONResponse(result.facts)

    app.include_router(v1)
    return app


def _has_key(request: Request, api_key: str | None) -> bool:
    if api_key is None:
        return True
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Of hashes, so that the time taken gives away neither the key nor its length.
    ours, theirs = (hashlib.sha256(key.encode()).digest() for key in (api_key, given.strip()))
    return hmac.compare_digest(ours, theirs) and scheme.lower() == "bearer"


def _card(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "everlearn"}


async def _refuse(request: Request, refusal: Refusal) -> Response:
    request.app.state.meters.requests.labels(refusal.status).inc()
    return JSONResponse(refusal.body, refusal.status, _HEADERS.get(refusal.status))


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    request.app.state.meters.requests.labels(error.status_code).inc()
    routes = "POST /v1/chat/completions, POST /v1/completions, POST /v1/classify, GET /v1/models, /health and /metrics"
    refusal = Refusal(error.status_code, "unknown_route", f"{error.detail}. This server has {routes}.")
    return JSONResponse(refusal.body, refusal.status, error.headers)


async def _complete(request: Request, worker: Worker, chat: bool) -> Response:
    job, first, events = await _submit(
        request, worker, partial(parse, chat=chat, most_tokens=worker.limits.max_new_tokens)
    )
    reply = Reply(chat, job.ask.model or worker.follower.name)
    if isinstance(first, Result) and not job.ask.stream:
        return JSONResponse(reply.whole(first))
    lines = _lines(first, events, reply, request.app.state.meters, bool(job.ask.stream_options.include_usage))

    def closed() -> None:
        if not job.over:
            request.app.state.meters.requests.labels(_left().status).inc()
        worker.withdraw(job)

    return _Stream(lines, closed)


async def _submit(
    request: Request, worker: Worker, read: Callable[[bytes], tuple[Ask, list[Example]]]
) -> tuple[Job, Piece | Result, asyncio.Queue[Event]]:
    """The request's job, its first event, and the queue of the rest."""
    try:
        ask, examples = read(await _read_body(request, worker.limits.max_body_bytes))
    except Exception as error:  # uvicorn would log its message
        raise Refusal.of(error) from None
    events: asyncio.Queue[Event] = asyncio.Queue()
    loop, arrived = asyncio.get_running_loop(), time.monotonic()

    def tell(event: Event) -> None:
        if isinstance(event, Result):
            request.app.state.meters.answered(ask, event, arrived)
        if not loop.is_closed():  # as it is after a forced exit
            loop.call_soon_threadsafe(events.put_nowait, event)

    job = Job(ask, examples, tell, seed=secrets.randbits(63) if ask.seed is None else ask.seed)
    worker.submit(job)

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        worker.withdraw(job)
        events.put_nowait(_left())

    # A stream too waits for its first event, so that a refusal still gets its own status.
    watching = asyncio.create_task(watch())
    try:
        first = await events.get()
    finally:
        watching.cancel()
    if isinstance(first, Refusal):
        raise first
    return job, first, events


def _left() -> Refusal:
    return Refusal(499, "client_left", "The client closed the connection.")


async def _read_body(request: Request, most: int) -> bytes:
    """Counted as it arrives, because a chunked body declares no length."""
    too_large = Refusal(413, "body_too_large", f"The body is over this server's limit of {most} bytes.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > most:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, "upload_timeout", f"The body did not arrive within {UPLOAD_SECONDS:g} seconds.") from None
    except ClientDisconnect:
        raise _left() from None
    return bytes(body)


async def _lines(
    event: Event, events: asyncio.Queue[Event], reply: Reply, meters: Meters, usage: bool
) -> AsyncIterator[str]:
    while isinstance(event, Piece):
        yield f"data: {json.dumps(reply.chunk(event.choice, {'content': event.text}))}\n\n"
        event = await events.get()
    if isinstance(event, Refusal):
        meters.requests.labels(event.status).inc()
    last = [event.body] if isinstance(event, Refusal) else reply.last_chunks(event, usage)
    yield "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in last) + "data: [DONE]\n\n"


class _Stream(StreamingResponse):
    """Calls `closed` however it ends. A generator's `finally` misses a client that left before it began."""

    def __init__(self, lines: AsyncIterator[str], closed: Callable[[], None]) -> None:
        super().__init__(lines, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self.closed = closed

    async def __call__(self, *connection: Any) -> None:  # type: ignore[override]
        try:
            await super().__call__(*connection)
        finally:
            self.closed()
