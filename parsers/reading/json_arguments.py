"""Arguments that the model writes as JSON. They pass through byte for byte, as they arrive.

Only strings and braces are followed here, to find where the object ends and where a marker is
literal text. Whether it is valid is asked once, when the call ends.
"""

import json
import re

from parsers.markers import spell
from parsers.reading.lexer import REST_OF_STRING, SPACE, Lexer, Mode, Step
from parsers.reading.state import CallReader

QUOTES = ('"', "'")
FENCES = ("```json", "```JSON", "```")

# Models that write a file forget to escape its newlines and tabs.
_CONTROLS = {chr(code): json.dumps(chr(code))[1:-1] for code in range(0x20)}
# Some write the object as Python would print it.
CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_RESPELLED = {'"': {**_CONTROLS, "\\'": "'"}, "'": {**_CONTROLS, '"': '\\"', "\\'": "'"}}
_STRINGS = {quote: Mode((quote, *_RESPELLED[quote]), escapes=True) for quote in QUOTES}
_STRUCTURE = ("{", "}", ",", *QUOTES, *CONSTANTS)
_BRACES = re.compile(r"[\s}]*")


def object_mode(*markers: str) -> Mode:
    """The mode of an object that these markers cut short, unless they are in a string."""
    return Mode((*_STRUCTURE, *markers))


def read_arguments(call: CallReader, mode: Mode) -> Step[bool]:
    """Read the arguments, if there are any. False if they break off."""
    lexer = call.lexer
    yield from lexer.take(SPACE)
    if (yield from lexer.peek("{")):
        return (yield from _read_object(call, mode))
    if (yield from lexer.accept('"')):
        # The object comes as a string, the way that OpenAI's API shows it.
        text = yield from read_string(lexer, '"')
        if text and text.strip():
            call.state.repair("quoted_arguments")
            call.write(text.strip())
        return text is not None
    yield from lexer.accept("null")
    return True


def skip_braces(lexer: Lexer) -> Step[int]:
    """Read whitespace and closing braces, and count the braces."""
    return (yield from lexer.take(_BRACES)).count("}")


def skip_rest(call: CallReader) -> Step[None]:
    """Read what may stand after the arguments: spare braces, a code fence and whitespace."""
    if (yield from skip_braces(call.lexer)):
        call.state.repair("unbalanced_braces")
    yield from call.lexer.accept("```")
    yield from call.lexer.take(SPACE)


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


def _read_object(call: CallReader, mode: Mode) -> Step[bool]:
    lexer, depth = call.lexer, 0
    while (marker := (yield from call.relay(mode))) and marker in _STRUCTURE:
        start = lexer.edge
        if marker == ",":
            yield from lexer.take(SPACE)
            if (yield from lexer.peek("}", "]")):
                call.state.repair("trailing_comma")
                continue
        if marker == "'" or marker in CONSTANTS:
            call.state.repair("value_spelling")
            call.write(CONSTANTS.get(marker, '"'), lexer.span(start))
        else:
            call.copy(mode, start)
        if marker in QUOTES and not (yield from _relay_string(call, marker)):
            return False
        depth += (marker == "{") - (marker == "}")
        if depth == 0:
            return True
    lexer.rewind(lexer.edge)
    return False


def _relay_string(call: CallReader, quote: str) -> Step[bool]:
    lexer, repaired = call.lexer, False
    fence = lexer.fence
    while (marker := (yield from call.relay(_STRINGS[quote]))) != quote:
        if marker is None:
            if not (yield from _passes_fence(lexer, quote)):
                break
            continue
        if not repaired and (marker in _CONTROLS or quote == '"'):
            call.state.repair("control_character" if marker in _CONTROLS else "value_spelling")
            repaired = True
        call.write(_RESPELLED[quote][marker])
    else:
        call.write('"')
    lexer.fence = fence
    return marker is not None


def _passes_fence(lexer: Lexer, quote: str) -> Step[bool]:
    """Lift the fence if the string that it stands in closes on this line, and the JSON goes on.

    Otherwise the call was half a draft, and the `</think>` is real.
    """
    if not lexer.fence:
        return False
    start, lexer.fence = lexer.offset, ""
    closes = (yield from lexer.scan(REST_OF_STRING[quote])) == quote
    if closes:
        yield from lexer.take(SPACE)
    passes = closes and bool((yield from lexer.peek(",", ":", "}", "]")))
    lexer.rewind(start)
    return passes
