"""Reads the formats that put their reasoning in a think block, whatever its markers.

    turn   = [<think>] reasoning </think> answer
    answer = (content | call [<think> reasoning </think>])*

Newlines that touch a think marker or the outside of a call are layout, and are dropped. In the
reasoning, markup that makes no call is text. In the answer, markup is text only if it is quoted
(`quoting.py`), and otherwise the rest of the turn is read as one malformed call.

Text that has been released is never tried as a call again, so cost is linear.
"""

import re
from collections.abc import Callable
from typing import Protocol

from parsers.events import CallEnd, Content, Reasoning
from parsers.markers import CONTROLS, THINK_TAGS, ThinkBlock, as_text
from parsers.position import Position
from parsers.reading.call import CallReader, refuse
from parsers.reading.control import read_control
from parsers.reading.json_call import read_bare_call
from parsers.reading.lexer import NEWLINES, SPACE, Lexer, Mode, Step
from parsers.reading.lookalikes import refuse_calls_in_content
from parsers.reading.quoting import (
    Prose,
    closes_element,
    is_between_marks,
    is_set_off,
    leaves_quotation_open,
    read_code,
    stands_as_word,
)
from parsers.reading.state import NoCall, ReadState

_BLANKS = re.compile(r"[^\S\n]*")
_ELLIPSES = ("", "...", "…")
_AFTER_WORD = re.compile(r"[^\W\d_] \Z")
_SENTENCE_END = re.compile(r"""[.!?\u3002\uff01\uff1f]["')*\u201d]*\Z""")


class CallSyntax(Protocol):
    @property
    def openers(self) -> tuple[str, ...]:
        """Markers with which a call may begin."""

    @property
    def bare_openers(self) -> tuple[str, ...]:
        """Plain text with which a call begins when the model has left its opener out."""

    @property
    def inner_markers(self) -> tuple[str, ...]:
        """The markers that only belong inside a call. One in the content shows a broken call."""

    @property
    def results(self) -> tuple[str, ...]:
        """What a tool's result begins with."""

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        """Read one call, whose `opener` stands at the cursor and may be one of the `inner_markers`.

        Returns whether the call's own closer ended it. Raises `NoCall` if there is no call.
        """

    def read_after_call(self, state: ReadState) -> Step[bool]:
        """Read markup that only counts after a call, such as a closer. False if there is none."""

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        """Read the rest of the tag that a marker begins, if it begins one."""


