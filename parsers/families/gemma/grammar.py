"""The grammar of Gemma's calls."""

import re
from dataclasses import replace

from parsers.description import BRACES_QUOTE, Calls
from parsers.grammar.arguments import ordinary_tokens
from parsers.grammar.ebnf import Ebnf, expression, literal
from parsers.grammar.elements import Alphabet
from parsers.grammar.strings import RawText, name_other_than, name_quoting
from parsers.grammar.values import JsonValues
from parsers.markers import marker
from parsers.schemas.tool import ToolSchema

QUOTE = marker(BRACES_QUOTE)
_NOT_IN_KEYS = ':,{}[]<"\t\r\n'
_BARE_KEY = re.compile(rf"(?!\s)[^{re.escape(_NOT_IN_KEYS)}]+(?<!\s)")


class _GemmaValues(JsonValues):
    def _string(self, value: str) -> str:
        return f"{self._quoting.end} {literal(value)} {self._quoting.end}"

    def _key(self, key: str | None, declared: list[str]) -> str:
        """Bare, as the template writes it. Any key that would be misread so is given quotes."""
        if key is not None:
            return literal(f"{key}:") if _BARE_KEY.fullmatch(key) else f'{self._string(key)} ":"'
        bare = name_other_than(self._ebnf, declared, name_quoting(self._ebnf, '":"', _NOT_IN_KEYS))
        return self._ebnf.rule(bare, super()._key(None, declared))


def gemma_arguments(calls: Calls, ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema) -> str:
    closer = expression(alphabet.markup(QUOTE))
    quoting = RawText(ebnf, alphabet, closer, "<", [QUOTE, *calls.tags()]).quoting()
    if alphabet.has_token(QUOTE):
        quoting = replace(quoting, whole=ordinary_tokens(ebnf, alphabet, tool, quoting.end))
    return _GemmaValues(ebnf, tool, quoting).arguments()
