"""Faster stand-ins for the layers of the best-known families. They compute the same function.

A step of a few tokens is bound by reading weights and by the count of calls, so projections of one
input become one matrix, and a chain of small operations becomes one kernel. Any other family keeps
transformers' own layers, and only its projections are replaced.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from engine_adapter.hosted.model.layers.experts import Mixture, Mxfp4
from engine_adapter.hosted.model.layers.inputs import Batch
from engine_adapter.hosted.model.layers.linear import Linear
from engine_adapter.hosted.model.layers.operations import PORTABLE, Kernels
from engine_adapter.hosted.model.layers.recurrent import DeltaWeights

_Rotation = tuple[Tensor, Tensor] | None  # transformers' cosines and sines


def streamline(parent: nn.Module) -> None:
    """Replace layers one at a time, so that no more than one is ever in memory twice."""
    for name, child in parent.named_children():
        if kind := stand_in_for(child):
            setattr(parent, name, kind(child))
        else:
            streamline(child)


def equip(network: nn.Module, kernels: Kernels, int8: bool = False) -> None:
    """Give a streamlined network its kernels, and pack its matrices."""
    for layer in network.modules():
        if isinstance(layer, StandIn):
            layer.kernels = kernels
        elif isinstance(layer, Linear):
            layer.pack(int8)


class StandIn(nn.Module):
    kernels = PORTABLE


class _Norm(StandIn):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight = _gains(layer)
        self.epsilon: float = layer.eps if hasattr(layer, "eps") else layer.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return self.of_sum(hidden, None)[0]

    def of_sum(self, hidden: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.kernels.norm(hidden, self.weight, self.epsilon, residual)


def _gains(norm: Any) -> Tensor:
    """Qwen3.5's norms multiply by one plus their weight, which 16 bits would round."""
    weight: Tensor = norm.weight.detach()
    return 1 + weight.float() if type(norm).__name__.startswith("Qwen3_5") else weight


class _Mlp(StandIn):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        if hasattr(layer, "input_linear"):
            self.widen, self.narrow = Linear.of(layer.input_linear), Linear.of(layer.output_linear)
        else:
            self.widen = Linear.of(layer.gate_proj, layer.up_proj)
            self.narrow = Linear.of(layer.down_proj)

    def forward(self, hidden: Tensor, residual: Tensor | None = None, **_: object) -> Tensor:
        return self.narrow.added_to(residual, self.kernels.gate(self.widen.forward(hidden)))


class Experts(StandIn):
    """A router and its experts, with the shared expert that Qwen3.5 and DeepSeek also have."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.router: Any = block.router if hasattr(block, "router") else block.gate
        self.mixture = _mixture(block.experts, self.router)
        shared = getattr(block, "shared_expert", None) or getattr(block, "shared_experts", None)
        self.shared = _Mlp(shared) if shared else None
        self.shared_gate: nn.Module | None = getattr(block, "shared_expert_gate", None)

    def forward(self, hidden: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        if self.shared and self.shared_gate:
            residual = residual.addcmul_(self.shared_gate(hidden).sigmoid(), self.shared(hidden))
        elif self.shared:
            residual = self.shared(hidden, residual)
        scores = self.scores(hidden[0])
        return self.kernels.mix(self.mixture, hidden[0], scores, batch.slots, residual[0])[None]

    def scores(self, hidden: Tensor) -> Tensor:
        if self.mixture.softmax:
            return functional.linear(hidden, self.router.weight, getattr(self.router, "bias", None))
        logits, weights, chosen = self.router(hidden)
        scores: Tensor = torch.full_like(logits, -torch.inf).scatter_(1, chosen, weights)
        return scores


def _mixture(experts: Any, router: Any) -> Mixture:
    if hasattr(experts, "gate_up_proj_blocks"):
        widen: Tensor | Mxfp4 = Mxfp4(experts.gate_up_proj_blocks, experts.gate_up_proj_scales)
        narrow: Tensor | Mxfp4 = Mxfp4(experts.down_proj_blocks, experts.down_proj_scales)
    else:
        plain = (each.detach() for each in (experts.gate_up_proj, experts.down_proj))
        widen, narrow = (each.mT if experts.is_transposed else each for each in plain)
    mixture = Mixture(router.top_k, widen, narrow)
    if hasattr(router, "e_score_correction_bias"):  # DeepSeek's router chooses and weighs by itself
        return replace(mixture, softmax=False, normalise=False)
    if not hasattr(experts, "limit"):
        return replace(mixture, normalise=getattr(router, "norm_topk_prob", True))
    return replace(
        mixture,
        widen_bias=experts.gate_up_proj_bias.detach(),
        narrow_bias=experts.down_proj_bias.detach(),
        interleaved=True,
        steepness=experts.alpha,
        limit=experts.limit,
        shift=1.0,
    )


class _SelfAttention(StandIn):
    """Attention with one fused projection, and one kernel for the norms and RoPE."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        config = layer.config
        self.epsilon: float = config.rms_norm_eps
        self.index: int = layer.layer_idx
        self.width: int = layer.head_dim
        self.scale: float = layer.scaling
        self.sinks: Tensor | None = layer.sinks.detach() if hasattr(layer, "sinks") else None
        self.rotates = bool(getattr(layer, "use_rope", True))
        self.repeats_angles = not hasattr(layer, "sinks")  # all but gpt-oss repeat each angle
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        self.heads: int = heads + 2 * key_heads

        def reordered(name: str) -> list[Any]:
            """The q, k and v weights or biases. Qwen3.5's output gates move from q to the end."""
            query, *rest = (getattr(getattr(layer, f"{each}_proj"), name) for each in "qkv")
            if query is None:
                return []
            query, *gates = query.unflatten(0, (heads, -1, self.width)).unbind(dim=1)
            return [query.flatten(0, 1), *rest, *(each.flatten(0, 1) for each in gates)]

        self.project = Linear(reordered("weight"), reordered("bias"))
        self.merge = Linear.of(layer.o_proj)
        self.gains: Tensor | None = None
        if hasattr(layer, "q_norm"):
            gains = [_gains(layer.q_norm)] * heads + [_gains(layer.k_norm)] * key_heads
            self.gains = torch.stack(gains)

    def forward(
        self, hidden_states: Tensor, position_embeddings: _Rotation, batch: Batch, **_: object
    ) -> tuple[Tensor, None]:
        count, attention = hidden_states.shape[1], batch.attention[self.index]
        heads = self.project.forward(hidden_states).view(count, -1, self.width)
        angles = None
        if position_embeddings and self.rotates:
            cos, sin = position_embeddings
            pairs = cos.shape[-1] // (1 + self.repeats_angles)
            angles = cos[0, :, :pairs], sin[0, :, :pairs]
        query = self.kernels.rotate(
            *(heads[:, : self.heads], self.gains, self.epsilon, angles),
            *(attention.entries(self.index), attention.slots),
        )
        output = attention(self.index, query, self.scale, batch.windows[self.index], self.sinks)
        if heads.shape[1] > self.heads:
            output = output * heads[:, self.heads :].sigmoid()
        return self.merge.forward(output.reshape(1, count, -1)), None


