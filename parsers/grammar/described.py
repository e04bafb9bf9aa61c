"""The grammar of a turn, from its format's description.

The grammar allows only the description's own spelling of calls. A reader may accept many more.
"""

import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeAlias

from parsers.conversation import Requirements
from parsers.description import HOLE, OPTIONAL_ID, Calls, FormatDescription
from parsers.grammar.arguments import callable_tools, described_arguments
from parsers.grammar.ebnf import NOTHING, Ebnf, expression, literal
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
from parsers.markers import as_text
from parsers.position import Position
from parsers.schemas.tool import ToolSchema

Arguments: TypeAlias = Callable[[Calls, Ebnf, Alphabet, ToolSchema], str]

_BEFORE_CALLS = regex(r"\n{0,4} ?")  # a call that is indented further would be an example
_PLAIN_TAG = re.compile(r"<(\w[^>\ud800-\udfff]*(?:>|\Z))|(\[\w[^\]\ud800-\udfff]*\])")
_HOLES = {"{index}": "[0-9]{1,6}", "{id}": "[a-zA-Z0-9_]{1,40}"}


class DescribedGrammar:
    def __init__(
        self,
        alphabet: Alphabet,
        requirements: Requirements,
        format: FormatDescription,
        arguments: Arguments = described_arguments,
    ) -> None:
        """The description has to be `marked`. A family may have its own rule for `arguments`."""
        self._alphabet, self._requirements, self._format = alphabet, requirements, format
        self._markup, calls = alphabet.markup, format.calls
        self._arguments = partial(arguments, calls)
        self._tools = callable_tools(requirements)
        self._is_parallel = requirements.parallel and calls.parallel
        self._may_write_prose = requirements.choice != "required" and not requirements.binds_answer
        # Between the reasoning and an answer pattern, allow only newlines, which the reader drops.
        self._gap = NEWLINES if requirements.answer_pattern else None
        self._think, self._think_end = (
            format.reasoning.open.strip("\n"),
            format.reasoning.close.strip(),
        )
        self._call_start = HOLE.split(calls.call)[0]
        self._between, self._close = calls.between.lstrip("\n"), calls.close.lstrip("\n")
        # A token like `.<` holds both the end of the text and the start of an opener. So if an
        # opener begins with a plain `<`, the text's rule takes the `<`, and the calls' the rest.
        opener = calls.open or self._call_start
        self._first = "" if format.has_messages else opener[0]
        # An opener such as `<function=` has no marker, so free text has to leave out its letters.
        tag = _PLAIN_TAG.match(opener) if self._first and self._tools else None
        self._plain_tag = tag[1] or tag[2] if tag else ""
        self._text_opener = self._first not in "<" and not alphabet.has_token(self._first)
        if self._text_opener:
            opener = as_text(opener[0]) + opener[1:]
        self._bracket = const("<") if self._first and opener[0] == "<" else None
        self._opener = opener[1:] if self._bracket else opener

    def rest(self, position: Position) -> Element:
        match position:
            case Position.START:
                block = sequence(NEWLINES, self._markup(self._think), self._reasoning(), self._gap)
                return sequence(optional(block), self._answer())
            case Position.REASONING:
                return sequence(self._reasoning(), self._gap, self._answer())
            case Position.CLOSING:
                end = const(as_text(self._think_end).removeprefix("</"))
                return sequence(either(end, self._reasoning()), self._gap, self._answer())
            case Position.BLANK_FINAL:
                return self._answer(is_open=True)
            case Position.CONTENT if self._tools and not self._may_write_prose:
                calls = self._calls()
                return sequence(
                    self._end_of_preamble(), _BEFORE_CALLS, optional(self._bracket), calls
                )
            case Position.OPENED if self._tools:
                return self._calls_after(self._opener[1:])
            case Position.CONTENT | Position.OPENED:
                return sequence(self._text(), self._after_text(self._calls()))
            case Position.NEXT_CALL if self._tools and self._is_parallel:
                opener = self._markup(self._between + self._call_start)
                return sequence(NEWLINES, opener, self._next_call, self._later_calls())
            case Position.AFTER_CALL | Position.NEXT_CALL:
                return self._later_calls()
        return self._answer()

    def _reasoning(self) -> Element:
        if self._alphabet.has_token(self._think_end[0]):
            return sequence(self._alphabet.prose(), self._markup(self._think_end))
        # Exclude `think>` and not `<think>`, because an earlier leg may have written the `<`.
        text = text_without(as_text(self._think)[1:], *self._alphabet.vocabulary.markers)
        return sequence(text, self._markup(self._think_end))

    def _answer(self, is_open: bool = False) -> Element:
        """What follows the reasoning. `is_open` says that an answer's opening markup is written."""
        requirements, format, calls = self._requirements, self._format, self._calls()
        before = self._end_of_preamble()
        if not is_open:  # some templates write a preamble even if it has no text
            opener = self._markup(format.preamble.open)
            before = opener and optional(sequence(opener, before))
        only_calls = calls and sequence(before, _BEFORE_CALLS, self._bracket, calls)
        if only_calls and requirements.choice == "required":
            return only_calls
        opener = None if is_open else self._markup(format.answer.open)
        closer = self._markup(format.answer.close.strip())
        if requirements.answer_pattern is not None:
            content = matching(requirements.answer_pattern)
            return either(sequence(opener, content, closer), only_calls)
        if requirements.answer_schema is not None:
            content = json_value(requirements.answer_schema)
            if format.has_messages:
                return either(sequence(opener, WHITESPACE, content, closer), only_calls)
            return sequence(WHITESPACE, either(content, calls and sequence(self._bracket, calls)))
        start = self._alphabet.start_of_answer(bool(requirements.tools))
        content = sequence(start, self._text(), self._after_text(calls))
        if format.has_messages:
            if opener and calls and format.preamble.open != format.answer.open:
                opener = either(opener, self._markup(format.preamble.open))
            return either(sequence(opener, WHITESPACE, content), only_calls)
        # The `<` of an opener is a visible token too, so those calls need no branch of their own.
        return sequence(WHITESPACE, either(content, None if self._bracket else calls))

    def _end_of_preamble(self) -> Element | None:
        return self._markup(self._format.preamble.close.strip())

    def _after_text(self, calls: Element | None) -> Element | None:
        calls = calls and sequence(self._end_of_preamble(), calls)
        closer = self._markup(self._format.answer.close.strip())
        return either(closer, calls) if closer else optional(calls)

    def _text(self) -> Element:
        """Content in which the parser finds no marker."""
        is_plain = self._text_opener or self._plain_tag
        if not is_plain and self._alphabet.has_token(self._think.lstrip()[0]):
            return self._prose()
        if self._format.has_messages:
            return self._prose()
        markers = [self._think[0], self._first]
        ends = (as_text(marker)[1:] for marker in markers if not self._alphabet.has_token(marker))
        barred = filter(None, (*ends, self._plain_tag))
        return text_without(*barred, *self._alphabet.vocabulary.markers)

    def _prose(self) -> Element:
        """Content, where every marker has a token."""
        return self._alphabet.prose()

    def _calls(self) -> Element | None:
        """One call or more, from just after the `<` that they may begin with."""
        if not self._tools:
            return None
        has_section = bool(self._format.calls.open)
        is_uniform = self._is_parallel and not self._requirements.next_name and not self._between
        if is_uniform and (has_section or not self._bracket):
            # A second copy of the tools' rules would double the time to compile them.
            calls = plus(sequence(self._markup(self._call_start), self._any_call, NEWLINES))
            section = self._markup(self._opener) if has_section else None
            return sequence(section, calls, self._markup(self._close))
        return self._calls_after(self._opener)

    def _calls_after(self, opener: str) -> Element:
        start = self._markup(self._call_start) if self._format.calls.open else None
        return sequence(self._markup(opener), start, self._next_call, self._later_calls())

    def _later_calls(self) -> Element:
        calls = None
        if self._tools and self._is_parallel:
            opener = self._markup(self._between + self._call_start)
            calls = star(sequence(opener, self._any_call, NEWLINES))
        return sequence(NEWLINES, calls, self._markup(self._close))

    @property
    def _next_call(self) -> Element:
        name = self._requirements.next_name
        return self._call({name: self._tools[name]}) if name in self._tools else self._any_call

    @cached_property
    def _any_call(self) -> Element:
        return self._call(self._tools)

    def _call(self, tools: dict[str, ToolSchema]) -> Element:
        """A call from its first hole on. All tools share their rules."""
        ebnf, pattern = Ebnf(), self._format.calls.call.removeprefix(self._call_start)
        closer = "" if "{id}" in pattern else HOLE.split(pattern)[-1]
        named = []
        for name, tool in tools.items():
            arguments = self._arguments(ebnf, self._alphabet, tool)
            holes = _HOLES | {"{name}": literal(name), "{arguments}": arguments}
            parts = (
                self._filled(each, holes)
                for each in OPTIONAL_ID.split(pattern.removesuffix(closer))
            )
            named.append(
                " ".join(f"({part})?" if at % 2 else part for at, part in enumerate(parts))
            )
        return sequence(ebnf.element(*named), self._markup(closer))

    def _filled(self, pattern: str, holes: dict[str, str]) -> str:
        parts = filter(None, HOLE.split(pattern))
        return (
            " ".join(holes.get(part) or expression(self._markup(part)) for part in parts) or NOTHING
        )
