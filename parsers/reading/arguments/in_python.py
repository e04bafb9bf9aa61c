"""Arguments in Python's call syntax, `key='text', other=[1, 2]`, turned into JSON one by one."""

import re

from parsers.markers import as_text
from parsers.reading.arguments.in_json import QUOTES
from parsers.reading.arguments.tagged_value import from_python
from parsers.reading.call import CallReader
from parsers.reading.lexer import LONGEST_WORD, SPACE, Lexer, Mode, Step
from parsers.reading.markup import accept_markup, peek_markup
from parsers.reading.repairs import is_json

_KEY = re.compile(r"[\w.$-]*")
_STRINGS = {quote: Mode((quote,), escapes=".") for quote in QUOTES}
_DEPTHS = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_LINE_BREAKS = str.maketrans({"\n": "\\n", "\r": "\\r"})  # models leave them raw in strings
_RAW_PREFIX = re.compile(r"\b[rR]'")
_CONTINUED_LINE = re.compile(r"(?<!\\)(?:\\\\)*\\[\r\n]")


def read_python_arguments(call: CallReader, mode: Mode) -> Step[bool]:
    """Read up to the closing bracket. False if they break off, as at a marker of `mode`."""
    lexer = call.lexer
    # Templates and grammars write a declared key as it is, even one such as `@type`.
    unusual = [f"{key}=" for key in call.tool.properties if not _KEY.fullmatch(key)]
    while not (yield from peek_markup(lexer, ")")):
        yield from lexer.take(SPACE)
        if label := (yield from lexer.accept(*unusual)):
            key = label[:-1]
        else:
            key = yield from lexer.take(_KEY, LONGEST_WORD)
            if not key or not (yield from accept_markup(lexer, "=")):
                return False
        start = lexer.offset
        if not (yield from _skip_value(lexer, mode)):
            return False
        if (value := _as_json(as_text(lexer.text(start)).strip())) is None:
            return False
        if not call.keys:
            call.write("{")
        call.begin_member(key, plain=False)
        call.write(value, lexer.span(start))
        call.end_member()
        yield from lexer.accept(",")
    text = "".join(call.pieces)
    if any(f", {key}=" in text for key in call.tool.properties.keys() - call.keys):
        call.reject("a string may have run over the next value")
    call.write("}" if call.keys else "{}")
    return True


def _skip_value(lexer: Lexer, mode: Mode) -> Step[bool]:
    """Read up to the comma or the bracket that follows a value."""
    depth = 0
    while marker := (yield from lexer.scan(mode.with_markers("(", ")"))):
        if depth == 0 and marker in (",", ")"):
            lexer.rewind(lexer.text_end)
            return True
        if marker in QUOTES:
            yield from lexer.scan(_STRINGS[marker])
        elif len(marker) == 1 and not marker.isascii():
            return False
        depth += _DEPTHS.get(marker, 0)
    return False


def _as_json(text: str) -> str | None:
    if is_json(text):
        return text
    escaped = _STRING.sub(lambda found: found[0].translate(_LINE_BREAKS), text)
    # In a raw string, or after a backslash, an escaped line break would be read as two characters.
    if _RAW_PREFIX.search(_STRING.sub("''", text)) or _CONTINUED_LINE.search(text):
        escaped = text
    listed = from_python(f"[{escaped}]")
    return (listed and listed[1:-1]) or None
