"""Finds markers in text that arrives a token at a time.

Readers are generators that read like ordinary recursive descent. Each `yield from` of a `Lexer`
method returns as soon as the text decides it, and suspends the reader until the next token if it
does not. Readers are resumed once per token, never per burst, so bursts cannot matter.

A reader may look ahead and `rewind`, but only over whitespace and a few tags, or once over a piece
of code. So each character is read a bounded number of times, and cost is linear.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from parsers.markers import CONTROLS, as_text

_T = TypeVar("_T")
Step: TypeAlias = Generator[None, None, _T]
"""Part of a reader: it yields to wait for a token, and returns what it read."""

Span: TypeAlias = tuple[int, int]

SPACE = re.compile(r"\s*")
NEWLINES = re.compile(r"\n*")
LONGEST_WORD = 256  # of a name, a key or a tag, which bounds the cost of looking ahead
_CONTROL = re.compile("|".join(CONTROLS))


@dataclass(frozen=True, eq=False, slots=True)
class Mode:
    """A kind of running text: what ends it, and how it is written into events."""

    markers: tuple[str, ...]
    trims: bool = False  # the newlines before a marker go with the marker
    escapes: str = ""  # a regex class of the characters that a backslash escapes
    render: Callable[[str], str] = as_text

    @functools.cache  # noqa: B019  (patterns are kept by a mode's identity, so it has to last)
    def with_markers(self, *markers: str) -> "Mode":
        return replace(self, markers=(*self.markers, *markers))


ANYTHING = Mode(())

# A backslash does not escape a marker, or it could hide the `</think>` after it.
REST_OF_STRING = {quote: Mode((quote, "\n"), escapes=r"[^<\ud800-\udfff]") for quote in "\"'"}
"""Ends at the closing quote, or at a raw newline, which shows that there was no string."""


@functools.cache
def up_to(marker: str) -> Mode:
    return Mode((marker,), trims=True)


class Spelling:
    """How one vocabulary shows the markers, and the patterns that find them."""

    def __init__(self, without_token: Iterable[str]) -> None:
        self._texts = {ord(marker): as_text(marker) for marker in without_token}
        self._patterns: dict[tuple[Mode, str], re.Pattern[str]] = {}

    def of(self, literal: str) -> str:
        return literal.translate(self._texts) if self._texts else literal

    def pattern(self, mode: Mode, stop_at: str = "") -> re.Pattern[str]:
        """Splits any text into certain `text`, `newlines`, and a whole or begun `marker`."""
        if (mode, stop_at) not in self._patterns:
            markers = [self.of(marker) for marker in (*mode.markers, stop_at) if marker]
            starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
            unit, found = ".", _any_of(marker for marker in markers if marker != "\\")
            if mode.escapes:
                lone_backslash = rf"\\(?!{mode.escapes}|\Z)"
                unit = rf"(?:[^\\]|\\{mode.escapes}|{lone_backslash})"
                found += f"|{lone_backslash}" if "\\" in markers else ""
                starts.add("\\")
            newlines = r"(?:(?<!\n)\n+)?" if mode.trims else ""
            self._patterns[mode, stop_at] = re.compile(
                rf"(?P<text>{unit}*?)(?P<newlines>{newlines})"
                rf"(?:(?P<marker>{found})|(?:{_any_of(starts)})?\Z)",
                re.DOTALL,
            )
        return self._patterns[mode, stop_at]


def _any_of(literals: Iterable[str]) -> str:
    return "|".join(map(re.escape, literals)) or "(?!)"


class Lexer:
    """A cursor over a turn's characters, which knows the tokens that each came from."""

    def __init__(self, spelling: Spelling) -> None:
        self.spelling = spelling
        self.offset = 0  # the cursor
        self.text_end = 0  # where the running text of the latest `scan` ends
        self.unread = ""  # what has arrived beyond the cursor
        self.ended = False  # the turn has stopped, so no more text will arrive
        self.stop_at = ""  # a marker that ends every `scan`, and stays unread
        self._characters: list[str] = []
        self._spans: list[Span] = []
        self._skipped: Span = (0, 0)

    def push(self, text: str, span: Span) -> None:
        self.unread += text
        self._characters += text
        self._spans += [span] * len(text)

    def held_by(self, token: int) -> str | None:
        """The text that the suspended `scan` holds back. None if some is older than `token`."""
        if self.text_end < len(self._spans) and self._spans[self.text_end][0] < token:
            return None
        return "".join(self._characters[self.text_end :])

    def skip(self, held: str, released: int, tokens: int) -> None:
        """Catch up with running text that was released without the lexer, up to `held`."""
        del self._characters[self.text_end :], self._spans[self.text_end :]
        self.offset, self.unread = self.text_end, ""
        self._skipped = (released - 1, released)
        self.push(held, (tokens - 1, tokens))

    def text(self, start: int, end: int | None = None) -> str:
        """The characters from `start` to `end`, or to the cursor."""
        return "".join(self._characters[start : self.offset if end is None else end])

    def span(self, start: int, end: int | None = None) -> Span:
        """The tokens of the characters from `start` to `end`, which must not be empty."""
        return self._spans[start][0], self._spans[(self.offset if end is None else end) - 1][1]

    def last_span(self) -> Span:
        """The tokens of the character before the cursor."""
        return max(self._spans[self.offset - 1], self._skipped) if self.offset else self._skipped

    def span_at(self, offset: int) -> Span:
        """The tokens of the character at `offset`, or of the last if none has come there."""
        return self._spans[offset] if offset < len(self._spans) else self.last_span()

    def advance(self, count: int) -> None:
        self.offset += count
        self.unread = self.unread[count:]

    def rewind(self, offset: int) -> None:
        self.unread = self.text(offset) + self.unread
        self.offset = offset

    def next_character(self) -> Step[str]:
        """The character at the cursor, which stays unread. Empty if the turn stops there."""
        while not self.unread and not self.ended:
            yield
        return self.unread[:1]

    def peek(self, *literals: str) -> Step[str | None]:
        """The first of the literals that stands at the cursor. It stays unread."""
        for literal in literals:
            wanted = self.spelling.of(literal)
            while not self.unread.startswith(wanted):
                if self.ended or not wanted.startswith(self.unread):
                    break
                yield
            else:
                return literal
        return None

    def accept(self, *literals: str) -> Step[str | None]:
        """Read the first of the literals that stands at the cursor."""
        if literal := (yield from self.peek(*literals)):
            self.advance(len(self.spelling.of(literal)))
        return literal

    def take_token(self) -> str:
        """Read the control token at the cursor, and return its text."""
        self.advance(len(text := self._token_at(self.offset)))
        return text

    def next_control(self, start: int) -> int:
        """The offset of the first control token that was read since an offset, or the cursor."""
        found = _CONTROL.search(self.text(start))
        return start + found.start() if found else self.offset

    def control_tokens(self, start: int) -> set[str]:
        """The texts of the control tokens that have been read since an offset."""
        return {
            self._token_at(start + found.start()) for found in _CONTROL.finditer(self.text(start))
        }

    def _token_at(self, start: int) -> str:
        end = start
        while end < len(self._spans) and self._spans[end] == self._spans[start]:
            end += 1
        return as_text(self.text(start, end))

    def start_of(self, literal: str) -> int:
        """The offset of a literal that has just been read."""
        return self.offset - len(self.spelling.of(literal))

    def take_arrived(self, run: re.Pattern[str]) -> None:
        """Read as much of a run as has arrived, without waiting."""
        found = run.match(self.unread)
        self.advance(found.end() if found else 0)

    def take(self, run: re.Pattern[str], limit: int | None = None) -> Step[str]:
        """Read a run of one class of characters, such as `SPACE`, up to `limit` of them."""
        start = self.offset
        while True:
            room = len(self.unread) if limit is None else start + limit - self.offset
            found = run.match(self.unread, 0, room)
            self.advance(found.end() if found else 0)
            if self.unread or self.ended:
                return self.text(start)
            yield

    def scan(self, mode: Mode, send: Callable[[int, int], None] | None = None) -> Step[str | None]:
        """Read running text, and return the marker that ends it, or None at the end or `stop_at`.

        `send` gets the offsets of each piece of text, as soon as that cannot be the start of a
        marker.
        """
        pattern = self.spelling.pattern(mode, self.stop_at)
        self.text_end = self.offset
        while True:
            found = pattern.match(self.unread)
            assert found, "the pattern matches any text"
            marker = found["marker"]
            if self.ended and not marker:
                self._release(self.offset + len(self.unread), send)
                self.advance(len(self.unread))
                return None
            if certain := found.end("text"):
                self._release(self.offset + certain, send)
            if marker == self.spelling.of(self.stop_at):
                self.advance(found.start("marker"))
                return None
            if marker:
                self.advance(found.end())
                return next(known for known in mode.markers if self.spelling.of(known) == marker)
            # Step over the newlines, so that a flood of them is read once. The last one stays,
            # because a marker may begin with it.
            self.advance(max(certain, found.end("newlines") - 1))
            yield

    def _release(self, text_end: int, send: Callable[[int, int], None] | None) -> None:
        start, self.text_end = self.text_end, text_end
        if send and start < text_end:
            send(start, text_end)
