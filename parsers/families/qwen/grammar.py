"""The grammar of Qwen's XML."""

from dataclasses import replace

from parsers.description import Calls
from parsers.grammar.arguments import TaggedArguments
from parsers.grammar.described import DescribedGrammar
from parsers.grammar.ebnf import Ebnf, literal
from parsers.grammar.elements import Alphabet, Element
from parsers.grammar.strings import Quoting, RawText
from parsers.schemas.tool import ToolSchema

_CLOSER = "\n</parameter>"
_TAGS = (_CLOSER, "\n<parameter=", "</parameter>\n</function>")


class XmlGrammar(DescribedGrammar):
    def _prose(self) -> Element:
        """A model that is denied `<tool_call>` writes the call without it."""
        if self._requirements.tools:
            return self._alphabet.prose_without_tag("function")
        return self._alphabet.prose()


def xml_arguments(calls: Calls, ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema) -> str:
    return _XmlArguments(calls, ebnf, alphabet, tool).rule()


class _XmlArguments(TaggedArguments):
    def _strings(self, start: str) -> Quoting:
        """Qwen's reader takes a tag for text unless it begins a line."""
        markers = (f"\n{tag}" for tag in self._calls.tags() if len(tag) == 1)
        raw = RawText(self._ebnf, self._alphabet, self._closer, start, [*_TAGS, *markers])
        # A document's own `<parameter …>` element may have its closer on a line of its own.
        element = f'"<parameter" [ >] {raw.run()} {literal(_CLOSER)}'
        whole = self._ebnf.rule(f"{raw.run()} ({element} {raw.run()})* {self._closer}")
        return replace(raw.quoting(may_quote=False), whole=whole)
