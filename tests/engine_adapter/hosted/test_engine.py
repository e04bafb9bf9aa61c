"""Batching, preemption, prefix reuse and failures change nothing that a request can see."""

import random

import pytest
import torch

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.lookup import Guesser
from engine_adapter.hosted.drafting.speculator import Speculator
from engine_adapter.hosted.grammar.constraint import Constraint, GrammarError
from tests.engine_adapter.hosted import networks, rig
from tests.engine_adapter.hosted.rig import CALL, STOP

RANDOM = {"temperature": 0.9, "top_p": 0.9, "seed": 7, "presence_penalty": 0.5}


def run_all(engine, prompts, max_tokens=30, **options):
    outcomes = [rig.submit(engine, prompt, max_tokens, **options) for prompt in prompts]
    rig.drain(engine)
    return outcomes


def tokens(outcomes):
    return [outcome.tokens for outcome in outcomes]


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_greedy_output_is_what_transformers_generates(architecture):
    prompts, reference = rig.prompts(4), networks.network(architecture)
    expected = [
        reference.generate(torch.tensor([prompt]), max_new_tokens=16)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    assert tokens(run_all(rig.engine(architecture), prompts, 16, stops=())) == expected


@pytest.mark.parametrize("sampling", [{}, RANDOM], ids=["greedy", "seeded"])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text", "gpt_oss", "deepseek_v3"])
def test_output_is_the_same_with_and_without_speculation_and_preemption(architecture, sampling):
    prompts, dice = rig.prompts(8), random.Random(0)
    plain = run_all(rig.engine(architecture), prompts, **sampling)
    drafter = rig.oracle(plain, right=lambda: dice.randint(0, 5), tail=[3, STOP, -1, 10**9])
    for drafts, kv_tokens in ((drafter, 4096), (None, 112), (drafter, 112)):
        engine = rig.engine(architecture, drafts, kv_tokens, step_tokens=24)
        assert tokens(run_all(engine, prompts, **sampling)) == tokens(plain)
        assert bool(engine.totals.accepted_tokens) == bool(drafts)
        assert bool(engine.totals.preemptions) == (kv_tokens == 112)


def test_a_burst_stops_at_the_token_limit():
    long = rig.generate(rig.engine(), [1, 2], 20, stops=())
    outcome = rig.generate(rig.engine(drafter=rig.oracle([long])), [1, 2], 7, stops=())
    assert (outcome.tokens, outcome.finish) == (long.tokens[:7], "length")


def test_a_sequence_can_fill_the_whole_cache_while_others_wait():
    engine = rig.engine(drafter=rig.Scripted(lambda _: [1] * 32), kv_tokens=64)
    outcomes = run_all(engine, [[n] * 20 for n in range(3)], 44, stops=())
    assert [len(outcome.tokens) for outcome in outcomes] == [44] * 3
    with pytest.raises(ValueError, match="room"):
        rig.submit(engine, [1] * 20, 45)


def test_a_long_prompt_is_read_in_chunks_while_others_go_on_decoding():
    engine = rig.engine(step_tokens=32)
    talking = rig.submit(engine, [1], 100, stops=())
    engine.step()
    reading = rig.submit(engine, [2] * 310, 1)
    for _ in range(9):
        engine.step()
    assert (len(talking.tokens), reading.tokens) == (10, [])
    engine.step()
    assert reading.finish


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text", "gpt_oss"])
def test_the_next_turn_reuses_the_prefix_and_says_the_same(architecture):
    first = rig.prompts(1)[0][:1] + list(range(74))
    second = [*first[:-2], 5, 6, 7, 8, 9]
    engine = rig.engine(architecture)
    assert rig.generate(engine, first).bursts[0].cached_tokens == 0
    warm = rig.generate(engine, second)
    assert warm.bursts[0].cached_tokens == 64
    assert warm.tokens == rig.generate(rig.engine(architecture), second).tokens


@pytest.mark.parametrize("drafts", [0, 7, 32])
@pytest.mark.parametrize("architecture", ["qwen3_5_text", "gpt_oss"])
def test_the_next_turn_reuses_the_output_too_wherever_bursts_ended(architecture, drafts):
    prompt, options = list(range(40)), {"stops": (), **RANDOM}
    plain = rig.generate(rig.engine(architecture), prompt, 100, **options)
    engine = rig.engine(architecture, rig.oracle([plain], lambda: drafts, [3] * bool(drafts)))
    assert rig.generate(engine, prompt, 100, **options).tokens == plain.tokens
    engine.drafter = None
    for kept, reused in ((100, 128), (0, 32)):  # a template may leave the reasoning out
        second = [*prompt, *plain.tokens[:kept], 5, 6, 7]
        warm = rig.generate(engine, second, **options)
        assert warm.bursts[0].cached_tokens == reused
        assert warm.tokens == rig.generate(rig.engine(architecture), second, **options).tokens


def test_snapshots_outlive_a_full_batch_in_the_spare_slots():
    model = networks.model("gpt_oss")
    engine = rig.StepLoop(model, model.allocate(4096, state_slots=2, spare_slots=6))
    prompts = [[n] * 50 for n in range(3)]
    run_all(engine, prompts, 5, stops=())
    assert [each.bursts[0].cached_tokens for each in run_all(engine, prompts, 5)] == [32] * 3


def test_a_recurrent_model_learns_where_prompts_part():
    engine, system = rig.engine("qwen3_5_text"), list(range(50))
    prompts = [system + [user] * 40 for user in (1, 2, 3)]
    outcomes = [rig.generate(engine, prompt) for prompt in prompts]
    assert [outcome.bursts[0].cached_tokens for outcome in outcomes] == [0, 0, 48]
    assert outcomes[2].tokens == rig.generate(rig.engine("qwen3_5_text"), prompts[2]).tokens


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text", "gpt_oss"])
def test_shared_prefixes_survive_eviction_cancellation_and_a_shortage_of_state_slots(architecture):
    dice = random.Random(1)
    stems = [dice.choices(range(STOP), k=50) for _ in range(3)]
    prompts = [[*dice.choice(stems)[: dice.randint(15, 50)], n] for n in range(30)]
    alone = tokens(run_all(rig.engine(architecture), prompts, 12))
    engine = rig.engine(architecture, kv_tokens=160, state_slots=4, step_tokens=40)
    outcomes, cancelled = [], set()
    for index, prompt in enumerate(prompts):
        outcomes.append(rig.submit(engine, prompt, 12))
        for _ in range(dice.randint(0, 8)):
            engine.step()
        if dice.random() < 0.3:
            cancelled.add(victim := dice.randint(max(0, index - 3), index))
            engine.cancel(outcomes[victim].sequence)
    rig.drain(engine)
    assert engine.totals.cached_tokens > 0
    assert any(outcomes[index].finish is None for index in cancelled)
    for index, (outcome, expected) in enumerate(zip(outcomes, alone, strict=True)):
        assert outcome.tokens == expected[: len(outcome.tokens) if index in cancelled else None]


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize("fault", ["exception", "nan"])
def test_a_request_that_breaks_the_model_fails_alone(architecture, fault, caplog):
    prompts, options = rig.prompts(4), {"logit_bias": {CALL: -100}, **RANDOM}
    expected = tokens(run_all(rig.engine(architecture), prompts, **options))
    network = networks.network(architecture)

    def spoil(layer, inputs, output):
        if fault == "exception" and (inputs[0] == CALL).any():
            raise torch.OutOfMemoryError
        return output.masked_fill((inputs[0] == CALL)[..., None], torch.nan)

    network.model.embed_tokens.register_forward_hook(spoil)
    model = networks.Model(network)
    engine = rig.StepLoop(model, model.allocate(512, 8))
    outcomes = [rig.submit(engine, prompt, 30, **options) for prompt in prompts[:2]]
    engine.step()
    broken = rig.submit(engine, [4, CALL, 4], **options)
    broken.sequence.request_id = "the\nbroken"
    outcomes += run_all(engine, prompts[2:], **options)
    assert isinstance(broken.error, torch.OutOfMemoryError | FloatingPointError)
    assert tokens(outcomes) == expected
    assert r"the request 'the\nbroken' failed" in caplog.text


def with_room_for(engine, most, error=torch.OutOfMemoryError):
    forward = engine.model.forward

    def bounded(pieces):
        if sum(len(piece.tokens) for piece in pieces) > most:
            raise error
        return forward(pieces)

    engine.model.forward = bounded
    return engine


@pytest.mark.parametrize("drafts", [[], [1, 2, 3]])
def test_a_pass_that_is_too_large_is_not_soon_tried_again(drafts):
    prompts, options = [[n] for n in range(8)], {"stops": (), **RANDOM}
    engine = with_room_for(rig.engine(drafter=rig.Scripted(lambda _: drafts)), 6)
    found = run_all(engine, prompts, 60, **options)
    assert tokens(found) == tokens(run_all(rig.engine(), prompts, 60, **options))
    totals = engine.totals
    assert totals.steps < 170 and 0 < totals.failed_steps < 12 and totals.preemptions >= 8


def test_streams_take_turns_while_passes_are_kept_small():
    engine = with_room_for(rig.engine(), 6)
    outcomes = [rig.submit(engine, [n], 200, stops=()) for n in range(8)]
    for _ in range(40):
        engine.step()
    assert engine.scheduler.ceiling == 6 and min(len(each.tokens) for each in outcomes) > 15


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: not enough memory")]
)
def test_a_prompt_whose_chunks_are_too_large_is_read_in_smaller_ones(error):
    prompt = list(range(90)) * 3
    found = rig.generate(with_room_for(rig.engine(), 100, error), prompt)
    assert found.tokens == rig.generate(rig.engine(), prompt).tokens


