"""Guesses that cost forward passes: of a smaller model, or of a head on the model itself.

A source reads a sequence only when asked to guess, so it costs almost nothing while speculation is
backed off. It always takes its likeliest token, so that its drafts are verified like any others,
and it reports its confidence.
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
# The kinds of guess, by the probability that the source gave them, and how often each is assumed to
# be right until the engine has measured it.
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
        """Whether the source could guess for this sequence in this step."""
        return True

    def seconds(self, sequences: int, keys: int, count: int) -> float:
        """The time for `count` guesses for each of some sequences, with `keys` tokens in all."""
        return count * self.costs(sequences, keys, keys)

    def guesses(self, sequences: list[Sequence], count: int) -> Iterator[dict[Sequence, Guess]]:
        """Up to `count` rounds, each with the next guess for every sequence that it has read.

        With `stepwise`, each round is computed only when the caller asks for it.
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
        """The tokens to read next, with room for `count` guesses after them."""

    @abstractmethod
    def _have_read(self, sequence: Sequence, piece: Piece) -> None:
        """Record that a piece from `_unread` has been run."""

    def _rounds(self, logits: Tensor, pieces: list[Piece], count: int) -> Iterator[Tensor]:
        yield (picks := self._pick(logits))
        for ahead in range(count - 1):
            onward = [
                Piece([0], piece.end + ahead, piece.end, piece.blocks, piece.state_slot, wanted=1)
                for piece in pieces
            ]
            yield (picks := self._pick(self._runner.forward(onward, picks[0])))

    def _pick(self, logits: Tensor) -> Tensor:
        """A (2, rows) tensor of each row's likeliest token, and its grade of confidence."""
        chances, columns = logits.softmax(dim=-1).max(dim=-1)
        grades = (chances * _GRADES).long().clamp_(0, _GRADES - 1)
        return torch.stack((self._runner.token_ids(columns), grades))

    def _fetched(self, rounds: Iterator[Tensor]) -> Iterable[list[list[int]]]:
        if self.stepwise:
            return (picks.tolist() for picks in rounds)
        return torch.stack(list(rounds)).tolist()
