"""The keys and values of layers that see only a short sliding window, as half of gpt-oss's do.

Each state slot has a ring of blocks, which holds one window and the drafts that may be rolled back.
A prompt's chunk is longer than the ring, so during its pass all but its last blocks are in scratch
blocks. Attention is given these blocks as if they were a short sequence of their own.
"""

from collections.abc import Collection
from itertools import count

from engine_adapter.hosted.model.attention import Geometry, Memory
from engine_adapter.hosted.model.batch import (
    BLOCK_SIZE,
    MAX_DRAFTS,
    MAX_STEP_TOKENS,
    Piece,
    upload,
)

WIDEST_WINDOW = 256  # for a wider one, a ring costs short requests more than it saves


def ring_blocks(window: int) -> int:
    return -(-(window + MAX_DRAFTS - 1) // BLOCK_SIZE) + 1


class Rings:
    def __init__(self, geometry: Geometry, layers: Collection[int], state_slots: int) -> None:
        assert geometry.window
        self._window = geometry.window
        self._length = ring_blocks(geometry.window)
        in_rings = state_slots * self._length
        self._first_scratch = 1 + in_rings
        scratch = MAX_STEP_TOKENS // BLOCK_SIZE + 2
        self.memory = Memory(geometry, layers, in_rings + scratch, longest=self._length)

    def copy(self, source: int, target: int) -> None:
        self.memory.blocks[:, self._ring(target)] = self.memory.blocks[:, self._ring(source)]

    def zero_context(self, piece: Piece) -> None:
        self.memory.blocks[:, self._ring(piece.state_slot)] = 0

    def place(self, pieces: list[Piece]) -> list[Piece]:
        """Map pieces onto the rings, with positions counted from the first visible block."""
        placed, sources, targets, scratch = [], [], [], count(self._first_scratch)
        for piece in pieces:
            first = max(piece.start - self._window + 1, 0) // BLOCK_SIZE
            end, ring = -(-piece.end // BLOCK_SIZE), self._ring(piece.state_slot).start
            blocks = [ring + index % self._length for index in range(first, end)]
            for at in range(len(blocks) - self._length):  # these would be overwritten in the ring
                own, blocks[at] = blocks[at], next(scratch)
                if (first + at) * BLOCK_SIZE < piece.start:
                    sources.append(own)
                    targets.append(blocks[at])
            start, settled = piece.start - first * BLOCK_SIZE, piece.settled - first * BLOCK_SIZE
            placed.append(
                Piece(piece.tokens, start, settled, blocks, piece.state_slot, piece.wanted)
            )
        whole = self.memory.blocks
        assert next(scratch) <= whole.shape[1], "the pass is longer than a step can be"
        if sources:
            moved = whole.index_select(1, upload(sources, whole.device))
            whole.index_copy_(1, upload(targets, whole.device), moved)
        return placed

    def _ring(self, state_slot: int) -> slice:
        return slice(1 + state_slot * self._length, 1 + (state_slot + 1) * self._length)
