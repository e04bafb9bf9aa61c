"""The paged model gives transformers' own logits, however its input is cut up."""

import random
import weakref

import pytest
import torch

from engine_adapter.hosted.model import gathered, layers
from engine_adapter.hosted.model.batch import Piece
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.scheduling.cache import Lease
from engine_adapter.hosted.support import ARCHITECTURES
from tests.engine_adapter.hosted import networks


def check_parity(
    model, reference, tolerance=2e-4, lengths=(150, 41, 7), steps=12, allocate=Model.allocate
):
    """Ragged batches of prompt chunks and drafts, of which a random part is rolled back."""
    dice = random.Random(0)
    cache = allocate(model, 4096, len(lengths))
    texts = [dice.choices(range(networks.SIZE), k=length) for length in lengths]
    leases = [Lease() for _ in texts]
    for lease, text in zip(leases, texts, strict=True):
        assert cache.admit(lease, text)

    for _ in range(steps):
        pieces, contexts = [], []
        for lease, text in zip(leases, texts, strict=True):
            settled = min(len(text), lease.computed + dice.choice([3, 30, 90]))
            count = dice.choice([0, 0, 1, 5, 20]) if settled == len(text) else 0
            context = text[:settled] + dice.choices(range(networks.SIZE), k=count)
            cache.grow(lease, len(context))
            new = context[lease.computed :]
            pieces.append(Piece(new, lease.computed, settled, lease.blocks, lease.seat, len(new)))
            contexts.append(context)
        logits = model.forward(pieces).cpu().split([piece.wanted for piece in pieces])

        for index, (piece, context) in enumerate(zip(pieces, contexts, strict=True)):
            expected = reference(torch.tensor([context])).logits[0, piece.start :]
            torch.testing.assert_close(logits[index], expected, atol=tolerance, rtol=0)
            kept = dice.randint(piece.settled, piece.end)
            if piece.settled == len(texts[index]):
                texts[index] = [*context[:kept], dice.randrange(networks.SIZE)]
            cache.advance(leases[index], texts[index], kept)


@pytest.mark.parametrize("architecture", networks.SHAPES)
def test_logits_match_transformers_through_chunks_drafts_and_rollbacks(architecture):
    check_parity(networks.model(architecture), networks.network(architecture))


def test_every_architecture_that_the_engine_accepts_has_that_test():
    wrappers = {name.removesuffix("_text") for name in networks.SHAPES}
    assert {*networks.SHAPES, *wrappers} == ARCHITECTURES


@pytest.mark.parametrize("architecture", networks.SHAPES)
def test_logits_match_with_matrices_packed_as_large_ones_are(architecture, monkeypatch):
    monkeypatch.setattr(layers, "_SMALL", 0)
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
    model.allocate(64, seats=2)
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


def test_a_recurrent_layer_pads_no_decode_to_the_length_of_another_piece():
    model = networks.model("qwen3_5_text")
    model.allocate(1024, seats=34)
    decodes = [Piece([1], 0, 1, [1 + seat], seat, 1) for seat in range(32)]
    drafting, reading = Piece([1] * 3, 0, 1, [33], 32, 3), Piece([1] * 64, 0, 64, [34] * 4, 33, 1)
    groups = model.prepare([*decodes, drafting, reading]).extras["recurrence"].groups
    assert sum(group.real.numel() for group in groups) == 32 + 3 + 64
