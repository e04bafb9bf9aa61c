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
from parsers.reading.arguments.in_json import TICKS_AND_SPACE
from parsers.reading.call import CUT_HEADER, CallReader
from parsers.reading.json_call import JsonBody
from parsers.reading.lexer import SPACE, Lexer, Step
from parsers.reading.state import NoCall, ReadState

_BOUNDS = (CALL_END, CALLS_END, CALL_BEGIN, CALLS_BEGIN)
_TYPE = "function"
_NAME = re.compile(r"[^\s<{`\"\ud800-\udfff]*")
_BODY = JsonBody(SEPARATOR, _BOUNDS)
_LONGEST_NAME, _LONGEST_HEADER = 256, 8
_HEADERS = ([CALL_BEGIN, SEPARATOR], [CALL_BEGIN, _TYPE, SEPARATOR])


class DeepSeekCalls:
    openers = (CALLS_BEGIN, CALL_BEGIN)
    bare_openers = ()
    inner_markers = (CALL_END, CALLS_END, SEPARATOR)
    results = (OUTPUTS_BEGIN, OUTPUT_BEGIN)

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        """Read a call. Its header may have markers in any order, and its one word is the name."""
        if opener in self.inner_markers:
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
        if not name and _TYPE in parts:  # a tool may itself be called `function`
            parts.remove(name := _TYPE)
        if SEPARATOR not in parts:
            yield from lexer.take(SPACE)
            if (yield from lexer.accept(SEPARATOR)):
                parts.append(SEPARATOR)
        # Between calls an opener always begins a call. Elsewhere it may be quoted.
        in_section = opener != CALLS_BEGIN and bool(state.call_starts)
        if not (SEPARATOR in parts or in_section or name in state.tools or (name and parts[1:])):
            raise NoCall

        call = CallReader(state, start)
        opened = in_section or parts[0] == CALLS_BEGIN
        if not opened or CALL_BEGIN not in parts:
            lost = CALLS_BEGIN * (not opened) + CALL_BEGIN * (CALL_BEGIN not in parts)
            state.repair("missing_opener", start, start, lost)
        elif SEPARATOR not in parts:
            state.repair("missing_separator", name_end, name_end, SEPARATOR)
        elif parts[not in_section :] not in _HEADERS:
            is_typed = any(_TYPE in part for part in parts)
            header = _TYPE + SEPARATOR + name if is_typed else name + SEPARATOR
            meant = CALLS_BEGIN * (not in_section) + CALL_BEGIN + header
            state.repair("repeated_marker", start, meant=meant)
        may_be_cut = _TYPE not in parts and (not opened or name_end == lexer.offset)
        if may_be_cut and state.prose.last_line.endswith(_TYPE):
            call.reject(CUT_HEADER)
        if SEPARATOR not in parts and name not in state.tools:
            name = name.removeprefix(_TYPE)
        call.identify(name, name_start, name_end)
        return (yield from _BODY.read(call))

    def read_after_call(self, state: ReadState) -> Step[bool]:
        lexer, start = state.lexer, state.lexer.offset
        if marker := (yield from lexer.accept(CALLS_END, CALL_END)):
            if marker == CALL_END:
                state.repair("spare_markup", start)
            return True
        if (yield from lexer.take(TICKS_AND_SPACE)):
            # After a tentative call, the backticks may close the code that quotes it.
            if (lexer.unread or state.tentative) and not (yield from lexer.peek(*_BOUNDS)):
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
