"""What is particular to the batched connection. The contract and fault tests cover it too."""

import asyncio
import contextvars
from contextlib import aclosing
from unittest.mock import Mock

import pytest
from aiohttp import ClientSession, web

from engine_adapter import batched
from engine_adapter.adapters import channel, link
from engine_adapter.errors import EngineFailed, EngineRefused, EngineStalled, EngineUnavailable
from engine_adapter.protocol import Leg
from tests.engine_adapter.legs import LEG, outcome, until
from tests.support.scripted import Script, ScriptedEngine, ScriptedHosted

pytestmark = pytest.mark.anyio

WORDS = [*range(500, 540)]
REQUEST = contextvars.ContextVar("request")


@pytest.fixture
def engine(start):
    engine = start(ScriptedHosted)
    engine.play(Script(WORDS, burst=1, pause=0.002))
    return engine


async def test_all_legs_share_one_connection(pool_of, engine):
    pool = await pool_of(engine)
    engine.act(lambda prompt: Script(prompt * 9, burst=2, pause=0.002))
    outcomes = await asyncio.gather(*(outcome(pool, Leg([n], 99)) for n in range(50)))
    assert outcomes == [([n] * 9, "stop") for n in range(50)] and len(engine.connections) == 1


@pytest.mark.parametrize("kind", [ScriptedHosted, ScriptedEngine])
async def test_a_listener_hears_every_token_in_its_own_context_and_wakes_no_task(
    pool_of, start, kind
):
    engine, heard = start(kind), []
    engine.play(Script(WORDS, burst=1, pause=0.002))
    pool = await pool_of(engine)

    def listener(bursts):
        heard.extend((REQUEST.get(), token) for burst in bursts for token in burst.tokens)
        return False

    REQUEST.set("mine")
    wakings = [bursts async for bursts in pool.generate(LEG, listener)]
    assert heard == [("mine", token) for token in WORDS]
    assert len(wakings) <= 2 and wakings[-1][-1].finish == "stop"


async def test_a_leg_that_is_not_read_holds_up_no_other_and_loses_nothing(pool_of, engine):
    pool = await pool_of(engine)
    async with aclosing(pool.generate(LEG)) as slow:
        bursts = await anext(slow)
        assert await outcome(pool) == (WORDS, "stop")
        bursts += [burst async for more in slow for burst in more]
    assert [token for burst in bursts for token in burst.tokens] == WORDS


@pytest.mark.parametrize("wakes", [True, False])
@pytest.mark.parametrize("end", ["stop", "drop"])
async def test_a_backlog_is_read_in_pieces_and_its_end_comes_last(pool_of, engine, end, wakes):
    pool, tokens, pieces, ending = await pool_of(engine), WORDS * 10, [], "stop"
    engine.play(Script(tokens, burst=1, end=end))

    def listener(bursts):
        pieces.append([token for burst in bursts for token in burst.tokens])
        return wakes

    wakings = pool.generate(Leg([1], 999), listener)
    await anext(wakings)
    await until(lambda: engine.active == 0)
    await asyncio.sleep(0.05)
    try:
        async for _ in wakings:
            pass
    except EngineFailed:
        ending = "drop"
    assert ([token for piece in pieces for token in piece], ending) == (tokens, end)
    assert max(map(len, pieces)) <= channel.READ_EVENTS


async def test_a_listener_that_raises_ends_only_its_own_leg(pool_of, engine):
    pool = await pool_of(engine)
    other = asyncio.create_task(outcome(pool))
    with pytest.raises(ZeroDivisionError):
        async for _ in pool.generate(LEG, lambda bursts: bursts[-1].tokens[0] > 505 and 1 / 0):
            pass
    assert await other == (WORDS, "stop")
    await until(lambda: engine.active == 0)


async def test_nothing_after_an_unreadable_event_is_delivered_however_late_it_is_read(
    pool_of, engine
):
    pool = await pool_of(engine)
    engine.play(Script([*WORDS[:20], 1 << 30, *WORDS[20:]], burst=1, pause=0.002))
    tokens = []
    with pytest.raises(EngineFailed, match="outside the vocabulary"):
        async for bursts in pool.generate(LEG):
            tokens += [token for burst in bursts for token in burst.tokens]
            await asyncio.sleep(0.03)
    assert tokens == WORDS[:20]


async def test_a_lost_connection_fails_its_legs_and_the_next_leg_makes_another(pool_of, engine):
    pool = await pool_of(engine)
    engine.play(Script(WORDS, end="hang"), Script(WORDS, end="drop"), Script(WORDS))
    for tokens, ending in await asyncio.gather(outcome(pool), outcome(pool)):
        assert tokens == WORDS and isinstance(ending, EngineFailed)
    assert await outcome(pool) == (WORDS, "stop") and len(engine.connections) == 2


