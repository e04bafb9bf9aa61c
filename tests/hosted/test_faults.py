"""The four ways in which speculation has broken grammars in other engines."""

import json

import pytest

from tests.hosted import rig
from tests.hosted.rig import CALL, END_THINK, STOP, encode

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
REASONING = {"type": "any_tokens", "exclude_tokens": [END_THINK, CALL]}


@pytest.fixture(scope="module")
def whole_turn():
    return rig.grammar(REASONING, rig.marker(END_THINK), rig.schema(CITY))


def call_in(outcome):
    assert outcome.error is None and outcome.finish == "stop"
    assert outcome.tokens[-1] == STOP
    return json.loads(rig.decode(outcome.tokens[outcome.tokens.index(END_THINK) + 1 : -1]))


def test_a_burst_may_cross_from_reasoning_into_the_call(whole_turn):
    """The model would say `\\n</think>\\n\\n...` unbound, and the drafts say so too."""
    newline = encode("\n")[0]
    engine = rig.engine(drafter=rig.Scripted(lambda _: [newline, END_THINK, newline, newline]))
    # The penalty makes each of the favourites win once, in turn.
    bias = {newline: 100, END_THINK: 80}
    outcome = rig.generate(engine, [1], 60, whole_turn, logit_bias=bias, frequency_penalty=40)
    assert outcome.bursts[0].tokens == [newline, END_THINK, *encode("{")]
    assert call_in(outcome)["city"] in ("Oslo", "Lima")


def test_a_draft_that_ends_the_grammar_leaves_no_trace_when_it_is_rejected():
    grammar = rig.grammar({"type": "regex", "pattern": "(ab|cd){4}"})

    def to_the_end(sequence):
        written = len(sequence.tokens) - sequence.prompt_length
        return [*encode("abababab")[written:], STOP, *encode("ab")]

    engine = rig.engine(drafter=rig.Scripted(to_the_end))
    outcome = rig.generate(engine, [1], 20, grammar, logit_bias={encode("c")[0]: 100})
    assert (outcome.error, rig.decode(outcome.tokens)) == (None, "cdcdcdcd<stop>")
    assert engine.totals.drafted_tokens >= 8


def test_no_draft_survives_a_preemption(whole_turn):
    def run(engine):
        outcomes = [
            rig.submit(engine, prompt, 70, whole_turn, logit_bias={END_THINK: 4, 0: -20, 1: -20})
            for prompt in rig.prompts(8, longest=20)
        ]
        rig.drain(engine)
        return outcomes

    plain = run(rig.engine())
    drafter = rig.oracle(plain, right=lambda: 2, tail=encode("}}}}"))
    tight = rig.engine(drafter=drafter, kv_tokens=96)
    forward, proposals = tight.model.forward, []

    def watched(pieces):
        """What the model reads as settled is committed, and its drafts are this step's."""
        for piece in pieces:
            sequence = next(s for s in tight.scheduler.running if s.lease.seat == piece.seat)
            expected = sequence.tokens + drafter.guess(sequence)
            proposals.append(piece.tokens == expected[piece.start : piece.end])
        return forward(pieces)

    tight.model.forward = watched
    pressed = run(tight)
    assert tight.totals.preemptions > 0 and tight.totals.accepted_tokens > 0
    assert all(proposals)
    assert [each.tokens for each in pressed] == [each.tokens for each in plain]
    assert [each.error for each in pressed] == [None] * 8
    assert all(call_in(each) for each in pressed if each.finish == "stop")


def test_a_burst_ends_at_its_stop_token():
    """The drafts run on past the stop token, and the model agrees with all of them."""
    endless = rig.generate(rig.engine(), [1, 2, 3], 12, stops=(), frequency_penalty=2)
    stop = endless.tokens[4]
    engine = rig.engine(drafter=rig.oracle([endless]))
    outcome = rig.generate(engine, [1, 2, 3], 12, stops=[stop], frequency_penalty=2)
    assert [burst.tokens for burst in outcome.bursts] == [endless.tokens[:5]]
    assert outcome.finish == "stop"
