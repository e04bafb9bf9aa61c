"""The hosted engine. It speaks vLLM's protocol, and also takes all legs on one connection."""

import asyncio
from functools import partial
from typing import Any

import orjson

from engine_adapter import batched
from engine_adapter.adapters.channel import Channel
from engine_adapter.adapters.link import Link, UpgradeRefused, attempt_id
from engine_adapter.adapters.stream import Stream
from engine_adapter.adapters.vllm import Vllm, token_request
from engine_adapter.errors import EngineRefused, EngineUnavailable
from engine_adapter.protocol import Burst, Codec, Description, Leg


class HostedAdapter(Vllm):
    def __init__(self, link: Link, vocabulary: Codec, model: str) -> None:
        super().__init__(link, vocabulary, model)
        self._is_batched: bool | None = None  # None until it is known
        self._channels: list[Channel] = []  # only the last may take new legs

    async def describe(self) -> Description:
        try:
            description = await super().describe()
            if self._is_batched is None:
                async with self.link.websocket(batched.PATH):
                    self._is_batched = True
        except UpgradeRefused:
            self._is_batched = False
        except EngineUnavailable:
            self._is_batched = None  # it may restart as another release
            raise
        return description

    async def caveat(self) -> str | None:
        if self._is_batched:
            return None
        return (
            "refuses a WebSocket, so each leg is a request of its own, which costs more CPU. "
            "Upgrade the engine, or have any proxy before it pass WebSockets on."
        )

    async def open(self, leg: Leg) -> Stream:
        if not self._is_batched:
            return await super().open(leg)
        named = {"request_id": attempt_id(leg.label)[:256]} if leg.label.name else {}
        body = orjson.dumps(token_request(leg) | named)
        if len(body) > batched.MAX_BODY_BYTES:  # the engine would end the other legs too
            raise EngineRefused("The prompt is too long for the engine.", "context")
        if not (self._channels and self._channels[-1].takes_legs):
            self._channels = [each for each in self._channels if not each.task.done()]
            self._channels.append(Channel(self.link, self._ask_again))
        return self._channels[-1].open(body, partial(self._read_step, leg), self.valid_ids(leg))

    async def aclose(self) -> None:
        for channel in self._channels:
            channel.close()
        await asyncio.gather(*(each.task for each in self._channels), return_exceptions=True)
        await super().aclose()

    def _ask_again(self) -> None:
        """The engine has lost its WebSocket, so each leg is a request until the next check."""
        self._is_batched = None

    def _read_step(self, leg: Leg, event: Any) -> Burst:
        if type(event) is list:
            return Burst(event)
        if "error" in event:
            raise self.fault(event["error"], leg)
        return batched.read_burst(event)
