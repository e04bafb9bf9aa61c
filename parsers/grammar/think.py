"""The grammar of the formats that put their reasoning in a think block."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from parsers.conversation import Requirements
from parsers.grammar.arguments import callable_tools, json_arguments
from parsers.grammar.ebnf import Ebnf, expression, literal
from parsers.grammar.elements import (
    NEWLINES,
    WHITESPACE,
    Alphabet,
    Element,
    const,
    either,
    matching,
    optional,
    plus,
    regex,
    sequence,
    star,
    text_without,
)
from parsers.grammar.values import json_value
from parsers.markers import THINK_TAGS, ThinkBlock, spell
from parsers.position import Position
from parsers.schemas.tool import ToolSchema

_BEFORE_CALLS = regex(r"\n{0,4} ?")  # a call that is indented further would be an example


@dataclass(frozen=True, slots=True)
class Layout:
    """The one way to write calls that a grammar allows. The reader accepts many more."""

    call: tuple[str, str, str]  # before the name, between it and the arguments, and after them
    arguments: Callable[[Ebnf, Alphabet, ToolSchema], str] = json_arguments
    section: tuple[str, str] = ("", "")  # around all the calls
    name_suffix: str = ""  # in EBNF: what follows a name, and differs from call to call
    block: ThinkBlock = THINK_TAGS


class ThinkGrammar:
    def __init__(self, alphabet: Alphabet, requirements: Requirements, layout: Layout) -> None:
        self._alphabet, self._requirements, self._layout = alphabet, requirements, layout
        self._markup, self._block = alphabet.markup, layout.block
        self._tools = callable_tools(requirements)
        self._may_write_prose = requirements.choice != "required" and not requirements.binds_answer
        # Between the reasoning and an answer pattern, allow only newlines, which the reader drops.
        self._before_answer = NEWLINES if requirements.answer_pattern else None
        # A token like `.<` holds both the end of the text and the start of an opener. So if an
        # opener begins with a plain `<`, the text's rule takes the `<`, and the calls' the rest.
        opener = layout.section[0] or layout.call[0]
        self._text_opener = opener[0] != "<" and not alphabet.has_token(opener[0])
        if self._text_opener:
            opener = spell(opener[0]) + opener[1:]
        self._bracket = const("<") if opener[0] == "<" else None
        self._opener = opener.removeprefix("<")

    def rest(self, position: Position) -> Element:
        match position:
            case Position.START:
                opener = self._markup(self._block.start + self._block.label)
                block = sequence(NEWLINES, opener, self._reasoning(), self._before_answer)
                return sequence(optional(block), self._answer())
            case Position.REASONING:
                return sequence(self._reasoning(), self._before_answer, self._answer())
            case Position.CLOSING:
                end = const(spell(self._block.end).removeprefix("</"))
                return sequence(either(end, self._reasoning()), self._before_answer, self._answer())
            case Position.CONTENT if self._tools and not self._may_write_prose:
                return sequence(_BEFORE_CALLS, optional(self._bracket), self._calls())
            case Position.OPENED if self._tools:
                opener = self._markup(self._opener[1:])
                if self._layout.section[0]:
                    opener = sequence(opener, self._markup(self._layout.call[0]))
                return sequence(opener, self._next_call, self._later_calls())
            case Position.CONTENT | Position.OPENED:
                return sequence(self._text(), optional(self._calls()))
            case Position.NEXT_CALL if self._tools and self._requirements.parallel:
                opener = self._markup(self._layout.call[0])
                return sequence(NEWLINES, opener, self._next_call, self._later_calls())
            case Position.AFTER_CALL | Position.NEXT_CALL:
                return self._later_calls()
        return self._answer()

    def _reasoning(self) -> Element:
        if self._alphabet.has_token(self._block.end):
            return sequence(self._alphabet.prose(), self._markup(self._block.end))
        # Exclude `think>` and not `<think>`, because an earlier leg may have written the `<`.
        text = text_without(spell(self._block.start)[1:], *self._alphabet.vocabulary.markers)
        return sequence(text, self._markup(self._block.end))

    def _answer(self) -> Element:
        requirements, calls = self._requirements, self._calls()
        if calls and requirements.choice == "required":
            return sequence(_BEFORE_CALLS, self._bracket, calls)
        if requirements.answer_pattern is not None:
            content = matching(requirements.answer_pattern)
            return either(content, calls and sequence(_BEFORE_CALLS, self._bracket, calls))
        if requirements.answer_schema is not None:
            content = json_value(requirements.answer_schema)
            return sequence(WHITESPACE, either(content, calls and sequence(self._bracket, calls)))
        start = self._alphabet.start_of_answer(bool(self._tools))
        content = sequence(start, self._text(), optional(calls))
        # The `<` of an opener is a visible token too, so those calls need no branch of their own.
        return sequence(WHITESPACE, either(content, None if self._bracket else calls))

    def _text(self) -> Element:
        """Content in which the parser finds no marker."""
        if not self._text_opener and self._alphabet.has_token(self._block.start):
            return self._prose()
        markers = [self._block.start, (self._layout.section[0] or self._layout.call[0])[0]]
        ends = (spell(marker)[1:] for marker in markers if not self._alphabet.has_token(marker))
        return text_without(*filter(None, ends), *self._alphabet.vocabulary.markers)

    def _prose(self) -> Element:
        """Content, where every marker has a token."""
        return self._alphabet.prose()

    def _calls(self) -> Element | None:
        """One call or more, from just after the `<` that they may begin with."""
        if not self._tools:
            return None
        layout, opener = self._layout, self._markup(self._opener)
        is_uniform = self._requirements.parallel and not self._requirements.next_name
        if is_uniform and (layout.section[0] or not self._bracket):
            # A second copy of the tools' rules would double the time to compile them.
            calls = plus(sequence(self._markup(layout.call[0]), self._any_call, NEWLINES))
            section = opener if layout.section[0] else None
            return sequence(section, calls, self._markup(layout.section[1]))
        if layout.section[0]:
            opener = sequence(opener, self._markup(layout.call[0]))
        return sequence(opener, self._next_call, self._later_calls())

    def _later_calls(self) -> Element:
        calls = None
        if self._tools and self._requirements.parallel:
            calls = star(sequence(self._markup(self._layout.call[0]), self._any_call, NEWLINES))
        return sequence(NEWLINES, calls, self._markup(self._layout.section[1]))

    @property
    def _next_call(self) -> Element:
        name = self._requirements.next_name
        return self._call({name: self._tools[name]}) if name in self._tools else self._any_call

    @cached_property
    def _any_call(self) -> Element:
        return self._call(self._tools)

    def _call(self, tools: dict[str, ToolSchema]) -> Element:
        """A call from its name on. All tools share their rules."""
        ebnf, arguments = Ebnf(), self._layout.arguments
        _, after_name, closer = self._layout.call
        between = f"{self._layout.name_suffix} {expression(self._markup(after_name))}".lstrip()
        named = [
            f"{literal(name)} {between} {arguments(ebnf, self._alphabet, tool)}"
            for name, tool in tools.items()
        ]
        return sequence(ebnf.element(*named), self._markup(closer))
