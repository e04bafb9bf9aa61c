"""Choosing among replicas, ejection and return, stalls, and what is reported."""

import asyncio
import json
import logging
import threading
from contextlib import AsyncExitStack, aclosing

import aiohttp
import pytest
from aiohttp import web

from engine_adapter.errors import EngineRefused, EngineStalled, EngineUnavailable
from engine_adapter.pool import affinity, replica
from engine_adapter.pool import pool as pool_module
from engine_adapter.pool.connect import attach
from engine_adapter.protocol import ANY_NUMBER, Description, Leg, Sampling
from tests.engine_adapter.fakes import LlamaCpp
from tests.engine_adapter.legs import LEG, outcome, small_vocabulary, until
from tests.support.checkpoints import SMALL_MODEL
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import unused_port

pytestmark = pytest.mark.anyio

GOOD = Script([4, 5, 6], burst=1)
DONE = ([4, 5, 6], "stop")
HANG = Script([4], end="hang")


@pytest.fixture
def pair(start):
    engines = start(), start()
    for engine in engines:
        engine.play(GOOD)
    return engines


def served(engines):
    return [len(engine.requests) for engine in engines]


async def hold(stack, pool, leg=LEG):
    """Begin a leg, and keep it open."""
    await anext(await stack.enter_async_context(aclosing(pool.generate(leg))))


async def test_starting_and_health_checks_generate_nothing(pool_of, pair):
    pool = await pool_of(*pair)
    assert await pool.healthy() and await pool.describe()
    assert served(pair) == [0, 0]


async def test_idle_replicas_take_turns(pool_of, pair):
    pool = await pool_of(*pair)
    for _ in range(6):
        await outcome(pool)
    assert served(pair) == [3, 3]


async def test_legs_go_to_the_replica_with_the_least_load(pool_of, pair):
    pair[0].play(HANG)
    pool = await pool_of(*pair)
    async with AsyncExitStack() as stack:
        await hold(stack, pool)
        for _ in range(4):
            assert await outcome(pool) == DONE
    assert served(pair) == [1, 4]
    await until(lambda: pair[0].active == 0)


async def test_each_conversation_returns_to_the_replica_that_knows_it(pool_of, pair):
    pool = await pool_of(*pair)
    for turn in range(1, 4):
        for agent in (1, 2, 3):  # an odd number, which taking turns would scatter
            await outcome(pool, Leg([agent] * 200 * turn, 9))
    agents = [{request["prompt"][0] for request in engine.requests} for engine in pair]
    assert agents == [{1, 3}, {2}]


async def test_a_shared_system_prompt_does_not_pile_load_on_one_replica(pool_of, pair):
    for engine in pair:
        engine.play(HANG)
    pool = await pool_of(*pair)
    async with AsyncExitStack() as stack:
        for user in range(20):
            await hold(stack, pool, Leg([7] * 3000 + [user] * 100, 9))
        assert served(pair) == [10, 10]


def test_the_memory_of_prompts_is_bounded_and_forgets_tails_first(monkeypatch):
    monkeypatch.setattr(affinity, "MAX_BLOCKS", 5)
    old, new = (affinity.prefixes([token] * 4 * affinity.BLOCK_TOKENS) for token in (1, 2))
    recent = affinity.RecentPrompts()
    recent.add(old)
    recent.add(new)
    assert [recent.shared_tokens(each) / affinity.BLOCK_TOKENS for each in (old, new)] == [1, 4]


@pytest.mark.parametrize("fault", ["drop", "error", "garbage", "hang"])
async def test_the_replica_that_just_failed_is_avoided_despite_its_cache(pool_of, pair, fault):
    pair[0].play(Script([4], end=fault))
    pool = await pool_of(*pair, stall_timeout=0.5)
    await outcome(pool, Leg([7] * 9000, 9))
    await outcome(pool, Leg([7] * 9001, 9))
    assert served(pair) == [1, 1]


