"""The grammar of Qwen's XML."""

from parsers.grammar.arguments import TaggedArguments
from parsers.grammar.ebnf import Ebnf, literal
from parsers.grammar.elements import Alphabet, Element
from parsers.grammar.think import ThinkGrammar
from parsers.schemas.tool import ToolSchema

_CLOSER = "\n</parameter>"
_PYTHON_CONSTANTS = {"boolean": ("True", "False"), "null": ("None",)}


class XmlGrammar(ThinkGrammar):
    def _prose(self) -> Element:
        """A model that is denied `<tool_call>` writes the call without it."""
        if self._requirements.tools:
            return self._alphabet.prose_without_tag("function")
        return self._alphabet.prose()


def xml_arguments(ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema) -> str:
    return _XmlArguments(ebnf, alphabet, tool, ("<parameter=", ">\n", "\n</parameter>\n")).rule()


class _XmlArguments(TaggedArguments):
    _not_in_values = (
        *(_CLOSER, "\n<parameter=", "</parameter>\n</function>"),
        *("\n<tool_call>", "\n</tool_call>"),
    )
    _not_in_keys = "<>\n"

    def _any_string(self, alphabet: Alphabet) -> str:
        """A document's own `<parameter …>` element may have its closer on a line of its own."""
        text = self._ebnf.text_without(*self._not_in_values)
        element = f'"<parameter" [ >] {text} {literal(_CLOSER)}'
        return self._ebnf.rule(f"{text} ({element} {text})* {self._closer}")

    def _value(self, strings: list[str], others: list[str], types: set[str]) -> list[str]:
        # Qwen's own template writes Python's constants.
        words = [
            word for name, words in _PYTHON_CONSTANTS.items() if name in types for word in words
        ]
        constants = [f"{literal(word)} {self._closer}" for word in words]
        return super()._value(strings, others + constants, types)
