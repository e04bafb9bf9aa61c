"""Arguments that the model writes as tagged parameters, turned into JSON as they arrive.

Qwen's XML and DSML spell their tags differently and share these rules. Values are not escaped, so
a tag inside one ends it only if what follows makes sense as the rest of the call.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from parsers.markers import spell
from parsers.reading.json_arguments import CONSTANTS, QUOTES, object_mode, read_arguments
from parsers.reading.lexer import REST_OF_STRING, SPACE, Lexer, Mode, Step
from parsers.reading.state import CallReader, is_json
from parsers.tool_schema import ANY_TYPE, type_of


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


class Markup:
    """How one family spells its tags.

    `read_tag` may leave the cursor anywhere in a line if it finds only text. `tag_starts` begin
    the tags that can end a value. If `padded`, a newline on each side of a value is layout.
    """

    def __init__(
        self, read_tag: Callable[[Lexer], Step[Tag]], tag_starts: tuple[str, ...], padded: bool
    ) -> None:
        self.read_tag, self.padded = read_tag, padded
        self.value = Mode((*(f"\n{start}" for start in tag_starts), *tag_starts), render=_escape)
        self.container = Mode((*self.value.markers, *QUOTES))
        self.object = object_mode(*tag_starts)


_NEXT_CALL = (Kind.CALL, Kind.SECTION, Kind.STOP)
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_SURROGATE = re.compile("[\ud800-\udfff]")  # an escape can name half a pair
_STRING = frozenset({"string"})
_FIRST_CHARACTERS = {
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    "integer": tuple("-0123456789"),
    "number": tuple("-0123456789"),
    "array": ("[",),
    "object": ("{",),
}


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

    def __init__(self, call: CallReader, markup: Markup) -> None:
        self._call, self._lexer, self._markup = call, call.lexer, markup
        self._tool = call.tool
        self._seen: set[str] = set()
        self.readable = True  # every value has had a reading
        self.closed = False  # the call's own closer was there

    def read(self, opener: Tag) -> Step[bool]:
        """Read what follows the call's own tag. False if the markup breaks off."""
        call, lexer = self._call, self._lexer
        if opener.empty:
            call.state.repair("self_closed_call")
            call.write("{}")
            self.closed = True
            return True
        start = lexer.offset
        yield from lexer.take(SPACE)
        if (yield from lexer.peek("{")):
            call.state.repair("other_syntax")
            whole = yield from read_arguments(call, self._markup.object)
            start = lexer.offset
            return whole and self._close((yield from next_tag(lexer, self._markup)), start, True)

        lexer.rewind(start)
        while (tag := (yield from next_tag(lexer, self._markup))).kind is Kind.PARAMETER:
            call.write(f'{", " if self._seen else "{"}"{_escape(tag.name)}": ')
            self._seen.add(tag.name)
            if not (yield from self._read_value(tag)):
                return False
            start = lexer.offset
        # With no closer, only the schema can tell that the model had finished.
        begun = bool(self._seen) or tag.kind is Kind.SECTION_END
        if not self._close(tag, start, begun and self._tool.required <= self._seen):
            return False
        call.write("}" if self._seen else "{}")
        return True

    def _close(self, tag: Tag, start: int, complete: bool) -> bool:
        """Whether the tag read from `start` ends the call. It stays read if it is the closer."""
        self.closed = tag.kind is Kind.CALL_END
        if not self.closed:
            self._lexer.rewind(start)
            if not complete or tag.kind not in (Kind.SECTION_END, *_NEXT_CALL):
                return False
            self._call.state.repair("missing_closer")
        return True

    def _read_value(self, tag: Tag) -> Step[bool]:
        call, lexer = self._call, self._lexer
        if self._markup.padded:
            yield from lexer.accept("\n")
        types = _STRING if tag.string else self._tool.types(tag.name)
        choices = self._tool.choices(tag.name) if types > _STRING else None
        if tag.string is None and "string" in types and choices is None:
            others = (first for name in types - _STRING for first in _FIRST_CHARACTERS[name])
            is_string = not (yield from lexer.peek(*others))
        else:
            is_string = bool(tag.string)

        if is_string:
            call.write('"')
            if (yield from self._find_end(types, live=True)) is None:
                return False
            call.write('"')
            return True

        start = lexer.offset
        if (yield from lexer.peek("{", "[")):
            yield from self._skip_strings()
        end = yield from self._find_end(types, live=False)
        raw = spell(lexer.text(start, end))
        if end is None:
            if raw:
                call.write(raw)
            return False
        if tag.string is None and raw in (choices or ()):
            call.write(f'"{_escape(raw)}"')
        else:
            may_be_string = "string" in types and tag.string is None and choices is None
            call.write(self._typed(raw, types, may_be_string))
        return True

    def _skip_strings(self) -> Step[None]:
        """Read an object or an array up to the first tag that is not inside one of its strings."""
        lexer = self._lexer
        while (quote := (yield from lexer.scan(self._markup.container))) and quote in QUOTES:
            start = lexer.offset
            if (yield from lexer.scan(REST_OF_STRING[quote])) != quote:
                lexer.rewind(start)
                return
        lexer.rewind(lexer.edge)

    def _find_end(self, types: frozenset[str], live: bool) -> Step[int | None]:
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
            # Only Qwen's tags are plain text, which a string may well quote within a line.
            apart = own_line or "string" not in types or not self._markup.padded
            if (yield from self._replaces_closer(tag, apart)):
                call.state.repair("missing_closer")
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
        return tag.kind in (Kind.PARAMETER, Kind.CALL_END) or (yield from self._is_next_call(tag))

    def _replaces_closer(self, tag: Tag, apart: bool) -> Step[bool]:
        """Whether a tag ends a value that was left open, rather than being quoted in it."""
        if tag.kind is Kind.PARAMETER:
            declared = self._tool.properties
            return apart and tag.name not in self._seen and (tag.name in declared or not declared)
        closers = 0
        for closer in (Kind.CALL_END, Kind.SECTION_END):
            if tag.kind is closer:
                closers += 1
                tag = yield from next_tag(self._lexer, self._markup)
        return closers > 0 and (yield from self._is_next_call(tag))

    def _is_next_call(self, tag: Tag) -> Step[bool]:
        """Whether the next call begins with this tag, or the turn ends."""
        if tag.kind is Kind.SECTION:
            tag = yield from next_tag(self._lexer, self._markup)
        return tag.kind in (Kind.CALL, Kind.STOP)

    def _typed(self, raw: str, types: frozenset[str], may_be_string: bool) -> str:
        """The JSON for a value that may be something other than a string."""
        text, quoted = raw.strip(), f'"{_escape(raw)}"'
        if self._markup.padded:  # Qwen's own templates write Python's constants
            text = CONSTANTS.get(text, text)
        if is_json(text):
            value = json.loads(text)
            if "string" not in types and isinstance(value, str) and _fits(value, types):
                self._call.state.repair("value_spelling")
                return value
            return text if type_of(value) in types - _STRING or not may_be_string else quoted
        if may_be_string:
            return quoted
        if (repaired := _from_python(text)) is not None:
            self._call.state.repair("value_spelling")
            return repaired
        if "string" in types and types != ANY_TYPE:
            self._call.state.repair("value_spelling")
        else:
            self.readable = False
        return quoted


