"""Reads a description out of the `response_template` that a checkpoint may declare.

That is transformers' notation, in which regular expressions say how to find each part of a turn.
The shortest text that each one matches is taken as the way to write that part.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from parsers.description import Block, Calls, FormatDescription

NAME = "declared"

_JSON_CALL = '{"name": "{name}", "arguments": {arguments}}'
_LOOSE_VALUE = re.compile(r"\\s[*+]\??\(\?P<value>|\(\?P<value>[^()]*\)\\s")


def declared_reasoning(template: Any) -> Block | None:
    """None if the template declares no reasoning, or none that has markup on both sides."""
    try:
        fields = template["fields"]
        block = _block(next(fields[key] for key in fields if re.match("reason|think", key)))
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError):
        return None
    return block if block.open and block.close else None


def declared(template: Any, tokens: Collection[str], stops: Sequence[str]) -> FormatDescription:
    """Raises `ValueError` if the template says too little, or what a description cannot say."""
    try:
        description = FormatDescription(
            NAME, _calls(template["fields"]["tool_calls"]), tuple(stops)
        )
        if _block(template["fields"].get("content", {})).open:
            raise ValueError("it does not say what stands between its parts")
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"it does not declare calls in a known way ({error!r})") from None
    data = description.to_data()
    if reasoning := declared_reasoning(template):
        data["reasoning"] = {"open": reasoning.open, "close": reasoning.close}
    return FormatDescription.from_data(data).with_markers(tokens)


def _calls(field: Mapping[str, Any]) -> Calls:
    block, kind = _block(field), field["content"]
    opener, closer = block.open.lstrip("\n"), block.close
    parallel = bool(field.get("repeats"))
    if kind == "python-call-list":
        call = "{name}({arguments})"
        return Calls(call, "python", open=f"{opener}[", between=", ", close=f"]{closer}")
    if kind == "json" and "{name}" not in opener:
        if field["transform"]["function"] != "{content}":
            raise ValueError("its calls have keys other than name and arguments")
        if field.get("transform_each"):
            return Calls(_JSON_CALL, open=f"{opener}[", between=", ", close=f"]{closer}")
        return Calls(opener + _JSON_CALL + closer, parallel=parallel)
    if kind == "json" and not field.get("content_args"):
        return Calls(f"{opener}{{arguments}}{closer}", parallel=parallel)
    if kind != "xml-inline":
        raise ValueError(f"its calls have a kind of content, {kind}, that cannot be described")
    if _LOOSE_VALUE.search(pattern := field["content_args"]["tag_pattern"]):
        raise ValueError("it does not say which whitespace at a value's ends belongs to the value")
    return Calls(f"{opener}{{arguments}}{closer}", "tagged", _shortest(pattern), parallel=parallel)


def _block(field: Mapping[str, Any]) -> Block:
    def literal(key: str) -> str:
        given = field.get(key) or _shortest(field.get(f"{key}_pattern", ""))
        return given if isinstance(given, str) else str(given[0])

    return Block(literal("open"), literal("close"))


def _shortest(pattern: str) -> str:
    """A text that the pattern matches, with a hole for each named group."""
    try:
        tree = _parser.parse(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a pattern: {error}") from None
    names = {number: name for name, number in tree.state.groupdict.items()}

    def text(nodes: Any) -> str:
        return "".join(node(str(kind), value) for kind, value in nodes)

    def node(kind: str, value: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(value)
            case "SUBPATTERN":
                return f"{{{names[value[0]]}}}" if value[0] in names else text(value[-1])
            case "BRANCH":
                return text(value[1][0])
            case "MAX_REPEAT" | "MIN_REPEAT" if value[0] <= 1:
                return text(value[2]) if value[0] else ""
            case "IN" if "CATEGORY_SPACE" in str(value):
                return " "
            case "IN" if str(value[0][0]) == "LITERAL":
                return chr(value[0][1])
            case "AT" | "ASSERT" | "ASSERT_NOT":
                return ""
        raise ValueError(f"{pattern!r} does not say what to write")

    return text(tree)
