"""What of a turn's events the client sees, and when.

Reasoning and content go out live. Calls wait for a good verdict, because some clients run a call
even when an error follows it; eager mode gives that up to stream the arguments. Text that comes
after a held call waits with it, so that a recovery can take both back.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

from engine_adapter.protocol import Ending
from gateway.turn.parts import CallOpened, Part
from gateway.turn.plain import Parser
from gateway.turn.stops import StopStrings
from parsers.events import CallArguments, CallStart, Content, Event, Finish, Reasoning
from parsers.position import ResumePoint
from parsers.turn.transcript import Call, Transcript


class Release:
    """Folds events into a transcript, and picks the parts that can be sent at once."""

    def __init__(self, stop: Sequence[str] = (), eager: bool = False, min_tokens: int = 0) -> None:
        self.transcript = Transcript()
        self._stops = StopStrings(stop) if stop else None
        self._unsent: tuple[Content, ...] = ()  # what `_stops` holds, with the spans that it had
        self._eager = eager
        self._min_tokens = min_tokens  # within which no stop string counts
        self._waiting: list[tuple[int, Reasoning | Content]] = []  # each after so many calls

    def take(self, events: list[Event]) -> list[Part]:
        """The parts to send. A stop string finishes the transcript, and nothing follows it."""
        transcript = self.transcript
        parts: list[Part] = []
        for event in events if self._stops is None else self._until_stop(events, self._stops):
            transcript.add(event)
            match event:
                case Reasoning() | Content() if transcript.calls and not self._eager:
                    self._waiting.append((len(transcript.calls), event))
                case Reasoning() | Content():
                    parts.append(event)
                case CallArguments() if self._eager:
                    parts.append(event)
                case CallStart() if self._eager:
                    parts.append(CallOpened(event.index, transcript.calls[-1].id, event.name, ""))
        return parts

    def end(self, parser: Parser, ending: Ending) -> list[Event]:
        """The last events of a turn whose last leg ended so. They are still to be taken."""
        if self.transcript.stop_string is not None:
            return []
        self.transcript.ending = ending
        reasons = parser.in_reasoning and not parser.stopped
        self.transcript.looped = ending == "repetition" and reasons
        return parser.finish("stop" if ending == "stop" else "length")

    def held(self, calls: Sequence[Call]) -> list[Part]:
        """The parts that were waiting for the verdict which passed these calls."""
        if self._eager:
            return []
        parts: list[Part] = [text for _, text in self._waiting]
        return parts + [
            CallOpened(index, call.id, call.name, call.arguments or "{}")
            for index, call in enumerate(calls)
        ]

    def rewind(self, point: ResumePoint) -> None:
        loses_calls = len(self.transcript.calls) > point.calls
        self.transcript.rewind(point)
        self._waiting = [(calls, text) for calls, text in self._waiting if calls <= point.calls]
        if self._stops is not None and (loses_calls or self._stops.matched is not None):
            self._stops.flush()
            self._stops.matched, self._unsent = None, ()

    def forget_answer(self) -> None:
        self.transcript.forget_answer()
        self._unsent = ()
        if self._stops is not None:
            self._stops.flush()

    def copy(self) -> "Release":
        twin = copy.copy(self)
        twin.transcript, twin._stops = self.transcript.copy(), copy.copy(self._stops)
        twin._waiting = [*self._waiting]
        return twin

    def _until_stop(self, events: list[Event], stops: StopStrings) -> list[Event]:
        kept: list[Event] = []
        for event in events:
            if isinstance(event, Finish | CallStart):
                kept += self._let_go(stops.flush())
            if not isinstance(event, Content):
                kept.append(event)
                continue
            self._unsent += (event,)
            kept += self._let_go(stops.feed(event.text, event.end > self._min_tokens))
            if stops.matched is not None:
                self.transcript.stop_string, self.transcript.ending = stops.matched, "stop"
                return [*kept, Finish("stop", False, event.end, event.end)]
        return kept

    def _let_go(self, text: str) -> list[Content]:
        """The unsent deltas that spell `text`. Their spans are what finds their logprobs."""
        sent, left = [], len(text)
        while left:
            first, self._unsent = self._unsent[0], self._unsent[1:]
            if len(first.text) > left:
                self._unsent = (replace(first, text=first.text[left:]), *self._unsent)
                first = replace(first, text=first.text[:left])
            sent.append(first)
            left -= len(first.text)
        return sent
