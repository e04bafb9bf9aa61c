"""What a parser reports about a turn.

Every event carries a token span, `start` to `end` (exclusive), counted from the turn's first
token. However the tokens were grouped into bursts, the events are the same once adjacent deltas
(`Reasoning`, `Content`, or `CallArguments` of one call) are merged.
"""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length"]
Problem: TypeAlias = Literal["truncated", "malformed"]


@dataclass(slots=True)
class Reasoning:
    """More reasoning text."""

    text: str
    start: int
    end: int


@dataclass(slots=True)
class Content:
    """More text for the user."""

    text: str
    start: int
    end: int


@dataclass(slots=True)
class CallStart:
    """A call begins. Calls are numbered from 0. `name` is empty if none could be read."""

    index: int
    name: str
    start: int
    end: int


@dataclass(slots=True)
class CallArguments:
    """More of a call's arguments. The pieces of a sound call join into one JSON object."""

    index: int
    text: str
    start: int
    end: int


@dataclass(slots=True)
class CallEnd:
    """A call is over. Every `CallStart` gets one, with the `problem` if it is not sound.

    A malformed call has a `reason`, which quotes nothing of the turn, and the span of the tokens at
    `fault`. These two are for people to read, and play no part in equality.
    """

    index: int
    problem: Problem | None
    start: int
    end: int
    reason: str = field(default="", compare=False, kw_only=True)
    fault: tuple[int, int] | None = field(default=None, compare=False, kw_only=True)


@dataclass(slots=True)
class Repair:
    """The model made a format error that has only one reading, and the parser took that reading.

    The span is the tokens that are wrong, or the one that stands where something is missing.
    `written` is the wrong text, and is empty for what is missing. `meant` is the text that was read
    in its place, if there is one. `parameter` names the value that holds the error, if one does.
    These three are for people to read, and play no part in equality.
    """

    kind: str
    start: int
    end: int
    written: str = field(default="", compare=False, kw_only=True)
    meant: str = field(default="", compare=False, kw_only=True)
    parameter: str = field(default="", compare=False, kw_only=True)


@dataclass(slots=True)
class Finish:
    """The last event of a turn.

    `reason` is "stop" whenever a stop token was read. `in_calls` says that the token limit fell
    after a call opener, inside a call or between calls.
    """

    reason: FinishReason
    in_calls: bool
    start: int
    end: int


Event: TypeAlias = Reasoning | Content | CallStart | CallArguments | CallEnd | Repair | Finish
