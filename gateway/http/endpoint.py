"""One model request, from its body to its last event, the same for every API."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from sse_starlette import EventSourceResponse
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway.apis.protocol import Api, Writer
from gateway.apis.replies import dumps
from gateway.apis.responses.writer import ResponsesWriter
from gateway.errors import GatewayError, for_client
from gateway.http.account import Account, Sinks
from gateway.http.admission import Admission, Quota
from gateway.http.body import Bodies, decode_body
from gateway.http.events import Heartbeats, LiveEvents, events
from gateway.models.registry import Registry, ServedModel
from gateway.request.images import Decoders, NewImage, NewImages
from gateway.request.request import TurnRequest, check_request
from gateway.settings import Settings
from gateway.store.responses import ResponseStore
from gateway.telemetry.log import log_refusal
from gateway.turn.exchange import Exchange
from gateway.turn.plan import Plan
from parsers.caches import only_quick_work

SMALL_BODY = 4096  # bytes; such a request is read and planned in about a millisecond
LARGEST_SEND = 1 << 20

_T = TypeVar("_T")
_Finish: TypeAlias = Callable[[Callable[[], bytes]], Awaitable[bytes]]


@dataclass(frozen=True, slots=True)
class Gateway:
    """What one worker's requests share."""

    settings: Settings
    registry: Registry
    admission: Admission
    bodies: Bodies
    quotas: Mapping[str, Quota]  # by backend
    sinks: Sinks
    decoders: Decoders
    store: ResponseStore | None

    async def admit(
        self,
        request: Request,
        owned: contextlib.AsyncExitStack,
        prepare: Callable[..., _T],
    ) -> _T:
        """Take the request's slot, read its body, find its model, and `prepare` it.

        `prepare` gets the body and the model. In the Responses API it also gets `recalled`.
        Unless it is quick it runs in a thread, and it may be started more than once.
        """
        owned.enter_context(self.admission.slot())
        async with self.admission.until_closed():
            data = await self.bodies.receive(request, owned)
        small = len(data) <= SMALL_BODY
        body = decode_body(data) if small else await asyncio.to_thread(decode_body, data)
        model = await self.registry.resolve(body.get("model"))
        request.scope["model"], request.scope["backend"] = model.name, model.backend.name
        owned.enter_context(self.quotas[model.backend.name].share(len(data)))
        if request.scope["path"].startswith("/v1/responses"):
            recalled = await self.store.recall(body) if self.store else None
            if recalled and recalled.size:
                self.bodies.hold(recalled.size, owned)
                small = False
            prepare = partial(prepare, recalled=recalled)
        if small:
            with only_quick_work(), contextlib.suppress(NewImages):
                return prepare(body, model)
        while True:
            try:
                return await asyncio.to_thread(prepare, body, model)
            except NewImages as new:
                await self._decode(new.images, request)

    async def _decode(self, images: Sequence[NewImage], request: Request) -> None:
        """Raises `ClientDisconnect`, and stops decoding, if the client leaves first."""
        decoding = asyncio.create_task(self.decoders.decode(images))
        gone = asyncio.ensure_future(request.receive())  # only a disconnect follows the body
        try:
            async with self.admission.until_closed():
                await asyncio.wait([decoding, gone], return_when=asyncio.FIRST_COMPLETED)
            if not decoding.done():
                raise ClientDisconnect
            decoding.result()
        finally:
            decoding.cancel()
            gone.cancel()

    def refuse(self, scope: Scope, api: Api, error: GatewayError) -> Response:
        self.report(scope, error)
        return error_response(api, error)

    def report(self, scope: Scope, error: GatewayError) -> None:
        """Count and log an error that is no turn's verdict."""
        model, path, key = scope.get("model"), scope["path"], self.settings.api_key
        route = f"{scope['method']} {path.replace(key, '[key]') if key else path}"[:200]
        self.sinks.metrics.count_refusal(error.code, model)
        log_refusal(scope["request_id"], error, route=route, model=model)


