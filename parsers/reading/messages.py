"""Reads the formats in which the reasoning, the answer and the calls each have markup of their own.

    turn = (reasoning | preamble)* (answer | calls)

Markup that differs from the description, and is not quoted, takes the rest of the turn as a call
that has failed.
"""

from parsers.description import FormatDescription
from parsers.events import Content, Reasoning
from parsers.markers import CONTROLS
from parsers.position import Position
from parsers.reading.call import CallReader, refuse
from parsers.reading.calls import DescribedCalls
from parsers.reading.control import read_control
from parsers.reading.lexer import NEWLINES, Mode, Step
from parsers.reading.markup import MARKER, accept_markup, head, is_over, peek_markup, shortest
from parsers.reading.quoting import read_quotation
from parsers.reading.state import NoCall, ReadState


class MessageReader:
    def __init__(self, description: FormatDescription) -> None:
        """The description has to be `marked`."""
        self._format, self._calls = description, DescribedCalls(description.calls)
        markers = MARKER.findall("".join(description.literals()))
        blocks = (description.reasoning, description.answer, description.preamble)
        ends = [*(head(block.close) for block in blocks), *markers, *CONTROLS]
        self._plain_text = Mode(shortest(ends), trims=True)
        self._text = Mode(
            shortest([*ends, *self._calls.openers, *self._calls.inner_markers]), trims=True
        )

    def __call__(self, state: ReadState) -> Step[None]:
        try:
            yield from self._read_messages(state)
        except NoCall:
            state.enter_calls()
            reason = "its markup is not the format's"
            yield from CallReader(state, state.lexer.offset).abandon(reason=reason)
        if not state.reads_calls or state.over:
            return
        if state.stop == self._format.awaits and state.stop and not state.call_starts:
            refuse(state, "the model waits for a result, and has written no call")
        else:
            self._calls.check_content(state)

    def _read_messages(self, state: ReadState) -> Step[None]:
        lexer, format = state.lexer, self._format
        if state.phase is Reasoning:
            yield from self._read_reasoning(state)
        elif state.position is Position.CONTENT:
            yield from self._read_text(state)
        state.begin_markup()
        while not state.over:
            if not format.answer.open:
                state.begin_text(Content)
            if not (yield from lexer.next_character()):
                return
            if (yield from accept_markup(lexer, format.reasoning.open)):
                state.thoughts.interrupt()
                yield from _enter(state, Position.REASONING)
                yield from self._read_reasoning(state)
            elif (yield from self._opens_text(state)):
                yield from self._read_text(state)
            else:
                yield from self._read_calls(state)

    def _opens_text(self, state: ReadState) -> Step[bool]:
        lexer, format = state.lexer, self._format
        if not format.answer.open:
            return not (yield from peek_markup(lexer, self._calls.opener))
        for opener in filter(None, (format.answer.open, format.preamble.open)):
            if (yield from accept_markup(lexer, opener)):
                yield from _enter(state, Position.BLANK_FINAL)
                return True
        return False

    def _read_reasoning(self, state: ReadState) -> Step[None]:
        lexer, closer = state.lexer, self._format.reasoning.close
        while marker := (yield from state.relay(self._plain_text)):
            start = lexer.text_end
            lexer.rewind(at := lexer.start_of(marker))
            if marker in CONTROLS:
                yield from read_control(state, start)
            elif (yield from state.read_closer(marker, start)):
                lexer.rewind(at)
                state.begin_markup()
                if (yield from accept_markup(lexer, closer)):
                    yield from _enter(state, Position.ANSWER)
                    return
                if not (yield from _stops_within(state, closer)):
                    raise NoCall

    def _read_text(self, state: ReadState) -> Step[None]:
        """Read an answer or a preamble, and the markup that ends it."""
        lexer, format = state.lexer, self._format
        state.begin_text(Content)
        mode = self._text if state.reads_calls else self._plain_text
        while marker := (yield from state.relay_answer(mode)):
            start, at = lexer.text_end, lexer.start_of(marker)
            if marker in CONTROLS:
                lexer.rewind(at)
                yield from read_control(state, start)
                continue
            state.prose.catch_up(lexer.text(start, at))
            if (yield from read_quotation(state.prose, lexer)):
                state.release_as_text(start)
                continue
            lexer.rewind(at)
            state.begin_markup()
            state.prose.interrupt()
            if (yield from _stops_within(state, format.answer.close)):
                return
            goes_on = yield from accept_markup(lexer, format.preamble.close)
            if lexer.offset == at:  # the calls' own opener ends the text
                goes_on = goes_on and (yield from peek_markup(lexer, self._calls.opener))
            if not goes_on or (yield from is_over(lexer)):
                raise NoCall
            return

    def _read_calls(self, state: ReadState) -> Step[None]:
        state.begin_markup()
        state.enter_calls()
        yield from self._calls.read_call(state, self._calls.opener)
        if not (yield from is_over(state.lexer)):
            raise NoCall


def _stops_within(state: ReadState, literal: str) -> Step[bool]:
    """Whether the rest of the turn is this markup, or a start of it. If so, it is read."""
    lexer, start = state.lexer, state.lexer.offset
    for character in literal.strip():
        if not (yield from lexer.accept(character)):
            break
    if (yield from is_over(lexer)):
        return True
    lexer.rewind(start)
    return False


def _enter(state: ReadState, position: Position) -> Step[None]:
    """Begin what follows some markup, and drop the newlines that touch that markup."""
    if position is Position.REASONING:
        state.begin_text(Reasoning)
    state.settle(position)
    while (yield from state.lexer.next_character()) == "\n":
        state.lexer.take_arrived(NEWLINES)
        state.settle(position)
