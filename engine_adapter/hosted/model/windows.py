"""The keys and values of layers that see only a short sliding window, as half of gpt-oss's do.

Each seat has a ring of blocks, which holds one window and the drafts that may be rolled back. A
chunk of a prompt is longer than that, so all but its last blocks lie in scratch blocks for the
length of the pass. Attention is given these blocks as if they were a short sequence of their own.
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

WIDEST_WINDOW = 256  # a ring for a wider one would cost a short request more than it saves


def ring_blocks(window: int) -> int:
    return -(-(window + MAX_DRAFTS - 1) // BLOCK_SIZE) + 1


class Rings:
    def __init__(self, geometry: Geometry, layers: Collection[int], seats: int) -> None:
        assert geometry.window
        self._window = geometry.window
        self._length = ring_blocks(geometry.window)
        in_rings = seats * self._length
        self._first_scratch = 1 + in_rings
        scratch = MAX_STEP_TOKENS // BLOCK_SIZE + 2
        self.memory = Memory(geometry, layers, in_rings + scratch, longest=self._length)

    def copy(self, source: int, target: int) -> None:
        self.memory.blocks[:, self._ring(target)] = self.memory.blocks[:, self._ring(source)]

    def pretend(self, piece: Piece) -> None:
        self.memory.blocks[:, self._ring(piece.seat)] = 0

    def place(self, pieces: list[Piece]) -> list[Piece]:
        """The same pieces in this memory, with positions counted from the first block in sight."""
        placed, sources, targets, scratch = [], [], [], count(self._first_scratch)
        for piece in pieces:
            first = max(piece.start - self._window + 1, 0) // BLOCK_SIZE
            end, ring = -(-piece.end // BLOCK_SIZE), self._ring(piece.seat).start
            blocks = [ring + index % self._length for index in range(first, end)]
            for at in range(len(blocks) - self._length):  # a later block takes this one's place
                own, blocks[at] = blocks[at], next(scratch)
                if (first + at) * BLOCK_SIZE < piece.start:
                    sources.append(own)
                    targets.append(blocks[at])
            start, settled = piece.start - first * BLOCK_SIZE, piece.settled - first * BLOCK_SIZE
            placed.append(Piece(piece.tokens, start, settled, blocks, piece.seat, piece.wanted))
        whole = self.memory.blocks
        assert next(scratch) <= whole.shape[1], "the pass is longer than a step can be"
        if sources:
            moved = whole.index_select(1, upload(sources, whole.device))
            whole.index_copy_(1, upload(targets, whole.device), moved)
        return placed

    def _ring(self, seat: int) -> slice:
        return slice(1 + seat * self._length, 1 + (seat + 1) * self._length)
