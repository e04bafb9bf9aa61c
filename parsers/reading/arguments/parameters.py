"""Arguments that a description spells one parameter at a time, turned into JSON as they arrive.

Values are not escaped. So a string ends at the closer that the rest of a call follows, and any
markup before that closer has to be quoted.
"""

import html
import json
import re
from collections.abc import Iterable
from typing import TypeAlias

from parsers.description import HOLE, ITEM, TYPES
from parsers.markers import as_text
from parsers.reading.arguments.tagged_value import TaggedValue
from parsers.reading.call import CallReader
from parsers.reading.lexer import Lexer, Mode, Step
from parsers.reading.markup import MARKER, accept_markup, head, peek_markup, shortest
from parsers.reading.quoting import ends_in_quotation
from parsers.reading.repairs import escape, is_json, quoted
from parsers.schemas.shapes import ANY_SHAPE, Shape, type_of
from parsers.schemas.tool import ToolSchema

_IS_STRING = {"{type}": {name: name == "string" for name in TYPES}}
_IS_STRING["{is_string}"] = {"true": True, "false": False}
_LONGEST_KEY, _DEEPEST = 256, 32

_Node: TypeAlias = "str | list[tuple[str, _Node]]"


class TaggedParameters:
    """Strings are raw, and all other values are JSON."""

    def __init__(self, pattern: str, call_end: str, markers: Iterable[str]) -> None:
        """`call_end` follows the last parameter. None of the `markers` is text unless quoted."""
        label, _, closer = pattern.partition("{value}")
        self._opener, *rest = HOLE.split(label.rstrip())
        self._holes = [*zip(rest[::2], rest[1::2], strict=True)]
        self._padding = label[len(label.rstrip()) :]
        self._closer, self._call_end = closer.rstrip(), call_end
        self._end = closer[: -len(closer.lstrip())] + head(HOLE.split(closer)[0])
        self._text = Mode(shortest([self._end, *markers]), render=escape)
        # What stands between two values, as a run of its own words and characters in any order.
        parts = re.findall(r"[A-Za-z]+|.", as_text(self._closer + self._opener), re.DOTALL)
        self._remains = f"(?:{'|'.join(map(re.escape, {*parts}))}){{{(len(parts) + 1) // 2},}}"

    def read(self, call: CallReader) -> Step[bool]:
        """Read up to the end of the call, and leave that unread. False if they break off."""
        seen: set[str] = set()
        while not (yield from peek_markup(call.lexer, self._call_end)):
            if not (label := (yield from self._read_label(call.lexer))):
                return False
            key, is_string = label
            if call.tool.is_undeclared(key):
                key = self._judge_undeclared_key(call, key)
            if not seen:
                call.write("{")
            seen.add(key)
            if not (yield from self._read_value(call, TaggedValue(call, key, is_string, True))):
                return False
            call.end_member()
        if self._has_run_over(call, call.tool.properties.keys() - seen):
            call.reject("a value may have run over the next parameter or call")
        call.write("}" if seen else "{}")
        return True

    def _read_label(self, lexer: Lexer) -> Step[tuple[str, bool | None] | None]:
        """Read all that comes before a value: its key, and whether it is said to be a string."""
        key, is_string = "", None
        if not (yield from accept_markup(lexer, self._opener)):
            return None
        for hole, literal in self._holes:
            if hole == "{key}":
                run = re.compile(rf'[^<>"\n{re.escape(literal[0])}\ud800-\udfff]*')
                key = yield from lexer.take(run, _LONGEST_KEY)
            elif word := (yield from lexer.accept(*_IS_STRING[hole])):
                is_string = _IS_STRING[hole][word]
            else:
                return None
            if not (yield from accept_markup(lexer, literal)):
                return None
        if self._padding and not (yield from lexer.accept(self._padding)):
            return None
        return (key, is_string) if key and key[0] != "/" else None

    def _judge_undeclared_key(self, call: CallReader, key: str) -> str:
        """The key that was meant, since some formats escape keys as XML does its attributes."""
        if html.unescape(key) in call.tool.properties:
            return html.unescape(key)
        declared = (*call.tool.properties,)
        if key.startswith(declared) or key.endswith(declared) or ends_in_quotation(call.last_raw):
            call.reject("a key may have run into the markup or the value beside it")
        return key

    def _read_value(self, call: CallReader, value: TaggedValue) -> Step[bool]:
        lexer, start = call.lexer, call.lexer.offset
        closer = self._closer.replace("{key}", value.key)

        def ends(marker: str) -> Step[bool]:
            past_marker = lexer.offset
            lexer.rewind(lexer.start_of(marker))
            is_closer = marker == self._end and (yield from accept_markup(lexer, closer))
            goes_on = is_closer and (yield from peek_markup(lexer, self._opener, self._call_end))
            lexer.advance(max(0, past_marker - lexer.offset))
            return goes_on

        if is_string := (yield from value.begin(self._text)):
            marker = yield from call.relay_raw(self._text, ends)
        else:
            marker = yield from lexer.scan(self._text)
        if marker != self._end:
            return False
        lexer.rewind(end := lexer.start_of(marker))
        if not (yield from accept_markup(lexer, closer)):
            return False
        if is_string:
            call.write('"')
        else:
            value.write(start, end)
        return True

    def _has_run_over(self, call: CallReader, missing: set[str]) -> bool:
        """Whether a value holds what may be left of a parameter that is missing, or of a call."""
        text = "".join(call.pieces).replace('\\"', '"').replace("\\n", "\n")
        if call.text_markers:
            words = "|".join(map(re.escape, [*missing, *call.state.tools]))
            return bool(re.search(rf"(?<![A-Za-z0-9])(?:{words})(?![A-Za-z0-9])", text))
        after = as_text(self._holes[0][1])[:1]
        labels = (found for key in missing for found in re.finditer(re.escape(key + after), text))
        remains = re.compile(self._remains + r"\Z")
        return any(remains.search(text, max(0, at.start() - 80), at.start()) for at in labels)


