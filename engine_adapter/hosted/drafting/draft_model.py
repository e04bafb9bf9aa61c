"""Guesses from a smaller model with the same vocabulary.

It has its own cache. A sequence that does not fit there gets no drafts.
"""

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.source import DraftSource
from engine_adapter.hosted.model.batch import Piece
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.scheduling.cache import Cache, Lease
from engine_adapter.hosted.scheduling.sequence import Sequence


class DraftModel(DraftSource):
    def __init__(self, model: Model, cache: Cache, costs: Costs, step_tokens: int) -> None:
        super().__init__(model, costs, step_tokens)
        self.cache = cache
        self._leases: dict[Sequence, Lease] = {}

    def forget(self, sequence: Sequence) -> None:
        if lease := self._leases.pop(sequence, None):
            self.cache.release(lease)

    def _unread(self, sequence: Sequence, count: int, budget: int) -> Piece | None:
        tokens = sequence.tokens
        lease = self._leases.setdefault(sequence, Lease(sequence.lease.salt))
        room = len(tokens) + count
        if (
            room > self._runner.context_length
            or not (lease.blocks or self.cache.admit(lease, tokens))
            or self.cache.grow(lease, room) < room
            or lease.computed == len(tokens)
        ):
            self.forget(sequence)
            return None
        assert lease.seat is not None
        end = min(len(tokens), lease.computed + budget)
        unread, wanted = tokens[lease.computed : end], int(end == len(tokens))
        return Piece(unread, lease.computed, end, lease.blocks, lease.seat, wanted)

    def _have_read(self, sequence: Sequence, piece: Piece) -> None:
        # Accepted guesses are read again next time, so that no guess is remembered.
        lease = self._leases[sequence]
        room = len(lease.blocks) * self.cache.block_size
        self.cache.advance(lease, sequence.tokens, piece.end)
        self.cache.grow(lease, room)  # it gave back the blocks that the guesses are about to use
