"""Faster stand-ins for some of transformers' layers. They compute the same function.

A step of a few tokens is bound by reading weights and by the count of calls, so projections of one
input become one matrix, and a chain of small operations becomes fewer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from engine_adapter.hosted.model.attention import Attention
from engine_adapter.hosted.model.gathered import Gathered

# These share Llama's layers. Qwen3.5's norms multiply by one plus their weight, so it does not.
_PLAIN = ("Llama", "Qwen2", "Qwen3", "Qwen3Moe")
_SMALL = 1 << 16  # weights in a matrix that is not worth packing
_PACKED_FOR_ROWS = 16


@dataclass(frozen=True, slots=True)
class Kernels:
    """The operations that have a portable form, and one for a GPU."""

    attention: type[Attention]
    norm: Callable[[Tensor, Tensor, float], Tensor]
    rotate: Callable[[Tensor, Tensor | None, float, Tensor, Tensor], None]
    gate: Callable[[Tensor], Tensor]


def _norm(hidden: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(hidden, gains.shape, gains, epsilon)


def _rotate(heads: Tensor, gains: Tensor | None, epsilon: float, cos: Tensor, sin: Tensor) -> None:
    """Normalise (tokens, heads, width) if there are gains, and apply RoPE, in place."""
    count, _, width = heads.shape
    source = heads if gains is None else functional.rms_norm(heads, (width,), eps=epsilon) * gains
    low, high = source.chunk(2, dim=-1)
    turned = torch.cat((-high, low), dim=-1)
    torch.addcmul(source * cos.view(count, 1, width), turned, sin.view(count, 1, width), out=heads)


def _gate(wide: Tensor) -> Tensor:
    gates, values = wide.chunk(2, dim=-1)
    return functional.silu(gates) * values


PORTABLE = Kernels(Gathered, _norm, _rotate, _gate)


def streamline(parent: nn.Module, kernels: Kernels) -> None:
    """Replace layers one at a time, so that no more than one is ever in memory twice."""
    for name, child in parent.named_children():
        if (replacement := _stand_in(child, kernels)) is None:
            streamline(child, kernels)
        else:
            setattr(parent, name, replacement)


def _stand_in(layer: Any, kernels: Kernels) -> nn.Module | None:
    def plain(kind: str) -> bool:
        return type(layer).__name__ in (family + kind for family in _PLAIN)

    if type(layer) is nn.Linear:
        return _Linear(layer)
    if plain("RMSNorm"):
        return _Norm(layer, kernels)
    if plain("MLP") and layer.config.hidden_act == "silu":
        return _Mlp(layer, kernels)
    return _SelfAttention(layer, kernels) if plain("Attention") else None


class _Linear(nn.Module):
    """One or more projections of the same input, with their outputs side by side.

    On an x86 CPU, oneDNN multiplies a packed matrix by a few rows for little more than the price
    of one. The default BLAS does not, and that price decides whether drafts pay.
    """

    def __init__(self, *parts: nn.Linear) -> None:
        super().__init__()
        self.weight = _joined([part.weight for part in parts])
        self.bias = None if parts[0].bias is None else _joined([part.bias for part in parts])
        if _worth_packing(self.weight):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, _PACKED_FOR_ROWS)

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.weight.is_mkldnn:
            return functional.linear(hidden, self.weight, self.bias)
        if not hidden.numel():  # a step may want no logits
            return hidden.new_empty((*hidden.shape[:-1], len(self.weight)))
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            hidden, self.weight, self.bias, "none", [], ""
        )
        return output


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts[1:] else parts[0].detach()


def _worth_packing(weight: Tensor) -> bool:
    # Only torch's compiler exposes packing, so a release without its operators gets the BLAS.
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() > _SMALL
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


class _Norm(nn.Module):
    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        self.norm = kernels.norm
        self.weight: Tensor = layer.weight.detach()
        self.epsilon: float = layer.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden, self.weight, self.epsilon)


class _Mlp(nn.Module):
    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        self.widen = _Linear(layer.gate_proj, layer.up_proj)
        self.narrow = _Linear(layer.down_proj)
        self.gate = kernels.gate

    def forward(self, hidden: Tensor) -> Tensor:
        return self.narrow.forward(self.gate(self.widen.forward(hidden)))


class _SelfAttention(nn.Module):
    """Queries and keys are normalised and rotated together, as so many heads."""

    def __init__(self, layer: Any, kernels: Kernels) -> None:
        super().__init__()
        self.rotate = kernels.rotate
        self.epsilon: float = layer.config.rms_norm_eps
        self.index: int = layer.layer_idx
        self.width: int = layer.head_dim
        self.scale: float = layer.scaling
        self.window: int | None = getattr(layer, "sliding_window", None)
        self.heads: int = layer.config.num_attention_heads
        self.key_heads: int = layer.config.num_key_value_heads
        self.project = _Linear(layer.q_proj, layer.k_proj, layer.v_proj)
        self.merge = _Linear(layer.o_proj)
        self.gains: Tensor | None = None
        if hasattr(layer, "q_norm"):
            gains = [layer.q_norm.weight] * self.heads + [layer.k_norm.weight] * self.key_heads
            self.gains = torch.stack(gains)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention: Attention,
        **_: object,
    ) -> tuple[Tensor, None]:
        count, turning = hidden_states.shape[1], self.heads + self.key_heads
        heads = self.project.forward(hidden_states).view(count, -1, self.width)
        self.rotate(heads[:, :turning], self.gains, self.epsilon, *position_embeddings)
        query, entries = heads[:, : self.heads], heads[:, self.heads :]
        output = attention(self.index, query, entries, self.scale, self.window, None)
        return self.merge.forward(output.reshape(1, count, -1)), None
