"""The four ways in which speculation has broken grammars in other engines.

Each is tried with scripted drafts, and with an EAGLE-3 head that is built to draft the same.
The last test takes each guard away in turn, and sees its test fail.
"""

import functools
import json
from contextlib import nullcontext
from itertools import pairwise

import pytest

from engine_adapter.hosted import engine as engine_module
from engine_adapter.hosted.engine import StepLoop
from engine_adapter.hosted.grammar.constraint import Constraint
from tests.engine_adapter.hosted import heads, rig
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


@pytest.fixture(params=["script", "head"])
def drafting(request, tmp_path):
    """`drafting(guess, text)`: an engine that drafts `guess(sequence)`, or whose head recites."""

    def engine(guess, text, count=10, **options):
        if request.param == "script":
            return rig.engine(drafter=rig.Scripted(guess), **options)
        built = heads.reciting(tmp_path, dict(pairwise(text)))
        return built.engine(lambda source: heads.Insistent(source, count), **options)

    return engine


def test_a_burst_may_cross_from_reasoning_into_the_call(drafting):
    """The model would say `a\\n</think>\\n...` unbound, and the drafts say so too."""
    first, newline = encode("a\n")
    said = [newline, END_THINK, newline]
    engine = drafting(lambda _: said, [first, *said])
    # The penalty makes each of the favourites win once, in turn.
    bias = {first: 100, newline: 85, END_THINK: 70}
    outcome = rig.generate(engine, [2], 60, whole_turn(), logit_bias=bias, frequency_penalty=40)
    assert outcome.error is None
    assert outcome.bursts[1].tokens == [newline, END_THINK, *encode("{")]
    assert call_in(outcome)["city"] in ("Oslo", "Lima")


def test_a_draft_that_ends_the_grammar_leaves_no_trace_when_it_is_rejected(drafting):
    grammar = rig.grammar({"type": "regex", "pattern": "(ab|cd){4}"})

    def to_the_end(sequence):
        written = len(sequence.tokens) - sequence.prompt_length
        return [*encode("abababab")[written:], STOP, *encode("ab")]

    engine = drafting(to_the_end, encode("cdaba"))
    outcome = rig.generate(engine, [1], 20, grammar, logit_bias={encode("c")[0]: 100})
    assert (outcome.error, rig.decode(outcome.tokens)) == (None, "cdcdcdcd<stop>")
    assert engine.totals.drafted_tokens >= 8


def test_no_draft_survives_a_preemption(drafting):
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
    guess = rig.oracle(plain, right=lambda: 2, tail=encode("}}}}")).guess
    tight = drafting(guess, [token for each in plain for token in each.tokens], 2, kv_tokens=96)
    forward, propose, latest, sound = tight.model.forward, tight.drafter.propose, {}, []

    def noted(limits, load):
        latest.update(proposals := propose(limits, load))
        return proposals

    def watched(pieces):
        """What the model reads as settled is committed, and its drafts are this step's."""
        for piece in pieces:
            sequence = next(
                s for s in tight.scheduler.running if s.allocation.state_slot == piece.state_slot
            )
            expected = sequence.tokens + latest.get(sequence, [])
            sound.append(piece.tokens == expected[piece.start : piece.end])
        latest.clear()
        return forward(pieces)

    tight.model.forward, tight.drafter.propose = watched, noted
    pressed = run(tight)
    assert tight.totals.preemptions > 0 and tight.totals.accepted_tokens > 0
    assert all(sound)
    assert [each.tokens for each in pressed] == [each.tokens for each in plain]
    assert [each.error for each in pressed] == [None] * 8
    calls = [call_in(each) for each in pressed if each.finish == "stop"]
    assert calls and all(call["city"] in ("Oslo", "Lima") for call in calls)


def test_a_burst_ends_at_its_stop_token(drafting):
    """The drafts run on past the stop token, and the model agrees with all of them."""
    endless = rig.generate(rig.engine(), [1, 2, 3], 12, stops=(), frequency_penalty=100)
    engine = drafting(rig.oracle([endless]).guess, endless.tokens)
    outcome = rig.generate(engine, [1, 2, 3], 12, stops=[endless.tokens[4]], frequency_penalty=100)
    assert outcome.tokens == endless.tokens[:5] and len(outcome.bursts[-1].tokens) >= 4
    assert outcome.finish == "stop"


def keep_the_first_mask_across_the_boundary(patch):
    patch.setattr(Constraint, "masks", lambda self, drafts: [self.mask()] * (len(drafts) + 1))


def leave_drafts_in_the_matcher(patch):
    patch.setattr(Constraint, "tentative", lambda self: nullcontext())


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
def test_each_of_those_fails_without_its_guard(remove_guard, check, drafting, monkeypatch):
    remove_guard(monkeypatch)
    with pytest.raises(AssertionError):
        check(drafting)
