"""The grammar of GLM's calls. The newlines of 4.5 are optional, so it serves every version."""

from parsers.families.glm.markers import CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END
from parsers.grammar.arguments import TaggedArguments, ordinary_tokens
from parsers.grammar.ebnf import Ebnf, expression
from parsers.grammar.elements import Alphabet
from parsers.grammar.think import Layout
from parsers.schemas.tool import ToolSchema

_NEWLINE = '"\\n"?'


class _GlmArguments(TaggedArguments):
    # xgrammar loses its place when a token fits both by its id and by its bytes.
    _not_in_values = ("arg_value>", "arg_key>", "tool_call>")
    _not_in_keys = "<>\n"

    def _any_string(self, alphabet: Alphabet) -> str | None:
        if not alphabet.has_token(VALUE_END):
            return None
        return ordinary_tokens(self._ebnf, alphabet, self._tool, self._closer)

    def _tag(self, alphabet: Alphabet, tag: str) -> str:
        return f" {_NEWLINE} ".join(expression(alphabet.markup(part)) for part in tag.split("\n"))


def _arguments(ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema) -> str:
    tags = (f"\n{KEY}", f"{KEY_END}\n{VALUE}", VALUE_END)
    return f"{_GlmArguments(ebnf, alphabet, tool, tags).rule()} {_NEWLINE}"


LAYOUT = Layout((CALL, "", CALL_END), _arguments)