@pytest.mark.parametrize("count", [1, 2])
async def test_replicas_that_keep_failing_are_still_used(pool_of, pair, count):
    pool = await pool_of(*pair[:count])
    for _ in range(20):
        for engine in pair:
            engine.play(Script(end="error"))
        await outcome(pool)
        failed = served(pair).index(1)
        for engine in pair:
            engine.play(GOOD)
        assert await outcome(pool) == DONE
        assert served(pair)[failed] == (count == 1)


async def test_a_failed_replica_gets_legs_again_after_its_rest(pool_of, pair, monkeypatch):
    monkeypatch.setattr(replica, "FIRST_REST", 0.05)
    pair[0].play(Script(end="error"), GOOD)
    pool = await pool_of(*pair)
    async with asyncio.timeout(60):
        while len(pair[0].requests) < 2:
            await outcome(pool)


async def test_a_refusal_is_not_tried_elsewhere_or_held_against_the_replica(pool_of, pair):
    pair[0].play(Script(end="refuse"), GOOD)
    pool = await pool_of(*pair)
    assert isinstance((await outcome(pool))[1], EngineRefused)
    assert served(pair) == [1, 0]
    assert [await outcome(pool) for _ in range(2)] == [DONE, DONE]
    assert served(pair) == [2, 1]


async def test_a_dead_replica_is_passed_over_ejected_and_taken_back(pool_of, pair, start, caplog):
    caplog.set_level(logging.INFO, "burstgate")
    pool = await pool_of(*pair)
    pair[0].close()
    assert await outcome(pool) == DONE
    await until(lambda: pool.health() == [False, True])
    start(port=pair[0].port, context_length=1000)
    await until(lambda: pool.health() == [True, True])
    assert pool.description.context_length == 1000
    assert caplog.text.count("is ejected") == caplog.text.count("has returned") == 1


async def test_a_replica_that_fails_its_health_check_gets_no_legs(pool_of, pair):
    pair[0].healthy = False
    pool = await pool_of(*pair)
    for _ in range(3):
        await outcome(pool)
    assert served(pair) == [0, 3] and await pool.healthy()


async def test_an_engine_that_is_down_at_start_is_used_as_soon_as_it_is_up(pool_of, start):
    port = unused_port()
    pool = await pool_of(f"vllm=http://127.0.0.1:{port}")
    assert not await pool.healthy() and pool.description == Description(images=ANY_NUMBER)
    with pytest.raises(EngineUnavailable):
        await pool.describe()
    _, ending = await outcome(pool)
    assert isinstance(ending, EngineUnavailable) and str(port) not in str(ending)
    start(port=port).play(GOOD)
    assert await outcome(pool) == DONE
    await until(lambda: pool.health() == [True])


async def test_readiness_does_not_wait_for_a_replica_that_hangs(pool_of, start, monkeypatch):
    class Hanging(ScriptedEngine):
        async def health(self, _):
            await asyncio.Event().wait()

    monkeypatch.setattr(replica, "CHECK_TIMEOUT", 3600)
    pool = await pool_of(start(Hanging), start())
    async with asyncio.timeout(60):
        assert await pool.healthy()


async def test_a_connection_closed_under_a_request_is_replaced(pool_of, start):
    class Closing(ScriptedEngine):
        closed = False

        async def generate(self, request):
            if self.closed:
                return await super().generate(request)
            self.closed = True
            request.transport.close()
            return web.Response()

    engine = start(Closing)
    engine.play(GOOD)
    assert await outcome(await pool_of(engine)) == DONE


@pytest.mark.parametrize("fault", [aiohttp.ConnectionTimeoutError, aiohttp.ClientOSError])
async def test_one_failed_attempt_to_send_does_not_fail_a_leg(pool_of, start, monkeypatch, fault):
    engine = start()
    pool, send, faults = await pool_of(engine), aiohttp.ClientSession.post, [fault("")]

    async def send_or_fail(*arguments, **options):
        if faults:
            raise faults.pop()
        return await send(*arguments, **options)

    monkeypatch.setattr(aiohttp.ClientSession, "post", send_or_fail)
    assert await outcome(pool) == ([0], "length") and not faults


