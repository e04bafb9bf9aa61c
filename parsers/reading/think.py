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

    def __call__(self, turn: ReadState) -> Step[None]:
        if turn.phase is Reasoning:
            yield from self._read_reasoning(turn)
        while marker := (yield from self._read_think_marker(turn)):
            if marker == THINK:
                yield from self._read_reasoning(turn)
            else:
                turn.repair("repeated_marker")
                yield from _enter(turn, Position.ANSWER)
        if turn.tools:
            yield from self._read_answer(turn)
        else:
            yield from turn.relay(_CONTENT)

    def _read_think_marker(self, turn: ReadState) -> Step[str | None]:
        """Read a think marker that nothing but whitespace comes before."""
        lexer = turn.lexer
        while True:
            start = lexer.offset
            yield from lexer.take(NEWLINES)
            if marker := (yield from lexer.accept(THINK, THINK_END)):
                return marker
            if not lexer.take_arrived(_BLANKS):
                lexer.rewind(start)
                return None
            turn.say(start)

    def _read_reasoning(self, turn: ReadState) -> Step[None]:
        lexer = turn.lexer
        yield from _enter(turn, Position.REASONING)
        while (yield from lexer.accept(THINK)):
            turn.repair("repeated_marker")
            yield from _enter(turn, Position.REASONING)
        while marker := (yield from turn.relay(self._reasoning if turn.tools else _REASONING)):
            if marker == THINK_END:
                yield from _enter(turn, Position.ANSWER)
                return
            yield from self._read_held_calls(turn, marker)

    def _read_held_calls(self, turn: ReadState, opener: str | None) -> Step[None]:
        """Read calls inside the reasoning. They count only if the turn stops right after them."""
        lexer = turn.lexer
        start = lexer.edge
        turn.hold()
        lexer.fence = THINK_END
        try:
            while opener:
                yield from self._calls.read_call(turn, opener, _opener_start(turn, opener))
                yield from self._read_trailers(turn)
                yield from lexer.take(SPACE)
                opener = yield from lexer.accept(*self._first_openers)
            if lexer.unread:
                raise NoCall
            turn.repair("unclosed_reasoning")
            turn.confirm()
        except NoCall:
            _release(turn, start)
        lexer.fence = ""

    def _read_answer(self, turn: ReadState) -> Step[None]:
        lexer = turn.lexer
        start = lexer.offset
        opener = yield from lexer.accept(*self._first_openers)
        while True:
            if not opener:
                turn.in_calls = False
                opener = yield from turn.relay_answer(self._content)
                start = lexer.edge
            if not opener:
                return
            try:
                yield from self._read_call(turn, opener)
            except NoCall:
                _release(turn, start)
                opener = None
                continue
            yield from lexer.take(NEWLINES)
            start = lexer.offset
            yield from lexer.take(SPACE)
            opener = yield from lexer.accept(*self._first_openers)
            if not opener and lexer.unread:
                lexer.rewind(start)

    def _read_call(self, turn: ReadState, opener: str) -> Step[None]:
        if opener in self._calls.openers:
            turn.in_calls = True
        else:
            turn.hold()
        closed = yield from self._calls.read_call(turn, opener, _opener_start(turn, opener))
        turn.confirm()
        # Another leg can start here only if these tokens alone show that the call is over.
        if closed and not turn.lexer.unread.strip():
            turn.settle(Position.AFTER_CALL)
        yield from self._read_trailers(turn)

    def _read_trailers(self, turn: ReadState) -> Step[None]:
        lexer = turn.lexer
        while True:
            start = lexer.offset
            yield from lexer.take(SPACE)
            if turn.phase is Content and (yield from lexer.accept(THINK_END)):
                turn.repair("repeated_marker")
            elif not (yield from self._calls.read_trailer(turn)):
                lexer.rewind(start)
                return


def _enter(turn: ReadState, position: Position) -> Step[None]:
    """Begin the phase that follows a think marker, and drop the newlines that touch it."""
    turn.phase = Reasoning if position is Position.REASONING else Content
    turn.settle(position)
    while (yield from turn.lexer.next_character()) == "\n":
        turn.lexer.take_arrived(NEWLINES)
        turn.settle(position)


def _opener_start(turn: ReadState, opener: str) -> int:
    return turn.lexer.offset - len(turn.lexer.spelling.of(opener))


def _release(turn: ReadState, start: int) -> None:
    """Release what was taken for a call as text, but for newlines that may touch a marker."""
    turn.discard()
    turn.lexer.rewind(start + len(turn.lexer.text(start).rstrip("\n")))
    turn.say(start)
