"""The paged model gives transformers' own logits, however its input is cut up."""

import random
import weakref

import pytest
import torch

from engine_adapter.hosted.model import gathered
from engine_adapter.hosted.model.batch import MAX_DRAFTS, Piece
from engine_adapter.hosted.model.layers import linear
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.scheduling.cache import Allocation
from tests.engine_adapter.hosted import networks


def check_parity(
    model, reference, tolerance=2e-4, lengths=(150, 41, 7), steps=12, allocate=Model.allocate
):
    """Ragged batches of prompt chunks and drafts, of which a random part is rolled back."""
    dice = random.Random(0)
    cache = allocate(model, 4096, len(lengths))
    texts = [dice.choices(range(networks.SIZE), k=length) for length in lengths]
    allocations = [Allocation() for _ in texts]
    for allocation, text in zip(allocations, texts, strict=True):
        assert cache.admit(allocation, text)

    for _ in range(steps):
        pieces, contexts = [], []
        for allocation, text in zip(allocations, texts, strict=True):
            settled = min(len(text), allocation.computed + dice.choice([3, 30, 90]))
            count = dice.choice([0, 0, 1, 5, 20]) if settled == len(text) else 0
            context = text[:settled] + dice.choices(range(networks.SIZE), k=count)
            cache.grow(allocation, len(context))
            new = context[allocation.computed :]
            pieces.append(
                Piece(
                    new,
                    allocation.computed,
                    settled,
                    allocation.blocks,
                    allocation.state_slot,
                    len(new),
                )
            )
            contexts.append(context)
        logits = model.forward(pieces).cpu().split([piece.wanted for piece in pieces])

        for index, (piece, context) in enumerate(zip(pieces, contexts, strict=True)):
            expected = reference(torch.tensor([context])).logits[0, piece.start :]
            torch.testing.assert_close(logits[index], expected, atol=tolerance, rtol=0)
            kept = dice.randint(piece.settled, piece.end)
            if piece.settled == len(texts[index]):
                texts[index] = [*context[:kept], dice.randrange(networks.SIZE)]
            cache.advance(allocations[index], texts[index], kept)


@pytest.mark.parametrize("architecture", networks.SHAPES)
def test_logits_match_transformers_through_chunks_drafts_and_rollbacks(architecture):
    check_parity(networks.model(architecture), networks.network(architecture))


def test_recurrent_layers_match_over_a_prompt_that_is_read_in_chunks():
    model, text = networks.model("qwen3_5_text"), random.Random(0).choices(range(96), k=400)
    model.allocate(512, 1)
    model.forward([Piece(text[:2], 0, 2, range(1, 30), 0, 0)])
    found = model.forward([Piece(text[2:], 2, 390, range(1, 30), 0, 398)])
    expected = networks.network("qwen3_5_text")(torch.tensor([text])).logits[0, 2:]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("window", [1, 16, 17, 128])
def test_a_window_survives_the_longest_rollback_at_every_offset_in_its_ring(window):
    model, text = networks.model("gpt_oss", sliding_window=window), [*range(96)] * 3
    expected = networks.network("gpt_oss", sliding_window=window)(torch.tensor([text])).logits[0]
    model.allocate(512, 1)
    model.forward([Piece(text[:200], 0, 200, range(1, 30), 0, 0)])
    for at in range(200, 218):
        piece = Piece([text[at], *[7] * MAX_DRAFTS], at, at + 1, range(1, 30), 0, 1 + MAX_DRAFTS)
        torch.testing.assert_close(model.forward([piece])[0], expected[at], atol=2e-4, rtol=0)


@pytest.mark.parametrize("architecture", networks.SHAPES)
def test_logits_match_with_matrices_packed_as_large_ones_are(architecture, monkeypatch):
    monkeypatch.setattr(linear, "_SMALL", 0)
    model = networks.model(architecture)
    check_parity(model, networks.network(architecture), lengths=(20, 7), steps=4)
    assert model.forward([Piece([1, 2], 0, 2, [1], 0, wanted=0)]).shape == (0, networks.SIZE)


def test_the_layers_that_are_replaced_give_their_memory_back():
    network = networks.network("qwen3")
    weight = weakref.ref(network.model.layers[0].mlp.up_proj.weight)
    networks.Model(network)
    assert weight() is None


def test_logits_match_when_a_piece_is_split_to_bound_its_mask(monkeypatch):
    monkeypatch.setattr(gathered, "_MAX_PAIRS", 500)
    check_parity(networks.model("gpt_oss"), networks.network("gpt_oss"), steps=4)


def test_what_a_block_held_before_cannot_reach_its_next_user():
    model = networks.model()
    model.allocate(64, state_slots=2)
    weights = networks.network()
    poisoned = torch.full((32,), networks.SIZE - 1)
    model.forward([Piece([1] * 32, 0, 32, [1, 2], 0, 0)])
    model.embedding.weight[-1] = torch.nan
    assert model.forward([Piece(poisoned.tolist(), 0, 32, [1, 2], 0, 1)]).isnan().all()
    logits = model.forward([Piece([3, 4], 0, 2, [1], 0, 2), Piece([5], 0, 1, [2], 1, 0)])
    expected = weights(torch.tensor([[3, 4]])).logits[0]
    torch.testing.assert_close(logits[:, :-1], expected[:, :-1], atol=1e-4, rtol=0)


def test_logits_match_when_masks_are_too_many_to_keep(monkeypatch):
    monkeypatch.setattr(gathered, "_KEPT_PAIRS", 500)
    check_parity(networks.model("gpt_oss"), networks.network("gpt_oss"), steps=4)
