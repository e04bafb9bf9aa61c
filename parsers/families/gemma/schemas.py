"""A tool's schema, put into the few keywords that Gemma's templates show.

They take each parameter to name one type. A reference or a union, as Pydantic writes for every
nested model and optional field, would come out as an empty type and nothing else.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from parsers.caches import begin_slow_work
from parsers.conversation import Tool
from parsers.prompts.history import to_json
from parsers.prompts.seal import BOOKMARK
from parsers.schemas.shapes import ANY_TYPE, OPENED, Shape, common_parts
from parsers.schemas.tool import ToolSchema

KEPT = f" {BOOKMARK}."
"""Ends the name of a parameter that some templates would skip. Take it out of what they write."""

_SKIPPED = ("description", "type", "properties", "required", "nullable")
_MOST_OPENED = 500  # in one tool, since references can double its size at each level


def shown_tool(tool: Tool) -> Tool:
    if not (schema := tool["function"].get("parameters")):
        return tool
    return {**tool, "function": {**tool["function"], "parameters": _Schemas(schema).whole()}}


class _Schemas:
    def __init__(self, whole: Any) -> None:
        self._tool, self._left = ToolSchema(whole), _MOST_OPENED

    def whole(self) -> Any:
        return self.shown(self._tool.schema, ())

    def shown(self, schema: Any, around: tuple[int, ...]) -> Any:
        """`around` has the ids of the schemas that enclose this one."""
        if not isinstance(schema, Mapping):
            return schema
        shown, around = dict(schema), (*around, id(schema))
        if not isinstance(schema.get("type"), str):
            shown, around = self._opened(schema, around)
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
        """The schema with its one alternative merged in. Several go into its description."""
        begin_slow_work()
        shapes = self._tool.shapes(schema)
        types = frozenset[str]().union(*(shape.value_types() for shape in shapes))
        shapes = [shape for shape in shapes if shape.value_types() != {"null"}]
        drawn_in = {id(part) for shape in shapes for part in shape.parts[1:]}
        if self._left <= 0 or not shapes or not drawn_in.isdisjoint(around):
            return _typed(_merged([schema]), types), around
        self._left -= len(shapes)
        common = {id(part): part for part in common_parts(shapes)}
        shown = _merged(common.values())
        if len(shapes) > 1:
            own = [_merged(p for p in shape.parts if id(p) not in common) for shape in shapes]
            union = to_json({"anyOf": own})
            shown["description"] = f"{shown.get('description') or ''} {union}".lstrip()
        return _typed(shown, types), (*around, *common)


def _merged(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """One schema with the keywords of all the parts. The outermost, which is the first, wins."""
    merged: dict[str, Any] = {}
    for part in reversed([*parts]):
        merged |= {key: value for key, value in part.items() if key not in OPENED}
    return merged


def _typed(shown: dict[str, Any], types: frozenset[str]) -> dict[str, Any]:
    if not types or types == ANY_TYPE:
        return shown | {"type": "object"} if "properties" in shown else shown
    names = types - {"null"} - ({"integer"} if "number" in types else set())
    found: dict[str, Any] = {"type": "|".join(sorted(names)) or "null"}
    if values := [each for each in Shape([shown]).values() or () if each is not None]:
        found["enum"] = values
    return shown | found | ({"nullable": True} if names and "null" in types else {})
