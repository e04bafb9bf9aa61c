"""Reads the formats that put their reasoning in a think block: Qwen's and DeepSeek's.

    turn   = [<think>] reasoning </think> answer
    answer = (content | call)*

Newlines that touch a think marker or the outside of a call are layout, and are dropped. Once the
answer has begun, a think marker is text, but for a `</think>` straight after a call.
"""

import re

from parsers.events import Content, Reasoning
from parsers.markers import THINK, THINK_END
from parsers.position import Position
from parsers.reading.call_syntax import CallSyntax
from parsers.reading.lexer import NEWLINES, SPACE, Mode, Step
from parsers.reading.state import NoCall, ReadState

_BLANKS = re.compile(r"[^\S\n]*")
_REASONING = Mode((THINK_END,), gap=True)
_CONTENT = Mode(())


class ThinkReader:
    def __init__(self, calls: CallSyntax) -> None:
        self._calls = calls
        self._content = Mode((*calls.openers, *calls.bare_openers), gap=True)
        self._reasoning = Mode((THINK_END, *self._content.markers), gap=True)
        # An opener that needs a line of its own has one at the start of the answer, too.
        self._first_openers = tuple(opener.lstrip("\n") for opener in self._content.markers)

    def __call__(self, state: ReadState) -> Step[None]:
        if state.phase is Reasoning:
            yield from self._read_reasoning(state)
        while marker := (yield from self._read_think_marker(state)):
            if marker == THINK:
                yield from self._read_reasoning(state)
            else:
                state.repair("repeated_marker")
                yield from _enter(state, Position.ANSWER)
        if state.tools:
            yield from self._read_answer(state)
        else:
            yield from state.relay(_CONTENT)

    def _read_think_marker(self, state: ReadState) -> Step[str | None]:
        """Read a think marker that nothing but whitespace comes before."""
        lexer = state.lexer
        while True:
            start = lexer.offset
            yield from lexer.take(NEWLINES)
            if marker := (yield from lexer.accept(THINK, THINK_END)):
                return marker
            if not lexer.take_arrived(_BLANKS):
                lexer.rewind(start)
                return None
            state.say(start)

    def _read_reasoning(self, state: ReadState) -> Step[None]:
        lexer = state.lexer
        yield from _enter(state, Position.REASONING)
        while (yield from lexer.accept(THINK)):
            state.repair("repeated_marker")
            yield from _enter(state, Position.REASONING)
        while marker := (yield from state.relay(self._reasoning if state.tools else _REASONING)):
            if marker == THINK_END:
                yield from _enter(state, Position.ANSWER)
                return
            yield from self._read_held_calls(state, marker)

    def _read_held_calls(self, state: ReadState, opener: str | None) -> Step[None]:
        """Read calls inside the reasoning. They count only if the turn stops right after them."""
        lexer = state.lexer
        start = lexer.edge
        state.hold()
        lexer.fence = THINK_END
        try:
            while opener:
                yield from self._calls.read_call(state, opener, _opener_start(state, opener))
                yield from self._read_trailers(state)
                yield from lexer.take(SPACE)
                opener = yield from lexer.accept(*self._first_openers)
            if lexer.unread:
                raise NoCall
            state.repair("unclosed_reasoning")
            state.confirm()
        except NoCall:
            _release(state, start)
        lexer.fence = ""

    def _read_answer(self, state: ReadState) -> Step[None]:
        lexer = state.lexer
        start = lexer.offset
        opener = yield from lexer.accept(*self._first_openers)
        while True:
            if not opener:
                state.in_calls = False
                opener = yield from state.relay_answer(self._content)
                start = lexer.edge
            if not opener:
                return
            try:
                yield from self._read_call(state, opener)
            except NoCall:
                _release(state, start)
                opener = None
                continue
            yield from lexer.take(NEWLINES)
            start = lexer.offset
            yield from lexer.take(SPACE)
            opener = yield from lexer.accept(*self._first_openers)
            if not opener and lexer.unread:
                lexer.rewind(start)

    def _read_call(self, state: ReadState, opener: str) -> Step[None]:
        if opener in self._calls.openers:
            state.in_calls = True
        else:
            state.hold()
        closed = yield from self._calls.read_call(state, opener, _opener_start(state, opener))
        state.confirm()
        # Another leg can start here only if these tokens alone show that the call is over.
        if closed and not state.lexer.unread.strip():
            state.settle(Position.AFTER_CALL)
        yield from self._read_trailers(state)

    def _read_trailers(self, state: ReadState) -> Step[None]:
        lexer = state.lexer
        while True:
            start = lexer.offset
            yield from lexer.take(SPACE)
            if state.phase is Content and (yield from lexer.accept(THINK_END)):
                state.repair("repeated_marker")
            elif not (yield from self._calls.read_trailer(state)):
                lexer.rewind(start)
                return


def _enter(state: ReadState, position: Position) -> Step[None]:
    """Begin the phase that follows a think marker, and drop the newlines that touch it."""
    state.phase = Reasoning if position is Position.REASONING else Content
    state.settle(position)
    while (yield from state.lexer.next_character()) == "\n":
        state.lexer.take_arrived(NEWLINES)
        state.settle(position)


def _opener_start(state: ReadState, opener: str) -> int:
    return state.lexer.offset - len(state.lexer.spelling.of(opener))


def _release(state: ReadState, start: int) -> None:
    """Release what was taken for a call as text, but for newlines that may touch a marker."""
    state.discard()
    state.lexer.rewind(start + len(state.lexer.text(start).rstrip("\n")))
    state.say(start)