def test_a_suspects_long_prompt_does_not_silence_the_others():
    engine = rig.engine(step_tokens=32)
    reading, talking = rig.submit(engine, [2] * 900, 1), rig.submit(engine, [1], 100, stops=())
    reading.sequence.suspect = talking.sequence.suspect = True
    for _ in range(20):
        engine.step()
    assert len(talking.tokens) >= 10 and 0 < reading.sequence.allocation.computed < 900


def test_masks_are_built_once_and_after_the_pass_has_been_launched(monkeypatch):
    speculator = Speculator(Guesser(rig.tokenizer()), Costs((1, 64), (1.0, 1.1)))
    engine, events = rig.engine(drafter=speculator), []
    grammar = rig.grammar(
        rig.text("ab"), rig.marker(CALL), {"type": "regex", "pattern": "[cd]{40}"}
    )
    outcome = rig.submit(engine, [1], 60, grammar)
    mask, forward = Constraint.mask, engine.model.forward
    monkeypatch.setattr(Constraint, "mask", lambda self: events.append("mask") or mask(self))
    engine.model.forward = lambda pieces: events.append(pieces[0].wanted) or forward(pieces)
    rig.drain(engine)
    passes = [each for each in events if each != "mask"]
    assert outcome.finish == "stop" and passes[0] >= 4
    assert events == [each for rows in passes for each in (rows, *["mask"] * rows)]


