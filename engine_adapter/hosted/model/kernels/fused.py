"""The small operations of a dense layer, in one launch each. `layers.py` has their plain forms.

Even in a CUDA graph a launch takes a few microseconds. torch's own norm takes six for one token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEADS_AT_ONCE = 8
_GATES_AT_ONCE = 1024


@triton.jit
def norm_rows(
    hidden: tl.tensor,
    gains: tl.tensor,
    output: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    offset = tl.program_id(0) * WIDTH + column
    values = tl.load(hidden + offset, column < WIDTH, 0.0).to(tl.float32)
    gain = tl.load(gains + column, column < WIDTH, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
    tl.store(output + offset, values * scale * gain, column < WIDTH)


@triton.jit
def rotate_heads(
    heads: tl.tensor,
    gains: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    epsilon: tl.float32,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    real, offset = (head < COUNT) & (column < HALF), head * 2 * HALF + column
    heads += token * STRIDE + offset
    low = tl.load(heads, real, 0.0).to(tl.float32)
    high = tl.load(heads + HALF, real, 0.0).to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= scale * tl.load(gains + offset, real, 0.0).to(tl.float32)
        high *= scale * tl.load(gains + offset + HALF, real, 0.0).to(tl.float32)
    cos = tl.load(cosines + token * 2 * HALF + column, column < HALF, 0.0).to(tl.float32)
    sin = tl.load(sines + token * 2 * HALF + column, column < HALF, 0.0).to(tl.float32)
    tl.store(heads, low * cos - high * sin, real)
    tl.store(heads + HALF, high * cos + low * sin, real)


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


def norm(hidden: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    hidden, width = hidden.contiguous(), len(gains)
    output = torch.empty_like(hidden)
    norm_rows[(hidden.numel() // width,)](
        hidden, gains, output, epsilon, width, triton.next_power_of_2(width), num_warps=8
    )
    return output


def rotate(heads: Tensor, gains: Tensor | None, epsilon: float, cos: Tensor, sin: Tensor) -> None:
    tokens, count, width = heads.shape
    rotate_heads[tokens, triton.cdiv(count, _HEADS_AT_ONCE)](
        *(heads, gains, cos.contiguous(), sin.contiguous(), epsilon),
        STRIDE=heads.stride(0),
        COUNT=count,
        HALF=width // 2,
        ROWS=_HEADS_AT_ONCE,
        COLUMNS=triton.next_power_of_2(width // 2),
    )


def gate(wide: Tensor) -> Tensor:
    width = wide.shape[-1] // 2
    output = torch.empty((*wide.shape[:-1], width), dtype=wide.dtype, device=wide.device)
    gate_columns[output.numel() // width, triton.cdiv(width, _GATES_AT_ONCE)](
        wide.contiguous(), output, WIDTH=width, COLUMNS=_GATES_AT_ONCE
    )
    return output
