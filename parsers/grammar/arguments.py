"""The grammar of a call's arguments, from its tool's schema.

xgrammar has styles for tagged parameters, but they let whitespace into values, refuse the `True`
that Qwen's own template writes, and bind DSML's marker as text. So the parameters of an ordinary
object are laid out here, and xgrammar's styles take only the schemas that are not one.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from parsers.conversation import Requirements
from parsers.grammar.elements import (
    NEWLINES,
    Alphabet,
    Element,
    const,
    either,
    json_value,
    optional,
    regex,
    sequence,
    text_without,
)
from parsers.grammar.schemas import DEFINITIONS, references, restated, unescaped_pattern
from parsers.tool_schema import ANY_TYPE, ToolSchema, tool_schemas, type_of, values_of

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_NOT_ORDINARY = (
    *("$ref", "allOf", "anyOf", "oneOf"),
    *("additionalProperties", "patternProperties", "minProperties", "maxProperties"),
)
_KNOWN_FORMATS = (  # to xgrammar
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
)
_LONGEST_COUNTED = 1000  # beyond this, only the verdict checks a length


def callable_tools(requirements: Requirements) -> dict[str, ToolSchema]:
    """The tools that the turn may call, by name."""
    if requirements.choice == "none":
        return {}
    return {
        name: ToolSchema(
            restated({**tool.schema, "type": "object"} if tool.schema else _NO_PARAMETERS)
        )
        for name, tool in tool_schemas(requirements.tools).items()
        if requirements.name in (None, name)
    }


def json_arguments(alphabet: Alphabet, tool: ToolSchema) -> Element:
    return json_value(tool.schema)


class TaggedArguments(ABC):
    """The parameters of one tool, each in tags on its own line. A family spells the tags."""

    _value_ends: ClassVar[tuple[str, ...]]  # what a string cannot hold, as it could end it early

    def __init__(self, alphabet: Alphabet, tool: ToolSchema, style: str) -> None:
        """`style` is xgrammar's name for this spelling."""
        self._alphabet, self._tool, self._style = alphabet, tool, style

    @abstractmethod
    def _tagged(
        self, key: str, schema: Any, strings: list[Element], others: list[Element]
    ) -> Element:
        """A parameter whose value is one of these strings, or of these values in JSON."""

    @abstractmethod
    def _character(self, longest: int | None) -> str:
        """The pattern in which a string is counted. No run of it may spell one of `_value_ends`."""

    def grammar(self) -> Element:
        schema = self._tool.schema
        if not self._is_ordinary(schema):
            return sequence(json_value(schema, self._style), NEWLINES)
        parameters: list[Element | None] = []
        for key, value in schema["properties"].items():
            if value is not False:
                parameter = self._parameter(key, value)
                parameters.append(parameter if key in self._tool.required else optional(parameter))
        # Some of DeepSeek's encoders leave a blank line in a call with no arguments.
        return sequence(*parameters, None if self._tool.required else optional(const("\n")))

    def _is_ordinary(self, schema: Mapping[str, Any]) -> bool:
        """Whether the schema only lists properties, each of which can stand alone."""
        properties = schema.get("properties")
        homes = tuple(f"#/{name}/" for name in DEFINITIONS)
        return (
            isinstance(properties, Mapping)
            and self._tool.required <= properties.keys()
            and not any(schema.get(keyword) for keyword in _NOT_ORDINARY)
            and all(path.startswith(homes) for path in references(schema))
        )

    def _parameter(self, key: str, schema: Any) -> Element:
        strings, others = [], []
        for branch in self._tool.branches(schema):
            types = self._types(branch)
            if (
                "string" in types
                and branch.get("format") in _KNOWN_FORMATS
                and "enum" not in branch
            ):
                # Only xgrammar knows what a format allows.
                alone = {"type": "object", "properties": {key: schema}, "required": [key]}
                return sequence(json_value(self._with_definitions(alone), self._style, 1), NEWLINES)
            if "string" in types:
                strings.append(self._string(branch))
            if types - {"string"}:
                others.append(self._other(branch, types))
        if not strings and not others:
            others.append(json_value(self._with_definitions(schema)))
        return self._tagged(key, schema, strings, others)

    def _types(self, schema: Mapping[str, Any]) -> frozenset[str]:
        """The types that JSON Schema allows. OpenAPI's `nullable` adds none."""
        if schema.get("nullable"):
            return ToolSchema(self._tool.schema).types_of({**schema, "nullable": False})
        return self._tool.types_of(schema)

    def _string(self, schema: Mapping[str, Any]) -> Element:
        if values := values_of(schema):
            return either(*(const(value) for value in values if isinstance(value, str)))
        if pattern := schema.get("pattern"):
            return regex(unescaped_pattern(pattern))
        shortest, longest = int(schema.get("minLength", 0)), schema.get("maxLength")
        # `any_text` can be bounded too, but that makes each mask of the turn take 100 ms.
        if longest is not None and longest <= _LONGEST_COUNTED:
            return regex(f"{self._character(longest)}{{{shortest},{int(longest)}}}")
        character = self._character(None)
        first = regex(f"{character}{{{min(shortest, _LONGEST_COUNTED)}}}") if shortest else None
        return sequence(first, text_without(*self._value_ends))

    def _other(self, schema: Mapping[str, Any], types: frozenset[str]) -> Element:
        if values := values_of(schema):
            return json_value({"enum": [value for value in values if type_of(value) != "string"]})
        if types != ANY_TYPE and len(types) > 1:
            names = sorted(types - {"string"} - ({"integer"} if "number" in types else set()))
            schema = {**schema, "type": names if len(names) > 1 else names[0]}
        return json_value(self._with_definitions(schema))

    def _with_definitions(self, schema: Mapping[str, Any]) -> Mapping[str, Any]:
        if not references(schema):
            return schema
        whole = self._tool.schema
        return {**schema, **{name: whole[name] for name in DEFINITIONS if name in whole}}
