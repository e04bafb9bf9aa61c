"""The engine's end of a batched connection. `engine_adapter/batched.py` has its messages."""

import asyncio
from contextlib import suppress

import orjson
from starlette.websockets import WebSocket, WebSocketDisconnect

from engine_adapter import batched
from engine_adapter.hosted.server.intake import Intake, refusal_of
from engine_adapter.protocol import Burst


class BatchedLegs:
    """Runs a gateway's legs, and cancels them as soon as the gateway leaves."""

    def __init__(self, intake: Intake, socket: WebSocket) -> None:
        self._intake = intake
        self._socket = socket
        self._legs: dict[int, asyncio.Task[None]] = {}
        self._unsent: list[tuple[int, object]] = []
        self._has_unsent = asyncio.Event()

    async def serve(self) -> None:
        await self._socket.accept()
        sending = asyncio.create_task(self._send())
        try:
            async for message in self._socket.iter_bytes():
                number, body = batched.read_request(message)
                if running := self._legs.pop(number, None):
                    running.cancel()
                if body:
                    self._legs[number] = asyncio.create_task(self._run(number, body))
        except (KeyError, ValueError):  # a message that is text, or has no number
            await self._socket.close(1003, "Send a number, a space and a body, as bytes.")
        finally:
            for task in (sending, *self._legs.values()):
                task.cancel()

    async def _run(self, number: int, body: bytes) -> None:
        def report(result: Burst | Exception) -> None:
            if isinstance(result, Burst):
                self._unsent.append((number, batched.write_burst(result)))
            else:
                self._unsent.append((number, refusal_of(result).body))
            self._has_unsent.set()
            if (isinstance(result, Exception) or result.finish) and number in self._legs:
                self._legs.pop(number).cancel()

        try:
            sequence = await self._intake.submit(self._intake.read(body), report)
        except Exception as error:
            report(error)
            return
        try:
            await asyncio.Future()
        finally:
            self._intake.hosted.engine.cancel(sequence)

    async def _send(self) -> None:
        with suppress(WebSocketDisconnect):
            while await self._has_unsent.wait():
                message, self._unsent = orjson.dumps(self._unsent), []
                self._has_unsent.clear()
                await self._socket.send_bytes(message)
