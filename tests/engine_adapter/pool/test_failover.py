"""One of two real engines is killed under 32 live streams, and no client can tell."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from tests.engine_adapter import models, servers
from tests.engine_adapter.legs import until
from tests.support import tiny
from tests.support.nursery import Forked

pytestmark = pytest.mark.anyio

STREAMS = 32
BEGUN = 4  # streams that have had text from the engine that dies, at the least
ANSWERING = (tiny.OTTER, {}, (tiny.OTTER.answer, [], "stop"))
CALLING = (
    tiny.FORECAST,
    {"tools": tiny.TOOLS, "tool_choice": "required"},
    ("", [tiny.CALL], "tool_calls"),
)
# The model knows no JSON, so after a failover only a grammar that is resumed can finish this.
SENTENCE = " ".join(f"word {n}" for n in range(30))
FORMAT = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"enum": [SENTENCE]}}}
ENGINES = {
    "hosted": lambda model: servers.hosted(model, "--kv-tokens", 16384, "--draft-tokens", 1),
    "llamacpp": lambda model: servers.llama_cpp(model, 512, slots=STREAMS),
}


@pytest.fixture(params=["hosted", pytest.param("llamacpp", marks=pytest.mark.engines)])
def pair(request):
    model, start = models.reasoner(), ENGINES[request.param]
    with ExitStack() as exits:
        with ThreadPoolExecutor() as threads:
            engines = threads.map(lambda _: exits.enter_context(start(model)), range(2))
        yield list(engines)


async def check(client, case, begun):
    lesson, options, expected = case
    messages = [{"role": "user", "content": lesson.question}]
    async with client.chat.completions.stream(
        model="any", messages=messages, temperature=0, reasoning_effort="medium", **options
    ) as stream:
        async for event in stream:
            if event.type == "chunk" and getattr(event.chunk.choices[0].delta, "reasoning", None):
                begun.add(stream)
        [choice] = (await stream.get_final_completion()).choices
    functions = [call.function for call in choice.message.tool_calls or ()]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    assert choice.message.reasoning == lesson.reasoning
    assert (choice.message.content or "", calls, choice.finish_reason) == expected


async def check_json(client, begun):
    messages, text = [{"role": "user", "content": tiny.OTTER.question}], ""
    async for chunk in await client.chat.completions.create(
        model="any",
        messages=messages,
        response_format=FORMAT,
        reasoning_effort="none",
        stream=True,
    ):
        if (text := text + (chunk.choices[0].delta.content or "")).strip():
            begun.add(SENTENCE)
    assert json.loads(text) == SENTENCE


async def test_killing_one_of_two_engines_loses_no_stream(pair):
    flags = [word for engine in pair for word in ("--engine", engine.spec)]
    with Forked("serve", models.reasoner(), *flags, "--engine-api-key", servers.KEY) as gateway:
        await until(lambda: gateway.metric("burstgate_replica_up") == 2)
        async with openai.AsyncOpenAI(
            base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0
        ) as client:
            # Both engines compile the grammar now, and then hold still until all have asked.
            await asyncio.gather(*(check(client, CALLING, set()) for _ in range(4)))
            resumes = pair[0].spec.startswith("hosted=")
            await asyncio.gather(*(check_json(client, set()) for _ in range(2 * resumes)))
            for engine in pair:
                engine.signal(signal.SIGSTOP)
            begun, cases = set(), [ANSWERING, ANSWERING, CALLING, CALLING] * (STREAMS // 4)
            checks = [check_json(client, begun) for _ in range(4 * resumes)]
            checks += [check(client, case, begun) for case in cases[len(checks) :]]
            streams = asyncio.gather(*checks)
            try:
                await until(lambda: gateway.metric("burstgate_requests_running") == STREAMS)
                # The one that dies runs alone, so that it cannot finish while the other is slow.
                pair[0].signal(signal.SIGCONT)
                await until(lambda: len(begun) >= BEGUN or streams.done(), 100)
                await until(lambda: SENTENCE in begun or not resumes or streams.done(), 100)
            finally:
                pair[0].signal(signal.SIGKILL)
                pair[1].signal(signal.SIGCONT)
            await streams
        assert gateway.metric("burstgate_failovers_total") > 0
        await until(lambda: gateway.metric("burstgate_replica_up") == 1)