async def test_after_a_stall_new_legs_get_a_new_connection_and_old_ones_go_on(pool_of, engine):
    pool = await pool_of(engine, stall_timeout=0.4)
    engine.play(Script(WORDS, end="hang"), Script(WORDS, burst=1, pause=0.03), Script(WORDS))
    stalled, steady = asyncio.create_task(outcome(pool)), asyncio.create_task(outcome(pool))
    assert isinstance((await stalled)[1], EngineStalled)
    assert await outcome(pool) == await steady == (WORDS, "stop") and len(engine.connections) == 2


class _SilentAtHandshakes(ScriptedHosted):
    silent = False

    async def legs(self, request):
        if self.silent:
            await asyncio.Event().wait()
        return await super().legs(request)


async def test_a_handshake_that_a_healthy_engine_never_answers_holds_no_leg(
    pool_of, start, monkeypatch
):
    engine = start(_SilentAtHandshakes)
    pool = await pool_of(engine)
    with monkeypatch.context() as patch:
        patch.setattr(engine, "silent", True)
        patch.setattr(link, "HANDSHAKE_TIMEOUT", 0.1)
        _, ending = await asyncio.wait_for(outcome(pool), 30)
    assert isinstance(ending, EngineUnavailable)
    assert await outcome(pool) == ([0], "length")


async def test_an_unforeseen_fault_in_connecting_holds_no_leg(pool_of, engine, monkeypatch):
    pool = await pool_of(engine)
    with monkeypatch.context() as patch:
        patch.setattr(ClientSession, "ws_connect", Mock(side_effect=AssertionError))
        _, ending = await asyncio.wait_for(outcome(pool), 30)
    assert isinstance(ending, EngineFailed)
    assert await outcome(pool) == (WORDS, "stop")


class _DeafAtFirst(ScriptedHosted):
    """It passes health checks, but reads nothing from the connection that a leg makes first."""

    is_deaf = False

    async def legs(self, request):
        if self.is_deaf:
            self.is_deaf = False
            await web.WebSocketResponse().prepare(request)
            await asyncio.Event().wait()
        return await super().legs(request)


async def test_a_connection_that_answers_no_ping_is_given_up(pool_of, start, monkeypatch):
    pool = await pool_of(engine := start(_DeafAtFirst))
    with monkeypatch.context() as patch:
        patch.setattr(link, "PING_SECONDS", 0.1)
        engine.is_deaf = True
        _, ending = await asyncio.wait_for(outcome(pool), 30)
    assert isinstance(ending, EngineFailed)
    assert await outcome(pool) == ([0], "length")


async def test_a_stall_before_any_token_retires_the_connection(pool_of, start):
    pool = await pool_of(engine := start(_DeafAtFirst), stall_timeout=0.4)
    engine.is_deaf = True
    waiting = asyncio.create_task(outcome(pool))
    await until(lambda: not engine.is_deaf)
    engine.healthy = False
    assert isinstance((await waiting)[1], EngineStalled)
    engine.healthy = True
    assert await outcome(pool) == ([0], "length")


async def test_an_engine_that_loses_its_websocket_between_checks_gets_requests(pool_of, start):
    class Downgraded(ScriptedHosted):
        has_socket = True

        async def legs(self, request):
            return await super().legs(request) if self.has_socket else web.Response(status=404)

    pool = await pool_of(engine := start(Downgraded))
    engine.has_socket = False
    assert isinstance((await outcome(pool))[1], EngineUnavailable)
    assert await outcome(pool) == ([0], "length")


async def test_an_idle_connection_is_closed(pool_of, engine, monkeypatch):
    monkeypatch.setattr(channel, "IDLE_SECONDS", 0.01)
    pool = await pool_of(engine)
    assert await outcome(pool) == (WORDS, "stop")
    await asyncio.sleep(0.05)
    assert await outcome(pool) == (WORDS, "stop") and len(engine.connections) == 2


async def test_a_request_too_large_for_the_connection_is_refused_unsent(
    pool_of, engine, monkeypatch
):
    monkeypatch.setattr(batched, "MAX_BODY_BYTES", 1000)
    _, ending = await outcome(await pool_of(engine), Leg([1] * 1000, 9))
    assert isinstance(ending, EngineRefused) and ending.fault == "context" and not engine.requests


async def test_an_engine_with_no_websocket_gets_requests_and_a_warning(pool_of, start, caplog):
    engine = start()
    assert await outcome(await pool_of(f"hosted={engine.url}")) == ([0], "length")
    assert caplog.text.count("refuses a WebSocket") == 1
