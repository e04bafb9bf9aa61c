"""Matches the markup of a description. Its whitespace may vary, and nothing else may."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from parsers.description import HOLE, OPTIONAL_ID
from parsers.markers import as_text, marker
from parsers.reading.lexer import LONGEST_WORD, SPACE, Lexer, Step

MARKER = re.compile("[\ud800-\udfff]")
_PIECE = re.compile(r"[{}\[\],:\ud800-\udfff]|[^\s{}\[\],:\ud800-\udfff]+")
_HEAD = re.compile(r"[^>\ud800-\udfff]*.?", re.DOTALL)
_CLOSING_BRACKETS = ("</", marker("<") + "/")  # SmolLM3 ends calls with `</tool_response>`, a token
_ELEMENT = re.compile(r"[\w:]*")


class Found(NamedTuple):
    """A tag, or the word in a hole, and its offsets."""

    text: str
    start: int
    end: int


@functools.cache
def pieces(literal: str) -> tuple[str, ...]:
    """The parts of some markup between which whitespace is free."""
    return tuple(_PIECE.findall(literal))


def head(literal: str) -> str:
    """The start of some markup, up to its first marker or the end of its first tag."""
    found = _HEAD.match(literal.strip())
    return found[0] if found else ""


def shortest(literals: Iterable[str]) -> tuple[str, ...]:
    """Those that begin with no other one. The lexer takes the first that is whole."""
    distinct = [*dict.fromkeys(filter(None, literals))]
    return tuple(a for a in distinct if not any(a != b and a.startswith(b) for b in distinct))


def accept_markup(lexer: Lexer, literal: str) -> Step[bool]:
    """Read some markup, and any whitespace before it. If it is not there, read nothing."""
    start, parts = lexer.offset, pieces(literal)
    if len(parts) > 1 and (yield from lexer.accept(literal.rstrip())):
        return True  # the usual case, which is quicker
    for piece in parts:
        yield from lexer.take(SPACE)
        if not (yield from lexer.accept(piece)):
            lexer.rewind(start)
            return False
    return True


def peek_markup(lexer: Lexer, *literals: str) -> Step[bool]:
    """Whether one of these comes next. Nothing is read."""
    start = lexer.offset
    for literal in literals:
        if (yield from accept_markup(lexer, literal)):
            lexer.rewind(start)
            return True
    return False


def is_over(lexer: Lexer) -> Step[bool]:
    """Whether nothing but whitespace is left of the turn. If so, it is read."""
    start = lexer.offset
    yield from lexer.take(SPACE)
    if lexer.unread:
        lexer.rewind(start)
    return not lexer.unread


def read_pattern(lexer: Lexer, pattern: str, words: dict[str, Found]) -> Step[bool]:
    """Read markup with holes, and put the word for each hole in `words`.

    A hole that comes twice has to hold the same word. False leaves the cursor at the mismatch.
    """
    for is_optional, part in _parts(pattern):
        start = lexer.offset
        if not (yield from _read_holes(lexer, part, words)):
            if not is_optional:
                return False
            lexer.rewind(start)
    return True


@functools.cache
def _parts(pattern: str) -> list[tuple[bool, list[str]]]:
    return [(at % 2 == 1, HOLE.split(part)) for at, part in enumerate(OPTIONAL_ID.split(pattern))]


def _read_holes(lexer: Lexer, part: list[str], words: dict[str, Found]) -> Step[bool]:
    if not (yield from accept_markup(lexer, part[0])):
        return False
    for hole, literal in zip(part[1::2], part[2::2], strict=True):
        if hole != "{key}" or not part[0]:
            yield from lexer.take(SPACE)
        start = lexer.offset
        word = yield from lexer.take(_word(hole, literal[:1]), LONGEST_WORD)
        if not word or (hole == "{name}" and word.endswith("/")):  # that slash closes the tag
            return False
        if words.setdefault(hole, Found(word, start, lexer.offset)).text != word:
            return False
        if not (yield from accept_markup(lexer, literal)):
            return False
    return True


@functools.cache
def _word(hole: str, end: str) -> re.Pattern[str]:
    barred = r"<>\n" if hole == "{key}" else r"""\s"'<>(){}\[\],"""
    return re.compile(rf"[^{barred}{re.escape(end)}\ud800-\udfff]*")


def read_closer(lexer: Lexer, known: Iterable[str]) -> Step[Found | None]:
    """Read one of the `known` closers, or any `</word>`, and the whitespace before it."""
    cursor = lexer.offset
    yield from lexer.take(SPACE)
    start = lexer.offset
    for closer in known:
        if (yield from accept_markup(lexer, closer)):
            return Found(closer, start, lexer.offset)
    if (yield from lexer.accept(*_CLOSING_BRACKETS)):
        name = yield from lexer.take(_ELEMENT, LONGEST_WORD)
        if name not in ("", "think") and (yield from lexer.accept(">")):
            return Found(f"</{name}>", start, lexer.offset)
    lexer.rewind(cursor)
    return None


def ends_in_remains(text: str, markup: str) -> bool:
    """Whether text ends in what may be left of some markup that is missing after it."""
    last_word = "".join(text[-32:].lower().split()[-1:])
    words = re.findall("[a-z]{3,}", as_text(markup).lower())
    has_piece = any(word[:4] in last_word or last_word in (word[1:], word[2:]) for word in words)
    return last_word.endswith(tuple("<>/|")) or has_piece
