"""The grammar of GLM's calls. The newlines of 4.5 are optional, so it serves every version."""

from dataclasses import replace

from parsers.description import Calls
from parsers.families.glm.markers import KEY, KEY_END, VALUE, VALUE_END
from parsers.grammar.arguments import TaggedArguments
from parsers.grammar.ebnf import Ebnf
from parsers.grammar.elements import Alphabet
from parsers.schemas.tool import ToolSchema

_NEWLINE = '"\\n"?'
_PARAMETER = f"\n{KEY}{{key}}{KEY_END}\n{VALUE}{{value}}{VALUE_END}"


class _GlmArguments(TaggedArguments):
    def _tag(self, tag: str) -> str:
        return f" {_NEWLINE} ".join(map(super()._tag, tag.split("\n")))


def glm_arguments(calls: Calls, ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema) -> str:
    lined = replace(calls, parameter=_PARAMETER)
    return f"{_GlmArguments(lined, ebnf, alphabet, tool).rule()} {_NEWLINE}"
