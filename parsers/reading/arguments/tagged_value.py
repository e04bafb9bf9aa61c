"""One value between tags. It has no quotes, so its type comes from the tool's schema."""

import ast
import io
import json
import re
import tokenize
import warnings
from dataclasses import dataclass
from itertools import pairwise

from parsers.markers import as_text
from parsers.reading.arguments.in_json import QUOTES
from parsers.reading.call import CallReader
from parsers.reading.lexer import REST_OF_STRING, Lexer, Mode, Step
from parsers.reading.repairs import CONSTANTS, distinct, is_json, quoted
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

NUMBER = re.compile(r"[-+]?(?:[0-9]+(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_LEADING_ZERO = re.compile(r"0[0-9]")
_LOOSE_JSON = json.JSONDecoder(strict=False, object_pairs_hook=distinct)
_TWO_READINGS = frozenset("av01234567/\n")  # ambiguous after a backslash, as in `C:\apps` or `\1`


@dataclass(frozen=True, slots=True)
class TaggedValue:
    call: CallReader
    key: str
    string: bool | None = None  # whether the value's tag says that it is a string
    constants: bool = False  # the format's own templates write Python's constants

    def begin(self, mode: Mode) -> Step[bool]:
        """Write the key. True if the value, which `mode` ends, is a string and may stream.

        For an object or an array, the cursor moves past its JSON strings, since a tag in those is
        text. That is not done for a value that may be a plain string, whose quotes need not pair
        up.
        """
        lexer, tool, key = self.call.lexer, self.call.tool, self.key
        types, choices = tool.types(key), tool.choices(key)
        is_string = bool(self.string)
        may_be_string = self.string is None and "string" in types
        if may_be_string and choices is None:
            others = (first for name in types - _STRING for first in _FIRST_CHARACTERS[name])
            is_string = not (yield from lexer.peek(*others))
        plain = is_string and self.call.is_plain_string(key)
        self.call.begin_member(key, plain)
        if not (is_string or may_be_string) and (yield from lexer.peek("{", "[")):
            yield from _skip_strings(lexer, mode.with_markers(*QUOTES))
        return is_string

    def write(self, start: int, end: int) -> None:
        """Write a value that did not stream, now that it is whole."""
        self.call.write(self._typed(start, end), self.call.lexer.span(start, max(end, start + 1)))

    def _typed(self, start: int, end: int) -> str:
        call, tool, key = self.call, self.call.tool, self.key
        raw = as_text(call.lexer.text(start, end))
        types, choices = tool.types(key), tool.choices(key)
        text = raw.strip()
        if self.string is None and (raw in (choices or ()) or types == _STRING):
            return quoted(raw)
        if self.string is None and tool.may_mean_listed_none(key, text):
            return quoted(raw)
        if not text and tool.means_absent(key, ""):
            return '""'
        may_be_string = "string" in types and self.string is None and choices is None
        if self.constants:
            text = CONSTANTS.get(text, text)
        if self.string is False and types - {"null"} == _STRING and NUMBER.fullmatch(text):
            call.state.repair("value_type", start, end, quoted(raw))
            return quoted(raw)  # keep the spelling, since `007` is not "7"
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
            call.reject("a value is not of its parameter's type", start)
        return quoted(raw)


def _skip_strings(lexer: Lexer, mode: Mode) -> Step[None]:
    while (quote := (yield from lexer.scan(mode))) and quote in QUOTES:
        start = lexer.offset
        if (yield from lexer.scan(REST_OF_STRING[quote])) != quote:
            lexer.rewind(start)
            return
    lexer.rewind(lexer.text_end)


def from_python(text: str) -> str | None:
    """The JSON for a loose number, a Python literal, or JSON with raw newlines in its strings.

    None if there is no such reading, or if Python would lose or change any of the text.
    """
    if text.lower() in ("true", "false", "null"):
        return text.lower()
    for decode in (_LOOSE_JSON.decode, _literal):
        try:
            written = json.dumps(decode(text), ensure_ascii=False, allow_nan=False)
            return written.encode().decode()  # an escape can name half a surrogate pair
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return None


class _LikeJson(ast.NodeTransformer):
    """Lets a Python literal spell its constants as JSON does, and refuses a repeated key."""

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self.generic_visit(node)
        distinct([(ast.literal_eval(key), None) for key in node.keys if key])
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        known = node.id in ("true", "false", "null")
        return ast.Constant(json.loads(node.id)) if known else node


def _literal(text: str) -> object:
    if number := NUMBER.fullmatch(text):
        return float(text) if any(number.groups()) else int(text)
    escaped = set(_ESCAPE.findall(text))
    if escaped & _TWO_READINGS or len({each in "\"'\\bfnrtux" for each in escaped}) > 1:
        raise ValueError("some backslashes are escapes, and some are not")
    with warnings.catch_warnings(action="ignore"):  # the compiler warns of odd escapes
        value = ast.literal_eval(_LikeJson().visit(ast.parse(text, mode="eval")))
    # Python would also read `1,000` as a pair, and `3 # days` as a number.
    if text != "None" and not (isinstance(value, list | dict) and text.endswith(("]", "}"))):
        raise ValueError("not a list, a dict or None")
    if _loses_text(text):
        raise ValueError("a comment, strings with no comma between them, or grouped digits")
    return value


def _loses_text(literal: str) -> bool:
    """Whether Python would drop a comment, or read `["a" "b"]` as one item or `[1,000]` as two."""
    tokens = [*tokenize.generate_tokens(io.StringIO(literal, newline=None).readline)]
    if any(token.type == tokenize.NUMBER and _LEADING_ZERO.match(token.string) for token in tokens):
        return True
    kinds = [token.type for token in tokens if token.type != tokenize.NL]
    return tokenize.COMMENT in kinds or (tokenize.STRING, tokenize.STRING) in pairwise(kinds)
