"""The tags of DSML, each of which has the `｜DSML｜` token.

Inside an invoke, `｜DSML｜` counts in ordinary tokens too, because an engine's grammar may let the
model spell it so.
"""

import re

from parsers.families.deepseek.markers import DSML
from parsers.markers import as_text
from parsers.reading.arguments.in_tags import Kind, Markup, Tag
from parsers.reading.lexer import Lexer, Step
from parsers.schemas.tool import ToolSchema

OPENING, CLOSING = f"<{DSML}", f"</{DSML}"
TAG_STARTS = (OPENING, CLOSING, DSML, as_text(OPENING), as_text(CLOSING))
INSIDE = re.compile(r"[^<>\n\ud800-\udfff]*")

_WORD = re.compile(r"\w*")
_ELEMENT = re.compile(
    r"""\s*(invoke|parameter)((?:\s+\w+\s*=\s*(?:"[^"=]*"|'[^'=]*'|[^\s"'=/]+))+)\s*(/?)"""
)
_ATTRIBUTE = re.compile(r"""(\w+)\s*=\s*["']?((?<=["'])[^"']*|[^\s"']+)""")
_FLAGS = {"true": True, "false": False}
_SECTION = re.compile(r"\w*calls?|tools?")
# The markup between two values, whole but for its two `｜DSML｜` tokens.
_BETWEEN_VALUES = re.compile(
    r'</ ?parameter>\n< ?parameter name="([^"\n]*)" string="(?:true|false)">'
)


def _read_tag(lexer: Lexer) -> Step[Tag]:
    bracket = yield from lexer.accept(*TAG_STARTS)
    if not bracket:
        return (yield from _read_other_end(lexer))
    inside = yield from lexer.take(INSIDE, 512)
    ended = bool((yield from lexer.accept(">")))
    tag = _named(inside) if '"' in inside or "=" in inside else _nameless(bracket, inside.strip())
    tag.token = DSML in bracket
    # After a whole attribute, the end of the line serves as well as the `>`.
    whole = ended or (inside.endswith('"') and lexer.unread.startswith("\n"))
    if tag.kind in (Kind.CALL, Kind.PARAMETER) and ("/" in bracket or not whole):
        tag.kind = Kind.TEXT
    if not ended or bracket == DSML:
        tag.repair = "broken_tag"
    if tag.repair and not tag.token:
        tag.kind = Kind.TEXT
    if tag.repair:
        tag.meant = _spelled(tag, space=" " * inside.startswith(" "))
    return tag


def _spelled(tag: Tag, space: str) -> str:
    flag = "" if tag.string is None else f' string="{str(tag.string).lower()}"'
    return {
        Kind.SECTION: f"{OPENING}{space}{tag.name}>",
        Kind.CALL: f'{OPENING}{space}invoke name="{tag.name}">',
        Kind.PARAMETER: f'{OPENING}{space}parameter name="{tag.name}"{flag}>',
        Kind.PARAMETER_END: f"{CLOSING}{space}parameter>",
        Kind.CALL_END: f"{CLOSING}{space}invoke>",
        Kind.SECTION_END: f"{CLOSING}{space}{tag.name}>",
    }.get(tag.kind, "")


def _named(inside: str) -> Tag:
    if element := _ELEMENT.fullmatch(inside):
        attributes = dict(_ATTRIBUTE.findall(element[2]))
        flag = attributes.get("string", "").lower()
        kind = Kind.CALL if element[1] == "invoke" else Kind.PARAMETER
        is_whole = attributes.keys() == ({"name", "string"} if flag in _FLAGS else {"name"})
        if is_whole and (kind is Kind.CALL or not element[3]):
            return Tag(kind, attributes["name"], _FLAGS.get(flag), empty=bool(element[3]))
    return Tag(Kind.TEXT)


def _nameless(bracket: str, word: str) -> Tag:
    is_section = bool(_SECTION.fullmatch(word))
    if bracket in (OPENING, as_text(OPENING)) or (bracket == DSML and is_section):
        return Tag(Kind.SECTION if is_section else Kind.TEXT, word)
    if bracket == DSML:
        return Tag(Kind.TEXT)  # the missing `<` or `</` may be in the value before it
    if word in ("parameter", ""):
        return Tag(Kind.PARAMETER_END, repair="" if word else "broken_tag")
    return Tag(
        Kind.CALL_END if word == "invoke" else Kind.SECTION_END if is_section else Kind.TEXT, word
    )


def _read_other_end(lexer: Lexer) -> Step[Tag]:
    if (yield from lexer.accept("</")):
        name = yield from lexer.take(_WORD, 32)
        if name and name != "think" and (yield from lexer.accept(">")):
            return Tag(Kind.OTHER_END)
    return Tag(Kind.TEXT)


def _has_broken_tags(text: str, tool: ToolSchema) -> bool:
    return any(not tool.is_undeclared(key) for key in _BETWEEN_VALUES.findall(text))


MARKUP = Markup(
    _read_tag, TAG_STARTS, padded=False, has_broken_tags=_has_broken_tags, token=as_text(DSML)
)
