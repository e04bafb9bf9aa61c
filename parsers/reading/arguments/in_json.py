"""Arguments that the model writes as JSON. They pass through byte for byte, as they arrive.

The reader follows only strings, brackets and the outer keys, to find where each value ends and
where a marker is literal text. The JSON is validated once, when the call ends, so cost is linear.
"""

import json
import re

from parsers.markers import as_text
from parsers.reading.call import CallReader
from parsers.reading.lexer import REST_OF_STRING, SPACE, Lexer, Mode, Step
from parsers.reading.repairs import CONSTANTS, STRING, quoted

QUOTES = ('"', "'")

# Models that write a file forget to escape its newlines and tabs.
_CONTROLS = {chr(code): json.dumps(chr(code))[1:-1] for code in range(0x20)}
_ESCAPES = str.maketrans(_CONTROLS)
# Some models write the object as Python would print it.
_RESPELLED = {'"': {**_CONTROLS, "\\'": "'"}, "'": {**_CONTROLS, '"': '\\"', "\\'": "'"}}
_STRINGS = {
    quote: Mode((quote, *_RESPELLED[quote], "\\"), escapes=r'["\\/bfnrt]') for quote in QUOTES
}
_STRUCTURE = (*"{}[],", *QUOTES, *CONSTANTS)
OBJECT = Mode(_STRUCTURE)
"""The mode for a JSON object. Markers that are added cut it short, except inside a string."""

_HEX = re.compile("[0-9a-fA-F]*")
_ESCAPE = re.compile(r"\\.")
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"')
_BRACES = re.compile(r"[\s}]*")
_OPEN_STRING = "a string is left open, because the call is cut short or a quote is not escaped"


def read_arguments(call: CallReader, mode: Mode) -> Step[bool]:
    """Read the arguments, if there are any. False if they break off."""
    lexer = call.lexer
    yield from lexer.take(SPACE)
    start = lexer.offset
    if (yield from lexer.peek("{")):
        return (yield from _read_object(call, mode))
    if (yield from lexer.accept('"')):
        text = yield from read_string(lexer, '"')
        is_object = text is not None and text.lstrip().startswith("{")
        if text and text.strip() and (is_object or not call.write_text(text, start, lexer.offset)):
            # The object comes as a string, the way that OpenAI's API shows it.
            call.state.repair("quoted_arguments", start, meant=text.strip())
            call.withhold_all()
            escaped = STRING.sub(lambda found: found[0].translate(_ESCAPES), text.strip())
            if escaped != text.strip():
                call.state.repair("control_character", start, meant="\\n", written="\n")
            call.write(escaped)
        return text is not None
    yield from lexer.accept("null")
    return True


def skip_braces(lexer: Lexer) -> Step[int]:
    """Read whitespace and closing braces, and count the braces."""
    return (yield from lexer.take(_BRACES)).count("}")


def read_string(lexer: Lexer, quote: str) -> Step[str | None]:
    """Read and decode the rest of a string. None if it is broken."""
    start = lexer.offset
    if (yield from lexer.scan(REST_OF_STRING[quote])) != quote:
        return None
    raw = as_text(lexer.text(start, lexer.text_end))
    if quote == "'":
        raw = _ESCAPE_OR_QUOTE.sub(lambda found: _RESPELLED[quote].get(found[0], found[0]), raw)
    try:
        text: str = json.loads(f'"{raw}"')
        text.encode()  # an escape can name half a surrogate pair
    except ValueError:
        return None
    return text


def _read_object(call: CallReader, mode: Mode) -> Step[bool]:
    lexer, braces, brackets = call.lexer, 0, 0
    while (marker := (yield from call.relay(mode))) and marker in _STRUCTURE:
        start, is_outer = lexer.text_end, braces == 1 and brackets <= 0
        if is_outer and marker in (",", "}"):
            call.end_member()
        if marker == ",":
            yield from lexer.take(SPACE)
            if (yield from lexer.peek("}", "]")):
                call.state.repair("trailing_comma", start, start + 1)
                continue
            if is_outer and (yield from _begin_member(call, start)):
                continue
        if marker == "'" or marker in CONSTANTS:
            meant = CONSTANTS.get(marker, '"')
            call.state.repair("value_spelling", start, meant=meant)
            call.write(meant, lexer.span(start))
        else:
            call.copy(mode, start)
        if marker in QUOTES and not (yield from _relay_string(call, marker)):
            return False
        braces += (marker == "{") - (marker == "}")
        brackets += (marker == "[") - (marker == "]")
        if braces == 0:
            return True
        if braces == 1 and marker == "{":
            yield from _begin_member(call, lexer.offset)
    lexer.rewind(lexer.text_end)
    return False


