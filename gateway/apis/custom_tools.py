"""Reads the free text of a call to one of OpenAI's custom tools out of its JSON arguments."""

import re

import orjson


def custom_input(arguments: str) -> str:
    """A custom call's input. Ambiguous arguments are passed on whole, for the tool to reject."""
    try:
        value = orjson.loads(arguments)
    except orjson.JSONDecodeError:
        return arguments
    match value:
        case {"input": str(text)}:
            return text
        case dict() if len(value) == 1 and isinstance(text := next(iter(value.values())), str):
            return text  # a model that knows the tool as a function writes {"patch": ...}
    return arguments


class CustomInputReader:
    """Reads a custom call's input out of its arguments while they arrive.

    The reader returns nothing more once the string ends, or the arguments turn out not to be
    `{"input": "` followed by a valid JSON string.
    """

    _OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
    _WHOLE_CHARACTERS = re.compile(
        r'(?:[^"\\\x00-\x1f]+|\\["\\/bfnrt]'
        r"|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))*+"
    )
    _MOST_PENDING = 64  # characters, well over the opening or the longest escape

    def __init__(self) -> None:
        self._pending = ""
        self._inside = False

    def feed(self, piece: str) -> str:
        if len(self._pending) > self._MOST_PENDING:
            return ""
        self._pending += piece
        if not self._inside and (opening := self._OPENING.match(self._pending)):
            self._pending, self._inside = self._pending[opening.end() :], True
        if not self._inside or not (whole := self._WHOLE_CHARACTERS.match(self._pending)):
            return ""
        self._pending = self._pending[whole.end() :]
        return str(orjson.loads(f'"{whole[0]}"'))
