"""Tagged arguments in which objects and lists nest as further parameters.

No value says its type, so only the tool's schema gives it one.
"""

import json
from collections.abc import Iterable
from typing import TypeAlias

from parsers.description import ITEM
from parsers.reading.arguments.in_tags import TaggedParameters, ValueLabel
from parsers.reading.call import CallReader
from parsers.reading.lexer import Step
from parsers.reading.markup import MARKER, accept_markup, peek_markup
from parsers.reading.repairs import is_json, quoted
from parsers.schemas.shapes import ANY_SHAPE, Shape, type_of
from parsers.schemas.tool import ToolSchema

_DEEPEST = 32

_Node: TypeAlias = "str | list[tuple[str, _Node]]"


class ElementParameters(TaggedParameters):
    def _read_value(self, call: CallReader, label: ValueLabel) -> Step[bool]:
        lexer, tool, key, start = call.lexer, call.tool, label.key, call.lexer.offset
        is_empty = yield from peek_markup(lexer, self._closer_for(key))
        is_nested = not is_empty and (yield from lexer.peek(self._opener))
        types = tool.types(key)
        is_empty_container = is_empty and "string" not in types and types & {"array", "object"}
        if "string" in types and (yield from lexer.peek("[", "{")):
            label = label._replace(is_string=True)  # a list or an object would be elements
        if not is_nested and not is_empty_container:
            return (yield from super()._read_value(call, label))
        if (node := (yield from self._read_node(call, key, 0))) is None:
            return False
        shapes = [shape for each in tool.properties.get(key, [{}]) for shape in tool.shapes(each)]
        call.begin_member(key, plain=True)
        call.write(_typed(node, shapes, tool), lexer.span(start))
        return True

    def _read_node(self, call: CallReader, key: str, depth: int) -> Step["_Node | None"]:
        """Read a value and its closer. None if it breaks off."""
        lexer, start = call.lexer, call.lexer.offset
        yield from lexer.scan(self._text)
        text = lexer.text(start, lexer.text_end)
        lexer.rewind(lexer.text_end)
        members: list[tuple[str, _Node]] = []
        while not (yield from accept_markup(lexer, self._closer_for(key))):
            if (
                text.strip()
                or depth > _DEEPEST
                or not (label := (yield from self._read_label(call)))
            ):
                return None
            if (node := (yield from self._read_node(call, label.key, depth + 1))) is None:
                return None
            members.append((label.key, node))
        return None if MARKER.search(text) else members or text


def _typed(node: _Node, shapes: list[Shape], tool: ToolSchema) -> str:
    """The JSON for a nested value that has one of these shapes."""
    types = {name for shape in shapes for name in shape.value_types()}
    if isinstance(node, str):
        if not node.strip() and "string" not in types:
            return "[]" if "array" in types else "{}" if "object" in types else "null"
        is_string = not is_json(node) or ("string" in types and node.startswith(("[", "{")))
        written = "string" if is_string else type_of(json.loads(node))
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
