"""Arguments that the model writes as tagged parameters, turned into JSON as they arrive.

Qwen's XML and DSML spell their tags differently and share these rules. Values are not escaped, so
a tag inside one ends it only if what follows makes sense as the rest of the call.
"""

import ast
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from parsers.lexer import SPACE, Lexer, Mode, Step
from parsers.markers import spell
from parsers.signature import ANY_TYPE, type_of
from parsers.turn import Call, is_json


class Kind(Enum):
    CALL = auto()
    PARAMETER = auto()
    PARAMETER_END = auto()
    CALL_END = auto()
    SECTION = auto()  # the element around calls
    SECTION_END = auto()
    STOP = auto()  # the end of the turn
    TEXT = auto()  # no tag at all


@dataclass(frozen=True, slots=True)
class Tag:
    kind: Kind
    name: str = ""
    string: bool | None = None  # whether a parameter says that its value is a string
    empty: bool = False  # it closes itself


@dataclass(frozen=True, slots=True)
class Markup:
    read_tag: Callable[[Lexer], Step[Tag]]  # after TEXT, the cursor may be anywhere in a line
    value: Mode  # ends wherever a tag may start, with the newline before it
    padded: bool  # a newline on each side of a value is layout


_NEXT_CALL = (Kind.CALL, Kind.SECTION, Kind.STOP)
_STRING = frozenset({"string"})
_FIRST_CHARACTERS = {
    "null": ("null",),
    "boolean": ("true", "false"),
    "integer": tuple("-0123456789"),
    "number": tuple("-0123456789"),
    "array": ("[",),
    "object": ("{",),
}


def value_mode(*tag_starts: str) -> Mode:
    return Mode((*(f"\n{start}" for start in tag_starts), *tag_starts), render=_escape)


def _escape(text: str) -> str:
    return json.dumps(spell(text), ensure_ascii=False)[1:-1]


def next_tag(lexer: Lexer, markup: Markup) -> Step[Tag]:
    """Read whitespace and a tag. If there is only text, nothing is read."""
    start = lexer.offset
    yield from lexer.take(SPACE)
    if not (yield from lexer.next_character()):
        return Tag(Kind.STOP)
    tag = yield from markup.read_tag(lexer)
    if tag.kind is Kind.TEXT:
        lexer.rewind(start)
    return tag


def peek_tag(lexer: Lexer, markup: Markup) -> Step[Tag]:
    start = lexer.offset
    tag = yield from next_tag(lexer, markup)
    lexer.rewind(start)
    return tag


