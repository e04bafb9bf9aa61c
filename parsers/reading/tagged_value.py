"""One value between tags. It has no quotes, so its type comes from the tool's schema."""

import functools
import json
from dataclasses import dataclass

from parsers.markers import spell
from parsers.reading.call import CallReader
from parsers.reading.json_arguments import QUOTES
from parsers.reading.lexer import REST_OF_STRING, Lexer, Mode, Step
from parsers.reading.literals import NUMBER, from_python
from parsers.reading.mending import CONSTANTS, is_json, quoted
from parsers.schemas.shapes import ANY_TYPE, type_of

_STRING = frozenset({"string"})
_FIRST_CHARACTERS = {
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    "integer": tuple("-0123456789"),
    "number": tuple("-0123456789"),
    "array": ("[",),
    "object": ("{",),
}


@dataclass(frozen=True, slots=True)
class TaggedValue:
    call: CallReader
    key: str
    string: bool | None = None  # whether its tag says that it is a string
    constants: bool = False  # the format's own templates write Python's constants

    def begin(self, mode: Mode) -> Step[bool]:
        """Write the key. True if the value, which `mode` ends, is a string and may stream.

        A tag in a string of an object or an array is text, so the cursor is moved past those.
        It is not if the value may be a string itself, since a quote in that pairs with nothing.
        """
        lexer, tool, key = self.call.lexer, self.call.tool, self.key
        types, choices = tool.types(key), tool.choices(key)
        is_string = bool(self.string)
        may_be_string = self.string is None and "string" in types
        if may_be_string and choices is None:
            others = (first for name in types - _STRING for first in _FIRST_CHARACTERS[name])
            is_string = not (yield from lexer.peek(*others))
        plain = is_string and self.call.is_plain_string(key)
        self.call.begin_member(key, f", {quoted(key)}: ", plain)
        if is_string:
            self.call.write('"')
        elif not may_be_string and (yield from lexer.peek("{", "[")):
            yield from _skip_strings(lexer, _with_quotes(mode))
        return is_string

    def write(self, start: int, end: int) -> None:
        """Write a value that did not stream, now that it is whole."""
        self.call.write(self._typed(start, end), self.call.lexer.span(start, max(end, start + 1)))

    def _typed(self, start: int, end: int) -> str:
        call, tool, key = self.call, self.call.tool, self.key
        raw = spell(call.lexer.text(start, end))
        types, choices = tool.types(key), tool.choices(key)
        text = raw.strip()
        if self.string is None and (raw in (choices or ()) or types == _STRING):
            return quoted(raw)
        if self.string is None and tool.miscases(key, text):
            return quoted(raw)
        if not text and tool.spares(key, ""):
            return '""'
        may_be_string = "string" in types and self.string is None and choices is None
        if self.constants:
            text = CONSTANTS.get(text, text)
        if self.string is False and types - {"null"} == _STRING and NUMBER.fullmatch(text):
            call.state.repair("value_type", start, end, quoted(raw))
            return quoted(raw)  # as it is spelled, since `007` is not "7"
        if is_json(text):
            written = type_of(json.loads(text))
            if written == "number" and may_be_string and tool.takes_any_string(key):
                return text if written in types and repr(float(text)) == text else quoted(raw)
            return text if written in types - _STRING or not may_be_string else quoted(raw)
        if may_be_string:
            return quoted(raw)
        if (repaired := from_python(text)) is not None:
            call.state.repair("value_spelling", start, end, repaired)
            return repaired
        if "string" in types and types != ANY_TYPE:
            call.state.repair("value_type", start, end, quoted(raw))
        else:
            call.doubt("a value is not of its parameter's type", start)
        return quoted(raw)


@functools.cache
def _with_quotes(mode: Mode) -> Mode:
    return Mode((*mode.markers, *QUOTES))


def _skip_strings(lexer: Lexer, mode: Mode) -> Step[None]:
    while (quote := (yield from lexer.scan(mode))) and quote in QUOTES:
        start = lexer.offset
        if (yield from lexer.scan(REST_OF_STRING[quote])) != quote:
            lexer.rewind(start)
            return
    lexer.rewind(lexer.edge)
