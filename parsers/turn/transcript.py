"""A turn so far: the fold of its events."""

import copy
import secrets
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

from parsers.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Content,
    Event,
    Finish,
    Reasoning,
    Repair,
)
from parsers.position import ResumePoint

MOST_COPIES = 16  # identical calls in a turn; more are a loop


@dataclass(slots=True)
class Call:
    name: str
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")
    pieces: list[str] = field(default_factory=list)
    problem: str | None = "truncated"  # until its end says otherwise
    reason: str = ""  # why it is malformed
    fault: tuple[int, int] | None = None  # the tokens that show that
    start: int = 0  # its first token
    named: int = 0  # how many of the turn's tokens it took to name it

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


class Transcript:
    def __init__(self) -> None:
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self.calls: list[Call] = []
        self._before_calls: list[tuple[int, int]] = []  # how much of each text there was
        self._copies = Counter[tuple[str, str]]()  # of each call
        self.most_copies = 0  # of any one call
        self.repairs: list[Repair] = []
        self.finish: Finish | None = None
        self.stop_string: str | None = None  # the one that ended the turn
        self.ending: Literal["stop", "length", "repetition"] | None = None  # why its last leg ended
        self.looped = False  # it ended for repeating itself in the reasoning

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def content(self) -> str:
        return "".join(self._content)

    def content_parts(self) -> list[str]:
        """The content before, between and after the calls."""
        cuts = [0, *(content for _, content in self._before_calls), len(self._content)]
        return ["".join(self._content[start:end]) for start, end in pairwise(cuts)]

    def add(self, event: Event) -> None:
        match event:
            case Reasoning():
                self._reasoning.append(event.text)
            case Content():
                self._content.append(event.text)
            case CallArguments():
                self.calls[event.index].pieces.append(event.text)
            case CallStart():
                self.calls.append(Call(event.name, start=event.start, named=event.end))
                self._before_calls.append((len(self._reasoning), len(self._content)))
            case CallEnd():
                call = self.calls[event.index]
                call.problem, call.reason, call.fault = event.problem, event.reason, event.fault
                self._count(call)
                # A call that is refused was not repaired.
                while call.problem and self.repairs and self.repairs[-1].start >= call.start:
                    self.repairs.pop()
            case Repair():
                self.repairs.append(event)
            case Finish():
                self.finish = event

    def rewind(self, point: ResumePoint) -> None:
        """Forget the calls after this point, and the text that was held with them."""
        if point.calls < len(self.calls):
            reasoning, content = self._before_calls[point.calls]
            del self._reasoning[reasoning:], self._content[content:]
            del self.calls[point.calls :], self._before_calls[point.calls :]
            self._copies, self.most_copies = Counter(), 0
            for call in self.calls:
                self._count(call)
        self.repairs = [repair for repair in self.repairs if repair.end <= point.keep]
        self.finish = self.stop_string = self.ending = None
        self.looped = False

    def forget_answer(self) -> None:
        self._content.clear()

    def copy(self) -> "Transcript":
        twin = copy.copy(self)
        twin._reasoning, twin._content = [*self._reasoning], [*self._content]
        twin.calls = [replace(call, pieces=[*call.pieces]) for call in self.calls]
        twin.repairs, twin._before_calls = [*self.repairs], [*self._before_calls]
        twin._copies = self._copies.copy()
        return twin

    def _count(self, call: Call) -> None:
        self._copies[key := (call.name, call.arguments)] += 1
        self.most_copies = max(self.most_copies, self._copies[key])