def _begin_member(call: CallReader, start: int) -> Step[bool]:
    """Read a key and its colon, if they are there. The comma before them, if any, is at `start`."""
    lexer = call.lexer
    cursor = lexer.offset
    yield from lexer.take(SPACE)
    key_start = lexer.offset
    quote = yield from lexer.accept(*QUOTES)
    key = (yield from read_string(lexer, quote)) if quote else None
    key_end = lexer.offset
    yield from lexer.take(SPACE)
    if key is None or not (yield from lexer.accept(":")):
        lexer.rewind(cursor)
        return False
    yield from lexer.take(SPACE)
    label = as_text(lexer.text(start))
    if quote == "'":
        call.state.repair("value_spelling", key_start, key_end, quoted(key))
        label = lexer.text(start, key_start) + quoted(key) + lexer.text(key_end)

    first = yield from lexer.next_character()
    plain = first in ("{", "[")
    if first in QUOTES:
        plain = call.is_plain_string(key)
    call.begin_member(key, plain, label)
    return True


def _relay_string(call: CallReader, quote: str) -> Step[bool]:
    """Read the rest of a string, and respell what JSON would not take."""
    lexer, first_piece, stop_at = call.lexer, len(call.pieces), call.lexer.stop_at
    repaired: set[str] = set()
    added = 0  # escapes that the model did not write
    while (marker := (yield from call.relay(_STRINGS[quote]))) != quote:
        start = lexer.text_end
        if marker is None:
            if not (yield from _is_closer_in_string(lexer, quote)):
                break
        elif marker == "\\" and (yield from _is_unicode_escape(lexer)):
            call.copy(_STRINGS[quote], start)
        elif marker in ("\\'", '"'):
            if quote == '"':  # a shell or a regex may need that backslash
                call.reject("a backslash before an apostrophe may or may not be an escape", start)
            added += 1 if marker == '"' else -1
            call.write(_RESPELLED[quote][marker])
        else:
            kind = "backslash" if marker == "\\" else "control_character"
            meant = _CONTROLS.get(marker, "\\\\")
            if kind not in repaired:
                after = lexer.unread[:1] if kind == "backslash" else ""
                call.state.repair(kind, start, meant=meant + after, written=marker + after)
            repaired.add(kind)
            added += 1
            call.write(meant)
    else:
        call.write('"')
    # In `C:\new\dir` or `\d+\n`, nothing says which backslashes stand for themselves.
    if "backslash" in repaired and len(_ESCAPE.findall("".join(call.pieces[first_piece:]))) > added:
        call.reject("only some of the backslashes in a string are escapes")
    if marker is None:
        call.reject(_OPEN_STRING, lexer.offset)
    lexer.stop_at = stop_at
    return marker is not None


def _is_unicode_escape(lexer: Lexer) -> Step[bool]:
    start = lexer.offset
    if (yield from lexer.accept("u")) and len((yield from lexer.take(_HEX, 4))) == 4:
        return True
    lexer.rewind(start)
    return False


def _is_closer_in_string(lexer: Lexer, quote: str) -> Step[bool]:
    """Whether a `</think>` inside a string is text. If so, the lexer no longer stops at it.

    It is text if the string closes on this line and the JSON goes on. Otherwise the call was an
    unfinished draft, and the reasoning ends here.
    """
    if not lexer.stop_at:
        return False
    start, lexer.stop_at = lexer.offset, ""
    closes = (yield from lexer.scan(REST_OF_STRING[quote])) == quote
    if closes:
        yield from lexer.take(SPACE)
    passes = closes and bool((yield from lexer.peek(",", ":", "}", "]")))
    lexer.rewind(start)
    return passes
