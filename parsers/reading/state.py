"""The state of a turn that is being read: its events so far, and every transition.

Readers look at the fields, and change them only through the methods. There are three parts:

    phase       Reasoning, Content, or None in markup     begin_text, begin_markup, enter
    in_calls    the token limit would cut a call short    enter_calls, leave_calls, recognise_call
    held_events calls that may yet prove to be text       hold, then confirm or discard

Everything before the offset `decided` has been released as text, or was markup that will not be
read again. After it comes held text or a call in progress. So that one offset tells both what the
token limit must still release, and where another leg can take over.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeAlias

from parsers.conversation import Tool
from parsers.events import Content, Event, Problem, Reasoning, Repair
from parsers.markers import THINK_END, as_text
from parsers.position import Position, ResumePoint
from parsers.reading.lexer import ANYTHING, NEWLINES, REST_OF_STRING, Lexer, Mode, Step
from parsers.reading.quoting import Prose, quotes_closer
from parsers.schemas.tool import tool_schemas

Phase: TypeAlias = type[Reasoning] | type[Content]
Delta: TypeAlias = Callable[[str, int, int], Event]

_BEFORE_CONTENT = frozenset(Position) - {Position.CONTENT, Position.PREAMBLE}
_LONGEST_NAME = 256
_AROUND_NAME = re.compile(r"""\A[\s"']*(?:functions?[./:])*|(?:\(\))?[\s"']*\Z""")


class NoCall(Exception):
    """The markup makes no call. In the reasoning it is text, and in the answer an error."""


class OpenCall(Protocol):
    parameter: str

    def end(self, problem: Problem) -> None: ...


class ReadState:
    def __init__(
        self,
        lexer: Lexer,
        tools: Sequence[Tool],
        in_reasoning: bool,
        json_answer: bool,
        past_calls: bool,
        bare_calls: bool,
    ) -> None:
        self.lexer = lexer
        self.tools = tool_schemas(tools)
        self.reads_calls = bool(self.tools) or past_calls
        self.reads_bare_calls = self.reads_calls and bare_calls and not json_answer
        self.prose, self.thoughts = Prose(), Prose()  # the content, and the reasoning
        self.json_answer = json_answer
        self._in_string = False  # of a JSON answer
        self.events: list[Event] = []
        self.tokens = 0  # how many have been read, without the stop token
        self.stop = ""  # the text of the stop token
        self.over = False  # the model has begun to speak for someone else, which ends its turn

        self.phase: Phase | None = Reasoning if in_reasoning else Content  # what undecided text is
        self.in_calls = False
        self.call: OpenCall | None = None
        self.held_events: list[Event] | None = None  # of calls that may yet prove to be text
        self.tentative = False  # the held calls count only if the turn stops right after them
        self.tried_until = 0  # no call is looked for again before this offset
        self.possible_drafts = 0  # how many calls came before a `</think>` in the answer
        self.may_close = False  # the reasoning's closer has been read, but may prove to be quoted
        # Set while the fast path may read in the lexer's place.
        self.fast_mode: tuple[Mode, Delta] | None = None

        self.position = Position.REASONING if in_reasoning else Position.START
        self.decided = 0
        self.released = 0  # how many tokens it took to release all the text so far
        self.call_starts: list[ResumePoint] = []
        self.answer_start: ResumePoint | None = None  # where the first content began
        self._whole_calls = 0
        self._calls_before_held = 0

    @property
    def phase_prose(self) -> Prose:
        return self.thoughts if self.phase is Reasoning else self.prose

    def begin_after(self, prefill: str) -> None:
        """Begin within the reasoning or the answer, whose start the prompt already has."""
        self.phase_prose.add(prefill)
        if self.phase is Content:
            self.position = Position.CONTENT
            self._in_string = _has_odd_quotes(prefill)

    def emit(self, event: Event) -> None:
        (self.events if self.held_events is None else self.held_events).append(event)

    def repair(
        self,
        kind: str,
        start: int,
        end: int | None = None,
        meant: str = "",
        written: str | None = None,
    ) -> None:
        """Report a repair of the characters from `start` to `end`, or to the cursor.

        For something that is missing, the range is empty. `written` defaults to those characters.
        """
        end = self.lexer.offset if end is None else end
        span = self.lexer.span(start, end) if start < end else self.lexer.span_at(start)
        written = as_text(self.lexer.text(start, end) if written is None else written)
        parameter = self.call.parameter if self.call else ""
        self.emit(Repair(kind, *span, written=written, meant=as_text(meant), parameter=parameter))

    def tool_meant(self, written: str) -> str | None:
        """The one declared tool that a name gives, in any case, in quotes or after `functions.`."""
        if written in self.tools:
            return written
        name = _AROUND_NAME.sub("", written[:_LONGEST_NAME])
        if name in self.tools:
            return name
        # Muse's prompt lists a tool as `Bash.*`, so the model writes `Bash.Bash` and the like.
        stem, _, suffix = name.partition(".")
        if stem in self.tools and suffix in ("", "*", stem, *self.tools[stem].required):
            return stem
        alike = [tool for tool in self.tools if tool.lower() == name.lower()]
        return alike[0] if len(alike) == 1 else None

    def begin_text(self, phase: Phase) -> None:
        """Undecided characters are now reasoning or content, unless they prove to be markup."""
        self.phase = phase

    def begin_markup(self) -> None:
        """Undecided characters are now markup, which the token limit does not release as text."""
        self.phase = None

    def enter_calls(self) -> None:
        """From here on the token limit cuts a call short. Tentative calls do not count."""
        self.in_calls |= not self.tentative

    def leave_calls(self) -> None:
        self.in_calls = False

    def drop_late_closer(self, start: int) -> None:
        """Report a `</think>` in the answer, which makes any earlier calls possible drafts."""
        self.repair("repeated_marker", start)
        self.possible_drafts = self.possible_drafts or len(self.call_starts)

    def settle(self, position: Position) -> None:
        """Mark everything up to the cursor as decided, with the turn at `position`."""
        self.position, self.decided = position, self.lexer.offset
        self._whole_calls = len(self.call_starts)

    def enter(self, position: Position) -> Step[None]:
        """Begin the text that follows some markup, and drop the newlines that touch that markup."""
        self.phase = Reasoning if position is Position.REASONING else Content
        self.settle(position)
        while (yield from self.lexer.next_character()) == "\n":
            self.lexer.take_arrived(NEWLINES)
            self.settle(position)

    def say(self, start: int, end: int | None = None) -> bool:
        """Release characters as text of the current phase. False if they are blank."""
        assert self.phase is not None
        text, prose = as_text(self.lexer.text(start, end)), self.phase_prose
        if self.phase is Content and self.answer_start is None:
            keep = self.lexer.span(start, end)[0]
            self.answer_start = ResumePoint(keep, self.position if keep else Position.START, 0)
        if prose.needs_break and self.phase is Content and not text[0].isspace():
            text = "\n" + text
        prose.needs_break = False
        prose.add(text)
        self.events.append(self.phase(text, *self.lexer.span(start, end)))
        self.decided = self.lexer.offset if end is None else end
        self.released, self._whole_calls = self.tokens, len(self.call_starts)
        if text.isspace():
            return False
        if self.phase is Content and self.position in _BEFORE_CONTENT:
            self.position = Position.CONTENT
        return True

    def release_as_text(self, start: int, at_least: int = 0) -> None:
        """Release as text what looked like markup. Newlines at its end stay unread."""
        lexer = self.lexer
        self.discard()
        lexer.advance(max(0, at_least - lexer.offset))
        lexer.rewind(start + len(lexer.text(start).rstrip("\n")))
        self._in_string ^= self.phase is Content and _has_odd_quotes(lexer.text(start))
        self.say(start)

    def read_closer(self, closer: str, start: int) -> Step[bool]:
        """Read a marker that would end the reasoning or a preamble. False if it is quoted.

        A quoted marker is released as text, with the whitespace before it, which begins at `start`.
        """
        self.phase_prose.catch_up(self.lexer.text(start))
        yield from self.lexer.accept(closer)
        if is_quoted := (yield from self.is_closer_quoted(closer)):
            self.release_as_text(start)
        return not is_quoted

    def is_closer_quoted(self, closer: str) -> Step[bool]:
        """Whether the marker that was just read, which would end the reasoning, is quoted."""
        self.may_close = True
        is_quoted = yield from quotes_closer(self.phase_prose, self.lexer, closer)
        self.may_close = False
        return is_quoted

    def relay(self, mode: Mode) -> Step[str | None]:
        """Release running text as it arrives, and return the marker that ends it."""

        def send(start: int, end: int) -> None:
            if self.say(start, end) and self.phase:
                self.fast_mode = mode, self.phase

        return self.relay_arguments(mode, send, None)

    def relay_arguments(
        self, mode: Mode, send: Callable[[int, int], None], delta: Delta | None
    ) -> Step[str | None]:
        """Scan running text. With a `delta`, the fast path may report that text."""
        if delta and self.held_events is None:
            self.fast_mode = mode, delta
        marker = yield from self.lexer.scan(mode, send)
        self.fast_mode = None
        return marker

    def relay_answer(self, mode: Mode) -> Step[str | None]:
        """`relay`, but if the answer has to be JSON, no marker counts inside its strings."""
        if not self.json_answer:
            return (yield from self.relay(mode))
        while True:
            inner = REST_OF_STRING['"'] if self._in_string else mode.with_markers('"')
            marker = yield from self.relay(inner)
            if marker == '"':
                self.say(self.lexer.text_end)
            elif self._in_string:
                self.lexer.rewind(self.lexer.text_end)
            else:
                return marker
            self._in_string = not self._in_string

    def drop_invented_turn(self, start: int) -> Step[None]:
        """End the turn where the model has begun to speak for someone else."""
        self.repair("invented_message", start)
        self.over, self.phase, self.in_calls = True, None, False
        yield from self.lexer.scan(ANYTHING)

    def begin_call(self, call: OpenCall, with_previous: bool) -> int:
        """Note where a call starts, and return its number."""
        self.call, starts = call, self.call_starts
        # With nothing decided since the previous call, this one starts where that one did.
        undecided = len(starts) > self._whole_calls or (with_previous and starts)
        starts.append(starts[-1] if undecided else self.resume_point(self.tokens))
        return len(starts) - 1

    def end_call(self) -> None:
        self.call = None

    @contextlib.contextmanager
    def tentative_calls(self) -> Iterator[None]:
        """Hold calls that count only if the turn stops right after them. Catches `NoCall`."""
        self.hold()
        self.tentative = True
        with contextlib.suppress(NoCall):
            yield
        self.tentative, self.tried_until = False, max(self.lexer.offset, self.tried_until + 1)

    def rule_out_calls(self) -> None:
        """No call begins in the text up to the cursor, so none is looked for there again."""
        self.tried_until = max(self.tried_until, self.lexer.offset)

    def hold(self) -> None:
        """Keep the events of the calls that follow back, until `confirm` or `discard`."""
        self.held_events, self._calls_before_held = [], len(self.call_starts)

    def recognise_call(self) -> None:
        """Commit to the call that is being read, even if it has no opener or breaks off later."""
        if not self.tentative:
            self.in_calls = True
            self.confirm()

    def confirm(self) -> None:
        self.events += self.held_events or ()
        self.held_events = None

    def discard(self) -> None:
        if self.held_events is not None:
            del self.call_starts[self._calls_before_held :]
        self.held_events = self.call = None

    def cut(self) -> None:
        """End the turn at the token limit, wherever its reader stands."""
        self.lexer.advance(len(self.lexer.unread))
        if self.in_calls:
            self.confirm()
            if self.call:
                self.call.end("truncated")
        else:
            self.discard()
            if self.phase and self.decided < self.lexer.offset:
                self.say(self.decided)

    def resume_point(self, whole_tokens: int) -> ResumePoint:
        """The point that keeps the decided text and any newlines after it, up to `whole_tokens`."""
        lexer, position = self.lexer, self.position
        end = lexer.offset + len(lexer.unread)
        undecided = end - len(lexer.text(self.decided, end).lstrip("\n"))
        first = lexer.span(undecided, end)[0] if undecided < end else whole_tokens
        keep = max(first, self.released, lexer.span(0, self.decided)[1] if self.decided else 0)
        if keep > first and undecided < end:
            # A token like `.</` holds released text, so it is kept with the start of its marker.
            if position is Position.REASONING and self._keeps_start_of_closer(undecided, keep):
                position = Position.CLOSING
            elif self.in_calls and self._keeps_marker(undecided, keep):
                position = Position.OPENED
            elif position is Position.ANSWER:
                position = Position.CONTENT
        return ResumePoint(keep, position if keep else Position.START, self._whole_calls)

    def _keeps_marker(self, start: int, keep: int) -> bool:
        first = self.lexer.text(start, start + 1)
        return as_text(first) != first and self.lexer.span_at(start)[1] == keep

    def _keeps_start_of_closer(self, start: int, keep: int) -> bool:
        lexer = self.lexer
        return (
            lexer.spelling.of(THINK_END) != THINK_END
            and lexer.text(start, start + 2) == "</"
            and lexer.span(start, start + 2)[1] <= keep
        )


def _has_odd_quotes(text: str) -> bool:
    return re.sub(r"\\.", "", text).count('"') % 2 == 1
