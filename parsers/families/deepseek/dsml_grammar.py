"""The grammar of DSML's calls."""

from typing import Any

from parsers.families.deepseek.markers import DSML
from parsers.grammar.arguments import TaggedArguments
from parsers.grammar.elements import Alphabet, Element, const, either, sequence
from parsers.grammar.layout import Layout
from parsers.markers import spell
from parsers.tool_schema import ToolSchema


def dsml_layout(tag: str, section: str, style: str) -> Layout:
    """`tag` stands between `<` and an element's name. `style` is xgrammar's name for it all."""
    return Layout(
        (f'<{tag}invoke name="', '">\n', f"</{tag}invoke>"),
        lambda alphabet, tool: _DsmlArguments(alphabet, tool, style, tag).grammar(),
        section=(f"<{tag}{section}>\n", f"</{tag}{section}>"),
    )


class _DsmlArguments(TaggedArguments):
    _value_ends = (spell(DSML),)

    def __init__(self, alphabet: Alphabet, tool: ToolSchema, style: str, tag: str) -> None:
        super().__init__(alphabet, tool, style)
        self._tag = tag

    def _tagged(
        self, key: str, schema: Any, strings: list[Element], others: list[Element]
    ) -> Element:
        tag, markup = self._tag, self._alphabet.markup
        return sequence(
            markup(f"<{tag}parameter"),
            const(f' name="{key}" string="'),
            either(
                sequence(const('true">'), either(*strings)) if strings else None,
                sequence(const('false">'), either(*others)) if others else None,
            ),
            markup(f"</{tag}parameter>\n"),
        )

    def _character(self, longest: int | None) -> str:
        return "[^｜]"
