"""Where a turn stands, as far as a grammar for its remainder needs to know."""

from dataclasses import dataclass
from enum import StrEnum


class Position(StrEnum):
    START = "start"  # nothing is written yet, and the model may open its reasoning
    REASONING = "reasoning"
    ANSWER = "answer"  # the reasoning is closed or off, and no content or call is written yet
    CONTENT = "content"  # some content that is not blank is written
    AFTER_CALL = "after_call"  # a whole call is written
    NEXT_CALL = "next_call"  # a whole call is written, and the one after it is to be written again

    # In the reasoning, after a token like `.</` that may begin a `</think>` of ordinary tokens.
    CLOSING = "closing"

    # After the marker that opens the calls, which is kept since text was sent on reading it.
    OPENED = "opened"

    # Harmony only.
    BLANK_FINAL = "blank_final"  # in a final message that holds no content yet
    PREAMBLE = "preamble"  # in a commentary message to the user


@dataclass(frozen=True, slots=True)
class ResumePoint:
    """A place from which another leg can continue a turn, with no text lost or repeated."""

    keep: int  # how many of the turn's tokens stay
    position: Position
    calls: int  # how many whole calls those tokens hold
