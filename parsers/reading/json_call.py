"""A call as one JSON object, `{"name": ..., "arguments": ...}`.

That is Qwen3's call, and what a model of any family writes when it forgets its format's markers.
"""

import re

from parsers.reading.call import CallReader
from parsers.reading.json_arguments import (
    QUOTES,
    object_mode,
    read_arguments,
    read_string,
    skip_braces,
)
from parsers.reading.lexer import REST_OF_STRING, SPACE, Lexer, Mode, Step
from parsers.reading.state import NoCall, ReadState

_ARGUMENTS = ("arguments", "parameters")
# With another such key the call cannot be read, but it is a call, and can be written again.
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
    if whole and braces != 1:
        state.repair("unbalanced_braces", start, meant="}")
    return whole


def read_bare_call(state: ReadState, closer: str) -> Step[bool]:
    """Read JSON in the shape of a call to a declared tool, with the `closer` if that follows.

    False, and nothing read, if there is no such JSON at the cursor.
    """
    lexer, start = state.lexer, state.lexer.offset
    may_call = state.reads_bare_calls and start >= state.tried
    has_shape = may_call and (yield from _has_shape_of_call(state))
    if not has_shape:
        state.rule_out_calls()
    lexer.rewind(start)
    if not has_shape:
        return False
    state.enter_calls()
    call = CallReader(state, start)
    lexer.advance(1)
    if (yield from read_members(call, _OBJECT, (closer,), bare=False)):
        yield from lexer.accept(closer)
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
