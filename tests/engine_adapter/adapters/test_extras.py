"""The fields that not every engine has: each is sent in the engine's own words, or refused."""

import pytest

from engine_adapter.errors import EngineRefused
from engine_adapter.protocol import EXTRAS, Grammar, Leg, Sampling
from tests.engine_adapter.fakes import LlamaCpp, Sglang, VllmCompletions
from tests.engine_adapter.legs import outcome
from tests.support.scripted import ScriptedEngine

pytestmark = pytest.mark.anyio

ASKED = {
    "cache_salt": "team-a",
    "priority": -3,
    "min_tokens": 2,
    "bad_words": ["storm"],
    "allowed_token_ids": [0],
    "repetition_detection": {"max_pattern_size": 4, "min_count": 3},
}


@pytest.mark.parametrize("kind", [ScriptedEngine, VllmCompletions])
async def test_vllm_is_sent_each_on_both_routes_but_only_if_it_is_asked_for(pool_of, start, kind):
    engine = start(kind)
    pool = await pool_of(engine)
    for sampling in (Sampling(**ASKED), Sampling()):
        await outcome(pool, Leg([1], 9, sampling))
    asked, plain = engine.requests
    assert {name: asked[name] for name in EXTRAS} == ASKED and plain.keys().isdisjoint(EXTRAS)


async def test_the_request_that_tries_vllms_grammars_out_is_salted_too(pool_of, start):
    engine = start(VllmCompletions)
    leg = Leg([1], 9, Sampling(cache_salt="team-a"), grammar=Grammar("{}", "{}"))
    await outcome(await pool_of(engine), leg)
    assert [request["cache_salt"] for request in engine.requests] == ["team-a"] * 2


@pytest.mark.parametrize(("lowest_first", "sent"), [(True, [-3, 0]), (False, [3, 0])])
async def test_sglang_is_sent_a_priority_its_own_way_round(pool_of, start, lowest_first, sent):
    engine = start(Sglang)
    engine.flags["enable_priority_scheduling"] = True
    engine.flags["schedule_low_priority_values_first"] = lowest_first
    pool = await pool_of(engine)
    for priority in (-3, 0):
        await outcome(pool, Leg([1], 9, Sampling(priority=priority)))
    assert [request["priority"] for request in engine.requests] == sent


@pytest.mark.parametrize(
    ("kind", "owner", "name", "taken"),
    [
        (Sglang, None, "SGLang", {"cache_salt", "min_tokens"}),
        (LlamaCpp, None, "llama.cpp", set()),
        (ScriptedEngine, "burstgate", "burstgate's own", set()),  # one that declares none
    ],
)
async def test_what_an_engine_lacks_is_refused_with_both_names(
    pool_of, start, kind, owner, name, taken
):
    engine = start(kind)
    engine.owner = owner
    pool = await pool_of(engine)
    for field, value in ASKED.items():
        _, ending = await outcome(pool, Leg([1], 9, Sampling(**{field: value})))
        assert isinstance(ending, EngineRefused) is (field not in taken)
        if field not in taken:
            assert ending.param == field and field in str(ending) and name in str(ending)
    assert len(engine.requests) == len(taken)
