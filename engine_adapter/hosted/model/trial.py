"""The trial: at start, each Triton kernel is compared with its portable form on this device.

A faulty kernel still gives fluent text. So the trial covers the shapes at which paged kernels have
been known to fail: split and unsplit keys, in small and large batches.
"""

import logging
import random
from dataclasses import replace

import torch
from torch import Tensor, nn

from engine_adapter.hosted.model.attention import Geometry, Memory
from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece, Tables
from engine_adapter.hosted.model.layers.operations import PORTABLE, Kernels
from engine_adapter.hosted.model.layers.recurrent import (
    LONGEST_SERIAL,
    DeltaWeights,
    Recurrence,
    StateStore,
)
from engine_adapter.hosted.model.layers.stand_ins import DeltaNet, Experts

log = logging.getLogger("burstgate.engine")

KEYS = (100, 4000)
SEQUENCES = (2, 32)

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def triton_kernels() -> Kernels:
    from engine_adapter.hosted.model.kernels import delta, fused, grouped, paged

    return Kernels(paged.InPlace, fused.norm, fused.rotate, fused.gate, grouped.mix, delta.recur)


@torch.inference_mode()
def checked_kernels(geometry: Geometry, network: nn.Module) -> Kernels:
    """Triton's kernels if they pass the trial, and otherwise the portable ones, with a warning.

    Experts and recurrent layers are tried with the weights of the network's first such layer.
    """
    try:
        kernels, first = triton_kernels(), {type(each): each for each in [*network.modules()][::-1]}
        _compare_fused(kernels, geometry)
        for keys in KEYS:
            for sequences in SEQUENCES:
                _compare_attention(kernels, geometry, keys, sequences)
        for layer in first.values():
            if isinstance(layer, Experts):
                _compare_experts(kernels, geometry, layer)
            elif isinstance(layer, DeltaNet):
                _compare_recurrence(kernels, geometry, layer.weights)
    except Exception as error:
        log.warning(
            "The Triton kernels failed their trial (%s). So each step copies all the keys and "
            "values that it reads, with no CUDA graph, which is several times slower and worst "
            "for long contexts. Triton needs a C compiler. Without it, use --engine vllm.",
            str(error).strip().rpartition("\n")[2] or type(error).__name__,
        )
        return PORTABLE
    return kernels


