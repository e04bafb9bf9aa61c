"""What one forward pass works on: pieces of sequences, laid end to end with no padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

BLOCK_SIZE = 16
MAX_DRAFTS = 32


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive tokens of one sequence. The model holds all that come before them."""

    tokens: list[int]
    start: int  # the position of the first token
    settled: int  # tokens from this position on are drafts, which a later piece may overwrite
    blocks: list[int]
    seat: int
    wanted: int  # how many of the last tokens need logits

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def short(self) -> bool:
        """Whether it is no longer than one token and its drafts."""
        return len(self.tokens) <= 1 + MAX_DRAFTS

    def slots(self, shift: int = 0) -> list[int]:
        """Where each token is in a memory of blocks laid end to end, or its neighbour is."""
        positions = (max(at + shift, 0) for at in range(self.start, self.end))
        return [self.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in positions]


def staged(values: ArrayLike, device: torch.device, dtype: Any = np.int64) -> torch.Tensor:
    """Host data, ready for a copy to the device that does not wait for all queued GPU work."""
    tensor = torch.from_numpy(np.asarray(values, dtype=dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: ArrayLike, device: torch.device, dtype: Any = np.int64) -> torch.Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)
