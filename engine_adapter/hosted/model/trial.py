"""Whether Triton's kernels are right on this device. They are tried at start, and never assumed.

A wrong kernel gives fluent text that is wrong, so the trial has the shapes at which paged kernels
have failed: keys that are split and keys that are not, in a small batch and in a large one.
"""

import logging
import random
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from engine_adapter.hosted.model.attention import Geometry, Memory
from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece, upload
from engine_adapter.hosted.model.layers import PORTABLE, Kernels

log = logging.getLogger("burstgate.engine")

KEYS = (100, 4000)
SEQUENCES = (2, 32)

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def triton_kernels() -> Kernels:
    from engine_adapter.hosted.model.kernels import fused, paged

    return Kernels(paged.InPlace, fused.norm, fused.rotate, fused.gate)


@cache
def choose_kernels(geometry: Geometry) -> Kernels:
    return tried(geometry) if geometry.device.type == "cuda" else PORTABLE


def tried(geometry: Geometry) -> Kernels:
    """Triton's kernels if they agree with the portable ones, and else those, with a warning."""
    try:
        kernels = triton_kernels()
        _compare_fused(kernels, geometry)
        for keys in KEYS:
            for sequences in SEQUENCES:
                _compare_attention(kernels, geometry, keys, sequences)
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
    kind, geometry = kernels.attention, memory.geometry
    slots = upload([slot for piece in pieces for slot in piece.slots()], query.device)
    tables = [upload(table, query.device) for table in kind.plan(geometry, pieces, None)]
    attention = kind(memory, pieces, slots, tables)
    return attention(0, query, entries, 2 * geometry.width**-0.5, window, sinks)


def _compare_fused(kernels: Kernels, geometry: Geometry) -> None:
    noise, count, width = _Noise(geometry), geometry.heads + geometry.key_heads, geometry.width
    wide = noise(1, 3, 2400)
    _agree("the gate", kernels.gate(wide), PORTABLE.gate(wide.float()))
    gains = noise(2400)
    expected = PORTABLE.norm(wide.float(), gains.float(), 1e-6)
    _agree("the norm", kernels.norm(wide, gains, 1e-6), expected)
    angles = noise(1, 3, width // 2).repeat(1, 1, 2)
    for each_gain in (None, noise(count, width)):
        found = noise(3, count + geometry.key_heads, width)
        expected = found.to(torch.float32, copy=True)
        for each, heads in ((kernels, found), (PORTABLE, expected)):
            each.rotate(heads[:, :count], each_gain, 1e-6, angles.cos(), angles.sin())
        _agree("the rotation", found, expected)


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
