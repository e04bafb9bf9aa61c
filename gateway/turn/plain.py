"""A completion's tokens as text. No marker means anything here, so all of it is content."""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from parsers import StreamParser, Vocabulary
from parsers.events import Content, Event, Finish, FinishReason
from parsers.position import Position, ResumePoint


@dataclass(frozen=True, slots=True)
class Plain:
    hidden: Collection[int] = ()  # tokens that have no text
    echo: str | None = None  # the prompt's text, if the output is to begin with it
    # The client wants only the prompt scored, so the one sampled token is dropped.
    only_echo: bool = False


class PlainParser:
    """Stands in for a `StreamParser`. Every token falls within the span of some delta."""

    in_reasoning = False
    reasoning_tokens = 0
    answer_start = None

    def __init__(self, vocabulary: Vocabulary, stops: Collection[int], plain: Plain) -> None:
        self.tokens = 0
        self.stopped = False
        self._piece = vocabulary.piece
        self._stops = stops
        self._plain = plain
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._spanned = 0

    @property
    def mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def feed(self, tokens: Sequence[int]) -> list[Event]:
        if self.stopped or self._plain.only_echo:
            return []
        pieces = []
        for token in tokens:
            self.tokens += 1
            if token in self._stops:
                self.stopped = True
                break
            if token not in self._plain.hidden:
                pieces.append(self._piece(token))
        return self._content(self._decoder.decode(b"".join(pieces)))

    def finish(self, reason: FinishReason) -> list[Event]:
        reason = "stop" if self.stopped else "length" if self._plain.only_echo else reason
        # Half a character at the limit is no text, and is left out.
        rest = self._decoder.decode(b"", final=reason == "stop")
        return [*self._content(rest), Finish(reason, False, self.tokens, self.tokens)]

    def resume_point(self, call: int | None = None) -> ResumePoint:
        return ResumePoint(self.tokens, Position.CONTENT, 0)

    def _content(self, text: str) -> list[Event]:
        if not text:
            return []
        start, self._spanned = self._spanned, self.tokens
        return [Content(text, start, self.tokens)]


Parser: TypeAlias = StreamParser | PlainParser
