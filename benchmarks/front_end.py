"""The gateway's CPU beside vLLM's Rust front end: `python -m benchmarks.front_end [WORD...]`.

One scripted engine serves vllm-rs, the gateway on its batched connection, the gateway on the token
route, and a relay that parses nothing. The engine steps every 20 ms, or once the clients have read
the last step if that is later, so no server saves work by merging events. A figure is the median of
several rounds in shuffled order, and a ratio is the median of the rounds' own. Words choose the
rows that have them. It needs Linux, and takes vllm-rs from vLLM's wheel, which is 220 MB.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.stepping import SteppingEngine
from gateway.process.prepare import prepare_process
from tests.support.checkpoints import folder, vocabulary
from tests.support.packages import cached
from tests.support.service import Service, unused_port
from tests.support.turns import TOOLS, turn

VLLM = "0.36.0"
FORMAT = "qwen3_xml"
STEP_SECONDS = 0.02
ROUNDS = int(os.environ.get("ROUNDS", 5))
EDGE = 8  # tokens at each end of a turn, which have its markers and are not timed
QUESTION = "What is the weather like?"
PROSE = "The tide turns at the harbour mouth, and 17 boats wait for the wind to drop. "


def chat(text, stream=True):
    messages = [{"role": "user", "content": text}]
    return "/v1/chat/completions", {"messages": messages, "tools": TOOLS, "stream": stream}


def whole(text):
    return chat(text, stream=False)


def responses(text):
    tools = [{"type": "function", "strict": False, **each["function"]} for each in TOOLS]
    return "/v1/responses", {"input": text, "tools": tools, "stream": True, "store": False}


def messages(text):
    functions = (each["function"] for each in TOOLS)
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 4096, "stream": True}
    return "/v1/messages", body | {"tools": tools}


@dataclass
class Row:
    name: str
    streams: int = 100
    length: int = 80  # tokens of prose in the reply
    burst: int = 1
    ask: Callable = chat
    in_call: bool = False  # the prose is an argument
    prompts: Iterator[str] | None = None  # if given, whole requests are timed, and not tokens

    def reply(self):
        words = vocabulary(FORMAT)
        text = words.decode(words.encode(PROSE * self.length)[: self.length]).strip()
        if self.in_call:
            return turn(FORMAT, "So.", calls=[("write_file", {"path": "a.txt", "text": text})])
        return turn(FORMAT, text[: len(text) // 2].strip(), text[len(text) // 2 :].strip())


def new_texts(tokens):
    """Python's standard library, a stretch at a time, so that no text comes twice."""
    words, ids = vocabulary(FORMAT), []
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        ids += words.encode_text(path.read_text(errors="replace"))
        while len(ids) >= tokens:
            yield words.decode(ids[:tokens])
            del ids[:tokens]


def rows():
    questions = (f"{QUESTION} I have asked {number} times." for number in itertools.count())
    short = {"length": 17, "prompts": questions}
    return [
        Row("A token, in 100 streams"),
        Row("A token, in 1 stream", streams=1, length=200),
        Row("A token, in 1,000 streams", streams=1000, length=40),
        Row("A token, in bursts of four", length=320, burst=4),
        Row("A token, in Responses", ask=responses),
        Row("A token, in Messages", ask=messages),
        Row("A token, not streamed", ask=whole),
        Row("A token, in a call", in_call=True),
        Row("A request, with a 21-token reply", **short),
        Row("A request, in Responses", ask=responses, **short),
        Row("A request, in Messages", ask=messages, **short),
        Row("A request, not streamed", ask=whole, **short),
        Row("A request, with 15,000 new tokens", 16, 17, prompts=new_texts(15_000)),
        Row("A request, with 15,000 known tokens", 16, 17, prompts=itertools.repeat(PROSE * 790)),
    ]


def cpu_seconds(service):
    """The process's CPU clock. The times in /proc count only hundredths of a second."""
    return time.clock_gettime(~service.process.pid << 3 | 2)


