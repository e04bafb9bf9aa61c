"""What stored responses cost the gateway: `python -m benchmarks.store [REDIS_URL]`.

A scripted engine answers at once. Each figure is the gateway's CPU for one request, as the median
of several rounds in which the compared requests take turns. About two minutes.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.checkpoints import folder
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import Service
from tests.support.turns import turn

ROUNDS, LINKS = 5, 1000


def ask(service, **body):
    return service.http.post("/v1/responses", json=body).raise_for_status().json()


def compare(service, engine, repeats, bodies):
    process, costs = psutil.Process(service.process.pid), {name: [] for name in bodies}
    for _ in range(ROUNDS):
        for name, body in bodies.items():
            engine.requests.clear()
            before = sum(process.cpu_times()[:2])
            for _ in range(repeats):
                ask(service, **body)
            costs[name].append((sum(process.cpu_times()[:2]) - before) / repeats * 1000)
    for name, each in costs.items():
        print(f"{name}: {statistics.median(each):.1f} ms")


def measure(service, engine, path):
    for tokens, repeats in [(1000, 100), (50_000, 15)]:
        body = {"input": "Some words here.\n" * (tokens // 4)}
        bodies = {f"{tokens} tokens": body, f"{tokens} tokens, not stored": body | {"store": False}}
        compare(service, engine, repeats, bodies)
    previous, items = None, []
    for link in range(1, LINKS + 1):
        engine.requests.clear()
        question = {"role": "user", "content": f"Question {link}: how is the weather today?"}
        response = ask(service, input=[question], previous_response_id=previous)
        previous, items = response["id"], [*items, question, *response["output"]]
        if link in (LINKS // 2, LINKS) and path.exists():
            print(f"The file after {link} links: {path.stat().st_size / 1e6:.2f} MB")
    by_id = {"input": [question], "previous_response_id": previous}
    bodies = {"The next turn, by id": by_id, "The next turn, resent": {"input": [*items, question]}}
    unstored = {f"{name}, not stored": body | {"store": False} for name, body in bodies.items()}
    compare(service, engine, 10, bodies | unstored)


def main():
    with tempfile.TemporaryDirectory() as scratch, ScriptedEngine(context_length=1 << 20) as engine:
        engine.play(Script(turn("qwen3_xml", "Let me think. " * 5, "Mild and dry. " * 5), burst=99))
        path = Path(scratch, "responses.db")
        flags = ["--engine", f"vllm={engine.url}", "--store", *(sys.argv[1:] or [path])]
        with Service("serve", folder("qwen3_xml"), *flags) as service:
            measure(service, engine, path)


if __name__ == "__main__":
    main()
