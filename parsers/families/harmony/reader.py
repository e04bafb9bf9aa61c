"""Reads Harmony, the format of gpt-oss.

    turn    = message (<|end|> <|start|> message)*
    message = header <|message|> body

gpt-oss makes most of its format errors in headers, so a header's words are read in any order. A
recipient makes a call on any channel, and the last channel named wins. If a header turns into
prose, that is the start of the body. Only those few words are read again, so cost is linear.
"""

import re
from dataclasses import dataclass, field

from parsers.events import Content, Reasoning
from parsers.families.harmony.markers import CHANNEL, CONSTRAIN, END, MESSAGE, START
from parsers.markers import CONTROLS, as_text
from parsers.position import Position
from parsers.reading.arguments.in_json import OBJECT, read_arguments, skip_braces
from parsers.reading.call import NO_CALL_TO_AWAIT, CallReader, refuse, refuse_rest
from parsers.reading.control import read_control
from parsers.reading.json_call import read_bare_call
from parsers.reading.lexer import LONGEST_WORD, SPACE, Mode, Step
from parsers.reading.lookalikes import refuse_calls_in_content
from parsers.reading.quoting import (
    is_set_off,
    leaves_quotation_open,
    read_quotation,
    stands_as_word,
)
from parsers.reading.state import ReadState

_HEADER_MARKERS = (MESSAGE, CHANNEL, CONSTRAIN, START)
_CHANNELS = ("analysis", "commentary", "final")
_CHANNEL_AT = {
    Position.REASONING: "analysis",
    Position.PREAMBLE: "commentary",
    Position.BLANK_FINAL: "final",
}
_OTHER_AUTHORS = ("user", "system", "developer")
_CALL = "<|call|>"
_TYPES = ("json", "code")
_HEADER_WORDS = ("assistant", *_TYPES, *_OTHER_AUTHORS)
_BOUNDS = (END, START, CHANNEL)
_BODY = Mode(_BOUNDS)
_CONTENT = Mode((*_BOUNDS, CONSTRAIN, MESSAGE))
_TEXT, _TEXT_WITH_TOOLS = _BODY.with_markers(*CONTROLS), _CONTENT.with_markers(*CONTROLS)
_BETWEEN = Mode(_HEADER_MARKERS)
_HEADER_START = re.compile(r"\b(?:to=\S+(?: +\w+)?|analysis|final)\s*\Z")
_HEADER_GOES_ON = {
    START: ("assistant", " assistant", START, CHANNEL, *_OTHER_AUTHORS, "functions."),
    CHANNEL: ("analysis", "comment", "final"),
}
_OBJECT = OBJECT.with_markers(*_BOUNDS)
_OBJECT_STARTS = ('{"', '{ "', "{\n", "{}")
_WORD = re.compile(r"[^\s{\ud800-\udfff]*")
_LONGEST_UNKNOWN = 32  # of a word in a header that may yet prove to be prose

# The spellings of the format guide, the makers' library and the template. Others count as repairs.
_WELL_FORMED = re.compile(
    rf"(?:{START}assistant)?(?:{CHANNEL}(?:analysis|commentary|final(?: ?{CONSTRAIN}\w+)?)"
    rf"|(?: to=functions\.[^\s{CHANNEL}]+{CHANNEL}commentary"
    rf"|{CHANNEL}commentary to=functions\.[^\s{CHANNEL}]+)(?: ?{CONSTRAIN}json| json)?){MESSAGE}"
)


