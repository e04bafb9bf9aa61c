"""What a tool's JSON Schema says about its parameters: their names, and their types.

This is not validation. `ToolSchema` answers the few questions that reading a call raises. Any
input is accepted, and where the schema does not tell, everything is allowed.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from parsers.conversation import Tool
from parsers.schemas.normalise import normalised
from parsers.schemas.shapes import ANY_SHAPE, ANY_TYPE, Shape, common_parts, shapes_of, type_of

_STRING_LIMITS = frozenset({"const", "enum", "format", "maxLength", "minLength", "pattern"})
_MOST_SHAPES = 4096  # of one value; a list of time zones can be a union of constants
_MOST_STEPS = 50_000  # for one tool, since calls are read on the event loop


class ToolSchema:
    def __init__(self, schema: Any) -> None:
        self._given = schema if isinstance(schema, Mapping) else {}
        self._parameters: dict[str, tuple[list[Shape], frozenset[str]]] = {}
        self._steps = 0

    @cached_property
    def schema(self) -> Mapping[str, Any]:
        schema: Mapping[str, Any] = normalised(self._given)
        return schema

    @cached_property
    def properties(self) -> dict[str, list[Any]]:
        """Each parameter's schemas: more than one if the branches of a union declare it."""
        parts = {id(part): part for shape in self._root for part in shape.parts}
        found: dict[str, list[Any]] = {}
        for declared in Shape([*parts.values()]).stated("properties", dict):
            for key, schema in declared.items():
                found.setdefault(key, []).append(schema)
        return found

    @cached_property
    def required(self) -> frozenset[str]:
        return frozenset(Shape(common_parts(self._root)).required())

    def types(self, key: str) -> frozenset[str]:
        """The types that a parameter may have."""
        return self._parameter(key)[1]

    def choices(self, key: str) -> list[Any] | None:
        """The values that a parameter's schema lists, unless it allows other strings too."""
        lists = [shape.values() or [] for shape in self._string_shapes(key)]
        return [value for values in lists for value in values] if lists and all(lists) else None

    def takes_any_string(self, key: str) -> bool:
        """Whether a parameter's schema names strings, and sets them no limit."""
        return self.types(key) != ANY_TYPE and any(
            all(map(_STRING_LIMITS.isdisjoint, shape.parts)) for shape in self._string_shapes(key)
        )

    def means_absent(self, key: str, blank: str | None) -> bool:
        """Whether null, or this empty string, can only mean that a parameter is not given."""
        is_optional = key in self.properties and key not in self.required
        return is_optional and type_of(blank) not in self.types(key)

    def may_mean_listed_none(self, key: str, text: str) -> bool:
        """Whether `None` may be a listed `"none"`, for a parameter that cannot be null."""
        if text != "None" or "null" in self.types(key):
            return False
        return any(choice in ("none", "NONE") for choice in self.choices(key) or ())

    def is_undeclared(self, key: str) -> bool:
        """Whether the tool lists its parameters, and this is not one."""
        return bool(self.properties) and key not in self.properties

    @property
    def takes_text(self) -> bool:
        """Whether this is a tool of free text, which clients declare as one string `input`."""
        return self.properties.keys() == {"input"} and self.types("input") == {"string"}

    def shapes(self, schema: Any) -> list[Shape]:
        """The alternatives of one of this tool's subschemas."""
        if self._steps > _MOST_STEPS:
            return [Shape([schema]) if isinstance(schema, Mapping) else ANY_SHAPE]
        return shapes_of([schema], self.schema, self._spend, _MOST_SHAPES)

    @cached_property
    def _root(self) -> list[Shape]:
        return self.shapes(self.schema)

    def _parameter(self, key: str) -> tuple[list[Shape], frozenset[str]]:
        """The shapes of a parameter's value that allow strings, and the types of all of them."""
        if key not in self._parameters:
            schemas = self.properties.get(key) or [self.schema.get("additionalProperties") or {}]
            typed = [
                (shape, shape.value_types()) for each in schemas for shape in self.shapes(each)
            ]
            self._parameters[key] = (
                [shape for shape, types in typed if "string" in types],
                frozenset[str]().union(*(types for _, types in typed)) or ANY_TYPE,
            )
        return self._parameters[key]

    def _string_shapes(self, key: str) -> list[Shape]:
        return self._parameter(key)[0]

    def _spend(self, steps: int) -> None:
        self._steps += steps


def tool_schemas(tools: Sequence[Tool]) -> dict[str, ToolSchema]:
    functions = (tool.get("function") or {} for tool in tools)
    return {f["name"]: ToolSchema(f.get("parameters")) for f in functions if "name" in f}
