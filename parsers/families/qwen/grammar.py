"""The grammar of Qwen's XML."""

from collections.abc import Iterator
from typing import Any

from parsers.grammar.arguments import TaggedArguments
from parsers.grammar.elements import Alphabet, Element, const, either, sequence, star, token
from parsers.grammar.think import ThinkGrammar
from parsers.tool_schema import ToolSchema, values_of

_PYTHON_SPELLINGS = {"boolean": ("True", "False"), "null": ("None",)}


class XmlGrammar(ThinkGrammar):
    def _prose(self) -> Element:
        """Ordinary tokens, but not `<`, `function`, `=` in a row, which can begin a call.

        A model that is denied `<tool_call>` writes the call without it.
        """
        alphabet = self._alphabet
        words = alphabet.tokens_like("function") if self._requirements.tools else []
        if not words:
            return alphabet.prose()
        word = either(*map(token, words))
        no_bracket = alphabet.token_but(*alphabet.tokens_like(".*<"))
        no_equals = alphabet.token_but(*alphabet.tokens_like("=.*"))
        harmless = either(sequence(no_bracket, word), sequence(word, no_equals))
        return star(either(alphabet.token_but(*words), harmless))


def xml_arguments(alphabet: Alphabet, tool: ToolSchema) -> Element:
    return _XmlArguments(alphabet, tool, "qwen_xml").grammar()


class _XmlArguments(TaggedArguments):
    _value_ends = ("</parameter>", "\n<parameter=", "<function=")

    def _tagged(
        self, key: str, schema: Any, strings: list[Element], others: list[Element]
    ) -> Element:
        constants = () if strings else map(const, self._python_spellings(schema))
        value = either(*strings, *others, *constants)
        return sequence(const(f"<parameter={key}>\n"), value, const("\n</parameter>\n"))

    def _character(self, longest: int | None) -> str:
        if longest is not None and longest < min(map(len, self._value_ends)):
            return r"[\s\S]"  # no tag fits
        # A `<` counts together with what follows it, which leaves the exact length to the verdict.
        return "([^<]|<[^/]|</[^p]|</p[^a])"

    def _python_spellings(self, schema: Any) -> Iterator[str]:
        for branch in self._tool.branches(schema):
            for name in sorted(self._types(branch)) if not values_of(branch) else ():
                yield from _PYTHON_SPELLINGS.get(name, ())
