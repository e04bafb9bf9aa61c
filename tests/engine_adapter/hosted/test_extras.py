"""The salt, priorities, `min_tokens` and `bad_words`, with drafts and without."""

import pytest

from engine_adapter.hosted.grammar.bans import Bans, word_tokens
from engine_adapter.hosted.grammar.constraint import GrammarError
from tests.engine_adapter.hosted import networks, rig
from tests.engine_adapter.hosted.rig import STOP

PROMPT = [1, 2, 3]


def banned(engine, min_tokens=0, words=(), **options):
    outcome = rig.submit(engine, PROMPT, 12, **options)
    bans = Bans(networks.SIZE, len(PROMPT), min_tokens, frozenset({STOP}), words)
    outcome.sequence.bans = bans
    rig.drain(engine)
    return outcome


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_a_prefix_is_found_only_under_the_salt_that_left_it(architecture):
    engine, prompt = rig.engine(architecture), list(range(60))
    salts = [None, "a", "b", "a", None]
    outcomes = [rig.generate(engine, prompt, 2, cache_salt=salt) for salt in salts]
    assert [bool(each.sequence.cached_tokens) for each in outcomes] == [False] * 3 + [True] * 2
    assert all(each.tokens == outcomes[0].tokens for each in outcomes)


def test_the_lowest_priority_is_admitted_first_and_equals_keep_their_order():
    engine, order = rig.engine(state_slots=1), []
    outcomes = [rig.submit(engine, PROMPT, 1, priority=each) for each in (0, 5, -1, 0, -1)]
    while engine.step():
        order += [at for at, each in enumerate(outcomes) if each.finish and at not in order]
    assert order == [2, 4, 0, 3, 1]


def test_the_least_urgent_is_preempted_although_it_is_the_oldest():
    engine = rig.engine(kv_tokens=96)
    idle = rig.submit(engine, [1] * 20, 60, stops=(), priority=5)
    engine.step()
    urgent = rig.submit(engine, [2] * 20, 60, stops=(), priority=-5)
    for _ in range(60):
        engine.step()
    assert engine.totals.preemptions and urgent.finish and not idle.finish


@pytest.mark.parametrize("kv_tokens", [4096, 640], ids=["with room for both", "with none"])
def test_an_urgent_request_does_not_wait_behind_an_unimportant_prompt(kv_tokens):
    engine = rig.engine(kv_tokens=kv_tokens, step_tokens=32)
    long = rig.submit(engine, [1] * 630, 5, stops=(), priority=1)
    engine.step()
    urgent = rig.submit(engine, [2] * 20, 1)
    engine.step()
    assert urgent.finish and engine.totals.preemptions == (kv_tokens == 640)
    rig.drain(engine)
    assert long.tokens == rig.generate(rig.engine(), [1] * 630, 5, stops=()).tokens


def test_nobody_is_preempted_for_a_request_that_would_not_fit_even_then():
    engine = rig.engine(kv_tokens=640)
    rig.submit(engine, [1] * 400, 50, stops=())
    idle = rig.submit(engine, [2], 20, stops=(), priority=1)
    for _ in range(3):
        engine.step()
    rig.submit(engine, [3] * 300, 1)
    for _ in range(20):
        engine.step()
    assert idle.finish and not engine.totals.preemptions


def test_a_stop_comes_at_once_after_min_tokens_whatever_is_drafted():
    eager = {"logit_bias": {STOP: 100}}
    plain = banned(rig.engine(), 5, **eager)
    assert (len(plain.tokens), plain.finish) == (6, "stop")
    engine = rig.engine(drafter=rig.oracle([banned(rig.engine(), 9, **eager)]))
    assert banned(engine, 5, **eager).tokens == plain.tokens and engine.totals.accepted_tokens == 5


def test_a_grammar_that_has_ended_overrides_min_tokens():
    outcome = banned(rig.engine(), 9, grammar=rig.grammar(rig.text("ab")))
    assert outcome.tokens == [*rig.encode("ab"), STOP]


def test_a_bad_word_loses_its_last_token_whatever_is_drafted():
    x, y = rig.encode("xy")
    options = {"logit_bias": {x: 100, y: 50}}
    words = word_tokens(rig.tokenizer(), ["xxx"])
    plain = banned(rig.engine(), words=words, **options)
    assert rig.decode(plain.tokens) == "xxy" * 4
    for drafter in (rig.Scripted(lambda _: [x] * 8), rig.oracle([plain])):
        engine = rig.engine(drafter=drafter)
        assert banned(engine, words=words, **options).tokens == plain.tokens
        assert engine.totals.accepted_tokens


def test_a_grammar_that_needs_a_bad_word_fails_at_that_word():
    engine = rig.engine(drafter=rig.Scripted(lambda _: rig.encode("abc")))
    outcome = banned(engine, words=[rig.encode("bc")], grammar=rig.grammar(rig.text("abc")))
    assert rig.decode(outcome.tokens) == "ab" and isinstance(outcome.error, GrammarError)
