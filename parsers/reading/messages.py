"""Reads the formats in which the reasoning, the answer and the calls each have markup of their own.

    turn = (reasoning | preamble)* (answer | calls)

Between two texts stand *joints*, which close a message or name its speaker, and then the opener
that says what comes next. Joints carry no meaning, so one that is lost or doubled is repaired. Any
other markup that is not quoted takes the rest of the turn as a call that has failed.
"""

import re
from dataclasses import replace

from parsers.description import FormatDescription
from parsers.events import Content, Reasoning
from parsers.markers import CONTROLS
from parsers.position import Position
from parsers.reading.call import NO_CALL_TO_AWAIT, refuse, refuse_rest
from parsers.reading.calls import DescribedCalls
from parsers.reading.control import read_control
from parsers.reading.lexer import LONGEST_WORD, Lexer, Mode, Step
from parsers.reading.markup import MARKER, accept_markup, head, is_over, peek_markup, shortest
from parsers.reading.quoting import is_set_off, read_quotation
from parsers.reading.state import NoCall, Phase, ReadState

# `<|eom|>`, `<|start|>assistant` or `<|close|>think<|sep|>`
_JOINT = re.compile(r"\S(?:[^\ud800-\udfff]+[\ud800-\udfff]?)?")
# A header that begins in plain text, as Muse's ` to=NAME<|message|>` does.
_PLAIN_HEADER = re.compile(r"\s*([^{<\s\ud800-\udfff]+)\{name\}([\ud800-\udfff])")
_RECIPIENT = re.compile(r"[\w.-]*")
_OTHER_ROLES = ("user", "system", "developer", "tool")
_BETWEEN_SENTENCES = re.compile(r"(?:\A|[.:!?\u3002\uff1a\uff01\uff1f])\s*\Z")