async def measure(engine, service, session, row, ask, prompts):
    """CPU in µs for a token or a request, and the events that a client got for a step."""
    behind, events = set(), 0
    caught_up = asyncio.Event()

    async def read(number, text):
        nonlocal events
        path, body = ask(text)
        async with session.post(service.url + path, json={"model": "m", **body}) as response:
            tail = b""
            async for data in response.content.iter_any():
                tail, events = (tail + data)[-4000:], events + data.count(b"data: ")
                behind.discard(number)
                if not behind:
                    caught_up.set()
        assert response.ok and b'"error":{' not in tail, tail

    async def step(tokens, is_last=False):
        behind.update(range(row.streams))
        caught_up.clear()
        before = events
        await engine.step(tokens, is_last)
        await asyncio.sleep(STEP_SECONDS)
        if events > before:  # a marker gives the clients nothing to wait for
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(caught_up.wait(), 0.5)

    reply, began = row.reply(), cpu_seconds(service)
    reading = asyncio.gather(*itertools.starmap(read, enumerate(prompts)))
    while len(engine.running) < row.streams and not reading.done():
        await asyncio.wait([reading], timeout=STEP_SECONDS)
    bursts = [reply[at : at + row.burst] for at in range(0, len(reply), row.burst)]
    edge, marks = 4 * EDGE if row.in_call else EDGE, []
    for number, burst in enumerate(bursts, 1):
        marks.append((cpu_seconds(service), events))
        await step(burst, number == len(bursts))
    await reading
    if row.prompts:
        return (cpu_seconds(service) - began) / row.streams * 1e6, events / row.streams
    (cpu, count), (later_cpu, later_count) = marks[edge], marks[-EDGE - 1]
    steps = (len(marks) - edge - EDGE - 1) * row.streams
    return (later_cpu - cpu) / steps / row.burst * 1e6, (later_count - count) / steps


async def compare(engine, services, session, row):
    costs, events = {name: [] for name in services}, {}
    for _ in range(ROUNDS + 1):  # the first warms them up
        prompts = [*itertools.islice(row.prompts or itertools.repeat(QUESTION), row.streams)]
        for name, service in random.sample([*services.items()], len(services)):
            # The peers are asked in Chat Completions, whatever the row.
            ask = row.ask if name in ("batched", "http") or row.ask is whole else chat
            cost, events[name] = await measure(engine, service, session, row, ask, prompts)
            costs[name].append(cost)

    def cells(ours, theirs):
        pairs = [*zip(costs[ours][1:], costs[theirs][1:], strict=True)]
        medians = (f"{statistics.median(each):,.0f}" for each in zip(*pairs, strict=True))
        return " / ".join(medians), f"{statistics.median(a / b for a, b in pairs):.2f}"

    counts = f"{events['batched']:.2g} / {events['vllm-rs']:.2g}"
    line = [row.name, *cells("batched", "vllm-rs"), *cells("http", "relay"), counts]
    print("|", " | ".join(line), "|", flush=True)


def vllm_rs():
    def fill(into):
        with tempfile.TemporaryDirectory() as scratch:
            download = ("-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch)
            subprocess.run([sys.executable, *download, f"vllm=={VLLM}"], check=True)
            wheel = zipfile.ZipFile(next(Path(scratch).glob("*.whl")))
            Path(wheel.extract("vllm/vllm-rs", into)).chmod(0o755)

    return str(cached(f"vllm-rs-{VLLM}", fill) / "vllm/vllm-rs")


@contextlib.asynccontextmanager
async def servers(engine):
    async with contextlib.AsyncExitStack() as stack:

        async def start(*arguments, **options):
            service = await asyncio.to_thread(Service, *arguments, **options)
            stack.push_async_callback(asyncio.to_thread, service.close)
            return service

        url, port = await stack.enter_async_context(engine.serving()), unused_port()
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()), "scripted")
        config = shutil.copytree(folder(FORMAT), model) / "config.json"
        size = {"vocab_size": len(vocabulary(FORMAT))}
        config.write_text(json.dumps(json.loads(config.read_text()) | size))
        stack.callback(asyncio.create_task(engine.join(port)).cancel)
        serve = ("serve", model, "--served-model-name", "m")
        gateway = (*serve, "--max-concurrency", 2000, "--engine")
        peer = (*serve, "--host", "127.0.0.1", "--data-parallel-address", "127.0.0.1")
        peer += ("--data-parallel-size", 1, "--data-parallel-size-local", 0)
        peer += ("--data-parallel-rpc-port", port, "--language-model-only")
        peer += ("--reasoning-parser", "qwen3", "--tool-call-parser", "qwen3_coder")
        yield {
            "vllm-rs": await start(*peer, program=(vllm_rs(),), ready="/health"),
            "batched": await start(*gateway, f"hosted={url}"),
            "http": await start(*gateway, f"vllm={url}"),
            "relay": await start(url, program=(sys.executable, "-m", "benchmarks.bare_relay")),
        }


async def main(words):
    print(
        "| CPU in µs | Batched: gateway / vllm-rs | Ratio | Token route: gateway / relay | Ratio "
        "| Events: gateway / vllm-rs |\n" + "|---" * 6 + "|"
    )
    engine, connector = SteppingEngine(), aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
    async with servers(engine) as services, aiohttp.ClientSession(connector=connector) as session:
        for row in rows():
            if not words or any(word in row.name for word in words):
                await compare(engine, services, session, row)


if __name__ == "__main__":
    prepare_process()
    uvloop.run(main(sys.argv[1:]))
