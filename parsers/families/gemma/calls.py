"""Gemma's calls: `<|tool_call>call:NAME{...}<tool_call|>`, with `values.py` between the braces."""

import re

from parsers.families.gemma.markers import CALL, CALL_END, PREFIX, QUOTE
from parsers.families.gemma.values import Arguments
from parsers.reading.arguments.in_json import skip_braces
from parsers.reading.call import CUT_HEADER, CallReader
from parsers.reading.lexer import SPACE, Lexer, Step
from parsers.reading.state import NoCall, ReadState

_HEADER = re.compile(r"[^\s<{}(\ud800-\udfff]*")
_LONGEST_HEADER = 300


class GemmaCalls:
    openers = (CALL,)
    bare_openers = (f"\n{PREFIX}",)
    inner_markers = (CALL_END, QUOTE)
    results = ()  # a result's marker is a stop token

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        lexer, start = state.lexer, state.lexer.offset
        if opener in self.inner_markers:
            raise NoCall
        bare = not (yield from lexer.accept(CALL))
        yield from lexer.take(SPACE)
        while (yield from lexer.accept(CALL)):
            state.repair("repeated_marker", lexer.start_of(CALL))
        header_start = lexer.offset
        header = yield from lexer.take(_HEADER, _LONGEST_HEADER)
        header_end = lexer.offset
        name = header.removeprefix(PREFIX)
        is_declared = bool(state.tool_meant(name))
        yield from lexer.take(SPACE)
        has_object = yield from lexer.accept("{", "(")
        if not name or not (has_object or (is_declared and not bare)):
            raise NoCall

        call = CallReader(state, start)
        if bare:
            state.repair("missing_opener", start, start, CALL)
        if header != PREFIX + name:
            state.repair("broken_tag", header_start, header_end, PREFIX + name)
            if state.prose.last_line.endswith(PREFIX.rstrip(":")):
                call.reject(CUT_HEADER)
        call.identify(name, header_start, header_end)
        if bare and is_declared:
            state.recognise_call()  # `call:NAME{` with a declared name is always a call
        if not has_object or (yield from Arguments(call).read(has_object)):
            end = lexer.offset
            if has_object and (yield from skip_braces(lexer)):
                state.repair("unbalanced_braces", end)
            if (yield from lexer.accept(CALL_END)):
                call.finish()
                return True
            if has_object and (not lexer.unread or (yield from lexer.peek(CALL))):
                call.finish_unclosed(CALL_END)
                return False
        yield from call.abandon_until(CALL)  # a closer on the way may be part of a string
        return False

    def read_after_call(self, state: ReadState) -> Step[bool]:
        if spare := (yield from state.lexer.accept(CALL_END, "}")):
            state.repair("spare_markup", state.lexer.start_of(spare))
        return bool(spare)

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        yield from ()