def test_a_broken_device_ends_the_step_loop():
    def broken(pieces):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    engine = rig.engine()
    engine.model.forward = broken
    rig.submit(engine, [1])
    with pytest.raises(RuntimeError, match="CUDA"):
        engine.step()


def test_a_drafter_that_raises_costs_only_its_drafts():
    outcome = rig.generate(rig.engine(drafter=rig.Scripted(lambda _: 1 / 0)), [1, 2], 3)
    assert outcome.tokens == rig.generate(rig.engine(), [1, 2], 3).tokens


def test_a_grammar_with_a_dead_end_fails_alone():
    engine = rig.engine()
    stuck = rig.submit(engine, [1], grammar=rig.grammar(rig.text("a~")))  # `~` has no token
    other = rig.generate(engine, [2], stops=())
    assert isinstance(stuck.error, GrammarError)
    assert other.finish == "length"


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_draft_that_overflows_fails_no_request(architecture):
    """In float16 a token that the model would never have chosen can do that."""
    prompts, options = [[1, 2, 3], [*range(20, 50)]], {"stops": (), "logit_bias": {7: -100}}
    plain = run_all(rig.engine(architecture), prompts, 12, **options)
    engine = rig.engine(architecture, rig.oracle(plain, right=lambda: 1, tail=[7]))
    engine.model.embedding.weight[7] = float("inf")
    assert tokens(run_all(engine, prompts, 12, **options)) == tokens(plain)

    failing = rig.generate(rig.engine(architecture), [1, 7], 4)
    engine.drafter = rig.oracle([failing])
    assert "not finite" in str(rig.generate(engine, [1, 7], 4).error)
