"""Reads a file of request bodies.

A body on each line is the usual form. A JSON array, indented bodies one after another, the lines of
an OpenAI batch file or of a log, and the arguments of an SDK call read the same.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gateway.verify.client import CannotVerify
from gateway.verify.kinds import answer_schema, declared_tools, validator
from gateway.verify.tools import Json

# White space, commas, comment lines, an array's brackets, and the marks of joined Windows files.
_BETWEEN = re.compile(r"(?:[\s,\[\]\ufeff\x1a\x1e]|(?:#|//)[^\n]*)*")


@dataclass(frozen=True, slots=True)
class SavedRequest:
    name: str
    body: Json

    def unchecked(self) -> list[str]:
        """The tools, and the response format, whose schemas no reply can be checked against."""
        schemas = {**declared_tools(self.body), "response_format": answer_schema(self.body)}
        return [name for name, each in schemas.items() if each and not validator(json.dumps(each))]


def read_requests(path: Path) -> list[SavedRequest]:
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise CannotVerify(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CannotVerify(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    try:
        values = list(_values(re.sub(r"\r\n?", "\n", text)))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise CannotVerify(f"{path}, {place}: this is not JSON ({error.msg}).") from None
    if not values:
        raise CannotVerify(f"{path} has no requests.")
    have_own_lines = len({line for line, _ in values}) == len(values)
    requests = []
    for number, (line, value) in enumerate(values, 1):
        name = f"line {line}" if have_own_lines else f"request {number}"
        requests.append(SavedRequest(name, _body(value, f"{path}, {name}")))
    return requests


def _values(text: str) -> Iterator[tuple[int, object]]:
    """Each JSON value, with the line that it starts on."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise json.JSONDecodeError("Nested too deeply", text, start) from None
        except json.JSONDecodeError:
            raise
        except ValueError:
            raise json.JSONDecodeError("Too long a number", text, start) from None
        yield line, value


def _body(value: object, place: str) -> Json:
    match value:
        case {"extra_body": dict() | None as extra, **rest}:
            return _body(rest | (extra or {}), place)
        case {"messages": [_, *_]}:
            assert isinstance(value, dict)
        case str() if value.lstrip().startswith("{"):  # a log keeps a body as text
            try:
                return _body(json.loads(value), place)
            except (ValueError, RecursionError):
                raise CannotVerify(f"{place}: the text of its body is not JSON.") from None
        case {"body": inner} | {"request": inner}:
            return _body(inner, place)
        case _:
            raise CannotVerify(f'{place}: a Chat Completions request needs a list of "messages".')
    if not all(isinstance(message, dict) for message in value["messages"]):
        raise CannotVerify(f"{place}: each message has to be an object.")
    try:
        answer_schema(value)
        schemas = declared_tools(value).values()
        is_sound = all(isinstance(each, dict | None) for each in schemas) and (
            len(schemas) > 0 or not value.get("tools")
        )
    except (LookupError, TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise CannotVerify(
            f"{place}: its tools or response_format are not in Chat Completions' form."
        )
    return value