class MessageReader:
    def __init__(self, format: FormatDescription) -> None:
        """The description has to be `marked`."""
        self._format, calls = format, format.calls
        self._after_reasoning = _JOINT.findall(format.reasoning.close.strip())
        self._after_preamble = _JOINT.findall(format.preamble.close.strip())
        after_answer = _JOINT.findall(format.answer.close.strip())
        self._joints = [*dict.fromkeys(self._after_reasoning + self._after_preamble + after_answer)]
        # Kimi K3 closes an answer before its calls, even an empty one.
        self._before_calls = [each for each in after_answer if calls.open.startswith(each)]
        opener = calls.open.removeprefix("".join(self._before_calls))
        self._calls = DescribedCalls(replace(calls, open=opener))
        speakers = (each[0] for each in self._joints if each[1:] == "assistant")
        self._other_speakers = [start + role for start in speakers for role in _OTHER_ROLES]

        header = _PLAIN_HEADER.match(calls.open + calls.call)
        self._header_starts = (f" {header[1]}", f"\n{header[1]}") if header else ()
        self._header_end = header[2] if header else ""
        markers = MARKER.findall("".join(format.literals()))
        ends = [*map(head, self._joints), *markers, *CONTROLS, *self._header_starts]
        self._plain_text = Mode(shortest(ends), trims=True)
        self._text = Mode(
            shortest([*ends, *self._calls.openers, *self._calls.inner_markers]), trims=True
        )

    def __call__(self, state: ReadState) -> Step[None]:
        phase = state.phase if state.position is not Position.START else None
        try:
            phase = phase or (yield from self._read_markup(state, None))
            while phase and (yield from self._read_text(state, phase)):
                phase = yield from self._read_markup(state, phase)
        except NoCall:
            yield from refuse_rest(state, "its markup is not the format's")
        if not state.reads_calls or state.over:
            return
        if state.stop == self._format.awaits and state.stop and not state.call_starts:
            refuse(state, NO_CALL_TO_AWAIT)
        else:
            self._calls.check_content(state)

    def _read_text(self, state: ReadState, phase: Phase) -> Step[bool]:
        """Read up to markup that is not quoted. False if the turn ends first."""
        lexer = state.lexer
        state.begin_text(phase)
        relay = state.relay_answer if phase is Content else state.relay
        mode = self._text if phase is Content and state.reads_calls else self._plain_text
        while not state.over and (marker := (yield from relay(mode))):
            start, at = lexer.text_end, lexer.start_of(marker)
            if marker in CONTROLS:
                lexer.rewind(at)
                yield from read_control(state, start)
                continue
            if marker in self._header_starts:
                past_marker = lexer.offset
                yield from lexer.take(_RECIPIENT, LONGEST_WORD)
                if not (yield from lexer.accept(self._header_end)):
                    lexer.rewind(past_marker)
                    state.release_as_text(start)
                    continue
            # A quotation mark may stand before the space that a header begins with.
            state.phase_prose.catch_up(lexer.text(start, at + marker.startswith("\n")))
            if not (yield from self._is_quoted(state)):
                lexer.rewind(at + marker[0].isspace())
                state.phase_prose.catch_up(lexer.text(start))
                return True
            state.release_as_text(start)
        return False

    def _is_quoted(self, state: ReadState) -> Step[bool]:
        if state.phase is Content:
            return (yield from read_quotation(state.prose, state.lexer))
        return (yield from state.is_closer_quoted(self._format.reasoning.close.strip()))

    def _read_markup(self, state: ReadState, after: Phase | None) -> Step[Phase | None]:
        """Read on from a text, or from the start. Returns the kind of the next text, if any."""
        lexer, format, start = state.lexer, self._format, state.lexer.offset
        is_example = is_set_off(state.phase_prose)
        in_sentence = not _BETWEEN_SENTENCES.search(state.phase_prose.line)
        state.begin_markup()
        if after is Content:
            state.prose.interrupt()
            if (yield from _stops_within(lexer, format.answer.close)):
                return None
        due = {Reasoning: self._after_reasoning, Content: self._after_preamble, None: []}[after]
        joints = yield from self._read_joints(state, after)
        if (joints or not in_sentence) and (yield from self._read_invented_turn(state)):
            return None
        if (yield from _stops_within(lexer, "".join(due[len(joints) :]))):
            if after is Content:
                raise NoCall  # the model has announced a further message
            return None
        if after is Content and in_sentence and due and joints[:1] != due[:1]:
            raise NoCall  # the answer may end in what is left of its closer
        # With no joint before it, a lone marker may be a mention, and a call may be an example.
        if due and not joints and (is_example or not (yield from self._peek_header(lexer))):
            raise NoCall
        end, phase = lexer.offset, (yield from self._read_opener(state, after, joints))
        if joints != (due := due + self._before_calls * (phase is None)):
            kind = "repeated_marker" if len(joints) > len(due) else "missing_closer"
            state.repair(kind, start, end, "".join(due))
        if phase is None:
            yield from self._read_calls(state)
        return phase

    def _read_joints(self, state: ReadState, after: Phase | None) -> Step[list[str]]:
        joints: list[str] = []
        while True:
            if self._may_begin_text(after, joints):
                state.begin_text(Content)
                if MARKER.match((yield from state.lexer.next_character())):
                    state.begin_markup()
            for joint in self._joints:
                if (yield from accept_markup(state.lexer, joint)):
                    break
            else:
                return joints
            joints.append(joint)
            state.begin_markup()
            ends_reasoning = after is Reasoning and joint == self._after_reasoning[-1]
            if ends_reasoning or self._may_begin_text(after, joints):
                yield from state.enter(Position.ANSWER)
                state.begin_markup()

    def _may_begin_text(self, after: Phase | None, joints: list[str]) -> bool:
        """Whether an answer that has no opener of its own may come after these joints."""
        if self._format.answer.open or after is Content:
            return False
        return joints[-1] in self._after_reasoning if joints else after is None

    def _peek_header(self, lexer: Lexer) -> Step[bool]:
        openers = (self._calls.opener, self._format.answer.open)
        return (yield from peek_markup(lexer, *(each for each in openers if len(each) > 1)))

    def _read_opener(
        self, state: ReadState, after: Phase | None, joints: list[str]
    ) -> Step[Phase | None]:
        """Read the opener of a text, and return that text's kind. None if calls have to follow."""
        lexer, format = state.lexer, self._format
        if (yield from accept_markup(lexer, format.reasoning.open)):
            state.thoughts.interrupt()
            yield from state.enter(Position.REASONING)
            return Reasoning
        for opener in filter(None, (format.answer.open, format.preamble.open)):
            if (yield from accept_markup(lexer, opener)):
                yield from state.enter(Position.BLANK_FINAL)
                return Content
        if not self._may_begin_text(after, joints):
            return None
        return None if (yield from peek_markup(lexer, self._calls.opener)) else Content

    def _read_calls(self, state: ReadState) -> Step[None]:
        state.begin_markup()
        state.enter_calls()
        yield from self._calls.read_calls(state)
        if not (yield from is_over(state.lexer)):
            yield from self._read_joints(state, Content)
            if not (yield from self._read_invented_turn(state)):
                raise NoCall

    def _read_invented_turn(self, state: ReadState) -> Step[bool]:
        """Whether another speaker's message begins here. If so, the turn is over."""
        lexer, at = state.lexer, state.lexer.offset
        if (yield from lexer.accept(*self._other_speakers)):
            yield from state.drop_invented_turn(at)
        elif (yield from lexer.peek(*CONTROLS)):
            state.begin_text(Content)
            yield from read_control(state, at)
        return state.over


def _stops_within(lexer: Lexer, literal: str) -> Step[bool]:
    """Whether the rest of the turn is this markup, or a start of it. If so, it is read."""
    start = lexer.offset
    for character in literal.strip():
        if not (yield from lexer.accept(character)):
            break
    if (yield from is_over(lexer)):
        return True
    lexer.rewind(start)
    return False
