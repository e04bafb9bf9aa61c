"""A tool's schema, put into the few keywords that Gemma's templates show.

They take each parameter to name one type. A reference or a union, as Pydantic writes for every
nested model and optional field, would come out as an empty type and nothing else.
"""

from collections.abc import Mapping
from typing import Any

from parsers.conversation import Tool
from parsers.prompts.history import to_json
from parsers.prompts.seal import BOOKMARK
from parsers.tool_schema import ANY_TYPE, ToolSchema, values_of

KEPT = f" {BOOKMARK}."
"""Ends the name of a parameter that some templates would skip. Take it out of what they write."""

_SKIPPED = ("description", "type", "properties", "required", "nullable")
_OPENED = ("$ref", "allOf", "anyOf", "oneOf")
_MOST_OPENED = 500  # in one tool, since references can double its size at each level


def shown_tool(tool: Tool) -> Tool:
    if not (schema := tool["function"].get("parameters")):
        return tool
    return {**tool, "function": {**tool["function"], "parameters": _Schemas(schema).shown(schema)}}


class _Schemas:
    def __init__(self, whole: Any) -> None:
        self._tool, self._left = ToolSchema(whole), _MOST_OPENED

    def shown(self, schema: Any, around: tuple[int, ...] = ()) -> Any:
        """`around` has the ids of the schemas that this one stands in."""
        if not isinstance(schema, Mapping):
            return schema
        shown, around = dict(schema), (*around, id(schema))
        if not isinstance(schema.get("type"), str):
            shown, around = self._opened(schema, around)
            shown |= self._type(schema, shown)
        if not isinstance(shown.get("required", []), list):
            del shown["required"]
        if "items" in shown:
            shown["items"] = self.shown(shown["items"], around)
        if isinstance(properties := shown.get("properties"), Mapping):
            shown["properties"] = {
                key + KEPT * (key in _SKIPPED): self.shown(each, around)
                for key, each in properties.items()
            }
        return shown

    def _opened(
        self, schema: Mapping[str, Any], around: tuple[int, ...]
    ) -> tuple[dict[str, Any], tuple[int, ...]]:
        """The schema with its one alternative in it. Several go into its description."""
        tool = self._tool
        branches = [each for each in tool.branches(schema) if tool.types_of(each) != {"null"}]
        own = {key: value for key, value in schema.items() if key not in _OPENED}
        if self._left <= 0 or not branches or any(id(each) in around for each in branches):
            return own, around
        self._left -= len(branches)
        if len(branches) == 1:
            return {**branches[0], **own}, (*around, id(branches[0]))
        union = to_json({"anyOf": branches})
        return {**own, "description": f"{own.get('description') or ''} {union}".lstrip()}, around

    def _type(self, schema: Mapping[str, Any], opened: Mapping[str, Any]) -> dict[str, Any]:
        types = self._tool.types_of(schema)
        if types == ANY_TYPE:
            return {"type": "object"} if "properties" in opened else {}
        names = types - {"null"} - ({"integer"} if "number" in types else set())
        found: dict[str, Any] = {"type": "|".join(sorted(names)) or "null"}
        if values := values_of(opened):
            found["enum"] = values
        return found | {"nullable": True} if names and "null" in types else found
