"""Sampling gives the distribution that transformers' processors define, with or without drafts."""

import math
from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from engine_adapter.hosted.model.sampler import sample
from engine_adapter.hosted.scheduling.scheduler import Work
from engine_adapter.hosted.scheduling.sequence import Sequence
from engine_adapter.protocol import Sampling
from tests.engine_adapter.hosted import networks, rig


def assert_fits(seen, expected):
    """Pearson's test at a level of about one in a million. The seeds are fixed in any case."""
    assert all(expected.get(outcome, 0) > 0 for outcome in seen), "an impossible outcome"
    total = seen.total()
    cells = [(seen[key], total * share) for key, share in expected.items() if total * share >= 5]
    if (rest := total - sum(mean for _, mean in cells)) > 1:
        cells.append((total - sum(count for count, _ in cells), rest))
    statistic = sum((count - mean) ** 2 / mean for count, mean in cells)
    spread = 2 / (9 * (freedom := len(cells) - 1))  # Wilson and Hilferty's approximation
    assert statistic < freedom * (1 - spread + 4.75 * math.sqrt(spread)) ** 3


def distribution(logits, prompt, output, sampling):
    scores = logits.clone()[None]
    for token, bias in sampling.logit_bias.items():
        scores[0, token] += bias
    context = torch.tensor([prompt + output])
    scores = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(context, scores)
    for token, count in Counter(output).items():
        scores[0, token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    scores = MinPLogitsWarper(sampling.min_p)(context, scores / sampling.temperature)
    scores = TopKLogitsWarper(sampling.top_k or len(logits))(context, scores)
    return TopPLogitsWarper(sampling.top_p)(context, scores).softmax(dim=-1)[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6},
        {"temperature": 1.7, "top_k": 5},
        {"top_k": 10**6, "top_p": 0.7},
        {"min_p": 0.01},
        {"temperature": 1.3, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
        {"repetition_penalty": 1.5, "logit_bias": {7: 5.0, 0: -1.0}},
        {"presence_penalty": 1.0, "frequency_penalty": -0.8},
    ],
    ids=str,
)
def test_each_setting_gives_its_distribution(settings):
    logits = (1.5 * torch.randn(300, generator=torch.Generator().manual_seed(0))).sort()[0].flip(0)
    prompt, output = [0, 299], [1, 1, 1, 2]
    works = []
    for seed in range(3000):
        sequence = Sequence([*prompt], 99, Sampling(seed=seed, **settings), frozenset(), print)
        sequence.tokens += output
        works.append(Work(sequence, 1, samples=True))
    seen = Counter(draw.tokens[0] for draw in sample(logits.repeat(len(works), 1), works))
    expected = distribution(logits, prompt, output, Sampling(**settings))
    assert_fits(seen, dict(enumerate(expected.tolist())))


@pytest.mark.parametrize("constrained", [False, True])
def test_speculation_keeps_the_joint_distribution_of_three_tokens(constrained):
    settings = {"temperature": 0.8, "top_k": 3, "frequency_penalty": 0.7}
    prompt, reference = [5, 6], networks.network()
    digits = rig.encode("0123456789")
    grammar = rig.grammar({"type": "regex", "pattern": "[0-9]{9}"}) if constrained else None

    expected = {(): 1.0}
    for _ in range(3):
        longer = {}
        for output, share in expected.items():
            logits = reference(torch.tensor([[*prompt, *output]])).logits[0, -1]
            if constrained:
                logits[[token not in digits for token in range(len(logits))]] = -torch.inf
            odds = distribution(logits, prompt, [*output], Sampling(**settings))
            longer |= {(*output, t): share * p for t, p in enumerate(odds.tolist()) if p > 0}
        expected = longer

    likeliest = list(max(expected, key=expected.get))
    drafter = rig.Scripted(lambda sequence: likeliest[len(sequence.tokens) - len(prompt) :])
    engine = rig.engine(drafter=drafter)
    outcomes = [
        rig.submit(engine, prompt, 3, grammar, stops=(), seed=seed, **settings)
        for seed in range(3000)
    ]
    rig.drain(engine)
    assert 0.1 < engine.totals.accepted_tokens / engine.totals.drafted_tokens < 0.9
    assert_fits(Counter(tuple(outcome.tokens) for outcome in outcomes), expected)


def test_the_draw_is_exact_across_the_runs_that_are_summed_together():
    odds = {0: 0.1, 511: 0.2, 512: 0.3, 1500: 0.15, 2049: 0.25}
    logits = torch.full((2050,), -torch.inf)
    logits[list(odds)] = torch.tensor([*odds.values()]).log()
    sequences = (Sequence([1], 9, Sampling(seed=n), frozenset(), print) for n in range(3000))
    draws = sample(logits.repeat(3000, 1), [Work(each, 1, samples=True) for each in sequences])
    assert_fits(Counter(draw.tokens[0] for draw in draws), odds)


def test_each_row_of_a_batch_gets_its_own_bias_and_counts_the_drafts_before_it():
    logits = torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
    every = {"repetition_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": 0.2}
    asked = [(every | {"logit_bias": {2: 1.0, 9: -2.0}}, [9, 5, 5]), ({}, [1]), (every, [3])]
    works, expected = [], []
    for settings, drafts in asked:
        sampling = Sampling(temperature=1, **settings)
        works.append(Work(Sequence([1, 2], 99, sampling, frozenset(), print), 1, True, drafts))
        works[-1].sequence.tokens += [3, 3]
        for at in range(len(drafts) + 1):
            output = [3, 3, *drafts[:at]]
            expected.append(distribution(logits[len(expected)], [1, 2], output, sampling))
    sample(logits, works)
    torch.testing.assert_close(logits.softmax(dim=-1), torch.stack(expected))


def test_requests_without_a_seed_differ():
    engine = rig.engine()
    first, second = (rig.generate(engine, [1], 30, stops=(), temperature=2) for _ in range(2))
    assert first.tokens != second.tokens


def test_logprobs_are_the_models_own_for_every_token_of_a_burst():
    options = {"temperature": 0.7, "seed": 1, "stops": (), "logit_bias": {9: 2.0}}
    plain = rig.generate(rig.engine(), [1, 2], 8, **options)
    engine = rig.engine(drafter=rig.oracle([plain]))
    none, bare, full = (rig.submit(engine, [1, 2], 8, logprobs=n, **options) for n in (None, 0, 3))
    rig.drain(engine)
    (burst,) = full.bursts
    reference = networks.network()(torch.tensor([plain.sequence.tokens])).logits[0, 1:-1]
    for entry, token, row in zip(
        burst.logprobs, plain.tokens, reference.log_softmax(-1), strict=True
    ):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token].item(), abs=1e-4))
        assert [other for other, _ in entry.top] == row.topk(3).indices.tolist()
    assert none.bursts[0].logprobs is None
    assert [entry.top for entry in bare.bursts[0].logprobs] == [[]] * 8
