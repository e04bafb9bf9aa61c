"""The grammar of Qwen's XML."""

from parsers.description import Calls
from parsers.grammar.arguments import TaggedArguments
from parsers.grammar.described import DescribedGrammar
from parsers.grammar.ebnf import Ebnf, literal
from parsers.grammar.elements import Alphabet, Element
from parsers.schemas.tool import ToolSchema

_CLOSER = "\n</parameter>"


class XmlGrammar(DescribedGrammar):
    def _prose(self) -> Element:
        """A model that is denied `<tool_call>` writes the call without it."""
        if self._requirements.tools:
            return self._alphabet.prose_without_tag("function")
        return self._alphabet.prose()


def xml_arguments(calls: Calls, ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema) -> str:
    return _XmlArguments(calls, ebnf, alphabet, tool).rule()


class _XmlArguments(TaggedArguments):
    def _not_in_values(self) -> tuple[str, ...]:
        """Qwen's reader takes a tag for text unless it begins a line."""
        tags = ("\n<parameter=", "</parameter>\n</function>", "\n<tool_call>", "\n</tool_call>")
        return (_CLOSER, *tags)

    def _any_string(self) -> str:
        """A document's own `<parameter …>` element may have its closer on a line of its own."""
        text = self._ebnf.text_without(*self._not_in_values())
        element = f'"<parameter" [ >] {text} {literal(_CLOSER)}'
        return self._ebnf.rule(f"{text} ({element} {text})* {self._closer}")
