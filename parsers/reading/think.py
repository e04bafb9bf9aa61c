"""Reads the formats that put their reasoning in a think block, whatever its markers.

    turn   = [<think>] reasoning </think> answer
    answer = (content | call [<think> reasoning </think>])*

Newlines that touch a think marker or the outside of a call are layout, and are dropped. In the
reasoning, markup that makes no call is text. In the answer, markup is text only if it is quoted
(`quoting.py`), and otherwise the rest of the turn is read as one malformed call.

Text that has been released is never tried as a call again, so cost is linear.
"""

import re
from collections.abc import Iterable
from typing import Literal

from parsers.description import FormatDescription
from parsers.events import CallEnd, Reasoning
from parsers.markers import CONTROLS, as_text
from parsers.position import Position
from parsers.reading import quoting
from parsers.reading.call import NO_CALL_TO_AWAIT, refuse, refuse_rest
from parsers.reading.calls import DescribedCalls
from parsers.reading.control import read_control
from parsers.reading.json_call import read_bare_call
from parsers.reading.lexer import NEWLINES, SPACE, Mode, Step
from parsers.reading.lookalikes import refuse_spelled_markers
from parsers.reading.markup import MARKER
from parsers.reading.state import NoCall, ReadState

_Reading = Literal["text", "markup", "either"]
_OUTSIDE_CALLS = "a marker of a call stands outside any call"
_SET_OFF = "it may be meant, and yet is set off as a quotation or an example"
_ELLIPSES = ("", "...", "…")
_AFTER_WORD = re.compile(r"[^\W\d_] \Z")
_SENTENCE_END = re.compile(r"""[.!?\u3002\uff01\uff1f]["')*\u201d]*\Z""")


