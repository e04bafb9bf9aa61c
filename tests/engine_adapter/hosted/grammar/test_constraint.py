"""Where a grammar lets a request stop, and what it keeps out of text."""

import pytest

from tests.engine_adapter.hosted import rig
from tests.engine_adapter.hosted.rig import CALL, STOP, encode

ANY_STRING = rig.schema({"type": "string"})


@pytest.fixture(scope="module")
def engine():
    return rig.engine()


@pytest.mark.parametrize("favourite", [STOP, CALL])
def test_a_grammar_ends_on_any_stop_token_and_only_at_its_end(engine, favourite):
    bias = {favourite: 100, encode('"')[0]: 50}
    outcome = rig.generate(
        engine, [1], 20, rig.grammar(ANY_STRING), stops=[STOP, CALL], logit_bias=bias
    )
    assert (outcome.tokens, outcome.finish) == ([*encode('""'), favourite], "stop")


def test_a_grammar_may_name_its_own_stop_token(engine):
    grammar = rig.grammar(ANY_STRING, rig.marker(CALL))
    bias = {STOP: 100, CALL: 90, encode('"')[0]: 50}
    outcome = rig.generate(engine, [1], 20, grammar, stops=[STOP, CALL], logit_bias=bias)
    assert (outcome.tokens, outcome.finish) == ([*encode('""'), CALL], "stop")


def test_a_control_token_stays_out_of_a_json_string(engine):
    bias = {CALL: 100, encode('"')[0]: 50}
    outcome = rig.generate(engine, [1], 20, rig.grammar(ANY_STRING), logit_bias=bias)
    assert rig.decode(outcome.tokens) == '""<stop>'


def test_an_ordinary_token_that_stops_the_request_stays_out_of_a_json_string(engine):
    (x,), (quote,) = encode("x"), encode('"')
    outcome = rig.generate(
        engine, [1], 20, rig.grammar(ANY_STRING), stops=[x], logit_bias={x: 100, quote: 50}
    )
    assert rig.decode(outcome.tokens) == '""x'


def test_a_stop_token_is_not_the_text_that_a_grammar_demands(engine):
    something = {"type": "exclude_token", "exclude_tokens": [0, 1]}
    outcome = rig.generate(engine, [1], 20, rig.grammar(something), logit_bias={STOP: 100})
    assert len(outcome.tokens) == 2 and outcome.tokens[0] != STOP


def test_with_ignore_eos_a_request_goes_on_unbound_after_its_grammar():
    engine = rig.engine(drafter=rig.Scripted(lambda _: [*encode("k"), STOP, *encode("z")]))
    bias = {encode("z")[0]: 100}
    grammar = rig.grammar(rig.text("ok"))
    outcome = rig.generate(engine, [1], 6, grammar, ignore_eos=True, logit_bias=bias)
    assert (rig.decode(outcome.tokens), outcome.finish) == ("ok<stop>zzz", "length")
