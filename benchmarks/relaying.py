"""What the gateway adds between an engine and its clients: `python -m benchmarks.relaying`.

A scripted engine sends one token in each event, at a steady pace. The same streams are read
straight from it, through a relay that parses nothing, and through the gateway. About seven minutes.
"""

import asyncio
import itertools
import statistics
import sys
import time
from dataclasses import dataclass

import aiohttp
import psutil

from gateway.process.prepare import prepare_process
from tests.support.checkpoints import folder, vocabulary
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import QUESTION, Service
from tests.support.turns import TOOLS, turn

CHAT = {"messages": QUESTION, "tools": TOOLS, "stream": True}
LEG = {"token_ids": [1], "sampling_params": {}}
STARTS_PER_SECOND = 100
# Streams, tokens in each, seconds between tokens, and rounds, of which a figure is the median.
LOADS = [(100, 200, 0.02, 5), (1000, 200, 0.15, 1), (100, 2000, 0.02, 1), (100, 2000, 0, 3)]


@dataclass
class Run:
    first_tokens: list[float]
    gaps: list[float]
    finished: int = 0
    cpu: float = 0
    grown: int = 0  # the most bytes that the server held beyond what it had at the start


def tokens_of(length):
    words = itertools.cycle(["Check", "the", "sky", "over", "the", "harbour", "again"])
    thought, answer = (" ".join(itertools.islice(words, n)) for n in (length * 3 // 4, length // 4))
    return turn("qwen3", thought, answer)


async def read_stream(session, url, body, delay, run):
    await asyncio.sleep(delay)
    began, times, tail = time.perf_counter(), [], b""
    async with session.post(url, json=body) as response:
        async for data in response.content.iter_any():
            times.append(time.perf_counter())
            tail = tail[-600:] + data
    run.first_tokens.append(times[0] - began)
    # The first tokens are markers, which give a client nothing.
    run.gaps += [later - earlier for earlier, later in itertools.pairwise(times[3:])]
    run.finished += b'"finish_reason":"stop"' in tail.replace(b" ", b"")


async def measure(url, body, streams, server=None, meanwhile=None):
    run = Run([], [])
    if server:
        cpu, memory = sum(server.cpu_times()[:2]), server.memory_info().rss
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        reading = asyncio.gather(
            *(read_stream(session, url, body, n / STARTS_PER_SECOND, run) for n in range(streams))
        )
        while not reading.done():
            await asyncio.wait([reading], timeout=0.5)
            if server:
                run.grown = max(run.grown, server.memory_info().rss - memory)
            if meanwhile:
                await meanwhile(session)
        await reading
    if server:
        run.cpu = sum(server.cpu_times()[:2]) - cpu
    return run


def through(service, streams, meanwhile=None):
    url, server = f"{service.url}/v1/chat/completions", psutil.Process(service.process.pid)
    return asyncio.run(measure(url, CHAT, streams, server, meanwhile))


def p99(values):
    return statistics.quantiles(values, n=100)[-1] * 1000


def one_round(engine, relay, gateway, streams, length):
    direct = asyncio.run(measure(f"{engine.url}/inference/v1/generate", LEG, streams))
    bare, ours = through(relay, streams), through(gateway, streams)
    floor, cost = (run.cpu / streams / length * 1e6 for run in (bare, ours))
    added = statistics.median(ours.first_tokens) - statistics.median(direct.first_tokens)
    return ours, (cost, floor, cost / floor, added * 1000, p99(ours.gaps), p99(direct.gaps))


def compare(engine, relay, gateway, streams, length, pause, rounds):
    tokens = tokens_of(length)
    engine.play(Script(tokens[:9], burst=1))
    through(gateway, 5)
    engine.play(Script(tokens, burst=1, pause=pause))
    results = [one_round(engine, relay, gateway, streams, len(tokens)) for _ in range(rounds)]
    runs, figures = zip(*results, strict=True)
    cost, floor, ratio, added, gap, direct_gap = map(statistics.median, zip(*figures, strict=True))
    pace = f"{pause * 1000:g} ms" if pause else "flat out"
    cells = [
        f"{streams:,} × {length:,}, {pace}",
        f"{sum(streams - run.finished for run in runs)}",
        f"{cost:.0f} / {floor:.0f}",
        f"{ratio:.2f}",
        f"{added:.1f}",
        f"{gap:.0f} / {direct_gap:.0f}",
        f"{runs[0].grown / streams / 1024:.0f}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def beside_long_prompts(engine, gateway):
    text = "The tide turns at the harbour mouth, and 17 boats wait. " * 6700
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}

    async def send_one(session):
        async with session.post(f"{gateway.url}/v1/chat/completions", json=body) as response:
            response.raise_for_status()

    # With no markers in mid-stream, which would make a gap of their own.
    engine.play(Script(turn("qwen3", "So", "Yes" + " yes" * 400), burst=1, pause=0.02))
    alone, beside = through(gateway, 20), through(gateway, 20, send_one)
    print(
        f"\nLongest gap in 20 streams paced at 20 ms: {max(alone.gaps) * 1000:.0f} ms alone, and "
        f"{max(beside.gaps) * 1000:.0f} ms while prompts of "
        f"{len(vocabulary('qwen3').encode(text)):,} tokens arrive twice a second."
    )


def main():
    prepare_process()
    print(
        "| Streams × tokens, pace | Lost | CPU µs per token: gateway / bare relay | Ratio "
        "| Added ms to first token | p99 gap, ms: gateway / direct | KiB per stream |\n"
        + "|---" * 7
        + "|"
    )
    with (
        ScriptedEngine(context_length=1 << 17) as engine,
        Service(engine.url, program=(sys.executable, "-m", "benchmarks.bare_relay")) as relay,
    ):
        serve = ("serve", folder("qwen3"), "--engine", f"vllm={engine.url}")
        for load in LOADS:
            with Service(*serve) as gateway:  # a fresh one, so that its memory is this load's
                compare(engine, relay, gateway, *load)
        with Service(*serve) as gateway:
            beside_long_prompts(engine, gateway)


if __name__ == "__main__":
    main()
