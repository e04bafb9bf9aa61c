"""Turns under faults, on loopback: `python -m benchmarks.chaos [TURNS]`.

Two scripted replicas drop connections, stall, send garbage and are killed, while some clients
read slowly and some leave. Every turn that is read to its end has to be right or a typed error,
nothing may be left running, and memory has to stay flat. It exits 1 if not.
"""

import asyncio
import json
import random
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import psutil

from tests.support.checkpoints import folder, vocabulary
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import Service, wait_until
from tests.support.turns import TOOLS, turn

FORMAT = "qwen3_xml"
CLIENTS = 48
FAULTS = {"stop": 78, "drop": 6, "error": 5, "garbage": 5, "eof": 4, "hang": 2}
ENGINE_ERRORS = {"engine_failed", "engine_unavailable", "engine_timeout"}
MEMORY_DRIFT = 16 << 20  # bytes that it may grow by after the first quarter


@dataclass
class Report:
    endings: Counter = field(default_factory=Counter)
    kills: int = 0
    failovers: float = 0
    memory: list[int] = field(default_factory=list)  # after each quarter of the turns
    files: list[int] = field(default_factory=list)

    @property
    def sound(self):
        flat = self.memory[-1] - self.memory[0] < MEMORY_DRIFT
        # Idle connections to the engines are kept for reuse, up to one for each client.
        bounded = max(self.files) < 40 + 2 * CLIENTS
        return flat and bounded and not self.endings["wrong"] and self.endings["right"] > 0


def expected(number):
    """Each turn is different, so that tokens which reach the wrong client are caught."""
    reasoning, content = f"Turn {number} 🦦 asks <why>.", f"Answer {number} 🌨️."
    calls = [("write_file", {"path": f"{number}.txt", "text": "a < b\n"})] * (number % 3)
    return reasoning, content, calls


def faulty_model(chance):
    words = vocabulary(FORMAT)

    def play(prompt):
        tokens = turn(FORMAT, *expected(int(re.search(r"#(\d+)#", words.decode(prompt))[1])))
        # The prompt ends with <think> and a newline, and then whatever a failover kept.
        kept = prompt[::-1].index(words.markers["<think>"]) - 1
        rest = tokens[kept:]
        (end,) = chance.choices(list(FAULTS), list(FAULTS.values()))
        sent = rest if end == "stop" else rest[: chance.randrange(1, max(len(rest), 2))]
        return Script(sent, [chance.randint(1, 8) for _ in range(5)], end, pause=0.002)

    return play


async def one_turn(session, number, chance):
    body = {"messages": [{"role": "user", "content": f"#{number}#"}], "tools": TOOLS}
    body |= {"stream": True, "chat_template_kwargs": {"enable_thinking": True}}
    manner = chance.choices(["prompt", "slow", "leaves"], [80, 10, 10])[0]
    async with session.post("/v1/chat/completions", json=body) as response:
        if response.status != 200:
            return _typed((await response.json())["error"])
        if manner == "leaves":
            await response.content.readany()
            response.close()
            return "left"
        data = b""
        async for piece in response.content.iter_chunked(200 if manner == "slow" else 1 << 16):
            data += piece
            await asyncio.sleep(0.005 * (manner == "slow"))
    return _judged(data, number)


def _typed(error):
    return error["code"] if error["code"] in ENGINE_ERRORS and error["retryable"] else "wrong"


def _judged(data, number):
    *frames, done = (frame.removeprefix(b"data: ") for frame in data.strip().split(b"\n\n"))
    *chunks, last = map(json.loads, frames)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    said = ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content")]
    functions = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    right = expected(number)
    if done != b"[DONE]":
        return "wrong"
    if "error" in last:
        true_so_far = all(map(str.startswith, right[:2], said))
        return _typed(last["error"]) if true_so_far and not calls else "wrong"
    finish = "tool_calls" if calls else "stop"
    good = (*said, calls) == right and last["choices"][0]["finish_reason"] == finish
    return "right" if good else "wrong"


async def storm(service, engines, numbers, report, chance):
    async def client(session):
        for number in numbers:
            report.endings[await one_turn(session, number, chance)] += 1

    async with aiohttp.ClientSession(service.url) as session:
        clients = asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        while not (await asyncio.wait([clients], timeout=chance.uniform(0.3, 2)))[0]:
            victim = chance.randrange(len(engines))
            await asyncio.to_thread(engines[victim].close)
            await asyncio.sleep(0.2)
            engines[victim] = _replica(chance, engines[victim].port)
            report.kills += 1
        await clients


class _Replica(ScriptedEngine):
    def __init__(self, model, port):
        self._model = model
        super().__init__(port=port)

    def play(self, *_):
        """It has its model from the first request on, which may come as soon as it listens."""
        self.act(self._model)


def _replica(chance, port=0):
    return _Replica(faulty_model(random.Random(chance.random())), port)


def run(turns, seed=0):
    chance, report = random.Random(seed), Report()
    engines = [_replica(chance), _replica(chance)]
    flags = [flag for engine in engines for flag in ("--engine", f"vllm={engine.url}")]
    try:
        with Service("serve", folder(FORMAT), "--stall-timeout", "1", *flags) as service:
            process = psutil.Process(service.process.pid)
            for quarter in range(4):
                numbers = iter(range(quarter, turns, 4))
                asyncio.run(storm(service, engines, numbers, report, chance))
                wait_until(lambda: service.metric("burstgate_requests_running") == 0)
                wait_until(lambda: not any(engine.active for engine in engines))
                report.memory.append(process.memory_info().rss)
                report.files.append(process.num_fds())
            report.failovers = service.metric("burstgate_failovers_total")
            report.endings["wrong"] += service.log().count("Traceback")
    finally:
        for engine in engines:
            engine.close()
    return report


if __name__ == "__main__":
    began = time.monotonic()
    result = run(int(sys.argv[1]) if sys.argv[1:] else 10_000)
    print(f"{result.endings.total():,} turns in {time.monotonic() - began:.0f} s:", result.endings)
    print(f"{result.kills} replicas killed, {result.failovers:.0f} failovers")
    print("MiB after each quarter:", [size >> 20 for size in result.memory])
    print("Open files after each quarter:", result.files)
    sys.exit(not result.sound)
