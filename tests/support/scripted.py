"""An engine on loopback that plays scripts instead of running a model.

It speaks vLLM's protocol. A subclass speaks another by replacing `routes` and the methods that
word its events; the playing of a script stays the same.
"""

import asyncio
import contextlib
import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import orjson
import uvloop
from aiohttp import web

from engine_adapter import batched
from engine_adapter.protocol import Burst, Logprob

CONTEXT_LENGTH = 32768


@dataclass(frozen=True)
class Script:
    """What the engine does with one request: send `tokens` in bursts, and then `end`.

    stop, length  a proper finish, with the last burst (a token limit cuts any script to `length`)
    repetition    the finish of a loop that the engine has noticed
    drop          cut the connection
    error         an error event, as from an engine whose worker has died
    abort         the finish of a request that somebody else aborted
    eof           close the stream politely, with no finish
    hang          go silent until the client leaves
    garbage       an event that is not JSON
    refuse        an error event with code 400, and no tokens
    """

    tokens: Sequence[int] = ()
    burst: int | Sequence[int] = 3  # a size, or sizes to cycle through
    end: Literal[
        "stop", "length", "repetition", "drop", "error", "abort", "eof", "hang", "garbage", "refuse"
    ] = "stop"
    pause: float = 0  # seconds before each burst
    cached: int | None = None  # the prompt tokens to report as cached
    gate: threading.Event | None = None  # if given, the request is queued until it is set
    reason: str | None = None  # the message of `refuse` or `error`
    status: int = 500  # the code of `error`


def logprob_of(token: int, rank: int = 0) -> float:
    """The logprob that a scripted engine gives `token`, or its alternative `token + rank`."""
    return -(token % 8) / 8 - rank


def event(payload) -> bytes:
    return b"data: " + json.dumps(payload, ensure_ascii=False).encode() + b"\n\n"


def grouped(tokens, sizes):
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    bursts, at = [], 0
    while at < len(tokens):
        size = sizes[len(bursts) % len(sizes)]
        bursts.append(list(tokens[at : at + size]))
        at += size
    return bursts


class ScriptedEngine:
    kind = "vllm"
    done = b"data: [DONE]\n\n"
    garbage = b'data: {"choices": [\xff\n\n'

    def __init__(
        self, *, host="127.0.0.1", port=0, model="scripted", context_length=CONTEXT_LENGTH, key=None
    ):
        self.model, self.context_length, self.key = model, context_length, key
        self.requests: list[dict] = []  # each one's sampling fields, and its ids as "prompt"
        self.active = 0  # requests that are being played now
        self.generated = 0  # tokens sent in all
        self.connections = set()  # the clients' addresses, one for each connection that generated
        self.owner = None  # "burstgate" passes for the hosted engine
        self.loras: list[str] = []
        self.healthy = True  # what /health says
        self.play(Script([0], end="length"))
        # asyncio's own loop abandons a socket, open, if it was accepted just before `close`.
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = self._call(self._start(host, port))
        self.url = f"http://{host}:{self.port}"

    def play(self, *scripts: Script) -> None:
        """Answer the next requests with these scripts in order, repeating the last."""
        waiting = list(scripts)
        self.act(lambda _: waiting.pop(0) if waiting[1:] else waiting[0])

    def act(self, choose: Callable[[list[int]], Script]) -> None:
        """Answer each request with `choose(prompt ids)`. Like `play`, this empties `requests`."""
        self._choose = choose
        self.requests = []
        self.headers = []  # those of each request

    def close(self) -> None:
        """Stop listening and cut every connection, as a killed engine would."""
        if self._loop.is_closed():
            return
        self._call(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    # What follows words the protocol.

    def routes(self):
        return [
            web.get("/health", self.health),
            web.get("/v1/models", self.models),
            web.post("/inference/v1/generate", self.generate),
        ]

    async def health(self, _):
        return web.Response(status=200 if self.healthy else 503)

    async def models(self, _):
        card = {"id": self.model, "root": self.model, "max_model_len": self.context_length}
        cards = [card, *({"id": name, "parent": self.model} for name in self.loras)]
        return web.json_response({"data": [each | {"owned_by": self.owner} for each in cards]})

    async def generate(self, request):
        body = await request.json()
        if (name := body.get("model")) not in (None, self.model, *self.loras):
            error = {"message": f"The model `{name}` does not exist.", "code": 404}
            return web.json_response({"error": error}, status=404)
        asked = body.pop("sampling_params") | body | {"prompt": body["token_ids"]}
        return await self.perform(request, asked, asked.get("max_tokens"))

    def burst(self, asked, tokens, sent, finish) -> bytes:
        """The events for `tokens`, which are the last of all those `sent`."""
        choice = {"index": 0, "token_ids": tokens, "finish_reason": finish, "logprobs": None}
        if asked.get("logprobs") is not None:
            choice["logprobs"] = {"content": [_scored(each, asked["logprobs"]) for each in tokens]}
        return event({"request_id": "scripted", "usage": None, "choices": [choice]})

    def usage(self, asked, sent) -> bytes:
        if not asked.get("stream_options", {}).get("include_usage"):
            return b""
        usage = {"prompt_tokens": len(asked["prompt"]), "completion_tokens": len(sent)}
        if (cached := asked["script"].cached) is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return event({"usage": usage, "choices": []})

    def error(self, code, message) -> bytes:
        return event({"error": {"message": message, "param": None, "code": code}})

    # What follows plays a script.

    async def perform(self, request, asked, max_tokens):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await self._perform(request, asked, max_tokens, self, response.write)
        return response

    async def _perform(self, request, asked, max_tokens, words, write):
        """`words` has the methods that word the events, which are passed to `write`."""
        self.requests.append(asked)
        self.headers.append(request.headers)
        self.connections.add(request.transport.get_extra_info("peername"))
        script = self._choose(asked["prompt"])
        asked = asked | {"script": script}
        self.active += 1
        try:
            if len(asked["prompt"]) > self.context_length:
                excess = (
                    f"The prompt is longer than the maximum model length of {self.context_length}."
                )
                await write(words.error(400, excess) + words.done)
            elif script.end == "refuse":
                reason = script.reason or "The script refuses this request."
                await write(words.error(400, reason) + words.done)
            else:
                await self._play(script, asked, max_tokens, request, words, write)
        finally:
            self.active -= 1

    async def _play(self, script, asked, max_tokens, request, words, write):
        while script.gate and not script.gate.is_set():  # noqa: ASYNC110 (set in another thread)
            await asyncio.sleep(0.01)
        tokens = script.tokens[:max_tokens][: self.context_length - len(asked["prompt"])]
        end = script.end if len(tokens) == len(script.tokens) else "length"
        finishes = end in ("stop", "length", "repetition")
        bursts, sent = grouped(tokens, script.burst), []
        last = bursts.pop() if finishes and bursts else []
        for burst in bursts:
            await asyncio.sleep(script.pause)
            sent += burst
            self.generated += len(burst)
            await write(words.burst(asked, burst, sent, None))
        match end:
            case "stop" | "length" | "repetition" | "abort":
                await asyncio.sleep(script.pause)
                sent += last
                self.generated += len(last)
                ending = words.burst(asked, last, sent, end) + words.usage(asked, sent)
                await write(ending + words.done)
            case "error":
                reason = script.reason or "The worker has died."
                await write(words.error(script.status, reason) + words.done)
            case "garbage":
                await write(words.garbage)
            case "hang":
                await asyncio.Event().wait()
            case "drop" | "eof" if end == "drop" or words is not self:
                # A client may discard what it has not yet read when the connection breaks.
                await asyncio.sleep(0.02)
                request.transport.close()

    async def _start(self, host, port):
        @web.middleware
        async def guard(request, handler):
            wanted = f"Bearer {self.key}"
            if (
                self.key
                and self.guards(request.path)
                and request.headers.get("authorization") != wanted
            ):
                return web.json_response({"error": "Unauthorized"}, status=401)
            return await handler(request)

        app = web.Application(middlewares=[guard], client_max_size=64 << 20)
        app.add_routes(self.routes())
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port, backlog=2048).start()
        return self._runner.addresses[0][1]

    def guards(self, path):
        return path != "/health"

    async def _stop(self):
        for site in self._runner.sites:
            await site.stop()
        await asyncio.sleep(0)  # so that the connections just accepted are listed too
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()
        await self._runner.cleanup()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)