class Parameters:
    """Reads the parameters of one call, and the tag that ends them."""

    def __init__(self, call: Call, markup: Markup) -> None:
        self._call, self._lexer, self._markup = call, call.lexer, markup
        self._signature = call.signature
        self._seen: set[str] = set()
        self.readable = True  # every value has had a reading
        self.closed = False  # the call's own closer was there

    def read(self) -> Step[bool]:
        """False if the markup breaks off."""
        call, lexer = self._call, self._lexer
        while True:
            start = lexer.offset
            tag = yield from next_tag(lexer, self._markup)
            if tag.kind is not Kind.PARAMETER:
                break
            call.write(f'{", " if self._seen else "{"}"{_escape(tag.name)}": ')
            self._seen.add(tag.name)
            if not (yield from self._read_value(tag)):
                return False
        self.closed = tag.kind is Kind.CALL_END
        if not self.closed:
            lexer.rewind(start)
            # With no closer, only the schema can tell that the model had finished.
            ends = tag.kind is Kind.SECTION_END or (self._seen and tag.kind in _NEXT_CALL)
            if not ends or not self._signature.required <= self._seen:
                return False
            call.turn.repair("missing_closer")
        call.write("}" if self._seen else "{}")
        return True

    def _read_value(self, tag: Tag) -> Step[bool]:
        call, lexer = self._call, self._lexer
        if self._markup.padded:
            yield from lexer.accept("\n")
        types = _STRING if tag.string else self._signature.types(tag.name)
        if tag.string is None and "string" in types:
            others = (first for name in types - _STRING for first in _FIRST_CHARACTERS[name])
            is_string = not (yield from lexer.peek(*others))
        else:
            is_string = bool(tag.string)

        if is_string:
            call.write('"')
            if (yield from self._find_end(live=True)) is None:
                return False
            call.write('"')
            return True

        start = lexer.offset
        end = yield from self._find_end(live=False)
        raw = spell(lexer.text(start, end))
        if end is None:
            if raw:
                call.write(raw)
            return False
        call.write(self._typed(raw, types, said_json=tag.string is False))
        return True

    def _find_end(self, live: bool) -> Step[int | None]:
        """Read a value and its closer, and return the offset at which the value ends."""
        call, lexer, mode = self._call, self._lexer, self._markup.value
        while (yield from call.relay(mode) if live else lexer.scan(mode)):
            end, past_marker = lexer.edge, lexer.offset
            lexer.rewind(end)
            own_line = bool((yield from lexer.accept("\n")))
            tag = yield from self._markup.read_tag(lexer)
            past_tag = lexer.offset
            if tag.kind is Kind.PARAMETER_END and (yield from self._call_goes_on()):
                if own_line and not self._markup.padded:
                    if live:
                        call.copy(mode, end, end + 1)
                    end += 1
                lexer.rewind(past_tag)
                return end
            if (yield from self._replaces_closer(tag, own_line or not live)):
                call.turn.repair("missing_closer")
                lexer.rewind(end)
                return end
            lexer.rewind(end)
            lexer.advance(past_marker - end)
            if live:
                call.copy(mode, end)
        return None

    def _call_goes_on(self) -> Step[bool]:
        tag = yield from next_tag(self._lexer, self._markup)
        if tag.kind is Kind.SECTION_END:
            return (yield from self._replaces_closer(tag, False))
        return tag.kind in (Kind.PARAMETER, Kind.CALL_END, *_NEXT_CALL)

    def _replaces_closer(self, tag: Tag, apart: bool) -> Step[bool]:
        """Whether a tag ends a value that was left open, rather than being quoted in it."""
        if tag.kind is Kind.PARAMETER:
            declared = self._signature.properties
            return apart and tag.name not in self._seen and (tag.name in declared or not declared)
        closers = 0
        for closer in (Kind.CALL_END, Kind.SECTION_END):
            if tag.kind is closer:
                closers += 1
                tag = yield from next_tag(self._lexer, self._markup)
        return closers > 0 and tag.kind in _NEXT_CALL

    def _typed(self, raw: str, types: frozenset[str], said_json: bool) -> str:
        """The JSON for a value that may be something other than a string."""
        text, quoted = raw.strip(), f'"{_escape(raw)}"'
        may_be_string = "string" in types and not said_json
        if is_json(text):
            fits = type_of(json.loads(text)) in types - _STRING
            return text if fits or not may_be_string else quoted
        if may_be_string:
            return quoted
        if (repaired := _from_python(text)) is not None:
            if said_json or text not in ("True", "False", "None"):  # Qwen's templates write these
                self._call.turn.repair("value_spelling")
            return repaired
        if "string" in types and types != ANY_TYPE:
            self._call.turn.repair("value_spelling")
        else:
            self.readable = False
        return quoted


def _from_python(text: str) -> str | None:
    """The JSON for a Python literal, or for JSON with raw newlines in its strings."""
    if text.lower() in ("true", "false", "null"):
        return text.lower()
    for decode in (json.JSONDecoder(strict=False).decode, _literal):
        try:
            written = json.dumps(decode(text), ensure_ascii=False, allow_nan=False)
            return written.encode().decode()  # an escape can name half a surrogate pair
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return None


def _literal(text: str) -> object:
    with warnings.catch_warnings(action="ignore"):  # the compiler warns of odd escapes
        value = ast.literal_eval(text)
    # Python would also read `1,000` as a pair, and `3 # days` as a number.
    if text != "None" and not (isinstance(value, list | dict) and text.endswith(("]", "}"))):
        raise ValueError("not a list, a dict or None")
    return value
