"""The operations that have a portable form, which is here, and a Triton kernel for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine_adapter.hosted.model.attention import Attention
from engine_adapter.hosted.model.gathered import Gathered
from engine_adapter.hosted.model.layers.experts import Mixture, mix
from engine_adapter.hosted.model.layers.recurrent import DeltaWeights, Recurrence, recur

Angles = tuple[Tensor, Tensor]  # cosines and sines, as (tokens, pairs of dimensions that turn)


@dataclass(frozen=True, slots=True)
class Kernels:
    attention: type[Attention]
    norm: Callable[[Tensor, Tensor, float, Tensor | None], tuple[Tensor, Tensor]]
    rotate: Callable[[Tensor, Tensor | None, float, Angles | None, Tensor, Tensor], Tensor]
    gate: Callable[[Tensor], Tensor]
    mix: Callable[[Mixture, Tensor, Tensor, Tensor, Tensor], Tensor]
    recur: Callable[[DeltaWeights, Recurrence, int, Tensor], Tensor]


def _norm(
    hidden: Tensor, gains: Tensor, epsilon: float, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The RMS norm of `hidden` plus any `residual`, and that sum."""
    total = hidden if residual is None else hidden + residual
    normed = functional.rms_norm(total.to(gains.dtype), gains.shape, gains, epsilon)
    return normed.to(total.dtype), total


def _rotate(
    heads: Tensor,
    gains: Tensor | None,
    epsilon: float,
    angles: Angles | None,
    entries: Tensor,
    slots: Tensor,
) -> Tensor:
    """Give queries and keys their norm and RoPE, store the keys and values, and return the queries.

    `heads` is (tokens, heads, width): the queries, then the keys, then the values.
    """
    key_heads = entries.shape[1] // 2
    turning = heads[:, :-key_heads]
    if gains is not None:
        torch.mul(functional.rms_norm(turning, turning.shape[2:], eps=epsilon), gains, out=turning)
    if angles:
        cos, sin = (each[:, None] for each in angles)
        low, high = turning[..., : 2 * cos.shape[-1]].chunk(2, dim=-1)
        turned = torch.addcmul(high * cos, low, sin)
        low.mul_(cos).addcmul_(high, sin, value=-1)
        high.copy_(turned)
    entries.index_copy_(0, slots, heads[:, -2 * key_heads :])
    return heads[:, : -2 * key_heads]


def _gate(wide: Tensor) -> Tensor:
    gates, values = wide.chunk(2, dim=-1)
    return functional.silu(gates) * values


PORTABLE = Kernels(Gathered, _norm, _rotate, _gate, mix, recur)
