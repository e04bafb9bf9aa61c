"""Ends a prompt inside the assistant's message, so that the model goes on with that text.

The history before it is written as for any new turn. The message then follows as the model itself
would have begun it, so no template has to know about prefills.
"""

from dataclasses import dataclass

from parsers.conversation import Message, PromptError
from parsers.position import Position
from parsers.prompts import history
from parsers.prompts.renderer import Rendered


@dataclass(frozen=True, slots=True)
class ThinkMarkup:
    """The sealed markup that a model writes around its reasoning, and before its answer."""

    opener: str
    closer: str
    answer_opener: str


@dataclass(frozen=True, slots=True)
class Prefill:
    reasoning: str
    answer: str | None  # None while the reasoning is open

    @classmethod
    def of(cls, message: Message) -> "Prefill | None":
        """None if the message has nothing to continue."""
        if message.calls:
            raise PromptError("A message with tool calls cannot be continued.", "messages")
        if not message.content:
            return cls(message.reasoning, None) if message.reasoning else None
        opened = message.content.lstrip()
        if opened.startswith("<think>") and "</think>" not in opened:
            return cls(opened.removeprefix("<think>").lstrip("\n"), None)
        turn = history.tidy_turn(message)
        return cls(turn.reasoning, turn.content)

    def after(self, new_turn: Rendered, markup: ThinkMarkup) -> Rendered:
        """The prompt for a new turn, with this prefill added to its end."""
        start = new_turn.position
        text = (markup.opener if start is Position.START else "") + self.reasoning
        if self.answer is None:
            if start is Position.ANSWER:
                reason = "The last message ends inside its reasoning, but thinking is off."
                raise PromptError(reason, "messages")
            return _extended(new_turn, text, Position.REASONING)
        # An answer that has a header of its own needs no empty reasoning before it.
        has_header = start is Position.START and markup.answer_opener and not self.reasoning
        text = "" if start is Position.ANSWER or has_header else text + markup.closer
        if not self.answer:
            return _extended(new_turn, text, Position.ANSWER)
        return _extended(new_turn, text + markup.answer_opener + self.answer, Position.CONTENT)


def _extended(rendered: Rendered, text: str, position: Position) -> Rendered:
    return Rendered(rendered.text + text, position)