@dataclass(slots=True)
class _Header:
    start: int
    channel: str = ""
    recipients: list[str] = field(default_factory=list)
    author: str = "assistant"
    tool: str | None = None  # the name of the tool that the message calls
    whole: bool = False  # the header ends in `<|message|>`
    is_cut_short: bool = False  # the turn stops inside the header

    def note(self, word: str, state: ReadState) -> None:
        if word in _CHANNELS:
            self.channel = word
        elif word in _OTHER_AUTHORS and not self.channel:
            self.author = word
        elif word.startswith("functions.") or (
            # On the final channel, a bare word names the answer's format.
            word in state.tools and word not in _HEADER_WORDS and self.channel != "final"
        ):
            self.address(word)

    def address(self, recipient: str) -> None:
        self.recipients.append(recipient)
        if recipient not in ("", "assistant", "user", "all"):
            self.tool = recipient.removeprefix("functions.")

    @property
    def position(self) -> Position:
        """Where the header leaves the turn, if it calls no tool."""
        if self.channel.startswith("analy"):
            return Position.REASONING
        return Position.PREAMBLE if self.channel.startswith("comment") else Position.BLANK_FINAL

    def meant(self) -> str:
        """The header's channel and recipient, as the format spells them."""
        if self.is_invented():
            return ""
        if self.tool is not None:
            return f"{CHANNEL}commentary to=functions.{self.tool}{MESSAGE}"
        return CHANNEL + _CHANNEL_AT[self.position] + MESSAGE

    def is_invented(self) -> bool:
        """Whether the model is speaking for someone else: a tool's result, or the user."""
        is_result = self.recipients[1:] == ["assistant"] and self.author.startswith("functions.")
        return is_result or self.author in _OTHER_AUTHORS


def read_harmony(state: ReadState) -> Step[None]:
    lexer = state.lexer
    if state.position is not Position.START:  # the prompt has opened a message
        opened = Position.REASONING if state.phase is Reasoning else Position.BLANK_FINAL
        yield from _read_text(state, opened)
        state.prose.interrupt()
        yield from _read_between(state)
    state.begin_markup()
    header = None
    has_answered = state.position is Position.CONTENT
    while (yield from lexer.next_character()):
        header = yield from _read_header(state)
        has_answered |= header.channel == "final" and header.tool is None
        if header.is_invented():
            yield from state.drop_invented_turn(header.start)
        elif header.tool is not None:
            yield from _read_call(state, header, header.tool)
        else:
            state.leave_calls()
            yield from _read_message(state, header)
        state.prose.interrupt()
        yield from _read_between(state)
    if not state.reads_calls or state.over:
        return
    announces = bool(state.prose.text().strip()) and not has_answered and not state.call_starts
    if announces and state.stop == _CALL:
        refuse(state, NO_CALL_TO_AWAIT)
    elif header and header.is_cut_short and (announces or header.position is Position.PREAMBLE):
        refuse(state, "the turn stops in the middle of a header")
    else:
        refuse_calls_in_content(state)


def _read_between(state: ReadState) -> Step[None]:
    """Pass over what follows a message, up to the next header."""
    lexer = state.lexer
    start = lexer.offset
    state.begin_markup()
    marker = yield from lexer.scan(_BETWEEN)
    between = lexer.text(start, lexer.text_end)
    words = between.replace(END, " ").split()
    if marker:
        # With no start marker, the last few words may be the first of the header.
        tail = between[-LONGEST_WORD:] if marker != START else ""
        found = _HEADER_START.search(tail)
        lexer.rewind(lexer.text_end - (len(found[0]) if found else 0))
    elif words and words != ["assistant"] and state.position is Position.REASONING:
        # No header came, so this was the answer.
        state.repair("missing_header", start, start)
        lexer.rewind(start + len(between) - len(between.lstrip(END)))
        state.settle(Position.BLANK_FINAL)
        yield from _read_text(state, Position.BLANK_FINAL)
        yield from _read_between(state)
        return
    if between:
        state.repair("stray_text", start, start + len(between))


def _read_header(state: ReadState) -> Step[_Header]:
    lexer = state.lexer
    header = _Header(lexer.offset)
    marker: str | None = None
    while marker != MESSAGE:
        if marker == START and (yield from lexer.accept("assistant")):
            state.settle(
                Position.ANSWER if state.position is not Position.START else Position.START
            )
        elif marker in (CHANNEL, CONSTRAIN) and (yield from _read_label(state, header, marker)):
            marker = None  # the marker has its label, so later words are not that
        marker = yield from _read_words(state, header, marker)
        if marker is None:
            break
    text = lexer.text(header.start)
    if not _WELL_FORMED.fullmatch(text) or text.startswith(START) != bool(header.start):
        kind = "broken_header" if lexer.offset > header.start else "missing_header"
        state.repair(kind, header.start, meant=header.meant())
    header.whole = marker == MESSAGE
    if text and not header.whole and header.tool is None and lexer.ended:
        rest = lexer.unread.strip()
        # In a commentary header with no message, the words are pieces of a broken recipient.
        begun = ("to=",) if header.channel == "final" else ("to=", "assistant", *_CHANNELS)
        is_half = any(word.startswith(rest) for word in begun)
        header.is_cut_short = is_half or header.position is Position.PREAMBLE
        header.channel = header.channel or rest * is_half
        lexer.advance(len(lexer.unread) * header.is_cut_short)
    return header


