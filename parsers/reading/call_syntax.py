"""What a family with a think block supplies, for its calls to be read."""

from typing import Protocol

from parsers.reading.lexer import Lexer, Step
from parsers.reading.state import ReadState


class CallSyntax(Protocol):
    @property
    def openers(self) -> tuple[str, ...]:
        """Markers with which a call may begin."""

    @property
    def bare_openers(self) -> tuple[str, ...]:
        """Plain text with which a call begins when the model has left its opener out."""

    @property
    def strays(self) -> tuple[str, ...]:
        """The other markers of calls. One in the content shows that a call was not seen."""

    @property
    def results(self) -> tuple[str, ...]:
        """What a tool's result begins with."""

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        """Read one call, whose `opener` stands at the cursor. It may be one of the `strays`.

        Returns whether the call's own closer ended it. Raises `NoCall` if there is no call.
        """

    def read_trailer(self, state: ReadState) -> Step[bool]:
        """Read markup that only counts after a call, such as a closer. False if there is none."""

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        """Read the rest of the tag that a marker begins, if it begins one."""
