"""Which requests may run: the concurrency limit, each model's quota, and the drain at shutdown."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, MutableSequence

from gateway.errors import TurnError, shutting_down
from gateway.turn.exchange import Exchange


class Admission:
    def __init__(self, limit: int, counts: MutableSequence[int], worker: int) -> None:
        """`counts[worker]` is that worker's number of running requests, in shared memory."""
        self.draining = False
        self._limit = limit
        self._counts = counts
        self._worker = worker
        self._exchanges: set[Exchange] = set()
        self._waits: set[asyncio.Timeout] = set()
        self._closed = False
        self._idle = asyncio.Event()

    def running(self) -> int:
        return sum(self._counts)

    @contextlib.contextmanager
    def slot(self) -> Iterator[None]:
        if self.draining:
            raise shutting_down()
        if self.running() >= self._limit:
            raise TurnError("overloaded", f"The gateway is at its limit of {self._limit} requests.")
        self._counts[self._worker] += 1
        try:
            yield
        finally:
            self._counts[self._worker] -= 1
            if self.draining and not self._counts[self._worker]:
                self._idle.set()

    @contextlib.contextmanager
    def watching(self, exchange: Exchange) -> Iterator[None]:
        if self._closed:
            exchange.fail(shutting_down())
        self._exchanges.add(exchange)
        try:
            yield
        finally:
            self._exchanges.remove(exchange)

    @contextlib.asynccontextmanager
    async def until_closed(self) -> AsyncIterator[None]:
        """Raise `shutting_down` in the block if `close` is called while it waits."""
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            raise shutting_down() from None
        finally:
            self._waits.discard(wait)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, let the running ones finish for a while, and then `close`."""
        self.draining = True
        if self._counts[self._worker]:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), seconds)
        self.close()

    def close(self) -> None:
        """Tell every running request that the gateway is shutting down."""
        self._closed = True
        self._idle.set()
        for exchange in self._exchanges:
            exchange.fail(shutting_down())
        while self._waits:
            self._waits.pop().reschedule(0)


class Quota:
    """One model's share of the slots and body bytes, so that a stuck model cannot take all."""

    def __init__(
        self, model: str, slots: int, room: int, counts: MutableSequence[int], worker: int
    ) -> None:
        """`slots` and `counts` are over all workers. `room` is in bytes, for this worker alone."""
        self._model = model
        self._slots = slots
        self._room = room
        self._counts = counts
        self._worker = worker
        self._held = 0

    def running(self) -> int:
        return sum(self._counts)

    @contextlib.contextmanager
    def share(self, size: int) -> Iterator[None]:
        """Hold a slot, and room for a body of `size` bytes."""
        if self.running() >= self._slots:
            raise self._full(f"{self._slots} requests")
        if self._held and self._held + size > self._room:
            raise self._full(f"{self._room:,} bytes of requests")
        self._counts[self._worker] += 1
        self._held += size
        try:
            yield
        finally:
            self._counts[self._worker] -= 1
            self._held -= size

    def _full(self, limit: str) -> TurnError:
        return TurnError("overloaded", f"{self._model} is at its limit of {limit}.")
