"""Where drafts come from, and when the engine stops asking for them."""

import random
import tracemalloc

import pytest

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.draft_model import DraftModel
from engine_adapter.hosted.drafting.lookup import Guesser, Ngrams
from engine_adapter.hosted.drafting.speculator import Speculator
from engine_adapter.hosted.scheduling.sequence import Sequence
from engine_adapter.protocol import Sampling
from tests.engine_adapter.hosted import networks, rig
from tests.engine_adapter.hosted.rig import END_THINK, encode

# Cheap up to 32 tokens, as when weights take the time, and in proportion after that.
COSTS = Costs((1, 32, 64), (1.0, 1.5, 3.0))
NEARLY_FREE = Costs((1, 64), (0.02, 0.05))
PHRASE = encode("the quick brown fox jumps, Over 12 LAZY dogs! ")


def speculator(**options):
    return Speculator(Guesser(rig.tokenizer()), COSTS, **options)


def sequence(tokens):
    return Sequence(list(tokens), 10**6, Sampling(), frozenset(), print)


def draft_model(architecture="qwen3", kv_tokens=4096, **changes):
    model = networks.model(architecture, **changes)
    return DraftModel(model, model.allocate(kv_tokens, 8), NEARLY_FREE, step_tokens=32)


def test_a_repeated_passage_is_drafted_up_to_the_limits():
    copying = sequence(PHRASE + PHRASE[:20])
    assert speculator().propose({copying: 32}, load=1) == {copying: PHRASE[20:36]}
    assert speculator().propose({copying: 3}, load=1) == {copying: PHRASE[20:23]}
    assert speculator(most=5).propose({copying: 32}, load=1) == {copying: PHRASE[20:25]}


def test_a_long_prompt_is_searched_whole_at_once_with_no_index():
    dice = random.Random(0)
    copying = sequence(PHRASE + dice.choices(range(90), k=100_000) + PHRASE[:20])
    tracemalloc.start()
    drafts = (drafter := speculator()).propose({copying: 32}, load=1)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert drafter and drafts == {copying: PHRASE[20:36]} and held < 1_000_000


def test_the_first_guess_follows_the_latest_of_the_longest_matches():
    dice = random.Random(0)
    ngrams = Ngrams(text := [0])
    for _ in range(400):
        text.append(dice.randrange(4))
        ends = {
            length: at
            for length in range(1, 9)
            for at in range(length, len(text))
            if text[at - length : at] == text[-length:]
        }
        first = next(ngrams.guesses(text[-16:]), None)
        assert (first and first.token) == (text[ends[max(ends)]] if ends else None) or 8 in ends


def test_drafts_shorten_with_load_down_to_none():
    copying = sequence(PHRASE + PHRASE[:20])
    counts = [
        len(speculator().propose({copying: 32}, load).get(copying, [])) for load in (1, 26, 64)
    ]
    assert counts[0] > counts[1] > counts[2] == 0


def test_a_batch_is_not_held_up_for_a_long_shot():
    unsure, copying = sequence([1, 2, 3, 1]), sequence(PHRASE + PHRASE[:20])
    others = {sequence([token]): 32 for token in range(6)}
    assert speculator().propose({unsure: 32}, load=1)[unsure][0] == 2
    assert list(speculator().propose({unsure: 32, copying: 2, **others}, load=8)) == [copying]


@pytest.mark.parametrize(("step_seconds", "wait"), [(0.005, 3), (0.5, 0)], ids=["GPU", "CPU"])
def test_where_steps_are_quick_a_crowd_with_nothing_to_copy_is_looked_up_less(step_seconds, wait):
    drafter = Speculator(Guesser(None), Costs((1, 64), (step_seconds, 1.1 * step_seconds)))
    crowd = {sequence(PHRASE): 32 for _ in range(32)}
    assert not drafter.propose(crowd, load=32)
    (copying := next(iter(crowd))).tokens.extend(PHRASE[:20])
    drafted = [copying in drafter.propose(crowd, load=32) for _ in range(6)]
    assert drafted == [False] * wait + [True] * (6 - wait)


def test_drafts_stop_while_they_are_wrong_and_come_back_when_they_would_be_right():
    drafter, talking = speculator(), sequence([0, 1])

    def say(tokens):
        counts = []
        for token in tokens:
            counts.append(len(drafter.propose({talking: 32}, load=1).get(talking, [])))
            talking.tokens.append(token)
            drafter.observe(talking, [token])
        return counts

    # Token 0 comes again and again, and never with the same token after it.
    misleading = say([token for other in range(2, 60) for token in (0, other)])
    assert sum(misleading[:10]) > 0 and sum(misleading[-40:]) == 0
    assert say(PHRASE * 2)[-1] > 8


def test_what_a_grammar_forces_arrives_in_one_burst():
    grammar = rig.grammar(rig.text("call:"), rig.marker(END_THINK), rig.text("[xyz]"))
    outcome = rig.generate(rig.engine(drafter=speculator()), [1], 20, grammar)
    assert [rig.decode(burst.tokens) for burst in outcome.bursts] == ["call:</think>[xyz]<stop>"]


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_a_draft_model_that_agrees_is_nearly_always_right(architecture):
    prompts, options = rig.prompts(3), {"stops": ()}
    expected = [rig.generate(rig.engine(architecture), each, 60, **options) for each in prompts]
    twin = draft_model(architecture)
    engine = rig.engine(architecture, speculator(source=twin))
    outcomes = [rig.submit(engine, prompt, 60, **options) for prompt in prompts]
    rig.drain(engine)
    assert [each.tokens for each in outcomes] == [each.tokens for each in expected]
    assert engine.totals.accepted_tokens > 130
    assert twin.cache.available == twin.cache.blocks


def test_a_draft_model_that_disagrees_is_soon_left_alone():
    stranger, asked = draft_model(seed=1), []
    stranger.costs = Costs((1, 64), (0.2, 0.3))
    guesses = stranger.guesses
    stranger.guesses = lambda *arguments: asked.append(1) or guesses(*arguments)
    options = {"stops": (), "temperature": 2, "seed": 0}
    outcome = rig.generate(rig.engine(drafter=speculator(source=stranger)), [1], 300, **options)
    assert outcome.tokens == rig.generate(rig.engine(), [1], 300, **options).tokens
    assert 2 < len(asked) < 75


def test_a_draft_model_with_a_full_cache_only_drafts_less():
    prompts = rig.prompts(4)
    expected = [rig.generate(rig.engine(), prompt, 40).tokens for prompt in prompts]
    cramped = draft_model(kv_tokens=64)
    engine = rig.engine(drafter=speculator(source=cramped), kv_tokens=128)
    outcomes = [rig.submit(engine, prompt, 40) for prompt in prompts]
    rig.drain(engine)
    assert [outcome.tokens for outcome in outcomes] == expected
    assert cramped.cache.available == cramped.cache.blocks


def test_drafts_give_way_to_a_prompt_only_while_it_has_more_to_read():
    forced = rig.grammar(rig.text("call:"))
    engine = rig.engine(drafter=speculator(), step_tokens=128)
    assert len(rig.generate(engine, [1] * 100, 20, forced).bursts) == 1
    beside = rig.submit(engine, [2], 20, forced)
    rig.submit(engine, [3] * 300)
    engine.step()
    assert rig.decode(beside.tokens) == "c"