async def test_the_description_is_what_holds_for_every_replica(pool_of, start):
    pool = await pool_of(start(context_length=4096), start(LlamaCpp, context_length=2048))
    lacking = pool.description.unsupported
    assert pool.description == Description(SMALL_MODEL, 2048, False, lacking)
    assert lacking.keys() > {"logprobs", "cache_salt"} and {*lacking.values()} == {"llama.cpp"}


async def test_waiting_in_a_healthy_engines_queue_is_no_stall(pool_of, start):
    engine, gate = start(), threading.Event()
    engine.play(Script([4, 5, 6], burst=3, gate=gate))
    waiting = asyncio.create_task(outcome(await pool_of(engine, stall_timeout=0.05)))
    assert not (await asyncio.wait([waiting], timeout=0.5))[0]
    gate.set()
    assert await waiting == DONE


async def test_the_queue_of_an_engine_that_turns_unhealthy_is_a_stall(pool_of, start):
    engine = start()
    engine.play(Script(end="hang"))
    pool = await pool_of(engine, stall_timeout=0.05)
    engine.healthy = False
    assert isinstance((await outcome(pool))[1], EngineStalled)


async def test_even_a_healthy_queue_has_a_limit(pool_of, start, monkeypatch):
    monkeypatch.setattr(pool_module, "MAX_QUEUE_SECONDS", 0.1)
    engine = start()
    engine.play(Script(end="hang"))
    assert isinstance((await outcome(await pool_of(engine, stall_timeout=0.05)))[1], EngineStalled)


async def test_a_queue_is_not_trusted_between_a_stall_and_the_next_token(pool_of, start):
    engine, gate = start(), threading.Event()
    pool = await pool_of(engine, stall_timeout=0.5)
    engine.play(HANG, Script(end="hang"), Script([4, 5, 6]), Script([4, 5, 6], gate=gate))
    for _ in range(2):
        assert isinstance((await outcome(pool))[1], EngineStalled)
    assert await outcome(pool) == DONE
    waiting = asyncio.create_task(outcome(pool))
    assert not (await asyncio.wait([waiting], timeout=1))[0]
    gate.set()
    assert await waiting == DONE


async def test_a_slow_consumer_is_no_stall(pool_of, start):
    engine = start()
    engine.play(Script([4, 5], burst=1, pause=0.02))
    tokens = []
    async for bursts in (await pool_of(engine, stall_timeout=0.3)).generate(LEG):
        tokens += [token for burst in bursts for token in burst.tokens]
        await asyncio.sleep(0.5)
    assert tokens == [4, 5]


async def test_a_consumer_that_does_not_read_holds_the_engine_back(pool_of, start):
    class Flooding(ScriptedEngine):
        blocked = False

        async def generate(self, request):
            response = web.StreamResponse()
            await response.prepare(request)
            for _ in range(4096):  # 256 MB, which no socket's buffers hold
                try:
                    await asyncio.wait_for(response.write(self.burst({}, [1] * 22000, [], None)), 1)
                except TimeoutError:
                    self.blocked = True
                    break
            return response

    engine = start(Flooding)
    async with AsyncExitStack() as stack:
        await hold(stack, await pool_of(engine))
        await until(lambda: engine.blocked)


@pytest.mark.parametrize("script", [HANG, Script(end="hang")], ids=["streaming", "queued"])
async def test_a_cancelled_leg_frees_the_engine_and_its_share_of_the_load(pool_of, pair, script):
    pair[0].play(script, GOOD)
    pool = await pool_of(*pair)
    running = asyncio.create_task(outcome(pool))
    await until(lambda: pair[0].active == 1)
    running.cancel()
    await until(lambda: pair[0].active == 0)
    assert [await outcome(pool) for _ in range(2)] == [DONE, DONE]
    assert served(pair) == [2, 1]


