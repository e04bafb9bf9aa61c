"""A call that is one JSON object, `{"name": ..., "arguments": ...}`, with its keys in any order.

That is Qwen3's call. A model of any family also writes it when it forgets its markers, and such a
call with no opener is *bare*.
"""

import re

from parsers.markers import as_text
from parsers.reading.arguments.in_json import (
    OBJECT,
    QUOTES,
    read_arguments,
    read_string,
    skip_braces,
)
from parsers.reading.call import CallReader
from parsers.reading.lexer import REST_OF_STRING, SPACE, Lexer, Mode, Step
from parsers.reading.repairs import keys, members
from parsers.reading.state import ReadState

_ARGUMENTS = ("arguments", "parameters")
# A key like these shows that the object is a call, though not one that can be read.
_LIKE_ARGUMENTS = re.compile(r"arg\w*|param\w*|inputs?", re.IGNORECASE)
_KEYS = tuple(q + key + q for q in QUOTES for key in ("name", *_ARGUMENTS, "id", "type"))
_COMMA = re.compile(r"[\s,]*")


def read_members(call: CallReader, mode: Mode) -> Step[bool]:
    """Read the object from after its first brace. False if it breaks off."""
    lexer, state, has_arguments = call.lexer, call.state, False
    others: set[str] = set()  # keys such as `id`, whose values are dropped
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
                call.identify(value, start)
            else:
                others.add(key)
        else:
            return False
    if not has_arguments and not others.isdisjoint(call.tool.properties):
        call.reject("a parameter stands outside the arguments")

    start = lexer.offset
    if not (braces := (yield from skip_braces(lexer))):
        if not call.pieces or (lexer.unread and as_text(lexer.unread)[0] != "<"):
            return False
        if _could_close_earlier("".join(call.pieces)):
            call.reject("a brace is missing, and may belong in more than one place")
    if braces != 1:
        state.repair("unbalanced_braces", start, meant="}")
    return True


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
    is_whole = yield from read_members(call, OBJECT)
    # A brace that came too early leaves arguments outside the object.
    if is_whole and not (yield from lexer.peek(",", "]", *QUOTES)):
        yield from lexer.accept(*closers)
        if _is_definition(call):
            call.reject("it is the tool's definition, and not its arguments", start)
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


def _is_definition(call: CallReader) -> bool:
    """Whether the arguments are a schema, as when a model repeats a tool from its prompt."""
    found = keys("".join(call.pieces)) or ()
    return "type" in found and "properties" in found and "properties" not in call.tool.properties


def _could_close_earlier(arguments: str) -> bool:
    """Whether the last value is an object in which a lost brace may have joined two levels."""
    last = (members(arguments) or [("", "")])[-1][1]
    return last.rstrip().endswith("}") and "," in last


def _read_quoted(lexer: Lexer) -> Step[str | None]:
    quote = yield from lexer.accept(*QUOTES)
    return (yield from read_string(lexer, quote)) if quote else None


def _skip_object(lexer: Lexer) -> Step[bool]:
    depth = int(bool((yield from lexer.accept("{"))))
    while depth and (marker := (yield from lexer.scan(OBJECT))):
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
