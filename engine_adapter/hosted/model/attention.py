"""Attention over the paged cache.

Rolling back needs no work, because a query never sees a position beyond its own, and the next
piece overwrites what rejected drafts left.

There are two implementations. `Gathered` runs anywhere, and `InPlace` is the GPU's Triton kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece, Tables
from engine_adapter.hosted.scheduling.cache import PADDING_BLOCK


@dataclass(frozen=True, slots=True)
class Geometry:
    """What a network's attention layers have in common."""

    heads: int
    key_heads: int
    width: int
    dtype: torch.dtype
    device: torch.device
    window: int | None = None  # the widest among the layers that have one
    sinks: bool = False
    origin: int = 0  # positions before this are masked, as a draft head's first is

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's keys and values in one layer."""
        return 2 * self.key_heads * self.width * self.dtype.itemsize


class Memory:
    """The KV cache. `blocks` is (layers, blocks, block size, 2 × key heads, width), keys first."""

    def __init__(
        self, geometry: Geometry, layers: Collection[int], blocks: int, longest: int = 0
    ) -> None:
        self.geometry = geometry
        self.longest = longest  # the most blocks that one piece can have
        # Left uninitialised, so that on a CPU only the part in use takes real memory.
        self.blocks = torch.empty(
            (len(layers), blocks + 1, BLOCK_SIZE, 2 * geometry.key_heads, geometry.width),
            dtype=geometry.dtype,
            device=geometry.device,
        )
        self.blocks[:, PADDING_BLOCK].zero_()
        # By their index in the network.
        self.layers: dict[int, Tensor] = dict(zip(layers, self.blocks, strict=True))


class Attention(ABC):
    """Attention for one pass. What all layers need is computed once, in the constructor."""

    def __init__(self, memory: Memory, pieces: list[Piece], tables: Tables) -> None:
        self.memory = memory
        # Padding gets slot 0, which is in the padding block.
        self.slots = tables.per_token([slot for piece in pieces for slot in piece.slots()])

    def entries(self, layer: int) -> Tensor:
        """A layer's keys and values, as (slots, 2 × key heads, width)."""
        return self.memory.layers[layer].flatten(0, 1)

    @abstractmethod
    def __call__(
        self, layer: int, query: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        """Queries are (tokens, heads, width). Their own keys and values must be stored already."""