def _fits(text: str, types: frozenset[str]) -> bool:
    """Whether the contents of a string are the JSON of one of these types."""
    return not _SURROGATE.search(text) and is_json(text) and type_of(json.loads(text)) in types


def _from_python(text: str) -> str | None:
    """The JSON for a loose number, a Python literal, or JSON with raw newlines in its strings."""
    if text.lower() in ("true", "false", "null"):
        return text.lower()
    for decode in (json.JSONDecoder(strict=False).decode, _literal):
        try:
            written = json.dumps(decode(text), ensure_ascii=False, allow_nan=False)
            return written.encode().decode()  # an escape can name half a surrogate pair
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return None


class _JsonConstants(ast.NodeTransformer):
    """Lets a Python literal spell its constants as JSON does."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        known = node.id in ("true", "false", "null")
        return ast.Constant(json.loads(node.id)) if known else node


def _literal(text: str) -> object:
    if number := _NUMBER.fullmatch(text):
        return float(text) if any(number.groups()) else int(text)
    with warnings.catch_warnings(action="ignore"):  # the compiler warns of odd escapes
        value = ast.literal_eval(_JsonConstants().visit(ast.parse(text, mode="eval")))
    # Python would also read `1,000` as a pair, and `3 # days` as a number.
    if text != "None" and not (isinstance(value, list | dict) and text.endswith(("]", "}"))):
        raise ValueError("not a list, a dict or None")
    return value