class ThinkReader:
    def __init__(
        self,
        calls: CallSyntax,
        block: ThinkBlock = THINK_TAGS,
        awaits: str = "",
        check_content: Callable[[ReadState], None] = refuse_calls_in_content,
    ) -> None:
        """`awaits` is the stop token with which the model asks for results, if it has one."""
        self._check_content = check_content
        self._calls, self._label, self._awaits = calls, block.label, awaits
        self._labels = (block.label,) if block.label else ()
        self._start, self._end = start, end = block.start, block.end
        openers = (*calls.openers, *calls.bare_openers)
        self._plain_reasoning = Mode((end, *CONTROLS), trims=True)
        self._reasoning = Mode((end, *openers, *CONTROLS), trims=True)
        self._plain_content = Mode((*calls.results, end, start, *CONTROLS))
        self._content = Mode(
            (*calls.inner_markers, *openers, *calls.results, end, start, *CONTROLS), trims=True
        )
        # The start of the answer counts as the start of a line.
        self._first_openers = tuple(opener.lstrip("\n") for opener in openers)
        self._markers = (*calls.inner_markers, *self._first_openers, end, start, *calls.results)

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
        self._check_ending(state)

    def _check_ending(self, state: ReadState) -> None:
        """Refuse a turn that stops as if it had called a tool, or in the midst of an opener."""
        if not state.reads_calls:
            return
        state.prose.catch_up()
        line, spelling = state.prose.line, state.lexer.spelling
        awaits = self._awaits and state.stop == self._awaits
        last_text = state.prose.parts()[-1]
        drafts = state.possible_drafts
        if awaits and (not state.call_starts or any(name in last_text for name in state.tools)):
            refuse(state, "the model waits for a result, and has written no call")
        elif line and any(spelling.of(each)[:-1].startswith(line) for each in self._first_openers):
            refuse(state, "the turn stops in the middle of a call's opener")
        elif drafts and (drafts < len(state.call_starts) or last_text.strip()):
            refuse(state, "the calls before a stray end of the reasoning may have been drafts")
        else:
            self._check_content(state)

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
        """Read the label after a block's start, such as Gemma's `thought`, which may be missing."""
        if self._label:
            state.begin_markup()
            if not (yield from state.lexer.accept(self._label.rstrip())):
                state.repair("broken_tag", state.lexer.offset, meant=self._label.rstrip())

    def _read_bare_block(self, state: ReadState) -> Step[None]:
        """Read a think block that has its label and no start marker, from after the label."""
        start = state.lexer.start_of(self._label)
        state.repair("missing_opener", start, meant=self._start, written="")
        state.leave_calls()
        yield from self._read_reasoning(state)

    def _read_reasoning(self, state: ReadState, is_begun: bool = False) -> Step[None]:
        lexer, after = state.lexer, Position.AFTER_CALL if state.call_starts else Position.ANSWER
        mode = self._reasoning if state.reads_calls else self._plain_reasoning
        first = lexer.offset
        if not is_begun:
            state.thoughts.interrupt()
            yield from _enter(state, Position.REASONING)
        while not is_begun and (yield from lexer.accept(self._start)):
            state.repair("repeated_marker", lexer.start_of(self._start))
            yield from self._read_label(state)
            yield from _enter(state, Position.REASONING)
        while marker := (yield from state.relay(mode)):
            start = lexer.text_end
            lexer.rewind(lexer.start_of(marker := marker.lstrip("\n")))
            if marker in CONTROLS:
                yield from read_control(state, start)
            elif marker != self._end:
                yield from self._read_calls_in_reasoning(state, marker, start, first)
            elif (yield from state.read_closer(marker, start)):
                yield from _enter(state, after)
                return

    def _read_calls_in_reasoning(
        self, state: ReadState, opener: str, start: int, first: int
    ) -> Step[None]:
        """Read calls that count only if the turn stops right after them, and are otherwise text.

        The whitespace before the `opener` begins at `start`, and the reasoning began at `first`.
        """
        lexer, thoughts, at = state.lexer, state.thoughts, state.lexer.offset
        past_opener = at + len(lexer.spelling.of(opener))
        thoughts.catch_up(lexer.text(start))
        thoughts.in_example = is_set_off(thoughts)
        follows_broken_call = state.tried_until > first and thoughts.last_line.rstrip().endswith(
            ">"
        )
        lexer.stop_at = self._end
        is_tried = thoughts.in_example or at < state.tried_until
        if not is_tried and (yield from self._try_last_calls(state, opener)):
            state.repair("unclosed_reasoning", at, past_opener, self._end)
            if follows_broken_call:
                refuse(state, "a broken call comes right before it, in the reasoning", at)
            state.confirm()
        else:
            lexer.rewind(lexer.next_control(at))
            state.release_as_text(start, past_opener)
        lexer.stop_at = ""

    def _try_last_calls(self, state: ReadState, first: str) -> Step[bool]:
        """Read calls, and hold their events. True if the turn stops right after them."""
        lexer, opener = state.lexer, first or None
        state.begin_tentative_calls()
        try:
            while opener:
                yield from self._calls.read_call(state, opener)
                yield from self._read_after_call(state)
                yield from lexer.take(SPACE)
                opener = yield from lexer.peek(*self._first_openers)
            are_last = not lexer.unread
        except NoCall:
            are_last = False
        state.end_tentative_calls()
        return are_last

    def _read_answer(self, state: ReadState) -> Step[None]:
        lexer, begins_anew = state.lexer, state.position is not Position.CONTENT
        while True:
            start, marker = lexer.offset, None
            if begins_anew:
                start, marker = yield from self._begin_text(state)
            if not marker:
                state.leave_calls()
                mode = self._content if state.reads_calls else self._plain_content
                if not (marker := (yield from state.relay_answer(mode))):
                    return
                start = lexer.text_end
                lexer.rewind(lexer.start_of(marker := marker.lstrip("\n")))
            if marker in CONTROLS:
                begins_anew = yield from read_control(state, start)
            else:
                begins_anew = yield from self._read_marker(state, marker, start)
            if begins_anew:
                state.prose.interrupt()
                yield from lexer.take(NEWLINES)
                while (yield from lexer.accept(*self._labels)):
                    yield from self._read_bare_block(state)

    def _begin_text(self, state: ReadState) -> Step[tuple[int, str | None]]:
        """Read any calls with no opener that stand where text would begin.

        Returns the marker that is next, if one is, and where the whitespace before it begins.
        """
        lexer = state.lexer
        while state.reads_calls:
            start = lexer.offset
            yield from lexer.take(SPACE)
            closers, has_opener = self._calls.inner_markers[:1], bool(self._calls.openers)
            if not (yield from read_bare_call(state, *closers, is_slip=has_opener)):
                markers = self._markers if state.call_starts else self._first_openers
                marker = yield from lexer.peek(*markers)
                if not marker and (lexer.unread or not state.call_starts):
                    lexer.rewind(start)
                return start, marker
            yield from self._read_after_call(state)
            yield from lexer.take(NEWLINES)
        return lexer.offset, None

    def _read_marker(self, state: ReadState, marker: str, start: int) -> Step[bool]:
        """Read the marker at the cursor, and all that it begins. False if the marker was text.

        The whitespace before the marker begins at `start`.
        """
        lexer, calls, at = state.lexer, self._calls, state.lexer.offset
        past_marker = at + len(lexer.spelling.of(marker))
        state.prose.catch_up(lexer.text(start))
        if (yield from self._is_text(state, marker)):
            state.leave_calls()
            state.release_as_text(start, past_marker)
            return False
        lexer.rewind(at)
        # With no text before them, indented calls are no example.
        state.prose.in_example &= bool(state.prose.last_line)
        if state.prose.in_example:
            reason = "it may be meant, and yet is set off as a quotation or an example"
            return (yield from _refuse_rest(state, reason))
        is_bare = marker in self._first_openers and marker not in calls.openers
        if marker in (*self._first_openers, *calls.inner_markers):
            try:
                yield from self._read_call(state, marker, is_bare)
                return True
            except NoCall:
                if is_bare and not self._has_closer(lexer, at):
                    state.release_as_text(start, past_marker)
                    return False
                state.discard()
                lexer.rewind(at)
            if marker in calls.inner_markers:
                # This may be the real closer of the previous call, if that ended too early.
                reason = "a marker of a call stands outside any call"
                return (yield from _refuse_rest(state, reason, with_previous=True))
            return (yield from _refuse_rest(state, "no call follows its opener"))
        lexer.advance(past_marker - at)
        state.leave_calls()
        if marker == self._end:
            state.drop_late_closer(at)
        elif marker == self._start:
            state.repair("reopened_reasoning", at)
            yield from self._read_label(state)
            yield from self._read_reasoning(state)
        else:
            state.repair("invented_message", at)
            yield from state.drop_rest()
        return True

    def _is_text(self, state: ReadState, marker: str) -> Step[bool]:
        """Whether the marker at the cursor is text. If so, read it and any code that it is in."""
        lexer, prose, at = state.lexer, state.prose, state.lexer.offset
        is_opener = marker in self._first_openers
        set_off = is_set_off(prose) and marker not in self._calls.results
        # A token limit after an opener cuts a call short, unless the opener may be quoted.
        may_be_quoted = set_off or prose.fences or prose.ticks or prose.line[-1:] in (" ", '"', "'")
        is_in_open_quotation = leaves_quotation_open(prose)
        if marker in self._calls.openers and not may_be_quoted:
            state.enter_calls()
        yield from lexer.accept(marker)
        is_spelled = lexer.spelling.of(marker) == as_text(marker)
        if marker in self._calls.results and is_spelled and not state.call_starts:
            return True  # in ordinary tokens, a result's marker counts only after a call
        yield from self._calls.read_tag_end(lexer, marker)
        if (yield from is_between_marks(prose, lexer)):
            return True
        if (yield from read_code(prose, lexer)) or set_off:
            prose.in_example = set_off and not prose.fences and not prose.ticks
            return not (is_opener and (yield from self._are_last_calls(state, marker, at)))
        if marker == self._end:
            # After calls, this may be the reasoning's true end wherever it stands.
            return not state.call_starts and not _closes_late(prose, as_text(self._start))
        if marker == self._start and not self._label and not state.call_starts:
            # `<think>` is a tag that an answer may hold, unless it has a line to itself.
            return bool(prose.line.strip()) or not (yield from lexer.peek("\n"))
        follows_word = marker in self._calls.inner_markers and _AFTER_WORD.search(prose.line)
        if follows_word and (yield from lexer.next_character()) in ("", "\n"):
            return True
        if is_opener:  # prose may write `<tool_call>...</tool_call>` as one word
            yield from lexer.accept(
                *(dots + end for dots in _ELLIPSES for end in self._calls.inner_markers)
            )
            yield from self._calls.read_tag_end(lexer, lexer.text(lexer.offset - 1))
        if (yield from stands_as_word(prose, lexer, state.tools)):
            return True
        if marker in self._calls.openers and is_in_open_quotation:
            # Text after the calls may close the quotation, in a way that `read_code` does not know.
            prose.in_example = True
            prose.in_example = not (yield from self._are_last_calls(state, marker, at))
        return False

    def _are_last_calls(self, state: ReadState, opener: str, at: int) -> Step[bool]:
        """Whether calls run from `at` to the end of the turn. Nothing is read."""
        lexer, cursor = state.lexer, state.lexer.offset
        if at < state.tried_until:
            return False
        lexer.rewind(at)
        are_last = yield from self._try_last_calls(state, opener)
        ends = (event for event in state.held_events or () if isinstance(event, CallEnd))
        # In code, an example that breaks off may have run over the calls that follow it.
        are_last &= state.prose.in_example or not any(end.problem for end in ends)
        are_last &= not closes_element(state.prose, lexer.text(at))
        state.discard()
        lexer.advance(max(0, cursor - lexer.offset))
        lexer.rewind(cursor)
        return are_last

    def _has_closer(self, lexer: Lexer, start: int) -> bool:
        """Whether the text read since `start` holds a call's closer, as an unclosed string does."""
        closers = "|".join(re.escape(lexer.spelling.of(each)) for each in self._calls.inner_markers)
        return bool(closers and re.search(rf"(?:{closers})(?:\n|\Z)", lexer.text(start)))

    def _read_call(self, state: ReadState, opener: str, is_bare: bool) -> Step[None]:
        if is_bare:
            state.hold()
        else:
            state.enter_calls()
        closed = yield from self._calls.read_call(state, opener)
        state.confirm()
        # Another leg can start here only if these tokens alone show that the call is over.
        if closed and not state.lexer.unread.strip():
            state.settle(Position.AFTER_CALL)
        yield from self._read_after_call(state)

    def _read_after_call(self, state: ReadState) -> Step[None]:
        lexer = state.lexer
        while True:
            start = lexer.offset
            yield from lexer.take(SPACE)
            if not state.tentative and (yield from lexer.accept(self._end)):
                state.drop_late_closer(lexer.start_of(self._end))
            elif not (yield from self._calls.read_after_call(state)):
                lexer.rewind(start)
                return


def _enter(state: ReadState, position: Position) -> Step[None]:
    """Begin the phase that follows a think marker, and drop the newlines that touch it."""
    state.begin_text(Reasoning if position is Position.REASONING else Content)
    state.settle(position)
    while (yield from state.lexer.next_character()) == "\n":
        state.lexer.take_arrived(NEWLINES)
        state.settle(position)


def _closes_late(prose: Prose, opener: str) -> bool:
    """Whether a `</think>` that comes next in the answer ends more reasoning, and is not text."""
    line = prose.line
    return not line.strip() or (opener not in line and bool(_SENTENCE_END.search(line)))


def _refuse_rest(state: ReadState, reason: str, with_previous: bool = False) -> Step[bool]:
    """Take the rest of the turn, from the cursor on, as a call that cannot be read."""
    state.enter_calls()
    yield from CallReader(state, state.lexer.offset, with_previous).abandon(reason=reason)
    return True
