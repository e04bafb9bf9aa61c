"""The calls of DeepSeek V3.2, V4 and V4.1: DSML elements.

The versions differ in the name of the outer element and in a space before each name. Models mix
them up, so all are always read. Inside an invoke, `｜DSML｜` counts in ordinary tokens too, because
an engine's grammar may bind it as text.
"""

import re

from parsers.families.deepseek.markers import DSML
from parsers.markers import spell
from parsers.reading.lexer import SPACE, Lexer, Mode, Step
from parsers.reading.state import CallReader, NoCall, ReadState
from parsers.reading.tagged_arguments import Kind, Markup, Parameters, Tag, next_tag, peek_tag

_OPENING = (f"<{DSML}", spell(f"<{DSML}"))
_CLOSING = (f"</{DSML}", spell(f"</{DSML}"))
_INSIDE = re.compile(r"[^<>\n\ud800-\udfff]*")
_ELEMENT = re.compile(r"\s*(invoke|parameter|\w*calls?|tools?)\b(.*?)(/?)")
_ATTRIBUTE = re.compile(r"""(\w+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s"']+))""")
_KINDS = {"invoke": (Kind.CALL, Kind.CALL_END), "parameter": (Kind.PARAMETER, Kind.PARAMETER_END)}
_REST = Mode((*_OPENING, *_CLOSING), gap=True)


def _read_tag(lexer: Lexer) -> Step[Tag]:
    start = yield from lexer.accept(*_OPENING, *_CLOSING)
    return (yield from _finish_tag(lexer, start in _CLOSING)) if start else Tag(Kind.TEXT)


def _finish_tag(lexer: Lexer, closing: bool) -> Step[Tag]:
    """Read what follows `｜DSML｜` in a tag."""
    inside = yield from lexer.take(_INSIDE, 512)
    element = _ELEMENT.fullmatch("parameter" if closing and not inside else inside)
    if not element:
        return Tag(Kind.TEXT)
    if not (yield from lexer.accept(">")):
        # The end of the line serves as well, after a whole attribute or a closer's name.
        whole = bool(inside) if closing else inside.endswith('"') and inside.count('"') % 2 == 0
        if not whole or lexer.unread[:1] not in ("", "\n"):
            return Tag(Kind.TEXT)
    kind = _KINDS.get(element[1], (Kind.SECTION, Kind.SECTION_END))[closing]
    attributes = {key: "".join(value) for key, *value in _ATTRIBUTE.findall(element[2])}
    string = {"true": True, "false": False}.get(attributes.get("string", "").lower())
    if kind is Kind.PARAMETER and "name" not in attributes:
        return Tag(Kind.TEXT)
    return Tag(kind, attributes.get("name", ""), string, empty=bool(element[3]))


_DSML = Markup(_read_tag, (*_OPENING, *_CLOSING), padded=False)


class DsmlCalls:
    # The `<` merges into the text before it, so a grammar cannot always insist on it.
    openers = (f"<{DSML}", DSML)
    bare_openers = ()

    def read_call(self, state: ReadState, opener: str, start: int) -> Step[bool]:
        lexer = state.lexer
        tag = yield from _finish_tag(lexer, closing=False)
        if opener == DSML and tag.kind is Kind.CALL and not tag.name:
            raise NoCall  # the end of a stray `</｜DSML｜invoke>`
        in_section = tag.kind is Kind.SECTION or bool(state.call_starts)
        while tag.kind is Kind.SECTION:
            yield from lexer.take(SPACE)
            opens = yield from lexer.peek(_OPENING[0])
            tag = yield from next_tag(lexer, _DSML)
            if opens and tag.kind in (Kind.PARAMETER, Kind.TEXT):
                return (
                    yield from _abandon(CallReader(state, start))
                )  # its invoke is lost or broken
        if tag.kind is not Kind.CALL:
            raise NoCall
        if not in_section:
            if not tag.empty and (yield from peek_tag(lexer, _DSML)).kind in (Kind.TEXT, Kind.STOP):
                raise NoCall
            state.repair("missing_opener")

        call = CallReader(state, start)
        call.identify(tag.name)
        parameters = Parameters(call, _DSML)
        if (yield from parameters.read(tag)):
            call.finish(parameters.readable)
            return parameters.closed
        return (yield from _abandon(call))

    def read_trailer(self, state: ReadState) -> Step[bool]:
        if not (yield from state.lexer.accept(*_CLOSING)):
            return False
        return (yield from _finish_tag(state.lexer, closing=True)).kind is not Kind.TEXT


def _abandon(call: CallReader) -> Step[bool]:
    """End a broken call, and pass over what is left of its element."""
    lexer = call.lexer
    marker = yield from call.abandon(_REST)
    while marker:
        start = lexer.edge
        kind = (yield from _finish_tag(lexer, marker in _CLOSING)).kind
        if kind is Kind.CALL_END:
            return True
        if kind in (Kind.CALL, Kind.SECTION, Kind.SECTION_END):
            lexer.rewind(start)
            break
        marker = yield from lexer.scan(_REST)
    return False