def _compare_attention(kernels: Kernels, geometry: Geometry, keys: int, sequences: int) -> None:
    """Sequences of up to `keys` tokens, which start with the same blocks in different orders."""
    dice, noise = random.Random(keys + sequences), _Noise(geometry)
    common, own = keys // BLOCK_SIZE, 6
    memory = Memory(geometry, [0], common + own * sequences)
    memory.blocks[:, 1:] = noise(*memory.blocks[:, 1:].shape)
    exact = Memory(replace(geometry, dtype=torch.float32), [0], common + own * sequences)
    sinks = noise(geometry.heads) + 4 if geometry.sinks else None
    for counts in ([1] * sequences, [70, *dice.choices([1, 1, 3, 17], k=sequences - 1)]):
        pieces = []
        for index, count in enumerate(counts):
            start = keys if index % 2 else dice.randrange(keys)
            first = 1 + common + own * index
            blocks = dice.sample(range(1, common + 1), start // BLOCK_SIZE)
            blocks += range(first, first + own)
            pieces.append(Piece([0] * count, start, start, blocks, 0, 0))
        query = noise(sum(counts), geometry.heads, geometry.width)
        entries = noise(sum(counts), 2 * geometry.key_heads, geometry.width)
        for window in {None, geometry.window}:
            exact.blocks.copy_(memory.blocks)
            _agree(
                f"attention over {sequences} sequences of {keys} keys",
                attend(kernels, memory, pieces, query, entries, window, sinks),
                attend(PORTABLE, exact, pieces, query.float(), entries.float(), window, sinks),
            )


def attend(
    kernels: Kernels,
    memory: Memory,
    pieces: list[Piece],
    query: Tensor,
    entries: Tensor,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """One layer's attention, with no model around it."""
    attention = kernels.attention(memory, pieces, Tables(query.device))
    attention.entries(0).index_copy_(0, attention.slots, entries)
    return attention(0, query, 2 * memory.geometry.width**-0.5, window, sinks)


def _compare_fused(kernels: Kernels, geometry: Geometry) -> None:
    noise, count, width = _Noise(geometry), geometry.heads + geometry.key_heads, geometry.width
    wide, gains = noise(1, 3, 2400), noise(2400)
    _agree("the gate", kernels.gate(wide), PORTABLE.gate(wide.float()))
    for residual in (None, noise(1, 3, 2400)):
        exact = PORTABLE.norm(wide.float(), gains.float(), 1e-6, residual)
        _agree("the norm", torch.cat(kernels.norm(wide, gains, 1e-6, residual)), torch.cat(exact))

    heads, results = noise(3, count + geometry.key_heads, width), list[Tensor]()
    slots = torch.arange(3, device=geometry.device).flip(0)
    for each_gain, pairs in ((None, width // 2), (noise(count, width), width // 8)):
        angles = noise(3, pairs)
        for each, own in ((kernels, heads), (PORTABLE, heads.to(torch.float32, copy=True))):
            entries = own.new_empty(3, 2 * geometry.key_heads, width)
            query = each.rotate(own, each_gain, 1e-6, (angles.cos(), angles.sin()), entries, slots)
            results.append(torch.cat((query, entries), dim=1))
        _agree("the rotation", *results[-2:])


def _compare_experts(kernels: Kernels, geometry: Geometry, layer: Experts) -> None:
    """Test a step for each tile size. The last row of each step is padding."""
    noise, mixture = _Noise(geometry), layer.mixture
    experts, width, _ = mixture.narrow.shape
    for count in (3, 17 * experts // mixture.top + 1):
        hidden, residual = noise(count, width), noise(count, width) / 1000
        scores, slots = layer.scores(hidden), torch.arange(count, device=geometry.device).flip(0)
        _agree(
            f"the experts' output for {count} tokens",
            kernels.mix(mixture, hidden, scores, slots, residual),
            PORTABLE.mix(mixture, hidden.float(), scores, slots, residual.float()),
        )


def _compare_recurrence(kernels: Kernels, geometry: Geometry, weights: DeltaWeights) -> None:
    """A long prompt and a short one, then drafts, and then a step that accepts some of those."""
    noise, long = _Noise(geometry), LONGEST_SERIAL + 9
    exact = replace(weights, taps=weights.taps.float())
    stores = [StateStore({0: each}, 2, geometry.device) for each in (weights, exact)]
    for spans in (  # each piece's start, first draft and end
        [(0, long, long), (0, 2, 2)],
        [(long, long + 1, long + 4), (2, 3, 8)],
        [(long + 1, long + 2, long + 2), (6, 7, 9)],
    ):
        pieces = [
            Piece([0] * (end - start), start, settled, [], state_slot, 0)
            for state_slot, (start, settled, end) in enumerate(spans)
        ]
        count = sum(len(piece.tokens) for piece in pieces)
        inputs = noise(count, weights.kept_width + weights.heads * weights.width)
        tested, plain = (Recurrence(each, pieces, Tables(geometry.device)) for each in stores)
        found = kernels.recur(weights, tested, 0, inputs)
        expected = PORTABLE.recur(exact, plain, 0, inputs.float())
        tested.keep(0, inputs)
        plain.keep(0, inputs.float())
        # A long piece's queries and keys are rounded to 16 bits. The norm magnifies that for a
        # token whose output is near zero, so such a step is compared as a whole.
        if tested.long:
            found, expected = found.flatten(), expected.flatten()
        _agree("the delta rule", found, expected)


def _agree(what: str, found: Tensor, expected: Tensor) -> None:
    """Row by row, so that one wrong head of one token cannot hide among many right ones."""
    error = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    if not (worst := error.max().item()) <= _TOLERANCE[found.dtype]:
        raise ArithmeticError(f"{what} is off by {worst:.2g} of its size")


class _Noise:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._generator = torch.Generator(geometry.device).manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        dtype, device = self._geometry.dtype, self._geometry.device
        return torch.randn(shape, generator=self._generator, dtype=dtype, device=device)
