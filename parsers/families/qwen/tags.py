"""The tags of Qwen's XML. All but the two around a call are plain text."""

import re

from parsers.families.qwen.markers import TOOL_CALL, TOOL_CALL_END
from parsers.markers import marker
from parsers.reading.arguments.in_tags import Kind, Markup, Tag
from parsers.reading.lexer import Lexer, Step
from parsers.schemas.tool import ToolSchema

FUNCTION = "<function="
_MARKERS = {TOOL_CALL: Kind.SECTION, TOOL_CALL_END: Kind.SECTION_END}
_OPENERS = {"function": Kind.CALL, "parameter": Kind.PARAMETER}
_CLOSERS = {"function": Kind.CALL_END, "parameter": Kind.PARAMETER_END}
_CLOSING_BRACKETS = ("</", marker("<") + "/")  # SmolLM3 ends calls with `</tool_response>`, a token
_WORD = re.compile(r"[\w:]*")
_INSIDE = re.compile(r"[^<>\n\ud800-\udfff]*")
_ATTRIBUTE = re.compile(r"""\s+name\s*=\s*(["'])([^"']*)\1\s*(/?)""")
_IN_QUOTES = re.compile(r"""\A(["'])(.*)\1\Z""")
_LONGEST = 256

# The pieces of markup between one value and the next key. A model may drop one or two.
_BETWEEN_VALUES = ("\n", "</", "parameter", ">", "\n", "<", "parameter", "=")
_PIECE = re.compile(r"</|parameter|[<>=\n]")
_PIECES = re.compile(rf"(?:{_PIECE.pattern}){{4,}}")
_KEY = re.compile(r"[\w.-]{1,64}[>\n]")


def _read_tag(lexer: Lexer) -> Step[Tag]:
    if found := (yield from lexer.accept(*_MARKERS)):
        return Tag(_MARKERS[found], token=True)
    bracket = yield from lexer.accept(*_CLOSING_BRACKETS, "<")
    if bracket in _CLOSING_BRACKETS:
        name = yield from lexer.take(_WORD, 32)
        if name and name != "think" and (yield from lexer.accept(">")):
            return Tag(_CLOSERS.get(name, Kind.OTHER_END))
    elif bracket and (word := (yield from lexer.accept(*_OPENERS))):
        if (yield from lexer.accept("=")):
            return (yield from _finish_opener(lexer, _OPENERS[word]))
        if (yield from lexer.peek(">", " ", "\t", "\n", "\r")):
            return (yield from _finish_element(lexer, _OPENERS[word]))
    return Tag(Kind.TEXT)


def _finish_opener(lexer: Lexer, kind: Kind) -> Step[Tag]:
    """Read what follows the `=` in a tag."""
    name = yield from lexer.take(_INSIDE, _LONGEST)
    # Models drop the `>`, and a newline ends the tag just as clearly.
    whole = bool((yield from lexer.accept(">")))
    if not whole and not (yield from lexer.peek("\n")):
        return Tag(Kind.TEXT)
    repair = "" if whole else "broken_tag"
    return _opener(
        kind,
        _IN_QUOTES.sub(r"\2", name.removesuffix("/").strip(" " * whole)),
        name.endswith("/"),
        repair,
    )


def _finish_element(lexer: Lexer, kind: Kind) -> Step[Tag]:
    """Read the attributes of an element, as other formats and ordinary XML write them."""
    inside = yield from lexer.take(_INSIDE, _LONGEST)
    if (yield from lexer.accept(">")) and (found := _ATTRIBUTE.fullmatch(inside)):
        return _opener(kind, found[2], bool(found[3]), "name_attribute")
    return Tag(Kind.NAMESAKE if kind is Kind.PARAMETER else Kind.TEXT, empty=inside.endswith("/"))


def _opener(kind: Kind, name: str, empty: bool, repair: str) -> Tag:
    meant = repair and f"<{'function' if kind is Kind.CALL else 'parameter'}={name}>"
    return Tag(kind, name, empty=empty, repair=repair, meant=meant)


def _has_broken_tags(text: str, tool: ToolSchema) -> bool:
    """Whether a string holds most of the markup between two values, as no document would."""
    if "parameter" not in text and "</>" not in text:
        return False
    text, keys = f"\n{text}\n", (*tool.properties,)
    for found in _PIECES.finditer(text):
        run, end = found[0], found.end()
        pieces = _PIECE.findall(run)
        kept = sum(
            min(pieces.count(piece), _BETWEEN_VALUES.count(piece)) for piece in {*_BETWEEN_VALUES}
        )
        if kept < 5 or "\n" not in run or run.endswith("\n<parameter="):
            continue  # a whole opener is judged as a tag
        has_key = text.startswith(keys, end) if keys else bool(_KEY.match(text, end))
        # Two dropped tokens lose three pieces only if one token is the `>` with its newline.
        is_near = kept > 5 or (">" not in run and _KEY.match(text, end))
        if "=" in run and "parameter" in run and (has_key or is_near):
            return True
        if has_key and (run.endswith("parameter") or ("=" in run and "</" in run)):
            return True
    return False


XML = Markup(
    _read_tag,
    ("</parameter>", "<parameter", "</function>", *_MARKERS),
    padded=True,
    has_broken_tags=_has_broken_tags,
)
