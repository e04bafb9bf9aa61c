"""Kimi K2's calls: an id and a JSON object between markers, in a section.

The id, `functions.NAME:INDEX`, is the only place that names the tool. Its index is of no use here.
"""

import re

from parsers.families.kimi.markers import (
    ARGUMENTS,
    CALL,
    CALL_END,
    MISSPELT_SECTION,
    MISSPELT_SECTION_END,
    RESULT,
    SECTION,
    SECTION_END,
)
from parsers.reading.call import CUT_HEADER, CallReader
from parsers.reading.json_call import JsonBody
from parsers.reading.lexer import SPACE, Lexer, Step
from parsers.reading.state import NoCall, ReadState

_BODY = JsonBody(ARGUMENTS, (CALL_END, SECTION_END, MISSPELT_SECTION_END, CALL, SECTION))
_ID = re.compile(r'[^\s<{`"\ud800-\udfff]*')
_WHOLE_ID = re.compile(r"functions\.(.+):[0-9]+")
_BEFORE_NAME, _AFTER_NAME = re.compile(r"(?:functions?|[._:])*"), re.compile(r"[0-9_:]*")
_LONGEST_ID, _MOST_OPENERS = 300, 4


class KimiCalls:
    openers = (SECTION, CALL, MISSPELT_SECTION)
    bare_openers = ()
    inner_markers = (CALL_END, SECTION_END, ARGUMENTS, MISSPELT_SECTION_END)
    results = (RESULT,)

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        lexer, start = state.lexer, state.lexer.offset
        if opener in self.inner_markers:
            raise NoCall
        found: list[str] = []
        while len(found) < _MOST_OPENERS and (marker := (yield from lexer.accept(*self.openers))):
            found.append(marker)
            yield from lexer.take(SPACE)
        id_start = lexer.offset
        id = yield from lexer.take(_ID, _LONGEST_ID)
        id_end = lexer.offset
        yield from lexer.take(SPACE)
        separated = yield from lexer.accept(ARGUMENTS)
        whole = _WHOLE_ID.fullmatch(id)
        names = [whole[1]] if whole else _names_in(id, state)
        # Between calls an opener always begins a call. Elsewhere it may be quoted.
        in_section = opener == CALL and bool(state.call_starts)
        if not (separated or in_section or names):
            raise NoCall

        call = CallReader(state, start)
        due = [SECTION, CALL][in_section:]
        if MISSPELT_SECTION in found:
            state.repair("broken_tag", start, id_start, "".join(due))
        elif CALL not in found or not (in_section or SECTION in found):
            lost = "".join(marker for marker in due if marker not in found)
            state.repair("missing_opener", start, start, lost)
        elif found != due:
            state.repair("repeated_marker", start, id_start, "".join(due))
        if not separated:
            state.repair("missing_separator", id_end, id_end, ARGUMENTS)
        if names and not whole:
            state.repair("tool_name", id_start, id_end, names[0])
        if not whole and state.prose.last_line.endswith("functions"):
            call.reject(CUT_HEADER)
        if len(names) > 1:
            call.reject("its id fits more than one tool")
        call.identify(names[0] if names else id, id_start, id_end)
        return (yield from _BODY.read(call))

    def read_after_call(self, state: ReadState) -> Step[bool]:
        lexer, start = state.lexer, state.lexer.offset
        if marker := (yield from lexer.accept(SECTION_END, MISSPELT_SECTION_END, CALL_END)):
            if marker == CALL_END:
                state.repair("spare_markup", start)
            elif marker != SECTION_END:
                state.repair("broken_tag", start, meant=SECTION_END)
            return True
        if not (yield from lexer.peek("functions")):
            return False
        # The next call may have lost its opener.
        id = yield from lexer.take(_ID, _LONGEST_ID)
        is_call = _WHOLE_ID.fullmatch(id) or (yield from lexer.peek(ARGUMENTS, CALL, "{"))
        lexer.rewind(start)
        if is_call:
            yield from self.read_call(state, CALL)
        return bool(is_call)

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        yield from ()


def _names_in(id: str, state: ReadState) -> list[str]:
    """The declared tools that an id may name, if it has lost its prefix or its punctuation."""
    names = []
    for name in state.tools:
        before, found, after = id.rpartition(name)
        if found and _BEFORE_NAME.fullmatch(before) and _AFTER_NAME.fullmatch(after):
            names.append(name)
    return names
