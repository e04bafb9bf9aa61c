"""Turns under faults, on loopback: `python -m benchmarks.chaos [TURNS]`.

Two models each have two scripted replicas, one on HTTP and one on the batched connection, which
drop connections, stall, send garbage and are killed. The models loop, slip, break their schemas and
stop without an answer, while some clients read slowly and some leave. Every turn that is read to
its end has to be right or the typed error that fits it, nothing may be left running, and memory has
to stay flat. It exits 1 if not.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil

from benchmarks.chaos_cases import KINDS, LOOP_TOKENS, MODELS, case_in, case_numbered
from tests.support.checkpoints import folder
from tests.support.scripted import Script, ScriptedEngine, ScriptedHosted
from tests.support.service import Service, wait_until

TURNS = 100_000
CLIENTS = 48
FAULTS = {"stop": 78, "drop": 6, "error": 5, "garbage": 5, "eof": 4, "hang": 2}
ENGINE_ERRORS = {"engine_failed", "engine_unavailable", "engine_timeout"}
ENDINGS = ("right", "model's error", "engine's error", "left", "wrong")
MEMORY_DRIFT = 16 << 20  # bytes that it may grow by after the first quarter
CACHE_BYTES = 4 << 20  # so few that the first quarter fills the caches, and later growth is a leak


@dataclass
class Report:
    endings: Counter = field(default_factory=Counter)  # by a case's kind, and one of ENDINGS
    wrong: list = field(default_factory=list)  # each wrong turn's number and what came back
    kills: int = 0
    failovers: float = 0
    memory: list[int] = field(default_factory=list)  # after each quarter of the turns
    files: list[int] = field(default_factory=list)

    def count(self, ending):
        return sum(self.endings[kind, ending] for kind in KINDS)

    @property
    def sound(self):
        flat = self.memory[-1] - self.memory[0] < MEMORY_DRIFT
        # Idle connections to the engines are kept for reuse, up to one for each client.
        bounded = max(self.files) < 40 + 2 * len(MODELS) * CLIENTS
        # A kind of turn that nearly always lost its engines would have shown nothing.
        tried = all(self.endings[k, "right"] > 2 * self.endings[k, "engine's error"] for k in KINDS)
        return flat and bounded and tried and not self.wrong


class Replica(ScriptedEngine):
    faults = FAULTS

    def __init__(self, model, chance, port=0):
        self._chance = random.Random(chance.random())
        super().__init__(port=port, model=model)

    def play(self, *_):
        """It has its model from the first request on, which may come as soon as it listens."""
        self.act(self._script)

    def _script(self, prompt):
        case, written = case_in(self.model, prompt)
        chance, rest = self._chance, case.after(written)
        (end,) = chance.choices([*self.faults], [*self.faults.values()])
        sent = rest if end == "stop" else rest[: chance.randrange(1, max(len(rest), 2))]
        return Script(sent, [chance.randint(1, 8) for _ in range(5)], end, pause=0.002)


class BatchedReplica(Replica, ScriptedHosted):
    faults = FAULTS | {"stop": 87, "drop": 0.6, "eof": 0.4}  # these two end a dozen legs each


async def reply_to(case, session, chance):
    """The JSON of each event, or of the whole reply. None if the client leaves."""
    manner = chance.choices(["prompt", "whole", "slow", "leaves"], [60, 20, 10, 10])[0]
    body = case.body() | {"stream": manner != "whole"}
    async with session.post("/v1/chat/completions", json=body) as response:
        if response.status != 200 or manner == "whole":
            return [await response.json()]
        if manner == "leaves":
            await response.content.readany()
            response.close()
            return None
        data = b""
        async for piece in response.content.iter_chunked(200 if manner == "slow" else 1 << 16):
            data += piece
            await asyncio.sleep(0.005 * (manner == "slow"))
    *frames, done = (frame[6:] for frame in data.split(b"\n\n") if frame.startswith(b"data: "))
    return [*map(json.loads, frames)] if done == b"[DONE]" else []


def judged(case, chunks):
    if not chunks:
        return "left" if chunks is None else "wrong"
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    deltas = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    said = ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning", "content")]
    functions = [call["function"] for delta in deltas for call in delta.get("tool_calls") or ()]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    finishes = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    if (error := chunks[-1].get("error")) is None:
        good = case.is_whole(*said, calls) and finishes == ["tool_calls" if calls else "stop"]
        return "right" if good else "wrong"
    if calls or finishes or not error["retryable"] or not case.is_so_far(*said):
        return "wrong"
    if error["code"] in ENGINE_ERRORS:
        return "engine's error"
    return "model's error" if error["code"] in case.errors else "wrong"


async def storm(service, replicas, numbers, report, chance):
    async def client(session):
        for case in map(case_numbered, numbers):
            chunks = await reply_to(case, session, chance)
            report.endings[case.kind, ending := judged(case, chunks)] += 1
            if ending == "wrong":
                report.wrong.append((case.number, chunks))

    async with aiohttp.ClientSession(service.url) as session:
        clients = asyncio.gather(*(client(session) for _ in range(CLIENTS)))
        while not (await asyncio.wait([clients], timeout=chance.uniform(0.3, 2)))[0]:
            victim = replicas[at := chance.randrange(len(replicas))]
            await asyncio.to_thread(victim.close)
            await asyncio.sleep(0.2)
            replicas[at] = type(victim)(victim.model, chance, victim.port)
            report.kills += 1
        await clients


def models_file(replicas, into):
    lines = []
    for model in MODELS:
        engines = [f"{each.kind}={each.url}" for each in replicas if each.model == model]
        lines += [f"[models.{model}]", f"model = {json.dumps(str(folder(model)))}"]
        lines += [f"engine = {json.dumps(engines)}"]
    (path := Path(into, "models.toml")).write_text("\n".join(lines))
    return path


def run(turns, seed=0):
    chance, report = random.Random(seed), Report()
    for number in range(100):  # loads the vocabularies and draws the slips, which takes seconds
        case_numbered(number)
    replicas = [kind(model, chance) for model in MODELS for kind in (Replica, BatchedReplica)]
    flags = ("--stall-timeout", 1, "--loop-tokens", LOOP_TOKENS)
    flags += ("--prompt-cache-bytes", CACHE_BYTES)
    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            Service("serve", "--models", models_file(replicas, scratch), *flags) as service,
        ):
            process = psutil.Process(service.process.pid)
            for quarter in range(4):
                numbers = iter(range(quarter, turns, 4))
                asyncio.run(storm(service, replicas, numbers, report, chance))
                wait_until(lambda: service.metric("burstgate_requests_running") == 0)
                wait_until(lambda: not any(replica.active for replica in replicas))
                report.memory.append(process.memory_info().rss)
                report.files.append(process.num_fds())
            report.failovers = service.metric("burstgate_failovers_total")
            if "Traceback" in (log := service.log()):
                report.wrong.append((None, log.partition("Traceback")[2][:2000]))
    finally:
        for replica in replicas:
            replica.close()
    return report


def main(turns=TURNS):
    began, report = time.monotonic(), run(turns)
    print(f"| Turn | {' | '.join(ENDINGS)} |\n|---|{'---|' * len(ENDINGS)}")
    for kind in KINDS:
        print(f"| {kind} | {' | '.join(f'{report.endings[kind, each]:,}' for each in ENDINGS)} |")
    print(f"| all | {' | '.join(f'{report.count(each):,}' for each in ENDINGS)} |")
    print(f"{time.monotonic() - began:.0f} s, {report.kills} replicas killed,", end=" ")
    print(f"{report.failovers:,.0f} failovers")
    print("MiB after each quarter:", [size >> 20 for size in report.memory])
    print("Open files after each quarter:", report.files)
    for number, reply in report.wrong[:5]:
        print("Wrong:", number is not None and case_numbered(number), reply)
    return int(not report.sound)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
