"""A transformers decoder, run over ragged batches with a paged memory."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from engine_adapter.hosted.model import attention
from engine_adapter.hosted.model.batch import Piece, upload
from engine_adapter.hosted.model.layers import streamline
from engine_adapter.hosted.model.recurrent import DeltaNet, Recurrence, Seats
from engine_adapter.hosted.scheduling.cache import PADDING_BLOCK, Cache

_ATTENTION = "burstgate_paged"
AttentionInterface.register(_ATTENTION, attention.paged_attention)


@dataclass(frozen=True, slots=True)
class Footprint:
    """Bytes of memory that a sequence takes."""

    token: int
    seat: int


class Model:
    def __init__(self, network: Any, vocabulary_size: int | None = None) -> None:
        """Take over a causal language model. Ids from `vocabulary_size` on are never produced."""
        config = network.config
        network.eval().requires_grad_(False).set_attn_implementation(_ATTENTION)
        self.device: torch.device = network.device
        self.context_length = _context_length(config)
        # Checkpoints pad their embeddings with rows that are no token.
        self.vocabulary_size: int = min(config.vocab_size, vocabulary_size or config.vocab_size)
        self._decoder = network.model

        self._attending: dict[int, int] = {}
        self._recurrent: list[Any] = []
        for index, layer in enumerate(self._decoder.layers):
            if hasattr(layer, "linear_attn"):
                self._recurrent.append(layer.linear_attn)
                layer.linear_attn = DeltaNet(layer.linear_attn, len(self._recurrent) - 1)
            else:
                self._attending[index] = len(self._attending)

        sample = self._decoder.layers[min(self._attending)].self_attn
        heads = config.num_attention_heads
        if hasattr(sample, "qk_head_dim"):  # latent attention, which arrives here expanded
            shape = heads, sample.qk_head_dim
        else:
            shape = config.num_key_value_heads, sample.head_dim
        self._key = self._decoder.embed_tokens.weight.new_empty(shape)
        self.flash = self.device.type == "cuda" and attention.flash_works(
            self._key, heads, getattr(config, "sliding_window", None), hasattr(sample, "sinks")
        )
        streamline(network)
        self._head = network.lm_head
        self._memory = torch.empty(0)
        self._seats: Seats | None = None

    @property
    def block_size(self) -> int:
        return attention.FLASH_BLOCK_SIZE if self.flash else 16

    @property
    def footprint(self) -> Footprint:
        seat = 0
        if self._recurrent:
            one = Seats(self._recurrent, 1, torch.device("meta"))
            seat = one.states.nbytes + one.inputs.nbytes
        return Footprint(2 * len(self._attending) * self._key.nbytes, seat)

    def allocate(self, tokens: int, seats: int) -> Cache:
        """Make the memory for at least `tokens` tokens of up to `seats` sequences."""
        blocks, (heads, width) = -(-tokens // self.block_size), self._key.shape
        # Left uninitialised, so that on a CPU only the part in use takes real memory.
        self._memory = self._key.new_empty(
            (len(self._attending), blocks + 1, self.block_size, 2 * heads, width)
        )
        self._memory[:, PADDING_BLOCK].zero_()
        self._seats = Seats(self._recurrent, seats, self.device) if self._recurrent else None
        return Cache(blocks, self.block_size, seats, self._seats.copy if self._seats else None)

    @torch.inference_mode()
    def forward(self, pieces: list[Piece], tokens: Tensor | None = None) -> Tensor:
        """The wanted logits of each piece, in order, in float32. Nothing here waits for the GPU.

        `tokens` replaces the pieces' own ids with ones that are already on the device.
        """
        if tokens is None:
            tokens = upload([token for piece in pieces for token in piece.tokens], self.device)
        positions = [at for piece in pieces for at in range(piece.start, piece.end)]
        ends = accumulate(len(piece.tokens) for piece in pieces)
        wanted = [
            row
            for piece, end in zip(pieces, ends, strict=True)
            for row in range(end - piece.wanted, end)
        ]
        kernel = attention.Flash if self.flash else attention.Gathered
        shared: dict[str, object] = {"attention": kernel(self._memory, self._attending, pieces)}
        if self._seats:
            shared["recurrence"] = Recurrence(self._seats, pieces)

        hidden = self._decoder.embed_tokens(tokens)[None]
        rotation = self._decoder.rotary_emb(hidden, upload([positions], self.device))
        for layer in self._decoder.layers:
            hidden = layer(hidden, position_embeddings=rotation, **shared)
        hidden = hidden[0].index_select(0, upload(wanted, self.device))
        logits: Tensor = self._head(self._decoder.norm(hidden))
        return logits[:, : self.vocabulary_size].float()


def _context_length(config: Any) -> int:
    length: int = config.max_position_embeddings
    # Qwen's recipe for a longer context adds YaRN, and leaves that field as it was.
    match config.rope_parameters:
        case {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": base}:
            return max(length, int(base * factor))
    return length
