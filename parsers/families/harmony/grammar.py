"""The grammar of Harmony: reasoning, perhaps a preamble, and then a final message or one call."""

from parsers.conversation import Requirements
from parsers.description import FormatDescription
from parsers.families.harmony.markers import CHANNEL, CONSTRAIN, END, MESSAGE, START
from parsers.grammar.arguments import callable_tools, json_arguments
from parsers.grammar.ebnf import Ebnf, expression
from parsers.grammar.elements import (
    WHITESPACE,
    Alphabet,
    Element,
    const,
    either,
    matching,
    optional,
    sequence,
)
from parsers.grammar.values import json_value
from parsers.position import Position


class HarmonyGrammar:
    def __init__(
        self, alphabet: Alphabet, requirements: Requirements, _: FormatDescription
    ) -> None:
        self._alphabet, self._requirements = alphabet, requirements
        self._markup = alphabet.markup
        self._tools = callable_tools(requirements)
        self._must_call = requirements.choice == "required" and bool(self._tools)
        self._next_message = self._markup(f"{END}{START}assistant")
        self._rest_of_message = sequence(alphabet.prose(), self._next_message)
        constraint = sequence(optional(const(" ")), self._markup(f"{CONSTRAIN}json"))
        self._body = sequence(optional(either(constraint, const(" json"))), self._markup(MESSAGE))

    def rest(self, position: Position) -> Element:
        match position:
            case Position.START:
                return sequence(optional(self._message("analysis")), self._answer())
            case Position.REASONING:
                return sequence(self._rest_of_message, self._answer())
            case Position.PREAMBLE:
                return sequence(self._rest_of_message, self._last_message())
            case Position.BLANK_FINAL:
                call = self._call()
                return either(self._content(), call and sequence(self._next_message, call))
            case Position.CONTENT if self._must_call:
                return sequence(self._next_message, self._call())
            case Position.CONTENT:
                return self._alphabet.prose()
        return self._answer()

    def _message(self, channel: str) -> Element:
        return sequence(self._markup(f"{CHANNEL}{channel}{MESSAGE}"), self._rest_of_message)

    def _answer(self) -> Element:
        # A preamble is content, so it would spoil an answer that has to be JSON or match a pattern.
        may_announce = self._tools and not self._requirements.binds_answer
        preamble = optional(self._message("commentary")) if may_announce else None
        return sequence(preamble, self._last_message())

    def _last_message(self) -> Element:
        content = self._content()
        final = content and sequence(self._markup(f"{CHANNEL}final"), self._body, content)
        return either(final, self._call())

    def _content(self) -> Element | None:
        if self._must_call:
            return None
        if self._requirements.answer_pattern is not None:
            return matching(self._requirements.answer_pattern)
        if self._requirements.answer_schema is not None:
            return sequence(WHITESPACE, json_value(self._requirements.answer_schema))
        start = self._alphabet.start_of_answer(bool(self._requirements.tools))
        return sequence(WHITESPACE, start, self._alphabet.prose())

    def _call(self) -> Element | None:
        channel = self._markup(f"{CHANNEL}commentary")
        ebnf, calls = Ebnf(), []
        body = ebnf.rule(expression(self._body))
        for name, tool in self._tools.items():
            if self._requirements.next_name not in (None, name):
                continue
            recipient = const(f" to=functions.{name}")
            header = either(sequence(channel, recipient), sequence(recipient, channel))
            calls.append(
                f"{expression(header)} {body} {json_arguments(ebnf, self._alphabet, tool)}"
            )
        return ebnf.element(*calls) if calls else None
