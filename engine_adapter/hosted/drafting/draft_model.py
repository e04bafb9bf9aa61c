"""Guesses from a smaller model with the same vocabulary.

It has its own cache, and reads a sequence only when it is asked to guess, so it costs nothing
while speculation is backed off. It takes its likeliest token, which makes a draft a fixed guess
like any other. A sequence that does not fit its cache gets no drafts.
"""

import torch

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.model.batch import Piece
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.scheduling.cache import Cache, Lease
from engine_adapter.hosted.scheduling.sequence import Sequence


class DraftModel:
    def __init__(self, model: Model, cache: Cache, costs: Costs, step_tokens: int) -> None:
        self.cache = cache
        self.costs = costs
        self._model = model
        self._step_tokens = step_tokens
        self._leases: dict[Sequence, Lease] = {}

    def guess(self, sequences: list[Sequence], count: int) -> dict[Sequence, list[int]]:
        """`count` tokens for each sequence that it can catch up with in this step."""
        try:
            return self._guess(sequences, count)
        except Exception:
            for sequence in sequences:  # their memory is in an unknown state
                self.forget(sequence)
            raise

    def forget(self, sequence: Sequence) -> None:
        if lease := self._leases.pop(sequence, None):
            self.cache.release(lease)

    def _guess(self, sequences: list[Sequence], count: int) -> dict[Sequence, list[int]]:
        reading: dict[Sequence, Piece] = {}
        budget = self._step_tokens
        for sequence in sequences:
            if budget > 0 and (piece := self._unread(sequence, count, budget)):
                reading[sequence] = piece
                budget -= len(piece.tokens) - 1
        if not reading:
            return {}

        ready = {sequence: piece for sequence, piece in reading.items() if piece.wanted}
        guesses = [self._model.forward(list(reading.values())).argmax(dim=-1)]
        for ahead in range(count - 1 if ready else 0):
            pieces = [
                Piece([0], piece.end + ahead, piece.end, piece.blocks, piece.seat, wanted=1)
                for piece in ready.values()
            ]
            guesses.append(self._model.forward(pieces, guesses[-1]).argmax(dim=-1))
        # Accepted guesses are read again next time, so that no guess is remembered.
        for sequence, piece in reading.items():
            self.cache.advance(self._leases[sequence], sequence.tokens, piece.end)
        return dict(zip(ready, torch.stack(guesses, dim=1).tolist(), strict=True))

    def _unread(self, sequence: Sequence, count: int, budget: int) -> Piece | None:
        tokens, lease = sequence.tokens, self._leases.setdefault(sequence, Lease())
        room = len(tokens) + count
        if (
            room > self._model.context_length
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