class Endpoint:
    """An ASGI app, so that one `with` block owns the slot and the turns until the last byte."""

    def __init__(self, gateway: Gateway, api: Api) -> None:
        self._gateway = gateway
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gateway = self._gateway
        async with contextlib.AsyncExitStack() as owned:
            try:
                body, request, writer, plans = await gateway.admit(
                    Request(scope, receive), owned, self._prepare
                )
                account = Account(gateway.sinks, scope, request, len(plans) * request.choices)
                exchange = Exchange(
                    plans,
                    request.choices,
                    stream=request.stream,
                    client_timeout=gateway.settings.client_timeout,
                    label=account.label,
                )
                owned.push_async_callback(account.close, exchange)
                owned.push_async_callback(exchange.aclose)
                writer.follow(exchange.turns)
                owned.enter_context(gateway.admission.watching(exchange))
                if request.stream:
                    owned.callback(Heartbeats(exchange, gateway.settings.heartbeat).stop)
                await _until_it_can_answer(exchange, request.stream, receive)
                finish = partial(self._finish, exchange, writer, body)
                if exchange.error is not None and not (request.stream and exchange.begun):
                    await account.keep_failure(exchange)
                    response = error_response(self._api, exchange.error)
                elif request.stream:
                    report = partial(gateway.report, scope)
                    stream = _stream(exchange, account, writer, finish, report, scope["send_body"])
                    response = EventSourceResponse(stream, ping=0)
                else:
                    outcomes, usage = exchange.outcomes, exchange.usage()
                    whole = await finish(lambda: dumps(writer.whole(outcomes, usage)))
                    response = Response(whole, media_type="application/json")
            except ClientDisconnect:
                return
            except Exception as error:
                response = gateway.refuse(scope, self._api, for_client(error))
            await response(scope, receive, send)

    def _prepare(
        self, body: dict[str, Any], model: ServedModel, **extra: Any
    ) -> tuple[dict[str, Any], TurnRequest, Writer, list[Plan]]:
        settings = model.backend.settings
        request, writer = self._api.read(body, model.name, settings, **extra)
        check_request(request, strict=settings.strict_tools)
        # Only a response that is to be stored needs its body after this.
        kept = body if isinstance(writer, ResponsesWriter) and writer.stored else {}
        return kept, request, writer, model.plans(request)

    async def _finish(
        self, exchange: Exchange, writer: Writer, body: dict[str, Any], write: Callable[[], bytes]
    ) -> bytes:
        """Write the end of a reply, and store the response before any of that end is sent.

        Held calls are in the end, so a client gets no call from a response that was not stored.
        """
        store = self._gateway.store
        if not (store and isinstance(writer, ResponsesWriter) and writer.stored):
            return await _written(exchange, write)
        restore = writer.checkpoint()
        ending = await _written(exchange, write)
        try:
            await store.save(body, writer.snapshot())
        except Exception:
            restore()
            raise
        return ending


async def _until_it_can_answer(exchange: Exchange, stream: bool, receive: Receive) -> None:
    # Once the body is read, the only message left to receive is a disconnect.
    gone = asyncio.ensure_future(receive())
    gone.add_done_callback(lambda _: None if gone.cancelled() else exchange.wake())
    try:
        # A stream's 200 waits for the engine, or one heartbeat, so a refusal is an HTTP error.
        await exchange.news()
        while not (stream or exchange.done or gone.done()):
            await exchange.news()
        if gone.done():
            raise ClientDisconnect
    finally:
        gone.cancel()


async def _written(exchange: Exchange, write: Callable[[], _T]) -> _T:
    """Logprobs can make an ending tens of megabytes long, so those are written in a thread."""
    if any(turn.logprobs and turn.logprobs.sent for turn in exchange.turns):
        return await asyncio.to_thread(write)
    return write()


async def _stream(
    exchange: Exchange,
    account: Account,
    writer: Writer,
    finish: _Finish,
    report: Callable[[GatewayError], None],
    send: Send,
) -> AsyncIterator[bytes]:
    """Whatever goes wrong, a stream ends in `close` or `fail`, and never just stops."""
    unsent = b""
    try:
        unsent = writer.open(exchange.usage())
        if not exchange.done:
            opening, unsent = unsent, b""
            await LiveEvents(writer, send).run(exchange, opening)
        await account.keep_failure(exchange)
        waiting, usage, fault = exchange.take(), exchange.usage(), exchange.error

        def last_events() -> bytes:
            rest = events(writer, waiting)
            end = writer.close(exchange.outcomes, usage) if fault is None else writer.fail(fault)
            return b"".join([unsent, rest, end])

        ending = await finish(last_events)
    except Exception as error:
        failure = for_client(error)
        exchange.fail(failure)
        if exchange.error is None:  # the turns had ended well, and then the store failed
            report(failure)
        await account.keep_failure(exchange)
        ending = unsent + writer.fail(exchange.error or failure)
    for at in range(0, len(ending), LARGEST_SEND):  # one huge send would stall other streams
        if at:
            await asyncio.sleep(0)
        yield ending[at : at + LARGEST_SEND]


def json_response(body: dict[str, Any], status: int = 200, **headers: str) -> Response:
    return Response(dumps(body), status, headers, "application/json")


def error_response(api: Api, error: GatewayError) -> Response:
    return json_response(api.error_body(error), error.status, **error.headers())
