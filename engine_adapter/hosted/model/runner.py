"""A pass in two halves. `prepare` uploads all that differs between passes, and `run` computes.

`run` touches only the device. So for a batch that is padded to a fixed size, in fixed buffers, it
makes the same calls every time, and a CUDA graph can replay them with one launch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from engine_adapter.hosted.model.attention import Attention, Geometry, Memory
from engine_adapter.hosted.model.batch import BLOCK_SIZE, MAX_DRAFTS, Piece, staged
from engine_adapter.hosted.model.layers import PORTABLE, Kernels
from engine_adapter.hosted.model.trial import choose_kernels
from engine_adapter.hosted.scheduling.cache import Cache

LARGEST_PADDED = 512  # tokens

_ALIGNMENT = 2  # numbers; Triton compiles a kernel again for a table off a 16-byte boundary
_TABLES = 1 << 14  # numbers that a padded batch needs, besides the lists of blocks


@dataclass(frozen=True, slots=True)
class Batch:
    """The inputs of one pass, on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    earlier: Tensor  # the slot of the token before each, if the runner looks back
    wanted: Tensor  # the rows that need logits, then padding
    attention: Attention
    extras: dict[str, object] = field(default_factory=dict)  # what only some networks take


@dataclass(frozen=True, slots=True)
class Footprint:
    """Bytes of memory that a sequence takes."""

    token: int
    seat: int


class Runner(ABC):
    """A network with a paged memory: a model, or a head that drafts for one."""

    context_length: int
    vocabulary_size: int  # of the ids that it reads
    replayable: bool  # whether `run` is known to make the same calls for any values
    looks_back = False

    def __init__(self, geometry: Geometry, layers: list[int], kernels: Kernels | None) -> None:
        self.device = geometry.device
        self.geometry = geometry
        self.kernels = kernels or choose_kernels(geometry)
        self.graphs: dict[int, Callable[[], Tensor]] = {}  # by size, smallest first
        self._layers = layers
        self._memory = Memory(geometry, layers, 0)
        self._buffer = torch.empty(0)

    @property
    def footprint(self) -> Footprint:
        return Footprint(len(self._layers) * self.geometry.token_bytes, 0)

    def attach(self, cache: Cache) -> None:
        """Make the memory that `cache` keeps the books of."""
        self.graphs = {}
        self._memory = Memory(self.geometry, self._layers, cache.blocks)
        if self.kernels is not PORTABLE:
            longest = min(cache.blocks, (self.context_length + MAX_DRAFTS) // BLOCK_SIZE + 1)
            size = _TABLES + cache.seats * longest
            self._buffer = torch.zeros(size, dtype=torch.int64, device=self.device)

    def pretend(self, piece: Piece) -> None:
        """Hold zeros for all that comes before a piece, so that it can be timed without them."""
        self._memory.blocks[:, piece.blocks] = 0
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
        hidden = self.graphs[size]() if size else self.run(batch)
        wanted = batch.wanted[: sum(piece.wanted for piece in pieces)]
        return self._finish(hidden.index_select(0, wanted), batch, wanted)

    def size_for(self, pieces: list[Piece]) -> int | None:
        """The smallest graph that takes these pieces. Prompts have none."""
        if not (self.graphs and all(piece.short for piece in pieces)):
            return None
        count = sum(len(piece.tokens) for piece in pieces)
        return next((size for size in self.graphs if size >= count), None)

    def prepare(self, pieces: list[Piece], size: int | None = None) -> Batch:
        """With a `size`, the batch is padded to it, and lasts until the next such batch."""
        ends = list(accumulate(len(piece.tokens) for piece in pieces))
        columns = [
            [token for piece in pieces for token in piece.tokens],
            [at for piece in pieces for at in range(piece.start, piece.end)],
            [slot for piece in pieces for slot in piece.slots()],
            [slot for piece in pieces if self.looks_back for slot in piece.slots(-1)],
            [
                row
                for piece, end in zip(pieces, ends, strict=True)
                for row in range(end - piece.wanted, end)
            ],
        ]
        if size:
            for column in columns:  # as a slot, 0 is in the padding block
                column += [0] * (size - len(column))
        kind = self.kernels.attention
        columns += kind.plan(self.geometry, pieces, size)
        tokens, positions, slots, earlier, wanted, *tables = self._upload(columns, bool(size))
        attention = kind(self._memory, pieces, slots, tables)
        return Batch(tokens, positions, slots, earlier, wanted, attention)

    @abstractmethod
    def run(self, batch: Batch) -> Tensor:
        """The last hidden state of every row."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    def token_ids(self, columns: Tensor) -> Tensor:
        """The tokens that these columns of the logits stand for."""
        return columns

    def _finish(self, hidden: Tensor, batch: Batch, rows: Tensor) -> Tensor:
        return self.logits(hidden)

    def _upload(self, columns: list[list[int]], fixed: bool) -> list[Tensor]:
        """All in one copy. In the fixed buffer, the last column runs on to the buffer's end."""
        starts = [0, *accumulate(len(each) + -len(each) % _ALIGNMENT for each in columns)]
        packed = np.zeros(starts[-1], np.int64)
        for start, column in zip(starts, columns, strict=False):
            packed[start : start + len(column)] = column
        source = staged(packed, self.device)
        if fixed:
            whole = self._buffer
            whole[: len(source)].copy_(source, non_blocking=True)
        else:
            whole = source.to(self.device, non_blocking=True)
        views = [whole[at : at + len(each)] for at, each in zip(starts, columns, strict=False)]
        return [*views[:-1], whole[starts[-2] :]] if fixed else views
