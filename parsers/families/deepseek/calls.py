"""The calls of DeepSeek R1 and V3.1: a name and a JSON object between markers.

R1 writes `function`, the separator, the name, and the object in a code fence. V3.1 writes the
name, the separator and the object. Each is met in the other's output, so both are always read.
"""

import re

from parsers.families.deepseek.markers import (
    CALL_BEGIN,
    CALL_END,
    CALLS_BEGIN,
    CALLS_END,
    OUTPUT_BEGIN,
    OUTPUTS_BEGIN,
    SEPARATOR,
)
from parsers.reading.call import CallReader
from parsers.reading.json_arguments import object_mode, read_arguments, read_text, skip_rest
from parsers.reading.lexer import SPACE, Lexer, Mode, Step
from parsers.reading.state import NoCall, ReadState

_BOUNDS = (CALL_END, CALLS_END, CALL_BEGIN, CALLS_BEGIN)
_TYPE = "function"
_NAME = re.compile(r"[^\s<{`\"\ud800-\udfff]*")
_TICKS = re.compile(r"[\s`]*")
_OBJECT = object_mode(*_BOUNDS, "```")
_REST = Mode((*_BOUNDS, "```"), gap=True)
_UP_TO_BOUND = Mode(_BOUNDS)
_RAW_TEXT = Mode((*_BOUNDS, SEPARATOR))
_LONGEST_NAME, _LONGEST_HEADER = 256, 8
_HEADERS = ([CALL_BEGIN, SEPARATOR], [CALL_BEGIN, _TYPE, SEPARATOR])


class DeepSeekCalls:
    openers = (CALLS_BEGIN, CALL_BEGIN)
    bare_openers = ()
    strays = (CALL_END, CALLS_END, SEPARATOR)
    results = (OUTPUTS_BEGIN, OUTPUT_BEGIN)

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        """All that comes before the arguments is markup, but for one word, which is the name."""
        if opener in self.strays:
            raise NoCall
        lexer, start = state.lexer, state.lexer.offset
        parts: list[str] = []
        name, name_start = "", start
        while not name and len(parts) < _LONGEST_HEADER:
            yield from lexer.take(SPACE)
            name_start = lexer.offset
            part = yield from lexer.accept(*self.openers, SEPARATOR)
            part = part or (yield from lexer.take(_NAME, _LONGEST_NAME))
            if not part:
                break
            if part in (*self.openers, SEPARATOR) or not part.replace(_TYPE, ""):
                parts.append(part)
            else:
                name = part
        name_end = lexer.offset
        if not name and _TYPE in parts:  # a tool may have that very name
            parts.remove(name := _TYPE)
        if SEPARATOR not in parts:
            yield from lexer.take(SPACE)
            if (yield from lexer.accept(SEPARATOR)):
                parts.append(SEPARATOR)
        # Between calls an opener can only be one. Elsewhere it may be quoted.
        in_section = opener != CALLS_BEGIN and bool(state.call_starts)
        if not (SEPARATOR in parts or in_section or name in state.tools or (name and parts[1:])):
            raise NoCall

        call = CallReader(state, start)
        opened = in_section or parts[0] == CALLS_BEGIN
        if not opened or CALL_BEGIN not in parts:
            state.repair("missing_opener", start, start)
        elif SEPARATOR not in parts:
            state.repair("missing_separator", name_end, name_end)
        elif parts[not in_section :] not in _HEADERS:
            state.repair("repeated_marker", start)
        if _TYPE not in parts and (not opened or name_end == lexer.offset):
            # Part of the header has gone out as content.
            call.doubtful = state.prose.last_line.endswith(_TYPE)
        if SEPARATOR not in parts and name not in state.tools:
            name = name.removeprefix(_TYPE)
        call.identify(name, name_start, name_end)
        return (yield from _read_body(call))

    def read_trailer(self, state: ReadState) -> Step[bool]:
        lexer, start = state.lexer, state.lexer.offset
        if marker := (yield from lexer.accept(CALLS_END, CALL_END)):
            if marker == CALL_END:
                state.repair("spare_markup", start)
            return True
        if (yield from lexer.take(_TICKS)):
            if lexer.unread and not (yield from lexer.peek(*_BOUNDS)):
                return False
            state.repair("spare_markup", start)
            return True
        word = yield from lexer.take(_NAME, _LONGEST_NAME)
        if not (yield from lexer.peek(SEPARATOR, *([CALL_BEGIN] if word == _TYPE else []))):
            return False
        lexer.rewind(start)
        yield from self.read_call(state, CALL_BEGIN)
        return True

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        yield from ()


def _read_body(call: CallReader) -> Step[bool]:
    lexer = call.lexer
    yield from lexer.accept("\n")
    whole = yield from read_text(call, _RAW_TEXT)
    call.doubtful |= whole and not (yield from lexer.peek(CALL_END))  # only that shows its end
    if not whole:
        yield from lexer.take(_TICKS)
        while (yield from lexer.accept(SEPARATOR, "json", "JSON")):
            yield from lexer.take(_TICKS)
        whole = yield from read_arguments(call, _OBJECT)
    if whole:
        yield from skip_rest(call)
        if (yield from lexer.accept(CALL_END)):
            call.finish()
            return True
        if (yield from lexer.peek(*_BOUNDS)) or (not lexer.unread and call.pieces):
            call.finish_unclosed(CALL_END)
            return False

    marker = yield from call.abandon(_REST)
    if marker == "```":
        marker = yield from lexer.scan(_UP_TO_BOUND)
    if marker != CALL_END:
        lexer.rewind(lexer.edge)
    return marker == CALL_END