class ElementParameters(TaggedParameters):
    """Objects and lists nest as further parameters, so only the schema gives a value its type."""

    def _read_value(self, call: CallReader, value: TaggedValue) -> Step[bool]:
        lexer, tool, key, start = call.lexer, call.tool, value.key, call.lexer.offset
        closer = self._closer.replace("{key}", key)
        is_empty = yield from peek_markup(lexer, closer)
        is_nested = not is_empty and (yield from lexer.peek(self._opener))
        types = tool.types(key)
        is_empty_container = is_empty and "string" not in types and types & {"array", "object"}
        if not is_nested and not is_empty_container:
            return (yield from super()._read_value(call, value))
        if (node := (yield from self._read_node(lexer, key, 0))) is None:
            return False
        shapes = [shape for each in tool.properties.get(key, [{}]) for shape in tool.shapes(each)]
        call.begin_member(key, f", {quoted(key)}: ", plain=True)
        call.write(_typed(node, shapes, tool), lexer.span(start))
        return True

    def _read_node(self, lexer: Lexer, key: str, depth: int) -> Step["_Node | None"]:
        """Read a value and its closer. None if it breaks off."""
        start, closer = lexer.offset, self._closer.replace("{key}", key)
        yield from lexer.scan(self._text)
        text = lexer.text(start, lexer.text_end)
        lexer.rewind(lexer.text_end)
        members: list[tuple[str, _Node]] = []
        while not (yield from accept_markup(lexer, closer)):
            label = (
                None if text.strip() or depth > _DEEPEST else (yield from self._read_label(lexer))
            )
            if (
                not label
                or (node := (yield from self._read_node(lexer, label[0], depth + 1))) is None
            ):
                return None
            members.append((label[0], node))
        return None if MARKER.search(text) else members or text


def _typed(node: _Node, shapes: list[Shape], tool: ToolSchema) -> str:
    """The JSON for a nested value that has one of these shapes."""
    types = {name for shape in shapes for name in shape.value_types()}
    if isinstance(node, str):
        if not node.strip() and "string" not in types:
            return "[]" if "array" in types else "{}" if "object" in types else "null"
        written = type_of(json.loads(node)) if is_json(node) else "string"
        if written == "number" and "string" in types and repr(float(node)) != node:
            return quoted(node)  # a float would lose the spelling of `1.10`
        return node.strip() if written in types - {"string"} else quoted(node)

    def member(value: _Node, schemas: Iterable[object]) -> str:
        return _typed(
            value, [s for each in schemas for s in tool.shapes(each)] or [ANY_SHAPE], tool
        )

    if "array" in types and all(key == ITEM for key, _ in node):
        items = [
            member(value, [each for shape in shapes for each in shape.of_item(at)])
            for at, (_, value) in enumerate(node)
        ]
        return f"[{', '.join(items)}]"
    members = [
        f"{quoted(key)}: {member(value, [each for shape in shapes for each in shape.of_key(key)])}"
        for key, value in node
    ]
    return f"{{{', '.join(members)}}}"
