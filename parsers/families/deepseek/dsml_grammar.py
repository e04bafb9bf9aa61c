"""The grammar of DSML's calls."""

from parsers.families.deepseek.markers import DSML
from parsers.grammar.arguments import TaggedArguments
from parsers.grammar.ebnf import literal
from parsers.grammar.think import Layout
from parsers.markers import spell


def dsml_layout(tag: str, section: str) -> Layout:
    """`tag` stands between `<` and an element's name."""
    tags = (f'<{tag}parameter name="', '" string="', f"</{tag}parameter>\n")
    return Layout(
        (f'<{tag}invoke name="', '">\n', f"</{tag}invoke>"),
        lambda ebnf, alphabet, tool: _DsmlArguments(ebnf, alphabet, tool, tags).rule(),
        section=(f"<{tag}{section}>\n", f"</{tag}{section}>"),
    )


class _DsmlArguments(TaggedArguments):
    # xgrammar loses its place when a token fits both by its id and by its bytes.
    _not_in_values = (spell(DSML),)
    _not_in_keys = '"<>\n｜'

    def _value(self, strings: list[str], others: list[str], types: set[str]) -> list[str]:
        kinds = {'true">': strings, 'false">': others}
        return [
            f"{literal(kind)} {self._ebnf.rule(*rules)}" for kind, rules in kinds.items() if rules
        ]
