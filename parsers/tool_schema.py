"""What a tool's JSON Schema says about its parameters: their names, and their types.

This is not validation. It answers the few questions that reading a call raises, takes any input
without raising, and where it cannot tell, allows everything.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from parsers.conversation import Tool

ANY_TYPE = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_STRING_LIMITS = frozenset({"const", "enum", "format", "maxLength", "minLength", "pattern"})
_DEEPEST = 32


def type_of(value: object) -> str:
    """The JSON Schema type of a decoded JSON value."""
    return "null" if value is None else _TYPES.get(type(value), "object")


def values_of(schema: Mapping[str, Any]) -> list[Any]:
    """The values that `const` or `enum` lists."""
    return [schema["const"]] if "const" in schema else _listed(schema, "enum")


class ToolSchema:
    def __init__(self, schema: Any) -> None:
        self.schema: Mapping[str, Any] = schema if isinstance(schema, Mapping) else {}
        self._types: dict[int, frozenset[str]] = {}

    @cached_property
    def properties(self) -> dict[str, list[Any]]:
        """Each parameter's schemas: more than one if the branches of a union declare it."""
        found: dict[str, list[Any]] = {}
        for part in self._parts("allOf", "anyOf", "oneOf"):
            if isinstance(declared := part.get("properties"), Mapping):
                for key, schema in declared.items():
                    found.setdefault(key, []).append(schema)
        return found

    @cached_property
    def required(self) -> frozenset[str]:
        keys = (key for part in self._parts("allOf") for key in _listed(part, "required"))
        return frozenset(key for key in keys if isinstance(key, str))

    def types(self, key: str) -> frozenset[str]:
        """The types that a parameter may have."""
        return frozenset().union(*map(self.types_of, self._schemas(key))) or ANY_TYPE

    def choices(self, key: str) -> list[Any] | None:
        """The values that a parameter's schema lists, unless it allows other strings too."""
        branches = (branch for schema in self._schemas(key) for branch in self.branches(schema))
        lists = [values_of(branch) for branch in branches if "string" in self.types_of(branch)]
        return [value for values in lists for value in values] if lists and all(lists) else None

    def takes_any_string(self, key: str) -> bool:
        """Whether a parameter's schema names strings, and sets them no limit."""
        return self.types(key) != ANY_TYPE and any(
            "string" in self.types_of(branch) and _STRING_LIMITS.isdisjoint(branch)
            for schema in self._schemas(key)
            for branch in self.branches(schema)
        )

    def spares(self, key: str, blank: str | None) -> bool:
        """Whether null, or this empty string, can only mean that a parameter is not given."""
        is_optional = key in self.properties and key not in self.required
        return is_optional and type_of(blank) not in self.types(key)

    def miscases(self, key: str, text: str) -> bool:
        """Whether `None` may be a listed `"none"`, for a parameter that cannot be null."""
        if text != "None" or "null" in self.types(key):
            return False
        return any(choice in ("none", "NONE") for choice in self.choices(key) or ())

    def is_foreign(self, key: str) -> bool:
        """Whether the tool lists its parameters, and this is not one."""
        return bool(self.properties) and key not in self.properties

    @property
    def takes_text(self) -> bool:
        """Whether this is a tool of free text, which clients declare as one string `input`."""
        return self.properties.keys() == {"input"} and self.types("input") == {"string"}

    def branches(self, schema: Any) -> Iterator[Mapping[str, Any]]:
        """The alternatives of a schema, with the references and unions at its top opened."""
        waiting, seen = [schema], set()
        for part in waiting:
            if not isinstance(part, Mapping):
                if part is not False:
                    yield {}
            elif id(part) not in seen:
                seen.add(id(part))
                target, parts = self.target(part), _listed(part, "allOf")
                if target is not None:
                    waiting.append(target)
                elif union := _listed(part, "anyOf") or _listed(part, "oneOf"):
                    waiting += union
                elif len(parts) == 1:
                    waiting += parts
                else:
                    yield part

    def types_of(self, schema: Any, depth: int = 0) -> frozenset[str]:
        if not schema or not isinstance(schema, Mapping) or depth > _DEEPEST:
            return ANY_TYPE
        if id(schema) not in self._types:
            self._types[id(schema)] = ANY_TYPE  # what a reference back to it finds
            types = ANY_TYPE.intersection(*self._limits(schema, depth + 1))
            self._types[id(schema)] = types | {"null"} if schema.get("nullable") else types
        return self._types[id(schema)]

    def target(self, schema: Mapping[str, Any]) -> Any:
        """What the schema's `$ref` points to within this tool, or None."""
        reference = schema.get("$ref")
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        node: Any = self.schema
        for step in unquote(reference).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            if not isinstance(node, Mapping):
                return None
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        return node

    def _schemas(self, key: str) -> list[Any]:
        return self.properties.get(key) or [self.schema.get("additionalProperties") or {}]

    def _limits(self, schema: Mapping[str, Any], depth: int) -> Iterator[frozenset[str]]:
        """One set of types for each keyword that narrows them."""
        if named := schema.get("type"):
            names = frozenset(map(str, named if isinstance(named, list) else [named]))
            yield names | {"integer"} if "number" in names else names
        if values := values_of(schema):
            yield frozenset(map(type_of, values))
        for part in (self.target(schema), *_listed(schema, "allOf")):
            yield self.types_of(part, depth)
        for union in ("anyOf", "oneOf"):
            if branches := _listed(schema, union):
                yield frozenset().union(*(self.types_of(branch, depth) for branch in branches))

    def _parts(self, *keywords: str) -> Iterator[Mapping[str, Any]]:
        """The tool's schema, and those that it draws in by `$ref` or by these keywords."""
        waiting, seen = [self.schema], set()
        for part in waiting:
            if isinstance(part, Mapping) and id(part) not in seen:
                seen.add(id(part))
                yield part
                waiting.append(self.target(part))
                waiting += (branch for keyword in keywords for branch in _listed(part, keyword))


def tool_schemas(tools: Sequence[Tool]) -> dict[str, ToolSchema]:
    functions = (tool.get("function") or {} for tool in tools)
    return {f["name"]: ToolSchema(f.get("parameters")) for f in functions if "name" in f}


def _listed(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return value if isinstance(value, list) else []
