"""A mixture of experts in four launches, for any number of tokens. `experts.py` is the reference.

A *choice* is one token's use of one expert, and is numbered `token * top + rank`. `route` lists
each expert's choices, `project` multiplies them by its matrices a tile at a time, and `combine`
adds up each token's. The grids depend on the number of tokens alone, so a CUDA graph can replay
them, and no two programs write to one place, so a result never varies.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_adapter.hosted.model.layers.experts import PACKED_RUN, Mixture, Mxfp4

_COLUMNS_AT_ONCE = 512
_SCORES_AT_ONCE = 4096


@triton.jit(do_not_specialize=["tokens"])
def route(
    scores: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    tokens: tl.int32,
    EXPERTS: tl.constexpr,
    TOP: tl.constexpr,
    SOFTMAX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert, column = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    count = 0
    for first in range(0, tokens, ROWS):
        token = first + tl.arange(0, ROWS)
        real = (token < tokens)[:, None] & (column < EXPERTS)
        each = tl.load(scores + token[:, None] * EXPERTS + column, real, 0.0).to(tl.float32)
        # With a NaN among them, a token would choose more experts than the next grid has room for.
        each = tl.where((each == each) & (column < EXPERTS), each, -float("inf"))
        own = tl.max(tl.where(column == expert, each, -float("inf")), 1)
        ahead = (each > own[:, None]) | ((each == own[:, None]) & (column < expert))
        rank = tl.sum(ahead.to(tl.int32), 1)
        chosen = (rank < TOP) & (tl.load(slots + token, token < tokens, 0) != 0)
        if SOFTMAX:
            best = tl.max(each, 1)
            own = tl.exp(own - best) / tl.sum(tl.exp(each - best[:, None]), 1)
        place = count + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(choices + expert * tokens + place, token * TOP + rank, chosen)
        tl.store(weights + token * TOP + rank, own, chosen)
        count += tl.sum(chosen.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def unpack(
    words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, WARPS: tl.constexpr
) -> tl.tensor:
    """(outputs, 16) words of MXFP4 and a word of scales for each row, to (outputs, 128) weights."""
    # A code's three magnitude bits become a bfloat16's lowest two exponent bits and highest
    # fraction bit, and its sign bit that float's sign. One product moves both, for two codes at
    # once.
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    pairs = ((pairs & 0x000F000F) * 0x1040) & 0x81C081C0
    exponents = ((scales >> (tl.arange(0, 16) % 4 * 8)[None, :]) & 255)[:, :, None, None]
    if tl.bfloat16 == DTYPE:
        low, high = tl.inline_asm_elementwise(
            "{.reg .b32 both, zeros; mov.b32 zeros, 0x80008000;"
            "fma.rn.bf16x2 both, $2, $3, zeros; mov.b32 {$0, $1}, both;}",
            "=h,=h,r,r",
            [pairs, exponents * 0x00800080],
            dtype=(tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    else:
        scale = (exponents << 23).to(tl.float32, bitcast=True)
        low = ((pairs << 16).to(tl.float32, bitcast=True) * scale).to(DTYPE)
        high = ((pairs >> 16 << 16).to(tl.float32, bitcast=True) * scale).to(DTYPE)
    # This order is a tensor core's own, so no weight leaves the thread that loaded it.
    OUTPUTS: tl.constexpr = words.shape[0]
    loaded = tl.join(low, high).reshape(OUTPUTS // (16 * WARPS), 2, WARPS, 8, 4, 16, 2)
    return loaded.permute(0, 2, 1, 3, 5, 4, 6).reshape(OUTPUTS, 128)


@triton.jit(do_not_specialize=["tokens"])
def project(
    inputs: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    output: tl.tensor,
    tokens: tl.int32,
    gain: tl.float32,
    steepness: tl.float32,
    limit: tl.float32,
    shift: tl.float32,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,
    SHARING: tl.constexpr,  # how many choices read one row of the inputs
    GATED: tl.constexpr,
    HALVES: tl.constexpr,  # whether all gates come before all values, and do not alternate
    COUNTS: tl.constexpr,
    TILE_CHOICES: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    # Tiles are numbered through all the experts in turn.
    each = tl.arange(0, COUNTS)
    tiles = tl.cdiv(tl.load(counts + each, each < EXPERTS, 0), TILE_CHOICES)
    passed = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(passed.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    tile = tl.program_id(1) - tl.sum(tl.where(passed, tiles, 0), 0)
    place = tile * TILE_CHOICES + tl.arange(0, TILE_CHOICES)
    real = place < tl.load(counts + expert)
    choice = tl.load(choices + expert * tokens + place, real, 0)
    inputs += (choice // SHARING * WIDTH)[None, :]

    first, row = tl.program_id(0) * TILE_OUTPUTS, tl.arange(0, TILE_OUTPUTS)
    if scales is not None:  # the inverse of the order that `unpack` puts rows in
        within = row % (16 * WARPS)
        row += within // 8 % WARPS * 16 + within // (8 * WARPS) * 8 + within % 8 - within
    row = (first + row) % OUTPUTS
    if HALVES:
        row = row // 2 + row % 2 * (OUTPUTS // 2)
    matrices += expert.to(tl.int64) * STRIDES[0] + (row * STRIDES[1])[:, None]

    # The weights are the left operand, which Hopper takes from registers and 64 rows at a time.
    total = tl.zeros([TILE_OUTPUTS, TILE_CHOICES], tl.float32)
    for run in range(tl.cdiv(WIDTH, TILE_WIDTH)):
        column = run * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
        values = tl.load(inputs + column[:, None], (column < WIDTH)[:, None] & real[None, :], 0.0)
        if scales is None:
            matrix = tl.load(matrices + column[None, :] * STRIDES[2], (column < WIDTH)[None, :], 0)
        else:
            word = tl.arange(0, 16)[None, :]
            scale = (expert * tl.cdiv(WIDTH, TILE_WIDTH) + run) * OUTPUTS + row[:, None]
            matrix = unpack(
                tl.load(matrices + run * 16 + word).to(tl.uint32, bitcast=True),
                tl.load(scales + scale).to(tl.uint32, bitcast=True),
                values.dtype,
                WARPS,
            )
        total = tl.dot(matrix, values, total, input_precision="ieee")

    result, column = tl.trans(total) * gain, first + tl.arange(0, TILE_OUTPUTS)
    if biases is not None:
        result += tl.load(biases + expert * OUTPUTS + column % OUTPUTS).to(tl.float32)[None, :]
    if GATED:
        gates, gated = result.reshape(TILE_CHOICES, TILE_OUTPUTS // 2, 2).split()
        gates, gated = tl.minimum(gates, limit), tl.maximum(tl.minimum(gated, limit), -limit)
        result = (gated + shift) * gates * tl.sigmoid(gates * steepness)
        column = first // 2 + tl.arange(0, TILE_OUTPUTS // 2)
    KEPT: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    output += choice[:, None] * KEPT + column[None, :]
    tl.store(output, result, real[:, None] & (column < KEPT)[None, :])


@triton.jit
def combine(
    parts: tl.tensor,
    weights: tl.tensor,
    slots: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    WIDTH: tl.constexpr,
    TOP: tl.constexpr,
    NORMALISE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mixed, total = tl.zeros([COLUMNS], tl.float32), 0.0
    for rank in tl.static_range(TOP):
        weight = tl.load(weights + token * TOP + rank)
        part = tl.load(parts + (token * TOP + rank) * WIDTH + column, column < WIDTH)
        mixed += weight * part.to(tl.float32)
        total += weight
    if NORMALISE:
        mixed /= total
    mixed = tl.where(tl.load(slots + token) != 0, mixed, 0.0)  # nothing wrote a padded row's parts
    mixed += tl.load(residual + token * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(output + token * WIDTH + column, mixed, column < WIDTH)


@dataclass(frozen=True, slots=True)
class Tile:
    """What one program of `project` multiplies, and how it is run."""

    choices: int
    outputs: int
    width: int  # in one iteration of the loop
    warps: int
    stages: int


def tile_for(mixture: Mixture, tokens: int, dtype: torch.dtype) -> Tile:
    """The best of a sweep on Hopper, among tiles that fit small cards' 99 KiB of shared memory."""
    few = tokens * mixture.top <= 16 * mixture.widen.shape[0]
    if isinstance(mixture.widen, Mxfp4):
        return Tile(16, 64, PACKED_RUN, 4, 4) if few else Tile(64, 128, PACKED_RUN, 4, 3)
    width = 128 // dtype.itemsize
    return Tile(16, 128, width, 4, 5) if few else Tile(64, 128, width, 4, 4)


