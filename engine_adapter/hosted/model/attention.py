"""Attention over the paged cache, plugged into transformers' layers as an attention function.

Rolling back needs no work, because a query never sees a position beyond its own, and the next
piece overwrites what rejected drafts left.

There are two kinds. `Gathered` runs anywhere, and `InPlace` is the Triton kernel that a GPU runs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece
from engine_adapter.hosted.scheduling.cache import PADDING_BLOCK

IMPLEMENTATION = "burstgate_paged"  # its name to transformers


@dataclass(frozen=True, slots=True)
class Geometry:
    """What a network's attention layers have in common."""

    heads: int
    key_heads: int
    width: int
    dtype: torch.dtype
    device: torch.device
    window: int | None = None  # of the layers that have one
    sinks: bool = False
    origin: int = 0  # positions before this one are hidden from all later ones

    @classmethod
    def of(cls, layer: Any, origin: int = 0) -> "Geometry":
        """Read it off one of transformers' attention layers."""
        config, weight = layer.config, layer.o_proj.weight
        if hasattr(layer, "qk_head_dim"):  # latent attention, which arrives here expanded
            keys = config.num_attention_heads, layer.qk_head_dim
        else:
            keys = config.num_key_value_heads, layer.head_dim
        window, sinks = getattr(config, "sliding_window", None), hasattr(layer, "sinks")
        heads = config.num_attention_heads
        return cls(heads, *keys, weight.dtype, weight.device, window, sinks, origin)

    @property
    def token_bytes(self) -> int:
        """Of one layer's keys and values."""
        return 2 * self.key_heads * self.width * self.dtype.itemsize


class Memory:
    """`blocks` is (layers, blocks, block size, 2 × key heads, width): keys, then values."""

    def __init__(self, geometry: Geometry, layers: list[int], blocks: int) -> None:
        self.geometry = geometry
        # Left uninitialised, so that on a CPU only the part in use takes real memory.
        self.blocks = torch.empty(
            (len(layers), blocks + 1, BLOCK_SIZE, 2 * geometry.key_heads, geometry.width),
            dtype=geometry.dtype,
            device=geometry.device,
        )
        self.blocks[:, PADDING_BLOCK].zero_()
        self.layers = dict(zip(layers, self.blocks, strict=True))  # by their index in the network


class Attention(ABC):
    """The attention of one forward pass. What all layers have in common is worked out once."""

    @staticmethod
    def plan(geometry: Geometry, pieces: list[Piece], size: int | None) -> list[list[int]]:
        """Tables to upload with the pass. Padded to `size` tokens, only the last may vary."""
        return []

    def __init__(
        self, memory: Memory, pieces: list[Piece], slots: Tensor, tables: list[Tensor]
    ) -> None:
        self._memory = memory
        self._slots = slots

    def __call__(
        self,
        layer: int,
        query: Tensor,
        entries: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Store each token's keys and values, and attend. Tensors are (tokens, heads, width)."""
        memory = self._memory.layers[layer]
        memory.flatten(0, 1).index_copy_(0, self._slots, entries)
        return self._attend(memory, query, scale, window, sinks)

    @abstractmethod
    def _attend(
        self, memory: Tensor, query: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor: ...


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention: Attention,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """The function that transformers calls, with tensors of (1, heads, tokens, width)."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if (width := value.shape[-1]) < key.shape[-1]:  # DeepSeek's values are narrower than its keys
        value = functional.pad(value, (0, key.shape[-1] - width))
    entries = torch.cat((key, value), dim=1)
    output = attention(module.layer_idx, query, entries, scaling, sliding_window, s_aux)
    return output[..., :width], None


AttentionInterface.register(IMPLEMENTATION, _paged_attention)
