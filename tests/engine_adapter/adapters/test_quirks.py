"""What one engine alone needs said or understood. test_real_engines.py shows why, where it can."""

import json

import pytest
from aiohttp import web

from engine_adapter.errors import EngineFailed
from engine_adapter.protocol import Grammar, Leg, Sampling
from tests.engine_adapter.fakes import LlamaCpp, Sglang
from tests.engine_adapter.legs import outcome
from tests.support.scripted import Script, event

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("matched", "failed"), [("NaN happened", True), (6, False)])
async def test_sglangs_numerical_failure_is_no_stop(pool_of, start, matched, failed):
    class Matching(Sglang):
        def burst(self, asked, tokens, sent, finish):
            ending = finish and {"type": finish, "matched": matched}
            meta = {"completion_tokens": len(sent), "finish_reason": ending}
            return event({"output_ids": sent, "meta_info": meta})

    engine = start(Matching)
    engine.play(Script([4, 5, 6], burst=2))
    tokens, ending = await outcome(await pool_of(engine))
    if failed:
        assert tokens == [4, 5] and isinstance(ending, EngineFailed)
    else:
        assert (tokens, ending) == ([4, 5, 6], "stop")


async def test_sglang_is_sent_a_grammar_that_any_stop_token_can_end(pool_of, start):
    import xgrammar

    engine, huge = start(Sglang), {"type": "json_schema", "json_schema": {"const": 10**30 + 1}}
    pool = await pool_of(engine)
    for format in ({"type": "const_string", "value": "a"}, huge):
        tag = json.dumps({"type": "structural_tag", "format": format})
        await outcome(pool, Leg([1], 9, stop_tokens=[1, 2], grammar=Grammar(tag)))
    sent, with_number = (request["structural_tag"] for request in engine.requests)
    assert str(10**30 + 1) in with_number

    words = xgrammar.TokenizerInfo(["a", "<declared>", "<undeclared>"], stop_token_ids=[1])
    compiled = xgrammar.GrammarCompiler(words).compile_structural_tag(sent)
    for tokens, allowed in [([0, 1], True), ([0, 2], True), ([2], False), ([0, 0], False)]:
        assert all(map(xgrammar.GrammarMatcher(compiled).accept_token, tokens)) is allowed


@pytest.mark.parametrize(
    ("algorithm", "deterministic", "temperature", "refused"),
    [
        ("EAGLE", False, 1.0, True),
        ("EAGLE", False, 0.0, False),
        ("EAGLE", True, 1.0, False),
        (None, False, 1.0, False),
    ],
)
async def test_a_seed_that_sglang_would_ignore_is_refused(
    pool_of, start, algorithm, deterministic, temperature, refused
):
    engine = start(Sglang)
    engine.flags = {
        "speculative_algorithm": algorithm,
        "enable_deterministic_inference": deterministic,
    }
    leg = Leg([5, 6], 1, Sampling(temperature=temperature, seed=7))
    _, ending = await outcome(await pool_of(engine), leg)
    assert (ending.param == "seed" and not engine.requests) if refused else ending == "length"


async def test_llama_cpps_penalties_reach_back_over_the_whole_turn(pool_of, start):
    engine = start(LlamaCpp)
    sampling = Sampling(frequency_penalty=0.5, logit_bias={7: -4.0})
    await outcome(await pool_of(engine), Leg([7, 8, 7], 500, sampling))
    [asked] = engine.requests
    assert (asked["repeat_last_n"], dict(asked["logit_bias"])) == (503, {7: -3.0, 8: 0.5})


class Router(LlamaCpp):
    names = ()

    def routes(self):
        return [*super().routes(), web.get("/v1/models", self.models)]

    async def models(self, _):
        return web.json_response({"data": [{"id": name} for name in self.names]})

    async def properties(self, request):
        if request.query.get("model") in self.names:
            return await super().properties(request)
        dummy = {"model_path": "none", "default_generation_settings": {"n_ctx": 0}}
        return web.json_response({"role": "router", **dummy})


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["other", "me/SmolLM2-135M-Instruct-GGUF:Q8_0"], "me/SmolLM2-135M-Instruct-GGUF:Q8_0"),
        (["a & b"], "a & b"),
        (["one", "other"], None),
        (["SmolLM2-135M-Instruct-Q8_0", "SmolLM2-135M-Instruct-F16"], None),
    ],
)
async def test_a_llama_cpp_router_is_asked_for_the_one_model_that_fits(
    pool_of, start, caplog, names, chosen
):
    engine = start(Router, context_length=512)
    engine.names = names
    pool = await pool_of(engine)
    if chosen:
        await outcome(pool)
        assert (engine.requests[0]["model"], pool.description.context_length) == (chosen, 512)
    else:
        assert not await pool.healthy() and "is a llama.cpp router" in caplog.text
