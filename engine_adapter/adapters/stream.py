"""One leg's server-sent events, read as bursts.

Every token passes through `Stream.read`, so it handles a whole socket read at a time. There is no
queue: unread data stays in the socket, which slows the engine down to the consumer's pace.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any, TypeAlias

import httpx
import orjson

from engine_adapter.adapters.link import TRANSPORT_FAULTS
from engine_adapter.errors import (
    EngineError,
    EngineFailed,
    EngineRefused,
    EngineStalled,
    EngineUnavailable,
)
from engine_adapter.protocol import Burst

MAX_EVENT_BYTES = 32 << 20  # SGLang can repeat all the output, with logprobs, in each event
TAIL_TIMEOUT = 0.05  # seconds to wait, after the finish, for the usage event that follows it

# What reading JSON of the wrong shape raises.
SHAPE_FAULTS = (LookupError, TypeError, ValueError, AttributeError)

Reader: TypeAlias = Callable[[Any], Burst | None]
"""Turns one event into a burst. A burst with no tokens and no finish carries only usage."""


class Stream:
    def __init__(self, response: httpx.Response, reader: Reader, ids: int) -> None:
        """`ids` is the vocabulary's size. A token outside it is an error."""
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self._body = response.stream
        self._chunks = aiter(response.stream)
        self._reader = reader
        self._ids = ids
        self._partial = bytearray()  # the start of a line whose end has not come
        self._started = False
        self._last: Burst | None = None
        self._cached_tokens: int | None = None
        self._failure: EngineError | None = None

    async def read(self) -> list[Burst]:
        """All the bursts that are waiting, and at least one. Not to be called after a finish."""
        while self._failure is None:
            try:
                chunk = await anext(self._chunks)
            except StopAsyncIteration:
                raise EngineFailed("The engine ended its stream without a finish.") from None
            except TRANSPORT_FAULTS as fault:
                if self._failure:  # `interrupt` closed the stream, so the fault is not the cause
                    raise self._failure from None
                raise EngineFailed("The engine broke off.") from fault
            if bursts := self._parse(chunk):
                if self._last:
                    await self._read_tail()
                    self._last.cached_tokens = self._cached_tokens
                return bursts
        raise self._failure

    async def interrupt(self, stall: EngineStalled) -> None:
        """Make the `read` that is waiting in another task raise `stall`."""
        self._failure = stall
        await self._body.aclose()

    async def aclose(self) -> None:
        """Engines stop generating when the connection closes."""
        with suppress(*TRANSPORT_FAULTS):
            await self._body.aclose()
        if isinstance(self._chunks, AsyncGenerator):
            await self._chunks.aclose()

    def _parse(self, chunk: bytes) -> list[Burst]:
        """Parse a socket read. An error waits for the next `read`, so no burst is lost."""
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if self._partial and lines:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        bursts = []
        try:
            for line in lines:
                if not line or not line.startswith(b"data:"):
                    continue
                if len(line) < 16 and line[5:].strip() in (b"[DONE]", b""):
                    if b"[DONE]" in line:
                        raise EngineFailed("The engine ended its stream without a finish.")
                    continue
                burst = self._reader(orjson.loads(line[5:]))
                if burst is None:
                    continue
                if burst.cached_tokens is not None:
                    self._cached_tokens, burst.cached_tokens = int(burst.cached_tokens), None
                if self._last or not (burst.tokens or burst.finish):
                    continue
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
            if rest:
                self._partial += rest
                if len(self._partial) > MAX_EVENT_BYTES:
                    raise EngineFailed("The engine sent an oversized event.")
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

    async def _read_tail(self) -> None:
        """Read to the end of the body, which also lets the connection be used again.

        The leg is complete, so nothing that goes wrong here matters.
        """
        with suppress(TimeoutError, *TRANSPORT_FAULTS):
            async with asyncio.timeout(TAIL_TIMEOUT):
                async for chunk in self._chunks:
                    if self._failure is None:
                        self._parse(chunk)
