"""Exact bytes from an engine: those that vLLM 0.32.0 and llama.cpp b9222 sent, and worse.

Each file in `captures/` has a route and a status on its first line, and then the body.
"""

import asyncio
import itertools
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import aiohttp
import pytest
from aiohttp import web

from engine_adapter.adapters import stream as stream_module
from engine_adapter.adapters.stream import EventStream
from engine_adapter.errors import EngineError, EngineFailed, EngineRefused, EngineUnavailable
from engine_adapter.protocol import Burst, Grammar, Leg, Sampling
from parsers.prompts.ids import Encoded, Ids
from tests.engine_adapter.fakes import FAKES, LlamaCpp, VllmCompletions
from tests.engine_adapter.legs import LEG, bursts_of, outcome, small_vocabulary
from tests.support.scripted import ScriptedEngine, event

pytestmark = pytest.mark.anyio

COUNTING = " five six seven," + " one two three four five six seven," * 2
COUNTED = COUNTING[:-1] + ".<|im_end|>"
CONSTRAINED = Leg([1], 99, grammar=Grammar("{}"))


def sending(kind, body, status=200, method="generate"):
    async def answer(self, request):
        return web.Response(body=body, status=status)

    return type("Sending", (kind,), {method: answer})


def captured(name):
    head, _, body = (
        (Path(__file__).parent / "captures" / f"{name}.txt").read_bytes().partition(b"\n")
    )
    route, status = head.decode().split()
    if route == "/v1/completions":
        return sending(VllmCompletions, body, int(status), "complete")
    return sending(LlamaCpp if route == "/completion" else ScriptedEngine, body, int(status))


def burst(tokens, finish=None):
    return event({"choices": [{"token_ids": tokens, "finish_reason": finish}]})


@pytest.mark.parametrize(
    ("name", "text", "finish"),
    [
        ("vllm-generate-burst", COUNTED, "stop"),
        ("vllm-completions-burst", COUNTED, "stop"),
        ("vllm-generate-stop-token", " five six seven", "stop"),
        ("vllm-generate-utf8", "a🦩b𠮷c<|im_end|>", "stop"),
        ("vllm-completions-utf8", "a🦩b𠮷c<|im_end|>", "stop"),
        ("llamacpp-eos", "The capital of France is Paris.<|im_end|>", "stop"),
        ("llamacpp-utf8-dropped", "a🦩b𠮷c<|endoftext|>", "stop"),
        ("llamacpp-utf8-cut", "a", "length"),
    ],
)
async def test_a_captured_leg_is_read_whole(pool_of, start, name, text, finish):
    tokens, ending = await outcome(await pool_of(start(captured(name))))
    assert (small_vocabulary().decode(tokens), ending) == (text, finish)


async def test_captured_logprobs_are_read(pool_of, start):
    pool = await pool_of(start(captured("vllm-generate-logprobs")))
    first, second = await bursts_of(pool, Leg([1], 4, Sampling(logprobs=1)))
    assert first.logprobs[0].top == [(2531, pytest.approx(-0.0237, abs=1e-4))]
    assert [entry.token for entry in second.logprobs] == second.tokens == [2976, 4962, 28]


@pytest.mark.parametrize(
    ("name", "delivered", "error", "fault"),
    [
        ("vllm-generate-abort", 1, EngineFailed, None),
        ("vllm-generate-error-midstream", 3, EngineFailed, None),
        ("vllm-generate-error-grammar-rejected", 1, EngineFailed, None),
        ("vllm-generate-error-length", 0, EngineRefused, "context"),
        ("vllm-completions-error-length", 0, EngineRefused, "context"),
        ("vllm-generate-error-tag", 0, EngineRefused, "grammar"),
        ("vllm-completions-error-tag", 0, EngineRefused, "grammar"),
        ("vllm-generate-error-token", 0, EngineRefused, "request"),
        ("llamacpp-error-token", 0, EngineRefused, "request"),
        ("vllm-error-auth", 0, EngineUnavailable, None),
        ("llamacpp-error-auth", 0, EngineUnavailable, None),
    ],
)
async def test_a_captured_error_gets_its_type(pool_of, start, name, delivered, error, fault):
    tokens, ending = await outcome(await pool_of(start(captured(name))), CONSTRAINED)
    assert (len(tokens), type(ending), getattr(ending, "fault", None)) == (delivered, error, fault)


