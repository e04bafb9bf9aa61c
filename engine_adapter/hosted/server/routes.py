"""The engine's HTTP routes. They run on an event loop, in another thread than the steps."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator
from typing import Any

import orjson
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from engine_adapter import batched
from engine_adapter.hosted.options import EngineOptions
from engine_adapter.hosted.scheduling.sequence import Sequence
from engine_adapter.hosted.server import wire
from engine_adapter.hosted.server.intake import Intake, refusal_of
from engine_adapter.hosted.server.legs import BatchedLegs
from engine_adapter.hosted.server.metrics import EngineCollector
from engine_adapter.hosted.startup import Hosted
from engine_adapter.protocol import Burst

# A step that has run this long counts as hung. A long prompt takes many steps, but one of them can
# still be slow: a GPU may have a kernel to compile, and a CPU a large model to run.
_HUNG_SECONDS = {"cuda": 120.0, "cpu": 300.0}


def create_app(hosted: Hosted, options: EngineOptions) -> Starlette:
    engine, intake = hosted.engine, Intake(hosted)
    registry = CollectorRegistry()
    registry.register(EngineCollector(engine))

    def unauthorised(request: HTTPConnection) -> Response | None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if options.api_key and not hmac.compare_digest(given, f"Bearer {options.api_key}".encode()):
            return _json({"error": "Unauthorized"}, 401)
        return None

    def denied(request: HTTPConnection) -> Response | None:
        # Browsers send Origin with a WebSocket or a cross-origin POST, and no web page may call.
        if "origin" not in request.headers:
            return unauthorised(request)
        refusal = wire.Refusal("the engine takes no requests from web pages", status=403)
        return unauthorised(request) or _refused(refusal)

    async def health(request: Request) -> Response:
        began = engine.step_began
        seconds = 0.0 if began is None else time.monotonic() - began
        if seconds > _HUNG_SECONDS[engine.model.device.type]:
            hung = wire.Refusal(f"a step has been running for {seconds:.0f} s", status=503)
            return _refused(hung)
        return Response()

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def models(request: Request) -> Response:
        model = {
            "id": options.model,
            "object": "model",
            "owned_by": "burstgate",
            "max_model_len": engine.max_length,
            "extras": wire.OWN_EXTRAS,
        }
        return unauthorised(request) or _json({"object": "list", "data": [model]})

    async def tokenize(request: Request) -> Response:
        if denial := denied(request):
            return denial
        try:
            asked = wire.read(wire.TokenizeRequest, await _read_body(request))
        except wire.Refusal as refusal:
            return _refused(refusal)
        encoded = hosted.tokenizer.encode(asked.prompt, add_special_tokens=asked.add_special_tokens)
        return _json({"count": len(encoded.ids), "tokens": encoded.ids})

    async def generate(request: Request) -> Response:
        if denial := denied(request):
            return denial
        try:
            parsed = intake.read(await _read_body(request))
        except wire.Refusal as refusal:
            return _refused(refusal)
        parsed.request_id = request.headers.get("x-request-id", "")[:256] or parsed.request_id
        return _Generation(intake, parsed)

    async def legs(socket: WebSocket) -> None:
        if denial := denied(socket):
            await socket.send_denial_response(denial)
        else:
            await BatchedLegs(intake, socket).serve()

    return Starlette(
        routes=[
            Route("/health", health),
            Route("/metrics", metrics),
            Route("/v1/models", models),
            Route("/tokenize", tokenize, methods=["POST"]),
            Route("/inference/v1/generate", generate, methods=["POST"]),
            WebSocketRoute(batched.PATH, legs),
        ]
    )


class _Generation(Response):
    """A response that runs one sequence, and cancels it as soon as the client leaves."""

    def __init__(self, intake: Intake, request: wire.GenerateRequest) -> None:
        super().__init__()
        self._intake = intake
        self._request = request
        self._results: asyncio.Queue[Burst | Exception] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with asyncio.TaskGroup() as group:
            answering = group.create_task(self._answer(scope, receive, send))
            watching = group.create_task(until_disconnected())
            answering.add_done_callback(lambda _: watching.cancel())
            watching.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        sequence = None
        try:
            sequence = await self._intake.submit(self._request, self._results.put_nowait)
            if self._request.stream:
                await self._stream(sequence, send)
            else:
                await _json(await self._whole(sequence))(scope, receive, send)
        except wire.Refusal as refusal:
            await _refused(refusal)(scope, receive, send)
        finally:
            if sequence:
                self._intake.hosted.engine.cancel(sequence)

    async def _bursts(self) -> AsyncIterator[Burst]:
        while True:
            if isinstance(result := await self._results.get(), Exception):
                raise refusal_of(result)
            yield result
            if result.finish:
                return

    async def _whole(self, sequence: Sequence) -> dict[str, Any]:
        whole = Burst([], logprobs=None if sequence.sampling.logprobs is None else [])
        async for burst in self._bursts():
            whole.tokens += burst.tokens
            whole.finish = burst.finish
            if whole.logprobs is not None:
                whole.logprobs += burst.logprobs or ()
        return self._message(sequence, whole, _usage(sequence))

    async def _stream(self, sequence: Sequence, send: Send) -> None:
        async def event(message: object) -> None:
            data = b"data: %b\n\n" % orjson.dumps(message)
            await send({"type": "http.response.body", "body": data, "more_body": True})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for burst in self._bursts():
                await event(self._message(sequence, burst))
            if self._request.stream_options.include_usage:
                await event(self._message(sequence, None, _usage(sequence)))
        except wire.Refusal as refusal:
            await event(refusal.body)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _message(
        self, sequence: Sequence, burst: Burst | None, usage: object = None
    ) -> dict[str, Any]:
        choices = [wire.choice(burst, self._intake.hosted.eos)] if burst else []
        return {"request_id": sequence.request_id, "choices": choices, "usage": usage}


def _usage(sequence: Sequence) -> dict[str, Any]:
    generated = len(sequence.tokens) - sequence.prompt_length
    return wire.usage(sequence.prompt_length, generated, sequence.cached_tokens or 0)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > batched.MAX_BODY_BYTES:
                most = batched.MAX_BODY_BYTES >> 20
                raise wire.Refusal(f"the body is over {most} MiB", status=413)
    except ClientDisconnect:
        raise wire.Refusal("the body was cut short") from None
    return bytes(body)


def _refused(refusal: wire.Refusal) -> Response:
    return _json(refusal.body, refusal.status)


def _json(body: object, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")
