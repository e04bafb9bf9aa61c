"""The grammar of GLM's calls. The newlines of 4.5 are optional, so it serves every version."""

from dataclasses import replace

from parsers.description import Calls
from parsers.grammar.arguments import TaggedArguments
from parsers.grammar.ebnf import Ebnf
from parsers.grammar.elements import Alphabet
from parsers.schemas.tool import ToolSchema

_NEWLINE = '"\\n"?'


class _GlmArguments(TaggedArguments):
    def _tag(self, tag: str) -> str:
        return f" {_NEWLINE} ".join(map(super()._tag, tag.split("\n")))


def glm_arguments(calls: Calls, ebnf: Ebnf, alphabet: Alphabet, tool: ToolSchema) -> str:
    before, _, after = calls.parameter.partition("{value}")
    lined = replace(calls, parameter=f"\n{before[:-1]}\n{before[-1]}{{value}}{after}")
    return f"{_GlmArguments(lined, ebnf, alphabet, tool).rule()} {_NEWLINE}"
