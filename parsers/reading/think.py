"""Reads the formats that put their reasoning in a think block, whatever its markers.

    turn   = [<think>] reasoning </think> answer
    answer = (content | call [<think> reasoning </think>])*

Newlines that touch a think marker or the outside of a call are layout, and are dropped. In the
reasoning, markup that makes no call is text. In the answer it is text only where it is talked
about (`mentions.py`). Anywhere else it is a call that has failed, and takes the rest of the turn.

What proves to be text is released, and never tried as a call again, so cost is linear.
"""

import re

from parsers.events import Content, Reasoning
from parsers.markers import THINK_TAGS, ThinkBlock, spell
from parsers.position import Position
from parsers.reading.call import CallReader
from parsers.reading.call_syntax import CallSyntax
from parsers.reading.lexer import NEWLINES, SPACE, Lexer, Mode, Step
from parsers.reading.mentions import read_mention
from parsers.reading.state import NoCall, ReadState

_BLANKS = re.compile(r"[^\S\n]*")
_TAIL = 8  # of the latest deltas, in which to look for the end of a tag


class ThinkReader:
    def __init__(self, calls: CallSyntax, block: ThinkBlock = THINK_TAGS, awaits: str = "") -> None:
        """`awaits` is the stop token with which the model asks for results, if it has one."""
        self._calls, self._label, self._awaits = calls, block.label, awaits
        self._labels = (block.label,) if block.label else ()
        self._start, self._end = start, end = block.start, block.end
        openers = (*calls.openers, *calls.bare_openers)
        # `<think>` is a tag that an answer may hold, but a channel's start is always syntax.
        thinks = (end, start) if block.label else (end,)
        self._plain_reasoning, self._plain_content = Mode((end,), trims=True), Mode(thinks)
        self._reasoning = Mode((end, *openers), trims=True)
        self._content = Mode((*calls.strays, *openers, *thinks), trims=True)
        self._later_content = Mode((*self._content.markers, start, *calls.results), trims=True)
        # An opener that needs a line of its own has one at the start of the answer, too.
        self._first_openers = tuple(opener.lstrip("\n") for opener in openers)
        self._markers = (*calls.strays, *self._first_openers, end, start, *calls.results)
        self._open_block = re.compile(f"{re.escape(spell(start))}(?!.*{re.escape(spell(end))})")

    def __call__(self, state: ReadState) -> Step[None]:
        in_answer = state.position is Position.CONTENT
        if state.phase is Reasoning:
            yield from self._read_reasoning(state, state.is_prefilled)
        while not in_answer and (marker := (yield from self._read_think_marker(state))):
            if marker == self._start:
                yield from self._read_label(state)
                yield from self._read_reasoning(state)
            elif marker == self._label:
                yield from self._read_bare_block(state)
            else:
                state.repair("repeated_marker", state.lexer.start_of(marker))
                yield from _enter(state, Position.ANSWER)
        yield from self._read_answer(state)
        if self._awaits and state.stop == self._awaits and state.prose.calls_any(state.tools):
            # The model waits for the result of a call that it wrote with no marker at all.
            CallReader(state, state.lexer.offset - 1).end("malformed")

    def _read_think_marker(self, state: ReadState) -> Step[str | None]:
        """Read a think marker that nothing but whitespace comes before."""
        lexer = state.lexer
        while True:
            start = lexer.offset
            yield from lexer.take(NEWLINES)
            if marker := (yield from lexer.accept(self._start, self._end, *self._labels)):
                return marker
            if not lexer.take_arrived(_BLANKS):
                lexer.rewind(start)
                return None
            state.say(start)

    def _read_label(self, state: ReadState) -> Step[None]:
        """Read what names the block that has just begun. If it is lost, the block is still one."""
        if self._label:
            state.phase = None
            if not (yield from state.lexer.accept(self._label.rstrip())):
                state.repair("broken_tag", state.lexer.offset, meant=self._label.rstrip())

    def _read_bare_block(self, state: ReadState) -> Step[None]:
        """Read a block that has lost its start, from after its label."""
        start = state.lexer.start_of(self._label)
        state.repair("missing_opener", start, meant=self._start, written="")
        state.in_calls = False
        yield from self._read_reasoning(state)

    def _read_reasoning(self, state: ReadState, is_begun: bool = False) -> Step[None]:
        lexer, after = state.lexer, Position.AFTER_CALL if state.call_starts else Position.ANSWER
        mode = self._reasoning if state.reads_calls else self._plain_reasoning
        state.since_no_call = None
        if not is_begun:
            yield from _enter(state, Position.REASONING)
        while not is_begun and (yield from lexer.accept(self._start)):
            state.repair("repeated_marker", lexer.start_of(self._start))
            yield from self._read_label(state)
            yield from _enter(state, Position.REASONING)
        while marker := (yield from state.relay(mode)):
            if marker == self._end:
                yield from _enter(state, after)
                return
            yield from self._read_held_calls(state, marker)

    def _read_held_calls(self, state: ReadState, first: str) -> Step[None]:
        """Read calls inside the reasoning. They count only if the turn stops right after them."""
        lexer = state.lexer
        start, at, past_opener = lexer.edge, lexer.start_of(first.lstrip("\n")), lexer.offset
        opener: str | None = first.lstrip("\n")
        state.hold()
        lexer.barrier = self._end
        lexer.rewind(at)
        try:
            while opener:
                yield from self._calls.read_call(state, opener)
                yield from self._read_trailers(state)
                yield from lexer.take(SPACE)
                opener = yield from lexer.peek(*self._first_openers)
            if lexer.unread:
                raise NoCall
            state.repair("unclosed_reasoning", at, past_opener, self._end)
            if "".join((state.since_no_call or [])[-_TAIL:]).rstrip().endswith(">"):
                CallReader(state, at).end("malformed")  # a broken call came right before these
            state.confirm()
        except NoCall:
            state.since_no_call = []
            _release(state, start, past_opener)
        lexer.barrier = ""

    def _read_answer(self, state: ReadState) -> Step[None]:
        lexer = state.lexer
        start = lexer.offset
        marker = (yield from lexer.peek(*self._first_openers)) if state.reads_calls else None
        while True:
            if not marker:
                state.in_calls = False
                mode = self._later_content if state.call_starts else self._content
                mode = mode if state.reads_calls else self._plain_content
                marker = yield from state.relay_answer(mode)
                if not marker:
                    return
                start = lexer.edge
                lexer.rewind(lexer.start_of(marker := marker.lstrip("\n")))
            is_syntax = yield from self._read_marker(state, marker, start)
            start, marker = lexer.offset, None
            if is_syntax:
                state.prose.interrupt()
                yield from lexer.take(NEWLINES)
                while (yield from lexer.accept(*self._labels)):
                    yield from self._read_bare_block(state)
                start = lexer.offset
                yield from lexer.take(SPACE)
                if state.call_starts:
                    marker = yield from lexer.peek(*self._markers)
                elif state.reads_calls:
                    marker = yield from lexer.peek(*self._first_openers)
                if not marker and (lexer.unread or not state.call_starts):
                    lexer.rewind(start)

    def _read_marker(self, state: ReadState, marker: str, start: int) -> Step[bool]:
        """Read the marker at the cursor, and all that it begins. False if that was text.

        The whitespace before it, which goes with it, begins at `start`.
        """
        lexer, calls = state.lexer, self._calls
        at = lexer.offset
        past_marker = at + len(lexer.spelling.of(marker))
        state.prose.catch_up()
        if "\n" in lexer.text(start):
            state.prose.end_line()
        is_bare = marker in self._first_openers and marker not in calls.openers
        is_call = marker in calls.openers
        is_paired = marker == self._end and self._open_block.search(state.prose.line)
        if is_paired or (yield from read_mention(state, self._read_markup, is_call)):
            _release(state, start, past_marker)
            return False
        if marker in (*self._first_openers, *calls.strays):
            try:
                yield from self._read_call(state, marker, is_bare)
                return True
            except NoCall:
                if is_bare and not self._has_closer(lexer, at):
                    _release(state, start, past_marker)
                    return False
                state.discard()
                lexer.rewind(at)
        lexer.advance(past_marker - at)
        if marker == self._end:
            state.repair("repeated_marker", at)
            state.in_calls = False
        elif marker == self._start:
            state.repair("reopened_reasoning", at)
            state.in_calls = False
            yield from self._read_label(state)
            yield from self._read_reasoning(state)
        elif marker in calls.results:
            state.repair("invented_message", at)
            yield from state.drop_rest()
        else:
            # A closer that comes late may be that of the call before, which then ended too soon.
            state.in_calls = True
            call = CallReader(state, at, with_previous=marker in calls.strays)
            lexer.rewind(at)
            yield from call.abandon()
        return True

    def _has_closer(self, lexer: Lexer, start: int) -> bool:
        """Whether text has run over the end of a call, as a string with no end does."""
        closers = "|".join(re.escape(lexer.spelling.of(stray)) for stray in self._calls.strays)
        return bool(re.search(rf"(?:{closers})(?:\n|\Z)", lexer.text(start)))

    def _read_markup(self, lexer: Lexer) -> Step[bool]:
        if marker := (yield from lexer.accept(*self._markers)):
            yield from self._calls.read_tag_end(lexer, marker)
        return bool(marker)

    def _read_call(self, state: ReadState, opener: str, is_bare: bool) -> Step[None]:
        if is_bare:
            state.hold()
        else:
            state.in_calls = True
        closed = yield from self._calls.read_call(state, opener)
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
            if state.phase is Content and (yield from lexer.accept(self._end)):
                state.repair("repeated_marker", lexer.start_of(self._end))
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


def _release(state: ReadState, start: int, at_least: int) -> None:
    """Release what was taken for markup as text, but for newlines that may touch a marker."""
    lexer = state.lexer
    state.discard()
    lexer.advance(max(0, at_least - lexer.offset))
    lexer.rewind(start + len(lexer.text(start).rstrip("\n")))
    state.say(start)
