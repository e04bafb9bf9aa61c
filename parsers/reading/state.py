"""What a reader writes to: the events of one turn, and how far that turn is decided.

Everything before the offset `decided` has been released as text, or was markup that the turn will
not go back on. What follows it is held text or a call in progress. That one offset tells both what
the token limit must still release and where another leg can take over.
"""

import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NoReturn, TypeAlias

from parsers.conversation import Tool
from parsers.events import CallArguments, CallEnd, CallStart, Content, Event, Reasoning, Repair
from parsers.markers import THINK_END, spell
from parsers.position import Position, ResumePoint
from parsers.reading.lexer import REST_OF_STRING, Lexer, Mode, Span, Step
from parsers.tool_schema import ToolSchema, tool_schemas

Phase: TypeAlias = type[Reasoning] | type[Content]
Delta: TypeAlias = Callable[[str, int, int], Event]

_BEFORE_CONTENT = frozenset(Position) - {Position.CONTENT, Position.PREAMBLE}
_LONGEST_NAME = 256
# Quotes, Harmony's namespace, and the next word of a header that has lost a space or a marker.
_BEFORE_NAME = re.compile(r"""\A[\s"']*(?:functions?[./:])*""")
_AFTER_NAME = re.compile(r"\W*(?:json|commentary|analysis)?\W*\Z")


class NoCall(Exception):
    """What looked like the start of a call is text."""


class ReadState:
    def __init__(
        self, lexer: Lexer, tools: Sequence[Tool], in_reasoning: bool, json_answer: bool
    ) -> None:
        self.lexer = lexer
        self.tools = tool_schemas(tools)
        self._json_answer = json_answer
        self.events: list[Event] = []
        self.tokens = 0  # read so far, without the stop token
        self.stop = ""  # the text of the stop token

        self.phase: Phase | None = Reasoning if in_reasoning else Content  # of undecided text
        self.in_calls = False
        self.call: CallReader | None = None
        self.held: list[Event] | None = None  # the events of calls that may yet prove to be text
        self.running: tuple[Mode, Delta] | None = None  # set while the fast path may take over

        self.position = Position.REASONING if in_reasoning else Position.START
        self.decided = 0
        self.released = 0  # how many tokens it took to release all the text so far
        self.call_starts: list[ResumePoint] = []
        self._whole_calls = 0
        self._calls_before_held = 0

    def emit(self, event: Event) -> None:
        (self.events if self.held is None else self.held).append(event)

    def repair(self, kind: str) -> None:
        self.emit(Repair(kind, *self.lexer.last_span()))

    def tool_meant(self, written: str) -> str | None:
        """The declared tool that a name gives in full, whatever is stuck to its ends."""
        if written in self.tools:
            return written
        name = _BEFORE_NAME.sub("", written[:_LONGEST_NAME])
        return next((n for n in (name, _AFTER_NAME.sub("", name)) if n in self.tools), None)

    def settle(self, position: Position) -> None:
        """All that is read is decided, and leaves the turn at `position`."""
        self.position, self.decided = position, self.lexer.offset
        self._whole_calls = len(self.call_starts)

    def say(self, start: int, end: int | None = None) -> bool:
        """Release characters as text of the current phase. False if they are blank."""
        assert self.phase
        text = spell(self.lexer.text(start, end))
        self.events.append(self.phase(text, *self.lexer.span(start, end)))
        self.decided = self.lexer.offset if end is None else end
        self.released, self._whole_calls = self.tokens, len(self.call_starts)
        if text.isspace():
            return False
        if self.phase is Content and self.position in _BEFORE_CONTENT:
            self.position = Position.CONTENT
        return True

    def relay(self, mode: Mode) -> Step[str | None]:
        """Release running text as it arrives, and return the marker that ends it."""

        def send(start: int, end: int) -> None:
            if self.say(start, end) and self.phase:
                self.running = mode, self.phase

        marker = yield from self.lexer.scan(mode, send)
        self.running = None
        return marker

    def relay_answer(self, mode: Mode) -> Step[str | None]:
        """`relay`, but if the answer has to be JSON, no marker counts inside its strings."""
        if not self._json_answer:
            return (yield from self.relay(mode))
        while (marker := (yield from self.relay(_with_quote(mode)))) == '"':
            self.say(self.lexer.edge)
            if (yield from self.relay(REST_OF_STRING['"'])) == '"':
                self.say(self.lexer.edge)
            else:
                self.lexer.rewind(self.lexer.edge)
        return marker

    def begin(self, call: "CallReader") -> int:
        """Note where a call starts, and return its number."""
        self.call, starts = call, self.call_starts
        # With nothing decided since the previous call, this one starts where that one did.
        undecided = len(starts) > self._whole_calls
        starts.append(starts[-1] if undecided else self.resume_point(self.tokens))
        return len(starts) - 1

    def hold(self) -> None:
        """Keep the events of the calls that follow back, until `confirm` or `discard`."""
        self.held, self._calls_before_held = [], len(self.call_starts)

    def confirm(self) -> None:
        self.events += self.held or ()
        self.held = None

    def discard(self) -> None:
        if self.held is not None:
            del self.call_starts[self._calls_before_held :]
        self.held = self.call = None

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
        """Keep what is decided and the newlines after it, of the first `whole_tokens` tokens."""
        lexer, position = self.lexer, self.position
        end = lexer.offset + len(lexer.unread)
        undecided = end - len(lexer.text(self.decided, end).lstrip("\n"))
        first = lexer.span(undecided, end)[0] if undecided < end else whole_tokens
        keep = max(first, self.released, lexer.span(0, self.decided)[1] if self.decided else 0)
        if keep > first and undecided < end:
            # A token like `.</` has to stay, and brings the start of a marker with it.
            if position is Position.REASONING and self._keeps_start_of_closer(undecided, keep):
                position = Position.CLOSING
            elif position is Position.ANSWER:
                position = Position.CONTENT
        return ResumePoint(keep, position if keep else Position.START, self._whole_calls)

    def _keeps_start_of_closer(self, start: int, keep: int) -> bool:
        lexer = self.lexer
        return (
            lexer.spelling.of(THINK_END) != THINK_END
            and lexer.text(start, start + 2) == "</"
            and lexer.span(start, start + 2)[1] <= keep
        )


