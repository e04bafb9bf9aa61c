"""Qwen's calls: JSON or XML between `<tool_call>` and `</tool_call>`.

Models that were taught one of the two sometimes write the other, so both are always read.
"""

import re
from dataclasses import dataclass

from parsers.events import Content
from parsers.families.qwen.markers import TOOL_CALL, TOOL_CALL_END
from parsers.reading.json_arguments import (
    FENCES,
    QUOTES,
    object_mode,
    read_arguments,
    read_string,
    skip_braces,
)
from parsers.reading.lexer import SPACE, Lexer, Mode, Step
from parsers.reading.state import CallReader, NoCall, ReadState
from parsers.reading.tagged_arguments import Kind, Markup, Parameters, Tag

_FUNCTION = "<function="
_TAGS = {
    _FUNCTION: Kind.CALL,
    "<parameter=": Kind.PARAMETER,
    "</parameter>": Kind.PARAMETER_END,
    "</function>": Kind.CALL_END,
    TOOL_CALL: Kind.SECTION,
    TOOL_CALL_END: Kind.SECTION_END,
}
_NAME = re.compile(r"[^<>\n\ud800-\udfff]*")
_PLACEHOLDER = re.compile(r"[\w.…]*")
_COMMA = re.compile(r"[\s,]*")
_OBJECT = object_mode(TOOL_CALL, TOOL_CALL_END)
_REST = Mode((TOOL_CALL, TOOL_CALL_END), gap=True)


def _read_tag(lexer: Lexer) -> Step[Tag]:
    kind = _TAGS.get((yield from lexer.accept(*_TAGS)) or "", Kind.TEXT)
    if kind not in (Kind.CALL, Kind.PARAMETER):
        return Tag(kind)
    return (yield from _finish_tag(lexer, kind))


def _finish_tag(lexer: Lexer, kind: Kind) -> Step[Tag]:
    """Read what follows the `=` in a tag."""
    name = yield from lexer.take(_NAME, 256)
    # A newline serves as well as the `>`, which models drop.
    if (yield from lexer.accept(">")) or (yield from lexer.peek("\n")):
        return Tag(kind, name.removesuffix("/").strip(" \"'"), empty=name.endswith("/"))
    return Tag(Kind.TEXT)


_XML = Markup(_read_tag, ("</parameter>", "<parameter=", "</function>", TOOL_CALL_END), padded=True)


@dataclass(frozen=True)
class QwenCalls:
    xml: bool
    openers = (TOOL_CALL,)

    @property
    def bare_openers(self) -> tuple[str, ...]:
        return (_FUNCTION,) if self.xml else ('\n{"name"',)

    def read_call(self, state: ReadState, opener: str, start: int) -> Step[bool]:
        lexer, bare = state.lexer, opener != TOOL_CALL
        if bare:
            lexer.rewind(start)
        yield from lexer.take(SPACE)
        while (yield from lexer.accept(TOOL_CALL)):
            state.repair("repeated_marker")
            yield from lexer.take(SPACE)
        if fenced := (yield from lexer.accept(*FENCES)):
            state.repair("code_fence")
            yield from lexer.take(SPACE)
        is_json = yield from _open_json(state)
        tag = None if is_json else (yield from _open_xml(state))
        if is_json == self.xml:
            state.repair("other_syntax")

        call = CallReader(state, start)
        whole, readable = yield from _read_xml(call, tag, bare) if tag else _read_json(call, bare)
        if not whole:
            return (yield from _abandon(call))

        if fenced:
            yield from lexer.accept("```")
        end = lexer.offset
        yield from lexer.take(SPACE)
        closed = bool((yield from lexer.accept(TOOL_CALL_END)))
        if not closed:
            # With neither marker, JSON is just JSON, and XML that prose follows is an example.
            last = not lexer.unread or (yield from lexer.peek(TOOL_CALL, _FUNCTION))
            if bare and (is_json or not last):
                raise NoCall
            lexer.rewind(end)
            state.repair("missing_closer")
        if bare:
            state.repair("missing_opener")
        call.finish(readable)
        return closed

    def read_trailer(self, state: ReadState) -> Step[bool]:
        return bool((yield from state.lexer.accept(TOOL_CALL_END, "</function>")))


def _open_json(state: ReadState) -> Step[bool]:
    """Read the brace that begins a call in JSON. False if the call is not JSON."""
    lexer = state.lexer
    if (yield from lexer.peek('"name"')):
        state.repair("unbalanced_braces")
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
    """Read the tag that begins a call in XML. It is `TEXT` if the call has lost that tag."""
    lexer = state.lexer
    if (yield from lexer.peek("<parameter=")):
        return Tag(Kind.TEXT)
    if not (opener := (yield from lexer.accept(_FUNCTION, _FUNCTION[1:]))):
        raise NoCall
    tag = yield from _finish_tag(lexer, Kind.CALL)
    if tag.kind is Kind.CALL and (yield from lexer.peek("`")):
        raise NoCall  # the end of a quotation
    if opener != _FUNCTION:
        state.repair("missing_opener")
    return tag


def _identify(call: CallReader, name: str, bare: bool) -> None:
    if bare:
        if name not in call.state.tools:
            raise NoCall
        call.state.in_calls = call.state.phase is Content
    call.identify(name)


def _abandon(call: CallReader) -> Step[bool]:
    marker = yield from call.abandon(_REST)
    if marker == TOOL_CALL:
        call.lexer.rewind(call.lexer.edge)
    return marker == TOOL_CALL_END


def _read_xml(call: CallReader, tag: Tag, bare: bool) -> Step[tuple[bool, bool]]:
    """Read a function element. Returns whether it is whole, and whether its values are readable."""
    if tag.kind is not Kind.CALL:
        return False, False
    _identify(call, tag.name, bare)
    parameters = Parameters(call, _XML)
    return (yield from parameters.read(tag)), parameters.readable


def _read_json(call: CallReader, bare: bool) -> Step[tuple[bool, bool]]:
    """Read the rest of `{"name": ..., "arguments": ...}`, whose members may come in any order."""
    lexer, has_arguments = call.lexer, False
    while True:
        yield from lexer.take(_COMMA)
        if not (quote := (yield from lexer.accept(*QUOTES))):
            break
        key = yield from read_string(lexer, quote)
        yield from lexer.take(SPACE)
        if not (yield from lexer.accept(":")):
            return False, False
        yield from lexer.take(SPACE)
        if key in ("arguments", "parameters") and not has_arguments:
            has_arguments = True
            if not (yield from read_arguments(call, _OBJECT)):
                return False, False
        elif key in ("name", "id", "type") and (quote := (yield from lexer.accept(*QUOTES))):
            value = yield from read_string(lexer, quote)
            if value is None or (key == "name" and call.name is not None):
                return False, False
            if key == "name":
                _identify(call, value, bare)
        else:
            return False, False

    braces = yield from skip_braces(lexer)
    if braces:
        # A brace that came too early leaves arguments outside the object.
        whole = not (yield from lexer.peek(",", "]", *QUOTES))
    else:
        at_end = not lexer.unread or (yield from lexer.peek(TOOL_CALL, TOOL_CALL_END))
        whole = has_arguments and bool(at_end) and call.has_arguments
    if whole and braces != 1:
        call.state.repair("unbalanced_braces")
    return whole, True
