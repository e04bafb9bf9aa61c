"""The grammar of a call's arguments, from its tool's schema.

If no object fits the schema, any is allowed: the request is still served, and the verdict decides.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from parsers.conversation import Requirements
from parsers.description import CDATA_END, CDATA_START, HOLE, TYPES, Calls
from parsers.grammar.ebnf import NOTHING, Ebnf, expression, literal
from parsers.grammar.elements import Alphabet
from parsers.grammar.strings import (
    Quoting,
    RawText,
    json_quoting,
    name_other_than,
    name_quoting,
    text,
)
from parsers.grammar.values import JsonValues, listed, members_of
from parsers.markers import as_text
from parsers.schemas.shapes import ANY_SHAPE, Shape, type_of
from parsers.schemas.tool import ToolSchema, tool_schemas

_NO_PARAMETERS = ToolSchema({"additionalProperties": False})
_PYTHON_CONSTANTS = {"boolean": ("True", "False"), "null": ("None",)}
_OVERLAPS = re.compile(r"'(?:anyOf|oneOf|patternProperties|additionalProperties(?!': False))'")


def callable_tools(requirements: Requirements) -> dict[str, ToolSchema]:
    """The tools that the turn may call, by name."""
    if requirements.choice == "none":
        return {}
    return {
        name: tool if tool.schema else _NO_PARAMETERS
        for name, tool in tool_schemas(requirements.tools).items()
        if requirements.name in (None, name)
    }


def json_arguments(ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema) -> str:
    return JsonValues(ebnf, tool).arguments()


def ordinary_tokens(ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema, closer: str) -> str | None:
    """A string of any ordinary tokens, even those that read as a marker, and its closer.

    xgrammar loses its place when a token fits both by its id and by its bytes, so this is None for
    a tool in which two rules may apply to one value.
    """
    if _OVERLAPS.search(repr(tool.schema)):
        return None
    return ebnf.rule(f"{ebnf.tokens_but(alphabet.added)} {closer}")


def described_arguments(calls: Calls, ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema) -> str:
    if calls.body == "json":
        return json_arguments(ebnf, alphabet, tool)
    if calls.body == "python":
        return _python_arguments(ebnf, tool)
    kind = TaggedArguments if calls.body == "tagged" else _ElementArguments
    return kind(calls, ebnf, alphabet, tool).rule()


def _python_constants(types: Iterable[str]) -> list[str]:
    return [
        literal(word)
        for name in _PYTHON_CONSTANTS
        if name in types
        for word in _PYTHON_CONSTANTS[name]
    ]


class _PythonValues(JsonValues):
    """Values as Python prints them."""

    def choices(self, shape: Shape, *, strings: bool = True) -> Iterator[str]:
        yield from super().choices(shape, strings=strings)
        yield from _python_constants(shape.types() if shape.values() is None else ())

    def _string(self, value: str) -> str:
        return literal(repr(value))


def _python_arguments(ebnf: Ebnf, tool: ToolSchema) -> str:
    """Each value is in Python's syntax or in JSON, since templates write both."""
    syntaxes = _PythonValues(ebnf, tool, json_quoting(ebnf, "'")), JsonValues(ebnf, tool)

    def member(key: str | None, declared: list[str], schemas: Iterable[Any]) -> str | None:
        schemas = [*schemas]
        if not (values := [*filter(None, (syntax.of(schemas) for syntax in syntaxes))]):
            return None
        name = "[a-zA-Z_] [a-zA-Z0-9_]{0,63}" if key is None else literal(key)
        return ebnf.rule(f'{name} "=" {ebnf.rule(*values)}')

    def rules(shapes: Iterable[Shape]) -> list[str]:
        comma = ebnf.rule('"," " "?')
        return [*filter(None, (members_of(ebnf, each, member, comma, NOTHING) for each in shapes))]

    return ebnf.rule(*rules(syntaxes[1].shapes([tool.schema])) or rules([ANY_SHAPE]))


class TaggedArguments:
    """The parameters of one tool, each in the tags of a `marked` description."""

    def __init__(self, calls: Calls, ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema) -> None:
        self._calls, self._ebnf, self._alphabet, self._tool = calls, ebnf, alphabet, tool
        self._values = JsonValues(ebnf, tool)
        label, _, closer = calls.parameter.partition("{value}")
        opener, _, after_key, *self._typing = HOLE.split(label)
        self._closing, _, self._after_closing_key = closer.partition("{key}")
        self._opener, self._after_key = ebnf.rule(self._tag(opener)), self._tag(after_key)
        self._closer = self._tag(self._closing)
        markers = (as_text(tag)[0] for tag in calls.tags() if len(tag) == 1)
        self._not_in_keys = "".join({*"<>\n", *markers, as_text(after_key)[0]})
        self._quoting = self._strings(as_text(closer)[0])

    def _strings(self, start: str) -> Quoting:
        """How a string is written. `start` is the first character of its closer."""
        ebnf, alphabet, closer = self._ebnf, self._alphabet, self._closer
        tags = sorted(self._calls.tags(), key=lambda tag: tag not in self._closing)
        raw = RawText(ebnf, alphabet, closer, start, tags + [CDATA_START] * self._calls.cdata)
        quoting = raw.quoting(may_quote=not self._calls.cdata)
        if self._calls.cdata:
            ends = [CDATA_END + self._closing.rstrip(), *filter(alphabet.has_token, tags)]
            inside = RawText(ebnf, alphabet, closer, start, ends).run()
            section = f"{literal(CDATA_START)} {inside} {literal(CDATA_END)} {closer}"
            return replace(quoting, whole=ebnf.rule(quoting.free, section))
        if not all(map(alphabet.has_token, (self._closing[0], *tags))):
            return quoting
        return replace(quoting, whole=ordinary_tokens(ebnf, alphabet, self._tool, closer))

    def _tag(self, tag: str) -> str:
        return expression(self._alphabet.markup(tag))

    def _value(self, strings: list[str], others: list[str], types: set[str]) -> list[str]:
        """What follows a key: one of these strings, or of these values in JSON, with the closer."""
        if self._typing:
            hole, after = self._typing
            words = (TYPES[:1], TYPES[1:]) if hole == "{type}" else (["true"], ["false"])
            rule = self._ebnf.rule
            return [
                f"{rule(*map(literal, said))} {self._tag(after)} {rule(*rules)}"
                for said, rules in zip(words, (strings, others), strict=True)
                if rules
            ]
        free = self._quoting.whole or self._quoting.free
        # Many templates write Python's constants.
        constants = [f"{word} {self._closer}" for word in _python_constants(types)]
        return [free] if free in strings else [*strings, *others, *constants]

    def rule(self) -> str:
        choices = [*filter(None, map(self._parameters, self._values.shapes([self._tool.schema])))]
        return self._ebnf.rule(*choices or filter(None, [self._parameters(ANY_SHAPE)]))

    def _parameters(self, shape: Shape) -> str | None:
        ebnf = self._ebnf

        def parameter(key: str | None, declared: list[str], schemas: Iterable[Any]) -> str | None:
            if not (choices := self._choices(self._values.shapes(schemas))):
                return None
            if key is None:
                quoting = name_quoting(ebnf, self._after_key, self._not_in_keys)
                name = name_other_than(ebnf, declared, quoting)
            else:
                name = f"{literal(key)} {self._after_key}"
            return ebnf.rule(self._parameter(key, ebnf.rule(name), ebnf.rule(*choices)))

        rule = members_of(ebnf, shape, parameter, "", NOTHING)
        # Some of DeepSeek's encoders leave a blank line in a call with no arguments.
        return rule if rule is None or shape.required() else ebnf.rule(rule, literal("\n"))

    def _parameter(self, key: str | None, name: str, value: str) -> str:
        if "{key}" not in self._calls.parameter.partition("{value}")[2]:
            return f"{self._opener} {name} {value}"
        end = self._tag(self._after_closing_key)
        if key is None:
            end = name_quoting(self._ebnf, end, self._not_in_keys).free
        return f"{self._opener} {name} {value} {literal(key or '')} {end}"

    def _choices(self, shapes: list[Shape]) -> list[str]:
        ebnf = self._ebnf
        strings: list[str] = []
        others: list[str] = []
        types: set[str] = set()
        for shape in shapes:
            if (values := listed(shape)) is not None:
                words = [literal(value) for value in values if isinstance(value, str)]
                ebnf.spend(len(words) + sum(map(len, words)) // 256)
                strings += [f"{ebnf.rule(*words)} {self._closer}"] if words else []
                types |= {*map(type_of, values)} - {"boolean"}
            else:
                strings += [text(ebnf, shape, self._quoting)] if "string" in shape.types() else []
                types |= shape.types()
            others += self._values.choices(shape, strings=False)
        return self._value(
            strings, [f"{ebnf.rule(*others)} {self._closer}"] if others else [], types
        )


class _ElementArguments(TaggedArguments):
    """What nests within a parameter is left to the verdict."""

    def _choices(self, shapes: list[Shape]) -> list[str]:
        nesting = {"array", "object"}
        flat = [
            Shape([*shape.parts, {"type": sorted(shape.types() - nesting)}])
            for shape in shapes
            if shape.types() - nesting
        ]
        nests = any(shape.types() & nesting for shape in shapes)
        return super()._choices(flat) + ([self._elements()] if nests else [])

    def _elements(self) -> str:
        """Any number of any elements, and the closer of the one that they are in."""
        name = name_quoting(self._ebnf, self._after_key, self._not_in_keys + "/").free

        def choices(elements: str) -> list[str]:
            element = self._parameter(None, name, f"({self._quoting.free} | {elements})")
            return [self._closer, f"{element} {elements}"]

        return self._ebnf.recursive("elements", choices)