class CallReader:
    """The call being read. Arguments that come before its name wait for the name."""

    def __init__(self, state: ReadState, start: int) -> None:
        self.state, self.lexer = state, state.lexer
        self.name: str | None = None
        self.index = state.begin(self)
        self._first_token = state.lexer.span(start)[0]
        self._arguments: list[str] = []

    @property
    def tool(self) -> ToolSchema:
        return self.state.tools.get(self.name or "") or ToolSchema({})

    @property
    def has_arguments(self) -> bool:
        return bool(self._arguments)

    def identify(self, name: str) -> None:
        written = spell(name)
        name = self.name = self.state.tool_meant(written) or written
        if name != written:
            self.state.repair("tool_name")
        span = self.lexer.last_span()
        self.state.emit(CallStart(self.index, name, self._first_token, span[1]))
        if self._arguments:
            self.state.emit(CallArguments(self.index, "".join(self._arguments), *span))

    def write(self, text: str, span: Span | None = None) -> None:
        event = self._delta(text, *(span or self.lexer.last_span()))
        if self.name is not None:
            self.state.emit(event)

    def copy(self, mode: Mode, start: int, end: int | None = None) -> None:
        """Add characters to the arguments."""
        self.write(mode.render(self.lexer.text(start, end)), self.lexer.span(start, end))

    def relay(self, mode: Mode) -> Step[str | None]:
        """Add running text to the arguments as it arrives, and return the marker that ends it."""
        if self.name is not None and self.state.held is None:
            self.state.running = mode, self._delta
        marker = yield from self.lexer.scan(mode, lambda start, end: self.copy(mode, start, end))
        self.state.running = None
        return marker

    def finish(self, readable: bool = True) -> None:
        """End a call whose markup is whole. It is sound if it has a name and a JSON object."""
        if self.name and not self._arguments and not self.tool.required:
            self.state.repair("missing_arguments")
            self.write("{}")
        sound = self.name and is_json(text := "".join(self._arguments)) and text.startswith("{")
        self.end(None if sound and readable else "malformed")

    def abandon(self, rest: Mode) -> Step[str | None]:
        """End a call whose markup is broken, at the marker returned, keeping its raw text."""
        if self.state.held is not None:
            raise NoCall
        marker = yield from self.relay(rest)
        self.end("malformed")
        return marker

    def end(self, problem: Literal["truncated", "malformed"] | None) -> None:
        if self.name is None:
            self.identify("")
        self.state.emit(CallEnd(self.index, problem, *self.lexer.last_span()))
        self.state.call = None

    def _delta(self, text: str, start: int, end: int) -> CallArguments:
        self._arguments.append(text)
        return CallArguments(self.index, text, start, end)


@functools.cache
def _with_quote(mode: Mode) -> Mode:
    return replace(mode, markers=(*mode.markers, '"'))


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
