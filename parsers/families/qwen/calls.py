"""Qwen's calls: JSON or XML between `<tool_call>` and `</tool_call>`.

Models that were taught one of the two sometimes write the other, so both are always read.
"""

import re
from dataclasses import dataclass

from parsers.families.qwen.markers import TOOL_CALL, TOOL_CALL_END, TOOL_RESPONSE
from parsers.families.qwen.tags import FUNCTION, XML
from parsers.markers import THINK, THINK_END
from parsers.reading.arguments.in_json import FENCES, QUOTES, object_mode
from parsers.reading.arguments.in_tags import Kind, Parameters, Tag, read_closers, read_next
from parsers.reading.call import CallReader
from parsers.reading.json_call import read_members
from parsers.reading.lexer import SPACE, Lexer, Mode, Step
from parsers.reading.state import NoCall, ReadState

_NAME_KEY = '{"name"'
_PLACEHOLDER = re.compile(r"[\w.…]*")
_OTHER_END = re.compile(r"</(?!function>|parameter>)[\w:]+>\Z")
_BOUNDS = (TOOL_CALL, TOOL_CALL_END)
_OBJECT = object_mode(*_BOUNDS)
_REST = Mode(_BOUNDS, trims=True)
_AFTER_CALL = (_NAME_KEY, TOOL_RESPONSE, THINK, THINK_END)


@dataclass(frozen=True)
class QwenCalls:
    xml: bool
    openers = (TOOL_CALL,)
    inner_markers = (TOOL_CALL_END,)
    results = (TOOL_RESPONSE,)

    @property
    def bare_openers(self) -> tuple[str, ...]:
        return (FUNCTION,) if self.xml else (f"\n{_NAME_KEY}",)

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        lexer, start = state.lexer, state.lexer.offset
        bare = not (yield from lexer.accept(TOOL_CALL, TOOL_CALL_END))
        in_sentence = bool(state.phase_prose.line.strip())
        yield from lexer.take(SPACE)
        if opener == TOOL_CALL_END:
            if state.call_starts or not (yield from lexer.peek(_NAME_KEY, FUNCTION)):
                raise NoCall
            state.repair("broken_tag", start, meant=TOOL_CALL)
        while (yield from lexer.accept(TOOL_CALL)):
            state.repair("repeated_marker", lexer.start_of(TOOL_CALL))
            yield from lexer.take(SPACE)
        if fenced := (yield from lexer.accept(*FENCES)):
            state.repair("code_fence", lexer.start_of(fenced))
            yield from lexer.take(SPACE)
        body = lexer.offset
        is_json = yield from _open_json(state)
        tag = None if is_json else (yield from _open_xml(state))
        if is_json == self.xml:
            state.repair("other_syntax", body, written="{" if is_json else None)

        call = CallReader(state, start)
        reading = _read_xml(call, tag, bare) if tag else read_members(call, _OBJECT, _BOUNDS, bare)
        if not (yield from reading):
            return (yield from _abandon(call, is_json))

        if fenced:
            yield from lexer.accept("```")
        closers = yield from read_closers(lexer, XML)
        closed = closers.next.kind is Kind.SECTION_END
        # With no opener and no closer, JSON is content, and XML amid prose may be an example.
        if bare and not closed:
            if is_json or in_sentence or _OTHER_END.search(lexer.text(start)[-40:]):
                raise NoCall
            if closers.next.kind is Kind.TEXT:
                return (yield from _abandon(call, is_json))
        if closers.next.kind is Kind.PARAMETER or not (yield from _may_follow(lexer, closers.next)):
            return (yield from _abandon(call, is_json))
        closers.report_repairs(state)
        if bare:
            state.repair("missing_opener", start, start, TOOL_CALL)
        if closed:
            read_next(lexer, closers)
            call.finish()
        else:
            call.finish_unclosed(TOOL_CALL_END)
        return closed

    def read_after_call(self, state: ReadState) -> Step[bool]:
        closers = yield from read_closers(state.lexer, XML, Kind.SECTION_END)
        if closers.count(Kind.PARAMETER_END) and closers.count(Kind.CALL_END):
            return False  # the call may have ended too early, inside a value
        closers.report_repairs(state)
        return bool(closers.tags)

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        if marker == FUNCTION:
            lexer.rewind(lexer.start_of(marker))
            yield from XML.read_tag(lexer)


def _may_follow(lexer: Lexer, tag: Tag) -> Step[bool]:
    """Whether the text after a call is clearly no part of it. Prose has to begin with a letter."""
    if tag.kind not in (Kind.TEXT, Kind.NAMESAKE):
        return True
    start = lexer.offset
    yield from lexer.take(SPACE)
    follows = (yield from lexer.peek(*_AFTER_CALL)) or (yield from lexer.next_character()).isalpha()
    lexer.rewind(start)
    return bool(follows)


def _open_json(state: ReadState) -> Step[bool]:
    """Read the brace that begins a call in JSON. False if the call is not JSON."""
    lexer = state.lexer
    if (yield from lexer.peek('"name"')):
        state.repair("unbalanced_braces", lexer.offset, meant="{")
        return True
    if not (yield from lexer.accept("{")):
        return False
    start = lexer.offset
    yield from lexer.take(SPACE)
    if (yield from lexer.take(_PLACEHOLDER, 32)) and not (yield from lexer.peek(":", "=", *QUOTES)):
        raise NoCall  # `{...}` and `{name, arguments}` are how prose shows a call
    lexer.rewind(start)
    return True


def _open_xml(state: ReadState) -> Step[Tag]:
    """Read the tag that begins a call in XML. If it is missing, return the unread parameter tag."""
    closers = yield from read_closers(state.lexer, XML)
    tag = closers.next
    if tag.kind is Kind.PARAMETER:
        return tag
    if tag.kind is not Kind.CALL:
        raise NoCall
    closers.report_repairs(state)
    read_next(state.lexer, closers)
    if tag.repair:
        state.repair(tag.repair, tag.start, meant=tag.meant)
    return tag


def _abandon(call: CallReader, is_json: bool) -> Step[bool]:
    if not is_json and call.name in call.state.tools:
        call.state.recognise_call()  # `<function=NAME>` with a declared name is always a call
    marker = yield from call.abandon(_REST)
    if marker == TOOL_CALL:
        call.lexer.rewind(call.lexer.text_end)
    return marker == TOOL_CALL_END


def _read_xml(call: CallReader, tag: Tag, bare: bool) -> Step[bool]:
    """Read a function element. False if it breaks off."""
    if tag.kind is not Kind.CALL:
        return False
    call.identify(tag.name, tag.start)
    if bare and call.name in call.state.tools:
        call.state.enter_calls()
    return (yield from Parameters(call, XML).read(tag))