class ScriptedHosted(ScriptedEngine):
    """It also has the hosted engine's batched connection, where `drop` and `eof` end all legs."""

    kind = "hosted"

    def __init__(self, **options):
        super().__init__(**options)
        self.owner = "burstgate"

    def routes(self):
        return [*super().routes(), web.get(batched.PATH, self.legs)]

    async def legs(self, request):
        socket, running = web.WebSocketResponse(max_msg_size=0, compress=False), {}

        async def perform(number, body):
            asked = body.pop("sampling_params") | body | {"prompt": body["token_ids"]}

            async def write(event):
                await socket.send_bytes(b"[[%d,%b]]" % (number, event))

            with contextlib.suppress(ConnectionError):
                await self._perform(request, asked, asked["max_tokens"], _StepWords, write)
            running.pop(number, None)

        await socket.prepare(request)
        try:
            async for message in socket:
                number, body = batched.read_request(message.data)
                if body:
                    running[number] = asyncio.create_task(perform(number, json.loads(body)))
                elif number in running:
                    running.pop(number).cancel()
        finally:
            for task in running.values():
                task.cancel()
        return socket


class _StepWords:
    done = b""
    garbage = b'{"tokens": "none"}'

    @staticmethod
    def burst(asked, tokens, sent, finish):
        burst = Burst(tokens, finish, cached_tokens=asked["script"].cached if finish else None)
        if (most := asked.get("logprobs")) is not None:
            tops = ([(each + n, logprob_of(each, n)) for n in range(most)] for each in tokens)
            burst.logprobs = [*map(Logprob, tokens, map(logprob_of, tokens), tops)]
        return orjson.dumps(batched.write_burst(burst))

    @staticmethod
    def usage(asked, sent):
        return b""

    @staticmethod
    def error(code, message):
        return orjson.dumps({"error": {"message": message, "param": None, "code": code}})


def _scored(token, alternatives):
    top = [
        {"token_id": token + rank, "logprob": logprob_of(token, rank), "rank": rank + 1}
        for rank in range(alternatives)
    ]
    return {"token_id": token, "logprob": logprob_of(token), "rank": 1, "top_logprobs": top}
