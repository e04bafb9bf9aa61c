"""The input of a forward pass: pieces of sequences, concatenated, and their index tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

BLOCK_SIZE = 16
MAX_DRAFTS = 32
MAX_STEP_TOKENS = 2048  # not counting drafts

_ALIGNMENT = 2  # in int64s; Triton recompiles a kernel for a table off a 16-byte boundary


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive tokens of one sequence. All earlier tokens are already in the cache."""

    tokens: list[int]
    start: int  # the position of the first token
    settled: int  # tokens from this position on are drafts, which a later piece may overwrite
    blocks: Sequence[int]
    state_slot: int
    wanted: int  # how many of the last tokens need logits

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def short(self) -> bool:
        """Whether it is no longer than one token and its drafts."""
        return len(self.tokens) <= 1 + MAX_DRAFTS

    def slots(self, shift: int = 0) -> list[int]:
        """Each token's index in the flattened cache. With `shift`, that of a neighbouring token."""
        positions = (max(at + shift, 0) for at in range(self.start, self.end))
        return [self.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in positions]


class Tables:
    """Uploads a pass's integer tables to the device.

    A pass that a CUDA graph replays is padded to `size` tokens. Each of its tables then has a fixed
    place in `buffer`, and `send` copies them all at once.
    """

    def __init__(
        self, device: torch.device, size: int | None = None, buffer: Tensor | None = None
    ) -> None:
        self.device = device
        self.size = size
        self._buffer = buffer
        self._placed: list[tuple[int, Sequence[int]]] = []
        self._end = 0

    def add(self, values: Sequence[int], room: int) -> Tensor:
        """Upload a table. A padded pass gives it `room` entries, zero-filled unless it is last."""
        if self._buffer is None:
            return upload(values, self.device)
        start = self._end
        self._end += room + -room % _ALIGNMENT
        assert len(values) <= room and self._end <= len(self._buffer)
        self._placed.append((start, values))
        return self._buffer[start : start + room]

    def per_token(self, values: Sequence[int], width: int = 1) -> Tensor:
        """A table with at most `width` numbers for each token."""
        return self.add(values, (self.size or 0) * width)

    def send(self) -> None:
        if self._buffer is not None:
            start, values = self._placed[-1]
            packed = np.zeros(start + len(values), np.int64)
            for start, values in self._placed:
                packed[start : start + len(values)] = values
            self._buffer[: len(packed)].copy_(_staged(packed, self.device), non_blocking=True)


def upload(values: ArrayLike, device: torch.device, dtype: Any = np.int64) -> Tensor:
    return _staged(np.asarray(values, dtype=dtype), device).to(device, non_blocking=True)


def _staged(values: np.ndarray[Any, Any], device: torch.device) -> Tensor:
    """Host data, ready for a copy to the device that does not wait for all queued GPU work."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor
