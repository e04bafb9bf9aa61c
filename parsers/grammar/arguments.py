"""The grammar of a call's arguments, from its tool's schema.

If no object fits the schema, any is allowed: the request is still served, and the verdict decides.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from parsers.conversation import Requirements
from parsers.grammar.ebnf import NOTHING, Ebnf, expression, literal
from parsers.grammar.elements import Alphabet
from parsers.grammar.strings import name_other_than, name_quoting, tag_quoting, text
from parsers.grammar.values import JsonValues, listed, members_of
from parsers.markers import spell
from parsers.schemas.shapes import ANY_SHAPE, Shape, type_of
from parsers.schemas.tool import ToolSchema, tool_schemas

_NO_PARAMETERS = ToolSchema({"additionalProperties": False})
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


class TaggedArguments:
    """The parameters of one tool, each in tags. Each family supplies the tags."""

    _not_in_values: ClassVar[
        tuple[str, ...]
    ]  # texts that a string cannot hold; the first is in the closer
    _not_in_keys: ClassVar[str]

    def __init__(
        self, ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema, tags: tuple[str, str, str]
    ) -> None:
        """`tags` are the markup before a key, that after it, and that after a value."""
        self._ebnf, self._tool, self._values = ebnf, tool, JsonValues(ebnf, tool)
        opener, self._after_key, self._closer = (self._tag(alphabet, tag) for tag in tags)
        self._opener = ebnf.rule(opener)
        quoting = tag_quoting(ebnf, self._closer, spell(tags[2])[0], self._not_in_values)
        self._quoting = replace(quoting, whole=self._any_string(alphabet))

    def _any_string(self, alphabet: Alphabet) -> str | None:
        """A rule for any string and the closer, if the family has one without `_not_in_values`."""
        return None

    def _tag(self, alphabet: Alphabet, tag: str) -> str:
        return expression(alphabet.markup(tag))

    def _value(self, strings: list[str], others: list[str], types: set[str]) -> list[str]:
        """What follows a key: one of these strings, or of these values in JSON, with the closer."""
        free = self._quoting.whole or self._quoting.free
        return [free] if free in strings else [*strings, *others]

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
            return ebnf.rule(f"{self._opener} {ebnf.rule(name)} {ebnf.rule(*choices)}")

        rule = members_of(ebnf, shape, parameter, "", NOTHING)
        # Some of DeepSeek's encoders leave a blank line in a call with no arguments.
        return rule if rule is None or shape.required() else ebnf.rule(rule, literal("\n"))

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
