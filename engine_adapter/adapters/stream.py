"""One leg's events, read as bursts.

Every token passes through `Stream.feed`. Whoever receives the bytes calls that, and it hands all
that has arrived to the leg's listener, so that no task has to wake for an ordinary token.
"""

import asyncio
import contextvars
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias, cast

import aiohttp
import orjson

from engine_adapter.adapters.link import TRANSPORT_FAULTS
from engine_adapter.errors import (
    EngineError,
    EngineFailed,
    EngineRefused,
    EngineStalled,
    EngineUnavailable,
)
from engine_adapter.protocol import Burst, Listener, always_wake

MAX_EVENT_BYTES = 32 << 20  # SGLang can repeat all the output, with logprobs, in each event
READ_BYTES = 16 << 10  # a larger backlog is read in pieces, so that other streams get their turn
TAIL_TIMEOUT = 0.05  # seconds to wait, after the finish, for the usage event that follows it

# What reading JSON of the wrong shape raises.
SHAPE_FAULTS = (LookupError, TypeError, ValueError, AttributeError)

Reader: TypeAlias = Callable[[Any], Burst | None]
"""Turns one event into a burst. A burst with no tokens and no finish carries only usage."""


class Stream(ABC):
    def __init__(self, reader: Reader, ids: int) -> None:
        """`ids` is the vocabulary's size. A token outside it is an error."""
        self._reader = reader
        self._ids = ids
        self._started = False
        self._last: Burst | None = None
        self._cached_tokens: int | None = None
        self._failure: EngineError | None = None
        self._listener: Listener = always_wake
        self._context = contextvars.Context()
        self._woken: asyncio.Future[list[Burst]] | None = None  # set while `read` waits

    async def read(self, listener: Listener = always_wake) -> list[Burst]:
        """Pass bursts to `listener` until it asks to be woken or the leg finishes.

        Returns the bursts of its last call. Not to be called after a finish.
        """
        self._listener, self._context = listener, contextvars.copy_context()
        self._woken = asyncio.get_running_loop().create_future()
        try:
            self.feed()
            bursts = await self._woken
        finally:
            self._listener, self._woken = always_wake, None
        if self._last is not None:
            await self._read_tail()
            listener(bursts)
        return bursts

    def feed(self) -> None:
        """If a `read` is waiting, call its listener, in its own context, with what has arrived."""
        if (woken := self._woken) is None or woken.done():
            return
        try:
            bursts = self._arrived() if self._failure is None else []
            if bursts and (self._last or self._context.run(self._listener, bursts)):
                woken.set_result(bursts)
            elif self._failure:
                woken.set_exception(self._failure)
        except Exception as error:
            woken.set_exception(error)

    def interrupt(self, stall: EngineStalled) -> None:
        """Make the `read` that is waiting in another task raise `stall`."""
        self._failure = stall
        self.feed()

    def close(self) -> None:
        """Stop the generation, if it is still running."""
        self._release()
        self._failure = None  # its traceback refers back to this stream

    @abstractmethod
    def _arrived(self) -> list[Burst]:
        """The bursts that have not been read. Sets `_failure` if no more will come."""

    @abstractmethod
    def _release(self) -> None: ...

    async def _read_tail(self) -> None:
        """Read whatever follows the finish."""
        return

    def _bursts(self, events: Iterable[Any]) -> list[Burst]:
        """An error is only noted, so that the bursts before it are not lost."""
        bursts = []
        try:
            for event in events:
                burst = self._reader(event)
                if burst is None:
                    continue
                if burst.cached_tokens is not None:
                    self._cached_tokens, burst.cached_tokens = int(burst.cached_tokens), None
                if self._last is None and (burst.tokens or burst.finish):
                    for token in burst.tokens:
                        if type(token) is not int:
                            raise ValueError("not a token")
                        if not 0 <= token < self._ids:
                            raise EngineFailed(
                                f"The engine sent {token}, a token outside the vocabulary."
                            )
                    bursts.append(burst)
                    self._started = True
                    if burst.finish:
                        self._last = burst
                if self._last is not None:
                    self._last.cached_tokens = self._cached_tokens
        except (EngineRefused, EngineUnavailable) as refusal:
            late = EngineFailed(
                "The engine gave up a request that it had begun.", said=refusal.said
            )
            self._failure = late if self._started else refusal
        except EngineError as failure:
            self._failure = failure.with_traceback(None)  # or a cycle keeps the prompt alive
        except SHAPE_FAULTS:
            self._failure = EngineFailed("The engine sent an event that cannot be read.")
        return bursts


class EventStream(Stream):
    """Server-sent events. Unread ones stay in the socket, which slows the engine down."""

    def __init__(self, response: aiohttp.ClientResponse, reader: Reader, ids: int) -> None:
        super().__init__(reader, ids)
        self._response, self._body = response, response.content
        self._partial = bytearray()  # the start of a line whose end has not come
        if response.connection and (transport := response.connection.transport):
            self._body.on_eof(_Tap(transport, self.feed, self._lose).remove)

    def _lose(self) -> None:
        """After broken chunk framing, aiohttp closes the socket and leaves the body waiting."""
        if not (self._body.is_eof() or self._body.exception()):
            self._body.set_exception(aiohttp.ClientPayloadError())
        self.feed()

    def _arrived(self) -> list[Burst]:
        try:
            chunk = self._body.read_nowait(READ_BYTES)
        except TRANSPORT_FAULTS as fault:
            raise EngineFailed("The engine broke off.") from fault
        if len(chunk) == READ_BYTES:
            asyncio.get_running_loop().call_soon(self.feed)
        bursts = self._bursts(self._events(chunk))
        if self._body.at_eof() and not (self._last or self._failure):
            self._failure = EngineFailed("The engine ended its stream without a finish.")
        return bursts

    def _release(self) -> None:
        """This closes the connection unless the body has ended, and engines stop at that."""
        self._response.release()

    def _events(self, chunk: bytes) -> Iterator[Any]:
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if self._partial and lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        for line in lines:
            if not line or not line.startswith(b"data:"):
                continue
            if len(line) > 15 or line[5:].strip() not in (b"[DONE]", b""):
                yield orjson.loads(line[5:])
            elif b"[DONE]" in line:
                raise EngineFailed("The engine ended its stream without a finish.")
        if rest:
            self._partial += rest
            if len(self._partial) > MAX_EVENT_BYTES:
                raise EngineFailed("The engine sent an oversized event.")

    async def _read_tail(self) -> None:
        """Read to the end of the body, which also lets the connection be used again.

        The leg is complete, so nothing that goes wrong here matters.
        """
        if self._body.at_eof():
            return
        with suppress(TimeoutError, *TRANSPORT_FAULTS):
            async with asyncio.timeout(TAIL_TIMEOUT):
                while chunk := await self._body.read(READ_BYTES):
                    if self._failure is None:
                        self._bursts(self._events(chunk))


class _Tap(asyncio.Protocol):
    """Stands between a socket and aiohttp, and calls back whenever aiohttp has been given news."""

    def __init__(
        self, transport: asyncio.Transport, on_data: Callable[[], None], on_loss: Callable[[], None]
    ) -> None:
        self._transport, self._on_data, self._on_loss = transport, on_data, on_loss
        self._http = cast(asyncio.Protocol, transport.get_protocol())
        transport.set_protocol(self)

    def remove(self) -> None:
        if not self._transport.is_closing():
            self._transport.set_protocol(self._http)

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)
        self._on_data()

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)
        self._on_loss()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()
