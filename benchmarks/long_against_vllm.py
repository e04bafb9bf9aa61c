"""The next turn of a 100,000-token tool loop, on vLLM's own chat endpoint and through the gateway:
`python -m benchmarks.long_against_vllm`, after `sh tests/engine_adapter/install_engines.sh`.

It is set up as `against_vllm` is. The conversations share their history, so that a CPU has to
compute only one long prompt, and each has new last steps of its own. About four minutes.
"""

import asyncio
import itertools
import json

import aiohttp

from benchmarks import against_vllm
from benchmarks.histories import SHAPES
from tests.engine_adapter import servers

SHAPE = SHAPES[1]
CONTEXT = 1 << 17
FLAGS = ["--max-model-len", CONTEXT, "--max-num-batched-tokens", 8192]
FLAGS += ["--hf-overrides", json.dumps({"max_position_embeddings": CONTEXT})]
LOADS = [(1, 5), (2, 3), (4, 2), (8, 2)]  # turns at once, and rounds
_seeds = itertools.count()


async def one_round(route, history, turns, expected):
    """The CPU of each process of the front end, in seconds."""

    async def ask(session):
        body = SHAPE.body(history + SHAPE.step(f"next {next(_seeds)}"))
        body |= {"temperature": 0, "stream": True}
        async with session.post(f"{route.url}/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            return [(0, line) for line in (await response.read()).splitlines()]

    before = [sum(process.cpu_times()[:2]) for process in route.front_end]
    headers = {"authorization": f"Bearer {servers.KEY}"}
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session:
        replies = await asyncio.gather(*(ask(session) for _ in range(turns)))
    after = [sum(process.cpu_times()[:2]) for process in route.front_end]
    for lines in replies:
        against_vllm.account(lines, expected, against_vllm.Run())
    return [later - earlier for earlier, later in zip(before, after, strict=True)]


def main():
    tokens, expected = against_vllm.recital(220, 77)
    history = SHAPE.history("long")
    with against_vllm.both_routes(tokens, *FLAGS) as routes:
        for route in routes:
            asyncio.run(one_round(route, history, 1, expected))
        print("| Turns at once | vLLM's chat endpoint | Token endpoint + gateway | Ratio |")
        print("|---" * 4 + "|")
        for turns, rounds in LOADS:
            taken = [
                [
                    each
                    for route in routes
                    for each in asyncio.run(one_round(route, history, turns, expected))
                ]
                for _ in range(rounds)
            ]
            own, api, gateway = (
                sum(each) / turns / rounds * 1000 for each in zip(*taken, strict=True)
            )
            ours = f"{api + gateway:.0f} ({api:.0f} + {gateway:.0f})"
            print(f"| {turns} | {own:.0f} | {ours} | {(api + gateway) / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