def mix(
    mixture: Mixture, hidden: Tensor, scores: Tensor, slots: Tensor, residual: Tensor
) -> Tensor:
    (tokens, experts), width, top = scores.shape, hidden.shape[1], mixture.top
    counts = scores.new_empty(experts, dtype=torch.int32)
    choices = counts.new_empty(experts, tokens)
    weights = scores.new_empty(tokens * top, dtype=torch.float32)
    columns, tile = triton.next_power_of_2(experts), tile_for(mixture, tokens, hidden.dtype)
    route[(experts,)](
        *(scores, slots, counts, choices, weights, tokens),
        EXPERTS=experts,
        TOP=top,
        SOFTMAX=mixture.softmax,
        ROWS=8 if tile.choices == 16 else max(_SCORES_AT_ONCE // columns, 8),
        COLUMNS=columns,
    )

    def projected(inputs: Tensor, matrices: Tensor | Mxfp4, biases: Tensor | None) -> Tensor:
        gated, outputs = matrices is mixture.widen, matrices.shape[1]
        output = inputs.new_empty(tokens * top, outputs // 2 if gated else outputs)
        stored, scales, gain = (
            (matrices.words, matrices.scales, matrices.gain)
            if isinstance(matrices, Mxfp4)
            else (matrices, None, 1.0)
        )
        # Each expert's last tile may be nearly empty.
        tiles = min(tokens * top, tokens * top // tile.choices + experts)
        project[triton.cdiv(outputs, tile.outputs), tiles](
            *(inputs, stored, scales, biases, counts, choices, output, tokens, gain),
            *(mixture.steepness, mixture.limit, mixture.shift),
            EXPERTS=experts,
            OUTPUTS=outputs,
            WIDTH=inputs.shape[1],
            STRIDES=stored.stride(),
            SHARING=top if gated else 1,
            GATED=gated,
            HALVES=gated and not mixture.interleaved,
            COUNTS=columns,
            TILE_CHOICES=tile.choices,
            TILE_OUTPUTS=tile.outputs,
            TILE_WIDTH=tile.width,
            WARPS=tile.warps,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return output

    inner = projected(hidden, mixture.widen, mixture.widen_bias)
    parts = projected(inner, mixture.narrow, mixture.narrow_bias)
    output = torch.empty_like(residual)
    combine[tokens, triton.cdiv(width, _COLUMNS_AT_ONCE)](
        *(parts, weights, slots, residual, output),
        WIDTH=width,
        TOP=top,
        NORMALISE=mixture.normalise,
        COLUMNS=_COLUMNS_AT_ONCE,
    )
    return output
