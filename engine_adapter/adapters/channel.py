"""The gateway's end of a batched connection: one task reads each step, and feeds every leg in it.

A leg whose consumer is not reading keeps its events here, since the socket is shared. They are
bounded by the leg's token limit, and by how long the gateway waits for a slow client.
"""

import asyncio
import contextvars
import copy
import itertools
from collections.abc import Callable
from typing import Any

import aiohttp
import orjson

from engine_adapter import batched
from engine_adapter.adapters.link import IDLE_SECONDS, TRANSPORT_FAULTS, Link, UpgradeRefused
from engine_adapter.adapters.stream import SHAPE_FAULTS, Reader, Stream
from engine_adapter.errors import EngineError, EngineFailed, EngineStalled
from engine_adapter.protocol import Burst

READ_EVENTS = 64  # a larger backlog is read in pieces, so that other streams get their turn


class Channel:
    """One connection. It is made in the background, and closes once it has been idle a while."""

    def __init__(self, link: Link, on_refusal: Callable[[], None]) -> None:
        """`on_refusal` is called if the engine turns out to have no WebSocket."""
        self.takes_legs = True
        self._on_refusal = on_refusal
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._streams: dict[int, ChannelStream] = {}
        self._outgoing = asyncio.Queue[bytes]()
        self._with_news: list[ChannelStream] = []
        self._idle: asyncio.TimerHandle | None = None
        # An empty context, or the task would keep that of the first leg's request.
        self.task = asyncio.create_task(self._run(link), context=contextvars.Context())

    def open(self, body: bytes, reader: Reader, ids: int) -> Stream:
        number = next(self._numbers)
        stream = self._streams[number] = ChannelStream(self, number, reader, ids)
        self._outgoing.put_nowait(batched.write_request(number, body))
        if self._idle:
            self._idle.cancel()
        return stream

    def release(self, number: int, finished: bool) -> None:
        if self._streams.pop(number, None) is None or self.task.done():
            return
        if not finished:
            self._outgoing.put_nowait(batched.write_request(number))
        if not self._streams:
            self._idle = self._loop.call_later(IDLE_SECONDS, self.close)

    def close(self) -> None:
        self._lose(EngineFailed("The engine broke off."))
        self.task.cancel()

    async def _run(self, link: Link) -> None:
        broke_off = EngineFailed("The engine broke off.")
        try:
            async with link.websocket(batched.PATH) as socket:
                sending = asyncio.create_task(self._send(socket))
                try:
                    await self._receive(socket)
                finally:
                    sending.cancel()
                    self._lose(broke_off)  # at once, since closing the socket may wait
        except EngineError as error:  # it could not connect
            if isinstance(error, UpgradeRefused):
                self._on_refusal()
            self._lose(error)
        finally:
            self._lose(broke_off)  # whatever ends this task, no leg may go on waiting for it

    async def _send(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        try:
            while True:
                await socket.send_bytes(await self._outgoing.get())
        except TRANSPORT_FAULTS:
            self.close()

    async def _receive(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        """Messages that are already here are read with no pause, so a backlog is fed as one."""
        streams, with_news = self._streams, self._with_news
        try:
            while (message := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
                if not with_news:
                    self._loop.call_soon(self._feed)
                for number, event in orjson.loads(message.data):
                    if (stream := streams.get(number)) is not None:
                        stream.events.append(event)
                        with_news.append(stream)
        except SHAPE_FAULTS:
            self._lose(EngineFailed("The engine sent an event that cannot be read."))

    def _feed(self) -> None:
        for stream in self._with_news:
            stream.feed()
        self._with_news.clear()

    def _lose(self, error: EngineError) -> None:
        """Each leg gets a copy of the error, since raising one adds to its traceback."""
        self.takes_legs = False
        while self._streams:
            self._streams.popitem()[1].lose(copy.copy(error))


class ChannelStream(Stream):
    def __init__(self, channel: Channel, number: int, reader: Reader, ids: int) -> None:
        super().__init__(reader, ids)
        self.events: list[Any] = []  # not yet read
        self._channel, self._number = channel, number
        self._loss: EngineError | None = None  # comes after the events

    def lose(self, error: EngineError) -> None:
        self._loss = error
        self.feed()

    def interrupt(self, stall: EngineStalled) -> None:
        self._channel.takes_legs = False  # it may be the connection that has died
        super().interrupt(stall)

    def _arrived(self) -> list[Burst]:
        bursts = self._bursts(self.events[:READ_EVENTS])
        del self.events[:READ_EVENTS]
        if self.events:
            asyncio.get_running_loop().call_soon(self.feed)
        elif self._loss and not (self._last or self._failure):
            self._failure, self._loss = self._loss, None
        return bursts

    def _release(self) -> None:
        self._channel.release(self._number, finished=self._last is not None)
