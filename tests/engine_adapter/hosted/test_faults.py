"""The four ways in which speculation has broken grammars in other engines.

The last test takes each guard away in turn, and sees its test fail.
"""

import functools
import json
from contextlib import nullcontext

import pytest

from engine_adapter.hosted import engine as engine_module
from engine_adapter.hosted.engine import StepLoop
from engine_adapter.hosted.grammar.constraint import Constraint
from tests.engine_adapter.hosted import rig
from tests.engine_adapter.hosted.rig import CALL, END_THINK, STOP, encode

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
REASONING = {"type": "any_tokens", "exclude_tokens": [END_THINK, CALL]}


@functools.cache
def whole_turn():
    return rig.grammar(REASONING, rig.marker(END_THINK), rig.schema(CITY))


def call_in(outcome):
    assert outcome.error is None and outcome.finish == "stop"
    assert outcome.tokens[-1] == STOP
    return json.loads(rig.decode(outcome.tokens[outcome.tokens.index(END_THINK) + 1 : -1]))


def test_a_burst_may_cross_from_reasoning_into_the_call():
    """The model would say `\\n</think>\\n\\n...` unbound, and the drafts say so too."""
    newline = encode("\n")[0]
    engine = rig.engine(drafter=rig.Scripted(lambda _: [newline, END_THINK, newline, newline]))
    # The penalty makes each of the favourites win once, in turn.
    bias = {newline: 100, END_THINK: 80}
    outcome = rig.generate(engine, [1], 60, whole_turn(), logit_bias=bias, frequency_penalty=40)
    assert outcome.error is None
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


def test_no_draft_survives_a_preemption():
    # The penalty keeps the model from repeating itself, which would make an old draft a good one.
    options = {"frequency_penalty": 2, "logit_bias": {END_THINK: 2, 0: -20, 1: -20}}

    def run(engine):
        outcomes = [
            rig.submit(engine, prompt, 70, whole_turn(), **options)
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
    calls = [call_in(each) for each in pressed if each.finish == "stop"]
    assert calls and all(call["city"] in ("Oslo", "Lima") for call in calls)


def test_a_burst_ends_at_its_stop_token():
    """The drafts run on past the stop token, and the model agrees with all of them."""
    endless = rig.generate(rig.engine(), [1, 2, 3], 12, stops=(), frequency_penalty=2)
    stop = endless.tokens[4]
    engine = rig.engine(drafter=rig.oracle([endless]))
    outcome = rig.generate(engine, [1, 2, 3], 12, stops=[stop], frequency_penalty=2)
    assert [burst.tokens for burst in outcome.bursts] == [endless.tokens[:5]]
    assert outcome.finish == "stop"


def keep_the_first_mask_across_the_boundary(patch):
    def vet(self, drafts):
        return drafts, [self.mask()] * (len(drafts) + 1)

    patch.setattr(Constraint, "vet", vet)


def leave_drafts_in_the_matcher(patch):
    patch.setattr(Constraint, "trial", lambda self: nullcontext())


def resume_with_the_drafts_from_before(patch):
    draft, latest, stale = StepLoop._draft, {}, {}

    def remembering(self, works):
        draft(self, works)
        stale.update((each, latest[each]) for each in self.scheduler.waiting if each in latest)
        for work in works:
            if work.samples:
                work.drafts = stale.pop(work.sequence, work.drafts)
                latest[work.sequence] = [*work.drafts]

    patch.setattr(StepLoop, "_draft", remembering)


def let_drafts_run_past_a_stop(patch):
    patch.setattr(engine_module, "_before_stop", lambda drafts, *_: drafts)


@pytest.mark.parametrize(
    ("remove_guard", "check"),
    [
        (
            keep_the_first_mask_across_the_boundary,
            test_a_burst_may_cross_from_reasoning_into_the_call,
        ),
        (
            leave_drafts_in_the_matcher,
            test_a_draft_that_ends_the_grammar_leaves_no_trace_when_it_is_rejected,
        ),
        (resume_with_the_drafts_from_before, test_no_draft_survives_a_preemption),
        (let_drafts_run_past_a_stop, test_a_burst_ends_at_its_stop_token),
    ],
    ids=["boundary", "rollback", "preemption", "stop"],
)
def test_each_of_those_fails_without_its_guard(remove_guard, check, monkeypatch):
    remove_guard(monkeypatch)
    with pytest.raises(AssertionError):
        check()
