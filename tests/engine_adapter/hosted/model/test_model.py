"""The paged model gives transformers' own logits, however its input is cut up."""

import random
import weakref

import pytest
import torch

from engine_adapter.hosted.model import attention, layers
from engine_adapter.hosted.model.batch import Piece
from engine_adapter.hosted.model.loading import ARCHITECTURES
from engine_adapter.hosted.scheduling.cache import Lease
from tests.engine_adapter.hosted import networks


def check_parity(model, reference, tolerance=2e-4, lengths=(150, 41, 7), steps=12):
    """Ragged batches of prompt chunks and drafts, of which a random part is rolled back."""
    dice = random.Random(0)
    cache = model.allocate(4096, seats=len(lengths))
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
    monkeypatch.setattr(attention, "_MAX_PAIRS", 500)
    check_parity(networks.model("gpt_oss"), networks.network("gpt_oss"), steps=4)


def test_what_a_block_held_before_cannot_reach_its_next_user():
    model = networks.model()
    model.allocate(64, seats=2)
    weights = networks.network()
    poisoned = torch.full((32,), networks.SIZE - 1)
    model.forward([Piece([1] * 32, 0, 32, [1, 2], 0, 0)])
    model._decoder.embed_tokens.weight[-1] = torch.nan
    assert model.forward([Piece(poisoned.tolist(), 0, 32, [1, 2], 0, 1)]).isnan().all()
    logits = model.forward([Piece([3, 4], 0, 2, [1], 0, 2), Piece([5], 0, 1, [2], 1, 0)])
    expected = weights(torch.tensor([[3, 4]])).logits[0]
    torch.testing.assert_close(logits[:, :-1], expected[:, :-1], atol=1e-4, rtol=0)


def documented_flash(query, keys, values, bounds, _, longest, longest_keys, **options):
    """What torch says that `varlen_attn` computes, written plainly. The kernel needs CUDA."""
    assert keys.shape[1] % 256 == 0 and query.shape[-1] % 8 == 0
    assert all(each.stride(-1) == 1 for each in (query, keys, values))
    tables = bounds, options["seqused_k"], options["block_table"]
    assert all(each.dtype == torch.int32 and each.is_contiguous() for each in tables)
    outputs, totals = [], []
    for index, length in enumerate(options["seqused_k"].tolist()):
        queries = query[bounds[index] : bounds[index + 1]]
        assert len(queries) <= longest and length <= longest_keys
        own_keys, own_values = (
            pages[options["block_table"][index]]
            .flatten(0, 1)[:length]
            .repeat_interleave(query.shape[1] // pages.shape[2], dim=1)
            for pages in (keys, values)
        )
        behind = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
        left, right = options["window_size"]
        hidden = (behind < -right) | (behind > (left if left >= 0 else length))
        scores = torch.einsum("qhd,khd->hqk", queries, own_keys) * options["scale"]
        scores = scores.float().masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(query), own_values))
        totals.append(scores.logsumexp(-1))
    return torch.cat(outputs), torch.cat(totals, dim=1)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt_oss", "deepseek_v3"])
def test_the_flash_path_asks_its_kernel_for_the_right_thing(architecture, monkeypatch):
    monkeypatch.setattr(attention.varlen, "varlen_attn", documented_flash)
    model = networks.model(architecture)
    model.flash = True
    check_parity(model, networks.network(architecture), lengths=(280, 41, 7), steps=10)


def test_the_flash_kernel_is_used_only_if_it_runs_and_agrees(monkeypatch):
    def without_window(*tensors, **options):
        return documented_flash(*tensors, **{**options, "window_size": (-1, 0)})

    def works():
        return attention.flash_works(torch.empty(2, 16), heads=4, window=12, sinks=True)

    assert not works()  # the real one refuses a CPU
    monkeypatch.setattr(attention.varlen, "varlen_attn", without_window)
    assert not works()
    monkeypatch.setattr(attention.varlen, "varlen_attn", documented_flash)
    assert works()