def _read_label(state: ReadState, header: _Header, marker: str) -> Step[bool]:
    """Read the word that belongs to a channel or constrain marker. False if there is none."""
    lexer = state.lexer
    yield from lexer.take(SPACE)
    word = yield from lexer.accept(*_CHANNELS, "json")
    # On the final channel, any other word may be the first of the answer.
    is_type = not word and marker == CONSTRAIN and header.channel != "final"
    if is_type and not (yield from lexer.peek("to=")):
        word = yield from lexer.take(_WORD, LONGEST_WORD)
    header.note(word or "", state)
    return bool(word)


def _read_words(state: ReadState, header: _Header, after: str | None) -> Step[str | None]:
    """Read words and the next header marker. None if the body begins with no marker."""
    lexer = state.lexer
    prose = lexer.offset  # where the body starts, if these words turn out to be prose
    words: list[str] = []
    while True:
        yield from lexer.take(SPACE)
        if marker := (yield from lexer.accept(*_HEADER_MARKERS)):
            state.begin_markup()
            if after == CHANNEL and words:
                # A misspelt channel, since `_read_label` takes the right ones.
                header.channel = words[0].lower()
            for word in words:
                header.note(word, state)
            return marker
        if prefix := (yield from lexer.accept("to=")) or (yield from lexer.peek("functions.")):
            state.begin_markup()
            was_in_calls = state.in_calls
            state.enter_calls()
            recipient = yield from lexer.take(_WORD, LONGEST_WORD)
            if prefix != "to=" and after == START and not header.recipients:
                header.author = recipient
            header.address(recipient)
            if not was_in_calls and header.tool is None:
                state.leave_calls()
            prose = lexer.offset
            continue
        # Before any channel, one unknown word is ignored. More than that is an answer.
        if len(words) > (3 if header.channel or header.recipients or after == CHANNEL else 0):
            break
        if header.start == prose == 0:
            state.begin_text(Content)
        word = yield from lexer.take(_WORD, _LONGEST_UNKNOWN)
        if not word:
            break
        is_type = (word == "json" and header.channel) or (word in _TYPES and header.recipients)
        if is_type and not words:
            prose = lexer.offset
        else:
            words.append(word)
    if header.tool is None or not lexer.unread.startswith("{"):
        lexer.rewind(prose)
        if prose > header.start:
            yield from lexer.take(SPACE)
    return None


def _read_message(state: ReadState, header: _Header) -> Step[None]:
    lexer, position = state.lexer, header.position
    state.settle(position)
    while (yield from lexer.accept(MESSAGE)):
        state.repair("repeated_marker", lexer.start_of(MESSAGE))
        state.settle(position)
    if position is Position.PREAMBLE and state.tools and (yield from lexer.peek(*_OBJECT_STARTS)):
        # Only the stop token can tell JSON for the user from a call that lost its recipient.
        start = lexer.offset
        state.begin_text(Content)
        if not (yield from lexer.scan(_BODY)) and state.stop == _CALL:
            call = CallReader(state, header.start)
            call.write(as_text(lexer.text(start)))
            call.finish()
            return
        lexer.rewind(start)
    if position is Position.BLANK_FINAL and state.reads_bare_calls:
        start = lexer.offset
        state.begin_text(Content)
        yield from lexer.take(SPACE)
        if (yield from read_bare_call(state, END)):
            return
        lexer.rewind(start)
    yield from _read_text(state, position)


