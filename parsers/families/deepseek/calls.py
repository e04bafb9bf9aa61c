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
    SEPARATOR,
)
from parsers.reading.json_arguments import FENCES, object_mode, read_arguments, skip_rest
from parsers.reading.lexer import SPACE, Mode, Step
from parsers.reading.state import CallReader, NoCall, ReadState

_BOUNDS = (CALL_END, CALLS_END, CALL_BEGIN, CALLS_BEGIN)
_NAME = re.compile(r"[^\s<{`\"\ud800-\udfff]*")
_OBJECT = object_mode(*_BOUNDS, "```")
_REST = Mode((*_BOUNDS, "```"), gap=True)
_AFTER_FENCE = Mode(_BOUNDS)


class DeepSeekCalls:
    openers = (CALLS_BEGIN, CALL_BEGIN)
    bare_openers = ()

    def read_call(self, state: ReadState, opener: str, start: int) -> Step[bool]:
        lexer, openers = state.lexer, [opener]
        yield from lexer.take(SPACE)
        while another := (yield from lexer.accept(*self.openers)):
            openers.append(another)
            yield from lexer.take(SPACE)
        name = yield from lexer.take(_NAME, 256)
        yield from lexer.take(SPACE)
        separated = yield from lexer.accept(SEPARATOR)
        # Between calls an opener can only be one. Elsewhere it may be quoted.
        in_section = opener == CALL_BEGIN and bool(state.call_starts)
        if not (separated or in_section or name in state.tools or (name and len(openers) > 1)):
            raise NoCall
        if separated and name == "function":
            yield from lexer.take(SPACE)
            name = (yield from lexer.take(_NAME, 256)) or name

        call = CallReader(state, start)
        if openers != [CALLS_BEGIN, CALL_BEGIN] and not in_section:
            state.repair("missing_opener" if len(openers) == 1 else "repeated_marker")
        if not separated:
            state.repair("missing_separator")
        call.identify(name)
        return (yield from _read_body(call))

    def read_trailer(self, state: ReadState) -> Step[bool]:
        lexer, start = state.lexer, state.lexer.offset
        if (yield from lexer.accept(CALLS_END, CALL_END)):
            return True
        if not (yield from lexer.take(_NAME, 256)) or not (yield from lexer.peek(SEPARATOR)):
            return False
        state.repair("missing_opener")
        lexer.rewind(start)
        yield from self.read_call(state, CALL_BEGIN, start)
        return True


def _read_body(call: CallReader) -> Step[bool]:
    lexer = call.lexer
    yield from lexer.take(SPACE)
    yield from lexer.accept(SEPARATOR)
    yield from lexer.accept(*FENCES)
    if (yield from read_arguments(call, _OBJECT)):
        yield from skip_rest(call)
        if (yield from lexer.accept(CALL_END)):
            call.finish()
            return True
        if (yield from lexer.peek(*_BOUNDS)) or (not lexer.unread and call.has_arguments):
            call.state.repair("missing_closer")
            call.finish()
            return False

    marker = yield from call.abandon(_REST)
    if marker == "```":
        marker = yield from lexer.scan(_AFTER_FENCE)
    if marker != CALL_END:
        lexer.rewind(lexer.edge)
    return marker == CALL_END
