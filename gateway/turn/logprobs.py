"""Logprobs, matched to the content that their tokens became. Reasoning and markers have none."""

from collections.abc import Sequence

from engine_adapter.protocol import Logprob
from gateway.turn.parts import LogprobContent, Part, TokenLogprob
from parsers import Vocabulary
from parsers.events import Content


class Logprobs:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.sent: list[TokenLogprob] = []
        self._vocabulary = vocabulary
        self._waiting: dict[int, Logprob] = {}  # by position in the turn

    def add(self, position: int, logprobs: Sequence[Logprob]) -> None:
        self._waiting.update(enumerate(logprobs, position))

    def rewind(self, keep: int) -> None:
        self._waiting = {at: logprob for at, logprob in self._waiting.items() if at < keep}

    def attach(self, parts: list[Part]) -> list[Part]:
        return [self._with_logprobs(part) if isinstance(part, Content) else part for part in parts]

    def _with_logprobs(self, content: Content) -> LogprobContent:
        piece = self._vocabulary.piece
        # A token that two deltas share goes with the first.
        found = (self._waiting.pop(at, None) for at in range(content.start, content.end))
        logprobs = [
            TokenLogprob(piece(each.token), each.logprob, [(piece(id_), p) for id_, p in each.top])
            for each in found
            if each is not None
        ]
        self.sent += logprobs
        return LogprobContent(content.text, logprobs)
