"""What a long conversation costs the gateway: `python -m benchmarks.conversations [PART...]`.

turns    the CPU of a conversation's next turn beside that of its first, with 50 going on
tenfold  the same at ten times the length, with 5 going on
holds    the longest that one request keeps the event loop from answering another

A scripted engine answers at once. About three minutes in all. Name any formats to run those.
"""

import functools
import http.client
import itertools
import json
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import psutil

from benchmarks.histories import SHAPES
from parsers.registry import FORMATS
from tests.support.checkpoints import folder
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import QUESTION, Service
from tests.support.turns import tool, turn

USUAL = ("harmony", "qwen3_xml", "deepseek_v4")
NEXT_TURNS = 2
CHAT = "/v1/chat/completions"


def serving(engine, format):
    engine.play(Script(turn(format, "Fine.", "Mild."), burst=100))
    return Service("serve", folder(format), "--engine", f"vllm={engine.url}")


def cpu_ms(service, engine, shape, histories):
    """For one request, on average."""
    process = psutil.Process(service.process.pid)
    before = sum(process.cpu_times()[:2])
    for history in histories:
        engine.requests.clear()
        service.http.post(shape.path, json=shape.body(history)).raise_for_status()
    return (sum(process.cpu_times()[:2]) - before) / len(histories) * 1000


def next_turns(engine, formats, times, each):
    """Every conversation takes its turn before any has another, which is the worst for a cache."""
    print(
        "| Format | Shape | Tokens | First turn, ms | Next turn, ms | Ratio |\n" + "|---" * 6 + "|"
    )
    for format in formats:
        seeds = itertools.count()
        going = {
            shape: [shape.history(next(seeds), times) for _ in range(each)] for shape in SHAPES
        }
        costs, lengths = {shape: [] for shape in SHAPES}, {}
        with serving(engine, format) as service:
            for _ in range(1 + NEXT_TURNS):
                for shape, histories in going.items():
                    costs[shape].append(cpu_ms(service, engine, shape, histories))
                    lengths[shape] = len(engine.requests[0]["prompt"])
                    for history in histories:
                        history += replace(shape, words=150).step(f"next {next(seeds)}")
        for shape, (first, *others) in costs.items():
            later = statistics.mean(others)
            cells = [f"{lengths[shape]:,}", f"{first:.0f}", f"{later:.0f}", f"{later / first:.2f}"]
            print(f"| `{format}` | {shape.name} |", " | ".join(cells), "|", flush=True)


def send(port, path, data):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", path, data)
    response = connection.getresponse()
    while response.read(1 << 16):
        pass
    return response.status


def hold(service, sender, name, path, body, status=200):
    """Another process sends the request, while this one asks for `/health` again and again."""
    connection, longest = http.client.HTTPConnection("127.0.0.1", service.port), 0
    process = psutil.Process(service.process.pid)
    before = sum(process.cpu_times()[:2])
    sent = sender.submit(send, service.port, path, json.dumps(body).encode())
    while not sent.done():
        began = time.perf_counter()
        connection.request("GET", "/health")
        connection.getresponse().read()
        longest = max(longest, time.perf_counter() - began)
        time.sleep(0.004)
    if sent.result() != status:
        raise SystemExit(f"{name}: status {sent.result()}")
    cpu = sum(process.cpu_times()[:2]) - before
    print(f"| {name} | {cpu * 1000:,.0f} | {longest * 1000:.0f} |", flush=True)


_engine = None


def start_engine():
    """The engine of `holds` has a process of its own too, so that it delays no question."""
    global _engine
    _engine = ScriptedEngine(context_length=1 << 21)
    return _engine.url


def play(tokens, burst):
    _engine.play(Script(tokens, burst))


def holds():
    print("| Request | CPU, ms | Longest wait for `/health`, ms |\n|---|---|---|")
    with ProcessPoolExecutor(1) as sender, ProcessPoolExecutor(1) as engine:
        url = engine.submit(start_engine).result()
        flags = ("--engine", f"vllm={url}", "--loop-tokens", 0)  # the long reply repeats itself
        with Service("serve", folder("qwen3_xml"), *flags) as service:
            measure = functools.partial(hold, service, sender)
            engine.submit(play, turn("qwen3_xml", "Fine.", "Mild."), 100).result()
            sender.submit(send, service.port, CHAT, json.dumps({"messages": QUESTION})).result()
            for times, size in [(1, "100,000"), (10, "a million")]:
                shape = SHAPES[3]
                body = shape.body(shape.history("held", times))
                measure(f"A first turn of {size} tokens", shape.path, body)
                measure("The same again", shape.path, body)
            fields = {
                f"field_{n}": {"type": "string", "description": "Some text."} for n in range(8)
            }
            tools = [tool(f"tool_{n}", **fields, **{f"own_{n}": {}}) for n in range(520)]
            tools = [{"function": each["function"] | {"strict": True}} for each in tools]
            for name in ("520 new strict tools", "The same again"):
                measure(name, CHAT, {"messages": QUESTION, "tools": tools})
            measure(
                "A million messages, refused", CHAT, {"messages": [{"role": "user"}] * 10**6}, 400
            )
            engine.submit(play, turn("qwen3_xml", "Fine.", "Mild and dry. " * 5000), 4).result()
            scored = "20,000 tokens with 20 logprobs each"
            asked = {"messages": QUESTION, "logprobs": True, "top_logprobs": 20}
            measure(scored, CHAT, asked)
            measure("The same, streamed", CHAT, asked | {"stream": True})
            asked = {"input": "Hi", "top_logprobs": 20, "include": ["message.output_text.logprobs"]}
            measure("The same, streamed in Responses", "/v1/responses", asked | {"stream": True})


def main():
    chosen = [each for each in sys.argv[1:] if each in FORMATS]
    parts = [each for each in sys.argv[1:] if each not in FORMATS]
    for part in parts or ("turns", "tenfold", "holds"):
        if part == "holds":
            holds()
            continue
        times, each, formats = {"turns": (1, 10, USUAL), "tenfold": (10, 1, USUAL[1:2])}[part]
        with ScriptedEngine(context_length=1 << 21) as engine:
            next_turns(engine, chosen or formats, times, each)


if __name__ == "__main__":
    main()
