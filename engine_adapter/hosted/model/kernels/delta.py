"""A recurrent layer's convolution, delta rule and gated norm. `recurrent.py` is the reference.

One program takes one head of one piece, and keeps that head's state in registers. It stores the
state when it has folded in the last committed token, and goes on through the drafts without
storing. A long piece of a prompt goes to flash-linear-attention's chunked rule instead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_adapter.hosted.model.layers.recurrent import (
    L2_EPSILON,
    DeltaWeights,
    Recurrence,
    Span,
    delta_rule,
    recur_span,
)

_SPAN = tl.constexpr(len(Span._fields))
_L2_EPSILON = tl.constexpr(L2_EPSILON)


@triton.jit
def convolve(
    rows: tl.tensor, known: tl.tensor, taps: tl.tensor, channel: tl.tensor, real: tl.tensor
) -> tl.tensor:
    wanted = known[:, None] & real[None, :]
    seen = tl.load(rows[:, None] + channel[None, :], wanted, 0.0).to(tl.float32)
    weights = tl.load(taps[:, None] + channel[None, :], wanted, 0.0).to(tl.float32)
    total = tl.sum(seen * weights, 0)
    return total * tl.sigmoid(total)


@triton.jit
def fold(
    inputs: tl.tensor,
    spans: tl.tensor,
    states: tl.tensor,
    rings: tl.tensor,
    taps: tl.tensor,
    rates: tl.tensor,
    rate_biases: tl.tensor,
    gains: tl.tensor,
    output: tl.tensor,
    epsilon: tl.float32,
    KEY_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAP_ROWS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_WIDTH + HEADS * WIDTH
    KEPT: tl.constexpr = CHANNELS + 2 * HEADS
    STRIDE: tl.constexpr = KEPT + HEADS * WIDTH
    head, span = tl.program_id(0), spans + tl.program_id(1) * _SPAN
    state_slot, first_row = tl.load(span), tl.load(span + 1)
    folded, start = tl.load(span + 2).to(tl.int32), tl.load(span + 3).to(tl.int32)
    settled, end = tl.load(span + 4).to(tl.int32), tl.load(span + 5).to(tl.int32)
    if end == 0:  # padding
        return

    row, column, tap = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, TAP_ROWS)
    real = (row < KEY_WIDTH)[:, None] & (column < WIDTH)[None, :]
    states += ((state_slot * HEADS + head) * KEY_WIDTH + row[:, None]) * WIDTH + column[None, :]
    state = tl.load(states, real & (folded > 0), 0.0)
    rings += state_slot * (DEPTH + 1) * KEPT
    taps += tap * CHANNELS
    query_channel = head // (HEADS // KEY_HEADS) * KEY_WIDTH + row
    key_channel = KEY_HEADS * KEY_WIDTH + query_channel
    value_channel = 2 * KEY_HEADS * KEY_WIDTH + head * WIDTH + column
    rate, rate_bias = tl.load(rates + head), tl.load(rate_biases + head)
    gain = tl.load(gains + column, column < WIDTH, 0.0).to(tl.float32)

    for at in range(folded, end):
        back = at - (TAPS - 1) + tap
        in_batch = inputs + (first_row + back - start) * STRIDE
        rows = tl.where(back < start, rings + back % DEPTH * KEPT, in_batch)
        known = (back >= 0) & (tap < TAPS)
        query = convolve(rows, known, taps, query_channel, row < KEY_WIDTH)
        key = convolve(rows, known, taps, key_channel, row < KEY_WIDTH)
        value = convolve(rows, known, taps, value_channel, column < WIDTH)
        own_row = first_row + at - start
        own = tl.where(at < start, rings + at % DEPTH * KEPT, inputs + own_row * STRIDE)
        strength = tl.sigmoid(tl.load(own + CHANNELS + head).to(tl.float32))
        decay = tl.load(own + CHANNELS + HEADS + head).to(tl.float32) + rate_bias
        shown = (column < WIDTH) & (at >= start)
        gate = tl.load(own + KEPT + head * WIDTH + column, shown, 0.0).to(tl.float32)

        query *= tl.rsqrt((tl.sum(query * query, 0) + _L2_EPSILON) * KEY_WIDTH)
        key *= tl.rsqrt(tl.sum(key * key, 0) + _L2_EPSILON)
        # Softplus. For a small exponential, adding one to it would round away most of its digits.
        small = tl.exp(-tl.abs(decay))
        logarithm = tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
        state *= tl.exp(rate * (tl.maximum(decay, 0.0) + logarithm))
        correction = strength * (value - tl.sum(state * key[:, None], 0))
        state += key[:, None] * correction[None, :]
        if at == settled - 1:
            tl.store(states, state, real)
        mixed = tl.sum(state * query[:, None], 0)
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 0) / WIDTH + epsilon) * gain
        mixed *= gate * tl.sigmoid(gate)
        tl.store(output + (own_row * HEADS + head) * WIDTH + column, mixed, shown)


def recur(weights: DeltaWeights, recurrence: Recurrence, layer: int, inputs: Tensor) -> Tensor:
    store = recurrence.store
    output = inputs.new_empty(len(inputs), weights.heads * weights.width)
    if spans := len(recurrence.table) // _SPAN.value:
        fold[weights.heads, spans](
            *(inputs, recurrence.table, store.states[layer], store.inputs[layer], weights.taps),
            *(weights.rates, weights.rate_biases, weights.gains, output, weights.epsilon),
            KEY_HEADS=weights.key_heads,
            KEY_WIDTH=weights.key_width,
            HEADS=weights.heads,
            WIDTH=weights.width,
            TAPS=len(weights.taps),
            DEPTH=store.depth,
            ROWS=triton.next_power_of_2(weights.key_width),
            COLUMNS=triton.next_power_of_2(weights.width),
            TAP_ROWS=triton.next_power_of_2(len(weights.taps)),
            num_warps=8,
        )
    # flash-linear-attention multiplies float32 in TF32, which has only 16-bit precision.
    rule = delta_rule if inputs.dtype == torch.float32 else chunked_rule
    for span in recurrence.long:
        output[span.rows] = recur_span(rule, weights, store, layer, span, inputs)
    return output


def chunked_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # slow to import

    output, state = chunk_gated_delta_rule(
        *(each[None] for each in (query, key, value, decay, strength)),
        initial_state=state[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output[0], state[0]