def _read_text(state: ReadState, position: Position) -> Step[None]:
    """Read a body and its end marker."""
    lexer = state.lexer
    phase = Reasoning if position is Position.REASONING else Content
    state.begin_text(phase)
    relay = state.relay_answer if position is Position.BLANK_FINAL else state.relay
    mode = _TEXT_WITH_TOOLS if phase is Content and state.reads_calls else _TEXT
    while marker := (yield from relay(mode)):
        start, prose = lexer.text_end, state.phase_prose
        lexer.rewind(start)
        if marker in CONTROLS:
            yield from read_control(state, start)
            continue
        if marker == END and position is not Position.BLANK_FINAL:
            if (yield from state.read_closer(END, start)):
                state.thoughts.interrupt()
                return
            continue
        prose.catch_up()
        may_be_quoted = state.reads_calls and leaves_quotation_open(prose)
        yield from lexer.accept(marker)
        if (yield from read_quotation(prose, lexer)):
            state.release_as_text(start)
            continue
        if phase is Content and (yield from _is_shown(state, marker)):
            state.say(start)
            continue
        if marker == END:
            return
        state.begin_markup()
        if (yield from lexer.peek(*_HEADER_GOES_ON.get(marker, ()))):
            if may_be_quoted:  # a quoted call's own stop token keeps the quotation from closing
                refuse(state, "a header stands in code or a quotation that is left open", start)
            state.repair("missing_closer", start, start, END)
            lexer.rewind(start)
            return
        state.begin_text(phase)
        if mode is _TEXT_WITH_TOOLS and not (yield from stands_as_word(prose, lexer, state.tools)):
            yield from refuse_rest(state, "a marker of a header stands in the answer", start)
            return
        state.say(start)


def _is_shown(state: ReadState, marker: str) -> Step[bool]:
    """Whether the marker that was just read is text: in an example, or `<|end|>` in a sentence."""
    lexer, prose = state.lexer, state.prose
    if marker == START and (yield from lexer.peek(*_OTHER_AUTHORS, "functions.")):
        return False
    if marker != END:
        prose.in_example = is_set_off(prose) and bool(prose.last_line)
        return prose.in_example
    if prose.in_example:
        return (yield from lexer.next_character()) not in ("", START)
    return prose.line.endswith(" ") and (yield from stands_as_word(prose, lexer, ()))


def _read_call(state: ReadState, header: _Header, name: str) -> Step[None]:
    lexer = state.lexer
    state.enter_calls()
    call = CallReader(state, header.start)
    call.identify(name, header.start)
    if '":' in lexer.text(header.start):
        call.reject("its header has run into its arguments")
    if len({state.tool_meant(each) for each in header.recipients} - {None}) > 1:
        call.reject("its header names two tools")
    while (yield from lexer.accept(MESSAGE)):
        state.repair("repeated_marker", lexer.start_of(MESSAGE))
    whole = header.whole and call.tool.takes_text and (yield from _read_raw_input(call))
    if whole or (yield from read_arguments(call, _OBJECT)):
        end = lexer.offset
        if (yield from skip_braces(lexer)):
            state.repair("unbalanced_braces", end)
        if not lexer.unread or (yield from lexer.accept(END)) or (yield from lexer.peek(*_BOUNDS)):
            # JSON shows where it ends. Raw text, or none at all, may have been cut short.
            has_json = bool(call.pieces) and not whole
            if not has_json and ((yield from lexer.next_character()) or state.stop != _CALL):
                call.reject("it has no JSON, and does not end as a call does")
            if not (has_json or header.whole):
                call.reject("the turn stops in the middle of its header")
            call.finish()
            return
    if (yield from call.abandon(_BODY)) != END:
        lexer.rewind(lexer.text_end)


def _read_raw_input(call: CallReader) -> Step[bool]:
    """Read raw text in place of the arguments, up to a marker. False if there is none."""
    lexer, start = call.lexer, call.lexer.offset
    yield from lexer.take(SPACE)
    if not (yield from lexer.peek("{", '"', "```json", "```JSON")):
        yield from lexer.scan(_CONTENT)
        if call.write_text(as_text(lexer.text(start, lexer.text_end)), start, lexer.text_end):
            lexer.rewind(lexer.text_end)
            return True
    lexer.rewind(start)
    return False
