"""Matches the literal markup of a description. Its whitespace may vary, and nothing else may."""

import functools
import re
from collections.abc import Iterable

from parsers.reading.lexer import SPACE, Lexer, Step

MARKER = re.compile("[\ud800-\udfff]")
_PIECE = re.compile(r"[{}\[\],:\ud800-\udfff]|[^\s{}\[\],:\ud800-\udfff]+")
_HEAD = re.compile(r"[^>\ud800-\udfff]*.?", re.DOTALL)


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
    start = lexer.offset
    for piece in pieces(literal):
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
