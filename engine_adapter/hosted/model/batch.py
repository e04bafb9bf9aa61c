"""What one forward pass works on: pieces of sequences, laid end to end with no padding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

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


def upload(values: ArrayLike, device: torch.device, dtype: Any = np.int64) -> torch.Tensor:
    """Move host data to the device. An ordinary copy would wait for all queued GPU work."""
    tensor = torch.from_numpy(np.asarray(values, dtype=dtype))
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
