"""How GBNF is sent to llama.cpp, whose builds differ in what they do with a bad grammar."""

import pytest
from aiohttp import web

from engine_adapter.protocol import Grammar, Leg, Sampling
from tests.engine_adapter.fakes import LlamaCpp
from tests.engine_adapter.legs import outcome

pytestmark = pytest.mark.anyio


class WithGrammars(LlamaCpp):
    """It can read a grammar that begins with `root` and does not hold the word `bad`."""

    is_strict = False

    def __init__(self, **options):
        self.bodies = []
        super().__init__(**options)

    async def properties(self, _):
        settings = {"n_ctx": self.context_length, "params": {"generation_prompt": ""}}
        return web.json_response({"default_generation_settings": settings})

    async def generate(self, request):
        self.bodies.append(body := await request.json())
        is_read = body["grammar"].startswith("root") and "bad" not in body["grammar"]
        if (is_read and "generation_prompt" in body) or (self.is_strict and not is_read):
            why = "std::exception" if is_read else "failed to parse grammar"
            error = {"code": 400, "message": f"Failed to initialize samplers: {why}"}
            return web.json_response({"error": error}, status=400)
        return await super().generate(request) if body["stream"] else web.json_response({})


class Strict(WithGrammars):
    is_strict = True


def leg(gbnf, **sampling):
    return Leg([1, 2], 9, Sampling(**sampling), grammar=Grammar("", gbnf=lambda *_: (gbnf, [5])))


@pytest.mark.parametrize(("kind", "requests"), [(WithGrammars, 5), (Strict, 4)])
async def test_a_grammar_is_tested_at_most_once_and_a_bad_one_is_refused(
    start, pool_of, kind, requests
):
    pool = await pool_of(engine := start(kind))
    for _ in range(2):
        assert (await outcome(pool, leg('root ::= "a"')))[1] == "length"
    assert (await outcome(pool, leg("root ::= bad")))[1].fault == "grammar"
    assert len(engine.bodies) == requests


async def test_no_sampling_leaves_a_grammar_without_a_token(start, pool_of):
    pool = await pool_of(engine := start(Strict))
    extremes = {"temperature": 1e-44, "repetition_penalty": 1e-44, "logit_bias": {5: 100}}
    await outcome(pool, leg('root ::= "a"', **extremes))
    body = engine.bodies[-1]
    assert (body["temperature"], body["repeat_penalty"]) == (0, 1e-5)
    assert body["logit_bias"] == [[5, -10_000]]
    assert (await outcome(pool, leg('root ::= "a"', ignore_eos=True)))[1].param == "ignore_eos"


async def test_the_printer_is_given_the_stops_and_what_is_written_and_may_refuse(start, pool_of):
    def refuse(stops, written):
        raise ValueError(f"it got {stops} and {written}")

    grammar = Grammar("", already_written=2, gbnf=refuse)
    _, refusal = await outcome(
        await pool_of(start(Strict)), Leg([1, 2, 3], 9, Sampling(), [7], grammar)
    )
    assert refusal.fault == "grammar" and "since it got [7] and [2, 3]." in str(refusal)


async def test_a_build_with_no_grammars_never_drops_one_that_nothing_else_checks(start, pool_of):
    grammar = Grammar("", essential=True, gbnf=lambda *_: ('root ::= "a"', ()))
    _, refusal = await outcome(await pool_of(start(LlamaCpp)), Leg([1], 9, grammar=grammar))
    assert refusal.fault == "grammar"
