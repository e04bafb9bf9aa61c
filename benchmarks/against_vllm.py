"""vLLM's own chat endpoint, beside the gateway on its token endpoint:
`python -m benchmarks.against_vllm`, after `sh tests/engine_adapter/install_engines.sh`.

One CPU vLLM serves both, with its reasoning and tool parsers on. Its model has Qwen3's vocabulary
and template, and recites one turn at a token per step. CPU is that of the front end: vLLM's API
server and the gateway, without the engine's core. About five minutes.
"""

import asyncio
import contextlib
import itertools
import json
import re
import statistics
import time
from dataclasses import dataclass, field

import aiohttp
import psutil

from gateway.process.prepare import prepare_process
from tests.engine_adapter import models, servers
from tests.support.checkpoints import vocabulary
from tests.support.service import QUESTION, Service
from tests.support.turns import TOOLS

CHAT = {"model": "any", "messages": QUESTION, "tools": TOOLS, "temperature": 0, "stream": True}
VLLM_FLAGS = [
    *("--served-model-name", "any", *servers.VLLM_ON_A_CPU),
    *("--enable-scale-out", "--reasoning-parser", "qwen3"),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
]
REASONING_TOKENS, ANSWER_TOKENS = 300, 100
LOADS = [(1, 8), (16, 4), (64, 2)]  # streams at once, and rounds
STARTS_PER_SECOND = 50


@dataclass
class Route:
    name: str
    url: str
    front_end: list[psutil.Process]


@dataclass
class Run:
    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=lambda: [0, 0])  # vLLM's API server, and the gateway


def recital(*lengths):
    """The turn's tokens, and the reasoning and content that a client should get."""
    words = vocabulary("qwen3")
    plain = (each for each in range(2000, 9000) if re.fullmatch(rb" [a-z]+", words.piece(each)))
    thought, answer = (list(itertools.islice(plain, n)) for n in lengths)
    opener, closer, stop = words.encode("<think></think><|im_end|>")
    return [opener, *thought, closer, *answer, stop], (words.decode(thought), words.decode(answer))


async def read_stream(session, url, delay):
    """Each line with the time that it came. They are parsed later, to leave the cores free."""
    await asyncio.sleep(delay)
    began = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", json=CHAT) as response:
        response.raise_for_status()
        return [(time.perf_counter() - began, line) async for line in response.content]


def account(lines, expected, run):
    times, texts = [], {"reasoning": "", "content": ""}
    for at, line in lines:
        if line.startswith(b"data: {"):
            delta = json.loads(line[6:])["choices"][0]["delta"]
            for kind in texts:
                if delta.get(kind):
                    texts[kind] += delta[kind]
                    times.append(at)
    if [text.split() for text in texts.values()] != [text.split() for text in expected]:
        raise SystemExit(f"A stream did not hold the recited turn: {texts}")
    run.first_tokens.append(times[0])
    run.gaps += [later - earlier for earlier, later in itertools.pairwise(times)]


async def one_round(route, streams, expected, run):
    before = [sum(process.cpu_times()[:2]) for process in route.front_end]
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers={"authorization": f"Bearer {servers.KEY}"}
    ) as session:
        delays = (n / STARTS_PER_SECOND for n in range(streams))
        read = await asyncio.gather(*(read_stream(session, route.url, each) for each in delays))
    for at, process in enumerate(route.front_end):
        run.cpu[at] += sum(process.cpu_times()[:2]) - before[at]
    for lines in read:
        account(lines, expected, run)


def compare(routes, streams, rounds, length, expected):
    runs = [Run() for _ in routes]
    for _ in range(rounds):  # in turns, so that a change in the machine's speed falls on both
        for route, run in zip(routes, runs, strict=True):
            asyncio.run(one_round(route, streams, expected, run))
    for route, run in zip(routes, runs, strict=True):
        api, gateway = (seconds / (streams * rounds * length) * 1e6 for seconds in run.cpu)
        parts = f" ({api:.0f} + {gateway:.0f})" if gateway else ""
        print(
            f"| {streams} | {route.name} | {api + gateway:.0f}{parts} "
            f"| {statistics.median(run.first_tokens) * 1000:.0f} "
            f"| {statistics.quantiles(run.gaps, n=100)[-1] * 1000:.0f} |",
            flush=True,
        )


@contextlib.contextmanager
def both_routes(tokens, *vllm_flags):
    prepare_process()
    model = models.reciter("qwen3", tokens)
    command = [servers.installed("vllm/bin/vllm"), "serve", model, *VLLM_FLAGS, *vllm_flags]
    with (
        servers.running("vllm", command, servers.VLLM_ENVIRONMENT) as vllm,
        Service("serve", model, "--engine", vllm.spec, "--engine-api-key", servers.KEY) as gateway,
    ):
        api, *others = vllm.processes()
        if not any("EngineCore" in " ".join(process.cmdline()) for process in others):
            raise SystemExit("vLLM's core has no process of its own, so its CPU would be counted.")
        ours = [api, psutil.Process(gateway.process.pid)]
        yield [
            Route("vLLM's chat endpoint", vllm.url, [api]),
            Route("token endpoint + gateway", gateway.url, ours),
        ]


def main():
    tokens, expected = recital(REASONING_TOKENS, ANSWER_TOKENS)
    with both_routes(tokens, "--max-model-len", 2048) as routes:
        for route in routes:
            asyncio.run(one_round(route, 4, expected, Run()))
        print(
            "| Streams | Route | Front-end CPU µs per token (vLLM + gateway) "
            "| Median ms to first token | p99 gap, ms |\n" + "|---" * 5 + "|"
        )
        for streams, rounds in LOADS:
            compare(routes, streams, rounds, len(tokens), expected)


if __name__ == "__main__":
    main()
