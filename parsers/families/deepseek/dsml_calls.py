"""The calls of DeepSeek V3.2, V4 and V4.1: DSML elements.

The versions differ in the name of the outer element and in a space before each name. Models mix
them up, so all are always read.
"""

import re

from parsers.families.deepseek.calls import DeepSeekCalls
from parsers.families.deepseek.dsml_tags import CLOSING, INSIDE, MARKUP, OPENING, TAG_STARTS
from parsers.families.deepseek.markers import DSML
from parsers.reading.arguments.in_tags import Kind, Parameters, read_closers, read_next
from parsers.reading.call import CUT_HEADER, CallReader
from parsers.reading.lexer import SPACE, Lexer, Mode, Step
from parsers.reading.state import NoCall, ReadState

_REST = Mode(TAG_STARTS, trims=True)
_BARE_INVOKE = '<invoke name="'
_BARE_SECTIONS = ("<function_calls>", "<tool_calls>", "< calls>")
_SECTIONS = ("function_calls", "tool_calls", "calls")
_NAME = re.compile(r'[^"\n<]*')
_ELEMENTS = ("invoke", "parameter", "function", "tool", " invoke", " parameter", " calls")
# Pieces of a broken opener, at the end of the content before a call.
_BROKEN_OPENER = re.compile(r"(?:<[ \w]*|>|(?:tool|function|_c|alls|inv)[ \w]{0,8})\s*\Z")
_BEGUN_TAG = re.compile(r"< ?(?:tool|function|calls)\Z")


class DsmlCalls:
    # The `<` merges into the text before it, so a grammar cannot always insist on it.
    openers = (OPENING, DSML)
    bare_openers = (_BARE_INVOKE, *_BARE_SECTIONS)
    inner_markers = (CLOSING, *DeepSeekCalls.openers, *DeepSeekCalls.inner_markers)
    results = ("<function_results>", "<tool_result>", *DeepSeekCalls.results)

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        lexer, start = state.lexer, state.lexer.offset
        if bare_section := (yield from lexer.accept(*_BARE_SECTIONS)):
            state.repair("broken_tag", start, meant=OPENING + bare_section[1:])
        closers = yield from read_closers(lexer, MARKUP, Kind.SECTION, Kind.SECTION_END)
        # Models open a section with its closing tag. Any other closer here ends a call that was
        # missed.
        slashed = [tag.kind for tag in (*closers.tags, closers.next)] == [
            Kind.SECTION_END,
            Kind.CALL,
        ]
        has_closers = closers.count(Kind.PARAMETER_END, Kind.CALL_END, Kind.SECTION_END)
        if (has_closers or opener in self.inner_markers) and not slashed:
            if bare_section:
                lexer.rewind(start)  # only the bare tag is released as text
            raise NoCall
        tag, in_section = closers.next, bool(bare_section or closers.tags or state.call_starts)
        if opener in self.bare_openers and not tag.token:
            yield from lexer.take(SPACE)
            return (yield from _refuse_bare_call(state, start))
        if tag.kind is not Kind.CALL:
            if not (in_section and tag.token):
                raise NoCall
            # The invoke tag is missing or broken.
            return (yield from _abandon(CallReader(state, start)))
        state.enter_calls()
        closers.report_repairs(state, Kind.SECTION)
        read_next(lexer, closers)
        if not in_section:
            state.repair("missing_opener", start, start)
        if tag.repair:
            state.repair(tag.repair, tag.start, meant=tag.meant)

        call = CallReader(state, start)
        is_opened = bare_section or (closers.tags and closers.tags[0].name in _SECTIONS)
        broken_opener = _BROKEN_OPENER if not is_opened else _BEGUN_TAG if opener == DSML else None
        if broken_opener and broken_opener.search(state.prose.last_line):
            call.reject(CUT_HEADER)
        if bare_section:
            state.recognise_call()
        call.identify(tag.name, tag.start)
        parameters = Parameters(call, MARKUP)
        if (yield from parameters.read(tag)):
            call.finish()
            return parameters.closed
        return (yield from _abandon(call))

    def read_after_call(self, state: ReadState) -> Step[bool]:
        closers = yield from read_closers(state.lexer, MARKUP, Kind.SECTION_END)
        if closers.count(Kind.PARAMETER_END) and closers.count(Kind.CALL_END):
            return False
        closers.report_repairs(state, Kind.SECTION_END)
        return bool(closers.tags)

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        if marker == _BARE_INVOKE or (DSML in marker and (yield from lexer.peek(*_ELEMENTS))):
            yield from lexer.take(INSIDE, 512)
            yield from lexer.accept(">")


def _refuse_bare_call(state: ReadState, start: int) -> Step[bool]:
    """Refuse an invoke of a declared tool that lacks its `｜DSML｜` tokens."""
    lexer = state.lexer
    if not (yield from lexer.accept(_BARE_INVOKE)) or state.tentative:
        raise NoCall
    name_start = lexer.offset
    if (name := (yield from lexer.take(_NAME, 256))) not in state.tools:
        raise NoCall
    state.recognise_call()
    call = CallReader(state, start)
    call.identify(name, name_start)
    yield from call.abandon()
    return False


def _abandon(call: CallReader) -> Step[bool]:
    """End a broken call, and pass over what is left of its element."""
    lexer = call.lexer
    marker = yield from call.abandon(_REST)
    while marker:
        start = lexer.text_end
        lexer.rewind(lexer.start_of(marker))
        kind = (yield from MARKUP.read_tag(lexer)).kind
        if kind is Kind.CALL_END:
            return True
        if kind in (Kind.CALL, Kind.SECTION, Kind.SECTION_END):
            lexer.rewind(start)
            break
        marker = yield from lexer.scan(_REST)
    return False
