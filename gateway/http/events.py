"""A running stream's events, on their way to the server.

sse-starlette starts and ends the response, and notices a disconnect. It would also take a task
switch and a cancel scope for each event, so all but the last are passed to `send` here.
"""

import asyncio
import contextlib
import types
from collections.abc import Awaitable, Generator, Mapping
from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled
from starlette.types import Send

from gateway.apis.protocol import Writer
from gateway.turn.exchange import Exchange
from gateway.turn.parts import Part, merged

_FINISHED = object()


class LiveEvents:
    def __init__(self, writer: Writer, send: Send) -> None:
        self._writer = writer
        self._send = send
        self._blocked: Awaitable[None] | None = None  # a send that waits for the client

    async def run(self, exchange: Exchange, opening: bytes) -> None:
        """Send `opening`, and then the exchange's parts until it is done."""
        body = opening + events(self._writer, exchange.take())
        while True:
            await checkpoint_if_cancelled()  # anyio never cancels a wait that is already over
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
            await exchange.news(self._send_now)
            while blocked := self._blocked:
                self._blocked = None
                await blocked
                await exchange.news(self._send_now)
            if exchange.done:
                return
            body = events(self._writer, exchange.take()) or self._writer.heartbeat()

    def _send_now(self, choice: int, parts: list[Part]) -> bool:
        """Start a send, as an eager task would. It waits only if the client has fallen behind."""
        writer = self._writer
        body = events(writer, {choice: parts}) if len(parts) > 1 else writer.write(choice, parts[0])
        message = {"type": "http.response.body", "body": body, "more_body": True}
        sending = self._send(message).__await__()
        if (awaited := next(sending, _FINISHED)) is _FINISHED:
            return True
        self._blocked = _resumed(sending, awaited)
        return False


@types.coroutine
def _resumed(started: Generator[Any, Any, None], awaited: object) -> Generator[Any, Any, None]:
    """The rest of a coroutine that has stopped at its first wait."""
    with contextlib.closing(started):
        yield awaited
        yield from started


def events(writer: Writer, waiting: Mapping[int, list[Part]]) -> bytes:
    return b"".join(
        [
            writer.write(choice, part)
            for choice, parts in waiting.items()
            for part in (merged(parts) if len(parts) > 1 else parts)
        ]
    )


class Heartbeats:
    """Wakes a stream now and then. Woken with nothing to send, it sends a heartbeat."""

    def __init__(self, exchange: Exchange, seconds: float) -> None:
        self._exchange, self._seconds = exchange, seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self._beat)

    def stop(self) -> None:
        self._timer.cancel()

    def _beat(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._beat)
        self._exchange.wake()
