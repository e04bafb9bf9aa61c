"""Messages, from a history that gives each assistant turn in pieces."""

from collections.abc import Sized

from gateway import limits
from gateway.errors import prompt_too_long
from parsers.conversation import Message, PastCall


def check_length(messages: Sized) -> None:
    if len(messages) > limits.MESSAGES:
        raise prompt_too_long(f"it has more than {limits.MESSAGES:,} messages.")


class History:
    """The assistant's pieces gather into one turn, until somebody else speaks."""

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
        # Reasoning alone is what a failed turn leaves behind, and it would teach silence.
        if content or self.calls:
            turn = Message("assistant", content, "".join(self.reasoning), tuple(self.calls))
            self._messages.append(turn)
        self.reasoning, self.content, self.calls = [], [], []

    def messages(self) -> list[Message]:
        self.end_turn()
        return self._messages