async def test_hundreds_of_legs_are_open_at_once(pool_of, start):
    engine, gate = start(), threading.Event()
    engine.play(Script([4, 5, 6], gate=gate))
    pool = await pool_of(engine)
    legs = asyncio.gather(*(outcome(pool) for _ in range(300)))
    await until(lambda: engine.active == 300)
    gate.set()
    assert await legs == [DONE] * 300


async def test_a_proxy_in_the_environment_is_not_used(pool_of, pair, monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, pair[1].url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    await outcome(await pool_of(pair[0]))
    assert served(pair) == [1, 0]


async def test_a_worker_attaches_to_the_same_engines(pool_of, start):
    engine = start(key="secret")
    engine.play(GOOD)
    addresses = json.dumps((await pool_of(engine, api_key="secret")).addresses())
    options = {"model": SMALL_MODEL, "vocabulary": small_vocabulary(), "markers": {}}
    worker = await attach(json.loads(addresses), stall_timeout=60, **options)
    async with aclosing(worker):
        assert await outcome(worker) == DONE


async def test_a_refused_key_is_reported_once_and_never_shown(pool_of, start, caplog):
    pool = await pool_of(start(key="right-key"), api_key="wrong-key")
    assert not await pool.healthy() and not await pool.healthy()
    assert caplog.text.count("--engine-api-key") == 1 and "wrong-key" not in caplog.text


@pytest.mark.parametrize(
    ("reason", "is_rested"),
    [
        ("The engine is currently busy and cannot accept new requests.", False),
        ("The engine has reached its prefill token backlog limit.", False),
        ("The request queue is full.", False),
        ("The engine has faulted and cannot accept new requests.", True),
    ],
)
async def test_a_full_queue_passes_a_leg_on_and_rests_no_replica(pool_of, pair, reason, is_rested):
    pair[0].play(Script(end="error", status=503, reason=reason), GOOD)
    pool = await pool_of(*pair)
    assert [await outcome(pool) for _ in range(2)] == [DONE] * 2
    assert served(pair) == ([1, 2] if is_rested else [2, 1])


class DataParallel(ScriptedEngine):
    ranks = 3

    def routes(self):
        return [*super().routes(), web.get("/metrics", self.metrics)]

    async def metrics(self, _):
        line = 'vllm:prompt_tokens_total{{engine="{}",model_name="m"}} 0.0\n'
        return web.Response(text="".join(map(line.format, range(self.ranks))))


@pytest.mark.parametrize("owner", ["vllm", "vllm-frontend-rs"])
async def test_each_conversation_returns_to_its_data_parallel_rank(pool_of, start, owner):
    engine = start(DataParallel)
    engine.owner = owner
    engine.play(GOOD)
    pool = await pool_of(engine)
    for length, order in ((128, (1, 2, 3)), (256, (3, 1, 2))):
        for token in order:
            await outcome(pool, Leg([token] * length, 9))
    assert [each["x-data-parallel-rank"] for each in engine.headers] == [*"012", *"201"]
    engine.ranks = 1
    engine.play(Script(end="refuse", reason="data_parallel_rank 2 is out of range [0, 1)."), GOOD)
    with pytest.raises(EngineUnavailable):
        await anext(pool.generate(LEG))
    await pool.refresh()
    assert await outcome(pool) == DONE and "x-data-parallel-rank" not in engine.headers[-1]


@pytest.mark.parametrize("owner", ["vllm", "vllm-frontend-rs"])
async def test_vllm_is_sent_no_priority_of_more_than_32_bits(pool_of, start, owner):
    engine = start()
    engine.owner = owner
    engine.play(GOOD)
    pool = await pool_of(engine)
    assert await outcome(pool, Leg([1], 9, Sampling(priority=-(1 << 31)))) == DONE
    with pytest.raises(EngineRefused) as refusal:
        await anext(pool.generate(Leg([1], 9, Sampling(priority=1 << 31))))
    assert (refusal.value.param, len(engine.requests)) == ("priority", 1)
