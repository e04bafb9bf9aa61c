"""Messages, from a history that gives each assistant turn in pieces."""

from collections.abc import Sized

from gateway import limits
from gateway.apis.other_fields import warn_once
from gateway.errors import prompt_too_long
from parsers.conversation import Message, PastCall, PromptError


def check_length(messages: Sized) -> None:
    if len(messages) > limits.MESSAGES:
        raise prompt_too_long(f"it has more than {limits.MESSAGES:,} messages.")


def left_out(what: str, error: PromptError) -> str:
    """The note in place of a tool or setting that the history adds, and that cannot be used."""
    warn_once("The model gets a note in place of a tool or setting in a history: %r", error.message)
    return f"[{what} was given here, but it cannot be used.]"


def tool_left_out(definition: object, error: PromptError) -> str:
    name = definition.get("name") if isinstance(definition, dict) else None
    return left_out(f"The tool {name[:80]!r}" if isinstance(name, str) else "A tool", error)


def is_new(index: int, history: Sized) -> bool:
    """Whether a setting at this place is for the coming reply: it is last, or before the last."""
    return index >= len(history) - 2


class History:
    """Gathers the assistant's pieces into one message, until somebody else speaks."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.calls: list[PastCall] = []

    def add(self, message: Message) -> None:
        self.end_turn()
        self._messages.append(message)

    def end_turn(self) -> None:
        content = "".join(self.content)
        # A failed turn leaves reasoning alone, and a model that saw it would learn not to answer.
        if content or self.calls:
            turn = Message("assistant", content, "".join(self.reasoning), tuple(self.calls))
            self._messages.append(turn)
        self.reasoning, self.content, self.calls = [], [], []

    def messages(self) -> list[Message]:
        self.end_turn()
        return self._messages
