"""Repairs that a tool's schema justifies, on arguments that are valid JSON already.

Each takes the only reading that fits the schema, and keeps every other byte as it was written.
"""

import json
import re
from collections.abc import Callable, Iterator, KeysView
from typing import NoReturn, TypeAlias

from parsers.markers import as_text
from parsers.schemas.shapes import type_of
from parsers.schemas.tool import ToolSchema

Report: TypeAlias = Callable[[str, str, str, str], None]
"""Takes each repair's kind, its parameter, the JSON that was written, and the JSON meant."""

CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Python prints them
_WRAPPERS = ("arguments", "args", "parameters", "params", "input")
STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_SURROGATE = re.compile("[\ud800-\udfff]")  # a JSON escape can name half a surrogate pair


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def distinct(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """An object from its members. Raises `ValueError` if a key is repeated."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found


_DECODER = json.JSONDecoder(parse_constant=_refuse)
_DISTINCT = json.JSONDecoder(parse_constant=_refuse, object_pairs_hook=distinct)


def is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def keys(text: str) -> KeysView[str] | None:
    """The keys of an object. None if the text is no object, or repeats a key at any depth."""
    try:
        return _DISTINCT.decode(text).keys() if text.startswith("{") else None
    except (ValueError, RecursionError):
        return None


def strings(text: str) -> Iterator[str]:
    """Every string in some valid JSON, keys included."""
    return (json.loads(string, strict=False) for string in STRING.findall(text))


def members(text: str) -> list[tuple[str, str]] | None:
    """The `keys` of an object, in order, each with the JSON of its value."""
    if keys(text) is None:
        return None
    found, at = [], 1
    while text[at := _past_punctuation(text, at)] != "}":
        key, at = _DECODER.raw_decode(text, at)
        _, at = _DECODER.raw_decode(text, start := _past_punctuation(text, at))
        found.append((key, text[start:at]))
    return found


def _past_punctuation(text: str, at: int) -> int:
    while text[at] in " \t\r\n:,":
        at += 1
    return at


def repaired_value(tool: ToolSchema, key: str, text: str, report: Report) -> str | None:
    """A parameter's value in the type that its schema asks for. None means to leave it out."""
    if key not in tool.properties or not is_json(text):
        return text
    value, types = json.loads(text), tool.types(key)
    meant = text
    if (
        isinstance(value, str)
        and not _SURROGATE.search(value)
        and not tool.may_mean_listed_none(key, value)
    ):
        choices, inner = tool.choices(key), CONSTANTS.get(value.strip(), value.strip())
        if "string" not in types or (choices is not None and value not in choices):
            if not inner:
                value = ""
            elif inner == "null" or (is_json(inner) and _is_typed(inner, types)):
                value = json.loads(inner)
                meant = inner if type_of(value) in types else text
    elif type_of(value) in ("integer", "number") and types - {"null"} == {"string"}:
        meant = quoted(text.strip())
    if value in (None, "") and tool.means_absent(key, value):
        report("empty_value", key, text, "")
        return None
    if meant != text:
        report("value_type", key, text, meant)
    return meant


def _is_typed(text: str, types: frozenset[str]) -> bool:
    return type_of(json.loads(text)) in types - {"string"}


def repaired_object(tool: ToolSchema, name: str, text: str, report: Report) -> str:
    """Whole arguments, taken out of any wrapper, and with each value repaired."""
    if not (written := members(text)):
        return text
    if (meant := _unwrapped(tool, name, written)) is not None:
        report("wrapped_arguments", "", text, _object_of(meant))
    values = (
        (key, repaired_value(tool, key, value, report))
        for key, value in (written if meant is None else meant)
    )
    kept = [(key, value) for key, value in values if value is not None]
    return text if kept == written else _object_of(kept)


def _object_of(pairs: list[tuple[str, str]]) -> str:
    return "{" + ", ".join(f"{quoted(key)}: {value}" for key, value in pairs) + "}"


def _unwrapped(
    tool: ToolSchema, name: str, written: list[tuple[str, str]]
) -> list[tuple[str, str]] | None:
    """The members inside a wrapper such as `{"arguments": ...}`, if only those fit the tool."""
    if not all(tool.is_undeclared(key) for key, _ in written):
        return None
    if tool.schema.get("additionalProperties") and not tool.required:
        return None  # the wrapper itself is valid for this tool
    match [member for member in written if member != ("name", quoted(name))]:
        case [(key, text)] if key in _WRAPPERS:
            inner = members(json.loads(text).strip() if text.startswith('"') else text)
        case _:
            return None
    if inner is None or any(_SURROGATE.search(value) for _, value in inner):
        return None
    return inner if tool.required <= {key for key, _ in inner} <= tool.properties.keys() else None


def quoted(text: str) -> str:
    return _SURROGATE.sub(lambda half: f"\\u{ord(half[0]):x}", json.dumps(text, ensure_ascii=False))


def escape(text: str) -> str:
    """Lexed text as it stands inside a JSON string."""
    return json.dumps(as_text(text), ensure_ascii=False)[1:-1]
