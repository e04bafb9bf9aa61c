"""The tags of DSML. Each has the `｜DSML｜` token, and only its attributes carry anything.

Inside an invoke, `｜DSML｜` counts in ordinary tokens too, because an engine's grammar may bind it
as text.
"""

import re

from parsers.families.deepseek.markers import DSML
from parsers.markers import spell
from parsers.reading.lexer import Lexer, Step
from parsers.reading.tags import Kind, Markup, Tag
from parsers.tool_schema import ToolSchema

OPENING, CLOSING = f"<{DSML}", f"</{DSML}"
TAG_STARTS = (OPENING, CLOSING, DSML, spell(OPENING), spell(CLOSING))
INSIDE = re.compile(r"[^<>\n\ud800-\udfff]*")

_WORD = re.compile(r"\w*")
_ELEMENT = re.compile(
    r"""\s*(invoke|parameter)((?:\s+\w+\s*=\s*(?:"[^"=]*"|'[^'=]*'|[^\s"'=/]+))+)\s*(/?)"""
)
_ATTRIBUTE = re.compile(r"""(\w+)\s*=\s*["']?((?<=["'])[^"']*|[^\s"']+)""")
_FLAGS = {"true": True, "false": False}
# The words and signs around them may slip, so long as the name and the flag are whole.
_SLIPPED = re.compile(r'[\w ]*(?:=")+([^"=]+)"(?:[ a-z="]*?(true|false)")?')
_SECTION = re.compile(r"\w*calls?|tools?")
# The words of the tags, in the parts that the vocabulary has for them.
_PARTS = ("inv", "oke", "parameter", "function", "tool", "calls", "_calls", "_c", "alls")
_WORD_PARTS = re.compile(f"(?: |{'|'.join(_PARTS)})*")
# From one string to the next with both tokens lost, and so with all else whole.
_SEAM = re.compile(r'</ ?parameter>\n< ?parameter name="([^"\n]*)" string="(?:true|false)">')


def _read_tag(lexer: Lexer) -> Step[Tag]:
    bracket = yield from lexer.accept(*TAG_STARTS)
    if not bracket:
        return (yield from _read_debris(lexer))
    inside = yield from lexer.take(INSIDE, 512)
    ended = bool((yield from lexer.accept(">")))
    tag = _named(inside) if '"' in inside or "=" in inside else _nameless(bracket, inside.strip())
    tag.token = DSML in bracket
    # After a whole attribute, the end of the line serves as well as the `>`.
    whole = ended or (inside.endswith('"') and lexer.unread.startswith("\n"))
    if tag.kind in (Kind.CALL, Kind.PARAMETER) and ("/" in bracket or not whole):
        tag.kind = Kind.TEXT
    if not ended or bracket == DSML:
        tag.slip = "broken_tag"
    if tag.slip and not tag.token:
        tag.kind = Kind.TEXT
    if tag.slip:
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
        if "name" in attributes and (flag in _FLAGS or "string" not in attributes):
            kind = Kind.CALL if element[1] == "invoke" else Kind.PARAMETER
            return Tag(kind, attributes["name"], _FLAGS.get(flag), empty=bool(element[3]))
    if (found := _SLIPPED.fullmatch(inside)) and (found[2] or "parameter" not in inside[:20]):
        kind = Kind.PARAMETER if found[2] else Kind.CALL
        return Tag(kind, found[1], _FLAGS.get(found[2]), slip="broken_tag")
    return Tag(Kind.TEXT)


def _nameless(bracket: str, word: str) -> Tag:
    if bracket in (OPENING, spell(OPENING)):
        if _SECTION.fullmatch(word):
            return Tag(Kind.SECTION, word)
        is_debris = _WORD_PARTS.fullmatch(word) and word != "parameter"
        return Tag(Kind.DEBRIS if is_debris else Kind.TEXT)
    if word == "invoke":
        return Tag(Kind.CALL_END)
    if not word.replace("parameter", "").strip():
        return Tag(Kind.PARAMETER_END, slip="" if word == "parameter" else "broken_tag")
    if _SECTION.fullmatch(word):
        return Tag(Kind.DEBRIS if bracket == DSML else Kind.SECTION_END, word)
    return Tag(Kind.DEBRIS if _WORD_PARTS.fullmatch(word) else Kind.TEXT)


def _read_debris(lexer: Lexer) -> Step[Tag]:
    piece = yield from lexer.accept("</", "<", ">", *_PARTS)
    if piece == "</":
        start = lexer.offset
        yield from lexer.accept(" ")
        if (yield from lexer.take(_WORD, 32)) == "think":
            return Tag(Kind.TEXT)
        if (yield from lexer.accept(">")):
            return Tag(Kind.OTHER_END)
        lexer.rewind(start)
    return Tag(Kind.DEBRIS if piece else Kind.TEXT)


def _has_remains(text: str, tool: ToolSchema) -> bool:
    return any(not tool.is_foreign(key) for key in _SEAM.findall(text))


MARKUP = Markup(_read_tag, TAG_STARTS, padded=False, has_remains=_has_remains)
