"""Runs a draft head, which guesses from pairs of the model's hidden state and the next token.

Each pair is stored at its token's position. So what a head has in a block depends only on the
tokens up to that block's end, like the model's keys. The head can therefore use the model's own
blocks, and be shared, preempted and evicted with them. Position 0 has no pair, and is masked.

Every pass of the model stores its hidden states in those blocks, and the head reads them when it
next guesses. Past them it writes predicted states, which the model later overwrites.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.source import DraftSource
from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece, upload
from engine_adapter.hosted.model.layers.inputs import Batch
from engine_adapter.hosted.model.layers.operations import Kernels
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.model.runner import Footprint, Runner
from engine_adapter.hosted.scheduling.cache import Cache
from engine_adapter.hosted.scheduling.sequence import Sequence


class HeadNetwork(nn.Module, ABC):
    """The layers of one kind of head."""

    taps: tuple[int, ...]  # the layers of the model whose hidden states it reads
    width: int  # of a state, once condensed
    layers: Any  # transformers' decoder layers
    # For a head that makes all its guesses in one pass: the token and the state that stand in for
    # its earlier guesses.
    mask: tuple[int, Tensor] | None = None

    @abstractmethod
    def condense(self, states: list[Tensor]) -> Tensor: ...

    @abstractmethod
    def forward(self, tokens: Tensor, states: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        """For each pair, the state that gives its logits and goes into the next pair."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    def token_ids(self, columns: Tensor) -> Tensor:
        return columns


class Head(Runner):
    looks_back = True

    def __init__(self, network: HeadNetwork, model: Model, kernels: Kernels | None = None) -> None:
        """Wrap a head's network, and have the model pass its hidden states to `keep`."""
        layers = [layer.self_attn for layer in network.layers]
        windows = {at: getattr(each, "sliding_window", None) for at, each in enumerate(layers)}
        window = max(filter(None, windows.values()), default=None)
        geometry = replace(model.geometry, window=window, sinks=False, origin=1)
        if width := getattr(layers[0], "head_dim", None):  # DeepSeek's head has the model's shape
            config = layers[0].config
            heads, key_heads = config.num_attention_heads, config.num_key_value_heads
            geometry = replace(geometry, heads=heads, key_heads=key_heads, width=width)
        super().__init__(network, geometry, windows, kernels, model.int8)
        self.context_length, self.vocabulary_size = model.context_length, model.vocabulary_size
        self.taps = network.taps
        self.mask_token = network.mask[0] if network.mask else None
        self._network = network
        self._states = torch.empty(0)
        model.set_tap(self)

    @property
    def footprint(self) -> Footprint:
        state = self._network.width * self.geometry.dtype.itemsize
        return Footprint(super().footprint.token + state, 0)

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        shape = (cache.blocks + 1) * BLOCK_SIZE, self._network.width
        self._states = torch.empty(shape, dtype=self.geometry.dtype, device=self.device)
        self._states[:BLOCK_SIZE] = 0

    def zero_context(self, piece: Piece) -> None:
        self._states.view(-1, BLOCK_SIZE, self._network.width)[list(piece.blocks)] = 0
        super().zero_context(piece)

    def keep(self, states: list[Tensor], slots: Tensor) -> None:
        self._states.index_copy_(0, slots, self._network.condense(states))

    def prepare(self, pieces: list[Piece], size: int | None = None) -> Batch:
        if self._network.mask:
            masked = [
                slot for each in pieces for slot in each.slots(-1)[each.settled - each.start :]
            ]
            self._states[upload(masked, self.device)] = self._network.mask[1]
        return super().prepare(pieces, size)

    def run(self, batch: Batch) -> Tensor:
        states = self._states.index_select(0, batch.earlier)
        return self._network.forward(batch.tokens, states, batch.positions, batch)[batch.wanted]

    def token_ids(self, columns: Tensor) -> Tensor:
        return self._network.token_ids(columns)

    def _finish(self, output: Tensor, batch: Batch) -> Tensor:
        self._states.index_copy_(0, batch.slots[batch.wanted[: len(output)]], output)
        return self._network.logits(output).float()


class HeadSource(DraftSource):
    """Drafts with a head, and tracks how much of each sequence the head has read."""

    def __init__(self, head: Head, cache: Cache, costs: Costs, step_tokens: int) -> None:
        super().__init__(head, costs, step_tokens)
        self._cache = cache
        self._mask_token = head.mask_token
        self.stepwise &= head.mask_token is None
        self._read: dict[Sequence, int] = {}
        # By block, the digest of what the head has read into it.
        self._complete: dict[int, bytes] = {}

    def follows(self, sequence: Sequence) -> bool:
        return sequence.pending == 1 and sequence.allocation.computed > 0

    def seconds(self, sequences: int, keys: int, count: int) -> float:
        if self._mask_token is None or not count:
            return super().seconds(sequences, keys, count)
        return self.costs(sequences * count, keys, keys * count)

    def forget(self, sequence: Sequence) -> None:
        self._read.pop(sequence, None)

    def _unread(self, sequence: Sequence, count: int, budget: int) -> Piece | None:
        tokens, allocation = sequence.tokens, sequence.allocation
        assert allocation.state_slot is not None and self.follows(sequence)
        start = min(self._read.get(sequence, 0), allocation.computed)
        for index in range(start // BLOCK_SIZE, allocation.computed // BLOCK_SIZE):
            if self._complete.get(allocation.blocks[index]) != allocation.digests[index]:
                break
            start = (index + 1) * BLOCK_SIZE

        if len(tokens) - start > budget:  # read whole blocks, since others may share them
            end = (start + budget) // BLOCK_SIZE * BLOCK_SIZE
            masks: list[int] = []
            written, wanted = allocation.blocks[start // BLOCK_SIZE : end // BLOCK_SIZE], 0
        else:
            end = len(tokens)
            if self._cache.grow(allocation, end + count) < end + count:
                return None
            masks = [] if self._mask_token is None else [self._mask_token] * (count - 1)
            written, wanted = allocation.blocks[start // BLOCK_SIZE :], 1 + len(masks)
        if end <= start:
            return None
        for block in written:
            self._complete.pop(block, None)
        return Piece(
            tokens[start:end] + masks, start, end, allocation.blocks, allocation.state_slot, wanted
        )

    def _have_read(self, sequence: Sequence, piece: Piece) -> None:
        self._read[sequence], allocation = piece.settled, sequence.allocation
        # Include the previous block, which the head may have read before the model committed it.
        first = max(piece.start - 1, 0) // BLOCK_SIZE
        for index in range(first, min(piece.settled, allocation.computed) // BLOCK_SIZE):
            self._complete[allocation.blocks[index]] = allocation.digests[index]

    def _rounds(self, logits: Tensor, pieces: list[Piece], count: int) -> Iterator[Tensor]:
        if self._mask_token is None:
            return super()._rounds(logits, pieces, count)
        return iter(self._pick(logits).view(2, len(pieces), count).unbind(dim=2))