class DeltaNet(StandIn):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.index: int = layer.layer_idx
        self.weights = DeltaWeights.of(layer)
        parts = layer.in_proj_qkv, layer.in_proj_b, layer.in_proj_a, layer.in_proj_z
        self.project, self.merge = Linear.of(*parts), Linear.of(layer.out_proj)

    def forward(self, hidden_states: Tensor, batch: Batch, **_: object) -> tuple[Tensor, None]:
        assert batch.recurrence
        inputs = self.project.forward(hidden_states[0])
        output = self.kernels.recur(self.weights, batch.recurrence, self.index, inputs)
        batch.recurrence.keep(self.index, inputs)
        return self.merge.forward(output[None]), None


class _DecoderLayer(nn.Module):
    """A decoder layer whose residual additions are fused into the neighbouring kernels."""

    input_layernorm: _Norm
    post_attention_layernorm: _Norm

    def __init__(self, layer: Any) -> None:
        super().__init__()
        streamline(layer)
        for name, child in layer.named_children():
            self.add_module("self_attn" if name == "linear_attn" else name, child)

    def forward(
        self, hidden_states: Tensor, position_embeddings: _Rotation, batch: Batch, **_: object
    ) -> Tensor:
        parts: Any = self
        mixed = parts.self_attn.forward(
            self.input_layernorm.forward(hidden_states),
            position_embeddings=position_embeddings,
            attention_mask=None,
            batch=batch,
        )[0]
        normed, hidden = self.post_attention_layernorm.of_sum(mixed, hidden_states)
        output: Tensor = parts.mlp.forward(normed, hidden, batch=batch)
        return output


_LLAMAS = "Llama|Mistral|SmolLM3|Qwen2|Qwen3|Qwen3Moe|Qwen3_5|Qwen3_5Moe"
_GRANITES = "Granite|GraniteMoeHybrid"  # they scale what they add to the residual stream
_STAND_INS: dict[str, Callable[[Any], nn.Module]] = {  # by the name of transformers' class
    f"({_LLAMAS}|GptOss|DeepseekV3)DecoderLayer": _DecoderLayer,
    f"({_LLAMAS}|{_GRANITES}|GptOss|DeepseekV3)RMSNorm": _Norm,
    f"({_LLAMAS}|{_GRANITES}|GptOss)Attention": _SelfAttention,
    f"({_LLAMAS}|{_GRANITES}|DeepseekV3)MLP": _Mlp,
    "GptOssMLP|(Qwen3Moe|Qwen3_5Moe)SparseMoeBlock|DeepseekV3MoE": Experts,
    "(Qwen3_5|Qwen3_5Moe)GatedDeltaNet": DeltaNet,
}


def stand_in_for(layer: nn.Module) -> Callable[[Any], nn.Module] | None:
    if type(layer) is nn.Linear:
        return Linear.of
    named = (kind for name, kind in _STAND_INS.items() if re.fullmatch(name, type(layer).__name__))
    kind = next(named, None)
    return None if kind in (_DecoderLayer, _Mlp, Experts) and not _gates_by_silu(layer) else kind


def _gates_by_silu(layer: nn.Module) -> bool:
    named = (
        each for name, each in layer.named_modules() if name.endswith(("act_fn", "activation"))
    )
    return all("SiLU" in type(each).__name__ for each in named)
