"""A dense layer's small operations, in one launch each. `operations.py` is the reference.

Even in a CUDA graph a launch takes a few microseconds. torch's own norm takes six for one token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_adapter.hosted.model.layers.operations import Angles

_HEADS_AT_ONCE = 8
_GATES_AT_ONCE = 1024


@triton.jit
def norm_rows(
    hidden: tl.tensor,
    residual: tl.tensor,
    gains: tl.tensor,
    output: tl.tensor,
    total: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    offset = tl.program_id(0) * WIDTH + column
    gain = tl.load(gains + column, column < WIDTH, 0.0).to(tl.float32)
    values = tl.load(hidden + offset, column < WIDTH, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + offset, column < WIDTH, 0.0).to(tl.float32)
        tl.store(total + offset, values, column < WIDTH)
    scale = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
    tl.store(output + offset, values * scale * gain, column < WIDTH)


@triton.jit
def rotate_heads(
    heads: tl.tensor,
    gains: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    entries: tl.tensor,
    epsilon: tl.float32,
    STRIDE: tl.constexpr,
    ANGLE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    real = (head < HEADS + 2 * KEY_HEADS) & (column < WIDTH)
    query_or_key = real & (head < HEADS + KEY_HEADS)
    turns = query_or_key & (column < 2 * PAIRS)
    mate = tl.where(column < PAIRS, column + PAIRS, column - PAIRS)
    heads += token * STRIDE + head * WIDTH
    own = tl.load(heads + column, real, 0.0).to(tl.float32)
    other = tl.load(heads + mate, turns, 0.0).to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / WIDTH + epsilon)[:, None]
        gains += head * WIDTH
        gain = tl.load(gains + column, query_or_key, 0.0).to(tl.float32)
        own = tl.where(query_or_key, own * scale * gain, own)
        other *= scale * tl.load(gains + mate, turns, 0.0).to(tl.float32)
    if cosines is not None:
        angle = token * ANGLE_STRIDE + column % PAIRS
        cos, sin = tl.load(cosines + angle).to(tl.float32), tl.load(sines + angle).to(tl.float32)
        own = tl.where(turns, own * cos + tl.where(column < PAIRS, -other, other) * sin, own)
    tl.store(queries + (token * HEADS + head) * WIDTH + column, own, real & (head < HEADS))
    entries += (tl.load(slots + token) * 2 * KEY_HEADS + head - HEADS) * WIDTH
    tl.store(entries + column, own, real & (head >= HEADS))


@triton.jit
def gate_columns(
    wide: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    token = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wide += token * 2 * WIDTH + column
    gates = tl.load(wide, column < WIDTH, 0.0).to(tl.float32)
    values = tl.load(wide + WIDTH, column < WIDTH, 0.0).to(tl.float32)
    tl.store(output + token * WIDTH + column, gates * tl.sigmoid(gates) * values, column < WIDTH)


def norm(
    hidden: Tensor, gains: Tensor, epsilon: float, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    hidden, width = hidden.contiguous(), len(gains)
    output = torch.empty_like(hidden)
    total = hidden if residual is None else torch.empty_like(hidden)
    norm_rows[(hidden.numel() // width,)](
        *(hidden, residual, gains, output, total, epsilon),
        WIDTH=width,
        COLUMNS=triton.next_power_of_2(width),
        num_warps=8,
    )
    return output, total


def rotate(
    heads: Tensor,
    gains: Tensor | None,
    epsilon: float,
    angles: Angles | None,
    entries: Tensor,
    slots: Tensor,
) -> Tensor:
    tokens, count, width = heads.shape
    queries = heads.new_empty(tokens, count - entries.shape[1], width)
    cos, sin = angles or (None, None)
    rotate_heads[tokens, triton.cdiv(count, _HEADS_AT_ONCE)](
        *(heads, gains, cos, sin, slots, queries, entries, epsilon),
        STRIDE=heads.stride(0),
        ANGLE_STRIDE=0 if cos is None else cos.stride(0),
        HEADS=queries.shape[1],
        KEY_HEADS=entries.shape[1] // 2,
        WIDTH=width,
        PAIRS=0 if cos is None else cos.shape[1],
        ROWS=_HEADS_AT_ONCE,
        COLUMNS=triton.next_power_of_2(width),
    )
    return queries


def gate(wide: Tensor) -> Tensor:
    width = wide.shape[-1] // 2
    output = torch.empty((*wide.shape[:-1], width), dtype=wide.dtype, device=wide.device)
    gate_columns[output.numel() // width, triton.cdiv(width, _GATES_AT_ONCE)](
        wide.contiguous(), output, WIDTH=width, COLUMNS=_GATES_AT_ONCE
    )
    return output
