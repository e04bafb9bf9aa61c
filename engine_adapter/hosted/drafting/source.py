"""Guesses that cost forward passes: of a smaller model, or of a head on the model itself.

A source reads a sequence only when it is asked to guess, so it costs next to nothing while
speculation is backed off. It takes its likeliest token, which makes a draft a fixed guess like any
other, and says how sure it is.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.lookup import Guess
from engine_adapter.hosted.model.batch import Piece
from engine_adapter.hosted.model.runner import Runner
from engine_adapter.hosted.scheduling.sequence import Sequence

_GRADES = 5
# A guess's kind, by the probability that the source gave it, and how often that kind is right
# until the engine has seen better.
CONFIDENCES = {f"source {grade}": (grade + 0.5) / _GRADES for grade in range(_GRADES)}
_KINDS = list(CONFIDENCES)


class DraftSource(ABC):
    def __init__(self, runner: Runner, costs: Costs, step_tokens: int) -> None:
        self.costs = costs
        # On a GPU, looking at a guess before making the next would leave the device idle.
        self.stepwise = runner.device.type == "cpu"
        self._runner = runner
        self._step_tokens = step_tokens

    def follows(self, sequence: Sequence) -> bool:
        """Whether it could guess for this sequence in this step."""
        return True

    def seconds(self, sequences: int, keys: int, count: int) -> float:
        """What `count` guesses each take, for sequences with `keys` tokens between them."""
        return count * self.costs(sequences, keys, keys)

    def guesses(self, sequences: list[Sequence], count: int) -> Iterator[dict[Sequence, Guess]]:
        """Up to `count` rounds, each with the next guess for every sequence that it has read.

        If it is `stepwise`, a round that is never taken is never computed.
        """
        try:
            reading, budget = {}, self._step_tokens
            for sequence in sequences:
                if budget > 0 and (piece := self._unread(sequence, count, budget)):
                    reading[sequence] = piece
                    budget -= piece.settled - piece.start - 1
            if not reading:
                return
            logits = self._runner.forward(list(reading.values()))
            for sequence, piece in reading.items():
                self._have_read(sequence, piece)
            if ready := {sequence: piece for sequence, piece in reading.items() if piece.wanted}:
                for picks in self._fetched(self._rounds(logits, list(ready.values()), count)):
                    yield {
                        sequence: Guess(token, _KINDS[grade])
                        for sequence, token, grade in zip(ready, *picks, strict=True)
                    }
        except Exception:
            for sequence in sequences:  # their memory is in an unknown state
                self.forget(sequence)
            raise

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def _unread(self, sequence: Sequence, count: int, budget: int) -> Piece | None:
        """What to read next, with room for `count` guesses. It wants logits if that is all."""

    @abstractmethod
    def _have_read(self, sequence: Sequence, piece: Piece) -> None: ...

    def _rounds(self, logits: Tensor, pieces: list[Piece], count: int) -> Iterator[Tensor]:
        yield (picks := self._pick(logits))
        for ahead in range(count - 1):
            onward = [
                Piece([0], piece.end + ahead, piece.end, piece.blocks, piece.seat, wanted=1)
                for piece in pieces
            ]
            yield (picks := self._pick(self._runner.forward(onward, picks[0])))

    def _pick(self, logits: Tensor) -> Tensor:
        """Each row's likeliest token, and below them their grades of confidence."""
        chances, columns = logits.softmax(dim=-1).max(dim=-1)
        grades = (chances * _GRADES).long().clamp_(0, _GRADES - 1)
        return torch.stack((self._runner.token_ids(columns), grades))

    def _fetched(self, rounds: Iterator[Tensor]) -> Iterable[list[list[int]]]:
        if self.stepwise:
            return (picks.tolist() for picks in rounds)
        return torch.stack(list(rounds)).tolist()
