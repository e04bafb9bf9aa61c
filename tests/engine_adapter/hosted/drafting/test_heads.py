"""A head drafts what its definition says, whatever has happened to the sequence and the cache."""

import functools
import random
from itertools import pairwise

import pytest

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.lookup import Guesser
from engine_adapter.hosted.drafting.speculator import Speculator
from engine_adapter.hosted.engine import StepLoop
from tests.engine_adapter.hosted import heads, rig
from tests.engine_adapter.hosted.test_engine import RANDOM, run_all, tokens

COSTS = Costs((1, 64), (1.0, 1.2))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return functools.cache(lambda kind: heads.build(kind, tmp_path_factory.mktemp("head")))


class Checked(heads.Insistent):
    """Asks the head in some steps only, and notes its chains. What it sends is partly right."""

    def __init__(self, source, plain, often):
        super().__init__(source, count=3)
        self.dice, self.often, self.chains = random.Random(0), often, []
        self.oracle = rig.oracle(plain, right=lambda: self.dice.randint(0, 3), tail=[3, 4])

    def propose(self, limits, load):
        asked = [sequence for sequence in limits if self.dice.random() < self.often]
        for sequence, chain in super().propose(asked, load).items():
            self.chains.append(([*sequence.tokens], chain))
        return self.oracle.propose(limits, load)

    def check(self, built, least):
        assert len(self.chains) >= least
        for text, chain in self.chains:
            expected = built.chain(text, len(chain))
            for draft, logits in zip(chain, expected, strict=True):
                assert logits[draft] > logits.max() - 1e-3, len(text)
                if draft != logits.argmax():  # a tie, after which the chains part
                    break


def no_drafts(built, prompts, max_tokens, **options):
    model, _ = built.load()
    model.tap = None
    return run_all(StepLoop(model, model.allocate(4096, 64)), prompts, max_tokens, **options)


def check_following(built, **options):
    """Prompts that share prefixes, read in chunks, in a cache so small that they are preempted."""
    dice = random.Random(0)
    stems = [dice.choices(range(rig.STOP), k=60) for _ in range(2)]
    lengths = (60, 33, 48, 49, 1, 17, 60, 32)
    prompts = [[*stems[n % 2][: length - 1], n] for n, length in enumerate(lengths)]
    plain = no_drafts(built, prompts, 36, stops=())
    engine = built.engine(lambda source: Checked(source, plain, 0.8), 192, 6, 24, **options)
    assert tokens(run_all(engine, prompts, 36, stops=())) == tokens(plain)
    totals = engine.totals
    assert totals.preemptions and totals.cached_tokens
    assert 0 < totals.accepted_tokens < totals.drafted_tokens
    engine.drafter.check(built, least=30)


@pytest.mark.parametrize("kind", heads.KINDS)
def test_a_head_follows_prefix_reuse_chunks_rejection_and_preemption(built, kind):
    check_following(built(kind))


@pytest.mark.parametrize("kind", ["speculators", "peagle"])
def test_a_head_drafts_the_same_on_the_gpus_kernels(built, kind, kernels):
    plain = no_drafts(built(kind), prompts := [[*range(12)]], 14, stops=())
    engine = built(kind).engine(lambda source: Checked(source, plain, 1), kernels=kernels)
    run_all(engine, prompts, 14, stops=())
    engine.drafter.check(built(kind), least=2)


@pytest.mark.parametrize("kind", ["speculators", "deepseek mtp"])
def test_the_next_turn_reuses_what_the_head_has_read_and_no_more(built, kind):
    """The prompts part just after a block, whose last state then pairs with another token."""
    prompts = [[*range(64), ending, 7, 8] for ending in (1, 2)]
    plain = no_drafts(built(kind), prompts, 8, stops=())
    engine, starts = built(kind).engine(lambda source: Checked(source, plain, 1)), []
    forward = engine.model.tap.forward
    engine.model.tap.forward = lambda pieces, *rest: (
        starts.append(pieces[0].start) or forward(pieces, *rest)
    )
    for prompt, first_read in zip(prompts, (0, 64), strict=True):
        starts.clear()
        rig.generate(engine, prompt, 8, stops=())
        assert starts[0] == first_read
    engine.drafter.check(built(kind), least=2)


@pytest.mark.parametrize("sampling", [{}, RANDOM], ids=["greedy", "seeded"])
@pytest.mark.parametrize("kind", heads.MAIN_KINDS)
def test_output_is_the_same_with_and_without_a_head_and_preemption(built, kind, sampling):
    prompts = rig.prompts(8)
    plain = no_drafts(built(kind), prompts, 30, **sampling)
    for drafter, kv_tokens in ((heads.Insistent, 4096), (speculator, 128)):
        engine = built(kind).engine(drafter, kv_tokens, step_tokens=24)
        assert tokens(run_all(engine, prompts, **sampling)) == tokens(plain)
        assert engine.totals.drafted_tokens
        assert bool(engine.totals.preemptions) == (kv_tokens == 128)


def speculator(source):
    return Speculator(Guesser(rig.tokenizer()), COSTS, source=source)


def count_passes(engine):
    head, passes = engine.model.tap, []
    forward = head.forward
    head.forward = lambda *arguments: passes.append(1) or forward(*arguments)
    return passes


def test_a_head_that_is_right_writes_most_of_a_text_that_never_repeats(tmp_path):
    options = {"stops": (), "frequency_penalty": 100}
    text = rig.generate(rig.engine(), [1, 2], 80, **options).tokens
    engine = heads.reciting(tmp_path, dict(pairwise(text))).engine(speculator)
    outcome = rig.generate(engine, [1, 2], 80, **options)
    assert outcome.tokens == text
    assert len(outcome.bursts) < 16


@pytest.mark.parametrize("kind", ["speculators", "peagle"])
def test_a_head_that_is_wrong_is_soon_left_alone_and_tried_now_and_then(built, kind):
    engine = built(kind).engine(speculator)
    engine.drafter._source.costs = Costs((1, 64), (0.2, 0.3))
    passes = count_passes(engine)
    rig.submit(engine, [1], 400, stops=(), temperature=2, seed=0)
    for _ in range(100):
        engine.step()
    assert passes
    passes.clear()
    rig.drain(engine)
    assert 2 < len(passes) < 30


def test_a_head_is_not_run_for_text_that_the_grammar_forces(built):
    engine = built("speculators").engine(speculator)
    passes = count_passes(engine)
    forced = "The quick brown fox jumps over the lazy dog, and goes on."
    outcome = rig.generate(engine, [1, 2], 99, rig.grammar(rig.text(forced)))
    assert 1 < len(outcome.bursts) < 6 and not passes


def test_a_head_that_fails_costs_only_its_drafts_and_recovers(built):
    plain = no_drafts(built("speculators"), prompts := rig.prompts(2), 40, stops=())
    engine = built("speculators").engine(lambda source: Checked(source, plain, 1))
    head, failures = engine.model.tap, iter([False] * 4 + [True])
    run = head.run
    head.run = lambda batch: 1 / 0 if next(failures, False) else run(batch)
    assert tokens(run_all(engine, prompts, 40, stops=())) == tokens(plain)
    engine.drafter.check(built("speculators"), least=8)
