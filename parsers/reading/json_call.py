"""Calls in JSON: one object, `{"name": ..., "arguments": ...}`, or arguments after a header.

The one object is Qwen3's call. A model of any family also writes it when it forgets its markers,
and such a call with no opener is *bare*.
"""

import re

from parsers.reading.arguments.in_json import (
    QUOTES,
    TICKS_AND_SPACE,
    object_mode,
    read_arguments,
    read_string,
    read_text,
    skip_braces,
    skip_rest,
)
from parsers.reading.call import CallReader
from parsers.reading.lexer import REST_OF_STRING, SPACE, Lexer, Mode, Step
from parsers.reading.repairs import members
from parsers.reading.state import NoCall, ReadState

_ARGUMENTS = ("arguments", "parameters")
# A key like these shows that the object is a call, though not one that can be read.
_LIKE_ARGUMENTS = re.compile(r"arg\w*|param\w*|inputs?", re.IGNORECASE)
_KEYS = tuple(q + key + q for q in QUOTES for key in ("name", *_ARGUMENTS, "id", "type"))
_COMMA = re.compile(r"[\s,]*")
_OBJECT = object_mode()


def read_members(call: CallReader, mode: Mode, bounds: tuple[str, ...], bare: bool) -> Step[bool]:
    """Read the object from after its first brace. False if it breaks off.

    `bounds` are the markers that may follow it. A `bare` object has no opener, so it is no call
    unless it names a declared tool.
    """
    lexer, state, has_arguments = call.lexer, call.state, False
    while key := (yield from _read_key(lexer)):
        start = lexer.offset
        if key in _ARGUMENTS and not has_arguments:
            has_arguments = True
            if not (yield from read_arguments(call, mode)):
                return False
        elif key not in _ARGUMENTS and (quote := (yield from lexer.accept(*QUOTES))):
            value = yield from read_string(lexer, quote)
            if value is None or (key == "name" and call.name is not None):
                return False
            if key == "name":
                if bare and not state.tool_meant(value):
                    raise NoCall
                call.identify(value, start)
        else:
            return False

    start = lexer.offset
    if braces := (yield from skip_braces(lexer)):
        # A brace that came too early leaves arguments outside the object.
        whole = not (yield from lexer.peek(",", "]", *QUOTES))
    else:
        at_end = not lexer.unread or (yield from lexer.peek(*bounds))
        whole = has_arguments and bool(at_end) and bool(call.pieces)
        if whole and _could_close_earlier("".join(call.pieces)):
            call.reject("a brace is missing, and may belong in more than one place")
    if whole and braces != 1:
        state.repair("unbalanced_braces", start, meant="}")
    return whole


def read_bare_call(state: ReadState, *closers: str, is_slip: bool = True) -> Step[bool]:
    """Read JSON in the shape of a call to a declared tool, with any closer that follows.

    False, and nothing read, if there is no such JSON at the cursor. In a format whose calls have no
    opener, this is no slip.
    """
    lexer, start = state.lexer, state.lexer.offset
    may_call = state.reads_bare_calls and start >= state.tried_until
    has_shape = may_call and (yield from _has_shape_of_call(state))
    if not has_shape:
        state.rule_out_calls()
    lexer.rewind(start)
    if not has_shape:
        return False
    state.enter_calls()
    call = CallReader(state, start)
    lexer.advance(1)
    if (yield from read_members(call, _OBJECT, closers, bare=False)):
        yield from lexer.accept(*closers)
        if is_slip:
            state.repair("missing_opener", start, start)
        call.finish()
    else:
        yield from call.abandon()
    return True


def _has_shape_of_call(state: ReadState) -> Step[bool]:
    """Whether an object begins with a declared name and its arguments, in either order."""
    lexer, tool, has_arguments = state.lexer, None, False
    if not (yield from lexer.accept("{")):
        return False
    while not (tool and has_arguments):
        yield from lexer.take(_COMMA)
        key = yield from _read_quoted(lexer)
        yield from lexer.take(SPACE)
        if key is None or not (yield from lexer.accept(":")):
            return False
        yield from lexer.take(SPACE)
        if key == "name" and not tool:
            if not (tool := state.tool_meant((yield from _read_quoted(lexer)) or "")):
                return False
        elif _LIKE_ARGUMENTS.fullmatch(key) and not has_arguments:
            if not (has_arguments := bool(tool or (yield from _skip_object(lexer)))):
                return False
        elif key not in ("id", "type") or (yield from _read_quoted(lexer)) is None:
            return False
    return True


def _could_close_earlier(arguments: str) -> bool:
    """Whether the last value is an object in which a lost brace may have joined two levels."""
    last = (members(arguments) or [("", "")])[-1][1]
    return last.rstrip().endswith("}") and "," in last


def _read_quoted(lexer: Lexer) -> Step[str | None]:
    quote = yield from lexer.accept(*QUOTES)
    return (yield from read_string(lexer, quote)) if quote else None


def _skip_object(lexer: Lexer) -> Step[bool]:
    depth = int(bool((yield from lexer.accept("{"))))
    while depth and (marker := (yield from lexer.scan(_OBJECT))):
        depth += (marker == "{") - (marker == "}")
        if marker in QUOTES and (yield from lexer.scan(REST_OF_STRING[marker])) != marker:
            break
        if not depth:
            return True
    return False


def _read_key(lexer: Lexer) -> Step[str | None]:
    yield from lexer.take(_COMMA)
    start = lexer.offset
    key = yield from lexer.accept(*_KEYS)
    yield from lexer.take(SPACE)
    if not key or not (yield from lexer.accept(":")):
        lexer.rewind(start)
        return None
    yield from lexer.take(SPACE)
    return key[1:-1]


class JsonBody:
    """The JSON arguments and the closer of a call whose name was in a header."""

    def __init__(self, separator: str, bounds: tuple[str, ...]) -> None:
        """`separator` ends a header. `bounds` end or begin calls, and the first is the closer."""
        self._separator, self._bounds, self._closer = separator, bounds, bounds[0]
        self._object = object_mode(*bounds, "```")
        self._rest = Mode((*bounds, "```"), trims=True)
        self._up_to_bound, self._raw_text = Mode(bounds), Mode((*bounds, separator))

    def read(self, call: CallReader) -> Step[bool]:
        """Read to the end of the call. True if its own closer was there."""
        lexer, closer = call.lexer, self._closer
        yield from lexer.accept("\n")
        whole = yield from read_text(call, self._raw_text)
        if whole and not (yield from lexer.peek(closer)):
            call.reject("no closer shows where its text ends")
        if not whole:
            yield from lexer.take(TICKS_AND_SPACE)
            while (yield from lexer.accept(self._separator, "json", "JSON")):
                yield from lexer.take(TICKS_AND_SPACE)
            whole = yield from read_arguments(call, self._object)
        if whole:
            yield from skip_rest(call)
            if (yield from lexer.accept(closer)):
                call.finish()
                return True
            if (yield from lexer.peek(*self._bounds)) or (not lexer.unread and call.pieces):
                call.finish_unclosed(closer)
                return False

        marker = yield from call.abandon(self._rest)
        if marker == "```":
            marker = yield from lexer.scan(self._up_to_bound)
        if marker != closer:
            lexer.rewind(lexer.text_end)
        return marker == closer
