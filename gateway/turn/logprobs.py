"""Logprobs, matched to the content that their tokens became. Reasoning and markers have none."""

from collections.abc import Sequence

from engine_adapter.protocol import Logprob
from gateway.turn.release import Part, ScoredContent, TokenLogprob
from parsers import Vocabulary
from parsers.events import Content


class Scores:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.sent: list[TokenLogprob] = []
        self._vocabulary = vocabulary
        self._waiting: dict[int, Logprob] = {}  # by position in the turn

    def add(self, position: int, logprobs: Sequence[Logprob]) -> None:
        self._waiting.update(enumerate(logprobs, position))

    def rewind(self, keep: int) -> None:
        self._waiting = {at: logprob for at, logprob in self._waiting.items() if at < keep}

    def attach(self, parts: list[Part]) -> list[Part]:
        return [self._scored(part) if isinstance(part, Content) else part for part in parts]

    def _scored(self, content: Content) -> ScoredContent:
        piece = self._vocabulary.piece
        # A token that two deltas share is scored with the first.
        logprobs = (self._waiting.pop(at, None) for at in range(content.start, content.end))
        scores = [
            TokenLogprob(piece(each.token), each.logprob, [(piece(id_), p) for id_, p in each.top])
            for each in logprobs
            if each is not None
        ]
        self.sent += scores
        return ScoredContent(content.text, scores)
