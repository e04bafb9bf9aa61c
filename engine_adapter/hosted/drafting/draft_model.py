"""Guesses from a smaller model with the same vocabulary.

The draft model has its own cache. A sequence that does not fit there gets no drafts.
"""

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.source import DraftSource
from engine_adapter.hosted.model.batch import Piece
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.scheduling.cache import Allocation, Cache
from engine_adapter.hosted.scheduling.sequence import Sequence


class DraftModel(DraftSource):
    def __init__(self, model: Model, cache: Cache, costs: Costs, step_tokens: int) -> None:
        super().__init__(model, costs, step_tokens)
        self.cache = cache
        self._allocations: dict[Sequence, Allocation] = {}

    def forget(self, sequence: Sequence) -> None:
        if allocation := self._allocations.pop(sequence, None):
            self.cache.release(allocation)

    def _unread(self, sequence: Sequence, count: int, budget: int) -> Piece | None:
        tokens = sequence.tokens
        allocation = self._allocations.setdefault(sequence, Allocation(sequence.allocation.salt))
        room = len(tokens) + count
        if (
            room > self._runner.context_length
            or not (allocation.blocks or self.cache.admit(allocation, tokens))
            or self.cache.grow(allocation, room) < room
            or allocation.computed == len(tokens)
        ):
            self.forget(sequence)
            return None
        assert allocation.state_slot is not None
        end = min(len(tokens), allocation.computed + budget)
        unread, wanted = tokens[allocation.computed : end], int(end == len(tokens))
        return Piece(
            unread, allocation.computed, end, allocation.blocks, allocation.state_slot, wanted
        )

    def _have_read(self, sequence: Sequence, piece: Piece) -> None:
        # Keep only committed tokens. Guesses that are accepted are read again next time.
        allocation = self._allocations[sequence]
        room = len(allocation.blocks) * self.cache.block_size
        self.cache.advance(allocation, sequence.tokens, piece.end)
        self.cache.grow(allocation, room)  # `advance` freed the blocks that the guesses need
