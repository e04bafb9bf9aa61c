"""`dns+` replicas, on addresses of the loopback network."""

import asyncio
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from engine_adapter.errors import EngineUnavailable
from engine_adapter.pool import discovery
from tests.engine_adapter.legs import LEG, outcome, until
from tests.support import turns
from tests.support.checkpoints import folder
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import Reply, Service, unused_port, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs all of 127.0.0.0/8")

HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]


class Listening(ScriptedEngine):
    async def generate(self, request):
        self.asked_for = request.host
        return await super().generate(request)


@pytest.fixture
def engines(start):
    port = unused_port()
    return [start(Listening, host=host, port=port) for host in HOSTS]


@pytest.fixture
def addresses(monkeypatch):
    """What every name resolves to. With none, the look-up fails."""
    addresses = set()

    async def look_up(name):
        if not addresses:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return set(addresses)

    monkeypatch.setattr(discovery, "look_up", look_up)
    monkeypatch.setattr(discovery, "LOOKUP_INTERVAL", 0.01)
    return addresses


def spec(engines):
    return f"vllm=dns+http://qwen.test:{engines[0].port}/v1"


@pytest.mark.anyio
async def test_the_systems_resolver_is_asked(start, pool_of):
    engine = start()
    pool = await pool_of(f"vllm=dns+http://localhost:{engine.port}")
    assert pool.health_by_label()["0@127.0.0.1"] and await outcome(pool, LEG) == ([0], "length")


@pytest.mark.anyio
async def test_a_replica_that_leaves_finishes_its_leg_and_gets_no_other(
    engines, addresses, pool_of
):
    old, new, _ = engines
    old.play(Script([5, 6], gate=(gate := threading.Event())))
    addresses.add(HOSTS[0])
    pool = await pool_of(spec(engines))
    running = asyncio.create_task(outcome(pool, LEG))
    await until(lambda: old.active)
    addresses ^= {HOSTS[0], HOSTS[1]}
    await until(lambda: pool.health_by_label() == {f"0@{HOSTS[1]}": True})
    assert [await outcome(pool, LEG) for _ in range(3)] == [([0], "length")] * 3
    gate.set()
    assert await running == ([5, 6], "stop") and len(old.requests) == 1
    assert new.asked_for == f"qwen.test:{new.port}"
    await until(lambda: not old._runner.server.connections)


@pytest.mark.anyio
async def test_a_resolver_that_fails_stops_no_start_and_takes_no_replica(
    engines, addresses, pool_of, caplog
):
    pool = await pool_of(spec(engines))
    assert pool.health_by_label() == {"0": False} and not await pool.healthy()
    _, error = await outcome(pool, LEG)
    assert isinstance(error, EngineUnavailable) and "has no address" in str(error)
    addresses.update(HOSTS[:2])
    await until(lambda: pool.health() == [True, True])
    addresses.clear()
    engines[0].close()
    await until(lambda: caplog.text.count("Cannot look up qwen.test: Temporary failure") == 2)
    assert [await outcome(pool, LEG) for _ in range(2)] == [([0], "length")] * 2
    await until(lambda: pool.health_by_label() == {f"0@{HOSTS[1]}": True})


@pytest.mark.anyio
async def test_a_leg_goes_only_to_replicas_that_have_its_adapter(engines, addresses, pool_of):
    engines[1].loras = ["tuned"]
    addresses.update(HOSTS)
    pool = await pool_of(spec(engines))
    for _ in range(3):
        await outcome(pool, replace(LEG, lora="tuned"))
    assert [len(engine.requests) for engine in engines] == [0, 3, 0]
    addresses.remove(HOSTS[1])
    await until(lambda: not pool.loras)
    assert pool.has_listed("tuned") and not pool.has_listed("other")


def test_no_stream_is_lost_while_every_replica_is_replaced(engines, tmp_path):
    words = "on and " * 20 + "on."
    tokens = turns.turn("qwen3", "Fine.", words)
    for engine in engines:
        # A leg that continues a turn has its tokens so far after the prompt.
        engine.act(
            lambda prompt: Script(
                tokens[prompt[::-1].index(tokens[0]) + 1 :] if tokens[0] in prompt else tokens,
                pause=0.01,
            )
        )

    def resolve_to(*hosts):
        (tmp_path / "next").write_text(" ".join(hosts))
        (tmp_path / "next").replace(tmp_path / "addresses")

    def keep_asking():
        replies = []
        while not done.is_set():
            replies.append(service.chat())
        return replies

    resolve_to(HOSTS[0])
    done = threading.Event()
    options = {
        "program": (sys.executable, "-m", "tests.support.resolver"),
        "env": os.environ | {"ADDRESSES": str(tmp_path / "addresses")},
        "cwd": Path(__file__).parents[3],
    }
    flags = ["--engine", spec(engines), "--workers", 2]
    with (
        Service("serve", folder("qwen3"), *flags, **options) as service,
        ThreadPoolExecutor(8) as threads,
    ):
        clients = [threads.submit(keep_asking) for _ in range(8)]
        try:
            wait_until(lambda: engines[0].active > 3)
            resolve_to(HOSTS[1])  # one is drained
            wait_until(lambda: engines[1].active > 3 and not engines[0].active)
            engines[0].close()
            assert service.metric("burstgate_failovers_total") == 0
            resolve_to(*HOSTS[1:])
            wait_until(lambda: len(engines[2].requests) > 16 and engines[1].active > 1)
            engines[1].close()  # and one dies before its address goes
            resolve_to(HOSTS[2])
            wait_until(lambda: service.metric("burstgate_failovers_total") > 0)
        finally:
            done.set()
        replies = [reply for client in clients for reply in client.result()]
    assert replies == [Reply("Fine.", words, [], "stop")] * len(replies)
