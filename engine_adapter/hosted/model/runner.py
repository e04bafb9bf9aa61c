"""Runs a forward pass in two halves: `prepare` uploads its inputs, and `run` computes.

`run` touches only the device. So for a batch that is padded to a fixed size, in fixed buffers, it
makes the same calls every time, and a CUDA graph can replay them with one launch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from engine_adapter.hosted.model.attention import Geometry, Memory
from engine_adapter.hosted.model.batch import BLOCK_SIZE, MAX_DRAFTS, Piece, Tables
from engine_adapter.hosted.model.layers.inputs import Batch
from engine_adapter.hosted.model.layers.operations import PORTABLE, Kernels
from engine_adapter.hosted.model.layers.recurrent import Recurrence, StateStore
from engine_adapter.hosted.model.layers.stand_ins import equip, streamline
from engine_adapter.hosted.model.trial import checked_kernels
from engine_adapter.hosted.model.windows import Rings
from engine_adapter.hosted.scheduling.cache import Cache

LARGEST_PADDED = 512  # tokens

_TABLES = 1 << 16  # int64s for a padded batch's tables, besides its lists of blocks


@dataclass(frozen=True, slots=True)
class Footprint:
    """The bytes of cache that a sequence takes: for each token, and for its state slot."""

    token: int
    state_slot: int


class Runner(ABC):
    """A network with a paged memory: a model, or a head that drafts for one."""

    context_length: int
    vocabulary_size: int  # of the ids that it reads
    looks_back = False  # whether `run` needs `Batch.earlier`

    def __init__(
        self,
        network: nn.Module,
        geometry: Geometry,
        windows: dict[int, int | None],
        kernels: Kernels | None,
        int8: bool = False,
    ) -> None:
        """`windows` maps each attention layer to its window. With no `kernels`, a trial chooses."""
        streamline(network.eval().requires_grad_(False))
        self.device = geometry.device
        self.geometry = geometry
        self.kernels = kernels or (
            checked_kernels(geometry, network) if self.device.type == "cuda" else PORTABLE
        )
        self.int8 = int8
        equip(network, self.kernels, int8)
        self.graphs: dict[int, Callable[[], Tensor]] = {}  # by size, smallest first
        self._windows = windows
        self._paged = list(windows)  # the layers whose keys and values are in the cache's blocks
        self._memory = Memory(geometry, self._paged, 0)
        self._rings: Rings | None = None
        self._state_store: StateStore | None = None
        self._buffer = torch.empty(0)

    @property
    def footprint(self) -> Footprint:
        return Footprint(len(self._paged) * self.geometry.token_bytes, 0)

    @property
    def _slot_stores(self) -> list[Rings | StateStore]:
        return [each for each in (self._rings, self._state_store) if each]

    def attach(self, cache: Cache) -> None:
        """Allocate the tensors for the blocks that `cache` manages."""
        self.graphs = {}
        longest = min(cache.blocks, (self.context_length + MAX_DRAFTS) // BLOCK_SIZE + 1)
        self._memory = Memory(self.geometry, self._paged, cache.blocks, longest)
        if self.kernels is not PORTABLE:
            size = _TABLES + LARGEST_PADDED * longest
            self._buffer = torch.zeros(size, dtype=torch.int64, device=self.device)

    def zero_context(self, piece: Piece) -> None:
        """Fill a piece's cache with zeros, so that it can be run without reading its context."""
        self._memory.blocks[:, list(piece.blocks)] = 0
        for own in self._slot_stores:
            own.zero_context(piece)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    @torch.inference_mode()
    def forward(self, pieces: list[Piece], tokens: Tensor | None = None) -> Tensor:
        """The wanted logits of each piece, in order, in float32. Nothing here waits for the GPU.

        `tokens` replaces the pieces' own ids with ones that are already on the device.
        """
        size = self.size_for(pieces)
        batch = self.prepare(pieces, size)
        if tokens is not None:
            batch.tokens[: len(tokens)] = tokens
        output = self.graphs[size]() if size else self.run(batch)
        return self._finish(output[: sum(piece.wanted for piece in pieces)], batch)

    def size_for(self, pieces: list[Piece]) -> int | None:
        """The smallest graph that takes these pieces. Prompts have none."""
        if not (self.graphs and all(piece.short for piece in pieces)):
            return None
        count = sum(len(piece.tokens) for piece in pieces)
        return next((size for size in self.graphs if size >= count), None)

    def prepare(self, pieces: list[Piece], size: int | None = None) -> Batch:
        """With a `size`, the batch is padded to it, and lasts until the next such batch."""
        tables = Tables(self.device, size, self._buffer if size else None)
        ends = accumulate(len(piece.tokens) for piece in pieces)
        rows = (range(end - piece.wanted, end) for piece, end in zip(pieces, ends, strict=True))
        tokens, positions, earlier, wanted = map(
            tables.per_token,
            (
                [token for piece in pieces for token in piece.tokens],
                [at for piece in pieces for at in range(piece.start, piece.end)],
                [slot for piece in pieces if self.looks_back for slot in piece.slots(-1)],
                [row for each in rows for row in each],
            ),
        )
        recurrence = Recurrence(self._state_store, pieces, tables) if self._state_store else None
        attention = {}
        if rings := self._rings:
            within_rings = self.kernels.attention(rings.memory, rings.place(pieces), tables)
            attention = dict.fromkeys(rings.memory.layers, within_rings)
        # The paged table comes last, so that the upload can skip its unused end.
        paged = self.kernels.attention(self._memory, pieces, tables)
        tables.send()
        attention |= dict.fromkeys(self._paged, paged)
        return Batch(
            tokens, positions, paged.slots, earlier, wanted, attention, self._windows, recurrence
        )

    @abstractmethod
    def run(self, batch: Batch) -> Tensor:
        """A row for each of `batch.wanted`, which `_finish` turns into logits."""

    def token_ids(self, columns: Tensor) -> Tensor:
        """The tokens that these columns of the logits stand for."""
        return columns

    @abstractmethod
    def _finish(self, output: Tensor, batch: Batch) -> Tensor:
        """The logits, as a new tensor, since the next replay overwrites `output`."""