class ThinkReader:
    def __init__(self, format: FormatDescription, results: Iterable[str], is_derived: bool) -> None:
        """The description has to be `marked`. `results` are what a tool's result begins with."""
        self._format, self._is_derived = format, is_derived
        start, end, label = format.reasoning.open.strip(), format.reasoning.close.strip(), ""
        if MARKER.match(start) and start[1:].isalpha():  # a channel, and its name
            start, label = start[0], format.reasoning.open.lstrip()[1:]
        self._start, self._end, self._label = start, end, label
        results = tuple(map(format.mark, results))
        known = {*results, *"".join(format.literals())}
        strays = (each for each in map(format.mark, format.markers) if each not in known)
        self._calls = calls = DescribedCalls(format.calls, results, strays)
        openers = (*calls.openers, *calls.bare_openers)
        # The start of the answer counts as the start of a line.
        self._openers = tuple(opener.lstrip("\n") for opener in openers)
        self._think_markers = (start, end, label) if label else (start, end)
        self._plain_reasoning = Mode((end, *CONTROLS), trims=True)
        self._reasoning = Mode((end, *openers, *CONTROLS), trims=True)
        self._plain_content = Mode((*calls.results, end, start, *CONTROLS))
        self._content = Mode(
            (*calls.inner_markers, *openers, *calls.results, end, start, *CONTROLS), trims=True
        )

    def __call__(self, state: ReadState) -> Step[None]:
        if state.phase is Reasoning:
            yield from self._read_reasoning(state, is_begun=bool(state.thoughts.text()))
        yield from self._read_answer(state)
        if state.reads_calls:
            self._check_ending(state)
        if self._is_derived:
            refuse_spelled_markers(state, as_text(self._format.reasoning.open), self._format.stops)

    def _check_ending(self, state: ReadState) -> None:
        """Refuse a turn that stops as if it had called a tool, or in the midst of an opener."""
        state.prose.catch_up()
        line, spelling = state.prose.line, state.lexer.spelling
        awaits = self._format.awaits and state.stop == self._format.awaits
        last_text = state.prose.parts()[-1]
        if awaits and (not state.call_starts or any(name in last_text for name in state.tools)):
            refuse(state, NO_CALL_TO_AWAIT)
        elif line and any(spelling.of(each)[:-1].startswith(line) for each in self._openers):
            refuse(state, "the turn stops in the middle of a call's opener")
        else:
            self._calls.check_content(state)

    def _read_reasoning(self, state: ReadState, is_begun: bool = False) -> Step[None]:
        """Read a think block, from after its start."""
        lexer, first = state.lexer, state.lexer.offset
        after = Position.AFTER_CALL if state.call_starts else Position.ANSWER
        mode = self._reasoning if state.reads_calls else self._plain_reasoning
        if not is_begun:
            state.thoughts.interrupt()
            yield from state.enter(Position.REASONING)
        while not is_begun and (yield from lexer.accept(self._start)):
            state.repair("repeated_marker", lexer.start_of(self._start))
            yield from self._read_label(state)
            yield from state.enter(Position.REASONING)
        while marker := (yield from state.relay(mode)):
            start = lexer.text_end
            lexer.rewind(lexer.start_of(marker := marker.lstrip("\n")))
            if marker in CONTROLS:
                yield from read_control(state, start)
            elif marker != self._end:
                yield from self._read_calls_in_reasoning(state, marker, start, first)
            elif (yield from state.read_closer(marker, start)):
                yield from state.enter(after)
                return

    def _read_label(self, state: ReadState) -> Step[None]:
        """Read the label after a block's start, such as Gemma's `thought`, which may be missing."""
        if label := self._label.rstrip():
            state.begin_markup()
            if not (yield from state.lexer.accept(label)):
                state.repair("broken_tag", state.lexer.offset, meant=label)

    def _read_calls_in_reasoning(
        self, state: ReadState, opener: str, start: int, first: int
    ) -> Step[None]:
        """Read calls that count only if the turn stops right after them, and are otherwise text.

        The whitespace before the `opener` begins at `start`, and the reasoning began at `first`.
        """
        lexer, thoughts, at = state.lexer, state.thoughts, state.lexer.offset
        past_opener = at + len(lexer.spelling.of(opener))
        thoughts.catch_up(lexer.text(start))
        thoughts.in_example = quoting.is_set_off(thoughts)
        follows_tag = state.tried_until > first and thoughts.last_line.rstrip().endswith(">")
        lexer.stop_at = self._end
        if not thoughts.in_example and (yield from self._try_last_calls(state)):
            state.repair("unclosed_reasoning", at, past_opener, self._end)
            if follows_tag or thoughts.in_quotation:
                refuse(state, "it follows a broken call or a quotation, in the reasoning", at)
            state.confirm()
        else:
            lexer.rewind(lexer.next_control(at))
            state.release_as_text(start, past_opener)
        lexer.stop_at = ""

    def _read_answer(self, state: ReadState) -> Step[None]:
        lexer, begins_anew = state.lexer, state.position is not Position.CONTENT
        mode = self._content if state.reads_calls else self._plain_content
        while True:
            start, marker = (yield from self._begin_text(state)) if begins_anew else (0, None)
            if not marker:
                state.leave_calls()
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

    def _begin_text(self, state: ReadState) -> Step[tuple[int, str | None]]:
        """Read any calls with no opener that stand where text would begin.

        Returns where the whitespace after them begins, and the marker that is next, if one is.
        """
        lexer, calls = state.lexer, self._calls
        while True:
            start = lexer.offset
            yield from lexer.take(SPACE)
            closers, is_slip = calls.inner_markers[:1], bool(calls.openers)
            if not (yield from read_bare_call(state, *closers, is_slip=is_slip)):
                break
            yield from self._read_after_call(state)
            yield from lexer.take(NEWLINES)
        after_call = (*calls.inner_markers, *calls.results) if state.call_starts else ()
        openers = self._openers if state.reads_calls else ()
        marker = yield from lexer.peek(*self._think_markers, *after_call, *openers)
        if not marker and (lexer.unread or not state.call_starts):
            lexer.rewind(start)
        return start, marker

    def _read_marker(self, state: ReadState, marker: str, start: int) -> Step[bool]:
        """Read the marker at the cursor, and all that it begins. False if the marker was text.

        The whitespace before the marker begins at `start`.
        """
        lexer, at = state.lexer, state.lexer.offset
        is_first = state.position is not Position.CONTENT and not state.call_starts
        is_due = marker == self._label or (is_first and marker in self._think_markers)
        state.prose.catch_up(lexer.text(start))
        reading = "markup" if is_due else (yield from self._reading_of(state, marker))
        if reading != "text":
            lexer.rewind(at)
        if reading == "either":
            yield from refuse_rest(state, _SET_OFF)
        elif reading == "markup" and marker in (*self._think_markers, *self._calls.results):
            yield from self._read_other_than_calls(state, marker, is_first)
        elif reading == "text" or not (yield from self._read_calls(state, marker)):
            state.leave_calls()
            state.release_as_text(start, at + len(lexer.spelling.of(marker)))
            return False
        return True

    def _reading_of(self, state: ReadState, marker: str) -> Step[_Reading]:
        """What the marker at the cursor is. If it is text, read it and any code that it is in."""
        lexer, prose, calls, at = state.lexer, state.prose, self._calls, state.lexer.offset
        set_off = quoting.is_set_off(prose) and marker not in calls.results
        is_open, is_opener = quoting.leaves_quotation_open(prose), marker in self._openers
        # A token limit after an opener cuts a call short, unless the opener may be quoted.
        may_be_quoted = set_off or prose.fences or prose.ticks or prose.line[-1:] in (" ", '"', "'")
        if marker in calls.openers and not may_be_quoted:
            state.enter_calls()
        yield from lexer.accept(marker)
        yield from calls.read_tag_end(lexer, marker)
        if (yield from quoting.is_between_marks(prose, lexer)):
            return "text"
        if (yield from quoting.read_code(prose, lexer)) or set_off:
            shown = prose.in_example = set_off and not prose.fences and not prose.ticks
            if not (is_opener and (yield from self._are_last_calls(state, at, shown))):
                return "text"
            # With no text before them, indented calls are no example.
            return "either" if shown and prose.last_line else "markup"
        if (yield from self._is_mention(state, marker)):
            return "text"
        if is_opener and prose.in_quotation:
            return "either"
        # Text after the calls may close a quotation, in a way that `read_code` does not know.
        must_be_last = is_open and marker in calls.openers
        is_meant = not must_be_last or (yield from self._are_last_calls(state, at, True))
        return "markup" if is_meant else "either"

    def _is_mention(self, state: ReadState, marker: str) -> Step[bool]:
        """Whether the marker that was just read, which nothing quotes, is a part of the text."""
        lexer, calls, line = state.lexer, self._calls, state.prose.line
        if marker == self._end:
            # After calls, or after a sentence, this may be the reasoning's true end.
            ends_sentence = as_text(self._start) not in line and _SENTENCE_END.search(line)
            return bool(line.strip()) and not ends_sentence and not state.call_starts
        if marker == self._start and not self._label and not state.call_starts:
            # `<think>` is a tag that an answer may hold, unless it has a line to itself.
            return bool(line.strip()) or not (yield from lexer.peek("\n"))
        if marker.startswith("{") and state.json_answer:
            # Llama's calls are JSON as well, so only a tool's name tells one from the answer.
            return not (yield from lexer.peek(*(f'{name}"' for name in state.tools)))
        is_spelled = lexer.spelling.of(marker) == as_text(marker)
        if marker in calls.results and is_spelled and not state.call_starts:
            return True  # in ordinary tokens, a result's marker counts only after a call
        follows_word = marker in calls.inner_markers and _AFTER_WORD.search(line)
        if follows_word and (yield from lexer.next_character()) in ("", "\n"):
            return True
        if marker in self._openers:  # prose may write `<tool_call>...</tool_call>` as one word
            ends = (dots + end for dots in _ELLIPSES for end in calls.inner_markers)
            yield from lexer.accept(*ends)
            yield from calls.read_tag_end(lexer, lexer.text(lexer.offset - 1))
        elif marker in calls.results:  # the closer of a result is a control token
            closer = f"{CONTROLS[0]}/{as_text(marker)[1:]}"
            yield from lexer.accept(*(dots + closer for dots in _ELLIPSES))
        return (yield from quoting.stands_as_word(state.prose, lexer, state.tools))

    def _are_last_calls(self, state: ReadState, at: int, even_broken: bool) -> Step[bool]:
        """Whether calls run from `at` to the end of the turn. Nothing is read."""
        lexer, cursor = state.lexer, state.lexer.offset
        lexer.rewind(at)
        are_last = yield from self._try_last_calls(state)
        ends = (event for event in state.held_events or () if isinstance(event, CallEnd))
        # In code, an example that breaks off may have run over the calls that follow it.
        are_last &= even_broken or not any(end.problem for end in ends)
        are_last &= not quoting.closes_element(state.prose, lexer.text(at))
        state.discard()
        lexer.advance(max(0, cursor - lexer.offset))
        lexer.rewind(cursor)
        return are_last

    def _try_last_calls(self, state: ReadState) -> Step[bool]:
        """Read calls, and hold their events. True if the turn stops right after them."""
        lexer, are_last = state.lexer, False
        if lexer.offset < state.tried_until:
            return False
        with state.tentative_calls():
            while (yield from lexer.peek(*self._openers)):
                yield from self._calls.read_calls(state)
                yield from self._read_after_call(state)
                yield from lexer.take(SPACE)
            are_last = not lexer.unread
        return are_last

    def _read_other_than_calls(self, state: ReadState, marker: str, is_first: bool) -> Step[None]:
        """Read a think marker or the start of a result. If `is_first`, no answer has begun."""
        at = state.lexer.offset
        yield from state.lexer.accept(marker)
        state.leave_calls()
        if marker == self._end:
            state.drop_late_closer(at)
            if is_first:
                yield from state.enter(Position.ANSWER)
        elif marker == self._label:
            state.repair("missing_opener", at, meant=self._start, written="")
            yield from self._read_reasoning(state)
        elif marker == self._start:
            if not is_first:
                state.repair("reopened_reasoning", at)
            yield from self._read_label(state)
            yield from self._read_reasoning(state)
        else:
            yield from state.drop_invented_turn(at)

    def _read_calls(self, state: ReadState, marker: str) -> Step[bool]:
        """Read the calls at the cursor, or refuse the rest. False if text only began like one."""
        at, is_inner = state.lexer.offset, marker in self._calls.inner_markers
        if is_bare := not is_inner and marker not in self._calls.openers:
            state.hold()
        else:
            state.enter_calls()
        try:
            yield from self._calls.read_calls(state)
        except NoCall:
            if is_bare:
                return False
            state.discard()
            state.lexer.rewind(at)
            # An inner marker may be the real closer of the previous call, if that ended too early.
            reason = _OUTSIDE_CALLS if is_inner else "no call follows its opener"
            yield from refuse_rest(state, reason, with_previous=is_inner)
        else:
            state.confirm()
            yield from self._read_after_call(state)
        return True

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
