"""A transformers decoder, run over ragged batches with a paged memory."""

from typing import Any, Protocol

import torch
from torch import Tensor

from engine_adapter.context_length import context_length
from engine_adapter.hosted.model.attention import IMPLEMENTATION, Geometry
from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece
from engine_adapter.hosted.model.layers import Kernels, streamline
from engine_adapter.hosted.model.recurrent import DeltaNet, Recurrence, Seats
from engine_adapter.hosted.model.runner import Batch, Footprint, Runner
from engine_adapter.hosted.scheduling.cache import Cache

NORMED = -1  # as a tap: the state after the final norm

# Experts and recurrent layers choose their work on the host, or by the values.
_DENSE = ("llama", "qwen2", "qwen3")


class Tap(Protocol):
    """Takes hidden states out of every pass, within the pass's graph."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The states that enter these layers. One past the last is what leaves the last."""

    def keep(self, states: list[Tensor], slots: Tensor) -> None: ...


class Model(Runner):
    def __init__(
        self, network: Any, vocabulary_size: int | None = None, kernels: Kernels | None = None
    ) -> None:
        """Take over a causal language model. Ids from `vocabulary_size` on are never produced."""
        self.config = config = network.config
        network.eval().requires_grad_(False).set_attn_implementation(IMPLEMENTATION)
        self.context_length = context_length(config.to_dict()) or config.max_position_embeddings
        # Checkpoints pad their embeddings with rows that are no token.
        self.vocabulary_size = min(config.vocab_size, vocabulary_size or config.vocab_size)
        self.replayable = config.model_type in _DENSE
        self.tap: Tap | None = None
        self._decoder = network.model
        self.embedding: torch.nn.Module = self._decoder.embed_tokens

        attending = []
        self._recurrent: list[Any] = []
        for index, layer in enumerate(self._decoder.layers):
            if hasattr(layer, "linear_attn"):
                self._recurrent.append(layer.linear_attn)
                layer.linear_attn = DeltaNet(layer.linear_attn, len(self._recurrent) - 1)
            else:
                attending.append(index)
        super().__init__(
            Geometry.of(self._decoder.layers[attending[0]].self_attn), attending, kernels
        )
        streamline(network, self.kernels)
        self.lm_head: torch.nn.Module = network.lm_head
        self._seats: Seats | None = None

    @property
    def footprint(self) -> Footprint:
        seat = 0
        if self._recurrent:
            one = Seats(self._recurrent, 1, torch.device("meta"))
            seat = one.states.nbytes + one.inputs.nbytes
        return Footprint(super().footprint.token, seat)

    def allocate(self, tokens: int, seats: int) -> Cache:
        """Make the memory for at least `tokens` tokens of up to `seats` sequences."""
        self._seats = Seats(self._recurrent, seats, self.device) if self._recurrent else None
        copy_seat = self._seats.copy if self._seats else None
        self.attach(cache := Cache(-(-tokens // BLOCK_SIZE), BLOCK_SIZE, seats, copy_seat))
        return cache

    def pretend(self, piece: Piece) -> None:
        if self._seats:
            self._seats.clear(piece.seat, piece.start)
        super().pretend(piece)

    def prepare(self, pieces: list[Piece], size: int | None = None) -> Batch:
        batch = super().prepare(pieces, size)
        if self._seats:
            batch.extras["recurrence"] = Recurrence(self._seats, pieces)
        return batch

    def run(self, batch: Batch) -> Tensor:
        decoder, taps = self._decoder, self.tap.taps if self.tap else ()
        hidden = decoder.embed_tokens(batch.tokens)[None]
        rotation = decoder.rotary_emb(hidden, batch.positions[None])
        states = {}
        for index, layer in enumerate(decoder.layers):
            if index in taps:
                states[index] = hidden
            hidden = layer(
                hidden, position_embeddings=rotation, attention=batch.attention, **batch.extras
            )
        normed: Tensor = decoder.norm(hidden)
        if self.tap:
            states |= {len(decoder.layers): hidden, NORMED: normed}
            self.tap.keep([states[index][0] for index in taps], batch.slots)
        return normed[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(hidden)
        return logits[:, : self.vocabulary_size].float()
