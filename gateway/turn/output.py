"""What the client sees of a turn's events, and when.

Reasoning and content go out live, up to any stop string. Calls wait for a good verdict, because
some clients run a call even when an error follows it; eager mode gives that up to stream the
arguments. Text after a held call waits with the call, so that a recovery can take both back.
"""

import copy
import math
from array import array
from collections.abc import Sequence
from dataclasses import replace

from engine_adapter.errors import EngineFailed
from engine_adapter.protocol import Burst, Ending, Logprob
from gateway.turn.parts import CallOpened, LogprobContent, Part, TokenLogprob
from gateway.turn.plain import Parser
from gateway.turn.plan import Plan
from parsers import Vocabulary
from parsers.events import CallArguments, CallStart, Content, Event, Finish, Reasoning
from parsers.position import ResumePoint
from parsers.turn.transcript import Call, Transcript

_TEXT = (Reasoning, Content)


class StopStrings:
    """Matches stop strings across deltas.

    Text is held only while it could still become a stop string, so the work per delta is bounded by
    the strings' length. Of two matches the one that ends first wins, however the text was split.
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, may_end: bool = True) -> str:
        """The text that can go out now. After a match, `matched` is set and the rest is dropped."""
        text = self._held + text
        matches = [
            (at + len(string), at, string)
            for string in self._strings
            if (at := text.find(string)) >= 0
        ]
        if matches and may_end:
            _, at, self.matched = min(matches)
            self._held = ""
            return text[:at]
        at = min(_start_of_prefix(text, string) for string in self._strings)
        self._held = text[at:]
        return text[:at]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_prefix(text: str, string: str) -> int:
    """The offset of the longest suffix of `text` that is a prefix of `string`."""
    at = text.find(string[0], max(0, len(text) - len(string) + 1))
    while at >= 0 and not string.startswith(text[at:]):
        at = text.find(string[0], at + 1)
    return len(text) if at < 0 else at


class OutputBuffer:
    """Folds events into a transcript, and picks the parts that can be sent at once."""

    def __init__(self, stop: Sequence[str] = (), eager: bool = False, min_tokens: int = 0) -> None:
        self.transcript = Transcript()
        self._stops = StopStrings(stop) if stop else None
        self._unsent: tuple[Content, ...] = ()  # the deltas whose text `_stops` is holding back
        self._eager = eager
        self._min_tokens = min_tokens  # no stop string counts within this many tokens
        # Held text, with the number of calls before it.
        self._waiting: list[tuple[int, Reasoning | Content]] = []

    def take(self, events: list[Event]) -> list[Part]:
        """The parts to send. A stop string finishes the transcript, and nothing follows it."""
        transcript = self.transcript
        parts: list[Part] = []
        for event in events if self._stops is None else self._until_stop(events, self._stops):
            transcript.add(event)
            if isinstance(event, _TEXT):
                if transcript.calls and not self._eager:
                    self._waiting.append((len(transcript.calls), event))
                else:
                    parts.append(event)
            elif self._eager and isinstance(event, CallArguments):
                parts.append(event)
            elif self._eager and isinstance(event, CallStart):
                parts.append(CallOpened(event.index, transcript.calls[-1].id, event.name, ""))
        return parts

    def end(self, parser: Parser, ending: Ending) -> list[Event]:
        """Finish the parser, and return its last events, which the caller passes to `take`."""
        if self.transcript.stop_string is not None:
            return []
        self.transcript.ending = ending
        in_reasoning = parser.in_reasoning and not parser.stopped
        self.transcript.looped = ending == "repetition" and in_reasoning
        return parser.finish("stop" if ending == "stop" else "length")

    def held(self, calls: Sequence[Call]) -> list[Part]:
        """The parts that waited for the verdict. `calls` are those that it has passed."""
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

    def copy(self) -> "OutputBuffer":
        twin = copy.copy(self)
        twin.transcript, twin._stops = self.transcript.copy(), copy.copy(self._stops)
        twin._waiting = [*self._waiting]
        return twin

    def _until_stop(self, events: list[Event], stops: StopStrings) -> list[Event]:
        kept: list[Event] = []
        for event in events:
            if isinstance(event, Finish | CallStart):
                kept += self._take_unsent(stops.flush())
            if not isinstance(event, Content):
                kept.append(event)
                continue
            self._unsent += (event,)
            kept += self._take_unsent(stops.feed(event.text, event.end > self._min_tokens))
            if stops.matched is not None:
                self.transcript.stop_string, self.transcript.ending = stops.matched, "stop"
                return [*kept, Finish("stop", False, event.end, event.end)]
        return kept

    def _take_unsent(self, text: str) -> list[Content]:
        """Take the unsent deltas that make up `text`. They keep their spans, for the logprobs."""
        sent, left = [], len(text)
        while left:
            first, self._unsent = self._unsent[0], self._unsent[1:]
            if len(first.text) > left:
                self._unsent = (replace(first, text=first.text[left:]), *self._unsent)
                first = replace(first, text=first.text[:left])
            sent.append(first)
            left -= len(first.text)
        return sent


class Logprobs:
    """Matches logprobs to the content that their tokens became. Other tokens get none."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.sent: list[TokenLogprob] = []
        self._vocabulary = vocabulary
        self._waiting: dict[int, Logprob] = {}  # by position in the turn

    def add(self, position: int, logprobs: Sequence[Logprob]) -> None:
        self._waiting.update(enumerate(logprobs, position))

    def rewind(self, keep: int, takes_back_answer: bool) -> None:
        if takes_back_answer:
            self.sent.clear()
        self._waiting = {at: logprob for at, logprob in self._waiting.items() if at < keep}

    def attach(self, parts: list[Part]) -> list[Part]:
        return [self._with_logprobs(part) if isinstance(part, Content) else part for part in parts]

    def _with_logprobs(self, content: Content) -> LogprobContent:
        # A token that two deltas share goes with the first.
        found = (self._waiting.pop(at, None) for at in range(content.start, content.end))
        logprobs = [_with_bytes(each, self._vocabulary) for each in found if each is not None]
        self.sent += logprobs
        return LogprobContent(content.text, logprobs, content.end)


def echo(plan: Plan, text: str, first: Burst) -> Part:
    """The prompt as the start of a completion. Nothing predicts its first token, which gets NaN."""
    if not plan.sampling.prompt_logprobs:
        return Content(text, 0, 0)
    if first.prompt_logprobs is None and len(plan.prompt) > 1:
        raise EngineFailed("it sent no logprobs for the prompt")
    logprobs = [Logprob(plan.prompt[0], math.nan), *(first.prompt_logprobs or ())]
    return LogprobContent(text, [_with_bytes(each, plan.vocabulary) for each in logprobs])


def _with_bytes(logprob: Logprob, vocabulary: Vocabulary) -> TokenLogprob:
    pieces = tuple([vocabulary.piece(token) for token, _ in logprob.top])
    values = array("d", [value for _, value in logprob.top])
    return TokenLogprob(vocabulary.piece(logprob.token), logprob.logprob, pieces, values)