@pytest.mark.parametrize(
    "bad",
    [
        b"data: 7\n\n",
        b"data: null\n\n",
        b"data: {}\n\n",
        b"data: [DONE]\n\n",
        b"data: " + b"[" * 9999,
    ]
    + [
        burst(tokens)
        for tokens in (["a"], [-1], [1.5], [True], [1 << 40], [[1]], "ab", 3, {"a": 1})
    ]
    + [burst([], "error"), event({"choices": [None]}), event({"error": "boom"})]
    + [event({"error": {"message": "Too late to refuse.", "code": 400}})],
    ids=lambda bad: bad[:60].decode(),
)
async def test_an_event_that_makes_no_sense_fails_the_leg(pool_of, start, bad):
    engine = start(sending(ScriptedEngine, burst([5]) + bad + b"\n\n" + burst([6], "stop")))
    tokens, ending = await outcome(await pool_of(engine))
    assert tokens == [5] and isinstance(ending, EngineFailed)


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (200, b"<html>Sign in</html>", EngineFailed),
        (302, b"", EngineUnavailable),
        (400, b"\xff", EngineRefused),
        (422, b'{"detail": [{"loc": ["body"]}]}', EngineRefused),
        (429, b"{}", EngineUnavailable),
        (500, b'{"error": {"message": "NCCL lost 10.0.0.7"}}', EngineFailed),
        (502, b"<html>10.0.0.7 is down</html>", EngineUnavailable),
    ],
)
async def test_an_answer_that_is_no_stream_gets_its_type(pool_of, start, status, body, error):
    _, ending = await outcome(await pool_of(start(sending(ScriptedEngine, body, status))))
    assert type(ending) is error and "10.0.0.7" not in str(ending)


async def test_a_refusal_names_the_sampling_field_that_was_used(pool_of, start):
    reason = "The min_p and logit_bias sampling parameters are not yet supported."
    body = event({"error": {"message": reason, "param": None, "code": 400}})
    pool = await pool_of(start(sending(ScriptedEngine, body)))
    for name, value in [("min_p", 0.1), ("logit_bias", {1: 1.0})]:
        _, ending = await outcome(pool, Leg([1], 9, Sampling(**{name: value})))
        assert ending.param == name


async def test_a_refusal_hides_the_engines_address_and_key(pool_of, start):
    class Talkative(ScriptedEngine):
        def error(self, code, _):
            return super().error(code, f"{self.url} does not like {self.key}")

    engine = start(Talkative, key="s3cret", context_length=1)
    _, ending = await outcome(await pool_of(engine, api_key="s3cret"))
    assert str(ending).endswith("[engine] does not like [engine]")


async def test_a_finish_does_not_wait_for_a_stream_that_stays_open(pool_of, start):
    class Lingering(ScriptedEngine):
        async def generate(self, request):
            response = web.StreamResponse()
            await response.prepare(request)
            await response.write(burst([5], "stop"))
            await asyncio.Event().wait()

    assert await outcome(await pool_of(start(Lingering)), LEG) == ([5], "stop")


async def test_broken_chunk_framing_fails_the_leg_with_no_wait_for_a_stall(pool_of, start):
    read = threading.Event()

    class Garbling(ScriptedEngine):
        async def generate(self, request):
            response = web.StreamResponse()
            await response.prepare(request)
            await response.write(burst([5]))
            await asyncio.to_thread(read.wait, 30)
            request.transport.write(b"no size\r\n")
            await asyncio.Event().wait()

    wakings = (await pool_of(start(Garbling))).generate(LEG)
    assert await anext(wakings) == [Burst([5])]
    read.set()
    with pytest.raises(EngineFailed, match="broke off"):
        await anext(wakings)


async def read_in(chunks):
    body = aiohttp.StreamReader(Mock(), 1 << 16, loop=asyncio.get_running_loop())
    response = SimpleNamespace(content=body, connection=None)
    stream = EventStream(response, lambda fields: Burst(**fields), 1 << 31)

    async def arrive():
        for chunk in chunks:
            body.feed_data(chunk)
            stream.feed()
            await asyncio.sleep(0)
        body.feed_eof()
        stream.feed()

    bursts, arriving = [], asyncio.create_task(arrive())
    try:
        while not bursts or not bursts[-1].finish:
            bursts += await stream.read()
    except EngineError as error:
        bursts.append(str(error))
    arriving.cancel()
    return bursts


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
async def test_where_the_socket_cuts_the_stream_does_not_matter(newline, monkeypatch):
    monkeypatch.setattr(stream_module, "TAIL_TIMEOUT", 60)
    body = b': ping\n\ndata:{"tokens": [1, 2]}\n\nevent: x\ndata:\n\n'
    body += event({"tokens": []}) + event({"tokens": [3], "finish": "stop"})
    body += event({"tokens": [], "cached_tokens": 4}) + event({"tokens": [9]}) + b"data: [DONE]\n\n"
    body = body.replace(b"\n", newline)
    cuts = [[body[:at], body[at:]] for at in range(len(body))]
    for chunks in [*cuts, [bytes([byte]) for byte in body]]:
        assert await read_in(chunks) == [Burst([1, 2]), Burst([3], "stop", cached_tokens=4)]


async def test_an_endless_line_is_given_up():
    endless = itertools.repeat(b"x" * (1 << 16), 2 * stream_module.MAX_EVENT_BYTES >> 16)
    assert await read_in(endless) == ["The engine sent an oversized event."]


@pytest.mark.parametrize("kind", FAKES)
async def test_ids_that_are_already_spelt_arrive_as_a_list_would(pool_of, start, kind):
    engine = start(FAKES[kind])
    pool, parts = await pool_of(engine), [[], [0, 7], [], list(range(200)), [9], []]
    ids = Ids.of([*map(Encoded.of, parts)])
    await outcome(pool, Leg(ids, 1))
    assert engine.requests[-1]["prompt"] == [token for part in parts for token in part]
