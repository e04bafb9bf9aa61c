"""Tools as gpt-oss reads them: TypeScript-like signatures, written by openai-harmony.

A signature has no place for most of JSON Schema: it shows `anyOf` and `$ref` as `any`, and drops
bounds, patterns and every enum that is not of strings. What it would lose is added to the tool's
comment as JSON, so a plain schema comes out exactly as the library writes it.
"""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import openai_harmony as library  # type: ignore[import-untyped, unused-ignore]

from parsers.caches import DigestCache
from parsers.conversation import Tool
from parsers.prompts.history import to_json
from parsers.prompts.seal import BOOKMARK

_OPEN, _CLOSE = "namespace functions {\n\n", "} // namespace functions"
_SHOWN_TYPES = ("object", "array", "string", "number", "integer", "boolean")

# The library tokenises what it writes while it holds the GIL, in time quadratic in the length of a
# word. So long strings are broken up with bookmarks first, and a huge tool is written without it.
_LONG_TEXT = re.compile(r".{500}(?=.)", re.DOTALL)
_LARGEST_TOOL = 100_000

SIGNATURE_CACHE = DigestCache[str]("signatures", 16 << 20, sys.getsizeof)


class Signatures:
    def __init__(self, encoding: library.HarmonyEncoding) -> None:
        self._encoding = encoding

    def section(self, tools: Sequence[Tool]) -> str:
        """The tools' part of the developer message."""
        signatures = []
        for tool in tools:
            source = json.dumps(tool["function"])
            if len(source) <= _LARGEST_TOOL:
                signatures.append(
                    SIGNATURE_CACHE.get(source.encode(), partial(self._render, source))
                )
            else:
                signatures.append(_untyped(tool["function"]))
        return f"# Tools\n\n## functions\n\n{_OPEN}{''.join(signatures)}{_CLOSE}"

    def _render(self, source: str) -> str:
        function = json.loads(source)
        schema, comment = function.get("parameters"), function.get("description", "")
        if rest := _left_out(schema or {}):
            comment = f"{comment}\nMore of the parameters' JSON Schema: {to_json(rest)}".lstrip()
        try:
            tool = library.ToolDescription.new(*_bookmarked([function["name"], comment, schema]))
            content = library.DeveloperContent.new().with_function_tools([tool])
            message = library.Message.from_role_and_content(library.Role.DEVELOPER, content)
            text: str = self._encoding.decode(self._encoding.render(message))
        except (ValueError, library.HarmonyError):  # nested too deeply for it, or not strict JSON
            return _untyped(function)
        return text.partition(_OPEN)[2].rpartition(_CLOSE)[0].replace(BOOKMARK, "")


def _untyped(function: Mapping[str, Any]) -> str:
    lines = function.get("description", "").splitlines()
    lines.append(f"The parameters' JSON Schema: {to_json(function.get('parameters', {}))}")
    comment = "".join(f"// {line}\n" for line in lines)
    return f"{comment}type {function['name']} = (_: any) => any;\n\n"


def _bookmarked(value: Any) -> Any:
    match value:
        case str():
            return _LONG_TEXT.sub(lambda found: found[0] + BOOKMARK, value)
        case list():
            return [_bookmarked(item) for item in value]
        case dict():
            return {_bookmarked(key): _bookmarked(item) for key, item in value.items()}
    return value


def _left_out(schema: Any, *, is_property: bool = False) -> Any:
    """The part of a schema that its signature does not show. It is `{}` if there is none."""
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    kind = None if "oneOf" in schema else schema.get("type")
    rest = {}
    for keyword, value in schema.items():
        if keyword == "properties" and kind == "object" and isinstance(value, dict):
            inner = {name: _left_out(each, is_property=True) for name, each in value.items()}
            if lost := {name: each for name, each in inner.items() if each != {}}:
                rest[keyword] = lost
        elif keyword == "items" and kind == "array":
            if (lost := _left_out(value)) != {}:
                rest[keyword] = lost
        elif not _is_shown(keyword, value, schema, is_property):
            rest[keyword] = value
    return rest


def _is_shown(keyword: str, value: Any, schema: Mapping[str, Any], is_property: bool) -> bool:
    if "oneOf" in schema:
        return False
    kind = schema.get("type")
    are_strings = isinstance(value, list) and all(isinstance(each, str) for each in value)
    match keyword:
        case "$schema" | "title":  # these say nothing about a call
            return True
        case "additionalProperties":
            return value is False
        case "type":
            return are_strings or value in _SHOWN_TYPES
        case "required":
            named = schema.get("properties") if kind == "object" else None
            return are_strings and all(isinstance(named, dict) and each in named for each in value)
        case "enum":
            return kind == "string" and are_strings
        case "description":
            return isinstance(value, str) and (is_property or kind == "object")
        case "examples":
            return is_property and are_strings
        case "default" | "nullable":
            return is_property
    return False
