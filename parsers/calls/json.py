"""Arguments that the model writes as JSON. They pass through byte for byte, as they arrive.

Only strings and braces are followed here, to find where the object ends and where a marker is
literal text. Whether it is valid is asked once, when the call ends.
"""

import json
import re

from parsers.lexer import SPACE, Lexer, Mode, Step
from parsers.markers import spell
from parsers.turn import Call

QUOTES = ('"', "'")

# Models that write a file forget to escape its newlines and tabs.
_CONTROLS = {chr(code): json.dumps(chr(code))[1:-1] for code in range(0x20)}
# Some write the object as Python would print it.
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_RESPELLED = {'"': _CONTROLS, "'": {**_CONTROLS, '"': '\\"', "\\'": "'"}}
_STRINGS = {quote: Mode((quote, *_RESPELLED[quote]), escapes=True) for quote in QUOTES}
_STRUCTURE = ("{", "}", ",", *QUOTES, *_CONSTANTS)
_BRACES = re.compile(r"[\s}]*")


def object_mode(*markers: str) -> Mode:
    """The mode of an object that these markers cut short, unless they are in a string."""
    return Mode((*_STRUCTURE, *markers))


def read_arguments(call: Call, mode: Mode) -> Step[bool]:
    """Read the arguments, if there are any. False if they break off."""
    lexer = call.lexer
    yield from lexer.take(SPACE)
    if (yield from lexer.peek("{")):
        return (yield from _read_object(call, mode))
    if (yield from lexer.accept('"')):
        # The object comes as a string, the way that OpenAI's API shows it.
        text = yield from read_string(lexer, '"')
        if text and text.strip():
            call.turn.repair("quoted_arguments")
            call.write(text.strip())
        return text is not None
    yield from lexer.accept("null")
    return True


def skip_braces(lexer: Lexer) -> Step[int]:
    """Read whitespace and closing braces, and count the braces."""
    return (yield from lexer.take(_BRACES)).count("}")


def read_string(lexer: Lexer, quote: str) -> Step[str | None]:
    """Read and decode the rest of a string. None if it is broken."""
    start = lexer.offset
    if (yield from lexer.scan(_STRINGS[quote])) != quote:
        return None
    try:
        text: str = json.loads(f'"{spell(lexer.text(start, lexer.edge))}"')
        text.encode()  # an escape can name half a surrogate pair
    except ValueError:
        return None
    return text


def _read_object(call: Call, mode: Mode) -> Step[bool]:
    lexer, depth = call.lexer, 0
    while (marker := (yield from call.relay(mode))) and marker in _STRUCTURE:
        start = lexer.edge
        if marker == ",":
            yield from lexer.take(SPACE)
            if (yield from lexer.peek("}", "]")):
                call.turn.repair("trailing_comma")
                continue
        if marker == "'" or marker in _CONSTANTS:
            call.turn.repair("value_spelling")
            call.write(_CONSTANTS.get(marker, '"'), lexer.span(start))
        else:
            call.copy(mode, start)
        if marker in QUOTES and not (yield from _relay_string(call, marker)):
            return False
        depth += (marker == "{") - (marker == "}")
        if depth == 0:
            return True
    lexer.rewind(lexer.edge)
    return False


def _relay_string(call: Call, quote: str) -> Step[bool]:
    repaired = False
    while (marker := (yield from call.relay(_STRINGS[quote]))) and marker != quote:
        if marker in _CONTROLS and not repaired:
            call.turn.repair("control_character")
            repaired = True
        call.write(_RESPELLED[quote][marker])
    if marker:
        call.write('"')
    return marker is not None
