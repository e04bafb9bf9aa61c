"""What a family with a think block supplies, for its calls to be read."""

from typing import Protocol

from parsers.reading.lexer import Step
from parsers.reading.state import ReadState


class CallSyntax(Protocol):
    @property
    def openers(self) -> tuple[str, ...]:
        """Markers with which a call may begin."""

    @property
    def bare_openers(self) -> tuple[str, ...]:
        """Plain text with which a call begins when the model has left its opener out."""

    def read_call(self, state: ReadState, opener: str, start: int) -> Step[bool]:
        """Read one call, whose `opener` has been read from the offset `start`.

        Returns whether the call's own closer ended it. Raises `NoCall` if there is no call.
        """

    def read_trailer(self, state: ReadState) -> Step[bool]:
        """Read markup that only counts after a call, such as a closer. False if there is none."""
