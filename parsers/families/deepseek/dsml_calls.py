"""The calls of DeepSeek V3.2, V4 and V4.1: DSML elements.

The versions differ in the name of the outer element and in a space before each name. Models mix
them up, so all are always read.
"""

import re

from parsers.families.deepseek.calls import DeepSeekCalls
from parsers.families.deepseek.dsml_tags import CLOSING, INSIDE, MARKUP, OPENING, TAG_STARTS
from parsers.families.deepseek.markers import DSML
from parsers.reading.call import CUT_HEADER, CallReader
from parsers.reading.lexer import SPACE, Lexer, Mode, Step
from parsers.reading.state import NoCall, ReadState
from parsers.reading.tagged_arguments import Parameters
from parsers.reading.tags import Kind, read_gap, read_next

_REST = Mode(TAG_STARTS, trims=True)
_BARE_INVOKE = '<invoke name="'
_BARE_SECTIONS = ("<function_calls>", "<tool_calls>", "< calls>")
_SECTIONS = ("function_calls", "tool_calls", "calls")
_NAME = re.compile(r'[^"\n<]*')
_ELEMENTS = ("invoke", "parameter", "function", "tool", " invoke", " parameter", " calls")
# Content that ends like this, before calls with no proper opener, holds what is left of that.
_REMAINS = re.compile(r"(?:<[ \w]*|>|(?:tool|function|_c|alls|inv)[ \w]{0,8})\s*\Z")
_BEGUN_TAG = re.compile(r"< ?(?:tool|function|calls)\Z")


class DsmlCalls:
    # The `<` merges into the text before it, so a grammar cannot always insist on it.
    openers = (OPENING, DSML)
    bare_openers = (_BARE_INVOKE, *_BARE_SECTIONS)
    strays = (CLOSING, *DeepSeekCalls.openers, *DeepSeekCalls.strays)
    results = ("<function_results>", "<tool_result>", *DeepSeekCalls.results)

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        lexer, start = state.lexer, state.lexer.offset
        if bare_section := (yield from lexer.accept(*_BARE_SECTIONS)):
            state.repair("broken_tag", start, meant=OPENING + bare_section[1:])
        gap = yield from read_gap(lexer, MARKUP, Kind.SECTION, Kind.SECTION_END)
        # A section may open with a slash. Any other closer ends a call that went unseen.
        slashed = [tag.kind for tag in (*gap.tags, gap.next)] == [Kind.SECTION_END, Kind.CALL]
        closers = gap.count(Kind.PARAMETER_END, Kind.CALL_END, Kind.SECTION_END)
        if (closers or opener in self.strays) and not slashed:
            if bare_section:
                lexer.rewind(start)  # so that the tokens after it do not go out with it as text
            raise NoCall
        tag, in_section = gap.next, bool(bare_section or gap.tags or state.call_starts)
        if opener in self.bare_openers and not tag.token:
            yield from lexer.take(SPACE)
            return (yield from _refuse_bare_call(state, start))
        if tag.kind is not Kind.CALL:
            if not (in_section and tag.token):
                raise NoCall
            return (yield from _abandon(CallReader(state, start)))  # its invoke is lost or broken
        state.enter_calls()
        gap.account(state, Kind.SECTION)
        read_next(lexer, gap)
        if not in_section:
            state.repair("missing_opener", start, start)
        if tag.slip:
            state.repair(tag.slip, tag.start, meant=tag.meant)

        call = CallReader(state, start)
        is_opened = bare_section or (gap.tags and gap.tags[0].name in _SECTIONS)
        remains = _REMAINS if not is_opened else _BEGUN_TAG if opener == DSML else None
        if remains and remains.search(state.prose.last_line):
            call.doubt(CUT_HEADER)
        if bare_section:
            state.recognise_call()
        call.identify(tag.name, tag.start)
        parameters = Parameters(call, MARKUP)
        if (yield from parameters.read(tag)):
            call.finish()
            return parameters.closed
        return (yield from _abandon(call))

    def read_trailer(self, state: ReadState) -> Step[bool]:
        gap = yield from read_gap(state.lexer, MARKUP, Kind.SECTION_END)
        if gap.count(Kind.PARAMETER_END) and gap.count(Kind.CALL_END):
            return False
        gap.account(state, Kind.SECTION_END)
        return bool(gap.tags)

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        if marker == _BARE_INVOKE or (DSML in marker and (yield from lexer.peek(*_ELEMENTS))):
            yield from lexer.take(INSIDE, 512)
            yield from lexer.accept(">")


def _refuse_bare_call(state: ReadState, start: int) -> Step[bool]:
    """An invoke of a declared tool that has lost its tokens is no answer, and no call either."""
    lexer = state.lexer
    if not (yield from lexer.accept(_BARE_INVOKE)) or state.on_trial:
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
        start = lexer.edge
        lexer.rewind(lexer.start_of(marker))
        kind = (yield from MARKUP.read_tag(lexer)).kind
        if kind is Kind.CALL_END:
            return True
        if kind in (Kind.CALL, Kind.SECTION, Kind.SECTION_END):
            lexer.rewind(start)
            break
        marker = yield from lexer.scan(_REST)
    return False
